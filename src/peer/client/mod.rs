//! The client's side of a run, from the first connection to the joined trace.

mod conclude;
mod diagnose;
mod live_count;
mod set_up;
mod windows;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use self::live_count::{LiveCount, LiveStep};
pub use self::windows::WatchWindow;
use self::windows::{Fetched, Windows};
use super::control::{Control, Endpoint, ProbeBurst};
use super::control_connector::ControlConnector;
use super::fetch_space::FetchSpace;
use super::limits::Limits;
use super::mtu::MtuMismatch;
use super::path_check::LargePacketLoss;
use super::protocol::Message;
use super::session::{Measured, Session, Supervisor};
use super::{ConnectedQp, HostSettings, Server, ServerSettings};
use crate::clock::{Anchor, HostClock, PeerTicks, Readings, unix_now_ns};
use crate::connect::tcp::LocalPort;
use crate::connect::{Listening, LocalChoice, routes};
use crate::engine::{Fault, Phase, Progress, RecentRecords};
use crate::error::{ErrorKind, Result};
use crate::os::{Interrupt, spawn_scoped};
use crate::plan::{Connect, Direction, Plan, Request, Side};
use crate::rdma::{DeviceName, LocalAddress};
use crate::trace::{RunInfo, Trace};

/// How often a long run's clocks are probed.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub enum Destination {
    Host {
        name: String,
        port: u16,
    },
    /// A server in this process, on this port or any.
    Loopback {
        port: Option<u16>,
    },
}

pub trait Observer {
    /// `phase` completes "while ...".
    fn progress(&mut self, _phase: &str, _done: u64, _total: Option<u64>) {}

    /// Called once everything is connected, before the first message, with the data QPs that this end dialled.
    fn connected(&mut self, _info: &RunInfo, _qps: &mut dyn Iterator<Item = ConnectedQp>) {}

    /// Called repeatedly once everything is connected, until it returns true. It must keep its own deadline.
    fn may_start(&mut self) -> bool {
        true
    }

    /// Whether [`Self::follow`] is wanted. The run's records then go through a ring and the spool.
    fn has_intervals(&self) -> bool {
        false
    }

    /// Called once messages are moving.
    fn follow(&mut self, _count: LiveCount) {}

    /// Called in a watch, about once a second. Returns whether the window's recent part is free of incidents.
    fn examine(&mut self, _window: WatchWindow) -> bool {
        true
    }

    /// Called in a watch, with the number of messages that came too fast to be examined.
    fn skipped(&mut self, _messages: u64) {}
}

impl Observer for () {}

#[derive(Clone)]
pub struct Client {
    pub destination: Destination,
    pub local: LocalChoice,
    /// The server's device, over TCP.
    pub peer_device: Option<DeviceName>,
    pub host: HostSettings,
    pub interrupt: Interrupt,
}

impl Client {
    /// Fails only for flags that cannot work. Any other failure is in the trace, beside what was measured. Of a watch, the
    /// trace has only the last window.
    pub fn run(&self, request: &Request, observer: &mut impl Observer) -> Result<Trace> {
        let trace = Trace::new(RunInfo::new(request.fit(&[])?, unix_now_ns()));
        self.check(request.plan.connect)?;
        let run = fastrand::u64(..);
        let anchor = HostClock::get().anchor();
        let mut run_state = ClientRun {
            client: self,
            request,
            observer,
            trace,
            run,
            anchor,
            phase: Phase::Connecting,
            probes: Readings::default(),
            server_is_first_release: false,
            server_ignores_tos: false,
            mtus: None,
            large_packet_loss: None,
            windows: None,
        };
        let outcome = self.with_server(&request.plan, |to| run_state.run_against(to));
        match outcome.and_then(|()| self.interrupt.check()) {
            Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
            Err(error) => run_state.trace.fail(error),
            Ok(()) => {}
        }
        diagnose::report_device_events(&mut run_state.trace);
        Ok(run_state.trace)
    }

    /// Refuses the flags that do not go with this way of connecting.
    pub fn check(&self, connect: Connect) -> Result<()> {
        self.local.check(connect)?;
        connect.check_flags(&[("--peer-device", self.peer_device.is_some())])
    }

