//! The memory that a plan needs at one end.

use super::buffers::Buffers;
use super::{Capture, MessageChannel, credits};
use crate::plan::{Direction, Memory, Plan, Side};

/// The memory that a plan will use at one end, in bytes, computed before any of it is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub buffers: u64,
    /// The part of `buffers` that is in a GPU, and so is not locked memory.
    pub in_gpu: u64,
    /// The part of `buffers` that is in a GPU or in huge pages, which a cgroup's memory limit leaves out.
    pub outside_cgroup: u64,
    /// The work queues and CQs. It is an estimate, since each driver has its own entry sizes.
    pub queues: u64,
    /// An upper bound on the journals. It is unknown for a timed run that is not paced.
    pub records: Option<u64>,
    /// An upper bound on the journals' growth per second, if the run is paced.
    pub records_per_second: Option<u64>,
    pub journals: usize,
}

/// The smallest send WQE, receive WQE and CQE of any NIC, in bytes.
const MIN_SEND_WQE_BYTES: u32 = 32;
const MIN_RECV_WQE_BYTES: u32 = 16;
const MIN_CQE_BYTES: u32 = 32;

impl Footprint {
    /// A lower bound on the data connections' queues and CQs, so that no plan is refused that would fit.
    pub fn min_queue_bytes(plan: &Plan, side: Side) -> u64 {
        let mut bytes = 0;
        if plan.sends(side) {
            let each = MIN_SEND_WQE_BYTES.max(plan.inline_bytes()) + MIN_CQE_BYTES;
            bytes += u64::from(plan.send_queue_size()) * u64::from(each);
        }
        if plan.sends(side.other()) && plan.consumes_receives() {
            bytes += u64::from(plan.rx_depth) * u64::from(MIN_RECV_WQE_BYTES + MIN_CQE_BYTES);
        }
        bytes * u64::from(plan.connections)
    }

    /// The bytes of this end's message buffers, which are in the memory that the plan names.
    pub fn message_buffers(plan: &Plan, side: Side) -> u64 {
        Buffers::total_bytes(plan, side)
    }

    pub fn of(plan: &Plan, side: Side, capture: &Capture) -> Self {
        let message_bytes = Buffers::total_bytes(plan, side);
        let credit_bytes =
            u64::from(plan.threads) * MessageChannel::locked_bytes(credits::MESSAGE_BYTES);
        let memory = plan.memory_of(side);
        let connections = u64::from(plan.connections);
        let send_queue_bytes = if plan.sends(side) {
            u64::from(plan.send_queue_size()) * u64::from(256 + plan.inline_bytes())
                + u64::from(plan.post_list) * 288
        } else {
            0
        };
        let recv_queue_bytes = if plan.sends(side.other()) {
            u64::from(plan.recv_queue_size() + plan.tag_completions()) * 104 + 8192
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
            buffers: message_bytes.saturating_add(credit_bytes),
            in_gpu: if memory.is_gpu() { message_bytes } else { 0 },
            outside_cgroup: if memory == Memory::Host {
                0
            } else {
                message_bytes
            },
            queues: connections * (send_queue_bytes + recv_queue_bytes),
            records: plan.max_count().map(record_bytes),
            records_per_second: plan.rate.map(|rate| record_bytes(rate.ceil() as u64)),
            journals: directions().count() * plan.connections as usize,
        }
    }
}
