//! Warnings: conditions that spoil a measurement without failing it.

use serde::{Deserialize, Serialize};

use crate::choice::choice;
use crate::plan::{Side, Timestamps};
use crate::units::format_nanos;

/// A warning as the JSON has it. `code` is stable, for scripts, and the texts are for people. The
/// code is a string because a file from a later release may have one that [`WarningCode`] lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub code: String,
    pub message: String,
    pub remedy: String,
}

choice! {
    /// The codes that this release gives. Those from `NoSummary` on are about a saved trace.
    WarningCode {
        SoftwareDevice = "software-device",
        Preempted = "preempted",
        SharedCore = "shared-core",
        FarCore = "far-core",
        SpoolInMemory = "spool-in-memory",
        SpoolWaited = "spool-waited",
        OtherClients = "other-clients",
        TimestampsRejected = "timestamps-rejected",
        BusyPolls = "busy-polls",
        StaleDatagrams = "stale-datagrams",
        WaitedForLostDatagrams = "waited-for-lost-datagrams",
        ScheduleCutShort = "schedule-cut-short",
        ClockJumped = "clock-jumped",
        ClocksNotSynced = "clocks-not-synced",
        NoPeerRecords = "no-peer-records",
        MtuMismatch = "mtu-mismatch",
        LargePacketsDropped = "large-packets-dropped",
        DatagramsExceedPathMtu = "datagrams-exceed-path-mtu",
        TosNotApplied = "tos-not-applied",
        AckTimeoutNotApplied = "ack-timeout-not-applied",
        InlineReduced = "inline-reduced",
        DeviceEvents = "device-events",
        FewCores = "few-cores",
        SlowerPort = "slower-port",
        MixedLinks = "mixed-links",
        RecordsOverwritten = "records-overwritten",
        NoSummary = "no-summary",
        RowsMissing = "rows-missing",
        MissingColumns = "missing-columns",
        RoundedColumn = "rounded-column",
        UnfinishedLine = "unfinished-line",
    }
}

impl Warning {
    pub fn new(code: WarningCode, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            code: code.name().to_owned(),
            message: message.into(),
            remedy: remedy.into(),
        }
    }

    pub fn is(&self, code: WarningCode) -> bool {
        self.code == code.name()
    }
}

/// A problem that was found while measuring. `to_warning` gives its message and remedy.
#[derive(Clone, Debug, PartialEq)]
pub enum WarningKind {
    SoftwareDevice {
        devices: String,
    },
    Preempted {
        side: Side,
        times: u64,
        longest_gap_ns: u64,
    },
    SharedCore {
        cpu: usize,
    },
    FarCore {
        side: Side,
        cpu: usize,
        node: u32,
    },
    SpoolInMemory {
        side: Side,
        folder: String,
    },
    SpoolWaited {
        side: Side,
        ns: u64,
    },
    OtherClients {
        most: u32,
    },
    StampsRejected {
        side: Side,
        reason: String,
        instead: Timestamps,
    },
    BusyPolls {
        side: Side,
        polls: u64,
    },
    StaleDatagrams {
        side: Side,
        count: u64,
    },
    WaitedForLostDatagrams {
        sender: Side,
        times: u64,
    },
    ScheduleCutShort {
        side: Side,
        unsent: u64,
    },
    ClockJumped,
    ClocksNotSynced {
        by_ns: i64,
    },
    NoPeerRecords {
        reason: String,
    },
    MtuMismatch {
        client: u32,
        server: u32,
    },
    LargePacketsDropped {
        passed: u32,
        dropped: u32,
    },
    DatagramsExceedPathMtu {
        size: u32,
        mtu: u32,
    },
    TosNotApplied {
        tos: u8,
        reason: &'static str,
    },
    AckTimeoutNotApplied {
        asked: u8,
        device: String,
        in_force: Option<u8>,
    },
    InlineReduced {
        asked: u32,
        in_force: u32,
    },
    SlowerPort {
        chosen: String,
        faster: String,
    },
}

impl WarningKind {
    pub const LARGE_PACKETS_REMEDY: &str = "a switch's MTU is the usual cause: raise it to the hosts', or lower \
        theirs with `ip link set DEV mtu 1500`. `ping -M do -s SIZE` finds the \
        limit";

