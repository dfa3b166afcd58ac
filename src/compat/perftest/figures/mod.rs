//! perftest's figures, computed from a run's rows. Like perftest, they use only the CPU's times of
//! posts and polls.

mod bandwidth;
mod cpu_load;
mod latency;
mod timed;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::bandwidth::MessageRates;
pub use self::cpu_load::CpuLoadLog;
pub use self::latency::{LatencyRow, PostGaps, for_each_gap};
use super::line::CommandLine;
use crate::error::{Error, Result};
use crate::plan::{Direction, Side};
use crate::trace::{Row, Rows};

/// The figures of one row of one end's table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RowFigures {
    Bandwidth {
        own: MessageRates,
        /// The other direction, if it is to be added.
        other: Option<MessageRates>,
    },
    Latency(LatencyRow),
    TimedLatency {
        iterations: u64,
        average_us: f64,
        per_second: f64,
    },
}

/// What one end reports of a run.
pub struct EndFigures {
    pub row: RowFigures,
    /// The samples of a latency test with a count.
    pub gaps: Option<PostGaps>,
    /// The part of a timed run that was counted, on the run's timeline.
    pub window_ns: Option<Range<i64>>,
    /// What the row hides, in sentences.
    pub hidden: Vec<String>,
}

/// Visits the rows of one side and direction.
fn for_each_of(
    rows: &(impl Rows + ?Sized),
    stream: (Side, Direction),
    mut visit: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    rows.for_each_row(|row| {
        if (row.side, row.direction) == stream {
            visit(row)
        } else {
            Ok(())
        }
    })
}

fn too_few_messages() -> Error {
    Error::failed("too few messages completed to give a figure")
        .help("raise -n or -D; --verbose shows what became of the messages")
}

impl EndFigures {
    /// The figures that `side` measures itself, in a run of `line`.
    pub fn measure(rows: &(impl Rows + ?Sized), line: &CommandLine, side: Side) -> Result<Self> {
        if line.program.is_bandwidth() {
            return bandwidth::measure(rows, line, side);
        }
        if line.duration().is_some() {
            return latency::measure_timed(rows, line, side);
        }
        latency::measure(rows, line, side)
    }
}

#[cfg(test)]
mod tests;
