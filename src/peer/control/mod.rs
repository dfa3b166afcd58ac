//! The control connection. Once it is up, every wait of a run happens here, so every wait has the same deadlines.
//!
//! [`Control`] joins the rules in `state.rs` to a [`ControlTransport`] and to the real time.

mod endpoint;
mod frame_qp;
mod over_rdma;
mod over_tcp;
mod probe;
mod state;
#[cfg(test)]
mod tests;
mod transport;
mod watchdog;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

pub use self::endpoint::{CmEndpoint, Endpoint, ForwardedRequests, Way};
pub use self::frame_qp::FrameQp;
pub use self::over_rdma::RdmaControl;
pub use self::over_tcp::control_over_tcp;
pub use self::probe::ProbeBurst;
pub use self::state::Deadline;
use self::state::{ClockFrame, ControlState};
use self::transport::{ControlTransport, PollScope};
use super::protocol::{self, Frame, FrameSizes, Message, WindowRequest, kind};
use crate::clock::{HostClock, PeerTicks, Ticks};
use crate::engine::{Certainty, Fault};
use crate::error::Error;
use crate::os::Interrupt;
use crate::plan::Side;

/// This also sets how often clocks are sampled and progress is drawn.
const MAX_SLEEP: Duration = Duration::from_millis(100);
/// How long to busy-poll for the next probe, or for a probe's echo, before sleeping.
const PROBE_POLLING: Duration = Duration::from_millis(2);
/// After busy-polling for this long in vain, the thread yields, since both ends may be on one core.
const YIELD_AFTER: Duration = Duration::from_micros(50);
/// How long to wait for the other end to disconnect, or to say why it failed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The answer to a clock probe.
#[derive(Clone, Copy)]
struct Echo {
    peer_clock: PeerTicks,
    arrived: Ticks,
}

pub struct Control {
    state: ControlState,
    transport: Box<dyn ControlTransport>,
    frame_sizes: FrameSizes,
    interrupt: Option<Interrupt>,
    echo: Option<Echo>,
    busy_poll_until: Instant,
}

impl Control {
    fn new(
        side: Side,
        transport: Box<dyn ControlTransport>,
        peer_host: String,
        frame_sizes: FrameSizes,
        timeout: Duration,
    ) -> Self {
        let now = Instant::now();
        Self {
            state: ControlState::new(side, peer_host, timeout, now),
            transport,
            frame_sizes,
            interrupt: None,
            echo: None,
            busy_poll_until: now,
        }
    }

    /// From now on, `interrupt` ends every wait until the records are being handed over.
    pub fn stop_on(&mut self, interrupt: &Interrupt) {
        self.interrupt = Some(interrupt.clone());
    }

    pub fn set_peer_host(&mut self, name: &str) {
        name.clone_into(&mut self.state.peer_host);
    }

    pub fn timeout(&self) -> Duration {
        self.state.watchdog.timeout
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.state.watchdog.timeout = timeout;
    }

    pub fn set_deadline(&mut self, deadline: Option<Deadline>) {
        self.state.deadline = deadline;
    }

    /// Keeps every later frame within one packet of this size.
    pub fn limit_packets_to(&mut self, bytes: u32) {
        self.frame_sizes.limit_to(bytes);
    }

    pub fn record_frame_bytes(&self) -> usize {
        self.frame_sizes.records
    }

    /// What the server last said that it has spooled.
    pub fn peer_spooled_bytes(&self) -> u64 {
        self.state.peer_spooled_bytes()
    }

    /// The datagrams that the server has said that it lost.
    pub fn peer_lost(&self) -> Arc<AtomicU64> {
        self.state.peer_lost.clone()
    }

    pub fn is_broken(&self) -> bool {
        self.state.broken().is_some()
    }

    pub fn note_progress(&mut self) {
        self.state.watchdog.note_progress(Instant::now());
    }

