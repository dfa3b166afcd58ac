//! The client's side of a run, from the first connection to the joined trace.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::control::Control;
use super::describe::{HostSettings, boot_id, describe, host_name};
use super::limits::{Ledger, Limits};
use super::probe::Burst;
use super::protocol::{Message, Prepared, Report};
use super::reach::{LocalChoice, Reach, routes};
use super::session::{Measured, Session, how_far};
use super::wiring::{Wiring, greet};
use super::{Server, ServerSettings, transfer};
use crate::clock::{Anchor, HostClock, Readings, unix_now_ns};
use crate::engine::{Certainty, Fault, Progress};
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt::Interrupt;
use crate::plan::{Direction, Plan, Request, Side, Wait};
use crate::rdma::{LocalAddress, Pd, lookup_host, os_failure};
use crate::trace::{Concern, Facts, MOST_IN_MEMORY, PeerLink, Recording, Trace};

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

    /// Asked again and again once all is connected, until it says yes. It must keep its own deadline.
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
        let trace = Trace::new(Facts::new(request.fit(&[])?, unix_now_ns()));
        let (run, anchor) = (fastrand::u64(..), HostClock::get().anchor());
        let mut attempt = Attempt {
            client: self,
            request,
            observer,
            trace,
            run,
            anchor,
            phase: "connecting",
            probes: Readings::default(),
        };
        let outcome = match &self.destination {
            Destination::Host { name, port } => {
                lookup_host(name, *port, request.plan.timeout()).and_then(|to| attempt.run_against(&to))
            }
            Destination::Loopback { port } => self.with_own_server(port.unwrap_or(0), |to| attempt.run_against(&[to])),
        };
        match outcome.and_then(|()| self.interrupt.check()) {
            Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
            Err(error) => attempt.trace.fail(error),
            Ok(()) => {}
        }
        Ok(attempt.trace)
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
        let (server, stop) = (Server::bind(settings)?, Interrupt::manual()?);
        address.set_port(server.port());
        std::thread::scope(|scope| {
            // Whatever goes wrong at that end reaches this one through the protocol.
            let serving = std::thread::Builder::new().spawn_scoped(scope, || drop(server.serve(&stop, &|_| ())));
            serving.map_err(|error| os_failure("start the server's thread", &error))?;
            let outcome = run(address);
            stop.raise();
            outcome
        })
    }
}

struct Attempt<'a, O> {
    client: &'a Client,
    request: &'a Request,
    observer: &'a mut O,
    trace: Trace,
    run: u64,
    anchor: Anchor,
    phase: &'static str,
    probes: Readings,
}

