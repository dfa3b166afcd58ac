//! The memory that a plan needs at one end.

use super::buffers::Buffers;
use super::{Capture, MessageChannel, credits};
use crate::plan::{Direction, Plan, Side};

/// The memory that a plan will use at one end, in bytes, computed before any of it is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub buffers: u64,
    /// The work queues and CQs. It is an estimate, since each driver has its own entry sizes.
    pub queues: u64,
    /// An upper bound on the journals. It is unknown for a timed run that is not paced.
    pub records: Option<u64>,
    /// An upper bound on the journals' growth per second, if the run is paced.
    pub records_per_second: Option<u64>,
    pub journals: usize,
}

impl Footprint {
    pub fn of(plan: &Plan, side: Side, capture: &Capture) -> Self {
        let thread_buffer_bytes = |thread| {
            let (source, sink) = Buffers::sizes(plan, side, plan.connections_of(thread).count());
            source
                .saturating_add(sink)
                .saturating_add(MessageChannel::locked_bytes(credits::MESSAGE_BYTES))
        };
        let connections = u64::from(plan.connections);
        let send_queue_bytes = if plan.sends(side) {
            u64::from(plan.send_queue_size()) * u64::from(128 + plan.inline)
                + u64::from(plan.post_list) * 288
        } else {
            0
        };
        let recv_queue_bytes = if plan.sends(side.other()) {
            u64::from(plan.rx_depth + plan.tag_completions()) * 104 + 8192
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
            buffers: (0..plan.threads)
                .map(thread_buffer_bytes)
                .fold(0, u64::saturating_add),
            queues: connections * (send_queue_bytes + recv_queue_bytes),
            records: plan.max_count().map(record_bytes),
            records_per_second: plan.rate.map(|rate| record_bytes(rate.ceil() as u64)),
            journals: directions().count() * plan.connections as usize,
        }
    }
}
