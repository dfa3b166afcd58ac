//! Makes a summary from the first pass over the rows, and from what else is known of the run.

use super::findings::MIN_STALL_NS;
use super::first_pass::{FirstPass, StreamState};
use super::tally::{RowCounts, RowTally};
use super::window::TimeWindow;
use super::{
    Coverage, Figures, Interval, Measure, SCHEMA, Scope, Standout, Stream, Summary, TimeSlices,
};
use crate::error::Result;
use crate::explain::Outline;
use crate::plan::{Direction, Plan, Side, Timestamps};
use crate::trace::{Rows, RunInfo, StreamTotals, WarningCode};

/// The summary of a run, with the data for its charts. Tests and fuzzers use this.
pub fn summarise(info: &RunInfo, rows: &(impl Rows + ?Sized)) -> Result<Summary> {
    Analysis::new(Some(info), Coverage::of_run(&info.plan)).of_rows(rows)
}

pub struct Analysis<'a> {
    info: Option<&'a RunInfo>,
    coverage: Coverage,
    scope: Option<Scope>,
}

/// Extends a stream's time slices over a stall before its first completion, and over the rest of a
/// timed run after its last.
fn extend_over_stalls(
    time_slices: &mut TimeSlices,
    window: TimeWindow,
    figures: &Figures,
    timed: Option<TimeWindow>,
) {
    let Some(first_done_ns) = time_slices.first_ns() else {
        return;
    };
    // Nothing can complete until one latency after the first post, so that wait is not a stall.
    let usual_ns = figures.latency_ns.map_or(0, |latency| latency.p50.max(0));
    let expected_ns = window.start_ns.saturating_add(usual_ns);
    if first_done_ns.saturating_sub(expected_ns) >= MIN_STALL_NS {
        time_slices.stretch_to(expected_ns);
    }
    if let Some(timed) = timed {
        time_slices.stretch_to(timed.end_ns);
    }
}

impl<'a> Analysis<'a> {
    pub fn new(info: Option<&'a RunInfo>, coverage: Coverage) -> Self {
        Self {
            info,
            coverage,
            scope: None,
        }
    }

    /// Says that the rows are a selection from the run's.
    #[must_use]
    pub fn within(self, scope: Option<Scope>) -> Self {
        Self { scope, ..self }
    }

    pub fn of_rows(&self, rows: &(impl Rows + ?Sized)) -> Result<Summary> {
        let rows = &rows.for_several_passes();
        let mut pass = FirstPass::new(true);
        rows.for_each_part(|rows| {
            pass.add(rows);
            Ok(())
        })?;
        let (mut summary, outline) = self.finish(pass);
        summary.add_incidents(rows, &outline)?;
        summary.add_excerpt(rows)?;
        Ok(summary)
    }

    fn is_sampled(&self) -> bool {
        self.info.is_some_and(|info| info.plan.sample > 1)
    }

    /// The selection, if all of its rows are there. Otherwise they are analysed as any filtered
    /// trace is.
    fn intact_scope(&self) -> Option<&Scope> {
        self.scope.as_ref().filter(|scope| !scope.has_lost_rows())
    }

    /// The throughput window of these rows, unless some of the messages in it have no row.
    fn window_of_rows(&self, counts: &RowCounts) -> Option<TimeWindow> {
        // A gap that the run itself left, as UD ping-pong does after a loss, hides no message.
        let has_all_rows =
            !self.is_sampled() && (self.coverage == Coverage::Whole || !counts.has_gaps);
        counts.window().filter(|_| has_all_rows)
    }

    /// The figures that the rows alone give, without the throughput. Sampled rows give no counts.
    fn figures(&self, times: Figures, counts: &RowCounts) -> Figures {
        if self.is_sampled() {
            times
        } else {
            counts.with_times(times)
        }
    }

    /// The figures and the window of some of a stream's rows: a connection's, or a selection's.
    ///
    /// A selected time is the window. Otherwise, in a timed run it is at least the duration. The
    /// whole stream's is not used, since connections finish their warm-ups at different times.
    fn figures_of_part(
        &self,
        side: Side,
        direction: Direction,
        times: Figures,
        counts: &RowCounts,
    ) -> (Figures, Option<TimeWindow>) {
        let mut figures = self.figures(times, counts);
        let selected = self
            .intact_scope()
            .and_then(|scope| scope.selection.window());
        let window = match self.intact_scope() {
            Some(scope) => selected
                .or(counts.window())
                .filter(|_| scope.is_timed(side, direction)),
            None => self.window_of_rows(counts),
        };
        if let Some(window) = window {
            let is_timed = self
                .totals(side, direction)
                .and_then(TimeWindow::of_timed_run)
                .is_some();
            let duration_ns = self
                .info
                .and_then(|info| info.plan.duration_ns)
                .filter(|_| is_timed && selected.is_none());
            figures.set_window(window.length_ns().max(duration_ns.unwrap_or(0) as i64));
        }
        let window = window.filter(|_| figures.window_ns.is_some());
        (figures, window)
    }

