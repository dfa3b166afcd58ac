//! Takes outgoing connections through rdma_cm's phases, many at once, and times each phase.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::udp_port::cm_source_ports;
use crate::error::{Error, Result};
use crate::rdma::{
    CmEvent, CmEventKind, CmId, ConnectParams, EventChannel, IdKey, PortSpace, Qp, QpType,
    abandon_requests, device_removed, interface_with, no_rdma_address, rdma_failure,
};
use crate::trace::Setup;

/// The most connection requests outstanding at once. Those that overflow a listener's backlog are
/// dropped, and are retransmitted only seconds later.
const MAX_IN_FLIGHT: usize = 32;

/// The addresses and options with which connections are made.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub qp_type: QpType,
    pub port_space: PortSpace,
    pub from: Option<SocketAddr>,
    pub to: SocketAddr,
    pub tos: Option<u8>,
    pub ack_timeout: Option<u8>,
    /// On RoCE v2, the UDP source port to get by the choice of rdma_cm's.
    pub udp_port: Option<u16>,
}

impl Route {
    /// See [`help_between`].
    pub fn help_or(&self, usual: &str) -> String {
        let to = self.to.ip();
        help_between(self.from.map_or(to, |from| from.ip()), to, usual)
    }
}

/// The remedy for a packet that was lost or that a kernel refused: `usual`, unless the addresses are IPv4 and on two of
/// this host's NICs. ARP then goes out of one NIC to the other, and Linux by default drops what comes from its own address.
pub(super) fn help_between(from: IpAddr, to: IpAddr, usual: &str) -> String {
    let interface_of = |address: IpAddr| interface_with(address).filter(|_| address.is_ipv4());
    if !matches!((interface_of(from), interface_of(to)), (Some(from), Some(to)) if from != to) {
        return usual.to_owned();
    }
    format!(
        "both addresses are this host's, and traffic between two of its NICs needs \
         `sysctl net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.arp_ignore=1`, \
         even though `ping` works. If those are set, {usual}"
    )
}

/// What the caller provides once a connection's route is resolved, and so its device is known.
pub struct DialRequest {
    pub qp: Arc<Qp>,
    pub private_data: Vec<u8>,
    /// The reads and atomics that each end may have outstanding.
    pub outstanding_reads: u8,
}

/// How a connection's request ended. `tag` is the caller's name for the connection.
pub enum DialOutcome<T> {
    Established {
        tag: T,
        event: CmEvent,
    },
    /// Rejected or unanswered.
    Refused {
        tag: T,
        event: CmEvent,
    },
}

#[derive(Clone, Copy)]
enum CmPhase {
    ResolveAddress,
    ResolveRoute,
    CreateQp,
    Connect,
}

#[derive(Clone, Copy, Default)]
struct PhaseTime {
    total: Duration,
    connections: u32,
}

struct PendingConnection<T> {
    tag: T,
    id: Arc<CmId>,
    route: Route,
    phase_started: Instant,
    /// Set once the request has been sent.
    qp: Option<Arc<Qp>>,
}

/// Makes outgoing connections. The caller reads the channel's events and passes them to
/// [`Dialer::advance`].
pub struct Dialer<T> {
    channel: Arc<EventChannel>,
    pending: HashMap<IdKey, PendingConnection<T>>,
    timeout: Duration,
    times: [PhaseTime; 4],
}

impl<T: Copy> Dialer<T> {
    /// `timeout` is for each call that can block. Waiting for an answer needs the caller's own deadline.
    pub fn new(channel: &Arc<EventChannel>, timeout: Duration) -> Self {
        Self {
            channel: channel.clone(),
            pending: HashMap::new(),
            timeout,
            times: Default::default(),
        }
    }

    /// Connections that are started and not yet established.
    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// Whether another connection can be started now.
    pub fn has_room(&self) -> bool {
        self.in_flight() < MAX_IN_FLIGHT
    }

    pub fn tags(&self) -> impl Iterator<Item = T> {
        self.pending.values().map(|connection| connection.tag)
    }

    /// An id that is bound to a source port which gives this UDP port.
    fn id_for_udp_port(&self, route: &Route, udp_port: u16) -> Result<CmId> {
        let mut from = route.from.unwrap_or(match route.to {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        });
        let mut cause = format!("no source port gives it with port {}", route.to.port());
        for port in cm_source_ports(udp_port, route.to.port()) {
            from.set_port(port);
            let bound = match route.qp_type {
                QpType::Xrc => CmId::xrc_sender(&self.channel, from),
                _ => CmId::sharing(&self.channel, route.port_space, from),
            };
            match bound {
                Ok(id) => return Ok(id),
                Err(error) => cause = error.message().to_owned(),
            }
        }
        Err(
            Error::unsupported(format!("rdma_cm cannot use UDP port {udp_port}: {cause}"))
                .help("choose another --udp-port, or use --connect tcp, which binds no port"),
        )
    }

    /// Starts to resolve the address.
    pub fn start(&mut self, tag: T, route: Route) -> Result<()> {
        let phase_started = Instant::now();
        let (id, still_to_bind) = if let Some(udp_port) = route.udp_port {
            (self.id_for_udp_port(&route, udp_port)?, None)
        } else if route.qp_type == QpType::Xrc {
            let from = route.from.expect("XRC is dialled from a known address");
            (CmId::xrc_sender(&self.channel, from)?, None)
        } else {
            (CmId::new(&self.channel, route.port_space)?, route.from)
        };
        id.resolve_address(still_to_bind, route.to, self.timeout)
            .map_err(|error| unresolved(&route, &error))?;
        let key = id.key();
        self.pending.insert(
            key,
            PendingConnection {
                tag,
                id: Arc::new(id),
                route,
                phase_started,
                qp: None,
            },
        );
        Ok(())
    }

