//! Shared receive queues, and the XRC domains that hold them.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::cq::CqHandle;
use super::failure::{created, lacks, rdma_failure, returned};
use super::{Cq, Device, Pd};
use crate::error::Result;
use crate::sys;
use crate::sys::inline::extended_op;

/// An XRC domain that is private to one run, so that no other client can send to its SRQs.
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
        let mut attributes = sys::ibv_xrcd_init_attr {
            comp_mask,
            fd: -1,
            oflags: libc::O_CREAT,
        };
        let context = device.context();
        // SAFETY: the context is open.
        let raw = unsafe {
            extended_op!(context, open_xrcd).ok_or_else(|| lacks("XRC"))?(context, &mut attributes)
        };
        Ok(Arc::new(Self {
            raw: created(raw, "open an XRC domain")?,
            device: device.clone(),
        }))
    }
}

impl Drop for Xrcd {
    fn drop(&mut self) {
        // SAFETY: every object in the domain holds an `Arc` of it, so none is left.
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
    cq: Option<Arc<CqHandle>>,
    matches_tags: bool,
}

// SAFETY: libibverbs locks a shared receive queue.
unsafe impl Send for Srq {}
// SAFETY: as above.
unsafe impl Sync for Srq {}

impl Srq {
    pub fn new(pd: &Arc<Pd>, size: u32, kind: SrqKind) -> Result<Arc<Self>> {
        Self::create(pd, size, kind)
            .map_err(|error| rdma_failure(format_args!("create an SRQ of {size} receives"), &error))
    }

    /// Keeps the error number, which tells a trial whether it was the settings that the device refused.
    pub(super) fn create(pd: &Arc<Pd>, size: u32, kind: SrqKind) -> io::Result<Arc<Self>> {
        let attr = sys::ibv_srq_attr {
            max_wr: size,
            max_sge: 1,
            srq_limit: 0,
        };
        let comp_mask =
            sys::IBV_SRQ_INIT_ATTR_TYPE | sys::IBV_SRQ_INIT_ATTR_PD | sys::IBV_SRQ_INIT_ATTR_CQ;
        let mut attributes = sys::ibv_srq_init_attr_ex {
            attr,
            comp_mask,
            pd: pd.raw(),
            ..Default::default()
        };
        let poller = match kind {
            SrqKind::Basic => None,
            SrqKind::Xrc { cq, .. } | SrqKind::TagMatching { cq, .. } => Some(cq),
        };
        let (cq, domain) = match kind {
            SrqKind::Basic => (None, None),
            SrqKind::Xrc { domain, cq } => {
                attributes.srq_type = sys::IBV_SRQT_XRC;
                attributes.xrcd = domain.raw.as_ptr();
                attributes.comp_mask |= sys::IBV_SRQ_INIT_ATTR_XRCD;
                (Some(cq.handle().clone()), Some(domain.clone()))
            }
            SrqKind::TagMatching { tags, cq } => {
                attributes.srq_type = sys::IBV_SRQT_TM;
                attributes.tm_cap = sys::ibv_tm_cap {
                    max_num_tags: tags.max(1),
                    max_ops: tags + 1,
                };
                attributes.comp_mask |= sys::IBV_SRQ_INIT_ATTR_TM;
                (Some(cq.handle().clone()), None)
            }
        };
        let device = pd.device();
        if let Some(cq) = &cq {
            device.assert_same(cq.device());
        }
        if let Some(domain) = &domain {
            device.assert_same(&domain.device);
        }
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
                    attributes.cq = cq.raw();
                    let create = extended_op!(device.context(), create_srq_ex)
                        .ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
                    create(device.context(), &mut attributes)
                }
            }
        };
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        let srq = Arc::new(Self {
            raw,
            pd: pd.clone(),
            domain,
            cq,
            matches_tags: matches!(kind, SrqKind::TagMatching { .. }),
        });
        if let Some(poller) = poller {
            poller.keep_alive_while_polling(srq.clone());
        }
        Ok(srq)
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.as_ptr()
    }

    pub(super) fn xrc_domain(&self) -> Option<*mut sys::ibv_xrcd> {
        self.domain.as_ref().map(|domain| domain.raw.as_ptr())
    }

    pub(super) fn matches_tags(&self) -> bool {
        self.matches_tags
    }

    /// The SRQ number, which an XRC sender puts in its WRs.
    pub fn number(&self) -> Result<u32> {
        let mut number = 0;
        // SAFETY: the queue and its context are alive.
        let status = unsafe {
            extended_op!(self.pd.device().context(), get_srq_num).ok_or_else(|| lacks("XRC"))?(
                self.raw(),
                &mut number,
            )
        };
        returned(status, "get an SRQ's number")?;
        Ok(number)
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        let _cleaning = self.cq.as_deref().map(CqHandle::lock_for_cleaning);
        // SAFETY: its QPs hold it, so none is left. Its CQ has a lock of its own, or else has no poller and is locked here.
        unsafe { (self.pd.device().verbs.ibv_destroy_srq)(self.raw()) };
    }
}
