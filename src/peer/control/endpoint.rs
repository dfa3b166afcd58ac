//! The RDMA objects that come with the control connection. They decide the device, the port and the path of the whole run.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};

use crate::connect::tcp::ChosenPath;
use crate::connect::{PrivateData, describe};
use crate::engine::Fault;
use crate::error::{Error, Result};
use crate::os::Notifier;
use crate::plan::{LinkLayer, Side};
use crate::rdma::{CmEvent, CmEventKind, CmId, Device, EventChannel, Pd, Qp, device_removed};
use crate::trace::{DeviceEventKind, HostInfo};

pub struct Endpoint {
    /// The QP that carries the clock probes. Beside TCP it is connected later, with the data QPs.
    pub qp: Arc<Qp>,
    pub way: Way,
    pub pd: Arc<Pd>,
}

/// How the run's QPs get connected.
pub enum Way {
    Cm(CmEndpoint),
    ByHand(ChosenPath),
}

pub struct CmEndpoint {
    pub id: Arc<CmId>,
    /// The channel for all of the run's ids.
    pub events: Arc<EventChannel>,
    /// The events of the run's other ids, which the control connection reads along with its own. Whoever makes those
    /// connections takes this.
    pub other_events: Cell<Option<mpsc::Receiver<CmEvent>>>,
    /// Only on the server.
    pub forwarded: Option<ForwardedRequests>,
}

/// Requests that the server's listener has passed on to this run.
pub struct ForwardedRequests {
    pub requests: mpsc::Receiver<(CmId, PrivateData)>,
    pub notifier: Notifier,
}

impl ForwardedRequests {
    pub fn next(&self) -> Option<(CmId, PrivateData)> {
        self.notifier.clear();
        self.requests.try_recv().ok()
    }
}

impl AsFd for ForwardedRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

impl Endpoint {
    pub fn describe(&self) -> Result<HostInfo> {
        match &self.way {
            Way::Cm(cm) => describe(self.pd.device(), &cm.id),
            Way::ByHand(path) => path.describe(),
        }
    }

    /// The MTU that rdma_cm gave a RoCE control connection. It is the client's, whatever the server's is.
    pub fn imposed_mtu(&self) -> Result<Option<u32>> {
        match &self.way {
            Way::Cm(cm) if self.pd.device().port(cm.id.port())?.link == LinkLayer::Roce => {
                self.qp.path_mtu().map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The loss of the device if it has been lost, and otherwise `fault`. Flushes and failing calls can come before its event.
    pub fn root_cause(&self, side: Side, fault: Fault) -> Fault {
        let events = match &self.way {
            Way::Cm(cm) => Some(&cm.events),
            Way::ByHand(_) => None,
        };
        device_loss(self.pd.device(), events, side).map_or(fault, Fault::from)
    }
}

/// Reads the device's events, and gives the error if one was fatal. That ends the run, so rdma_cm's events are then used up.
pub(super) fn device_loss(
    device: &Device,
    events: Option<&Arc<EventChannel>>,
    side: Side,
) -> Option<Error> {
    device.read_events();
    if !device.has_event(DeviceEventKind::DeviceFatal) {
        return None;
    }
    // A NIC that is removed reports a fatal error too, and only rdma_cm tells the two apart.
    let Some(events) = events else {
        let error = Error::failed(format!(
            "the {side}'s RDMA device was removed, or reported a fatal error"
        ));
        return Some(error.help("see dmesg for the reason, then restore the device"));
    };
    while let Ok(Some(event)) = events.next_event() {
        if matches!(event.kind, CmEventKind::DeviceRemoved) {
            note_removal(device);
        }
    }
    Some(if device.has_event(DeviceEventKind::DeviceRemoved) {
        device_removed(format_args!("the {side}'s"))
    } else {
        Error::failed(format!("the {side}'s RDMA device reported a fatal error"))
            .help("see dmesg for the reason: the NIC or its firmware has failed, or is being reset")
    })
}

/// Each of the run's ids is told of the removal, which is recorded once.
pub(super) fn note_removal(device: &Device) {
    if !device.has_event(DeviceEventKind::DeviceRemoved) {
        device.note_event(DeviceEventKind::DeviceRemoved);
    }
}
