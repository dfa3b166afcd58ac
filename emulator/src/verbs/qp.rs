//! Creating and destroying QPs.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::cq::Cq;
use super::domain::Pd;
use super::srq::Srq;
use super::{qp_ex, scatter_to_cqe};
use crate::c_struct::CStruct;
use crate::errno::{Result, or_null, require};
use crate::fabric::address::AddressVector;
use crate::handle::{Handle, as_c_or_null};
use crate::nic::{self, Nic};
use crate::profile::{MAX_SGE, MAX_WR, Quirk, TimestampKind};
use crate::report;
use crate::settings::SETTINGS;
use crate::shared::queue::MappedQueue;
use crate::sys::*;
use crate::wire::route::{Destination, Route};
use crate::wire::send_wr::SendWr;
use crate::wire::transmit::Datagram;

/// The inline size that a QP gets even if it asks for less.
const MIN_INLINE: u32 = 28;

pub type Qp = Handle<QueuePair>;

#[repr(C)]
pub struct QueuePair {
    pub raw: CStruct<ibv_qp_ex>,
    pub send_cq: Option<Cq>,
    pub failed: AtomicBool,
    /// Whether the receive queue has been flushed. A CQE that a sender writes after that is dropped.
    pub flushed: Cell<bool>,
    /// How many receive WRs have been posted, have reached the CQ, and have been polled.
    pub recvs_posted: Cell<u32>,
    pub recvs_completed: Cell<u32>,
    pub recvs_polled: Cell<u32>,
    pub cap: ibv_qp_cap,
    pub mapped: MappedQueue,

    pub recv_cq: Option<Cq>,
    pub srq: Option<Srq>,
    /// The PD, or for an XRC target the XRCD.
    domain: Pd,
    pub attr: RefCell<ibv_qp_attr>,
    /// `attr.ah_attr`, resolved.
    pub av: Cell<AddressVector>,
    pub signal_all: bool,
    pub has_wr_builders: bool,
    pub batch: qp_ex::Batch,
    /// Set by rdma_cm: the serial number of the QP's id, whether that id accepted the connection, and the low 32 bits
    /// of its source address.
    pub cm_id: Cell<u64>,
    pub passive: Cell<bool>,
    pub ip_bits: Cell<Option<u32>>,
    /// Send WRs that have not been transmitted yet.
    pub pending_sends: RefCell<VecDeque<SendWr>>,
    pub unpolled_sends: Cell<u32>,
    /// Unsignalled WRs whose slots the next CQE frees.
    pub unsignalled_sends: Cell<u32>,
    /// When the latest send and the latest receive are due. Later CQEs are never due before these.
    pub last_send_due: Cell<u64>,
    pub last_recv_due: Cell<u64>,
    pub routes: RefCell<BTreeMap<Destination, Rc<Route>>>,
    /// A datagram that the `swap` fault is holding back.
    pub delayed_datagram: RefCell<Option<Datagram>>,
}

impl Qp {
    #[inline]
    pub fn has_failed(self) -> bool {
        self.failed.load(Relaxed)
    }

    #[inline]
    pub fn recv_queue_has_room(self) -> bool {
        self.recvs_posted
            .get()
            .wrapping_sub(self.recvs_polled.get())
            < self.cap.max_recv_wr
    }

    pub fn destination(self) -> Destination {
        Destination {
            av: self.av.get(),
            qp_num: self.attr.borrow().dest_qp_num,
            srq_num: 0,
            qkey: 0,
        }
    }

    pub fn set_state(self, state: ibv_qp_state) {
        self.raw.set_state(state);
        self.mapped.qkey.store(self.attr.borrow().qkey, Relaxed);
        self.mapped
            .access
            .store(self.attr.borrow().qp_access_flags, Relaxed);
        self.mapped
            .connection
            .publish(&self.attr.borrow(), &self.av.get());
        self.mapped.state.store(state, SeqCst);
    }

    /// Removes the QP's CQEs, as providers do when it is reset or destroyed.
    pub fn purge_cqes(self, nic: &mut Nic) {
        for cq in self.cqs() {
            cq.purge(nic, self.raw.qp_num());
        }
    }

    pub fn cqs(self) -> impl Iterator<Item = Cq> {
        [self.send_cq, self.recv_cq, self.srq.and_then(|srq| srq.cq)]
            .into_iter()
            .flatten()
    }

    fn count_as_user(self, change: i32) {
        self.domain.users.update(|n| n.wrapping_add_signed(change));
        for cq in [self.send_cq, self.recv_cq].into_iter().flatten() {
            cq.users.update(|n| n.wrapping_add_signed(change));
        }
        if let Some(srq) = self.srq {
            srq.users.update(|n| n.wrapping_add_signed(change));
        }
    }
}