    /// The polling loop's totals for a stream, unless the trace has lost rows since.
    fn totals(&self, side: Side, direction: Direction) -> Option<&StreamTotals> {
        let info = self.info.filter(|_| self.coverage != Coverage::Partial)?;
        info.totals
            .iter()
            .find(|totals| (totals.side, totals.direction) == (side, direction))
    }

    /// A stream's figures, and the window of its throughput if it has one.
    fn stream_figures(
        &self,
        side: Side,
        direction: Direction,
        tally: &RowTally,
    ) -> (Figures, Option<TimeWindow>) {
        if let Some(scope) = self.intact_scope() {
            if tally.counts.rows == 0 && !scope.is_counted(side, direction) {
                return (Figures::default(), None);
            }
            return self.figures_of_part(side, direction, tally.times(), &tally.counts);
        }
        let rows_are_complete = tally.counts.rows > 0
            && self.info.is_none_or(|info| {
                info.plan.sample == 1 && info.plan.timestamps != Timestamps::Off
            });
        let totals = self.totals(side, direction);
        let (mut figures, mut window) = match totals {
            Some(totals) if !rows_are_complete => (
                self.figures_of_totals(totals, tally),
                self.window_of_totals(totals),
            ),
            _ if tally.counts.rows > 0 => (
                self.figures(tally.times(), &tally.counts),
                self.window_of_rows(&tally.counts),
            ),
            _ => (Figures::default(), None),
        };
        if let Some(timed) = totals.and_then(TimeWindow::of_timed_run) {
            window = window.map(|window| window.covering(timed));
        }
        figures.set_window(window.map_or(0, TimeWindow::length_ns));
        if direction == Direction::Rx && !rows_are_complete && figures.window_ns.is_some() {
            // The window spans two clocks, even if no row has a time.
            figures.clock_bound_ns = figures
                .clock_bound_ns
                .or(self.info.and_then(|info| info.clock.offset_bound_ns));
        }
        let window = window.filter(|_| figures.window_ns.is_some());
        (figures, window)
    }

    fn figures_of_totals(&self, totals: &StreamTotals, tally: &RowTally) -> Figures {
        Figures {
            messages: Some(totals.messages),
            bytes: self
                .info
                .and_then(|info| totals.messages.checked_mul(info.plan.size.into())),
            lost: Some(totals.lost),
            errors: Some(totals.errors),
            duplicates: Some(totals.duplicates),
            unexpected: Some(totals.unexpected),
            ..tally.times()
        }
    }

    fn window_of_totals(&self, totals: &StreamTotals) -> Option<TimeWindow> {
        if totals.messages == 0 {
            return Some(TimeWindow::EMPTY);
        }
        let sender = if totals.direction == Direction::Tx {
            totals.side
        } else {
            totals.side.other()
        };
        let start_ns = totals
            .first_posted_ns
            .or_else(|| self.totals(sender, Direction::Tx)?.first_posted_ns)?;
        Some(TimeWindow {
            start_ns,
            end_ns: totals.last_polled_ns?,
        })
    }

