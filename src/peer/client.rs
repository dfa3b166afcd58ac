//! The client's side of a run, from the first connection to the joined trace.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::control::{Control, ProbeBurst, RdmaControl, RdmaEndpoint};
use super::control_connector::ControlConnector;
use super::data_connector::DataConnector;
use super::fetch_space::FetchSpace;
use super::limits::{Ledger, Limits};
use super::mtu::MtuMismatch;
use super::path_check::{LargePacketLoss, PathCheck};
use super::protocol::{ClientFeatures, Message, Report};
use super::session::{Measured, Session, describe_progress};
use super::{HostSettings, Server, ServerSettings, transfer};
use crate::clock::{Anchor, HostClock, PeerTicks, Readings, unix_now_ns};
use crate::connect::{LocalChoice, describe, routes};
use crate::engine::{Certainty, Fault, Phase, Progress};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{Interrupt, boot_id, host_name, spawn_scoped};
use crate::plan::{Direction, LinkLayer, Plan, PlanSupport, Request, Side, Wait};
use crate::rdma::{CmEvent, LocalAddress, lookup_host};
use crate::trace::{HostInfo, PeerClockSource, Recording, RunInfo, Trace, WarningKind};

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

    /// Called repeatedly once everything is connected, until it returns true. It must keep its own deadline.
    fn may_start(&mut self) -> bool {
        true
    }
}

impl Observer for () {}

#[derive(Clone)]
pub struct Client {
    pub destination: Destination,
    pub local: LocalChoice,
    pub host: HostSettings,
    pub interrupt: Interrupt,
}

