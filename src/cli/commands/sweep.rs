//! `cqtrace sweep`.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use crate::cli::export::parse_each;
use crate::cli::host::ClientArgs;
use crate::cli::lists::{WorkloadLists, requests};
use crate::error::Result;
use crate::os::Interrupt;
use crate::output::print;
use crate::plan::Connect;
use crate::sweep::{Grid, Sweep, dry_run_text};

const EXAMPLES: &str = "\
A LIST is values and ranges with commas between. A range doubles (64..1M), multiplies (1k..1M:x10) or adds
(0..100:+25). Every combination is run, up to 10000 runs. After a kill, the same command finishes the rest.

Examples:
  cqtrace sweep node1 -S 64..1M -c 1,4,16 --repeat 3 --out sizes
  cqtrace sweep node1 --rate 10k..1M --duration 2s --out load      Latency against load
  cqtrace sweep node1 --transport rc,ud --srq=off,on --dry-run     List the points";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct SweepArgs {
    /// The folder for summary.csv, report.html and each run's JSON
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, required_unless_present = "dry_run", help_heading = "Sweep")]
    out: Option<PathBuf>,

    /// Go through all the points this many times
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Sweep")]
    repeat: u32,

    /// List the points, and run nothing
    #[arg(long, help_heading = "Sweep")]
    dry_run: bool,

    /// Keep each run's CSV too
    #[arg(long, help_heading = "Sweep")]
    traces: bool,

    /// Also run again what DIR has as failed or unsupported
    #[arg(long, help_heading = "Sweep")]
    retry_failed: bool,

    /// Exit with status 3 unless this holds in every run, as in 'p99<20us'; can be repeated
    #[arg(long, value_name = "EXPR", help_heading = "Sweep")]
    require: Vec<String>,

    #[command(flatten)]
    workload: WorkloadLists,
    #[command(flatten)]
    client: ClientArgs,
}

impl SweepArgs {
    pub fn run(self) -> Result<()> {
        let thresholds = parse_each(&self.require)?;
        let grid = Grid {
            parameters: self.workload.0,
            repeats: self.repeat as usize,
        };
        grid.check()?;
        let requests = requests(&grid)?;
        if requests.iter().all(|request| request.fit(&[]).is_err()) {
            requests[0]
                .fit(&[])
                .map_err(|error| error.within("every point of the sweep is invalid"))?;
        }
        let Some(folder) = self.out.filter(|_| !self.dry_run) else {
            return print(&dry_run_text(&grid, &requests));
        };
        // If any point uses rdma_cm, the flags must suit that.
        let connect = requests.iter().map(|request| request.plan.connect).min();
        let client = self
            .client
            .client(connect.unwrap_or(Connect::Cm), Interrupt::from_signals()?)?;
        Sweep {
            grid,
            requests,
            client,
            thresholds,
            traces: self.traces,
            retry_failed: self.retry_failed,
        }
        .run(&folder)
    }
}
