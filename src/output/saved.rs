//! Files that come back: a summary, or a trace and the JSON that may lie beside it.

use std::path::{Path, PathBuf};

use super::{Exports, ProgressDisplay, Source, companion_of, html, summary_text};
use crate::error::{Error, Result};
use crate::plan::{Direction, Side};
use crate::stats::{Analysis, Coverage, Distribution, Summary, Unit};
use crate::trace::read::{Checksum, InputFile, SavedTrace};
use crate::trace::{Column, RunStatus, Warning};

/// Where to find the summary that was saved with a trace.
#[derive(Clone, Copy, Debug)]
pub enum Companion<'a> {
    /// `t.csv.json` for `t.csv`, if there is one.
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
    /// `summary` is the one saved with the trace, as far as it still holds.
    Trace {
        trace: Box<SavedTrace>,
        summary: Option<Box<Summary>>,
        coverage: Coverage,
        notices: Vec<Warning>,
    },
}

fn name_of(path: &Path) -> String {
    if path == Path::new("-") {
        "standard input".to_owned()
    } else {
        path.display().to_string()
    }
}

/// Reads a file that `--json` wrote.
pub fn load_summary(path: &Path) -> Result<Summary> {
    let text = InputFile::open(path).and_then(|mut input| input.whole_text());
    text.and_then(|text| Summary::from_json(&text))
        .map_err(|error| error.within(name_of(path)))
}

impl Saved {
    pub fn open(path: &Path, companion: Companion<'_>) -> Result<Self> {
        let mut saved = InputFile::open(path)
            .and_then(Self::read)
            .map_err(|error| error.within(name_of(path)))?;
        if let Self::Trace {
            trace,
            summary,
            coverage,
            notices,
        } = &mut saved
        {
            match companion.path(path) {
                Some(json) => {
                    let original = load_summary(&json)
                        .map_err(|error| error.help("mend it, or add --rows-only"))?;
                    let missing = missing_rows(trace, &original).map_err(|difference| {
                        Error::failed(format!("{} does not describe {}: {difference}", name_of(&json), name_of(path)))
                            .help("the trace was edited or is from another run; --rows-only reports on it as it is")
                    })?;
                    *coverage = if missing > 0 && original.facts.is_some() {
                        Coverage::Partial
                    } else {
                        original.coverage
                    };
                    // The JSON has vouched for the last line.
                    notices.retain(|notice| missing > 0 || notice.code != "unfinished-line");
                    notices.extend((missing > 0).then(|| rows_lost(missing, trace.rows())));
                    *summary = Some(Box::new(original));
                }
                None if matches!(companion, Companion::Beside) => notices.push(no_summary()),
                None => {}
            }
        }
        Ok(saved)
    }

    fn read(mut input: InputFile) -> Result<Self> {
        if input.is_json()? {
            return Ok(Self::Summary(Box::new(Summary::from_json(
                &input.whole_text()?,
            )?)));
        }
        let mut progress = ProgressDisplay::new();
        let trace = Box::new(SavedTrace::open(input, |rows| {
            progress.update("Checking rows", rows, None)
        })?);
        Ok(Self::Trace {
            notices: trace.notices().to_vec(),
            trace,
            summary: None,
            coverage: Coverage::Unknown,
        })
    }

    /// How the run ended, if that is known.
    pub fn status(&self) -> Option<RunStatus> {
        match self {
            Self::Summary(summary)
            | Self::Trace {
                summary: Some(summary),
                ..
            } => summary.status(),
            Self::Trace { .. } => None,
        }
    }

    /// Recomputes the summary if there are rows, and writes the exports.
    pub fn export(self, exports: Exports) -> Result<Summary> {
        match self {
            Self::Summary(mut summary) => exports.finish_saved(&mut summary).map(|()| *summary),
            Self::Trace {
                trace,
                summary,
                coverage,
                notices,
            } => {
                let facts = summary.and_then(|summary| summary.facts);
                let source = Source {
                    facts: facts.as_ref(),
                    coverage,
                    extras: trace.extras(),
                    notices,
                };
                let (summary, outcome) = exports.finish_source(source, &*trace);
                outcome.map(|()| summary)
            }
        }
    }
}

