//! The server's side of one run, on a thread of its own so that a stuck client holds up no other.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::control::{
    Control, Endpoint, ForwardedRequests, FrameQp, RdmaControl, Way, control_over_tcp,
};
use super::data_connector::{prepare_connections, take_targets};
use super::limits::Reservation;
use super::mtu::MtuMismatch;
use super::path_check::PathCheck;
use super::protocol::{ClientFeatures, Message, Report, kind, malformed};
use super::session::{EndSettings, Measured, Session, Supervisor, describe_progress};
use super::{HostSettings, NoteHandler, Served, transfer, window};
use crate::clock::{Anchor, HostClock};
use crate::connect::tcp::TcpRequest;
use crate::connect::{LocalChoice, PrivateData, Purpose, encode_rejection};
use crate::engine::{Fault, Phase, Progress, RecentRecords};
use crate::error::{Error, Result};
use crate::os::{Interrupt, boot_id};
use crate::plan::{Connect, Plan, PlanSupport, Side};
use crate::rdma::{CmId, ConnectParams, EventChannel, RemoteMr};
use crate::trace::{HostInfo, WarningKind};

/// Below this size the client's own estimate of the server's spool is good enough, and a slow run needs no more traffic.
const MIN_REPORTED_SPOOL_BYTES: u64 = 16 << 20;

/// A client that has been admitted, and not yet answered.
pub enum Incoming {
    Cm {
        id: Arc<CmId>,
        events: Arc<EventChannel>,
        forwarded: ForwardedRequests,
    },
    Tcp {
        request: TcpRequest,
        local: LocalChoice,
    },
}

pub struct ServerRun {
    pub run: u64,
    pub address: Option<IpAddr>,
    pub reservation: Reservation,
    pub host: HostSettings,
    pub stop: Interrupt,
    pub notes: Option<NoteHandler>,
    /// Set once the connection has turned out to bring a note, and no run.
    pub is_note: Arc<AtomicBool>,
}

/// The server's end, once it is connected and has been told to start.
struct ReadyEnd {
    session: Session,
    end: HostInfo,
    features: ClientFeatures,
    warnings: Vec<WarningKind>,
}

/// Tells the client what it has asked to know during the run.
struct Informant {
    features: ClientFeatures,
    end: HostInfo,
    recent: Option<Arc<RecentRecords>>,
}

impl Supervisor for Informant {
    fn follow(&mut self, recent: &Arc<RecentRecords>) {
        self.recent = Some(recent.clone());
    }

    fn look(
        &mut self,
        control: &mut Control,
        _: Progress,
        spooled_bytes: u64,
    ) -> Result<(), Fault> {
        if self.features.spooled_frames && spooled_bytes >= MIN_REPORTED_SPOOL_BYTES {
            control.offer_total(kind::SPOOLED, spooled_bytes)?;
        }
        if let Some(recent) = &self.recent
            && let lost @ 1.. = recent.lost_at(recent.ring.complete_until())
            && recent.plan().reports_loss
        {
            control.offer_total(kind::LOST, lost)?;
        }
        match control.take_window_request() {
            Some(request) => window::answer(control, request, self.recent.as_deref(), &self.end),
            None => Ok(()),
        }
    }
}

impl ServerRun {
    pub fn serve(self, incoming: Incoming) -> Served {
        let started = Instant::now();
        let anchor = HostClock::get().anchor();
        let mut served = Served::new(self.address);
        match self.accept(incoming) {
            Ok((mut control, endpoint)) => {
                control.stop_on(&self.stop);
                control.set_deadline(self.reservation.ledger.limits.deadline());
                let mut phase = Phase::AgreeingOnPlan;
                let outcome = self.run(&mut control, &endpoint, anchor, &mut served, &mut phase);
                served.error = outcome
                    .err()
                    .map(|error| phase.prefix(noting_events(error, &endpoint)));
                // The reservation is given up first, since the client takes the disconnection to mean that there is room for its next run.
                drop(self);
            }
            Err(error) => served.error = Some(error),
        }
        Served {
            elapsed: started.elapsed(),
            ..served
        }
    }

