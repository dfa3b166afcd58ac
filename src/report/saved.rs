//! Opens what an earlier run saved: a summary, or a trace and the summary in it or beside it.

use std::path::{Path, PathBuf};

use super::consistency::missing_rows;
use super::narrow::{SelectedRows, scope_of};
use super::pipeline::finalise_summary;
use super::{Outputs, Source, finalise};
use crate::error::{Error, Result};
use crate::output::ProgressDisplay;
use crate::output::export::companion_of;
use crate::output::run::{Verbosity, run_page, summary_text};
use crate::stats::{Analysis, Coverage, FirstPass, Scope, Selection, Summary};
use crate::trace::read::{InputFile, SavedTrace};
use crate::trace::{RunStatus, Warning, WarningCode};
use crate::units::format_count;

/// Where to find the summary that was saved with a trace.
#[derive(Clone, Copy, Debug)]
pub enum Companion<'a> {
    /// A Parquet file's own, or else `t.csv.json` for `t.csv`, if there is one.
    Beside,
    At(&'a Path),
    Ignored,
}

impl Companion<'_> {
    pub fn path(self, trace: &Path) -> Option<PathBuf> {
        match self {
            Self::At(path) => Some(path.to_owned()),
            Self::Beside if trace != Path::new("-") => {
                // The trace may have been compressed or unpacked since.
                let renamed = match trace.extension() {
                    Some(extension) if extension == "gz" => trace.with_extension("json"),
                    _ => companion_of(trace).with_extension("gz.json"),
                };
                let is_orphan = !renamed.with_extension("").exists();
                [Some(companion_of(trace)), is_orphan.then_some(renamed)]
                    .into_iter()
                    .flatten()
                    .find(|path| path.exists())
            }
            Self::Beside | Self::Ignored => None,
        }
    }
}

pub enum Saved {
    Summary(Box<Summary>),
    Trace(Box<TraceWithSummary>),
}

pub struct TraceWithSummary {
    trace: SavedTrace,
    /// The summary that was saved with the trace, once it has been checked against the rows.
    summary: Option<Summary>,
    coverage: Coverage,
    /// Set if the trace was saved from a selection.
    scope: Option<Scope>,
    notices: Vec<Warning>,
    /// Taken while the rows were checked, unless they were out of order.
    first_pass: Option<FirstPass>,
}

fn name_of(path: &Path) -> String {
    if path == Path::new("-") {
        "standard input".to_owned()
    } else {
        path.display().to_string()
    }
}

/// Reads the summary from a file that `--json` or `--parquet` wrote.
fn load_summary(path: &Path) -> Result<Summary> {
    let text = InputFile::open(path).and_then(InputFile::summary_json);
    text.and_then(|text| Summary::from_json(&text))
        .map_err(|error| error.within(name_of(path)))
}

impl Saved {
    pub fn open(path: &Path, companion: Companion<'_>) -> Result<Self> {
        let mut saved = InputFile::open(path)
            .and_then(Self::read)
            .map_err(|error| error.within(name_of(path)))?;
        if let Self::Trace(saved) = &mut saved {
            saved.find_summary(path, companion)?;
        }
        Ok(saved)
    }

    fn read(mut input: InputFile) -> Result<Self> {
        if input.is_json()? {
            let summary = Summary::from_json(&input.summary_json()?)?;
            return Ok(Self::Summary(Box::new(summary)));
        }
        let mut progress = ProgressDisplay::new();
        let mut pass = FirstPass::new(true);
        let trace = SavedTrace::open(
            input,
            |rows| progress.update("Checking rows", rows, None),
            |rows| pass.add(rows),
        )?;
        Ok(Self::Trace(Box::new(TraceWithSummary {
            notices: trace.notices().to_vec(),
            first_pass: trace.is_ordered().then_some(pass),
            trace,
            summary: None,
            coverage: Coverage::Unknown,
            scope: None,
        })))
    }

    /// How the run ended, if that is known.
    pub fn status(&self) -> Option<RunStatus> {
        match self {
            Self::Summary(summary) => summary.status(),
            Self::Trace(saved) => saved.summary.as_ref()?.status(),
        }
    }

    /// The summary, recomputed if there are rows.
    pub fn summarise(self) -> Result<Summary> {
        match self {
            Self::Summary(summary) => Ok(*summary),
            Self::Trace(mut saved) => saved.whole_source().summarise_on_all_cores().into_result(),
        }
    }

    /// Makes `outputs`, from the rows if there are any.
    pub fn finalise(self, outputs: Outputs) -> Result<()> {
        match self {
            Self::Summary(summary) => finalise_summary(*summary, outputs).result,
            Self::Trace(mut saved) => finalise(saved.whole_source(), outputs).result,
        }
    }
}

