//! Hardware tag matching, eager. Each connection has a tag-matching SRQ with `tags` tags, and
//! `rx_depth` ordinary receives for the messages that find none.
//!
//! A tag matches on the connection's bits alone. So any tag suits the next message, and one that was
//! added too late for its message serves a later one instead of having to be deleted.

use super::{RecvMode, RecvState, RecvValidator};
use crate::engine::message::MessageId;
use crate::engine::payload::corrupted;
use crate::engine::wr_builder::tag;
use crate::error::Result;
use crate::plan::{Plan, TAG_HEADER_BYTES};
use crate::rdma::{Completion, CqeExtras, NewTag, RecvWrChain, TagCqe, tag_header};

struct TaggedConnection {
    chain: RecvWrChain,
    /// Slots to post again. Those from `rx_depth` on are the tags'.
    free: Vec<u64>,
    next: u64,
    /// The unexpected messages seen. The NIC matches new tags only once it has been told a count equal to its own.
    unexpected: u32,
    sync_wanted: bool,
    sync_outstanding: bool,
}

pub struct Tagged {
    connections: Vec<TaggedConnection>,
    validator: RecvValidator,
    rx_depth: u64,
    size: u32,
}

/// The slot number in the `wr_id` of an `IBV_WR_TAG_SYNC`.
const SYNC: u64 = MessageId::NUMBER_MASK;

impl Tagged {
    pub fn new(plan: &Plan, chains: Vec<RecvWrChain>, validator: RecvValidator) -> Self {
        let slots = u64::from(plan.rx_depth + plan.tags.unwrap_or(0));
        let connection = |chain| TaggedConnection {
            chain,
            free: (0..slots).collect(),
            next: 0,
            unexpected: 0,
            sync_wanted: false,
            sync_outstanding: false,
        };
        Self {
            connections: chains.into_iter().map(connection).collect(),
            validator,
            rx_depth: plan.rx_depth.into(),
            size: plan.size,
        }
    }

    /// Checks a message's opcode, flags and tag, and leaves the tag in `extras`.
    fn check(
        &self,
        completion: &Completion,
        extras: &mut CqeExtras,
        id: MessageId,
        slot: MessageId,
    ) -> Result<()> {
        let wc = completion.raw();
        let is_expected = slot.number >= self.rx_depth;
        let wanted = if is_expected {
            TagCqe::Expected
        } else {
            TagCqe::Unexpected
        };
        if completion.tag_cqe() != wanted {
            let kind = if is_expected {
                "an expected"
            } else {
                "an unexpected"
            };
            return Err(corrupted(format!(
                "{kind} message completed with opcode {} and flags {:#x}",
                wc.opcode, wc.wc_flags
            )));
        }
        if !is_expected {
            let header: [u8; TAG_HEADER_BYTES as usize] = self
                .validator
                .sink
                .read_array(self.validator.slots.offset(slot));
            extras.tag = u64::from_be_bytes(*header.last_chunk().expect("the tag ends the header"));
            if header != tag_header(extras.tag) {
                return Err(corrupted(format!(
                    "the tag-matching header is {header:02x?}, which is not an eager one"
                )));
            }
        }
        match tag(self.validator.numbering.connection(id.index), id.number) {
            wanted if wanted == extras.tag => Ok(()),
            wanted => Err(corrupted(format!(
                "the tag is {:#x} instead of {wanted:#x}",
                extras.tag
            ))),
        }
    }
}

impl RecvMode for Tagged {
    fn identify(
        &mut self,
        completion: &Completion,
        extras: &mut CqeExtras,
        state: &mut RecvState,
    ) -> Option<MessageId> {
        let slot = state.own_id(completion)?;
        let connection = &mut self.connections[slot.index];
        state.to_refill.add(slot.index);
        connection.sync_wanted |= completion.requests_tag_sync();
        connection.sync_outstanding &= slot.number != SYNC;
        if matches!(
            completion.tag_cqe(),
            TagCqe::ListOperation | TagCqe::MatchWithoutData
        ) {
            return None;
        }
        let id = MessageId {
            number: connection.next,
            ..slot
        };
        let is_expected = slot.number >= self.rx_depth;
        connection.next += 1;
        connection.free.push(slot.number);
        if !is_expected {
            connection.unexpected = connection.unexpected.wrapping_add(1);
            state.connections[id.index].counts.unexpected +=
                u64::from(id.number >= self.validator.numbering.warmup);
        }
        match self.check(completion, extras, id, slot) {
            Ok(()) => self.validator.validate(
                completion,
                id,
                slot,
                if is_expected { 0 } else { TAG_HEADER_BYTES },
                state,
            ),
            Err(error) => state.fail(error.within(self.validator.numbering.message(id))),
        }
        Some(id)
    }

    fn refill(&mut self, index: usize, _: u64) -> Result<()> {
        let TaggedConnection {
            chain,
            free,
            unexpected,
            sync_wanted,
            sync_outstanding,
            ..
        } = &mut self.connections[index];
        for number in free.drain(..) {
            let slot = MessageId { index, number };
            let id = slot.pack();
            let offset = self.validator.slots.offset(slot);
            if number < self.rx_depth {
                chain.post(1, || (id, Some(offset)))?;
            } else {
                let tag = tag(self.validator.numbering.connection(index), 0);
                let mask = !MessageId::NUMBER_MASK;
                chain.update_tags(
                    id,
                    Some(NewTag {
                        id,
                        offset,
                        bytes: self.size,
                        tag,
                        mask,
                    }),
                    *unexpected,
                )?;
            }
        }
        if *sync_wanted && !*sync_outstanding {
            *sync_wanted = false;
            *sync_outstanding = true;
            chain.update_tags(
                MessageId {
                    index,
                    number: SYNC,
                }
                .pack(),
                None,
                *unexpected,
            )?;
        }
        Ok(())
    }
}
