//! A CQ as senders see it: a list of lanes, one for each sender, and a doorbell.

use std::cell::RefCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::cq_ring::{CQE_RECORD_BYTES, CqRing};
use super::directory::HostMemory;
use super::segment::{AllAtomic, GRANULE, Segment};
use crate::errno::Result;

const MAX_RINGS: usize = 4096;
/// A listing is a lane's offset with the sender's node in the low bits, and this bit once the sender has gone.
const CLOSED: u64 = 1 << 63;

#[repr(C)]
pub struct CqHeader {
    /// Counts everything that the owner must take the NIC's lock to see.
    pub doorbell: AtomicU32,
    /// Set while the owner may be asleep.
    pub wake_requested: AtomicU32,
    cqe: AtomicU32,
    ring_entries_used: AtomicU32,
    ring_entries: [AtomicU64; MAX_RINGS],
}

// SAFETY: only atomic integers.
unsafe impl AllAtomic for CqHeader {}

impl CqHeader {
    /// Returns whether the owner needs waking.
    fn ring_doorbell(&self) -> bool {
        self.doorbell.fetch_add(1, SeqCst);
        self.wake_requested.load(SeqCst) != 0 && self.wake_requested.swap(0, SeqCst) != 0
    }

    fn ring_entries(&self) -> &[AtomicU64] {
        &self.ring_entries[..self.ring_entries_used.load(SeqCst) as usize]
    }

    /// Closes the lanes of a process that has died.
    pub fn close_rings_of(&self, node: u16) {
        for entry in self
            .ring_entries()
            .iter()
            .filter(|entry| entry.load(SeqCst) % GRANULE == u64::from(node))
        {
            entry.fetch_or(CLOSED, SeqCst);
            self.doorbell.fetch_add(1, SeqCst);
        }
    }
}

/// The owner's side.
pub struct MappedCq {
    pub header: Segment<CqHeader>,
    pub rings: RefCell<Vec<CqRing>>,
}

impl MappedCq {
    pub fn create(host: &HostMemory, cqe: u32) -> Result<Self> {
        let header = host.allocate::<CqHeader>(0)?;
        header.cqe.store(cqe, Relaxed);
        Ok(Self {
            header,
            rings: RefCell::new(Vec::new()),
        })
    }

    /// Maps lanes that senders have added, and lets go of those that are closed and empty.
    pub fn update_rings(&self, host: &HostMemory) {
        let mut rings = self.rings.borrow_mut();
        for entry in self.header.ring_entries() {
            let entry_value = entry.load(SeqCst);
            let offset = (entry_value & !CLOSED) / GRANULE * GRANULE;
            match rings.binary_search_by_key(&offset, |ring| ring.segment.offset) {
                Err(index) if entry_value != 0 => match CqRing::adopt(host, offset) {
                    Ok(ring) => rings.insert(index, ring),
                    Err(errno) => crate::report::abort(&format!(
                        "cannot map a sender's completions: errno {errno}"
                    )),
                },
                Ok(index) if entry_value & CLOSED != 0 && rings[index].refresh() == 0 => {
                    rings.remove(index);
                    entry.store(0, SeqCst);
                }
                _ => {}
            }
        }
    }
}

/// A sender's side.
pub struct RemoteCq {
    pub ring: CqRing,
    pub header: Segment<CqHeader>,
    index: usize,
    entry_value: u64,
}

impl RemoteCq {
    pub fn open(host: &HostMemory, cq_offset: u64, sender: u16, express: bool) -> Result<Self> {
        let header = Segment::<CqHeader>::open(&host.file, cq_offset)?;
        // Longer than the CQ, so that it is the owner who finds an overrun. Express lanes stay small enough to cache.
        let bytes = (u64::from(header.cqe.load(Relaxed)) + 3) * CQE_RECORD_BYTES;
        let bytes = if express {
            bytes.clamp(1 << 15, 1 << 18)
        } else {
            bytes
        };
        let mut ring = CqRing::create(host, bytes.next_power_of_two())?;
        let entry_value = ring.segment.offset | u64::from(sender);
        let claim = |entry: &AtomicU64| {
            entry
                .compare_exchange(0, entry_value, SeqCst, Relaxed)
                .is_ok()
        };
        let Some(index) = header.ring_entries.iter().position(claim) else {
            ring.segment.owned = true;
            return Err(libc::ENOMEM);
        };
        header.ring_entries_used.fetch_max(index as u32 + 1, SeqCst);
        header.doorbell.fetch_add(1, SeqCst);
        Ok(Self {
            ring,
            header,
            index,
            entry_value,
        })
    }

    /// Publishes what has been written. Returns whether the owner needs waking.
    pub fn publish(&self) -> bool {
        self.ring.publish();
        self.header.ring_doorbell()
    }
}

impl Drop for RemoteCq {
    fn drop(&mut self) {
        let _ = self.header.ring_entries[self.index].compare_exchange(
            self.entry_value,
            self.entry_value | CLOSED,
            SeqCst,
            Relaxed,
        );
        self.header.doorbell.fetch_add(1, SeqCst);
        self.ring.segment.owned = self.header.is_retired();
    }
}