    /// On failure, the client has been told the reason.
    fn accept(&self, incoming: Incoming) -> Result<(Control, Endpoint)> {
        let timeout = Plan::default().timeout();
        match incoming {
            Incoming::Cm {
                id,
                events,
                forwarded,
            } => {
                let private_data = PrivateData {
                    purpose: Purpose::Control,
                    run: self.run,
                    index: 0,
                }
                .encode();
                let params = ConnectParams {
                    private_data: &private_data,
                    ..ConnectParams::default()
                };
                RdmaControl::open(Side::Server, &id, &events, Some(forwarded), timeout)
                    .and_then(|connection| id.accept(params).map(|()| connection))
                    .inspect_err(|error| id.reject(&encode_rejection(error)))
            }
            Incoming::Tcp { request, local } => {
                let (stream, path, probes) =
                    request.accept(&local, |path| FrameQp::for_probes(Side::Server, path))?;
                Ok(control_over_tcp(
                    Side::Server,
                    stream,
                    path,
                    probes,
                    timeout,
                ))
            }
        }
    }

    fn answer_note(&self, control: &mut Control, note: Value) -> Result<(), Fault> {
        self.is_note.store(true, Relaxed);
        // The note may be what stops the server, and must still get its answer.
        control.start_handing_over();
        let answer = self
            .notes
            .as_ref()
            .map_or(Value::Null, |handle| handle(note));
        control.send(&Message::Note(answer))?;
        control.expect(&Message::Bye(None))
    }

    fn run(
        &self,
        control: &mut Control,
        endpoint: &Endpoint,
        anchor: Anchor,
        served: &mut Served,
        phase: &mut Phase,
    ) -> Result<()> {
        // The client gets no report of a run that fails this early, so the fault itself carries the events.
        let abort = |control: &mut Control, fault| {
            let fault = endpoint.root_cause(Side::Server, fault);
            control.abort_setup(fault.map(|error| noting_events(error, endpoint)))
        };
        let first = control.receive().map_err(|fault| abort(control, fault))?;
        if let Message::Note(note) = first {
            return self.answer_note(control, note).map_err(|fault| fault.error);
        }
        let ReadyEnd {
            session,
            mut end,
            features,
            warnings,
        } = self
            .set_up(control, endpoint, first, served, phase)
            .map_err(|fault| abort(control, fault))?;
        *phase = Phase::MovingMessages;
        let mut measured = self
            .measure(control, session, anchor, &mut end, features)
            .map_err(|fault| abort(control, fault))?;
        measured.warnings.extend(warnings);
        measured.fault = measured
            .fault
            .map(|fault| endpoint.root_cause(Side::Server, fault));
        served.messages = measured.recording.messages();
        let progress =
            describe_progress(&measured.recording, served.plan.as_ref().expect("it ran"));
        conclude(control, endpoint, measured, end, phase).map_err(|error| error.noting(progress))
    }

    fn measure(
        &self,
        control: &mut Control,
        session: Session,
        anchor: Anchor,
        end: &mut HostInfo,
        features: ClientFeatures,
    ) -> Result<Measured, Fault> {
        control.set_deadline(self.reservation.ledger.limits.deadline());
        self.reservation.set_measuring(true);
        end.posting = session.posting_name();
        let mut informant = Informant {
            features,
            end: end.clone(),
            recent: None,
        };
        let measured = session.measure(control, anchor, end, &mut informant);
        let others = self.reservation.set_measuring(false);
        let mut measured = measured?;
        end.other_clients = others.measuring;
        if others.connected > 0 {
            measured.warnings.push(WarningKind::OtherClients {
                most: others.connected,
            });
        }
        Ok(measured)
    }

