//! Posting sends.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::spin;
use crate::shared::cq_ring::{CACHED_LENGTHS, CqRing, MAX_RECORD_PAYLOAD, Record, record_len};
use crate::shared::directory::Directory;
use crate::sys::*;
use crate::verbs::post;
use crate::verbs::qp::Qp;
use crate::wire::route::Route;
use crate::wire::send_wr::{Operation, SendWr};
use crate::wire::{TransmitError, TransmitResult};

/// Payload lengths that are compared without a loop.
const SHORT: std::ops::RangeInclusive<u32> = 32..=64;

/// A QP's state for the express path.
#[repr(C)]
pub struct ExpressQp {
    /// The ring of `route`, or null while an earlier WR is waiting.
    ring: Cell<*const CqRing>,
    /// How many of the peer's receive WRs have been consumed, and how many it had posted when last read.
    taken: Cell<u32>,
    posted: Cell<u32>,
    own_qp: u32,
    remote_qp: Cell<u32>,
    /// `IBV_SEND_SIGNALED` if every send is.
    forced_flags: u32,
    pub eligible: bool,
    route: OnceCell<Rc<Route>>,
}

impl ExpressQp {
    pub fn new(own_qp: u32, eligible: bool, signal_all: bool) -> Self {
        let forced_flags = if signal_all { IBV_SEND_SIGNALED } else { 0 };
        Self {
            ring: Cell::new(std::ptr::null()),
            taken: Cell::new(0),
            posted: Cell::new(0),
            own_qp,
            remote_qp: Cell::new(0),
            forced_flags,
            eligible,
            route: OnceCell::new(),
        }
    }
}

/// The work is split among functions so that the commonest case, one cached payload, saves no registers.
pub extern "C" fn post_send(qp: Qp, wr: &ibv_send_wr, bad: *mut *const ibv_send_wr) -> c_int {
    match open_ring(qp) {
        Some(ring) if wr.next.is_null() && repeat(qp, ring, wr, SHORT) => {
            ring.publish();
            complete_if_signalled(qp, wr);
            0
        }
        _ => post_repeats(qp, wr, bad),
    }
}

#[inline(always)]
fn open_ring<'a>(qp: Qp) -> Option<&'a CqRing> {
    // SAFETY: `route` is set only once, and keeps the ring alive as long as the QP.
    let ring = unsafe { qp.express.ring.get().as_ref() };
    if qp.has_failed() { None } else { ring }
}

/// Sends a WR if its length is in `lengths`, its payload is cached, and the peer has room. Returns whether it did.
#[inline(always)]
fn repeat(qp: Qp, ring: &CqRing, wr: &ibv_send_wr, lengths: std::ops::RangeInclusive<u32>) -> bool {
    let taken = qp.express.taken.get();
    if wr.num_sge != 1 || wr.opcode != IBV_WR_SEND || taken == qp.express.posted.get() {
        return false;
    }
    // SAFETY: the list has one entry, and the program says that this is its buffer.
    let is_sent = unsafe {
        let ibv_sge { addr, length, .. } = *wr.sg_list;
        lengths.contains(&length)
            && ring.repeat(qp.express.remote_qp.get(), addr as *const u8, length)
    };
    if is_sent {
        qp.express.taken.set(taken.wrapping_add(1));
    }
    is_sent
}

#[inline(always)]
fn complete_if_signalled(qp: Qp, wr: &ibv_send_wr) {
    if (wr.send_flags | qp.express.forced_flags) & IBV_SEND_SIGNALED != 0 {
        // SAFETY: only a QP with a send CQ gets a ring.
        let cq = unsafe { qp.send_cq.unwrap_unchecked() };
        cq.express
            .send_cqes
            .add(wr.wr_id, qp.express.own_qp, IBV_WC_SEND);
    }
}

#[inline(never)]
extern "C" fn post_repeats(qp: Qp, mut wr: &ibv_send_wr, bad: *mut *const ibv_send_wr) -> c_int {
    let Some(ring) = open_ring(qp) else {
        return post::post_send(qp, wr, bad);
    };
    while repeat(qp, ring, wr, SHORT) || repeat(qp, ring, wr, CACHED_LENGTHS) {
        complete_if_signalled(qp, wr);
        // SAFETY: the program passes a valid list of WRs.
        let Some(next) = (unsafe { wr.next.as_ref() }) else {
            ring.publish();
            return 0;
        };
        wr = next;
    }
    post_small_sends(qp, wr, bad)
}

