//! Host memory for buffers, in ordinary or huge pages.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use procfs::{Current, Meminfo};

use crate::error::{Error, Result};
use crate::units::format_size;

/// The smallest page size.
const PAGE_BYTES: usize = 4096;
/// The bytes that are mapped between two calls of the progress callback.
const BYTES_PER_TICK: usize = 4 << 20;

/// The kernel's default size of huge page, unless it has no huge pages.
pub fn huge_page_bytes() -> Option<u64> {
    Meminfo::current().ok()?.hugepagesize
}

/// `run_bytes` is what the whole run needs, so that one remedy is enough for all of its buffers.
fn too_few_huge_pages(run_bytes: u64, page_bytes: u64) -> Error {
    let pool = Meminfo::current().ok();
    let total = pool.and_then(|pool| pool.hugepages_total).unwrap_or(0);
    let needed = run_bytes.div_ceil(page_bytes);
    Error::failed(format!(
        "too few huge pages are free: the buffers need {needed} of {}, and this host has {total} in all",
        format_size(page_bytes)
    ))
    .help(format!(
        "reserve more with `sudo sysctl vm.nr_hugepages={}`, or use host memory",
        total + needed
    ))
}

/// Zeroed pages in a mapping of their own, so that an rkey exposes no other data.
pub struct Pages {
    start: NonNull<u8>,
    length: usize,
}

impl Pages {
    fn map_untouched(length: usize, extra_flags: c_int) -> io::Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | extra_flags;
        // SAFETY: a new anonymous mapping overlaps no existing memory.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, protection, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let start = NonNull::new(start.cast()).expect("mmap does not choose address 0");
        Ok(Self { start, length })
    }

    fn touch(&self, offset: usize) {
        assert!(offset < self.length);
        // SAFETY: the byte is inside the mapping, to which no reference exists yet.
        unsafe { self.start.add(offset).write_volatile(0) };
    }

    pub fn map(length: usize, tick: &mut impl FnMut() -> Result<()>) -> Result<Self> {
        let pages = Self::map_untouched(length, 0).map_err(|error| {
            let size = format_size(length as u64);
            Error::failed(format!("cannot allocate {size} of buffers: {error}"))
                .help("lower --connections, --depth or --size")
        })?;
        // Touch every page now. `ibv_reg_mr` would fault them all in during one long call that
        // cannot report progress, and the CPU's first access to each might still fault.
        for offset in (0..length).step_by(PAGE_BYTES) {
            pages.touch(offset);
            if (offset + PAGE_BYTES).is_multiple_of(BYTES_PER_TICK) {
                tick()?;
            }
        }
        Ok(pages)
    }

    pub fn map_huge(
        length: usize,
        run_bytes: u64,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        let page_bytes = huge_page_bytes().ok_or_else(|| {
            Error::unsupported("this kernel has no huge pages (CONFIG_HUGETLB_PAGE)")
                .help("use host memory")
        })? as usize;
        let length = length.next_multiple_of(page_bytes);
        let pages = Self::map_untouched(length, libc::MAP_HUGETLB).map_err(|error| match error
            .raw_os_error()
        {
            Some(libc::ENOMEM) => too_few_huge_pages(run_bytes, page_bytes as u64),
            _ => Error::failed(format!("cannot map huge pages: {error}")).help("use host memory"),
        })?;
        for offset in (0..length).step_by(page_bytes) {
            pages.populate(offset, page_bytes)?;
            tick()?;
        }
        Ok(pages)
    }

    /// Faults in a huge page. A cgroup or a cpuset can still refuse one that `mmap` reserved, and a store would then
    /// raise SIGBUS.
    fn populate(&self, offset: usize, page_bytes: usize) -> Result<()> {
        let page = self.start.as_ptr().wrapping_add(offset).cast();
        // SAFETY: the page is inside the mapping, and its contents do not change.
        if unsafe { libc::madvise(page, page_bytes, libc::MADV_POPULATE_WRITE) } == 0 {
            return Ok(());
        }
        // Before Linux 5.14 there is no such advice. Registering the page then faults it in, or fails.
        if io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL) {
            return Ok(());
        }
        Err(
            Error::failed("this host has free huge pages, but this process may not use them").help(
                "raise its cgroup's hugetlb limit, or reserve them on its cpuset's NUMA nodes",
            ),
        )
    }

    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    pub fn words(&self) -> &[AtomicU64] {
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
