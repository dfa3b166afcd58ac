//! What a host's devices can do. These types are the JSON of `cqtrace devices`, so keys are only ever added.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::choice::choice;
use crate::error::Error;
use crate::plan::{LinkLayer, Memory, PortState, Transport};

#[derive(Debug, Serialize)]
pub struct Survey {
    pub schema: u32,
    pub host: String,
    pub libibverbs: Option<String>,
    /// Missing if there is no limit for this user.
    pub locked_memory_limit: Option<u64>,
    pub devices: Vec<DeviceSurvey>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuSurvey>,
    pub obstacles: Vec<Obstacle>,
}

#[derive(Debug, Serialize)]
pub struct DeviceSurvey {
    pub name: String,
    pub firmware: String,
    pub software: bool,
    pub numa_node: Option<u32>,
    pub ports: Vec<PortSurvey>,
    /// Missing if the device could not be probed. An entry in `obstacles` then says why.
    pub limits: Option<DeviceLimits>,
    pub features: Option<DeviceFeatures>,
}

#[derive(Debug, Serialize)]
pub struct PortSurvey {
    pub port: u8,
    pub state: PortState,
    pub link: LinkLayer,
    pub bits_per_second: Option<u64>,
    pub mtu: u32,
    /// 0 if the driver does not say.
    pub max_message: u32,
    pub addresses: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct DeviceLimits {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    pub max_srq_wr: u32,
    pub max_inline: u32,
    pub max_outstanding_reads: u8,
    pub max_tags: u32,
    pub comp_vectors: u32,
    /// For each transport that the device has.
    pub send_queues: BTreeMap<Transport, SendQueueLimits>,
}

/// What a send queue was found to hold, which can be far less than `max_qp_wr`.
#[derive(Debug, Serialize)]
pub struct SendQueueLimits {
    /// Without inline data.
    pub max_depth: u32,
    pub max_inline: u32,
    pub max_depth_at_max_inline: u32,
}

#[derive(Debug, Serialize)]
pub struct DeviceFeatures {
    pub extended_cq: bool,
    /// The fields offered by the CQs that a run would use, which are extended CQs if the device has
    /// them.
    pub completion_fields: BTreeMap<&'static str, bool>,
    pub cq_flags: BTreeMap<&'static str, bool>,
    pub nic_timestamps: bool,
    pub wallclock_timestamps: bool,
    /// Why `--timestamps auto` chooses what it does.
    pub timestamp_reason: String,
    pub clock: Option<ClockSurvey>,
    pub ud: bool,
    pub srq: bool,
    pub xrc: bool,
    pub tag_matching: bool,
    pub atomics: bool,
    /// On sends, and so on writes too.
    pub immediates: bool,
    pub write_immediates: bool,
}

#[derive(Debug, Serialize)]
pub struct ClockSurvey {
    pub advertised_hz: u64,
    /// Missing if the clock cannot be read.
    pub measured_hz: Option<f64>,
    pub bits: u32,
}

#[derive(Debug, Serialize)]
pub struct GpuSurvey {
    /// As `--memory` takes it.
    pub name: Memory,
    pub model: String,
    pub pci_address: String,
    pub numa_node: Option<u32>,
    pub nics: Vec<GpuPath>,
}

/// How one NIC reaches one GPU.
#[derive(Debug, Serialize)]
pub struct GpuPath {
    pub device: String,
    pub distance: Option<PcieDistance>,
    /// Whether the NIC registered a buffer in the GPU. Missing if the GPU could not be opened.
    pub usable: Option<bool>,
    pub registration: Option<GpuRegistration>,
    /// The switch ports between them on which ACS redirects. Missing if they share no switch, or if that cannot be read.
    pub acs_ports: Option<Vec<String>>,
    /// Whether an IOMMU translates the NIC's DMA.
    pub iommu: bool,
}

choice! {
    /// The nearest thing that two PCIe devices share, from near to far.
    PcieDistance {
        Switch = "switch",
        HostBridge = "host-bridge",
        NumaNode = "numa-node",
        Socket = "socket",
        AcrossSockets = "across-sockets",
    }
}

choice! {
    /// How a NIC is given a GPU's memory, in the order in which they are tried.
    GpuRegistration {
        DmaBuf = "dma-buf",
        Peermem = "peermem",
    }
}

choice! {
    ObstacleCode {
        NoDevice = "no-device",
        RdmaCm = "rdma-cm",
        CannotOpen = "cannot-open",
        LockedMemory = "locked-memory",
        Permissions = "permissions",
        CannotUse = "cannot-use",
        NoAddress = "no-address",
        PortDown = "port-down",
        GpuDriver = "gpu-driver",
        GpuRegistration = "gpu-registration",
        GpuFar = "gpu-far",
        Acs = "acs",
        Iommu = "iommu",
    }
}

#[derive(Debug, Serialize)]
pub struct Obstacle {
    /// An identifier for scripts, which stays the same across releases.
    pub code: ObstacleCode,
    pub message: String,
    pub remedy: String,
}

impl Obstacle {
    pub fn of(code: ObstacleCode, error: &Error) -> Self {
        Self {
            code,
            message: error.message().to_owned(),
            remedy: error.remedy().unwrap_or_default().to_owned(),
        }
    }
}

impl Survey {
    /// Whether any run could start.
    pub fn has_usable_port(&self) -> bool {
        let mut ports = self
            .devices
            .iter()
            .filter(|device| device.features.is_some())
            .flat_map(|device| &device.ports);
        ports.any(|port| port.state == PortState::Active && !port.addresses.is_empty())
    }
}
