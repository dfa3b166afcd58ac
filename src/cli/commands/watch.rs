//! `cqtrace watch`.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueHint};

use crate::cli::host::ClientArgs;
use crate::cli::intervals::IntervalArgs;
use crate::cli::workload::WorkloadArgs;
use crate::error::Result;
use crate::os::{Interrupt, spawn, wait_for_input};
use crate::output::MetricsFile;
use crate::output::export::ExportPaths;
use crate::plan::{Datapath, MAX_DURATION, Pattern, Request, Wait};
use crate::units::parse_size;
use crate::watch::{KeepFolder, Watch, WatchMetrics};

const EXAMPLES: &str = "\
Without --pattern it is a ping-pong of 100 messages a second, in which both ends sleep between messages.
With --pattern, the workload's flags are as in `run`.

Examples:
  cqtrace watch node1 --keep incidents                Keep a trace of each incident
  cqtrace watch node1 --prometheus cqtrace.prom       For node_exporter's textfile collector
  cqtrace watch node1 --pattern stream -S 64k --rate 10k --keep incidents";

const DEFAULT_RATE: f64 = 100.0;
const DEFAULT_INTERVAL: Duration = Duration::from_secs(10);

/// `run`'s workload, with a watch's defaults.
#[derive(Debug)]
struct WatchedWorkload {
    request: Request,
    stop_after: Option<Duration>,
}

impl Args for WatchedWorkload {
    fn augment_args(command: Command) -> Command {
        let hiding_default = |help| move |flag: clap::Arg| flag.help(help).hide_default_value(true);
        WorkloadArgs::augment_args(command)
            .mut_arg("count", |flag| flag.hide(true))
            .mut_arg("duration", |flag| {
                flag.help("Stop after this long [default: never]")
            })
            .mut_arg(
                "pattern",
                hiding_default("Who sends when [default: a light ping-pong]"),
            )
            .mut_arg(
                "wait",
                hiding_default(
                    "How to wait for completions [default: event, or with --pattern poll]",
                ),
            )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for WatchedWorkload {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given = |flag| matches.value_source(flag) == Some(ValueSource::CommandLine);
        let mut request = WorkloadArgs::from_arg_matches(matches)?.request();
        let plan = &mut request.plan;
        if !is_given("pattern") {
            plan.pattern = Pattern::Pingpong;
            plan.rate = plan.rate.or(Some(DEFAULT_RATE));
            if !is_given("wait") && plan.datapath == Datapath::Verbs && !plan.polls_memory() {
                plan.wait = Wait::Event;
            }
        }
        let stop_after = plan.duration();
        plan.watch = true;
        // A count is left in the plan, which then refuses it.
        if !is_given("count") {
            (plan.count, plan.duration_ns) = (None, Some(MAX_DURATION.as_nanos() as u64));
        }
        Ok(Self {
            request,
            stop_after,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|workload| *self = workload)
    }
}

#[derive(Args, Debug)]
#[command(
    after_help = EXAMPLES,
    mut_arg("interval", |flag| flag.help("Print throughput, latency and loss this often [default: 10s]")),
)]
pub struct WatchArgs {
    /// Save the messages around each incident and outage here, as traces that `report` opens
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Output")]
    keep: Option<PathBuf>,

    /// The most that the kept traces take; the mildest go first
    #[arg(long, default_value = "1G", value_name = "BYTES", value_parser = parse_size, requires = "keep", help_heading = "Output")]
    keep_size: u64,

    /// Keep this file up to date for node_exporter's textfile collector
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Output")]
    prometheus: Option<PathBuf>,

    #[command(flatten)]
    intervals: IntervalArgs,
    #[command(flatten)]
    workload: WatchedWorkload,
    #[command(flatten)]
    client: ClientArgs,
}

/// Raises `interrupt` after `time`.
fn stop_after(time: Duration, interrupt: Interrupt) -> Result<()> {
    let started = Instant::now();
    let wait = move || {
        while let Some(left) = time.checked_sub(started.elapsed())
            && !interrupt.is_raised()
            && wait_for_input([interrupt.as_fd()], left).is_ok()
        {}
        interrupt.raise();
    };
    spawn("timer", wait).map(drop)
}

impl WatchArgs {
    pub fn run(self) -> Result<()> {
        let request = self.workload.request;
        request.fit(&[])?;
        let client = (self.client).client(request.plan.connect, Interrupt::from_signals()?)?;
        ExportPaths::default().check_distinct(&[
            ("--intervals", self.intervals.intervals.as_deref()),
            ("--prometheus", self.prometheus.as_deref()),
        ])?;
        let server = self.client.server_name();
        let metrics = (self.prometheus.as_deref()).map(|path| MetricsFile::create(path, server));
        let metrics = metrics.transpose()?;
        let stdout_is_taken = metrics.as_ref().is_some_and(MetricsFile::is_stdout);
        let folder = (self.keep.as_deref()).map(|path| KeepFolder::open(path, self.keep_size));
        let watch = Watch {
            interval: self.intervals.interval.unwrap_or(DEFAULT_INTERVAL),
            folder: folder.transpose()?,
            metrics: WatchMetrics::new(metrics),
            writer: self.intervals.writer(&request.plan, stdout_is_taken)?,
            client,
            request,
        };
        if let Some(time) = self.workload.stop_after {
            stop_after(time, watch.client.interrupt.clone())?;
        }
        watch.run()
    }
}
