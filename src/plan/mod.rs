//! The validated workload. A [`Request`] is what the user asked for; fitting it to both devices
//! gives the [`Plan`] that both ends run.

mod check;
mod check_device;
mod choices;
mod device_caps;
mod fit;
mod memory;
mod op;
mod support;
mod transport;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::check::{MAX_DURATION, MAX_FLOW_LABEL, MAX_POST_LIST};

pub use self::choices::{
    Arrivals, Connect, CqSharing, Datapath, Direction, Pattern, RelaxedOrdering, Side, Timestamps,
    Wait, WcField,
};
pub use self::device_caps::{DeviceCaps, LinkLayer, PortState};
pub use self::fit::Request;
pub use self::memory::Memory;
pub use self::op::{ATOMIC_BYTES, Op, TAG_HEADER_BYTES, TAG_SPARE_RECEIVES, Verb};
pub use self::support::PlanSupport;
pub use self::transport::{GRH_BYTES, Transport};

pub const DEFAULT_PORT: u16 = 7472;
/// The UDP source ports of RoCE v2.
pub const UDP_PORTS: std::ops::RangeInclusive<u16> = 0xc000..=0xffff;

/// Keys that a peer or a saved file lacks take their defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub connections: u32,
    /// Messages for each connection and sending side. Exactly one of this and the duration is set.
    pub count: Option<u64>,
    pub duration_ns: Option<u64>,
    pub warmup: u64,
    pub size: u32,
    pub pattern: Pattern,
    pub transport: Transport,
    pub op: Op,
    pub timestamps: Timestamps,
    pub clocks_synced: bool,
    pub depth: u32,
    pub rx_depth: u32,
    pub inline: u32,
    pub post_list: u32,
    pub signal_every: u32,
    pub poll_batch: u32,
    pub srq: bool,
    pub cq: CqSharing,
    pub wait: Wait,
    pub threads: u32,
    pub comp_vector: Option<u32>,
    /// Messages a second on each connection.
    pub rate: Option<f64>,
    pub arrivals: Arrivals,
    pub seed: u64,
    pub tos: Option<u8>,
    pub ack_timeout: Option<u8>,
    pub timeout_ns: u64,
    pub verify: bool,
    /// One message in this many has a row.
    pub sample: u64,
    pub wc_fields: Vec<WcField>,
    /// Tags kept posted on each connection, for tagged messages.
    pub tags: Option<u32>,
    /// Reads or atomics that each connection may have outstanding: at most what both devices allow.
    pub outstanding_reads: Option<u8>,
    /// What was asked for, unless the client has no such flag. Each end records what it did.
    pub relaxed_ordering: Option<RelaxedOrdering>,
    pub connect: Connect,
    /// This and the next three are for QPs that are connected by hand.
    pub sl: Option<u8>,
    /// In bytes.
    pub mtu: Option<u32>,
    /// In the client's table. The server uses its own entry for the same partition.
    pub pkey_index: Option<u16>,
    pub flow_label: Option<u32>,
    /// The client's buffers.
    pub memory: Memory,
    /// The server's buffers.
    pub peer_memory: Memory,
    /// With a rate, this many messages fall due at once.
    pub burst: u32,
    /// Whether each connection has keys of its own, instead of sharing its thread's.
    pub mr_per_connection: bool,
    /// In a stream, the server sends instead of the client.
    pub reversed: bool,
    pub datapath: Datapath,
    /// On RoCE v2, the UDP source port of the first data connection. Each further one takes the next.
    pub udp_port: Option<u16>,
    /// The UDP source port of every connection that `udp_port` does not give one.
    pub common_udp_port: Option<u16>,
    /// Each end keeps only its recent records, of which the client fetches windows as the run goes on.
    pub watch: bool,
    /// The server says how many datagrams it has lost so far.
    pub reports_loss: bool,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            connections: 1,
            count: None,
            duration_ns: None,
            warmup: 0,
            size: 100,
            pattern: Pattern::Exchange,
            transport: Transport::Rc,
            op: Op::Send,
            timestamps: Timestamps::Auto,
            clocks_synced: false,
            depth: 128,
            rx_depth: 512,
            inline: 236,
            post_list: 1,
            signal_every: 1,
            poll_batch: 16,
            srq: false,
            cq: CqSharing::Shared,
            wait: Wait::Poll,
            threads: 1,
            comp_vector: None,
            rate: None,
            arrivals: Arrivals::Fixed,
            seed: 1,
            tos: None,
            ack_timeout: None,
            timeout_ns: 10_000_000_000,
            verify: false,
            sample: 1,
            wc_fields: Vec::new(),
            tags: None,
            outstanding_reads: None,
            relaxed_ordering: None,
            connect: Connect::Cm,
            sl: None,
            mtu: None,
            pkey_index: None,
            flow_label: None,
            memory: Memory::Host,
            peer_memory: Memory::Host,
            burst: 1,
            mr_per_connection: false,
            reversed: false,
            datapath: Datapath::Verbs,
            udp_port: None,
            common_udp_port: None,
            watch: false,
            reports_loss: false,
        }
    }
}

impl Plan {
    pub fn duration(&self) -> Option<Duration> {
        self.duration_ns.map(Duration::from_nanos)
    }

    /// The most messages that a connection sends each way, unless only the link's speed decides that.
    pub fn max_count(&self) -> Option<u64> {
        self.count.or_else(|| {
            let mean = self.rate? * self.duration()?.as_secs_f64();
            // Poisson arrivals exceed their mean by six deviations once in a billion runs.
            Some((mean + 6.0 * mean.sqrt()) as u64 + 16 * u64::from(self.burst))
        })
    }

