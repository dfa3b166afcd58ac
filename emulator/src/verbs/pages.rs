//! The pages behind an MR.

use std::ffi::{c_int, c_void};

use crate::errno::{self, Result, checked, require};

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whole pages of the address space or of a file.
#[derive(Clone, Copy)]
pub struct Pages {
    start: usize,
    pub len: usize,
}

impl Pages {
    pub fn around(address: usize, len: usize) -> Result<Self> {
        require(len > 0, libc::EINVAL)?;
        let end = address
            .checked_add(len)
            .and_then(|end| end.checked_next_multiple_of(page_size()))
            .ok_or(libc::EINVAL)?;
        let start = address - address % page_size();
        Ok(Self {
            start,
            len: end - start,
        })
    }

    /// Whether all the pages are mapped, and the CPU can read the first and the last.
    pub fn are_readable(self) -> bool {
        // SAFETY: this advice changes no contents, and fails if part of the range is not mapped.
        let are_mapped =
            unsafe { libc::madvise(self.start as *mut c_void, self.len, libc::MADV_NORMAL) } == 0;
        are_mapped && is_readable(self.start) && is_readable(self.start + self.len - 1)
    }
}

/// A sandbox may forbid the system call, and then every address counts as readable.
fn is_readable(address: usize) -> bool {
    let mut byte = 0u8;
    let [into, from] =
        [(&raw mut byte).cast(), address as *mut c_void].map(|iov_base| libc::iovec {
            iov_base,
            iov_len: 1,
        });
    // SAFETY: `into` covers `byte`, and the kernel checks `from`.
    checked(unsafe { libc::process_vm_readv(libc::getpid(), &into, 1, &from, 1, 0) })
        != Err(libc::EFAULT)
}

/// The emulator's own readable and writable mapping of device memory.
pub struct Mapping(Pages);

impl Mapping {
    pub fn of_file(fd: c_int, pages: Pages) -> Result<Self> {
        let offset = pages.start as libc::off_t;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                pages.len,
                READ_WRITE,
                libc::MAP_SHARED,
                fd,
                offset,
            )
        };
        Self::adopt(start, pages.len)
    }

    /// Maps the pages of a shared mapping a second time, which `mremap` does when the old length is 0.
    pub fn alias(pages: Pages) -> Result<Self> {
        // SAFETY: the program's mapping stays as it is, and the new one is at an address of the kernel's choice.
        let start = unsafe {
            libc::mremap(
                pages.start as *mut c_void,
                0,
                pages.len,
                libc::MREMAP_MAYMOVE,
            )
        };
        let mapping = Self::adopt(start, pages.len)?;
        // SAFETY: the range is the new mapping.
        checked(unsafe { libc::mprotect(start, pages.len, READ_WRITE) })?;
        // The new mapping may run past the end of the file.
        require(mapping.0.are_readable(), libc::EFAULT)?;
        Ok(mapping)
    }

    fn adopt(start: *mut c_void, len: usize) -> Result<Self> {
        require(start != libc::MAP_FAILED, errno::last())?;
        Ok(Self(Pages {
            start: start as usize,
            len,
        }))
    }

    pub fn start(&self) -> usize {
        self.0.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and its MR's key no longer works.
        unsafe { libc::munmap(self.0.start as *mut c_void, self.0.len) };
    }
}
