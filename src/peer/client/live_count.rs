//! Counts and times the client's messages while a run goes on, from its own records alone.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::clock::{HostNs, TickSpan, Ticks};
use crate::engine::RecentRecords;
use crate::plan::{Direction, Pattern};
use crate::trace::{RingReader, Rows, RunInfo, Trace};

/// What happened between two calls of [`LiveCount::advance`].
#[derive(Clone, Copy, Default)]
pub struct LiveStep {
    /// The sends that completed.
    pub messages: u64,
    pub lost: u64,
    /// Whether some times are missing, because their records were overwritten first.
    pub is_behind: bool,
}

pub struct LiveCount {
    recent: Arc<RecentRecords>,
    peer_lost: Arc<AtomicU64>,
    /// For each stream, the messages below this have been counted.
    counted_below: HashMap<(u32, Direction), u64>,
    lost: u64,
}

impl LiveCount {
    pub(super) fn new(recent: &Arc<RecentRecords>, peer_lost: Arc<AtomicU64>) -> Self {
        Self {
            counted_below: recent.ring.streams().map(|stream| (stream, 0)).collect(),
            recent: recent.clone(),
            peer_lost,
            lost: 0,
        }
    }

    pub fn message_bytes(&self) -> u32 {
        self.recent.plan().size
    }

    /// The timeline's zero.
    pub fn started(&self) -> HostNs {
        self.recent.scale().ns(self.recent.started)
    }

    /// When the loops ended, if they have.
    pub fn ended(&self) -> Option<HostNs> {
        Some(self.recent.scale().ns(*self.recent.ended.get()?))
    }

    fn ticks_at(&self, time: HostNs) -> Ticks {
        let scale = self.recent.scale();
        scale.start.ticks + TickSpan(((time - scale.start.ns) as f64 / scale.ns_per_tick) as i64)
    }

    /// Whether all the records up to this time can be read.
    pub fn has_reached(&self, time: HostNs) -> bool {
        self.ended().is_some() || self.recent.ring.complete_until() >= self.ticks_at(time)
    }

    /// Takes the messages that were polled before `until`, and gives `record` each one's round trip in ping-pong, or
    /// else its time from post to completion.
    pub fn advance(&mut self, until: HostNs, mut record: impl FnMut(i64)) -> LiveStep {
        let (until, plan, ring) = (self.ticks_at(until), self.recent.plan(), &self.recent.ring);
        let is_pingpong = plan.pattern == Pattern::Pingpong;
        let timed = if is_pingpong {
            Direction::Rx
        } else {
            Direction::Tx
        };
        let before = self.counted_below.clone();
        let mut step = LiveStep::default();
        for (&stream, below) in &mut self.counted_below {
            *below = ring.completed_before(stream, until).max(*below);
            if stream.1 == Direction::Tx {
                step.messages += *below - before[&stream];
            }
        }
        // A round trip needs its request's post, whenever that completed.
        let range_of = |(connection, direction)| match direction == timed || is_pingpong {
            true => before[&(connection, timed)]..self.counted_below[&(connection, timed)],
            false => 0..0,
        };
        let read = self.recent.recording(range_of).is_some_and(|recording| {
            let mut trace = Trace::new(RunInfo::new(plan.clone(), 0));
            trace.join(recording, None);
            let rows = trace.for_each_row(|row| {
                let time = if is_pingpong {
                    row.rtt_ns
                } else {
                    row.latency_ns
                };
                time.into_iter().for_each(&mut record);
                Ok(())
            });
            rows.is_ok()
        });
        step.is_behind = !read;
        for (&stream, &below) in &self.counted_below {
            let needed = match is_pingpong {
                true => below.min(self.counted_below[&(stream.0, timed)]),
                false => below,
            };
            ring.release(RingReader::Intervals, stream, needed);
        }
        let lost = (self.recent.lost_at(until)).saturating_add(self.peer_lost.load(Relaxed));
        step.lost = lost.saturating_sub(self.lost);
        self.lost = self.lost.max(lost);
        step
    }
}
