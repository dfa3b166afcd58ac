//! Figures for each interval of a run or a watch, as it goes on. `docs/watch.md` defines them.

mod meter;
mod writer;

use serde::Serialize;

pub use self::meter::{IntervalMeter, IntervalSink, MeterSpan};
pub use self::writer::IntervalWriter;
use crate::stats::Distribution;

/// A line of `--intervals`. Keys are only ever added.
#[derive(Clone, Debug, Serialize)]
pub struct IntervalFigures {
    pub start_ns: i64,
    pub duration_ns: i64,
    pub unix_ns: i64,
    pub messages: u64,
    pub lost: u64,
    pub bits_per_second: f64,
    pub latency_ns: Option<Distribution>,
    /// In a watch: whether it was connected for all of the interval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_up: Option<bool>,
    /// Whether `latency_ns` lacks messages whose records were overwritten before they were read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub latency_is_partial: bool,
}