    /// Gives the server a note on a connection of its own, made as the plan's would be, and returns the answer.
    pub fn exchange_note(&self, plan: &Plan, note: &Value) -> Result<Value> {
        self.check(plan.connect)?;
        self.with_server(plan, |to| {
            let (mut control, _endpoint) = self.connect(plan, to, fastrand::u64(..), || ())?;
            let mut exchange = || -> Result<Value, Fault> {
                control.send(&Message::Note(note.clone()))?;
                let answer = match control.receive()? {
                    Message::Note(answer) => answer,
                    other => return Err(other.unexpected().into()),
                };
                control.send(&Message::Bye(None))?;
                // Once the server has disconnected, it has room for the next connection.
                control.wait_for_peer_to_finish();
                Ok(answer)
            };
            exchange().map_err(|fault| fault.error)
        })
    }

    /// Makes the control connection. `waiting` is called whenever nobody is listening yet.
    fn connect(
        &self,
        plan: &Plan,
        server: &[SocketAddr],
        run: u64,
        waiting: impl FnMut(),
    ) -> Result<(Control, Endpoint)> {
        let timeout = plan.timeout();
        let mut routes = routes(server, &self.local.addresses(plan.connect, timeout)?)?;
        let connector = ControlConnector {
            run,
            timeout,
            interrupt: &self.interrupt,
        };
        let (mut control, endpoint) = match plan.connect {
            Connect::Cm => {
                (routes.iter_mut()).for_each(|route| route.udp_port = plan.common_udp_port);
                connector.over_cm(routes, waiting)?
            }
            Connect::Tcp => {
                let pkey_index = plan.pkey_index.unwrap_or(0);
                let ports = LocalPort::all(&self.local, pkey_index, "--connect tcp")?;
                connector.over_tcp(routes, &ports, self.peer_device.as_ref(), waiting)?
            }
        };
        control.stop_on(&self.interrupt);
        Ok((control, endpoint))
    }

    /// Calls `work` with the server's addresses.
    fn with_server<T>(
        &self,
        plan: &Plan,
        work: impl FnOnce(&[SocketAddr]) -> Result<T>,
    ) -> Result<T> {
        match &self.destination {
            Destination::Host { name, port } => work(&self.local.lookup(
                name,
                *port,
                plan.connect,
                plan.timeout(),
            )?),
            Destination::Loopback { port } => {
                self.with_own_server(plan, port.unwrap_or(0), |to| work(&[to]))
            }
        }
    }

    fn with_own_server<T>(
        &self,
        plan: &Plan,
        port: u16,
        run: impl FnOnce(SocketAddr) -> Result<T>,
    ) -> Result<T> {
        let chosen = self
            .local
            .addresses(plan.connect, Duration::from_secs(10))?;
        let mut address = match (chosen.first(), plan.connect) {
            (Some(&chosen), _) => chosen,
            (None, Connect::Cm) => LocalAddress::usable(None)?[0].address,
            (None, Connect::Tcp) => (Ipv4Addr::LOCALHOST, 0).into(),
        };
        let mut local = self.local.clone();
        if self.peer_device.is_some() && self.peer_device != local.device {
            // The client's choices are of another device, whose GID table has another order.
            local = LocalChoice::default();
        }
        let gpus = Vec::from_iter(Some(plan.peer_memory).filter(|memory| memory.is_gpu()));
        let settings = ServerSettings {
            listening: Listening::at(plan.connect, vec![address], local, port),
            host: self.host.clone().offering(gpus)?,
            limits: Limits::none(),
            allow: Vec::new(),
            once: true,
            notes: None,
        };
        let server = Server::bind(settings)?;
        let stop = Interrupt::manual()?;
        address.set_port(server.port());
        std::thread::scope(|scope| {
            // Whatever goes wrong at that end reaches this one through the protocol.
            spawn_scoped(scope, "listen", || drop(server.serve(&stop, &|_| ())))?;
            let outcome = run(address);
            stop.raise();
            outcome
        })
    }
}

struct ClientRun<'a, O> {
    client: &'a Client,
    request: &'a Request,
    observer: &'a mut O,
    trace: Trace,
    run: u64,
    anchor: Anchor,
    phase: Phase,
    probes: Readings<PeerTicks>,
    server_is_first_release: bool,
    server_ignores_tos: bool,
    mtus: Option<MtuMismatch>,
    large_packet_loss: Option<LargePacketLoss>,
    /// Present in a watch.
    windows: Option<Windows>,
}

/// The client while its loops run.
struct RunningClient<'r, 'a, O> {
    run: &'r mut ClientRun<'a, O>,
    space: &'r FetchSpace,
    peer_lost: Arc<AtomicU64>,
    started: Instant,
    probed: Instant,
}

