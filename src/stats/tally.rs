//! Counts and distributions of a set of rows: one connection's, or a whole stream's.

use super::findings::MIN_STALL_NS;
use super::histogram::Histogram;
use super::window::TimeWindow;
use super::{Figures, Measure};
use crate::plan::Direction;
use crate::trace::{Row, Status};

#[derive(Clone, Copy)]
pub(super) struct RowCounts {
    pub rows: u64,
    pub messages: u64,
    bytes: u64,
    lost: u64,
    errors: u64,
    duplicates: u64,
    unexpected: u64,
    first_scheduled: i64,
    first_posted: i64,
    last_done: i64,
    /// Messages that lack a time which could have moved the window.
    untimed: u64,
    clock_bound: Option<i64>,
    /// Whether some `seq` was skipped.
    pub has_gaps: bool,
}

impl Default for RowCounts {
    fn default() -> Self {
        Self {
            rows: 0,
            messages: 0,
            bytes: 0,
            lost: 0,
            errors: 0,
            duplicates: 0,
            unexpected: 0,
            first_scheduled: i64::MAX,
            first_posted: i64::MAX,
            last_done: i64::MIN,
            untimed: 0,
            clock_bound: None,
            has_gaps: false,
        }
    }
}

#[derive(Default)]
pub(super) struct RowTally {
    pub counts: RowCounts,
    histograms: [Histogram; Measure::ALL.len()],
    /// With NIC timestamps, latency equals the time from post to completion. To save time it is
    /// recorded once, here, and `merge_nic_latency` adds it to both histograms.
    nic_latency: Histogram,
}

/// When a message completed: the NIC's timestamp, or else the time of the poll.
#[inline(always)]
pub(super) fn done_ns(row: &Row) -> Option<i64> {
    row.completed_ns.or(row.polled_ns)
}

/// `to - from`. It cannot wrap: a run's times are far below 2^60 ns, and the reader refuses any
/// that are not.
#[inline(always)]
pub(super) fn between(from: Option<i64>, to: Option<i64>) -> Option<i64> {
    Some(to?.wrapping_sub(from?))
}

impl RowTally {
    #[inline(always)]
    pub fn add(&mut self, row: &Row) {
        let counts = &mut self.counts;
        counts.rows += 1;
        counts.first_posted = counts.first_posted.min(row.posted_ns.unwrap_or(i64::MAX));
        match row.status {
            Status::Ok | Status::Unsignalled => {
                counts.messages += 1;
                counts.bytes += u64::from(row.bytes);
                counts.untimed += u64::from(row.posted_ns.is_none());
            }
            Status::Lost => counts.lost += 1,
            Status::Duplicate => counts.duplicates += 1,
            Status::Incomplete | Status::Flushed | Status::Failed(_) => counts.errors += 1,
        }
        // A reply's row has its request's scheduled time, which is not when the reply was due.
        if let Some(scheduled) = row.scheduled_ns.filter(|_| row.rtt_ns.is_none()) {
            counts.first_scheduled = counts.first_scheduled.min(scheduled);
            if row.direction == Direction::Tx {
                self.record(Measure::PostDelay, between(row.scheduled_ns, row.posted_ns));
            }
        }
        if matches!(row.status, Status::Ok) {
            self.add_times(row);
        }
    }

    #[inline(always)]
    fn add_times(&mut self, row: &Row) {
        match done_ns(row) {
            Some(done) => self.counts.last_done = self.counts.last_done.max(done),
            None => self.counts.untimed += 1,
        }
        if let Some(bound) = row
            .clock_bound_ns
            .filter(|&bound| self.counts.clock_bound.is_none_or(|max| bound > max))
        {
            self.counts.clock_bound = Some(bound);
        }
        match (row.latency_ns, between(row.posted_ns, row.completed_ns)) {
            (Some(latency), Some(to_completion)) if latency == to_completion => {
                self.nic_latency.record(latency)
            }
            (latency, to_completion) => {
                self.record(Measure::Latency, latency);
                self.record(Measure::PostToCompletion, to_completion);
            }
        }
        self.record(Measure::Rtt, row.rtt_ns);
        self.record(Measure::PollDelay, between(row.completed_ns, row.polled_ns));
        self.record(
            Measure::ScheduledLatency,
            between(row.scheduled_ns, done_ns(row)),
        );
        if let Some(expected) = row.expected {
            self.counts.unexpected += u64::from(!expected);
            self.record(
                if expected {
                    Measure::ExpectedLatency
                } else {
                    Measure::UnexpectedLatency
                },
                row.latency_ns,
            );
        }
    }