    fn set_up(
        &self,
        control: &mut Control,
        endpoint: &Endpoint,
        first: Message,
        served: &mut Served,
        phase: &mut Phase,
    ) -> Result<ReadyEnd, Fault> {
        let pd = &endpoint.pd;
        let features = match first {
            Message::Hello {
                host,
                timeout_ns,
                features,
            } => {
                let host: String = host.chars().take(255).collect();
                control.set_peer_host(&host);
                served.host = Some(host);
                // The timeout is checked with the rest of the plan. Until then it is only kept within sane bounds.
                control.set_timeout(
                    Duration::from_nanos(timeout_ns)
                        .clamp(Duration::from_millis(100), control.timeout()),
                );
                features
            }
            other => return Err(other.unexpected().into()),
        };
        let mut end = endpoint.describe()?;
        let caps = pd.caps(end.port)?;
        let mtus = (endpoint.imposed_mtu()?).and_then(|mtu| MtuMismatch::between(mtu, end.mtu));
        if let Some(limit) = mtus.and_then(MtuMismatch::control_limit) {
            control.limit_packets_to(limit);
        }
        let supports = Some(PlanSupport::of_this_release());
        control.send(&Message::Welcome {
            end: Box::new(end.clone()),
            caps: caps.clone(),
            supports,
        })?;
        let plan = match control.receive()? {
            Message::Plan(plan) => *plan,
            other => return Err(other.unexpected().into()),
        };
        plan.check()?;
        if (plan.connect == Connect::Tcp) != matches!(endpoint.way, Way::ByHand(_)) {
            return Err(malformed("its plan is for the other way of connecting").into());
        }
        served.plan = Some(plan.clone());
        control.set_timeout(plan.timeout());
        if let Some(mtus) = mtus {
            mtus.check(&plan)?;
        }
        plan.check_device(&caps)?;

        *phase = Phase::Allocating;
        let settings = EndSettings {
            side: Side::Server,
            host: &self.host,
            reservation: &self.reservation,
            has_intervals: false,
        };
        let mut session = Session::prepare(control, plan, pd, settings, &mut end)?;
        if features.path_check && PathCheck::is_possible(pd, end.port)? {
            session.path_check = Some(PathCheck::new(pd, RemoteMr::default())?);
        }
        let mut connector = prepare_connections(control, endpoint, &mut session, self.run)?;
        let prepared = match control.receive()? {
            Message::Prepared(prepared) => prepared,
            other => return Err(other.unexpected().into()),
        };

        *phase = Phase::MakingConnections;
        take_targets(&mut session, &prepared)?;
        connector.connect(control, &mut session, &prepared, &mut |_, _| ())?;
        let warnings = connector.describe_in(&mut end, &session);
        control.send(&Message::Connected)?;
        session.exchange_first_messages(control)?;
        connector.wait_for(&Message::Start, control, &mut session)?;
        Ok(ReadyEnd {
            session,
            end,
            features,
            warnings,
        })
    }
}

fn noting_events(error: Error, endpoint: &Endpoint) -> Error {
    endpoint.pd.device().events().note_in(error, Side::Server)
}

/// Hands over the records. The run's outcome is the client's to say, since it has heard both ends.
fn conclude(
    control: &mut Control,
    endpoint: &Endpoint,
    measured: Measured,
    end: HostInfo,
    phase: &mut Phase,
) -> Result<()> {
    let Measured {
        recording,
        warnings,
        fault,
        recent,
        resources: _until_the_end,
        path_check: _for_the_client,
        ..
    } = measured;
    control.start_handing_over();
    let warnings = warnings.iter().map(WarningKind::to_warning).collect();
    let own = fault.clone().filter(|fault| !fault.is_from_peer);
    let mut report = Report {
        end,
        boot_id: boot_id(),
        warnings,
        fault: own,
        manifest: recording.manifest,
    };
    let hand_over = |control: &mut Control| -> Result<Option<Error>, Fault> {
        control.send(&Message::Done)?;
        // One that was asked for as the run ended, and the last. More would let a client outstay --max-time.
        let mut windows_left = 2;
        loop {
            match control.receive()? {
                Message::MaxPacketBytes(bytes) => control.limit_packets_to(bytes),
                Message::FetchWindow(request) if windows_left > 0 => {
                    windows_left -= 1;
                    window::answer(control, request, recent.as_deref(), &report.end)?
                }
                Message::Fetch => break,
                other => return Err(other.unexpected().into()),
            }
        }
        let events = endpoint.pd.device().events();
        // A client of release 0.1.0 ignores the events, but shows the warning.
        report.warnings.extend(events.warning(Side::Server));
        report.end.device_events = events;
        control.send(&Message::Report(Box::new(report)))?;
        transfer::send_records(control, &recording.journals)?;
        match control.receive()? {
            Message::Bye(cause) => Ok(cause),
            other => Err(other.unexpected().into()),
        }
    };
    match hand_over(control) {
        Ok(None) => Ok(()),
        Ok(Some(cause)) => Err(cause.within("the client reports")),
        Err(lost) => {
            control.report(&lost);
            if fault.is_none() && !lost.is_from_peer {
                *phase = Phase::HandingOverRecords;
            }
            let mut best = fault;
            lost.keep_if_more_certain(&mut best);
            Err(best.expect("just offered").error)
        }
    }
}