impl Client {
    /// Fails only for flags that cannot work. Any other failure is in the trace, beside what was measured.
    pub fn run(&self, request: &Request, observer: &mut impl Observer) -> Result<Trace> {
        let trace = Trace::new(RunInfo::new(request.fit(&[])?, unix_now_ns()));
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
            mtus: None,
            large_packet_loss: None,
        };
        let outcome = match &self.destination {
            Destination::Host { name, port } => lookup_host(name, *port, request.plan.timeout())
                .and_then(|to| run_state.run_against(&to)),
            Destination::Loopback { port } => {
                self.with_own_server(port.unwrap_or(0), |to| run_state.run_against(&[to]))
            }
        };
        match outcome.and_then(|()| self.interrupt.check()) {
            Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
            Err(error) => run_state.trace.fail(error),
            Ok(()) => {}
        }
        Ok(run_state.trace)
    }

    fn with_own_server(&self, port: u16, run: impl FnOnce(SocketAddr) -> Result<()>) -> Result<()> {
        let mut address = match self.local.addresses(Duration::from_secs(10))?.first() {
            Some(&chosen) => chosen,
            None => LocalAddress::usable(None)?[0].address,
        };
        address.set_port(port);
        let settings = ServerSettings {
            addresses: vec![address],
            host: self.host.clone(),
            limits: Limits::none(),
            allow: Vec::new(),
            once: true,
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
    mtus: Option<MtuMismatch>,
    large_packet_loss: Option<LargePacketLoss>,
}

impl<O: Observer> ClientRun<'_, O> {
    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.observer.progress(phase.name(), 0, None);
    }

    fn run_against(&mut self, server: &[SocketAddr]) -> Result<()> {
        let timeout = self.request.plan.timeout();
        let interrupt = &self.client.interrupt;
        let routes = routes(server, &self.client.local.addresses(timeout)?)?;
        let waiting = || {
            self.observer
                .progress(Phase::WaitingForServer.name(), 0, None)
        };
        let RdmaControl {
            mut control,
            endpoint,
            other_events,
        } = ControlConnector {
            run: self.run,
            timeout,
            interrupt,
        }
        .connect(routes, waiting)?;
        control.stop_on(interrupt);

        let measured = self
            .set_up(&mut control, &endpoint, other_events)
            .and_then(|(session, space)| Ok((self.measure(&mut control, session, &space)?, space)));
        let (measured, space) =
            measured.map_err(|fault| self.phase.prefix_failure(control.abort_setup(fault)))?;
        match self.conclude(&mut control, measured, &space) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Learns what the server and its device can do, and sends it a plan that both ends can run.
    fn agree_on_plan(
        &mut self,
        control: &mut Control,
        endpoint: &RdmaEndpoint,
    ) -> Result<Plan, Fault> {
        let pd = &endpoint.pd;
        self.enter(Phase::AgreeingOnPlan);
        let is_remote = matches!(self.client.destination, Destination::Host { .. });
        let features = ClientFeatures {
            path_check: is_remote && pd.device().max_outstanding_reads() > 0,
            spooled_frames: true,
        };
        // This is sent first, since the server uses its default timeout until it has the client's.
        control.send(&Message::Hello {
            host: host_name(),
            timeout_ns: self.request.plan.timeout_ns,
            features,
        })?;
        let port = self
            .trace
            .info
            .client
            .insert(describe(pd.device(), &endpoint.id)?)
            .port;
        let ours = pd.caps(port)?;
        let (server, theirs, supports) = match control.receive()? {
            Message::Welcome {
                end,
                caps,
                supports,
            } => (end, caps, supports),
            other => return Err(other.unexpected().into()),
        };
        control.set_peer_host(&server.host);
        self.server_is_first_release = supports.is_none();
        let server = self.trace.info.server.insert(*server);
        if pd.device().port(port)?.link == LinkLayer::Roce
            && server.link_layer() == Some(LinkLayer::Roce)
        {
            self.mtus = MtuMismatch::between(endpoint.qp.path_mtu()?, server.mtu);
        }

        let plan = self.request.fit(&[&ours, &theirs])?;
        self.trace.info.plan = plan.clone();
        supports
            .unwrap_or_else(PlanSupport::of_first_release)
            .check(&plan, &server.versions.cqtrace)?;
        if let Some(mtus) = self.mtus {
            mtus.check(&plan)?;
            if let Some(limit) = mtus.control_limit() {
                control.limit_packets_to(limit);
                if self.server_is_first_release
                    && plan.streams().any(|(side, _)| side == Side::Server)
                {
                    return Err(mtus.records_error().into());
                }
            }
        }
        plan.check_device(&ours)?;
        control.send(&Message::Plan(Box::new(plan.clone())))?;
        Ok(plan)
    }

    fn set_up(
        &mut self,
        control: &mut Control,
        endpoint: &RdmaEndpoint,
        events: mpsc::Receiver<CmEvent>,
    ) -> Result<(Session, FetchSpace), Fault> {
        let pd = &endpoint.pd;
        let plan = self.agree_on_plan(control, endpoint)?;

        self.enter(Phase::Allocating);
        let prepared = match control.receive()? {
            Message::Prepared(prepared) => prepared,
            other => return Err(other.unexpected().into()),
        };
        let host = &self.client.host;
        let end = self.trace.info.client.as_mut().expect("just described");
        let mut session = Session::prepare(
            control,
            Side::Client,
            plan,
            pd,
            host,
            &Ledger::new(Limits::none()).admit(self.run)?,
            end,
        )?;
        let space = FetchSpace::reserve(&host.spool, session.own_records(), prepared.record_bytes)?;
        session.path_check = prepared
            .path_check
            .map(|target| PathCheck::new(pd, target))
            .transpose()?;

        self.enter(Phase::MakingConnections);
        let mut data_connector = DataConnector::new(endpoint, events, &session, self.run)?;
        control.send(&Message::Prepared(data_connector.announcement(&session)))?;
        let made = |made, total| self.observer.progress(self.phase.name(), made, Some(total));
        self.trace.info.setup =
            data_connector.connect(control, &mut session, &prepared, None, made)?;
        data_connector.answer_repeats_until(&Message::Connected, control, &mut session)?;
        session.exchange_first_messages(control)?;

        self.enter(Phase::ProbingClocks);
        self.probe(control, &ProbeBurst::IDLE)?;
        while !self.observer.may_start() {
            control.note_progress();
            control.poll()?;
            control.wait(None, Duration::from_millis(1))?;
        }
        Ok((session, space))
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
        let plan = self.trace.info.plan.clone();
        let mut end = self.trace.info.client.clone().expect("described");
        let started = Instant::now();
        let mut probed = started;
        // The server cannot post before this end's loops say that they have begun, so all times are positive.
        control.send(&Message::Start)?;
        let measured = session.measure(control, self.anchor, &mut end, |control, progress, _| {
            space.check(
                &plan,
                progress,
                (!self.server_is_first_release).then_some(control.peer_spooled_bytes()),
            )?;
            let (done, total) = fraction_done(&plan, progress, started.elapsed());
            self.observer.progress(self.phase.name(), done, Some(total));
            if probed.elapsed() >= PROBE_INTERVAL {
                self.probe(control, &ProbeBurst::UNDER_LOAD)?;
                probed = Instant::now();
            }
            Ok(())
        });
        self.trace.info.client = Some(end);
        measured
    }

    /// Fetches the server's half if it can be had, joins the two, and says why the run failed, if it did.
    fn conclude(
        &mut self,
        control: &mut Control,
        measured: Measured,
        space: &FetchSpace,
    ) -> Option<Error> {
        let Measured {
            recording,
            started_unix,
            mut warnings,
            mut fault,
            mut path_check,
            resources,
        } = measured;
        self.trace.info.started_unix_ns = started_unix.get();
        if fault.is_none() {
            fault = control
                .expect(&Message::Done)
                .inspect_err(|fault| control.report(fault))
                .err();
        }
        let had_failed = fault.is_some();
        control.start_handing_over();
        let small_packets_pass = !control.is_broken();
        let fetched = self
            .check_path(control, path_check.as_mut())
            .and_then(|()| self.fetch(control, space, &mut fault));
        let theirs = match fetched {
            Ok(theirs) => Some(theirs),
            Err(mut lost) => {
                let oversized = self
                    .mtus
                    .filter(|mtus| self.server_is_first_release && mtus.control_limit().is_some());
                if let Some(mtus) = oversized.filter(|_| !had_failed) {
                    lost.error = mtus.records_error();
                }
                lost.is_undelivered |= self.large_packet_loss.is_some();
                warnings.push(WarningKind::NoPeerRecords {
                    reason: lost.error.message().to_owned(),
                });
                self.phase = if had_failed {
                    Phase::MovingMessages
                } else {
                    Phase::FetchingRecords
                };
                Fault {
                    certainty: lost.certainty.min(Certainty::Symptom),
                    ..lost
                }
                .keep_if_more_certain(&mut fault);
                None
            }
        };
        let may_be_too_large =
            small_packets_pass && path_check.is_none() && recording.messages() == 0;
        let cause = fault.map(|fault| self.diagnose(fault, may_be_too_large));
        warnings.extend(self.mtus.map(MtuMismatch::warning));
        warnings.extend(self.large_packet_loss.map(LargePacketLoss::warning));
        if theirs.is_some() && control.send(&Message::Bye(cause.clone())).is_ok() {
            drop((resources, path_check));
            // Once the server has disconnected, it has room for the next run.
            control.wait_for_peer_to_finish();
        }

        let error = cause.map(|error| {
            self.phase
                .prefix_failure(error.noting(describe_progress(&recording, &self.trace.info.plan)))
        });
        if let Some(error) = &error {
            self.trace.fail(error.clone());
        }
        warnings.extend(joint_warnings(
            &self.trace.info,
            theirs.as_ref().is_some_and(|(_, same_host)| *same_host),
        ));
        for warning in &warnings {
            self.trace.warn(warning);
        }
        let link = match self.client.destination {
            Destination::Host { .. } => PeerClockSource::Probes(self.probes.as_slice()),
            Destination::Loopback { .. } => PeerClockSource::SameProcess,
        };
        self.trace
            .join(recording, theirs.map(|(theirs, _)| (theirs, link)));
        error
    }

    /// Finds out whether the path drops large packets, and if so has the server send its records in small ones.
    fn check_path(
        &mut self,
        control: &mut Control,
        check: Option<&mut PathCheck>,
    ) -> Result<(), Fault> {
        let Some(check) = check.filter(|_| !control.is_broken()) else {
            return Ok(());
        };
        let mtus = Side::ALL
            .iter()
            .filter_map(|&side| Some(self.trace.info.end(side)?.mtu));
        if let Some(loss) = check.run(control, mtus.min().unwrap_or(0))? {
            // An echo shows that it was the size, and not the link going down just then.
            control.probe_clock(&ProbeBurst::UNDER_LOAD)?;
            self.large_packet_loss = Some(loss);
            control.limit_packets_to(loss.passed);
            control.send(&Message::MaxPacketBytes(loss.passed))?;
        }
        Ok(())
    }

    /// The error for a fault, with what is known of the path. `may_be_too_large` is for a path that was not checked, on which
    /// small packets passed and no message did.
    fn diagnose(&self, fault: Fault, may_be_too_large: bool) -> Error {
        let plan = &self.trace.info.plan;
        let link = self
            .trace
            .info
            .client
            .as_ref()
            .and_then(HostInfo::link_layer);
        match self.large_packet_loss {
_ if !fault.is_undelivered => fault.error,
Some(loss) if loss.explains(plan, link == Some(LinkLayer::Iwarp)) => loss.error(&fault.error),
None if may_be_too_large && link != Some(LinkLayer::InfiniBand) && plan.wire_size() > 1024 => fault.error.help(
"small packets pass, and no large one has: unless the link is only slow, a switch's MTU is the usual cause",
),
_ => fault.error,
}
    }

    /// The server's recording, and whether it is on this host.
    fn fetch(
        &mut self,
        control: &mut Control,
        space: &FetchSpace,
        fault: &mut Option<Fault>,
    ) -> Result<(Recording, bool), Fault> {
        if fault.is_none() {
            self.probe(control, &ProbeBurst::IDLE)?;
        }
        control.send(&Message::Fetch)?;
        let Report {
            end,
            boot_id: their_boot,
            warnings,
            fault: their_fault,
            manifest,
        } = loop {
            match control.receive()? {
                Message::Done => {}
                Message::Report(report) => break *report,
                other => return Err(other.unexpected().into()),
            }
        };
        if let Some(theirs) = their_fault {
            control
                .attribute_to_peer(theirs)
                .keep_if_more_certain(fault);
        }
        self.trace.info.server = Some(end);
        self.trace.info.warnings.extend(warnings);

        let bytes = transfer::announced_bytes(&manifest, &self.trace.info.plan)?;
        let sink = space.sink(bytes)?;
        let received = |so_far| {
            self.observer
                .progress(Phase::FetchingRecords.name(), so_far, Some(bytes))
        };
        let recording = transfer::receive_records(control, manifest, sink, received)?;
        if fault.is_some() {
            // By now the server is idle too. Its records are safe, whatever becomes of this.
            let _ = self.probe(control, &ProbeBurst::IDLE);
        }
        Ok((recording, their_boot == boot_id()))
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
    if plan.has_stream(Side::Client, Direction::Rx) {
        (progress.sent.midpoint(progress.received), each_way)
    } else {
        (progress.sent, each_way)
    }
}

/// The warnings that need both ends' descriptions.
fn joint_warnings(info: &RunInfo, same_host: bool) -> Vec<WarningKind> {
    let mut warnings = Vec::new();
    let ends = Side::ALL.iter().filter_map(|&side| info.end(side));
    let mut software: Vec<&str> = ends
        .filter(|end| end.software)
        .map(|end| end.device.as_str())
        .collect();
    software.dedup();
    if !software.is_empty() {
        warnings.push(WarningKind::SoftwareDevice {
            devices: software.join(" and "),
        });
    }
    if info.plan.wait == Wait::Poll
        && let Some(cpu) = shared_core(info, same_host)
    {
        warnings.push(WarningKind::SharedCore { cpu });
    }
    warnings
}

/// The lowest core that two polling threads ran on.
fn shared_core(info: &RunInfo, same_host: bool) -> Option<usize> {
    // A server that is only the target of reads or writes sleeps, and so does not compete for its core.
    let server_polls = info.plan.sends(Side::Server) || info.plan.consumes_receives();
    let mut cores = Vec::new();
    for &side in Side::ALL {
        if let Some(polling) = info.end(side).and_then(|end| end.polling.as_ref())
            && (side == Side::Client || server_polls)
        {
            let host = if same_host { Side::Client } else { side };
            cores.extend(polling.cpus.iter().map(|&cpu| (cpu, host)));
        }
    }
    cores.sort_unstable();
    cores
        .windows(2)
        .find(|pair| pair[0] == pair[1])
        .map(|pair| pair[0].0)
}
