//! The server's side of the TCP handshake. Until its whole offer is in, a connection has no thread and no place among the
//! clients, so that silent and stray ones hold up nothing.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, Backlog, SockaddrStorage, sockopt};

use super::choose::{Candidates, choose};
use super::dial::new_socket;
use super::{Answer, ChosenPath, FrameStream, LocalPort, MAX_HANDSHAKE_BYTES, Offer, random_psn};
use crate::connect::{ForeignPeer, LocalChoice, PrivateData, Purpose};
use crate::error::{Error, Result};
use crate::os::os_failure;
use crate::rdma::DeviceName;
use crate::units::format_duration;

/// The most connections that may be waiting to send their offers.
const MAX_PENDING: usize = 128;
const OFFER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to stop accepting when the process has no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
const NOT_A_CLIENT: &str = "only `--connect tcp` belongs on this port; --allow keeps others out";

/// A connection that has been accepted.
struct Accepted {
    stream: FrameStream,
    peer: IpAddr,
}

struct Pending {
    connection: Accepted,
    run: Option<u64>,
    deadline: Instant,
}

/// A client whose offer has arrived.
pub struct TcpRequest {
    connection: Accepted,
    pub run: u64,
    offer: Offer,
}

/// A connection that was closed before it became a request.
pub struct TcpRefusal {
    pub peer: IpAddr,
    pub error: Error,
    pub foreign: Option<ForeignPeer>,
}

pub struct TcpListeners {
    sockets: Vec<TcpListener>,
    /// The oldest first.
    pending: Vec<Pending>,
    paused_until: Option<Instant>,
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = new_socket(address)?;
    // A server that is started again must not wait for its last connections to leave TIME_WAIT.
    socket::setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    if address.is_ipv6() {
        socket::setsockopt(&socket, sockopt::Ipv6V6Only, &true)?;
    }
    socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    socket::listen(&socket, Backlog::MAXCONN)?;
    Ok(socket.into())
}

fn cannot_listen(address: SocketAddr, error: &io::Error) -> Error {
    let failure = os_failure(format_args!("listen on TCP address {address}"), error);
    match error.kind() {
        io::ErrorKind::AddrInUse => Error::failed(format!("TCP port {} is in use", address.port()))
            .help("choose another with --port, or stop its owner: `ss -tlnp` names it"),
        io::ErrorKind::AddrNotAvailable => failure.help("give --bind one of this host's addresses"),
        io::ErrorKind::PermissionDenied => {
            failure.help("ports below 1024 are for root: choose another with --port")
        }
        _ => failure,
    }
}

impl TcpListeners {
    /// Listens on `port` of each address. If that is 0, it becomes the free one that was chosen.
    pub fn bind(addresses: &[SocketAddr], port: &mut u16) -> Result<Self> {
        let mut sockets = Vec::new();
        for mut address in addresses.iter().copied() {
            address.set_port(*port);
            let socket = listen(address).map_err(|error| cannot_listen(address, &error))?;
            *port = socket.local_addr().map_or(*port, |bound| bound.port());
            sockets.push(socket);
        }
        Ok(Self {
            sockets,
            pending: Vec::new(),
            paused_until: None,
        })
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listening = self.sockets.iter().filter(|_| self.paused_until.is_none());
        listening
            .map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN))
            .chain(self.pending.iter().map(|it| it.connection.stream.poll_fd()))
    }

    /// When [`Self::advance`] has something to do even if no descriptor is ready.
    pub fn next_deadline(&self) -> Option<Instant> {
        let oldest = self.pending.first().map(|oldest| oldest.deadline);
        oldest.into_iter().chain(self.paused_until).min()
    }

    /// Accepts and reads without waiting, and returns the connections that have left the handshake, one way or the
    /// other. `check_peer` refuses an address before anything is read from it.
    pub fn advance(
        &mut self,
        check_peer: impl Fn(IpAddr) -> Result<()>,
    ) -> Vec<Result<TcpRequest, TcpRefusal>> {
        let now = Instant::now();
        let mut outcomes = Vec::new();
        for connection in self.accept(now) {
            match check_peer(connection.peer) {
                Ok(()) => self.pending.push(Pending {
                    connection,
                    run: None,
                    deadline: now + OFFER_TIMEOUT,
                }),
                Err(error) => outcomes.push(Err(connection.refuse(error))),
            }
        }
        for mut pending in std::mem::take(&mut self.pending) {
            match pending.read_offer(now) {
                Ok(Some((run, offer))) => outcomes.push(Ok(TcpRequest {
                    connection: pending.connection,
                    run,
                    offer,
                })),
                Ok(None) => self.pending.push(pending),
                Err((error, foreign)) => outcomes.push(Err(TcpRefusal {
                    foreign,
                    ..pending.connection.refuse(error)
                })),
            }
        }
        while self.pending.len() > MAX_PENDING {
            let error = Error::failed(format!("{MAX_PENDING} connections are waiting to speak"));
            let dropped = self.pending.remove(self.oldest_of_busiest_peer());
            outcomes.push(Err(dropped.connection.refuse(error.help(NOT_A_CLIENT))));
        }
        outcomes
    }

    /// Takes only a few at a time, so that a flood of connections leaves time for the rest of the server's work.
    fn accept(&mut self, now: Instant) -> Vec<Accepted> {
        self.paused_until.take_if(|until| *until <= now);
        let mut accepted = Vec::new();
        for socket in &self.sockets {
            for _ in 0..MAX_PENDING / 8 {
                match socket.accept() {
                    Ok((socket, peer)) => accepted.extend(FrameStream::new(socket).map(|stream| {
                        let peer = peer.ip().to_canonical();
                        Accepted { stream, peer }
                    })),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(_) => {
                        self.paused_until = Some(now + ACCEPT_PAUSE);
                        break;
                    }
                }
            }
        }
        accepted
    }

    /// One host's flood then displaces only its own connections.
    fn oldest_of_busiest_peer(&self) -> usize {
        let peers = || self.pending.iter().map(|it| it.connection.peer);
        let others = |peer| peers().filter(|&other| other != peer).count();
        let oldest = peers().enumerate().min_by_key(|&(_, peer)| others(peer));
        oldest.map_or(0, |(place, _)| place)
    }
}