impl<O: Observer> Attempt<'_, O> {
    fn enter(&mut self, phase: &'static str) {
        self.phase = phase;
        self.observer.progress(phase, 0, None);
    }

    fn in_phase(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Failed | ErrorKind::Interrupted => error.within(format_args!("while {}", self.phase)),
            _ => error,
        }
    }

    fn run_against(&mut self, server: &[SocketAddr]) -> Result<()> {
        let (timeout, interrupt) = (self.request.plan.timeout(), &self.client.interrupt);
        let routes = routes(server, &self.client.local.addresses(timeout)?)?;
        let waiting = || self.observer.progress("waiting for the server", 0, None);
        let (mut control, pd) = Reach { run: self.run, timeout, interrupt }.connect(routes, waiting)?;
        control.interrupt = Some(interrupt.clone());

        let measured =
            self.set_up(&mut control, &pd).and_then(|(session, room)| Ok((self.measure(&mut control, session)?, room)));
        let (measured, room) = measured.map_err(|fault| self.in_phase(control.give_up(fault)))?;
        self.conclude(&mut control, measured, room).map_or(Ok(()), Err)
    }

    /// Also says how much memory is left for the server's records.
    fn set_up(&mut self, control: &mut Control, pd: &Arc<Pd>) -> Result<(Session, u64), Fault> {
        self.enter("agreeing on the plan");
        control.send(&Message::Hello { host: host_name(), timeout_ns: self.request.plan.timeout_ns })?;
        let end = self.trace.facts.client.insert(describe(pd.device(), control.id())?);
        let ours = pd.abilities(end.port)?;
        let theirs = match control.receive()? {
            Message::Welcome { end, abilities } => {
                control.peer_host.clone_from(&end.host);
                self.trace.facts.server = Some(*end);
                abilities
            }
            other => return Err(other.unexpected().into()),
        };
        let plan = self.request.fit(&[&ours, &theirs])?;
        self.trace.facts.plan = plan.clone();
        plan.check_device(&ours)?;
        control.send(&Message::Plan(Box::new(plan.clone())))?;

        self.enter("allocating");
        let prepared = match control.receive()? {
            Message::Prepared(prepared) => prepared,
            other => return Err(other.unexpected().into()),
        };
        let (host, end) = (&self.client.host, self.trace.facts.client.as_mut().expect("just described"));
        let mut session = Session::prepare(
            control,
            Side::Client,
            plan,
            pd,
            host,
            &Ledger::new(Limits::none()).admit(self.run)?,
            end,
        )?;
        let room = self.room_for(&prepared, &session)?;

        self.enter("making the connections");
        let mut wiring = Wiring::new(control, &session.bench, self.run)?;
        control.send(&Message::Prepared(wiring.announce(&session)))?;
        let made = |made, total| self.observer.progress(self.phase, made, Some(total));
        self.trace.facts.setup = wiring.connect(control, &mut session, &prepared, None, made)?;
        wiring.answer_repeats_until(control, &mut session, |control| control.has_received(&Message::Connected))?;
        greet(control, &mut session)?;

        self.enter("probing the clocks");
        self.probe(control, &Burst::IDLE)?;
        while !self.observer.may_start() {
            control.pulse.moved();
            control.pump()?;
            control.wait(None, Duration::from_millis(1))?;
        }
        Ok((session, room))
    }

    /// Checks before the run that both ends' records will have room here after it.
    fn room_for(&self, server: &Prepared, session: &Session) -> Result<u64> {
        let room = session.records_in_memory.map_or(0, |own| MOST_IN_MEMORY - own);
        if let Some(theirs) = server.record_bytes.filter(|&theirs| theirs > room) {
            let own = session.footprint.records.filter(|_| session.records_in_memory.is_none());
            self.client.host.spool.create(theirs.saturating_add(own.unwrap_or(0)))?;
        }
        Ok(room)
    }

    fn probe(&mut self, control: &mut Control, burst: &Burst) -> Result<(), Fault> {
        if matches!(self.client.destination, Destination::Host { .. }) {
            self.probes.push(burst.send(control)?);
        }
        Ok(())
    }

    fn measure(&mut self, control: &mut Control, session: Session) -> Result<Measured, Fault> {
        self.enter("moving messages");
        let (plan, mut end) = (self.trace.facts.plan.clone(), self.trace.facts.client.clone().expect("described"));
        let (started, mut probed) = (Instant::now(), Instant::now());
        // The server cannot post before this end's loops say that they have begun, so all times are positive.
        control.send(&Message::Start)?;
        let measured = session.measure(control, self.anchor, &mut end, |control, progress| {
            let (done, total) = fraction_done(&plan, progress, started.elapsed());
            self.observer.progress(self.phase, done, Some(total));
            if probed.elapsed() >= PROBE_INTERVAL {
                self.probe(control, &Burst::UNDER_LOAD)?;
                probed = Instant::now();
            }
            Ok(())
        });
        self.trace.facts.client = Some(end);
        measured
    }

    /// Fetches the server's half if it can be had, joins the two, and says why the run failed, if it did.
    fn conclude(&mut self, control: &mut Control, measured: Measured, room: u64) -> Option<Error> {
        let Measured { recording, started_unix_ns, mut concerns, mut fault, resources } = measured;
        self.trace.facts.started_unix_ns = started_unix_ns;
        if fault.is_none() {
            fault = control.expect(&Message::Done).inspect_err(|fault| control.report(fault)).err();
        }
        let had_failed = fault.is_some();
        control.start_winding_up();
        let theirs = match self.fetch(control, room, &mut fault) {
            Ok(theirs) => Some(theirs),
            Err(lost) => {
                concerns.push(Concern::NoPeerRecords { reason: lost.error.message().to_owned() });
                self.phase = if had_failed { "moving messages" } else { "fetching the server's records" };
                Fault { certainty: lost.certainty.min(Certainty::Symptom), ..lost }.offer_to(&mut fault);
                None
            }
        };
        let cause = fault.map(|fault| fault.error);
        if theirs.is_some() && control.send(&Message::Bye(cause.clone())).is_ok() {
            drop(resources);
            // Once the server has disconnected, it has room for the next run.
            control.await_last_word();
        }

        let error = cause.map(|error| self.in_phase(error.noting(how_far(&recording, &self.trace.facts.plan))));
        error.iter().for_each(|error| self.trace.fail(error.clone()));
        concerns.extend(joint_concerns(&self.trace.facts, theirs.as_ref().is_some_and(|(_, same_host)| *same_host)));
        concerns.iter().for_each(|concern| self.trace.warn(concern));
        let link = match self.client.destination {
            Destination::Host { .. } => PeerLink::Probes(self.probes.as_slice()),
            Destination::Loopback { .. } => PeerLink::SameProcess,
        };
        self.trace.join(recording, theirs.map(|(theirs, _)| (theirs, link)));
        error
    }

    /// The server's recording, and whether it is on this host.
    fn fetch(
        &mut self,
        control: &mut Control,
        room: u64,
        fault: &mut Option<Fault>,
    ) -> Result<(Recording, bool), Fault> {
        if fault.is_none() {
            self.probe(control, &Burst::IDLE)?;
        }
        control.send(&Message::Fetch)?;
        let Report { end, boot_id: their_boot, warnings, fault: their_fault, manifest } = loop {
            match control.receive()? {
                Message::Done => {}
                Message::Report(report) => break *report,
                other => return Err(other.unexpected().into()),
            }
        };
        their_fault.into_iter().for_each(|theirs| control.as_peers(theirs).offer_to(fault));
        self.trace.facts.server = Some(end);
        self.trace.facts.warnings.extend(warnings);

        let bytes = transfer::announced_bytes(&manifest, &self.trace.facts.plan)?;
        let spool = (bytes > room).then(|| self.client.host.spool.create(bytes)).transpose()?;
        let received = |so_far| self.observer.progress("fetching the server's records", so_far, Some(bytes));
        let recording = transfer::receive_records(control, manifest, spool.as_ref(), received)?;
        if fault.is_some() {
            // By now the server is idle too. Its records are safe, whatever becomes of this.
            let _ = self.probe(control, &Burst::IDLE);
        }
        Ok((recording, their_boot == boot_id()))
    }
}