fn no_summary() -> Warning {
    Warning {
        code: "no-summary".to_owned(),
        message: "the trace has no JSON beside it, so it is not known whether the run completed or whether rows are \
                  missing; where seq has gaps, throughput is left out"
            .to_owned(),
        remedy: "keep NAME.csv.json beside NAME.csv, or name it with --summary".to_owned(),
    }
}

fn rows_lost(missing: u64, left: u64) -> Warning {
    let [left, all] =
        [left as f64, left as f64 + missing as f64].map(|rows| Unit::Count.format(rows));
    Warning {
        code: "rows-missing".to_owned(),
        message: format!(
            "the trace has {left} of the {all} rows that its JSON records, so it was filtered or cut off; \
             where seq has gaps, throughput is left out"
        ),
        remedy: "for the whole run's figures, report on the JSON itself".to_owned(),
    }
}

/// Whether these values can be all of those that `original` describes or, unless `whole`, some of them.
fn agrees(values: &Checksum, original: Option<Distribution>, whole: bool) -> bool {
    match (values.range, original) {
        (None, original) => !whole || original.is_none(),
        (Some(_), None) => false,
        (Some(range), Some(original)) if whole => {
            // A tool that rewrites JSON may keep only 15 digits.
            let is_same_mean = (values.sum as f64 / values.count as f64 - original.mean).abs()
                <= 1e-14 * original.mean.abs();
            (values.count, range) == (original.count, (original.min, original.max)) && is_same_mean
        }
        (Some((min, max)), Some(original)) => original.min <= min && max <= original.max,
    }
}

/// How many of the summary's rows the trace lacks, or how it shows that it has other rows.
fn missing_rows(trace: &SavedTrace, summary: &Summary) -> Result<u64, String> {
    let mut missing = 0u64;
    for (&side, &direction) in Side::ALL
        .iter()
        .flat_map(|side| Direction::ALL.iter().map(move |to| (side, to)))
    {
        let (found, stream) = (
            trace.census(side, direction),
            summary.stream(side, direction),
        );
        let original = stream
            .map(|stream| stream.figures.clone())
            .unwrap_or_default();
        let last_connection = stream
            .and_then(|stream| stream.connections.last())
            .map(|last| last.connection);
        if found.rows > original.rows {
            return Err(format!(
                "it has {} {side} {direction} rows, and the trace {}",
                original.rows, found.rows
            ));
        }
        if found.rows > 0 && last_connection.is_some_and(|last| found.last_connection > last) {
            return Err(format!("it has no connection {}", found.last_connection));
        }
        for (column, values, original_values) in [
            (Column::Latency, &found.latency, original.latency_ns),
            (Column::Rtt, &found.rtt, original.rtt_ns),
        ] {
            if (trace.has(column) || values.count > 0)
                && !agrees(values, original_values, found.rows == original.rows)
            {
                return Err(format!("{column} differs on {side} {direction}"));
            }
        }
        missing = missing.saturating_add(original.rows - found.rows);
    }
    Ok(missing)
}

/// All that `report` does with a file's contents, short of writing: the entry point for fuzzing.
/// Returns the terminal's text and the page.
pub fn report_on_bytes(bytes: &[u8]) -> Result<(String, String)> {
    let summary = match Saved::read(InputFile::from_bytes(bytes.to_vec()))? {
        Saved::Summary(summary) => *summary,
        Saved::Trace {
            trace, coverage, ..
        } => Analysis::new(None, coverage).of_rows(&*trace)?,
    };
    Ok((summary_text(&summary), html::run_page(&summary)))
}
