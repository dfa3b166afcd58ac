//! The memory behind the journals: enough for the whole run, or a pool of chunks that another thread
//! empties into the spool. Either way it is mapped before the run starts.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;

use super::spool::{Chain, SpoolFile};
use super::stored::Stored;
use crate::error::{Error, Result};
use crate::os::spawn;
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
    empty: ArrayQueue<Vec<u64>>,
    full: ArrayQueue<(usize, Vec<u64>)>,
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
    chunk: Vec<u64>,
    used: usize,
    overflow: Box<Overflow>,
}

struct Overflow {
    journal: usize,
    kept: Vec<Vec<u64>>,
    shared: Arc<StoreShared>,
}

impl Writer {
    #[inline(always)]
    pub fn push(&mut self, word: u64) {
        match self.chunk.get_mut(self.used) {
            Some(slot) => *slot = word,
            None => self.change_chunk()[0] = word,
        }
        self.used += 1;
    }

    /// Returns space for the next `wanted` words, or for fewer at a chunk's end. They become part
    /// of the journal only when [`Writer::keep`] is called.
    #[inline(always)]
    pub fn room(&mut self, wanted: usize) -> &mut [u64] {
        let room = if self.used < self.chunk.len() {
            &mut self.chunk[self.used..]
        } else {
            self.change_chunk()
        };
        let count = wanted.min(room.len());
        &mut room[..count]
    }

    #[inline(always)]
    pub fn keep(&mut self, count: usize) {
        self.used += count;
    }

    #[cold]
    #[inline(never)]
    fn change_chunk(&mut self) -> &mut [u64] {
        let Overflow {
            journal,
            kept,
            shared,
        } = &mut *self.overflow;
        let full = std::mem::take(&mut self.chunk);
        let words = full.len();
        let next = match &shared.pool {
            Some(pool) if shared.failure.get().is_none() => {
                pool.full
                    .push((*journal, full))
                    .expect("the queue has room for every chunk");
                pool.empty
                    .pop()
                    .or_else(|| pool.wait_for_chunk(&shared.failure))
            }
            _ => {
                kept.push(full);
                None
            }
        };
        // Only a failing run, or a flood of repeated datagrams, has more records than were planned for.
        self.chunk = next.unwrap_or_else(|| vec![0; words.clamp(4096, 1 << 17)]);
        self.used = 0;
        if kept.len() > MAX_EXTRA_CHUNKS {
            shared.failure.get_or_init(|| {
                Error::failed("far more completions arrived than the plan allows")
                    .help("look for a loop in the network that repeats datagrams")
            });
        }
        &mut self.chunk
    }
}

