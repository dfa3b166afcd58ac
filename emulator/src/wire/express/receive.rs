//! Posting receive WRs, and filling them from the rings.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::{ExpressCqe, spin};
use crate::shared::bytes::{copy, prefetch_for_writing};
use crate::shared::cq_ring::{CqRing, Record, Unread};
use crate::shared::cqe::{Cqe, FREES_RECEIVE};
use crate::shared::directory::{SLOTS, slot};
use crate::shared::queue::{load_sge, store_sge};
use crate::sys::*;
use crate::verbs::cq::Cq;
use crate::verbs::post;
use crate::verbs::qp::{Qp, QueuePair};

/// QPs by the slot of their number, so that a poller can find one without the lock.
static QPS: [AtomicPtr<QueuePair>; SLOTS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; SLOTS];

pub fn register(number: u32, qp: Option<Qp>) {
    QPS[slot(number)].store(crate::handle::as_c_or_null(qp), Release);
}

#[inline(always)]
fn receiver_of(record: Record) -> Option<Qp> {
    // SAFETY: a QP is taken out of the table before it is freed.
    let qp = unsafe { Qp::from_c(QPS[slot(record.qp_num())].load(Relaxed)) };
    qp.filter(|qp| qp.raw.qp_num() == record.qp_num() && !qp.flushed.get())
}

pub extern "C" fn post_recv(qp: Qp, first: &ibv_recv_wr, bad: *mut *const ibv_recv_wr) -> c_int {
    if !qp.express.eligible || qp.has_failed() {
        return post::post_recv(qp, first, bad);
    }
    let mut posted = qp.recvs_posted.get();
    let mut next_wr = Some(first);
    let room = qp
        .recvs_polled
        .get()
        .wrapping_add(qp.cap.max_recv_wr)
        .wrapping_sub(posted);
    let mut entries = qp
        .mapped
        .recv_ring()
        .simple_from(posted)
        .iter()
        .take(room as usize);
    while let Some(wr) = next_wr.filter(|wr| wr.num_sge == 1)
        && let Some([wr_id, address, length_and_lkey]) = entries.next()
    {
        // SAFETY: the lists are the program's, and this one has one entry.
        let (sge, next) = unsafe { (&*wr.sg_list, wr.next.as_ref()) };
        wr_id.store(wr.wr_id, Relaxed);
        store_sge(address, length_and_lkey, sge);
        posted = posted.wrapping_add(1);
        next_wr = next;
    }
    let has_moved = posted != qp.recvs_posted.replace(posted);
    qp.mapped.posted.0.store(posted, Release);
    // If the loop posted anything, it may have stopped only at the ring's end, so try the express path again.
    match next_wr {
        None => 0,
        Some(wr) if has_moved => post_recv(qp, wr, bad),
        Some(wr) => post::post_recv(qp, wr, bad),
    }
}

/// Selects a ring with unread records, keeping the current one while it has any. Returns whether there is one.
#[inline]
pub fn select_ring(cq: Cq) -> bool {
    let rings = cq.mapped.rings.borrow();
    if rings
        .get(cq.express.current_ring.get())
        .is_some_and(CqRing::has_next)
    {
        return true;
    }
    // After catching up with a stream, pause: rereading at once would take the sender's cache line after every message.
    // A ping-pong has one message at each refresh, and is not delayed.
    if cq.express.caught_up.take() {
        spin(40);
    }
    for _ in 0..rings.len() {
        cq.express
            .current_ring
            .set(if cq.express.current_ring.get() + 1 < rings.len() {
                cq.express.current_ring.get() + 1
            } else {
                0
            });
        let ring = &rings[cq.express.current_ring.get()];
        let waiting = ring.refresh();
        if let Some((first, _)) = ring.peek() {
            // Do not pause with a small CQ, whose sender would stall meanwhile.
            cq.express.caught_up.set(
                cq.raw.cqe() >= 128
                    && (first.size() + 1..64 * first.size().min(16)).contains(&waiting),
            );
            return true;
        }
    }
    false
}

/// Completes receives while the records are for one QP, equally long, cached, and fit. Returns how many.
#[inline(always)]
pub fn receive_repeats(cq: Cq, into: &mut [MaybeUninit<ibv_wc>]) -> usize {
    let rings = cq.mapped.rings.borrow();
    let Some(ring) = rings.get(cq.express.current_ring.get()) else {
        return 0;
    };
    let Some((first, _)) = ring.peek_cached() else {
        return 0;
    };
    let Some(qp) = receiver_of(first) else {
        return 0;
    };
    let receives = qp.mapped.recv_ring().simple_from(qp.recvs_completed.get());
    let count = match first.len() {
        ..=64 => fill::<true>(first, ring.unread(), receives, into),
        _ => fill::<false>(first, ring.unread(), receives, into),
    };
    qp.recvs_completed.update(|n| n.wrapping_add(count as u32));
    qp.recvs_polled.update(|n| n.wrapping_add(count as u32));
    ring.skip(count as u64 * first.size());
    count
}

