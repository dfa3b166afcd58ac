//! Streams a [`Trace`]'s rows. A journal can only be read forwards, so a pass leaves checkpoints
//! from which a later one reaches the parts that it wants.

use std::cell::RefCell;

use super::messages::{MatchCursor, Messages};
use super::parts::{self, FeedPart, PartSource, RowBuffer};
use super::rows::RowMaker;
use super::{Part, PartChoice, Row, Rows, Trace};
use crate::error::Result;

/// Beyond this, every second checkpoint is dropped.
const MAX_CHECKPOINT_BYTES: usize = 2 << 20;

/// The start of a part.
#[derive(Clone, Default)]
struct PartStart<'a> {
    part: u64,
    /// For [`Trace::stream`].
    stream: usize,
    /// `None` at the stream's start.
    cursor: Option<MatchCursor<'a>>,
}

impl PartStart<'_> {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.cursor.as_ref().map_or(0, MatchCursor::bytes)
    }
}

#[derive(Default)]
struct Checkpoints<'a> {
    /// In order, and at least `1 << shift` parts apart.
    places: Vec<PartStart<'a>>,
    shift: u32,
    bytes: usize,
}

impl<'a> Checkpoints<'a> {
    fn offer(&mut self, place: &PartStart<'a>) {
        let last = self.places.last().map_or(0, |last| last.part);
        if place.part < last + (1 << self.shift) || place.bytes() > MAX_CHECKPOINT_BYTES / 4 {
            return;
        }
        self.places.push(place.clone());
        self.bytes += place.bytes();
        while self.bytes > MAX_CHECKPOINT_BYTES {
            self.places = self.places.drain(..).skip(1).step_by(2).collect();
            self.bytes = self.places.iter().map(PartStart::bytes).sum();
            self.shift += 1;
        }
    }

    fn last_up_to(&self, part: u64) -> Option<&PartStart<'a>> {
        self.places[..self.places.partition_point(|place| place.part <= part)].last()
    }
}

/// What the rows of one part are made from.
#[derive(Default)]
struct StreamPart {
    stream: usize,
    messages: Messages,
    /// The rows, if they had to be made in order.
    made: RowBuffer,
}

struct JournalRows<'a> {
    trace: &'a Trace,
    checkpoints: RefCell<Checkpoints<'a>>,
}

impl<'a> JournalRows<'a> {
    fn new(trace: &'a Trace) -> Self {
        Self {
            trace,
            checkpoints: RefCell::default(),
        }
    }
}

impl PartSource for JournalRows<'_> {
    type Input = StreamPart;

    fn read_inputs(&self, choice: &PartChoice, feed: &mut FeedPart<'_, StreamPart>) -> Result<()> {
        let mut checkpoints = self.checkpoints.borrow_mut();
        let mut input = StreamPart::default();
        let mut messages = Messages::default();
        let mut place = PartStart::default();
        // No checkpoint is taken within a stream that has one of these, since it would lack it.
        let mut ordered_maker = None;
        while let Some(wanted) = choice.first_from(place.part) {
            if let Some(nearer) = checkpoints
                .last_up_to(wanted)
                .filter(|it| it.part > place.part)
            {
                place = nearer.clone();
                ordered_maker = None;
            } else if ordered_maker.is_none() {
                checkpoints.offer(&place);
            }
            let Some(stream) = self.trace.stream(place.stream) else {
                break;
            };
            let cursor = place.cursor.get_or_insert_with(|| {
                ordered_maker = Some(RowMaker::new(stream)).filter(RowMaker::needs_every_message);
                MatchCursor::at_start(stream)
            });
            let has_more = cursor.advance(stream, &mut messages, &mut |messages| {
                input.stream = place.stream;
                std::mem::swap(&mut input.messages, messages);
                input.made.clear();
                if let Some(maker) = &mut ordered_maker {
                    maker.make_rows(&input.messages, &mut input.made)?;
                }
                place.part += 1;
                feed(place.part - 1, &mut input)
            })?;
            if !has_more {
                (place.stream, place.cursor) = (place.stream + 1, None);
                ordered_maker = None;
            }
        }
        Ok(())
    }

    fn row_maker(&self) -> impl Fn(&mut StreamPart, &mut RowBuffer) -> Result<()> + Sync {
        let trace = self.trace;
        |input: &mut StreamPart, buffer: &mut RowBuffer| {
            if input.made.rows().is_empty() {
                let stream = trace
                    .stream(input.stream)
                    .expect("its messages came from it");
                return RowMaker::new(stream).make_rows(&input.messages, buffer);
            }
            std::mem::swap(&mut input.made, buffer);
            Ok(())
        }
    }
}

impl Rows for JournalRows<'_> {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        parts::for_each_row(self, visit)
    }

    fn for_each_prepared_part<T: Default + Send>(
        &self,
        choice: &PartChoice,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
    ) -> Result<()> {
        parts::for_each_prepared_part(self, choice, prepare, visit)
    }
}

impl Rows for Trace {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        JournalRows::new(self).for_each_row(visit)
    }

    fn for_each_prepared_part<T: Default + Send>(
        &self,
        choice: &PartChoice,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
    ) -> Result<()> {
        JournalRows::new(self).for_each_prepared_part(choice, prepare, visit)
    }

    fn for_several_passes(&self) -> impl Rows {
        JournalRows::new(self)
    }
}
