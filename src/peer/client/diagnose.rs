//! What the client can add to an error, or warn of, once it has heard both ends.

use super::ClientRun;
use crate::engine::Fault;
use crate::error::Error;
use crate::plan::{LinkLayer, Side, Wait};
use crate::trace::{HostInfo, RunInfo, Trace, WarningCode, WarningKind};
use crate::units::format_nanos;

/// A QP sends a packet this many times before it fails with RETRY_EXC_ERR.
const TRIES: u64 = 8;

impl<O> ClientRun<'_, O> {
    /// The error for a fault, with what is known of the path. `may_be_too_large` is for a path that was not checked, on which
    /// small packets passed and no message did.
    pub(super) fn diagnose(&self, fault: Fault, may_be_too_large: bool) -> Error {
        let plan = &self.trace.info.plan;
        let link = self
            .trace
            .info
            .client
            .as_ref()
            .and_then(HostInfo::link_layer);
        match self.large_packet_loss {
            _ if !fault.is_undelivered => noting_slow_retries(fault.error, &self.trace.info),
            Some(loss) if loss.explains(plan, link == Some(LinkLayer::Iwarp)) => {
                loss.error(&fault.error)
            }
            None if may_be_too_large
                && link != Some(LinkLayer::InfiniBand)
                && plan.wire_size() > 1024 =>
            {
                fault.error.help(
                    "small packets pass, and no large one has: unless the link is only slow, \
                 a switch's MTU is the usual cause",
                )
            }
            _ => noting_slow_retries(
                noting_path_mtu(fault.error, &self.trace.info),
                &self.trace.info,
            ),
        }
    }
}

/// For a UD run whose datagrams did not arrive.
fn noting_path_mtu(error: Error, info: &RunInfo) -> Error {
    let mut warnings = info.warnings.iter();
    match warnings.find(|warning| warning.is(WarningCode::DatagramsExceedPathMtu)) {
        Some(warning) => error.noting(&warning.message).help(&warning.remedy),
        None => error,
    }
}

/// If `--timeout` ended the run before a QP could run out of retries, says so: the lack of RETRY_EXC_ERR proves nothing then.
fn noting_slow_retries(error: Error, info: &RunInfo) -> Error {
    let ends = Side::ALL.iter().filter_map(|&side| info.end(side));
    let longest_try_ns = ends.filter_map(HostInfo::ack_timeout_ns).max();
    // The errors for silence and for a lack of progress are those that advise a longer --timeout.
    let help = error
        .remedy()
        .filter(|help| help.ends_with("raise --timeout"));
    let (Some(try_ns), Some(help)) = (longest_try_ns, help) else {
        return error;
    };
    if TRIES * try_ns <= info.plan.timeout_ns {
        return error;
    }
    let help = format!(
        "{help}. With the ACK timeout of {}, a QP's {TRIES} tries take {}, which outlasts \
         --timeout, so lost packets could not show as RETRY_EXC_ERR: lower --ack-timeout to see that",
        format_nanos(try_ns as f64),
        format_nanos((TRIES * try_ns) as f64)
    );
    error.help(help)
}

/// Puts both ends' device events on the timeline, warns of them, and adds them to the error of a run that failed.
pub(super) fn report_device_events(trace: &mut Trace) {
    let clock = trace.info.clock.clone();
    for &side in Side::ALL {
        let Some(end) = trace.info.end_mut(side) else {
            continue;
        };
        let events = &mut end.device_events;
        events.place_on_timeline(side, &clock);
        let warning = events.warning(side);
        trace.error = trace.error.take().map(|error| events.note_in(error, side));
        trace.info.warnings.extend(warning);
    }
    if let Some(error) = &trace.error {
        trace.info.mark_failed(error);
    }
}

/// The warnings that need both ends' descriptions.
pub(super) fn joint_warnings(info: &RunInfo, same_host: bool) -> Vec<WarningKind> {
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
    let mut cores = Vec::new();
    for &side in Side::ALL {
        if let Some(polling) = info.end(side).and_then(|end| end.polling.as_ref())
            && !info.plan.is_passive(side)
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
