//! Posting receives, and filling them from the lanes.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::{Success, hold_off};
use crate::shared::bytes::{copy, prefetch_for_writing};
use crate::shared::completion::{Completion, FREES_RECEIVE};
use crate::shared::directory::{SLOTS, slot};
use crate::shared::endpoint::{load_span, store_span};
use crate::shared::lane::{Lane, Record, Unread};
use crate::sys::*;
use crate::verbs::cq::Cq;
use crate::verbs::post;
use crate::verbs::qp::{Qp, QueuePair};

/// QPs by the slot of their number, for pollers, who hold no lock.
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
    let mut posted = qp.posted.get();
    let mut left = Some(first);
    let room = qp
        .reaped
        .get()
        .wrapping_add(qp.cap.max_recv_wr)
        .wrapping_sub(posted);
    let mut places = qp
        .endpoint
        .ring()
        .simple_from(posted)
        .iter()
        .take(room as usize);
    while let Some(wr) = left.filter(|wr| wr.num_sge == 1)
        && let Some([wr_id, address, rest]) = places.next()
    {
        // SAFETY: the lists are the program's, and this one has one entry.
        let (span, next) = unsafe { (&*wr.sg_list, wr.next.as_ref()) };
        wr_id.store(wr.wr_id, Relaxed);
        store_span(address, rest, span);
        posted = posted.wrapping_add(1);
        left = next;
    }
    let has_moved = posted != qp.posted.replace(posted);
    qp.endpoint.posted.0.store(posted, Release);
    // It may only have reached the ring's end.
    match left {
        None => 0,
        Some(wr) if has_moved => post_recv(qp, wr, bad),
        Some(wr) => post::post_recv(qp, wr, bad),
    }
}

/// Turns to a lane that has something to read, if the current one has been read as far as the last look.
/// Says whether there is one.
#[inline]
pub fn look_around(cq: Cq) -> bool {
    let lanes = cq.inbox.lanes.borrow();
    if lanes.get(cq.express.turn.get()).is_some_and(Lane::has_next) {
        return true;
    }
    // A stream that has just been caught up with. Looking again at once would take the cache line from under the
    // sender after every message. A ping-pong gives one message a look, and is not delayed.
    if cq.express.trickling.take() {
        hold_off(40);
    }
    for _ in 0..lanes.len() {
        cq.express
            .turn
            .set(if cq.express.turn.get() + 1 < lanes.len() {
                cq.express.turn.get() + 1
            } else {
                0
            });
        let lane = &lanes[cq.express.turn.get()];
        let waiting = lane.look();
        if let Some((first, _)) = lane.peek() {
            // A short queue would run dry during the pause.
            cq.express.trickling.set(
                cq.raw.cqe() >= 128
                    && (first.size() + 1..64 * first.size().min(16)).contains(&waiting),
            );
            return true;
        }
    }
    false
}

/// Takes the next receives, as long as they are one QP's, equally long, on the shelf, and fit. Says how many.
#[inline(always)]
pub fn receive_repeats(cq: Cq, into: &mut [MaybeUninit<ibv_wc>]) -> usize {
    let lanes = cq.inbox.lanes.borrow();
    let Some(lane) = lanes.get(cq.express.turn.get()) else {
        return 0;
    };
    let Some((first, _)) = lane.peek_shelved() else {
        return 0;
    };
    let Some(qp) = receiver_of(first) else {
        return 0;
    };
    let receives = qp.endpoint.ring().simple_from(qp.arrived.get());
    let count = match first.len() {
        ..=64 => fill::<true>(first, lane.unread(), receives, into),
        _ => fill::<false>(first, lane.unread(), receives, into),
    };
    qp.arrived.update(|n| n.wrapping_add(count as u32));
    qp.reaped.update(|n| n.wrapping_add(count as u32));
    lane.skip(count as u64 * first.size());
    count
}

/// On its own, so that its loop has the registers. A `SHORT` payload's copy needs no loop.
#[inline(never)]
fn fill<const SHORT: bool>(
    first: Record,
    unread: Unread,
    receives: &[[AtomicU64; 3]],
    into: &mut [MaybeUninit<ibv_wc>],
) -> usize {
    let len = (first.len() as usize).clamp(32, if SHORT { 64 } else { usize::MAX });
    let alike = success(0, first).to_whole_c();
    let count = unread.words.len().min(receives.len()).min(into.len());
    for at in 0..count {
        let [wr_id, address, rest] = &receives[at];
        let span = load_span(address, rest);
        let Some(payload) = unread
            .payload_if_like(first, unread.words[at])
            .filter(|_| len as u32 <= span.length)
        else {
            return at;
        };
        // With a thousand rings in use, the CPU no longer foresees this.
        prefetch_for_writing(wr_id.as_ptr().wrapping_byte_add(128).cast());
        into[at] = alike;
        // SAFETY: the program says that this is its buffer, and it is long enough. The completion has just been written.
        unsafe {
            copy(payload, span.addr as *mut u8, len);
            into[at].assume_init_mut().wr_id = wr_id.load(Relaxed);
        }
    }
    count
}

#[inline(always)]
fn success(wr_id: u64, record: Record) -> Success {
    let qp_num = record.qp_num();
    let byte_len = record.len();
    let imm = record.imm();
    let flags = record.flags();
    Success {
        wr_id,
        qp_num,
        opcode: IBV_WC_RECV,
        byte_len,
        imm,
        flags,
    }
}

#[inline(always)]
pub fn next_receive(cq: Cq) -> Option<Success> {
    let lanes = cq.inbox.lanes.borrow();
    let lane = lanes.get(cq.express.turn.get())?;
    let (record, payload) = lane.peek()?;
    let success = receive(lane, record, payload);
    if success.is_none() {
        // Leave it to the next poll, under the lock.
        cq.express.doorbell_seen.store(
            cq.inbox.shared.doorbell.load(Relaxed).wrapping_sub(1),
            Relaxed,
        );
    }
    success
}

#[inline(always)]
fn receive(lane: &Lane, record: Record, payload: &[u8]) -> Option<Success> {
    let qp = receiver_of(record)?;
    let (wr_id, span) = qp.endpoint.ring().peek(qp.arrived.get());
    if record.len() > span.length {
        return None;
    }
    qp.arrived.update(|n| n.wrapping_add(1));
    qp.reaped.update(|n| n.wrapping_add(1));
    // SAFETY: the program says that this is its buffer, and it is long enough.
    unsafe { copy(payload.as_ptr(), span.addr as *mut u8, payload.len()) };
    lane.skip(record.size());
    Some(success(wr_id, record))
}

/// What [`next_receive`] does, for any receive and under the lock.
pub fn unpack(qp: Qp, record: &Record, payload: &[u8]) -> Completion {
    let receive = qp.endpoint.receive(qp.arrived.get());
    let parts = receive.scatter(payload);
    let status = if parts.is_some() {
        IBV_WC_SUCCESS
    } else {
        IBV_WC_LOC_LEN_ERR
    };
    for (span, part) in parts.into_iter().flatten() {
        // SAFETY: the program says that this is its buffer.
        unsafe { copy(part.as_ptr(), span.addr as *mut u8, part.len()) };
    }
    let qp_num = record.qp_num();
    let byte_len = record.len();
    let imm = record.imm();
    let flags = record.flags();
    let wr_id = receive.wr_id;
    let opcode = IBV_WC_RECV;
    let frees = FREES_RECEIVE;
    Completion {
        wr_id,
        status,
        opcode,
        qp_num,
        byte_len,
        imm,
        flags,
        frees,
        queue: qp_num,
        ..Completion::default()
    }
}
