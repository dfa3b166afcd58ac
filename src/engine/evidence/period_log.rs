//! A log of fixed size that keeps the longest periods of one kind.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;

use crate::clock::{HostScale, Monotonic, TickSpan, Ticks};
use crate::trace::{Period, PeriodList};

/// Shorter periods are not logged. It is a quarter of the least excess that makes a message slow.
const MIN_PERIOD: Duration = Duration::from_micros(250);
/// The entries of one kind that an end's threads share between them.
const ENTRIES_PER_END: usize = 512;
const MIN_ENTRIES_PER_THREAD: usize = 64;

/// The size of one thread's logs, and the shortest period that they take at first.
#[derive(Clone, Copy)]
pub struct LogLimits {
    pub entries: usize,
    pub min: TickSpan,
}

impl LogLimits {
    pub fn new(threads: u32, scale: &HostScale) -> Self {
        Self {
            entries: (ENTRIES_PER_END / threads as usize).max(MIN_ENTRIES_PER_THREAD),
            min: scale.span_ticks(MIN_PERIOD),
        }
    }
}

/// Takes a loop's periods to another thread while the loop runs.
pub struct PeriodQueue {
    periods: ArrayQueue<(Ticks, TickSpan)>,
    /// The longest period that found the queue full, since it was last emptied.
    longest_dropped: AtomicI64,
    limits: LogLimits,
}

impl PeriodQueue {
    pub fn new(limits: LogLimits) -> Arc<Self> {
        Arc::new(Self {
            periods: ArrayQueue::new(2 * limits.entries),
            longest_dropped: AtomicI64::new(0),
            limits,
        })
    }

    /// What has come since the last call. Nothing more can be added to the result.
    pub fn take(&self) -> PeriodLog {
        let waiting = (0..self.periods.len()).map_while(|_| self.periods.pop());
        let entries: Box<[_]> = waiting.collect();
        let dropped = TickSpan(self.longest_dropped.swap(0, Relaxed) + 1);
        PeriodLog {
            min: self.limits.min.max(dropped),
            used: entries.len(),
            entries,
            queue: None,
        }
    }
}

/// When it is full, it drops the shorter half and takes only longer periods from then on. It never
/// allocates after `new`, so a polling loop may use it.
#[derive(Default)]
pub struct PeriodLog {
    /// Every period of at least this length is in the log.
    pub min: TickSpan,
    /// Only the first `used` entries are valid.
    entries: Box<[(Ticks, TickSpan)]>,
    used: usize,
    /// If this is set, the periods go here instead.
    pub queue: Option<Arc<PeriodQueue>>,
}

impl PeriodLog {
    pub fn new(limits: LogLimits) -> Self {
        Self {
            min: limits.min,
            // A value other than zero makes sure that the pages are mapped before the run.
            entries: vec![(Ticks(1), TickSpan::ZERO); limits.entries].into(),
            used: 0,
            queue: None,
        }
    }

    /// One log of all that these hold.
    pub fn merged<'a>(logs: impl Iterator<Item = &'a Self>, limits: LogLimits) -> Self {
        let mut merged = Self::new(limits);
        let mut min = limits.min;
        for log in logs {
            min = min.max(log.min);
            for &(start, length) in &log.entries[..log.used] {
                merged.offer(start, start + length);
            }
        }
        merged.min = merged.min.max(min);
        merged
    }

    /// Moves the periods out, and starts again. Nothing more can be added to the result.
    pub fn take(&mut self, limits: LogLimits) -> Self {
        let used = std::mem::take(&mut self.used);
        Self {
            min: std::mem::replace(&mut self.min, limits.min),
            entries: self.entries[..used].into(),
            used,
            queue: None,
        }
    }

    #[inline(always)]
    pub fn offer(&mut self, start: Ticks, end: Ticks) {
        let length = end.since_reading(start);
        if length >= self.min {
            self.push(start, length);
        }
    }

    #[cold]
    fn push(&mut self, start: Ticks, length: TickSpan) {
        if let Some(queue) = &self.queue {
            if queue.periods.push((start, length)).is_err() {
                queue.longest_dropped.fetch_max(length.0, Relaxed);
            }
            return;
        }
        self.entries[self.used] = (start, length);
        self.used += 1;
        if self.used == self.entries.len() {
            self.used /= 2;
            let by_length = |&(_, length): &(Ticks, TickSpan)| Reverse(length);
            let (_, longest_dropped, _) = self
                .entries
                .select_nth_unstable_by_key(self.used, by_length);
            self.min = TickSpan(longest_dropped.1.0.saturating_add(1));
        }
    }

    pub fn to_list(&self, scale: &HostScale) -> PeriodList<Monotonic> {
        let period = |&(start, length): &(Ticks, TickSpan)| {
            Period::between(scale.ns(start), scale.ns(start + length))
        };
        let mut periods: Vec<_> = self.entries[..self.used].iter().map(period).collect();
        periods.sort_by_key(|period| period.start_ns);
        PeriodList {
            min_ns: scale.span_ns(self.min) as i64,
            periods,
        }
    }
}