    pub fn to_warning(&self) -> Warning {
        let (code, message, remedy) = match self {
            Self::SoftwareDevice { devices } => (
                WarningCode::SoftwareDevice,
                format!(
                    "{devices}: an emulated device, so these times describe the CPU and not a \
                     NIC"
                ),
                "use an RDMA NIC for figures that matter",
            ),
            Self::Preempted {
                side,
                times,
                longest_gap_ns,
            } => (
                WarningCode::Preempted,
                format!(
                    "the {side}'s polling was preempted ({times} in all), and paused for up to {}",
                    format_nanos(*longest_gap_ns as f64)
                ),
                "give it an idle core with --cpus; until then, trust completed_ns over polled_ns",
            ),
            Self::SharedCore { cpu } => (
                WarningCode::SharedCore,
                format!(
                    "two polling threads shared core {cpu}, so each waited for the other's \
                     turn"
                ),
                "give each its own core with --cpus, or use --wait event",
            ),
            Self::FarCore { side, cpu, node } => (
                WarningCode::FarCore,
                format!(
                    "the {side} polled on core {cpu}, which is not on the NIC's NUMA node \
                     {node}"
                ),
                "choose cores on that node with --cpus; `lscpu` lists them",
            ),
            Self::SpoolInMemory { side, folder } => (
                WarningCode::SpoolInMemory,
                format!(
                    "the {side} spools to {folder}, which is in memory, so a long run can \
                     exhaust it"
                ),
                "choose a folder on a disk with --spool-dir",
            ),
            Self::SpoolWaited { side, ns } => (
                WarningCode::SpoolWaited,
                format!(
                    "the {side}'s polling waited {} for the spool",
                    format_nanos(*ns as f64)
                ),
                "choose a faster --spool-dir, or keep fewer records with --sample",
            ),
            Self::OtherClients { most } => (
                WarningCode::OtherClients,
                format!("the server had other clients during this run, {most} at once"),
                "repeat the run when the server is idle, unless that load was the point",
            ),
            Self::StampsRejected {
                side,
                reason,
                instead,
            } => (
                WarningCode::TimestampsRejected,
                format!("on the {side}, {reason}; its times are from `{instead}` instead"),
                "for `wallclock`, keep the NIC and the host in step with ptp4l and \
                 phc2sys; otherwise update rdma-core",
            ),
            Self::BusyPolls { side, polls } => (
                WarningCode::BusyPolls,
                format!(
                    "the {side}'s wall-clock CQ refused {polls} polls, each of which may have \
                     lost a completion"
                ),
                "use --timestamps nic, or rdma-core 65 or later",
            ),
            Self::StaleDatagrams { side, count } => (
                WarningCode::StaleDatagrams,
                format!(
                    "{count} datagrams reached the {side} more than 65,536 messages late, and \
                     count as lost"
                ),
                "look for a path that delays some packets far more than others",
            ),
            Self::WaitedForLostDatagrams { sender, times } => (
                WarningCode::WaitedForLostDatagrams,
                format!(
                    "missing datagrams held all of the {sender}'s credits, so cqtrace made it wait until \
                     they counted as lost ({times} in all, 250 ms each); those waits show as stalls and \
                     lower the throughput"
                ),
                "raise --rx-depth above the longest burst of loss",
            ),
            Self::ScheduleCutShort { side, unsent } => (
                WarningCode::ScheduleCutShort,
                format!(
                    "the {side} fell behind and never sent about {unsent} messages that were \
                     due, so no latency counts their wait"
                ),
                "lower --rate, or give --count instead of --duration to send them all",
            ),
            Self::ClockJumped => (
                WarningCode::ClockJumped,
                "one host's clock jumped: the probes contradict each other, so the bound \
                 of one-way times covers the whole jump, and the server's own times may \
                 be stretched by it"
                    .to_owned(),
                "repeat the run; a virtual machine that was paused or moved does this",
            ),
            Self::ClocksNotSynced { by_ns } => (
                WarningCode::ClocksNotSynced,
                format!(
                    "the probes show the hosts' clocks to be at least {} apart",
                    format_nanos(*by_ns as f64)
                ),
                "check ptp4l and phc2sys on both hosts, or leave out --clocks-synced",
            ),
            Self::NoPeerRecords { reason } => (
                WarningCode::NoPeerRecords,
                format!(
                    "the server's records are missing, so `rx` rows have no post time or \
                     latency: {reason}"
                ),
                "see the server's own output",
            ),
            Self::MtuMismatch { client, server } => (
                WarningCode::MtuMismatch,
                format!(
                    "the client's RoCE MTU is {client} and the server's is {server}, so this \
                     run kept to the smaller"
                ),
                "give both interfaces the same MTU with `ip link set`",
            ),
            Self::LargePacketsDropped { passed, dropped } => (
                WarningCode::LargePacketsDropped,
                format!(
                    "the path between the hosts carries packets of {passed} bytes, and drops \
                     those of {dropped}"
                ),
                Self::LARGE_PACKETS_REMEDY,
            ),
            Self::DatagramsExceedPathMtu { size, mtu } => (
                WarningCode::DatagramsExceedPathMtu,
                format!(
                    "datagrams of {size} bytes fit the port's MTU but not the path's, which is \
                     {mtu}, so the network may drop them all"
                ),
                "lower --size to the path's MTU, or raise that of the VLAN or the partition",
            ),
            Self::TosNotApplied { tos, reason } => (
                WarningCode::TosNotApplied,
                format!("--tos {tos} was not applied: {reason}"),
                "read these figures as those of the default traffic class",
            ),
            Self::AckTimeoutNotApplied {
                asked,
                device,
                in_force,
            } => (
                WarningCode::AckTimeoutNotApplied,
                format!(
                    "--ack-timeout {asked} was not applied: {device} reports {}",
                    in_force.map_or_else(|| "none".to_owned(), |exponent| exponent.to_string())
                ),
                "leave it out: this device's driver or firmware decides when to send again",
            ),
            Self::InlineReduced { asked, in_force } => (
                WarningCode::InlineReduced,
                format!(
                    "--inline {asked} was reduced to {in_force}, the most that both devices send inline"
                ),
                "leave it out, or give that size",
            ),
            Self::SlowerPort { chosen, faster } => (
                WarningCode::SlowerPort,
                format!(
                    "the run used {chosen}, which best matched the server's ports, though {faster} is faster"
                ),
                "choose the port to measure with --device",
            ),
        };
        Warning::new(code, message, remedy)
    }
}
