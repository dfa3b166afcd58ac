//! Receive requests, and the tag list of a tag-matching SRQ.

use std::ptr;
use std::sync::Arc;

use super::failure::{lacks, returned};
use super::{MemoryRegion, Qp, Srq};
use crate::error::Result;
use crate::sys;
use crate::sys::inline::extended_op;

/// The most receives in one post call.
const CHAIN: usize = 16;

enum Queue {
    Own(Arc<Qp>),
    Shared(Arc<Srq>),
}

/// A reusable chain of receives of one size, for one queue.
pub struct RecvWrChain {
    requests: Vec<sys::ibv_recv_wr>,
    sges: Vec<sys::ibv_sge>,
    queue: Queue,
    buffer: Arc<MemoryRegion>,
}

// SAFETY: the pointers lead into the list's own vectors.
unsafe impl Send for RecvWrChain {}

/// A buffer that takes the next message whose tag, under the mask, equals this one.
pub struct NewTag {
    pub id: u64,
    pub offset: usize,
    pub bytes: u32,
    pub tag: u64,
    pub mask: u64,
}

impl RecvWrChain {
    /// Receives of `bytes`, all at `offset` until a post says otherwise.
    pub fn for_qp(qp: &Arc<Qp>, buffer: &Arc<MemoryRegion>, offset: usize, bytes: u32) -> Self {
        Self::new(Queue::Own(qp.clone()), buffer, offset, bytes)
    }

    pub fn for_srq(srq: &Arc<Srq>, buffer: &Arc<MemoryRegion>, offset: usize, bytes: u32) -> Self {
        Self::new(Queue::Shared(srq.clone()), buffer, offset, bytes)
    }

    fn new(queue: Queue, buffer: &Arc<MemoryRegion>, offset: usize, bytes: u32) -> Self {
        // Soft-iWARP refuses a receive without a segment, and some NICs take a length of 0 for 2 GiB.
        let mut sges = vec![buffer.sge(offset, bytes.max(1)); CHAIN];
        let mut requests = vec![sys::ibv_recv_wr::default(); CHAIN];
        for place in 0..CHAIN {
            let next = if place + 1 < CHAIN {
                requests.as_mut_ptr().wrapping_add(place + 1)
            } else {
                ptr::null_mut()
            };
            let sg_list = sges.as_mut_ptr().wrapping_add(place);
            requests[place] = sys::ibv_recv_wr {
                wr_id: 0,
                next,
                sg_list,
                num_sge: 1,
            };
        }
        Self {
            requests,
            sges,
            queue,
            buffer: buffer.clone(),
        }
    }

    /// Posts `count` receives. `next` gives each its id, and perhaps another offset.
    #[inline]
    pub fn post(
        &mut self,
        count: u32,
        mut next: impl FnMut() -> (u64, Option<usize>),
    ) -> Result<()> {
        let mut left = count as usize;
        while left > 0 {
            let first = CHAIN - left.min(CHAIN);
            for (request, sge) in self.requests[first..]
                .iter_mut()
                .zip(&mut self.sges[first..])
            {
                let (id, offset) = next();
                request.wr_id = id;
                if let Some(offset) = offset {
                    *sge = self.buffer.sge(offset, sge.length);
                }
            }
            let (chain, mut refused) = (&raw mut self.requests[first], ptr::null_mut());
            // SAFETY: the chain ends in null, and its segments lie in the buffer that the list holds.
            let status = unsafe {
                match &self.queue {
                    Queue::Own(qp) => qp
                        .pd
                        .device()
                        .ops()
                        .post_recv
                        .map(|post| post(qp.raw(), chain, &mut refused)),
                    Queue::Shared(srq) => srq
                        .pd
                        .device()
                        .ops()
                        .post_srq_recv
                        .map(|post| post(srq.raw(), chain, &mut refused)),
                }
            };
            returned(status.unwrap_or(libc::EOPNOTSUPP), "post a receive")?;
            left -= CHAIN - first;
        }
        Ok(())
    }

    /// Adds a tag, if given one, and tells the NIC how many unexpected messages have been handled.
    /// The operation completes on the SRQ's CQ with `id`.
    pub fn update_tags(&mut self, id: u64, new: Option<NewTag>, unexpected: u32) -> Result<()> {
        let Queue::Shared(srq) = &self.queue else {
            return Err(lacks("tag list on this queue"));
        };
        let flags = (sys::IBV_OPS_SIGNALED | sys::IBV_OPS_TM_SYNC) as i32;
        let mut operation = sys::ibv_ops_wr {
            wr_id: id,
            opcode: sys::IBV_WR_TAG_SYNC,
            flags,
            ..Default::default()
        };
        operation.tm.unexpected_cnt = unexpected;
        let mut sge;
        if let Some(NewTag {
            id,
            offset,
            bytes,
            tag,
            mask,
        }) = new
        {
            sge = self.buffer.sge(offset, bytes);
            operation.opcode = sys::IBV_WR_TAG_ADD;
            let add = &mut operation.tm.add;
            (add.recv_wr_id, add.sg_list, add.num_sge) = (id, &raw mut sge, (bytes > 0).into());
            (add.tag, add.mask) = (tag, mask);
        }
        // SAFETY: the queue is alive, and the segment outlives the call and lies in the list's buffer.
        let status = unsafe {
            let post = extended_op!(srq.pd.device().context(), post_srq_ops)
                .ok_or_else(|| lacks("tag matching"))?;
            post(srq.raw(), &mut operation, &mut ptr::null_mut())
        };
        returned(status, "update the tag list")
    }
}
