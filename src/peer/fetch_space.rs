//! Room on the client for the server's records, which arrive only after the run.

use std::sync::Arc;

use crate::engine::Progress;
use crate::error::Result;
use crate::os::MemoryCgroup;
use crate::plan::{Direction, Plan, Side};
use crate::trace::{JournalLayout, MAX_IN_MEMORY, SpoolDir, SpoolFile, Stored};

/// What a server may have recorded beyond what it says that it has spooled: its pool, and what came since it said so.
const MAX_UNREPORTED_BYTES: u64 = 128 << 20;
/// Left free on the spool's disk, if memory can make up for it, so that the summary can still be saved there.
const DISK_MARGIN_BYTES: u64 = 4 << 20;

/// The most of the server's records that go into memory when the spool has no room for them.
fn max_overflow_bytes() -> u64 {
    MAX_IN_MEMORY.min(MemoryCgroup::available_bytes() / 2)
}

/// The most that the server's records can take after this end's progress.
fn max_server_bytes(plan: &Plan, progress: Progress) -> u64 {
    let in_flight = u64::from(plan.connections) * u64::from(plan.depth.max(plan.rx_depth));
    let bytes = |direction, messages: u64| {
        let words = JournalLayout::largest(plan).journal_words(
            plan,
            Side::Server,
            direction,
            messages + in_flight,
        );
        if plan.has_stream(Side::Server, direction) {
            words.saturating_mul(8)
        } else {
            0
        }
    };
    // This end sees nothing of the server's reads and writes, so they are taken to keep pace with its own.
    let sent_by_server = if plan.op.is_one_sided() {
        progress.sent
    } else {
        progress.received
    };
    bytes(Direction::Rx, progress.sent).saturating_add(bytes(Direction::Tx, sent_by_server))
}

pub struct FetchSpace {
    spool: SpoolDir,
    /// Records up to this size stay in memory, and need no spool.
    memory_bytes: u64,
    /// What the run may count on keeping in memory. The rest of the overflow covers the time that it takes to stop.
    overflow_bytes: u64,
}

impl FetchSpace {
    /// Checks before the run that there is room for both ends' records, if the server knows the size of its own.
    pub fn reserve(spool: &SpoolDir, own: OwnRecords, server_bytes: Option<u64>) -> Result<Self> {
        let max_overflow = max_overflow_bytes();
        let (memory_bytes, own_spooled) = match own {
            OwnRecords::InMemory { bytes } => {
                (MAX_IN_MEMORY.saturating_sub(bytes).min(max_overflow), 0)
            }
            OwnRecords::Spooled { max_bytes } => (0, max_bytes.unwrap_or(0)),
        };
        if let Some(server_bytes) = server_bytes.filter(|&bytes| bytes > memory_bytes) {
            spool.create(server_bytes.saturating_add(own_spooled))?;
        }
        Ok(Self {
            spool: spool.clone(),
            memory_bytes,
            overflow_bytes: max_overflow / 2,
        })
    }

    /// Fails while there is still room for the server's records, if there soon will not be.
    /// `server_spooled` is what the server says that it has spooled. Release 0.1.0 does not say.
    pub fn check(
        &self,
        plan: &Plan,
        progress: Progress,
        server_spooled: Option<u64>,
    ) -> Result<()> {
        let worst_case = max_server_bytes(plan, progress);
        let expected = match server_spooled {
            Some(spooled) => {
                worst_case.clamp(spooled, spooled.saturating_add(MAX_UNREPORTED_BYTES))
            }
            None => worst_case,
        };
        if expected <= self.memory_bytes.max(self.overflow_bytes) {
            return Ok(());
        }
        let room = self
            .spool
            .check_room("the server's records", expected - self.overflow_bytes);
        room.map_err(|error| error.within("stopped early, to keep both ends' records"))
    }

    /// Where `bytes` of the server's records are to go.
    pub fn sink(&self, bytes: u64) -> Result<RecordSink> {
        let mut sink = RecordSink {
            spool: None,
            bytes_left: bytes,
            bytes_for_memory: 0,
            max_overflow: max_overflow_bytes(),
        };
        if bytes <= self.memory_bytes {
            return Ok(sink);
        }
        let free = self
            .spool
            .free_bytes()
            .unwrap_or(0)
            .saturating_sub(DISK_MARGIN_BYTES);
        sink.bytes_for_memory = bytes.saturating_sub(free).min(sink.max_overflow);
        match self.spool.create(bytes - sink.bytes_for_memory) {
            Ok(file) => sink.spool = Some(file),
            Err(error) if bytes > sink.max_overflow => return Err(error),
            Err(_) => {}
        }
        Ok(sink)
    }
}

/// Where the client keeps its own records.
#[derive(Clone, Copy)]
pub enum OwnRecords {
    InMemory {
        bytes: u64,
    },
    /// A timed run has no known size.
    Spooled {
        max_bytes: Option<u64>,
    },
}

/// Puts the server's records into the spool as far as they fit, and the rest into memory.
pub struct RecordSink {
    spool: Option<Arc<SpoolFile>>,
    bytes_left: u64,
    /// The last of the records, for which the spool has no room.
    bytes_for_memory: u64,
    max_overflow: u64,
}

impl RecordSink {
    pub fn in_memory(bytes: u64) -> Self {
        Self {
            spool: None,
            bytes_left: bytes,
            bytes_for_memory: bytes,
            max_overflow: bytes,
        }
    }

    pub fn append(&mut self, journal: &mut Stored, words: Vec<u64>) -> Result<()> {
        let bytes_left = self.bytes_left;
        self.bytes_left -= size_of_val(words.as_slice()) as u64;
        if let Some(file) = self
            .spool
            .as_ref()
            .filter(|_| bytes_left > self.bytes_for_memory)
        {
            match journal.append_to_spool(&words, file) {
                Ok(()) => return Ok(()),
                Err(error) if bytes_left > self.max_overflow => return Err(error),
                // Something else has taken the disk's space meanwhile.
                Err(_) => self.spool = None,
            }
        }
        journal.append_in_memory(words);
        Ok(())
    }
}
