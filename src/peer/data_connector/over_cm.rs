//! Makes a run's credit and data connections with rdma_cm.
//!
//! The client dials the credit connections, and RC's two-way ones, at the server's own port. UD, XRC
//! and tag matching go one way, so there each sending end dials a port that the other opened for this run.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::{ConnectionKey, Connector, DialledQps, create_qp, dialled_by, record_udp_ports};
use crate::connect::{
    DialOutcome, DialRequest, Dialer, MadeConnection, PrivateData, Purpose, Route,
    encode_rejection, listen, udp_port,
};
use crate::engine::{DataQp, Fault, QpRole};
use crate::error::{Error, Result};
use crate::peer::control::{CmEndpoint, Control, ForwardedRequests};
use crate::peer::control_connector::refusal;
use crate::peer::path_check::PathCheck;
use crate::peer::protocol::{Message, Prepared, malformed};
use crate::peer::session::Session;
use crate::rdma::{CmEvent, CmEventKind, CmId, ConnectParams, EventChannel, Qp, QpOwner, QpType};
use crate::trace::{HostInfo, Setup, WarningKind};

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// What an acceptance told the other end. It is kept in case a UD lookup comes again.
#[derive(Clone, Copy)]
struct Acceptance {
    qp_num: u32,
    srq_number: u32,
}

pub struct CmConnector<'a> {
    forwarded: Option<&'a ForwardedRequests>,
    dialled: DialledQps,
    run: u64,
    local: SocketAddr,
    peer: SocketAddr,
    channel: Arc<EventChannel>,
    events: mpsc::Receiver<CmEvent>,
    listener: Option<CmId>,
    /// The connections that the other end has yet to ask for.
    awaited: BTreeSet<ConnectionKey>,
    accepted: HashMap<ConnectionKey, Acceptance>,
    /// The first data connection that this end dialled, and the first that it accepted.
    first_dialled: Option<(Arc<CmId>, Arc<Qp>)>,
    first_accepted: Option<(Arc<CmId>, Arc<Qp>)>,
    /// The UDP source port that each data connection got, if that is known.
    udp_ports: Vec<Option<u16>>,
}

impl<'a> CmConnector<'a> {
    /// Listens for one-way connections, if this end receives on any.
    pub fn new(endpoint: &'a CmEndpoint, session: &Session, run: u64) -> Result<Self> {
        let (Some(local), Some(peer)) = (endpoint.id.local_address(), endpoint.id.peer_address())
        else {
            return Err(Error::failed("the control connection has no IP addresses"));
        };
        let local = with_port(local, 0);
        let plan = &session.context.plan;
        let other_side = session.context.side.other();
        let listener = match QpType::from(plan.transport) {
            _ if !plan.has_unidirectional_qps() || !plan.sends(other_side) => None,
            QpType::Xrc => {
                let id = CmId::xrc_receiver(&endpoint.events, local)?;
                id.listen()?;
                Some(id)
            }
            qp_type => Some(listen(&endpoint.events, qp_type.into(), local)?),
        };
        let awaited = dialled_by(session, other_side).into_iter().collect();
        Ok(Self {
            run,
            local,
            peer,
            channel: endpoint.events.clone(),
            events: endpoint.other_events.take().expect("a run connects once"),
            forwarded: endpoint.forwarded.as_ref(),
            dialled: DialledQps::default(),
            listener,
            awaited,
            accepted: HashMap::new(),
            first_dialled: None,
            first_accepted: None,
            udp_ports: vec![None; plan.connections as usize],
        })
    }

    fn route(&self, key: ConnectionKey, session: &Session, theirs: &Prepared) -> Route {
        let plan = &session.context.plan;
        let mut qp_type = QpType::Rc;
        let mut to = self.peer;
        if key.is_unidirectional(plan) {
            qp_type = plan.transport.into();
            to.set_port(theirs.port.unwrap_or(0));
        }
        let ack_timeout = if key.purpose == Purpose::PathCheck {
            PathCheck::ack_timeout(&session.context.pd)
        } else {
            plan.ack_timeout
        };
        Route {
            qp_type,
            port_space: qp_type.into(),
            from: Some(self.local),
            to,
            tos: plan.tos,
            ack_timeout,
            udp_port: key.udp_port(plan),
        }
    }

