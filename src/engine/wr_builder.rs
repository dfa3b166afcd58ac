//! The sending side of each operation: what differs from one message to the next.

use super::buffers::Buffers;
use super::message::{MessageId, Numbering};
use super::payload::{Payload, corrupted};
use crate::error::Result;
use crate::plan::{Op, Plan, Side, TAG_HEADER_BYTES};
use crate::rdma::{RemoteMr, SendKind, SendWrChain};
use crate::sys;

pub fn send_kind(plan: &Plan) -> SendKind {
    match plan.op {
        Op::Send | Op::SendImm | Op::Tagged if plan.has_immediate() => SendKind::SendWithImmediate,
        Op::Send | Op::SendImm | Op::Tagged => SendKind::Send,
        Op::Write => SendKind::Write,
        Op::WriteImm => SendKind::WriteWithImmediate,
        Op::Read => SendKind::Read,
        Op::FetchAdd => SendKind::FetchAndAdd,
        Op::CmpSwap => SendKind::CompareAndSwap,
    }
}

/// A tag names the connection in its high bits, which are all that the receiver matches on.
pub fn tag(connection: u32, number: u64) -> u64 {
    MessageId {
        index: connection as usize,
        number,
    }
    .pack()
}

/// The eager tag-matching header.
pub fn tag_header(tag: u64) -> [u8; TAG_HEADER_BYTES as usize] {
    let mut header = [0; TAG_HEADER_BYTES as usize];
    header[0] = sys::IBV_TMH_EAGER as u8;
    header[8..].copy_from_slice(&tag.to_be_bytes());
    header
}

pub struct WrBuilder {
    plan: Plan,
    side: Side,
    numbering: Numbering,
    buffers: Buffers,
    target: RemoteMr,
}

impl WrBuilder {
    pub fn new(
        plan: &Plan,
        side: Side,
        numbering: Numbering,
        buffers: &Buffers,
        target: RemoteMr,
    ) -> Self {
        Self {
            plan: plan.clone(),
            side,
            numbering,
            buffers: buffers.clone(),
            target,
        }
    }

    /// If not, a list that was composed once can be posted again and again.
    pub fn messages_differ(&self) -> bool {
        let plan = &self.plan;
        plan.signal_every > 1
            || plan.has_immediate()
            || plan.has_buffer_per_message()
            || plan.op == Op::CmpSwap
    }

    /// Readies `list` to post `count` messages from `first` on. `end` follows the last of the warm-up or the run.
    #[inline(never)]
    pub fn compose(&self, list: &mut SendWrChain, first: MessageId, count: u32, end: u64) {
        let plan = &self.plan;
        for (place, number) in list.places(count).zip(first.number..) {
            let id = MessageId { number, ..first };
            if plan.signal_every > 1 {
                let position = number.checked_sub(plan.warmup).unwrap_or(number) + 1;
                list.set_signalled(
                    place,
                    position.is_multiple_of(plan.signal_every.into()) || number + 1 == end,
                );
            }
            if plan.has_immediate() {
                list.set_immediate(place, number as u32);
            }
            if plan.has_buffer_per_message() {
                let offset = self.buffers.source_slots.offset(id);
                self.fill(id, offset);
                list.set_payload(place, offset, plan.wire_size());
            }
            if plan.op.is_addressed() {
                // Each connection's counter equals the number of atomics so far, so every swap succeeds.
                let offset = self.buffers.sink_slots.offset(id);
                match plan.op {
                    Op::FetchAdd => list.set_atomic(place, self.target, offset, 1, 0),
                    Op::CmpSwap => list.set_atomic(place, self.target, offset, number, number + 1),
                    _ => list.set_target(place, self.target, offset),
                }
            }
        }
    }

    fn fill(&self, id: MessageId, mut offset: usize) {
        let (plan, source, connection) = (
            &self.plan,
            &self.buffers.source,
            self.numbering.connection(id.index),
        );
        if plan.op == Op::Tagged {
            source.write(offset, &tag_header(tag(connection, id.number)));
            offset += TAG_HEADER_BYTES as usize;
        }
        match plan.op {
            _ if !plan.verify => {}
            Op::Read => self.readable(id).opposite().write(source, offset),
            Op::FetchAdd | Op::CmpSwap => source.write(offset, &(!id.number).to_ne_bytes()),
            _ => Payload::new(self.side, connection, id.number, plan.size).write(source, offset),
        }
    }

    fn readable(&self, id: MessageId) -> Payload {
        Payload::new(
            self.side.other(),
            self.numbering.connection(id.index),
            0,
            self.plan.size,
        )
    }

    pub fn checks_results(&self) -> bool {
        self.plan.verify && self.plan.op.fetches()
    }

    /// Checks what a completed read or atomic brought back.
    pub fn check_result(&self, id: MessageId) -> Result<()> {
        let (source, offset) = (&self.buffers.source, self.buffers.source_slots.offset(id));
        let checked = match self.plan.op {
            Op::Read => self.readable(id).check(source, offset),
            _ => match u64::from_ne_bytes(source.read_array(offset)) {
                found if found == id.number => Ok(()),
                found => Err(corrupted(format!(
                    "the atomic returned {found} at offset 0 instead of {}",
                    id.number
                ))),
            },
        };
        checked.map_err(|error| error.within(self.numbering.message(id)))
    }
}
