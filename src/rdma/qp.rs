//! Queue pairs.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::cq::CqHandle;
use super::failure::{rdma_failure, returned};
use super::mlx5::Rings;
use super::probe::is_refusal;
use super::send::ExtendedQp;
use super::{CmId, Cq, Pd, QpPort, ScatterToCqe, SendKind, Srq};
use crate::error::{Error, Result};
use crate::plan::Transport;
use crate::sys;
use crate::sys::inline::extended_op;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpType {
    Rc,
    Ud,
    /// An XRC send QP, or an XRC receive QP if its SRQ is in an XRC domain.
    Xrc,
}

impl From<Transport> for QpType {
    fn from(transport: Transport) -> Self {
        match transport {
            Transport::Rc => Self::Rc,
            Transport::Ud => Self::Ud,
            Transport::Xrc => Self::Xrc,
        }
    }
}

/// Who moves a QP through its states, and so who creates and destroys it.
#[derive(Clone)]
pub enum QpOwner {
    /// rdma_cm does. The QP has the id's type.
    Cm(Arc<CmId>),
    /// The caller does, with plain verbs. The QP starts in the RESET state.
    Verbs(QpType),
    /// The same, but the QP starts in the INIT state on this port, so that receives can be posted before it is connected.
    ByHand(QpType, QpPort),
}

/// How a QP's WRs are posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posting {
    /// With `ibv_post_send`.
    List,
    /// This kind of WR with `ibv_wr_*`, if the provider has that for it.
    Builders(SendKind),
    /// By writing mlx5's rings. The QP is RC without an SRQ, and its PD is a thread domain that has only such QPs.
    Direct,
}

#[derive(Clone, Copy)]
pub struct QpSettings<'a> {
    pub send_cq: &'a Cq,
    pub receive_cq: &'a Cq,
    pub sends: u32,
    /// Ignored with an SRQ.
    pub receives: u32,
    pub inline: u32,
    pub srq: Option<&'a Arc<Srq>>,
}

impl QpSettings<'_> {
    fn init_attributes(&self, qp_type: QpType, pd: &Pd) -> sys::ibv_qp_init_attr_ex {
        let mut attributes = sys::ibv_qp_init_attr_ex {
            comp_mask: sys::IBV_QP_INIT_ATTR_PD,
            pd: pd.raw(),
            ..Default::default()
        };
        if let Some(domain) = self.srq.and_then(|srq| srq.xrc_domain()) {
            // An XRC target has no queues of its own: each message names its SRQ.
            attributes.qp_type = sys::IBV_QPT_XRC_RECV;
            attributes.comp_mask |= sys::IBV_QP_INIT_ATTR_XRCD;
            attributes.xrcd = domain;
            return attributes;
        }
        attributes.qp_type = match qp_type {
            QpType::Rc => sys::IBV_QPT_RC,
            QpType::Ud => sys::IBV_QPT_UD,
            QpType::Xrc => sys::IBV_QPT_XRC_SEND,
        };
        attributes.send_cq = self.send_cq.handle().raw();
        // mlx5's kernel driver offloads tag matching only for a QP that has no send queue.
        if !self.srq.is_some_and(|srq| srq.matches_tags()) {
            attributes.cap.max_send_wr = self.sends.max(1);
            attributes.cap.max_send_sge = pd.device().send_sges_for(self.inline);
            attributes.cap.max_inline_data = self.inline;
        }
        if qp_type != QpType::Xrc {
            attributes.recv_cq = self.receive_cq.handle().raw();
            if let Some(srq) = self.srq {
                attributes.srq = srq.raw();
            } else {
                attributes.cap.max_recv_wr = self.receives.max(1);
                attributes.cap.max_recv_sge = 1;
            }
        }
        attributes
    }
}

pub struct Qp {
    raw: NonNull<sys::ibv_qp>,
    qp_type: QpType,
    inline: u32,
    extended: Option<(SendKind, ExtendedQp)>,
    rings: Option<Box<Rings>>,
    send_cq: Arc<CqHandle>,
    receive_cq: Arc<CqHandle>,
    srq: Option<Arc<Srq>>,
    pub(super) pd: Arc<Pd>,
    owner: QpOwner,
}

