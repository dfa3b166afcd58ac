//! Summaries of a trace, and thresholds on them. `docs/formats.md` defines every figure.

mod analysis;
mod change;
mod compare;
mod excerpt;
mod findings;
mod first_pass;
mod headline;
mod histogram;
mod incidents;
mod key_figures;
mod limits;
mod outcome;
mod score;
mod selection;
mod spread;
mod statistic;
mod summary;
mod tally;
mod threshold;
mod time_slices;
mod unsent;
mod window;

pub use self::analysis::{Analysis, summarise};
pub use self::change::{Change, Significance};
pub use self::compare::Comparer;
pub use self::excerpt::{Excerpt, ExcerptRow, MAX_EXCERPTED_INCIDENTS, surroundings};
pub use self::findings::{Interval, Pace, SlowMessage, Stall, Standout, StandoutFigure};
pub use self::first_pass::FirstPass;
pub use self::headline::HeadlineLatency;
pub use self::histogram::{Bins, Distribution, Histogram};
pub use self::key_figures::{
    KeyFigures, LatencyFigures, WorstIncident, delivered, sources_name, sources_of,
};
pub use self::limits::ThroughputLimit;
pub use self::outcome::{Ending, Outcome, plan_settings};
pub use self::score::{Judgement, Score};
pub use self::selection::{Scope, Selection, format_connections};
pub use self::spread::Spread;
pub use self::statistic::{Aggregate, Measure, Quantity, Statistic, StatisticName, Total};
pub use self::summary::{ConnectionFigures, Coverage, Figures, SCHEMA, Stream, Summary};
pub use self::threshold::{Comparison, Threshold, Verdict};
pub use self::time_slices::TimeSlices;
