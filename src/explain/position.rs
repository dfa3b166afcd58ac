//! What the search for late messages remembers of the rows that it has passed.

use std::ops::Range;

use super::usual::MIN_EXCESS_NS;
use crate::plan::{Direction, Side};
use crate::trace::{Row, clamp_time};

/// What the earlier rows of one connection and direction showed.
#[derive(Clone)]
pub(super) struct EarlierRows {
    pub next_seq: u64,
    scheduled_ns: Option<i64>,
    pub posted_ns: Option<i64>,
    /// `i64::MIN` for none, since comparing options would cost more than the rest of a row.
    done_ns: i64,
    polled_ns: i64,
}

impl EarlierRows {
    #[inline(always)]
    pub fn add(&mut self, row: &Row) {
        self.next_seq = row.seq.wrapping_add(1);
        self.scheduled_ns = row.scheduled_ns;
        self.posted_ns = row.posted_ns;
        let polled_ns = row.polled_ns.unwrap_or(i64::MIN);
        self.done_ns = self.done_ns.max(row.completed_ns.unwrap_or(polled_ns));
        self.polled_ns = self.polled_ns.max(polled_ns);
    }

    /// The latest completion: its NIC stamp, or else its poll.
    pub fn done_ns(&self) -> Option<i64> {
        Some(self.done_ns).filter(|&time| time != i64::MIN)
    }

    pub fn polled_ns(&self) -> Option<i64> {
        Some(self.polled_ns).filter(|&time| time != i64::MIN)
    }

    /// The time from the previous post to this row's, if a stall in it could have made the row late.
    #[inline(always)]
    pub fn long_pause_before(&self, row: &Row) -> Option<Range<i64>> {
        let (before, posted) = (self.posted_ns?, row.posted_ns?);
        (posted.wrapping_sub(before) > MIN_EXCESS_NS)
            .then(|| clamp_time(before)..clamp_time(posted))
    }
}

impl Default for EarlierRows {
    fn default() -> Self {
        Self {
            next_seq: 0,
            scheduled_ns: None,
            posted_ns: None,
            done_ns: i64::MIN,
            polled_ns: i64::MIN,
        }
    }
}

/// It depends on the rows alone, so one pass can record it for another.
#[derive(Clone, Default)]
pub(super) struct Position {
    /// The side, direction and connection of the last row.
    pub open: Option<(Side, Direction, u32)>,
    /// How often `open` has changed.
    pub connections: u64,
    pub earlier: EarlierRows,
    /// For each side, the earliest time at which one of its connections had its last posted message due.
    pub last_due_ns: [Option<i64>; 2],
}

impl Position {
    /// Moves to the row's connection. Returns whether that is another than the last row's.
    #[inline(always)]
    pub fn enter(&mut self, row: &Row) -> bool {
        let place = Some((row.side, row.direction, row.connection));
        let is_new = self.open != place;
        if is_new {
            self.close_connection();
            self.open = place;
            self.connections += 1;
        }
        is_new
    }

    #[inline]
    pub fn close_connection(&mut self) {
        let earlier = std::mem::take(&mut self.earlier);
        if let (Some((side, Direction::Tx, _)), Some(due)) = (self.open, earlier.scheduled_ns) {
            let earliest = self.last_due_ns[side as usize].get_or_insert(due);
            *earliest = due.min(*earliest);
        }
    }
}
