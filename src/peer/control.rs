//! The control connection. Once it is up, every wait of a run happens here, so every wait has the same deadlines.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::protocol::{self, BODY_BYTES, Decoder, Frame, FrameSizes, Message, kind};
use super::watchdog::Watchdog;
use crate::clock::{HostClock, Ticks};
use crate::engine::{Certainty, ChannelSettings, Fault, MessageChannel};
use crate::error::{Error, ErrorKind, Result};
use crate::os::wait_for_input;
use crate::os::{Interrupt, STOP_TIMEOUT};
use crate::plan::Side;
use crate::rdma::{CmEvent, CmEventKind, CmId, CompChannel, EventChannel, Pd, Qp, device_removed};
use crate::units::format_duration;

/// The longest sleep, and so how often clocks are sampled and progress is drawn.
const TICK: Duration = Duration::from_millis(100);
/// How long to poll for the next probe, or for a probe's echo, before sleeping.
const POLL_FOR_PROBES: Duration = Duration::from_millis(2);

pub struct Control {
    side: Side,
    link: MessageChannel,
    completions: Arc<CompChannel>,
    pub events: Arc<EventChannel>,
    /// The other host's name, for errors.
    pub peer_host: String,
    pub watchdog: Watchdog,
    pub frame_sizes: FrameSizes,
    /// What the server last said that it has spooled.
    pub peer_spooled_bytes: u64,
    pub interrupt: Option<Interrupt>,
    is_winding_up: bool,
    /// When the server stops the run. It stays for as long as the client then goes on fetching the records.
    pub deadline: Option<(Instant, Error)>,
    decoder: Decoder,
    inbox: VecDeque<Frame>,
    /// Events of the run's other connections, while they are being made.
    pub cm_events: Option<VecDeque<CmEvent>>,
    /// The server's clock in the last echo, and ours when that arrived.
    pub echo: Option<(u64, Ticks)>,
    poll_until: Instant,
    /// What the other end has reported and has not been asked for yet.
    peer_fault: Option<Fault>,
    /// Why nothing more can be said.
    broken: Option<Fault>,
    removal: Option<Fault>,
}

impl Control {
    pub const LOCKED_BYTES: u64 = MessageChannel::locked_bytes(1 + BODY_BYTES);

    /// Gives the id its queue pair, ready to connect or accept.
    pub fn new(
        side: Side,
        id: &Arc<CmId>,
        pd: &Arc<Pd>,
        events: &Arc<EventChannel>,
        timeout: Duration,
    ) -> Result<Self> {
        let completions = CompChannel::new(pd.device())?;
        let is_infiniband = pd.device().port(id.port())?.is_infiniband();
        let settings = ChannelSettings {
            name: "the control connection",
            message_bytes: 1 + BODY_BYTES,
            dialled: side == Side::Client,
            channel: Some(&completions),
            label: 0,
        };
        Ok(Self {
            side,
            link: MessageChannel::new(id, pd, &settings)?,
            completions,
            events: events.clone(),
            peer_host: id
                .peer_address()
                .map_or_else(String::new, |address| address.ip().to_string()),
            watchdog: Watchdog::new(timeout),
            frame_sizes: if is_infiniband {
                FrameSizes::LARGEST
            } else {
                FrameSizes::ON_ETHERNET
            },
            peer_spooled_bytes: 0,
            interrupt: None,
            is_winding_up: false,
            deadline: None,
            decoder: Decoder::new(if side == Side::Server {
                protocol::MAX_FROM_CLIENT
            } else {
                protocol::MAX_FROM_SERVER
            }),
            inbox: VecDeque::new(),
            cm_events: Some(VecDeque::new()),
            echo: None,
            poll_until: Instant::now(),
            peer_fault: None,
            broken: None,
            removal: None,
        })
    }

    pub fn qp(&self) -> &Arc<Qp> {
        self.link.qp()
    }

    pub fn id(&self) -> &Arc<CmId> {
        self.link.qp().id()
    }