    /// Takes a connection to its next phase, and calls `prepare` if that is creating its QP. Events of other ids are ignored.
    pub fn advance(
        &mut self,
        event: CmEvent,
        prepare: impl FnOnce(T, &Arc<CmId>) -> Result<DialRequest>,
    ) -> Result<Option<DialOutcome<T>>> {
        let Some(connection) = self.pending.get(&event.id) else {
            return Ok(None);
        };
        let PendingConnection { tag, route, .. } = *connection;
        let id = connection.id.clone();
        match event.kind {
            CmEventKind::AddressResolved => {
                self.end_phase(event.id, CmPhase::ResolveAddress);
                if let Some(tos) = route.tos {
                    id.set_tos(tos)?;
                }
                // RoCE accepts a loopback address, and only here finds that it has no interface.
                id.resolve_route(self.timeout)
                    .map_err(|error| unresolved(&route, &error))?;
                Ok(None)
            }
            CmEventKind::RouteResolved => self.connect(event.id, prepare),
            CmEventKind::Established(_) => {
                self.end_phase(event.id, CmPhase::Connect);
                self.pending.remove(&event.id);
                Ok(Some(DialOutcome::Established { tag, event }))
            }
            CmEventKind::AddressError => Err(unresolved(
                &route,
                &std::io::Error::from_raw_os_error(-event.status),
            )),
            CmEventKind::DeviceNotOpened => Err(Error::failed(format!(
                "{} is reached through an RDMA device that this process cannot open",
                route.to.ip()
            ))
            .help(
                "give it that device's /dev/infiniband/uverbs* and its provider library, or \
                 choose another with --device: `cqtrace devices` lists those that open",
            )),
            CmEventKind::RouteError => Err(Error::failed(format!(
                "there is no RDMA route to {}: {}",
                route.to.ip(),
                event.cause()
            ))
            .help("on InfiniBand, check that a subnet manager is running")),
            CmEventKind::Rejected
            | CmEventKind::Unreachable
            | CmEventKind::ConnectError
            | CmEventKind::Disconnected => {
                self.pending.remove(&event.id);
                Ok(Some(DialOutcome::Refused { tag, event }))
            }
            CmEventKind::DeviceRemoved => Err(device_removed("the")),
            CmEventKind::ConnectRequest(_) | CmEventKind::AddressChanged | CmEventKind::Other => {
                Ok(None)
            }
        }
    }

    fn connection(&mut self, key: IdKey) -> &mut PendingConnection<T> {
        self.pending
            .get_mut(&key)
            .expect("the connection is in flight")
    }

    fn end_phase(&mut self, key: IdKey, phase: CmPhase) {
        let now = Instant::now();
        let started = std::mem::replace(&mut self.connection(key).phase_started, now);
        let time = &mut self.times[phase as usize];
        time.total += now - started;
        time.connections += 1;
    }

    fn connect(
        &mut self,
        key: IdKey,
        prepare: impl FnOnce(T, &Arc<CmId>) -> Result<DialRequest>,
    ) -> Result<Option<DialOutcome<T>>> {
        self.end_phase(key, CmPhase::ResolveRoute);
        let PendingConnection { tag, route, .. } = *self.connection(key);
        let id = self.connection(key).id.clone();
        let request = prepare(tag, &id)?;
        self.end_phase(key, CmPhase::CreateQp);
        if let Some(exponent) = route.ack_timeout {
            id.set_ack_timeout(exponent)?;
        }
        let params = ConnectParams {
            private_data: &request.private_data,
            outstanding_reads: request.outstanding_reads,
            qp_num: 0,
        };
        if let Some(event) = id.connect(&request.qp, params, self.timeout)? {
            self.pending.remove(&key);
            return Ok(Some(DialOutcome::Refused { tag, event }));
        }
        self.connection(key).qp = Some(request.qp);
        Ok(None)
    }

    /// Each phase's mean time.
    pub fn setup(&self, total: Duration) -> Setup {
        let [resolve_addr_ns, resolve_route_ns, create_qp_ns, connect_ns] = self
            .times
            .map(|time| Some(time.total.checked_div(time.connections)?.as_nanos() as u64));
        Setup {
            resolve_addr_ns,
            resolve_route_ns,
            create_qp_ns,
            connect_ns,
            total_ns: Some(total.as_nanos() as u64),
        }
    }
}

impl<T> Drop for Dialer<T> {
    fn drop(&mut self) {
        abandon_requests(
            self.pending
                .drain()
                .filter_map(|(_, connection)| connection.qp)
                .collect(),
        );
    }
}

fn unresolved(route: &Route, error: &std::io::Error) -> Error {
    let to = route.to.ip();
    let from = route
        .from
        .map_or_else(String::new, |from| format!(" from {}", from.ip()));
    match error.raw_os_error() {
        Some(errno)
            if matches!(errno, libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENOENT)
                || (errno == libc::EINVAL && to.is_loopback()) =>
        {
            no_rdma_address(format!(
                "{to} is not reached{from} through an RDMA interface"
            ))
        }
        Some(libc::ENETUNREACH) => no_rdma_address(format!("there is no route to {to}{from}")),
        Some(libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENODATA) => {
            Error::failed(format!("{to} does not answer{from}"))
                .help(route.help_or("check the address, and that `ping` reaches it"))
        }
        _ => rdma_failure(format_args!("resolve {to}{from}"), error),
    }
}
