//! The server's side of one run, on a thread of its own so that a stuck client holds up no other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::control::Control;
use super::data_connector::{DataConnector, ForwardedRequests, exchange_first_messages};
use super::describe::{HostSettings, boot_id, describe};
use super::limits::Reservation;
use super::mtu::MtuMismatch;
use super::path_check::PathCheck;
use super::protocol::{ClientFeatures, Message, Report};
use super::session::{Measured, Session, how_far};
use super::{Served, transfer};
use crate::clock::{Anchor, HostClock};
use crate::connect::{PrivateData, Purpose, encode_rejection};
use crate::engine::Fault;
use crate::error::{Error, Result};
use crate::os::Interrupt;
use crate::plan::{Plan, PlanSupport, Side};
use crate::rdma::{CmId, ConnectParams, Device, EventChannel, Pd, RemoteMr};
use crate::trace::{HostInfo, WarningKind};

pub struct ServerRun {
    pub id: Arc<CmId>,
    pub events: Arc<EventChannel>,
    pub run: u64,
    pub reservation: Reservation,
    pub forwarded: ForwardedRequests,
    pub host: HostSettings,
    pub stop: Interrupt,
}

impl ServerRun {
    pub fn serve(self) -> Served {
        let (started, anchor) = (Instant::now(), HostClock::get().anchor());
        let mut served = Served::new(&self.id);
        match self.accept() {
            Ok((mut control, pd)) => {
                let mut phase = "agreeing on the plan";
                let error = self
                    .run(&mut control, &pd, anchor, &mut served, &mut phase)
                    .err();
                served.error = error.map(|error| error.within(format_args!("while {phase}")));
                // The client takes the disconnection to mean that there is room for its next run.
                drop(self);
            }
            Err(error) => {
                self.id.reject(&encode_rejection(&error));
                served.error = Some(error);
            }
        }
        Served {
            elapsed: started.elapsed(),
            ..served
        }
    }

    fn accept(&self) -> Result<(Control, Arc<Pd>)> {
        let pd = Pd::new(&Device::of(&self.id)?)?;
        let mut control = Control::new(
            Side::Server,
            &self.id,
            &pd,
            &self.events,
            Plan::default().timeout(),
        )?;
        control.interrupt = Some(self.stop.clone());
        control.deadline = self.reservation.ledger.limits.deadline();
        let greeting = PrivateData {
            purpose: Purpose::Control,
            run: self.run,
            index: 0,
        }
        .encode();
        self.id.accept(ConnectParams {
            private_data: &greeting,
            ..ConnectParams::default()
        })?;
        Ok((control, pd))
    }

    fn run(
        &self,
        control: &mut Control,
        pd: &Arc<Pd>,
        anchor: Anchor,
        served: &mut Served,
        phase: &mut &str,
    ) -> Result<()> {
        let measured =
            self.set_up(control, pd, served, phase)
                .and_then(|(session, mut end, features)| {
                    *phase = "moving messages";
                    control.deadline = self.reservation.ledger.limits.deadline();
                    self.reservation.set_measuring(true);
                    let measured =
                        session.measure(control, anchor, &mut end, |control, _, spooled_bytes| {
                            // Below this size the client's own estimate is good enough, and a slow run needs no more traffic.
                            const MIN_REPORTED_BYTES: u64 = 16 << 20;
                            if features.spooled_frames && spooled_bytes >= MIN_REPORTED_BYTES {
                                control.offer_spooled_bytes(spooled_bytes)?;
                            }
                            Ok(())
                        });
                    let (others, mut measured) = (self.reservation.set_measuring(false), measured?);
                    end.other_clients = others.measuring;
                    measured.concerns.extend((others.connected > 0).then_some(
                        WarningKind::OtherClients {
                            most: others.connected,
                        },
                    ));
                    Ok((measured, end))
                });
        let (measured, end) = measured.map_err(|fault| control.give_up(fault))?;
        served.messages = measured.recording.messages();
        let progress = how_far(&measured.recording, served.plan.as_ref().expect("it ran"));
        conclude(control, measured, end, phase).map_err(|error| error.noting(progress))
    }

