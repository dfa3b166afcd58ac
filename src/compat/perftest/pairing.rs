//! Makes one workload of the two ends' command lines.
//!
//! The end that sends decides the workload, and each end decides what concerns its own host. Lines
//! are refused only if no release of perftest runs them together.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::line::{CommandLine, RateLimiter, RateUnit};
use super::program::ProgramVerb;
use crate::error::{Error, Result};
use crate::plan::{Connect, Datapath, Op, Pattern, Plan, RelaxedOrdering, Request, Side, Wait};

const LARGEST_OF_ALL_SIZES: u32 = 8 << 20;
const DEFAULT_ACK_TIMEOUT: u8 = 14;
const DEFAULT_RX_DEPTH: u32 = 512;
/// On UD, the default is a receive for each iteration, up to this many.
const MAX_DEFAULT_UD_RX_DEPTH: u32 = 16_000;
/// Every device has a CQ of this size. A default that needs more is fitted to the devices instead.
const SAFE_CQ_SIZE: u32 = 16_384;
/// The timeout is stretched so that a link this slow can reach its next completion.
const SLOWEST_BYTES_PER_SECOND: u64 = 10_000_000;
const MAX_STRETCH: Duration = Duration::from_secs(600);

/// What an end tells the other before the first run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Introduction {
    pub line: CommandLine,
    pub port_mtu: u32,
    pub is_iwarp: bool,
}

pub struct Pairing {
    client: Introduction,
    server: Introduction,
}

impl Pairing {
    pub fn new(client: Introduction, server: Introduction) -> Result<Self> {
        let must_match = |line: &CommandLine| {
            let has = |flag: &str, is_given| format!("{}{flag}", if is_given { "" } else { "no " });
            [
                line.program.name().to_owned(),
                has("--write_with_imm", line.op == Op::WriteImm),
                format!("-c {}", line.transport.name().to_uppercase()),
                format!("-q {}", line.qps),
                has("--reversed", line.is_reversed),
                has("-R", line.has_cm_qps),
            ]
        };
        let mut pairs = must_match(&client.line)
            .into_iter()
            .zip(must_match(&server.line));
        if let Some((ours, theirs)) = pairs.find(|(ours, theirs)| ours != theirs) {
            return Err(Error::failed(format!(
                "the two ends do not match: the client has {ours}, and the server has {theirs}"
            ))
            .help("give both the same"));
        }
        let pairing = Self { client, server };
        // The other end's line came over the network.
        pairing.active().clone().check()?;
        Ok(pairing)
    }

    fn line_of(&self, side: Side) -> &CommandLine {
        match side {
            Side::Client => &self.client.line,
            Side::Server => &self.server.line,
        }
    }

    fn active(&self) -> &CommandLine {
        self.line_of(self.client.line.active_side())
    }

    fn passive(&self) -> &CommandLine {
        self.line_of(self.client.line.active_side().other())
    }

    /// An end's own line, with the workload that runs.
    pub fn as_seen_by(&self, side: Side) -> CommandLine {
        let active = self.active();
        CommandLine {
            op: active.op,
            size: active.size,
            all_sizes: active.all_sizes,
            iterations: active.iterations,
            duration: active.duration,
            margin: active.margin,
            is_endless: active.is_endless,
            is_bidirectional: active.is_bidirectional,
            uses_events: active.uses_events,
            ..self.line_of(side).clone()
        }
    }

    /// Says which of the options that an end was given are overruled by the other's.
    pub fn overruled(&self, side: Side) -> Option<String> {
        let (own, used) = (self.line_of(side), self.as_seen_by(side));
        let options = [
            ("-s", own.size.is_some() && own.size() != used.size()),
            ("-a", own.all_sizes && !used.all_sizes),
            (
                "-n",
                own.iterations.is_some() && own.iterations() != used.iterations(),
            ),
            (
                "-D",
                own.duration.is_some() && own.duration != used.duration,
            ),
            ("--run_infinitely", own.is_endless && !used.is_endless),
            ("-b", own.is_bidirectional != used.is_bidirectional),
            ("-e", own.uses_events != used.uses_events),
            (
                "--use_old_post_send",
                own.uses_post_send && !self.active().uses_post_send,
            ),
            (
                "-A",
                own.program.verb == ProgramVerb::Atomic && own.op != used.op,
            ),
        ];
        let names: Vec<&str> = options.iter().filter(|it| it.1).map(|it| it.0).collect();
        (!names.is_empty()).then(|| {
            format!(
                "the ends differ in {}; the other end's line decides",
                names.join(", ")
            )
        })
    }

