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
use crate::os::Interrupt;
use crate::os::Notifier;
use crate::os::spawn_scoped;
use crate::os::wait_for_input;
use crate::plan::Plan;
use crate::rdma::{CmEvent, CmEventKind, CmId, EventChannel, PortSpace};

/// How often to try for an address whose device has gone.
const RELISTEN: Duration = Duration::from_millis(250);

pub struct ServerSettings {
    /// All with one port. If that is 0, any free one.
    pub addresses: Vec<SocketAddr>,
    pub host: HostSettings,
    pub limits: Limits,
    /// If empty, anyone.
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

/// The listener's hold on a run.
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
    left: mpsc::Sender<u64>,
    notifier: Notifier,
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        if self.left.send(self.run).is_ok() {
            self.notifier.notify();
        }
    }
}

pub struct Server {
    settings: ServerSettings,
    events: Arc<EventChannel>,
    /// An id is missing while its device is.
    listeners: Vec<(SocketAddr, Option<CmId>)>,
    /// librdmacm keeps a device open once it is used, which would hold up its removal for ever.
    /// So an id on each hears of the removal, and the device is then let go.
    watchers: Vec<CmId>,
    /// Watchers of removed devices that runs are still leaving.
    removed: Vec<CmId>,
    ledger: Ledger,
    someone_left: Notifier,
}

impl Server {
    pub fn bind(settings: ServerSettings) -> Result<Self> {
        let (events, mut listeners) = (
            EventChannel::new()?,
            Vec::<(SocketAddr, Option<CmId>)>::new(),
        );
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
            someone_left: Notifier::new()?,
        })
    }

    pub fn port(&self) -> u16 {
        self.listeners[0].0.port()
    }

    /// Lets go of the device with this address if it is ever removed.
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
        let (leave, left) = mpsc::channel();
        std::thread::scope(|scope| {
            let (mut active, mut outcome) = (HashMap::<u64, ActiveRun>::new(), None);
            loop {
                self.someone_left.clear();
                for run in left.try_iter().filter_map(|run| active.remove(&run)) {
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
                        server.admit(scope, id, run, stop, &leave, is_full)
                    };
                    self.take_event(event, &mut active, admit)
                        .iter()
                        .for_each(log);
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
                    RELISTEN
                };
                let (events, someone_left) = (self.events.as_fd(), self.someone_left.as_fd());
                wait_for_input(
                    [
                        events,
                        someone_left,
                        if is_closing { events } else { stop.as_fd() },
                    ],
                    timeout,
                )?;
            }
        })
    }

    /// Says who was turned away, if anyone was.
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
                self.listeners
                    .iter_mut()
                    .for_each(|(_, id)| drop(id.take_if(|id| id.key() == event.id)));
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
                Ok(admitted) => return active.insert(run, admitted).and(None),
                Err(refused) => refused,
            },
            Ok(greeting) => {
                // Its run shows its own errors, so this is not logged.
                match active
                    .get(&greeting.run)
                    .filter(|run| run.address == served.address)
                    .map(|run| (id.migrate(&run.events), run))
                {
                    Some((Ok(()), run)) if run.requests.send((id, greeting)).is_ok() => {
                        run.notifier.notify()
                    }
                    _ => {}
                }
                return None;
            }
        };
        id.inspect(|id| id.reject(&encode_rejection(&error)));
        Some(Served {
            error: Some(error),
            ..served
        })
    }

    /// A refusal hands the id back, if it still can.
    fn admit<'scope>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        id: CmId,
        run: u64,
        stop: &Interrupt,
        leave: &mpsc::Sender<u64>,
        is_full: bool,
    ) -> Result<ActiveRun<'scope>, (Option<CmId>, Error)> {
        let prepare = || {
            if is_full {
                return Err(Error::failed(
                    "the server takes no more runs: it is stopping, or has --once",
                )
                .help("start another"));
            }
            let (reservation, events, notifier) = (
                self.ledger.admit(run)?,
                EventChannel::new()?,
                Notifier::new()?,
            );
            id.migrate(&events)
                .map(|()| (reservation, events, notifier))
        };
        let (reservation, events, notifier) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err((Some(id), error)),
        };
        id.local_address()
            .into_iter()
            .for_each(|address| self.watch_device_at(address));
        let address = Served::new(&id).address;
        let (requests, referred) = mpsc::channel();
        let forwarded = ForwardedRequests {
            requests: referred,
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
        let leaving = ExitGuard {
            run,
            left: leave.clone(),
            notifier: self.someone_left.clone(),
        };
        let serve = move || {
            let _leaving = leaving;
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
