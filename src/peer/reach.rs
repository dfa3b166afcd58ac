//! Makes the control connection: finds the server's address, and waits for it to be listening.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::control::Control;
use super::dial::{Dialer, Route, Step};
use super::greeting::{Greeting, Purpose, decode_rejection};
use crate::engine::wait_for_input;
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::plan::Side;
use crate::rdma::{
    CmEvent, CmEventKind, ConnectParams, Device, DeviceName, EventChannel, LocalAddress, Pd,
    Service, lookup_host,
};
use crate::units::format_duration;

const RETRY_PAUSE: Duration = Duration::from_millis(50);
const NOT_A_SERVER: &str =
    "run `cqtrace serve` there, on this --port; for ucmatose, use `cqtrace ucmatose`";

/// `--bind` and `--device`.
#[derive(Clone, Debug, Default)]
pub struct LocalChoice {
    pub bind: Option<String>,
    pub device: Option<DeviceName>,
}

impl LocalChoice {
    /// The chosen addresses, with port 0. None if the choice is left to rdma_cm.
    pub fn addresses(&self, patience: Duration) -> Result<Vec<SocketAddr>> {
        match (&self.bind, &self.device) {
            (Some(host), _) => lookup_host(host, 0, patience),
            (None, Some(device)) => Ok(LocalAddress::usable(Some(device))?
                .iter()
                .map(|local| local.address)
                .collect()),
            (None, None) => Ok(Vec::new()),
        }
    }
}

fn is_link_local(address: &SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local())
}

/// Each of the server's addresses, from the local one that suits it.
pub fn routes(to: &[SocketAddr], from: &[SocketAddr]) -> Result<Vec<Route>> {
    let route = |&to: &SocketAddr| {
        let same_family = from.iter().filter(|from| from.is_ipv6() == to.is_ipv6());
        let suited = same_family
            .min_by_key(|from| is_link_local(from) != is_link_local(&to))
            .copied();
        (from.is_empty() || suited.is_some()).then_some(Route {
            service: Service::Rc,
            from: suited,
            to,
            tos: None,
            ack_timeout: None,
        })
    };
    let routes: Vec<Route> = to.iter().filter_map(route).collect();
    if routes.is_empty() {
        return Err(Error::usage(
            "the server's address and the local one are not both IPv4 or both IPv6",
        )
        .help("change --bind or --device, or give the server's other address"));
    }
    Ok(routes)
}

pub struct Reach<'a> {
    pub run: u64,
    pub timeout: Duration,
    pub interrupt: &'a Interrupt,
}

/// What came of trying one route.
pub enum RouteOutcome<T> {
    Connected(T),
    NobodyListening,
    /// Another of the host's addresses may do.
    Unreachable(Error),
}

/// Tries each route in turn, again and again while nobody listens, so that the client may start first.
/// `attempt` is given the deadline, and `remedy` says what to start there.
pub fn keep_trying<T>(
    mut routes: Vec<Route>,
    timeout: Duration,
    interrupt: &Interrupt,
    remedy: &str,
    mut attempt: impl FnMut(Route, Instant) -> Result<RouteOutcome<T>>,
) -> Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        let (mut unreachable, mut worth_retrying) = (None, Vec::new());
        for route in routes {
            match attempt(route, deadline)? {
                RouteOutcome::Connected(connection) => return Ok(connection),
                RouteOutcome::NobodyListening => worth_retrying.push(route),
                RouteOutcome::Unreachable(error) => unreachable = unreachable.or(Some(error)),
            }
            interrupt.check()?;
        }
        routes = worth_retrying;
        let Some(Route { to, .. }) = routes.first() else {
            return Err(unreachable.expect("there was a route"));
        };
        if Instant::now() + RETRY_PAUSE >= deadline {
            let (host, port, waited) = (to.ip(), to.port(), format_duration(timeout));
            return Err(Error::failed(format!(
                "nobody is listening on {host} port {port}, after {waited} of trying"
            ))
            .help(remedy));
        }
        wait_for_input([interrupt.as_fd()], RETRY_PAUSE)?;
    }
}

