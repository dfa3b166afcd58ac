//! An end's dealings with rdma_cm: dialling or accepting its connections, and hearing of their end.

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
    DialOutcome, DialRequest, Dialer, PrivateData, Route, RouteOutcome, encode_rejection,
    keep_trying, listen, routes, wildcard_addresses,
};
use crate::error::{Error, Result};
use crate::os::Interrupt;
use crate::os::wait_for_input;
use crate::plan::Side;
use crate::rdma::{CmEvent, CmEventKind, CmId, ConnectParams, EventChannel, IdKey, device_removed};
use crate::trace::Setup;
use crate::units::format_duration;

/// As in the originals: one read each way, which iWARP's handshake may use.
const OUTSTANDING_READS: u8 = 1;
/// Between looks at the deadline and the NIC's clock.
const NAP: Duration = Duration::from_millis(100);

pub struct CmConnections<'a> {
    test: &'a CompatPlan,
    interrupt: &'a Interrupt,
    anchor: Anchor,
    /// In the order that they were made.
    pub connections: Vec<CompatConnection>,
    pub context: Option<CompatContext>,
    pub setup: Setup,
    places: HashMap<IdKey, usize>,
    /// The queue pair that each UD client was told of.
    lookups: HashMap<SocketAddr, u32>,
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
    pub fn new(test: &'a CompatPlan, interrupt: &'a Interrupt) -> Result<Self> {
        Ok(Self {
            test,
            interrupt,
            anchor: HostClock::get().anchor(),
            connections: Vec::new(),
            context: None,
            setup: Setup::default(),
            places: HashMap::new(),
            lookups: HashMap::new(),
            listeners: Vec::new(),
            channel: EventChannel::new()?,
        })
    }

    fn wanted(&self) -> usize {
        self.test.plan.connections as usize
    }

    fn up(&self) -> usize {
        self.connections
            .iter()
            .filter(|connection| connection.is_up)
            .count()
    }

    fn add(&mut self, id: &Arc<CmId>) -> Result<&mut CompatConnection> {
        let context = match &mut self.context {
            Some(context) => context,
            none => none.insert(CompatContext::new(self.test, id, self.anchor)?),
        };
        let place = self.connections.len();
        self.connections
            .push(CompatConnection::new(self.test, context, place as u32, id)?);
        self.places.insert(id.key(), place);
        Ok(&mut self.connections[place])
    }

    /// What must be done now and then, whatever else goes on.
    fn attend(&mut self) -> Result<()> {
        self.context
            .iter_mut()
            .for_each(CompatContext::sample_clocks_if_due);
        self.interrupt.check()
    }

    /// Sleeps until there may be an event.
    pub fn nap(&self, longest: Duration) -> Result<()> {
        wait_for_input([self.channel.as_fd(), self.interrupt.as_fd()], longest)
    }

    fn next_event_before(&mut self, deadline: Option<Instant>) -> Result<Option<CmEvent>> {
        loop {
            self.attend()?;
            let event = self.channel.next_event()?;
            if event.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(event);
            }
            self.nap(if deadline.is_some() {
                NAP
            } else {
                Duration::from_secs(3600)
            })?;
        }
    }

    /// Handles the events that are waiting, and says whether any showed that the other end is still at work.
    pub fn take_events(&mut self) -> Result<bool> {
        let mut any = false;
        while let Some(event) = self.next_event_before(Some(Instant::now()))? {
            any |= self.take(event)?;
        }
        Ok(any)
    }

    /// Flushes and failing calls can come before the event that explains them.
    pub fn removal(&self) -> Option<Error> {
        let mut events = std::iter::from_fn(|| self.channel.next_event().ok()?);
        events
            .any(|event| matches!(event.kind, CmEventKind::DeviceRemoved))
            .then(|| device_removed("the"))
    }

    fn take(&mut self, event: CmEvent) -> Result<bool> {
        let cause = event.cause();
        let connection = self
            .places
            .get(&event.id)
            .map(|&place| &mut self.connections[place]);
        match (event.kind, connection) {
            (CmEventKind::ConnectRequest(id), _) => return self.answer(id, &event.private_data),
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
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn stalled(&self, help: &str) -> Error {
        let waited = format_duration(self.test.plan.timeout());
        Error::failed(format!(
            "only {} of {} connections were made, and no more in {waited}",
            self.up(),
            self.wanted()
        ))
        .help(help)
    }

    pub fn listen(&mut self) -> Result<()> {
        let port = self.test.port;
        let addresses = match self
            .test
            .addresses_of(self.test.bind.as_deref(), port)?
            .first()
        {
            Some(&chosen) => vec![chosen],
            None => wildcard_addresses(port),
        };
        for address in addresses {
            self.listeners
                .push(listen(&self.channel, self.test.port_space(), address)?);
        }
        Ok(())
    }

    /// So that the next client of a script is not taken for more of this one.
    pub fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// Waits for the first request for as long as it takes, and then only for the timeout.
    pub fn accept_all(&mut self) -> Result<()> {
        let mut deadline = None;
        while self.connections.len() < self.wanted() || self.up() < self.wanted() {
            let Some(event) = self.next_event_before(deadline)? else {
                return Err(self.stalled("give both ends the same -c, and see the client's output"));
            };
            let has_left = matches!(event.kind, CmEventKind::Disconnected);
            if self.take(event)? {
                deadline = Some(Instant::now() + self.test.plan.timeout());
            }
            if has_left {
                return Err(Error::failed(format!(
                    "the client left after {} of {} connections",
                    self.up(),
                    self.wanted()
                ))
                .help("give both ends the same -c, and see the client's output"));
            }
        }
        Ok(())
    }

    /// Says whether the request was this test's.
    fn answer(&mut self, id: CmId, private_data: &[u8]) -> Result<bool> {
        let (tool, client) = (self.test.tool, id.peer_address());
        if PrivateData::is_from_cqtrace(private_data) {
            let reason = Error::failed(format!(
                "this port has `cqtrace {}`, not `cqtrace serve`",
                tool.name()
            ));
            id.reject(&encode_rejection(
                &reason.help(format!("use `cqtrace {} -s`", tool.name())),
            ));
            if !self.connections.is_empty() {
                return Ok(false);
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
        if let Some(&qp_num) = client.and_then(|client| self.lookups.get(&client)) {
            return id.accept(params(qp_num)).map(|()| true);
        }
        if self.connections.len() == self.wanted() {
            id.reject(&[]);
            let is_ours = |ours: &CompatConnection| {
                ours.id().peer_address().map(|at| at.ip()) == client.map(|at| at.ip())
            };
            return match self.connections.iter().any(is_ours) {
                true => Err(Error::failed(format!(
                    "the client asks for more connections than -c {}",
                    self.wanted()
                ))
                .help("give both ends the same -c")),
                false => Ok(false),
            };
        }
        let (id, ack_timeout) = (Arc::new(id), self.test.plan.ack_timeout);
        let connection = self.add(&id).inspect_err(|_| id.reject(&[]))?;
        let qp_num = connection.qp().number();
        // The passive end of UD gets no further event.
        connection.is_up = tool == Tool::Udaddy;
        self.lookups.extend(
            client
                .filter(|_| tool == Tool::Udaddy)
                .map(|client| (client, qp_num)),
        );
        ack_timeout.map_or(Ok(()), |exponent| id.set_ack_timeout(exponent))?;
        id.accept(params(qp_num)).map(|()| true)
    }

    pub fn dial_all(&mut self) -> Result<()> {
        let CompatPlan {
            plan,
            server,
            bind,
            port,
            tool,
            ..
        } = self.test;
        let (to, from) = (
            self.test.addresses_of(server.as_deref(), *port)?,
            self.test.addresses_of(bind.as_deref(), 0)?,
        );
        let remedy = format!(
            "start {0} or `cqtrace {0}` there, with the same port and port space",
            tool.name()
        );
        keep_trying(
            routes(&to, &from)?,
            plan.timeout(),
            self.interrupt,
            &remedy,
            |route, _| {
                let route = Route {
                    port_space: self.test.port_space(),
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
                self.places.clear();
                self.connections.clear();
                self.context = None;
                Ok(attempt)
            },
        )
    }

    /// The first connection is dialled alone, to find out whether anybody is listening.
    fn dial(&mut self, route: Route) -> Result<RouteOutcome<()>> {
        let timeout = self.test.plan.timeout();
        let began = Instant::now();
        let mut dialer = Dialer::new(&self.channel, timeout.min(Duration::from_secs(4)));
        let mut up = 0;
        while up < self.wanted() {
            let started = up + dialer.in_flight();
            let may_start = if up == 0 {
                started == 0
            } else {
                started < self.wanted() && dialer.has_room()
            };
            let outcome = if may_start {
                dialer.start((), route, |(), id| self.dial_request(id))?
            } else {
                let Some(event) = self.next_event_before(Some(Instant::now() + timeout))? else {
                    return Err(self.stalled(
                        "give both ends the same -c, and check that the server is not frozen",
                    ));
                };
                if self
                    .places
                    .get(&event.id)
                    .is_some_and(|&place| self.connections[place].is_up)
                {
                    self.take(event)?;
                    continue;
                }
                dialer.advance(event, |(), id| self.dial_request(id))?
            };
            match outcome {
                None => {}
                Some(DialOutcome::Established { event, .. }) => {
                    let connection = &mut self.connections[self.places[&event.id]];
                    if let (CmEventKind::Established(Some(peer)), Some(context)) =
                        (&event.kind, &self.context)
                    {
                        connection.address_to(context, peer)?;
                    }
                    connection.is_up = true;
                    up += 1;
                }
                Some(DialOutcome::Refused { event, .. })
                    if up == 0 && means_no_listener(&event) =>
                {
                    return Ok(RouteOutcome::NobodyListening);
                }
                Some(DialOutcome::Refused { event, .. }) => {
                    return Err(self.refusal(&route, &event, up));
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

    fn refusal(&self, route: &Route, event: &CmEvent, up: usize) -> Error {
        let (place, name) = (
            format!("{} port {}", route.to.ip(), route.to.port()),
            self.test.tool.name(),
        );
        if PrivateData::is_from_cqtrace(&event.private_data) {
            return Error::failed(format!(
                "the program on {place} is `cqtrace serve`, not {name}"
            ))
            .help(format!(
                "use `cqtrace run` here, or start `cqtrace {name}` there"
            ));
        }
        let is_iwarp = self
            .context
            .as_ref()
            .is_some_and(|context| context.pd.device().is_iwarp());
        let help = match is_iwarp && event.status == -libc::EINVAL {
            true => {
                "ucmatose's server sends first, which can be too soon for iWARP: use `cqtrace ucmatose` there"
            }
            false => "give both ends the same -c, and see the server's output",
        };
        Error::failed(format!("cannot connect to {place}: {}", event.cause()))
            .noting(format_args!(
                "{up} of {} connections were made",
                self.wanted()
            ))
            .help(help)
    }

    pub fn migrate(&mut self) -> Result<()> {
        let channel = EventChannel::new()?;
        self.connections
            .iter()
            .try_for_each(|connection| connection.id().migrate(&channel))?;
        self.channel = channel;
        Ok(())
    }

    /// The server disconnects, and the client answers. Says whether that is over.
    pub fn disconnect(&mut self) -> bool {
        let is_server = self.test.side() == Side::Server;
        for connection in self
            .connections
            .iter_mut()
            .filter(|each| each.is_up && (is_server || each.peer_has_left))
        {
            connection.id().disconnect();
            connection.is_up = false;
        }
        self.connections
            .iter()
            .all(|connection| connection.peer_has_left)
    }
}

fn means_no_listener(event: &CmEvent) -> bool {
    const LOOKUP_UNSUPPORTED: i32 = 1;
    event.means_no_listener()
        || (matches!(event.kind, CmEventKind::Unreachable) && event.status == LOOKUP_UNSUPPORTED)
}
