//! The listener: admits clients, gives each a thread, and passes on their later connections.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use ipnet::IpNet;

use super::describe::HostSettings;
use super::greeting::{Greeting, Purpose, encode_rejection};
use super::guest::Guest;
use super::limits::{Ledger, Limits};
use super::wiring::Referrals;
use crate::engine::{Bell, wait_for_input};
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt::Interrupt;
use crate::plan::Plan;
use crate::rdma::{CmEvent, CmEventKind, CmId, EventChannel, Service, os_failure};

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
        vec![
            (Ipv4Addr::UNSPECIFIED, port).into(),
            (Ipv6Addr::UNSPECIFIED, port).into(),
        ]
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
struct Hosted<'scope> {
    address: Option<IpAddr>,
    device: usize,
    events: Arc<EventChannel>,
    requests: mpsc::Sender<(CmId, Greeting)>,
    bell: Bell,
    thread: ScopedJoinHandle<'scope, Served>,
}

/// Tells the listener that a run's thread has ended, even by a panic.
struct Leaving {
    run: u64,
    left: mpsc::Sender<u64>,
    bell: Bell,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        if self.left.send(self.run).is_ok() {
            self.bell.ring();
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
    someone_left: Bell,
}

fn listen(events: &Arc<EventChannel>, address: SocketAddr) -> Result<CmId> {
    let id = CmId::new(events, Service::Rc)?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        id.set_ipv6_only()?;
    }
    id.listen_on(address).map(|()| id)
}

impl Server {
    pub fn bind(settings: ServerSettings) -> Result<Self> {
        let (events, mut listeners) = (
            EventChannel::new()?,
            Vec::<(SocketAddr, Option<CmId>)>::new(),
        );
        for mut address in settings.addresses.iter().copied() {
            let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
            if address.ip() == Ipv6Addr::UNSPECIFIED && !has_ipv6 && !listeners.is_empty() {
                continue;
            }
            address.set_port(
                listeners
                    .first()
                    .map_or(address.port(), |(first, _)| first.port()),
            );
            let id = listen(&events, address)?;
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
            someone_left: Bell::new()?,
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
            let (mut hosted, mut outcome) = (HashMap::<u64, Hosted>::new(), None);
            loop {
                self.someone_left.silence();
                for run in left.try_iter().filter_map(|run| hosted.remove(&run)) {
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
                if is_closing && hosted.is_empty() {
                    return outcome.unwrap_or(Ok(()));
                }
                while let Some(event) = self.events.next_event().inspect_err(|_| stop.raise())? {
                    let is_full = is_closing || (self.settings.once && !hosted.is_empty());
                    let admit = |server: &mut Self, id, run| {
                        server.admit(scope, id, run, stop, &leave, is_full)
                    };
                    self.take_event(event, &mut hosted, admit)
                        .iter()
                        .for_each(log);
                }
                let is_unused = |watcher: &mut CmId| {
                    hosted
                        .values()
                        .all(|run| run.device != watcher.device_key())
                };
                self.removed
                    .extract_if(.., is_unused)
                    .for_each(CmId::let_go_of_device);
                for (address, id) in self.listeners.iter_mut().filter(|(_, id)| id.is_none()) {
                    *id = listen(&self.events, *address).ok();
                }
                let patience = if self.listeners.iter().all(|(_, id)| id.is_some()) {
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
                    patience,
                )?;
            }
        })
    }

    /// Says who was turned away, if anyone was.
    fn take_event<'scope>(
        &mut self,
        event: CmEvent,
        hosted: &mut HashMap<u64, Hosted<'scope>>,
        admit: impl FnOnce(&mut Self, CmId, u64) -> Result<Hosted<'scope>, (Option<CmId>, Error)>,
    ) -> Option<Served> {
        let CmEventKind::ConnectRequest(mut id) = event.kind else {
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
        let (id, error) = match Greeting::decode(&event.private_data) {
            _ if !is_allowed => (
                Some(id),
                Error::failed("this address is not among the server's --allow")
                    .help("add it there"),
            ),
            Err(stranger) => (
                Some(id),
                stranger.error("the client", "for ucmatose, use `cqtrace ucmatose`"),
            ),
            Ok(Greeting {
                purpose: Purpose::Control,
                run,
                ..
            }) if !hosted.contains_key(&run) => match admit(self, id, run) {
                Ok(admitted) => return hosted.insert(run, admitted).and(None),
                Err(refused) => refused,
            },
            Ok(greeting) => {
                // Its run shows its own errors, so this is not logged.
                match hosted
                    .get(&greeting.run)
                    .filter(|run| run.address == served.address)
                    .map(|run| (id.migrate(&run.events), run))
                {
                    Some((Ok(()), run)) if run.requests.send((id, greeting)).is_ok() => {
                        run.bell.ring()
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
        mut id: CmId,
        run: u64,
        stop: &Interrupt,
        leave: &mpsc::Sender<u64>,
        is_full: bool,
    ) -> Result<Hosted<'scope>, (Option<CmId>, Error)> {
        let mut prepare = || {
            if is_full {
                return Err(Error::failed(
                    "the server takes no more runs: it is stopping, or has --once",
                )
                .help("start another"));
            }
            let (ticket, events, bell) =
                (self.ledger.admit(run)?, EventChannel::new()?, Bell::new()?);
            id.migrate(&events).map(|()| (ticket, events, bell))
        };
        let (ticket, events, bell) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err((Some(id), error)),
        };
        id.local_address()
            .into_iter()
            .for_each(|address| self.watch_device_at(address));
        let (address, device, (requests, referred)) =
            (Served::new(&id).address, id.device_key(), mpsc::channel());
        let referrals = Referrals {
            requests: referred,
            bell: bell.clone(),
        };
        let guest = Guest {
            id: Arc::new(id),
            events: events.clone(),
            run,
            ticket,
            referrals,
            host: self.settings.host.clone(),
            stop: stop.clone(),
        };
        let leaving = Leaving {
            run,
            left: leave.clone(),
            bell: self.someone_left.clone(),
        };
        let serve = move || {
            let _leaving = leaving;
            guest.serve()
        };
        let thread = std::thread::Builder::new()
            .name("run".to_owned())
            .spawn_scoped(scope, serve);
        Ok(Hosted {
            address,
            device,
            events,
            requests,
            bell,
            thread: thread.map_err(|error| (None, os_failure("start a thread", &error)))?,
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
