//! `cqtrace ucmatose`, and the flags and code that `cqtrace udaddy` shares with it.

use std::net::IpAddr;
use std::time::Duration;

use clap::{Args, ValueHint, value_parser};

use crate::cli::export::ExportArgs;
use crate::cli::link::byte;
use crate::compat::{self, CompatPlan, POLL_BATCH, Tool};
use crate::error::{Error, ErrorKind, Result};
use crate::os::Interrupt;
use crate::output::export::{ExportPaths, aligned};
use crate::output::{log, print, print_error, print_warning};
use crate::plan::{CqSharing, Op, Plan, Timestamps, Transport};
use crate::rdma::PortSpace;
use crate::report::{Outputs, Source, finalise, finalise_run};
use crate::trace::Trace;
use crate::units::parse_duration;

const EXAMPLES: &str = "\
Either end can be rdma-core's own ucmatose. A link to cqtrace named ucmatose runs this command.

Examples:
  cqtrace ucmatose -c 4 -C 1000                          The server
  cqtrace ucmatose -s node1 -c 4 -C 1000 --csv t.csv     The client, saving its own end's messages";

/// rdma-core's tools match the start of a flag's value, and ignore case.
pub(super) fn starts_with(word: &str, start: &str) -> bool {
    word.to_ascii_lowercase().starts_with(start)
}

#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct SharedArgs {
    /// The server's address, which makes this end the client
    #[arg(short, long, value_name = "ADDRESS", value_hint = ValueHint::Hostname)]
    server: Option<String>,

    /// Use this local address
    #[arg(short, long, value_name = "ADDRESS")]
    bind: Option<String>,

    /// What addresses are: name, ip or ipv6
    #[arg(short, long, value_name = "FORMAT", default_value = "name")]
    format: String,

    /// Connections; both ends must agree
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    connections: u32,

    /// Messages each way on each connection; both ends must agree, and 0 only connects
    #[arg(short = 'C', long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(..=1 << 20))]
    count: u32,

    /// Bytes in a message; both ends must agree, and 0 only connects
    #[arg(short = 'S', long, value_name = "BYTES", default_value_t = 100)]
    size: u32,

    /// The type of service, which the client sets
    #[arg(short, long, value_name = "N", value_parser = byte)]
    tos: Option<u8>,

    /// Give up after this long without progress, or without a server
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = parse_duration)]
    timeout: Duration,

    /// Where completion times come from
    #[arg(
        long,
        default_value = "auto",
        value_name = "SOURCE",
        help_heading = "Output"
    )]
    timestamps: Timestamps,

    /// Show the summary of this end before the closing lines
    #[arg(long, help_heading = "Output")]
    summary: bool,

    #[command(flatten)]
    export: ExportArgs,
}

/// `--print`'s help in these commands.
pub(super) fn print_flag(flag: clap::Arg) -> clap::Arg {
    flag.help(
        "Print a line for each message; with NIC timestamps, those of the \
         vendor's ucmatose, in NIC ticks",
    )
}

/// `--print` as it is in `run`.
fn print_rows(trace: &Trace) -> Result<()> {
    let outputs = Outputs::files(&ExportPaths::default().with(&aligned::FORMAT, "-"))?;
    finalise(Source::of_run(&trace.info, trace), outputs).result
}

impl SharedArgs {
    pub(super) fn compat_plan(&self, tool: Tool, port: u16, port_space: PortSpace) -> CompatPlan {
        let (count, size) = if self.count == 0 || self.size == 0 {
            (0, 0)
        } else {
            (self.count, self.size)
        };
        let (transport, op) = if tool == Tool::Udaddy {
            (Transport::Ud, Op::SendImm)
        } else {
            (Transport::Rc, Op::Send)
        };
        let plan = Plan {
            connections: self.connections,
            count: Some(count.into()),
            size,
            transport,
            op,
            timestamps: self.timestamps,
            depth: count.max(1),
            rx_depth: count.max(1),
            inline: 0,
            poll_batch: POLL_BATCH,
            cq: CqSharing::PerConnection,
            tos: self.tos.filter(|_| self.server.is_some()),
            timeout_ns: self.timeout.as_nanos() as u64,
            ..Plan::default()
        };
        CompatPlan {
            tool,
            plan,
            server: self.server.clone(),
            bind: self.bind.clone(),
            port,
            port_space,
            migrate: false,
        }
    }

