//! Reads a journal back. It may have come over the network, so nothing in it is trusted.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::journal::{self, JournalLayout, KIND_BITS};
use super::stored::{Stored, Words};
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

/// The work completion's fields are large and seldom recorded, so they are in [`Replay::wc`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Completed {
    pub seq: u64,
    pub status: WcStatus,
    pub at: Ticks,
    pub batch: Batch,
    pub ticks: u64,
    pub wallclock: u64,
    pub matched: bool,
}

pub(super) enum ReplayEvent {
    Posted(Posted),
    Completed(Completed),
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

/// Iterates over a journal's posts and completions.
#[derive(Clone)]
pub(super) struct Replay<'a> {
    words: Words<'a>,
    layout: &'a JournalLayout,
    /// Whether a completion has any words besides its NIC stamp.
    has_other_details: bool,
    /// The last completion's.
    pub wc: WcValues,
    next_post: u64,
    next_completion: u64,
    /// Every message before this one had completed at the time of the next post.
    done_below: u64,

    /// What is left of the last entry of posts.
    posts_left: u64,
    posted_at: Ticks,
    due: Option<Ticks>,

    /// What is left of the last entry of completions.
    batch_indexes: Range<u32>,
    batch_number: u64,
    batch_size: u32,
    polled_at: Ticks,
    status: WcStatus,
}

impl<'a> Replay<'a> {
    pub fn new(stored: &'a Stored, layout: &'a JournalLayout) -> Self {
        Self {
            words: stored.reader(),
            layout,
            has_other_details: layout.words() > layout.ticks.into(),
            wc: WcValues::default(),
            next_post: 0,
            next_completion: 0,
            done_below: 0,
            posts_left: 0,
            posted_at: Ticks::default(),
            due: None,
            batch_indexes: 0..0,
            batch_number: 0,
            batch_size: 0,
            polled_at: Ticks::default(),
            status: WcStatus::SUCCESS,
        }
    }

    #[inline(always)]
    fn word(&mut self) -> Result<u64> {
        self.words.next_word()?.ok_or_else(damaged)
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<ReplayEvent>> {
        loop {
            if let Some(index) = self.batch_indexes.next() {
                return Ok(Some(ReplayEvent::Completed(self.take_completion(index)?)));
            }
            let (at, due) = if self.posts_left > 0 {
                self.posts_left -= 1;
                (self.posted_at, self.due)
            } else if let Some(word) = self.words.next_if(|word| kind_of(word) == journal::POSTED) {
                (Ticks(word >> KIND_BITS), None)
            } else if self.read_entries()? {
                continue;
            } else {
                return Ok(None);
            };
            let seq = self.next_post;
            self.next_post += 1;
            return Ok(Some(ReplayEvent::Posted(Posted {
                seq,
                at,
                due,
                in_flight: seq.wrapping_sub(self.done_below) as u32,
            })));
        }
    }

    /// Passes over what is left of the last entry of completions.
    fn skip_batch(&mut self) -> Result<()> {
        let count = std::mem::take(&mut self.batch_indexes).len() as u64;
        if count > 0 {
            self.next_completion += count;
            self.done_below = self.next_completion;
        }
        let mut words = (count * self.layout.words()) as usize;
        while words > 0 {
            match self.words.next_words(words)?.len() {
                0 => return Err(damaged()),
                taken => words -= taken,
            }
        }
        Ok(())
    }

    /// Passes over the posts below `seq` and the completions among them, many times as fast as reading them.
    pub fn skip_to_post(&mut self, seq: u64) -> Result<()> {
        loop {
            self.skip_batch()?;
            let unwanted = seq.saturating_sub(self.next_post);
            let listed = self.posts_left.min(unwanted);
            self.posts_left -= listed;
            let is_post = |word| kind_of(word) == journal::POSTED;
            self.next_post += listed + self.words.skip_while(unwanted - listed, is_post);
            if self.next_post >= seq || !self.read_entries()? {
                return Ok(());
            }
        }
    }

    /// Passes over the polls of a receiver's journal whose completions are all below `seq`.
    pub fn skip_to_completion(&mut self, seq: u64) -> Result<()> {
        while self.next_completion + self.batch_indexes.len() as u64 <= seq {
            self.skip_batch()?;
            if !self.read_entries()? {
                break;
            }
        }
        Ok(())
    }

    /// Passes over posts.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Result<Option<Completed>> {
        loop {
            match self.next()? {
                Some(ReplayEvent::Posted(_)) => {}
                Some(ReplayEvent::Completed(completed)) => return Ok(Some(completed)),
                None => return Ok(None),
            }
        }
    }