/// Not inlined, so that its loop has all the registers. A `SHORT` payload is copied without a loop.
#[inline(never)]
fn fill<const SHORT: bool>(
    first: Record,
    unread: Unread,
    receives: &[[AtomicU64; 3]],
    into: &mut [MaybeUninit<ibv_wc>],
) -> usize {
    let len = (first.len() as usize).clamp(32, if SHORT { 64 } else { usize::MAX });
    let template = success(0, first).to_whole_c();
    let count = unread.words.len().min(receives.len()).min(into.len());
    for at in 0..count {
        let [wr_id, address, length_and_lkey] = &receives[at];
        let sge = load_sge(address, length_and_lkey);
        let Some(payload) = unread
            .payload_if_like(first, unread.words[at])
            .filter(|_| len as u32 <= sge.length)
        else {
            return at;
        };
        // With a thousand receive queues in use, the hardware prefetcher no longer predicts this.
        prefetch_for_writing(wr_id.as_ptr().wrapping_byte_add(128).cast());
        into[at] = template;
        // SAFETY: the SGE is the program's buffer, and is long enough. `into[at]` has just been initialised.
        unsafe {
            copy(payload, sge.addr as *mut u8, len);
            into[at].assume_init_mut().wr_id = wr_id.load(Relaxed);
        }
    }
    count
}

#[inline(always)]
fn success(wr_id: u64, record: Record) -> ExpressCqe {
    let qp_num = record.qp_num();
    let byte_len = record.len();
    let imm = record.imm();
    let flags = record.flags();
    ExpressCqe {
        wr_id,
        qp_num,
        opcode: IBV_WC_RECV,
        byte_len,
        imm,
        flags,
    }
}

#[inline(always)]
pub fn next_receive(cq: Cq) -> Option<ExpressCqe> {
    let rings = cq.mapped.rings.borrow();
    let ring = rings.get(cq.express.current_ring.get())?;
    let (record, payload) = ring.peek()?;
    let success = receive(ring, record, payload);
    if success.is_none() {
        // Mark the doorbell as changed, so that the next poll handles this record under the lock.
        cq.express.doorbell_seen.store(
            cq.mapped.header.doorbell.load(Relaxed).wrapping_sub(1),
            Relaxed,
        );
    }
    success
}

#[inline(always)]
fn receive(ring: &CqRing, record: Record, payload: &[u8]) -> Option<ExpressCqe> {
    let qp = receiver_of(record)?;
    let (wr_id, sge) = qp.mapped.recv_ring().peek(qp.recvs_completed.get());
    if record.len() > sge.length {
        return None;
    }
    qp.recvs_completed.update(|n| n.wrapping_add(1));
    qp.recvs_polled.update(|n| n.wrapping_add(1));
    // SAFETY: the program says that this is its buffer, and it is long enough.
    unsafe { copy(payload.as_ptr(), sge.addr as *mut u8, payload.len()) };
    ring.skip(record.size());
    Some(success(wr_id, record))
}

/// Like [`next_receive`], but for any receive WR, and under the lock.
pub fn unpack(qp: Qp, record: &Record, payload: &[u8]) -> Cqe {
    let receive = qp.mapped.receive(qp.recvs_completed.get());
    let parts = receive.scatter(payload);
    let status = if parts.is_some() {
        IBV_WC_SUCCESS
    } else {
        IBV_WC_LOC_LEN_ERR
    };
    for (sge, part) in parts.into_iter().flatten() {
        // SAFETY: the program says that this is its buffer.
        unsafe { copy(part.as_ptr(), sge.addr as *mut u8, part.len()) };
    }
    let qp_num = record.qp_num();
    let byte_len = record.len();
    let imm = record.imm();
    let flags = record.flags();
    let wr_id = receive.wr_id;
    let opcode = IBV_WC_RECV;
    let frees = FREES_RECEIVE;
    Cqe {
        wr_id,
        status,
        opcode,
        qp_num,
        byte_len,
        imm,
        flags,
        frees,
        queue: qp_num,
        ..Cqe::default()
    }
}
