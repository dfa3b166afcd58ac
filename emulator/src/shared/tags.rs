//! A tag-matching SRQ's list of tags.
//!
//! Tags are numbered as they are added. One word, the phase, holds the number of the newest tag that may match and the
//! count of unexpected messages. Senders and the owner each change it in one step, which settles whether a message or
//! a tag came first.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::queue::{RecvWr, load_sge, store_sge};
use crate::sys::ibv_sge;

/// The words of a slot: the tag's number (0 once used or deleted), the tag, its mask, a `wr_id` and an SGE.
pub const TAG_WORDS: usize = 6;
const LISTED: u64 = 1 << 32;

pub struct Tags<'a> {
    phase: &'a AtomicU64,
    slots: &'a [[AtomicU64; TAG_WORDS]],
}

pub enum TagMatch {
    Expected {
        slot: u32,
        receive: RecvWr,
    },
    /// No tag matched. The message has been counted as unexpected, and takes an ordinary receive WR.
    Unexpected,
    NoRoom,
}

impl<'a> Tags<'a> {
    pub fn new(phase: &'a AtomicU64, words: &'a [AtomicU64]) -> Self {
        Self {
            phase,
            slots: words.as_chunks().0,
        }
    }

    /// Adds a tag, which can match only after the next successful [`Self::synchronise`].
    pub fn add(&self, slot: u32, number: u32, tag: u64, mask: u64, wr_id: u64, sge: &ibv_sge) {
        let words = &self.slots[slot as usize];
        words[1].store(tag, Relaxed);
        words[2].store(mask, Relaxed);
        words[3].store(wr_id, Relaxed);
        store_sge(&words[4], &words[5], sge);
        words[0].store(LISTED | u64::from(number), SeqCst);
    }

    /// Deletes a tag. Returns false if a message has already consumed it.
    pub fn delete(&self, slot: u32) -> bool {
        self.slots
            .get(slot as usize)
            .is_some_and(|words| words[0].swap(0, SeqCst) != 0)
    }

    /// Lets tags up to `newest` match, if software has seen every unexpected message.
    pub fn synchronise(&self, newest: u32, seen: u32) -> bool {
        let caught_up =
            |phase| (phase as u32 == seen).then_some((u64::from(newest) << 32) | u64::from(seen));
        self.phase.fetch_update(SeqCst, SeqCst, caught_up).is_ok()
    }

    /// Consumes the oldest tag that matches. Senders call this.
    pub fn find(&self, wire_tag: u64, room_for_unexpected: bool) -> TagMatch {
        loop {
            let phase = self.phase.load(SeqCst);
            let candidates = self.slots.iter().enumerate().filter_map(|(slot, words)| {
                let listing = words[0].load(SeqCst);
                let age = ((phase >> 32) as u32).wrapping_sub(listing as u32) as i32;
                let matches = listing != 0
                    && age >= 0
                    && wire_tag & words[2].load(Relaxed) == words[1].load(Relaxed);
                matches.then_some((age, slot, listing))
            });
            if let Some((_, slot, listing)) = candidates.max() {
                let words = &self.slots[slot];
                let mut receive = RecvWr {
                    wr_id: words[3].load(Relaxed),
                    ..RecvWr::default()
                };
                receive.sges[0] = load_sge(&words[4], &words[5]);
                if words[0]
                    .compare_exchange(listing, 0, SeqCst, Relaxed)
                    .is_ok()
                {
                    return TagMatch::Expected {
                        slot: slot as u32,
                        receive,
                    };
                }
            } else if !room_for_unexpected {
                return TagMatch::NoRoom;
            } else if self
                .phase
                .compare_exchange(phase, recount(phase, 1), SeqCst, Relaxed)
                .is_ok()
            {
                return TagMatch::Unexpected;
            }
        }
    }

    /// Undoes the counting of an unexpected message, when another sender took the receive WR first.
    pub fn uncount(&self) {
        let _ = self
            .phase
            .fetch_update(SeqCst, SeqCst, |phase| Some(recount(phase, -1)));
    }
}

fn recount(phase: u64, change: i32) -> u64 {
    (phase >> 32 << 32) | u64::from((phase as u32).wrapping_add_signed(change))
}
