//! Makes a run's credit and data connections.
//!
//! The client dials the credit connections, and RC's two-way ones, at the server's own port. UD, XRC
//! and tag matching go one way, so there each sending end dials a port that the other opened for this run.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::control::Control;
use super::dial::{Dialer, Route, Step};
use super::greeting::{Greeting, Purpose, encode_rejection};
use super::path_check::PathCheck;
use super::protocol::{Prepared, malformed};
use super::reach::refusal;
use super::session::Session;
use crate::engine::{Bell, Fault, Role};
use crate::error::{Error, Result};
use crate::plan::{Plan, Side, Transport};
use crate::rdma::{CmEvent, CmEventKind, CmId, ConnectParams, Qp, Service};
use crate::trace::Setup;

/// Requests beyond a listener's backlog are dropped, and retried only seconds later.
const MOST_IN_FLIGHT: usize = 32;

/// Requests that the server's listener has passed on to this run.
pub struct Referrals {
    pub requests: mpsc::Receiver<(CmId, Greeting)>,
    pub bell: Bell,
}

fn service(plan: &Plan) -> Service {
    match plan.transport {
        Transport::Rc => Service::Rc,
        Transport::Ud => Service::Ud,
        Transport::Xrc => Service::Xrc,
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn addresses(control: &Control) -> Result<(SocketAddr, SocketAddr)> {
    let both = control
        .id()
        .local_address()
        .zip(control.id().peer_address());
    both.ok_or_else(|| Error::failed("the control connection has no IP addresses"))
}

/// A connection's purpose and index.
type Ticket = (Purpose, u32);

pub struct Wiring {
    run: u64,
    listener: Option<CmId>,
    /// Requests yet to come, and those answered with their QP's and SRQ's numbers.
    expected: HashMap<Ticket, Option<(u32, u32)>>,
    unanswered: usize,
}

impl Wiring {
    /// Listens for one-way connections, if this end receives on any.
    pub fn new(control: &Control, session: &Session, run: u64) -> Result<Self> {
        let bench = &session.bench;
        let (plan, local) = (&bench.plan, with_port(addresses(control)?.0, 0));
        let listens = plan.is_one_way() && plan.sends(bench.side.other());
        let listen = || match service(plan) {
            Service::Xrc => {
                CmId::xrc(&control.events, local, None).and_then(|id| id.listen().map(|()| id))
            }
            service => {
                CmId::new(&control.events, service).and_then(|id| id.listen_on(local).map(|()| id))
            }
        };
        let expected: HashMap<_, _> = dialled_by(session, bench.side.other())
            .map(|ticket| (ticket, None))
            .collect();
        Ok(Self {
            run,
            listener: listens.then(listen).transpose()?,
            unanswered: expected.len(),
            expected,
        })
    }

    pub fn announce(&self, session: &Session) -> Prepared {
        Prepared {
            sinks: session.lanes.iter().map(|lane| lane.sink()).collect(),
            port: self
                .listener
                .as_ref()
                .and_then(CmId::local_address)
                .map(|address| address.port()),
            record_bytes: session.max_record_bytes,
            path_check: session
                .path_check
                .as_ref()
                .filter(|_| session.bench.side == Side::Server)
                .map(PathCheck::remote),
        }
    }

    /// Dials and answers until this end has all of its connections. `made` is told how many it has dialled.
    pub fn connect(
        &mut self,
        control: &mut Control,
        session: &mut Session,
        theirs: &Prepared,
        referrals: Option<&Referrals>,
        mut made: impl FnMut(u64, u64),
    ) -> Result<Setup, Fault> {
        let (bench, (local, peer)) = (session.bench.clone(), addresses(control)?);
        let plan = &bench.plan;
        if theirs.sinks.len() != session.lanes.len() {
            return Err(malformed("it has another number of threads").into());
        }
        session
            .lanes
            .iter_mut()
            .zip(&theirs.sinks)
            .for_each(|(lane, &sink)| lane.target = sink);
        let route = |purpose| {
            let is_one_way = purpose == Purpose::Data && plan.is_one_way();
            Route {
                service: if is_one_way {
                    service(plan)
                } else {
                    Service::Rc
                },
                from: Some(with_port(local, 0)),
                to: if is_one_way {
                    with_port(peer, theirs.port.unwrap_or(0))
                } else {
                    peer
                },
                tos: plan.tos,
                ack_timeout: if purpose == Purpose::PathCheck {
                    PathCheck::ack_timeout(&bench.pd)
                } else {
                    plan.ack_timeout
                },
            }
        };

        let mut to_dial: VecDeque<Ticket> = dialled_by(session, bench.side).collect();
        let (mut dialer, started, total) = (
            Dialer::new(&control.events, plan.timeout()),
            Instant::now(),
            to_dial.len(),
        );
        loop {
            let awaited = || {
                self.awaited()
                    .chain(dialer.tickets())
                    .chain(to_dial.iter().copied())
            };
            control
                .pump()
                .map_err(|fault| while_awaiting(fault, awaited()))?;
            let event = control.cm_events.as_mut().and_then(VecDeque::pop_front);
            let mut step = if let Some(event) = event {
                self.take_event(event, &mut dialer, session)?
            } else if let Some((id, greeting)) = referrals.and_then(Referrals::next) {
                self.answer(id, Ok(greeting), session)
                    .map(|()| Step::Wait)?
            } else if let Some(&ticket) = to_dial
                .front()
                .filter(|_| dialer.in_flight() < MOST_IN_FLIGHT)
            {
                to_dial.pop_front();
                dialer.start(ticket, route(ticket.0))?
            } else if dialer.in_flight() + self.unanswered == 0 {
                break;
            } else {
                made(
                    (total - to_dial.len() - dialer.in_flight()) as u64,
                    total as u64,
                );
                let waiting = control.wait(referrals.map(AsFd::as_fd), Duration::MAX);
                waiting.map_err(|fault| while_awaiting(fault, awaited()))?;
                continue;
            };
            control.pulse.moved();
            if let Step::Prepare(ticket @ (purpose, index), id) = step {
                let (qp, _) = attach(session, ticket, Role::Sends, &id)?;
                let greeting = Greeting {
                    purpose,
                    run: self.run,
                    index,
                }
                .encode();
                step = dialer
                    .connect(&qp, params(plan, purpose, &greeting))
                    .map_err(|error| error.within(name(ticket)))?;
            }
            match step {
                Step::Established((Purpose::Data, connection), _, event) => {
                    let answer = Greeting::decode(&event.private_data)
                        .map_err(|_| malformed("an acceptance without a greeting"))?;
                    let peer = if let CmEventKind::Established(peer) = &event.kind {
                        peer.as_ref()
                    } else {
                        None
                    };
                    let (lane, index) = place(plan, connection);
                    session.lanes[lane].established(index, peer, answer.index)?;
                }
                Step::Wait | Step::Prepare(..) | Step::Established(..) => {}
                Step::Refused(ticket, event) => {
                    return Err(Fault::symptom(
                        refusal(&route(ticket.0), &event).within(name(ticket)),
                    ));
                }
            }
        }
        Ok(dialer.setup(started.elapsed()))
    }

    /// The connections that the other end has yet to ask for.
    fn awaited(&self) -> impl Iterator<Item = Ticket> {
        self.expected
            .iter()
            .filter(|(_, answer)| answer.is_none())
            .map(|(&ticket, _)| ticket)
    }

    fn take_event(
        &mut self,
        event: CmEvent,
        dialer: &mut Dialer<Ticket>,
        session: &mut Session,
    ) -> Result<Step<Ticket>> {
        let CmEventKind::ConnectRequest(id) = event.kind else {
            return dialer.advance(event);
        };
        self.answer(
            id,
            Greeting::decode(&event.private_data).map_err(drop),
            session,
        )
        .map(|()| Step::Wait)
    }

    /// Waits for `arrived`. If the answer to a UD lookup is lost the lookup comes again, so those are answered meanwhile.
    pub fn answer_repeats_until(
        &mut self,
        control: &mut Control,
        session: &mut Session,
        mut arrived: impl FnMut(&mut Control) -> bool,
    ) -> Result<(), Fault> {
        let mut nobody = Dialer::new(&control.events, Duration::ZERO);
        let mut next = |control: &mut Control| {
            if arrived(control) {
                Some(None)
            } else {
                control.cm_events.as_mut()?.pop_front().map(Some)
            }
        };
        while let Some(event) = control.wait_until(&mut next)? {
            drop(self.take_event(event, &mut nobody, session)?);
        }
        (control.cm_events, self.listener) = (None, None);
        Ok(())
    }

    fn answer(
        &mut self,
        id: CmId,
        greeting: Result<Greeting, ()>,
        session: &mut Session,
    ) -> Result<()> {
        let (id, bench) = (Arc::new(id), session.bench.clone());
        let ticket = greeting
            .ok()
            .filter(|greeting| greeting.run == self.run)
            .map(|greeting| (greeting.purpose, greeting.index));
        let (ticket, (qp_num, srq_number)) =
            match ticket.and_then(|ticket| Some((ticket, *self.expected.get(&ticket)?))) {
                Some((ticket, None)) => {
                    let (qp, srq_number) = attach(session, ticket, Role::Receives, &id)?;
                    let numbers = (qp.number(), srq_number);
                    self.expected.insert(ticket, Some(numbers));
                    self.unanswered -= 1;
                    (ticket, numbers)
                }
                Some((ticket @ (Purpose::Data, _), Some(numbers)))
                    if bench.plan.transport == Transport::Ud =>
                {
                    (ticket, numbers)
                }
                _ => {
                    id.reject(&encode_rejection(&Error::failed(
                        "the run has no such connection left to make",
                    )));
                    return Ok(());
                }
            };
        // An XRC target sends nothing, so the kernel refuses it a timeout.
        if let Some(exponent) = bench
            .plan
            .ack_timeout
            .filter(|_| ticket.0 != Purpose::Data || !bench.plan.is_one_way())
        {
            id.set_ack_timeout(exponent)?;
        }
        let greeting = Greeting {
            purpose: ticket.0,
            run: self.run,
            index: srq_number,
        }
        .encode();
        id.accept(ConnectParams {
            qp_num,
            ..params(&bench.plan, ticket.0, &greeting)
        })
        .map_err(|error| error.within(name(ticket)))
    }
}

impl Referrals {
    fn next(&self) -> Option<(CmId, Greeting)> {
        self.bell.silence();
        self.requests.try_recv().ok()
    }
}

impl AsFd for Referrals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

fn dialled_by(session: &Session, side: Side) -> impl Iterator<Item = Ticket> + use<> {
    let plan = &session.bench.plan;
    let credits = if side == Side::Client {
        plan.threads
    } else {
        0
    };
    let data = if side == Side::Client || (plan.is_one_way() && plan.sends(side)) {
        plan.connections
    } else {
        0
    };
    let path_check =
        (side == Side::Client && session.path_check.is_some()).then_some((Purpose::PathCheck, 0));
    (0..credits)
        .map(|thread| (Purpose::Credits, thread))
        .chain((0..data).map(|connection| (Purpose::Data, connection)))
        .chain(path_check)
}

fn name((purpose, index): Ticket) -> String {
    match purpose {
        Purpose::Control => "the control connection".to_owned(),
        Purpose::Credits => format!("thread {index}'s credit connection"),
        Purpose::Data => format!("connection {index}"),
        Purpose::PathCheck => "the connection that checks the path".to_owned(),
    }
}

/// Adds which connection was missing to a fault that does not say so itself.
fn while_awaiting(fault: Fault, awaited: impl Iterator<Item = Ticket>) -> Fault {
    match awaited
        .min_by_key(|&(purpose, index)| (purpose as u8, index))
        .filter(|_| !fault.is_the_peers)
    {
        Some(first) => {
            fault.map(|error| error.noting(format_args!("{} was not made yet", name(first))))
        }
        None => fault,
    }
}

/// A connection's lane, and its index there.
fn place(plan: &Plan, connection: u32) -> (usize, usize) {
    (
        (connection % plan.threads) as usize,
        (connection / plan.threads) as usize,
    )
}

fn params<'a>(plan: &Plan, purpose: Purpose, greeting: &'a [u8]) -> ConnectParams<'a> {
    let reads = if purpose == Purpose::PathCheck {
        1
    } else {
        plan.outstanding_reads.unwrap_or(0)
    };
    ConnectParams {
        private_data: greeting,
        serves_reads: reads,
        issues_reads: reads,
        qp_num: 0,
    }
}