/// Messages, or milliseconds in a timed run.
fn fraction_done(plan: &Plan, progress: Progress, elapsed: Duration) -> (u64, u64) {
    let Some(count) = plan.count else {
        let total = plan.duration().unwrap_or_default();
        return (elapsed.min(total).as_millis() as u64, total.as_millis() as u64);
    };
    let each_way = (plan.warmup + count).saturating_mul(plan.connections.into());
    match plan.has_stream(Side::Client, Direction::Rx) {
        true => (progress.sent.midpoint(progress.received), each_way),
        false => (progress.sent, each_way),
    }
}

/// What takes both ends' facts to see.
fn joint_concerns(facts: &Facts, same_host: bool) -> Vec<Concern> {
    let ends = || Side::ALL.iter().filter_map(|&side| facts.end(side));
    let mut software: Vec<&str> = ends().filter(|end| end.software).map(|end| end.device.as_str()).collect();
    software.dedup();
    // An end that only serves reads or writes sleeps, and so takes no turn on its core.
    let server_polls = facts.plan.sends(Side::Server) || facts.plan.consumes_receives();
    let cores = ends().zip(0..).take(1 + usize::from(server_polls)).flat_map(|(end, host)| {
        end.polling
            .iter()
            .flat_map(move |polling| polling.cpus.iter().map(move |&cpu| (cpu, if same_host { 0 } else { host })))
    });
    let mut cores: Vec<(usize, u8)> = cores.collect();
    cores.sort_unstable();
    let shared = cores.windows(2).find(|two| two[0] == two[1]).filter(|_| facts.plan.wait == Wait::Poll);
    let concerns = [
        (!software.is_empty()).then(|| Concern::SoftwareDevice { devices: software.join(" and ") }),
        shared.map(|two| Concern::SharedCore { cpu: two[0].0 }),
    ];
    concerns.into_iter().flatten().collect()
}