    #[inline(always)]
    fn take_completion(&mut self, index: u32) -> Result<Completed> {
        let seq = self.next_completion;
        self.next_completion = seq + 1;
        self.done_below = seq + 1;
        let ticks = if self.layout.ticks { self.word()? } else { 0 };
        let (mut wallclock, mut matched) = (0, false);
        if self.has_other_details {
            (wallclock, matched) = self.read_other_details()?;
        }
        Ok(Completed {
            seq,
            status: self.status,
            at: self.polled_at,
            batch: Batch {
                number: self.batch_number,
                index,
                size: self.batch_size,
            },
            ticks,
            wallclock,
            matched,
        })
    }

    /// Reads up to and including the next entry that holds posts or completions. Returns false at
    /// the journal's end.
    #[inline(never)]
    fn read_entries(&mut self) -> Result<bool> {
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
                    self.posted_at = Ticks(value);
                    self.due = due;
                    if !(1..=MAX_POST_LIST.into()).contains(&self.posts_left) {
                        return Err(damaged());
                    }
                    return Ok(true);
                }
                journal::POLLED => {
                    let poll = self.word()?;
                    // The journal holds only the low 40 bits of the poll's number. The number never
                    // decreases, so the high bits follow from the previous one.
                    let polls_since =
                        (poll >> 24).wrapping_sub(self.batch_number) & (u64::MAX >> 24);
                    self.batch_number = self.batch_number.wrapping_add(polls_since);
                    self.batch_size = (poll >> 16 & 0xff) as u32 + 1;
                    let first = (poll >> 8 & 0xff) as u32;
                    self.batch_indexes = first..first + (poll & 0xff) as u32 + 1;
                    self.polled_at = Ticks(value);
                    self.status = WcStatus(failure as u8);
                    self.wc.clear();
                    if failure != 0 {
                        self.wc.set(WcField::VendorErr, failure >> 8);
                    }
                    return Ok(true);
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
        Ok(false)
    }

    /// Returns the wall-clock stamp, and whether a tag matched.
    #[inline(never)]
    fn read_other_details(&mut self) -> Result<(u64, bool)> {
        let wallclock = if self.layout.wallclock {
            self.word()?
        } else {
            0
        };
        let matched = self.layout.matched && self.word()? != 0;
        for &field in &self.layout.fields {
            let value = self.word()?;
            if self.status == WcStatus::SUCCESS || field == WcField::QpNum {
                self.wc.set(field, value);
            }
        }
        Ok((wallclock, matched))
    }
}

/// The posts of a sender's journal, looked up in order.
#[derive(Clone)]
pub(super) struct Posts<'a> {
    replay: Replay<'a>,
    /// A post that was read, and was not below the limit.
    pending: Option<Posted>,
}

impl<'a> Posts<'a> {
    pub fn new(replay: Replay<'a>) -> Self {
        Self {
            replay,
            pending: None,
        }
    }

    pub fn skip_to(&mut self, seq: u64) -> Result<()> {
        self.pending.take_if(|posted| posted.seq < seq);
        self.replay.skip_to_post(seq)
    }

    /// Takes the post of message `seq`, if there is one, after giving those before it to `skip`.
    #[inline(always)]
    pub fn take(
        &mut self,
        seq: u64,
        mut skip: impl FnMut(Posted) -> Result<()>,
    ) -> Result<Option<Posted>> {
        while let Some(posted) = self.next_below(seq.saturating_add(1))? {
            if posted.seq == seq {
                return Ok(Some(posted));
            }
            skip(posted)?;
        }
        Ok(None)
    }

