//! `setup`: what is in the way at either end, from how the two describe themselves.

use super::report::{CheckOutcome, CheckVerdict};
use crate::os::LOCKED_MEMORY_REMEDY;
use crate::plan::{LinkLayer, Side};
use crate::trace::{HostInfo, PcieLink, RunInfo, WarningCode};
use crate::units::{Unit, format_size};

/// Below this, large messages or many connections fail.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;
/// The kernel's default since Linux 5.16. Below it, even the checks' runs may not fit.
const MIN_LOCKED_MEMORY: u64 = 8 << 20;
/// The first run's warnings that are about the hosts, and not about that run.
const SETUP_WARNINGS: [(WarningCode, &str); 4] = [
    (WarningCode::FarCore, "a far NUMA node"),
    (WarningCode::SlowerPort, "a faster port was not used"),
    (WarningCode::TosNotApplied, "--tos was not applied"),
    (WarningCode::DeviceEvents, "a device reported an event"),
];

fn rate(bits_per_second: f64) -> String {
    Unit::BitsPerSecond.format(bits_per_second)
}

fn mtus(client: &HostInfo, server: &HostInfo) -> Option<CheckOutcome> {
    let [ours, theirs] = [client, server].map(|end| end.port_mtu.unwrap_or(end.mtu));
    let figure = format!("the MTUs differ: {ours} on the client, {theirs} on the server");
    let outcome = match client.link_layer() {
        _ if ours == theirs => return None,
        Some(LinkLayer::Roce) => CheckOutcome::new(CheckVerdict::Fail, figure).advising(
            "a RoCE connection that rdma_cm makes has the MTU of the end that dials, so the other end drops its large packets",
        ),
        _ => CheckOutcome::new(CheckVerdict::Warn, figure).advising("connections use the smaller"),
    };
    Some(outcome.advising(match client.link_layer() {
        Some(LinkLayer::InfiniBand) => "look at the ports' and the subnet manager's settings",
        _ => "give both interfaces the same MTU, with `ip link set DEV mtu N`",
    }))
}

fn speeds(client: &HostInfo, server: &HostInfo) -> Option<CheckOutcome> {
    let speed = |end: &HostInfo| end.link_bits_per_second.filter(|_| !end.software);
    let [ours, theirs] = [speed(client)?, speed(server)?].map(|speed| rate(speed as f64));
    let figure = format!("the speeds differ: {ours} on the client, {theirs} on the server");
    (ours != theirs).then(|| {
        CheckOutcome::new(CheckVerdict::Warn, figure).advising(
            "unless the NICs differ, the slower link has trained down: check its cable and its switch port",
        )
    })
}

fn pcie_bits_per_second(link: &PcieLink) -> f64 {
    // The first two generations spend a fifth on their line code, and the later ones next to nothing.
    let share = if link.gigatransfers_per_second <= 5.0 {
        0.8
    } else {
        128.0 / 130.0
    };
    f64::from(link.lanes) * link.gigatransfers_per_second * 1e9 * share
}

fn pcie(side: Side, end: &HostInfo) -> Option<CheckOutcome> {
    let link = end.pcie?;
    let capacity = pcie_bits_per_second(&link);
    let line_rate = end.link_bits_per_second.unwrap_or(0) as f64;
    let is_reduced = link.lanes < link.max_lanes
        || link.gigatransfers_per_second < link.max_gigatransfers_per_second;
    // A NIC often sits in a slot that is slower than it could use, and fast enough for its port.
    if capacity >= line_rate {
        return None;
    }
    let figure = format!(
        "the {side}'s PCIe link is x{} at {} GT/s",
        link.lanes, link.gigatransfers_per_second
    );
    let verdict = if is_reduced {
        CheckVerdict::Fail
    } else {
        CheckVerdict::Warn
    };
    let outcome = CheckOutcome::new(verdict, figure).advising(&format!(
        "the {side}'s PCIe link carries at most {}, and its port {}",
        rate(capacity),
        rate(line_rate)
    ));
    Some(match is_reduced {
        true => outcome.advising(&format!(
            "the NIC can do x{} at {} GT/s: reseat it, or move it to a slot that has that",
            link.max_lanes, link.max_gigatransfers_per_second
        )),
        false => outcome.advising("that is all that this PCIe function can do"),
    })
}

