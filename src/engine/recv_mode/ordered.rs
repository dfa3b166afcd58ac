//! RC and XRC: each connection has its own receives, and message N lands in receive N.

use super::{NumberedQueue, RecvMode, RecvState, RecvValidator};
use crate::engine::message::MessageId;
use crate::engine::receiver::RecvConnection;
use crate::error::Result;
use crate::rdma::{Completion, Completions, CqeExtras};

pub struct Ordered {
    pub queues: Vec<NumberedQueue>,
    pub validator: RecvValidator,
    pub rx_depth: u64,
}

impl RecvMode for Ordered {
    #[inline(always)]
    fn are_all_plain_messages(&self, found: &mut Completions, connections: usize) -> bool {
        let (Some(length), Some(first)) = (self.validator.only_length(), found.entries().first())
        else {
            return false;
        };
        let first_invalid_id = MessageId {
            index: connections - 1,
            number: MessageId::NUMBER_MASK,
        }
        .pack();
        first.id().saturating_add(found.count() as u64) <= first_invalid_id
            && found.check_consecutive(Some(length))
    }

    #[inline(always)]
    fn identify(
        &mut self,
        completion: &Completion,
        _: &mut CqeExtras,
        state: &mut RecvState,
    ) -> Option<MessageId> {
        let id = state.own_id(completion)?;
        self.validator.validate(completion, id, id, 0, state);
        Some(id)
    }

    fn blame(&self, completion: &Completion, connections: &[RecvConnection]) -> Option<MessageId> {
        Some(MessageId::unpack(completion.id())).filter(|id| id.index < connections.len())
    }

    #[inline(always)]
    fn refill(&mut self, index: usize, next: u64) -> Result<()> {
        self.queues[index].fill(index, next + self.rx_depth)
    }
}
