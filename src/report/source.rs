//! The pipeline's input, and its passes over the rows.

use crate::error::{Error, Result};
use crate::explain::UsualTimes;
use crate::stats::{Analysis, Coverage, FirstPass, Scope, Summary};
use crate::trace::{Column, OnOneThread, Part, PartChoice, Row, Rows, RunInfo, Warning};

/// Rows, and what else is known about them.
pub struct Source<'a, R: ?Sized> {
    pub rows: &'a R,
    /// `None` for a saved trace without its JSON.
    pub info: Option<&'a RunInfo>,
    pub coverage: Coverage,
    /// The part of the run that the rows are, unless they are all of it.
    pub scope: Option<Scope>,
    /// For a window of a watch: see [`Summary::earlier_times`].
    pub earlier_times: Option<UsualTimes>,
    pub columns: Vec<Column>,
    /// Problems that were found in a saved trace.
    pub notices: Vec<Warning>,
    /// Set if the rows have had it already.
    pub first_pass: Option<FirstPass>,
}

/// There is always a summary, even if reading, exporting or a threshold failed.
#[must_use]
pub struct Finalised {
    pub summary: Summary,
    pub result: Result<()>,
}

impl Finalised {
    pub fn into_result(self) -> Result<Summary> {
        self.result.map(|()| self.summary)
    }
}

impl<'a, R: Rows + ?Sized> Source<'a, R> {
    /// A run that has just been measured.
    pub fn of_run(info: &'a RunInfo, rows: &'a R) -> Self {
        Self {
            rows,
            info: Some(info),
            coverage: Coverage::of_run(&info.plan),
            scope: None,
            earlier_times: None,
            columns: Column::of_run(info),
            notices: Vec::new(),
            first_pass: None,
        }
    }

    /// Only the summary: nothing is judged, written or printed. It takes one core, since polling
    /// threads on this host may still be measuring on the others.
    pub fn summarise(self) -> Finalised {
        let rows = &OnOneThread(self.rows);
        self.with_rows(rows).summarise_on_all_cores()
    }

    pub(super) fn summarise_on_all_cores(self) -> Finalised {
        self.analyse(false, |_, ()| {}, |_, ()| {}, |_| false)
    }

    pub(super) fn with_rows<S>(self, rows: &'a S) -> Source<'a, S> {
        Source {
            rows,
            info: self.info,
            coverage: self.coverage,
            scope: self.scope,
            earlier_times: self.earlier_times,
            columns: self.columns,
            notices: self.notices,
            first_pass: None,
        }
    }

    pub(super) fn analysis(&self) -> Analysis<'a> {
        Analysis::new(self.info, self.coverage).within(self.scope.clone())
    }

    /// Gives each part of the rows to `prepare` on any thread, and then in order to the analysis and
    /// to `visit`, unless the rows have had their first pass. If the rows cannot be read to their end, the summary is marked as failed.
    pub(super) fn analyse<T: Default + Send>(
        mut self,
        for_charts: bool,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        mut visit: impl FnMut(&[Row], &T) + Send,
        needs_excerpt: impl FnOnce(&Summary) -> bool,
    ) -> Finalised {
        let rows = self.rows.for_several_passes();
        let mut result = Ok(());
        let pass = self.first_pass.take().unwrap_or_else(|| {
            let mut pass = FirstPass::new(for_charts);
            let add = |part: Part<'_>, prepared: &T| {
                pass.add(part.rows);
                visit(part.rows, prepared);
                Ok(())
            };
            result = rows.for_each_prepared_part(&PartChoice::all(), prepare, add);
            pass
        });
        let (mut summary, outline) = self.analysis().finish(pass);
        summary.earlier_times = self.earlier_times.take();
        result = result.and_then(|()| summary.add_incidents(&rows, &outline));
        if result.is_ok() && needs_excerpt(&summary) {
            result = summary.add_excerpt(&rows);
        }
        if let Err(error) = &result {
            summary = self.failed_summary(error);
        }
        summary.notices = self.notices;
        Finalised { summary, result }
    }

    /// Keeps only the run's totals, since figures from some rows would be mistaken for the whole.
    fn failed_summary(&self, error: &Error) -> Summary {
        let (mut summary, _) = self.analysis().finish(FirstPass::new(false));
        summary.fail_if_complete(error);
        summary
    }
}
