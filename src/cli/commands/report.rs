//! `cqtrace report`: a summary, and any export, from saved files.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use crate::cli::export::ExportArgs;
use crate::cli::selection::SelectionArgs;
use crate::error::{Error, Result};
use crate::report::{Companion, Saved};
use crate::trace::RunStatus;

const EXAMPLES: &str = "\
Examples:
  cqtrace report t.csv --html t.html
  cqtrace report t.csv.gz --require 'p99<20us'
  cqtrace report t.parquet --from 2.4s --to 2.8s --connection 0-3
  cqtrace report edited.csv --summary t.csv.json";

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct ReportArgs {
    /// A trace from --csv or --parquet, in any row order, a summary from --json, or the folder of a sweep or a
    /// mesh; - is standard input
    #[arg(value_name = "TRACE_OR_DIR", value_hint = ValueHint::AnyPath)]
    input: PathBuf,

    /// The JSON that was saved with the trace, or the original Parquet file [default: the trace's
    /// own metadata, or TRACE.json]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    summary: Option<PathBuf>,

    /// Take the rows as they are, and read no summary
    #[arg(long, conflicts_with = "summary")]
    rows_only: bool,

    #[command(flatten)]
    selection: SelectionArgs,

    #[command(flatten)]
    exports: ExportArgs,
}

impl ReportArgs {
    pub fn run(&self) -> Result<()> {
        let selection = self.selection.selection()?;
        if self.input.is_dir() {
            if selection.is_some() {
                return Err(Error::usage(
                    "--from, --to and --connection are for a trace, not a folder",
                )
                .help("name one run's trace"));
            }
            if self.summary.is_some() || self.rows_only {
                return Err(Error::usage(
                    "--summary and --rows-only are for a trace, not a folder",
                )
                .help("leave them out"));
            }
            return crate::cli::folder::report(&self.input, &self.exports);
        }
        let companion = match &self.summary {
            Some(path) => Companion::At(path),
            None if self.rows_only => Companion::Ignored,
            None => Companion::Beside,
        };
        let paths = &self.exports.paths;
        paths.check_not_overwriting(&self.input)?;
        if let Some(json) = companion.path(&self.input) {
            paths.check_not_overwriting(&json)?;
        }
        let outputs = self.exports.open()?;

        let saved = Saved::open(&self.input, companion)?;
        let needs_rows = paths.needs_rows() || self.summary.is_some() || selection.is_some();
        if matches!(saved, Saved::Summary(_)) && needs_rows {
            return Err(Error::usage(format!(
                "{} is a summary, which has no rows",
                self.input.display()
            ))
            .help("--from, --to, --connection, --summary and the exports of rows need the trace"));
        }
        let status = saved.status();
        match (saved, selection) {
            (Saved::Trace(trace), Some(asked)) => trace.finalise_selection(&asked, outputs)?,
            (saved, _) => saved.finalise(outputs)?,
        }
        match status {
            Some(status) if status != RunStatus::Complete && !self.exports.require.is_empty() => {
                Err(Error::failed(format!(
                    "--require cannot be judged: the run's status is {status}"
                ))
                .help("thresholds hold only for a complete run; repeat it"))
            }
            _ => Ok(()),
        }
    }
}
