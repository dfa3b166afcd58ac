//! Summaries of a trace, and thresholds on them. `docs/formats.md` defines every figure.

mod analysis;
mod compare;
mod findings;
mod histogram;
mod key_figures;
mod outcome;
mod spread;
mod statistic;
mod summary;
mod tally;
mod threshold;
mod time_slices;
mod unsent;
mod window;

pub use self::analysis::{Analysis, summarise};
pub use self::compare::{Change, Comparer, Significance};
pub use self::findings::{Interval, Pace, SlowMessage, Stall, Standout};
pub use self::histogram::{Bins, Distribution};
pub use self::key_figures::{
    HeadlineLatency, KeyFigures, Times, delivered, sources_name, sources_of,
};
pub use self::outcome::{Ending, Outcome, Score, plan_settings};
pub use self::spread::Spread;
pub use self::statistic::{Aggregate, Measure, Quantity, Statistic, Total, Unit};
pub use self::summary::{ConnectionFigures, Coverage, Figures, SCHEMA, Stream, Summary};
pub use self::threshold::{Comparison, Threshold, Verdict};
pub use self::time_slices::TimeSlices;
