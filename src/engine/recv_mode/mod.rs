//! The receiving side of each transport: which message a completion is, and keeping receives posted.

mod datagrams;
mod ordered;
mod pooled;
mod tagged;
mod validate;
mod written;

pub use self::datagrams::Datagrams;
pub use self::ordered::Ordered;
pub use self::pooled::Pooled;
pub use self::tagged::Tagged;
pub use self::validate::RecvValidator;
pub use self::written::{Written, last_byte};
use super::Fault;
use super::buffers::Slots;
use super::message::MessageId;
use super::receiver::RecvConnection;
use super::worklist::Worklist;
use crate::error::{Error, Result};
use crate::rdma::{Completion, Completions, Cq, CqeExtras, RecvWrChain};

/// The state that handling a CQE may change.
pub struct RecvState<'a> {
    pub connections: &'a mut [RecvConnection],
    /// The caller adds the connection of each message itself.
    pub to_refill: &'a mut Worklist,
    pub fault: &'a mut Option<Fault>,
}

impl RecvState<'_> {
    /// Fails the run, once the rest of this poll is recorded.
    #[cold]
    fn fail(&mut self, error: Error) {
        Fault::from(error).keep_if_more_certain(self.fault);
    }

    /// The id in a completion, if its connection exists.
    #[inline(always)]
    fn own_id(&mut self, completion: &Completion) -> Option<MessageId> {
        let id = MessageId::unpack(completion.id());
        if id.index >= self.connections.len() {
            self.fail(super::fault::unexpected_cqe());
            return None;
        }
        Some(id)
    }
}

pub trait RecvMode {
    /// Replaces `found` with what has arrived, and returns how many CQEs that is.
    #[inline(always)]
    fn poll(&mut self, cq: &mut Cq, found: &mut Completions) -> Result<usize> {
        cq.poll(found)
    }

    /// A quick check that lets the caller skip [`RecvMode::identify`]: every CQE succeeded, and its `wr_id` is its message's id.
    fn are_all_plain_messages(&self, _found: &mut Completions, _connections: usize) -> bool {
        false
    }

    /// The message that a successful completion is, if it is one.
    fn identify(
        &mut self,
        completion: &Completion,
        extras: &mut CqeExtras,
        state: &mut RecvState,
    ) -> Option<MessageId>;

    /// The message that a failed completion would have been, if that can be told.
    fn blame(&self, completion: &Completion, connections: &[RecvConnection]) -> Option<MessageId> {
        let index = MessageId::unpack(completion.id()).index;
        Some(MessageId {
            index,
            number: connections.get(index)?.next,
        })
    }

    /// Posts receives until the connection has `rx_depth` again. `next` is one more than its highest message number.
    fn refill(&mut self, index: usize, next: u64) -> Result<()>;

    /// The number of datagrams that came too late to be told from repeats.
    fn stale(&self) -> u64 {
        0
    }
}

/// A connection's own receives, numbered as they are posted.
pub struct NumberedQueue {
    chain: RecvWrChain,
    posted: u64,
    /// Present if each receive WR has a buffer of its own.
    slots: Option<Slots>,
}

impl NumberedQueue {
    pub fn new(chain: RecvWrChain, slots: Option<Slots>) -> Self {
        Self {
            chain,
            posted: 0,
            slots: slots.filter(Slots::are_distinct),
        }
    }

    /// Posts the receive WRs numbered below `end` that are not yet posted.
    #[inline(always)]
    fn fill(&mut self, index: usize, end: u64) -> Result<()> {
        let count = end.saturating_sub(self.posted) as u32;
        let mut ids = MessageId {
            index,
            number: self.posted,
        }
        .pack()..;
        self.posted += u64::from(count);
        let mut next_id = move || ids.next().expect("the range has no end");
        match self.slots {
            None => self.chain.post(count, move || (next_id(), None)),
            Some(slots) => self.chain.post(count, || {
                let id = next_id();
                (id, Some(slots.offset(MessageId::unpack(id))))
            }),
        }
    }
}
