//! Reads a journal back. It may have come over the network, so nothing in it is trusted.

use std::collections::{BTreeMap, VecDeque};

use super::journal::{self, JournalLayout, KIND_BITS};
use super::store::{Stored, Words};
use super::{Batch, WcValues};
use crate::clock::Ticks;
use crate::error::{Error, Result};
use crate::plan::{MAX_POST_LIST, WcField};
use crate::trace::WcStatus;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Posted {
    pub seq: u64,
    pub at: Ticks,
    pub due: Option<Ticks>,
    pub in_flight: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Completed {
    pub seq: u64,
    pub status: WcStatus,
    pub at: Ticks,
    pub batch: Batch,
    pub ticks: u64,
    pub wallclock: u64,
    pub matched: bool,
    pub wc: WcValues,
}

pub(super) enum ReplayEvent {
    /// [`Replay::posted`] is the next message posted.
    Posted,
    /// [`Replay::completed`] is the next completion.
    Completed,
}

#[cold]
fn damaged() -> Error {
    Error::failed("the records are damaged").help("run the same version of cqtrace on both ends")
}

#[inline(always)]
fn kind_of(word: u64) -> u64 {
    word & ((1 << KIND_BITS) - 1)
}

/// A journal's messages, one at a time, each in place of the last.
pub(super) struct Replay<'a> {
    words: Words<'a>,
    layout: &'a JournalLayout,
    has_details: bool,
    pub posted: Posted,
    pub completed: Completed,
    next_post: u64,
    next_completion: u64,
    /// Every message before this one had completed at the time of the next post.
    done_below: u64,
    posts_left: u64,
    completions_left: u64,
}

impl<'a> Replay<'a> {
    pub fn new(stored: &'a Stored, layout: &'a JournalLayout) -> Self {
        let (at, batch, wc) = Default::default();
        Self {
            words: stored.reader(),
            layout,
            has_details: layout.words() > 0,
            posted: Posted::default(),
            completed: Completed {
                seq: 0,
                status: WcStatus::SUCCESS,
                at,
                batch,
                ticks: 0,
                wallclock: 0,
                matched: false,
                wc,
            },
            next_post: 0,
            next_completion: 0,
            done_below: 0,
            posts_left: 0,
            completions_left: 0,
        }
    }

    #[inline]
    fn word(&mut self) -> Result<u64> {
        self.words.next_word()?.ok_or_else(damaged)
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<ReplayEvent>> {
        if self.completions_left > 0 {
            self.completed.batch.index += 1;
            return self.take_completion();
        }
        if let Some(word) = self
            .words
            .next_if(|word| self.posts_left == 0 && kind_of(word) == journal::POSTED)
        {
            (self.posted.at, self.posted.due) = (Ticks(word >> KIND_BITS), None);
            return Ok(Some(self.take_post()));
        }
        if self.posts_left == 0 && !self.read_entries()? {
            return Ok(None);
        }
        if self.posts_left == 0 {
            return self.take_completion();
        }
        self.posts_left -= 1;
        Ok(Some(self.take_post()))
    }

    #[inline(always)]
    fn take_post(&mut self) -> ReplayEvent {
        self.posted.seq = self.next_post;
        self.posted.in_flight = self.next_post.wrapping_sub(self.done_below) as u32;
        self.next_post += 1;
        ReplayEvent::Posted
    }

    #[inline(always)]
    fn take_completion(&mut self) -> Result<Option<ReplayEvent>> {
        self.completed.seq = self.next_completion;
        (self.next_completion, self.completions_left) =
            (self.next_completion + 1, self.completions_left - 1);
        self.done_below = self.next_completion;
        if self.has_details {
            self.read_details()?;
        }
        Ok(Some(ReplayEvent::Completed))
    }

    /// Reads up to the next entry that has messages, and says whether there is one.
    #[inline(never)]
    fn read_entries(&mut self) -> Result<bool> {
        let (mut due, mut failure) = (None, 0);
        while let Some(word) = self.words.next_word()? {
            let value = word >> KIND_BITS;
            match kind_of(word) {
                kind @ (journal::POSTED | journal::POSTED_LIST) => {
                    self.posts_left = if kind == journal::POSTED {
                        1
                    } else {
                        self.word()?
                    };
                    (self.posted.at, self.posted.due) = (Ticks(value), due);
                    return if (1..=MAX_POST_LIST.into()).contains(&self.posts_left) {
                        Ok(true)
                    } else {
                        Err(damaged())
                    };
                }
                journal::POLLED => {
                    let (poll, completed) = (self.word()?, &mut self.completed);
                    // The poll's number has lost its high bits, and only rises.
                    let polls_since =
                        (poll >> 24).wrapping_sub(completed.batch.number) & (u64::MAX >> 24);
                    let number = completed.batch.number.wrapping_add(polls_since);
                    completed.batch = Batch {
                        number,
                        size: (poll >> 16 & 0xff) as u32 + 1,
                        index: (poll >> 8 & 0xff) as u32,
                    };
                    (completed.at, completed.status) = (Ticks(value), WcStatus(failure as u8));
                    completed.wc.clear();
                    if failure != 0 {
                        completed.wc.set(WcField::VendorErr, failure >> 8);
                    }
                    self.completions_left = (poll & 0xff) + 1;
                    return Ok(true);
                }
                journal::DUE => due = Some(Ticks(value)),
                journal::NEXT_POST => {
                    (self.next_post, self.done_below) = (value, value.wrapping_sub(self.word()?))
                }
                journal::NEXT_COMPLETION => self.next_completion = value,
                journal::FAILED => failure = value,
                _ => return Err(damaged()),
            }
        }
        Ok(false)
    }

    fn read_details(&mut self) -> Result<()> {
        if self.layout.ticks {
            self.completed.ticks = self.word()?;
        }
        if self.layout.wallclock {
            self.completed.wallclock = self.word()?;
        }
        if self.layout.matched {
            self.completed.matched = self.word()? != 0;
        }
        for &field in &self.layout.fields {
            let value = self.word()?;
            if self.completed.status == WcStatus::SUCCESS || field == WcField::QpNum {
                self.completed.wc.set(field, value);
            }
        }
        Ok(())
    }
}

/// The posts of a sender's journal, looked up in order.
pub(super) struct Posts<'a> {
    replay: Replay<'a>,
    /// Whether `replay.posted` has yet to be taken.
    waiting: bool,
}

