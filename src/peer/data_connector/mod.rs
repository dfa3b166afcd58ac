//! Makes a run's credit and data connections, with rdma_cm or by hand.

mod by_hand;
mod over_cm;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use self::by_hand::HandConnector;
use self::over_cm::CmConnector;
use super::control::{Control, Endpoint, Way};
use super::path_check::PathCheck;
use super::protocol::{Message, Prepared, malformed};
use super::session::Session;
use crate::connect::{Purpose, udp_port};
use crate::engine::{DataQp, Fault, QpRole, WorkerSetup};
use crate::error::Result;
use crate::plan::{LinkLayer, Plan, Side};
use crate::rdma::{DatagramPeer, Qp, QpNumbers, QpOwner};
use crate::trace::{HostInfo, Setup, WarningKind};

/// One way of connecting QPs.
pub trait Connector {
    /// Adds what the other end must know before it connects.
    fn announce(&self, prepared: &mut Prepared);

    /// Goes on until this end has all of its connections. `progress` is told how many of how many are made.
    fn connect(
        &mut self,
        control: &mut Control,
        session: &mut Session,
        theirs: &Prepared,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Setup, Fault>;

    fn dialled(&self) -> &DialledQps;

    /// Records in `end` the settings that the data connections got, and warns of those that did not take effect.
    fn describe_in(&self, end: &mut HostInfo, session: &Session) -> Vec<WarningKind>;

    /// Waits for `message`, while the other end may still be connecting.
    fn wait_for(
        &mut self,
        message: &Message,
        control: &mut Control,
        _session: &mut Session,
    ) -> Result<(), Fault> {
        control.expect(message)
    }
}

/// Gets this end ready for its connections, and tells the other end of that and of its buffers.
pub fn prepare_connections<'a>(
    control: &mut Control,
    endpoint: &'a Endpoint,
    session: &mut Session,
    run: u64,
) -> Result<Box<dyn Connector + 'a>, Fault> {
    let connector: Box<dyn Connector> = match &endpoint.way {
        Way::Cm(cm) => Box::new(CmConnector::new(cm, session, run)?),
        Way::ByHand(path) => Box::new(HandConnector::new(control, path, &endpoint.qp, session)?),
    };
    let is_server = session.context.side == Side::Server;
    let mut prepared = Prepared {
        sinks: (0..sink_count(session))
            .map(|connection| session.sink(connection))
            .collect(),
        record_bytes: session.max_record_bytes,
        path_check: (session.path_check.as_ref())
            .filter(|_| is_server)
            .map(PathCheck::remote),
        ..Prepared::default()
    };
    connector.announce(&mut prepared);
    control.send(&Message::Prepared(prepared))?;
    Ok(connector)
}

/// The length of [`Prepared::sinks`].
fn sink_count(session: &Session) -> u32 {
    let plan = &session.context.plan;
    if plan.mr_per_connection {
        plan.connections
    } else {
        plan.threads
    }
}

/// Tells each thread where its writes, reads and atomics go.
pub fn take_targets(session: &mut Session, theirs: &Prepared) -> Result<()> {
    if theirs.sinks.len() != sink_count(session) as usize {
        return Err(malformed("it has another number of threads or MRs"));
    }
    let threads = session.workers.len();
    for (thread, worker) in session.workers.iter_mut().enumerate() {
        worker.targets = (theirs.sinks[thread..].iter().step_by(threads).copied()).collect();
    }
    Ok(())
}

/// One end's address in a data connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAddress {
    pub qp_num: u32,
    /// 0 where the driver does not say.
    pub psn: u32,
    /// Of the buffer that the other end's writes, reads and atomics address, if they do.
    pub rkey: u32,
    pub address: u64,
    /// On an XRC target.
    pub srq_number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectedQp {
    pub local: QpAddress,
    pub remote: QpAddress,
}

struct DialledQp {
    qp: Arc<Qp>,
    /// A UD QP does not keep its peer's number.
    datagram_peer: Option<u32>,
    remote_srq: u32,
}

/// The data QPs that this end dialled, by their connections' numbers.
#[derive(Default)]
pub struct DialledQps(BTreeMap<u32, DialledQp>);

impl DialledQps {
    fn note_created(&mut self, key: ConnectionKey, qp: &Arc<Qp>) {
        if key.purpose == Purpose::Data {
            let dialled = DialledQp {
                qp: qp.clone(),
                datagram_peer: None,
                remote_srq: 0,
            };
            self.0.insert(key.index, dialled);
        }
    }

    /// Tells a data connection's thread where to send, which for UD and XRC comes from the other end.
    fn establish(
        &mut self,
        session: &mut Session,
        key: ConnectionKey,
        peer: Option<&DatagramPeer>,
        remote_srq: u32,
    ) -> Result<()> {
        let Some(dialled) = self
            .0
            .get_mut(&key.index)
            .filter(|_| key.purpose == Purpose::Data)
        else {
            return Ok(());
        };
        (dialled.datagram_peer, dialled.remote_srq) = (peer.map(|peer| peer.qp_num), remote_srq);
        let (worker, index) = worker_of(session, key.index);
        worker.established(index, peer, remote_srq)
    }

