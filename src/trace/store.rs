//! The memory behind the journals: enough for the whole run, or a pool of chunks that another thread
//! empties into the spool, into a [`Ring`], or into both. Either way it is mapped before the run starts.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;

use super::ring::Ring;
use super::spooler::{Destinations, Spooler, StartedChunk, UNWRITTEN};
use super::stored::Stored;
use crate::clock::HostClock;
use crate::error::{Error, Result};
use crate::os::{SharedWords, spawn};
use crate::plan::Direction;
use crate::units::format_size;

/// Records that need no more than this stay in memory: 20 million sends with the host's timestamps.
pub const MAX_IN_MEMORY: u64 = 464 << 20;

/// The run fails if a journal outgrows its planned memory by more chunks than this.
const MAX_EXTRA_CHUNKS: usize = 64;

/// The chunks that a spooling end's journals share. Every journal holds one at all times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolShape {
    journals: usize,
    chunk_words: usize,
    chunks: usize,
}

impl PoolShape {
    /// A pool of about `bytes`, or more if the journals need that.
    pub fn new(journals: usize, bytes: u64) -> Self {
        let words = bytes as usize / 8;
        let chunk_words = (words / (4 * journals).max(16)).clamp(512, 1 << 17);
        Self {
            journals,
            chunk_words,
            chunks: (words / chunk_words).max(2 * journals),
        }
    }

    pub fn bytes(self) -> u64 {
        8 * (self.chunk_words * self.chunks) as u64
    }
}

/// Chunks on their way to the spool and back. The queues take no lock and make no system call.
struct Pool {
    empty: ArrayQueue<SharedWords>,
    /// A journal's new chunk, which also says that its last one is full.
    started: ArrayQueue<StartedChunk>,
    closing: AtomicBool,
    waited_ns: AtomicU64,
}

#[derive(Default)]
struct StoreShared {
    pool: Option<Pool>,
    failure: OnceLock<Error>,
}

/// Appends one journal's words.
pub struct Writer {
    /// Only the first `used` words have been written.
    chunk: SharedWords,
    used: usize,
    overflow: Box<Overflow>,
}

struct Overflow {
    journal: usize,
    stream: (u32, Direction),
    kept: Vec<SharedWords>,
    shared: Arc<StoreShared>,
}

impl Overflow {
    fn announce(&self, pool: &Pool, chunk: &SharedWords) {
        let started = StartedChunk {
            journal: self.journal,
            stream: self.stream,
            words: chunk.clone(),
        };
        let has_room = pool.started.push(started).is_ok();
        assert!(has_room, "the queue has room for every chunk");
    }
}

impl Writer {
    #[inline(always)]
    pub fn push(&mut self, word: u64) {
        let (slot, used) = match self.chunk.get(self.used) {
            Some(slot) => (slot, self.used),
            None => {
                self.change_chunk();
                (&self.chunk[0], 0)
            }
        };
        slot.store(word, Ordering::Relaxed);
        self.used = used + 1;
    }

    /// Returns space for the next `wanted` words, or for fewer at a chunk's end. Each word that is written there must be
    /// final, and be counted with [`Writer::keep`].
    #[inline(always)]
    pub fn room(&mut self, wanted: usize) -> &[AtomicU64] {
        if self.used >= self.chunk.len() {
            self.change_chunk();
        }
        let room = &self.chunk[self.used..];
        &room[..wanted.min(room.len())]
    }

    #[inline(always)]
    pub fn keep(&mut self, count: usize) {
        self.used += count;
    }

    #[cold]
    #[inline(never)]
    fn change_chunk(&mut self) {
        self.used = 0;
        let shared = &self.overflow.shared;
        if let Some(pool) = &shared.pool
            && shared.failure.get().is_none()
            && let Some(next) = (pool.empty.pop()).or_else(|| pool.wait_for_chunk(&shared.failure))
        {
            self.chunk = next;
            return self.overflow.announce(pool, &self.chunk);
        }
        // Only a failing run, or a flood of repeated datagrams, has more records than were planned for.
        let extra = SharedWords::new(vec![0; self.chunk.len().clamp(4096, 1 << 17)]);
        let Overflow { kept, shared, .. } = &mut *self.overflow;
        kept.push(std::mem::replace(&mut self.chunk, extra));
        if kept.len() > MAX_EXTRA_CHUNKS {
            shared.failure.get_or_init(|| {
                Error::failed("far more completions arrived than the plan allows")
                    .help("look for a loop in the network that repeats datagrams")
            });
        }
    }
}