impl<'a> Posts<'a> {
    pub fn new(replay: Replay<'a>) -> Self {
        Self {
            replay,
            waiting: false,
        }
    }

    /// Takes the next post, if its number is below `limit`.
    #[inline(always)]
    pub fn next_below(&mut self, limit: u64) -> Result<Option<Posted>> {
        while !self.waiting {
            match self.replay.next()? {
                Some(ReplayEvent::Posted) => self.waiting = true,
                Some(ReplayEvent::Completed) => {}
                None => return Ok(None),
            }
        }
        self.waiting = self.replay.posted.seq >= limit;
        Ok((!self.waiting).then_some(self.replay.posted))
    }
}

/// A sender's posts that still await their completions.
#[derive(Default)]
pub(super) struct Outstanding(VecDeque<Posted>);

impl Outstanding {
    #[inline]
    pub fn push(&mut self, posted: &Posted) -> Result<()> {
        // Well beyond any depth.
        if self.0.len() > 1 << 22 {
            return Err(damaged());
        }
        self.0.push_back(*posted);
        Ok(())
    }

    /// Takes the oldest, if `is_settled` says so.
    #[inline]
    pub fn pop_if(&mut self, is_settled: impl FnOnce(u64) -> bool) -> Option<Posted> {
        self.0.front().filter(|posted| is_settled(posted.seq))?;
        self.0.pop_front()
    }
}

/// A receiver's completions by number, where datagrams may have arrived out of order.
pub(super) struct OrderedArrivals<'a> {
    replay: Replay<'a>,
    /// The furthest that one fell behind the highest before it.
    window: u64,
    held: BTreeMap<(u64, u64), Completed>,
    read: u64,
    highest: u64,
    current: Option<Completed>,
}

impl<'a> OrderedArrivals<'a> {
    pub fn new(replay: Replay<'a>, window: u64) -> Self {
        Self {
            replay,
            window,
            held: BTreeMap::new(),
            read: 0,
            highest: 0,
            current: None,
        }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<&Completed>> {
        if self.window == 0 {
            return match self.replay.next()? {
                Some(ReplayEvent::Completed) => Ok(Some(&self.replay.completed)),
                Some(ReplayEvent::Posted) => Err(damaged()),
                None => Ok(None),
            };
        }
        self.next_in_order()
    }

    fn next_in_order(&mut self) -> Result<Option<&Completed>> {
        let is_final = |seq: u64, highest: u64| seq.saturating_add(self.window) < highest;
        while self
            .held
            .first_key_value()
            .is_none_or(|(&(seq, _), _)| !is_final(seq, self.highest))
        {
            match self.replay.next()? {
                Some(ReplayEvent::Completed) if self.held.len() < 1 << 20 => {
                    let arrival = self.replay.completed;
                    (self.read, self.highest) = (self.read + 1, self.highest.max(arrival.seq));
                    self.held.insert((arrival.seq, self.read), arrival);
                }
                Some(_) => return Err(damaged()),
                None => break,
            }
        }
        self.current = self.held.pop_first().map(|(_, arrival)| arrival);
        Ok(self.current.as_ref())
    }
}
