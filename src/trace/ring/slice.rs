//! Copies a range of a stream's messages into a journal of their own, in which they are numbered from 0.

use std::collections::HashSet;
use std::ops::Range;

use super::entries::JournalEntry;
use crate::clock::Ticks;
use crate::plan::{Direction, Plan};
use crate::trace::journal::{self, KIND_BITS};
use crate::trace::{JournalLayout, StreamCounts};

/// Some of a stream's messages, as if they were all of a run's.
#[derive(Default)]
pub struct JournalSlice {
    pub words: Vec<u64>,
    pub counts: StreamCounts,
    /// The earliest time in it.
    pub started: Option<Ticks>,
}

pub(super) struct SliceWriter<'a> {
    plan: &'a Plan,
    direction: Direction,
    layout: &'a JournalLayout,
    range: Range<u64>,
    slice: JournalSlice,
    /// What a reader of the slice will take these to be, in the stream's numbers.
    next_post: u64,
    next_completion: u64,
    done_below: u64,
    completed: u64,
    /// The datagrams that have arrived.
    arrived: HashSet<u64>,
}

impl<'a> SliceWriter<'a> {
    pub fn new(
        plan: &'a Plan,
        direction: Direction,
        layout: &'a JournalLayout,
        range: Range<u64>,
    ) -> Self {
        Self {
            plan,
            direction,
            layout,
            next_post: range.start,
            next_completion: range.start,
            done_below: range.start,
            range,
            slice: JournalSlice::default(),
            completed: 0,
            arrived: HashSet::new(),
        }
    }

    fn entry(&mut self, kind: u64, value: u64) {
        self.slice.words.push(value << KIND_BITS | kind);
    }

    fn wanted(&self, seqs: &Range<u64>) -> Option<Range<u64>> {
        Some(seqs.start.max(self.range.start)..seqs.end.min(self.range.end))
            .filter(|wanted| !wanted.is_empty())
    }

    #[inline(always)]
    pub fn add(&mut self, entry: JournalEntry) {
        match entry {
            JournalEntry::Posts {
                seqs,
                at,
                due,
                done_below,
            } => {
                if let Some(seqs) = self.wanted(&seqs) {
                    self.add_posts(seqs, at, due, done_below);
                }
            }
            JournalEntry::Completions {
                seqs: all,
                at,
                poll,
                failure,
                details,
            } => {
                let Some(seqs) = self.wanted(&all) else {
                    return;
                };
                let (skipped, count) = (seqs.start - all.start, seqs.end - seqs.start);
                let each = self.layout.words() as usize;
                let details = &details[skipped as usize * each..][..count as usize * each];
                if seqs.start != self.next_completion {
                    self.entry(journal::NEXT_COMPLETION, seqs.start - self.range.start);
                }
                if failure != 0 {
                    self.entry(journal::FAILED, failure);
                }
                self.entry(journal::POLLED, at.0);
                let poll = ((poll & !0xff) + (skipped << 8)) | (count - 1);
                self.slice.words.push(poll);
                self.slice.words.extend_from_slice(details);
                (self.next_completion, self.done_below) = (seqs.end, seqs.end);
                self.slice.started.get_or_insert(at);
                match failure {
                    0 => self.count_completions(seqs, at, details),
                    _ => self.slice.counts.errors += count,
                }
            }
        }
    }

    fn add_posts(&mut self, seqs: Range<u64>, at: Ticks, due: Option<Ticks>, done_below: u64) {
        if (seqs.start, done_below) != (self.next_post, self.done_below) {
            self.entry(journal::NEXT_POST, seqs.start - self.range.start);
            self.slice.words.push(seqs.start.wrapping_sub(done_below));
        }
        if let Some(due) = due {
            self.entry(journal::DUE, due.0);
        }
        match seqs.end - seqs.start {
            1 => self.entry(journal::POSTED, at.0),
            count => {
                self.entry(journal::POSTED_LIST, at.0);
                self.slice.words.push(count);
            }
        }
        (self.next_post, self.done_below) = (seqs.end, done_below);
        self.slice.counts.first_posted.get_or_insert(at);
        self.slice.started.get_or_insert(due.unwrap_or(at));
    }

    fn count_completions(&mut self, seqs: Range<u64>, at: Ticks, details: &[u64]) {
        let counts = &mut self.slice.counts;
        let seqs = seqs.start - self.range.start..seqs.end - self.range.start;
        counts.last_polled = Some(at);
        self.completed += seqs.end - seqs.start;
        if self.layout.matched {
            let place = usize::from(self.layout.ticks) + usize::from(self.layout.wallclock);
            let each = details.chunks(self.layout.words() as usize);
            counts.unexpected += each.filter(|words| words[place] == 0).count() as u64;
        }
        if self.direction == Direction::Rx && self.plan.transport.can_lose() {
            for seq in seqs.clone() {
                let behind = counts.settled_below.saturating_sub(seq + 1);
                counts.furthest_behind = counts.furthest_behind.max(behind);
                match self.arrived.insert(seq) {
                    true => counts.reordered += u64::from(behind > 0),
                    false => counts.duplicates += 1,
                }
            }
        }
        counts.settled_below = counts.settled_below.max(seqs.end);
    }

    pub fn finish(mut self) -> JournalSlice {
        let counts = &mut self.slice.counts;
        // A range without an end is the last of a run that was stopped, with messages still in flight.
        if self.range.end != u64::MAX {
            counts.settled_below = self.range.end - self.range.start;
        } else if self.direction == Direction::Tx {
            let posted = self.next_post - self.range.start;
            counts.errors = posted.saturating_sub(counts.settled_below);
        }
        // UD loses datagrams, and sends no reply to those.
        let is_all_signalled = self.direction == Direction::Rx || self.plan.signal_every == 1;
        counts.messages = match self.plan.transport.can_lose() && is_all_signalled {
            true => self.completed - counts.duplicates,
            false => counts.settled_below,
        };
        self.slice
    }
}
