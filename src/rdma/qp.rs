//! Queue pairs, shared receive queues and what they refer to.

use std::ptr::NonNull;
use std::sync::Arc;

use super::cq::CqHandle;
use super::failure::{created, errno_result, lacks, rdma_failure, returned};
use super::{CmId, Completion, Cq, DatagramPeer, Device, MemoryRegion, Pd};
use crate::error::{Error, Result};
use crate::sys;
use crate::sys::inline::extended_op;

/// An XRC domain of one run's own, so that no other client can name its receive queues.
pub struct Xrcd {
    raw: NonNull<sys::ibv_xrcd>,
    device: Arc<Device>,
}

// SAFETY: a domain is only passed to creation calls and closed.
unsafe impl Send for Xrcd {}
// SAFETY: as above.
unsafe impl Sync for Xrcd {}

impl Xrcd {
    pub fn open(device: &Arc<Device>) -> Result<Arc<Self>> {
        let comp_mask = sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut wanted = sys::ibv_xrcd_init_attr {
            comp_mask,
            fd: -1,
            oflags: libc::O_CREAT,
        };
        let context = device.context();
        // SAFETY: the context is open.
        let raw = unsafe {
            extended_op!(context, open_xrcd).ok_or_else(|| lacks("XRC"))?(context, &mut wanted)
        };
        Ok(Arc::new(Self {
            raw: created(raw, "open an XRC domain")?,
            device: device.clone(),
        }))
    }
}

impl Drop for Xrcd {
    fn drop(&mut self) {
        // SAFETY: everything in the domain holds it, so it is empty.
        unsafe {
            extended_op!(self.device.context(), close_xrcd).map(|close| close(self.raw.as_ptr()))
        };
    }
}

pub enum SrqKind<'a> {
    Basic,
    Xrc { domain: &'a Arc<Xrcd>, cq: &'a Cq },
    TagMatching { tags: u32, cq: &'a Cq },
}

pub struct Srq {
    raw: NonNull<sys::ibv_srq>,
    pub(super) pd: Arc<Pd>,
    domain: Option<Arc<Xrcd>>,
    _cq: Option<Arc<CqHandle>>,
}

// SAFETY: libibverbs locks a shared receive queue.
unsafe impl Send for Srq {}
// SAFETY: as above.
unsafe impl Sync for Srq {}

impl Srq {
    pub fn new(pd: &Arc<Pd>, size: u32, kind: SrqKind) -> Result<Arc<Self>> {
        let attr = sys::ibv_srq_attr {
            max_wr: size,
            max_sge: 1,
            srq_limit: 0,
        };
        let comp_mask =
            sys::IBV_SRQ_INIT_ATTR_TYPE | sys::IBV_SRQ_INIT_ATTR_PD | sys::IBV_SRQ_INIT_ATTR_CQ;
        let mut wanted = sys::ibv_srq_init_attr_ex {
            attr,
            comp_mask,
            pd: pd.raw(),
            ..Default::default()
        };
        let (cq, domain) = match kind {
            SrqKind::Basic => (None, None),
            SrqKind::Xrc { domain, cq } => {
                (wanted.srq_type, wanted.xrcd) = (sys::IBV_SRQT_XRC, domain.raw.as_ptr());
                wanted.comp_mask |= sys::IBV_SRQ_INIT_ATTR_XRCD;
                (Some(cq.handle().clone()), Some(domain.clone()))
            }
            SrqKind::TagMatching { tags, cq } => {
                wanted.srq_type = sys::IBV_SRQT_TM;
                wanted.tm_cap = sys::ibv_tm_cap {
                    max_num_tags: tags.max(1),
                    max_ops: tags + 1,
                };
                wanted.comp_mask |= sys::IBV_SRQ_INIT_ATTR_TM;
                (Some(cq.handle().clone()), None)
            }
        };
        let device = pd.device();
        // SAFETY: everything that the attributes point to is held by the new queue.
        let raw = unsafe {
            match &cq {
                None => (device.verbs.ibv_create_srq)(
                    pd.raw(),
                    &mut sys::ibv_srq_init_attr {
                        attr,
                        ..Default::default()
                    },
                ),
                Some(cq) => {
                    wanted.cq = cq.raw();
                    let create = extended_op!(device.context(), create_srq_ex)
                        .ok_or_else(|| lacks("extended SRQs"))?;
                    create(device.context(), &mut wanted)
                }
            }
        };
        let raw = created(raw, format_args!("create an SRQ of {size} receives"))?;
        Ok(Arc::new(Self {
            raw,
            pd: pd.clone(),
            domain,
            _cq: cq,
        }))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.as_ptr()
    }

