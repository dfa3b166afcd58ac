//! The client's steps after the last message: checking the path, fetching the server's records, and joining both ends'.

use super::diagnose::joint_warnings;
use super::{ClientRun, Destination, Observer};
use crate::engine::{Certainty, Fault, Phase};
use crate::error::{Error, ErrorKind, Result};
use crate::os::boot_id;
use crate::peer::control::{Control, Endpoint, ProbeBurst};
use crate::peer::fetch_space::FetchSpace;
use crate::peer::mtu::MtuMismatch;
use crate::peer::path_check::{LargePacketLoss, PathCheck};
use crate::peer::protocol::{Message, Report};
use crate::peer::session::{Measured, describe_progress};
use crate::peer::transfer;
use crate::plan::{Connect, Side};
use crate::trace::{PeerClockSource, Recording, Trace, WarningCode, WarningKind};

impl<O: Observer> ClientRun<'_, O> {
    /// Fetches the server's half if it can be had, joins the two, and says why the run failed, if it did.
    pub(super) fn conclude(
        &mut self,
        control: &mut Control,
        endpoint: &Endpoint,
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
            ..
        } = measured;
        self.trace.info.started_unix_ns = started_unix.get();
        if fault.is_none() && !self.windows.as_ref().is_some_and(|it| it.server_is_done) {
            fault = control
                .expect(&Message::Done)
                .inspect_err(|fault| control.report(fault))
                .err();
        }
        let had_failed = fault.is_some();
        control.start_handing_over();
        let small_packets_pass = !control.is_broken();
        let checked = self.check_path(control, path_check.as_mut());
        let last_window = self.windows.as_mut().and_then(|windows| {
            if let skipped @ 1.. = windows.skip_to_last() {
                self.observer.skipped(skipped);
            }
            windows.fetch_last(control, &self.trace.info)
        });
        let fetched = checked.and_then(|()| self.fetch(control, space, &mut fault));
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
        self.record_device_events(endpoint);
        let cause = fault
            .map(|fault| self.diagnose(endpoint.root_cause(Side::Client, fault), may_be_too_large));
        warnings.extend(self.mtus.map(MtuMismatch::warning));
        warnings.extend(self.large_packet_loss.map(LargePacketLoss::warning));
        // Being stopped is how a watch ends, so the server is told of no failure.
        let failure = (cause.clone())
            .filter(|error| !(self.windows.is_some() && error.kind() == ErrorKind::Interrupted));
        if theirs.is_some() && control.send(&Message::Bye(failure)).is_ok() {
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
        if let Some(windows) = &self.windows {
            if let Some(halves) = last_window {
                // The other warnings are of the whole run.
                warnings.retain(|warning| matches!(warning, WarningKind::NoPeerRecords { .. }));
                warnings.iter().for_each(|warning| self.trace.warn(warning));
                let empty = Trace::new(self.trace.info.clone());
                self.trace = windows.join_into(std::mem::replace(&mut self.trace, empty), halves);
            }
            return error;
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

    /// The server's recording, and whether it is on this host.
    fn fetch(
        &mut self,
        control: &mut Control,
        space: &FetchSpace,
        fault: &mut Option<Fault>,
    ) -> Result<(Recording, bool), Fault> {
        // Over TCP the records can still come when the RDMA link has failed.
        let is_over_tcp = self.request.plan.connect == Connect::Tcp;
        if fault.is_none() {
            match self.probe(control, &ProbeBurst::IDLE) {
                Err(lost) if is_over_tcp => *fault = Some(lost),
                probed => probed?,
            }
        }
        control.send(&Message::Fetch)?;
        let Report {
            end,
            boot_id: their_boot,
            mut warnings,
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
        let end = self.trace.info.server.insert(end);
        if self.server_ignores_tos {
            end.tos_applied = Some(false);
        }
        // This one is made again once the events have times.
        warnings.retain(|warning| !warning.is(WarningCode::DeviceEvents));
        // Both ends find the same fault in a setting when their devices are alike.
        warnings.retain(|warning| !self.trace.info.warnings.contains(warning));
        self.trace.info.warnings.extend(warnings);

        let bytes = transfer::announced_bytes(&manifest, &self.trace.info.plan)?;
        let sink = space.sink(bytes)?;
        let received = |so_far| {
            self.observer
                .progress(Phase::FetchingRecords.name(), so_far, Some(bytes))
        };
        let recording = transfer::receive_records(control, manifest, sink, received)?;
        if (fault.as_ref()).is_some_and(|fault| !(is_over_tcp && fault.is_undelivered)) {
            // By now the server is idle too. Its records are safe, whatever becomes of this.
            let _ = self.probe(control, &ProbeBurst::IDLE);
        }
        Ok((recording, their_boot == boot_id()))
    }
}
