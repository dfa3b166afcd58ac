//! The flags for live intervals, which `run` and `watch` share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueHint};

use crate::error::Result;
use crate::intervals::IntervalWriter;
use crate::output::LineFile;
use crate::plan::Plan;
use crate::units::parse_duration;

fn interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
    Some(parse_duration(text)?)
        .filter(|time| allowed.contains(time))
        .ok_or_else(|| "expected a time from 10ms to 24h".to_owned())
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct IntervalArgs {
    /// Print throughput, latency and loss this often, such as 1s
    #[arg(long, value_name = "TIME", value_parser = interval, help_heading = "Output")]
    pub interval: Option<Duration>,

    /// Write each interval as a line of JSON, as it ends; - is standard output
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Output")]
    pub intervals: Option<PathBuf>,
}

impl IntervalArgs {
    /// A watch adds to its file, since it is started again after a reboot. A run replaces it.
    pub fn writer(&self, plan: &Plan, stdout_is_taken: bool) -> Result<IntervalWriter> {
        let file = (self.intervals.as_deref()).map(|path| LineFile::open(path, plan.watch));
        IntervalWriter::new(plan, file.transpose()?, stdout_is_taken)
    }
}