    /// "the server (its name)".
    pub fn peer(&self) -> String {
        format!("the {} ({})", self.side.other(), self.peer_host)
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Takes in what has arrived, and answers probes.
    fn poll_link(&mut self) -> Result<bool, Fault> {
        let (clock, mut probed_at, mut heard) = (HostClock::get(), None, false);
        let any = self.link.poll(|bytes| {
            let arrived = clock.read_ordered();
            heard = true;
            match self.decoder.decode(bytes)? {
                None => {}
                Some(Frame::Probe { more }) => probed_at = Some((arrived, more)),
                Some(Frame::Echo(ticks)) => self.echo = Some((ticks, arrived)),
                Some(Frame::Heartbeat(progress)) => self.watchdog.take_heartbeat(progress),
                Some(Frame::Spooled(bytes)) => self.peer_spooled_bytes = bytes,
                Some(Frame::Message(Message::Failed(fault))) => {
                    fault.offer_to(&mut self.peer_fault)
                }
                Some(_) if self.inbox.len() >= 64 => {
                    return Err(protocol::malformed("it does not wait for its turn"));
                }
                Some(frame) => {
                    self.inbox.push_back(frame);
                    self.watchdog.note_peer_progress();
                }
            }
            Ok(())
        })?;
        if let Some((arrived, more)) = probed_at {
            self.link
                .send_urgently(&[&[kind::ECHO], &arrived.0.to_le_bytes()])?;
            self.poll_until = Instant::now()
                + if more {
                    POLL_FOR_PROBES
                } else {
                    Duration::ZERO
                };
        }
        if heard {
            self.watchdog.heard();
        }
        Ok(any)
    }

    fn poll_events(&mut self) -> Result<(), Fault> {
        let mut is_disconnected = false;
        while let Some(event) = self.events.next_event()? {
            match event.kind {
                CmEventKind::DeviceRemoved => {
                    let removed = device_removed(format_args!("the {}'s", self.side));
                    return Err(self.removal.insert(removed.into()).clone());
                }
                CmEventKind::Disconnected
                | CmEventKind::Rejected
                | CmEventKind::Unreachable
                | CmEventKind::ConnectError
                    if event.id == self.id().key() =>
                {
                    is_disconnected = true;
                }
                _ if event.id == self.id().key() => {}
                _ => {
                    if let Some(events) = &mut self.cm_events {
                        events.push_back(event);
                    }
                }
            }
        }
        if is_disconnected {
            // Its last words may have come just before. Flushes after them say no more than this.
            let _ = self.poll_link();
            return Err(self.disconnected());
        }
        Ok(())
    }

    /// The device's removal, if that lies behind this fault. Flushes and failing calls can come before its event.
    pub fn explain(&mut self, fault: Fault) -> Fault {
        let failure = self.poll_events().err();
        self.broken = self.broken.take().or(failure);
        self.removal.clone().unwrap_or(fault)
    }

    fn disconnected(&self) -> Fault {
        Fault::symptom(
            Error::failed(format!("{} disconnected", self.peer()))
                .help("it was killed, or lost its device: see its output"),
        )
    }

    fn keep_alive(&mut self) -> Result<(), Fault> {
        // On iWARP a connection that has been closed is seen first as flushed receives.
        self.poll_link().map_err(|fault| {
            if fault.certainty == Certainty::Flush {
                self.disconnected()
            } else {
                fault
            }
        })?;
        self.poll_events()?;
        if let Some((deadline, error)) = &self.deadline
            && deadline.elapsed().min(self.watchdog.idle_here()) > self.watchdog.timeout
        {
            return Err(error.clone().into());
        }
        if self.watchdog.has_gone_silent() {
            let silent = Error::failed(format!(
                "{} has been silent for {}",
                self.peer(),
                format_duration(self.watchdog.timeout)
            ));
            return Err(Fault::symptom(silent.help(
                "it is frozen or the link is down; if it is only slow, raise --timeout",
            )));
        }
        if self.link.can_send()
            && let Some(progress) = self.watchdog.next_heartbeat()
        {
            self.link
                .send(&[&[kind::HEARTBEAT], &progress.to_le_bytes()])?;
        }
        Ok(())
    }

    /// Does what is due, without waiting. Fails for any reason to give up the step in hand.
    pub fn pump(&mut self) -> Result<(), Fault> {
        if self.broken.is_none() {
            self.broken = self.keep_alive().err();
        }
        if let Some(Err(stop)) = self.interrupt.as_ref().map(Interrupt::check) {
            self.watchdog.timeout = self.watchdog.timeout.min(STOP_TIMEOUT);
            if !self.is_winding_up {
                return Err(stop.into());
            }
        }
        if (!self.is_winding_up || self.is_broken() && self.inbox.is_empty())
            && let Some(fault) = self.take_peer_fault()
        {
            return Err(fault);
        }
        // What arrived before the connection broke can still be read.
        if let Some(fault) = self.broken.as_ref().filter(|_| self.inbox.is_empty()) {
            return Err(fault.clone());
        }
        if let Some((deadline, error)) = &self.deadline
            && !self.is_winding_up
            && Instant::now() > *deadline
        {
            return Err(error.clone().into());
        }
        if self.watchdog.has_just_stalled() {
            let stalled = Error::failed(format!(
                "neither end has made progress for {}",
                format_duration(self.watchdog.timeout)
            ));
            return Err(Fault::undelivered(stalled.help(
                "look for packet loss and pause frames; if it is only slow, raise --timeout",
            )));
        }
        Ok(())
    }

    fn take_peer_fault(&mut self) -> Option<Fault> {
        self.peer_fault.take().map(|fault| self.as_peers(fault))
    }

    /// A fault of the other end's, as this end shows it.
    pub fn as_peers(&self, fault: Fault) -> Fault {
        let place = format!("on {}", self.peer());
        let retell = |error: Error| match error.kind() {
            ErrorKind::Interrupted => Error::failed(format!("{} was stopped", self.peer()))
                .help("it got Ctrl-C, SIGTERM or SIGHUP"),
            // Its flags are not this end's.
            ErrorKind::Usage | ErrorKind::Unsupported => {
                error.of_kind(ErrorKind::Unsupported).within(place)
            }
            _ => error.of_kind(ErrorKind::Failed).within(place),
        };
        Fault {
            is_the_peers: true,
            ..fault.map(retell)
        }
    }

    /// The loops have ended. Neither Ctrl-C nor a failed run keeps their records from being handed over.
    pub fn start_winding_up(&mut self) {
        self.is_winding_up = true;
        self.watchdog.note_progress();
    }

    /// Sleeps until there may be something for [`Control::pump`], `also` is readable, or `timeout` is up.
    pub fn wait(&mut self, also: Option<BorrowedFd>, timeout: Duration) -> Result<(), Fault> {
        if let Some(fault) = &self.broken {
            return Err(fault.clone());
        }
        let (had, started) = (self.inbox.len(), Instant::now());
        while Instant::now() < self.poll_until && started.elapsed() < TICK {
            // A failure is met again by the next pump.
            if self
                .poll_link()
                .map_err(|fault| self.broken = Some(fault))
                .is_err()
                || self.echo.is_some()
                || self.inbox.len() > had
            {
                return Ok(());
            }
            if self.watchdog.silence().min(started.elapsed()) > Duration::from_micros(50) {
                // Both ends may be on one core.
                std::thread::yield_now();
            }
        }
        if !self.link.cq().arm()? {
            let (events, completions) = (self.events.as_fd(), self.completions.as_fd());
            let interrupt = self
                .interrupt
                .as_ref()
                .filter(|_| !self.is_winding_up)
                .map_or(events, Interrupt::as_fd);
            let timeout = timeout.min(TICK).min(self.watchdog.heartbeat_interval());
            wait_for_input(
                [events, completions, interrupt, also.unwrap_or(events)],
                timeout,
            )?;
            while self.completions.next_fired()?.is_some() {
                self.link.cq().fired();
            }
        }
        Ok(())
    }

    /// Waits until `found` gives something.
    pub fn wait_until<T>(
        &mut self,
        mut found: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Fault> {
        loop {
            if let Some(value) = found(self) {
                return Ok(value);
            }
            self.pump()?;
            if let Some(value) = found(self) {
                return Ok(value);
            }
            self.wait(None, TICK)?;
        }
    }

    pub fn wait_for_room(&mut self) -> Result<(), Fault> {
        self.wait_until(|control| (control.link.can_send() && !control.is_broken()).then_some(()))
    }

    pub fn send_frame(&mut self, kind: u8, body: &[u8]) -> Result<(), Fault> {
        self.wait_for_room()?;
        self.link.send(&[&[kind], body]).map_err(Fault::symptom)
    }

    /// Sends a probe, and polls for its echo for a while.
    pub fn send_probe(&mut self, more: bool) -> Result<(), Fault> {
        self.echo = None;
        self.send_frame(kind::PROBE, &u64::from(more).to_le_bytes())?;
        self.poll_until = Instant::now() + POLL_FOR_PROBES;
        Ok(())
    }

    pub fn stop_polling(&mut self) {
        (self.echo, self.poll_until) = (None, Instant::now());
    }

    pub fn send(&mut self, message: &Message) -> Result<(), Fault> {
        for (kind, body) in protocol::frames(message, self.frame_sizes) {
            self.send_frame(kind, &body)?;
            self.watchdog.note_progress();
        }
        Ok(())
    }

    /// Tells the client how much the server has spooled, unless that would mean waiting for room.
    pub fn offer_spooled_bytes(&mut self, bytes: u64) -> Result<(), Fault> {
        if self.link.can_send() {
            self.send_frame(kind::SPOOLED, &bytes.to_le_bytes())
        } else {
            Ok(())
        }
    }

    pub fn receive_frame(&mut self) -> Result<Frame, Fault> {
        self.wait_until(|control| control.inbox.pop_front())
    }

    pub fn receive(&mut self) -> Result<Message, Fault> {
        match self.receive_frame()? {
            Frame::Message(message) => Ok(message),
            _ => Err(protocol::malformed("records came out of turn").into()),
        }
    }

    pub fn expect(&mut self, wanted: &Message) -> Result<(), Fault> {
        let message = self.receive()?;
        if message == *wanted {
            Ok(())
        } else {
            Err(message.unexpected().into())
        }
    }

    /// Whether this is the next message, which is then taken.
    pub fn has_received(&mut self, wanted: &Message) -> bool {
        let is_next =
            matches!(self.inbox.front(), Some(Frame::Message(message)) if message == wanted);
        is_next && self.inbox.pop_front().is_some()
    }

    /// Tells the other end of a failure of this end's, if it can be told now.
    pub fn report(&mut self, fault: &Fault) {
        if !fault.is_the_peers && !self.is_broken() {
            // If it cannot, it finds out when this end disconnects.
            let _ = protocol::frames(&Message::Failed(fault.clone()), self.frame_sizes)
                .iter()
                .try_for_each(|(kind, body)| self.link.send_urgently(&[&[*kind], body]));
        }
    }

    /// Waits a little for the other end to go, or to report a failure, which is then returned.
    pub fn await_last_word(&mut self) -> Option<Fault> {
        const TIMEOUT: Duration = Duration::from_secs(1);
        let started = Instant::now();
        self.interrupt = None;
        while self.peer_fault.is_none() && !self.is_broken() && started.elapsed() < TIMEOUT {
            self.broken = self
                .wait(None, TIMEOUT)
                .and_then(|()| self.keep_alive())
                .err();
        }
        self.take_peer_fault()
    }

    /// Ends a run that failed before its messages, with the better of the two ends' explanations.
    pub fn give_up(&mut self, fault: Fault) -> Error {
        let fault = self.explain(fault);
        self.report(&fault);
        let theirs = if fault.is_the_peers && fault.certainty == Certainty::Cause {
            None
        } else {
            self.await_last_word()
        };
        let Fault {
            error, certainty, ..
        } = theirs
            .filter(|theirs| theirs.certainty > fault.certainty)
            .unwrap_or(fault);
        let was_cut_off = certainty < Certainty::Cause || self.removal.is_some();
        if was_cut_off {
            error.noting("0 messages were done")
        } else {
            error
        }
    }
}
