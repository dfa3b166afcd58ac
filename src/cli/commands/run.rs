//! `cqtrace run`.

use std::time::Duration;

use clap::Args;

use crate::cli::export::ExportArgs;
use crate::cli::host::ClientArgs;
use crate::cli::intervals::IntervalArgs;
use crate::cli::workload::WorkloadArgs;
use crate::error::Result;
use crate::intervals::{IntervalMeter, MeterSpan};
use crate::os::Interrupt;
use crate::output::{ProgressDisplay, print_error};
use crate::peer::{LiveCount, Observer};
use crate::plan::Plan;
use crate::report::{Outputs, finalise_run};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
Examples:
  cqtrace run node1 -c 4 -C 10k -S 4k --csv t.csv     Trace 4 connections, both ways
  cqtrace run node1 --pattern pingpong                Idle latency
  cqtrace run node1 --rate 100k --duration 10s        Latency at a set load
  cqtrace run node1 --duration 1m --interval 1s       A line each second, as it goes
  cqtrace run node1 --connect tcp -d mlx5_0           Without rdma_cm, to `serve --tcp`
  cqtrace run --loopback -C 5 --print                 Both ends here, a line for each message";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct RunArgs {
    #[command(flatten)]
    workload: WorkloadArgs,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    intervals: IntervalArgs,
}

impl Observer for ProgressDisplay {
    fn progress(&mut self, phase: &str, done: u64, total: Option<u64>) {
        self.update(phase, done, total);
    }
}

/// The intervals' lines take the place of a progress bar.
impl Observer for IntervalMeter {
    fn has_intervals(&self) -> bool {
        true
    }

    fn follow(&mut self, count: LiveCount) {
        IntervalMeter::follow(self, count);
    }
}

impl RunArgs {
    /// Returns `None` unless intervals are asked for.
    fn start_meter(&self, plan: &Plan, outputs: &mut Outputs) -> Result<Option<IntervalMeter>> {
        let file = self.intervals.intervals.as_deref();
        let Some(length) = self.intervals.interval.or(file.map(|_| DEFAULT_INTERVAL)) else {
            return Ok(None);
        };
        plan.check_followed("--interval")?;
        self.export.paths.check_distinct(&[("--intervals", file)])?;
        let writer = self
            .intervals
            .writer(plan, outputs.exports.takes_stdout())?;
        if writer.leaves_stdout() {
            outputs.exports.leave_stdout();
        }
        IntervalMeter::start(length, MeterSpan::OneRun, writer).map(Some)
    }

    pub fn run(self) -> Result<()> {
        let request = self.workload.request();
        request.fit(&[])?;
        let connect = request.plan.connect;
        let client = self
            .client
            .client_for_one_run(connect, Interrupt::from_signals()?)?;
        let mut outputs = self.export.open()?;
        let (mut trace, intervals) = match self.start_meter(&request.plan, &mut outputs)? {
            Some(mut meter) => {
                let trace = client.run(&request, &mut meter)?;
                let written = meter.finish(Some(&trace.info));
                (trace, written)
            }
            None => (client.run(&request, &mut ProgressDisplay::new())?, Ok(())),
        };
        let end = trace.info.client.as_ref();
        let warning = end.and_then(|end| {
            self.client
                .slower_port_warning(&end.device, end.port, connect)
        });
        trace.info.warnings.extend(warning);
        let intervals = intervals.inspect_err(print_error);
        finalise_run(&trace, outputs).and(intervals.map_err(|error| error.already_shown()))
    }
}
