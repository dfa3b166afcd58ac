//! Opens every export before a run, and fills them all in one pass after it.

use std::path::{Path, PathBuf};

use super::console::print_aside;
use super::file::{OutputTarget, write_error};
use super::row_text::{RowFormat, RowWriter};
use super::{OutputFile, ProgressDisplay, html, print, print_warning, summary_text};
use crate::error::{Error, ErrorKind, Result};
use crate::os::check_signals;
use crate::plan::Pattern;
use crate::stats::{Analysis, Coverage, Summary, Threshold};
use crate::trace::{ExtraColumns, Rows, RunInfo, RunStatus, Warning};

/// Where to write what. `-` is standard output.
#[derive(Clone, Debug, Default)]
pub struct ExportPaths {
    /// Aligned lines on standard output.
    pub print: bool,
    pub csv: Option<PathBuf>,
    pub json: Option<PathBuf>,
    pub html: Option<PathBuf>,
}

/// What is known about some rows, besides the rows.
pub struct Source<'a> {
    pub facts: Option<&'a RunInfo>,
    pub coverage: Coverage,
    pub extras: ExtraColumns,
    pub notices: Vec<Warning>,
}

/// The JSON that is kept beside a trace.
pub fn companion_of(trace: &Path) -> PathBuf {
    trace.with_file_name(
        [trace.file_name().unwrap_or_default(), ".json".as_ref()]
            .into_iter()
            .collect::<std::ffi::OsString>(),
    )
}

fn place_of(path: &Path) -> Result<OutputTarget> {
    OutputTarget::of(path).map_err(|cause| write_error(&path.display().to_string(), &cause))
}

impl ExportPaths {
    fn companion(&self) -> Result<Option<PathBuf>> {
        let Some(csv) = &self.csv else {
            return Ok(None);
        };
        Ok(matches!(place_of(csv)?, OutputTarget::Regular(_)).then(|| companion_of(csv)))
    }

    /// `--json`, unless it names the companion, which has the same contents.
    fn own_json(&self) -> Result<Option<PathBuf>> {
        match (&self.json, self.companion()?) {
            (Some(json), Some(companion)) if place_of(json)? == place_of(&companion)? => Ok(None),
            (json, _) => Ok(json.clone()),
        }
    }

    fn places(&self) -> Result<Vec<(&'static str, OutputTarget)>> {
        let paths = [
            ("--print", self.print.then(|| "-".into())),
            ("--csv", self.csv.clone()),
            ("the JSON beside --csv", self.companion()?),
            ("--json", self.own_json()?),
            ("--html", self.html.clone()),
        ];
        paths
            .into_iter()
            .filter_map(|(flag, path)| Some(place_of(&path?).map(|place| (flag, place))))
            .collect()
    }

    /// Refuses to write over a file that is being read.
    pub fn spare(&self, input: &Path) -> Result<()> {
        let Ok(input_place @ OutputTarget::Regular(_)) = OutputTarget::of(input) else {
            return Ok(());
        };
        match self
            .places()?
            .into_iter()
            .find(|(_, place)| *place == input_place)
        {
            Some((flag, _)) => Err(Error::usage(format!(
                "{flag} would replace {}, which is an input",
                input.display()
            ))
            .help("give it another name")),
            None => Ok(()),
        }
    }
}

fn check_distinct(places: &[(&str, OutputTarget)]) -> Result<()> {
    for (at, (flag, place)) in places.iter().enumerate() {
        let Some((other, _)) = places[..at].iter().find(|(_, earlier)| earlier == place) else {
            continue;
        };
        let name = match place {
            OutputTarget::Stdout => "standard output".into(),
            OutputTarget::Stream(path) if path == Path::new("/dev/null") => continue,
            OutputTarget::Stream(path) | OutputTarget::Regular(path) => path.to_string_lossy(),
        };
        return Err(
            Error::usage(format!("{other} and {flag} would both write to {name}"))
                .help("give each its own file"),
        );
    }
    Ok(())
}

