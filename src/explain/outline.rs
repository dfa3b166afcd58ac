//! The extremes of each section of a trace, from the first pass over its rows. What counts as slow
//! is known only after that pass, and the second then leaves out the sections with nothing late.

use std::ops::Range;

use super::late::LateFinder;
use super::position::Position;
use super::usual::stream_number;
use crate::error::Result;
use crate::plan::{Direction, Side};
use crate::trace::{MessageTimes, Part, PartChoice, PeriodSet, Row, Rows, Status};

/// With this many sections, each two become one.
const MAX_SECTIONS: usize = 4096;

#[derive(Clone, Default)]
struct Section {
    /// The longest time of a message on each stream, or 0.
    slowest_ns: [i64; 4],
    has_lost: bool,
    /// For each side, a period that covers all the long pauses between two posts.
    pauses: [Option<Range<i64>>; 2],
    /// After the section's last row.
    end: Position,
}

impl Section {
    /// Adds rows of one connection and direction.
    fn add(&mut self, rows: &[Row], position: &mut Position) {
        let Row {
            side, direction, ..
        } = rows[0];
        position.enter(&rows[0]);
        let mut earlier = position.earlier.clone();
        let mut slowest_ns = self.slowest_ns[stream_number(side, direction)];
        for row in rows {
            if row.status != Status::Ok {
                self.has_lost |= row.status == Status::Lost;
            } else if let Some(times) = MessageTimes::of(row) {
                slowest_ns = slowest_ns.max(times.total_ns());
            }
            if let Some(pause) = earlier.long_pause_before(row)
                && direction == Direction::Tx
            {
                self.add_pause(side as usize, pause);
            }
            earlier.add(row);
        }
        self.slowest_ns[stream_number(side, direction)] = slowest_ns;
        position.earlier = earlier;
    }

    #[cold]
    fn add_pause(&mut self, side: usize, pause: Range<i64>) {
        let all = self.pauses[side].get_or_insert(pause.clone());
        *all = all.start.min(pause.start)..all.end.max(pause.end);
    }

    fn followed_by(&self, next: &Self) -> Self {
        let mut both = next.clone();
        both.slowest_ns = std::array::from_fn(|at| self.slowest_ns[at].max(next.slowest_ns[at]));
        both.has_lost |= self.has_lost;
        for (side, pause) in self.pauses.iter().enumerate() {
            if let Some(pause) = pause {
                both.add_pause(side, pause.clone());
            }
        }
        both
    }

    fn may_have_late_rows(&self, finder: &LateFinder, long_waits: &[PeriodSet; 2]) -> bool {
        let has_slow = |&side: &Side| {
            Direction::ALL.iter().any(|&direction| {
                self.slowest_ns[stream_number(side, direction)] > finder.quick_ns(side, direction)
            })
        };
        let may_be_held = |(pauses, waits): (&Option<Range<i64>>, &PeriodSet)| {
            (pauses.as_ref()).is_some_and(|pauses| !waits.overlapping(pauses).is_empty())
        };
        self.has_lost
            || Side::ALL.iter().any(has_slow)
            || self.pauses.iter().zip(long_waits).any(may_be_held)
    }
}

#[derive(Default)]
pub struct Outline {
    sections: Vec<Section>,
    /// A section has `1 << shift` parts.
    shift: u32,
    parts: u64,
}

impl Outline {
    /// Adds the next [`Part`]'s rows.
    pub fn add(&mut self, rows: &[Row]) {
        let last = self.sections.last();
        let mut position = last.map(|last| last.end.clone()).unwrap_or_default();
        if self.parts.is_multiple_of(1 << self.shift) {
            self.start_section();
        }
        self.parts += 1;
        let section = self.sections.last_mut().expect("one has been started");
        for rows in rows.chunk_by(Row::shares_stream_with) {
            section.add(rows, &mut position);
        }
        section.end = position;
    }

    fn start_section(&mut self) {
        if self.sections.len() == MAX_SECTIONS {
            let (pairs, _) = self.sections.as_chunks();
            let join = |[first, second]: &[Section; 2]| first.followed_by(second);
            self.sections = pairs.iter().map(join).collect();
            self.shift += 1;
        }
        self.sections.push(Section::default());
    }

    /// Leaves `finder` as it would be after all the rows.
    pub(super) fn search(
        &self,
        rows: &(impl Rows + ?Sized),
        finder: &mut LateFinder,
    ) -> Result<()> {
        let long_waits = [Side::Client, Side::Server].map(|side| finder.long_waits(side));
        let mut choice = PartChoice::default();
        for (section, index) in self.sections.iter().zip(0..) {
            if section.may_have_late_rows(finder, &long_waits) {
                choice.add(index << self.shift..(index + 1) << self.shift);
            }
        }
        let search_part = |part: Part<'_>, _: &()| {
            if part.number.is_multiple_of(1 << self.shift)
                && let Some(before) = (part.number >> self.shift).checked_sub(1)
            {
                finder.skip_to(&self.sections[before as usize].end);
            }
            part.rows.iter().for_each(|row| finder.add(row));
            Ok(())
        };
        if choice.first_from(0).is_some() {
            rows.for_each_prepared_part(&choice, |_, ()| {}, search_part)?;
        }
        if let Some(last) = self.sections.last() {
            finder.skip_to(&last.end);
        }
        Ok(())
    }
}
