//! The QP and the SRQ of an id, and the CQs that the library makes when it is given none.

use std::ffi::c_int;

use super::id::Id;
use crate::errno::{self, Result, or_minus_one, require};
use crate::fabric::address::Gid;
use crate::handle::Handle;
use crate::nic;
use crate::settings::SETTINGS;
use crate::sys::*;
use crate::verbs::channel::{ibv_create_comp_channel, ibv_destroy_comp_channel};
use crate::verbs::cq::{ibv_create_cq, ibv_destroy_cq};
use crate::verbs::{qp, srq};

type OwnCq = (*mut ibv_comp_channel, *mut ibv_cq);

fn create_cq(id: Id, cqe: u32) -> Result<OwnCq> {
    let channel = ibv_create_comp_channel(id.raw.verbs).ok_or_else(errno::last)?;
    let cq = ibv_create_cq(id.raw.verbs, cqe, id.as_c(), channel.as_c(), 0).ok_or_else(errno::last);
    Ok((
        channel.as_c(),
        cq.inspect_err(|_| _ = ibv_destroy_comp_channel(channel))?
            .as_c(),
    ))
}

/// Destroys the id's own CQs, but not one that its SRQ still uses.
fn destroy_cqs(mut id: Id) {
    let raw = &mut id.raw;
    for (channel, cq) in [
        (&mut raw.send_cq_channel, &mut raw.send_cq),
        (&mut raw.recv_cq_channel, &mut raw.recv_cq),
    ] {
        // SAFETY: these fields are null or came from `create_cq`.
        if let (Some(own_channel), Some(own_cq)) =
            unsafe { (Handle::from_c(*channel), Handle::from_c(*cq)) }
            && ibv_destroy_cq(own_cq) == 0
        {
            ibv_destroy_comp_channel(own_channel);
            (*channel, *cq) = OwnCq::default();
        }
    }
}

fn create_qp(mut id: Id, attr: &mut ibv_qp_init_attr_ex) -> Result {
    if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attr.pd.is_null() {
        attr.comp_mask = attr.comp_mask | IBV_QP_INIT_ATTR_PD;
        attr.pd = id.raw.pd;
    }
    if attr.qp_type == IBV_QPT_XRC_RECV
        && (attr.comp_mask & IBV_QP_INIT_ATTR_XRCD == 0 || attr.xrcd.is_null())
    {
        attr.comp_mask = attr.comp_mask | IBV_QP_INIT_ATTR_XRCD;
        attr.xrcd = nic::with(super::domains).1.as_c();
    }
    if attr.send_cq.is_null() && id.raw.send_cq.is_null() && attr.cap.max_send_wr > 0 {
        (id.raw.send_cq_channel, id.raw.send_cq) = create_cq(id, attr.cap.max_send_wr)?;
    }
    if attr.recv_cq.is_null() && id.raw.recv_cq.is_null() && attr.cap.max_recv_wr > 0 {
        (id.raw.recv_cq_channel, id.raw.recv_cq) = create_cq(id, attr.cap.max_recv_wr)?;
    }
    fn or<T>(given: *mut T, own: *mut T) -> *mut T {
        if given.is_null() { own } else { given }
    }
    attr.send_cq = or(attr.send_cq, id.raw.send_cq);
    attr.recv_cq = or(attr.recv_cq, id.raw.recv_cq);
    attr.srq = or(attr.srq, id.raw.srq);

    nic::set_up("rdma_create_qp", |nic| {
        // SAFETY: it is the program's PD or the library's.
        require(unsafe { (*attr.pd).context } == id.raw.verbs, libc::EINVAL)?;
        let mut qp = qp::create(nic, attr)?;
        qp.cm_id = id.serial;
        qp.address_tag = id.local.map_or(0, |local| Gid::tag_of(local.ip()));
        qp.attr.port_num = 1;
        qp.attr.path_mtu = SETTINGS.profile.mtu();
        if attr.qp_type == IBV_QPT_UD {
            qp.attr.qkey = RDMA_UDP_QKEY;
        }
        qp.set_state(if attr.qp_type == IBV_QPT_UD {
            IBV_QPS_RTS
        } else {
            IBV_QPS_INIT
        });
        id.qp = Some(qp);
        id.raw.qp = qp.as_c();
        id.raw.pd = attr.pd;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: Id, attr: &mut ibv_qp_init_attr_ex) -> c_int {
    let usable = require(!id.raw.verbs.is_null() && id.raw.qp.is_null(), libc::EINVAL);
    or_minus_one(usable.and_then(|()| create_qp(id, attr).inspect_err(|_| destroy_cqs(id))))
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_create_qp(id: Id, pd: *mut ibv_pd, attr: &mut ibv_qp_init_attr) -> c_int {
    let mut extended = qp::extend(attr, pd);
    let result = rdma_create_qp_ex(id, &mut extended);
    attr.cap = extended.cap;
    result
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_qp(mut id: Id) {
    if let Some(qp) = id.qp {
        qp::ibv_destroy_qp(qp);
    }
    id.raw.qp = std::ptr::null_mut();
    destroy_cqs(id);
}

fn create_srq(mut id: Id, attr: &mut ibv_srq_init_attr_ex) -> Result {
    if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd.is_null() {
        attr.comp_mask = attr.comp_mask | IBV_SRQ_INIT_ATTR_PD;
        attr.pd = id.raw.pd;
    }
    if attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && attr.srq_type == IBV_SRQT_XRC {
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_XRCD == 0 || attr.xrcd.is_null() {
            attr.xrcd = nic::with(super::domains).1.as_c();
        }
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_CQ == 0 || attr.cq.is_null() {
            if id.raw.recv_cq.is_null() {
                (id.raw.recv_cq_channel, id.raw.recv_cq) = create_cq(id, attr.attr.max_wr)?;
            }
            attr.cq = id.raw.recv_cq;
        }
        attr.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    }
    id.raw.srq = nic::set_up("rdma_create_srq", |nic| srq::create(nic, attr))?.as_c();
    id.raw.pd = attr.pd;
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq_ex(id: Id, attr: &mut ibv_srq_init_attr_ex) -> c_int {
    let usable = require(
        !id.raw.verbs.is_null() && id.raw.srq.is_null(),
        libc::EINVAL,
    );
    or_minus_one(usable.and_then(|()| create_srq(id, attr).inspect_err(|_| destroy_cqs(id))))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq(id: Id, pd: *mut ibv_pd, attr: &ibv_srq_init_attr) -> c_int {
    let mut extended = srq::extend(attr, pd);
    if id.raw.qp_type == IBV_QPT_XRC_RECV {
        extended.comp_mask = extended.comp_mask | IBV_SRQ_INIT_ATTR_TYPE;
        extended.srq_type = IBV_SRQT_XRC;
    }
    rdma_create_srq_ex(id, &mut extended)
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_srq(mut id: Id) {
    // SAFETY: the field is null or came from `create_srq`.
    if let Some(srq) = unsafe { Handle::from_c(std::mem::take(&mut id.raw.srq)) } {
        srq::ibv_destroy_srq(srq);
    }
    destroy_cqs(id);
}
