//! All that is known about a run besides its rows. These types are the summary's JSON, so keys are
//! only ever added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Evidence;
use super::{DeviceEvents, Warning, WarningCode};
use crate::choice::choice;
use crate::error::{Error, ErrorKind};
use crate::plan::{Direction, LinkLayer, Plan, Side, Timestamps};

choice! {
    RunStatus {
        Complete = "complete",
        Failed = "failed",
        Interrupted = "interrupted",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub status: RunStatus,
    pub error: Option<String>,
    pub error_help: Option<String>,
    /// The timeline's zero.
    pub started_unix_ns: i64,
    pub plan: Plan,
    /// An end is missing if the run failed before its device was known, or if it was not cqtrace.
    pub client: Option<HostInfo>,
    pub server: Option<HostInfo>,
    pub clock: PeerClock,
    pub setup: Setup,
    pub warnings: Vec<Warning>,
    /// What the polling loops counted, for each stream whose end reported.
    pub totals: Vec<StreamTotals>,
    /// One entry for each end that recorded any. Release 0.1.0 recorded none.
    #[serde(default)]
    pub evidence: Vec<Evidence>,
}

impl RunInfo {
    pub fn has_warning(&self, code: WarningCode) -> bool {
        self.warnings.iter().any(|warning| warning.is(code))
    }

    /// A run of which only the plan is known so far.
    pub fn new(plan: Plan, started_unix_ns: i64) -> Self {
        Self {
            status: RunStatus::Complete,
            error: None,
            error_help: None,
            started_unix_ns,
            plan,
            client: None,
            server: None,
            clock: PeerClock::default(),
            setup: Setup::default(),
            warnings: Vec::new(),
            totals: Vec::new(),
            evidence: Vec::new(),
        }
    }

    /// The totals of one side's sends, if it made any.
    pub fn sent_by(&self, side: Side) -> Option<&StreamTotals> {
        (self.totals.iter()).find(|it| (it.side, it.direction) == (side, Direction::Tx))
    }

    pub fn end(&self, side: Side) -> Option<&HostInfo> {
        match side {
            Side::Client => self.client.as_ref(),
            Side::Server => self.server.as_ref(),
        }
    }

    pub fn end_mut(&mut self, side: Side) -> &mut Option<HostInfo> {
        match side {
            Side::Client => &mut self.client,
            Side::Server => &mut self.server,
        }
    }

    pub fn mark_failed(&mut self, error: &Error) {
        self.status = if error.kind() == ErrorKind::Interrupted {
            RunStatus::Interrupted
        } else {
            RunStatus::Failed
        };
        self.error = Some(error.message().to_owned());
        self.error_help = error.remedy().map(str::to_owned);
    }
}

/// One host and its device. The server's text comes from the network and is not trusted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostInfo {
    pub host: String,
    pub versions: Versions,
    pub address: String,
    pub device: String,
    pub port: u8,
    /// `InfiniBand`, `RoCE` or `iWARP`.
    pub link: String,
    pub link_bits_per_second: Option<u64>,
    /// The port's MTU, or once the data connections are made their path's, if that is smaller.
    pub mtu: u32,
    pub port_mtu: Option<u32>,
    /// The data connections' ToS, whether `--tos` or the host's default gave it. Missing if it is not known.
    pub tos: Option<u8>,
    /// Missing without `--tos`, or if this end cannot tell.
    pub tos_applied: Option<bool>,
    /// The service level of the data connections' path.
    pub sl: Option<u8>,
    /// The exponent that a data QP reports. Missing if it has none, or its driver does not say.
    pub ack_timeout: Option<u8>,
    /// Missing without `--ack-timeout`, or if this end's data QPs only receive.
    pub ack_timeout_applied: Option<bool>,
    pub gid: String,
    /// This and the next four are known only for QPs that were connected by hand.
    pub gid_index: Option<u32>,
    /// `IB`, `RoCE v1` or `RoCE v2`.
    pub gid_type: Option<String>,
    /// On InfiniBand.
    pub lid: Option<u16>,
    pub pkey: Option<u16>,
    /// Missing if this end's packets have no GRH, or with `--udp-port`. With 0, RoCE v2 takes each UDP source port from the
    /// QPs' numbers.
    pub flow_label: Option<u32>,
    /// On RoCE v2, the UDP source port of each data connection that this end dialled. Empty if they are not known.
    pub udp_ports: Vec<u16>,
    /// How the buffers were registered, if they are a GPU's: `dma-buf` or `peermem`.
    pub gpu_registration: Option<String>,
    /// The model and PCI address of the GPU that has the buffers.
    pub gpu: Option<String>,
    /// No hardware is behind the device, so its times are emulated.
    pub software: bool,
    pub numa_node: Option<u32>,
    /// Missing if the device is not on PCIe, or is a virtual function.
    pub pcie: Option<PcieLink>,
    /// Missing if this end has no limit.
    pub locked_memory_limit: Option<u64>,
    pub extended_cq: bool,
    /// `ibv_post_send`, `ibv_wr` or `mlx5dv`. Missing if this end sends no messages.
    pub posting: Option<String>,
    /// Whether this end's MRs asked for PCIe relaxed ordering. Missing if that is not known.
    pub relaxed_ordering: Option<bool>,
    /// Never `auto`. Missing if the run failed before it was chosen.
    pub timestamp_source: Option<Timestamps>,
    /// Why `timestamp_source` was chosen.
    pub timestamp_reason: String,
    pub nic_clock: Option<NicClockInfo>,
    /// `tsc`, `cntvct` or `monotonic-raw`.
    pub host_clock: String,
    /// Missing if this end's polling loops did not report.
    pub polling: Option<PollingCost>,
    /// The device's error and congestion counters that changed during the run, and by how much.
    pub counters: BTreeMap<String, u64>,
    /// The largest number of other clients that the server had at once during the run.
    pub other_clients: u32,
    #[serde(flatten)]
    pub device_events: DeviceEvents,
}

