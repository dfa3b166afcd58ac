//! The listener: admits clients, gives each a thread, and passes on their later connections.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use nix::poll::{PollFd, PollFlags};
use serde_json::Value;

use super::control::ForwardedRequests;
use super::host_settings::HostSettings;
use super::limits::{Ledger, Limits, Reservation};
use super::server_run::{Incoming, ServerRun};
use crate::connect::tcp::{TcpListeners, TcpRefusal, TcpRequest};
use crate::connect::{CmListeners, ForeignPeer, Listening, PrivateData, Purpose, encode_rejection};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Interrupt, Notifier, spawn_scoped, wait_for};
use crate::plan::Plan;
use crate::rdma::{CmId, EventChannel};

/// How often to try again to listen on an address whose device has gone, or to release a removed device.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// With port 0: how many of TCP's free ports to try, in case rdma_cm has that number in use.
const MAX_PORT_TRIES: u32 = 8;

/// Answers a client's note. See [`super::Client::exchange_note`].
pub type NoteHandler = Arc<dyn Fn(Value) -> Value + Send + Sync>;

pub struct ServerSettings {
    pub listening: Listening,
    pub host: HostSettings,
    pub limits: Limits,
    /// The client addresses to admit. If it is empty, all are admitted.
    pub allow: Vec<IpNet>,
    /// Ends after the first run.
    pub once: bool,
    /// Without one, every note is answered with null.
    pub notes: Option<NoteHandler>,
}

impl ServerSettings {
    fn check_allowed(&self, address: Option<IpAddr>) -> Result<()> {
        let has = |range: &IpNet| address.is_some_and(|address| range.contains(&address));
        if self.allow.is_empty() || self.allow.iter().any(has) {
            return Ok(());
        }
        Err(Error::failed("this address is not among the server's --allow").help("add it there"))
    }
}

/// A run that has ended, or a client that was turned away.
pub struct Served {
    pub address: Option<IpAddr>,
    /// What the client calls itself.
    pub host: Option<String>,
    pub plan: Option<Plan>,
    /// Sent and received at this end.
    pub messages: u64,
    pub elapsed: Duration,
    pub error: Option<Error>,
    /// Set if the client was another program, or spoke another version of the protocol.
    pub foreign: Option<ForeignPeer>,
}

impl Served {
    pub(super) fn new(address: Option<IpAddr>) -> Self {
        Self {
            address,
            host: None,
            plan: None,
            messages: 0,
            elapsed: Duration::ZERO,
            error: None,
            foreign: None,
        }
    }

    fn failed(address: Option<IpAddr>, error: Error, foreign: Option<ForeignPeer>) -> Self {
        Self {
            error: Some(error),
            foreign,
            ..Self::new(address)
        }
    }
}

/// How the listener passes an rdma_cm run its later connections.
struct Forwarding {
    events: Arc<EventChannel>,
    requests: mpsc::Sender<(CmId, PrivateData)>,
    notifier: Notifier,
}

/// What the listener keeps of a run in progress.
struct ActiveRun<'scope> {
    address: Option<IpAddr>,
    forwarding: Option<Forwarding>,
    is_note: Arc<AtomicBool>,
    thread: ScopedJoinHandle<'scope, Served>,
}

/// Tells the listener that a run's thread has ended, even by a panic.
struct ExitGuard {
    run: u64,
    ended: mpsc::Sender<u64>,
    notifier: Notifier,
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        if self.ended.send(self.run).is_ok() {
            self.notifier.notify();
        }
    }
}

pub struct Server {
    settings: ServerSettings,
    port: u16,
    cm: Option<CmListeners>,
    tcp: TcpListeners,
    ledger: Ledger,
    run_ended: Notifier,
    clients: Arc<AtomicUsize>,
}