    fn set_up(
        &self,
        control: &mut Control,
        pd: &Arc<Pd>,
        served: &mut Served,
        phase: &mut &str,
    ) -> Result<(Session, HostInfo, ClientFeatures), Fault> {
        let features = match control.receive()? {
            Message::Hello {
                host,
                timeout_ns,
                features,
            } => {
                control.peer_host = host.chars().take(255).collect();
                served.host = Some(control.peer_host.clone());
                // It is checked with the rest of the plan. Until then it only must not be absurd.
                control.watchdog.timeout = Duration::from_nanos(timeout_ns)
                    .clamp(Duration::from_millis(100), control.watchdog.timeout);
                features
            }
            other => return Err(other.unexpected().into()),
        };
        let mut end = describe(pd.device(), &self.id)?;
        let abilities = pd.abilities(end.port)?;
        // The client dialled the control connection, so that has the client's MTU.
        let is_roce = pd.device().port(end.port)?.is_roce();
        let mtus = if is_roce {
            MtuMismatch::between(control.qp().path_mtu()?, end.mtu)
        } else {
            None
        };
        if let Some(limit) = mtus.and_then(MtuMismatch::control_limit) {
            control.frame_sizes.limit_to(limit);
        }
        let supports = Some(PlanSupport::of_this_release());
        control.send(&Message::Welcome {
            end: Box::new(end.clone()),
            abilities: abilities.clone(),
            supports,
        })?;
        let plan = match control.receive()? {
            Message::Plan(plan) => *plan,
            other => return Err(other.unexpected().into()),
        };
        plan.check()?;
        (served.plan, control.watchdog.timeout) = (Some(plan.clone()), plan.timeout());
        if let Some(mtus) = mtus {
            mtus.check(&plan)?;
        }
        plan.check_device(&abilities)?;

        *phase = "allocating";
        let mut session = Session::prepare(
            control,
            Side::Server,
            plan,
            pd,
            &self.host,
            &self.reservation,
            &mut end,
        )?;
        if features.path_check && PathCheck::is_possible(pd, end.port)? {
            session.path_check = Some(PathCheck::new(pd, RemoteMr::default())?);
        }
        let mut data_connector = DataConnector::new(control, &session, self.run)?;
        control.send(&Message::Prepared(data_connector.announce(&session)))?;
        let prepared = match control.receive()? {
            Message::Prepared(prepared) => prepared,
            other => return Err(other.unexpected().into()),
        };

        *phase = "making the connections";
        data_connector.connect(
            control,
            &mut session,
            &prepared,
            Some(&self.forwarded),
            |_, _| (),
        )?;
        control.send(&Message::Connected)?;
        exchange_first_messages(control, &mut session)?;
        data_connector.answer_repeats_until(control, &mut session, |control| {
            control.has_received(&Message::Start)
        })?;
        Ok((session, end, features))
    }
}

/// Hands over the records. The run's outcome is the client's to say, since it has heard both ends.
fn conclude(
    control: &mut Control,
    measured: Measured,
    end: HostInfo,
    phase: &mut &str,
) -> Result<()> {
    let Measured {
        recording,
        concerns,
        fault,
        resources: _until_the_end,
        path_check: _for_the_client,
        ..
    } = measured;
    control.start_winding_up();
    let (warnings, own) = (
        concerns.iter().map(WarningKind::to_warning).collect(),
        fault.clone().filter(|fault| !fault.is_the_peers),
    );
    let report = Report {
        end,
        boot_id: boot_id(),
        warnings,
        fault: own,
        manifest: recording.manifest,
    };
    let hand_over = |control: &mut Control| -> Result<Option<Error>, Fault> {
        control.send(&Message::Done)?;
        loop {
            match control.receive()? {
                Message::MaxPacketBytes(bytes) => control.frame_sizes.limit_to(bytes),
                Message::Fetch => break,
                other => return Err(other.unexpected().into()),
            }
        }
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
            if fault.is_none() && !lost.is_the_peers {
                *phase = "handing over the records";
            }
            let mut best = fault;
            lost.offer_to(&mut best);
            Err(best.expect("just offered").error)
        }
    }
}
