//! Hardware tag matching, eager. Each connection has a tag-matching SRQ with `tags` tags, and
//! `rx_depth` ordinary receives for the messages that find none.
//!
//! mlx5 needs some more ordinary receives than can be used, and those get no buffers of their own. Receives are consumed in
//! the order of posting and credits allow `rx_depth` messages at once, so receive N can have the buffer of N - `rx_depth`.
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
    /// The ordinary receives that are missing, and those posted so far.
    receives_to_post: u32,
    receives_posted: u64,
    /// The slots of the tags to add again. They are numbered from `rx_depth`, after those of the ordinary receives.
    free_tags: Vec<u64>,
    /// The tag of the message that last matched, for each of the tags' slots.
    matched_tags: Vec<u64>,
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
        let tags = plan.tags.unwrap_or(0);
        let connection = |chain| TaggedConnection {
            chain,
            receives_to_post: plan.recv_queue_size(),
            receives_posted: 0,
            free_tags: (plan.rx_depth..plan.rx_depth + tags)
                .map(u64::from)
                .collect(),
            // Not zeroed, so that its pages are mapped before the loop starts.
            matched_tags: vec![u64::MAX; tags as usize],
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
        let matched_tag = (slot.number.checked_sub(self.rx_depth))
            .and_then(|index| connection.matched_tags.get_mut(index as usize));
        match matched_tag {
            Some(tag) if completion.has_matched_tag() => *tag = extras.tag,
            Some(tag) => extras.tag = *tag,
            None => {}
        }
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
        if is_expected {
            connection.free_tags.push(slot.number);
        } else {
            connection.receives_to_post += 1;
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
            receives_to_post,
            receives_posted,
            free_tags,
            unexpected,
            sync_wanted,
            sync_outstanding,
            ..
        } = &mut self.connections[index];
        let slots = self.validator.slots;
        chain.post(std::mem::take(receives_to_post), || {
            let number = *receives_posted % self.rx_depth;
            *receives_posted += 1;
            let slot = MessageId { index, number };
            (slot.pack(), Some(slots.offset(slot)))
        })?;
        for number in free_tags.drain(..) {
            let slot = MessageId { index, number };
            let new = NewTag {
                id: slot.pack(),
                offset: slots.offset(slot),
                bytes: self.size,
                tag: tag(self.validator.numbering.connection(index), 0),
                mask: !MessageId::NUMBER_MASK,
            };
            chain.update_tags(slot.pack(), Some(new), *unexpected)?;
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
