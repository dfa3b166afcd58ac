//! What this host's devices can do, found by trying each thing, and what would get in a run's way.

use std::sync::Arc;
use std::time::Duration;

use nix::unistd::{AccessFlags, access};

use crate::clock::{HostClock, NicCounter, NicFit, Reading};
use crate::engine::Capture;
use crate::error::Result;
use crate::os::host_name;
use crate::plan::DeviceCaps;
use crate::plan::{Plan, Timestamps};
use crate::rdma::CqFlag;
use crate::rdma::{
    Access, Cq, CqFormat, CqSettings, CqeFields, Device, LocalAddress, MemoryRegion, Pd, Srq,
    SrqKind, Xrcd, libibverbs_version, locked_memory_limit,
};
use crate::trace::survey::{
    ClockSurvey, DeviceFeatures, DeviceLimits, DeviceSurvey, Obstacle, PortSurvey, Survey,
};
use crate::units::format_size;

/// Below this, ordinary runs with large messages or many connections fail.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;
const CLOCK_WATCH: Duration = Duration::from_millis(50);

const FIELDS: [(&str, CqeFields); 13] = [
    ("byte-len", CqeFields::BYTE_LEN),
    ("imm", CqeFields::IMM),
    ("qp-num", CqeFields::QP_NUM),
    ("src-qp", CqeFields::SRC_QP),
    ("slid", CqeFields::SLID),
    ("sl", CqeFields::SL),
    ("dlid-path-bits", CqeFields::DLID_PATH_BITS),
    ("pkey-index", CqeFields::PKEY_INDEX),
    ("cvlan", CqeFields::CVLAN),
    ("flow-tag", CqeFields::FLOW_TAG),
    ("tag", CqeFields::TM_INFO),
    ("timestamp", CqeFields::TIMESTAMP),
    ("wallclock", CqeFields::WALLCLOCK),
];

const CQ_FLAGS: [(&str, CqFlag); 2] = [
    ("single-threaded", CqFlag::SingleThreaded),
    ("ignore-overrun", CqFlag::IgnoreOverrun),
];

/// Whatever fails becomes an obstacle.
pub fn survey_host() -> Survey {
    let (mut devices, mut obstacles) = (Vec::new(), Vec::new());
    match Device::open_all() {
        Err(error) => obstacles.push(Obstacle::of("no-device", &error)),
        Ok(opened) => {
            let addresses = LocalAddress::all()
                .map_err(|error| obstacles.push(Obstacle::of("rdma-cm", &error)))
                .ok();
            for (_, device) in opened {
                match device {
                    Ok(device) => {
                        devices.push(survey_device(&device, addresses.as_deref(), &mut obstacles))
                    }
                    Err(error) => obstacles.push(Obstacle::of("cannot-open", &error)),
                }
            }
        }
    }
    // The libraries report a file that they may not open as one that does not exist.
    let is_unopened =
        |obstacle: &Obstacle| matches!(obstacle.code, "no-device" | "rdma-cm" | "cannot-open");
    if obstacles.iter().any(is_unopened)
        && let Some(denied) = denied_device_files()
    {
        obstacles.retain(|obstacle| !is_unopened(obstacle));
        obstacles.push(denied);
    }
    let limit = locked_memory_limit();
    obstacles.extend(limit.filter(|&limit| limit < AMPLE_LOCKED_MEMORY).map(|limit| Obstacle {
            code: "locked-memory",
            message: format!("the locked-memory limit is {}, and a run's buffers and queues must fit in it", format_size(limit)),
            remedy: "raise it with `ulimit -l unlimited`, with `memlock` in /etc/security/limits.conf, or with a service's LimitMEMLOCK"
                .to_owned(),
        }));
    let libibverbs = libibverbs_version();
    Survey {
        schema: 1,
        host: host_name(),
        libibverbs,
        locked_memory_limit: limit,
        devices,
        obstacles,
    }
}

fn denied_device_files() -> Option<Obstacle> {
    let is_denied = |path: &String| {
        (path.contains("/uverbs") || path.ends_with("/rdma_cm"))
            && access(path.as_str(), AccessFlags::R_OK | AccessFlags::W_OK).is_err()
    };
    let files = std::fs::read_dir("/dev/infiniband").ok()?.flatten();
    let mut denied: Vec<String> = files
        .map(|file| file.path().display().to_string())
        .filter(is_denied)
        .collect();
    denied.sort_unstable();
    (!denied.is_empty()).then(|| Obstacle {
        code: "permissions",
        message: format!("this user may not open {}", denied.join(" or ")),
        remedy:
            "install rdma-core, whose udev rules open them to everyone, or `sudo chmod a+rw` them"
                .to_owned(),
    })
}

/// `addresses` is missing if rdma_cm could not be asked.
fn survey_device(
    device: &Arc<Device>,
    addresses: Option<&[LocalAddress]>,
    obstacles: &mut Vec<Obstacle>,
) -> DeviceSurvey {
    let (name, mut ports) = (device.name(), Vec::new());
    for number in device.ports() {
        match survey_port(device, number, addresses.unwrap_or_default()) {
            Ok(port) => {
                obstacles.extend(port_obstacle(&name, &port, addresses.is_some()));
                ports.push(port);
            }
            Err(error) => obstacles.push(Obstacle::of(
                "cannot-use",
                &error.within(format_args!("{name}:{number}")),
            )),
        }
    }
    let tried = try_device(device, ports.first().map_or(1, |port| port.port));
    let (limits, features) = tried
        .map_err(|error| obstacles.push(Obstacle::of("cannot-use", &error.within(&name))))
        .ok()
        .unzip();
    let (firmware, software, numa_node) =
        (device.firmware(), device.is_software(), device.numa_node());
    DeviceSurvey {
        name,
        firmware,
        software,
        numa_node,
        ports,
        limits,
        features,
    }
}

