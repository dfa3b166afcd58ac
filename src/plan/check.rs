//! Refuses plans that cannot work on any device, with the reason and the nearest one that can.

use std::time::Duration;

use super::{
    ATOMIC_BYTES, Connect, Datapath, DeviceCaps, Pattern, Plan, Timestamps, Transport, UDP_PORTS,
    Verb, Wait, WcField,
};
use crate::error::{Error, Result};

use crate::units::format_duration;

pub const MAX_CONNECTIONS: u32 = 16_384;
pub const MAX_COUNT: u64 = 100_000_000_000_000;
pub const MAX_SIZE: u32 = 1 << 31;
pub const MAX_DEPTH: u32 = 1 << 20;
pub const MAX_POST_LIST: u32 = 1024;
pub const MAX_POLL_BATCH: u32 = 256;
pub const MAX_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);
const MIN_DURATION: Duration = Duration::from_millis(1);
const MIN_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MIN_RATE: f64 = 0.001;
const MAX_RATE: f64 = 1e9;
const MAX_THREADS: u32 = 256;
/// The ACK timeout is a 5-bit exponent.
const MAX_ACK_TIMEOUT: u8 = 31;
const MAX_SAMPLE: u64 = 1_000_000_000;
const MAX_SL: u8 = 15;
pub const MAX_FLOW_LABEL: u32 = 0xf_ffff;
const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];

pub(super) fn require(holds: bool, problem: impl FnOnce() -> Error) -> Result<()> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn in_range<T: PartialOrd + std::fmt::Display>(flag: &str, value: T, min: T, max: T) -> Result<()> {
    require(min <= value && value <= max, || {
        Error::usage(format!("{flag} {value} is out of range"))
            .help(format!("choose from {min} to {max}"))
    })
}

