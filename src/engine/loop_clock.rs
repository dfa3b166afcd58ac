//! A polling thread's clock. It also tracks the longest gap between the readings that the loop
//! takes anyway, which shows the thread's pauses at no extra cost.

use std::time::Duration;

use crate::clock::{HostClock, HostScale, TickSpan, Ticks};
use crate::engine::Poll;
use crate::rdma::Completions;

pub struct LoopClock {
    pub clock: HostClock,
    /// The latest reading.
    pub now: Ticks,
    pub longest_gap: TickSpan,
    polled_at: Ticks,
    polls: u64,
    scale: HostScale,
}

impl LoopClock {
    pub fn new(clock: HostClock, scale: HostScale) -> Self {
        Self {
            clock,
            now: clock.read(),
            longest_gap: TickSpan::ZERO,
            polled_at: Ticks::default(),
            polls: 0,
            scale,
        }
    }

    #[inline(always)]
    pub fn observe(&mut self, now: Ticks) {
        self.longest_gap = self.longest_gap.max(now.since_reading(self.now));
        self.now = now;
    }

    #[inline(always)]
    pub fn refresh(&mut self) {
        self.observe(self.clock.read());
    }

    /// Reads the clock without counting the time since the last reading as a gap, as after a sleep.
    pub fn resume(&mut self) {
        self.now = self.clock.read();
    }

    /// Timestamps a poll. Call it straight after a poll that returned CQEs.
    #[inline(always)]
    pub fn polled(&mut self) {
        self.polled_at = self.clock.read_ordered();
        self.observe(self.polled_at);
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
