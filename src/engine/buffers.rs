//! The offset of each message in a thread's two MRs. Both ends compute the same layout from the
//! plan.

use std::sync::Arc;

use super::message::{MessageId, Numbering};
use super::payload::Payload;
use crate::error::Result;
use crate::plan::{Pattern, Plan, Side, Verb};
use crate::rdma::{Access, MemoryRegion, Pd, Placement, RegionShape, RemoteMr, SlotRange};

const CACHE_LINE: u64 = 64;
/// When payloads are not read, connections get separate buffers only up to this total and then
/// share them, to stay within RLIMIT_MEMLOCK.
const MAX_UNSHARED_BYTES: u64 = 1 << 20;
/// A connection's small messages step through this many bytes, as perftest's do. DMA to a single cache line, and atomics
/// on a single word, would wait for each other.
const SPREAD_BYTES: u64 = 4096;
/// The most that spreading makes of an MR. With more connections than fill it, each gets fewer slots.
const MAX_SPREAD_BYTES: u64 = 256 << 10;
/// An MR for one connection starts on a page of its own, as a separate allocation would.
const MR_ALIGNMENT: u64 = 4096;

/// The layout of an MR, as equal slots that each hold one message.
#[derive(Clone, Copy)]
pub struct Slots {
    /// The size of one slot in bytes, without its padding.
    pub size: u32,
    stride: u64,
    per_connection: u64,
    /// The number of groups of `per_connection` slots. Connections share groups if there are fewer
    /// groups than connections.
    groups: u64,
    group_stride: u64,
    /// Whether each group is an MR of its own.
    has_mr_per_group: bool,
    /// Whether a connection has several slots only to spread its messages, so that any slot suits any message.
    is_spread: bool,
}

impl Slots {
    fn new(plan: &Plan, connections: usize, size: u32, in_flight: u32) -> Self {
        let stride = u64::from(size).next_multiple_of(CACHE_LINE);
        // An end that polls memory watches one address for each connection.
        let is_distinct = plan.has_buffer_per_message() && !plan.polls_memory();
        let is_unshared =
            is_distinct || plan.op.is_atomic() || plan.polls_memory() || plan.mr_per_connection;
        let max_groups = if is_unshared {
            u64::MAX
        } else {
            MAX_UNSHARED_BYTES / stride.max(1)
        };
        let groups = max_groups.min(connections as u64).max(1);
        let per_connection = if is_distinct {
            in_flight.into()
        } else if plan.pattern == Pattern::Pingpong || plan.depth == 1 || stride == 0 {
            // One message at a time waits for no other, and perftest's latency tests use one address too.
            1
        } else {
            (SPREAD_BYTES.min(MAX_SPREAD_BYTES / groups) / stride).max(1)
        };
        let group_stride = match per_connection * stride {
            bytes if plan.mr_per_connection => bytes.max(1).next_multiple_of(MR_ALIGNMENT),
            bytes => bytes,
        };
        Self {
            size,
            stride,
            per_connection,
            groups,
            group_stride,
            has_mr_per_group: plan.mr_per_connection,
            is_spread: !is_distinct && per_connection > 1,
        }
    }

    /// The layout of the MR that sends and writes take their data from, and that reads and atomics
    /// put their results in.
    pub fn source(plan: &Plan, connections: usize) -> Self {
        Self::new(plan, connections, plan.wire_size(), plan.depth)
    }

    /// The layout of the MR that receives fill, and that the other end's writes, reads and atomics
    /// address.
    pub fn sink(plan: &Plan, connections: usize) -> Self {
        let size = plan.wire_size() + plan.transport.properties().recv_header_bytes;
        let in_flight = if plan.op.fetches() {
            1
        } else {
            plan.rx_depth + plan.tags.unwrap_or(0)
        };
        Self::new(plan, connections, size, in_flight)
    }

    pub fn bytes(&self) -> u64 {
        self.groups.saturating_mul(self.group_stride)
    }

    fn shape(&self, remote: Access) -> RegionShape {
        if !self.has_mr_per_group {
            return RegionShape::whole(self.bytes(), remote);
        }
        RegionShape {
            parts: self.groups as usize,
            part_bytes: self.group_stride as usize,
            remote,
        }
    }

    pub fn are_distinct(&self) -> bool {
        self.per_connection > 1 && !self.is_spread
    }

    pub fn is_spread(&self) -> bool {
        self.is_spread
    }