fn check_type(attr: &ibv_qp_init_attr_ex) -> Result {
    let supported = match attr.qp_type {
        IBV_QPT_RC => true,
        IBV_QPT_UD => !SETTINGS.profile.is_iwarp(),
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => SETTINGS.profile.xrc,
        _ => false,
    };
    let has_flags = attr.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && attr.create_flags != 0;
    let known = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    require(
        supported && !has_flags && attr.comp_mask & !known == 0,
        libc::EOPNOTSUPP,
    )
}

/// Grants exactly the capacities requested, so that a program which relies on more fails.
fn grant(
    qp_type: ibv_qp_type,
    mut cap: ibv_qp_cap,
    sends: bool,
    receives: bool,
) -> Result<ibv_qp_cap> {
    if !receives {
        cap.max_recv_wr = 0;
        cap.max_recv_sge = 0;
    }
    if !sends {
        cap.max_send_wr = 0;
        cap.max_send_sge = 0;
        cap.max_inline_data = 0;
    }
    require(cap.max_send_wr.max(cap.max_recv_wr) <= MAX_WR, libc::EINVAL)?;
    let profile = &SETTINGS.profile;
    require(
        cap.max_send_sge <= profile.max_send_sge() && cap.max_recv_sge <= MAX_SGE as u32,
        libc::EINVAL,
    )?;
    if profile.has(Quirk::InlineInSges) {
        cap.max_inline_data = cap.max_inline_data.min(profile.max_inline);
    } else if profile.has(Quirk::SendQueueInBlocks) {
        let blocks = mlx5_wqe_blocks(qp_type, &cap);
        require(
            blocks <= 16 && blocks * cap.max_send_wr <= MAX_WR,
            libc::EINVAL,
        )?;
    } else if !profile.has(Quirk::IgnoresInline) {
        require(cap.max_inline_data <= profile.max_inline, libc::EINVAL)?;
    }
    Ok(ibv_qp_cap {
        max_inline_data: cap.max_inline_data.max(MIN_INLINE),
        ..cap
    })
}

/// The 64-byte blocks that libmlx5 sets aside for each send WR.
fn mlx5_wqe_blocks(qp_type: ibv_qp_type, cap: &ibv_qp_cap) -> u32 {
    let headers: u32 = match qp_type {
        IBV_QPT_UD => 64,
        IBV_QPT_XRC_SEND => 208,
        _ => 192,
    };
    let data = cap
        .max_inline_data
        .saturating_add(4)
        .max(16 * cap.max_send_sge);
    headers.saturating_add(data).div_ceil(64)
}

