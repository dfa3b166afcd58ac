//! The pipeline: stream the rows once, judge the thresholds, commit the files, print the summary.

use super::{Finalised, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::os::check_signals;
use crate::output::export::{ExportPaths, Exports, Lines, Needs, PendingExports};
use crate::output::run::{Verbosity, summary_text, warnings_text};
use crate::output::{ProgressDisplay, print, print_error, print_to_stderr};
use crate::stats::{Summary, Threshold};
use crate::trace::{Row, Rows, RunStatus, Trace};

const MIN_ROWS_FOR_PROGRESS: u64 = 1 << 20;

/// Everything that is to be made of a run.
pub struct Outputs {
    pub exports: Exports,
    pub thresholds: Vec<Threshold>,
    /// Whether to print the summary and the warnings.
    pub shows_summary: bool,
    pub verbosity: Verbosity,
}

impl Outputs {
    /// Only these files: nothing is judged or printed.
    pub fn files(paths: &ExportPaths) -> Result<Self> {
        Ok(Self {
            exports: Exports::open(paths)?,
            thresholds: Vec::new(),
            shows_summary: false,
            verbosity: Verbosity::Brief,
        })
    }

    fn summary_destination(&self) -> SummaryDestination {
        if !self.shows_summary {
            SummaryDestination::Nowhere
        } else if self.exports.takes_stdout() {
            SummaryDestination::Stderr
        } else {
            SummaryDestination::Stdout
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SummaryDestination {
    Nowhere,
    Stdout,
    /// An export has taken standard output.
    Stderr,
}

/// Makes all of `outputs` from `source`. A failed export or a missed threshold is reported in the
/// result, and does not stop the rest.
pub fn finalise(source: Source<'_, impl Rows + ?Sized>, outputs: Outputs) -> Finalised {
    Uncommitted::stream(source, outputs).commit()
}

/// [`finalise`] for a command that makes one run, so that the run's failure is the command's.
pub fn finalise_run(trace: &Trace, outputs: Outputs) -> Result<()> {
    let source = Source::of_run(&trace.info, trace);
    let Some(failure) = &trace.error else {
        let mut uncommitted = Uncommitted::stream(source, outputs);
        uncommitted.record_interruption();
        return uncommitted.commit().result;
    };
    // Exporting can take long, so the cause is shown first.
    print_error(failure);
    if let Err(error) = finalise(source, outputs).result {
        print_error(&error);
    }
    Err(failure.clone().already_shown())
}

/// [`finalise`] for a saved summary, which has no rows to stream.
pub(super) fn finalise_summary(summary: Summary, outputs: Outputs) -> Finalised {
    let uncommitted = Uncommitted {
        destination: outputs.summary_destination(),
        exports: outputs.exports.start(&[], None),
        thresholds: outputs.thresholds,
        verbosity: outputs.verbosity,
        summary,
        failures: Vec::new(),
    };
    uncommitted.commit()
}

/// The state between the pipeline's two stages: the rows are written, and no file is committed.
struct Uncommitted {
    summary: Summary,
    exports: PendingExports,
    thresholds: Vec<Threshold>,
    destination: SummaryDestination,
    verbosity: Verbosity,
    failures: Vec<Error>,
}

impl Uncommitted {
    fn stream(mut source: Source<'_, impl Rows + ?Sized>, outputs: Outputs) -> Self {
        let destination = outputs.summary_destination();
        let [has_charts, has_timeline] =
            [Needs::Charts, Needs::Excerpt].map(|needs| outputs.exports.needs(needs));
        let needs_excerpt = |summary: &Summary| {
            has_timeline || has_charts && !summary.listed_incidents().is_empty()
        };
        let plan = source.info.map(|info| &info.plan);
        let mut exports = outputs.exports.start(&source.columns, plan);
        if exports.takes_rows() {
            source.first_pass = None;
        }

        // A bar would get in the way of rows on the terminal.
        let mut progress = (destination == SummaryDestination::Stdout).then(ProgressDisplay::new);
        let mut written = 0;
        let formats = exports.line_formats();
        let encode = |rows: &[Row], lines: &mut Lines| formats.encode(rows, lines);
        let write = |rows: &[Row], lines: &Lines| {
            exports.write_rows(rows, lines);
            written += rows.len() as u64;
            if let Some(progress) = &mut progress
                && written >= MIN_ROWS_FOR_PROGRESS
            {
                progress.update("Summarising rows", written, None);
            }
        };
        let Finalised { summary, result } =
            source.analyse(has_charts, encode, write, needs_excerpt);
        drop(progress);

        let mut thresholds = outputs.thresholds;
        let failures = match result {
            Ok(()) => exports.flush_rows(),
            Err(error) => {
                exports.discard_rows();
                thresholds.clear();
                vec![error]
            }
        };
        Self {
            summary,
            exports,
            thresholds,
            destination,
            verbosity: outputs.verbosity,
            failures,
        }
    }

    /// If a signal came while the rows were written, marks a complete run as interrupted.
    fn record_interruption(&mut self) {
        if let Err(signal) = check_signals()
            && self.summary.status() == Some(RunStatus::Complete)
        {
            let error = signal.within("while exporting");
            self.summary.fail_if_complete(&error);
            self.failures.insert(0, error);
        }
    }

    fn commit(self) -> Finalised {
        let Self {
            mut summary,
            exports,
            thresholds,
            destination,
            verbosity,
            mut failures,
        } = self;
        summary.thresholds.clear();
        if matches!(summary.status(), None | Some(RunStatus::Complete)) {
            failures.extend(summary.require(&thresholds).err());
        }

        let reader_has_closed = exports.reader_has_closed();
        failures.extend(exports.commit(&summary));

        let text = || summary_text(&summary, verbosity);
        match destination {
            SummaryDestination::Stdout => failures.extend(print(&text()).err()),
            // After `| head`, the summary would push the wanted rows off the screen.
            SummaryDestination::Stderr if !reader_has_closed => print_to_stderr(&text()),
            SummaryDestination::Stderr | SummaryDestination::Nowhere => {}
        }
        if destination != SummaryDestination::Nowhere {
            print_to_stderr(&warnings_text(&summary, verbosity));
        }
        Finalised {
            summary,
            result: combine(failures),
        }
    }
}

/// One error that names every failure. A missed threshold sets the exit status only if it is alone.
fn combine(mut failures: Vec<Error>) -> Result<()> {
    failures.sort_by_key(|failure| failure.kind() == ErrorKind::Threshold);
    let combined = failures
        .into_iter()
        .reduce(|all, other| all.noting(format_args!("also: {other}")));
    match combined {
        Some(error) => Err(error),
        None => Ok(()),
    }
}