impl Reach<'_> {
    /// `waiting` is called whenever nobody is listening yet.
    pub fn connect(
        &self,
        routes: Vec<Route>,
        mut waiting: impl FnMut(),
    ) -> Result<(Control, Arc<Pd>)> {
        let remedy = "start `cqtrace serve` there, with the same --port";
        keep_trying(
            routes,
            self.timeout,
            self.interrupt,
            remedy,
            |route, deadline| {
                let attempt = self.attempt(route, deadline)?;
                if matches!(attempt, RouteOutcome::NobodyListening) {
                    waiting();
                }
                Ok(attempt)
            },
        )
    }

    fn attempt(&self, route: Route, deadline: Instant) -> Result<RouteOutcome<(Control, Arc<Pd>)>> {
        // The last try may start just before the deadline, and deserves its answer.
        let deadline = deadline.max(Instant::now() + Duration::from_secs(1));
        let channel = EventChannel::new()?;
        let mut dialer = Dialer::new(&channel, self.timeout.min(Duration::from_secs(4)));
        let (mut step, mut prepared) = (dialer.start((), route), None);
        loop {
            match step {
                Err(error) => return Ok(RouteOutcome::Unreachable(error)),
                Ok(Step::Wait) => {}
                Ok(Step::Prepare((), id)) => {
                    let pd = Pd::new(&Device::of(&id)?)?;
                    let control = Control::new(Side::Client, &id, &pd, &channel, self.timeout)?;
                    let greeting = Greeting {
                        purpose: Purpose::Control,
                        run: self.run,
                        index: 0,
                    }
                    .encode();
                    let params = ConnectParams {
                        private_data: &greeting,
                        ..ConnectParams::default()
                    };
                    step = Ok(dialer.connect(control.qp(), params)?);
                    prepared = Some((control, pd));
                    continue;
                }
                Ok(Step::Established((), _, event)) => {
                    Greeting::decode(&event.private_data)
                        .map_err(|stranger| stranger.error(listener(&route), NOT_A_SERVER))?;
                    let (mut control, pd) = prepared.expect("it had a queue pair to connect");
                    control.pulse.heard();
                    control.pulse.moved();
                    return Ok(RouteOutcome::Connected((control, pd)));
                }
                Ok(Step::Refused((), event)) if event.means_no_listener() => {
                    return Ok(RouteOutcome::NobodyListening);
                }
                Ok(Step::Refused((), event)) => return Err(refusal(&route, &event)),
            }
            step = loop {
                self.interrupt.check()?;
                if let Some(event) = channel.next_event()? {
                    break dialer.advance(event);
                }
                let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                    let waited = format_duration(self.timeout);
                    break Err(Error::failed(format!("{} did not answer a connection request within {waited}", route.to.ip()))
                        .help("check that it has an RDMA device at that address, that its server is not frozen, and that the link is up"));
                };
                wait_for_input([channel.as_fd(), self.interrupt.as_fd()], left)?;
            };
        }
    }
}

fn listener(route: &Route) -> String {
    format!("the program on {} port {}", route.to.ip(), route.to.port())
}

/// Why a request on this route was not accepted.
pub fn refusal(route: &Route, event: &CmEvent) -> Error {
    const BY_THE_PROGRAM: i32 = 28;
    match decode_rejection(&event.private_data) {
        Ok(reason) => reason.within(format_args!("{} refused the connection", route.to.ip())),
        Err(stranger) if Greeting::is_from_cqtrace(&event.private_data) => {
            stranger.error(listener(route), NOT_A_SERVER)
        }
        Err(_)
            if matches!(event.kind, CmEventKind::Rejected) && matches!(-event.status, libc::ECONNRESET)
                || event.status == BY_THE_PROGRAM =>
        {
            Error::failed(format!(
                "{} rejected the connection without a reason: it is not cqtrace, or it has just ended",
                listener(route)
            ))
            .help(NOT_A_SERVER)
        }
        Err(_) => {
            Error::failed(format!("cannot connect to {} port {}: {}", route.to.ip(), route.to.port(), event.cause()))
                .help("check that the server is running, and that the link is up")
        }
    }
}
