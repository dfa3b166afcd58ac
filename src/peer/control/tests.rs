//! Both ends of the control connection, with simulated time and no RDMA.

use std::os::fd::BorrowedFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::Control;
use super::state::{ControlState, Deadline};
use super::transport::{ControlTransport, PollScope, TransportFailure};
use crate::engine::Fault;
use crate::error::{Error, ErrorKind, Result};
use crate::peer::protocol::{self, Frame, FrameSizes, Message, kind};
use crate::plan::Side;

const TIMEOUT: Duration = Duration::from_secs(10);
const STEP_MS: u64 = 100;

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Working,
    Idle,
    Frozen,
}
use Behaviour::{Frozen, Idle, Working};

struct TwoEnds {
    client: ControlState,
    server: ControlState,
    started: Instant,
    now: Instant,
}

/// Which end gave up, at which millisecond, and its message.
type Ending = (Side, u128, String);

fn deliver(message: &Message, to: &mut ControlState, now: Instant) {
    for (kind, body) in protocol::frames(message, FrameSizes::ON_ETHERNET) {
        to.receive(&[&[kind], &body[..]].concat(), now).unwrap();
    }
}

impl TwoEnds {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            client: ControlState::new(Side::Client, "b".to_owned(), TIMEOUT, now),
            server: ControlState::new(Side::Server, "a".to_owned(), TIMEOUT, now),
            started: now,
            now,
        }
    }

    /// Runs both ends for this many seconds, or until one gives up.
    fn run(&mut self, seconds: u64, client: Behaviour, server: Behaviour) -> Option<Ending> {
        for _ in 0..seconds * 1000 / STEP_MS {
            self.now += Duration::from_millis(STEP_MS);
            let now = self.now;
            for (side, behaviour) in [(Side::Client, client), (Side::Server, server)] {
                let (own, other) = match side {
                    Side::Client => (&mut self.client, &mut self.server),
                    Side::Server => (&mut self.server, &mut self.client),
                };
                match behaviour {
                    Frozen => continue,
                    Working => own.watchdog.note_progress(now),
                    Idle => {}
                }
                own.check_peer(now);
                if let Err(fault) = own.check(None, now) {
                    return Some((
                        side,
                        (now - self.started).as_millis(),
                        fault.error.message().to_owned(),
                    ));
                }
                if let Some(progress) = own.watchdog.next_heartbeat(now) {
                    other
                        .receive(
                            &[&[kind::HEARTBEAT], &progress.to_le_bytes()[..]].concat(),
                            now,
                        )
                        .unwrap();
                }
            }
        }
        None
    }
}

fn ending(side: Side, milliseconds: u128, message: &str) -> Option<Ending> {
    Some((side, milliseconds, message.to_owned()))
}

#[test]
fn progress_at_either_end_keeps_both_going() {
    let mut ends = TwoEnds::new();
    assert_eq!(ends.run(3600, Working, Idle), None);
    assert_eq!(ends.run(3600, Idle, Working), None);
}

#[test]
fn a_frozen_end_is_named_after_the_timeout() {
    assert_eq!(
        TwoEnds::new().run(60, Working, Frozen),
        ending(
            Side::Client,
            10_100,
            "the server (b) has been silent for 10s"
        )
    );
    assert_eq!(
        TwoEnds::new().run(60, Frozen, Idle),
        ending(
            Side::Server,
            10_100,
            "the client (a) has been silent for 10s"
        )
    );
}

#[test]
fn a_stall_is_blamed_on_the_other_end_only_if_that_was_silent_for_most_of_it() {
    let after_idling = |seconds| {
        let mut ends = TwoEnds::new();
        assert_eq!(ends.run(seconds, Idle, Idle), None);
        ends.run(60, Idle, Frozen)
    };
    assert_eq!(
        after_idling(2),
        ending(
            Side::Client,
            10_100,
            "the server (b) has been silent for 10s"
        )
    );
    assert_eq!(
        after_idling(3),
        ending(
            Side::Client,
            10_100,
            "neither end has made progress for 10s"
        )
    );
}

#[test]
fn a_pause_of_both_ends_is_blamed_on_neither_and_the_timeout_then_still_holds() {
    let mut ends = TwoEnds::new();
    assert_eq!(ends.run(1, Working, Working), None);
    assert_eq!(ends.run(60, Frozen, Frozen), None);
    assert_eq!(
        ends.run(60, Working, Frozen),
        ending(
            Side::Client,
            71_200,
            "the server (b) has been silent for 10s"
        )
    );
}

#[test]
fn after_the_deadline_records_can_be_fetched_for_as_long_as_that_makes_progress() {
    let mut ends = TwoEnds::new();
    ends.server.deadline = Some(Deadline {
        at: ends.now + Duration::from_secs(5),
        error: Error::failed("too long"),
    });
    assert_eq!(
        ends.run(60, Working, Working),
        ending(Side::Server, 5100, "too long")
    );
    ends.server.start_handing_over(ends.now);
    assert_eq!(ends.run(100, Idle, Working), None);
    assert_eq!(
        ends.run(60, Working, Idle),
        ending(Side::Server, 115_200, "too long")
    );
}

