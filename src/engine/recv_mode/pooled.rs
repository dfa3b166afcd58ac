//! `--srq`: a thread's connections share one pool of receives, and the QP number tells them apart.
//!
//! Each connection is granted `rx_depth` credits and the pool holds that many for each, so grants
//! never exceed it.

use super::{RecvMode, RecvState, RecvValidator};
use crate::engine::fault::unexpected_cqe;
use crate::engine::message::MessageId;
use crate::engine::receiver::RecvConnection;
use crate::error::Result;
use crate::rdma::{Completion, CqeExtras, RecvWrChain};

pub struct Pooled {
    chain: RecvWrChain,
    validator: RecvValidator,
    /// QP numbers and their connections, sorted.
    by_qp: Vec<(u32, usize)>,
    arrived: Vec<u64>,
    /// The slots to post again. They are listed, since buffers complete in any order.
    free: Vec<u64>,
    has_own_buffers: bool,
}

impl Pooled {
    pub fn new(
        chain: RecvWrChain,
        validator: RecvValidator,
        qp_numbers: &[u32],
        rx_depth: u64,
        has_own_buffers: bool,
    ) -> Self {
        let mut by_qp: Vec<(u32, usize)> = qp_numbers.iter().copied().zip(0..).collect();
        by_qp.sort_unstable();
        let slots = |index| (0..rx_depth).map(move |number| MessageId { index, number }.pack());
        let free = (0..qp_numbers.len()).flat_map(slots).collect();
        Self {
            chain,
            validator,
            by_qp,
            arrived: vec![0; qp_numbers.len()],
            free,
            has_own_buffers,
        }
    }

    #[inline]
    fn next_on(&self, completion: &Completion) -> Option<MessageId> {
        let at = self
            .by_qp
            .binary_search_by_key(&completion.raw().qp_num, |&(qp_num, _)| qp_num)
            .ok()?;
        let index = self.by_qp[at].1;
        Some(MessageId {
            index,
            number: self.arrived[index],
        })
    }
}

impl RecvMode for Pooled {
    #[inline]
    fn identify(
        &mut self,
        completion: &Completion,
        _: &mut CqeExtras,
        state: &mut RecvState,
    ) -> Option<MessageId> {
        let Some(id) = self.next_on(completion) else {
            state.fail(unexpected_cqe());
            return None;
        };
        self.arrived[id.index] += 1;
        self.free.push(completion.id());
        self.validator
            .validate(completion, id, MessageId::unpack(completion.id()), 0, state);
        Some(id)
    }

    fn blame(&self, completion: &Completion, _: &[RecvConnection]) -> Option<MessageId> {
        self.next_on(completion)
    }

    #[inline]
    fn refill(&mut self, _: usize, _: u64) -> Result<()> {
        self.chain.post(self.free.len() as u32, || {
            let slot = self.free.pop().expect("one for each");
            (
                slot,
                self.has_own_buffers
                    .then(|| self.validator.slots.offset(MessageId::unpack(slot))),
            )
        })
    }
}