/// Logs the periods in which polls of the receive CQs keep coming back full.
pub struct BacklogLog {
    pub log: PeriodLog,
    since: Ticks,
    /// The number of receive CQs, which are polled in turn.
    cqs: usize,
    /// The backlog ends after this many more polls that are not full. Zero if there is none.
    polls_left: usize,
}

impl BacklogLog {
    pub fn new(limits: LogLimits, cqs: usize) -> Self {
        Self {
            log: PeriodLog::new(limits),
            since: Ticks::default(),
            cqs,
            polls_left: 0,
        }
    }

    #[inline(always)]
    pub fn note_poll(&mut self, is_full: bool, now: Ticks) {
        if is_full {
            if self.polls_left == 0 {
                self.since = now;
            }
            self.polls_left = self.cqs;
        } else if self.polls_left > 0 {
            self.polls_left -= 1;
            if self.polls_left == 0 {
                self.log.offer(self.since, now);
            }
        }
    }

    /// Logs a backlog's time so far, if another thread reads the log. One that never ends would otherwise never show.
    pub fn publish(&mut self, now: Ticks, interval: TickSpan) {
        if self.log.queue.is_some()
            && self.polls_left > 0
            && now.since_reading(self.since) >= interval
        {
            self.log.offer(std::mem::replace(&mut self.since, now), now);
        }
    }

    /// Ends any backlog at `now`, and takes the log.
    pub fn finish(&mut self, now: Ticks) -> PeriodLog {
        if std::mem::take(&mut self.polls_left) > 0 {
            self.log.offer(self.since, now);
        }
        std::mem::take(&mut self.log)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: LogLimits = LogLimits {
        entries: 8,
        min: TickSpan(10),
    };

    fn list_of(log: &PeriodLog) -> PeriodList<Monotonic> {
        log.to_list(&HostScale {
            start: Default::default(),
            ns_per_tick: 1.0,
        })
    }

    #[test]
    fn a_full_log_still_has_every_period_as_long_as_its_minimum() {
        let mut log = PeriodLog::new(LIMITS);
        let all: Vec<_> = (0..100)
            .map(|n| 1000 * n..1000 * n + n * 37 % 101)
            .collect();
        for period in &all {
            log.offer(Ticks(period.start as u64), Ticks(period.end as u64));
        }
        let list = list_of(&log);
        let is_long = |period: &std::ops::Range<i64>| period.end - period.start >= list.min_ns;
        let expected: Vec<_> = all.into_iter().filter(is_long).collect();
        assert!(expected.len() >= 4);
        assert_eq!(list.ranges().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_backlog_lasts_until_no_cq_is_full() {
        let mut backlogs = BacklogLog::new(LIMITS, 2);
        let polls = [false, true, false, true, false, false, false, true];
        for (index, is_full) in polls.into_iter().enumerate() {
            backlogs.note_poll(is_full, Ticks(100 * index as u64));
        }
        let list = list_of(&backlogs.finish(Ticks(900)));
        assert_eq!(list.ranges().collect::<Vec<_>>(), [100..500, 700..900]);
    }
}
