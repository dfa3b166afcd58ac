//! The first pass over the rows. They come in the trace's order, so only one connection is open at a
//! time. It needs nothing but the rows, so a saved trace can take it while it is checked.

use super::findings::{Pacing, Slowest};
use super::tally::{RowCounts, RowTally, done_ns};
use super::{ConnectionFigures, TimeSlices};
use crate::explain::Outline;
use crate::plan::{Direction, Side};
use crate::trace::{MessageTimes, Row, Status};

#[derive(Default)]
pub(super) struct StreamState {
    pub tally: RowTally,
    /// Each has only its times so far. Its other figures follow from `connection_counts` and the plan.
    pub connections: Vec<ConnectionFigures>,
    pub connection_counts: Vec<RowCounts>,
    pub time_slices: TimeSlices,
    pub slowest: Slowest,
    pub pacing: Pacing,
    /// The first `seq` of the stream's first connection.
    first_seq: Option<u64>,
}

#[derive(Default)]
pub struct FirstPass {
    for_charts: bool,
    streams: [StreamState; 4],
    outline: Outline,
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

impl FirstPass {
    /// `for_charts` also records latency over time, which only the page shows.
    pub fn new(for_charts: bool) -> Self {
        Self {
            for_charts,
            ..Self::default()
        }
    }

    /// Adds the next [`crate::trace::Part`]'s rows.
    pub fn add(&mut self, rows: &[Row]) {
        self.outline.add(rows);
        self.tally_rows(rows);
    }

    /// [`FirstPass::add`] for rows in which no incidents will be looked for.
    pub fn tally_rows(&mut self, rows: &[Row]) {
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

    #[cold]
    fn close_connection(&mut self) {
        let Some((index, connection)) = self.open.take() else {
            return;
        };
        let stream = &mut self.streams[index];
        self.tally.merge_nic_latency();
        // A single row that is not the first message, or connections that start at different
        // messages, show that the trace was filtered.
        self.tally.counts.has_gaps |= self.tally.counts.rows == 1 && self.first_seq > 0;
        stream.connection_counts.push(self.tally.counts);
        stream.connections.push(ConnectionFigures {
            connection,
            figures: self.tally.times(),
        });
        self.tally.counts.has_gaps |=
            *stream.first_seq.get_or_insert(self.first_seq) != self.first_seq;
        self.tally.drain_into(&mut stream.tally);
        self.unsignalled = (0, 0);
    }

    /// The streams come by side, and then by direction.
    pub(super) fn finish(mut self) -> ([StreamState; 4], Outline) {
        self.close_connection();
        (self.streams, self.outline)
    }
}
