//! Narrows a trace to a part of the run: checks what was asked for, and picks the rows.

use std::collections::BTreeSet;

use super::Source;
use crate::error::{Error, Result};
use crate::stats::{Coverage, FirstPass, Scope, Selection, format_connections};
use crate::trace::{AddRow, Part, PartChoice, Row, Rows, Status, gather_parts};
use crate::units::format_moment;

/// More than a send queue holds, so only a trace that cqtrace did not write reaches it.
const MAX_WAITING_ROWS: usize = 1 << 16;

/// Gives each row the time by which it is selected. That is its completion, as in the charts, so
/// that a rate counts what was delivered within the window and not what was queued.
#[derive(Default)]
struct RowTimes {
    /// Consecutive rows that take the time of the completion that follows them.
    waiting: Vec<Row>,
    last_ns: Option<i64>,
}

impl RowTimes {
    fn add(
        &mut self,
        row: &Row,
        visit: &mut impl FnMut(&Row, Option<i64>) -> Result<()>,
    ) -> Result<()> {
        let next = |last: &Row| (last.side, last.connection, last.direction, last.seq + 1);
        let place = (row.side, row.connection, row.direction, row.seq);
        let has_gap = self.waiting.last().is_some_and(|last| next(last) != place);
        if has_gap || self.waiting.len() == MAX_WAITING_ROWS {
            self.release(None, visit)?;
        }
        let done_ns = row.completed_ns.or(row.polled_ns);
        // An unsignalled send is done with the next completion. A lost datagram has only its post,
        // and not even that without the sender's records.
        let waits = row.status == Status::Unsignalled || row.posted_ns.is_none();
        if done_ns.is_none() && waits && row.seq < u64::MAX {
            self.waiting.push(row.clone());
            return Ok(());
        }
        self.release(done_ns, visit)?;
        self.last_ns = done_ns.or(row.posted_ns);
        visit(row, self.last_ns)
    }

    fn release(
        &mut self,
        done_ns: Option<i64>,
        visit: &mut impl FnMut(&Row, Option<i64>) -> Result<()>,
    ) -> Result<()> {
        for row in self.waiting.drain(..) {
            visit(&row, done_ns.or(row.posted_ns).or(self.last_ns))?;
        }
        Ok(())
    }
}

fn for_each_timed_row(
    rows: &(impl Rows + ?Sized),
    mut visit: impl FnMut(&Row, Option<i64>) -> Result<()> + Send,
) -> Result<()> {
    let mut times = RowTimes::default();
    rows.for_each_part(|rows| rows.iter().try_for_each(|row| times.add(row, &mut visit)))?;
    times.release(None, &mut visit)
}

fn selects(selection: &Selection, row: &Row, time_ns: Option<i64>) -> bool {
    selection.has_connection(row.connection)
        && time_ns.map_or(!selection.limits_time(), |time| selection.has_time(time))
}

/// The rows that a selection keeps.
pub(super) struct SelectedRows<'a, R: ?Sized> {
    pub all: &'a R,
    pub selection: &'a Selection,
}

fn if_selected(
    selection: &Selection,
    mut visit: impl FnMut(&Row) -> Result<()>,
) -> impl FnMut(&Row, Option<i64>) -> Result<()> {
    move |row, time_ns| {
        if selects(selection, row, time_ns) {
            visit(row)?;
        }
        Ok(())
    }
}

impl<R: Rows + ?Sized> Rows for SelectedRows<'_, R> {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        let mut visit = if_selected(self.selection, visit);
        let mut times = RowTimes::default();
        self.all.for_each_row(|row| times.add(row, &mut visit))?;
        times.release(None, &mut visit)
    }

    fn for_each_prepared_part<T: Default + Send>(
        &self,
        choice: &PartChoice,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
    ) -> Result<()> {
        let rows =
            |add: &mut AddRow<'_>| for_each_timed_row(self.all, if_selected(self.selection, add));
        gather_parts(rows, choice, prepare, visit)
    }
}

/// What a trace has to select from.
#[derive(Default)]
struct Extent {
    /// The first time, and the one after the last.
    times: Option<(i64, i64)>,
    connections: BTreeSet<u32>,
}

impl Extent {
    fn cover(&mut self, start_ns: i64, end_ns: i64) {
        let (start, end) = self.times.unwrap_or((start_ns, end_ns));
        self.times = Some((start.min(start_ns), end.max(end_ns)));
    }