    /// Tells a data connection's thread where to send, which for UD and XRC comes with the acceptance.
    fn established(
        &mut self,
        session: &mut Session,
        key: ConnectionKey,
        event: &CmEvent,
    ) -> Result<()> {
        let (Purpose::Data, CmEventKind::Established(peer)) = (key.purpose, &event.kind) else {
            return Ok(());
        };
        let acceptance = PrivateData::decode(&event.private_data)
            .map_err(|_| malformed("an acceptance without cqtrace's private data"))?;
        self.dialled
            .establish(session, key, peer.as_ref(), acceptance.index)
    }

    /// Accepts a request if it is one of this run's, and otherwise rejects it.
    fn answer(
        &mut self,
        id: CmId,
        private_data: Option<PrivateData>,
        session: &mut Session,
    ) -> Result<()> {
        let id = Arc::new(id);
        let context = session.context.clone();
        let plan = &context.plan;
        let key = private_data
            .filter(|data| data.run == self.run)
            .map(|data| ConnectionKey {
                purpose: data.purpose,
                index: data.index,
            });
        let is_repeated_lookup = |key: ConnectionKey| {
            key.purpose == Purpose::Data
                && plan.transport.is_datagram()
                && self.accepted.contains_key(&key)
        };
        let Some(key) = key.filter(|&key| self.awaited.contains(&key) || is_repeated_lookup(key))
        else {
            id.reject(&encode_rejection(&Error::failed(
                "the run has no such connection left to make",
            )));
            return Ok(());
        };
        if self.awaited.remove(&key) {
            let DataQp { qp, srq_number } =
                create_qp(session, key, QpRole::Receives, QpOwner::Cm(id.clone()))
                    .map_err(|error| error.within(key))?;
            self.accepted.insert(
                key,
                Acceptance {
                    qp_num: qp.number(),
                    srq_number,
                },
            );
            if key == ConnectionKey::FIRST_DATA {
                self.first_accepted = Some((id.clone(), qp));
            }
        }
        // An XRC target sends nothing, so the kernel refuses it a timeout.
        if let Some(exponent) = plan.ack_timeout
            && !key.is_unidirectional(plan)
        {
            id.set_ack_timeout(exponent)?;
        }
        let Acceptance { qp_num, srq_number } = self.accepted[&key];
        let private_data = PrivateData {
            purpose: key.purpose,
            run: self.run,
            index: srq_number,
        }
        .encode();
        let params = ConnectParams {
            private_data: &private_data,
            outstanding_reads: key.outstanding_reads(plan),
            qp_num,
        };
        id.accept(params).map_err(|error| error.within(key))
    }
}

