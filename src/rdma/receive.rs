//! Receive WRs, and the tag list of a tag-matching SRQ.

use std::ptr;
use std::sync::Arc;

use super::failure::{lacks, returned};
use super::slot_ring::SlotRing;
use super::{MemoryRegion, Qp, SlotRange, Srq};
use crate::error::Result;
use crate::sys;
use crate::sys::inline::extended_op;

/// The most WRs in one post call.
const MAX_CHAIN_WRS: usize = 16;

enum Queue {
    Qp(Arc<Qp>),
    Srq(Arc<Srq>),
}

/// A reusable chain of receive WRs of one size, for one QP or SRQ.
pub struct RecvWrChain {
    wrs: Vec<sys::ibv_recv_wr>,
    sges: Vec<sys::ibv_sge>,
    rotation: Option<SlotRing>,
    queue: Queue,
    buffer: Arc<MemoryRegion>,
}

// SAFETY: the pointers point into the chain's own vectors.
unsafe impl Send for RecvWrChain {}

/// A buffer that takes the next message whose tag, under the mask, equals this one.
pub struct NewTag {
    pub id: u64,
    pub offset: usize,
    pub bytes: u32,
    pub tag: u64,
    pub mask: u64,
}

/// Points an SGE at `offset`, or without one at the next slot.
#[inline(always)]
fn place(
    sge: &mut sys::ibv_sge,
    offset: Option<usize>,
    rotation: &mut Option<SlotRing>,
    buffer: &MemoryRegion,
) {
    if let Some(offset) = offset {
        *sge = buffer.sge(offset, sge.length);
    } else if let Some(rotation) = rotation {
        sge.addr = rotation.advance();
    }
}

impl RecvWrChain {
    /// Builds WRs that each receive `bytes` at `offset`, unless `post` is given another offset.
    pub fn for_qp(qp: &Arc<Qp>, buffer: &Arc<MemoryRegion>, offset: usize, bytes: u32) -> Self {
        assert!(qp.has_receive_queue());
        Self::new(Queue::Qp(qp.clone()), buffer, offset, bytes)
    }

    pub fn for_srq(srq: &Arc<Srq>, buffer: &Arc<MemoryRegion>, offset: usize, bytes: u32) -> Self {
        Self::new(Queue::Srq(srq.clone()), buffer, offset, bytes)
    }

    fn new(queue: Queue, buffer: &Arc<MemoryRegion>, offset: usize, bytes: u32) -> Self {
        // Soft-iWARP refuses a receive WR with no SGE, and some NICs treat an SGE length of 0 as 2
        // GiB.
        let mut sges = vec![buffer.sge(offset, bytes.max(1)); MAX_CHAIN_WRS];
        let mut wrs = vec![sys::ibv_recv_wr::default(); MAX_CHAIN_WRS];
        for index in 0..MAX_CHAIN_WRS {
            let next = if index + 1 < MAX_CHAIN_WRS {
                wrs.as_mut_ptr().wrapping_add(index + 1)
            } else {
                ptr::null_mut()
            };
            let sg_list = sges.as_mut_ptr().wrapping_add(index);
            wrs[index] = sys::ibv_recv_wr {
                wr_id: 0,
                next,
                sg_list,
                num_sge: 1,
            };
        }
        Self {
            wrs,
            sges,
            rotation: None,
            queue,
            buffer: buffer.clone(),
        }
    }

    /// Gives each WR that is posted without an offset the next of these slots.
    pub fn rotate_through(&mut self, slots: SlotRange) {
        self.rotation = Some(SlotRing::new(&self.buffer, slots, self.sges[0].length));
    }

    /// Posts `count` WRs. `next` returns each one's `wr_id`, and optionally a new offset in the MR.
    #[inline]
    pub fn post(
        &mut self,
        count: u32,
        mut next: impl FnMut() -> (u64, Option<usize>),
    ) -> Result<()> {
        if let Queue::Qp(qp) = &self.queue
            && let Some(rings) = qp.rings()
        {
            let (mut sge, mut rotation) = (self.sges[0], self.rotation);
            let next = || {
                let (id, offset) = next();
                place(&mut sge, offset, &mut rotation, &self.buffer);
                (id, sge)
            };
            // SAFETY: the SGEs are not empty, and lie in the MR that the chain holds. Their CQ is polled by the chain's owner.
            unsafe { rings.receive.post(count, next) };
            self.rotation = rotation;
            return Ok(());
        }
        let mut remaining = count as usize;
        while remaining > 0 {
            let first = MAX_CHAIN_WRS - remaining.min(MAX_CHAIN_WRS);
            for (wr, sge) in self.wrs[first..].iter_mut().zip(&mut self.sges[first..]) {
                let (id, offset) = next();
                wr.wr_id = id;
                place(sge, offset, &mut self.rotation, &self.buffer);
            }
            let chain = &raw mut self.wrs[first];
            let mut bad_wr = ptr::null_mut();
            // SAFETY: the chain ends in null, and its SGEs lie in the MR that it holds.
            let status = unsafe {
                match &self.queue {
                    Queue::Qp(qp) => qp
                        .pd
                        .device()
                        .ops()
                        .post_recv
                        .map(|post| post(qp.raw(), chain, &mut bad_wr)),
                    Queue::Srq(srq) => srq
                        .pd
                        .device()
                        .ops()
                        .post_srq_recv
                        .map(|post| post(srq.raw(), chain, &mut bad_wr)),
                }
            };
            returned(status.unwrap_or(libc::EOPNOTSUPP), "post a receive")?;
            remaining -= MAX_CHAIN_WRS - first;
        }
        Ok(())
    }

    /// Adds a tag, if given one, and tells the NIC how many unexpected messages have been handled.
    /// The operation completes on the SRQ's CQ with `id`.
    pub fn update_tags(&mut self, id: u64, new: Option<NewTag>, unexpected: u32) -> Result<()> {
        let Queue::Srq(srq) = &self.queue else {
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
            add.recv_wr_id = id;
            add.sg_list = &raw mut sge;
            add.num_sge = (bytes > 0).into();
            add.tag = tag;
            add.mask = mask;
        }
        // SAFETY: the SRQ is alive, and the SGE outlives the call and lies in the chain's MR.
        let status = unsafe {
            let post = extended_op!(srq.pd.device().context(), post_srq_ops)
                .ok_or_else(|| lacks("tag matching"))?;
            post(srq.raw(), &mut operation, &mut ptr::null_mut())
        };
        returned(status, "update the tag list")
    }
}
