//! One end's rdma_cm connections: dialling or accepting them, and handling their events.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::CompatConnection;
use super::context::CompatContext;
use super::{CompatPlan, Tool};
use crate::clock::{Anchor, HostClock};
use crate::connect::{
    DialOutcome, DialRequest, Dialer, PrivateData, Route, RouteOutcome, connect_with_retries,
    encode_rejection, listen, routes, wildcard_addresses,
};
use crate::error::{Error, Result};
use crate::os::{Interrupt, wait_for_input};
use crate::plan::Side;
use crate::rdma::{CmEvent, CmEventKind, CmId, ConnectParams, EventChannel, IdKey, device_removed};
use crate::trace::Setup;
use crate::units::format_duration;

/// The originals allow one outstanding RDMA read each way, which iWARP's handshake may use.
const OUTSTANDING_READS: u8 = 1;
/// The longest sleep between checks of the deadline and samples of the NIC's clock.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The sleep when there is no deadline. An event or an interrupt ends it early.
const IDLE_SLEEP: Duration = Duration::from_secs(3600);
/// The longest time allowed for one blocking step of dialling, such as resolving an address.
const MAX_DIAL_STEP: Duration = Duration::from_secs(4);

/// Whether an rdma_cm event belonged to this run, and so shows that the other end is making progress.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EventOrigin {
    ThisRun,
    Unrelated,
}

pub struct CmConnections<'a> {
    config: &'a CompatPlan,
    interrupt: &'a Interrupt,
    anchor: Anchor,
    /// The connections, in the order that they were made.
    pub connections: Vec<CompatConnection>,
    pub context: Option<CompatContext>,
    pub setup: Setup,
    /// Each id's index in `connections`.
    indices: HashMap<IdKey, usize>,
    /// The QP number that was sent to each UD client.
    ud_clients: HashMap<SocketAddr, u32>,
    listeners: Vec<CmId>,
    channel: Arc<EventChannel>,
}

fn params(qp_num: u32) -> ConnectParams<'static> {
    ConnectParams {
        outstanding_reads: OUTSTANDING_READS,
        qp_num,
        ..ConnectParams::default()
    }
}

impl<'a> CmConnections<'a> {
    pub fn new(config: &'a CompatPlan, interrupt: &'a Interrupt) -> Result<Self> {
        Ok(Self {
            config,
            interrupt,
            anchor: HostClock::get().anchor(),
            connections: Vec::new(),
            context: None,
            setup: Setup::default(),
            indices: HashMap::new(),
            ud_clients: HashMap::new(),
            listeners: Vec::new(),
            channel: EventChannel::new()?,
        })
    }

    fn wanted(&self) -> usize {
        self.config.plan.connections as usize
    }

    fn established(&self) -> usize {
        self.connections
            .iter()
            .filter(|connection| connection.is_up)
            .count()
    }

    fn add(&mut self, id: &Arc<CmId>) -> Result<&mut CompatConnection> {
        let context = match &mut self.context {
            Some(context) => context,
            none => none.insert(CompatContext::new(self.config, id, self.anchor)?),
        };
        let index = self.connections.len();
        self.connections.push(CompatConnection::new(
            self.config,
            context,
            index as u32,
            id,
        )?);
        self.indices.insert(id.key(), index);
        Ok(&mut self.connections[index])
    }

    /// Samples the clocks if that is due, and fails if the run was interrupted.
    fn run_periodic_checks(&mut self) -> Result<()> {
        if let Some(context) = &mut self.context {
            context.sample_clocks_if_due();
        }
        self.interrupt.check()
    }

    /// Sleeps until there may be an event.
    pub fn wait_for_event(&self, timeout: Duration) -> Result<()> {
        wait_for_input([self.channel.as_fd(), self.interrupt.as_fd()], timeout)
    }