    pub fn connect(&self) -> Connect {
        if self.client.line.connect() == Connect::Cm {
            self.server.line.connect()
        } else {
            Connect::Tcp
        }
    }

    /// The smallest of both ports' MTUs and both lines'.
    fn mtu(&self) -> u32 {
        let ends = [&self.client, &self.server];
        let asked = ends
            .map(|end| end.line.mtu)
            .into_iter()
            .filter(|&mtu| mtu != 0);
        asked.fold(self.client.port_mtu.min(self.server.port_mtu), u32::min)
    }

    /// The size of each row. On UD, sizes that were not asked for by name stop at the MTU.
    pub fn sizes(&self) -> Result<Vec<u32>> {
        let line = self.active();
        let largest = if line.transport.is_datagram() {
            self.mtu()
        } else {
            u32::MAX
        };
        if line.all_sizes {
            let powers = (1..=LARGEST_OF_ALL_SIZES.ilog2()).map(|exponent| 1 << exponent);
            return Ok(powers.filter(|&size| size <= largest).collect());
        }
        if line.size.is_some_and(|size| size > largest) {
            return Err(
                Error::failed(format!("a datagram must fit the MTU of {largest}"))
                    .help(format!("use -s {largest} or less")),
            );
        }
        Ok(vec![line.size().min(largest)])
    }

    fn uses_srq(&self) -> bool {
        let active = self.active();
        let both_receive = active.is_bidirectional || active.program.is_pingpong();
        let is_asked = self.passive().uses_srq || both_receive && active.uses_srq;
        // UD's and XRC's receive queues are cqtrace's own choice.
        is_asked && active.transport.properties().is_bidirectional
    }

    /// For each QP. perftest's depth is that of the whole SRQ, if there is one.
    fn rx_depth(&self) -> Option<u32> {
        let active = self.active();
        let asked = self.passive().rx_depth;
        let default = match active.iterations() {
            Some(_) if active.transport.is_datagram() => MAX_DEFAULT_UD_RX_DEPTH,
            _ => DEFAULT_RX_DEPTH,
        };
        let sharers = if self.uses_srq() { active.qps } else { 1 };
        let depth = (active.within_iterations(asked.unwrap_or(default)) / sharers)
            .max(active.post_list)
            .max(2);
        let fits = asked.is_some() || depth.saturating_mul(active.qps) <= SAFE_CQ_SIZE;
        (fits && !active.op.is_one_sided()).then_some(depth)
    }

    /// Messages a second on each QP, and how many are sent together.
    fn pace(&self, size: u32) -> (Option<f64>, u32) {
        let line = self.active();
        let Some(limit) = line.rate_limit else {
            return (None, 1);
        };
        let rate = match line.rate_unit {
            RateUnit::Mebibytes => limit * f64::from(1 << 20) / f64::from(size),
            RateUnit::Gigabits => limit * 1e9 / 8.0 / f64::from(size),
            RateUnit::Messages => limit,
        };
        let (sharers, default_burst) = match line.rate_limiter {
            RateLimiter::Software => (line.qps, line.tx_depth()),
            RateLimiter::Hardware => (1, 1),
        };
        let burst = if line.burst == 0 {
            default_burst
        } else {
            line.burst
        };
        (Some((rate / f64::from(sharers)).min(1e9)), burst)
    }

    /// The settings that take effect only on QPs that are connected by hand. A plan has one of each
    /// for both directions, so the sending end's counts if it gives one.
    fn path(&self) -> Plan {
        let ends = [self.active(), self.passive()];
        let connect = self.connect();
        if connect == Connect::Cm {
            return Plan {
                connect,
                tos: ends[0].tos.or(ends[1].tos),
                ..Plan::default()
            };
        }
        Plan {
            connect,
            tos: ends
                .map(|it| it.traffic_class)
                .into_iter()
                .find(|&it| it != 0),
            sl: ends.map(|it| it.sl).into_iter().find(|&it| it != 0),
            flow_label: ends.map(|it| it.flow_label).into_iter().find(|&it| it != 0),
            mtu: ends.iter().any(|it| it.mtu != 0).then(|| self.mtu()),
            pkey_index: Some(self.client.line.pkey_index).filter(|&it| it != 0),
            ..Plan::default()
        }
    }

