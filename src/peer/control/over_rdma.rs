//! The control connection over an RC QP that rdma_cm connects.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::Control;
use super::transport::{ControlTransport, TransportFailure};
use crate::engine::{Certainty, ChannelSettings, Fault, MessageChannel};
use crate::error::{Error, Result};
use crate::os::wait_for_input;
use crate::peer::protocol::{FrameSizes, MAX_BODY_BYTES};
use crate::plan::{LinkLayer, Side};
use crate::rdma::{
    Arming, CmEvent, CmEventKind, CmId, CompChannel, Device, EventChannel, IdKey, Pd, Qp, QpOwner,
    device_removed,
};
use crate::trace::DeviceEventKind;

const MAX_FRAME_BYTES: usize = 1 + MAX_BODY_BYTES;

/// The control connection's RDMA objects. They decide the device, the port and the addresses of the whole run.
pub struct RdmaEndpoint {
    pub qp: Arc<Qp>,
    pub id: Arc<CmId>,
    pub pd: Arc<Pd>,
    /// The channel for all of the run's ids.
    pub events: Arc<EventChannel>,
}

impl RdmaEndpoint {
    /// The loss of the device if it has been lost, and otherwise `fault`. Flushes and failing calls can come before its event.
    pub fn root_cause(&self, side: Side, fault: Fault) -> Fault {
        device_loss(self.pd.device(), &self.events, side).map_or(fault, Fault::from)
    }
}

/// Reads the device's events, and gives the error if one was fatal. That ends the run, so rdma_cm's events are then used up.
fn device_loss(device: &Device, events: &Arc<EventChannel>, side: Side) -> Option<Error> {
    device.read_events();
    if !device.has_event(DeviceEventKind::DeviceFatal) {
        return None;
    }
    // A NIC that is removed reports a fatal error too, and only rdma_cm tells the two apart.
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
fn note_removal(device: &Device) {
    if !device.has_event(DeviceEventKind::DeviceRemoved) {
        device.note_event(DeviceEventKind::DeviceRemoved);
    }
}

pub struct RdmaControl {
    pub control: Control,
    pub endpoint: RdmaEndpoint,
    /// The events of the run's other ids, which the control connection reads along with its own.
    pub other_events: mpsc::Receiver<CmEvent>,
}

impl RdmaControl {
    pub const LOCKED_BYTES: u64 = MessageChannel::locked_bytes(MAX_FRAME_BYTES);

    /// Gives the id its QP, ready to connect or accept.
    pub fn new(
        side: Side,
        id: &Arc<CmId>,
        events: &Arc<EventChannel>,
        timeout: Duration,
    ) -> Result<Self> {
        let pd = Pd::new(&Device::of(id)?)?;
        pd.watch_device_events(id);
        let completions = CompChannel::new(pd.device())?;
        let settings = ChannelSettings {
            name: "the control connection",
            message_bytes: MAX_FRAME_BYTES,
            dialled: side == Side::Client,
            channel: Some(&completions),
            label: 0,
        };
        let channel = MessageChannel::new(QpOwner::Cm(id.clone()), &pd, &settings)?;
        let frame_sizes = if pd.device().port(id.port())?.link == LinkLayer::InfiniBand {
            FrameSizes::LARGEST
        } else {
            FrameSizes::ON_ETHERNET
        };
        let peer_host = id
            .peer_address()
            .map_or_else(String::new, |address| address.ip().to_string());
        let device = pd.device().clone();
        let endpoint = RdmaEndpoint {
            qp: channel.qp().clone(),
            id: id.clone(),
            pd,
            events: events.clone(),
        };
        let (forward, other_events) = mpsc::channel();
        let transport = RdmaTransport {
            channel,
            completions,
            events: events.clone(),
            own_id: id.key(),
            side,
            device,
            forward,
        };
        let control = Control::new(side, Box::new(transport), peer_host, frame_sizes, timeout);
        Ok(Self {
            control,
            endpoint,
            other_events,
        })
    }
}

struct RdmaTransport {
    channel: MessageChannel,
    completions: Arc<CompChannel>,
    events: Arc<EventChannel>,
    own_id: IdKey,
    side: Side,
    device: Arc<Device>,
    forward: mpsc::Sender<CmEvent>,
}

impl RdmaTransport {
    fn check_device(&self) -> Result<(), TransportFailure> {
        match device_loss(&self.device, &self.events, self.side) {
            None => Ok(()),
            Some(_) if self.device.has_event(DeviceEventKind::DeviceRemoved) => {
                Err(TransportFailure::DeviceRemoved)
            }
            Some(error) => Err(error.into()),
        }
    }
}

impl ControlTransport for RdmaTransport {
    fn can_send(&self) -> bool {
        self.channel.can_send()
    }

    fn send(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.channel.send(&[&[kind], body])
    }

    fn send_urgently(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.channel.send_urgently(&[&[kind], body])
    }

    fn poll_frames(
        &mut self,
        receive: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), TransportFailure> {
        match self.channel.poll(receive) {
            Ok(_) => Ok(()),
            Err(fault) => {
                self.check_device()?;
                // On iWARP a connection that has been closed is seen first as flushed receives.
                Err(if fault.certainty == Certainty::Flush {
                    TransportFailure::Disconnected
                } else {
                    TransportFailure::Other(fault)
                })
            }
        }
    }

    fn poll_connection(&mut self) -> Result<(), TransportFailure> {
        let mut outcome = Ok(());
        while let Some(event) = self.events.next_event()? {
            match event.kind {
                CmEventKind::DeviceRemoved => {
                    note_removal(&self.device);
                    return Err(TransportFailure::DeviceRemoved);
                }
                // Once all connections are made, the receiver is gone and their events are dropped.
                _ if event.id != self.own_id => drop(self.forward.send(event)),
                CmEventKind::Disconnected
                | CmEventKind::Rejected
                | CmEventKind::Unreachable
                | CmEventKind::ConnectError => {
                    outcome = Err(TransportFailure::Disconnected);
                }
                CmEventKind::AddressChanged => {
                    self.device.note_event(DeviceEventKind::AddressChange)
                }
                _ => {}
            }
        }
        self.check_device().and(outcome)
    }

    fn wait(&mut self, others: [Option<BorrowedFd>; 2], timeout: Duration) -> Result<()> {
        if self.channel.cq().arm()? == Arming::JustArmed {
            return Ok(());
        }
        let events = self.events.as_fd();
        let [first, second] = others.map(|other| other.unwrap_or(events));
        let device = self.device.event_fd().unwrap_or(events);
        wait_for_input(
            [events, device, self.completions.as_fd(), first, second],
            timeout,
        )?;
        while self.completions.next_event()?.is_some() {
            self.channel.cq().note_event();
        }
        Ok(())
    }
}
