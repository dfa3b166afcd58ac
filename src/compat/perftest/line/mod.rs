//! One end's command line, and the defaults that follow from it.

mod check;
mod getopt;
mod options;
mod refused;
#[cfg(test)]
mod tests;
mod value;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::getopt::OwnFlag;
use self::getopt::{Argument, Getopt};
pub use self::options::{OPTIONS, PerftestOption};
use super::program::{Program, ProgramVerb};
use crate::error::{Error, Result};
use crate::plan::{ATOMIC_BYTES, Connect, Memory, Op, Side, Transport};

/// Above this many iterations, perftest reports no peak.
const MAX_ITERATIONS_FOR_PEAK: u64 = 20_000;

/// What is printed instead of running a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inquiry {
    Help,
    Version,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnlyFigure {
    Bandwidth,
    MessageRate,
    Latency,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RateUnit {
    Mebibytes,
    #[default]
    Gigabits,
    Messages,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RateLimiter {
    Software,
    #[default]
    Hardware,
}

/// What the options said. The table in `options.rs` describes each field, and a method of the same
/// name fills in its default.
///
/// The ends exchange these, apart from the fields that concern only their own host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommandLine {
    pub program: Program,
    pub op: Op,
    pub transport: Transport,
    pub size: Option<u32>,
    pub all_sizes: bool,
    pub iterations: Option<u64>,
    pub duration: Option<u32>,
    pub margin: Option<u32>,
    pub is_endless: bool,
    pub is_bidirectional: bool,
    pub is_reversed: bool,
    pub qps: u32,
    pub tx_depth: Option<u32>,
    pub rx_depth: Option<u32>,
    pub post_list: u32,
    pub cq_moderation: Option<u32>,
    pub poll_batch: Option<u32>,
    pub inline: Option<u32>,
    pub outstanding_reads: Option<u8>,
    pub uses_post_send: bool,
    pub uses_srq: bool,
    pub uses_events: bool,
    pub comp_vector: Option<u32>,
    pub warms_up: bool,
    pub rate_limit: Option<f64>,
    pub rate_unit: RateUnit,
    pub rate_limiter: RateLimiter,
    /// For this and the next five, 0 is the default.
    pub burst: u32,
    pub mtu: u32,
    pub sl: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub pkey_index: u16,
    pub tos: Option<u8>,
    pub ack_timeout: Option<u8>,
    pub gid_index: Option<u8>,
    pub prefers_ipv6_gid: bool,
    pub has_cm_qps: bool,
    pub has_cm_exchange: bool,
    pub device: Option<String>,
    pub gpu: Option<Memory>,
    pub wants_dmabuf: bool,
    pub uses_huge_pages: bool,
    pub has_mr_per_qp: bool,
    pub is_strictly_ordered: bool,
    pub reports_gigabits: bool,
    pub reports_both: bool,
    pub omits_peak: bool,
    pub lists_sorted: bool,
    pub lists_unsorted: bool,
    pub wants_cpu_load: bool,
    pub only_figure: Option<OnlyFigure>,
    pub min_bandwidth: Option<f64>,
    pub min_message_rate: Option<f64>,
    pub saves_json: bool,

    /// The host to connect to. Without one, this end listens.
    #[serde(skip)]
    pub server: Option<String>,
    #[serde(skip)]
    pub port: u16,
    #[serde(skip)]
    pub bind: Option<String>,
    #[serde(skip)]
    pub device_port: u8,
    #[serde(skip)]
    pub cuda_bus_id: Option<String>,
    #[serde(skip)]
    pub cpus: Vec<usize>,
    #[serde(skip)]
    pub json_path: PathBuf,
    #[serde(skip)]
    pub inquiry: Option<Inquiry>,
    /// cqtrace's own flags, each as `--name` or `--name=value`.
    #[serde(skip)]
    pub own_flags: Vec<String>,
    /// What was ignored or changed, for standard error.
    #[serde(skip)]
    pub remarks: Vec<String>,
}

/// `ib_write_bw` without options.
impl Default for CommandLine {
    fn default() -> Self {
        Self {
            program: Program {
                verb: ProgramVerb::Write,
                kind: super::program::TestKind::Bandwidth,
            },
            op: Op::Write,
            transport: Transport::Rc,
            size: None,
            all_sizes: false,
            iterations: None,
            duration: None,
            margin: None,
            is_endless: false,
            is_bidirectional: false,
            is_reversed: false,
            qps: 1,
            tx_depth: None,
            rx_depth: None,
            post_list: 1,
            cq_moderation: None,
            poll_batch: None,
            inline: None,
            outstanding_reads: None,
            uses_post_send: false,
            uses_srq: false,
            uses_events: false,
            comp_vector: None,
            warms_up: false,
            rate_limit: None,
            rate_unit: RateUnit::default(),
            rate_limiter: RateLimiter::default(),
            burst: 0,
            mtu: 0,
            sl: 0,
            traffic_class: 0,
            flow_label: 0,
            pkey_index: 0,
            tos: None,
            ack_timeout: None,
            gid_index: None,
            prefers_ipv6_gid: false,
            has_cm_qps: false,
            has_cm_exchange: false,
            gpu: None,
            wants_dmabuf: false,
            uses_huge_pages: false,
            has_mr_per_qp: false,
            is_strictly_ordered: false,
            reports_gigabits: false,
            reports_both: false,
            omits_peak: false,
            lists_sorted: false,
            lists_unsorted: false,
            wants_cpu_load: false,
            only_figure: None,
            min_bandwidth: None,
            min_message_rate: None,
            saves_json: false,
            server: None,
            port: 18_515,
            bind: None,
            device: None,
            device_port: 1,
            cuda_bus_id: None,
            cpus: Vec::new(),
            json_path: "perftest_out.json".into(),
            inquiry: None,
            own_flags: Vec::new(),
            remarks: Vec::new(),
        }
    }
}

impl CommandLine {
    /// Reads and checks `words`. Of a repeated option, the last counts.
    pub fn parse(program: Program, words: &[String], own: &[OwnFlag]) -> Result<Self> {
        let op = match program.verb {
            ProgramVerb::Send => Op::Send,
            ProgramVerb::Write => Op::Write,
            ProgramVerb::Read => Op::Read,
            ProgramVerb::Atomic => Op::FetchAdd,
        };
        let mut line = Self {
            program,
            op,
            ..Self::default()
        };
        let mut hosts = Vec::new();
        for argument in Getopt::new(words, own) {
            match argument? {
                Argument::Perftest(option, value) => option.apply(&mut line, value)?,
                Argument::Own(flag, None) => line.own_flags.push(format!("--{}", flag.name)),
                Argument::Own(flag, Some(value)) => {
                    line.own_flags.push(format!("--{}={value}", flag.name))
                }
                Argument::Operand(host) => hosts.push(host),
            }
            if line.inquiry.is_some() {
                return Ok(line);
            }
        }
        if let [first, second, ..] = hosts[..] {
            return Err(Error::usage(format!(
                "both '{first}' and '{second}' are given as the server"
            ))
            .help("name one host, and check that each option takes the value after it"));
        }
        line.server = hosts.pop().map(str::to_owned);
        line.check()?;
        Ok(line)
    }

    pub fn size(&self) -> u32 {
        self.size.unwrap_or(match self.program.verb {
            ProgramVerb::Atomic => ATOMIC_BYTES,
            _ if self.program.is_bandwidth() => 65_536,
            _ => 2,
        })
    }

    /// Messages on each QP, unless the run is timed.
    pub fn iterations(&self) -> Option<u64> {
        let is_write_bw = self.program.is_bandwidth() && self.program.verb == ProgramVerb::Write;
        let default = if is_write_bw { 5000 } else { 1000 };
        self.duration()
            .is_none()
            .then(|| self.iterations.unwrap_or(default))
    }

    /// The seconds of a timed run, or of each row of an endless one.
    pub fn duration(&self) -> Option<u32> {
        self.duration.or(self.is_endless.then_some(5))
    }

    /// The seconds at each end of a timed run that are not counted.
    pub fn margin(&self) -> u32 {
        match self.duration {
            Some(duration) if !self.is_endless => self.margin.unwrap_or(duration / 4),
            _ => 0,
        }
    }

    /// Limits a queue's depth to the number of messages that will pass through it.
    pub fn within_iterations(&self, depth: u32) -> u32 {
        let iterations = self.iterations().and_then(|count| count.try_into().ok());
        depth.min(iterations.unwrap_or(u32::MAX))
    }

    pub fn tx_depth(&self) -> u32 {
        let default = if self.program.is_bandwidth() { 128 } else { 1 };
        self.within_iterations(self.tx_depth.unwrap_or(default))
    }

    pub fn cq_moderation(&self) -> u32 {
        let is_large = self.size() > 8192
            && !(self.transport.is_datagram() || self.all_sizes || self.uses_events);
        match self.cq_moderation {
            Some(asked) => asked.min(self.tx_depth()),
            None if self.post_list > 1 => self.post_list,
            None if is_large => 1,
            None => self.tx_depth().min(100),
        }
    }

    pub fn measures_peak(&self) -> bool {
        !self.omits_peak
            && self
                .iterations()
                .is_some_and(|count| count <= MAX_ITERATIONS_FOR_PEAK)
    }

    pub fn reports_cpu_load(&self) -> bool {
        self.wants_cpu_load && self.duration.is_some()
    }

    pub fn memory(&self) -> Memory {
        let of_host = if self.uses_huge_pages {
            Memory::HugePages
        } else {
            Memory::Host
        };
        self.gpu.unwrap_or(of_host)
    }

    /// The end that perftest calls the client: the one that sends, or sends first.
    pub fn active_side(&self) -> Side {
        if self.is_reversed {
            Side::Server
        } else {
            Side::Client
        }
    }

    /// How this end would connect. With `-z`, perftest connects its QPs by hand, so an option that
    /// chooses the path takes effect. cqtrace needs TCP for that.
    pub fn connect(&self) -> Connect {
        let chooses_path = self.prefers_ipv6_gid || self.path_options().next().is_some();
        if self.has_cm_qps || self.has_cm_exchange && !chooses_path {
            Connect::Cm
        } else {
            Connect::Tcp
        }
    }

    fn path_options(&self) -> impl Iterator<Item = &'static str> {
        let options = [
            ("-x", self.gid_index.is_some()),
            ("-m", self.mtu != 0),
            ("-S", self.sl != 0),
            ("--tclass", self.traffic_class != 0),
            ("--flow_label", self.flow_label != 0),
            ("--pkey_index", self.pkey_index != 0),
        ];
        options
            .into_iter()
            .filter_map(|(name, is_given)| is_given.then_some(name))
    }
}
