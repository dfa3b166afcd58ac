//! The flags for how a plan's messages travel, whatever the messages are. `check` has these without a workload.

use std::time::Duration;

use clap::Args;

use super::workload::size;
use crate::plan::{Connect, Datapath, MAX_FLOW_LABEL, Memory, Plan, RelaxedOrdering};
use crate::units::parse_duration;

pub const PATH_HEADING: &str = "The path, with --connect tcp";

/// A number from 0 to `max`, in decimal or in hex after `0x`, as ucmatose and perftest take it.
fn decimal_or_hex(text: &str, max: u32) -> Result<u32, String> {
    let parsed = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
    (parsed.ok().filter(|&number| number <= max))
        .ok_or_else(|| format!("expected a number from 0 to {max}"))
}

pub fn byte(text: &str) -> Result<u8, String> {
    decimal_or_hex(text, u8::MAX.into()).map(|number| number as u8)
}

fn flow_label(text: &str) -> Result<u32, String> {
    decimal_or_hex(text, MAX_FLOW_LABEL)
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct LinkArgs {
    /// How to post and poll
    #[arg(long, default_value = "verbs", help_heading = "Queues and polling")]
    datapath: Datapath,

    /// Register the buffers with PCIe relaxed ordering, as perftest does
    #[arg(long, default_value = "on", help_heading = "Queues and polling")]
    relaxed_ordering: RelaxedOrdering,

    /// Where this end's buffers are: host, hugepages, cuda:N or rocm:N
    #[arg(
        long,
        default_value = "host",
        value_name = "KIND",
        help_heading = "Memory"
    )]
    memory: Memory,

    /// Where the server's buffers are: host, hugepages, cuda:N or rocm:N
    #[arg(
        long,
        default_value = "host",
        value_name = "KIND",
        help_heading = "Memory"
    )]
    peer_memory: Memory,

    /// How to reach the server
    #[arg(long, default_value = "cm", help_heading = "Connection")]
    connect: Connect,

    /// The service level [default: 0]
    #[arg(long, value_name = "N", value_parser = byte, help_heading = PATH_HEADING)]
    sl: Option<u8>,

    /// The path's MTU [default: the smaller of the two ports']
    #[arg(long, value_name = "BYTES", value_parser = size, help_heading = PATH_HEADING)]
    mtu: Option<u32>,

    /// The partition, by its place in this port's table [default: 0]
    #[arg(long, value_name = "N", help_heading = PATH_HEADING)]
    pkey_index: Option<u16>,

    /// The flow label, which on RoCE v2 decides the UDP source port [default: from the QPs' numbers]
    #[arg(long, value_name = "N", value_parser = flow_label, help_heading = PATH_HEADING)]
    flow_label: Option<u32>,

    /// On RoCE v2, the first connection's UDP source port, from 49152; each further one takes the next
    #[arg(long, value_name = "N", help_heading = "Connection")]
    udp_port: Option<u16>,

    /// The type of service
    #[arg(short = 't', long, value_name = "N", value_parser = byte, help_heading = "Connection")]
    tos: Option<u8>,

    /// Retransmit after 4.096 us times 2 to the N
    #[arg(short = 'a', long, value_name = "N", value_parser = byte, help_heading = "Connection")]
    ack_timeout: Option<u8>,

    /// Give up after this long without progress, or without a server
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = parse_duration, help_heading = "Connection")]
    timeout: Duration,
}

impl LinkArgs {
    /// The default plan, with these flags.
    pub fn plan(&self) -> Plan {
        Plan {
            datapath: self.datapath,
            relaxed_ordering: Some(self.relaxed_ordering),
            memory: self.memory,
            peer_memory: self.peer_memory,
            connect: self.connect,
            sl: self.sl,
            mtu: self.mtu,
            pkey_index: self.pkey_index,
            flow_label: self.flow_label,
            udp_port: self.udp_port,
            tos: self.tos,
            ack_timeout: self.ack_timeout,
            timeout_ns: self.timeout.as_nanos() as u64,
            ..Plan::default()
        }
    }
}
