//! `cqtrace devices` on the terminal.

use std::collections::BTreeMap;

use super::console::{BOLD, CYAN, YELLOW, plain};
use crate::output::Table;
use crate::trace::survey::{
    ClockSurvey, DeviceFeatures, DeviceLimits, DeviceSurvey, GpuPath, GpuSurvey, PcieDistance,
    SendQueueLimits, Survey,
};
use crate::units::{Unit, format_count, format_size};

fn yes_no(offered: bool) -> String {
    if offered { "yes" } else { "no" }.to_owned()
}

fn ports(survey: &Survey) -> Table {
    let mut table = Table::new([
        "Port",
        "state",
        "link",
        "rate",
        "MTU",
        "largest message",
        "NUMA node",
        "addresses",
    ]);
    table.word_columns = table.header.len();
    for (device, port) in survey
        .devices
        .iter()
        .flat_map(|device| device.ports.iter().map(move |port| (device, port)))
    {
        table.push([
            format!("{}:{}", device.name, port.port),
            port.state.to_string(),
            port.link.to_string(),
            port.bits_per_second.map_or_else(
                || "-".to_owned(),
                |bits| Unit::BitsPerSecond.format(bits as f64),
            ),
            port.mtu.to_string(),
            match port.max_message {
                0 => "-".to_owned(),
                bytes => format_size(bytes.into()),
            },
            device
                .numa_node
                .map_or_else(|| "-".to_owned(), |node| node.to_string()),
            if port.addresses.is_empty() {
                "none".to_owned()
            } else {
                port.addresses.join(" ")
            },
        ]);
    }
    table
}

fn accepted(tried: &BTreeMap<&str, bool>) -> String {
    let names = |wanted: bool| {
        tried
            .iter()
            .filter(|&(_, &offered)| offered == wanted)
            .map(|(&name, _)| name)
            .collect::<Vec<_>>()
            .join(" ")
    };
    match (names(true), names(false)) {
        (offered, _) if offered.is_empty() => "none".to_owned(),
        (offered, refused) if refused.is_empty() => offered,
        (offered, refused) => format!("{offered}; not {refused}"),
    }
}

fn clock(clock: &ClockSurvey) -> String {
    let measured = match clock.measured_hz {
        None => "it cannot be read, so a run relates it to the host's from completions".to_owned(),
        Some(0.0) => "it stands still when read".to_owned(),
        Some(hz) => format!("{:.2} MHz measured", hz / 1e6),
    };
    format!(
        "{} bits, {:.2} MHz advertised; {measured}",
        clock.bits,
        clock.advertised_hz as f64 / 1e6
    )
}

fn send_queue(limits: &SendQueueLimits) -> String {
    let &SendQueueLimits {
        max_depth,
        max_inline,
        max_depth_at_max_inline,
    } = limits;
    let depth = format_count(max_depth.into());
    if max_depth_at_max_inline == max_depth {
        return format!("{depth} deep, with up to {max_inline} B inline");
    }
    let reduced = format_count(max_depth_at_max_inline.into());
    format!("{depth} deep without inline data, and {reduced} with the most, {max_inline} B")
}

fn limits(limits: &DeviceLimits) -> Vec<(String, String)> {
    let [qps, receives, completions, shared] = [
        limits.max_qp,
        limits.max_qp_wr,
        limits.max_cqe,
        limits.max_srq_wr,
    ]
    .map(|max| format_count(max.into()));
    let mut lines = vec![(
        "queues".to_owned(),
        format!("{qps} QPs of {receives} receives, CQs of {completions}, SRQs of {shared}"),
    )];
    lines.extend(limits.send_queues.iter().map(|(transport, found)| {
        let label = format!("{} send queues", transport.name().to_uppercase());
        (label, send_queue(found))
    }));
    lines.push((
        "other limits".to_owned(),
        format!(
            "{} reads outstanding, {} completion vectors",
            limits.max_outstanding_reads, limits.comp_vectors
        ),
    ));
    lines
}