    #[inline(always)]
    fn record(&mut self, measure: Measure, value: Option<i64>) {
        if let Some(value) = value {
            self.histograms[measure as usize].record(value);
        }
    }

    /// Must be called after the last row and before any figure is read.
    pub fn merge_nic_latency(&mut self) {
        for measure in [Measure::Latency, Measure::PostToCompletion] {
            self.histograms[measure as usize].add(&self.nic_latency);
        }
        self.nic_latency.clear();
    }

    pub fn histogram(&self, measure: Measure) -> &Histogram {
        &self.histograms[measure as usize]
    }

    /// Moves everything into `whole`.
    pub fn drain_into(&mut self, whole: &mut Self) {
        for (from, to) in self.histograms.iter_mut().zip(&mut whole.histograms) {
            to.add(from);
            from.clear();
        }
        let from = std::mem::take(&mut self.counts);
        let to = &mut whole.counts;
        to.rows += from.rows;
        to.messages += from.messages;
        to.bytes += from.bytes;
        to.lost += from.lost;
        to.errors += from.errors;
        to.duplicates += from.duplicates;
        to.unexpected += from.unexpected;
        to.first_scheduled = to.first_scheduled.min(from.first_scheduled);
        to.first_posted = to.first_posted.min(from.first_posted);
        to.last_done = to.last_done.max(from.last_done);
        to.untimed += from.untimed;
        to.clock_bound = to.clock_bound.max(from.clock_bound);
        to.has_gaps |= from.has_gaps;
    }

    /// The time distributions without the counts. These are valid for a sample too.
    pub fn times(&self) -> Figures {
        let distribution = |measure| self.histogram(measure).distribution();
        Figures {
            rows: self.counts.rows,
            clock_bound_ns: self.counts.clock_bound,
            latency_ns: distribution(Measure::Latency),
            rtt_ns: distribution(Measure::Rtt),
            post_to_completion_ns: distribution(Measure::PostToCompletion),
            poll_delay_ns: distribution(Measure::PollDelay),
            post_delay_ns: distribution(Measure::PostDelay),
            scheduled_latency_ns: distribution(Measure::ScheduledLatency),
            expected_latency_ns: distribution(Measure::ExpectedLatency),
            unexpected_latency_ns: distribution(Measure::UnexpectedLatency),
            ..Figures::default()
        }
    }
}

impl RowCounts {
    /// Adds the counts to [`RowTally::times`]. That leaves the throughput.
    pub fn with_times(&self, times: Figures) -> Figures {
        Figures {
            messages: Some(self.messages),
            bytes: Some(self.bytes),
            lost: Some(self.lost),
            errors: Some(self.errors),
            duplicates: Some(self.duplicates),
            unexpected: Some(self.unexpected),
            ..times
        }
    }

    /// From the first post to the last completion, unless a message lacks a time that could have
    /// moved either. If the first post was held up by a stall, it starts when that was due.
    pub fn window(&self) -> Option<TimeWindow> {
        let RowCounts {
            first_scheduled,
            first_posted,
            last_done,
            untimed,
            ..
        } = *self;
        let started_late = first_posted.saturating_sub(first_scheduled) >= MIN_STALL_NS;
        let start_ns = if started_late {
            first_scheduled
        } else {
            first_posted
        };
        (untimed == 0).then_some(TimeWindow {
            start_ns,
            end_ns: last_done,
        })
    }
}
