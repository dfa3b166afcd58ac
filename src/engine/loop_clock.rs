//! A polling thread's clock. It also logs the long gaps between the readings that the loop takes
//! anyway, which shows the thread's stalls at no extra cost.

use std::time::Duration;

use crate::clock::{HostClock, HostScale, TickSpan, Ticks};
use crate::engine::Poll;
use crate::engine::evidence::{LogLimits, PeriodLog};
use crate::rdma::Completions;

pub struct LoopClock {
    pub clock: HostClock,
    /// The latest reading.
    pub now: Ticks,
    pub longest_gap: TickSpan,
    pub gaps: PeriodLog,
    pub late_wakeups: PeriodLog,
    pub log_limits: LogLimits,
    /// A shorter gap is neither the longest nor one for the log, so one comparison serves both.
    notable_gap: TickSpan,
    polled_at: Ticks,
    polls: u64,
    scale: HostScale,
}

impl LoopClock {
    pub fn new(clock: HostClock, scale: HostScale, limits: LogLimits) -> Self {
        Self {
            clock,
            now: clock.read(),
            longest_gap: TickSpan::ZERO,
            gaps: PeriodLog::new(limits),
            late_wakeups: PeriodLog::new(limits),
            log_limits: limits,
            notable_gap: TickSpan::ZERO,
            polled_at: Ticks::default(),
            polls: 0,
            scale,
        }
    }

    #[inline(always)]
    pub fn observe(&mut self, now: Ticks) {
        if now.since_reading(self.now) >= self.notable_gap {
            self.note_gap(now);
        }
        self.now = now;
    }

    #[cold]
    fn note_gap(&mut self, now: Ticks) {
        self.longest_gap = self.longest_gap.max(now.since_reading(self.now));
        self.gaps.offer(self.now, now);
        self.notable_gap = TickSpan(self.longest_gap.0 + 1).min(self.gaps.min);
    }

    /// Stops counting gaps, once the loop no longer polls all the time.
    pub fn ignore_gaps(&mut self) {
        self.notable_gap = TickSpan(i64::MAX);
    }

    #[inline(always)]
    pub fn refresh(&mut self) {
        self.observe(self.clock.read());
    }

    /// Reads the clock without counting the time since the last reading as a gap.
    pub fn resume(&mut self) {
        self.now = self.clock.read();
    }

    /// Resumes after a sleep that was to end no later than `timeout` after the last reading.
    pub fn wake(&mut self, timeout: Duration) {
        let due = self.now + self.ticks(timeout);
        self.resume();
        self.late_wakeups.offer(due, self.now);
    }

    /// Timestamps a poll. Call it straight after a poll that returned CQEs.
    #[inline(always)]
    pub fn polled(&mut self) {
        self.polled_at(self.clock.read_ordered());
    }

    /// As [`Self::polled`], with an ordered reading that the caller has taken.
    #[inline(always)]
    pub fn polled_at(&mut self, time: Ticks) {
        self.polled_at = time;
        self.observe(time);
    }

    /// Describes the last poll for the journal. Call it once `found` holds only the CQEs that get
    /// rows, since a poll with none of those uses no number.
    #[inline(always)]
    pub fn last_poll<'a>(&mut self, found: &'a Completions) -> Poll<'a> {
        let number = self.polls;
        self.polls += u64::from(!found.entries().is_empty());
        Poll {
            at: self.polled_at,
            number,
            found,
        }
    }

    pub fn ticks(&self, time: Duration) -> TickSpan {
        self.scale.span_ticks(time)
    }

    pub fn ticks_per_second(&self) -> f64 {
        1e9 / self.scale.ns_per_tick
    }

    pub fn nanos(&self, ticks: TickSpan) -> u64 {
        self.scale.span_ns(ticks)
    }

    /// The time from the latest reading to `moment`, or zero if that has passed.
    pub fn time_until(&self, moment: Ticks) -> Duration {
        Duration::from_nanos(self.nanos(moment.since_reading(self.now)))
    }
}
