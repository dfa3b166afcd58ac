//! Parses the command line, under whichever name the program was run.

use std::ffi::OsString;
use std::path::Path;

use clap::{Command, FromArgMatches};

use crate::compat::Tool;
use crate::compat::perftest::Program;
use crate::error::{Error, Result};

fn is_tool(name: &str) -> bool {
    Tool::ALL.iter().any(|tool| tool.name() == name)
}

/// The command line. If the program was run through a link with the name of a tool that it stands
/// in for, that name is the subcommand.
pub fn words() -> Vec<OsString> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let link = (words.first())
        .and_then(|program| Path::new(program).file_name()?.to_str())
        .filter(|name| is_tool(name) || Program::named(name).is_some())
        .map(OsString::from);
    if let Some(name) = link {
        words.splice(..1, ["cqtrace".into(), name]);
    }
    words
}

/// In `ucmatose` and `udaddy`, a usage error exits with 1, as in rdma-core's tools.
pub fn parse<Cli: FromArgMatches>(commands: Command, words: &[OsString]) -> Result<Cli> {
    let command = words
        .get(1)
        .and_then(|word| word.to_str())
        .unwrap_or_default();
    match commands
        .try_get_matches_from(words)
        .and_then(|matches| Cli::from_arg_matches(&matches))
    {
        Ok(cli) => Ok(cli),
        Err(error) if error.use_stderr() && is_tool(command) => {
            // There is nowhere left to report a failure.
            let _ = error.print();
            Err(Error::failed("wrong usage").already_shown())
        }
        Err(error) => {
            Err(crate::cli::hints::clearer_error(&error, command).unwrap_or_else(|| error.exit()))
        }
    }
}
