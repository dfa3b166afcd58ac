//! The messages that a timed run counts: those that complete between its two margins.

use std::ops::Range;

use super::{for_each_of, too_few_messages};
use crate::compat::perftest::line::CommandLine;
use crate::error::Result;
use crate::plan::{Direction, Side};
use crate::trace::{Row, Rows, Status};
use crate::units::format_count;

const SECOND_NS: i64 = 1_000_000_000;

/// Turns a connection's rows into completions, each with the number of messages that it shows to be done.
#[derive(Default)]
pub struct CompletionCounter {
    unsignalled: u64,
}

impl CompletionCounter {
    /// The time of the row's poll and the messages that it stands for, if it is a good completion.
    pub fn count(&mut self, row: &Row) -> Option<(i64, u64)> {
        if row.status == Status::Unsignalled {
            self.unsignalled += 1;
            return None;
        }
        let messages = std::mem::take(&mut self.unsignalled) + 1;
        Some((
            row.polled_ns.filter(|_| row.status == Status::Ok)?,
            messages,
        ))
    }
}

pub struct TimedCount {
    pub window_ns: Range<i64>,
    pub inside: u64,
    outside: u64,
}

impl TimedCount {
    /// The duration starts at the first post of the first of `directions`, or for receives at the first poll.
    pub fn of(
        rows: &(impl Rows + ?Sized),
        line: &CommandLine,
        side: Side,
        directions: &[Direction],
    ) -> Result<Self> {
        let mut start = None::<i64>;
        for_each_of(rows, (side, directions[0]), |row| {
            let time = match row.direction {
                Direction::Tx => row.posted_ns,
                Direction::Rx => row.polled_ns,
            };
            start = start.into_iter().chain(time).min();
            Ok(())
        })?;
        let start = start.ok_or_else(too_few_messages)?;
        let at = |seconds: u32| start.saturating_add(i64::from(seconds) * SECOND_NS);
        let duration = line.duration().unwrap_or_default();
        let mut count = Self {
            window_ns: at(line.margin())..at(duration - line.margin()),
            inside: 0,
            outside: 0,
        };
        let mut counter = CompletionCounter::default();
        rows.for_each_row(|row| {
            if row.side == side && directions.contains(&row.direction) {
                match counter.count(row) {
                    Some((time, messages)) if count.window_ns.contains(&time) => {
                        count.inside += messages
                    }
                    Some((_, messages)) => count.outside += messages,
                    None => {}
                }
            }
            Ok(())
        })?;
        Ok(count)
    }

    pub fn seconds(&self) -> f64 {
        (self.window_ns.end - self.window_ns.start) as f64 / SECOND_NS as f64
    }

    /// Says what the margins hide, if there are any.
    pub fn hidden(&self, line: &CommandLine) -> Option<String> {
        let margin = line.margin();
        (margin > 0).then(|| {
            format!(
                "the row leaves out the first and last {margin} s, with {} of the {} completed messages",
                format_count(self.outside),
                format_count(self.inside + self.outside),
            )
        })
    }
}
