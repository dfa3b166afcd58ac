//! A ring of records from one sender to one CQ.
//!
//! A record holds a CQE or, on the express path, a payload. Moving a cache line between cores is the largest cost of a
//! small message, so beside the ring is a cache of recent payloads. A record whose payload is cached only points to it.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::bytes::{are_equal, copy, prefetch, prefetch_for_writing};
use super::cqe::Cqe;
use super::directory::HostMemory;
use super::segment::{AllAtomic, CacheAligned, Segment};
use crate::errno::{Result, require};
use crate::sys::IBV_WC_WITH_IMM;

/// The longest payload that travels in a record.
pub const MAX_RECORD_PAYLOAD: u32 = 4096;
pub const CQE_RECORD_BYTES: u64 = record_len(size_of::<Cqe>() as u32);

const CACHE_SLOTS: usize = 128;
/// The payload lengths that are cached.
pub const CACHED_LENGTHS: RangeInclusive<u32> = 32..=256;
/// A slot is padded by one cache line, so that short payloads spread over the CPU cache's sets.
const CACHE_SLOT_BYTES: usize = *CACHED_LENGTHS.end() as usize + 64;

/// A record's header, which the payload follows. A record with a cached payload is only the first word.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Record([u64; 2]);

const CACHED_RECORD_BYTES: u64 = 8;
/// The first word holds, from the top: the QP number (32 bits), this bit, the length (15) and the cache offset (16).
const IS_CACHED: u64 = 1 << 31;

impl Record {
    /// `qp_num` is the QP that the payload is for, or 0 if the payload is a [`Cqe`].
    #[inline]
    pub fn new(qp_num: u32, len: u32, imm: Option<u32>) -> Self {
        let imm = imm.map_or(0, |imm| (u64::from(IBV_WC_WITH_IMM) << 32) | u64::from(imm));
        Self([(u64::from(qp_num) << 32) | (u64::from(len) << 16), imm])
    }

    pub fn qp_num(self) -> u32 {
        (self.0[0] >> 32) as u32
    }

    pub fn len(self) -> u32 {
        ((self.0[0] & !IS_CACHED) as u32) >> 16
    }

    pub fn imm(self) -> u32 {
        self.0[1] as u32
    }

    pub fn flags(self) -> u32 {
        (self.0[1] >> 32) as u32
    }

    /// The payload's offset in the cache, or `None` if the payload follows the header.
    fn cache_offset(self) -> Option<usize> {
        (self.0[0] & IS_CACHED != 0).then_some(usize::from(self.0[0] as u16))
    }

    fn may_be_cached(self) -> bool {
        self.0[1] == 0 && CACHED_LENGTHS.contains(&self.len())
    }

    /// The bytes that the record takes in the ring.
    pub fn size(self) -> u64 {
        if self.cache_offset().is_none() {
            record_len(self.len())
        } else {
            CACHED_RECORD_BYTES
        }
    }
}

pub const fn record_len(payload: u32) -> u64 {
    (size_of::<Record>() as u64 + payload as u64).next_multiple_of(8)
}

/// The cache slot for a payload at this address.
#[inline]
fn cache_slot_for(payload: *const u8) -> usize {
    payload as usize / 64 % CACHE_SLOTS
}

#[repr(C)]
pub struct RingHeader {
    capacity: AtomicU64,
    written: CacheAligned<AtomicU64>,
    read: CacheAligned<AtomicU64>,
    cache: [[AtomicU64; CACHE_SLOT_BYTES / 8]; CACHE_SLOTS],
}

// SAFETY: the struct contains only atomic integers.
unsafe impl AllAtomic for RingHeader {}

#[derive(Clone, Copy)]
pub struct Unread<'a> {
    pub words: &'a [u64],
    cache: *const u8,
}

impl Unread<'_> {
    /// The payload of the record that starts with `word`, if that differs from the cached record `first` only in its
    /// cache offset.
    #[inline(always)]
    pub fn payload_if_like(self, first: Record, word: u64) -> Option<*const u8> {
        ((word ^ first.0[0]) <= u16::MAX.into())
            .then(|| self.cache.wrapping_add((word as u16).into()))
    }
}

