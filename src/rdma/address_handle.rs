//! Address handles, which say where a datagram goes.

use std::ptr::NonNull;
use std::sync::Arc;

use super::failure::created;
use super::{Completion, DatagramPeer, MemoryRegion, Pd, Qp};
use crate::error::Result;
use crate::sys;

/// A datagram's destination.
pub struct AddressHandle {
    raw: NonNull<sys::ibv_ah>,
    pub(super) qp_num: u32,
    pub(super) qkey: u32,
    pub(super) pd: Arc<Pd>,
}

// SAFETY: an AH never changes after it is created.
unsafe impl Send for AddressHandle {}
// SAFETY: as above.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    pub fn new(pd: &Arc<Pd>, peer: &DatagramPeer) -> Result<Self> {
        let mut path = peer.path;
        // SAFETY: the PD is alive, and the call copies the attributes.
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

    /// Addresses QP `qp_num` on the host that sent the datagram `received`, whose GRH is at the
    /// start of `buffer`. The Q_Key is that of `qp`.
    pub fn for_reply(
        qp: &Qp,
        received: &Completion,
        buffer: &MemoryRegion,
        qp_num: u32,
    ) -> Result<Self> {
        let verbs = qp.pd.device().verbs;
        let mut wc = *received.raw();
        let header = buffer.pointer_to(0, size_of::<sys::ibv_grh>()).cast();
        let attributes = qp.query(sys::IBV_QP_QKEY | sys::IBV_QP_PORT)?;
        // SAFETY: the QP's PD is alive, and the GRH lies at the start of the page-aligned MR.
        let raw = unsafe {
            (verbs.ibv_create_ah_from_wc)(qp.pd.raw(), &mut wc, header, attributes.port_num)
        };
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
        // SAFETY: every WR chain that points to this AH holds an `Arc` of it, so none is left.
        unsafe { (self.pd.device().verbs.ibv_destroy_ah)(self.raw()) };
    }
}
