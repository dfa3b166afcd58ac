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
use super::control_connector::refusal;
use super::path_check::PathCheck;
use super::protocol::{Prepared, malformed};
use super::session::Session;
use crate::connect::{Dialer, Route, Step};
use crate::connect::{PrivateData, Purpose, encode_rejection};
use crate::engine::{Fault, Role};
use crate::error::{Error, Result};
use crate::os::Notifier;
use crate::plan::{Plan, Side, Transport};
use crate::rdma::{CmEvent, CmEventKind, CmId, ConnectParams, Qp, Service};
use crate::trace::Setup;

/// Requests beyond a listener's backlog are dropped, and retried only seconds later.
const MAX_IN_FLIGHT: usize = 32;

/// Requests that the server's listener has passed on to this run.
pub struct ForwardedRequests {
    pub requests: mpsc::Receiver<(CmId, PrivateData)>,
    pub notifier: Notifier,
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
type ConnectionKey = (Purpose, u32);

pub struct DataConnector {
    run: u64,
    listener: Option<CmId>,
    /// Requests yet to come, and those answered with their QP's and SRQ's numbers.
    expected: HashMap<ConnectionKey, Option<(u32, u32)>>,
    unanswered: usize,
}

impl DataConnector {
    /// Listens for one-way connections, if this end receives on any.
    pub fn new(control: &Control, session: &Session, run: u64) -> Result<Self> {
        let context = &session.context;
        let (plan, local) = (&context.plan, with_port(addresses(control)?.0, 0));
        let listens = plan.has_unidirectional_qps() && plan.sends(context.side.other());
        let listen = || match service(plan) {
            Service::Xrc => {
                CmId::xrc(&control.events, local, None).and_then(|id| id.listen().map(|()| id))
            }
            service => {
                CmId::new(&control.events, service).and_then(|id| id.listen_on(local).map(|()| id))
            }
        };
        let expected: HashMap<_, _> = dialled_by(session, context.side.other())
            .map(|key| (key, None))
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
            sinks: session.workers.iter().map(|worker| worker.sink()).collect(),
            port: self
                .listener
                .as_ref()
                .and_then(CmId::local_address)
                .map(|address| address.port()),
            record_bytes: session.max_record_bytes,
            path_check: session
                .path_check
                .as_ref()
                .filter(|_| session.context.side == Side::Server)
                .map(PathCheck::remote),
        }
    }

    /// Dials and answers until this end has all of its connections. `made` is told how many it has dialled.
    pub fn connect(
        &mut self,
        control: &mut Control,
        session: &mut Session,
        theirs: &Prepared,
        forwarded: Option<&ForwardedRequests>,
        mut made: impl FnMut(u64, u64),
    ) -> Result<Setup, Fault> {
        let (context, (local, peer)) = (session.context.clone(), addresses(control)?);
        let plan = &context.plan;
        if theirs.sinks.len() != session.workers.len() {
            return Err(malformed("it has another number of threads").into());
        }
        session
            .workers
            .iter_mut()
            .zip(&theirs.sinks)
            .for_each(|(worker, &sink)| worker.target = sink);
        let route = |purpose| {
            let has_unidirectional_qps = purpose == Purpose::Data && plan.has_unidirectional_qps();
            Route {
                service: if has_unidirectional_qps {
                    service(plan)
                } else {
                    Service::Rc
                },
                from: Some(with_port(local, 0)),
                to: if has_unidirectional_qps {
                    with_port(peer, theirs.port.unwrap_or(0))
                } else {
                    peer
                },
                tos: plan.tos,
                ack_timeout: if purpose == Purpose::PathCheck {
                    PathCheck::ack_timeout(&context.pd)
                } else {
                    plan.ack_timeout
                },
            }
        };

        let mut to_dial: VecDeque<ConnectionKey> = dialled_by(session, context.side).collect();
        let (mut dialer, started, total) = (
            Dialer::new(&control.events, plan.timeout()),
            Instant::now(),
            to_dial.len(),
        );
        loop {
            let awaited = || {
                self.awaited()
                    .chain(dialer.tags())
                    .chain(to_dial.iter().copied())
            };
            control
                .pump()
                .map_err(|fault| while_awaiting(fault, awaited()))?;
            let event = control.cm_events.as_mut().and_then(VecDeque::pop_front);
            let mut step = if let Some(event) = event {
                self.take_event(event, &mut dialer, session)?
            } else if let Some((id, greeting)) = forwarded.and_then(ForwardedRequests::next) {
                self.answer(id, Ok(greeting), session)
                    .map(|()| Step::Wait)?
            } else if let Some(&key) = to_dial
                .front()
                .filter(|_| dialer.in_flight() < MAX_IN_FLIGHT)
            {
                to_dial.pop_front();
                dialer.start(key, route(key.0))?
            } else if dialer.in_flight() + self.unanswered == 0 {
                break;
            } else {
                made(
                    (total - to_dial.len() - dialer.in_flight()) as u64,
                    total as u64,
                );
                let waiting = control.wait(forwarded.map(AsFd::as_fd), Duration::MAX);
                waiting.map_err(|fault| while_awaiting(fault, awaited()))?;
                continue;
            };
            control.watchdog.note_progress();
            if let Step::Prepare(key @ (purpose, index), id) = step {
                let (qp, _) = attach(session, key, Role::Sends, &id)?;
                let greeting = PrivateData {
                    purpose,
                    run: self.run,
                    index,
                }
                .encode();
                step = dialer
                    .connect(&qp, params(plan, purpose, &greeting))
                    .map_err(|error| error.within(name(key)))?;
            }
            match step {
                Step::Established((Purpose::Data, connection), _, event) => {
                    let answer = PrivateData::decode(&event.private_data)
                        .map_err(|_| malformed("an acceptance without a greeting"))?;
                    let peer = if let CmEventKind::Established(peer) = &event.kind {
                        peer.as_ref()
                    } else {
                        None
                    };
                    let (worker, index) = place(plan, connection);
                    session.workers[worker].established(index, peer, answer.index)?;
                }
                Step::Wait | Step::Prepare(..) | Step::Established(..) => {}
                Step::Refused(key, event) => {
                    return Err(Fault::symptom(
                        refusal(&route(key.0), &event).within(name(key)),
                    ));
                }
            }
        }
        Ok(dialer.setup(started.elapsed()))
    }