    /// For a sign of life that came some other way than on this connection.
    pub fn note_peer_alive(&mut self) {
        self.state.watchdog.note_peer_alive(Instant::now());
    }

    /// How long the other end has not been heard from.
    pub fn silence(&self) -> Duration {
        self.state.watchdog.silence(Instant::now())
    }

    /// From now on, neither Ctrl-C nor a failed run ends a wait, so that the records can be handed over.
    pub fn start_handing_over(&mut self) {
        self.state.start_handing_over(Instant::now());
    }

    /// Lets an exchange finish before Ctrl-C or a failed run takes effect, since half of one would garble what follows.
    pub fn without_stopping<T>(&mut self, exchange: impl FnOnce(&mut Self) -> T) -> T {
        let was_running = self.state.is_running();
        self.start_handing_over();
        let result = exchange(self);
        if was_running {
            self.state.resume_running();
        }
        result
    }

    pub fn take_window_request(&mut self) -> Option<WindowRequest> {
        self.state.take_window_request()
    }

    pub fn attribute_to_peer(&self, fault: Fault) -> Fault {
        self.state.attribute_to_peer(fault)
    }

    /// Takes in the frames that have arrived, and answers a probe among them.
    fn poll_frames(&mut self, scope: PollScope) {
        let clock = HostClock::get();
        let mut probe = None;
        let polled = self.transport.poll_frames(scope, &mut |bytes| {
            let arrived = clock.read_ordered();
            match self.state.receive(bytes, Instant::now())? {
                Some(ClockFrame::Probe { more }) => probe = Some((arrived, more)),
                Some(ClockFrame::Echo(peer_clock)) => {
                    self.echo = Some(Echo {
                        peer_clock,
                        arrived,
                    })
                }
                None => {}
            }
            Ok(())
        });
        if let Err(failure) = polled {
            self.state.note_failure(failure);
        } else if let Some((arrived, more)) = probe {
            if let Err(error) = self
                .transport
                .send_urgently(kind::ECHO, &arrived.0.to_le_bytes())
            {
                self.state.note_failure(error.into());
            }
            self.busy_poll_until =
                Instant::now() + if more { PROBE_POLLING } else { Duration::ZERO };
        }
    }

    fn poll_connection(&mut self) {
        if let Err(failure) = self.transport.poll_connection() {
            self.state.note_failure(failure);
            // The other end may have sent its reason just before it disconnected.
            self.poll_frames(PollScope::All);
        }
    }

    fn keep_alive(&mut self) {
        if self.is_broken() {
            return;
        }
        // The time is read first, so that a pause after the poll cannot pass for the other end's silence.
        let now = Instant::now();
        self.poll_frames(PollScope::All);
        if !self.is_broken() {
            self.poll_connection();
        }
        self.state.check_peer(now);
        if !self.is_broken()
            && self.transport.can_send()
            && let Some(progress) = self.state.watchdog.next_heartbeat(now)
            && let Err(error) = self
                .transport
                .send(kind::HEARTBEAT, &progress.to_le_bytes())
        {
            self.state.note_failure(error.into());
        }
    }

    /// Receives, sends a heartbeat if one is due, and fails for any reason to give up the current step. It never waits.
    pub fn poll(&mut self) -> Result<(), Fault> {
        let now = Instant::now();
        self.keep_alive();
        let interrupted = self
            .interrupt
            .as_ref()
            .and_then(|interrupt| interrupt.check().err());
        self.state.check(interrupted, now)?;
        match self.transport.device_fault() {
            Some(fault) if self.state.is_running() => Err(fault),
            _ => Ok(()),
        }
    }

