//! One pass over the rows. They come in the trace's order, so only one connection is open at a
//! time.

use super::findings::{MIN_STALL_NS, Pacing, Slowest};
use super::tally::{RowTally, done_ns};
use super::window::TimeWindow;
use super::{
    ConnectionFigures, Coverage, Figures, Interval, Measure, SCHEMA, Scope, Standout, Stream,
    Summary, TimeSlices,
};
use crate::error::Result;
use crate::explain::Outline;
use crate::plan::{Direction, Plan, Side, Timestamps};
use crate::trace::{MessageTimes, Row, Rows, RunInfo, Status, StreamTotals, WarningCode};

/// The summary of a run, with the data for its charts. Tests and fuzzers use this.
pub fn summarise(info: &RunInfo, rows: &(impl Rows + ?Sized)) -> Result<Summary> {
    Analysis::new(Some(info), Coverage::of_run(&info.plan)).of_rows(rows)
}

#[derive(Default)]
struct StreamState {
    tally: RowTally,
    connections: Vec<ConnectionFigures>,
    time_slices: TimeSlices,
    slowest: Slowest,
    pacing: Pacing,
    /// The first `seq` of the stream's first connection.
    first_seq: Option<u64>,
}

pub struct Analysis<'a> {
    info: Option<&'a RunInfo>,
    coverage: Coverage,
    scope: Option<Scope>,
    for_charts: bool,
    streams: [StreamState; 4],
    /// The stream and connection of the last row.
    open: Option<(usize, u32)>,
    tally: RowTally,
    first_seq: u64,
    last_seq: u64,
    /// The number and bytes of the unsignalled messages that the next completion covers.
    unsignalled: (u64, u64),
}

fn stream_index(side: Side, direction: Direction) -> usize {
    2 * side as usize + direction as usize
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
            for_charts: true,
            streams: Default::default(),
            open: None,
            tally: RowTally::default(),
            first_seq: 0,
            last_seq: 0,
            unsignalled: (0, 0),
        }
    }

    /// Whether to record latency over time, which only the page shows.
    #[must_use]
    pub fn for_charts(self, for_charts: bool) -> Self {
        Self { for_charts, ..self }
    }

    /// Says that the rows are a selection from the run's.
    #[must_use]
    pub fn within(self, scope: Option<Scope>) -> Self {
        Self { scope, ..self }
    }

    pub fn of_rows(mut self, rows: &(impl Rows + ?Sized)) -> Result<Summary> {
        let rows = &rows.for_several_passes();
        let mut outline = Outline::default();
        rows.for_each_part(|rows| {
            self.add(rows);
            outline.add(rows);
            Ok(())
        })?;
        let mut summary = self.finish();
        summary.add_incidents(rows, &outline)?;
        summary.add_excerpt(rows)?;
        Ok(summary)
    }

    pub fn add(&mut self, rows: &[Row]) {
        for row in rows {
            let index = stream_index(row.side, row.direction);
            if self.open == Some((index, row.connection)) {
                self.tally.counts.has_gaps |= row.seq.wrapping_sub(self.last_seq) > 1;
            } else {
                self.close_connection();
                self.open = Some((index, row.connection));
                self.first_seq = row.seq;
            }
            self.last_seq = row.seq;
            self.tally.add(row);

            if let (Some(scheduled), Some(posted), Direction::Tx) =
                (row.scheduled_ns, row.posted_ns, row.direction)
            {
                self.streams[index].pacing.add(row, scheduled, posted);
            }
            if row.status == Status::Ok {
                self.add_completion(index, row);
            } else if row.status == Status::Unsignalled {
                self.unsignalled.0 += 1;
                self.unsignalled.1 += u64::from(row.bytes);
            }
        }
    }

    #[inline(always)]
    fn add_completion(&mut self, index: usize, row: &Row) {
        let stream = &mut self.streams[index];
        if let Some(done) = done_ns(row) {
            let (messages, bytes) = std::mem::take(&mut self.unsignalled);
            let slice = stream.time_slices.slice_at(done);
            slice.messages += messages + 1;
            slice.bytes += bytes + u64::from(row.bytes);
            if self.for_charts
                && let Some(times) = MessageTimes::of(row)
            {
                slice.add_time(times.transit_ns, times.total_ns(), row.connection, row.seq);
            }
        }
        stream.slowest.offer(row);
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
    fn window_of_rows(&self, tally: &RowTally) -> Option<TimeWindow> {
        // A gap that the run itself left, as UD ping-pong does after a loss, hides no message.
        let has_all_rows =
            !self.is_sampled() && (self.coverage == Coverage::Whole || !tally.counts.has_gaps);
        tally.window().filter(|_| has_all_rows)
    }

    /// The figures that the rows alone give, without the throughput. Sampled rows give no counts.
    fn figures(&self, tally: &RowTally) -> Figures {
        if self.is_sampled() {
            tally.times()
        } else {
            tally.figures()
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
        tally: &RowTally,
    ) -> (Figures, Option<TimeWindow>) {
        let mut figures = self.figures(tally);
        let selected = self
            .intact_scope()
            .and_then(|scope| scope.selection.window());
        let window = match self.intact_scope() {
            Some(scope) => selected
                .or(tally.window())
                .filter(|_| scope.is_timed(side, direction)),
            None => self.window_of_rows(tally),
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

    #[cold]
    fn close_connection(&mut self) {
        if let Some((index, connection)) = self.open.take() {
            self.tally.merge_nic_latency();
            // A single row that is not the first message, or connections that start at different
            // messages, show that the trace was filtered.
            self.tally.counts.has_gaps |= self.tally.counts.rows == 1 && self.first_seq > 0;
            let (figures, _) =
                self.figures_of_part(Side::ALL[index / 2], Direction::ALL[index % 2], &self.tally);
            self.tally.counts.has_gaps |=
                *self.streams[index].first_seq.get_or_insert(self.first_seq) != self.first_seq;
            self.streams[index].connections.push(ConnectionFigures {
                connection,
                figures,
            });
            self.tally.drain_into(&mut self.streams[index].tally);
            self.unsignalled = (0, 0);
        }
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
            return self.figures_of_part(side, direction, tally);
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
            _ if tally.counts.rows > 0 => (self.figures(tally), self.window_of_rows(tally)),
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

    pub fn finish(mut self) -> Summary {
        self.close_connection();
        let names = Side::ALL.iter().flat_map(|&side| {
            Direction::ALL
                .iter()
                .map(move |&direction| (side, direction))
        });
        let states = std::mem::take(&mut self.streams);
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
        Summary {
            schema: SCHEMA,
            info: self.info.cloned(),
            coverage: self.coverage,
            selection: self.scope.as_ref().map(|scope| scope.selection.clone()),
            whole_run_times: self.scope.as_ref().map(|scope| scope.usual.clone()),
            notices: Vec::new(),
            thresholds: Vec::new(),
            incidents: None,
            incidents_omitted: 0,
            streams: streams.collect(),
            excerpt: Default::default(),
        }
    }
}