    /// What an XRC sender names this queue by.
    pub fn number(&self) -> Result<u32> {
        let mut number = 0;
        // SAFETY: the queue and its context are alive.
        let status = unsafe {
            extended_op!(self.pd.device().context(), get_srq_num).ok_or_else(|| lacks("XRC"))?(
                self.raw(),
                &mut number,
            )
        };
        returned(status, "get an SRQ's number").map(|()| number)
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, so none is left.
        unsafe { (self.pd.device().verbs.ibv_destroy_srq)(self.raw()) };
    }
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

/// A queue pair of the id's own type. rdma_cm moves it through its states.
pub struct Qp {
    raw: NonNull<sys::ibv_qp>,
    inline: u32,
    _queues: (Arc<CqHandle>, Arc<CqHandle>, Option<Arc<Srq>>),
    pub(super) pd: Arc<Pd>,
    id: Arc<CmId>,
}

// SAFETY: libibverbs locks a queue pair's queues.
unsafe impl Send for Qp {}
// SAFETY: as above.
unsafe impl Sync for Qp {}

impl Qp {
    pub fn new(id: &Arc<CmId>, pd: &Arc<Pd>, settings: &QpSettings) -> Result<Arc<Self>> {
        if !id.is_on(pd.device()) {
            return Err(Error::failed(format!(
                "a connection took a device other than {}",
                pd.device().name()
            ))
            .help("choose one device with --device or --bind"));
        }
        let (send_cq, receive_cq) = (
            settings.send_cq.handle().clone(),
            settings.receive_cq.handle().clone(),
        );
        // SAFETY: the id is alive.
        let qp_type = unsafe { (*id.raw()).qp_type };
        let mut wanted = sys::ibv_qp_init_attr_ex {
            qp_type,
            ..Default::default()
        };
        (wanted.comp_mask, wanted.pd) = (sys::IBV_QP_INIT_ATTR_PD, pd.raw());
        if let Some(domain) = settings.srq.and_then(|srq| srq.domain.as_ref()) {
            // An XRC target has no queues of its own: each message names its SRQ.
            wanted.comp_mask |= sys::IBV_QP_INIT_ATTR_XRCD;
            wanted.xrcd = domain.raw.as_ptr();
        } else {
            wanted.send_cq = send_cq.raw();
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (settings.sends.max(1), 1);
            wanted.cap.max_inline_data = settings.inline;
            if qp_type != sys::IBV_QPT_XRC_SEND {
                wanted.recv_cq = receive_cq.raw();
                match settings.srq {
                    Some(srq) => wanted.srq = srq.raw(),
                    None => {
                        (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) =
                            (settings.receives.max(1), 1)
                    }
                }
            }
        }
        // SAFETY: everything that the attributes point to is held by the new queue pair.
        let raw = unsafe {
            errno_result((id.channel.cm.rdma_create_qp_ex)(id.raw(), &mut wanted)).map_err(
                |error| {
                    rdma_failure(
                        format_args!(
                            "create a QP for {} sends and {} receives",
                            settings.sends, settings.receives
                        ),
                        &error,
                    )
                },
            )?;
            NonNull::new((*id.raw()).qp).expect("rdma_create_qp_ex sets the id's QP")
        };
        let (inline, queues) = (
            wanted.cap.max_inline_data.min(settings.inline),
            (send_cq, receive_cq, settings.srq.cloned()),
        );
        Ok(Arc::new(Self {
            raw,
            inline,
            _queues: queues,
            pd: pd.clone(),
            id: id.clone(),
        }))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    pub fn id(&self) -> &Arc<CmId> {
        &self.id
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { self.raw.as_ref().qp_num }
    }

    fn query(&self, mask: u32) -> Result<sys::ibv_qp_attr> {
        let mut attributes = sys::ibv_qp_attr::default();
        let mut unused = sys::ibv_qp_init_attr::default();
        // SAFETY: the queue pair is alive, and the call fills in only the two structures.
        let status = unsafe {
            (self.pd.device().verbs.ibv_query_qp)(
                self.raw(),
                &mut attributes,
                mask as i32,
                &mut unused,
            )
        };
        returned(status, "query a queue pair").map(|()| attributes)
    }

    /// The MTU of a connected QP, in bytes.
    pub fn path_mtu(&self) -> Result<u32> {
        Ok(128
            << self
                .query(sys::IBV_QP_PATH_MTU)?
                .path_mtu
                .clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096))
    }

    /// The largest send that goes inline: as asked for, or less if less was granted.
    pub fn inline(&self) -> u32 {
        self.inline
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.id.disconnect();
        // SAFETY: the id has this queue pair, and nothing can post to it any more.
        unsafe { (self.id.channel.cm.rdma_destroy_qp)(self.id.raw()) }
    }
}

/// A datagram's destination.
pub struct AddressHandle {
    raw: NonNull<sys::ibv_ah>,
    pub(super) qp_num: u32,
    pub(super) qkey: u32,
    pd: Arc<Pd>,
}

// SAFETY: a handle never changes.
unsafe impl Send for AddressHandle {}

impl AddressHandle {
    pub fn new(pd: &Arc<Pd>, peer: &DatagramPeer) -> Result<Self> {
        let mut path = peer.path;
        // SAFETY: the domain is alive, and the path is copied.
        let raw = created(
            unsafe { (pd.device().verbs.ibv_create_ah)(pd.raw(), &mut path) },
            "create an address handle",
        )?;
        Ok(Self {
            raw,
            qp_num: peer.qp_num,
            qkey: peer.qkey,
            pd: pd.clone(),
        })
    }

    /// Back to queue pair `qp_num` on the host that sent a datagram, whose routing header starts `buffer`.
    /// The key is `qp`'s own.
    pub fn for_reply(
        qp: &Qp,
        received: &Completion,
        buffer: &MemoryRegion,
        qp_num: u32,
    ) -> Result<Self> {
        let (verbs, mut wc) = (qp.pd.device().verbs, *received.raw());
        let header = buffer.span(0, size_of::<sys::ibv_grh>()).cast();
        let attributes = qp.query(sys::IBV_QP_QKEY)?;
        // SAFETY: the queue pair's domain is alive, and the header lies in the page-aligned buffer.
        let raw =
            unsafe { (verbs.ibv_create_ah_from_wc)(qp.pd.raw(), &mut wc, header, qp.id.port()) };
        Ok(Self {
            raw: created(raw, "address a reply")?,
            qp_num,
            qkey: attributes.qkey,
            pd: qp.pd.clone(),
        })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the list that sent with it owns it, and is gone.
        unsafe { (self.pd.device().verbs.ibv_destroy_ah)(self.raw()) };
    }
}
