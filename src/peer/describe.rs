//! What an end says about its host and device, and about what spoiled its measurement.

use crate::clock::HostClock;
use crate::error::Result;
use crate::plan::Side;
use crate::rdma::{CmId, Device, libibverbs_version};
use crate::trace::{HostInfo, PollingCost, SpoolDir, Versions, WarningKind};

/// What each host chooses for itself, whatever the plan.
#[derive(Clone, Debug)]
pub struct HostSettings {
    /// For the polling threads. If empty, those near the NIC.
    pub cpus: Vec<usize>,
    pub spool: SpoolDir,
}

pub fn host_name() -> String {
    nix::unistd::gethostname()
        .map(|name| name.to_string_lossy().into_owned())
        .unwrap_or_default()
}

/// The same for all processes on one host, in containers too.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// What is known of an end once `id` has found its device.
pub fn describe(device: &Device, id: &CmId) -> Result<HostInfo> {
    let port = device.port(id.port())?;
    Ok(HostInfo {
        host: host_name(),
        versions: Versions {
            cqtrace: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: nix::sys::utsname::uname()
                .map(|names| names.release().to_string_lossy().into_owned())
                .unwrap_or_default(),
            libibverbs: libibverbs_version(),
            firmware: device.firmware(),
        },
        address: id
            .local_address()
            .map_or_else(String::new, |address| address.ip().to_string()),
        device: device.name(),
        port: id.port(),
        link: port.link.to_owned(),
        link_bits_per_second: port.bits_per_second,
        mtu: port.mtu,
        gid: id.gid().to_string(),
        software: device.is_software(),
        numa_node: device.numa_node(),
        host_clock: HostClock::get().name().to_owned(),
        ..HostInfo::default()
    })
}

/// `nearby` are the cores on the NIC's NUMA node, if it has one.
pub fn polling_concerns(
    side: Side,
    polling: &PollingCost,
    nearby: Option<(u32, Vec<usize>)>,
) -> Vec<WarningKind> {
    // Shorter pauses are timer ticks and interrupts, which no setting of ours removes.
    const NOTICEABLE_NS: u64 = 100_000;
    let &PollingCost {
        preemptions: times,
        longest_poll_gap_ns: longest_gap_ns,
        spool_wait_ns,
        ..
    } = polling;
    let preempted =
        (times > 0 && longest_gap_ns >= NOTICEABLE_NS).then_some(WarningKind::Preempted {
            side,
            times,
            longest_gap_ns,
        });
    let far = nearby.and_then(|(node, nearby)| {
        polling
            .cpus
            .iter()
            .find(|cpu| !nearby.contains(cpu))
            .map(|&cpu| WarningKind::FarCore { side, cpu, node })
    });
    let waited = (spool_wait_ns > 0).then_some(WarningKind::SpoolWaited {
        side,
        ns: spool_wait_ns,
    });
    [preempted, far, waited].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_core_and_a_long_preemption_are_concerns_and_a_timer_tick_is_not() {
        let (side, nearby) = (Side::Server, Some((1, vec![8, 9])));
        let calm = PollingCost {
            cpus: vec![9],
            preemptions: 3,
            longest_poll_gap_ns: 20_000,
            ..PollingCost::default()
        };
        assert_eq!(polling_concerns(side, &calm, nearby.clone()), []);
        assert_eq!(
            polling_concerns(
                side,
                &PollingCost {
                    cpus: vec![9, 2],
                    longest_poll_gap_ns: 4_000_000,
                    ..calm
                },
                nearby
            ),
            [
                WarningKind::Preempted {
                    side,
                    times: 3,
                    longest_gap_ns: 4_000_000
                },
                WarningKind::FarCore {
                    side,
                    cpu: 2,
                    node: 1
                }
            ]
        );
    }
}
