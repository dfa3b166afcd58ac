//! The control connection over TCP. Clock probes go over an RC QP beside it, since TCP's delays would widen their bound,
//! and its failure leaves the rest working, so that a run whose RDMA link fails still has both ends' records.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::endpoint::device_loss;
use super::transport::{ControlTransport, PollScope, TransportFailure};
use super::{Control, Endpoint, FrameQp, Way};
use crate::connect::tcp::{ChosenPath, FrameStream};
use crate::engine::Fault;
use crate::error::Result;
use crate::os::wait_for;
use crate::peer::protocol::{FrameSizes, MAX_FRAME_BYTES, kind, malformed};
use crate::plan::Side;
use crate::rdma::{Pd, QpOwner, QpType};

/// A kind and 64 bits.
const PROBE_BYTES: usize = 9;
/// The same as an RDMA channel's window, so that unread frames stay within the same limit.
const FRAMES_PER_POLL: usize = 8;

impl FrameQp {
    /// The QP for the probes on this path, in a new PD.
    pub fn for_probes(side: Side, path: &ChosenPath) -> Result<Self> {
        let pd = Pd::new(&path.local.device)?;
        pd.watch_device_events(path.qp_port().port, Some(path.gid().address()));
        let owner = QpOwner::ByHand(QpType::Rc, path.qp_port());
        Self::new("the clock probes' connection", side, owner, pd, PROBE_BYTES)
    }
}

pub fn control_over_tcp(
    side: Side,
    stream: FrameStream,
    path: ChosenPath,
    probes: FrameQp,
    timeout: Duration,
) -> (Control, Endpoint) {
    let peer = stream.socket().peer_addr();
    let peer_host = peer.map_or_else(|_| String::new(), |peer| peer.ip().to_string());
    let endpoint = Endpoint {
        qp: probes.channel.qp().clone(),
        way: Way::ByHand(path),
        pd: probes.pd.clone(),
    };
    let transport = TcpControl {
        probes,
        stream,
        side,
        probe_fault: None,
        device_fault: None,
    };
    let control = Control::new(
        side,
        Box::new(transport),
        peer_host,
        FrameSizes::LARGEST,
        timeout,
    );
    (control, endpoint)
}

struct TcpControl {
    probes: FrameQp,
    stream: FrameStream,
    side: Side,
    probe_fault: Option<Fault>,
    device_fault: Option<Fault>,
}

fn is_clock_frame(kind: u8) -> bool {
    kind == kind::PROBE || kind == kind::ECHO
}

/// Refuses a frame that came the other way than its kind does.
fn check_kind(frame: &[u8], came_over_rdma: bool) -> Result<()> {
    match frame.first() {
        Some(&kind) if is_clock_frame(kind) != came_over_rdma => Err(malformed(format_args!(
            "a frame of kind {kind} on the wrong connection"
        ))),
        _ => Ok(()),
    }
}

impl ControlTransport for TcpControl {
    fn can_send(&self) -> bool {
        self.stream.is_flushed()
    }

    fn send(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        if !is_clock_frame(kind) {
            self.stream.send(&[&[kind], body]);
        } else if let Err(error) = self.probes.channel.send_urgently(&[&[kind], body]) {
            self.probe_fault.get_or_insert(Fault::symptom(error));
        }
        Ok(())
    }

    fn send_urgently(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.send(kind, body)
    }

    fn poll_frames(
        &mut self,
        scope: PollScope,
        receive: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), TransportFailure> {
        if self.probe_fault.is_none() {
            let receive = |frame: &[u8]| check_kind(frame, true).and_then(|()| receive(frame));
            self.probe_fault = self.probes.channel.poll(receive).err();
        }
        if scope == PollScope::Probes {
            return Ok(());
        }
        self.stream.flush();
        if !self.stream.has_frame() {
            self.stream.receive();
        }
        for _ in 0..FRAMES_PER_POLL {
            let Some(frame) = self.stream.take_frame(MAX_FRAME_BYTES)? else {
                break;
            };
            check_kind(frame, false)?;
            receive(frame)?;
        }
        Ok(())
    }

    fn poll_connection(&mut self) -> Result<(), TransportFailure> {
        if self.device_fault.is_none() {
            self.device_fault = device_loss(self.probes.device(), None, self.side).map(Fault::from);
        }
        if self.stream.is_closed() && !self.stream.has_frame() {
            return Err(TransportFailure::Disconnected);
        }
        Ok(())
    }

    fn device_fault(&self) -> Option<Fault> {
        self.device_fault.clone()
    }

    fn probe_fault(&self) -> Option<Fault> {
        self.device_fault().or_else(|| self.probe_fault.clone())
    }

    fn wait(&mut self, others: [Option<BorrowedFd>; 2], timeout: Duration) -> Result<()> {
        if self.stream.has_frame() {
            return Ok(());
        }
        let others = others.into_iter().flatten();
        let all =
            (others.map(|fd| PollFd::new(fd, PollFlags::POLLIN))).chain([self.stream.poll_fd()]);
        if self.probe_fault.is_some() || self.device_fault.is_some() {
            return wait_for(&mut all.collect::<Vec<_>>(), timeout);
        }
        // A device that has just gone fails this, and the next poll finds that out.
        let waited = self.probes.wait(all, timeout);
        self.probe_fault = waited.err().map(Fault::symptom);
        Ok(())
    }
}