/// Why a connection gave no offer, and what it seems to be instead of a client.
type NoOffer = (Error, Option<ForeignPeer>);

impl Pending {
    /// The run's id and the offer, once they have come.
    fn read_offer(&mut self, now: Instant) -> Result<Option<(u64, Offer)>, NoOffer> {
        let stream = &mut self.connection.stream;
        let stray = |what: String| (Error::failed(what).help(NOT_A_CLIENT), None);
        stream.receive();
        if self.run.is_none() {
            let greeting = stream.take_greeting();
            let refusal =
                |foreign: ForeignPeer| (foreign.error("the client", NOT_A_CLIENT), Some(foreign));
            self.run = greeting.map_err(refusal)?.map(|greeting| greeting.run);
        }
        if let Some(run) = self.run
            && let Some(frame) = stream
                .take_frame(MAX_HANDSHAKE_BYTES)
                .map_err(|it| (it, None))?
        {
            let offer = serde_json::from_slice(frame);
            return Ok(Some((
                run,
                offer.map_err(|it| stray(format!("the client's offer is unreadable: {it}")))?,
            )));
        }
        if stream.is_closed() {
            return Err(stray(
                "the connection was closed before any request".to_owned(),
            ));
        }
        if now >= self.deadline {
            let waited = format_duration(OFFER_TIMEOUT);
            return Err(stray(format!(
                "the connection made no request within {waited}"
            )));
        }
        Ok(None)
    }
}

impl Accepted {
    fn answer(&mut self, run: u64, answer: &Result<Answer>) {
        self.stream.queue_greeting(PrivateData {
            purpose: Purpose::Control,
            run,
            index: 0,
        });
        let json = serde_json::to_vec(answer).expect("an answer has only string keys");
        self.stream.send(&[&json]);
    }

    /// Sends the reason, which is small enough for an idle socket to take at once, and closes the connection.
    fn refuse(mut self, error: Error) -> TcpRefusal {
        self.answer(0, &Err(error.clone()));
        TcpRefusal {
            peer: self.peer,
            error,
            foreign: None,
        }
    }
}

impl TcpRequest {
    pub fn peer(&self) -> IpAddr {
        self.connection.peer
    }

    pub fn reject(self, error: &Error) {
        self.connection.refuse(error.clone());
    }

    /// Chooses both ends' ports, lets `prepare` set up this end's, and tells the client how that went.
    pub fn accept<T>(
        mut self,
        local: &LocalChoice,
        prepare: impl FnOnce(&ChosenPath) -> Result<T>,
    ) -> Result<(FrameStream, ChosenPath, T)> {
        let chosen = self.choose_path(local);
        match chosen.and_then(|(answer, path)| Ok((answer, prepare(&path)?, path))) {
            Ok((answer, prepared, path)) => {
                self.connection.answer(self.run, &Ok(answer));
                Ok((self.connection.stream, path, prepared))
            }
            Err(error) => Err(self.connection.refuse(error).error),
        }
    }

    /// The server's own choice, narrowed by the client's `--peer-device`.
    fn narrowed(&self, local: &LocalChoice) -> Result<LocalChoice> {
        let Some(asked) = &self.offer.peer_device else {
            return Ok(local.clone());
        };
        let mut asked: DeviceName = asked.parse().map_err(Error::failed)?;
        if let Some(own) = &local.device {
            asked.port = asked.port.or(own.port);
            if !own.matches(&asked.name, asked.port.unwrap_or(0)) {
                return Err(Error::unsupported(format!(
                    "--peer-device is {asked}, and the server serves only {own}"
                ))
                .help("leave out --peer-device, or the server's --device"));
            }
        }
        Ok(LocalChoice {
            device: Some(asked),
            ..local.clone()
        })
    }

    fn choose_path(&self, local: &LocalChoice) -> Result<(Answer, ChosenPath)> {
        let socket = self.connection.stream.socket();
        let address = socket
            .local_addr()
            .map_err(|error| os_failure("read a socket's address", &error))?
            .ip();
        let ports = LocalPort::all(&self.narrowed(local)?, 0, "--connect tcp")?;
        let offers: Vec<_> = ports.iter().map(|port| port.offer.clone()).collect();
        let (client, (port_place, gid_place)) = choose(
            Candidates {
                ports: &self.offer.ports,
                address: self.peer(),
            },
            Candidates {
                ports: &offers,
                address,
            },
        )?;
        let mut remote = self.offer.ports[client.0].clone();
        remote.gids = vec![remote.gids[client.1]];
        let mut local = ports[port_place]
            .with_gid(gid_place)
            .expect("it was among these");
        if let Some(pkey) = remote.pkey {
            local.join_partition(pkey)?;
        }
        let answer = Answer {
            client,
            server: local.offer.clone(),
            psn: random_psn(),
        };
        let path = ChosenPath {
            local,
            remote,
            address,
            psn: answer.psn,
            remote_psn: self.offer.psn,
            faster: None,
        };
        Ok((answer, path))
    }
}
