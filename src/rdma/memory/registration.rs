//! Registering memory with a device, by its address or as a dma-buf.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::{Access, RegionShape};
use crate::error::Result;
use crate::rdma::Pd;
use crate::rdma::failure::rdma_failure;
use crate::rdma::probe::is_refusal;
use crate::sys;
use crate::units::format_size;

/// One MR. It does not own the memory.
pub struct Registration {
    raw: NonNull<sys::ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    pub pd: Arc<Pd>,
}

fn access_flags(remote: Access) -> u32 {
    sys::IBV_ACCESS_LOCAL_WRITE
        | match remote {
            Access::LocalOnly => 0,
            Access::Write => sys::IBV_ACCESS_REMOTE_WRITE,
            Access::Read => sys::IBV_ACCESS_REMOTE_READ,
            Access::ReadWrite => sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
            Access::Atomic => sys::IBV_ACCESS_REMOTE_ATOMIC,
        }
}

impl Registration {
    /// Calls `register` with relaxed ordering if the PD has it and the driver accepts it. That ordering is safe because
    /// cqtrace then reads a buffer only after a CQE, which is ordered after all of the data.
    ///
    /// `register` takes the access flags, and returns a new MR or null.
    fn with_best_ordering(
        pd: &Arc<Pd>,
        remote: Access,
        register: impl Fn(u32) -> *mut sys::ibv_mr,
    ) -> io::Result<Self> {
        let attempt = |flags| {
            let raw = NonNull::new(register(flags)).ok_or_else(io::Error::last_os_error)?;
            // SAFETY: the MR has just been registered.
            let sys::ibv_mr { lkey, rkey, .. } = *unsafe { raw.as_ref() };
            Ok(Self {
                raw,
                lkey,
                rkey,
                pd: pd.clone(),
            })
        };
        let flags = access_flags(remote);
        if pd.has_relaxed_ordering() {
            match attempt(flags | sys::IBV_ACCESS_RELAXED_ORDERING) {
                // A driver should ignore an optional flag that it lacks, but one may check it with the others.
                Err(error) if is_refusal(&error) => {}
                outcome => return outcome,
            }
        }
        let registration = attempt(flags)?;
        pd.disable_relaxed_ordering();
        Ok(registration)
    }

    /// Registers one part of `shape` at `address`, which may be a GPU's if the kernel has a peer-memory client for it.
    ///
    /// # Safety
    /// The memory stays allocated until the MR is dropped.
    pub unsafe fn by_address(pd: &Arc<Pd>, address: u64, shape: RegionShape) -> io::Result<Self> {
        let start = ptr::with_exposed_provenance_mut(address as usize);
        let length = shape.part_bytes;
        // SAFETY: the PD is alive, and the caller vouches for the memory.
        Self::with_best_ordering(pd, shape.remote, |flags| unsafe {
            match sys::reg_mr_iova2() {
                Some(reg_mr) if flags & sys::IBV_ACCESS_RELAXED_ORDERING != 0 => {
                    reg_mr(pd.raw(), start, length, address, flags)
                }
                _ => (pd.device().verbs.ibv_reg_mr)(pd.raw(), start, length, flags as i32),
            }
        })
    }

    /// Registers one part of `shape` at `offset` in a dma-buf. WRs address it from `address`, which must have the same
    /// offset in its page.
    pub fn by_dma_buf(
        pd: &Arc<Pd>,
        dma_buf: BorrowedFd,
        offset: u64,
        address: u64,
        shape: RegionShape,
    ) -> io::Result<Self> {
        let reg_mr = sys::reg_dmabuf_mr().ok_or(io::Error::from_raw_os_error(libc::ENOSYS))?;
        let fd = dma_buf.as_raw_fd();
        // SAFETY: the PD is alive, and the kernel holds the dma-buf for as long as the MR exists.
        Self::with_best_ordering(pd, shape.remote, |flags| unsafe {
            reg_mr(
                pd.raw(),
                offset,
                shape.part_bytes,
                address,
                fd,
                flags as i32,
            )
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the MR is registered.
        unsafe { (self.pd.device().verbs.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

/// [`Registration::by_address`], with the causes of failure that host memory has.
///
/// # Safety
/// The memory stays mapped until the MR is dropped.
pub unsafe fn register_host_memory(
    pd: &Arc<Pd>,
    address: u64,
    shape: RegionShape,
) -> Result<Registration> {
    // SAFETY: the caller vouches for the memory.
    unsafe { Registration::by_address(pd, address, shape) }.map_err(|error| {
        let action = format!("register {} of buffers", format_size(shape.bytes() as u64));
        let failure = rdma_failure(action, &error);
        if error.raw_os_error() == Some(libc::EOPNOTSUPP) && !pd.has_relaxed_ordering() {
            failure.help(
                "some devices accept only memory with PCIe relaxed ordering: \
                 use --relaxed-ordering on, with rdma-core 28 or later, \
                 and for ping-pong --op write-imm instead of --op write",
            )
        } else {
            failure
        }
    })
}