#[test]
fn ctrl_c_stops_the_run_but_not_the_handing_over_of_records() {
    let TwoEnds {
        mut client, now, ..
    } = TwoEnds::new();
    let stop = || Some(Error::new(ErrorKind::Interrupted, "stopped"));
    assert_eq!(
        client.check(stop(), now).unwrap_err().error.kind(),
        ErrorKind::Interrupted
    );
    client.start_handing_over(now);
    assert_eq!(client.check(stop(), now), Ok(()));
    assert_eq!(client.watchdog.timeout, crate::os::STOP_TIMEOUT);
}

#[test]
fn what_came_before_a_disconnection_is_read_first_and_the_peers_reason_is_shown() {
    let TwoEnds {
        mut client, now, ..
    } = TwoEnds::new();
    client.start_handing_over(now);
    deliver(&Message::Done, &mut client, now);
    deliver(
        &Message::Failed(Error::failed("disk full").into()),
        &mut client,
        now,
    );
    client.note_failure(TransportFailure::Disconnected);
    assert_eq!(client.check(None, now), Ok(()));
    assert_eq!(client.next_frame(), Some(Frame::Message(Message::Done)));
    assert_eq!(
        client.check(None, now).unwrap_err().error.message(),
        "on the server (b): disk full"
    );
    assert_eq!(
        client.check(None, now).unwrap_err().error.message(),
        "the server (b) disconnected"
    );
}

#[test]
fn the_surer_of_two_faults_is_shown_and_a_removed_device_explains_any() {
    let shown = |own: Fault, theirs: Fault| {
        let TwoEnds {
            mut client, now, ..
        } = TwoEnds::new();
        deliver(&Message::Failed(theirs), &mut client, now);
        client.setup_error(own).message().to_owned()
    };
    let cause = |text: &str| Fault::from(Error::failed(text));
    let symptom = |text: &str| Fault::symptom(Error::failed(text));
    assert_eq!(
        shown(symptom("ours"), cause("theirs")),
        "on the server (b): theirs"
    );
    assert_eq!(shown(cause("ours"), cause("theirs")), "ours");
    assert_eq!(shown(cause("ours"), symptom("theirs")), "ours");

    let mut client = TwoEnds::new().client;
    client.note_failure(TransportFailure::Disconnected);
    client.note_failure(TransportFailure::DeviceRemoved);
    assert_eq!(
        client.root_cause(cause("ours")).error,
        crate::rdma::device_removed("the client's")
    );
}

struct MemoryTransport {
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: mpsc::Receiver<Vec<u8>>,
}

impl ControlTransport for MemoryTransport {
    fn can_send(&self) -> bool {
        true
    }

    fn send(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.outgoing
            .send([&[kind], body].concat())
            .map_err(|_| Error::failed("closed"))
    }

    fn send_urgently(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.send(kind, body)
    }

    fn poll_frames(
        &mut self,
        _: PollScope,
        receive: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), TransportFailure> {
        loop {
            match self.incoming.try_recv() {
                Ok(frame) => receive(&frame)?,
                Err(mpsc::TryRecvError::Empty) => return Ok(()),
                Err(mpsc::TryRecvError::Disconnected) => {
                    return Err(TransportFailure::Disconnected);
                }
            }
        }
    }

    fn poll_connection(&mut self) -> Result<(), TransportFailure> {
        Ok(())
    }

    fn wait(&mut self, _: [Option<BorrowedFd>; 2], _: Duration) -> Result<()> {
        panic!("everything that the test waits for has already been sent")
    }
}

#[test]
fn messages_failures_and_disconnections_cross_a_transport_that_is_not_rdma() {
    let (to_server, from_client) = mpsc::channel();
    let (to_client, from_server) = mpsc::channel();
    let control = |side, peer: &str, outgoing, incoming| {
        Control::new(
            side,
            Box::new(MemoryTransport { outgoing, incoming }),
            peer.to_owned(),
            FrameSizes::ON_ETHERNET,
            Duration::from_secs(3600),
        )
    };
    let mut client = control(Side::Client, "b", to_server, from_server);
    let mut server = control(Side::Server, "a", to_client, from_client);

    let long = Message::Bye(Some(Error::failed("x".repeat(5000))));
    client.send(&long).unwrap();
    assert_eq!(server.receive(), Ok(long));
    server.report(&Error::failed("disk full").into());
    assert_eq!(
        client.receive().unwrap_err().error.message(),
        "on the server (b): disk full"
    );
    drop(server);
    assert_eq!(
        client.receive().unwrap_err().error.message(),
        "the server (b) disconnected"
    );
}
