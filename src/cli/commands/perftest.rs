//! `cqtrace ib_write_bw`, and the other seven.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, ArgAction, Args, Command, FromArgMatches, ValueHint};

use crate::cli::export::{ExportArgs, parse_each};
use crate::compat::perftest::{
    self, Additions, CommandLine, Inquiry, OPTIONS, OwnFlag, PERFTEST_RELEASE, PerftestOption,
    Program,
};
use crate::error::{Error, ErrorKind, Result};
use crate::output::{log, print};
use crate::plan::{Plan, Request};
use crate::units::parse_duration;

const NOTES: &str = "\
Run it without HOST on one host, and with that host's name on the other. Both ends must be cqtrace. \
The exports are written by the end that has HOST: with -a, a file for each size.";

/// The flags that cqtrace adds to perftest's.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
struct AddedArgs {
    #[command(flatten)]
    export: ExportArgs,

    /// Give up after this long without progress, or without a server
    #[arg(long, default_value = "10s", value_name = "TIME", value_parser = parse_duration, help_heading = "This host")]
    timeout: Duration,

    /// Where records go that do not fit in memory [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "This host")]
    spool_dir: Option<PathBuf>,
}

fn added_flags(command: Command) -> Command {
    let command = command.disable_help_flag(true).disable_version_flag(true);
    AddedArgs::augment_args(command).args_override_self(true)
}

fn described(option: &PerftestOption) -> Arg {
    let arg = Arg::new(option.long)
        .short(option.short)
        .long(option.long)
        .visible_aliases(option.alias)
        .help(option.help);
    match option.value_name {
        Some(name) => arg.value_name(name),
        None => arg.action(ArgAction::SetTrue),
    }
}

/// A program as `--help`, the man page and the completions show it. It does not parse perftest's options.
pub fn command(program: Program) -> Command {
    let options = OPTIONS.iter().filter(|option| option.is_for(program));
    let command = Command::new(program.name())
        .arg(
            Arg::new("HOST")
                .help("The server; without it, this end is the server")
                .value_hint(ValueHint::Hostname),
        )
        .args(options.map(described));
    added_flags(command)
        .about(format!(
            "Be either end of perftest's {}, and trace it",
            program.name()
        ))
        .after_help(format!(
            "{NOTES}\n\nExamples:\n  cqtrace {0}\n  cqtrace {0} node1 --csv trace.csv",
            program.name()
        ))
}

fn additions(flags: &[String]) -> Result<Additions> {
    let args = added_flags(Command::new("cqtrace").no_binary_name(true))
        .try_get_matches_from(flags)
        .and_then(|matches| AddedArgs::from_arg_matches(&matches))
        .map_err(|error| {
            let text = error.to_string();
            let first_line = text.lines().next().unwrap_or_default();
            Error::usage(first_line.trim_start_matches("error: ")).help("--help describes it")
        })?;
    let plan = Plan {
        count: Some(1),
        timeout_ns: args.timeout.as_nanos() as u64,
        ..Plan::default()
    };
    Request {
        plan,
        ..Request::default()
    }
    .fit(&[])?;
    Ok(Additions {
        thresholds: parse_each(&args.export.require)?,
        paths: args.export.paths,
        is_verbose: args.export.verbose,
        timeout: args.timeout,
        spool_dir: args.spool_dir,
    })
}

fn parse_and_run(program: Program, words: &[OsString]) -> Result<()> {
    let as_text = |word: &OsString| {
        word.clone().into_string().map_err(|word| {
            Error::usage(format!("{} is not valid UTF-8", word.display())).help("use another name")
        })
    };
    let words = words.iter().map(as_text).collect::<Result<Vec<_>>>()?;
    let own_flag = |arg: &Arg| {
        Some(OwnFlag {
            name: arg.get_long()?.to_owned(),
            takes_value: arg.get_action().takes_values(),
        })
    };
    let own: Vec<OwnFlag> = added_flags(Command::new("cqtrace"))
        .get_arguments()
        .filter_map(own_flag)
        .collect();
    let line = CommandLine::parse(program, &words, &own)?;
    match line.inquiry {
        Some(Inquiry::Help) => print(
            &command(program)
                .max_term_width(110)
                .render_help()
                .ansi()
                .to_string(),
        ),
        Some(Inquiry::Version) => {
            log(concat!(
                "cqtrace ",
                env!("CARGO_PKG_VERSION"),
                ", in place of perftest"
            ));
            print(&format!("Version: {PERFTEST_RELEASE}\n"))
        }
        None => {
            let additions = additions(&line.own_flags)?;
            perftest::run(line, additions)
        }
    }
}

/// As in perftest, a usage error exits with 1.
pub fn run(program: Program, words: &[OsString]) -> Result<()> {
    parse_and_run(program, words).map_err(|error| match error.kind() {
        ErrorKind::Usage => error.of_kind(ErrorKind::Failed),
        _ => error,
    })
}
