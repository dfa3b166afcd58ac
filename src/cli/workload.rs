//! The flags that make a plan, for `run`, `watch`, `sweep` and `mesh`.

use std::time::Duration;

use clap::Args;

use super::link::LinkArgs;
use crate::plan::{
    ATOMIC_BYTES, Arrivals, CqSharing, Op, Pattern, Plan, Request, Timestamps, Transport, Wait,
    WcField,
};
use crate::units::{parse_count, parse_duration, parse_rate, parse_size};

const DEFAULT_COUNT: u64 = 1000;

fn narrow<T: TryFrom<u64>>(number: u64) -> Result<T, String> {
    number
        .try_into()
        .map_err(|_| "that is far too large".to_owned())
}

pub(super) fn size(text: &str) -> Result<u32, String> {
    parse_size(text).and_then(narrow)
}

/// Queue depths and the like, where `4k` means 4096.
fn amount(text: &str) -> Result<u32, String> {
    parse_size(text)
        .map_err(|_| "expected a whole number, such as 16 or 4k".to_owned())
        .and_then(narrow)
}

/// One field, or all of them.
#[derive(Clone, Debug)]
struct FieldChoice(Vec<WcField>);

fn fields(text: &str) -> Result<FieldChoice, String> {
    let name = text.trim().replace('_', "-");
    let chosen: Vec<WcField> = WcField::ALL
        .iter()
        .copied()
        .filter(|field| name == "all" || name == field.name())
        .collect();
    if chosen.is_empty() {
        return Err(format!(
            "expected all, or some of {}",
            WcField::ALL
                .iter()
                .map(|field| field.name())
                .collect::<Vec<_>>()
                .join(", ")
        ));
    }
    Ok(FieldChoice(chosen))
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct WorkloadArgs {
    /// Connections to open
    #[arg(short = 'c', long, default_value = "1", value_name = "N", value_parser = amount, help_heading = "Workload")]
    connections: u32,

    /// Messages for each connection and sending side; 1k is 1000, and 0 only connects [default:
    /// 1000]
    #[arg(short = 'C', long, value_name = "N", value_parser = parse_count, help_heading = "Workload")]
    count: Option<u64>,

    /// Bytes in a message; 4k is 4096 [default: 100, or 8 for atomics]
    #[arg(short = 'S', long, value_name = "BYTES", value_parser = size, help_heading = "Workload")]
    size: Option<u32>,

    /// Send for this long instead of a count, such as 10s
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "count", help_heading = "Workload")]
    duration: Option<Duration>,

    /// Messages to send first, unpaced and unrecorded
    #[arg(long, default_value = "0", value_name = "N", value_parser = parse_count, help_heading = "Workload")]
    warmup: u64,

    /// Who sends when
    #[arg(long, default_value = "exchange", help_heading = "Workload")]
    pattern: Pattern,

    /// The kind of queue pair
    #[arg(
        long,
        default_value = "rc",
        ignore_case = true,
        help_heading = "Workload"
    )]
    transport: Transport,

    /// The operation
    #[arg(long, default_value = "send", help_heading = "Workload")]
    op: Op,

    /// Messages a second on each connection, sent on a schedule
    #[arg(long, value_name = "N", value_parser = parse_rate, help_heading = "Workload")]
    rate: Option<f64>,

    /// How the gaps between scheduled messages are chosen
    #[arg(
        long,
        default_value = "fixed",
        requires = "rate",
        help_heading = "Workload"
    )]
    arrivals: Arrivals,

    /// Seeds Poisson arrivals
    #[arg(long, default_value = "1", value_name = "N", help_heading = "Workload")]
    seed: u64,

    /// Check every payload
    #[arg(long, help_heading = "Workload")]
    verify: bool,

    /// Where completion times come from
    #[arg(
        long,
        default_value = "auto",
        value_name = "SOURCE",
        help_heading = "Recording"
    )]
    timestamps: Timestamps,

    /// Trust that PTP keeps both hosts' CLOCK_REALTIME in step, instead of relying on probes
    #[arg(long, help_heading = "Recording")]
    clocks_synced: bool,

    /// Keep one message in N; counts and throughput stay exact
    #[arg(long, default_value = "1", value_name = "N", value_parser = parse_count, help_heading = "Recording")]
    sample: u64,

    /// Add the completion's own fields to the CSV: all, or --wc-fields=opcode,qp-num,...
    #[arg(
        long, value_name = "FIELDS", value_parser = fields, value_delimiter = ',', num_args = 0..=1,
        default_missing_value = "all", help_heading = "Recording"
    )]
    wc_fields: Vec<FieldChoice>,

    /// Sends in flight on a connection [default: 128, or less to fit]
    #[arg(long, value_name = "N", value_parser = amount, help_heading = "Queues and polling")]
    depth: Option<u32>,

    /// Receives kept posted on a connection [default: four times the depth, or less to fit]
    #[arg(long, value_name = "N", value_parser = amount, help_heading = "Queues and polling")]
    rx_depth: Option<u32>,

    /// Send messages up to this size inline [default: what the devices grant, up to 236; 220 for writes, and 188 on UD]
    #[arg(long, value_name = "BYTES", value_parser = size, help_heading = "Queues and polling")]
    inline: Option<u32>,

    /// Sends in one post call
    #[arg(long, default_value = "1", value_name = "N", value_parser = amount, help_heading = "Queues and polling")]
    post_list: u32,

    /// Ask for a completion on one send in N, and on the last
    #[arg(long, default_value = "1", value_name = "N", value_parser = amount, help_heading = "Queues and polling")]
    signal_every: u32,

    /// The most completions in one poll
    #[arg(long, default_value = "16", value_name = "N", value_parser = amount, help_heading = "Queues and polling")]
    poll_batch: u32,

    /// Receive through one shared queue for each thread
    #[arg(long, help_heading = "Queues and polling")]
    srq: bool,

    /// With --op tagged, tags kept posted on a connection; messages that find none are unexpected
    /// [default: --rx-depth]
    #[arg(long, value_name = "N", value_parser = amount, help_heading = "Queues and polling")]
    tags: Option<u32>,

    /// Which connections share CQs
    #[arg(long, default_value = "shared", help_heading = "Queues and polling")]
    cq: CqSharing,

    /// How to wait for completions
    #[arg(long, default_value = "poll", help_heading = "Queues and polling")]
    wait: Wait,

    /// Polling threads at each end, among which the connections are spread
    #[arg(long, default_value = "1", value_name = "N", value_parser = amount, help_heading = "Queues and polling")]
    threads: u32,

    /// The interrupt vector of the CQs [default: 0]
    #[arg(long, value_name = "N", help_heading = "Queues and polling")]
    comp_vector: Option<u32>,

    #[command(flatten)]
    link: LinkArgs,
}

