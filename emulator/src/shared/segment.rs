//! Mapped ranges of a process's memory file.
//!
//! An offset is never reused, so a peer with a stale offset cannot damage a live object. A retired segment frees its
//! pages and reads as zeros, which in every header means "destroyed".

use std::fs::File;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::errno::{self, Result, from_io, require};

/// Offsets and lengths are multiples of the largest page size in use.
pub const GRANULE: u64 = 1 << 16;

/// Puts a value on cache lines of its own, to avoid false sharing between processes.
#[repr(C, align(128))]
pub struct CacheAligned<T>(pub T);

/// A type made only of atomic integers, so that any bytes, changing at any time, are a valid value.
///
/// # Safety
/// The type contains only atomic integers, and is aligned to at most 128 bytes.
pub unsafe trait AllAtomic {}

/// A mapping that holds its own length, then a header, then a body of words.
pub struct Segment<H> {
    header: NonNull<H>,
    base: NonNull<AtomicU64>,
    len: usize,
    pub offset: u64,
    /// Whether dropping this mapping retires the segment for every process.
    pub owned: bool,
}

impl<H: AllAtomic> Segment<H> {
    pub fn len_for(body_bytes: usize) -> u64 {
        ((4096 + size_of::<H>() + body_bytes) as u64).next_multiple_of(GRANULE)
    }

    pub fn create(file: &File, offset: u64, len: u64) -> Result<Self> {
        let segment = Self::map(file, offset, len as usize, true)?;
        segment.recorded_len().store(len, Relaxed);
        Ok(segment)
    }

    pub fn open(file: &File, offset: u64) -> Result<Self> {
        let mut len = [0; 8];
        file.read_exact_at(&mut len, offset).map_err(from_io)?;
        let len = u64::from_ne_bytes(len);
        require(len >= Self::len_for(0), libc::ENOENT)?;
        Self::map(file, offset, len as usize, false)
    }

    fn map(file: &File, offset: u64, len: usize, owned: bool) -> Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let base = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                offset as libc::off_t,
            )
        };
        if base == libc::MAP_FAILED {
            return Err(errno::last());
        }
        let base = NonNull::new(base).ok_or_else(errno::last)?;
        // Stagger the headers, or those of a thousand QPs would compete for one set of the CPU's cache.
        let stagger = 128 * (1 + (offset / GRANULE % 23) as usize);
        // SAFETY: `len_for` leaves room for the stagger.
        let header = unsafe { base.byte_add(stagger) }.cast();
        Ok(Self {
            header,
            base: base.cast(),
            len,
            offset,
            owned,
        })
    }
}

impl<H> Segment<H> {
    fn recorded_len(&self) -> &AtomicU64 {
        // SAFETY: `base` is the first word of a live mapping.
        unsafe { self.base.as_ref() }
    }

    pub fn is_retired(&self) -> bool {
        self.recorded_len().load(Relaxed) == 0
    }

    #[inline]
    pub fn body(&self) -> &[AtomicU64] {
        let words = (self.len - 4096 - size_of::<H>()) / 8;
        // SAFETY: the stagger is under 4096, so this many words follow the header.
        unsafe { std::slice::from_raw_parts(self.header.add(1).cast().as_ptr(), words) }
    }
}

impl<H: AllAtomic> Deref for Segment<H> {
    type Target = H;

    fn deref(&self) -> &H {
        // SAFETY: the header is mapped until the drop, and any bytes are a valid `H`.
        unsafe { self.header.as_ref() }
    }
}

impl<H> Drop for Segment<H> {
    fn drop(&mut self) {
        // Reading a retired segment allocates pages again, so each process frees them when it unmaps.
        let retire = self.owned || self.is_retired();
        // SAFETY: the range is this mapping, and nothing borrows it any longer.
        unsafe {
            if retire {
                libc::madvise(self.base.as_ptr().cast(), self.len, libc::MADV_REMOVE);
            }
            libc::munmap(self.base.as_ptr().cast(), self.len);
        }
    }
}
