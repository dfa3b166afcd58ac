//! The listener: admits clients, gives each a thread, and passes on their later connections.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use ipnet::IpNet;

use super::data_connector::ForwardedRequests;
use super::host_settings::HostSettings;
use super::limits::{Ledger, Limits};
use super::server_run::ServerRun;
use crate::connect::{PrivateData, Purpose, encode_rejection, listen, wildcard_addresses};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Interrupt, Notifier, spawn_scoped, wait_for_input};
use crate::plan::Plan;
use crate::rdma::{CmEvent, CmEventKind, CmId, EventChannel, PortSpace};

/// How often to try again to listen on an address whose device has gone, or to release a removed device.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub struct ServerSettings {
    /// They all have the same port. If that is 0, a free one is chosen.
    pub addresses: Vec<SocketAddr>,
    pub host: HostSettings,
    pub limits: Limits,
    /// The client addresses to admit. If it is empty, all are admitted.
    pub allow: Vec<IpNet>,
    /// Ends after the first run.
    pub once: bool,
}

impl ServerSettings {
    /// Every address of every device.
    pub fn everywhere(port: u16) -> Vec<SocketAddr> {
        wildcard_addresses(port)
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
}

impl Served {
    pub(super) fn new(id: &CmId) -> Self {
        let address = id.peer_address().map(|address| address.ip().to_canonical());
        Self {
            address,
            host: None,
            plan: None,
            messages: 0,
            elapsed: Duration::ZERO,
            error: None,
        }
    }
}

/// What the listener keeps of a run in progress.
struct ActiveRun<'scope> {
    address: Option<IpAddr>,

    events: Arc<EventChannel>,
    requests: mpsc::Sender<(CmId, PrivateData)>,
    notifier: Notifier,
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
    events: Arc<EventChannel>,
    /// An id is missing while its device is.
    listeners: Vec<(SocketAddr, Option<CmId>)>,
    /// One id on each device that has been used, to receive its DEVICE_REMOVAL event. librdmacm keeps such a device
    /// open, which would block its removal for ever, so the server then releases it.
    watchers: Vec<CmId>,
    /// Watchers of removed devices that runs still use.
    removed: Vec<CmId>,
    ledger: Ledger,
    run_ended: Notifier,
}

impl Server {
    pub fn bind(settings: ServerSettings) -> Result<Self> {
        let events = EventChannel::new()?;
        let mut listeners = Vec::<(SocketAddr, Option<CmId>)>::new();
        for mut address in settings.addresses.iter().copied() {
            address.set_port(
                listeners
                    .first()
                    .map_or(address.port(), |(first, _)| first.port()),
            );
            let id = listen(&events, PortSpace::Tcp, address)?;
            address.set_port(
                id.local_address()
                    .map_or(address.port(), |bound| bound.port()),
            );
            listeners.push((address, Some(id)));
        }
        Ok(Self {
            events,
            listeners,
            watchers: Vec::new(),
            removed: Vec::new(),
            ledger: Ledger::new(settings.limits),
            settings,
            run_ended: Notifier::new()?,
        })
    }

    pub fn port(&self) -> u16 {
        self.listeners[0].0.port()
    }

    /// Releases the device with this address if it is ever removed.
    pub fn watch_device_at(&mut self, address: SocketAddr) {
        let is_new = |new: &CmId| {
            !self
                .watchers
                .iter()
                .any(|watcher| watcher.device_key() == new.device_key())
        };
        self.watchers
            .extend(CmId::watching(&self.events, address).filter(is_new));
    }

    /// Serves until `stop`, which also ends the runs in progress, or with `once` until a run has ended.
    /// It fails if that run did, or if `stop` cut one short.
    pub fn serve(mut self, stop: &Interrupt, log: &dyn Fn(&Served)) -> Result<()> {
        let (ended_sender, ended) = mpsc::channel();
        std::thread::scope(|scope| {
            let mut active = HashMap::<u64, ActiveRun>::new();
            let mut outcome = None;
            loop {
                self.run_ended.clear();
                for run in ended.try_iter().filter_map(|run| active.remove(&run)) {
                    let served = run.thread.join().unwrap_or_else(|_| panicked(run.address));
                    log(&served);
                    if self.settings.once || stop.is_raised() {
                        let kind = if stop.is_raised() {
                            ErrorKind::Interrupted
                        } else {
                            ErrorKind::Failed
                        };
                        outcome = Some(
                            served
                                .error
                                .map_or(Ok(()), |error| Err(error.of_kind(kind))),
                        );
                    }
                }
                let is_closing = stop.is_raised() || outcome.is_some();
                if is_closing && active.is_empty() {
                    return outcome.unwrap_or(Ok(()));
                }
                while let Some(event) = self.events.next_event().inspect_err(|_| stop.raise())? {
                    let is_full = is_closing || (self.settings.once && !active.is_empty());
                    let admit = |server: &mut Self, id, run| {
                        server.admit(scope, id, run, stop, &ended_sender, is_full)
                    };
                    if let Some(refused) = self.take_event(event, &mut active, admit) {
                        log(&refused);
                    }
                }
                self.removed = std::mem::take(&mut self.removed)
                    .into_iter()
                    .filter_map(CmId::release_device)
                    .collect();
                for (address, id) in self.listeners.iter_mut().filter(|(_, id)| id.is_none()) {
                    *id = listen(&self.events, PortSpace::Tcp, *address).ok();
                }
                let timeout = if self.removed.is_empty()
                    && self.listeners.iter().all(|(_, id)| id.is_some())
                {
                    Duration::from_secs(3600)
                } else {
                    RETRY_INTERVAL
                };
                let events = self.events.as_fd();
                let run_ended = self.run_ended.as_fd();
                wait_for_input(
                    [
                        events,
                        run_ended,
                        if is_closing { events } else { stop.as_fd() },
                    ],
                    timeout,
                )?;
            }
        })
    }

