//! The two ways to give a NIC a GPU's memory, and choosing between them.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::GpuBuffer;
use super::driver::GpuDriver;
use crate::error::{Error, Result};
use crate::rdma::Pd;
use crate::rdma::failure::locked_memory_limit;
use crate::rdma::memory::RegionShape;
use crate::rdma::memory::registration::{Registration, register_host_memory};
use crate::trace::survey::GpuRegistration;
use crate::units::format_size;

/// A buffer that is to be registered. It must outlive the MRs that the methods return.
pub struct Unregistered<'a> {
    pub driver: &'a dyn GpuDriver,
    pub buffer: &'a GpuBuffer,
    pub pd: &'a Arc<Pd>,
    pub shape: RegionShape,
}

impl Unregistered<'_> {
    /// Registers the buffer in the way `chosen`, or else in the first that works. dma-buf is first, since it needs no
    /// module from outside the kernel. An integrated GPU's memory is the host's, and needs neither.
    ///
    /// # Safety
    /// The buffer outlives the MRs.
    pub unsafe fn register(
        &self,
        chosen: Option<GpuRegistration>,
    ) -> Result<(Vec<Registration>, Option<GpuRegistration>)> {
        if self.driver.is_integrated() {
            // SAFETY: the caller vouches for the buffer.
            let parts =
                self.each_part(|_, at| unsafe { register_host_memory(self.pd, at, self.shape) })?;
            return Ok((parts, None));
        }
        let mut failures = Vec::new();
        for &way in chosen
            .as_ref()
            .map_or(GpuRegistration::ALL, std::slice::from_ref)
        {
            let outcome = match way {
                GpuRegistration::DmaBuf => self.by_dma_buf(),
                // SAFETY: the caller vouches for the buffer.
                GpuRegistration::Peermem => unsafe { self.by_peermem() },
            };
            match outcome {
                Ok(parts) => return Ok((parts, Some(way))),
                Err(error) => failures.push((way, error)),
            }
        }
        Err(self.failure(&failures))
    }

    /// Calls `register` with each part's offset and address.
    fn each_part<E>(
        &self,
        register: impl Fn(u64, u64) -> Result<Registration, E>,
    ) -> Result<Vec<Registration>, E> {
        let offsets = self.shape.part_offsets().map(|offset| offset as u64);
        offsets
            .map(|offset| register(offset, self.buffer.address() + offset))
            .collect()
    }

    fn by_dma_buf(&self) -> Result<Vec<Registration>> {
        let dma_buf = self.buffer.export()?;
        self.each_part(|offset, address| {
            let fd = dma_buf.fd.as_fd();
            Registration::by_dma_buf(self.pd, fd, dma_buf.offset + offset, address, self.shape)
        })
        .map_err(|error| {
            let remedy = match error.raw_os_error() {
                Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS) => {
                    "use a NIC whose driver takes it, such as mlx5, with Linux 5.12 and rdma-core 34 or later"
                }
                _ => "see dmesg, and whether the buffers fit the GPU's BAR",
            };
            call_failure("ibv_reg_dmabuf_mr", &error).help(remedy)
        })
    }

    /// # Safety
    /// The buffer outlives the MRs.
    unsafe fn by_peermem(&self) -> Result<Vec<Registration>> {
        // SAFETY: the caller vouches for the buffer.
        self.each_part(|_, address| unsafe {
            Registration::by_address(self.pd, address, self.shape)
        })
        .map_err(|error| {
            let mut remedy = self.driver.peermem_remedy().to_owned();
            // The kernel may apply this limit before it asks a peer-memory client, and a full BAR gives the same number.
            if error.raw_os_error() == Some(libc::ENOMEM) && locked_memory_limit().is_some() {
                remedy += ", or try `ulimit -l unlimited`";
            }
            call_failure("ibv_reg_mr", &error).help(remedy)
        })
    }

    /// One error with each way's cause and remedy.
    fn failure(&self, failures: &[(GpuRegistration, Error)]) -> Error {
        let list = |describe: fn(GpuRegistration, &Error) -> String| {
            let items = failures.iter().map(|(way, error)| describe(*way, error));
            items.collect::<Vec<_>>().join("; ")
        };
        let device = self.pd.device();
        let error = Error::unsupported(format!(
            "{} cannot register {} of {}'s memory: {}",
            device.name(),
            format_size(self.shape.bytes() as u64),
            self.driver.identity().name,
            list(|way, error| format!("by {way}, {error}"))
        ));
        if device.is_software() {
            return error
                .help("a software device copies with the CPU, so GPU memory needs a real NIC");
        }
        error.help(list(|way, error| {
            format!("for {way}, {}", error.remedy().unwrap_or_default())
        }))
    }
}

fn call_failure(function: &str, error: &io::Error) -> Error {
    Error::failed(format!("{function} failed: {error}"))
}
