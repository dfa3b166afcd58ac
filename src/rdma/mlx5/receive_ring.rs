//! Writes receive WQEs. Each is one SGE, and the NIC needs no doorbell to find it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::send_ring::fields;
use super::{barriers, wr_ids};
use crate::sys;

const SEGMENT_BYTES: usize = 16;

pub struct ReceiveRing {
    entries: *mut u8,
    stride: usize,
    doorbell_record: *mut u32,
    /// Counts the WQEs that have been posted.
    head: AtomicU32,
    pub(super) wr_ids: Box<[AtomicU64]>,
}

impl ReceiveRing {
    pub(super) fn new(queues: &sys::mlx5dv_qp) -> Self {
        Self {
            entries: queues.rq.buf.cast(),
            stride: queues.rq.stride as usize,
            doorbell_record: queues.dbrec.wrapping_add(sys::MLX5_RCV_DBR as usize),
            head: AtomicU32::new(0),
            wr_ids: wr_ids(queues.rq.wqe_cnt),
        }
    }

    /// Posts `count` WRs, whose ids and SGEs `next` gives. The caller keeps within the number that the QP was created for.
    ///
    /// # Safety
    /// Each SGE has a length above 0, and lies in an MR that outlives the polling of this QP's CQEs.
    #[inline(always)]
    pub unsafe fn post(&self, count: u32, mut next: impl FnMut() -> (u64, sys::ibv_sge)) {
        let Self {
            entries, stride, ..
        } = *self;
        let wr_ids = &*self.wr_ids;
        let mut head = self.head.load(Relaxed);
        // SAFETY: the index is masked to the ring's length, and a second segment is written only where the stride has one.
        unsafe {
            for _ in 0..count {
                let (id, sge) = next();
                let index = head as usize & (wr_ids.len() - 1);
                let wqe = entries.add(index * stride).cast::<u64>();
                wqe.write(fields(sge.length, sge.lkey));
                wqe.add(1).write(sge.addr.to_be());
                if stride > SEGMENT_BYTES {
                    // This ends a list of SGEs that is shorter than the WQE.
                    wqe.add(2).write(fields(0, sys::MLX5_INVALID_LKEY));
                    wqe.add(3).write(0);
                }
                wr_ids.get_unchecked(index).store(id, Relaxed);
                head = head.wrapping_add(1);
            }
            barriers::order_writes();
            self.doorbell_record.write_volatile((head & 0xffff).to_be());
        }
        self.head.store(head, Relaxed);
    }

    /// The address and the length in the WQE with this counter.
    pub(super) fn buffer(&self, counter: u16) -> (*mut u8, u32) {
        let index = usize::from(counter) & (self.wr_ids.len() - 1);
        // SAFETY: the index is inside the ring.
        let wqe = unsafe {
            self.entries
                .add(index * self.stride)
                .cast::<[u64; 2]>()
                .read()
        };
        let [length_and_key, address] = wqe.map(u64::from_be);
        (
            std::ptr::with_exposed_provenance_mut(address as usize),
            (length_and_key >> 32) as u32,
        )
    }
}
