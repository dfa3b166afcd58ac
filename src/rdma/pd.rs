//! Protection domains, and the thread domains that give a thread a doorbell of its own.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use super::Device;
use super::failure::created;
use super::quirks::SiwMmapWorkaround;
use crate::error::Result;
use crate::sys;
use crate::sys::inline::extended_op;

pub struct Pd {
    raw: NonNull<sys::ibv_pd>,
    kind: PdKind,
    device: Arc<Device>,
}

enum PdKind {
    Plain {
        /// Whether the next MR asks for PCIe relaxed ordering.
        relaxed_ordering: AtomicBool,
        _mmap_workaround: Option<SiwMmapWorkaround>,
    },
    /// A parent domain: the protection of `plain`, with a thread domain.
    Parent {
        _thread: ThreadDomain,
        plain: Arc<Pd>,
        /// For QPs that post directly: which half of the thread domain's doorbell register is next.
        blueflame_half: Arc<AtomicU32>,
    },
}

// SAFETY: libibverbs allows any thread to use a protection domain, and several at once.
unsafe impl Send for Pd {}
// SAFETY: as above.
unsafe impl Sync for Pd {}

impl Pd {
    /// Its MRs ask for PCIe relaxed ordering, if libibverbs can.
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let mmap_workaround = SiwMmapWorkaround::new(device)?;
        // SAFETY: the context is open.
        let raw = created(
            unsafe { (device.verbs.ibv_alloc_pd)(device.context()) },
            "allocate a protection domain",
        )?;
        Ok(Arc::new(Self {
            raw,
            kind: PdKind::Plain {
                relaxed_ordering: AtomicBool::new(sys::reg_mr_iova2().is_some()),
                _mmap_workaround: mmap_workaround,
            },
            device: device.clone(),
        }))
    }

    /// The same protection in a new thread domain, unless the device has none or none left. Its QPs share a doorbell that
    /// no other QP has, and the provider does not lock them, so only one thread at a time may post to any of them.
    pub fn for_one_thread(self: &Arc<Self>) -> Option<Arc<Self>> {
        let thread = ThreadDomain::new(&self.device)?;
        let mut attributes = sys::ibv_parent_domain_init_attr {
            pd: self.plain().raw(),
            td: thread.raw.as_ptr(),
            ..Default::default()
        };
        let context = self.device.context();
        // SAFETY: the context is open, and the new domain holds both domains that the attributes point to.
        let raw = unsafe { extended_op!(context, alloc_parent_domain)?(context, &mut attributes) };
        Some(Arc::new(Self {
            raw: NonNull::new(raw)?,
            kind: PdKind::Parent {
                _thread: thread,
                plain: self.plain().clone(),
                blueflame_half: Arc::default(),
            },
            device: self.device.clone(),
        }))
    }

    /// `None` without a thread domain.
    pub(super) fn blueflame_half(&self) -> Option<Arc<AtomicU32>> {
        match &self.kind {
            PdKind::Plain { .. } => None,
            PdKind::Parent { blueflame_half, .. } => Some(blueflame_half.clone()),
        }
    }

    /// This PD without any thread domain.
    pub(super) fn plain(self: &Arc<Self>) -> &Arc<Self> {
        match &self.kind {
            PdKind::Plain { .. } => self,
            PdKind::Parent { plain, .. } => plain,
        }
    }

    fn relaxed_ordering(&self) -> &AtomicBool {
        match &self.kind {
            PdKind::Plain {
                relaxed_ordering, ..
            } => relaxed_ordering,
            PdKind::Parent { plain, .. } => plain.relaxed_ordering(),
        }
    }

    /// Whether new MRs ask for PCIe relaxed ordering. It is false once the driver has refused that.
    pub fn has_relaxed_ordering(&self) -> bool {
        self.relaxed_ordering().load(Relaxed)
    }

    /// Applies to the MRs that are registered from now on.
    pub fn disable_relaxed_ordering(&self) {
        self.relaxed_ordering().store(false, Relaxed);
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: every object in the PD holds an `Arc` of it, so none is left.
        unsafe { (self.device.verbs.ibv_dealloc_pd)(self.raw()) };
    }
}

struct ThreadDomain {
    raw: NonNull<sys::ibv_td>,
    device: Arc<Device>,
}

impl ThreadDomain {
    fn new(device: &Arc<Device>) -> Option<Self> {
        let context = device.context();
        // SAFETY: the context is open, and the attributes are valid for the call.
        let raw = unsafe { extended_op!(context, alloc_td)?(context, &mut Default::default()) };
        Some(Self {
            raw: NonNull::new(raw)?,
            device: device.clone(),
        })
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: its parent domain, if one was made, has just been deallocated.
        unsafe {
            extended_op!(self.device.context(), dealloc_td).map(|free| free(self.raw.as_ptr()))
        };
    }
}
