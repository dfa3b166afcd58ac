//! Streams rows in parts, so that several threads can make them.

use std::ops::Range;

use super::Row;
use super::parallel::{Feed, map_in_order};
use crate::error::{Error, Result};
use crate::plan::{Direction, Side};

/// About this many rows make a part. With their input and their text, they fit in one core's L2 cache.
pub(super) const PART_ROWS: usize = 1024;

/// Consecutive rows. Every pass over a trace has the same parts, whatever the number of threads.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    /// Counts from 0, and includes the parts that a pass leaves out.
    pub number: u64,
    pub rows: &'a [Row],
}

/// The numbers of the parts that a pass wants.
#[derive(Default)]
pub struct PartChoice(Vec<Range<u64>>);

impl PartChoice {
    pub fn all() -> Self {
        let mut choice = Self::default();
        choice.add(0..u64::MAX);
        choice
    }

    /// `parts` must come after those that it has.
    pub fn add(&mut self, parts: Range<u64>) {
        self.0.push(parts);
    }

    /// The lowest number that is at least `number`.
    pub fn first_from(&self, number: u64) -> Option<u64> {
        let next = self.0.partition_point(|parts| parts.end <= number);
        Some(self.0.get(next)?.start.max(number))
    }

    pub fn has(&self, number: u64) -> bool {
        self.first_from(number) == Some(number)
    }
}

/// Something that can stream its rows, as often as asked.
pub trait Rows {
    /// Does all the work on the calling thread.
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()>;

    /// Visits the chosen parts in order, and may use every core to make them.
    /// `prepare` is for the caller's work that needs no order. It overwrites a used `T`.
    fn for_each_prepared_part<T: Default + Send>(
        &self,
        choice: &PartChoice,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
    ) -> Result<()> {
        let rows = |add: &mut AddRow<'_>| self.for_each_row(add);
        gather_parts(rows, choice, prepare, visit)
    }

    fn for_each_part(&self, mut visit: impl FnMut(&[Row]) -> Result<()> + Send) -> Result<()> {
        self.for_each_prepared_part(&PartChoice::all(), |_, ()| {}, |part, ()| visit(part.rows))
    }

    /// The same rows, with whatever lets one pass make a later one's choice of parts quicker.
    fn for_several_passes(&self) -> impl Rows {
        self
    }
}

impl<R: Rows + ?Sized> Rows for &R {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        R::for_each_row(self, visit)
    }

    fn for_each_prepared_part<T: Default + Send>(
        &self,
        choice: &PartChoice,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
    ) -> Result<()> {
        R::for_each_prepared_part(self, choice, prepare, visit)
    }
}

impl Rows for [Row] {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        self.iter().try_for_each(visit)
    }
}

/// The same rows, made on the calling thread alone.
pub struct OnOneThread<'a, R: ?Sized>(pub &'a R);

impl<R: Rows + ?Sized> Rows for OnOneThread<'_, R> {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        self.0.for_each_row(visit)
    }
}

pub type AddRow<'a> = dyn FnMut(&Row) -> Result<()> + Send + 'a;

/// [`Rows::for_each_prepared_part`] for rows that come one at a time.
pub fn gather_parts<T: Default + Send>(
    rows: impl FnOnce(&mut AddRow<'_>) -> Result<()>,
    choice: &PartChoice,
    prepare: impl Fn(&[Row], &mut T) + Sync,
    mut visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
) -> Result<()> {
    let mut prepared = T::default();
    let mut next_number = 0;
    let mut flush = |rows: &mut Vec<Row>| {
        let number = next_number;
        next_number += 1;
        let mut outcome = Ok(());
        if !rows.is_empty() && choice.has(number) {
            prepare(rows, &mut prepared);
            outcome = visit(Part { number, rows }, &prepared);
        }
        rows.clear();
        outcome
    };
    let mut gathered = Vec::new();
    let read = rows(&mut |row| {
        gathered.push(row.clone());
        match gathered.len() {
            PART_ROWS => flush(&mut gathered),
            _ => Ok(()),
        }
    });
    flush(&mut gathered).and(read)
}

/// Rows that are overwritten in place for each part, since a row is large and mostly empty.
#[derive(Default)]
pub(super) struct RowBuffer {
    slots: Vec<Row>,
    used: usize,
}

impl RowBuffer {
    pub fn clear(&mut self) {
        self.used = 0;
    }

    /// Appends the row that `fill` makes of a used or a blank one, unless it fails.
    #[inline(always)]
    pub fn push_with(&mut self, fill: impl FnOnce(&mut Row) -> Result<()>) -> Result<()> {
        if self.used == self.slots.len() {
            self.slots.push(Row::new(Side::Client, 0, Direction::Tx));
        }
        fill(&mut self.slots[self.used])?;
        self.used += 1;
        Ok(())
    }

    pub fn rows(&self) -> &[Row] {
        &self.slots[..self.used]
    }
}

/// A [`Feed`] that also takes the part's number.
pub(super) type FeedPart<'a, I> = dyn FnMut(u64, &mut I) -> Result<()> + 'a;

/// Rows that are made in two steps: one that reads in order, and one that any thread can take.
pub(super) trait PartSource {
    /// All that a part's rows are made from.
    type Input: Default + Send;

    /// Feeds at least the chosen parts' inputs. Whatever came before an error is fed too.
    fn read_inputs(&self, choice: &PartChoice, feed: &mut FeedPart<'_, Self::Input>) -> Result<()>;

    /// The function that appends an input's rows, up to the first that it cannot make.
    fn row_maker(&self) -> impl Fn(&mut Self::Input, &mut RowBuffer) -> Result<()> + Sync;
}

/// [`Rows::for_each_row`] for a [`PartSource`].
pub(super) fn for_each_row(
    source: &impl PartSource,
    mut visit: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    let make_rows = source.row_maker();
    let mut buffer = RowBuffer::default();
    source.read_inputs(&PartChoice::all(), &mut |_, input| {
        buffer.clear();
        let made = make_rows(input, &mut buffer);
        buffer.rows().iter().try_for_each(&mut visit).and(made)
    })
}

#[derive(Default)]
struct PreparedPart<T> {
    number: u64,
    buffer: RowBuffer,
    prepared: T,
    /// Why the rows end early.
    failure: Option<Error>,
}

/// [`Rows::for_each_prepared_part`] for a [`PartSource`].
pub(super) fn for_each_prepared_part<S: PartSource, T: Default + Send>(
    source: &S,
    choice: &PartChoice,
    prepare: impl Fn(&[Row], &mut T) + Sync,
    mut visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
) -> Result<()> {
    let make_rows = source.row_maker();
    let produce = |feed: &mut Feed<'_, (u64, S::Input)>| {
        source.read_inputs(choice, &mut |number, input| {
            if !choice.has(number) {
                return Ok(());
            }
            let mut numbered = (number, std::mem::take(input));
            let fed = feed(&mut numbered);
            *input = numbered.1;
            fed
        })
    };
    let map = |(number, input): &mut (u64, S::Input), part: &mut PreparedPart<T>| {
        part.number = *number;
        part.buffer.clear();
        part.failure = make_rows(input, &mut part.buffer).err();
        prepare(part.buffer.rows(), &mut part.prepared);
    };
    map_in_order(produce, map, |part| {
        let (number, rows) = (part.number, part.buffer.rows());
        visit(Part { number, rows }, &part.prepared)?;
        part.failure.take().map_or(Ok(()), Err)
    })
}
