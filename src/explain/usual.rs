//! The rule for "slow".

use serde::{Deserialize, Serialize};

use crate::plan::{Direction, Side};
use crate::trace::clamp_time;

/// A slow message takes more than this many times the usual time.
const SLOW_FACTOR: i64 = 3;
/// A slow message also takes this much longer than usual. Less is the jitter of timer ticks and interrupts.
pub(super) const MIN_EXCESS_NS: i64 = 1_000_000;
/// A message that waited through a stall this long is slow, however long its stream usually takes.
pub(super) const LONG_STALL_NS: i64 = 50_000_000;

/// What one stream's statistics say about its times. Unknown values are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamTimes {
    /// The median round trip, or else the median latency.
    pub transit_ns: i64,
    /// The median latency, which on `rx` rows is one way.
    pub latency_ns: i64,
    /// The median time from the NIC's stamp to the poll.
    pub poll_delay_ns: i64,
    /// The longest time of a message, from when it was due until its poll.
    pub slowest_ns: i64,
    pub clock_bound_ns: i64,
    pub lost: u64,
    pub unsent: u64,
}

impl StreamTimes {
    /// A one-way time can be negative by the clocks' error, and a file can hold any number.
    fn clamped(self) -> Self {
        let positive = |nanos| clamp_time(nanos).max(0);
        Self {
            transit_ns: positive(self.transit_ns),
            latency_ns: positive(self.latency_ns),
            poll_delay_ns: positive(self.poll_delay_ns),
            clock_bound_ns: positive(self.clock_bound_ns),
            ..self
        }
    }

    pub(super) fn usual_ns(&self) -> i64 {
        self.transit_ns + self.poll_delay_ns
    }

    /// The longest time that is not slow.
    pub(super) fn limit_ns(&self) -> i64 {
        (SLOW_FACTOR * self.usual_ns()).max(self.usual_ns() + MIN_EXCESS_NS)
    }
}

/// The times of each stream that has rows: client tx, client rx, server tx and server rx.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[Option<StreamTimes>; 4]")]
pub struct UsualTimes([Option<StreamTimes>; 4]);

impl From<[Option<StreamTimes>; 4]> for UsualTimes {
    fn from(streams: [Option<StreamTimes>; 4]) -> Self {
        Self(streams.map(|times| times.map(StreamTimes::clamped)))
    }
}

pub(super) fn stream_number(side: Side, direction: Direction) -> usize {
    2 * side as usize + direction as usize
}

impl UsualTimes {
    pub fn set(&mut self, side: Side, direction: Direction, times: StreamTimes) {
        self.0[stream_number(side, direction)] = Some(times.clamped());
    }

    /// For a part of a run that leaves out its end, where the unsent messages belong.
    pub fn forget_unsent(&mut self) {
        for times in self.0.iter_mut().flatten() {
            times.unsent = 0;
        }
    }

    /// Takes what is usual from an earlier time, for the streams that had any then.
    #[must_use]
    pub fn with_medians_of(mut self, earlier: &Self) -> Self {
        for (now, then) in self.0.iter_mut().zip(&earlier.0) {
            if let (Some(now), Some(then)) = (now, then) {
                now.transit_ns = then.transit_ns;
                now.latency_ns = then.latency_ns;
                now.poll_delay_ns = then.poll_delay_ns;
            }
        }
        self
    }

    /// Whether the usual message of some stream would have counted as slow at an earlier time.
    pub fn is_slow_beside(&self, earlier: &Self) -> bool {
        self.0.iter().zip(&earlier.0).any(|pair| match pair {
            (Some(now), Some(then)) => now.usual_ns() - now.clock_bound_ns > then.limit_ns(),
            _ => false,
        })
    }

    pub(super) fn of(&self, side: Side, direction: Direction) -> Option<&StreamTimes> {
        self.0[stream_number(side, direction)].as_ref()
    }

    /// The longest time that is slow on no stream.
    pub(super) fn widest_limit_ns(&self) -> i64 {
        let limits = self.0.iter().flatten().map(StreamTimes::limit_ns);
        limits.max().unwrap_or(MIN_EXCESS_NS)
    }

    /// Whether any message was lost, unsent or slow by its own time.
    pub(super) fn has_late_messages(&self) -> bool {
        let has_any = |times: &StreamTimes| {
            times.lost > 0 || times.unsent > 0 || times.slowest_ns > times.limit_ns()
        };
        self.0.iter().flatten().any(has_any)
    }
}