impl Connector for CmConnector<'_> {
    fn announce(&self, prepared: &mut Prepared) {
        let address = self.listener.as_ref().and_then(CmId::local_address);
        prepared.port = address.map(|address| address.port());
    }

    fn connect(
        &mut self,
        control: &mut Control,
        session: &mut Session,
        theirs: &Prepared,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Setup, Fault> {
        let forwarded = self.forwarded;
        let mut to_dial = VecDeque::from(dialled_by(session, session.context.side));
        let total = to_dial.len();
        let mut dialer = Dialer::new(&self.channel, session.context.plan.timeout());
        let started = Instant::now();
        loop {
            let first_missing = || {
                self.awaited
                    .first()
                    .copied()
                    .into_iter()
                    .chain(dialer.tags())
                    .chain(to_dial.front().copied())
                    .min()
            };
            control
                .poll()
                .map_err(|fault| noting_missing(fault, first_missing()))?;

            let mut prepared = None;
            let dialled = if let Ok(event) = self.events.try_recv() {
                if let CmEventKind::ConnectRequest(id) = event.kind {
                    self.answer(id, PrivateData::decode(&event.private_data).ok(), session)?;
                    Ok(None)
                } else {
                    dialer.advance(event, |key, id| {
                        prepared = Some(key);
                        let request = dial_request(session, self.run, key, id)?;
                        if key == ConnectionKey::FIRST_DATA {
                            self.first_dialled = Some((id.clone(), request.qp.clone()));
                        }
                        if key.purpose == Purpose::Data {
                            self.udp_ports[key.index as usize] = (id.path())
                                .filter(|path| path.is_routable && path.flow_label != 0)
                                .map(|path| udp_port::port_of_label(path.flow_label));
                        }
                        self.dialled.note_created(key, &request.qp);
                        Ok(request)
                    })
                }
            } else if let Some((id, private_data)) = forwarded.and_then(ForwardedRequests::next) {
                self.answer(id, Some(private_data), session)?;
                Ok(None)
            } else if let Some(&key) = to_dial.front()
                && dialer.has_room()
            {
                to_dial.pop_front();
                dialer
                    .start(key, self.route(key, session, theirs))
                    .map(|()| None)
            } else if dialer.in_flight() == 0 && self.awaited.is_empty() {
                return Ok(dialer.setup(started.elapsed()));
            } else {
                progress(
                    (total - to_dial.len() - dialer.in_flight()) as u64,
                    total as u64,
                );
                control
                    .wait(forwarded.map(AsFd::as_fd), Duration::MAX)
                    .map_err(|fault| noting_missing(fault, first_missing()))?;
                continue;
            };
            control.note_progress();
            match (dialled, prepared) {
                (Ok(None), _) => {}
                (Ok(Some(DialOutcome::Established { tag, event })), _) => {
                    self.established(session, tag, &event)?
                }
                (Ok(Some(DialOutcome::Refused { tag, event })), _) => {
                    return Err(Fault::symptom(
                        refusal(&self.route(tag, session, theirs), &event).within(tag),
                    ));
                }
                (Err(error), Some(key)) => return Err(error.within(key).into()),
                (Err(error), None) => return Err(error.into()),
            }
        }
    }

    fn dialled(&self) -> &DialledQps {
        &self.dialled
    }

    fn describe_in(&self, end: &mut HostInfo, session: &Session) -> Vec<WarningKind> {
        let Some((id, qp)) = self.first_dialled.as_ref().or(self.first_accepted.as_ref()) else {
            return Vec::new();
        };
        record_udp_ports(end, session, self.udp_ports.iter().copied());
        let connection = MadeConnection {
            id,
            qp,
            is_dialled: self.first_dialled.is_some(),
        };
        connection.describe_in(end, session.context.pd.device(), &session.context.plan)
    }

    /// If the answer to a UD lookup is lost the lookup comes again, so those are answered meanwhile.
    fn wait_for(
        &mut self,
        message: &Message,
        control: &mut Control,
        session: &mut Session,
    ) -> Result<(), Fault> {
        control.wait_until(|control| {
            while !control.take_if_next(message) {
                let event = self.events.try_recv().ok()?;
                if let CmEventKind::ConnectRequest(id) = event.kind
                    && let Err(error) =
                        self.answer(id, PrivateData::decode(&event.private_data).ok(), session)
                {
                    return Some(Err(error.into()));
                }
            }
            Some(Ok(()))
        })?
    }
}

/// Adds which connection was missing to a fault that does not say so itself.
fn noting_missing(fault: Fault, missing: Option<ConnectionKey>) -> Fault {
    match missing {
        Some(key) if !fault.is_from_peer => {
            fault.map(|error| error.noting(format_args!("{key} was not made yet")))
        }
        _ => fault,
    }
}

fn dial_request(
    session: &mut Session,
    run: u64,
    key: ConnectionKey,
    id: &Arc<CmId>,
) -> Result<DialRequest> {
    Ok(DialRequest {
        qp: create_qp(session, key, QpRole::Sends, QpOwner::Cm(id.clone()))?.qp,
        private_data: PrivateData {
            purpose: key.purpose,
            run,
            index: key.index,
        }
        .encode(),
        outstanding_reads: key.outstanding_reads(&session.context.plan),
    })
}
