//! An allocation in a GPU, which the CPU reaches only through the driver's copies.

use std::sync::Arc;

use super::GPU_PAGE_BYTES;
use super::driver::{DmaBuf, GpuDriver};
use super::slow_call::TimedDrop;
use crate::error::{Error, Result};
use crate::units::format_size;

struct GpuAllocation {
    driver: Arc<dyn GpuDriver>,
    address: u64,
    bytes: usize,
}

impl Drop for GpuAllocation {
    fn drop(&mut self) {
        // SAFETY: the address came from this driver, and is freed only here.
        unsafe { self.driver.free(self.address) };
    }
}

pub struct GpuBuffer(TimedDrop<GpuAllocation>);

impl GpuBuffer {
    /// Zeroed whole pages, since the NIC is given whole pages and the driver leaves another program's data in them.
    pub(super) fn new(driver: &Arc<dyn GpuDriver>, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(GPU_PAGE_BYTES);
        let failure = |error: Error| {
            let (size, gpu) = (format_size(bytes as u64), driver.identity().name);
            error.within(format_args!("cannot allocate {size} of buffers in {gpu}"))
        };
        let allocation = GpuAllocation {
            driver: driver.clone(),
            address: driver.allocate(bytes).map_err(failure)?,
            bytes,
        };
        // SAFETY: this is the whole allocation.
        unsafe { driver.initialise(allocation.address, bytes) }.map_err(failure)?;
        Ok(Self(TimedDrop::new(allocation)))
    }

    pub(in crate::rdma) fn address(&self) -> u64 {
        self.0.address
    }

    /// Panics unless the bytes are inside the buffer.
    fn address_of(&self, offset: usize, length: usize) -> u64 {
        let bytes = self.0.bytes;
        assert!(
            offset <= bytes && length <= bytes - offset,
            "outside the buffer"
        );
        self.0.address + offset as u64
    }

    pub(super) fn export(&self) -> Result<DmaBuf> {
        // SAFETY: this is the whole allocation.
        unsafe { self.0.driver.export(self.0.address, self.0.bytes) }
    }

    /// The bytes are in the GPU when this returns, so a WR may be posted for them.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let driver = &self.0.driver;
        // SAFETY: `address_of` checks the range.
        unsafe { driver.copy_in(self.address_of(offset, bytes.len()), bytes) }.map_err(|error| {
            error.within(format_args!("cannot copy to {}", driver.identity().name))
        })
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let driver = &self.0.driver;
        // SAFETY: `address_of` checks the range.
        unsafe { driver.copy_out(self.address_of(offset, bytes.len()), bytes) }.map_err(|error| {
            error.within(format_args!("cannot copy from {}", driver.identity().name))
        })
    }
}
