//! The receiving side of each operation: checking a message's length, immediate and payload.

use std::sync::Arc;

use super::RecvState;
use crate::engine::buffers::{Buffers, Slots};
use crate::engine::message::{MessageId, Numbering};
use crate::engine::payload::{Payload, corrupted};
use crate::error::Result;
use crate::plan::{Plan, Side, Verb};
use crate::rdma::{Completion, MemoryRegion};

pub struct RecvValidator {
    pub numbering: Numbering,
    pub sink: Arc<MemoryRegion>,
    pub slots: Slots,
    /// What a message's completion reports, without headers.
    length: u32,
    /// False for a write's immediate data on iWARP. That is a message of its own there, which need not give the write's length.
    checks_length: bool,
    checks_contents: bool,
    has_immediate: bool,
    /// The payload's size, if it is checked.
    verified: Option<u32>,
    /// Whether the payload comes by RDMA write, so that the sender chooses its slot.
    is_written: bool,
    sender: Side,
}

impl RecvValidator {
    pub fn new(plan: &Plan, side: Side, numbering: Numbering, buffers: &Buffers) -> Self {
        Self {
            numbering,
            sink: buffers.sink.clone(),
            slots: buffers.sink_slots,
            length: if plan.announces_writes() {
                0
            } else {
                plan.size
            },
            checks_length: !(plan.op.is_addressed()
                && plan.has_immediate()
                && buffers.sink.pd().device().is_iwarp()),
            checks_contents: plan.has_immediate() || plan.verify,
            has_immediate: plan.has_immediate(),
            verified: plan.verify.then_some(plan.size),
            is_written: plan.op.verb() == Verb::Write,
            sender: side.other(),
        }
    }

    /// The length that a message must have, if nothing else about it is checked.
    #[inline(always)]
    pub fn only_length(&self) -> Option<u32> {
        (!self.checks_contents).then_some(self.length)
    }

    /// `receive` names the slot that was posted, where `header` bytes precede the payload.
    #[inline(always)]
    pub fn validate(
        &self,
        completion: &Completion,
        id: MessageId,
        receive: MessageId,
        header: u32,
        state: &mut RecvState,
    ) {
        if (completion.byte_len() != self.length + header || self.checks_contents)
            && let Err(error) = self.validate_fully(completion, id, receive, header)
        {
            state.fail(error.within(self.numbering.message(id)));
        }
    }

    #[inline(never)]
    fn validate_fully(
        &self,
        completion: &Completion,
        id: MessageId,
        receive: MessageId,
        header: u32,
    ) -> Result<()> {
        if self.checks_length && completion.byte_len() != self.length + header {
            let length = i64::from(completion.byte_len()) - i64::from(header);
            return Err(corrupted(format!(
                "{length} bytes arrived instead of {}",
                self.length
            )));
        }
        if self.has_immediate && completion.immediate() != Some(id.number as u32) {
            let found = completion
                .immediate()
                .map_or_else(|| "missing".to_owned(), |found| format!("{found:#x}"));
            return Err(corrupted(format!(
                "the immediate data is {found} instead of {:#x}",
                id.number as u32
            )));
        }
        let Some(bytes) = self.verified else {
            return Ok(());
        };
        let slot = if self.is_written { id } else { receive };
        let payload = Payload::new(
            self.sender,
            self.numbering.connection(id.index),
            id.number,
            bytes,
        );
        payload.check(&self.sink, self.slots.offset(slot) + header as usize)
    }
}
