//! The part of a CQ that senders map: a table of rings, one for each sender, and a doorbell.

use std::cell::RefCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::cq_ring::CqRing;
use super::directory::HostMemory;
use super::segment::{AllAtomic, GRANULE, Segment};
use crate::errno::Result;

const MAX_RINGS: usize = 4096;
/// A ring entry is the ring's offset, with the sender's node in the low bits. This bit is set once the sender has gone.
const CLOSED: u64 = 1 << 63;

#[repr(C)]
pub struct CqHeader {
    /// Incremented for every change that the CQ's owner must take the NIC's lock to process.
    pub doorbell: AtomicU32,
    /// Set while the CQ is armed, so that a sender knows to send `WAKE`.
    pub wake_requested: AtomicU32,
    cqe: AtomicU32,
    ring_entries_used: AtomicU32,
    ring_entries: [AtomicU64; MAX_RINGS],
}

// SAFETY: the struct contains only atomic integers.
unsafe impl AllAtomic for CqHeader {}

impl CqHeader {
    /// Increments the doorbell. Returns whether the CQ's owner must be sent `WAKE`.
    fn ring_doorbell(&self) -> bool {
        self.doorbell.fetch_add(1, SeqCst);
        self.wake_requested.load(SeqCst) != 0 && self.wake_requested.swap(0, SeqCst) != 0
    }

    fn ring_entries(&self) -> &[AtomicU64] {
        &self.ring_entries[..self.ring_entries_used.load(SeqCst) as usize]
    }

    /// Closes the rings of a process that has exited.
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

/// A CQ's shared memory, as its owner maps it.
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

    /// Maps the rings that senders have added, and unmaps those that are closed and empty.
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
                Ok(index) if entry_value & CLOSED != 0 && rings[index].unread() == 0 => {
                    rings.remove(index);
                    entry.store(0, SeqCst);
                }
                _ => {}
            }
        }
    }
}

/// A peer's CQ as a sender maps it, with that sender's ring.
pub struct RemoteCq {
    pub ring: CqRing,
    pub header: Segment<CqHeader>,
    index: usize,
    entry_value: u64,
}

impl RemoteCq {
    pub fn open(host: &HostMemory, cq_offset: u64, sender: u16) -> Result<Self> {
        let header = Segment::<CqHeader>::open(&host.file, cq_offset)?;
        // The ring is larger than the CQ, so that the CQ's owner is the one to detect an overrun.
        let mut ring = CqRing::create(host, u64::from(header.cqe.load(Relaxed)) + 3)?;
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

    /// Publishes the CQEs written so far. Returns whether the CQ's owner must be sent `WAKE`.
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
