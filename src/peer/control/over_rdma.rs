//! The control connection over an RC QP that rdma_cm connects.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::endpoint::{device_loss, note_removal};
use super::transport::{ControlTransport, PollScope, TransportFailure};
use super::{CmEndpoint, Control, Endpoint, ForwardedRequests, FrameQp, Way};
use crate::engine::{Certainty, MessageChannel};
use crate::error::Result;
use crate::peer::protocol::{FrameSizes, MAX_FRAME_BYTES};
use crate::plan::{LinkLayer, Side};
use crate::rdma::{CmEvent, CmEventKind, CmId, Device, EventChannel, IdKey, Pd, QpOwner};
use crate::trace::DeviceEventKind;

/// The control connection as a transport.
pub struct RdmaControl {
    qp: FrameQp,
    events: Arc<EventChannel>,
    own_id: IdKey,
    side: Side,
    forward: mpsc::Sender<CmEvent>,
}

impl RdmaControl {
    pub const LOCKED_BYTES: u64 = MessageChannel::locked_bytes(MAX_FRAME_BYTES);

    /// Gives the id its QP, ready to connect or accept.
    pub fn open(
        side: Side,
        id: &Arc<CmId>,
        events: &Arc<EventChannel>,
        forwarded: Option<ForwardedRequests>,
        timeout: Duration,
    ) -> Result<(Control, Endpoint)> {
        let pd = Pd::new(&Device::of(id)?)?;
        pd.watch_device_events(id.port(), id.local_address().map(|local| local.ip()));
        let owner = QpOwner::Cm(id.clone());
        let qp = FrameQp::new(
            "the control connection",
            side,
            owner,
            pd.clone(),
            MAX_FRAME_BYTES,
        )?;
        let frame_sizes = if pd.device().port(id.port())?.link == LinkLayer::InfiniBand {
            FrameSizes::LARGEST
        } else {
            FrameSizes::ON_ETHERNET
        };
        let peer_host = id
            .peer_address()
            .map_or_else(String::new, |address| address.ip().to_string());
        let (forward, other_events) = mpsc::channel();
        let endpoint = Endpoint {
            qp: qp.channel.qp().clone(),
            way: Way::Cm(CmEndpoint {
                id: id.clone(),
                events: events.clone(),
                other_events: Cell::new(Some(other_events)),
                forwarded,
            }),
            pd,
        };
        let transport = Self {
            qp,
            events: events.clone(),
            own_id: id.key(),
            side,
            forward,
        };
        let control = Control::new(side, Box::new(transport), peer_host, frame_sizes, timeout);
        Ok((control, endpoint))
    }

    fn check_device(&self) -> Result<(), TransportFailure> {
        match device_loss(self.qp.device(), Some(&self.events), self.side) {
            None => Ok(()),
            Some(_) if self.qp.device().has_event(DeviceEventKind::DeviceRemoved) => {
                Err(TransportFailure::DeviceRemoved)
            }
            Some(error) => Err(error.into()),
        }
    }
}

impl ControlTransport for RdmaControl {
    fn can_send(&self) -> bool {
        self.qp.channel.can_send()
    }

    fn send(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.qp.channel.send(&[&[kind], body])
    }

    fn send_urgently(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.qp.channel.send_urgently(&[&[kind], body])
    }

    fn poll_frames(
        &mut self,
        _: PollScope,
        receive: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), TransportFailure> {
        match self.qp.channel.poll(receive) {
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
                    note_removal(self.qp.device());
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
                    self.qp.device().note_event(DeviceEventKind::AddressChange)
                }
                _ => {}
            }
        }
        self.check_device().and(outcome)
    }

    fn wait(&mut self, others: [Option<BorrowedFd>; 2], timeout: Duration) -> Result<()> {
        let all = others.into_iter().flatten().chain([self.events.as_fd()]);
        self.qp
            .wait(all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), timeout)
    }
}
