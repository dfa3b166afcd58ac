//! A bounded choice of a run's rows, for the page's close views and for Perfetto.
//!
//! A short run keeps every row. A long one keeps its worst incidents and their surroundings. Rows
//! are chosen by their message's post and `seq`, which both ends share, so a send stays with its receive.

use std::collections::HashSet;
use std::ops::Range;

use super::Summary;
use crate::error::Result;
use crate::plan::{Direction, Side};
use crate::trace::{MessageTimes, Row, Rows, Status, clamp_time};

const MAX_ROWS: usize = 200_000;
/// The number of incidents, from the worst on, whose rows a long run keeps.
pub const MAX_EXCERPTED_INCIDENTS: usize = 20;
const MIN_MARGIN_NS: i64 = 2_000_000;
/// The rank of a row that is never dropped.
const TOP_RANK: u32 = u64::BITS;

/// The part of a row that is drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExcerptRow {
    pub side: Side,
    pub direction: Direction,
    pub connection: u32,
    pub seq: u64,
    pub status: Status,
    pub posted_ns: Option<i64>,
    pub completed_ns: Option<i64>,
    pub polled_ns: Option<i64>,
    pub latency_ns: Option<i64>,
    pub clock_bound_ns: Option<i64>,
    /// When it was due, or else posted; for a round trip, when the request was.
    pub began_ns: i64,
    /// From then until its poll.
    pub total_ns: Option<i64>,
}

impl ExcerptRow {
    fn of(row: &Row) -> Option<Self> {
        let times = MessageTimes::of(row);
        let began_ns = (row.scheduled_ns)
            .or(times.and_then(|times| times.posted_ns))
            .or(row.posted_ns)
            .or(row.polled_ns)?;
        Some(Self {
            side: row.side,
            direction: row.direction,
            connection: row.connection,
            seq: row.seq,
            status: row.status,
            posted_ns: row.posted_ns,
            completed_ns: row.completed_ns,
            polled_ns: row.polled_ns,
            latency_ns: row.latency_ns,
            clock_bound_ns: row.clock_bound_ns,
            began_ns: clamp_time(began_ns),
            total_ns: times.map(|times| times.total_ns()),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Excerpt {
    pub rows: Vec<ExcerptRow>,
    /// Whether rows were left out for lack of room.
    pub is_partial: bool,
}

/// An incident's period, and a quarter as much again on each side.
pub fn surroundings(period: &Range<i64>) -> Range<i64> {
    let margin_ns = ((period.end - period.start) / 4).max(MIN_MARGIN_NS);
    period.start - margin_ns..period.end + margin_ns
}

/// Holds up to `room` rows. When it is full, it drops those of the lowest rank.
struct RankedRows {
    room: usize,
    min_rank: u32,
    rows: Vec<(u32, ExcerptRow)>,
}

impl RankedRows {
    fn new(room: usize) -> Self {
        Self {
            room,
            min_rank: 0,
            rows: Vec::new(),
        }
    }

    fn offer(&mut self, rank: u32, row: ExcerptRow) {
        if rank >= self.min_rank {
            self.rows.push((rank, row));
        }
        while self.rows.len() > self.room && self.min_rank < TOP_RANK {
            self.min_rank += 1;
            self.rows.retain(|(rank, _)| *rank >= self.min_rank);
        }
        self.rows.truncate(self.room);
    }
}

/// The rows that are kept for one incident.
struct Window {
    period: Range<i64>,
    around: Range<i64>,
    /// Thinned to every second message, then every fourth, and so on.
    during: RankedRows,
    /// Cut to those nearest to the period.
    beside: RankedRows,
}

impl Window {
    fn new(period: Range<i64>, around: Range<i64>, room: usize) -> Self {
        Self {
            period,
            around,
            during: RankedRows::new(room / 2),
            beside: RankedRows::new(room / 2),
        }
    }

    fn covers(&self, time_ns: i64) -> bool {
        (self.period.start..=self.period.end).contains(&time_ns)
    }

    fn offer(&mut self, row: ExcerptRow, is_notable: bool) {
        if self.covers(row.began_ns) {
            let rank = match row.seq {
                _ if is_notable => TOP_RANK,
                0 => TOP_RANK - 1,
                seq => seq.trailing_zeros(),
            };
            self.during.offer(rank, row);
        } else {
            let distance = (self.period.start - row.began_ns).max(row.began_ns - self.period.end);
            self.beside.offer(distance.leading_zeros(), row);
        }
    }
}

impl Summary {
    fn windows(&self) -> Vec<Window> {
        let incidents = self.listed_incidents();
        let incidents = &incidents[..incidents.len().min(MAX_EXCERPTED_INCIDENTS)];
        if incidents.is_empty() {
            // The rows nearest to the start have all the room.
            let start = self.selection.as_ref().and_then(|it| it.from_ns);
            let start = clamp_time(start.unwrap_or(0));
            let mut window = Window::new(start..start, i64::MIN..i64::MAX, 0);
            window.beside.room = MAX_ROWS;
            return vec![window];
        }
        let periods = incidents.iter().map(|incident| incident.period());
        let room = MAX_ROWS / incidents.len();
        periods
            .map(|period| Window::new(period.clone(), surroundings(&period), room))
            .collect()
    }

    /// Fills in the excerpt, from a further pass over the rows. The incidents must be known.
    pub fn add_excerpt(&mut self, rows: &(impl Rows + ?Sized)) -> Result<()> {
        let count: u64 = self.streams.iter().map(|it| it.figures.rows).sum();
        let is_partial = count > MAX_ROWS as u64;
        let slowest: HashSet<(u32, u64)> = (self.streams.iter())
            .flat_map(|stream| &stream.slowest)
            .map(|message| (message.connection, message.seq))
            .collect();
        let mut windows = self.windows();
        let mut kept = Vec::new();
        let mut offer = |row: ExcerptRow| {
            if !is_partial {
                return kept.push(row);
            }
            let near = (windows.iter_mut()).filter(|window| window.around.contains(&row.began_ns));
            if let Some(window) = near.min_by_key(|window| !window.covers(row.began_ns)) {
                let is_notable =
                    row.status == Status::Lost || slowest.contains(&(row.connection, row.seq));
                window.offer(row, is_notable);
            }
        };
        rows.for_each_part(|rows| {
            rows.iter().filter_map(ExcerptRow::of).for_each(&mut offer);
            Ok(())
        })?;
        let ranked = (windows.into_iter()).flat_map(|window| [window.during, window.beside]);
        kept.extend(ranked.flat_map(|ranked| ranked.rows).map(|(_, row)| row));
        self.excerpt = Excerpt {
            rows: kept,
            is_partial,
        };
        Ok(())
    }
}