    fn next_event_before(&mut self, deadline: Option<Instant>) -> Result<Option<CmEvent>> {
        loop {
            self.run_periodic_checks()?;
            let event = self.channel.next_event()?;
            if event.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(event);
            }
            let sleep = if deadline.is_some() {
                CHECK_INTERVAL
            } else {
                IDLE_SLEEP
            };
            self.wait_for_event(sleep)?;
        }
    }

    /// Handles the waiting events, and returns how many of them belonged to this run's connections.
    pub fn handle_events(&mut self) -> Result<usize> {
        let mut count = 0;
        while let Some(event) = self.next_event_before(Some(Instant::now()))? {
            if self.handle_event(event)? == EventOrigin::ThisRun {
                count += 1;
            }
        }
        Ok(count)
    }

    /// Returns an error if a device-removal event is waiting. Flushed CQEs and failed calls can
    /// come before the event that explains them.
    pub fn removal_error(&self) -> Option<Error> {
        let mut events = std::iter::from_fn(|| self.channel.next_event().ok()?);
        events
            .any(|event| matches!(event.kind, CmEventKind::DeviceRemoved))
            .then(|| device_removed("the"))
    }

    fn handle_event(&mut self, event: CmEvent) -> Result<EventOrigin> {
        let cause = event.cause();
        let connection = self
            .indices
            .get(&event.id)
            .map(|&index| &mut self.connections[index]);
        match (event.kind, connection) {
            (CmEventKind::ConnectRequest(id), _) => {
                return self.handle_request(id, &event.private_data);
            }
            (CmEventKind::DeviceRemoved, _) => return Err(device_removed("the")),
            (CmEventKind::Established(_), Some(connection)) => connection.is_up = true,
            (CmEventKind::Disconnected, Some(connection)) => connection.peer_has_left = true,
            (
                CmEventKind::Rejected | CmEventKind::Unreachable | CmEventKind::ConnectError,
                Some(connection),
            ) => {
                return Err(Error::failed(format!(
                    "connection {} was not completed: {cause}",
                    connection.number()
                ))
                .help("see the client's output"));
            }
            _ => return Ok(EventOrigin::Unrelated),
        }
        Ok(EventOrigin::ThisRun)
    }

    fn stall_error(&self, help: &str) -> Error {
        let waited = format_duration(self.config.plan.timeout());
        Error::failed(format!(
            "only {} of {} connections were made, and no more in {waited}",
            self.established(),
            self.wanted()
        ))
        .help(help)
    }

    pub fn listen(&mut self) -> Result<()> {
        let port = self.config.port;
        let bound = self
            .config
            .addresses_of(self.config.bind.as_deref(), port)?;
        let addresses = match bound.first() {
            Some(&chosen) => vec![chosen],
            None => wildcard_addresses(port),
        };
        for address in addresses {
            self.listeners
                .push(listen(&self.channel, self.config.port_space, address)?);
        }
        Ok(())
    }

    /// Closes the listeners, so that a script's next client is not mistaken for this run's.
    pub fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// Accepts every connection. The wait for the first request is unlimited; after that the plan's
    /// timeout applies.
    pub fn accept_all(&mut self) -> Result<()> {
        let mut deadline = None;
        while self.connections.len() < self.wanted() || self.established() < self.wanted() {
            let Some(event) = self.next_event_before(deadline)? else {
                return Err(
                    self.stall_error("give both ends the same -c, and see the client's output")
                );
            };
            let has_left = matches!(event.kind, CmEventKind::Disconnected);
            if self.handle_event(event)? == EventOrigin::ThisRun {
                deadline = Some(Instant::now() + self.config.plan.timeout());
            }
            if has_left {
                return Err(Error::failed(format!(
                    "the client left after {} of {} connections",
                    self.established(),
                    self.wanted()
                ))
                .help("give both ends the same -c, and see the client's output"));
            }
        }
        Ok(())
    }

    /// Accepts or rejects a connection request.
    fn handle_request(&mut self, id: CmId, private_data: &[u8]) -> Result<EventOrigin> {
        let tool = self.config.tool;
        let client = id.peer_address();
        if PrivateData::is_from_cqtrace(private_data) {
            let reason = Error::failed(format!(
                "this port has `cqtrace {}`, not `cqtrace serve`",
                tool.name()
            ));
            id.reject(&encode_rejection(
                &reason.help(format!("use `cqtrace {} -s`", tool.name())),
            ));
            if !self.connections.is_empty() {
                return Ok(EventOrigin::Unrelated);
            }
            return Err(
                Error::failed(format!("the client is `cqtrace run`, not {}", tool.name())).help(
                    format!(
                        "start `cqtrace serve` here, or use `cqtrace {} -s` there",
                        tool.name()
                    ),
                ),
            );
        }
        // If the answer to a UD lookup is lost, the lookup comes again as a new request from the same port.
        if let Some(&qp_num) = client.and_then(|client| self.ud_clients.get(&client)) {
            id.accept(params(qp_num))?;
            return Ok(EventOrigin::ThisRun);
        }
        if self.connections.len() == self.wanted() {
            id.reject(&[]);
            let is_ours = |ours: &CompatConnection| {
                ours.id().peer_address().map(|at| at.ip()) == client.map(|at| at.ip())
            };
            if self.connections.iter().any(is_ours) {
                return Err(Error::failed(format!(
                    "the client asks for more connections than -c {}",
                    self.wanted()
                ))
                .help("give both ends the same -c"));
            }
            return Ok(EventOrigin::Unrelated);
        }
        let id = Arc::new(id);
        let connection = self.add(&id).inspect_err(|_| id.reject(&[]))?;
        let qp_num = connection.qp().number();
        // The passive end of UD gets no further event.
        connection.is_up = tool == Tool::Udaddy;
        if tool == Tool::Udaddy
            && let Some(client) = client
        {
            self.ud_clients.insert(client, qp_num);
        }
        if let Some(exponent) = self.config.plan.ack_timeout {
            id.set_ack_timeout(exponent)?;
        }
        id.accept(params(qp_num))?;
        Ok(EventOrigin::ThisRun)
    }

    pub fn dial_all(&mut self) -> Result<()> {
        let CompatPlan {
            plan,
            server,
            bind,
            port,
            tool,
            ..
        } = self.config;
        let to = self.config.addresses_of(server.as_deref(), *port)?;
        let from = self.config.addresses_of(bind.as_deref(), 0)?;
        let remedy = format!(
            "start {0} or `cqtrace {0}` there, with the same port and port space",
            tool.name()
        );
        connect_with_retries(
            routes(&to, &from)?,
            plan.timeout(),
            self.interrupt,
            &remedy,
            |route, _| {
                let route = Route {
                    port_space: self.config.port_space,
                    tos: plan.tos,
                    ack_timeout: plan.ack_timeout,
                    ..route
                };
                let attempt = match self.dial(route) {
                    Ok(RouteOutcome::Connected(())) => return Ok(RouteOutcome::Connected(())),
                    Ok(outcome) => outcome,
                    Err(error) if self.context.is_none() => RouteOutcome::Unreachable(error),
                    Err(error) => return Err(error),
                };
                self.indices.clear();
                self.connections.clear();
                self.context = None;
                Ok(attempt)
            },
        )
    }

    /// The first connection is dialled alone, to find out whether anybody is listening.
    fn dial(&mut self, route: Route) -> Result<RouteOutcome<()>> {
        let timeout = self.config.plan.timeout();
        let began = Instant::now();
        let mut dialer = Dialer::new(&self.channel, timeout.min(MAX_DIAL_STEP));
        let mut established = 0;
        while established < self.wanted() {
            let started = established + dialer.in_flight();
            let may_start = if established == 0 {
                started == 0
            } else {
                started < self.wanted() && dialer.has_room()
            };
            let outcome = if may_start {
                dialer.start((), route)?;
                None
            } else {
                let Some(event) = self.next_event_before(Some(Instant::now() + timeout))? else {
                    return Err(self.stall_error(
                        "give both ends the same -c, and check that the server is not frozen",
                    ));
                };
                if self
                    .indices
                    .get(&event.id)
                    .is_some_and(|&index| self.connections[index].is_up)
                {
                    self.handle_event(event)?;
                    continue;
                }
                dialer.advance(event, |(), id| self.dial_request(id))?
            };
            match outcome {
                None => {}
                Some(DialOutcome::Established { event, .. }) => {
                    let connection = &mut self.connections[self.indices[&event.id]];
                    if let (CmEventKind::Established(Some(peer)), Some(context)) =
                        (&event.kind, &self.context)
                    {
                        connection.address_to(context, peer)?;
                    }
                    connection.is_up = true;
                    established += 1;
                }
                Some(DialOutcome::Refused { event, .. })
                    if established == 0
                        && (event.means_no_listener() || event.means_no_ud_listener()) =>
                {
                    return Ok(RouteOutcome::NobodyListening);
                }
                Some(DialOutcome::Refused { event, .. }) => {
                    return Err(self.refusal_error(&route, &event, established));
                }
            }
        }
        self.setup = dialer.setup(began.elapsed());
        Ok(RouteOutcome::Connected(()))
    }

    fn dial_request(&mut self, id: &Arc<CmId>) -> Result<DialRequest> {
        Ok(DialRequest {
            qp: self.add(id)?.qp().clone(),
            private_data: Vec::new(),
            outstanding_reads: OUTSTANDING_READS,
        })
    }

    fn refusal_error(&self, route: &Route, event: &CmEvent, established: usize) -> Error {
        let server = format!("{} port {}", route.to.ip(), route.to.port());
        let name = self.config.tool.name();
        if PrivateData::is_from_cqtrace(&event.private_data) {
            return Error::failed(format!(
                "the program on {server} is `cqtrace serve`, not {name}"
            ))
            .help(format!(
                "use `cqtrace run` here, or start `cqtrace {name}` there"
            ));
        }
        let is_iwarp = self
            .context
            .as_ref()
            .is_some_and(|context| context.pd.device().is_iwarp());
        let help = if is_iwarp && event.status == -libc::EINVAL {
            "ucmatose's server sends first, which can be too soon for iWARP: \
             use `cqtrace ucmatose` there"
        } else {
            "give both ends the same -c, and see the server's output"
        };
        Error::failed(format!("cannot connect to {server}: {}", event.cause()))
            .noting(format_args!(
                "{established} of {} connections were made",
                self.wanted()
            ))
            .help(help)
    }

    pub fn migrate(&mut self) -> Result<()> {
        let channel = EventChannel::new()?;
        for connection in &self.connections {
            connection.id().migrate(&channel)?;
        }
        self.channel = channel;
        Ok(())
    }

    /// Disconnects the server's connections, or those of the client that the server has
    /// disconnected. Returns whether the other end has disconnected them all.
    pub fn disconnect(&mut self) -> bool {
        let is_server = self.config.side() == Side::Server;
        for connection in &mut self.connections {
            if connection.is_up && (is_server || connection.peer_has_left) {
                connection.id().disconnect();
                connection.is_up = false;
            }
        }
        self.connections
            .iter()
            .all(|connection| connection.peer_has_left)
    }
}
