//! Measures cqtrace's own cost beside perftest's and DuckDB's. `scripts/bench` starts it, and docs/performance.md has the
//! method.

mod after_run;
mod callgrind;
mod environment;
mod evidence;
mod figure;
mod instructions;
mod loop_gate;
mod pingpong;
mod process;
mod rates;
mod report;
mod run;
mod threads;
mod time_profile;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

use crate::environment::{DATAPATHS, Environment};
use crate::report::Report;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Writes,
    Sends,
    Pingpong,
    Gate,
    Instructions,
    Evidence,
    AfterRun,
    Profile,
}

#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Args {
    /// A release build of cqtrace
    #[arg(long)]
    cqtrace: PathBuf,
    /// A Python that has DuckDB
    #[arg(long)]
    python: PathBuf,
    /// Where the results go [default: they are only printed]
    #[arg(long)]
    out: Option<PathBuf>,
    /// One round of short runs, which decides only what the loops must not do
    #[arg(long)]
    quick: bool,
    /// Takes only these parts, and prints their profiles
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Cargo adds this
    #[arg(long, hide = true)]
    bench: bool,
}

/// How many rounds are run, and how long each kind of run is.
pub struct Scale {
    /// Writes and ping-pong get `rate_rounds`, and the slower figures get `rounds`.
    rate_rounds: usize,
    rounds: usize,
    /// Counts of messages are multiples of 1,024 connections' post lists of 16.
    writes: u64,
    sends: u64,
    round_trips: u64,
    gated: u64,
    /// A short run and a long one.
    under_callgrind: [u64; 2],
    profiled_post_lists: &'static [u32],
    profiled_datapaths: &'static [&'static str],
    profiles_many_connections: bool,
    evidence_seconds: f64,
    rows: u64,
    /// These two are each compared with ten times as much.
    few_rows: u64,
    spooled_seconds: f64,
}

const FULL: Scale = Scale {
    rate_rounds: 61,
    rounds: 11,
    writes: 4 << 20,
    sends: 2 << 20,
    round_trips: 3000,
    gated: 12 << 20,
    under_callgrind: [1 << 17, 1 << 18],
    profiled_post_lists: &[1, 16],
    profiled_datapaths: &DATAPATHS,
    profiles_many_connections: true,
    evidence_seconds: 1.0,
    rows: 10_000_000,
    few_rows: 1_000_000,
    spooled_seconds: 0.3,
};

const QUICK: Scale = Scale {
    rate_rounds: 1,
    rounds: 1,
    writes: 1 << 17,
    sends: 1 << 14,
    round_trips: 1000,
    gated: 4 << 20,
    under_callgrind: [1 << 13, 1 << 15],
    profiled_post_lists: &[1],
    profiled_datapaths: &["verbs"],
    profiles_many_connections: false,
    evidence_seconds: 0.3,
    rows: 50_000,
    few_rows: 5000,
    spooled_seconds: 0.03,
};

fn measure(args: &Args) -> Result<()> {
    let environment = &Environment::new(&args.cqtrace)?;
    let scale = if args.quick { &QUICK } else { &FULL };
    // Not canonical, which would follow the link out of its virtual environment.
    let python = &std::path::absolute(&args.python)?;
    let mut report = Report::new(&args.cqtrace, python)?;
    for part in Part::value_variants() {
        let report = &mut report;
        match part {
            _ if !args.only.is_empty() && !args.only.contains(part) => {}
            Part::Writes => rates::measure_writes(environment, scale, report)?,
            Part::Sends => rates::measure_sends(environment, scale, report)?,
            Part::Pingpong => pingpong::measure(environment, scale, report)?,
            Part::Gate => loop_gate::measure(environment, scale, report)?,
            Part::Instructions => instructions::measure(environment, scale, report)?,
            Part::Evidence => evidence::measure(environment, scale, report)?,
            Part::AfterRun => after_run::measure(environment, scale, python, report)?,
            Part::Profile => time_profile::measure(environment, scale, report)?,
        }
    }
    if !args.only.is_empty() {
        print!("\n{}", report.profiles());
    }
    report.save(args.out.as_deref().unwrap_or(environment.scratch()))?;
    report.check_gates()
}

fn main() -> ExitCode {
    // `cargo test --all-targets` and a bare `cargo bench` start this too.
    if !std::env::args().any(|arg| arg == "--cqtrace") {
        eprintln!("run scripts/bench, which builds what this measures");
        return ExitCode::SUCCESS;
    }
    match measure(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
