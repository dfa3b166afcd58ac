//! The client's side of the TCP handshake.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};

use super::path::faster_port;
use super::{Answer, ChosenPath, FrameStream, LocalPort, MAX_HANDSHAKE_BYTES, Offer, random_psn};
use crate::connect::{PrivateData, Purpose, Route, RouteOutcome};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Interrupt, os_failure, wait_for};
use crate::rdma::DeviceName;

const NOT_A_SERVER: &str = "run `cqtrace serve --tcp` there, on this --port";
/// The least time for an answer, even if the try began just before the deadline.
const MIN_WAIT: Duration = Duration::from_secs(1);

/// A socket that does not block, of this address's family.
pub(super) fn new_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::Inet,
        SocketAddr::V6(_) => AddressFamily::Inet6,
    };
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    Ok(socket::socket(family, SockType::Stream, flags, None)?)
}

/// Sleeps until `ready` or the deadline, and returns whether there was any time left.
fn wait(ready: PollFd, deadline: Instant, interrupt: &Interrupt) -> Result<bool> {
    let left = deadline.saturating_duration_since(Instant::now());
    wait_for(
        &mut [ready, PollFd::new(interrupt.as_fd(), PollFlags::POLLIN)],
        left,
    )?;
    interrupt.check()?;
    Ok(!left.is_zero())
}

fn connect(
    route: &Route,
    deadline: Instant,
    interrupt: &Interrupt,
) -> Result<io::Result<TcpStream>> {
    let socket = match new_socket(route.to) {
        Ok(socket) => TcpStream::from(socket),
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => return Ok(Err(error)),
        Err(error) => return Err(os_failure("open a TCP socket", &error)),
    };
    if let Some(from) = route.from {
        socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(from)).map_err(|errno| {
            Error::failed(format!(
                "cannot connect from {}: {}",
                from.ip(),
                errno.desc()
            ))
            .help("give --bind one of this host's addresses")
        })?;
    }
    match socket::connect(socket.as_raw_fd(), &SockaddrStorage::from(route.to)) {
        Ok(()) | Err(Errno::EINPROGRESS) => {}
        Err(errno) => return Ok(Err(errno.into())),
    }
    loop {
        let has_time = wait(
            PollFd::new(socket.as_fd(), PollFlags::POLLOUT),
            deadline,
            interrupt,
        )?;
        return Ok(match (socket.take_error(), socket.peer_addr()) {
            (Ok(Some(error)) | Err(error), _) => Err(error),
            // A socket that dials a free port of its own host can be given that very port, and connect to itself.
            (_, Ok(peer)) if socket.local_addr().is_ok_and(|local| local == peer) => {
                Err(io::ErrorKind::ConnectionRefused.into())
            }
            (_, Ok(_)) => Ok(socket),
            _ if has_time => continue,
            _ => Err(io::ErrorKind::TimedOut.into()),
        });
    }
}

/// Connects on one route, offers `ports`, and learns which of them the server chose.
pub fn dial(
    route: Route,
    run: u64,
    ports: &[LocalPort],
    peer_device: Option<&DeviceName>,
    deadline: Instant,
    interrupt: &Interrupt,
) -> Result<RouteOutcome<(FrameStream, ChosenPath)>> {
    let (to, port) = (route.to.ip(), route.to.port());
    let at_least_a_while = || deadline.max(Instant::now() + MIN_WAIT);
    let connected = connect(&route, at_least_a_while(), interrupt)?
        .and_then(|socket| Ok((socket.local_addr()?.ip(), FrameStream::new(socket)?)));
    let (address, mut stream) = match connected {
        Ok(connected) => connected,
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            return Ok(RouteOutcome::NobodyListening);
        }
        Err(error) => {
            return Ok(RouteOutcome::Unreachable(
                Error::failed(format!("cannot connect to {to} TCP port {port}: {error}"))
                    .help("check the address, that `ping` reaches it, and that no firewall blocks the port"),
            ));
        }
    };
    let offer = Offer {
        ports: ports.iter().map(|port| port.offer.clone()).collect(),
        peer_device: peer_device.map(ToString::to_string),
        psn: random_psn(),
    };
    stream.queue_greeting(PrivateData {
        purpose: Purpose::Control,
        run,
        index: 0,
    });
    stream.send(&[&serde_json::to_vec(&offer).expect("an offer has only string keys")]);

    let answer = await_answer(&mut stream, route.to, at_least_a_while(), interrupt)?;
    let (port_place, gid_place) = answer.client;
    let local = (ports.get(port_place))
        .and_then(|port| port.with_gid(gid_place))
        .filter(|_| answer.server.gids.len() == 1)
        .ok_or_else(|| unreadable(route.to, "it chose no port that was offered"))?;
    let path = ChosenPath {
        faster: faster_port(&offer.ports, &local.offer),
        local,
        remote: answer.server,
        address,
        psn: offer.psn,
        remote_psn: answer.psn,
    };
    Ok(RouteOutcome::Connected((stream, path)))
}

fn unreadable(server: SocketAddr, why: impl std::fmt::Display) -> Error {
    Error::failed(format!(
        "the answer of {} is unreadable: {why}",
        server.ip()
    ))
    .help("install the same release of cqtrace on both hosts")
}

fn await_answer(
    stream: &mut FrameStream,
    server: SocketAddr,
    deadline: Instant,
    interrupt: &Interrupt,
) -> Result<Answer> {
    let program = format!("the program on {} TCP port {}", server.ip(), server.port());
    let mut is_greeted = false;
    loop {
        let has_time = wait(stream.poll_fd(), deadline, interrupt)?;
        stream.flush();
        stream.receive();
        if !is_greeted {
            let greeting = stream.take_greeting();
            is_greeted = greeting
                .map_err(|it| it.error(&program, NOT_A_SERVER))?
                .is_some();
        }
        if is_greeted && let Some(frame) = stream.take_frame(MAX_HANDSHAKE_BYTES)? {
            return serde_json::from_slice::<Result<Answer>>(frame)
                .map_err(|error| unreadable(server, error))?
                .map_err(|reason| {
                    // Whatever its kind there, here it is no fault in the flags, and no interruption.
                    let kind = match reason.kind() {
                        ErrorKind::Unsupported => ErrorKind::Unsupported,
                        _ => ErrorKind::Failed,
                    };
                    let place = format!("{} refused the connection", server.ip());
                    reason.of_kind(kind).within(place)
                });
        }
        if stream.is_closed() {
            return Err(Error::failed(format!(
                "{program} closed the connection without an answer: it is not cqtrace, or has just ended"
            ))
            .help(NOT_A_SERVER));
        }
        if !has_time {
            return Err(Error::failed(format!(
                "{program} did not answer in time: it is not cqtrace, or is frozen"
            ))
            .help(format!(
                "{NOT_A_SERVER}; if it is only slow, raise --timeout"
            )));
        }
    }
}