    fn check_addresses(&self) -> Result<()> {
        if starts_with(&self.format, "gid") {
            return Err(
                Error::usage("-f gid is not supported: cqtrace connects by IP address")
                    .help("give the address of the port's IPoIB or RoCE interface"),
            );
        }
        if starts_with(&self.format, "ip") {
            let is_number = |host: &&String| {
                host.split('%')
                    .next()
                    .is_some_and(|ip| ip.parse::<IpAddr>().is_ok())
            };
            if let Some(name) = self
                .server
                .iter()
                .chain(&self.bind)
                .find(|host| !is_number(host))
            {
                return Err(Error::usage(format!("{name} is not an IP address"))
                    .help("use -f name for a host's name"));
            }
        } else if !starts_with(&self.format, "name") {
            log("Warning: unknown address format");
        }
        Ok(())
    }

    fn prints_rows(&self) -> bool {
        self.export.paths.get(&aligned::FORMAT).is_some()
    }

    fn open_outputs(&self) -> Result<Outputs> {
        // `--print` is left out here, since its format depends on whether the NIC's timestamps
        // work.
        let mut args = self.export.clone();
        args.paths = args.paths.without(&aligned::FORMAT);
        let mut outputs = args.open()?;
        outputs.shows_summary = self.summary || args.verbose;
        if self.prints_rows() && outputs.exports.takes_stdout() {
            return Err(
                Error::usage("--print and an export would both write to standard output")
                    .help("give the export a file"),
            );
        }
        Ok(outputs)
    }

    pub(super) fn run(&self, compat_plan: &CompatPlan) -> Result<()> {
        let with_original_status = |error: Error| {
            if error.kind() == ErrorKind::Usage {
                error.of_kind(ErrorKind::Failed)
            } else {
                error
            }
        };
        let ready = compat_plan
            .plan
            .check()
            .and_then(|()| self.check_addresses())
            .and_then(|()| self.open_outputs());
        let outputs = ready.map_err(with_original_status)?;
        let interrupt = Interrupt::from_signals()?;
        let stdout_is_taken = outputs.exports.takes_stdout();
        // A failure to print is ignored, so that the peer can still finish its run.
        let mut say = |line: &str| {
            if stdout_is_taken {
                log(line)
            } else {
                drop(print(&format!("{line}\n")))
            }
        };

        let (trace, vendor_lines) = compat::run(compat_plan, &interrupt, &mut say);
        let printed = match vendor_lines {
            _ if !self.prints_rows() => Ok(()),
            Some(lines) => lines.print(&trace),
            None => print_rows(&trace),
        };
        let outcome = finalise_run(&trace, outputs)
            .and(printed)
            .map_err(with_original_status);
        if !self.summary && !self.export.paths.is_empty() {
            trace.info.warnings.iter().for_each(print_warning);
        }
        if let Err(error) = &outcome
            && !error.is_shown()
        {
            print_error(error);
        }
        say("test complete");
        say(&format!(
            "return status {}",
            outcome.as_ref().err().map_or(0, Error::exit_status)
        ));
        outcome.map_err(Error::already_shown)
    }
}

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES, args_override_self = true, mut_arg("print", print_flag))]
pub struct UcmatoseArgs {
    /// The server's port
    #[arg(short, long, value_name = "N", default_value_t = 7471, value_parser = value_parser!(u16).range(1..))]
    port: u16,

    /// The port space: tcp or ib
    #[arg(short = 'P', long, value_name = "SPACE", default_value = "tcp")]
    port_space: String,

    /// Retransmit after 4.096 us times 2 to the N
    #[arg(short, long, value_name = "N", value_parser = byte)]
    ack_timeout: Option<u8>,

    /// Move the ids to a new event channel before disconnecting
    #[arg(short, long)]
    migrate: bool,

    #[command(flatten)]
    shared: SharedArgs,
}

impl UcmatoseArgs {
    pub fn run(self) -> Result<()> {
        let is_ib = starts_with(&self.port_space, "ib");
        if !is_ib && !starts_with(&self.port_space, "tcp") {
            log("Warning: unknown port space format");
        }
        let mut compat_plan = self.shared.compat_plan(
            Tool::Ucmatose,
            self.port,
            if is_ib { PortSpace::Ib } else { PortSpace::Tcp },
        );
        compat_plan.plan.ack_timeout = self.ack_timeout;
        compat_plan.migrate = self.migrate;
        self.shared.run(&compat_plan)
    }
}
