//! perftest's options that cqtrace takes: their spellings, their help, and what each sets.

use super::value::OptionValue;
use super::{CommandLine, Inquiry, OnlyFigure, RateLimiter, RateUnit};
use crate::compat::perftest::program::{Program, ProgramVerb};
use crate::error::{Error, Result};
use crate::plan::{DeviceCaps, MAX_FLOW_LABEL, MAX_POST_LIST, Memory, Op, Transport};
use crate::rdma::parse_cpu_list;

type ApplyOption = fn(&mut CommandLine, &mut OptionValue) -> Result<()>;

/// The programs that take an option, and a name for them.
type OptionScope = (fn(Program) -> bool, &'static str);

const ANY: OptionScope = (|_| true, "");
const BANDWIDTH: OptionScope = (Program::is_bandwidth, "the bandwidth tests");
const LATENCY: OptionScope = (|it| !it.is_bandwidth(), "the latency tests");
const FETCHES: OptionScope = (Program::fetches, "reads and atomics");
const PUSHES: OptionScope = (|it| !it.fetches(), "sends and writes");
const SENDS: OptionScope = (|it| it.verb == ProgramVerb::Send, "sends");
const WRITES: OptionScope = (|it| it.verb == ProgramVerb::Write, "writes");
const ATOMICS: OptionScope = (|it| it.verb == ProgramVerb::Atomic, "atomics");

pub struct PerftestOption {
    pub short: Option<char>,
    pub long: &'static str,
    /// Another long name. perftest's help and its parser disagree on two, and a third was renamed.
    pub alias: Option<&'static str>,
    pub value_name: Option<&'static str>,
    pub help: &'static str,
    scope: OptionScope,
    apply: ApplyOption,
}

/// `letter` is a space, or `value_name` is empty, if the option has none.
const fn option(
    (letter, long, value_name): (char, &'static str, &'static str),
    help: &'static str,
    apply: ApplyOption,
) -> PerftestOption {
    PerftestOption {
        short: if letter == ' ' { None } else { Some(letter) },
        long,
        alias: None,
        value_name: if value_name.is_empty() {
            None
        } else {
            Some(value_name)
        },
        help,
        scope: ANY,
        apply,
    }
}

impl PerftestOption {
    const fn only_for(self, scope: OptionScope) -> Self {
        Self { scope, ..self }
    }

    const fn or(self, alias: &'static str) -> Self {
        Self {
            alias: Some(alias),
            ..self
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.long].into_iter().chain(self.alias)
    }

    pub fn is_for(&self, program: Program) -> bool {
        self.scope.0(program)
    }

    pub(super) fn apply(&self, line: &mut CommandLine, text: &str) -> Result<()> {
        if !self.is_for(line.program) {
            let (name, scope, program) = (self.long, self.scope.1, line.program.name());
            let letter = self
                .short
                .map_or_else(String::new, |letter| format!(" (-{letter})"));
            return Err(Error::usage(format!(
                "--{name}{letter} is only for {scope}, not for {program}"
            ))
            .help("leave it out"));
        }
        let mut value = OptionValue::new(self.long, text);
        (self.apply)(line, &mut value)?;
        line.remarks.extend(value.remark);
        Ok(())
    }
}

fn set<T>(field: &mut T, value: impl Into<T>) -> Result<()> {
    *field = value.into();
    Ok(())
}

fn set_gpu(line: &mut CommandLine, gpu: Memory) -> Result<()> {
    let is_same_kind = |other| std::mem::discriminant(&other) == std::mem::discriminant(&gpu);
    if !line.gpu.is_none_or(is_same_kind) {
        return Err(
            Error::usage("the buffers cannot be in both CUDA's and ROCm's memory")
                .help("give one of --use_cuda and --use_rocm"),
        );
    }
    set(&mut line.gpu, gpu)
}

fn set_flow_label(line: &mut CommandLine, value: &mut OptionValue) -> Result<()> {
    if value.text.contains(',') {
        return Err(value.invalid("cqtrace gives all QPs one label: run once for each"));
    }
    set(&mut line.flow_label, value.integer(0..=MAX_FLOW_LABEL)?)
}

const NO_EFFECT: ApplyOption = |_, _| Ok(());
const MAX_INT: u32 = i32::MAX as u32;

#[rustfmt::skip]
pub static OPTIONS: &[PerftestOption] = &[
    option(('d', "ib-dev", "DEVICE"), "The device [default: the first whose port is active]",
        |line, value| set(&mut line.device, value.text.to_owned())),
    option(('i', "ib-port", "N"), "The device's port [default: 1]",
        |line, value| set(&mut line.device_port, value.integer(1..=u8::MAX)?)),
    option(('p', "port", "N"), "The port on which the server listens [default: 18515]",
        |line, value| set(&mut line.port, value.integer(1..=u16::MAX)?)),
    option(('s', "size", "BYTES"), "Bytes in a message, with K or M for powers of 1024 [default: 65536, 2 for latency, 8 for atomics]",
        |line, value| set(&mut line.size, value.size()?)),
    option(('a', "all", ""), "Run every power of two from 2 bytes to 8 MiB",
        |line, _| set(&mut line.all_sizes, true)),
    option(('n', "iters", "N"), "Messages on each QP [default: 1000, or 5000 in ib_write_bw]",
        |line, value| set(&mut line.iterations, value.integer(5..=1u64 << 32)?)),
    option(('D', "duration", "SECONDS"), "Run for this long instead of a count",
        |line, value| set(&mut line.duration, value.integer(1..=MAX_INT)?)),
    option(('f', "margin", "SECONDS"), "With -D, the time at each end of the run that is not counted [default: a quarter]",
        |line, value| set(&mut line.margin, value.integer(0..=MAX_INT)?)),
    option((' ', "run_infinitely", ""), "Print a row every -D seconds [default: 5] until stopped",
        |line, _| set(&mut line.is_endless, true)).only_for(BANDWIDTH),
    option(('b', "bidirectional", ""), "Send both ways at once, and report the sum",
        |line, _| set(&mut line.is_bidirectional, true)).only_for(BANDWIDTH),
    option((' ', "reversed", ""), "The end that listens sends",
        |line, _| set(&mut line.is_reversed, true)),
    option(('c', "connection", "RC|UD|XRC"), "The transport [default: RC]",
        |line, value| set(&mut line.transport, value.one_of(&[("RC", Transport::Rc), ("UD", Transport::Ud), ("XRC", Transport::Xrc)])?)),
    option(('A', "atomic_type", "TYPE"), "FETCH_AND_ADD or CMP_AND_SWAP [default: FETCH_AND_ADD]",
        |line, value| set(&mut line.op, value.one_of(&[("FETCH_AND_ADD", Op::FetchAdd), ("CMP_AND_SWAP", Op::CmpSwap)])?)).only_for(ATOMICS),
    option((' ', "write_with_imm", ""), "Write with immediate data",
        |line, _| set(&mut line.op, Op::WriteImm)).only_for(WRITES),
    option((' ', "send_with_imm", ""), "Send with immediate data",
        |line, _| set(&mut line.op, Op::SendImm)).only_for(SENDS),
    option(('q', "qp", "N"), "QPs, in a bandwidth test [default: 1]",
        |line, value| set(&mut line.qps, value.integer(1..=16_384u32)?)),
    option(('t', "tx-depth", "N"), "Sends in flight on a QP [default: 128, or 1 for latency]",
        |line, value| set(&mut line.tx_depth, value.integer(1..=15_000u32)?)),
    option(('r', "rx-depth", "N"), "Receives kept posted [default: 512]",
        |line, value| set(&mut line.rx_depth, value.integer(1..=16_384u32)?)),
    option(('l', "post_list", "N"), "Sends in one post call [default: 1]",
        |line, value| set(&mut line.post_list, value.integer(1..=MAX_POST_LIST)?)),
    option(('Q', "cq-mod", "N"), "Ask for a completion on one send in N [default: 100, or 1 above 8192 bytes]",
        |line, value| set(&mut line.cq_moderation, value.integer(1..=1024u32)?)),
    option((' ', "cqe_poll", "N"), "The most completions in one poll [default: 16]",
        |line, value| set(&mut line.poll_batch, value.integer(1..=256u32)?)),
    option(('I', "inline_size", "BYTES"), "Send messages up to this size inline [default: 0, or for latency up to 236]",
        |line, value| set(&mut line.inline, value.integer(0..=DeviceCaps::MAX_INLINE)?)).only_for(PUSHES),
    option(('o', "outs", "N"), "Reads or atomics outstanding on a QP [default: the most that both devices allow]",
        |line, value| {
            let asked = value.integer(i64::MIN..=i64::MAX)?;
            set(&mut line.outstanding_reads, (asked > 0).then(|| u8::try_from(asked).unwrap_or(u8::MAX)))
        }).only_for(FETCHES),
    option((' ', "use_old_post_send", ""), "Post with ibv_post_send, even where the device has ibv_wr_*",
        |line, _| set(&mut line.uses_post_send, true)),
    option((' ', "use-srq", ""), "Receive through a shared receive queue",
        |line, _| set(&mut line.uses_srq, true)).only_for(SENDS),
    option(('e', "events", ""), "Sleep on a completion channel instead of polling",
        |line, _| set(&mut line.uses_events, true)),
    option(('X', "vector", "N"), "With -e, the completion vector [default: 0]",
        |line, value| set(&mut line.comp_vector, value.integer(0..=2048u32)?)),
    option((' ', "perform_warm_up", ""), "First send a queue's worth of writes, reads or atomics that are not counted",
        |line, _| set(&mut line.warms_up, true)),
    option((' ', "rate_limit", "RATE"), "Pace the sends to this rate",
        |line, value| set(&mut line.rate_limit, value.real()?)),
    option((' ', "rate_units", "M|g|p"), "The rate's unit: MiB, Gb or messages a second [default: g]",
        |line, value| set(&mut line.rate_unit, value.one_of(&[("M", RateUnit::Mebibytes), ("g", RateUnit::Gigabits), ("p", RateUnit::Messages)])?)),
    option((' ', "rate_limit_type", "SW|HW"), "SW: the rate is for all QPs together. HW: for each. The CPU paces both [default: HW]",
        |line, value| set(&mut line.rate_limiter, value.one_of(&[("SW", RateLimiter::Software), ("HW", RateLimiter::Hardware)])?)),
    option((' ', "burst_size", "N"), "With a rate, messages that are sent together [default: -t with SW, 1 with HW]",
        |line, value| set(&mut line.burst, value.integer(0..=MAX_INT)?)),

    option(('R', "rdma_cm", ""), "Connect with rdma_cm; the address then decides the device and the path",
        |line, _| set(&mut line.has_cm_qps, true)),
    option(('z', "comm_rdma_cm", ""), "Reach the server with rdma_cm instead of TCP",
        |line, _| set(&mut line.has_cm_exchange, true)).or("com_rdma_cm"),
    option(('x', "gid-index", "N"), "This end's GID [default: none on InfiniBand, the best on RoCE]",
        |line, value| set(&mut line.gid_index, value.integer(0..=u8::MAX)?)),
    option(('m', "mtu", "BYTES"), "The path's MTU [default: the smaller of the two ports']",
        |line, value| set(&mut line.mtu, value.integer(0..=MAX_INT)?)),
    option(('S', "sl", "N"), "The service level [default: 0]",
        |line, value| set(&mut line.sl, value.integer(0..=15u8)?)),
    option(('u', "qp-timeout", "N"), "Retransmit after 4.096 us times 2 to the N [default: 14]",
        |line, value| set(&mut line.ack_timeout, value.integer(0..=31u8)?)),
    option(('T', "tos", "N"), "With -R, the type of service",
        |line, value| set(&mut line.tos, value.integer(0..=u8::MAX)?)),
    option((' ', "tclass", "N"), "Without -R, the GRH's traffic class [default: 0]",
        |line, value| set(&mut line.traffic_class, value.integer(0..=u8::MAX)?)),
    option((' ', "flow_label", "N"), "The GRH's flow label", set_flow_label),
    option((' ', "pkey_index", "N"), "The partition, by its place in the port's table [default: 0]",
        |line, value| set(&mut line.pkey_index, value.integer(0..=u16::MAX)?)),
    option((' ', "ipv6", ""), "Without -x, choose an IPv6 GID",
        |line, _| set(&mut line.prefers_ipv6_gid, true)),
    option((' ', "ipv6-addr", ""), "Changes nothing: the address decides the IP family", NO_EFFECT),
    option(('j', "bind_source_ip", "ADDRESS"), "The local address to connect from, or to listen on",
        |line, value| set(&mut line.bind, value.text.to_owned())).or("source_ip"),

    option((' ', "use_hugepages", ""), "Keep this end's buffers in huge pages",
        |line, _| set(&mut line.uses_huge_pages, true)),
    option((' ', "use_cuda", "N"), "Keep this end's buffers in this NVIDIA GPU",
        |line, value| set_gpu(line, Memory::Cuda(value.integer(0..=u16::MAX)?))),
    option((' ', "use_cuda_bus_id", "ADDRESS"), "The same, with the GPU's PCI address",
        |line, value| set_gpu(line, Memory::Cuda(0)).and(set(&mut line.cuda_bus_id, value.text.to_owned()))),
    option((' ', "use_cuda_dmabuf", ""), "Register them with dma-buf, which is tried first in any case",
        |line, _| set(&mut line.wants_dmabuf, true)),
    option((' ', "use_rocm", "N"), "Keep this end's buffers in this AMD GPU",
        |line, value| set_gpu(line, Memory::Rocm(value.integer(0..=u16::MAX)?))),
    option((' ', "use_rocm_dmabuf", ""), "As --use_cuda_dmabuf",
        |line, _| set(&mut line.wants_dmabuf, true)),
    option((' ', "mr_per_qp", ""), "Give each QP an MR of its own",
        |line, _| set(&mut line.has_mr_per_qp, true)),
    option((' ', "disable_pcie_relaxed", ""), "Register the buffers without PCIe relaxed ordering",
        |line, _| set(&mut line.is_strictly_ordered, true)),
    option((' ', "pin_cores", "LIST"), "The cores on which to poll [default: a free one near the NIC]",
        |line, value| set(&mut line.cpus, parse_cpu_list(value.text).map_err(|remedy| value.invalid(remedy))?)),

    option((' ', "report_gbits", ""), "Report Gb/sec instead of MiB/sec",
        |line, _| set(&mut line.reports_gigabits, true)),
    option((' ', "report-both", ""), "With -b, also report each direction",
        |line, _| set(&mut line.reports_both, true)),
    option(('N', "noPeak", ""), "Report the peak as 0",
        |line, _| set(&mut line.omits_peak, true)).only_for(BANDWIDTH),
    option(('H', "report-histogram", ""), "List the samples from fastest to slowest",
        |line, _| set(&mut line.lists_sorted, true)).or("report-histogrm").only_for(LATENCY),
    option(('U', "report-unsorted", ""), "List the samples in the order of sending",
        |line, _| set(&mut line.lists_unsorted, true)).only_for(LATENCY),
    option((' ', "cpu_util", ""), "With -D, add a column for the load on this host's cores",
        |line, _| set(&mut line.wants_cpu_load, true)),
    option((' ', "output", "FIGURE"), "Print only this average: bandwidth, message_rate or latency",
        |line, value| set(&mut line.only_figure, value.one_of(&[("bandwidth", OnlyFigure::Bandwidth), ("message_rate", OnlyFigure::MessageRate), ("latency", OnlyFigure::Latency)])?)),
    option((' ', "out_json", ""), "Save the banner and the last row as JSON",
        |line, _| set(&mut line.saves_json, true)),
    option((' ', "out_json_file", "FILE"), "Where --out_json saves them [default: perftest_out.json]",
        |line, value| set(&mut line.json_path, value.text)),
    option(('w', "limit_bw", "RATE"), "Exit with status 1 if the average bandwidth is below this",
        |line, value| set(&mut line.min_bandwidth, value.real()?)),
    option(('y', "limit_msgrate", "MPPS"), "Exit with status 1 if the message rate is below this",
        |line, value| set(&mut line.min_message_rate, value.real()?)),

    option(('F', "CPU-freq", ""), "Changes nothing: the clock does not depend on the CPU's frequency", NO_EFFECT),
    option((' ', "dont_xchg_versions", ""), "Changes nothing: both ends are cqtrace", NO_EFFECT),
    option((' ', "disable_dynamic_polling", ""), "Changes nothing: the size of a poll is fixed", NO_EFFECT),
    option((' ', "no_enhanced_reorder", ""), "Changes nothing: it is never turned on", NO_EFFECT),
    option((' ', "no_lock", ""), "Changes nothing: a thread domain is used wherever the device has them", NO_EFFECT),
    option((' ', "retry_count", "7"), "Only the default is taken", |_, value| value.only(7)),
    option((' ', "recv_post_list", "1"), "Only the default is taken", |_, value| value.only(1)),
    option((' ', "latency_gap", "0"), "Only the default is taken", |_, value| value.only(0)),
    option((' ', "wait_destroy", "0"), "Only the default is taken", |_, value| value.only(0)),
    option((' ', "cuda_mem_type", "0"), "Only the default is taken", |_, value| value.only(0)),
    option(('h', "help", ""), "Print this help", |line, _| set(&mut line.inquiry, Inquiry::Help)),
    option(('V', "version", ""), "Print the release of perftest whose output is followed",
        |line, _| set(&mut line.inquiry, Inquiry::Version)),
];
