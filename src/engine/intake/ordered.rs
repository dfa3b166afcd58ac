//! RC and XRC: each connection has its own receives, and message N lands in receive N.

use super::{Inspector, Intake, Intook, NumberedQueue};
use crate::engine::message::MessageId;
use crate::engine::receiver::Inbound;
use crate::error::Result;
use crate::rdma::{Completion, Completions, Extras};

pub struct Ordered {
    pub queues: Vec<NumberedQueue>,
    pub inspector: Inspector,
    pub rx_depth: u64,
}

impl Intake for Ordered {
    #[inline(always)]
    fn are_ordinary(&self, found: &mut Completions, connections: usize) -> bool {
        let (Some(length), Some(first)) = (self.inspector.only_length(), found.entries().first())
        else {
            return false;
        };
        let first_phantom = MessageId {
            index: connections - 1,
            number: MessageId::NUMBER_MASK,
        }
        .pack();
        first.id().saturating_add(found.count() as u64) <= first_phantom
            && found.check_for_one_run(Some(length))
    }

    #[inline(always)]
    fn identify(
        &mut self,
        completion: &Completion,
        _: &mut Extras,
        state: &mut Intook,
    ) -> Option<MessageId> {
        let id = state.own_id(completion)?;
        self.inspector.inspect(completion, id, id, 0, state);
        Some(id)
    }

    fn blame(&self, completion: &Completion, connections: &[Inbound]) -> Option<MessageId> {
        Some(MessageId::unpack(completion.id())).filter(|id| id.index < connections.len())
    }

    #[inline(always)]
    fn refill(&mut self, index: usize, next: u64) -> Result<()> {
        self.queues[index].fill(index, next + self.rx_depth)
    }
}