impl HostInfo {
    /// How long a data QP waits for an acknowledgement before it sends again, if it ever does.
    pub fn ack_timeout_ns(&self) -> Option<u64> {
        let exponent = self
            .ack_timeout
            .filter(|exponent| (1..32).contains(exponent))?;
        Some(4096 << exponent)
    }

    /// Parses `link`. Returns `None` for a name, from a peer or a file, that this release does not
    /// know.
    pub fn link_layer(&self) -> Option<LinkLayer> {
        LinkLayer::ALL
            .iter()
            .copied()
            .find(|link| link.name() == self.link)
    }
}

/// What a NIC's PCIe link has negotiated, and what the NIC could have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PcieLink {
    pub lanes: u32,
    pub gigatransfers_per_second: f64,
    pub max_lanes: u32,
    pub max_gigatransfers_per_second: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Versions {
    pub cqtrace: String,
    pub kernel: String,
    pub libibverbs: Option<String>,
    pub firmware: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NicClockInfo {
    pub advertised_hz: u64,
    /// Missing if the clock cannot be read.
    pub measured_hz: Option<f64>,
    pub bits: u32,
    /// How far off `completed_ns` can be from this host's clock, at worst.
    pub bound_ns: Option<i64>,
    /// With `wallclock`: how far the NIC's time is ahead of the host's UTC. 37 s means TAI.
    pub wallclock_offset_ns: Option<i64>,
}

/// cqtrace's own overhead at one end, over all of its polling threads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PollingCost {
    /// The core of each thread.
    pub cpus: Vec<usize>,
    /// 100 is one core.
    pub cpu_percent: f64,
    pub clock_read_ns: f64,
    /// The longest time that a thread went without polling, not counting sleep.
    pub longest_poll_gap_ns: u64,
    /// Summed over connections.
    pub credit_wait_ns: u64,
    pub spool_wait_ns: u64,
    pub spooled_bytes: u64,
    pub preemptions: u64,
    pub page_faults: u64,
}

choice! {
    ClockMethod {
        Probes = "probes",
        /// Both ends are one process.
        Shared = "shared",
        /// Through CLOCK_REALTIME, with `--clocks-synced`.
        Synced = "synced",
    }
}

/// The server's CLOCK_MONOTONIC_RAW relative to the client's. Unknown values are missing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerClock {
    /// The timeline's zero on the client's CLOCK_MONOTONIC_RAW, for lining a trace up with others.
    pub started_monotonic_ns: Option<i64>,
    pub method: Option<ClockMethod>,
    /// Server minus client, at the run's start.
    pub offset_ns: Option<i64>,
    /// The largest error of the offset anywhere in the run.
    pub offset_bound_ns: Option<i64>,
    /// How much faster the server's clock runs.
    pub drift_ppm: Option<f64>,
    pub drift_bound_ppm: Option<f64>,
    pub probes: u32,
}

/// The client's time for setting up the data connections. A phase is the mean for one connection;
/// connections overlap, so the total is less than their sum.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub resolve_addr_ns: Option<u64>,
    pub resolve_route_ns: Option<u64>,
    pub create_qp_ns: Option<u64>,
    pub connect_ns: Option<u64>,
    pub total_ns: Option<u64>,
}

/// Exact counts for a whole stream, even where `--sample` or `--timestamps off` keeps them out of
/// the rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamTotals {
    pub side: Side,
    pub direction: Direction,
    /// Sent or received without error, each counted once.
    pub messages: u64,
    pub lost: u64,
    pub duplicates: u64,
    /// Datagrams that arrived after one with a higher number.
    pub reordered: u64,
    /// Tagged messages that no posted tag matched.
    pub unexpected: u64,
    /// Failed, flushed or incomplete.
    pub errors: u64,
    /// On paced `tx` streams of a complete, timed run: messages that fell due within `--duration` and were never posted.
    pub unsent: Option<u64>,
    pub first_posted_ns: Option<i64>,
    pub last_polled_ns: Option<i64>,
    /// In a complete, timed run: when the stream's sender could begin, and when its duration was up.
    pub timed_from_ns: Option<i64>,
    pub timed_until_ns: Option<i64>,
}