fn features(features: &DeviceFeatures, tags: u32) -> Vec<(&'static str, String)> {
    let stamps = if features.nic_timestamps {
        "yes".to_owned()
    } else {
        format!("no: {}", features.timestamp_reason)
    };
    let mut lines = vec![
        ("NIC timestamps", stamps),
        ("wall-clock stamps", yes_no(features.wallclock_timestamps)),
    ];
    lines.extend(
        features
            .clock
            .as_ref()
            .map(|found| ("NIC clock", clock(found))),
    );
    lines.extend([
        ("extended CQs", yes_no(features.extended_cq)),
        ("completion fields", accepted(&features.completion_fields)),
        ("CQ creation flags", accepted(&features.cq_flags)),
        ("UD", yes_no(features.ud)),
        ("SRQ", yes_no(features.srq)),
        ("XRC", yes_no(features.xrc)),
        (
            "tag matching",
            if features.tag_matching {
                format!("yes, {tags} tags")
            } else {
                yes_no(false)
            },
        ),
        ("atomics", yes_no(features.atomics)),
        (
            "immediate data",
            if features.write_immediates && !features.immediates {
                "on writes only".to_owned()
            } else {
                yes_no(features.immediates)
            },
        ),
    ]);
    lines
}

fn device(device: &DeviceSurvey) -> Option<Table> {
    let (found, device_limits) = device.features.as_ref().zip(device.limits.as_ref())?;
    let kind = if device.software {
        "software device"
    } else {
        "hardware"
    };
    let firmware = if device.firmware.is_empty() {
        String::new()
    } else {
        format!(", firmware {}", device.firmware)
    };
    let mut table = Table::new([device.name.clone(), format!("{kind}{firmware}")]);
    table.word_columns = 2;
    for (label, text) in features(found, device_limits.max_tags)
        .into_iter()
        .map(|(label, text)| (label.to_owned(), text))
        .chain(limits(device_limits))
    {
        table.push([format!("  {label}"), text]);
    }
    Some(table)
}

fn gpu_path(path: &GpuPath) -> String {
    let distance = match path.distance {
        Some(PcieDistance::Switch) if path.acs_ports.is_none() => {
            "same PCIe switch (only root can see whether ACS is on)"
        }
        Some(PcieDistance::Switch) => "same PCIe switch",
        Some(PcieDistance::HostBridge) => "same host bridge",
        Some(PcieDistance::NumaNode) => "same NUMA node",
        Some(PcieDistance::Socket) => "same socket, another NUMA node",
        Some(PcieDistance::AcrossSockets) => "across sockets",
        None => "distance unknown",
    };
    let registration = match (path.usable, path.registration) {
        (_, Some(way)) => way.name(),
        (Some(true), None) => "pinned host memory",
        (Some(false), None) => "cannot register its memory",
        (None, None) => "not tried",
    };
    format!("{distance}; {registration}")
}

fn gpu(gpu: &GpuSurvey) -> Table {
    let mut place = format!("{} at {}", gpu.model, gpu.pci_address);
    place.extend(gpu.numa_node.map(|node| format!(", NUMA node {node}")));
    let mut table = Table::new([gpu.name.to_string(), place]);
    table.word_columns = 2;
    for path in &gpu.nics {
        table.push([format!("  {}", path.device), gpu_path(path)]);
    }
    if gpu.nics.is_empty() {
        table.push(["  NICs".to_owned(), "none".to_owned()]);
    }
    table
}

/// Styled text, for `output::print`.
pub fn survey_text(survey: &Survey) -> String {
    let tables = [ports(survey)]
        .into_iter()
        .chain(survey.devices.iter().filter_map(device))
        .chain(survey.gpus.iter().map(gpu));
    let mut text: String = tables
        .filter(|table| !table.rows.is_empty())
        .map(|table| table.to_text() + "\n")
        .collect();
    if survey.obstacles.is_empty() {
        return text + "No set-up problems found.\n";
    }
    text += &format!("{BOLD}Set-up problems{BOLD:#}\n");
    for obstacle in &survey.obstacles {
        let message = plain(&obstacle.message);
        let remedy = plain(&obstacle.remedy);
        text += &format!("  {YELLOW}{message}{YELLOW:#}\n    {CYAN}help:{CYAN:#} {remedy}\n");
    }
    text
}