    /// Takes the next post, if its number is below `limit`.
    #[inline(always)]
    pub fn next_below(&mut self, limit: u64) -> Result<Option<Posted>> {
        if self.pending.is_some() {
            return Ok(self.pending.take_if(|posted| posted.seq < limit));
        }
        loop {
            match self.replay.next()? {
                Some(ReplayEvent::Posted(posted)) if posted.seq < limit => return Ok(Some(posted)),
                Some(ReplayEvent::Posted(posted)) => {
                    self.pending = Some(posted);
                    return Ok(None);
                }
                Some(ReplayEvent::Completed(_)) => {}
                None => return Ok(None),
            }
        }
    }
}

/// A sender's posts that still await their completions.
#[derive(Clone, Default)]
pub(super) struct Outstanding(VecDeque<Posted>);

impl Outstanding {
    pub fn bytes(&self) -> usize {
        self.0.len() * size_of::<Posted>()
    }

    #[inline(always)]
    pub fn push(&mut self, posted: Posted) -> Result<()> {
        if self.0.len() > MAX_OUTSTANDING {
            return Err(damaged());
        }
        self.0.push_back(posted);
        Ok(())
    }

    /// Takes the oldest post, if `is_settled` is true of its `seq`.
    #[inline(always)]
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
#[derive(Clone)]
pub(super) struct OrderedArrivals<'a> {
    replay: Replay<'a>,
    /// The largest reordering distance: how far a `seq` was below the highest received before it.
    window: u64,
    /// Keyed by `seq` and then by order of arrival, which keeps duplicates apart.
    held: BTreeMap<(u64, u64), (Completed, WcValues)>,
    arrivals_read: u64,
    highest: u64,
    /// Of the last arrival that was held.
    held_wc: WcValues,
}

impl<'a> OrderedArrivals<'a> {
    pub fn new(replay: Replay<'a>, window: u64) -> Self {
        Self {
            replay,
            window,
            held: BTreeMap::new(),
            arrivals_read: 0,
            highest: 0,
            held_wc: WcValues::default(),
        }
    }

    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Completed>> {
        if self.window == 0 {
            return match self.replay.next()? {
                Some(ReplayEvent::Completed(arrival)) => Ok(Some(arrival)),
                Some(ReplayEvent::Posted(_)) => Err(damaged()),
                None => Ok(None),
            };
        }
        self.next_in_order()
    }

    /// See [`Replay::skip_to_completion`]. Only for arrivals that came in order.
    pub fn skip_to(&mut self, seq: u64) -> Result<()> {
        self.replay.skip_to_completion(seq)
    }

    pub fn held_bytes(&self) -> usize {
        // A B-tree's nodes can be half empty.
        2 * self.held.len() * size_of::<(Completed, WcValues)>()
    }

    /// The last arrival's.
    pub fn wc(&self) -> &WcValues {
        match self.window {
            0 => &self.replay.wc,
            _ => &self.held_wc,
        }
    }

    #[inline(never)]
    fn next_in_order(&mut self) -> Result<Option<Completed>> {
        let is_final = |seq: u64, highest: u64| seq.saturating_add(self.window) < highest;
        while self
            .held
            .first_key_value()
            .is_none_or(|(&(seq, _), _)| !is_final(seq, self.highest))
        {
            match self.replay.next()? {
                Some(ReplayEvent::Completed(arrival)) if self.held.len() < MAX_HELD => {
                    self.arrivals_read += 1;
                    self.highest = self.highest.max(arrival.seq);
                    let key = (arrival.seq, self.arrivals_read);
                    self.held.insert(key, (arrival, self.replay.wc));
                }
                Some(_) => return Err(damaged()),
                None => break,
            }
        }
        let Some((_, (arrival, wc))) = self.held.pop_first() else {
            return Ok(None);
        };
        self.held_wc = wc;
        Ok(Some(arrival))
    }
}