    /// The connections that the other end has yet to ask for.
    fn awaited(&self) -> impl Iterator<Item = ConnectionKey> {
        self.expected
            .iter()
            .filter(|(_, answer)| answer.is_none())
            .map(|(&key, _)| key)
    }

    fn take_event(
        &mut self,
        event: CmEvent,
        dialer: &mut Dialer<ConnectionKey>,
        session: &mut Session,
    ) -> Result<Step<ConnectionKey>> {
        let CmEventKind::ConnectRequest(id) = event.kind else {
            return dialer.advance(event);
        };
        self.answer(
            id,
            PrivateData::decode(&event.private_data).map_err(drop),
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
        greeting: Result<PrivateData, ()>,
        session: &mut Session,
    ) -> Result<()> {
        let (id, context) = (Arc::new(id), session.context.clone());
        let key = greeting
            .ok()
            .filter(|greeting| greeting.run == self.run)
            .map(|greeting| (greeting.purpose, greeting.index));
        let (key, (qp_num, srq_number)) =
            match key.and_then(|key| Some((key, *self.expected.get(&key)?))) {
                Some((key, None)) => {
                    let (qp, srq_number) = attach(session, key, Role::Receives, &id)?;
                    let numbers = (qp.number(), srq_number);
                    self.expected.insert(key, Some(numbers));
                    self.unanswered -= 1;
                    (key, numbers)
                }
                Some((key @ (Purpose::Data, _), Some(numbers)))
                    if context.plan.transport == Transport::Ud =>
                {
                    (key, numbers)
                }
                _ => {
                    id.reject(&encode_rejection(&Error::failed(
                        "the run has no such connection left to make",
                    )));
                    return Ok(());
                }
            };
        // An XRC target sends nothing, so the kernel refuses it a timeout.
        if let Some(exponent) = context
            .plan
            .ack_timeout
            .filter(|_| key.0 != Purpose::Data || !context.plan.has_unidirectional_qps())
        {
            id.set_ack_timeout(exponent)?;
        }
        let greeting = PrivateData {
            purpose: key.0,
            run: self.run,
            index: srq_number,
        }
        .encode();
        id.accept(ConnectParams {
            qp_num,
            ..params(&context.plan, key.0, &greeting)
        })
        .map_err(|error| error.within(name(key)))
    }
}

impl ForwardedRequests {
    fn next(&self) -> Option<(CmId, PrivateData)> {
        self.notifier.clear();
        self.requests.try_recv().ok()
    }
}

impl AsFd for ForwardedRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

fn dialled_by(session: &Session, side: Side) -> impl Iterator<Item = ConnectionKey> + use<> {
    let plan = &session.context.plan;
    let credits = if side == Side::Client {
        plan.threads
    } else {
        0
    };
    let data = if side == Side::Client || (plan.has_unidirectional_qps() && plan.sends(side)) {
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

fn name((purpose, index): ConnectionKey) -> String {
    match purpose {
        Purpose::Control => "the control connection".to_owned(),
        Purpose::Credits => format!("thread {index}'s credit connection"),
        Purpose::Data => format!("connection {index}"),
        Purpose::PathCheck => "the connection that checks the path".to_owned(),
    }
}

/// Adds which connection was missing to a fault that does not say so itself.
fn while_awaiting(fault: Fault, awaited: impl Iterator<Item = ConnectionKey>) -> Fault {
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
    key @ (purpose, index): ConnectionKey,
    one_way: Role,
    id: &Arc<CmId>,
) -> Result<(Arc<Qp>, u32)> {
    let attached = if purpose == Purpose::Data {
        let (worker, index) = place(&session.context.plan, index);
        let role = if session.context.plan.has_unidirectional_qps() {
            one_way
        } else {
            Role::Both
        };
        session.workers[worker].attach(index, role, id)
    } else if let (Purpose::PathCheck, Some(check)) = (purpose, &mut session.path_check) {
        check.attach(id).map(|qp| (qp, 0))
    } else {
        session.workers[index as usize]
            .attach_link(id)
            .map(|qp| (qp, 0))
    };
    attached.map_err(|error| error.within(name(key)))
}

/// Sends or awaits every two-way connection's hello. The client waits for the server's word first:
/// Soft-iWARP overlooks a message that arrives while it is still accepting, until another follows.
pub fn exchange_first_messages(control: &mut Control, session: &mut Session) -> Result<(), Fault> {
    if session.context.side == Side::Client {
        session
            .workers
            .iter_mut()
            .try_for_each(|worker| worker.send_hellos())?;
    }
    let mut fewest = usize::MAX;
    loop {
        let left = session
            .workers
            .iter_mut()
            .map(|worker| worker.hellos_left())
            .sum::<Result<usize, Fault>>()?;
        if left == 0 {
            return Ok(());
        }
        if left < std::mem::replace(&mut fewest, left) {
            control.watchdog.note_progress();
        }
        control.pump()?;
        control.wait(None, Duration::from_micros(200))?;
    }
}
