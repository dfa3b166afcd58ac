//! The memory that a plan needs at one end.

use super::buffers::Buffers;
use super::{Capture, MessageChannel, credits};
use crate::plan::{Direction, Plan, Side};

/// What a plan will take at one end, in bytes, worked out before any of it is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub buffers: u64,
    /// An estimate, since each driver has its own sizes.
    pub queues: u64,
    /// At most. Unknown for a timed run that is not paced.
    pub records: Option<u64>,
    /// The most that a second adds to the records, if the run is paced.
    pub records_per_second: Option<u64>,
    pub journals: usize,
}

impl Footprint {
    pub fn of(plan: &Plan, side: Side, capture: &Capture) -> Self {
        let worker = |thread| {
            let (source, sink) = Buffers::sizes(plan, side, plan.connections_of(thread).count());
            source
                .saturating_add(sink)
                .saturating_add(MessageChannel::locked_bytes(credits::MESSAGE_BYTES))
        };
        let (connections, words) = (u64::from(plan.connections), |each: u32| u64::from(each));
        let sends = if plan.sends(side) {
            words(plan.send_queue_size()) * words(128 + plan.inline) + words(plan.post_list) * 288
        } else {
            0
        };
        let receives = if plan.sends(side.other()) {
            words(plan.rx_depth + plan.tag_completions()) * 104 + 8192
        } else {
            0
        };
        let directions = || {
            Direction::ALL
                .iter()
                .filter(|&&direction| plan.has_stream(side, direction))
        };
        let record_bytes = |count: u64| {
            let words = directions().map(|&direction| {
                capture
                    .layout(direction)
                    .journal_words(plan, side, direction, count)
            });
            words
                .fold(0, u64::saturating_add)
                .saturating_mul(8 * connections)
        };
        Self {
            buffers: (0..plan.threads).map(worker).fold(0, u64::saturating_add),
            queues: connections * (sends + receives),
            records: plan.max_count().map(record_bytes),
            records_per_second: plan.rate.map(|rate| record_bytes(rate.ceil() as u64)),
            journals: directions().count() * plan.connections as usize,
        }
    }
}
