//! What happens after measuring: rows become statistics, thresholds are judged, and files are
//! written. A run that has just ended and a saved trace take the same path, through [`finalise`].

mod consistency;
mod narrow;
mod pipeline;
mod publish;
mod saved;
mod source;

pub use self::pipeline::{Outputs, finalise, finalise_run};
pub use self::publish::publish;
pub use self::saved::{Companion, Saved, report_on_bytes};
pub use self::source::{Finalised, Source};
