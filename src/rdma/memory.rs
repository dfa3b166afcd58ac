//! Protection domains and registered memory.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use super::Device;
use super::failure::{created, rdma_failure};
use super::quirks::SiwMmapWorkaround;
use crate::error::{Error, Result};
use crate::sys;
use crate::units::format_size;

/// The smallest page size.
const PAGE_BYTES: usize = 4096;
/// The bytes that are mapped between two calls of the progress callback.
const BYTES_PER_TICK: usize = 4 << 20;

pub struct Pd {
    raw: NonNull<sys::ibv_pd>,
    _mmap_workaround: Option<SiwMmapWorkaround>,
    device: Arc<Device>,
}

// SAFETY: libibverbs allows any thread to use a protection domain, and several at once.
unsafe impl Send for Pd {}
// SAFETY: as above.
unsafe impl Sync for Pd {}

impl Pd {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let mmap_workaround = SiwMmapWorkaround::new(device)?;
        // SAFETY: the context is open.
        let raw = created(
            unsafe { (device.verbs.ibv_alloc_pd)(device.context()) },
            "allocate a protection domain",
        )?;
        Ok(Arc::new(Self {
            raw,
            _mmap_workaround: mmap_workaround,
            device: device.clone(),
        }))
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: every object in the PD holds an `Arc` of it, so none is left.
        unsafe { (self.device.verbs.ibv_dealloc_pd)(self.raw()) };
    }
}

/// The remote access that an MR allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    LocalOnly,
    Write,
    Read,
    ReadWrite,
    Atomic,
}

/// The address and rkey with which the other end accesses an MR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteMr {
    pub address: u64,
    pub key: u32,
}

/// Zeroed pages in a mapping of their own, so that an rkey exposes no other data.
struct Pages {
    start: NonNull<u8>,
    length: usize,
}

impl Pages {
    fn map(length: usize, tick: &mut impl FnMut() -> Result<()>) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps no existing memory.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, protection, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            let error = io::Error::last_os_error();
            let size = format_size(length as u64);
            return Err(
                Error::failed(format!("cannot allocate {size} of buffers: {error}"))
                    .help("lower --connections, --depth or --size"),
            );
        }
        let start = NonNull::new(start.cast()).expect("mmap does not choose address 0");
        let pages = Self { start, length };
        // Touch every page now. `ibv_reg_mr` would fault them all in during one long call that
        // cannot report progress, and the CPU's first access to each might still fault.
        for offset in (0..length).step_by(PAGE_BYTES) {
            // SAFETY: the byte is inside the mapping, to which no reference exists.
            unsafe { start.add(offset).write_volatile(0) };
            if (offset + PAGE_BYTES).is_multiple_of(BYTES_PER_TICK) {
                tick()?;
            }
        }
        Ok(pages)
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, is whole pages long and lives as long as `self`. Any bytes are valid words.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.length.div_ceil(8)) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing refers to it any more.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.length) };
    }
}

/// An MR. The NIC and any thread may write it at any time, so the CPU reaches its bytes only as atomic words.
pub struct MemoryRegion {
    mr: NonNull<sys::ibv_mr>,
    pages: Pages,
    pd: Arc<Pd>,
}

// SAFETY: the registration never changes, and every access to the bytes from Rust is atomic.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    pub fn new(pd: &Arc<Pd>, bytes: u64, remote: Access) -> Result<Arc<Self>> {
        Self::with_progress(pd, bytes, remote, &mut || Ok(()))
    }

    /// Like [`MemoryRegion::new`], but calls `tick` every few MiB, since mapping a large buffer
    /// takes seconds. An error from `tick` cancels it.
    pub fn with_progress(
        pd: &Arc<Pd>,
        bytes: u64,
        remote: Access,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Arc<Self>> {
        let pages = Pages::map(bytes.max(1) as usize, tick)?;
        let Pages { start, length } = pages;
        let access = sys::IBV_ACCESS_LOCAL_WRITE
            | match remote {
                Access::LocalOnly => 0,
                Access::Write => sys::IBV_ACCESS_REMOTE_WRITE,
                Access::Read => sys::IBV_ACCESS_REMOTE_READ,
                Access::ReadWrite => sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
                Access::Atomic => sys::IBV_ACCESS_REMOTE_ATOMIC,
            };
        // SAFETY: the pages stay mapped until after the region is deregistered.
        let mr = unsafe {
            (pd.device.verbs.ibv_reg_mr)(pd.raw(), start.as_ptr().cast(), length, access as i32)
        };
        let mr = NonNull::new(mr).ok_or_else(|| {
            let error = io::Error::last_os_error();
            rdma_failure(
                format_args!("register {} of buffers", format_size(bytes)),
                &error,
            )
        })?;
        Ok(Arc::new(Self {
            mr,
            pages,
            pd: pd.clone(),
        }))
    }

    /// The address of `length` bytes at `offset`. Panics if they are not inside the MR.
    #[inline]
    pub(super) fn pointer_to(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(
            offset <= self.pages.length && length <= self.pages.length - offset,
            "outside the buffer"
        );
        self.pages.start.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn sge(&self, offset: usize, length: u32) -> sys::ibv_sge {
        // SAFETY: the region is registered.
        let lkey = unsafe { self.mr.as_ref().lkey };
        sys::ibv_sge {
            addr: self.pointer_to(offset, length as usize).expose_provenance() as u64,
            length,
            lkey,
        }
    }

    pub fn remote(&self) -> RemoteMr {
        RemoteMr {
            address: self.pointer_to(0, 0).addr() as u64,
            // SAFETY: the region is registered.
            key: unsafe { self.mr.as_ref().rkey },
        }
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        super::shared_bytes::write(self.pages.words(), offset, bytes);
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        super::shared_bytes::read(self.pages.words(), offset, bytes);
    }

    pub fn read_array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the MR is registered. The pages are unmapped only afterwards, when the NIC can no
        // longer access them.
        unsafe { (self.pd.device.verbs.ibv_dereg_mr)(self.mr.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapping_reports_progress_every_few_megabytes_and_can_be_stopped() {
        let mut ticks = 0;
        let mut tick = || {
            ticks += 1;
            if ticks < 5 {
                Ok(())
            } else {
                Err(Error::failed("stop"))
            }
        };
        assert!(Pages::map(16 << 20, &mut tick).is_ok());
        assert!(Pages::map(1 << 30, &mut tick).is_err());
        assert_eq!(ticks, 5);
    }
}
