//! The control connection's rules: deadlines, heartbeats, and which of several faults to show.
//!
//! Nothing here does I/O or reads a clock. The caller passes in the frames and the time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::transport::TransportFailure;
use super::watchdog::Watchdog;
use crate::clock::PeerTicks;
use crate::engine::{Certainty, Fault};
use crate::error::{Error, ErrorKind, Result};
use crate::os::STOP_TIMEOUT;
use crate::peer::protocol::{self, Decoder, Frame, Message, WindowRequest};
use crate::plan::Side;
use crate::rdma::device_removed;
use crate::units::format_duration;

/// The ends send in turn, so a peer that is this far ahead is not following the protocol.
const MAX_UNREAD_FRAMES: usize = 64;

/// When the server's `--max-time` stops a run, and the error that says so.
pub struct Deadline {
    pub at: Instant,
    pub error: Error,
}

/// A frame whose time of arrival matters, so that the caller must handle it at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClockFrame {
    Probe { more: bool },
    Echo(PeerTicks),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// The loops have ended. Neither Ctrl-C nor a failed run may keep their records from being handed over.
    HandingOver,
}

pub struct ControlState {
    side: Side,
    /// The other host's name, for errors.
    pub peer_host: String,
    pub watchdog: Watchdog,
    pub deadline: Option<Deadline>,
    stage: Stage,
    decoder: Decoder,
    inbox: VecDeque<Frame>,
    peer_spooled_bytes: u64,
    /// What the server last said that it has lost. Other threads read it.
    pub peer_lost: Arc<AtomicU64>,
    /// What the other end has reported, until it is returned to the caller.
    peer_fault: Option<Fault>,
    /// Why the connection can carry nothing more.
    broken: Option<Fault>,
    /// The removal of this end's device, which explains any other fault.
    removal: Option<Fault>,
}

impl ControlState {
    pub fn new(side: Side, peer_host: String, timeout: Duration, now: Instant) -> Self {
        let max_message_bytes = match side {
            Side::Client => protocol::MAX_FROM_SERVER,
            Side::Server => protocol::MAX_FROM_CLIENT,
        };
        Self {
            side,
            peer_host,
            watchdog: Watchdog::new(timeout, now),
            deadline: None,
            stage: Stage::Running,
            decoder: Decoder::new(max_message_bytes),
            inbox: VecDeque::new(),
            peer_spooled_bytes: 0,
            peer_lost: Arc::default(),
            peer_fault: None,
            broken: None,
            removal: None,
        }
    }

    /// Such as "the server (node7)".
    fn peer(&self) -> String {
        format!("the {} ({})", self.side.other(), self.peer_host)
    }

    pub fn broken(&self) -> Option<&Fault> {
        self.broken.as_ref()
    }

    pub fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    pub fn has_peer_fault(&self) -> bool {
        self.peer_fault.is_some()
    }

    pub fn peer_spooled_bytes(&self) -> u64 {
        self.peer_spooled_bytes
    }

    pub fn unread_frames(&self) -> usize {
        self.inbox.len()
    }

    pub fn next_frame(&mut self) -> Option<Frame> {
        self.inbox.pop_front()
    }

    /// Takes the next frame if it is this message, and says whether it was.
    pub fn take_if_next(&mut self, wanted: &Message) -> bool {
        let is_next =
            matches!(self.inbox.front(), Some(Frame::Message(message)) if message == wanted);
        if is_next {
            self.inbox.pop_front();
        }
        is_next
    }

    /// Takes the next frame if it asks for a window.
    pub fn take_window_request(&mut self) -> Option<WindowRequest> {
        match self.inbox.pop_front()? {
            Frame::Message(Message::FetchWindow(request)) => return Some(request),
            other => self.inbox.push_front(other),
        }
        None
    }

    /// Undoes [`Self::start_handing_over`], for records that were handed over during the run.
    pub fn resume_running(&mut self) {
        self.stage = Stage::Running;
    }

    pub fn start_handing_over(&mut self, now: Instant) {
        self.stage = Stage::HandingOver;
        self.watchdog.note_progress(now);
    }

    /// Takes in one frame from the other end.
    pub fn receive(&mut self, bytes: &[u8], now: Instant) -> Result<Option<ClockFrame>> {
        self.watchdog.note_peer_alive(now);
        match self.decoder.decode(bytes)? {
            None => {}
            Some(Frame::Probe { more }) => return Ok(Some(ClockFrame::Probe { more })),
            Some(Frame::Echo(ticks)) => return Ok(Some(ClockFrame::Echo(PeerTicks(ticks)))),
            Some(Frame::Heartbeat(progress)) => self.watchdog.take_heartbeat(progress, now),
            Some(Frame::Spooled(bytes)) => self.peer_spooled_bytes = bytes,
            Some(Frame::Lost(count)) => self.peer_lost.store(count, Relaxed),
            Some(Frame::Message(Message::Failed(fault))) => {
                fault.keep_if_more_certain(&mut self.peer_fault)
            }
            Some(_) if self.inbox.len() >= MAX_UNREAD_FRAMES => {
                return Err(protocol::malformed(
                    "it keeps sending without waiting for answers",
                ));
            }
            Some(frame) => {
                self.inbox.push_back(frame);
                self.watchdog.note_peer_progress(now);
            }
        }
        Ok(None)
    }