/// The writer's or the reader's view of a ring. A record near the end runs into spare room, so none is ever split.
#[repr(C)]
pub struct CqRing {
    pub segment: Segment<RingHeader>,
    /// The capacity less one.
    mask: u64,
    position: Cell<u64>,
    /// How far `position` may advance, as of the last read of the other side's counter.
    limit: Cell<u64>,
    /// For the writer: the end of the last record that points to each cache slot.
    slot_needed_until: [Cell<u64>; CACHE_SLOTS],
}

impl CqRing {
    pub fn create(host: &HostMemory, capacity: u64) -> Result<Self> {
        let mut segment =
            host.allocate::<RingHeader>((capacity + record_len(MAX_RECORD_PAYLOAD)) as usize)?;
        segment.capacity.store(capacity, Relaxed);
        segment.owned = false;
        Ok(Self::new(segment, capacity, capacity))
    }

    pub fn adopt(host: &HostMemory, offset: u64) -> Result<Self> {
        let mut segment = Segment::<RingHeader>::open(&host.file, offset)?;
        segment.owned = true;
        let capacity = segment.capacity.load(Relaxed);
        require(capacity.is_power_of_two(), libc::ENOENT)?;
        Ok(Self::new(segment, capacity, 0))
    }

    fn new(segment: Segment<RingHeader>, capacity: u64, limit: u64) -> Self {
        let slot_needed_until = [const { Cell::new(0) }; CACHE_SLOTS];
        Self {
            segment,
            mask: capacity - 1,
            position: Cell::new(0),
            limit: Cell::new(limit),
            slot_needed_until,
        }
    }

    #[inline]
    fn cache(&self, offset: usize) -> *mut u8 {
        self.segment
            .cache
            .as_ptr()
            .wrapping_byte_add(offset)
            .cast_mut()
            .cast()
    }

    #[inline]
    fn cursor(&self) -> *mut Record {
        let offset = (self.position.get() & self.mask) as usize;
        self.segment
            .body()
            .as_ptr()
            .cast::<Record>()
            .cast_mut()
            .wrapping_byte_add(offset)
    }

    /// Whether `bytes` more fit, as of the last read of the reader's counter.
    #[inline]
    pub fn fits(&self, bytes: u64) -> bool {
        self.position.get() + bytes <= self.limit.get()
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        if !self.fits(bytes) {
            self.limit
                .set(self.segment.read.0.load(Acquire) + self.mask + 1);
        }
        self.fits(bytes)
    }

    /// Adds a record that points to the cache, if there is room and the cache holds an equal payload. Returns whether
    /// it added one.
    ///
    /// # Safety
    /// `payload` points to `len` bytes, and `len` is among [`CACHED_LENGTHS`].
    #[inline(always)]
    pub unsafe fn repeat(&self, qp_num: u32, payload: *const u8, len: u32) -> bool {
        // SAFETY: the payload and the cache slot both have `len` bytes.
        let is_cached = unsafe {
            are_equal(
                payload,
                self.cache(cache_slot_for(payload) * CACHE_SLOT_BYTES),
                len as usize,
            )
        };
        let repeats = is_cached && self.position.get() < self.limit.get();
        if repeats {
            // SAFETY: positions are multiples of a word, so a one-word record fits.
            unsafe { self.point_to_cache(Record::new(qp_num, len, None), cache_slot_for(payload)) };
        }
        repeats
    }

    /// # Safety
    /// The record fits.
    #[inline(always)]
    unsafe fn point_to_cache(&self, record: Record, slot: usize) {
        let cursor = self.cursor();
        let end = self.position.get() + CACHED_RECORD_BYTES;
        // The reader's core holds the lines ahead, and the store would wait for them.
        prefetch_for_writing(cursor.wrapping_byte_add(512).cast());
        self.slot_needed_until[slot].set(end);
        self.position.set(end);
        // SAFETY: the reader has left this part of the ring.
        unsafe {
            cursor
                .cast::<u64>()
                .write(record.0[0] | IS_CACHED | (slot * CACHE_SLOT_BYTES) as u64)
        };
    }