// SAFETY: libibverbs locks a QP's queues, except in a thread domain, whose QPs all belong to one polling thread.
unsafe impl Send for Qp {}
// SAFETY: as above.
unsafe impl Sync for Qp {}

impl Qp {
    pub fn new(owner: QpOwner, pd: &Arc<Pd>, settings: &QpSettings) -> Result<Arc<Self>> {
        Self::for_data(owner, pd, settings, Posting::List, ScatterToCqe::Allowed)
    }

    pub fn for_data(
        owner: QpOwner,
        pd: &Arc<Pd>,
        settings: &QpSettings,
        posting: Posting,
        scatter: ScatterToCqe,
    ) -> Result<Arc<Self>> {
        if matches!(&owner, QpOwner::Cm(id) if !id.is_on(pd.device())) {
            return Err(Error::failed(format!(
                "a connection took a device other than {}",
                pd.device().name()
            ))
            .help("choose one device with --device or --bind"));
        }
        let created = scatter.during(|| Self::create_for(owner, pd, settings, posting));
        let mut qp = created.map_err(|error| {
            let QpSettings {
                sends, receives, ..
            } = settings;
            let action = format!("create a QP for {sends} sends and {receives} receives");
            rdma_failure(action, &error)
        })?;
        if let QpOwner::ByHand(_, port) = qp.owner {
            qp.initialise(port)?;
        }
        if posting == Posting::Direct {
            assert!(qp.qp_type == QpType::Rc && qp.srq.is_none());
            pd.device().check_direct()?;
            let half = pd.blueflame_half().expect("the PD is a thread domain");
            // SAFETY: the QP is new and as `Posting::Direct` says, and it owns its rings.
            qp.rings = Some(Box::new(unsafe { Rings::of(qp.raw(), half)? }));
        }
        let qp = Arc::new(qp);
        settings.send_cq.keep_alive_while_polling(qp.clone());
        settings.receive_cq.keep_alive_while_polling(qp.clone());
        Ok(qp)
    }

    /// Keeps the error number, which tells a trial whether it was the settings that the device refused.
    pub(super) fn create_for(
        owner: QpOwner,
        pd: &Arc<Pd>,
        settings: &QpSettings,
        posting: Posting,
    ) -> io::Result<Self> {
        if let Posting::Builders(kind) = posting
            && sys::qp_to_qp_ex().is_some()
            && pd.device().has_sound_builders()
        {
            match Self::create(owner.clone(), pd, settings, Some(kind)) {
                Err(error) if is_refusal(&error) => {}
                created => return created,
            }
        }
        Self::create(owner, pd, settings, None)
    }

    fn create(
        owner: QpOwner,
        pd: &Arc<Pd>,
        settings: &QpSettings,
        builders: Option<SendKind>,
    ) -> io::Result<Self> {
        let qp_type = match &owner {
            QpOwner::Cm(id) => id.qp_type(),
            QpOwner::Verbs(qp_type) | QpOwner::ByHand(qp_type, _) => *qp_type,
        };
        pd.device().assert_same(settings.send_cq.handle().device());
        pd.device()
            .assert_same(settings.receive_cq.handle().device());
        if let Some(srq) = settings.srq {
            pd.device().assert_same(srq.pd.device());
        }
        let mut attributes = settings.init_attributes(qp_type, pd);
        if let Some(kind) = builders {
            attributes.comp_mask |= sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            attributes.send_ops_flags = kind.send_ops_flag();
        }
        let created = |qp| NonNull::new(qp).ok_or_else(io::Error::last_os_error);
        // SAFETY: the new QP holds everything that the attributes point to.
        let raw = unsafe {
            match &owner {
                QpOwner::Cm(id) => id.create_qp(&mut attributes)?,
                _ if qp_type == QpType::Xrc || builders.is_some() => {
                    let context = pd.device().context();
                    let create = extended_op!(context, create_qp_ex)
                        .ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
                    created(create(context, &mut attributes))?
                }
                // `ibv_qp_init_attr_ex` starts with an `ibv_qp_init_attr`.
                _ => created((pd.device().verbs.ibv_create_qp)(
                    pd.raw(),
                    (&raw mut attributes).cast(),
                ))?,
            }
        };
        let extend = |kind| {
            // SAFETY: the QP was created for that kind, and it owns the result.
            let extended = unsafe { ExtendedQp::of(raw.as_ptr(), qp_type, kind)? };
            Some((kind, extended))
        };
        Ok(Self {
            raw,
            qp_type,
            extended: builders.and_then(extend),
            rings: None,
            inline: attributes.cap.max_inline_data.min(settings.inline),
            send_cq: settings.send_cq.handle().clone(),
            receive_cq: settings.receive_cq.handle().clone(),
            srq: settings.srq.cloned(),
            pd: pd.clone(),
            owner,
        })
    }