    /// Only the first failure is kept as the reason why the connection is broken.
    pub fn note_failure(&mut self, failure: TransportFailure) {
        let fault = match failure {
            TransportFailure::Other(fault) => fault,
            TransportFailure::Disconnected => {
                let error = Error::failed(format!("{} disconnected", self.peer()));
                Fault::symptom(error.help("it was killed, or lost its device: see its output"))
            }
            TransportFailure::DeviceRemoved => {
                let error = device_removed(format_args!("the {}'s", self.side));
                self.removal.insert(error.into()).clone()
            }
        };
        self.broken.get_or_insert(fault);
    }

    /// Marks the connection as broken if the other end is silent, or has stopped fetching records after the deadline.
    pub fn check_peer(&mut self, now: Instant) {
        if self.broken.is_some() {
            return;
        }
        self.watchdog.discount_own_pause(now);
        let timeout = self.watchdog.timeout;
        if let Some(deadline) = &self.deadline
            && now - deadline.at > timeout
            && self.watchdog.time_without_own_progress(now) > timeout
        {
            self.broken = Some(deadline.error.clone().into());
        } else if self.watchdog.is_peer_silent(now) {
            let error = Error::failed(format!(
                "{} has been silent for {}",
                self.peer(),
                format_duration(timeout)
            ));
            self.broken = Some(Fault::symptom(error.help(
                "it is frozen or the link is down; if it is only slow, raise --timeout",
            )));
        }
    }

    /// Fails with the most important reason to give up the current step. `interrupted` is the error for Ctrl-C, if it came.
    pub fn check(&mut self, interrupted: Option<Error>, now: Instant) -> Result<(), Fault> {
        if let Some(error) = interrupted {
            self.watchdog.timeout = self.watchdog.timeout.min(STOP_TIMEOUT);
            if self.is_running() {
                return Err(error.into());
            }
        }
        // Frames that arrived before the connection broke can still be read.
        let broken = self.broken.clone().filter(|_| self.inbox.is_empty());
        if (self.is_running() || broken.is_some())
            && let Some(fault) = self.take_peer_fault()
        {
            return Err(fault);
        }
        if let Some(fault) = broken {
            return Err(fault);
        }
        if let Some(deadline) = &self.deadline
            && self.is_running()
            && now > deadline.at
        {
            return Err(deadline.error.clone().into());
        }
        if self.watchdog.take_stall(now) {
            let error = Error::failed(format!(
                "neither end has made progress for {}",
                format_duration(self.watchdog.timeout)
            ));
            return Err(Fault::undelivered(error.help(
                "look for packet loss and pause frames; if it is only slow, raise --timeout",
            )));
        }
        Ok(())
    }

    pub fn take_peer_fault(&mut self) -> Option<Fault> {
        self.peer_fault
            .take()
            .map(|fault| self.attribute_to_peer(fault))
    }

    /// Rewords a fault of the other end's for this end's user.
    pub fn attribute_to_peer(&self, fault: Fault) -> Fault {
        let place = format!("on {}", self.peer());
        let reword = |error: Error| match error.kind() {
            ErrorKind::Interrupted => Error::failed(format!("{} was stopped", self.peer()))
                .help("it got Ctrl-C, SIGTERM or SIGHUP"),
            // A usage error there is about flags that this end's user did not give.
            ErrorKind::Usage | ErrorKind::Unsupported => {
                error.of_kind(ErrorKind::Unsupported).within(place)
            }
            ErrorKind::Failed | ErrorKind::Threshold => {
                error.of_kind(ErrorKind::Failed).within(place)
            }
        };
        Fault {
            is_from_peer: true,
            ..fault.map(reword)
        }
    }

    /// The device's removal if there was one, and otherwise `fault`.
    pub fn root_cause(&self, fault: Fault) -> Fault {
        self.removal.clone().unwrap_or(fault)
    }

    /// The error for a run that failed before its first message: `own`, unless the other end has reported a surer cause.
    pub fn setup_error(&mut self, own: Fault) -> Error {
        let best = match self.take_peer_fault() {
            Some(theirs) if theirs.certainty > own.certainty => theirs,
            _ => own,
        };
        let was_cut_off = best.certainty < Certainty::Cause || self.removal.is_some();
        if was_cut_off {
            best.error.noting("0 messages were done")
        } else {
            best.error
        }
    }
}
