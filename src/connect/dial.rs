//! Takes outgoing connections through rdma_cm's phases, many at once, and times each phase.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::rdma::{
    CmEvent, CmEventKind, CmId, ConnectParams, EventChannel, IdKey, Qp, Service, abandon_requests,
    device_removed, no_rdma_address, rdma_failure,
};
use crate::trace::Setup;

/// Where connections go, and how.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub service: Service,
    pub from: Option<SocketAddr>,
    pub to: SocketAddr,
    pub tos: Option<u8>,
    pub ack_timeout: Option<u8>,
}

/// What the caller must do next for the connection with this ticket.
#[must_use]
pub enum Step<T> {
    Wait,
    /// Give it a queue pair, and pass that to [`Dialer::connect`].
    Prepare(T, Arc<CmId>),
    Established(T, Arc<CmId>, CmEvent),
    /// Rejected or unanswered.
    Refused(T, CmEvent),
}

#[derive(Clone, Copy)]
enum Phase {
    ResolveAddress,
    ResolveRoute,
    CreateQp,
    Connect,
}

struct PendingConnection<T> {
    tag: T,
    id: Arc<CmId>,
    route: Route,
    phase_started: Instant,
    /// Once the request is out.
    qp: Option<Arc<Qp>>,
}

pub struct Dialer<T> {
    channel: Arc<EventChannel>,
    calls: HashMap<IdKey, PendingConnection<T>>,
    timeout: Duration,
    /// For each phase, its total time and how many went through it.
    times: [(Duration, u32); 4],
}

impl<T: Copy> Dialer<T> {
    /// `timeout` is for each call that can block. Waiting for an answer needs the caller's own deadline.
    pub fn new(channel: &Arc<EventChannel>, timeout: Duration) -> Self {
        Self {
            channel: channel.clone(),
            calls: HashMap::new(),
            timeout,
            times: Default::default(),
        }
    }

    /// Connections that are not yet established.
    pub fn in_flight(&self) -> usize {
        self.calls.len()
    }

    pub fn tags(&self) -> impl Iterator<Item = T> {
        self.calls.values().map(|call| call.tag)
    }

    pub fn start(&mut self, tag: T, route: Route) -> Result<Step<T>> {
        if route.service != Service::Xrc {
            return self
                .start_on(CmId::new(&self.channel, route.service)?, tag, route)
                .map(|()| Step::Wait);
        }
        let (phase_started, from) = (
            Instant::now(),
            route.from.expect("XRC is dialled from a known address"),
        );
        let id = Arc::new(CmId::xrc(&self.channel, from, Some(route.to))?);
        self.calls.insert(
            id.key(),
            PendingConnection {
                tag,
                id: id.clone(),
                route,
                phase_started,
                qp: None,
            },
        );
        self.end_phase(id.key(), Phase::ResolveRoute);
        Ok(Step::Prepare(tag, id))
    }

    /// Starts with a fresh id of the caller's making, which must be on this dialer's channel.
    pub fn start_on(&mut self, id: CmId, tag: T, route: Route) -> Result<()> {
        let phase_started = Instant::now();
        id.resolve_address(route.from, route.to, self.timeout)
            .map_err(|error| unresolved(&route, &error))?;
        self.calls.insert(
            id.key(),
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

    fn end_phase(&mut self, key: IdKey, phase: Phase) {
        let (call, (total, count)) = (
            self.calls.get_mut(&key).expect("the call is in flight"),
            &mut self.times[phase as usize],
        );
        *total += std::mem::replace(&mut call.phase_started, Instant::now()).elapsed();
        *count += 1;
    }

    /// Events of other ids are ignored.
    pub fn advance(&mut self, event: CmEvent) -> Result<Step<T>> {
        let Some(&PendingConnection {
            tag, ref id, route, ..
        }) = self.calls.get(&event.id)
        else {
            return Ok(Step::Wait);
        };
        let id = id.clone();
        match event.kind {
            CmEventKind::AddressResolved => {
                self.end_phase(event.id, Phase::ResolveAddress);
                route.tos.map_or(Ok(()), |tos| id.set_tos(tos))?;
                // RoCE accepts a loopback address, and only here finds that it has no interface.
                id.resolve_route(self.timeout)
                    .map(|()| Step::Wait)
                    .map_err(|error| unresolved(&route, &error))
            }
            CmEventKind::RouteResolved => {
                self.end_phase(event.id, Phase::ResolveRoute);
                Ok(Step::Prepare(tag, id))
            }
            CmEventKind::Established(_) => {
                self.end_phase(event.id, Phase::Connect);
                self.calls.remove(&event.id);
                Ok(Step::Established(tag, id, event))
            }
            CmEventKind::AddressError => Err(unresolved(
                &route,
                &std::io::Error::from_raw_os_error(-event.status),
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
                self.calls.remove(&event.id);
                Ok(Step::Refused(tag, event))
            }
            CmEventKind::DeviceRemoved => Err(device_removed("the")),
            CmEventKind::ConnectRequest(_) | CmEventKind::Other => Ok(Step::Wait),
        }
    }

    pub fn connect(&mut self, qp: &Arc<Qp>, params: ConnectParams) -> Result<Step<T>> {
        let id = qp.id();
        self.end_phase(id.key(), Phase::CreateQp);
        self.calls[&id.key()]
            .route
            .ack_timeout
            .map_or(Ok(()), |exponent| id.set_ack_timeout(exponent))?;
        if let Some(refusal) = id.connect(params, self.timeout)? {
            return self.advance(refusal);
        }
        self.calls
            .entry(id.key())
            .and_modify(|call| call.qp = Some(qp.clone()));
        Ok(Step::Wait)
    }

    /// Each phase's mean.
    pub fn setup(&self, total: Duration) -> Setup {
        let [resolve_addr_ns, resolve_route_ns, create_qp_ns, connect_ns] = self
            .times
            .map(|(total, count)| Some(total.checked_div(count)?.as_nanos() as u64));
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
        abandon_requests(self.calls.drain().filter_map(|(_, call)| call.qp).collect());
    }
}

fn unresolved(route: &Route, error: &std::io::Error) -> Error {
    let (to, from) = (
        route.to.ip(),
        route
            .from
            .map_or_else(String::new, |from| format!(" from {}", from.ip())),
    );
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
                .help("check the address, and that `ping` reaches it")
        }
        _ => rdma_failure(format_args!("resolve {to}{from}"), error),
    }
}