    #[inline(always)]
    pub(super) fn rings(&self) -> Option<&Rings> {
        self.rings.as_deref()
    }

    pub(super) fn extended_for(&self, wanted: SendKind) -> Option<ExtendedQp> {
        self.extended
            .filter(|(kind, _)| *kind == wanted)
            .map(|(_, qp)| qp)
    }

    /// How messages of this size are posted, as the summary names it.
    pub fn posting_name(&self, bytes: u32) -> &'static str {
        match (&self.rings, self.extended) {
            (Some(_), _) => "mlx5dv",
            (_, Some(_)) if bytes > 0 => "ibv_wr",
            _ => "ibv_post_send",
        }
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    pub(super) fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// An XRC target has none, nor has the QP of a tag-matching SRQ.
    pub(super) fn has_send_queue(&self) -> bool {
        self.srq
            .as_ref()
            .is_none_or(|srq| srq.xrc_domain().is_none() && !srq.matches_tags())
    }

    pub(super) fn has_receive_queue(&self) -> bool {
        self.srq.is_none() && self.qp_type != QpType::Xrc
    }

    /// The rdma_cm id that owns it, if one does.
    pub(super) fn cm_id(&self) -> Option<&Arc<CmId>> {
        match &self.owner {
            QpOwner::Cm(id) => Some(id),
            QpOwner::Verbs(_) | QpOwner::ByHand(..) => None,
        }
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the QP is alive, and its number never changes.
        unsafe { (*self.raw()).qp_num }
    }

    pub(super) fn query(&self, mask: u32) -> Result<sys::ibv_qp_attr> {
        let mut attributes = sys::ibv_qp_attr::default();
        let mut unused = sys::ibv_qp_init_attr::default();
        let query = self.pd.device().verbs.ibv_query_qp;
        // SAFETY: the QP is alive, and the call fills in only the two structures.
        let status = unsafe { query(self.raw(), &mut attributes, mask as i32, &mut unused) };
        returned(status, "query a queue pair")?;
        Ok(attributes)
    }

    /// The MTU of a connected QP, in bytes.
    pub fn path_mtu(&self) -> Result<u32> {
        let code = self.query(sys::IBV_QP_PATH_MTU)?.path_mtu;
        Ok(128 << code.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096))
    }

    /// The largest inline send: the size requested, or the size granted if that is smaller.
    pub fn inline(&self) -> u32 {
        self.inline
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if let QpOwner::Cm(id) = &self.owner {
            id.disconnect();
        }
        // The provider removes this QP's CQEs from both CQs. They are locked in the order of their addresses, so that
        // two QPs cannot deadlock.
        let mut cqs = vec![&self.send_cq, &self.receive_cq];
        cqs.sort_by_key(|cq| Arc::as_ptr(cq));
        cqs.dedup_by_key(|cq| Arc::as_ptr(cq));
        let _cleaning: Vec<_> = cqs.into_iter().map(|cq| cq.lock_for_cleaning()).collect();
        // SAFETY: nothing can post to the QP any more. Each CQ has a lock of its own, or else has no poller and is locked here.
        unsafe {
            match &self.owner {
                QpOwner::Cm(id) => id.destroy_qp(),
                QpOwner::Verbs(_) | QpOwner::ByHand(..) => {
                    (self.pd.device().verbs.ibv_destroy_qp)(self.raw());
                }
            }
        }
    }
}
