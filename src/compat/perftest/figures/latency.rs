//! The figures of a latency test. A sample is the gap between two posts, halved in a ping-pong.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::timed::TimedCount;
use super::{EndFigures, RowFigures, for_each_of, too_few_messages};
use crate::compat::perftest::line::CommandLine;
use crate::error::Result;
use crate::plan::{Direction, Side};
use crate::trace::Rows;

/// perftest leaves this many of the slowest samples out of its statistics.
const DROPPED_SAMPLES: u64 = 2;

/// The columns of the table. Times are in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LatencyRow {
    pub iterations: u64,
    pub min: f64,
    pub max: f64,
    pub typical: f64,
    pub average: f64,
    pub stdev: f64,
    pub p99: f64,
    pub p999: f64,
}

/// The samples in order of size, exactly. Distinct gaps sum to at most the run's length, so an hour's
/// run has under 3 million of them, and a real one far fewer.
pub struct PostGaps {
    counts_by_ns: BTreeMap<i64, u64>,
    count: u64,
    /// The nanoseconds of gap that are reported as a microsecond.
    ns_per_us: f64,
}

fn ns_per_us(line: &CommandLine) -> f64 {
    if line.program.is_pingpong() {
        2000.0
    } else {
        1000.0
    }
}

fn for_each_gap_ns(
    rows: &(impl Rows + ?Sized),
    side: Side,
    mut visit: impl FnMut(i64) -> Result<()>,
) -> Result<()> {
    let mut previous = None;
    for_each_of(rows, (side, Direction::Tx), |row| {
        match (
            std::mem::replace(&mut previous, row.posted_ns),
            row.posted_ns,
        ) {
            (Some(earlier), Some(later)) => visit(later.saturating_sub(earlier)),
            _ => Ok(()),
        }
    })
}

/// Visits the samples in the order of sending, in microseconds.
pub fn for_each_gap(
    rows: &(impl Rows + ?Sized),
    line: &CommandLine,
    side: Side,
    mut visit: impl FnMut(f64) -> Result<()>,
) -> Result<()> {
    for_each_gap_ns(rows, side, |gap| visit(gap as f64 / ns_per_us(line)))
}

impl PostGaps {
    fn sorted(&self) -> impl Iterator<Item = f64> {
        let repeated = |(&gap, &count): (&i64, &u64)| {
            std::iter::repeat_n(gap as f64 / self.ns_per_us, count as usize)
        };
        self.counts_by_ns.iter().flat_map(repeated)
    }

    /// The samples that perftest keeps, from the fastest, in microseconds.
    pub fn kept(&self) -> impl Iterator<Item = f64> {
        self.sorted().take((self.count - DROPPED_SAMPLES) as usize)
    }

    fn at(&self, index: u64) -> f64 {
        self.sorted()
            .nth(index as usize)
            .expect("there are that many samples")
    }

    fn row(&self) -> LatencyRow {
        let kept = self.count - DROPPED_SAMPLES;
        let average = self.kept().sum::<f64>() / kept as f64;
        // perftest cuts each deviation down to whole microseconds before squaring it.
        let squares: f64 = self
            .kept()
            .map(|sample| (sample - average).trunc().powi(2))
            .sum();
        let percentile = |fraction: f64| self.at((kept as f64 * fraction).ceil() as u64);
        LatencyRow {
            iterations: self.count + 1,
            min: self.at(0),
            // This is the faster of the two that are dropped.
            max: self.at(kept),
            typical: self.at((kept - 1) / 2).midpoint(self.at(kept / 2)),
            average,
            stdev: (squares / kept as f64).sqrt(),
            p99: percentile(0.99),
            p999: percentile(0.999),
        }
    }

    fn hidden(&self) -> String {
        let count = self.count as f64;
        let average = self.sorted().sum::<f64>() / count;
        let squares: f64 = self.sorted().map(|sample| (sample - average).powi(2)).sum();
        format!(
            "the row leaves out the two slowest samples, {:.2} and {:.2} usec; \
             over all samples the mean is {average:.2} and the deviation {:.2}",
            self.at(self.count - 1),
            self.at(self.count - 2),
            (squares / count).sqrt(),
        )
    }
}

pub(super) fn measure(
    rows: &(impl Rows + ?Sized),
    line: &CommandLine,
    side: Side,
) -> Result<EndFigures> {
    let mut gaps = PostGaps {
        counts_by_ns: BTreeMap::new(),
        count: 0,
        ns_per_us: ns_per_us(line),
    };
    for_each_gap_ns(rows, side, |gap| {
        *gaps.counts_by_ns.entry(gap).or_default() += 1;
        gaps.count += 1;
        Ok(())
    })?;
    if gaps.count <= DROPPED_SAMPLES {
        return Err(too_few_messages());
    }
    Ok(EndFigures {
        row: RowFigures::Latency(gaps.row()),
        hidden: vec![gaps.hidden()],
        gaps: Some(gaps),
        window_ns: None,
    })
}

/// A timed test has no samples: its average is the time between its margins over the count.
pub(super) fn measure_timed(
    rows: &(impl Rows + ?Sized),
    line: &CommandLine,
    side: Side,
) -> Result<EndFigures> {
    let count = TimedCount::of(rows, line, side, &[Direction::Tx])?;
    if count.inside == 0 {
        return Err(too_few_messages());
    }
    let per_second = count.inside as f64 / count.seconds();
    Ok(EndFigures {
        row: RowFigures::TimedLatency {
            iterations: count.inside,
            average_us: 1e9 / per_second / ns_per_us(line),
            per_second,
        },
        hidden: Vec::from_iter(count.hidden(line)),
        gaps: None,
        window_ns: Some(count.window_ns),
    })
}