impl TraceWithSummary {
    /// Loads the summary of the trace that was read from `path`.
    fn find_summary(&mut self, path: &Path, companion: Companion<'_>) -> Result<()> {
        let is_default = matches!(companion, Companion::Beside);
        let embedded = self.trace.embedded_summary().filter(|_| is_default);
        let (name, summary) = match (embedded, companion.path(path)) {
            (Some(json), _) => {
                let name = "the summary in its metadata";
                let summary = Summary::from_json(json)
                    .map_err(|error| error.within(name).within(name_of(path)));
                (name.to_owned(), summary)
            }
            (None, Some(json)) => (name_of(&json), load_summary(&json)),
            (None, None) => {
                self.notices
                    .extend(is_default.then(|| no_summary(&self.trace)));
                return Ok(());
            }
        };
        let summary = summary.map_err(|error| error.help("fix it, or add --rows-only"))?;
        let missing = missing_rows(&self.trace, &summary).map_err(|difference| {
            let message = format!("{name} does not describe {}: {difference}", name_of(path));
            Error::failed(message).help(
                "the trace was edited or is from another run; --rows-only reports on it as it is",
            )
        })?;
        self.coverage = if missing > 0 && summary.info.is_some() {
            Coverage::Partial
        } else {
            summary.coverage
        };
        if missing > 0 {
            self.notices.push(rows_lost(missing, self.trace.rows()));
        } else {
            // The rows match the JSON, so the last line was not cut off.
            self.notices
                .retain(|notice| !notice.is(WarningCode::UnfinishedLine));
        }
        self.scope = summary.selection.clone().map(|selection| match missing {
            0 => Scope::new(selection, &summary),
            _ => Scope::with_lost_rows(selection, &summary),
        });
        self.summary = Some(summary);
        Ok(())
    }

    /// Makes `outputs` from the part of the run that was `asked` for.
    pub fn finalise_selection(&self, asked: &Selection, outputs: Outputs) -> Result<()> {
        let whole = self.source();
        let scope = scope_of(&whole, asked)?;
        let rows = &SelectedRows {
            all: whole.rows,
            selection: &scope.selection,
        };
        let selected = Source {
            scope: Some(scope.clone()),
            ..whole.with_rows(rows)
        };
        finalise(selected, outputs).result
    }

    fn whole_source(&mut self) -> Source<'_, SavedTrace> {
        Source {
            first_pass: self.first_pass.take(),
            ..self.source()
        }
    }

    fn source(&self) -> Source<'_, SavedTrace> {
        Source {
            rows: &self.trace,
            info: self
                .summary
                .as_ref()
                .and_then(|summary| summary.info.as_ref()),
            coverage: self.coverage,
            scope: self.scope.clone(),
            earlier_times: (self.summary.as_ref()).and_then(|it| it.earlier_times.clone()),
            columns: self.trace.columns_to_write(),
            notices: self.notices.clone(),
            first_pass: None,
        }
    }
}

fn no_summary(trace: &SavedTrace) -> Warning {
    let (place, remedy) = if trace.is_parquet() {
        (
            "summary in its metadata",
            "DuckDB and pandas drop it; name the original file with --summary",
        )
    } else {
        (
            "JSON beside it",
            "keep NAME.csv.json beside NAME.csv, or name it with --summary",
        )
    };
    Warning::new(
        WarningCode::NoSummary,
        format!(
            "the trace has no {place}, so it is not known whether the run completed or whether \
         rows are missing; throughput ends at the last row, so a stall at the end of a timed run \
         is not counted, and where seq has gaps it is left out"
        ),
        remedy,
    )
}

fn rows_lost(missing: u64, left: u64) -> Warning {
    let all = format_count(left.saturating_add(missing));
    let left = format_count(left);
    let message = format!(
        "the trace has {left} of the {all} rows that its JSON records, so it was filtered or cut \
         off; where seq has gaps, throughput is left out"
    );
    Warning::new(
        WarningCode::RowsMissing,
        message,
        "for the whole run's figures, report on the JSON itself",
    )
}

/// Does all that `report` does with a file's contents, except writing. This is the entry point for
/// fuzzing. Returns the terminal's text and the page.
pub fn report_on_bytes(bytes: &[u8]) -> Result<(String, String)> {
    let summary = match Saved::read(InputFile::from_bytes(bytes.to_vec()))? {
        Saved::Summary(summary) => *summary,
        Saved::Trace(saved) => Analysis::new(None, saved.coverage).of_rows(&saved.trace)?,
    };
    let texts = [Verbosity::Brief, Verbosity::Full].map(|it| summary_text(&summary, it));
    Ok((texts.concat(), run_page(&summary)))
}
