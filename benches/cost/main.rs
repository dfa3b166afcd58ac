//! Measures cqtrace's own cost beside perftest's. `scripts/bench` starts it, and docs/performance.md has the method.

mod callgrind;
mod environment;
mod figure;
mod lab;
mod long_runs;
mod loop_cost;
mod process;
mod report;
mod speed;
mod time_profile;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::environment::Environment;
use crate::report::Report;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
struct Args {
    /// The folder with release builds of cqtrace and the emulator
    #[arg(long, required = true)]
    programs: PathBuf,
    /// Where the results go [default: a temporary folder]
    #[arg(long)]
    out: Option<PathBuf>,
    /// One round of short runs, without the lab: shows only that every figure can be produced
    #[arg(long)]
    quick: bool,
    /// Only what the loops do for each message, which is counted and not timed
    #[arg(long)]
    loops: bool,
    /// Measures Soft-RoCE and prints the samples; the benchmark starts itself so inside the lab
    #[arg(long, hide = true)]
    inside_lab: bool,
    /// Cargo adds this
    #[arg(long, hide = true)]
    bench: bool,
}

/// How many rounds are run, and how many messages each kind of run has.
pub struct Scale {
    /// Runs that are compared with each other get `compared_rounds`, and the slower ones get `rounds`.
    compared_rounds: usize,
    rounds: usize,
    round_trips: u64,
    /// Each pair is a short run and a long one.
    in_memory: [u64; 2],
    exported: [u64; 2],
    spooled: [u64; 2],
    under_callgrind: [u64; 2],
}

const FULL: Scale = Scale {
    compared_rounds: 15,
    rounds: 5,
    round_trips: 500_000,
    in_memory: [5_000_000, 20_000_000],
    exported: [1_500_000, 6_000_000],
    spooled: [40_000_000, 400_000_000],
    under_callgrind: [200_000, 2_200_000],
};

const QUICK: Scale = Scale {
    compared_rounds: 1,
    rounds: 1,
    round_trips: 1000,
    in_memory: [128_000, 512_000],
    exported: [25_000, 100_000],
    // Just too many messages for the sender to record in memory, so it spools.
    spooled: [21_000_000, 22_000_000],
    under_callgrind: [16_000, 64_000],
};

fn measure(args: &Args) -> Result<()> {
    let programs = args.programs.canonicalize()?;
    if args.inside_lab {
        return lab::measure_inside(&Environment::in_lab(&programs)?);
    }
    let environment = Environment::emulated(&programs)?;
    let scale = if args.quick { &QUICK } else { &FULL };
    let mut report = Report::new(&programs)?;
    loop_cost::measure(&environment, scale, &mut report)?;
    if !args.loops {
        speed::measure(&environment, scale, &mut report)?;
        time_profile::measure(&environment, scale, &mut report)?;
        long_runs::measure(&environment, scale, &mut report)?;
    }
    if !args.loops && !args.quick {
        lab::measure(&programs, &mut report)?;
    }
    report.save(args.out.as_deref().unwrap_or(environment.scratch()))
}

fn main() -> ExitCode {
    // `cargo test --all-targets` and a bare `cargo bench` start this too.
    if !std::env::args().any(|arg| arg == "--programs") {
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