pub fn create(nic: &mut Nic, attr: &mut ibv_qp_init_attr_ex) -> Result<Qp> {
    check_type(attr)?;
    let has_wr_builders = attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
    if has_wr_builders {
        qp_ex::check_operations(attr.qp_type, attr.send_ops_flags)?;
    }
    let is_xrc_recv = attr.qp_type == IBV_QPT_XRC_RECV;
    let is_xrc_send = attr.qp_type == IBV_QPT_XRC_SEND;
    // SAFETY: the program made these objects, and the QP's type and the mask say which are given.
    let (domain, send_cq, recv_cq, srq) = unsafe {
        let given = |flag| attr.comp_mask & flag != 0;
        match attr.qp_type {
            IBV_QPT_XRC_RECV if given(IBV_QP_INIT_ATTR_XRCD) => {
                (Pd::from_c(attr.xrcd), None, None, None)
            }
            _ if is_xrc_recv || !given(IBV_QP_INIT_ATTR_PD) => return Err(libc::EINVAL),
            IBV_QPT_XRC_SEND => (Pd::from_c(attr.pd), Cq::from_c(attr.send_cq), None, None),
            _ => (
                Pd::from_c(attr.pd),
                Cq::from_c(attr.send_cq),
                Cq::from_c(attr.recv_cq),
                Srq::from_c(attr.srq),
            ),
        }
    };
    let domain = domain.ok_or(libc::EINVAL)?;
    let context = domain.raw.context;
    require(
        (is_xrc_recv || send_cq.is_some()) && (is_xrc_recv || is_xrc_send || recv_cq.is_some()),
        libc::EINVAL,
    )?;
    require(
        srq.is_none_or(|srq| {
            srq.xrcd.is_none() && (srq.tag_list.is_none() || attr.qp_type == IBV_QPT_RC)
        }),
        libc::EINVAL,
    )?;
    for cq in [send_cq, recv_cq].into_iter().flatten() {
        require(cq.raw.context() == context, libc::EINVAL)?;
        let wants_ticks = cq.wc_flags.unwrap_or(0) & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0;
        require(
            !wants_ticks || SETTINGS.profile.timestamp_kind != TimestampKind::PackedRealTime,
            libc::EOPNOTSUPP,
        )?;
    }
    if SETTINGS.profile.has(Quirk::StrictTagMatching)
        && srq.is_some_and(|srq| srq.tag_list.is_some())
    {
        require(attr.cap.max_send_wr == 0, libc::EINVAL)?;
    }
    let cap = grant(
        attr.qp_type,
        attr.cap,
        !is_xrc_recv,
        recv_cq.is_some() && srq.is_none(),
    )?;

    let qp_num = nic.queue_numbers.take()?;
    let mapped = MappedQueue::create(&nic.host, qp_num, cap.max_recv_wr, cap.max_recv_sge, 0)
        .inspect_err(|_| nic.queue_numbers.release(qp_num))?;
    mapped.qp_type.store(attr.qp_type, Relaxed);
    if is_xrc_recv {
        mapped.xrc_domain.store(domain.raw.handle, Relaxed);
    } else {
        mapped.domain.store(domain.raw.handle, Relaxed);
    }
    mapped
        .srq
        .store(srq.map_or(0, |srq| srq.raw.handle), Relaxed);
    mapped
        .recv_cq
        .store(recv_cq.map_or(0, |cq| cq.mapped.header.offset), Relaxed);
    mapped
        .scatters_to_cqe
        .store(scatter_to_cqe::is_enabled(attr.qp_type).into(), Relaxed);

    let qp_base = ibv_qp {
        context,
        qp_context: attr.qp_context,
        pd: as_c_or_null((!is_xrc_recv).then_some(domain)),
        send_cq: as_c_or_null(send_cq),
        recv_cq: as_c_or_null(recv_cq),
        srq: as_c_or_null(srq),
        qp_num,
        qp_type: attr.qp_type,
        ..Default::default()
    };
    let mut raw = ibv_qp_ex {
        qp_base,
        ..Default::default()
    };
    if has_wr_builders {
        qp_ex::install(&mut raw);
    }
    let signal_all = attr.sq_sig_all != 0;
    let qp = Qp::new(QueuePair {
        raw: CStruct::new(raw),
        send_cq,
        failed: AtomicBool::new(false),
        flushed: Cell::new(false),
        recvs_posted: Cell::new(0),
        recvs_completed: Cell::new(0),
        recvs_polled: Cell::new(0),
        cap,
        mapped,
        recv_cq,
        srq,
        domain,
        attr: RefCell::new(ibv_qp_attr::default()),
        av: Cell::default(),
        signal_all,
        has_wr_builders,
        batch: qp_ex::Batch::default(),
        cm_id: Cell::new(0),
        passive: Cell::new(false),
        ip_bits: Cell::new(None),
        pending_sends: RefCell::new(VecDeque::new()),
        unpolled_sends: Cell::new(0),
        unsignalled_sends: Cell::new(0),
        last_send_due: Cell::new(0),
        last_recv_due: Cell::new(0),
        routes: RefCell::new(BTreeMap::new()),
        delayed_datagram: RefCell::new(None),
    });
    attr.cap = cap;
    qp.count_as_user(1);
    nic.qps.insert(qp_num, qp);
    nic.live_objects.add("QP");
    report::note_call(|| {
        let thread_domain = domain
            .parent_of
            .and_then(|(_, td)| td)
            .map_or(0, |td| td.raw.handle);
        format!(
            "create_qp qp={qp_num} sends={} td={thread_domain} wr_builders={has_wr_builders} cpus={}",
            cap.max_send_wr,
            report::allowed_cpus()
        )
    });
    Ok(qp)
}

pub fn extend(attr: &ibv_qp_init_attr, pd: *mut ibv_pd) -> ibv_qp_init_attr_ex {
    let ibv_qp_init_attr {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
    } = *attr;
    let comp_mask = IBV_QP_INIT_ATTR_PD;
    ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: *mut ibv_pd, attr: &mut ibv_qp_init_attr) -> Option<Qp> {
    let mut extended = extend(attr, pd);
    let qp = or_null(nic::set_up("ibv_create_qp", |nic| {
        create(nic, &mut extended)
    }))?;
    attr.cap = extended.cap;
    Some(qp)
}

pub extern "C" fn create_qp_ex(_: *mut ibv_context, attr: &mut ibv_qp_init_attr_ex) -> Option<Qp> {
    or_null(nic::set_up("ibv_create_qp_ex", |nic| create(nic, attr)))
}

/// # Safety
/// `qp` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: Qp) -> c_int {
    nic::with(|nic| {
        let number = qp.raw.qp_num();
        qp.purge_cqes(nic);
        qp.count_as_user(-1);
        nic.host.directory.queue(number).store(0, SeqCst);
        nic.qps.remove(&number);
        nic.qps_to_retry.remove(&number);
        nic.queue_numbers.release(number);
        nic.cm.forget_qp(qp);
        nic.live_objects.remove("QP");
        // SAFETY: the NIC has forgotten it, and the caller does not use it again.
        unsafe { qp.free() };
    });
    0
}
