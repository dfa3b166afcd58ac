//! Packs a message's identity into a `wr_id`, and groups a poll's CQEs into spans of consecutive
//! messages.

use std::fmt;

use crate::rdma::{Completion, Completions};

/// A connection's index on its thread, and a message's number on that connection. Numbers count
/// the warm-up too; a row's `seq` does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId {
    pub index: usize,
    pub number: u64,
}

impl MessageId {
    pub const NUMBER_MASK: u64 = (1 << 48) - 1;

    #[inline(always)]
    pub fn pack(self) -> u64 {
        (self.index as u64) << 48 | self.number
    }

    #[inline(always)]
    pub fn unpack(id: u64) -> Self {
        Self {
            index: (id >> 48) as usize,
            number: id & Self::NUMBER_MASK,
        }
    }
}

/// Converts a thread's message ids to the connection and sequence numbers that the user sees.
#[derive(Clone, Copy)]
pub struct Numbering {
    pub thread: u32,
    pub threads: u32,
    pub warmup: u64,
}

impl Numbering {
    pub fn connection(self, index: usize) -> u32 {
        index as u32 * self.threads + self.thread
    }

    pub fn message(self, id: MessageId) -> impl fmt::Display {
        match id.number.checked_sub(self.warmup) {
            Some(seq) => format!("connection {}, message {seq}", self.connection(id.index)),
            None => format!(
                "connection {}, warm-up message {}",
                self.connection(id.index),
                id.number
            ),
        }
    }
}

/// The successful CQEs of consecutive messages, or a single failed CQE.
#[derive(Clone, Copy)]
pub struct CompletionSpan {
    pub first: MessageId,
    /// The index of the span's first CQE in the poll.
    pub place: usize,
    pub count: usize,
    pub succeeded: bool,
}

/// An iterator over the spans of one poll.
pub struct CompletionSpans<'a> {
    completions: &'a [Completion],
    is_consecutive: bool,
    place: usize,
}

impl<'a> CompletionSpans<'a> {
    #[inline(always)]
    pub fn of(found: &'a Completions) -> Self {
        Self {
            completions: found.entries(),
            is_consecutive: found.is_consecutive(),
            place: 0,
        }
    }
}

impl Iterator for CompletionSpans<'_> {
    type Item = CompletionSpan;

    #[inline(always)]
    fn next(&mut self) -> Option<CompletionSpan> {
        let place = self.place;
        let rest = self.completions.get(place..)?;
        let first = rest.first()?;
        let follows = |(completion, step): &(&Completion, u64)| {
            completion.succeeded() && completion.id() == first.id().wrapping_add(*step)
        };
        let count = if self.is_consecutive {
            rest.len()
        } else {
            rest.iter().zip(0..).take_while(follows).count().max(1)
        };
        self.place += count;
        Some(CompletionSpan {
            first: MessageId::unpack(first.id()),
            place,
            count,
            succeeded: first.succeeded(),
        })
    }
}
