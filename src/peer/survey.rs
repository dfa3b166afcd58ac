//! What this host's devices can do, found by trying each thing, and what would get in a run's way.

mod gpus;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::{AccessFlags, access};

use self::gpus::survey_gpus;
use crate::clock::{HostClock, NicCounter, NicFit, Reading};
use crate::engine::Capture;
use crate::error::Result;
use crate::os::{LOCKED_MEMORY_REMEDY, host_name};
use crate::plan::{DeviceCaps, LinkLayer, Plan, PortState, Timestamps, Transport};
use crate::rdma::{
    Access, Cq, CqFlag, CqFormat, CqSettings, CqeFields, Device, LocalAddress, MemoryRegion, Pd,
    Srq, SrqKind, Xrcd, libibverbs_version, locked_memory_limit,
};
use crate::trace::survey::{
    ClockSurvey, DeviceFeatures, DeviceLimits, DeviceSurvey, Obstacle, ObstacleCode, PortSurvey,
    SendQueueLimits, Survey,
};
use crate::units::format_size;

/// Below this, ordinary runs with large messages or many connections fail.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;
const CLOCK_MEASURING_TIME: Duration = Duration::from_millis(50);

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

/// It cannot fail: each failure is listed as an obstacle.
pub fn survey_host() -> Survey {
    let mut devices = Vec::new();
    let mut nics = Vec::new();
    let mut obstacles = Vec::new();
    match Device::open_all() {
        Err(error) => obstacles.push(Obstacle::of(ObstacleCode::NoDevice, &error)),
        Ok(opened) => {
            let addresses = LocalAddress::all()
                .map_err(|error| obstacles.push(Obstacle::of(ObstacleCode::RdmaCm, &error)))
                .ok();
            for (_, device) in opened {
                match device {
                    Ok(device) => {
                        devices.push(survey_device(&device, addresses.as_deref(), &mut obstacles));
                        nics.push(device);
                    }
                    Err(error) => obstacles.push(Obstacle::of(ObstacleCode::CannotOpen, &error)),
                }
            }
        }
    }
    // The libraries report a file that they may not open as one that does not exist.
    let is_unopened = |obstacle: &Obstacle| {
        matches!(
            obstacle.code,
            ObstacleCode::NoDevice | ObstacleCode::RdmaCm | ObstacleCode::CannotOpen
        )
    };
    if obstacles.iter().any(is_unopened)
        && let Some(denied) = denied_device_files()
    {
        obstacles.retain(|obstacle| !is_unopened(obstacle));
        obstacles.push(denied);
    }
    let limit = locked_memory_limit();
    if let Some(limit) = limit
        && limit < AMPLE_LOCKED_MEMORY
    {
        let limit = format_size(limit);
        obstacles.push(Obstacle {
            code: ObstacleCode::LockedMemory,
            message: format!(
                "the locked-memory limit is {limit}, and a run's buffers and queues must fit in it"
            ),
            remedy: LOCKED_MEMORY_REMEDY.to_owned(),
        });
    }
    let gpus = survey_gpus(&nics, &mut obstacles);
    let libibverbs = libibverbs_version();
    Survey {
        schema: 1,
        host: host_name(),
        libibverbs,
        locked_memory_limit: limit,
        devices,
        gpus,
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
        code: ObstacleCode::Permissions,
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
    let name = device.name();
    let mut ports = Vec::new();
    for number in device.ports() {
        match survey_port(device, number, addresses.unwrap_or_default()) {
            Ok(port) => {
                obstacles.extend(port_obstacle(&name, &port, addresses.is_some()));
                ports.push(port);
            }
            Err(error) => obstacles.push(Obstacle::of(
                ObstacleCode::CannotUse,
                &error.within(format_args!("{name}:{number}")),
            )),
        }
    }
    let tried = try_device(device, ports.first().map_or(1, |port| port.port));
    let (limits, features) = tried
        .map_err(|error| {
            obstacles.push(Obstacle::of(ObstacleCode::CannotUse, &error.within(&name)))
        })
        .ok()
        .unzip();
    DeviceSurvey {
        name,
        firmware: device.firmware(),
        software: device.is_software(),
        numa_node: device.numa_node(),
        ports,
        limits,
        features,
    }
}

fn survey_port(device: &Device, port: u8, addresses: &[LocalAddress]) -> Result<PortSurvey> {
    let found = device.port(port)?;
    let name = device.name();
    Ok(PortSurvey {
        port,
        state: found.state,
        link: found.link,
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
        (PortState::Active, _) if !port.addresses.is_empty() || !addresses_are_known => {
            return None;
        }
        (PortState::Active, LinkLayer::InfiniBand) => (
            ObstacleCode::NoAddress,
            "has no IP address".to_owned(),
            "load IPoIB with `sudo modprobe ib_ipoib`, and give its interface one with `ip address add`; or do without, with --connect tcp",
        ),
        (PortState::Active, _) => (
            ObstacleCode::NoAddress,
            "has no IP address".to_owned(),
            "give its interface one with `ip address add`; `rdma link` names the interface",
        ),
        (PortState::Down, _) => (
            ObstacleCode::PortDown,
            "is down".to_owned(),
            "check the cable, and bring its interface up with `ip link set`; `rdma link` names the interface",
        ),
        (state, _) => (
            ObstacleCode::PortDown,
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
    MemoryRegion::new(&pd, 8, Access::LocalOnly)?;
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
        send_queues: send_queue_limits(&pd, &caps)?,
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
    let automatic = capture(Timestamps::Auto)?;
    let wallclock = capture(Timestamps::Wallclock).ok();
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
        clock: counter.map(|counter| measure_clock(device, counter)),
        ud: caps.ud,
        srq: max_srq_wr > 0 && Srq::new(&pd, 1, SrqKind::Basic).is_ok(),
        xrc: caps.xrc && try_xrc().is_ok(),
        tag_matching: max_tags > 0 && pd.extended_format(CqeFields::TM_INFO).is_some(),
        atomics: caps.atomics && MemoryRegion::new(&pd, 8, Access::Atomic).is_ok(),
        immediates: caps.send_immediate,
        write_immediates: caps.write_immediate,
    };
    Ok((limits, features))
}

fn send_queue_limits(
    pd: &Arc<Pd>,
    caps: &DeviceCaps,
) -> Result<BTreeMap<Transport, SendQueueLimits>> {
    let mut limits = BTreeMap::new();
    for (transport, is_offered) in [
        (Transport::Rc, true),
        (Transport::Ud, caps.ud),
        (Transport::Xrc, caps.xrc),
    ] {
        if !is_offered {
            continue;
        }
        let probe = pd.probe_send_queues(transport.into())?;
        let max_inline = probe.max_inline(caps.max_inline);
        // A send CQ must hold a CQE for each WR.
        let max_depth = probe.max_sends(caps.max_cqe, 0);
        let found = SendQueueLimits {
            max_depth,
            max_inline,
            max_depth_at_max_inline: probe.max_sends(max_depth, max_inline),
        };
        limits.insert(transport, found);
    }
    Ok(limits)
}

fn measure_clock(device: &Device, counter: NicCounter) -> ClockSurvey {
    let clock = HostClock::get();
    let anchor = clock.anchor();
    let read = || Reading::take(clock, || device.read_clock());
    let fit = read().and_then(|first| {
        std::thread::sleep(CLOCK_MEASURING_TIME);
        NicFit::new(counter, &[first, read()?], &clock.scale_since(anchor))
    });
    ClockSurvey {
        advertised_hz: counter.khz * 1000,
        measured_hz: fit.map(|fit| fit.measured_hz().round()),
        bits: counter.mask.count_ones(),
    }
}
