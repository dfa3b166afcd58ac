//! A ring of CQEs from one sender to one CQ.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::cqe::Cqe;
use super::directory::HostMemory;
use super::segment::{AllAtomic, CacheAligned, Segment};
use crate::errno::{Result, require};

/// The counters are of CQEs, and never wrap.
#[repr(C)]
pub struct RingHeader {
    capacity: AtomicU64,
    written: CacheAligned<AtomicU64>,
    read: CacheAligned<AtomicU64>,
}

// SAFETY: the struct contains only atomic integers.
unsafe impl AllAtomic for RingHeader {}

/// The writer's or the reader's view of a ring.
pub struct CqRing {
    pub segment: Segment<RingHeader>,
    capacity: u64,
    /// How many CQEs this view has written or read.
    position: Cell<u64>,
}

impl CqRing {
    pub fn create(host: &HostMemory, capacity: u64) -> Result<Self> {
        let mut segment = host.allocate::<RingHeader>(capacity as usize * size_of::<Cqe>())?;
        segment.capacity.store(capacity, Relaxed);
        segment.owned = false;
        Ok(Self::new(segment, capacity))
    }

    pub fn adopt(host: &HostMemory, offset: u64) -> Result<Self> {
        let mut segment = Segment::<RingHeader>::open(&host.file, offset)?;
        segment.owned = true;
        let capacity = segment.capacity.load(Relaxed);
        require(capacity > 0, libc::ENOENT)?;
        Ok(Self::new(segment, capacity))
    }

    fn new(segment: Segment<RingHeader>, capacity: u64) -> Self {
        Self {
            segment,
            capacity,
            position: Cell::new(0),
        }
    }

    /// Returns the slot at this view's position, and moves past it.
    fn next_slot(&self) -> *mut Cqe {
        let index = self.position.replace(self.position.get() + 1) % self.capacity;
        let slots = self.segment.body().as_ptr().cast::<Cqe>().cast_mut();
        slots.wrapping_add(index as usize)
    }

    pub fn has_room(&self, cqes: u64) -> bool {
        self.position.get() + cqes <= self.segment.read.0.load(Acquire) + self.capacity
    }

    /// Adds a CQE, which the reader sees after [`Self::publish`].
    pub fn write_completion(&self, completion: &Cqe) {
        assert!(
            self.has_room(1),
            "the sender looks for room before it takes a receive"
        );
        // SAFETY: the slot is inside the ring, and the reader has left it.
        unsafe { self.next_slot().write_unaligned(*completion) };
    }

    pub fn publish(&self) {
        self.segment.written.0.store(self.position.get(), Release);
    }

    /// How many CQEs wait for the reader.
    pub fn unread(&self) -> u64 {
        self.segment.written.0.load(Acquire) - self.position.get()
    }

    /// Takes the CQEs that have been published by now.
    pub fn drain(&self) -> impl Iterator<Item = Cqe> {
        (0..self.unread()).map(|_| {
            // SAFETY: the writer has published the slot, and leaves it alone until the store below.
            let completion = unsafe { self.next_slot().read_unaligned() };
            self.segment.read.0.store(self.position.get(), Release);
            completion
        })
    }
}