fn survey_port(device: &Device, port: u8, addresses: &[LocalAddress]) -> Result<PortSurvey> {
    let (found, name) = (device.port(port)?, device.name());
    Ok(PortSurvey {
        port,
        state: found.state.name(),
        link: found.link.name(),
        bits_per_second: found.bits_per_second,
        mtu: found.mtu,
        max_message: found.max_message,
        addresses: addresses
            .iter()
            .filter(|at| at.device == name && at.port == port)
            .map(LocalAddress::host)
            .collect(),
    })
}

fn port_obstacle(device: &str, port: &PortSurvey, addresses_are_known: bool) -> Option<Obstacle> {
    let (code, problem, remedy) = match (port.state, port.link) {
        ("active", _) if !port.addresses.is_empty() || !addresses_are_known => return None,
        ("active", "InfiniBand") => (
            "no-address",
            "has no IP address".to_owned(),
            "load IPoIB with `sudo modprobe ib_ipoib`, and give its interface one with `ip address add`",
        ),
        ("active", _) => (
            "no-address",
            "has no IP address".to_owned(),
            "give its interface one with `ip address add`; `rdma link` names the interface",
        ),
        ("down", _) => (
            "port-down",
            "is down".to_owned(),
            "check the cable, and bring its interface up with `ip link set`; `rdma link` names the interface",
        ),
        (state, _) => (
            "port-down",
            format!("is {state}, not active"),
            "start a subnet manager, such as opensm",
        ),
    };
    Some(Obstacle {
        code,
        message: format!("port {} of {device} {problem}", port.port),
        remedy: remedy.to_owned(),
    })
}

fn try_device(device: &Arc<Device>, port: u8) -> Result<(DeviceLimits, DeviceFeatures)> {
    let pd = Pd::new(device)?;
    let caps = pd.caps(port)?;
    // If even this fails, a refusal of atomic access would say nothing about the device.
    MemoryRegion::new(&pd, 8, Access::Nothing)?;
    let DeviceCaps {
        max_qp,
        max_qp_wr,
        max_cqe,
        max_srq_wr,
        max_inline,
        max_outstanding_reads,
        max_tags,
        comp_vectors,
        ..
    } = caps;
    let limits = DeviceLimits {
        max_qp,
        max_qp_wr,
        max_cqe,
        max_srq_wr,
        max_inline,
        max_outstanding_reads,
        max_tags,
        comp_vectors,
    };

    let extended_cq = pd.extended_format(CqeFields::NONE).is_some();
    let has = |field| {
        let format = if extended_cq {
            pd.extended_format(field)
        } else {
            Some(CqFormat::PLAIN)
        };
        format.is_some_and(|format| format.fields.contains(field))
    };
    let capture = |timestamps| {
        Capture::choose(
            &pd,
            &Plan {
                timestamps,
                ..Plan::default()
            },
            CqeFields::NONE,
        )
    };
    let (automatic, wallclock) = (
        capture(Timestamps::Auto)?,
        capture(Timestamps::Wallclock).ok(),
    );
    let counter = automatic
        .counter
        .or(wallclock.as_ref().and_then(|capture| capture.counter));
    let cq = |format| Cq::new(device, &CqSettings::small(format));
    let try_xrc = || {
        Srq::new(
            &pd,
            1,
            SrqKind::Xrc {
                domain: &Xrcd::open(device)?,
                cq: &cq(CqFormat::PLAIN)?,
            },
        )
    };
    let try_tags = |format| {
        Srq::new(
            &pd,
            1,
            SrqKind::TagMatching {
                tags: 1,
                cq: &cq(format)?,
            },
        )
    };
    let features = DeviceFeatures {
        extended_cq,
        completion_fields: FIELDS
            .into_iter()
            .map(|(name, field)| (name, has(field)))
            .collect(),
        cq_flags: CQ_FLAGS
            .into_iter()
            .map(|(name, flag)| (name, device.accepts_cq_flag(flag)))
            .collect(),
        nic_timestamps: automatic.source == Timestamps::Nic,
        wallclock_timestamps: wallclock.is_some(),
        timestamp_reason: automatic.reason,
        clock: counter.map(|counter| watch_clock(device, counter)),
        ud: caps.ud,
        srq: max_srq_wr > 0 && Srq::new(&pd, 1, SrqKind::Basic).is_ok(),
        xrc: caps.xrc && try_xrc().is_ok(),
        tag_matching: max_tags > 0
            && pd
                .extended_format(CqeFields::TM_INFO)
                .is_some_and(|format| try_tags(format).is_ok()),
        atomics: caps.atomics && MemoryRegion::new(&pd, 8, Access::Atomic).is_ok(),
        immediates: caps.send_immediate,
    };
    Ok((limits, features))
}

fn watch_clock(device: &Device, counter: NicCounter) -> ClockSurvey {
    let clock = HostClock::get();
    let (anchor, read) = (clock.anchor(), || {
        Reading::take(clock, || device.read_clock())
    });
    let fit = read().and_then(|first| {
        std::thread::sleep(CLOCK_WATCH);
        NicFit::new(counter, &[first, read()?], &clock.scale_since(anchor))
    });
    ClockSurvey {
        advertised_hz: counter.khz * 1000,
        measured_hz: fit.map(|fit| fit.measured_hz().round()),
        bits: counter.mask.count_ones(),
    }
}