    fn stream(&self, side: Side, direction: Direction, mut state: StreamState) -> Stream {
        for (connection, counts) in state.connections.iter_mut().zip(&state.connection_counts) {
            let times = std::mem::take(&mut connection.figures);
            (connection.figures, _) = self.figures_of_part(side, direction, times, counts);
        }
        let (figures, window) = self.stream_figures(side, direction, &state.tally);
        let totals = self.totals(side, direction);
        let unsent = totals.and_then(|totals| totals.unsent);
        let selection = self.scope.as_ref().map(|scope| &scope.selection);
        let is_time_selected = self
            .intact_scope()
            .is_some_and(|scope| scope.selection.limits_time());
        if let Some(window) = window
            && is_time_selected
        {
            state.time_slices.stretch_to(window.start_ns);
            state.time_slices.stretch_to(window.end_ns - 1);
        } else if let Some(window) = window {
            extend_over_stalls(
                &mut state.time_slices,
                window,
                &figures,
                totals.and_then(TimeWindow::of_timed_run),
            );
        }
        let plan = self.info.map(|info| &info.plan);
        let paced = plan.filter(|plan| direction == Direction::Tx && plan.is_paced(side));
        let mut rate = state.pacing.pace(paced.and_then(|plan| plan.rate));
        // A pace computed from the rows needs their times, and misses the end of a run that stopped
        // sending early, or a stall at the edge of a selected time. In those cases the stream's
        // throughput is used.
        let is_cut_short = match unsent {
            Some(unsent) => unsent > 0,
            // Release 0.1.0 gave only a warning, which does not say which end fell behind.
            None => self.info.is_some_and(|info| {
                !info.plan.is_paced(side.other()) && info.has_warning(WarningCode::ScheduleCutShort)
            }),
        };
        let rows_lack_the_pace =
            |plan: &&Plan| plan.timestamps == Timestamps::Off || is_cut_short || is_time_selected;
        if let Some(rate) = &mut rate
            && let Some(plan) = paced.filter(rows_lack_the_pace)
        {
            let listed = selection.and_then(|selection| selection.connections.as_ref());
            let connections = listed.map_or(plan.connections as usize, Vec::len);
            rate.achieved = figures
                .messages_per_second
                .map(|all| all / connections as f64);
        }
        if let Some(plan) = paced
            && let Some(window) = window
            && is_cut_short
        {
            let until_ns = totals.and_then(|totals| totals.timed_until_ns);
            let ends_earlier =
                is_time_selected && until_ns.is_some_and(|until| window.end_ns < until);
            if plan.sample == 1 && selection.is_none() {
                state.pacing.end_unfinished(plan, window.end_ns);
            } else if !ends_earlier {
                // A sample or a selection hides the last post, so the stall at the end cannot be
                // measured, and it may be the longest.
                state.pacing.stall = None;
            }
        }
        let has_round_trips = figures.rtt_ns.is_some();
        let headline = state.tally.histogram(if has_round_trips {
            Measure::Rtt
        } else {
            Measure::Latency
        });
        let sample = plan.map_or(1, |plan| plan.sample);
        // A sample can leave out the completion that tells when an unsignalled message was done.
        let is_timed = figures.window_ns.is_some()
            && (sample == 1 || plan.is_some_and(|plan| plan.signal_every == 1));
        // No row says where in the run these were, so a selection has them only if there were none.
        let of_selection =
            |total: Option<u64>| total.filter(|&total| total == 0 || selection.is_none());
        Stream {
            side,
            direction,
            reordered: of_selection(totals.map(|totals| totals.reordered)),
            unsent: of_selection(unsent),
            rate,
            stall: state.pacing.stall,
            worst_interval: is_timed
                .then(|| Interval::worst(&state.time_slices, sample))
                .flatten(),
            standout: Standout::find(
                &state.connections,
                direction == Direction::Rx && !has_round_trips,
            ),
            slowest: state.slowest.0,
            histogram: headline.bins(),
            tail: headline.tail(),
            connections: state.connections,
            time_slices: state.time_slices,
            figures,
        }
    }

    /// The summary has no incidents yet. The outline is for finding them.
    pub fn finish(&self, pass: FirstPass) -> (Summary, Outline) {
        let (states, outline) = pass.finish();
        let names = Side::ALL.iter().flat_map(|&side| {
            Direction::ALL
                .iter()
                .map(move |&direction| (side, direction))
        });
        let streams = names.zip(states).filter_map(|((side, direction), state)| {
            let planned = self
                .info
                .is_some_and(|info| info.plan.has_stream(side, direction));
            let is_counted = self
                .scope
                .as_ref()
                .is_some_and(|scope| scope.is_counted(side, direction));
            (planned || is_counted || state.tally.counts.rows > 0)
                .then(|| self.stream(side, direction, state))
        });
        let summary = Summary {
            schema: SCHEMA,
            info: self.info.cloned(),
            coverage: self.coverage,
            selection: self.scope.as_ref().map(|scope| scope.selection.clone()),
            whole_run_times: self.scope.as_ref().map(|scope| scope.usual.clone()),
            earlier_times: None,
            notices: Vec::new(),
            thresholds: Vec::new(),
            incidents: None,
            incidents_omitted: 0,
            omitted_causes: Vec::new(),
            streams: streams.collect(),
            excerpt: Default::default(),
        };
        (summary, outline)
    }
}