    /// Adds a record, which the reader sees after [`Self::publish`].
    ///
    /// # Safety
    /// The record fits, and `payload` points to `record.len()` bytes, at most [`MAX_RECORD_PAYLOAD`].
    #[inline(always)]
    pub unsafe fn write(&self, record: Record, payload: *const u8) {
        let slot = cache_slot_for(payload);
        let may_cache = record.qp_num() != 0 && record.may_be_cached();
        // SAFETY: the reader has left this part of the ring, and any cache slot that is written.
        unsafe {
            if may_cache && self.repeat(record.qp_num(), payload, record.len()) {
                return;
            }
            let target =
                if may_cache && self.slot_needed_until[slot].get() + self.mask < self.limit.get() {
                    self.point_to_cache(record, slot);
                    self.cache(slot * CACHE_SLOT_BYTES)
                } else {
                    let cursor = self.cursor();
                    prefetch_for_writing(cursor.wrapping_byte_add(512).cast());
                    cursor.write(record);
                    self.position.set(self.position.get() + record.size());
                    cursor.add(1).cast()
                };
            copy(payload, target, record.len() as usize);
        }
    }

    pub fn write_completion(&self, completion: &Cqe) {
        assert!(
            self.fits(CQE_RECORD_BYTES),
            "the sender looks for room before it takes a receive"
        );
        let record = Record::new(0, size_of::<Cqe>() as u32, None);
        // SAFETY: it fits, and the length is the completion's.
        unsafe { self.write(record, std::ptr::from_ref(completion).cast()) };
    }

    #[inline]
    pub fn publish(&self) {
        self.segment.written.0.store(self.position.get(), Release);
    }

    /// Publishes the read position, rereads the writer's, and returns how many bytes are unread.
    #[inline]
    pub fn refresh(&self) -> u64 {
        let position = self.position.get();
        if self.segment.read.0.load(Relaxed) != position {
            self.segment.read.0.store(position, Release);
        }
        self.limit.set(self.segment.written.0.load(Acquire));
        let waiting = self.limit.get() - position;
        // Prefetch, so that the cache lines move between the cores together instead of one by one.
        (0..waiting.min(2048) as usize)
            .step_by(64)
            .for_each(|ahead| prefetch(self.cursor().wrapping_byte_add(ahead).cast()));
        waiting
    }

    /// Whether the last [`Self::refresh`] saw records that are still unread.
    #[inline]
    pub fn has_next(&self) -> bool {
        self.position.get() != self.limit.get()
    }

    /// The next unread record and its payload, if that is cached.
    #[inline(always)]
    pub fn peek_cached(&self) -> Option<(Record, &[u8])> {
        // SAFETY: the writer has published this record, and leaves it and its payload alone until it is skipped.
        unsafe {
            let record = self
                .has_next()
                .then(|| Record([self.cursor().cast::<u64>().read(), 0]))?;
            let payload = self.cache(record.cache_offset()?);
            Some((
                record,
                std::slice::from_raw_parts(payload, record.len() as usize),
            ))
        }
    }

    /// The unread words as of the last [`Self::refresh`], up to the ring's end.
    #[inline(always)]
    pub fn unread(&self) -> Unread<'_> {
        let position = self.position.get();
        let bytes = (self.limit.get() - position).min(self.mask + 1 - (position & self.mask));
        // SAFETY: the writer has published these words, and leaves them alone until they are skipped.
        let words =
            unsafe { std::slice::from_raw_parts(self.cursor().cast::<u64>(), bytes as usize / 8) };
        Unread {
            words,
            cache: self.cache(0),
        }
    }

    /// The next unread record and its payload.
    #[inline]
    pub fn peek(&self) -> Option<(Record, &[u8])> {
        self.peek_cached().or_else(|| {
            // SAFETY: the writer has published this record, and leaves it alone until it is skipped.
            self.has_next().then(|| unsafe {
                let record = self.cursor().read();
                (
                    record,
                    std::slice::from_raw_parts(self.cursor().add(1).cast(), record.len() as usize),
                )
            })
        })
    }

    #[inline]
    pub fn skip(&self, bytes: u64) {
        let after = self.position.get() + bytes;
        self.position.set(after);
        // Publish once a page, so that a writer that is waiting for room seldom takes the counter's cache line.
        if after % 4096 < bytes {
            self.segment.read.0.store(after, Release);
        }
    }
}