    /// How long a run may go without progress.
    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_ns)
    }

    /// The side that sends in every pattern.
    pub fn leader(&self) -> Side {
        if self.reversed {
            Side::Server
        } else {
            Side::Client
        }
    }

    pub fn sends(&self, side: Side) -> bool {
        side == self.leader() || self.pattern != Pattern::Stream
    }

    pub fn memory_of(&self, side: Side) -> Memory {
        match side {
            Side::Client => self.memory,
            Side::Server => self.peer_memory,
        }
    }

    /// Whether each end learns of a message by reading its last byte, since a plain write gives the target no CQE.
    pub fn polls_memory(&self) -> bool {
        self.pattern == Pattern::Pingpong && self.op == Op::Write
    }

    /// Whether this end is only the target of one-sided operations, and so gets no CQEs and sleeps until the run ends.
    pub fn is_passive(&self, side: Side) -> bool {
        !self.sends(side) && !self.consumes_receives()
    }

    /// Whether this end writes its WQEs and reads its CQEs itself.
    pub fn is_direct(&self, side: Side) -> bool {
        self.datapath == Datapath::Mlx5 && !self.is_passive(side)
    }

    /// Whether the trace has rows for this side and direction.
    pub fn has_stream(&self, side: Side, direction: Direction) -> bool {
        match direction {
            Direction::Tx => self.sends(side),
            Direction::Rx => {
                self.sends(side.other()) && (!self.op.is_one_sided() || self.polls_memory())
            }
        }
    }

    /// Every side and direction that has rows, in the trace's order.
    pub fn streams(&self) -> impl Iterator<Item = (Side, Direction)> + '_ {
        let all = Side::ALL.iter().flat_map(|&side| {
            Direction::ALL
                .iter()
                .map(move |&direction| (side, direction))
        });
        all.filter(|&(side, direction)| self.has_stream(side, direction))
    }

    /// Whether this side follows `rate`. Ping-pong's replies follow the requests instead.
    pub fn is_paced(&self, side: Side) -> bool {
        self.rate.is_some()
            && self.sends(side)
            && (side == self.leader() || self.pattern == Pattern::Exchange)
    }

    /// The side whose schedule and duration a stream follows: its sender, or in ping-pong the client.
    pub fn initiator(&self, side: Side, direction: Direction) -> Side {
        match (self.pattern, direction) {
            (Pattern::Pingpong, _) => Side::Client,
            (_, Direction::Tx) => side,
            (_, Direction::Rx) => side.other(),
        }
    }

    /// Whether each write is followed by an empty send, which tells the target to verify it.
    pub fn announces_writes(&self) -> bool {
        self.op.verb() == Verb::Write
            && self.op.is_one_sided()
            && self.verify
            && !self.polls_memory()
    }

    /// Whether each message uses up one of the other end's receives.
    pub fn consumes_receives(&self) -> bool {
        !self.op.is_one_sided() || self.announces_writes()
    }

    /// Whether senders wait for credits. Ping-pong needs none, because each message shows that its
    /// sender has a receive posted.
    pub fn uses_credits(&self) -> bool {
        self.consumes_receives() && self.pattern != Pattern::Pingpong
    }

    /// Whether messages in flight differ, so that they cannot share a buffer.
    pub fn has_buffer_per_message(&self) -> bool {
        self.verify || self.op.is_tagged()
    }

    pub fn has_immediate(&self) -> bool {
        self.op.properties().has_immediate || self.transport.can_lose()
    }

    /// Whether a QP carries messages one way only, so that each sending end dials its own.
    pub fn has_unidirectional_qps(&self) -> bool {
        !self.transport.properties().is_bidirectional || self.op.is_tagged()
    }

    /// The bytes that a message has on the wire.
    pub fn wire_size(&self) -> u32 {
        if self.op.is_tagged() {
            self.size + TAG_HEADER_BYTES
        } else {
            self.size
        }
    }

    /// The inline data that each send WR needs room for. More room would only make the queue larger and its limit lower.
    pub fn inline_bytes(&self) -> u32 {
        if self.op.fetches() || self.wire_size() > self.inline {
            0
        } else {
            self.wire_size()
        }
    }

    /// The number of receive WRs that are kept posted on a connection.
    pub fn recv_queue_size(&self) -> u32 {
        self.rx_depth + self.spare_receives()
    }

    fn spare_receives(&self) -> u32 {
        if self.op.is_tagged() {
            TAG_SPARE_RECEIVES
        } else {
            0
        }
    }

    /// The largest depth whose [`Self::send_queue_size`] is at most `wrs`.
    pub fn depth_within(&self, wrs: u32) -> u32 {
        if self.announces_writes() {
            wrs.saturating_sub(self.post_list) / 2
        } else {
            wrs
        }
    }

    /// The number of WRs that a send queue must hold.
    pub fn send_queue_size(&self) -> u32 {
        // The empty send after each write is unsignalled, so its slot is freed only when a later
        // write completes.
        if self.announces_writes() {
            2 * self.depth + self.post_list
        } else {
            self.depth
        }
    }

    /// The connections that a polling thread serves.
    pub fn connections_of(&self, thread: u32) -> impl Iterator<Item = u32> + Clone + use<> {
        (thread..self.connections).step_by(self.threads as usize)
    }

    /// The most connections that one thread serves.
    pub fn connections_per_thread(&self) -> u32 {
        self.connections.div_ceil(self.threads)
    }

    pub fn connections_per_cq(&self) -> u32 {
        match self.cq {
            CqSharing::Shared => self.connections_per_thread(),
            CqSharing::PerConnection => 1,
        }
    }
}
