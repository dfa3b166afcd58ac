//! What the client can add to an error, or warn of, once it has heard both ends.

use super::ClientRun;
use crate::engine::Fault;
use crate::error::Error;
use crate::plan::{LinkLayer, Side, Wait};
use crate::trace::{HostInfo, RunInfo, WarningKind};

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
            _ if !fault.is_undelivered => fault.error,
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
            _ => fault.error,
        }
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
