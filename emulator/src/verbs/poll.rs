//! Polling a CQ.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use super::cq::Cq;
use super::{extended, scatter_to_cqe};
use crate::clock::{self, CLOCK, NEVER};
use crate::nic::{self, Nic};
use crate::shared::cqe::*;
use crate::sys::*;
use crate::wire::queue;

/// After this many empty polls a thread yields its core, which the peer process may need.
const POLLS_BEFORE_YIELD: u32 = 2048;

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

pub extern "C" fn poll_cq(cq: Cq, max_cqes: c_int, into: *mut MaybeUninit<ibv_wc>) -> c_int {
    if max_cqes <= 0 {
        return 0;
    }
    // SAFETY: the program says that it has room for this many.
    let into = unsafe { std::slice::from_raw_parts_mut(into, max_cqes as usize) };
    extended::forbid_in_batch(cq, "ibv_poll_cq");
    cq.when_ready(|nic| fill(into, || cq.pop(nic).map(|completion| to_c(&completion))))
        .unwrap_or(0) as c_int
}

fn fill(into: &mut [MaybeUninit<ibv_wc>], mut next: impl FnMut() -> Option<ibv_wc>) -> usize {
    for (count, place) in into.iter_mut().enumerate() {
        let Some(wc) = next() else { return count };
        place.write(wc);
    }
    into.len()
}

fn to_c(completion: &Cqe) -> ibv_wc {
    ibv_wc {
        wr_id: completion.wr_id,
        status: completion.status,
        opcode: completion.opcode,
        vendor_err: completion.vendor_err,
        byte_len: completion.byte_len,
        __bindgen_anon_1: ibv_wc__bindgen_ty_1 {
            imm_data: completion.imm,
        },
        qp_num: completion.qp_num,
        src_qp: completion.src_qp,
        wc_flags: completion.flags,
        pkey_index: 0,
        slid: completion.slid,
        sl: completion.sl as u8,
        dlid_path_bits: 0,
    }
}

impl Cq {
    fn refresh(self, nic: &mut Nic) {
        if self.needs_retry.load(Relaxed) {
            queue::retry_for_poller(nic, self);
        }
        self.update_ready(nic);
    }

    /// Runs `take` under the lock if a completion is due. Most empty polls take no lock.
    pub fn when_ready<T>(self, take: impl FnOnce(&mut Nic) -> T) -> Option<T> {
        let due = |time| time != NEVER && time <= clock::now();
        let has_work = self.needs_retry.load(Relaxed)
            || self.doorbell_changed()
            || due(self.next_due.load(Relaxed));
        let poll = |nic: &mut Nic| {
            self.refresh(nic);
            if self.ready.get() > 0 {
                Some(take(nic))
            } else {
                None
            }
        };
        let taken = if has_work { nic::with(poll) } else { None };
        EMPTY_POLLS.set(if taken.is_some() {
            0
        } else {
            (EMPTY_POLLS.get() + 1) % POLLS_BEFORE_YIELD
        });
        if EMPTY_POLLS.get() == POLLS_BEFORE_YIELD - 1 {
            std::thread::yield_now();
        }
        taken
    }

    pub fn pop(self, nic: &mut Nic) -> Option<Cqe> {
        self.ready.set(self.ready.get().checked_sub(1)?);
        let mut completion = self.completions.borrow_mut().pop_front()?;
        self.update_next_due();
        free_queue_slots(nic, &mut completion);
        if completion.status != IBV_WC_SUCCESS {
            // Only these fields are valid in an error CQE, so the others are zeroed.
            let Cqe {
                wr_id,
                status,
                vendor_err,
                qp_num,
                ..
            } = completion;
            return Some(Cqe {
                wr_id,
                status,
                vendor_err,
                qp_num,
                ..Cqe::default()
            });
        }
        scatter_to_cqe::touch(completion.scatter_to);
        if let Some(truth) = &mut nic.truth {
            truth.record(&completion, self.stamp(&completion));
        }
        Some(completion)
    }

    fn stamp(self, completion: &Cqe) -> Option<u64> {
        let asked = |flag| self.wc_flags.is_some_and(|flags| flags & flag != 0);
        if asked(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) {
            return Some(CLOCK.timestamp(completion));
        }
        asked(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK).then(|| CLOCK.wallclock(completion))
    }
}

/// Frees the queue slots that a CQE accounts for. As on mlx5, only polling frees them.
pub fn free_queue_slots(nic: &mut Nic, completion: &mut Cqe) {
    let qp = nic.qps.get(&completion.queue).copied();
    let srq = nic.srqs.get(&completion.queue).copied();
    match (completion.frees, qp, srq) {
        (FREES_SENDS, Some(qp), _) => qp
            .unpolled_sends
            .update(|n| n.saturating_sub(completion.amount)),
        (FREES_RECEIVE, Some(qp), _) => qp.recvs_polled.update(|n| n.wrapping_add(1)),
        (_, _, Some(srq)) => {
            if completion.frees == FREES_SRQ_RECEIVE {
                srq.unpolled.update(|n| n - 1);
            }
            if let Some(list) = &srq.tag_list {
                list.borrow_mut().note_polled(completion);
            }
        }
        _ => {}
    }
}
