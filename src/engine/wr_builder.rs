//! The sending side of each operation: what differs from one message to the next.

use super::buffers::Buffers;
use super::message::{MessageId, Numbering};
use super::payload::{Payload, corrupted};
use crate::error::Result;
use crate::plan::Verb;
use crate::plan::{Plan, Side, TAG_HEADER_BYTES};
use crate::rdma::tag_header;
use crate::rdma::{RemoteMr, SendKind, SendWrChain};

pub fn send_kind(plan: &Plan) -> SendKind {
    SendKind {
        verb: plan.op.verb(),
        has_immediate: plan.has_immediate(),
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
            || plan.op.verb() == Verb::CmpSwap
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
                match plan.op.verb() {
                    Verb::FetchAdd => list.set_atomic(place, self.target, offset, 1, 0),
                    Verb::CmpSwap => {
                        list.set_atomic(place, self.target, offset, number, number + 1)
                    }
                    Verb::Send | Verb::Write | Verb::Read => {
                        list.set_target(place, self.target, offset)
                    }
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
        if plan.op.is_tagged() {
            source.write(offset, &tag_header(tag(connection, id.number)));
            offset += TAG_HEADER_BYTES as usize;
        }
        match plan.op.verb() {
            _ if !plan.verify => {}
            Verb::Read => self.readable(id).opposite().write(source, offset),
            Verb::FetchAdd | Verb::CmpSwap => source.write(offset, &(!id.number).to_ne_bytes()),
            Verb::Send | Verb::Write => {
                Payload::new(self.side, connection, id.number, plan.size).write(source, offset)
            }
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
        let checked = match self.plan.op.verb() {
            Verb::Read => self.readable(id).check(source, offset),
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