pub struct Exports {
    print: Option<OutputFile>,
    csv: Option<OutputFile>,
    companion: Option<OutputFile>,
    json: Option<OutputFile>,
    html: Option<OutputFile>,
    thresholds: Vec<Threshold>,
    stdout_is_taken: bool,
    shows_summary: bool,
    heeds_signals: bool,
}

impl Exports {
    /// Checks the paths and creates the files. These exports show nothing on the terminal.
    pub fn open(paths: &ExportPaths, thresholds: Vec<Threshold>) -> Result<Self> {
        let places = paths.places()?;
        check_distinct(&places)?;
        let create = |path: Option<&Path>| path.map(OutputFile::create).transpose();
        Ok(Self {
            print: create(paths.print.then_some(Path::new("-")))?,
            csv: create(paths.csv.as_deref())?,
            companion: create(paths.companion()?.as_deref())?,
            json: create(paths.own_json()?.as_deref())?,
            html: create(paths.html.as_deref())?,
            thresholds,
            stdout_is_taken: places
                .iter()
                .any(|(_, place)| *place == OutputTarget::Stdout),
            shows_summary: false,
            heeds_signals: false,
        })
    }

    /// Whether an export goes to standard output, which must then hold nothing else.
    pub fn takes_stdout(&self) -> bool {
        self.stdout_is_taken
    }

    /// Whether to print the summary and the warnings too.
    #[must_use]
    pub fn showing_summary(self, shows_summary: bool) -> Self {
        Self {
            shows_summary,
            ..self
        }
    }

    /// A signal that comes before the rows are written then marks a complete run `interrupted`, and is the error.
    #[must_use]
    pub fn heeding_signals(self) -> Self {
        Self {
            heeds_signals: true,
            ..self
        }
    }

    /// Writes every export of a run. A failed export or a missed threshold is an error, but only
    /// after all the rest is done.
    pub fn finish(self, facts: &RunInfo, rows: &(impl Rows + ?Sized)) -> Result<Summary> {
        let (summary, outcome) = self.finish_with_summary(facts, rows);
        outcome.map(|()| summary)
    }

    /// As `finish`, for a caller that needs the summary whatever went wrong.
    pub fn finish_with_summary(
        self,
        facts: &RunInfo,
        rows: &(impl Rows + ?Sized),
    ) -> (Summary, Result<()>) {
        let (coverage, extras) = (Coverage::of_run(&facts.plan), ExtraColumns::of_run(facts));
        self.finish_source(
            Source {
                facts: Some(facts),
                coverage,
                extras,
                notices: Vec::new(),
            },
            rows,
        )
    }