fn locked_memory(side: Side, end: &HostInfo) -> Option<CheckOutcome> {
    let limit = end.locked_memory_limit?;
    let verdict = match limit {
        ..MIN_LOCKED_MEMORY => CheckVerdict::Fail,
        MIN_LOCKED_MEMORY..AMPLE_LOCKED_MEMORY => CheckVerdict::Warn,
        _ => return None,
    };
    let figure = format!("the {side} may lock only {}", format_size(limit));
    let advice =
        format!("buffers and queues must fit in that: on the {side}, {LOCKED_MEMORY_REMEDY}");
    Some(CheckOutcome::new(verdict, figure).advising(&advice))
}

pub fn judge(info: &RunInfo) -> CheckOutcome {
    let (Some(client), Some(server)) = (&info.client, &info.server) else {
        return CheckOutcome::skipped("an end did not describe itself");
    };
    let mut problems = vec![mtus(client, server), speeds(client, server)];
    for (side, end) in [(Side::Client, client), (Side::Server, server)] {
        problems.extend([pcie(side, end), locked_memory(side, end)]);
    }
    for warning in &info.warnings {
        let known = SETUP_WARNINGS.iter().find(|(code, _)| warning.is(*code));
        problems.push(known.map(|(_, figure)| {
            (CheckOutcome::new(CheckVerdict::Warn, *figure).advising(&warning.message))
                .advising(&warning.remedy)
        }));
    }
    let all = problems.into_iter().flatten().reduce(CheckOutcome::and);
    // Release 0.1.0 has no `port_mtu`, nor the keys for its limits.
    all.unwrap_or_else(|| match server.port_mtu {
        Some(mtu) => CheckOutcome::new(
            CheckVerdict::Pass,
            format!("no problem found; MTU {mtu} at both ends"),
        ),
        None => CheckOutcome::skipped(
            "the server's release does not report its limits or its PCIe link",
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Plan;

    fn healthy() -> HostInfo {
        HostInfo {
            link: "RoCE".to_owned(),
            link_bits_per_second: Some(100_000_000_000),
            port_mtu: Some(4096),
            pcie: Some(pcie_of(16, 8.0)),
            ..HostInfo::default()
        }
    }

    fn pcie_of(lanes: u32, gigatransfers_per_second: f64) -> PcieLink {
        PcieLink {
            lanes,
            gigatransfers_per_second,
            max_lanes: 16,
            max_gigatransfers_per_second: 16.0,
        }
    }

    #[test]
    fn each_fault_at_the_server_has_its_verdict() {
        use CheckVerdict::{Fail, Pass, Skipped, Warn};
        let cases: [(fn(&mut HostInfo), _, _); 8] = [
            (|_| {}, Pass, "no problem found"),
            (
                |end| end.port_mtu = Some(1024),
                Fail,
                "4096 on the client, 1024 on the server",
            ),
            (
                |end| end.link_bits_per_second = Some(50_000_000_000),
                Warn,
                "50.0 Gb/s on the server",
            ),
            // 8 lanes at 8 GT/s carry 63 Gb/s.
            (
                |end| end.pcie = Some(pcie_of(8, 8.0)),
                Fail,
                "the server's PCIe link is x8 at 8 GT/s",
            ),
            (
                |end| end.pcie = Some(pcie_of(8, 16.0)),
                Pass,
                "no problem found",
            ),
            (
                |end| end.locked_memory_limit = Some(8 << 20),
                Warn,
                "may lock only 8 MiB",
            ),
            (
                |end| end.locked_memory_limit = Some(64 << 10),
                Fail,
                "may lock only 64 KiB",
            ),
            (
                |end| (end.port_mtu, end.mtu) = (None, 4096),
                Skipped,
                "does not report",
            ),
        ];
        for (change, verdict, figure) in cases {
            let mut info = RunInfo::new(Plan::default(), 0);
            info.client = Some(healthy());
            change(info.server.insert(healthy()));
            let outcome = judge(&info);
            assert_eq!(outcome.verdict, verdict, "{outcome:?}");
            assert!(outcome.figure.contains(figure), "{outcome:?}");
        }
    }
}