    /// The slots that the connection's messages are spread over, if they are.
    pub fn spread(&self, index: usize) -> Option<SlotRange> {
        self.is_spread.then(|| SlotRange {
            first_offset: self.first_offset(index),
            stride: self.stride as usize,
            count: self.per_connection as usize,
        })
    }

    /// This layout as the other end's `target` has it. Release 0.1.0 spreads nothing.
    pub fn within(self, target: RemoteMr) -> Self {
        if !self.is_spread || self.has_mr_per_group || target.bytes >= self.bytes() {
            return self;
        }
        Self {
            per_connection: 1,
            group_stride: self.stride,
            is_spread: false,
            ..self
        }
    }

    /// How many earlier messages of its connection have used a message's slot.
    pub fn earlier_uses(&self, id: MessageId) -> u64 {
        id.number / self.per_connection
    }

    /// The offset of a message's slot. A connection's messages use its slots in rotation.
    #[inline]
    pub fn offset(&self, id: MessageId) -> usize {
        let group = id.index as u64 % self.groups;
        (group * self.group_stride + id.number % self.per_connection * self.stride) as usize
    }

    pub fn first_offset(&self, index: usize) -> usize {
        self.offset(MessageId { index, number: 0 })
    }
}

#[derive(Clone)]
pub struct Buffers {
    pub source: Arc<MemoryRegion>,
    pub source_slots: Slots,
    pub sink: Arc<MemoryRegion>,
    pub sink_slots: Slots,
}

impl Buffers {
    /// The memory that all of an end's threads take for their source and sink MRs.
    pub fn total_bytes(plan: &Plan, side: Side) -> u64 {
        let unit = Placement::unit_bytes(plan.memory_of(side));
        let if_sends = |side, slots: Slots| {
            let bytes = slots.bytes().max(1).checked_next_multiple_of(unit);
            if plan.sends(side) {
                bytes.unwrap_or(u64::MAX)
            } else {
                0
            }
        };
        let of_thread = |thread| {
            let connections = plan.connections_of(thread).count();
            if_sends(side, Slots::source(plan, connections))
                .saturating_add(if_sends(side.other(), Slots::sink(plan, connections)))
        };
        (0..plan.threads)
            .map(of_thread)
            .fold(0, u64::saturating_add)
    }

    pub fn new(
        pd: &Arc<Pd>,
        placement: &Placement,
        plan: &Plan,
        side: Side,
        numbering: Numbering,
        connections: usize,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        // On iWARP a read response is placed like an RDMA write, so the local MR needs remote write
        // access.
        let source_access = if plan.op.fetches() && pd.device().is_iwarp() {
            Access::Write
        } else {
            Access::LocalOnly
        };
        let sink_access = match plan.op.verb() {
            _ if !plan.sends(side.other()) => Access::LocalOnly,
            Verb::Send => Access::LocalOnly,
            Verb::Write => Access::Write,
            Verb::Read => Access::Read,
            Verb::FetchAdd | Verb::CmpSwap => Access::Atomic,
        };
        let source_slots = Slots::source(plan, connections);
        let sink_slots = Slots::sink(plan, connections);
        let mut region = |sender, slots: Slots, access| {
            if plan.sends(sender) {
                MemoryRegion::placed(pd, placement, slots.shape(access), tick)
            } else {
                // Only the empty first message uses it.
                MemoryRegion::new(pd, 0, access)
            }
        };
        let source = region(side, source_slots, source_access)?;
        let sink = region(side.other(), sink_slots, sink_access)?;
        if plan.verify && sink_access == Access::Read {
            for index in 0..connections {
                Payload::new(side, numbering.connection(index), 0, plan.size)
                    .write(&sink, sink_slots.first_offset(index))?;
                tick()?;
            }
        }
        Ok(Self {
            source,
            source_slots,
            sink,
            sink_slots,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_an_mr_for_each_connection_every_slot_lies_in_its_connections_mr() {
        for (size, verify) in [(0, false), (100, false), (100, true), (3 << 20, false)] {
            let plan = Plan {
                size,
                verify,
                mr_per_connection: true,
                ..Plan::default()
            };
            let slots = Slots::sink(&plan, 5);
            let shape = slots.shape(Access::Write);
            assert_eq!(shape.parts, 5);
            for (index, number) in
                (0..5).flat_map(|index| (0..600).map(move |number| (index, number)))
            {
                let first = slots.offset(MessageId { index, number });
                let last = first + size.max(1) as usize - 1;
                assert_eq!([first, last].map(|at| at / shape.part_bytes), [index; 2]);
            }
        }
    }
}
