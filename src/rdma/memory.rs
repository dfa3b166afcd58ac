//! Registered memory.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use super::Pd;
use super::failure::rdma_failure;
use super::probe::is_refusal;
use crate::error::{Error, Result};
use crate::sys;
use crate::units::format_size;

/// The smallest page size.
const PAGE_BYTES: usize = 4096;
/// The bytes that are mapped between two calls of the progress callback.
const BYTES_PER_TICK: usize = 4 << 20;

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
    /// The MR's size, or 0 from a release that does not send it.
    #[serde(default)]
    pub bytes: u64,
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

/// Registers the pages, with relaxed ordering if the PD has it and the driver accepts it. That ordering is safe because
/// cqtrace reads a buffer only after a CQE, which is ordered after all of the data.
///
/// # Safety
/// The pages stay mapped until the MR is deregistered.
unsafe fn register(pd: &Pd, pages: &Pages, access: u32) -> io::Result<NonNull<sys::ibv_mr>> {
    let start = pages.start.as_ptr().cast();
    let registered = |mr| NonNull::new(mr).ok_or_else(io::Error::last_os_error);
    if let Some(reg_mr) = sys::reg_mr_iova2().filter(|_| pd.has_relaxed_ordering()) {
        let access = access | sys::IBV_ACCESS_RELAXED_ORDERING;
        let iova = pages.start.addr().get() as u64;
        // SAFETY: the PD is alive, and the caller vouches for the pages.
        match registered(unsafe { reg_mr(pd.raw(), start, pages.length, iova, access) }) {
            // A driver should ignore an optional flag that it lacks, but one may check it with the others.
            Err(error) if is_refusal(&error) => {}
            outcome => return outcome,
        }
    }
    let reg_mr = pd.device().verbs.ibv_reg_mr;
    // SAFETY: as above.
    let mr = registered(unsafe { reg_mr(pd.raw(), start, pages.length, access as i32) })?;
    pd.disable_relaxed_ordering();
    Ok(mr)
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
        let access = sys::IBV_ACCESS_LOCAL_WRITE
            | match remote {
                Access::LocalOnly => 0,
                Access::Write => sys::IBV_ACCESS_REMOTE_WRITE,
                Access::Read => sys::IBV_ACCESS_REMOTE_READ,
                Access::ReadWrite => sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
                Access::Atomic => sys::IBV_ACCESS_REMOTE_ATOMIC,
            };
        let pd = pd.plain();
        // SAFETY: the pages stay mapped until after the region is deregistered.
        let mr = unsafe { register(pd, &pages, access) }.map_err(|error| {
            let action = format!("register {} of buffers", format_size(bytes));
            let failure = rdma_failure(action, &error);
            if error.raw_os_error() == Some(libc::EOPNOTSUPP) && !pd.has_relaxed_ordering() {
                failure.help(
                    "some devices accept only memory with PCIe relaxed ordering: \
                     use --relaxed-ordering on, with rdma-core 28 or later",
                )
            } else {
                failure
            }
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

    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    pub fn remote(&self) -> RemoteMr {
        RemoteMr {
            address: self.pointer_to(0, 0).addr() as u64,
            // SAFETY: the region is registered.
            key: unsafe { self.mr.as_ref().rkey },
            bytes: self.pages.length as u64,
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
        unsafe { (self.pd.device().verbs.ibv_dereg_mr)(self.mr.as_ptr()) };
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
