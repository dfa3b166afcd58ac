//! Write ping-pong: a plain write gives its target no CQE, so the target polls the last byte of its buffer, as
//! `ib_write_lat` does.

use std::sync::atomic::{Ordering, fence};

use super::{RecvMode, RecvState, RecvValidator};
use crate::engine::message::MessageId;
use crate::engine::payload::{Payload, corrupted};
use crate::error::Result;
use crate::plan::{Plan, Side};
use crate::rdma::{Completion, Completions, Cq, CqeExtras};

/// The last byte of a message. It differs from the one before it, and the first differs from a zeroed buffer.
#[inline(always)]
pub fn last_byte(number: u64) -> u8 {
    (number + 1) as u8
}

struct PolledByte {
    offset: usize,
    /// The number of the message that is awaited.
    next: u64,
    /// The byte as it was last read.
    seen: u8,
}

pub struct Written {
    validator: RecvValidator,
    bytes: Vec<PolledByte>,
    /// Where the next poll starts, so that a small `--poll-batch` starves no connection.
    cursor: usize,
    /// With `--verify`: the sender, and the payload's bytes before the last.
    verified: Option<(Side, u32)>,
}

impl Written {
    pub fn new(plan: &Plan, side: Side, connections: usize, validator: RecvValidator) -> Self {
        let polled = |index| PolledByte {
            offset: validator.slots.first_offset(index) + plan.size as usize - 1,
            next: 0,
            seen: 0,
        };
        Self {
            bytes: (0..connections).map(polled).collect(),
            cursor: 0,
            verified: plan.verify.then_some((side.other(), plan.size - 1)),
            validator,
        }
    }

    #[inline(always)]
    fn check(&self, id: MessageId) -> Result<()> {
        let RecvValidator {
            sink,
            slots,
            numbering,
            ..
        } = &self.validator;
        let found = self.bytes[id.index].seen;
        if found != last_byte(id.number) {
            return Err(corrupted(format!(
                "the last byte is {found:#04x} instead of {:#04x}",
                last_byte(id.number)
            )));
        }
        let Some((sender, bytes)) = self.verified else {
            return Ok(());
        };
        Payload::new(sender, numbering.connection(id.index), id.number, bytes)
            .check_while_arriving(sink, slots.first_offset(id.index))
    }
}

impl RecvMode for Written {
    #[inline(always)]
    fn poll(&mut self, _: &mut Cq, found: &mut Completions) -> Result<usize> {
        found.clear();
        for _ in 0..self.bytes.len() {
            let index = self.cursor;
            self.cursor = if index + 1 < self.bytes.len() {
                index + 1
            } else {
                0
            };
            let polled = &mut self.bytes[index];
            let [byte] = self.validator.sink.read_array(polled.offset);
            if byte != std::mem::replace(&mut polled.seen, byte) {
                // The clock and the payload must be read after the byte.
                fence(Ordering::Acquire);
                found.push_success(
                    MessageId {
                        index,
                        number: polled.next,
                    }
                    .pack(),
                );
                polled.next += 1;
                if found.is_full() {
                    break;
                }
            }
        }
        Ok(found.count())
    }

    #[inline(always)]
    fn identify(
        &mut self,
        completion: &Completion,
        _: &mut CqeExtras,
        state: &mut RecvState,
    ) -> Option<MessageId> {
        let id = MessageId::unpack(completion.id());
        if let Err(error) = self.check(id) {
            state.fail(error.within(self.validator.numbering.message(id)));
        }
        Some(id)
    }

    fn refill(&mut self, _: usize, _: u64) -> Result<()> {
        Ok(())
    }
}
