//! Fills in the parts of a send WR that differ from one message to the next, and checks the results
//! of reads and atomics.

use super::buffers::{Buffers, Slots};
use super::message::{MessageId, Numbering};
use super::payload::{Payload, check_word, write_word};
use super::recv_mode::last_byte;
use crate::error::Result;
use crate::plan::{Datapath, Plan, Side, TAG_HEADER_BYTES, Verb};
use crate::rdma::{Posting, RemoteMr, SendKind, SendWrChain, tag_header};

pub fn send_kind(plan: &Plan) -> SendKind {
    SendKind {
        verb: plan.op.verb(),
        has_immediate: plan.has_immediate(),
    }
}

/// What a QP that sends the plan's messages is created for. The direct path's is like one for `ibv_post_send`.
pub fn verbs_posting(plan: &Plan) -> Posting {
    match plan.datapath {
        Datapath::Verbs => Posting::Builders(send_kind(plan)),
        Datapath::PostSend | Datapath::Mlx5 => Posting::List,
    }
}

/// A message's tag. Its high bits hold the connection, and the receiver matches on those bits only.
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
    /// The other end's MR for this thread, or with `mr_per_connection` one for each connection.
    targets: Vec<RemoteMr>,
    target_slots: Slots,
}

impl WrBuilder {
    pub fn new(
        plan: &Plan,
        side: Side,
        numbering: Numbering,
        buffers: &Buffers,
        targets: &[RemoteMr],
    ) -> Self {
        Self {
            plan: plan.clone(),
            side,
            numbering,
            buffers: buffers.clone(),
            targets: targets.to_vec(),
            target_slots: buffers.sink_slots.within(targets[0]),
        }
    }

    /// Whether WRs differ in more than their `wr_id`. If they do not, a chain that was composed
    /// once can be posted repeatedly.
    pub fn messages_differ(&self) -> bool {
        let plan = &self.plan;
        plan.signal_every > 1
            || plan.has_immediate()
            || plan.polls_memory()
            || self.addresses_each()
    }

    /// Whether a WR's buffers or operands depend on its message's number.
    fn addresses_each(&self) -> bool {
        self.plan.has_buffer_per_message() || self.plan.op.verb() == Verb::CmpSwap
    }

    /// Gives a new chain the addresses that [`Self::compose`] leaves alone. As in perftest, each WR of a post list keeps a
    /// slot of its own, and a single WR steps through the slots.
    pub fn prepare(&self, wr_chain: &mut SendWrChain, index: usize) {
        let plan = &self.plan;
        if self.addresses_each() {
            return;
        }
        for (wr, number) in (0..plan.post_list as usize).zip(0..) {
            self.address(wr_chain, wr, MessageId { index, number });
        }
        if plan.post_list == 1
            && (!plan.op.is_addressed() || self.target_slots.is_spread())
            && let Some(slots) = self.buffers.source_slots.spread(index)
        {
            wr_chain.rotate_through(slots);
        }
    }

    /// Points a WR at its message's slots.
    fn address(&self, wr_chain: &mut SendWrChain, wr: usize, id: MessageId) {
        let local = self.buffers.source_slots.offset(id);
        wr_chain.set_payload(wr, local, self.plan.wire_size());
        match self.plan.op.verb() {
            Verb::Send => {}
            Verb::Write | Verb::Read => {
                let (target, offset) = self.target(id);
                wr_chain.set_target(wr, target, offset);
            }
            Verb::FetchAdd => {
                let (target, offset) = self.target(id);
                wr_chain.set_atomic(wr, target, offset, 1, 0);
            }
            Verb::CmpSwap => {
                // Each remote word counts the atomics on it, so every compare-and-swap succeeds.
                let count = self.target_slots.earlier_uses(id);
                let (target, offset) = self.target(id);
                wr_chain.set_atomic(wr, target, offset, count, count + 1);
            }
        }
    }

    /// The other end's MR for a message, and the offset of its slot in that.
    #[inline]
    fn target(&self, id: MessageId) -> (RemoteMr, usize) {
        match self.targets[..] {
            [shared] => (shared, self.target_slots.offset(id)),
            _ => (
                self.targets[id.index],
                self.target_slots.offset(MessageId { index: 0, ..id }),
            ),
        }
    }

    /// Fills in `wr_chain` to post `count` messages from `first` on. `end` is one past the last
    /// message of the warm-up or the run, which is always signalled.
    #[inline(never)]
    pub fn compose(&self, wr_chain: &mut SendWrChain, first: MessageId, count: u32, end: u64) {
        let plan = &self.plan;
        for (wr, number) in (0..count as usize).zip(first.number..) {
            let id = MessageId { number, ..first };
            if plan.signal_every > 1 {
                let position = number.checked_sub(plan.warmup).unwrap_or(number) + 1;
                let is_last = number + 1 == end;
                let is_signalled = position.is_multiple_of(plan.signal_every.into()) || is_last;
                wr_chain.set_signalled(wr, is_signalled);
            }
            if plan.has_immediate() {
                wr_chain.set_immediate(wr, number as u32);
            }
            if plan.has_buffer_per_message()
                && let Err(error) = self.fill(id, self.buffers.source_slots.offset(id))
            {
                return wr_chain.fail_next_post(error);
            }
            if plan.polls_memory() {
                let last = self.buffers.source_slots.offset(id) + plan.size as usize - 1;
                self.buffers.source.write(last, &[last_byte(number)]);
            }
            if self.addresses_each() {
                self.address(wr_chain, wr, id);
            }
        }
    }

    /// Writes a message's tag header, and with `--verify` its payload. The buffer of a read or an
    /// atomic gets the inverse of the expected result, so that stale data cannot pass.
    fn fill(&self, id: MessageId, mut offset: usize) -> Result<()> {
        let plan = &self.plan;
        let source = &self.buffers.source;
        let connection = self.numbering.connection(id.index);
        if plan.op.is_tagged() {
            source.write(offset, &tag_header(tag(connection, id.number)));
            offset += TAG_HEADER_BYTES as usize;
        }
        if !plan.verify {
            return Ok(());
        }
        match plan.op.verb() {
            Verb::Read => self.remote_payload(id).opposite().write(source, offset),
            Verb::FetchAdd | Verb::CmpSwap => write_word(source, offset, !id.number),
            Verb::Send | Verb::Write => {
                Payload::new(self.side, connection, id.number, plan.size).write(source, offset)
            }
        }
    }

    /// The payload that the other end holds for this connection's reads.
    fn remote_payload(&self, id: MessageId) -> Payload {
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

    /// Checks the data that a completed read or atomic returned.
    pub fn check_result(&self, id: MessageId) -> Result<()> {
        let source = &self.buffers.source;
        let offset = self.buffers.source_slots.offset(id);
        let checked = match self.plan.op.verb() {
            Verb::Read => self.remote_payload(id).check(source, offset),
            _ => check_word(source, offset, id.number),
        };
        checked.map_err(|error| error.within(self.numbering.message(id)))
    }
}
