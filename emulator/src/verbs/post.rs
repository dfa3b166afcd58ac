//! Posting work requests.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use super::extended;
use super::qp::Qp;
use super::srq::Srq;
use crate::errno::{Result, require};
use crate::nic::{self, Nic};
use crate::report::abort;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::wire::queue;
use crate::wire::send_wr::SendWr;

pub fn forbid_in_poll_batch() {
    if extended::thread_is_in_batch() && !SETTINGS.allow_post_in_batch {
        abort("a post inside a poll batch, which can deadlock on mlx5");
    }
}

/// Posts each WR of a list until one is refused, and stores that one in `bad`. `post` returns the next WR.
pub fn post_list<W>(
    mut wr: *const W,
    bad: *mut *const W,
    mut post: impl FnMut(&mut Nic, *const W) -> Result<*const W>,
) -> c_int {
    forbid_in_poll_batch();
    nic::with(|nic| {
        while !wr.is_null() {
            match require(!nic.removed, libc::EIO).and_then(|()| post(nic, wr)) {
                Ok(next) => wr = next,
                Err(errno) => {
                    // SAFETY: the verbs API requires `bad_wr` to be writable.
                    unsafe { bad.write(wr) };
                    return errno;
                }
            }
        }
        0
    })
}

pub fn sg_list<'a>(list: *const ibv_sge, count: c_int, max_sge: u32) -> Result<&'a [ibv_sge]> {
    require(count as u32 <= max_sge, libc::EINVAL)?;
    Ok(if count == 0 {
        &[]
    } else {
        // SAFETY: the program says that the list is this long. An empty one may be null.
        unsafe { std::slice::from_raw_parts(list, count as usize) }
    })
}

#[inline(never)]
pub extern "C" fn post_send(qp: Qp, first: &ibv_send_wr, bad: *mut *const ibv_send_wr) -> c_int {
    if qp.batch.is_open_on_this_thread() {
        abort("ibv_post_send between wr_start and wr_complete, which deadlocks");
    }
    post_list(first, bad, |nic, wr| {
        // SAFETY: the program passes a valid list of WRs.
        let wr = unsafe { &*wr };
        queue::submit(nic, qp, prepare_send(qp, wr, 0)?);
        Ok(wr.next)
    })
}

/// Checks a WR that will be submitted after `earlier` others. The caller holds the NIC's lock.
pub fn prepare_send(qp: Qp, wr: &ibv_send_wr, earlier: u32) -> Result<SendWr> {
    require(
        qp.send_cq.is_some() && [IBV_QPS_RTS, IBV_QPS_ERR].contains(&qp.raw.state()),
        libc::EINVAL,
    )?;
    if SETTINGS.profile.is_iwarp()
        && qp.passive.get()
        && !qp.has_failed()
        && qp.mapped.has_received.load(Relaxed) == 0
    {
        abort("the passive side sent first, which iWARP forbids");
    }
    if qp.unpolled_sends.get() + earlier >= qp.cap.max_send_wr {
        if qp.send_cq.is_some_and(extended::is_in_batch) {
            abort("a post to a full queue inside a poll batch, which deadlocks on mlx5");
        }
        return Err(libc::ENOMEM);
    }
    SendWr::new(qp, wr)
}

#[inline(never)]
pub extern "C" fn post_recv(qp: Qp, first: &ibv_recv_wr, bad: *mut *const ibv_recv_wr) -> c_int {
    post_list(first, bad, |nic, wr| {
        // SAFETY: the program passes a valid list of WRs.
        let wr = unsafe { &*wr };
        require(
            qp.recv_cq.is_some() && qp.srq.is_none() && qp.raw.state() != IBV_QPS_RESET,
            libc::EINVAL,
        )?;
        require(qp.recv_queue_has_room(), libc::ENOMEM)?;
        qp.mapped.post(
            qp.recvs_posted.get(),
            wr.wr_id,
            sg_list(wr.sg_list, wr.num_sge, qp.cap.max_recv_sge)?,
        );
        qp.recvs_posted.update(|n| n.wrapping_add(1));
        if qp.has_failed() {
            queue::fail(nic, qp);
        }
        Ok(wr.next)
    })
}

pub extern "C" fn post_srq_recv(
    srq: Srq,
    first: &ibv_recv_wr,
    bad: *mut *const ibv_recv_wr,
) -> c_int {
    post_list(first, bad, |_, wr| {
        // SAFETY: the program passes a valid list of WRs.
        let wr = unsafe { &*wr };
        require(srq.unpolled.get() < srq.attr.max_wr, libc::ENOMEM)?;
        let index = srq.mapped.posted.0.load(Relaxed);
        srq.mapped.post(
            index,
            wr.wr_id,
            sg_list(wr.sg_list, wr.num_sge, srq.attr.max_sge)?,
        );
        srq.unpolled.update(|n| n + 1);
        Ok(wr.next)
    })
}
