//! Shared receive queues: basic, XRC and tag-matching.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::cq::Cq;
use super::domain::Pd;
use super::tag_list::TagList;
use crate::errno::{Result, or_code, or_null, require};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::profile::{MAX_SGE, MAX_TAGS, MAX_WR, MIN_TAG_RECEIVES, Quirk};
use crate::settings::SETTINGS;
use crate::shared::queue::MappedQueue;
use crate::sys::*;

pub type Srq = Handle<SharedReceiveQueue>;

#[repr(C)]
pub struct SharedReceiveQueue {
    /// `raw.handle` is the SRQ's number.
    pub raw: ibv_srq,
    pub attr: ibv_srq_attr,
    pub mapped: MappedQueue,
    pd: Pd,
    pub xrcd: Option<Pd>,
    /// The CQ of an XRC or tag-matching SRQ. A basic SRQ's receives complete on each QP's CQ.
    pub cq: Option<Cq>,
    pub tag_list: Option<RefCell<TagList>>,
    pub unpolled: Cell<u32>,
    pub users: Cell<u32>,
}

impl Srq {
    fn count_as_user(self, change: i32) {
        for domain in [Some(self.pd), self.xrcd].into_iter().flatten() {
            domain.users.update(|n| n.wrapping_add_signed(change));
        }
        if let Some(cq) = self.cq {
            cq.users.update(|n| n.wrapping_add_signed(change));
        }
    }
}

pub fn create(nic: &mut Nic, attr: &ibv_srq_init_attr_ex) -> Result<Srq> {
    let profile = &SETTINGS.profile;
    let kind = if attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE == 0 {
        IBV_SRQT_BASIC
    } else {
        attr.srq_type
    };
    let (supported, needed) = match kind {
        IBV_SRQT_BASIC => (profile.srq, IBV_SRQ_INIT_ATTR_PD),
        IBV_SRQT_XRC => (
            profile.xrc,
            IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_XRCD,
        ),
        IBV_SRQT_TM => (
            profile.tag_matching,
            IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM,
        ),
        _ => (false, 0),
    };
    require(supported, libc::EOPNOTSUPP)?;
    require(attr.comp_mask & needed == needed, libc::EINVAL)?;
    require(
        (1..=MAX_WR).contains(&attr.attr.max_wr) && attr.attr.max_sge <= MAX_SGE as u32,
        libc::EINVAL,
    )?;
    // SAFETY: the program made these objects, and the SRQ's type says which are given.
    let (pd, cq, xrcd) = unsafe {
        let cq = (kind != IBV_SRQT_BASIC)
            .then(|| Cq::from_c(attr.cq).ok_or(libc::EINVAL))
            .transpose()?;
        let xrcd = (kind == IBV_SRQT_XRC)
            .then(|| Pd::from_c(attr.xrcd).ok_or(libc::EINVAL))
            .transpose()?;
        (Pd::from_c(attr.pd).ok_or(libc::EINVAL)?, cq, xrcd)
    };
    let tags = (kind == IBV_SRQT_TM).then_some(attr.tm_cap);
    if let Some(tags) = tags {
        require(!profile.has(Quirk::RefusesTagSrq), libc::EINVAL)?;
        require(
            attr.attr.max_wr >= MIN_TAG_RECEIVES || !profile.has(Quirk::StrictTagMatching),
            libc::EINVAL,
        )?;
        require(cq.is_some_and(|cq| cq.wc_flags.is_some()), libc::EINVAL)?;
        require(
            (1..=MAX_TAGS).contains(&tags.max_num_tags) && (1..=MAX_WR).contains(&tags.max_ops),
            libc::EINVAL,
        )?;
    }

    let number = nic.queue_numbers.take()?;
    let max_tags = tags.map_or(0, |tags| tags.max_num_tags);
    let mapped = MappedQueue::create(
        &nic.host,
        number,
        attr.attr.max_wr,
        attr.attr.max_sge,
        max_tags,
    )
    .inspect_err(|_| nic.queue_numbers.release(number))?;
    mapped.domain.store(pd.raw.handle, Relaxed);
    mapped
        .xrc_domain
        .store(xrcd.map_or(0, |xrcd| xrcd.raw.handle), Relaxed);
    mapped
        .recv_cq
        .store(cq.map_or(0, |cq| cq.mapped.header.offset), SeqCst);
    let context = pd.raw.context;
    let srq_context = attr.srq_context;
    let raw = ibv_srq {
        context,
        srq_context,
        pd: pd.as_c(),
        handle: number,
        ..Default::default()
    };

    let tag_list = tags.map(TagList::new).map(RefCell::new);
    let srq = Srq::new(SharedReceiveQueue {
        raw,
        attr: attr.attr,
        mapped,
        pd,
        xrcd,
        cq,
        tag_list,
        unpolled: Cell::new(0),
        users: Cell::new(0),
    });
    srq.count_as_user(1);
    nic.srqs.insert(number, srq);
    nic.live_objects.add("SRQ");
    Ok(srq)
}

pub fn extend(attr: &ibv_srq_init_attr, pd: *mut ibv_pd) -> ibv_srq_init_attr_ex {
    let ibv_srq_init_attr { srq_context, attr } = *attr;
    ibv_srq_init_attr_ex {
        srq_context,
        attr,
        comp_mask: IBV_SRQ_INIT_ATTR_PD,
        pd,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: *mut ibv_pd, attr: &ibv_srq_init_attr) -> Option<Srq> {
    or_null(nic::set_up("ibv_create_srq", |nic| {
        create(nic, &extend(attr, pd))
    }))
}

pub extern "C" fn create_srq_ex(_: *mut ibv_context, attr: &ibv_srq_init_attr_ex) -> Option<Srq> {
    or_null(nic::set_up("ibv_create_srq_ex", |nic| create(nic, attr)))
}

/// The limit is 0, which says that no event is armed.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Srq, attr: &mut ibv_srq_attr) -> c_int {
    *attr = ibv_srq_attr {
        srq_limit: 0,
        ..srq.attr
    };
    0
}

pub extern "C" fn get_srq_num(srq: Srq, number: &mut u32) -> c_int {
    or_code(require(srq.xrcd.is_some(), libc::EOPNOTSUPP).map(|()| *number = srq.raw.handle))
}

/// # Safety
/// `srq` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: Srq) -> c_int {
    or_code(nic::with(|nic| {
        require(srq.users.get() == 0, libc::EBUSY)?;
        let number = srq.raw.handle;
        if let Some(cq) = srq.cq {
            cq.purge(nic, number);
        }
        srq.count_as_user(-1);
        nic.host.directory.queue(number).store(0, SeqCst);
        nic.srqs.remove(&number);
        nic.queue_numbers.release(number);
        nic.live_objects.remove("SRQ");
        // SAFETY: no QP uses it, and the caller does not use it again.
        unsafe { srq.free() };
        Ok(())
    }))
}