impl WorkloadArgs {
    /// The workload that was asked for. [`Request::fit`] checks it.
    pub fn request(&self) -> Request {
        let defaults = self.link.plan();
        let mut wc_fields: Vec<WcField> = self
            .wc_fields
            .iter()
            .flat_map(|choice| choice.0.clone())
            .collect();
        wc_fields.sort_unstable();
        wc_fields.dedup();
        let plan = Plan {
            connections: self.connections,
            count: self
                .duration
                .is_none()
                .then(|| self.count.unwrap_or(DEFAULT_COUNT)),
            duration_ns: self.duration.map(|duration| duration.as_nanos() as u64),
            warmup: self.warmup,
            size: self.size.unwrap_or(if self.op.is_atomic() {
                ATOMIC_BYTES
            } else {
                defaults.size
            }),
            pattern: self.pattern,
            transport: self.transport,
            op: self.op,
            timestamps: self.timestamps,
            clocks_synced: self.clocks_synced,
            post_list: self.post_list,
            signal_every: self.signal_every,
            poll_batch: self.poll_batch,
            srq: self.srq,
            cq: self.cq,
            wait: self.wait,
            threads: self.threads,
            comp_vector: self.comp_vector,
            rate: self.rate,
            arrivals: self.arrivals,
            seed: self.seed,
            verify: self.verify,
            sample: self.sample,
            wc_fields,
            ..defaults
        };
        Request {
            plan,
            depth: self.depth,
            rx_depth: self.rx_depth,
            inline: self.inline,
            tags: self.tags,
        }
    }
}