#[inline(never)]
extern "C" fn post_small_sends(
    qp: Qp,
    mut wr: &ibv_send_wr,
    bad: *mut *const ibv_send_wr,
) -> c_int {
    let Some(ring) = open_ring(qp) else {
        return post::post_send(qp, wr, bad);
    };
    loop {
        let sge = match wr.num_sge {
            // SAFETY: the list has one entry.
            1 => unsafe { *wr.sg_list },
            0 => ibv_sge::default(),
            _ => break,
        };
        let imm = match wr.opcode {
            IBV_WR_SEND => None,
            // SAFETY: the opcode says that it is set.
            IBV_WR_SEND_WITH_IMM => Some(unsafe { wr.__bindgen_anon_1.imm_data }),
            _ => break,
        };
        let has_receive = qp.express.taken.get() != qp.express.posted.get();
        if sge.length > MAX_RECORD_PAYLOAD || !has_receive || !ring.fits(record_len(sge.length)) {
            ring.publish();
            return wait_and_post(qp, wr, bad);
        }
        qp.express.taken.update(|n| n.wrapping_add(1));
        complete_if_signalled(qp, wr);
        // SAFETY: it fits, and the program says that this is its buffer.
        unsafe {
            ring.write(
                Record::new(qp.express.remote_qp.get(), sge.length, imm),
                sge.addr as *const u8,
            )
        };
        // SAFETY: the program passes a valid list of WRs.
        let Some(next) = (unsafe { wr.next.as_ref() }) else {
            ring.publish();
            return 0;
        };
        wr = next;
    }
    ring.publish();
    post::post_send(qp, wr, bad)
}

#[cold]
#[inline(never)]
extern "C" fn wait_and_post(qp: Qp, wr: &ibv_send_wr, bad: *mut *const ibv_send_wr) -> c_int {
    let len = if wr.num_sge == 1 {
        // SAFETY: `post_send` has seen that the list has this entry.
        unsafe { (*wr.sg_list).length }
    } else {
        0
    };
    let ready = len <= MAX_RECORD_PAYLOAD && wait_for_room(qp, len).is_ok();
    if ready {
        post_send(qp, wr, bad)
    } else {
        post::post_send(qp, wr, bad)
    }
}

/// Spins for a few microseconds until the peer has a receive WR and ring space, which is cheaper than queueing.
fn wait_for_room(qp: Qp, len: u32) -> TransmitResult {
    let (Some(route), Some(cq)) = (qp.express.route.get(), qp.send_cq) else {
        return Err(TransmitError::Busy);
    };
    let mut error = TransmitError::Busy;
    for _ in 0..if cq.express.skip_spinning.get() {
        1
    } else {
        50
    } {
        if qp.express.taken.get() == qp.express.posted.get() {
            qp.express.posted.set(route.qp.posted.0.load(Acquire));
        }
        if route.qp.is_destroyed() {
            qp.express.posted.set(qp.express.taken.get());
            return Err(TransmitError::NoAck);
        }
        let ring_has_room = route
            .remote_cq
            .as_ref()
            .is_some_and(|remote_cq| remote_cq.ring.has_room(record_len(len)));
        error = if qp.express.taken.get() == qp.express.posted.get() {
            TransmitError::Rnr
        } else {
            TransmitError::Busy
        };
        if error == TransmitError::Busy && ring_has_room {
            cq.express.skip_spinning.set(false);
            return Ok(());
        }
        if !cq.express.skip_spinning.get() {
            spin(20);
        }
    }
    cq.express.skip_spinning.set(true);
    Err(error)
}

/// Sends a queued WR through the ring if it is a small send. For any other, publishes `taken` and returns `None`.
pub fn transmit(own: &Directory, qp: Qp, route: &Rc<Route>, wr: &SendWr) -> Option<TransmitResult> {
    qp.express.route.get_or_init(|| {
        qp.express.remote_qp.set(route.qp_num);
        route.clone()
    });
    if !matches!(wr.operation, Operation::Send) || wr.len > MAX_RECORD_PAYLOAD {
        route.qp.taken.store(qp.express.taken.get(), Release);
        return None;
    }
    let ring = &route.remote_cq.as_ref()?.ring;
    Some(wait_for_room(qp, wr.len).map(|()| {
        let record = Record::new(route.qp_num, wr.len, wr.imm);
        // SAFETY: it fits, and the payload has that length.
        unsafe { ring.write(record, wr.bytes(own).as_ptr()) };
        ring.publish();
        qp.express.taken.update(|n| n.wrapping_add(1));
    }))
}

/// Rereads `taken` after a WR has gone by the ordinary path, which may have consumed a receive.
pub fn resume(qp: Qp, route: &Route) {
    let taken = route.qp.taken.load(Acquire);
    qp.express.taken.set(taken);
    qp.express.posted.set(taken);
}

pub fn suspend(qp: Qp) {
    qp.express.ring.set(std::ptr::null());
}

pub fn reopen(qp: Qp) {
    if let Some(remote_cq) = qp
        .express
        .route
        .get()
        .and_then(|route| route.remote_cq.as_ref())
    {
        qp.express.ring.set(&raw const remote_cq.ring);
    }
}