impl Server {
    pub fn bind(settings: ServerSettings) -> Result<Self> {
        let Listening { port, cm, tcp, .. } = &settings.listening;
        let mut tries_left = if *port == 0 && !tcp.is_empty() {
            MAX_PORT_TRIES
        } else {
            1
        };
        let (port, cm, tcp) = loop {
            let mut port = *port;
            let tcp = TcpListeners::bind(tcp, &mut port);
            let both = tcp.and_then(|tcp| {
                let cm = (!cm.is_empty()).then(|| CmListeners::bind(cm, &mut port));
                Ok((port, cm.transpose()?, tcp))
            });
            tries_left -= 1;
            if both.is_ok() || tries_left == 0 {
                break both?;
            }
        };
        Ok(Self {
            port,
            cm,
            tcp,
            ledger: Ledger::new(settings.limits),
            settings,
            run_ended: Notifier::new()?,
            clients: Arc::default(),
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The number of clients that are connected, for a run or a note. Another thread can read it during [`Self::serve`].
    pub fn clients(&self) -> Arc<AtomicUsize> {
        self.clients.clone()
    }

    /// Releases the device with this address if it is ever removed.
    pub fn watch_device_at(&mut self, address: SocketAddr) {
        if let Some(cm) = &mut self.cm {
            cm.watch_device_at(address);
        }
    }

    /// Serves until `stop`, which also ends the runs in progress, or with `once` until a run has ended.
    /// It fails if that run did, or if `stop` cut one short.
    pub fn serve(self, stop: &Interrupt, log: &dyn Fn(&Served)) -> Result<()> {
        let (ended_sender, ended) = mpsc::channel();
        std::thread::scope(|scope| {
            let mut serving = Serving {
                server: self,
                scope,
                stop,
                active: HashMap::new(),
                ended: ended_sender,
                outcome: None,
            };
            loop {
                serving.server.run_ended.clear();
                ended
                    .try_iter()
                    .filter_map(|run| serving.finish(run))
                    .for_each(|it| log(&it));
                if serving.is_closing() && serving.active.is_empty() {
                    return serving.outcome.unwrap_or(Ok(()));
                }
                (serving.take_requests(log))
                    .and_then(|()| serving.wait())
                    .inspect_err(|_| stop.raise())?;
            }
        })
    }
}

/// A server during [`Server::serve`].
struct Serving<'scope, 'env> {
    server: Server,
    scope: &'scope Scope<'scope, 'env>,
    stop: &'env Interrupt,
    active: HashMap<u64, ActiveRun<'scope>>,
    ended: mpsc::Sender<u64>,
    /// Set once a run has ended that ends the server too.
    outcome: Option<Result<()>>,
}

impl Serving<'_, '_> {
    fn is_closing(&self) -> bool {
        self.stop.is_raised() || self.outcome.is_some()
    }

    /// Joins a thread that has ended. Returns what to log, which for a note is nothing.
    fn finish(&mut self, run: u64) -> Option<Served> {
        let run = self.active.remove(&run)?;
        let panicked = |_| Served::failed(run.address, Error::panicked("the run's thread"), None);
        let served = run.thread.join().unwrap_or_else(panicked);
        if run.is_note.load(Relaxed) {
            return None;
        }
        if self.server.settings.once || self.stop.is_raised() {
            let kind = if self.stop.is_raised() {
                ErrorKind::Interrupted
            } else {
                ErrorKind::Failed
            };
            self.outcome =
                Some((served.error.clone()).map_or(Ok(()), |error| Err(error.of_kind(kind))));
        }
        Some(served)
    }

    fn take_requests(&mut self, log: &dyn Fn(&Served)) -> Result<()> {
        while let Some(cm) = &mut self.server.cm
            && let Some((id, private_data)) = cm.next_request()?
        {
            self.take_cm_request(id, &private_data).inspect(log);
        }
        let Server { tcp, settings, .. } = &mut self.server;
        for outcome in tcp.advance(|peer| settings.check_allowed(Some(peer))) {
            let refused = match outcome {
                Ok(request) => self.take_tcp_request(request),
                Err(TcpRefusal {
                    peer,
                    error,
                    foreign,
                }) => Some(Served::failed(Some(peer), error, foreign)),
            };
            refused.inspect(log);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.server.clients.store(self.active.len(), Relaxed);
        let mut timeout = match self.server.cm.as_mut().map(CmListeners::recover) {
            Some(false) => RETRY_INTERVAL,
            _ => Duration::from_secs(3600),
        };
        let Server {
            cm, tcp, run_ended, ..
        } = &self.server;
        if let Some(deadline) = tcp.next_deadline() {
            timeout = timeout.min(deadline.saturating_duration_since(Instant::now()));
        }
        // With no run left to end, a stop that came since the last look must still wake this thread.
        let stop = (!self.is_closing() || self.active.is_empty()).then(|| self.stop.as_fd());
        let inputs = [Some(run_ended.as_fd()), cm.as_ref().map(AsFd::as_fd), stop];
        let inputs = inputs
            .into_iter()
            .flatten()
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        wait_for(
            &mut inputs.chain(tcp.poll_fds()).collect::<Vec<_>>(),
            timeout,
        )
    }

    /// Returns the client that was refused, if one was.
    fn take_cm_request(&mut self, id: CmId, private_data: &[u8]) -> Option<Served> {
        let address = id.peer_address().map(|address| address.ip().to_canonical());
        let refuse = |id: CmId, error, foreign| {
            id.reject(&encode_rejection(&error));
            Some(Served::failed(address, error, foreign))
        };
        if let Err(error) = self.server.settings.check_allowed(address) {
            return refuse(id, error, None);
        }
        let private_data = match PrivateData::decode(private_data) {
            Ok(private_data) => private_data,
            Err(foreign) => {
                let error = foreign.error("the client", "for ucmatose, use `cqtrace ucmatose`");
                return refuse(id, error, Some(foreign));
            }
        };
        let run = private_data.run;
        if private_data.purpose != Purpose::Control || self.active.contains_key(&run) {
            // A request that cannot be forwarded is rejected by dropping it. Its run reports that, so it is not logged here.
            if let Some(run) = self.active.get(&run).filter(|run| run.address == address)
                && let Some(forwarding) = &run.forwarding
                && id.migrate(&forwarding.events).is_ok()
                && forwarding.requests.send((id, private_data)).is_ok()
            {
                forwarding.notifier.notify();
            }
            return None;
        }
        let prepared = self.admit(run).and_then(|reservation| {
            let (events, notifier) = (EventChannel::new()?, Notifier::new()?);
            id.migrate(&events)?;
            Ok((reservation, events, notifier))
        });
        let (reservation, events, notifier) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return refuse(id, error, None),
        };
        if let Some(address) = id.local_address() {
            self.server.watch_device_at(address);
        }
        let (requests, forwarded_requests) = mpsc::channel();
        let incoming = Incoming::Cm {
            id: Arc::new(id),
            events: events.clone(),
            forwarded: ForwardedRequests {
                requests: forwarded_requests,
                notifier: notifier.clone(),
            },
        };
        let forwarding = Forwarding {
            events,
            requests,
            notifier,
        };
        self.start(run, address, reservation, incoming, Some(forwarding))
    }

    /// Returns the client that was refused, if one was.
    fn take_tcp_request(&mut self, request: TcpRequest) -> Option<Served> {
        let (run, address) = (request.run, Some(request.peer()));
        match self.admit(run) {
            Ok(reservation) => {
                let local = self.server.settings.listening.local.clone();
                self.start(
                    run,
                    address,
                    reservation,
                    Incoming::Tcp { request, local },
                    None,
                )
            }
            Err(error) => {
                request.reject(&error);
                Some(Served::failed(address, error, None))
            }
        }
    }

    fn admit(&self, run: u64) -> Result<Reservation> {
        let has_run = self.active.values().any(|run| !run.is_note.load(Relaxed));
        if self.is_closing() || (self.server.settings.once && has_run) {
            return Err(Error::failed(
                "the server takes no more runs: it is stopping, or has --once",
            )
            .help("start another"));
        }
        // The ledger forgets a run a moment before its thread ends.
        if self.active.contains_key(&run) {
            return Err(Error::failed("another run has the same id").help("run again"));
        }
        self.server.ledger.admit(run)
    }

    /// Starts a run's thread. Returns the client if that fails.
    fn start(
        &mut self,
        run: u64,
        address: Option<IpAddr>,
        reservation: Reservation,
        incoming: Incoming,
        forwarding: Option<Forwarding>,
    ) -> Option<Served> {
        let is_note = Arc::<AtomicBool>::default();
        let server_run = ServerRun {
            run,
            address,
            reservation,
            host: self.server.settings.host.clone(),
            stop: self.stop.clone(),
            notes: self.server.settings.notes.clone(),
            is_note: is_note.clone(),
        };
        let exit_guard = ExitGuard {
            run,
            ended: self.ended.clone(),
            notifier: self.server.run_ended.clone(),
        };
        let serve = move || {
            let _exit_guard = exit_guard;
            server_run.serve(incoming)
        };
        match spawn_scoped(self.scope, "run", serve) {
            Ok(thread) => {
                self.active.insert(
                    run,
                    ActiveRun {
                        address,
                        forwarding,
                        is_note,
                        thread,
                    },
                );
                None
            }
            Err(error) => Some(Served::failed(address, error, None)),
        }
    }
}