/// Gives the id its queue pair. For an XRC receiver, says its SRQ's number.
fn attach(
    session: &mut Session,
    ticket @ (purpose, index): Ticket,
    one_way: Role,
    id: &Arc<CmId>,
) -> Result<(Arc<Qp>, u32)> {
    let attached = if purpose == Purpose::Data {
        let (lane, index) = place(&session.bench.plan, index);
        let role = if session.bench.plan.is_one_way() {
            one_way
        } else {
            Role::Both
        };
        session.lanes[lane].attach(index, role, id)
    } else if let (Purpose::PathCheck, Some(check)) = (purpose, &mut session.path_check) {
        check.attach(id).map(|qp| (qp, 0))
    } else {
        session.lanes[index as usize]
            .attach_link(id)
            .map(|qp| (qp, 0))
    };
    attached.map_err(|error| error.within(name(ticket)))
}

/// Sends or awaits every two-way connection's hello. The client waits for the server's word first:
/// Soft-iWARP overlooks a message that arrives while it is still accepting, until another follows.
pub fn greet(control: &mut Control, session: &mut Session) -> Result<(), Fault> {
    if session.bench.side == Side::Client {
        session
            .lanes
            .iter_mut()
            .try_for_each(|lane| lane.send_hellos())?;
    }
    let mut fewest = usize::MAX;
    loop {
        let left = session
            .lanes
            .iter_mut()
            .map(|lane| lane.hellos_left())
            .sum::<Result<usize, Fault>>()?;
        if left == 0 {
            return Ok(());
        }
        if left < std::mem::replace(&mut fewest, left) {
            control.pulse.moved();
        }
        control.pump()?;
        control.wait(None, Duration::from_micros(200))?;
    }
}
