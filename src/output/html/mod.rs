//! Pages that need no network and no script.

mod axis;
mod chart;
mod heat;
mod page;

pub use self::axis::Axis;
pub(super) use self::chart::{Bar, Plot, bar_chart, line_chart_over};
pub use self::chart::{Point, Series, line_chart};
use self::page::escape;
