//! A polling thread's view of time. Every reading that it takes anyway also measures its own pauses.

use std::time::Duration;

use crate::clock::TickSpan;
use crate::clock::{HostClock, HostScale, Ticks};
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

    /// After a sleep, which is not a gap.
    pub fn resume(&mut self) {
        self.now = self.clock.read();
    }

    /// Straight after a poll that returned something.
    #[inline(always)]
    pub fn polled(&mut self) {
        self.polled_at = self.clock.read_ordered();
        self.observe(self.polled_at);
    }

    /// Numbers the last poll, once it is known to hold messages that get rows.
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

    /// Zero if it has passed.
    pub fn time_until(&self, moment: Ticks) -> Duration {
        Duration::from_nanos(self.nanos(moment.since_reading(self.now)))
    }
}
