//! An id's QP and SRQ, and the CQs that librdmacm creates when the program passes none.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use super::id::Id;
use crate::errno::{self, Result, or_minus_one, require};
use crate::fabric::address::CmGid;
use crate::handle::Handle;
use crate::nic;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::verbs::channel::{ibv_create_comp_channel, ibv_destroy_comp_channel};
use crate::verbs::cq::{ibv_create_cq, ibv_destroy_cq};
use crate::verbs::{qp, srq};

fn create_cq(id: Id, cqe: u32) -> Result<(*mut ibv_comp_channel, *mut ibv_cq)> {
    let channel = ibv_create_comp_channel(id.raw.verbs()).ok_or_else(errno::last)?;
    let Some(cq) = ibv_create_cq(id.raw.verbs(), cqe, id.as_c(), channel.as_c(), 0) else {
        let errno = errno::last();
        // SAFETY: nothing else has seen the channel.
        unsafe { ibv_destroy_comp_channel(channel) };
        return Err(errno);
    };
    Ok((channel.as_c(), cq.as_c()))
}

fn create_send_cq(id: Id, cqe: u32) -> Result {
    let (channel, cq) = create_cq(id, cqe)?;
    id.raw.set_send_cq_channel(channel);
    id.raw.set_send_cq(cq);
    Ok(())
}

fn create_recv_cq(id: Id, cqe: u32) -> Result {
    let (channel, cq) = create_cq(id, cqe)?;
    id.raw.set_recv_cq_channel(channel);
    id.raw.set_recv_cq(cq);
    Ok(())
}

/// Destroys a CQ and its channel. Returns false if there is none, or if a queue still uses it.
///
/// # Safety
/// The pointers are null or came from [`create_cq`], and are not used again if this returns true.
unsafe fn destroy_cq(channel: *mut ibv_comp_channel, cq: *mut ibv_cq) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let (Some(channel), Some(cq)) = (Handle::from_c(channel), Handle::from_c(cq)) else {
            return false;
        };
        if ibv_destroy_cq(cq) != 0 {
            return false;
        }
        ibv_destroy_comp_channel(channel);
    }
    true
}

/// Destroys the id's own CQs, but not one that its SRQ still uses.
fn destroy_cqs(id: Id) {
    // SAFETY: only `create_send_cq` sets these fields, and they are cleared here.
    if unsafe { destroy_cq(id.raw.send_cq_channel(), id.raw.send_cq()) } {
        id.raw.set_send_cq_channel(null_mut());
        id.raw.set_send_cq(null_mut());
    }
    // SAFETY: only `create_recv_cq` sets these fields, and they are cleared here.
    if unsafe { destroy_cq(id.raw.recv_cq_channel(), id.raw.recv_cq()) } {
        id.raw.set_recv_cq_channel(null_mut());
        id.raw.set_recv_cq(null_mut());
    }
}