    /// Sleeps until there may be something for [`Control::poll`], `also` is readable, or `timeout` has passed.
    pub fn wait(&mut self, also: Option<BorrowedFd>, timeout: Duration) -> Result<(), Fault> {
        if let Some(fault) = self.state.broken() {
            return Err(fault.clone());
        }
        let started = Instant::now();
        let unread = self.state.unread_frames();
        while Instant::now() < self.busy_poll_until && started.elapsed() < MAX_SLEEP {
            self.poll_frames(PollScope::Probes);
            if self.is_broken() || self.echo.is_some() || self.state.unread_frames() > unread {
                return Ok(());
            }
            if self.silence().min(started.elapsed()) > YIELD_AFTER {
                std::thread::yield_now();
            }
        }
        let interrupt = self
            .interrupt
            .as_ref()
            .filter(|_| self.state.is_running())
            .map(AsFd::as_fd);
        let timeout = timeout
            .min(MAX_SLEEP)
            .min(self.state.watchdog.heartbeat_interval());
        Ok(self.transport.wait([interrupt, also], timeout)?)
    }

    /// Waits until `find` returns something.
    pub fn wait_until<T>(
        &mut self,
        mut find: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Fault> {
        loop {
            if let Some(value) = find(self) {
                return Ok(value);
            }
            self.poll()?;
            if let Some(value) = find(self) {
                return Ok(value);
            }
            self.wait(None, MAX_SLEEP)?;
        }
    }

    fn wait_for_room(&mut self) -> Result<(), Fault> {
        self.wait_until(|control| {
            (control.transport.can_send() && !control.is_broken()).then_some(())
        })
    }

    pub fn send_frame(&mut self, kind: u8, body: &[u8]) -> Result<(), Fault> {
        self.wait_for_room()?;
        self.transport.send(kind, body).map_err(Fault::symptom)
    }

    pub fn send(&mut self, message: &Message) -> Result<(), Fault> {
        for (kind, body) in protocol::frames(message, self.frame_sizes) {
            self.send_frame(kind, &body)?;
            self.note_progress();
        }
        Ok(())
    }

    /// Sends a frame that holds a running total, unless that would mean waiting for room.
    pub fn offer_total(&mut self, kind: u8, total: u64) -> Result<(), Fault> {
        if self.transport.can_send() {
            self.send_frame(kind, &total.to_le_bytes())?;
        }
        Ok(())
    }

    pub fn receive_frame(&mut self) -> Result<Frame, Fault> {
        self.wait_until(|control| control.state.next_frame())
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

    /// Takes the next message if it has arrived and is this one, and says whether it was.
    pub fn take_if_next(&mut self, wanted: &Message) -> bool {
        self.state.take_if_next(wanted)
    }

    /// The device's removal, if that caused this fault. Flushes and failing calls can come before its event.
    pub fn root_cause(&mut self, fault: Fault) -> Fault {
        self.poll_connection();
        self.state.root_cause(fault)
    }

    /// Tells the other end of this end's failure. If that cannot be done now, it finds out when this end disconnects.
    pub fn report(&mut self, fault: &Fault) {
        if fault.is_from_peer || self.is_broken() {
            return;
        }
        for (kind, body) in protocol::frames(&Message::Failed(fault.clone()), self.frame_sizes) {
            if self.transport.send_urgently(kind, &body).is_err() {
                return;
            }
        }
    }

    /// Waits briefly for the other end to disconnect or to report a failure.
    pub fn wait_for_peer_to_finish(&mut self) {
        let started = Instant::now();
        self.interrupt = None;
        while !self.state.has_peer_fault()
            && started.elapsed() < CLOSE_TIMEOUT
            && self.wait(None, CLOSE_TIMEOUT).is_ok()
        {
            self.keep_alive();
        }
    }

    /// Ends a run that failed before its first message, with the better of the two ends' explanations.
    pub fn abort_setup(&mut self, fault: Fault) -> Error {
        let fault = self.root_cause(fault);
        self.report(&fault);
        let is_settled = fault.is_from_peer && fault.certainty == Certainty::Cause;
        if !is_settled {
            self.wait_for_peer_to_finish();
        }
        self.state.setup_error(fault)
    }
}
