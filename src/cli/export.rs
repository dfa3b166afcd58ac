//! The flags that say what to show and save, for every command that ends in a summary.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueHint, value_parser};

use crate::error::Result;
use crate::output::export::{ExportPaths, Exports, FORMATS, Format};
use crate::output::run::Verbosity;
use crate::report::Outputs;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Output", about = None, long_about = None)]
pub struct ExportArgs {
    #[command(flatten)]
    pub paths: ExportPaths,

    /// Exit with status 3 unless this holds, as in 'p99<20us' or 'server.rx.lost==0'; can be
    /// repeated
    #[arg(long, value_name = "EXPR")]
    pub require: Vec<String>,

    /// Print every figure, finding and incident, instead of one screen
    #[arg(long)]
    pub verbose: bool,
}

impl ExportArgs {
    /// Checks the flags and creates the files, so that a mistake shows before the run and not
    /// after.
    pub fn open(&self) -> Result<Outputs> {
        Ok(Outputs {
            thresholds: parse_each(&self.require)?,
            exports: Exports::open(&self.paths)?,
            shows_summary: true,
            verbosity: if self.verbose {
                Verbosity::Full
            } else {
                Verbosity::Brief
            },
        })
    }
}

/// Parses the values of `--require`. Left to clap, an error would lose its `help:` line.
pub fn parse_each<T: std::str::FromStr>(texts: &[String]) -> Result<Vec<T>, T::Err> {
    texts.iter().map(|text| text.parse()).collect()
}

fn flag_of(format: &Format) -> Arg {
    let flag = Arg::new(format.flag).long(format.flag).help(format.help);
    if format.takes_file {
        flag.value_name("FILE")
            .value_hint(ValueHint::FilePath)
            .value_parser(value_parser!(PathBuf))
    } else {
        flag.action(ArgAction::SetTrue)
    }
}

/// A flag for each of [`FORMATS`].
impl Args for ExportPaths {
    fn augment_args(command: Command) -> Command {
        command.args(FORMATS.iter().copied().map(flag_of))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ExportPaths {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut paths = Self::default();
        for format in FORMATS {
            if !format.takes_file {
                if matches.get_flag(format.flag) {
                    paths = paths.with(format, "-");
                }
            } else if let Some(path) = matches.get_one::<PathBuf>(format.flag) {
                paths = paths.with(format, path);
            }
        }
        Ok(paths)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
