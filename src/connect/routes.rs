//! Which addresses to dial from and to, and trying them until one answers.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::Route;
use crate::error::{Error, Result};
use crate::os::{Interrupt, wait_for_input};
use crate::rdma::{PortSpace, QpType};
use crate::units::format_duration;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

fn is_link_local(address: &SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local())
}

/// Pairs each of the server's addresses with a local one of the same family and, if possible, the
/// same scope.
pub fn routes(to: &[SocketAddr], from: &[SocketAddr]) -> Result<Vec<Route>> {
    let route = |&to: &SocketAddr| {
        let same_family = from.iter().filter(|from| from.is_ipv6() == to.is_ipv6());
        let source = same_family
            .min_by_key(|from| is_link_local(from) != is_link_local(&to))
            .copied();
        if !from.is_empty() && source.is_none() {
            return None;
        }
        Some(Route {
            qp_type: QpType::Rc,
            port_space: PortSpace::Tcp,
            from: source,
            to,
            tos: None,
            ack_timeout: None,
            udp_port: None,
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

/// The result of trying one route.
pub enum RouteOutcome<T> {
    Connected(T),
    NobodyListening,
    /// This route failed, but another of the host's addresses may work.
    Unreachable(Error),
}

/// Tries each route in turn, and retries while nobody is listening, so that the client may start
/// first. `attempt` is given the deadline. `remedy` says what to start on the server.
pub fn connect_with_retries<T>(
    mut routes: Vec<Route>,
    timeout: Duration,
    interrupt: &Interrupt,
    remedy: &str,
    mut attempt: impl FnMut(Route, Instant) -> Result<RouteOutcome<T>>,
) -> Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        let mut unreachable = None;
        let mut worth_retrying = Vec::new();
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
            let host = to.ip();
            let port = to.port();
            let waited = format_duration(timeout);
            return Err(Error::failed(format!(
                "nobody is listening on {host} port {port}, after {waited} of trying"
            ))
            .help(remedy));
        }
        wait_for_input([interrupt.as_fd()], RETRY_PAUSE)?;
    }
}
