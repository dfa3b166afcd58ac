//! Reads a journal back. It may have come over the network, so nothing in it is trusted.

use std::collections::{BTreeMap, VecDeque};

use super::journal::{self, JournalLayout, KIND_BITS};
use super::store::{Stored, Words};
use super::{Batch, WcStatus, WcValues};
use crate::clock::Ticks;
use crate::error::{Error, Result};
use crate::plan::{MAX_POST_LIST, WcField};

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

/// What [`Replay::read_entries`] stopped at.
enum NextEntry {
    Posts,
    Completions,
    EndOfJournal,
}

/// Well beyond any send queue's depth, so only a damaged journal exceeds it.
const MAX_OUTSTANDING: usize = 1 << 22;
/// The most completions that are held in memory to put them in order.
const MAX_HELD: usize = 1 << 20;

#[cold]
fn damaged() -> Error {
    Error::failed("the records are damaged").help("run the same version of cqtrace on both ends")
}

#[inline(always)]
fn kind_of(word: u64) -> u64 {
    word & ((1 << KIND_BITS) - 1)
}

/// Iterates over a journal's posts and completions. Each one overwrites `posted` or `completed`.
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
        Self {
            words: stored.reader(),
            layout,
            has_details: layout.words() > 0,
            posted: Posted::default(),
            completed: Completed {
                seq: 0,
                status: WcStatus::SUCCESS,
                at: Ticks::default(),
                batch: Batch::default(),
                ticks: 0,
                wallclock: 0,
                matched: false,
                wc: WcValues::default(),
            },
            next_post: 0,
            next_completion: 0,
            done_below: 0,
            posts_left: 0,
            completions_left: 0,
        }
    }

    #[inline(always)]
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
            self.posted.at = Ticks(word >> KIND_BITS);
            self.posted.due = None;
            return Ok(Some(self.take_post()));
        }
        if self.posts_left == 0 {
            match self.read_entries()? {
                NextEntry::Posts => {}
                NextEntry::Completions => return self.take_completion(),
                NextEntry::EndOfJournal => return Ok(None),
            }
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
        self.next_completion += 1;
        self.completions_left -= 1;
        self.done_below = self.next_completion;
        if self.has_details {
            self.read_details()?;
        }
        Ok(Some(ReplayEvent::Completed))
    }

    /// Reads up to and including the next entry that holds posts or completions.
    #[inline(never)]
    fn read_entries(&mut self) -> Result<NextEntry> {
        let mut due = None;
        let mut failure = 0;
        while let Some(word) = self.words.next_word()? {
            let value = word >> KIND_BITS;
            match kind_of(word) {
                kind @ (journal::POSTED | journal::POSTED_LIST) => {
                    self.posts_left = if kind == journal::POSTED {
                        1
                    } else {
                        self.word()?
                    };
                    self.posted.at = Ticks(value);
                    self.posted.due = due;
                    if !(1..=MAX_POST_LIST.into()).contains(&self.posts_left) {
                        return Err(damaged());
                    }
                    return Ok(NextEntry::Posts);
                }
                journal::POLLED => {
                    let poll = self.word()?;
                    let completed = &mut self.completed;
                    // The journal holds only the low 40 bits of the poll's number. The number never
                    // decreases, so the high bits follow from the previous one.
                    let polls_since =
                        (poll >> 24).wrapping_sub(completed.batch.number) & (u64::MAX >> 24);
                    let number = completed.batch.number.wrapping_add(polls_since);
                    completed.batch = Batch {
                        number,
                        size: (poll >> 16 & 0xff) as u32 + 1,
                        index: (poll >> 8 & 0xff) as u32,
                    };
                    completed.at = Ticks(value);
                    completed.status = WcStatus(failure as u8);
                    completed.wc.clear();
                    if failure != 0 {
                        completed.wc.set(WcField::VendorErr, failure >> 8);
                    }
                    self.completions_left = (poll & 0xff) + 1;
                    return Ok(NextEntry::Completions);
                }
                journal::DUE => due = Some(Ticks(value)),
                journal::NEXT_POST => {
                    let in_flight = self.word()?;
                    self.next_post = value;
                    self.done_below = value.wrapping_sub(in_flight);
                }
                journal::NEXT_COMPLETION => self.next_completion = value,
                journal::FAILED => failure = value,
                _ => return Err(damaged()),
            }
        }
        Ok(NextEntry::EndOfJournal)
    }

    #[inline(always)]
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
    /// Whether `replay.posted` holds a post that has not been taken yet.
    has_pending: bool,
}

impl<'a> Posts<'a> {
    pub fn new(replay: Replay<'a>) -> Self {
        Self {
            replay,
            has_pending: false,
        }
    }

    /// Takes the next post, if its number is below `limit`.
    #[inline(always)]
    pub fn next_below(&mut self, limit: u64) -> Result<Option<Posted>> {
        while !self.has_pending {
            match self.replay.next()? {
                Some(ReplayEvent::Posted) => self.has_pending = true,
                Some(ReplayEvent::Completed) => {}
                None => return Ok(None),
            }
        }
        if self.replay.posted.seq >= limit {
            return Ok(None);
        }
        self.has_pending = false;
        Ok(Some(self.replay.posted))
    }
}

/// A sender's posts that still await their completions.
#[derive(Default)]
pub(super) struct Outstanding(VecDeque<Posted>);

impl Outstanding {
    #[inline]
    pub fn push(&mut self, posted: &Posted) -> Result<()> {
        if self.0.len() > MAX_OUTSTANDING {
            return Err(damaged());
        }
        self.0.push_back(*posted);
        Ok(())
    }

    /// Takes the oldest post, if `is_settled` is true of its `seq`.
    #[inline]
    pub fn pop_if(&mut self, is_settled: impl FnOnce(u64) -> bool) -> Option<Posted> {
        if is_settled(self.0.front()?.seq) {
            self.0.pop_front()
        } else {
            None
        }
    }
}

/// Iterates over a receiver's completions in `seq` order, although datagrams may have arrived out
/// of order.
pub(super) struct OrderedArrivals<'a> {
    replay: Replay<'a>,
    /// The largest reordering distance: how far a `seq` was below the highest received before it.
    window: u64,
    /// Keyed by `seq` and then by order of arrival, which keeps duplicates apart.
    held: BTreeMap<(u64, u64), Completed>,
    arrivals_read: u64,
    highest: u64,
    current: Option<Completed>,
}

impl<'a> OrderedArrivals<'a> {
    pub fn new(replay: Replay<'a>, window: u64) -> Self {
        Self {
            replay,
            window,
            held: BTreeMap::new(),
            arrivals_read: 0,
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
                Some(ReplayEvent::Completed) if self.held.len() < MAX_HELD => {
                    let arrival = self.replay.completed;
                    self.arrivals_read += 1;
                    self.highest = self.highest.max(arrival.seq);
                    self.held.insert((arrival.seq, self.arrivals_read), arrival);
                }
                Some(_) => return Err(damaged()),
                None => break,
            }
        }
        self.current = self.held.pop_first().map(|(_, arrival)| arrival);
        Ok(self.current.as_ref())
    }
}
