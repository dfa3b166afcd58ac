//! The receiving side of each transport: which message a completion is, and keeping receives posted.

mod datagrams;
mod ordered;
mod pooled;
mod tagged;
mod validate;

pub use self::datagrams::Datagrams;
pub use self::ordered::Ordered;
pub use self::pooled::Pooled;
pub use self::tagged::Tagged;
pub use self::validate::RecvValidator;
use super::Fault;
use super::buffers::Slots;
use super::message::MessageId;
use super::receiver::RecvConnection;
use super::worklist::Worklist;
use crate::error::{Error, Result};
use crate::rdma::{Completion, Completions, CqeExtras, RecvWrChain};

/// What taking in a completion may change.
pub struct RecvState<'a> {
    pub connections: &'a mut [RecvConnection],
    /// Connections to refill. Those of messages are added by the caller.
    pub touched: &'a mut Worklist,
    pub fault: &'a mut Option<Fault>,
}

impl RecvState<'_> {
    /// Fails the run, once the rest of this poll is recorded.
    #[cold]
    fn fail(&mut self, error: Error) {
        Fault::from(error).offer_to(self.fault);
    }

    /// The id in a completion, if its connection exists.
    #[inline(always)]
    fn own_id(&mut self, completion: &Completion) -> Option<MessageId> {
        let id = MessageId::unpack(completion.id());
        if id.index >= self.connections.len() {
            self.fail(super::fault::phantom());
            return None;
        }
        Some(id)
    }
}

pub trait RecvMode {
    /// Whether all succeeded and [`RecvMode::identify`] would only give each its own id, where that is quick to tell.
    fn are_ordinary(&self, _found: &mut Completions, _connections: usize) -> bool {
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

    /// Posts receives until the connection has `rx_depth` again. `next` follows its highest message.
    fn refill(&mut self, index: usize, next: u64) -> Result<()>;

    /// Datagrams that came too late to be given a place.
    fn stale(&self) -> u64 {
        0
    }
}

/// A connection's own receives, numbered as they are posted.
pub struct NumberedQueue {
    list: RecvWrChain,
    posted: u64,
    /// If each receive has a buffer of its own.
    slots: Option<Slots>,
}

impl NumberedQueue {
    pub fn new(list: RecvWrChain, slots: Option<Slots>) -> Self {
        Self {
            list,
            posted: 0,
            slots: slots.filter(Slots::are_distinct),
        }
    }

    /// Posts those numbered below `end`.
    #[inline(always)]
    fn fill(&mut self, index: usize, end: u64) -> Result<()> {
        let (count, slots) = (end.saturating_sub(self.posted) as u32, self.slots);
        let mut ids = MessageId {
            index,
            number: self.posted,
        }
        .pack()..;
        self.posted += u64::from(count);
        let mut next_id = move || ids.next().expect("the range has no end");
        match slots {
            None => self.list.post(count, move || (next_id(), None)),
            Some(slots) => self.list.post(count, || {
                let id = next_id();
                (id, Some(slots.offset(MessageId::unpack(id))))
            }),
        }
    }
}
