//! Parses the command line, under whichever name the program was run.

use std::ffi::OsString;
use std::path::Path;

use clap::Parser;

use crate::compat::Tool;
use crate::error::{Error, Result};

/// Parses the command line. If the program was run as `ucmatose` or `udaddy`, through a link, that
/// is the subcommand. In those two, a usage error exits with 1, as in rdma-core's tools.
pub fn parse<Cli: Parser>() -> Result<Cli> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let tool = |word: Option<&std::ffi::OsStr>| {
        Tool::ALL
            .into_iter()
            .find(|tool| word == Some(tool.name().as_ref()))
    };
    if let Some(tool) = tool(
        arguments
            .first()
            .and_then(|program| Path::new(program).file_name()),
    ) {
        arguments.splice(..1, ["cqtrace".into(), tool.name().into()]);
    }
    match Cli::try_parse_from(&arguments) {
        Ok(cli) => Ok(cli),
        Err(error) if error.use_stderr() && tool(arguments.get(1).map(AsRef::as_ref)).is_some() => {
            // There is nowhere left to report a failure.
            let _ = error.print();
            Err(Error::failed("wrong usage").already_shown())
        }
        Err(error) => {
            let command = arguments
                .get(1)
                .and_then(|word| word.to_str())
                .unwrap_or_default();
            Err(crate::cli::hints::clearer_error(&error, command).unwrap_or_else(|| error.exit()))
        }
    }
}
