//! Refuses plans that cannot work, with the reason and the nearest one that can.

use std::time::Duration;

use super::Verb;
use super::op::OpProperties;
use super::{ATOMIC_BYTES, CqSharing, Pattern, Plan, Timestamps, WcField};
use crate::error::{Error, Result};
use crate::plan::DeviceCaps;
use crate::units::{format_duration, format_size};

pub const MAX_CONNECTIONS: u32 = 16_384;
pub const MAX_COUNT: u64 = 100_000_000_000_000;
pub const MAX_SIZE: u32 = 1 << 31;
pub const MAX_DEPTH: u32 = 1 << 20;
pub const MAX_POST_LIST: u32 = 1024;
pub const MAX_POLL_BATCH: u32 = 256;
const MAX_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);
const TIMEOUTS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(24 * 3600));
const RATES: (f64, f64) = (0.001, 1e9);

fn require(holds: bool, problem: impl FnOnce() -> Error) -> Result<()> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn in_range<T: PartialOrd + std::fmt::Display>(
    flag: &str,
    value: T,
    least: T,
    most: T,
) -> Result<()> {
    require(least <= value && value <= most, || {
        Error::usage(format!("{flag} {value} is out of range"))
            .help(format!("choose from {least} to {most}"))
    })
}

fn time_in_range(flag: &str, value: Duration, (least, most): (Duration, Duration)) -> Result<()> {
    require((least..=most).contains(&value), || {
        Error::usage(format!("{flag} {} is out of range", format_duration(value))).help(format!(
            "choose from {} to {}",
            format_duration(least),
            format_duration(most)
        ))
    })
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Plan {
    /// What holds on any device. A server runs this on every plan before it allocates.
    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        self.check_combinations()
    }

    pub(super) fn check_ranges(&self) -> Result<()> {
        in_range("--connections", self.connections, 1, MAX_CONNECTIONS)?;
        require(self.count.is_some() != self.duration_ns.is_some(), || {
            Error::usage("a run has either a count or a duration")
                .help("give --count or --duration, not both")
        })?;
        in_range("--count", self.count.unwrap_or(0), 0, MAX_COUNT)?;
        if let Some(duration) = self.duration() {
            time_in_range(
                "--duration",
                duration,
                (Duration::from_millis(1), MAX_DURATION),
            )?;
        }
        time_in_range("--timeout", self.timeout(), TIMEOUTS)?;
        in_range("--warmup", self.warmup, 0, MAX_COUNT)?;
        in_range("--size", self.size, 0, MAX_SIZE)?;
        in_range("--depth", self.depth, 1, MAX_DEPTH)?;
        in_range("--rx-depth", self.rx_depth, 1, 4 * MAX_DEPTH)?;
        in_range("--inline", self.inline, 0, DeviceCaps::MAX_INLINE)?;
        in_range("--post-list", self.post_list, 1, MAX_POST_LIST)?;
        in_range("--signal-every", self.signal_every, 1, MAX_DEPTH)?;
        in_range("--poll-batch", self.poll_batch, 1, MAX_POLL_BATCH)?;
        in_range("--threads", self.threads, 1, self.connections.min(256)).map_err(|error| {
            match self.threads {
                1..=256 => error.help(
                    "a connection belongs to one thread: raise --connections or lower --threads",
                ),
                _ => error,
            }
        })?;
        in_range("--rate", self.rate.unwrap_or(RATES.0), RATES.0, RATES.1)?;
        in_range("--ack-timeout", self.ack_timeout.unwrap_or(0), 0, 31)?;
        in_range("--sample", self.sample, 1, 1_000_000_000)?;
        in_range("--tags", self.tags.unwrap_or(0), 0, MAX_DEPTH)?;
        in_range(
            "the number of --wc-fields",
            self.wc_fields.len(),
            0,
            WcField::ALL.len(),
        )
    }

    /// The least depth at which a full post list fits behind the unsignalled sends before it.
    pub(super) fn min_depth(&self) -> u32 {
        self.signal_every - gcd(self.signal_every, self.post_list) + self.post_list
    }

    /// A ping-pong reply is posted before the receive that it answers is replaced.
    pub(super) fn min_rx_depth(&self) -> u32 {
        if self.pattern == Pattern::Pingpong {
            2
        } else {
            self.post_list
        }
    }

    fn check_combinations(&self) -> Result<()> {
        let refuse_if = |wrong: bool, reason: String, nearest: &str| {
            require(!wrong, || Error::usage(reason).help(nearest))
        };
        let (op, transport) = (self.op, self.transport);
        let pingpong = self.pattern == Pattern::Pingpong;
        refuse_if(
            transport.is_datagram() && (op.verb() != Verb::Send || op.is_tagged()),
            format!("UD carries only sends, not --op {op}"),
            "use --op send, or --transport rc",
        )?;
        refuse_if(
            op.is_tagged() && !transport.properties().is_bidirectional,
            format!("tag matching works only on RC, not on --transport {transport}"),
            "use --transport rc",
        )?;
        refuse_if(
            pingpong && op.is_one_sided(),
            format!(
                "--op {op} gives the other end no completion to answer, so it cannot ping-pong"
            ),
            "use --pattern stream --depth 1 for its idle latency, or --op write-imm",
        )?;
        refuse_if(
            op.is_atomic() && self.size != ATOMIC_BYTES,
            format!(
                "--op {op} always moves {ATOMIC_BYTES} bytes, not {}",
                self.size
            ),
            "leave out --size",
        )?;
        refuse_if(
            self.srq && self.has_unidirectional_qps(),
            "--srq is for RC without tag matching; XRC and tag matching have SRQs of their own"
                .to_owned(),
            "leave out --srq",
        )?;
        refuse_if(
            self.srq && self.timestamps == Timestamps::Wallclock,
            "a wall-clock CQ can lose a completion, which on an SRQ would misnumber the rest"
                .to_owned(),
            "use --timestamps nic, or leave out --srq",
        )?;
        refuse_if(
            self.tags.is_some() != (op.is_tagged()),
            "--tags goes with --op tagged".to_owned(),
            "add --op tagged, or leave out --tags",
        )?;
        refuse_if(
            self.ack_timeout.is_some() && transport.can_lose(),
            "UD has no acknowledgements to time out".to_owned(),
            "leave out --ack-timeout",
        )?;
        refuse_if(
            self.post_list > 1 && (pingpong || self.rate.is_some()),
            "ping-pong and --rate post one message at a time, so there is no list to post"
                .to_owned(),
            "leave out --post-list",
        )?;
        refuse_if(
            self.signal_every > 1 && pingpong && (transport.can_lose() || self.count.is_none()),
            "in ping-pong over UD or for a duration, any reply may be the last, so each must be signalled".to_owned(),
            "leave out --signal-every",
        )?;
        refuse_if(
            self.depth < self.min_depth(),
            format!(
                "--depth {} has no room for --post-list {} with --signal-every {}",
                self.depth, self.post_list, self.signal_every
            ),
            &format!("use --depth {} or more", self.min_depth()),
        )?;
        refuse_if(
            self.consumes_receives() && self.rx_depth < self.min_rx_depth(),
            format!(
                "--rx-depth {} is too few receives for this pattern and post list",
                self.rx_depth
            ),
            &format!("use --rx-depth {} or more", self.min_rx_depth()),
        )
    }

    /// What this device must be able to do.
    pub fn check_device(&self, device: &DeviceCaps) -> Result<()> {
        let name = &device.name;
        let needs = |wanted: bool, offered: bool, feature: &str, nearest: &str| {
            require(!wanted || offered, || {
                Error::unsupported(format!("{name} has no {feature}")).help(nearest)
            })
        };
        needs(
            self.transport.is_datagram(),
            device.ud,
            "UD transport",
            "use --transport rc",
        )?;
        needs(
            self.transport.properties().uses_xrc_domain,
            device.xrc,
            "XRC transport",
            "use --transport rc --srq",
        )?;
        needs(
            self.op.is_tagged(),
            device.max_tags > 0,
            "tag matching",
            "use --op send",
        )?;
        needs(
            self.op.is_atomic(),
            device.atomics,
            "atomic operations",
            "use --op read",
        )?;
        let OpProperties {
            verb,
            has_immediate,
            ..
        } = self.op.properties();
        needs(
            has_immediate && verb == Verb::Send,
            device.send_immediate,
            "immediate data",
            "use --op send",
        )?;
        needs(
            has_immediate && verb == Verb::Write,
            device.write_immediate,
            "immediate data",
            "use --op write",
        )?;
        needs(
            self.op.fetches(),
            device.max_outstanding_reads > 0,
            "RDMA reads",
            "use --op write",
        )?;
        needs(
            self.srq,
            device.max_srq_wr > 0,
            "shared receive queues",
            "leave out --srq",
        )?;
        needs(
            self.ack_timeout.is_some(),
            !device.iwarp,
            "ACK timeout, being iWARP",
            "leave out --ack-timeout",
        )?;

        let at_most = |flag: &str, value: u32, most: u32, limit: String| {
            require(value <= most, || {
                Error::unsupported(format!("{flag} {value} is beyond {name}, {limit}")).help(
                    match most {
                        0 => "use fewer --connections, more --threads, or --cq per-connection"
                            .to_owned(),
                        _ => format!("use {flag} {most} or less"),
                    },
                )
            })
        };
        let header = self.wire_size() - self.size;
        if self.transport.is_datagram() {
            at_most(
                "--size",
                self.size,
                device.mtu,
                format!("where a datagram must fit the MTU of {}", device.mtu),
            )?;
        }
        let largest = format!(
            "whose largest message is {}",
            format_size(device.max_message.into())
        );
        at_most(
            "--size",
            self.size,
            device.max_message.saturating_sub(header),
            largest,
        )?;
        let queue_pairs_each = if self.has_unidirectional_qps() && self.pattern != Pattern::Stream {
            2
        } else {
            1
        };
        let max_connections = device.max_qp.saturating_sub(self.threads + 1) / queue_pairs_each;
        at_most(
            "--connections",
            self.connections,
            max_connections,
            format!("which has {} QPs", device.max_qp),
        )?;
        let queues = format!(
            "whose queues hold {} requests and whose CQs hold {} completions{}",
            if self.uses_shared_queues() {
                device.max_srq_wr
            } else {
                device.max_qp_wr
            },
            device.max_cqe,
            match self.cq {
                CqSharing::Shared => format!(" for {} connections", self.connections_per_cq()),
                CqSharing::PerConnection => String::new(),
            }
        );
        at_most(
            "--depth",
            self.depth,
            self.max_depth(device),
            queues.clone(),
        )?;
        if self.consumes_receives() {
            at_most(
                "--rx-depth",
                self.rx_depth,
                self.max_rx_depth(device),
                queues,
            )?;
        }
        at_most(
            "--inline",
            self.inline,
            device.max_inline,
            format!("which inlines {} bytes", device.max_inline),
        )?;
        at_most(
            "--tags",
            self.tags.unwrap_or(0),
            device.max_tags,
            format!("which has {} tags", device.max_tags),
        )?;
        let vectors = format!("which has {} completion vectors", device.comp_vectors);
        at_most(
            "--comp-vector",
            self.comp_vector.unwrap_or(0),
            device.comp_vectors.saturating_sub(1),
            vectors,
        )?;
        let reads = self.outstanding_reads.unwrap_or(0).into();
        at_most(
            "outstanding reads",
            reads,
            device.max_outstanding_reads.into(),
            "its limit for a QP".to_owned(),
        )
    }

    fn uses_shared_queues(&self) -> bool {
        self.srq || self.transport.properties().uses_xrc_domain || self.op.is_tagged()
    }

    pub(super) fn max_depth(&self, device: &DeviceCaps) -> u32 {
        let slots = device
            .max_qp_wr
            .min(device.max_cqe / self.connections_per_cq());
        if self.announces_writes() {
            slots.saturating_sub(self.post_list) / 2
        } else {
            slots
        }
    }

    pub(super) fn max_rx_depth(&self, device: &DeviceCaps) -> u32 {
        let in_queue = match (self.srq, self.uses_shared_queues()) {
            (true, _) => device.max_srq_wr / self.connections_per_thread(),
            (false, true) => device.max_srq_wr,
            (false, false) => device.max_qp_wr,
        };
        let in_cq =
            (device.max_cqe / self.connections_per_cq()).saturating_sub(self.tag_completions());
        in_queue.min(in_cq)
    }

    /// What tag matching adds to a receive CQ: two completions for a tag, one for adding it, one to sync.
    pub fn tag_completions(&self) -> u32 {
        self.tags.map_or(0, |tags| 3 * tags + 1)
    }
}
