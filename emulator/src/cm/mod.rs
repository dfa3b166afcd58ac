//! librdmacm.

mod address;
pub mod connect;
mod endpoint;
mod event;
mod id;
mod parameters;
mod path;
mod queues;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use self::event::CmEvent;
use self::id::Id;
use crate::errno::or_null;
use crate::nic::{self, Nic};
use crate::sys::*;
use crate::verbs::device::{self, Context, List};
use crate::verbs::domain::Pd;
use crate::verbs::qp::Qp;

#[derive(Default)]
pub struct ConnectionManager {
    /// All ids, by serial number.
    ids: BTreeMap<u64, Id>,
    last_serial: u64,
    channels: BTreeSet<*mut rdma_event_channel>,
    /// The library's own context, PD and XRCD, which last as long as the process.
    pub context: Option<Context>,
    domains: Option<(Pd, Pd)>,
}

impl ConnectionManager {
    pub fn forget_qp(&mut self, qp: Qp) {
        if let Some(id) = self.ids.get(&qp.cm_id.get()) {
            id.qp.set(None);
        }
    }

    /// Tells each id on the device that a bond has moved its address to another port.
    pub fn report_failover(&self) {
        for &id in self.ids.values().filter(|id| !id.raw.verbs().is_null()) {
            CmEvent::new(id, RDMA_CM_EVENT_ADDR_CHANGE, 0).raise();
        }
    }
}

fn context(nic: &mut Nic) -> *mut ibv_context {
    if let Some(context) = nic.cm.context {
        return context.tail();
    }
    let context = device::new_context(nic);
    nic.cm.context.insert(context).tail()
}

/// The default PD and XRCD.
fn domains(nic: &mut Nic) -> (Pd, Pd) {
    let context = context(nic);
    let domains = nic
        .cm
        .domains
        .unwrap_or_else(|| (Pd::create(nic, context), Pd::create(nic, context)));
    *nic.cm.domains.insert(domains)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Option<&mut c_int>) -> Option<List<ibv_context>> {
    or_null(nic::set_up("rdma_get_devices", |nic| {
        let context = context(nic);
        Ok(device::list(nic, context, count))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(list: Option<List<ibv_context>>) {
    if list.is_some() {
        nic::with(|nic| nic.live_objects.remove("device list"));
    }
}