impl Pool {
    fn wait_for_chunk(&self, failure: &OnceLock<Error>) -> Option<Vec<u64>> {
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

    /// The body of the spooling thread. After a failure it keeps full chunks in memory, so that no
    /// record is lost.
    fn drain_into(
        &self,
        file: &Arc<SpoolFile>,
        journals: usize,
        failure: &OnceLock<Error>,
    ) -> Vec<Stored> {
        let mut stored: Vec<Stored> = (0..journals)
            .map(|_| Stored {
                spooled: Some(Chain::new(file)),
                in_memory: Vec::new(),
            })
            .collect();
        loop {
            let closing = self.closing.load(Ordering::Acquire);
            while let Some((journal, chunk)) = self.full.pop() {
                let Stored {
                    spooled: Some(chain),
                    in_memory,
                } = &mut stored[journal]
                else {
                    unreachable!()
                };
                if failure.get().is_some() {
                    in_memory.push(chunk);
                } else if let Err(error) = chain.append(&chunk) {
                    failure.get_or_init(|| error);
                    in_memory.push(chunk);
                } else {
                    self.empty
                        .push(chunk)
                        .expect("the queue has room for every chunk");
                }
            }
            if closing {
                return stored;
            }
            // This thread polls, because waking it would cost the polling loop a system call.
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Allocates a chunk and faults in all its pages. That can take seconds, so `tick` is called
/// periodically.
fn mapped_chunk(words: usize, tick: &mut impl FnMut() -> Result<()>) -> Result<Vec<u64>> {
    let mut chunk = Vec::new();
    chunk.try_reserve_exact(words).map_err(|_| {
        Error::failed(format!(
            "cannot allocate {} for records",
            format_size(8 * words as u64)
        ))
        .help("raise the memory limit, or keep fewer records with --sample")
    })?;
    while chunk.len() < words {
        chunk.resize(words.min(chunk.len() + (1 << 19)), u64::MAX);
        tick()?;
    }
    Ok(chunk)
}

/// The storage that all of an end's journals share.
pub struct RecordStore {
    shared: Arc<StoreShared>,
    spooling: Option<(Arc<SpoolFile>, JoinHandle<Vec<Stored>>)>,
    journals: usize,
}

impl RecordStore {
    pub fn in_memory() -> Self {
        Self {
            shared: Arc::default(),
            spooling: None,
            journals: 0,
        }
    }

    pub fn spooling(
        file: Arc<SpoolFile>,
        shape: PoolShape,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        let PoolShape {
            journals,
            chunk_words: words,
            chunks,
        } = shape;
        let empty = ArrayQueue::new(chunks);
        let full = ArrayQueue::new(chunks);
        for _ in 0..chunks {
            empty
                .push(mapped_chunk(words, tick)?)
                .expect("the queue has room for every chunk");
        }
        let pool = Pool {
            empty,
            full,
            closing: false.into(),
            waited_ns: 0.into(),
        };
        let shared = Arc::new(StoreShared {
            pool: Some(pool),
            failure: OnceLock::new(),
        });
        let thread_shared = shared.clone();
        let thread_file = file.clone();
        let drain = move || {
            let pool = thread_shared.pool.as_ref().expect("just set");
            pool.drain_into(&thread_file, journals, &thread_shared.failure)
        };
        let thread = spawn("spool", drain)?;
        Ok(Self {
            shared,
            spooling: Some((file, thread)),
            journals: 0,
        })
    }

    /// Starts a new journal. `words` is the most that it should need, and is ignored when spooling.
    pub fn writer(&mut self, words: u64, tick: &mut impl FnMut() -> Result<()>) -> Result<Writer> {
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
            kept: Vec::new(),
            shared: self.shared.clone(),
        };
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
        self.spooling.as_ref().map_or(0, |(file, _)| file.bytes())
    }

    pub fn waited_ns(&self) -> u64 {
        self.shared
            .pool
            .as_ref()
            .map_or(0, |pool| pool.waited_ns.load(Ordering::Relaxed))
    }

    /// Waits for the spooling thread to finish. Call it after the polling loops have ended.
    pub fn close(mut self) -> Closed {
        let file = self.spooling.as_ref().map(|(file, _)| file.clone());
        Closed {
            spooled: self.stop_spooling(),
            spooled_bytes: file.map_or(0, |file| file.bytes()),
        }
    }

    fn stop_spooling(&mut self) -> Vec<Stored> {
        let (Some(pool), Some((_, thread))) = (&self.shared.pool, self.spooling.take()) else {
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
}

impl Closed {
    /// Returns everything that `writer` wrote, both spooled and in memory.
    pub fn collect(&mut self, mut writer: Writer) -> Stored {
        let mut stored = self
            .spooled
            .get_mut(writer.overflow.journal)
            .map(std::mem::take)
            .unwrap_or_default();
        stored.in_memory.extend(writer.overflow.kept);
        writer.chunk.truncate(writer.used);
        stored.in_memory.push(writer.chunk);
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
            .map(|_| store.writer(1000, &mut || Ok(())).unwrap())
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
        RecordStore::spooling(file.unwrap(), PoolShape::new(3, POOL_BYTES), &mut || Ok(())).unwrap()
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
        let mut writer = store.writer(3, &mut || Ok(())).unwrap();
        writer.room(4).copy_from_slice(&[0, 1, 2]);
        writer.keep(3);
        writer.room(2).copy_from_slice(&[3, 99]);
        writer.keep(1);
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
