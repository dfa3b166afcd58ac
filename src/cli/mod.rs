//! The command line. `commands/` has a file for each command, and the files beside it hold the
//! flags and parsing that the commands share.

mod arguments;
mod commands;
mod export;
mod folder;
mod hints;
mod host;
mod intervals;
mod link;
mod lists;
mod selection;
mod short_help;
mod workload;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::commands::{
    check, compare, completions, devices, mesh, perftest, report, run, serve, sweep, ucmatose,
    udaddy, watch,
};
use crate::compat::perftest::Program;
use crate::error::Result;
use crate::os::{os_failure, raise_soft_limits};
use crate::output::print_error;

const EXAMPLES: &str = "\
Examples:
  cqtrace devices                                     What this host's devices can do
  cqtrace serve                                       On one host
  cqtrace check node1                                 On another: is the link to node1 healthy?
  cqtrace run node1 -c 4 -C 10k -S 4k --csv t.csv     Time every message to node1 and back
  cqtrace watch node1 --keep incidents                Run for days, and keep a trace of each incident
  cqtrace run --loopback -C 5 --print                 Both ends here, a line for each message
  cqtrace report t.csv --html t.html                  Chart a saved trace";

/// Times every RDMA message: when it was posted, completed and polled, on both hosts
#[derive(Parser)]
#[command(name = "cqtrace", version, max_term_width = 110, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Wait for clients, and run whatever workload each asks for
    Serve(serve::ServeArgs),
    /// Say whether the link to a server is healthy, and if not, why
    Check(Box<check::CheckArgs>),
    /// Send messages to a server, and time each one at both ends
    Run(Box<run::RunArgs>),
    /// Keep measuring a link until stopped, and keep a trace of each incident
    Watch(Box<watch::WatchArgs>),
    /// Run every combination of lists of workload flags, and chart the results
    Sweep(Box<sweep::SweepArgs>),
    /// Measure every pair of hosts that srun or mpirun starts this on, and name the bad ones
    Mesh(Box<mesh::MeshArgs>),
    /// Summarise, chart or check a saved trace; needs no RDMA
    Report(report::ReportArgs),
    /// Show what changed between two runs, sweeps or meshes; needs no RDMA
    Compare(compare::CompareArgs),
    /// Show what each device can do, and any set-up problems
    Devices(devices::DevicesArgs),
    /// Be either end of rdma-core's ucmatose, and trace it
    Ucmatose(Box<ucmatose::UcmatoseArgs>),
    /// Be either end of rdma-core's udaddy, and trace it
    Udaddy(Box<udaddy::UdaddyArgs>),
    /// Print a shell's completions for cqtrace
    Completions(completions::CompletionsArgs),
    /// Write a man page for each command
    #[command(hide = true)]
    ManPages(completions::ManPagesArgs),
}

/// [`Cli`] and perftest's programs, which parse their own options.
fn all_commands() -> clap::Command {
    Cli::command().subcommands(Program::all().map(perftest::command))
}

/// The whole program. This is the only place that turns an error into an exit status.
pub fn main() -> ExitCode {
    let Err(error) = run() else {
        return ExitCode::SUCCESS;
    };
    if !error.is_shown() {
        print_error(&error);
    }
    ExitCode::from(error.exit_status())
}

fn run() -> Result<()> {
    // With SIGXFSZ handled, a write past `ulimit -f` returns an error, instead of killing the
    // process without a message.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default())
        .map_err(|error| os_failure("handle signals", &error))?;
    raise_soft_limits();
    let words = arguments::words();
    if let Some(program) = words.get(1).and_then(|word| Program::named(word.to_str()?)) {
        return perftest::run(program, &words[2..]);
    }
    match arguments::parse::<Cli>(short_help::shortened(all_commands()), &words)?.command {
        Command::Serve(args) => args.run(),
        Command::Check(args) => args.run(),
        Command::Run(args) => args.run(),
        Command::Watch(args) => args.run(),
        Command::Sweep(args) => args.run(),
        Command::Mesh(args) => args.run(),
        Command::Report(args) => args.run(),
        Command::Compare(args) => args.run(),
        Command::Devices(args) => args.run(),
        Command::Ucmatose(args) => args.run(),
        Command::Udaddy(args) => args.run(),
        Command::Completions(args) => args.run(all_commands()),
        Command::ManPages(args) => args.run(all_commands()),
    }
}
