//! `cqtrace devices`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};

use crate::error::{Error, Result};
use crate::output::{OutputFile, print, survey_text};
use crate::peer::survey_host;

const EXAMPLES: &str = "\
It sends nothing. The exit status is 1 if no port is ready for a run.

Examples:
  cqtrace devices
  cqtrace devices --json | jq '.devices[] | select(.features.nic_timestamps) | .name'";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct DevicesArgs {
    /// Print JSON instead of the tables, or save it in FILE
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-", value_hint = ValueHint::FilePath)]
    json: Option<PathBuf>,
}

impl DevicesArgs {
    pub fn run(self) -> Result<()> {
        let json = self.json.as_deref().map(OutputFile::create).transpose()?;
        let survey = survey_host();
        if let Some(mut json) = json {
            json.append_json(&survey)?;
            json.commit()?;
        }
        if self
            .json
            .as_deref()
            .is_none_or(|path| path != Path::new("-") && path != Path::new("/dev/stdout"))
        {
            print(&survey_text(&survey))?;
        }
        // The survey's list of problems has already explained the failure.
        if survey.has_usable_port() {
            Ok(())
        } else {
            Err(Error::failed("no port is ready for a run").already_shown())
        }
    }
}