    /// Handles one event of the listeners. Returns the client that was refused, if one was.
    fn take_event<'scope>(
        &mut self,
        event: CmEvent,
        active: &mut HashMap<u64, ActiveRun<'scope>>,
        admit: impl FnOnce(&mut Self, CmId, u64) -> Result<ActiveRun<'scope>, (Option<CmId>, Error)>,
    ) -> Option<Served> {
        let CmEventKind::ConnectRequest(id) = event.kind else {
            if matches!(event.kind, CmEventKind::DeviceRemoved) {
                self.removed.extend(
                    self.watchers
                        .extract_if(.., |watcher| watcher.key() == event.id),
                );
                for (_, id) in &mut self.listeners {
                    id.take_if(|id| id.key() == event.id);
                }
            }
            return None;
        };
        let served = Served::new(&id);
        let is_allowed = self.settings.allow.is_empty()
            || served.address.is_some_and(|address| {
                self.settings
                    .allow
                    .iter()
                    .any(|range| range.contains(&address))
            });
        let (id, error) = match PrivateData::decode(&event.private_data) {
            _ if !is_allowed => (
                Some(id),
                Error::failed("this address is not among the server's --allow")
                    .help("add it there"),
            ),
            Err(foreign) => (
                Some(id),
                foreign.error("the client", "for ucmatose, use `cqtrace ucmatose`"),
            ),
            Ok(PrivateData {
                purpose: Purpose::Control,
                run,
                ..
            }) if !active.contains_key(&run) => match admit(self, id, run) {
                Ok(admitted) => {
                    active.insert(run, admitted);
                    return None;
                }
                Err(refused) => refused,
            },
            Ok(private_data) => {
                // A request that cannot be forwarded is rejected by dropping it. Its run reports that, so it is not logged here.
                if let Some(run) = active.get(&private_data.run)
                    && run.address == served.address
                    && id.migrate(&run.events).is_ok()
                    && run.requests.send((id, private_data)).is_ok()
                {
                    run.notifier.notify();
                }
                return None;
            }
        };
        if let Some(id) = id {
            id.reject(&encode_rejection(&error));
        }
        Some(Served {
            error: Some(error),
            ..served
        })
    }

    /// Starts a run. On failure it returns the id if it still has it, so that the request can be rejected with the reason.
    fn admit<'scope>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        id: CmId,
        run: u64,
        stop: &Interrupt,
        ended_sender: &mpsc::Sender<u64>,
        is_full: bool,
    ) -> Result<ActiveRun<'scope>, (Option<CmId>, Error)> {
        let prepare = || {
            if is_full {
                return Err(Error::failed(
                    "the server takes no more runs: it is stopping, or has --once",
                )
                .help("start another"));
            }
            let reservation = self.ledger.admit(run)?;
            let events = EventChannel::new()?;
            let notifier = Notifier::new()?;
            id.migrate(&events)?;
            Ok((reservation, events, notifier))
        };
        let (reservation, events, notifier) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err((Some(id), error)),
        };
        if let Some(address) = id.local_address() {
            self.watch_device_at(address);
        }
        let address = Served::new(&id).address;
        let (requests, forwarded_requests) = mpsc::channel();
        let forwarded = ForwardedRequests {
            requests: forwarded_requests,
            notifier: notifier.clone(),
        };
        let server_run = ServerRun {
            id: Arc::new(id),
            events: events.clone(),
            run,
            reservation,
            forwarded,
            host: self.settings.host.clone(),
            stop: stop.clone(),
        };
        let exit_guard = ExitGuard {
            run,
            ended: ended_sender.clone(),
            notifier: self.run_ended.clone(),
        };
        let serve = move || {
            let _exit_guard = exit_guard;
            server_run.serve()
        };
        let thread = spawn_scoped(scope, "run", serve).map_err(|error| (None, error))?;
        Ok(ActiveRun {
            address,
            events,
            requests,
            notifier,
            thread,
        })
    }
}

fn panicked(address: Option<IpAddr>) -> Served {
    let error = Error::panicked("the run's thread");
    Served {
        address,
        host: None,
        plan: None,
        messages: 0,
        elapsed: Duration::ZERO,
        error: Some(error),
    }
}
