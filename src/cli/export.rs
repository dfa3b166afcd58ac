//! The flags that say what to show and save, for every command that ends in a summary.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use crate::error::Result;
use crate::output::{ExportPaths, Exports};

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Output", about = None, long_about = None)]
pub struct ExportArgs {
    /// Print a line for each message at each end; the summary then goes to standard error
    #[arg(long)]
    pub print: bool,

    /// Save a row for each message at each end, and the summary as FILE.json; - is standard output, and .gz compresses
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub csv: Option<PathBuf>,

    /// Save the summary; - is standard output
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub json: Option<PathBuf>,

    /// Save a page of charts that needs no network; - is standard output
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub html: Option<PathBuf>,

    /// Exit with status 3 unless this holds, as in 'p99<20us' or 'server.rx.lost==0'; can be repeated
    #[arg(long, value_name = "EXPR")]
    pub require: Vec<String>,
}

impl ExportArgs {
    pub fn paths(&self) -> ExportPaths {
        ExportPaths {
            print: self.print,
            csv: self.csv.clone(),
            json: self.json.clone(),
            html: self.html.clone(),
        }
    }

    /// Checks the flags and creates the files, so that a mistake shows before the run and not after.
    pub fn open(&self) -> Result<Exports> {
        let thresholds = self
            .require
            .iter()
            .map(|text| text.parse())
            .collect::<Result<_>>()?;
        Ok(Exports::open(&self.paths(), thresholds)?.showing_summary(true))
    }
}