    pub fn finish_source(
        mut self,
        source: Source<'_>,
        rows: &(impl Rows + ?Sized),
    ) -> (Summary, Result<()>) {
        let plan = source.facts.map(|facts| &facts.plan);
        let aligned = RowFormat::Aligned {
            scheduled: plan.is_none_or(|plan| plan.rate.is_some()),
            rtt: plan.is_none_or(|plan| plan.pattern == Pattern::Pingpong),
        };
        let mut lines = self
            .print
            .take()
            .map(|file| RowWriter::new(file, aligned, &source.extras));
        let mut csv = self
            .csv
            .take()
            .map(|file| RowWriter::new(file, RowFormat::Csv, &source.extras));
        let mut analysis =
            Analysis::new(source.facts, source.coverage).for_charts(self.html.is_some());
        // A bar would get in the way of rows on the terminal.
        let (mut progress, mut done) = (
            (self.shows_summary && !self.stdout_is_taken).then(ProgressDisplay::new),
            0u64,
        );
        let streamed = rows.for_each_row(|row| {
            done += 1;
            if let Some(progress) = progress.as_mut().filter(|_| done.is_multiple_of(1 << 20)) {
                progress.update("Summarising rows", done, None);
            }
            analysis.add(row);
            if let Some(csv) = &mut csv {
                csv.write(row);
            }
            if let Some(lines) = &mut lines {
                lines.write(row);
            }
            Ok(())
        });
        drop(progress);

        let mut failures = Vec::new();
        let mut summary = match streamed {
            Ok(()) => {
                [self.print, self.csv] = [lines, csv]
                    .map(|writer| writer?.finish().map_err(|error| failures.push(error)).ok());
                analysis.finish()
            }
            // Figures from some of the rows would pass for the whole, so only the totals are kept.
            Err(error) => {
                // Their files go with them, uncommitted.
                [lines, csv]
                    .into_iter()
                    .flatten()
                    .for_each(|writer| drop(writer.finish()));
                let mut summary = Analysis::new(source.facts, source.coverage).finish();
                let complete = summary
                    .facts
                    .as_mut()
                    .filter(|facts| facts.status == RunStatus::Complete);
                complete
                    .into_iter()
                    .for_each(|facts| facts.mark_failed(&error));
                self.thresholds.clear();
                failures.push(error);
                summary
            }
        };
        if let Some(stop) = check_signals().err().filter(|_| self.heeds_signals)
            && let Some(facts) = summary
                .facts
                .as_mut()
                .filter(|facts| facts.status == RunStatus::Complete)
        {
            failures.insert(0, stop.within("while exporting"));
            facts.mark_failed(&failures[0]);
        }
        summary.notices = source.notices;
        let outcome = self.conclude(&mut summary, failures);
        (summary, outcome)
    }

    /// Writes the exports that need no rows, from a summary that was saved earlier.
    pub fn finish_saved(self, summary: &mut Summary) -> Result<()> {
        self.conclude(summary, Vec::new())
    }

    fn conclude(self, summary: &mut Summary, mut failures: Vec<Error>) -> Result<()> {
        summary.thresholds.clear();
        if summary
            .status()
            .is_none_or(|status| status == RunStatus::Complete)
        {
            failures.extend(summary.require(&self.thresholds).err());
        }
        let is_unread = [&self.print, &self.csv]
            .into_iter()
            .flatten()
            .any(OutputFile::is_unread);
        let saved = [
            self.print.map(OutputFile::commit),
            self.csv
                .map(|csv| commit_trace(csv, self.companion, summary)),
            self.json
                .map(|mut json| json.append_json(summary).and_then(|()| json.commit())),
            self.html.map(|mut page| {
                page.append(html::run_page(summary).as_bytes())
                    .and_then(|()| page.commit())
            }),
        ];
        failures.extend(saved.into_iter().flatten().filter_map(Result::err));
        if self.shows_summary {
            if !self.stdout_is_taken {
                failures.extend(print(&summary_text(summary)).err());
            } else if !is_unread {
                print_aside(&summary_text(summary));
            }
            summary.warnings().for_each(print_warning);
        }
        gravest(failures)
    }
}

/// A trace and its JSON are replaced together or not at all, so that they never describe different runs.
fn commit_trace(
    mut csv: OutputFile,
    companion: Option<OutputFile>,
    summary: &Summary,
) -> Result<()> {
    let Some(mut companion) = companion else {
        return csv.commit();
    };
    csv.seal()?;
    companion.append_json(summary)?;
    companion.seal()?;
    csv.commit()?;
    companion.commit()
}

/// One error that names every failure, and has the exit status of the worst.
fn gravest(mut failures: Vec<Error>) -> Result<()> {
    failures.sort_by_key(|failure| failure.kind() == ErrorKind::Threshold);
    let mut failures = failures.into_iter();
    let Some(worst) = failures.next() else {
        return Ok(());
    };
    Err(failures.fold(worst, |all, other| {
        all.noting(format_args!("also: {other}"))
    }))
}