fn time_in_range(flag: &str, value: Duration, min: Duration, max: Duration) -> Result<()> {
    require((min..=max).contains(&value), || {
        Error::usage(format!("{flag} {} is out of range", format_duration(value))).help(format!(
            "choose from {} to {}",
            format_duration(min),
            format_duration(max)
        ))
    })
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Connect {
    /// Refuses, under rdma_cm, the first given flag of these, which choose a path by hand.
    pub fn check_flags(self, flags: &[(&str, bool)]) -> Result<()> {
        match flags.iter().find(|(_, is_given)| *is_given) {
            Some((flag, _)) if self == Self::Cm => Err(Error::usage(format!(
                "{flag} goes with --connect tcp, since rdma_cm chooses the path itself"
            ))
            .help("add --connect tcp, and --tcp on the server; or leave it out")),
            _ => Ok(()),
        }
    }
}

impl Plan {
    /// Checks the rules that do not depend on a device. A server runs this on every plan before it
    /// allocates anything.
    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        self.check_path()?;
        self.check_datapath()?;
        if self.watch {
            self.check_watch()?;
        }
        self.check_combinations()?;
        self.check_memory()
    }

    /// Checks the rules for a run whose messages are counted as it goes. `purpose` names what needs that.
    pub fn check_followed(&self, purpose: &str) -> Result<()> {
        let is_lossy = self.transport.can_lose();
        require(
            self.sample == 1 || !(is_lossy || self.op.is_tagged()),
            || {
                let what = if is_lossy { "lost" } else { "unexpected" };
                Error::usage(format!(
                    "{purpose} counts {what} messages from their records, which --sample leaves out"
                ))
                .help("leave out --sample")
            },
        )
    }

    fn check_watch(&self) -> Result<()> {
        self.check_followed("watch")?;
        require(self.count.is_none(), || {
            Error::usage("watch goes on until it is stopped, so it takes no --count")
                .help("leave it out, or give --duration")
        })?;
        require(self.timestamps != Timestamps::Off, || {
            Error::usage(
                "with --timestamps off no message has a time, so watch can find no incident",
            )
            .help("leave it out")
        })
    }

    fn check_datapath(&self) -> Result<()> {
        let beyond_mlx5 = [
            (
                self.transport != Transport::Rc,
                format!("--transport {}", self.transport),
            ),
            (
                self.op.is_atomic() || self.op.is_tagged(),
                format!("--op {}", self.op),
            ),
            (self.srq, "--srq".to_owned()),
            // libmlx5 arms a CQ with its own count of the CQEs, and converts to wall-clock time itself.
            (self.wait == Wait::Event, "--wait event".to_owned()),
            (
                self.timestamps == Timestamps::Wallclock,
                "--timestamps wallclock".to_owned(),
            ),
        ];
        match beyond_mlx5.into_iter().find(|(is_given, _)| *is_given) {
            Some((_, flag)) if self.datapath == Datapath::Mlx5 => Err(Error::usage(format!(
                "--datapath mlx5 cannot do {flag}: it has only RC's sends, writes and reads, polled"
            ))
            .help("use --datapath verbs")),
            _ => Ok(()),
        }
    }

    fn check_path(&self) -> Result<()> {
        in_range("--sl", self.sl.unwrap_or(0), 0, MAX_SL)?;
        let flow_label = self.flow_label.unwrap_or(0);
        in_range("--flow-label", flow_label, 0, MAX_FLOW_LABEL)?;
        for port in [self.udp_port, self.common_udp_port].into_iter().flatten() {
            in_range("--udp-port", port, *UDP_PORTS.start(), *UDP_PORTS.end())?;
            require(self.flow_label.is_none(), || {
                Error::usage("--udp-port and --flow-label both choose the UDP source port")
                    .help("give one of them")
            })?;
            require(!self.transport.is_datagram(), || {
                Error::usage("on UD the driver chooses the UDP source port, so --udp-port cannot")
                    .help("use --transport rc, or leave out --udp-port")
            })?;
        }
        if let Some(mtu) = self.mtu {
            require(MTUS.contains(&mtu), || {
                Error::usage(format!("--mtu {mtu} is not an RDMA MTU"))
                    .help("choose 256, 512, 1024, 2048 or 4096")
            })?;
            require(!self.transport.is_datagram() || self.size <= mtu, || {
                Error::usage(format!("a datagram must fit --mtu {mtu}"))
                    .help(format!("use --size {mtu} or less"))
            })?;
        }
        self.connect.check_flags(&[
            ("--sl", self.sl.is_some()),
            ("--mtu", self.mtu.is_some()),
            ("--pkey-index", self.pkey_index.is_some()),
            ("--flow-label", self.flow_label.is_some()),
        ])
    }

    pub(super) fn check_ranges(&self) -> Result<()> {
        in_range("--connections", self.connections, 1, MAX_CONNECTIONS)?;
        require(self.count.is_some() != self.duration_ns.is_some(), || {
            Error::usage("a run has either a count or a duration")
                .help("give --count or --duration, not both")
        })?;
        in_range("--count", self.count.unwrap_or(0), 0, MAX_COUNT)?;
        if let Some(duration) = self.duration() {
            time_in_range("--duration", duration, MIN_DURATION, MAX_DURATION)?;
        }
        time_in_range("--timeout", self.timeout(), MIN_TIMEOUT, MAX_TIMEOUT)?;
        in_range("--warmup", self.warmup, 0, MAX_COUNT)?;
        in_range("--size", self.size, 0, MAX_SIZE)?;
        in_range("--depth", self.depth, 1, MAX_DEPTH)?;
        in_range("--rx-depth", self.rx_depth, 1, 4 * MAX_DEPTH)?;
        in_range("--inline", self.inline, 0, DeviceCaps::MAX_INLINE)?;
        in_range("--post-list", self.post_list, 1, MAX_POST_LIST)?;
        in_range("--signal-every", self.signal_every, 1, MAX_DEPTH)?;
        in_range("--poll-batch", self.poll_batch, 1, MAX_POLL_BATCH)?;
        let max_threads = self.connections.min(MAX_THREADS);
        in_range("--threads", self.threads, 1, max_threads).map_err(|error| {
            match self.threads {
                1..=MAX_THREADS => error.help(
                    "a connection belongs to one thread: raise --connections or lower --threads",
                ),
                _ => error,
            }
        })?;
        in_range("--rate", self.rate.unwrap_or(MIN_RATE), MIN_RATE, MAX_RATE)?;
        in_range(
            "--ack-timeout",
            self.ack_timeout.unwrap_or(0),
            0,
            MAX_ACK_TIMEOUT,
        )?;
        in_range("--sample", self.sample, 1, MAX_SAMPLE)?;
        in_range("--burst", self.burst, 1, MAX_DEPTH)?;
        in_range("--tags", self.tags.unwrap_or(0), 0, MAX_DEPTH)?;
        in_range(
            "the number of --wc-fields",
            self.wc_fields.len(),
            0,
            WcField::ALL.len(),
        )
    }

    /// The smallest depth at which a full post list fits behind the unsignalled WRs before it.
    pub(super) fn min_depth(&self) -> u32 {
        self.signal_every - gcd(self.signal_every, self.post_list) + self.post_list
    }

    /// The smallest receive depth. Ping-pong needs 2, because a reply is posted before the receive
    /// that it answers is reposted.
    pub(super) fn min_rx_depth(&self) -> u32 {
        if self.pattern == Pattern::Pingpong {
            2
        } else {
            self.post_list
        }
    }

    fn check_combinations(&self) -> Result<()> {
        let refuse_if = |wrong: bool, reason: String, remedy: &str| {
            require(!wrong, || Error::usage(reason).help(remedy))
        };
        let op = self.op;
        let transport = self.transport;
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
            pingpong && op.is_one_sided() && !self.polls_memory(),
            format!(
                "--op {op} gives the other end no completion to answer, so it cannot ping-pong"
            ),
            "use --pattern stream --depth 1 for its idle latency, or --op write-imm",
        )?;
        refuse_if(
            self.reversed && self.pattern != Pattern::Stream,
            format!(
                "only a stream can be reversed, since both ends send in {}",
                self.pattern
            ),
            "leave out --reversed",
        )?;
        refuse_if(
            self.polls_memory() && self.wait == Wait::Event,
            "write ping-pong polls memory, so it has no completion to sleep on with --wait event"
                .to_owned(),
            "leave out --wait, or use --op write-imm",
        )?;
        refuse_if(
            self.polls_memory() && self.size == 0,
            "write ping-pong polls a message's last byte, and --size 0 has none".to_owned(),
            "use --size 1 or more, or --op write-imm",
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
            self.tags.is_some() != op.is_tagged(),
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
            "in ping-pong over UD or for a duration, any reply may be the last, \
             so each must be signalled"
                .to_owned(),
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
}