impl Pool {
    fn wait_for_chunk(&self, failure: &OnceLock<Error>) -> Option<SharedWords> {
        const TIMEOUT: Duration = Duration::from_secs(60);
        let started = Instant::now();
        let chunk = loop {
            match self.empty.pop() {
                None if failure.get().is_none() && started.elapsed() < TIMEOUT => {
                    std::thread::yield_now()
                }
                found => break found,
            }
        };
        self.waited_ns
            .fetch_add(started.elapsed().as_nanos() as u64, Ordering::Relaxed);
        if chunk.is_none() {
            failure.get_or_init(|| {
                Error::failed("the spool took no records for a minute")
                    .help("choose a faster --spool-dir")
            });
        }
        chunk
    }

    /// The body of the spooling thread.
    fn drain_into(&self, mut spooler: Spooler, failure: &OnceLock<Error>) -> Vec<Stored> {
        loop {
            let closing = self.closing.load(Ordering::Acquire);
            let began = HostClock::get().read();
            // With a limit, a fast loop cannot keep the round from ending.
            for started in (0..self.started.len()).map_while(|_| self.started.pop()) {
                if let Some(emptied) = spooler.change_chunk(started, failure) {
                    let has_room = self.empty.push(emptied).is_ok();
                    assert!(has_room, "the queue has room for every chunk");
                }
            }
            spooler.update_ring(began);
            if closing {
                return spooler.finish();
            }
            // This thread polls, because waking it would cost the polling loop a system call.
            if self.started.is_empty() {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }
}

/// Allocates a chunk and faults in all its pages. That can take seconds, so `tick` is called
/// periodically.
fn mapped_chunk(words: usize, tick: &mut impl FnMut() -> Result<()>) -> Result<SharedWords> {
    let mut chunk = Vec::new();
    chunk.try_reserve_exact(words).map_err(|_| {
        Error::failed(format!(
            "cannot allocate {} for records",
            format_size(8 * words as u64)
        ))
        .help("raise the memory limit, or keep fewer records with --sample")
    })?;
    while chunk.len() < words {
        chunk.resize(words.min(chunk.len() + (1 << 19)), UNWRITTEN);
        tick()?;
    }
    Ok(SharedWords::new(chunk))
}

/// The storage that all of an end's journals share.
pub struct RecordStore {
    shared: Arc<StoreShared>,
    destinations: Destinations,
    spooling: Option<JoinHandle<Vec<Stored>>>,
    journals: usize,
}

impl RecordStore {
    pub fn in_memory() -> Self {
        Self {
            shared: Arc::default(),
            destinations: Destinations::default(),
            spooling: None,
            journals: 0,
        }
    }

    pub fn spooling(
        destinations: Destinations,
        shape: PoolShape,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        let PoolShape {
            journals,
            chunk_words: words,
            chunks,
        } = shape;
        let empty = ArrayQueue::new(chunks);
        for _ in 0..chunks {
            empty.force_push(mapped_chunk(words, tick)?);
        }
        let pool = Pool {
            empty,
            started: ArrayQueue::new(chunks),
            closing: false.into(),
            waited_ns: 0.into(),
        };
        let shared = Arc::new(StoreShared {
            pool: Some(pool),
            failure: OnceLock::new(),
        });
        let thread_shared = shared.clone();
        let spooler = Spooler::new(destinations.clone(), journals);
        let drain = move || {
            let pool = thread_shared.pool.as_ref().expect("just set");
            pool.drain_into(spooler, &thread_shared.failure)
        };
        let thread = spawn("spool", drain)?;
        Ok(Self {
            shared,
            destinations,
            spooling: Some(thread),
            journals: 0,
        })
    }

    /// Starts the journal of a connection and direction. `words` is the most that it should need, and is ignored when
    /// spooling.
    pub fn writer(
        &mut self,
        stream: (u32, Direction),
        words: u64,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Writer> {
        let chunk = match &self.shared.pool {
            Some(pool) => pool
                .empty
                .pop()
                .expect("the pool has a chunk for each journal"),
            None => mapped_chunk(words as usize, tick)?,
        };
        self.journals += 1;
        let overflow = Overflow {
            journal: self.journals - 1,
            stream,
            kept: Vec::new(),
            shared: self.shared.clone(),
        };
        if let Some(pool) = &self.shared.pool {
            overflow.announce(pool, &chunk);
        }
        Ok(Writer {
            chunk,
            used: 0,
            overflow: Box::new(overflow),
        })
    }

    /// Why the run should stop, if records can no longer be stored in bounded memory.
    pub fn failure(&self) -> Option<Error> {
        self.shared.failure.get().cloned()
    }

    pub fn spooled_bytes(&self) -> u64 {
        (self.destinations.file.as_ref()).map_or(0, |file| file.bytes())
    }

    pub fn ring(&self) -> Option<&Arc<Ring>> {
        self.destinations.ring.as_ref()
    }

    pub fn waited_ns(&self) -> u64 {
        self.shared
            .pool
            .as_ref()
            .map_or(0, |pool| pool.waited_ns.load(Ordering::Relaxed))
    }

    /// Waits for the spooling thread to finish. Call it after the polling loops have ended.
    pub fn close(mut self) -> Closed {
        Closed {
            spooled: self.stop_spooling(),
            spooled_bytes: self.spooled_bytes(),
            has_records: self.shared.pool.is_none() || self.destinations.file.is_some(),
        }
    }

    fn stop_spooling(&mut self) -> Vec<Stored> {
        let (Some(pool), Some(thread)) = (&self.shared.pool, self.spooling.take()) else {
            return Vec::new();
        };
        pool.closing.store(true, Ordering::Release);
        thread.join().expect("the spooling thread does not panic")
    }
}

impl Drop for RecordStore {
    fn drop(&mut self) {
        self.stop_spooling();
    }
}

pub struct Closed {
    spooled: Vec<Stored>,
    pub spooled_bytes: u64,
    /// False if the records went only to a ring.
    has_records: bool,
}

impl Closed {
    /// Returns everything that `writer` wrote, both spooled and in memory.
    pub fn collect(&mut self, writer: Writer) -> Stored {
        if !self.has_records {
            return Stored::default();
        }
        let mut stored = self
            .spooled
            .get_mut(writer.overflow.journal)
            .map(std::mem::take)
            .unwrap_or_default();
        let kept = writer.overflow.kept.into_iter();
        stored.in_memory.extend(kept.map(SharedWords::into_vec));
        let mut last = writer.chunk.into_vec();
        last.truncate(writer.used);
        stored.in_memory.push(last);
        stored
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::SpoolDir;

    const POOL_BYTES: u64 = 64 << 20;

    /// Writes a different range of numbers to each journal, interleaved, and checks that they read
    /// back.
    fn round_trip(mut store: RecordStore, journals: u64, words: u64) -> (Option<Error>, u64) {
        let mut writers: Vec<Writer> = (0..journals)
            .map(|_| {
                store
                    .writer((0, Direction::Tx), 1000, &mut || Ok(()))
                    .unwrap()
            })
            .collect();
        for word in 0..words {
            for (writer, journal) in writers.iter_mut().zip(0..) {
                writer.push(journal * words + word);
            }
        }
        let shared = store.shared.clone();
        let mut closed = store.close();
        for (writer, journal) in writers.into_iter().zip(0..) {
            let stored = closed.collect(writer);
            let mut reader = stored.reader();
            assert_eq!(stored.words(), words);
            assert!(
                std::iter::from_fn(|| reader.next_word().unwrap())
                    .eq(journal * words..(journal + 1) * words)
            );
        }
        (shared.failure.get().cloned(), closed.spooled_bytes)
    }

    fn spooling(limit: u64) -> RecordStore {
        let quota = move |bytes| {
            if bytes <= limit {
                Ok(())
            } else {
                Err(std::io::Error::other("it is full"))
            }
        };
        let file = SpoolDir::new(Some(&std::env::temp_dir())).create_within(0, Box::new(quota));
        let destinations = Destinations {
            file: Some(file.unwrap()),
            ring: None,
        };
        RecordStore::spooling(destinations, PoolShape::new(3, POOL_BYTES), &mut || Ok(())).unwrap()
    }

    #[test]
    fn more_than_the_pool_holds_comes_back_from_the_spool_in_order() {
        let (failure, spooled) = round_trip(spooling(u64::MAX), 3, 4_000_000);
        assert!(
            failure.is_none() && spooled > POOL_BYTES,
            "{failure:?} {spooled}"
        );
    }

    #[test]
    fn a_spool_that_fills_up_fails_the_run_and_loses_nothing() {
        let (failure, _) = round_trip(spooling(4 << 20), 3, 1_000_000);
        assert!(failure.unwrap().message().ends_with("it is full"));
    }

    #[test]
    fn room_ends_with_a_chunk_and_only_kept_words_count() {
        let mut store = RecordStore::in_memory();
        let mut writer = store.writer((0, Direction::Tx), 3, &mut || Ok(())).unwrap();
        for (wanted, words) in [(4, 0..3), (2, 3..4)] {
            let room = writer.room(wanted);
            assert_eq!(room.len(), wanted.min(3));
            for (slot, word) in room.iter().zip(words.clone()) {
                slot.store(word, Ordering::Relaxed);
            }
            writer.keep(words.count());
        }
        writer.push(4);
        let stored = store.close().collect(writer);
        let mut reader = stored.reader();
        assert!(std::iter::from_fn(|| reader.next_word().unwrap()).eq(0..5));
    }

    #[test]
    fn a_journal_in_memory_outgrows_its_estimate_without_loss() {
        assert_eq!(round_trip(RecordStore::in_memory(), 2, 20_000), (None, 0));
    }
}