    /// The run for one row.
    pub fn request(&self, size: u32, timeout: Duration) -> Request {
        let (line, passive) = (self.active(), self.passive());
        let program = line.program;
        let pattern = match line.is_bidirectional {
            true => Pattern::Exchange,
            false if program.is_pingpong() => Pattern::Pingpong,
            false => Pattern::Stream,
        };
        let signal_every = if program.is_bandwidth() {
            line.cq_moderation()
        } else {
            1
        };
        let bytes_per_completion = [size, signal_every, line.qps]
            .map(u64::from)
            .into_iter()
            .fold(1, u64::saturating_mul);
        let stretch =
            Duration::from_secs(bytes_per_completion / SLOWEST_BYTES_PER_SECOND).min(MAX_STRETCH);
        let warms_up = line.warms_up && program.is_bandwidth() && line.op.is_one_sided();
        let has_ack_timeout = !(line.transport.can_lose() || self.client.is_iwarp);
        let is_strict = line.is_strictly_ordered || passive.is_strictly_ordered;
        let (rate, burst) = self.pace(size);
        let path = self.path();
        let plan = Plan {
            connections: line.qps,
            count: line.iterations(),
            duration_ns: line
                .duration()
                .map(|seconds| u64::from(seconds) * 1_000_000_000),
            warmup: match line.post_list {
                _ if !warms_up => 0,
                1 => line.tx_depth().into(),
                post_list => post_list.into(),
            },
            size,
            pattern,
            reversed: line.is_reversed && pattern == Pattern::Stream,
            transport: line.transport,
            op: line.op,
            post_list: line.post_list,
            signal_every,
            poll_batch: line.poll_batch.unwrap_or(path.poll_batch),
            srq: self.uses_srq(),
            wait: if line.uses_events {
                Wait::Event
            } else {
                Wait::Poll
            },
            comp_vector: line.comp_vector,
            rate,
            burst,
            ack_timeout: has_ack_timeout.then(|| line.ack_timeout.unwrap_or(DEFAULT_ACK_TIMEOUT)),
            timeout_ns: (timeout + stretch).as_nanos() as u64,
            outstanding_reads: line.outstanding_reads,
            relaxed_ordering: Some(if is_strict {
                RelaxedOrdering::Off
            } else {
                RelaxedOrdering::On
            }),
            memory: self.client.line.memory(),
            peer_memory: self.server.line.memory(),
            datapath: if line.uses_post_send {
                Datapath::PostSend
            } else {
                Datapath::Verbs
            },
            mr_per_connection: line.has_mr_per_qp || passive.has_mr_per_qp,
            ..path
        };
        let sends_from_gpu =
            line.gpu.is_some() || passive.gpu.is_some() && pattern != Pattern::Stream;
        let inline = match line.inline {
            _ if sends_from_gpu => Some(0),
            // A run's default is that of perftest's latency tests.
            None if program.is_pingpong() => None,
            asked => Some(asked.unwrap_or(0)),
        };
        let depth = match line.tx_depth {
            _ if program.fetches() && !program.is_bandwidth() => Some(1),
            // A run's default is perftest's, and is lowered where the devices need that.
            None if program.is_bandwidth() => None,
            _ => Some(line.tx_depth()),
        };
        Request {
            plan,
            depth,
            rx_depth: self.rx_depth(),
            inline,
            tags: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Memory;

    fn pair(client: &str, server: &str) -> Result<Pairing> {
        let end = |text, port_mtu| Introduction {
            line: CommandLine::of(text).unwrap(),
            port_mtu,
            is_iwarp: false,
        };
        Pairing::new(end(client, 4096), end(server, 2048))
    }

    fn plan(client: &str, server: &str) -> Plan {
        let pairing = pair(client, server).unwrap();
        let size = *pairing.sizes().unwrap().last().unwrap();
        pairing
            .request(size, Duration::from_secs(10))
            .fit(&[])
            .unwrap()
    }

    fn plan_of(both: &str) -> Plan {
        plan(both, both)
    }

    #[test]
    fn each_program_becomes_the_run_that_does_what_it_does() {
        for (text, expected) in [
            ("ib_write_bw", (Pattern::Stream, Op::Write, 128, 0)),
            ("ib_read_bw -b -t 16", (Pattern::Exchange, Op::Read, 16, 0)),
            ("ib_send_bw -n 5 -I 64", (Pattern::Stream, Op::Send, 5, 64)),
            ("ib_write_lat", (Pattern::Pingpong, Op::Write, 1, 220)),
            ("ib_send_lat -c UD", (Pattern::Pingpong, Op::Send, 1, 188)),
            (
                "ib_send_lat --use_cuda 0",
                (Pattern::Pingpong, Op::Send, 1, 0),
            ),
            (
                "ib_atomic_lat -A CMP_AND_SWAP -t 8",
                (Pattern::Stream, Op::CmpSwap, 1, 0),
            ),
        ] {
            let plan = plan_of(text);
            assert_eq!(
                (plan.pattern, plan.op, plan.depth, plan.inline),
                expected,
                "{text}"
            );
        }
        assert_eq!(plan_of("ib_read_bw --perform_warm_up").warmup, 128);
        assert_eq!(plan_of("ib_send_bw --perform_warm_up").warmup, 0);
        assert_eq!(plan_of("ib_send_bw --use-srq -q 4").rx_depth, 128);
    }

    #[test]
    fn a_software_limit_is_shared_by_the_qps_and_a_hardware_limit_is_each_ones() {
        let pace = |options| {
            let plan = plan_of(&format!(
                "ib_write_bw -s 1000 -q 2 --rate_limit 8 {options}"
            ));
            (plan.rate.unwrap(), plan.burst)
        };
        assert_eq!(pace(""), (1e6, 1));
        assert_eq!(pace("--rate_limit_type SW"), (5e5, 128));
        assert_eq!(
            pace("--rate_limit_type SW --rate_units p --burst_size 3"),
            (4.0, 3)
        );
        assert_eq!(pace("--rate_units M"), (8388.608, 1));
    }

    #[test]
    fn the_sender_decides_the_workload_and_each_end_its_own_host() {
        let (client, server) = (
            "ib_send_bw -s 64 -n 900 -r 7 -m 4096",
            "ib_send_bw -n 10 -r 100 --use_rocm 1 -S 3",
        );
        let plan = plan(client, server);
        assert_eq!((plan.size, plan.count, plan.rx_depth), (64, Some(900), 100));
        assert_eq!(
            (plan.memory, plan.peer_memory),
            (Memory::Host, Memory::Rocm(1))
        );
        assert_eq!((plan.mtu, plan.sl), (Some(2048), Some(3)));
        let pairing = pair(client, server).unwrap();
        assert_eq!(pairing.overruled(Side::Client), None);
        assert!(
            pairing
                .overruled(Side::Server)
                .unwrap()
                .contains("differ in -n;")
        );

        let reversed = self::plan("ib_write_bw --reversed", "ib_write_bw --reversed -s 8");
        assert_eq!((reversed.size, reversed.sends(Side::Client)), (8, false));
    }

    #[test]
    fn lines_that_perftest_cannot_run_together_are_refused() {
        for (server, named) in [
            (
                "ib_send_lat",
                "the client has ib_send_bw, and the server has ib_send_lat",
            ),
            ("ib_send_bw -q 2", "-q 1, and the server has -q 2"),
            ("ib_send_bw -c UD", "-c RC, and the server has -c UD"),
            (
                "ib_send_bw --reversed",
                "no --reversed, and the server has --reversed",
            ),
        ] {
            let error = pair("ib_send_bw", server).err().unwrap();
            assert!(error.message().contains(named), "{error}");
        }
    }

    #[test]
    fn datagrams_stop_at_the_smaller_mtu() {
        let sizes = |text| pair(text, text).unwrap().sizes();
        assert_eq!(sizes("ib_send_bw -c UD"), Ok(vec![2048]));
        assert_eq!(
            sizes("ib_send_bw -c UD -a -m 256"),
            Ok(vec![2, 4, 8, 16, 32, 64, 128, 256])
        );
        assert!(sizes("ib_send_bw -c UD -s 2049").is_err());
        assert_eq!(sizes("ib_send_bw -a").unwrap().len(), 23);
    }

    #[test]
    fn with_rdma_cm_only_the_type_of_service_is_chosen() {
        let plan = plan_of("ib_write_bw -R -T 106 -x 3 -m 1024 -S 2 --tclass 8");
        assert_eq!(
            (plan.connect, plan.tos, plan.mtu, plan.sl),
            (Connect::Cm, Some(106), None, None)
        );
        assert_eq!(plan_of("ib_write_bw -z").connect, Connect::Cm);
        let by_hand = plan_of("ib_write_bw -z --tclass 8");
        assert_eq!((by_hand.connect, by_hand.tos), (Connect::Tcp, Some(8)));
    }
}
