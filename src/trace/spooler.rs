//! What the spooling thread does with the journals' chunks: it saves the full ones, and copies to a ring whatever the
//! loop has written so far.
//!
//! The loop does not say how far it has got. A chunk starts out full of [`UNWRITTEN`], and each word is written once, so
//! the words before the first `UNWRITTEN` are final.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::ring::Ring;
use super::spool::{Chain, SpoolFile};
use super::stored::Stored;
use crate::clock::Ticks;
use crate::error::Error;
use crate::os::SharedWords;
use crate::plan::Direction;

/// No entry has this kind, and it is no clock's reading or pattern that a device would give. If a device did, that would only
/// hold up the ring until the chunk is full.
pub(super) const UNWRITTEN: u64 = 0xd1b5_4a32_d192_ed07;

/// Where the journals' words go.
#[derive(Clone, Default)]
pub struct Destinations {
    pub file: Option<Arc<SpoolFile>>,
    pub ring: Option<Arc<Ring>>,
}

pub(super) struct StartedChunk {
    pub journal: usize,
    pub stream: (u32, Direction),
    pub words: SharedWords,
}

#[derive(Default)]
struct SpooledJournal {
    stored: Stored,
    /// The chunk that the loop is writing to.
    current: Option<StartedChunk>,
    /// How many of its words the ring has.
    copied: usize,
}

pub(super) struct Spooler {
    destinations: Destinations,
    journals: Vec<SpooledJournal>,
    new_words: Vec<u64>,
}

impl Spooler {
    pub fn new(destinations: Destinations, journals: usize) -> Self {
        Self {
            destinations,
            journals: (0..journals).map(|_| SpooledJournal::default()).collect(),
            new_words: Vec::new(),
        }
    }

    /// Saves the journal's full chunk, and returns it for further use. After a failure it keeps full chunks in memory, so
    /// that no record is lost.
    pub fn change_chunk(
        &mut self,
        started: StartedChunk,
        failure: &OnceLock<Error>,
    ) -> Option<SharedWords> {
        let journal = &mut self.journals[started.journal];
        let full = journal.current.replace(started)?;
        let mut words = full.words.into_vec();
        if let Some(ring) = &self.destinations.ring {
            ring.append(full.stream, &words[std::mem::take(&mut journal.copied)..]);
        }
        if let Some(file) = &self.destinations.file {
            let chain = (journal.stored.spooled).get_or_insert_with(|| Chain::new(file));
            let is_saved = failure.get().is_none()
                && (chain.append(&words))
                    .map_err(|error| failure.get_or_init(|| error))
                    .is_ok();
            if !is_saved {
                journal.stored.in_memory.push(words);
                return None;
            }
        }
        if self.destinations.ring.is_some() {
            words.fill(UNWRITTEN);
        }
        Some(SharedWords::new(words))
    }

    /// Brings the ring up to date with all that was written before `began`.
    pub fn update_ring(&mut self, began: Ticks) {
        let Some(ring) = &self.destinations.ring else {
            return;
        };
        for journal in &mut self.journals {
            let Some(chunk) = &journal.current else {
                continue;
            };
            let unread = chunk.words[journal.copied..].iter();
            let written = (unread.map(|word| word.load(Relaxed))).take_while(|&it| it != UNWRITTEN);
            self.new_words.clear();
            self.new_words.extend(written);
            journal.copied += self.new_words.len();
            ring.append(chunk.stream, &self.new_words);
        }
        ring.note_complete_until(began);
    }

    pub fn finish(self) -> Vec<Stored> {
        let journals = self.journals.into_iter();
        journals.map(|journal| journal.stored).collect()
    }
}