    /// Each item asks the driver, so none is made unless it is wanted.
    pub fn addresses<'a>(
        &'a self,
        session: &'a Session,
        theirs: &'a Prepared,
    ) -> impl Iterator<Item = ConnectedQp> + 'a {
        self.0.iter().map(|(connection, dialled)| {
            let ours = session.sink(*connection);
            let theirs = &theirs.sinks[*connection as usize % theirs.sinks.len()];
            let QpNumbers {
                qp_num,
                psn,
                peer_qp_num,
                peer_psn,
            } = dialled.qp.numbers();
            ConnectedQp {
                local: QpAddress {
                    qp_num,
                    psn,
                    rkey: ours.key,
                    address: ours.address,
                    srq_number: 0,
                },
                remote: QpAddress {
                    qp_num: dialled.datagram_peer.unwrap_or(peer_qp_num),
                    psn: peer_psn,
                    rkey: theirs.key,
                    address: theirs.address,
                    srq_number: dialled.remote_srq,
                },
            }
        })
    }
}

/// Names one of a run's connections.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct ConnectionKey {
    purpose: Purpose,
    /// The thread of a credit connection, or the number of a data connection.
    index: u32,
}

impl fmt::Display for ConnectionKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.purpose {
            Purpose::Control => write!(f, "the control connection"),
            Purpose::Credits => write!(f, "thread {}'s credit connection", self.index),
            Purpose::Data => write!(f, "connection {}", self.index),
            Purpose::PathCheck => write!(f, "the connection that checks the path"),
        }
    }
}

impl ConnectionKey {
    const FIRST_DATA: Self = Self {
        purpose: Purpose::Data,
        index: 0,
    };

    fn is_unidirectional(self, plan: &Plan) -> bool {
        self.purpose == Purpose::Data && plan.has_unidirectional_qps()
    }

    /// The UDP source port that the plan chooses for it, if any.
    fn udp_port(self, plan: &Plan) -> Option<u16> {
        let first = plan.udp_port.filter(|_| self.purpose == Purpose::Data);
        let own = first.and_then(|first| udp_port::ports_from(first).nth(self.index as usize));
        own.or(plan.common_udp_port)
    }

    fn outstanding_reads(self, plan: &Plan) -> u8 {
        if self.purpose == Purpose::PathCheck {
            1
        } else {
            plan.outstanding_reads.unwrap_or(0)
        }
    }
}

/// The connections that `side` dials, in order.
fn dialled_by(session: &Session, side: Side) -> Vec<ConnectionKey> {
    let plan = &session.context.plan;
    let is_client = side == Side::Client;
    let mut keys = Vec::new();
    let mut add =
        |purpose, count| keys.extend((0..count).map(|index| ConnectionKey { purpose, index }));
    if is_client {
        add(Purpose::Credits, plan.threads);
    }
    if is_client || (plan.has_unidirectional_qps() && plan.sends(side)) {
        add(Purpose::Data, plan.connections);
    }
    if is_client && session.path_check.is_some() {
        add(Purpose::PathCheck, 1);
    }
    keys
}

/// Records the UDP source ports of the data connections that this end dialled, if all of them are known.
fn record_udp_ports(
    end: &mut HostInfo,
    session: &Session,
    ports: impl Iterator<Item = Option<u16>>,
) {
    let context = &session.context;
    // Drivers give a UD QP a port of its own, or a random one.
    if end.link_layer() == Some(LinkLayer::Roce)
        && !context.plan.transport.is_datagram()
        && context.pd.device().has_known_udp_ports()
    {
        end.udp_ports = ports.collect::<Option<_>>().unwrap_or_default();
    }
}

/// The thread that polls a data connection, and the connection's index among that thread's.
fn worker_of(session: &mut Session, connection: u32) -> (&mut WorkerSetup, usize) {
    let threads = session.context.plan.threads;
    (
        &mut session.workers[(connection % threads) as usize],
        (connection / threads) as usize,
    )
}

/// `unidirectional_role` is the QP's role if its connection goes only one way.
fn create_qp(
    session: &mut Session,
    key: ConnectionKey,
    unidirectional_role: QpRole,
    owner: QpOwner,
) -> Result<DataQp> {
    let qp = match (key.purpose, &mut session.path_check) {
        (Purpose::Data, _) => {
            let role = if key.is_unidirectional(&session.context.plan) {
                unidirectional_role
            } else {
                QpRole::Both
            };
            let (worker, index) = worker_of(session, key.index);
            return worker.create_data_qp(index, role, owner);
        }
        (Purpose::PathCheck, Some(check)) => check.create_qp(owner)?,
        _ => session.workers[key.index as usize].create_credit_qp(owner)?,
    };
    Ok(DataQp { qp, srq_number: 0 })
}