    fn add(&mut self, row: &Row, time_ns: Option<i64>) {
        if self.connections.last() != Some(&row.connection) {
            self.connections.insert(row.connection);
        }
        if let Some(time_ns) = time_ns {
            let began = [row.scheduled_ns, row.posted_ns].into_iter().flatten();
            self.cover(began.fold(time_ns, i64::min), time_ns + 1);
        }
    }

    /// Corrects the rows' own extent with what else is known of the run.
    fn complete(&mut self, source: &Source<'_, impl Rows + ?Sized>) {
        if source.coverage != Coverage::Partial && self.times.is_some() {
            // A timed run that stalled until its end has no rows there.
            for totals in source.info.iter().flat_map(|info| &info.totals) {
                if let Some((from, until)) = totals.timed_from_ns.zip(totals.timed_until_ns) {
                    self.cover(from, until);
                }
            }
        }
        if let Some(earlier) = &source.scope
            && let Some((from, to)) = earlier.selection.from_ns.zip(earlier.selection.to_ns)
        {
            self.times = match self.times {
                Some((start, end)) if earlier.has_lost_rows() => {
                    Some((start.max(from), end.min(to)))
                }
                _ => Some((from, to)),
            };
        }
    }

    fn check_connections(&self, asked: &[u32]) -> Result<()> {
        let is_absent = |connection: &u32| !self.connections.contains(connection);
        let absent: Vec<u32> = asked.iter().copied().filter(is_absent).collect();
        if absent.is_empty() {
            return Ok(());
        }
        let present = Vec::from_iter(self.connections.iter().copied());
        let message = format!("the trace has no {}", format_connections(&absent));
        Err(Error::usage(message).help(format!("it has {}", format_connections(&present))))
    }

    /// The part of the time that was asked for which the trace covers.
    fn clip(&self, asked: &Selection) -> Result<(i64, i64)> {
        let (start, end) = self.times.ok_or_else(|| {
            Error::usage("the trace has no times, so --from and --to select nothing")
                .help("leave them out; a run with --timestamps off records no times")
        })?;
        let from = asked.from_ns.map_or(start, |from| from.max(start));
        let to = asked.to_ns.map_or(end, |to| to.min(end));
        if from < to {
            return Ok((from, to));
        }
        let [start, end] = [start, end].map(format_moment);
        let times = Selection {
            connections: None,
            ..asked.clone()
        };
        Err(Error::usage(format!(
            "the selection ({times}) lies outside the trace, which runs from {start} to {end}"
        ))
        .help("give times since the run's start, each with its unit, as in --from 250ms"))
    }
}

/// Fits what was `asked` for to the trace, in a pass over all its rows. A trace that was narrowed
/// before is narrowed further.
pub(super) fn scope_of(
    source: &Source<'_, impl Rows + ?Sized>,
    asked: &Selection,
) -> Result<Scope> {
    let mut pass = FirstPass::new(false);
    let mut extent = Extent::default();
    let mut has_selected_rows = false;
    for_each_timed_row(source.rows, |row, time_ns| {
        pass.tally_rows(std::slice::from_ref(row));
        extent.add(row, time_ns);
        has_selected_rows |= selects(asked, row, time_ns);
        Ok(())
    })?;
    if extent.connections.is_empty() {
        return Err(Error::usage("the trace has no rows to select from")
            .help("leave out --from, --to and --connection"));
    }
    extent.complete(source);

    let earlier = source.scope.as_ref().map(|scope| &scope.selection);
    let mut selection = earlier.cloned().unwrap_or_default();
    if let Some(connections) = &asked.connections {
        extent.check_connections(connections)?;
        selection.connections = Some(connections.clone());
    }
    if asked.limits_time() || selection.limits_time() {
        let (from, to) = extent.clip(asked)?;
        (selection.from_ns, selection.to_ns) = (Some(from), Some(to));
    }
    if !has_selected_rows {
        return Err(Error::usage(format!(
            "no message completed within the selection ({selection})"
        ))
        .help("widen it; the messages that a stall holds up complete after it"));
    }
    let has_the_end = (selection.to_ns.zip(extent.times)).is_none_or(|(to, (_, end))| to == end);
    // No row says which connections the unsent messages were due on.
    let has_the_unsent = has_the_end && selection.connections.is_none();
    let (whole, _) = source.analysis().finish(pass);
    let mut scope = Scope::new(selection, &whole);
    if !has_the_unsent {
        scope.usual.forget_unsent();
    }
    Ok(scope)
}