fn create_qp(id: Id, attr: &mut ibv_qp_init_attr_ex) -> Result {
    if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attr.pd.is_null() {
        attr.comp_mask |= IBV_QP_INIT_ATTR_PD;
        attr.pd = id.raw.pd();
    }
    if attr.qp_type == IBV_QPT_XRC_RECV
        && (attr.comp_mask & IBV_QP_INIT_ATTR_XRCD == 0 || attr.xrcd.is_null())
    {
        attr.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
        attr.xrcd = nic::with(super::domains).1.as_c();
    }
    if attr.send_cq.is_null() && id.raw.send_cq().is_null() && attr.cap.max_send_wr > 0 {
        create_send_cq(id, attr.cap.max_send_wr)?;
    }
    if attr.recv_cq.is_null() && id.raw.recv_cq().is_null() && attr.cap.max_recv_wr > 0 {
        create_recv_cq(id, attr.cap.max_recv_wr)?;
    }
    fn or<T>(given: *mut T, own: *mut T) -> *mut T {
        if given.is_null() { own } else { given }
    }
    attr.send_cq = or(attr.send_cq, id.raw.send_cq());
    attr.recv_cq = or(attr.recv_cq, id.raw.recv_cq());
    attr.srq = or(attr.srq, id.raw.srq());

    nic::set_up("rdma_create_qp", |nic| {
        // SAFETY: the PD is the program's or the library's default.
        let context = unsafe { (*attr.pd).context };
        require(context == id.raw.verbs(), libc::EINVAL)?;
        let qp = qp::create(nic, attr)?;
        qp.cm_id.set(id.serial);
        qp.mapped.has_cm_id.store(1, Relaxed);
        qp.ip_bits
            .set(id.local.get().map(|local| CmGid::ip_bits_of(local.ip())));
        qp.attr.borrow_mut().port_num = 1;
        qp.attr.borrow_mut().path_mtu = SETTINGS.profile.mtu();
        if attr.qp_type == IBV_QPT_UD {
            qp.attr.borrow_mut().qkey = RDMA_UDP_QKEY;
        }
        qp.set_state(if attr.qp_type == IBV_QPT_UD {
            IBV_QPS_RTS
        } else {
            IBV_QPS_INIT
        });
        id.qp.set(Some(qp));
        id.raw.set_qp(qp.as_c());
        id.raw.set_pd(attr.pd);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: Id, attr: &mut ibv_qp_init_attr_ex) -> c_int {
    let usable = require(
        !id.raw.verbs().is_null() && id.raw.qp().is_null(),
        libc::EINVAL,
    );
    if usable.is_err() {
        return or_minus_one(usable);
    }
    let created = create_qp(id, attr);
    if created.is_err() {
        destroy_cqs(id);
    }
    or_minus_one(created)
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_create_qp(id: Id, pd: *mut ibv_pd, attr: &mut ibv_qp_init_attr) -> c_int {
    let mut extended = qp::extend(attr, pd);
    let result = rdma_create_qp_ex(id, &mut extended);
    attr.cap = extended.cap;
    result
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_qp(id: Id) {
    if let Some(qp) = id.qp.get() {
        // SAFETY: the id owns its QP, and both of its pointers to the QP are cleared.
        unsafe { qp::ibv_destroy_qp(qp) };
    }
    id.raw.set_qp(null_mut());
    destroy_cqs(id);
}

fn create_srq(id: Id, attr: &mut ibv_srq_init_attr_ex) -> Result {
    if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd.is_null() {
        attr.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        attr.pd = id.raw.pd();
    }
    if attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && attr.srq_type == IBV_SRQT_XRC {
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_XRCD == 0 || attr.xrcd.is_null() {
            attr.xrcd = nic::with(super::domains).1.as_c();
        }
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_CQ == 0 || attr.cq.is_null() {
            if id.raw.recv_cq().is_null() {
                create_recv_cq(id, attr.attr.max_wr)?;
            }
            attr.cq = id.raw.recv_cq();
        }
        attr.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    }
    id.raw
        .set_srq(nic::set_up("rdma_create_srq", |nic| srq::create(nic, attr))?.as_c());
    id.raw.set_pd(attr.pd);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq_ex(id: Id, attr: &mut ibv_srq_init_attr_ex) -> c_int {
    let usable = require(
        !id.raw.verbs().is_null() && id.raw.srq().is_null(),
        libc::EINVAL,
    );
    if usable.is_err() {
        return or_minus_one(usable);
    }
    let created = create_srq(id, attr);
    if created.is_err() {
        destroy_cqs(id);
    }
    or_minus_one(created)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq(id: Id, pd: *mut ibv_pd, attr: &ibv_srq_init_attr) -> c_int {
    let mut extended = srq::extend(attr, pd);
    if id.raw.qp_type() == IBV_QPT_XRC_RECV {
        extended.comp_mask |= IBV_SRQ_INIT_ATTR_TYPE;
        extended.srq_type = IBV_SRQT_XRC;
    }
    rdma_create_srq_ex(id, &mut extended)
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_srq(id: Id) {
    let srq = id.raw.srq();
    id.raw.set_srq(null_mut());
    // SAFETY: the field was null or came from `create_srq`, and has been cleared.
    unsafe {
        if let Some(srq) = Handle::from_c(srq) {
            srq::ibv_destroy_srq(srq);
        }
    }
    destroy_cqs(id);
}
