//! A journal's entries, read without making a message of each. Only this end's own journals come here, so they are trusted.

use std::ops::Range;

use crate::clock::Ticks;
use crate::trace::journal::{self, KIND_BITS};

/// What reading has to know to go on from a place in a journal.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct JournalPlace {
    pub next_post: u64,
    pub next_completion: u64,
    /// Every message before this one had completed at the time of the next post.
    pub done_below: u64,
    /// One more than the highest `seq` that has completed without error.
    pub completed_below: u64,
    /// The last poll.
    pub polled_at: Ticks,
}

pub(super) enum JournalEntry<'a> {
    Posts {
        seqs: Range<u64>,
        at: Ticks,
        due: Option<Ticks>,
        done_below: u64,
    },
    Completions {
        seqs: Range<u64>,
        at: Ticks,
        /// The poll's number and size, the first completion's index, and the count.
        poll: u64,
        /// The value of a `FAILED` entry, or 0.
        failure: u64,
        /// The layout's words for each completion.
        details: &'a [u64],
    },
}

impl JournalPlace {
    /// Takes the next posts or completions from `words`, with the entries that qualify them. Changes nothing if they are
    /// not all there yet.
    #[inline(always)]
    pub fn take<'a>(
        &mut self,
        words: &mut &'a [u64],
        detail_words: usize,
    ) -> Option<JournalEntry<'a>> {
        let (mut place, mut rest) = (*self, *words);
        let (mut due, mut failure) = (None, 0);
        let entry = loop {
            let word = *rest.split_off_first()?;
            let value = word >> KIND_BITS;
            match word & ((1 << KIND_BITS) - 1) {
                kind @ (journal::POSTED | journal::POSTED_LIST) => {
                    let first = place.next_post;
                    place.next_post += match kind {
                        journal::POSTED => 1,
                        _ => *rest.split_off_first()?,
                    };
                    break JournalEntry::Posts {
                        seqs: first..place.next_post,
                        at: Ticks(value),
                        due,
                        done_below: place.done_below,
                    };
                }
                journal::POLLED => {
                    let poll = *rest.split_off_first()?;
                    let count = (poll & 0xff) + 1;
                    let seqs = place.next_completion..place.next_completion + count;
                    (place.next_completion, place.done_below) = (seqs.end, seqs.end);
                    place.polled_at = Ticks(value);
                    if failure == 0 {
                        place.completed_below = place.completed_below.max(seqs.end);
                    }
                    break JournalEntry::Completions {
                        seqs,
                        at: Ticks(value),
                        poll,
                        failure,
                        details: rest.split_off(..count as usize * detail_words)?,
                    };
                }
                journal::DUE => due = Some(Ticks(value)),
                journal::NEXT_POST => {
                    place.next_post = value;
                    place.done_below = value.wrapping_sub(*rest.split_off_first()?);
                }
                journal::NEXT_COMPLETION => place.next_completion = value,
                _ => failure = value,
            }
        };
        (*self, *words) = (place, rest);
        Some(entry)
    }
}