impl<O: Observer> Supervisor for RunningClient<'_, '_, O> {
    fn follow(&mut self, recent: &Arc<RecentRecords>) {
        let run = &mut *self.run;
        if recent.plan().watch {
            let is_remote = matches!(run.client.destination, Destination::Host { .. });
            run.windows = Some(Windows::new(
                recent,
                is_remote.then(|| run.probes.as_slice()),
            ));
        }
        if run.observer.has_intervals() {
            (run.observer).follow(LiveCount::new(recent, self.peer_lost.clone()));
        }
    }

    fn look(&mut self, control: &mut Control, progress: Progress, _: u64) -> Result<(), Fault> {
        let run = &mut *self.run;
        if let Some(windows) = &mut run.windows {
            match windows.fetch(control, &run.trace.info)? {
                Fetched::NotDue => {}
                Fetched::Skipped(messages) => run.observer.skipped(messages),
                Fetched::Window(window) => {
                    let could_grow = window.can_grow;
                    windows.move_on(could_grow, run.observer.examine(*window));
                }
            }
            return Ok(());
        }
        let plan = &run.trace.info.plan;
        let server_spooled = (!run.server_is_first_release).then_some(control.peer_spooled_bytes());
        self.space.check(plan, progress, server_spooled)?;
        let (done, total) = fraction_done(plan, progress, self.started.elapsed());
        run.observer.progress(run.phase.name(), done, Some(total));
        if self.probed.elapsed() >= PROBE_INTERVAL {
            run.probe(control, &ProbeBurst::UNDER_LOAD)?;
            self.probed = Instant::now();
        }
        Ok(())
    }
}

impl<O: Observer> ClientRun<'_, O> {
    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.observer.progress(phase.name(), 0, None);
    }

    fn run_against(&mut self, server: &[SocketAddr]) -> Result<()> {
        let waiting = || {
            self.observer
                .progress(Phase::WaitingForServer.name(), 0, None)
        };
        let (mut control, endpoint) =
            (self.client).connect(&self.request.plan, server, self.run, waiting)?;
        let measured = self
            .set_up(&mut control, &endpoint)
            .and_then(|(session, space)| Ok((self.measure(&mut control, session, &space)?, space)));
        let (measured, space) = measured.map_err(|fault| {
            let error = control.abort_setup(endpoint.root_cause(Side::Client, fault));
            self.record_device_events(&endpoint);
            self.phase.prefix_failure(error)
        })?;
        match self.conclude(&mut control, &endpoint, measured, &space) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn record_device_events(&mut self, endpoint: &Endpoint) {
        if let Some(end) = &mut self.trace.info.client {
            end.device_events = endpoint.pd.device().events();
        }
    }

    fn probe(&mut self, control: &mut Control, burst: &ProbeBurst) -> Result<(), Fault> {
        if matches!(self.client.destination, Destination::Host { .. }) {
            self.probes.push(control.probe_clock(burst)?);
        }
        Ok(())
    }

    fn measure(
        &mut self,
        control: &mut Control,
        session: Session,
        space: &FetchSpace,
    ) -> Result<Measured, Fault> {
        self.enter(Phase::MovingMessages);
        let mut end = self.trace.info.client.clone().expect("described");
        let anchor = self.anchor;
        let mut running = RunningClient {
            run: self,
            space,
            peer_lost: control.peer_lost(),
            started: Instant::now(),
            probed: Instant::now(),
        };
        // The server cannot post before this end's loops say that they have begun, so all times are positive.
        control.send(&Message::Start)?;
        let measured = session.measure(control, anchor, &mut end, &mut running);
        self.trace.info.client = Some(end);
        measured
    }
}

/// Messages, or milliseconds in a timed run.
fn fraction_done(plan: &Plan, progress: Progress, elapsed: Duration) -> (u64, u64) {
    let Some(count) = plan.count else {
        let total = plan.duration().unwrap_or_default();
        return (
            elapsed.min(total).as_millis() as u64,
            total.as_millis() as u64,
        );
    };
    let each_way = (plan.warmup + count).saturating_mul(plan.connections.into());
    if plan.reversed {
        (progress.received, each_way)
    } else if plan.has_stream(Side::Client, Direction::Rx) {
        (progress.sent.midpoint(progress.received), each_way)
    } else {
        (progress.sent, each_way)
    }
}
