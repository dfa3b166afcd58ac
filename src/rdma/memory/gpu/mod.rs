//! GPU memory: finding GPUs, allocating in them, and registering that with a NIC.

mod buffer;
mod cuda;
mod driver;
mod pci;
mod register;
mod rocm;
mod slow_call;

use std::sync::{Arc, OnceLock};

pub use self::buffer::GpuBuffer;
use self::cuda::Cuda;
use self::driver::GpuDriver;
pub use self::driver::GpuIdentity;
pub use self::pci::PciFunction;
use self::register::Unregistered;
use self::rocm::Hip;
use self::slow_call::{TimedDrop, call_driver};
use super::{Access, MemoryRegion, RegionShape};
use crate::error::Result;
use crate::os::check_signals;
use crate::plan::Memory;
use crate::rdma::Pd;
use crate::trace::survey::GpuRegistration;

/// The unit in which a GPU maps its memory for another device.
pub const GPU_PAGE_BYTES: usize = 64 << 10;

/// The GPUs of each vendor whose driver is installed, or why that driver cannot list them.
pub fn find_gpus() -> Vec<Result<Vec<GpuIdentity>>> {
    let cuda = Cuda::is_installed().then(|| {
        call_driver(&mut check_signals, || {
            let cuda = Cuda::start()?;
            (0..cuda.count).map(|gpu| cuda.identity(gpu)).collect()
        })
    });
    let rocm = Hip::is_installed().then(|| {
        call_driver(&mut check_signals, || {
            let hip = Hip::start()?;
            (0..hip.count).map(|gpu| hip.identity(gpu)).collect()
        })
    });
    cuda.into_iter().chain(rocm).collect()
}

/// The CUDA GPU at a PCI address, such as `0000:3b:00.0`.
pub fn cuda_gpu_at(bus_id: &str) -> Result<Memory> {
    let bus_id = bus_id.to_owned();
    call_driver(&mut check_signals, move || Cuda::start()?.gpu_at(&bus_id))
}

/// A GPU, open for one run's buffers.
pub struct Gpu {
    driver: TimedDrop<Arc<dyn GpuDriver>>,
    /// How the first buffer was registered. The others follow it, so that one word describes the run.
    registration: OnceLock<GpuRegistration>,
}

impl Gpu {
    /// `tick` is called while the driver works, and an error from it cancels the wait. Panics unless `name` is a GPU.
    pub fn open(name: Memory, tick: &mut impl FnMut() -> Result<()>) -> Result<Arc<Self>> {
        let driver = call_driver(tick, move || -> Result<Arc<dyn GpuDriver>> {
            match name {
                Memory::Cuda(number) => Ok(Arc::new(Cuda::start()?.open(number)?)),
                Memory::Rocm(number) => Ok(Arc::new(Hip::start()?.open(number)?)),
                Memory::Host | Memory::HugePages => unreachable!("{name} is not a GPU"),
            }
        })?;
        Ok(Arc::new(Self {
            driver: TimedDrop::new(driver),
            registration: OnceLock::new(),
        }))
    }

    /// The model and the PCI address.
    pub fn description(&self) -> String {
        let identity = self.driver.identity();
        let note = if self.driver.is_integrated() {
            ", integrated, so in pinned host memory"
        } else {
            ""
        };
        format!("{} at {}{note}", identity.model, identity.pci_address)
    }

    /// Missing before the first buffer, and for an integrated GPU.
    pub fn registration(&self) -> Option<GpuRegistration> {
        self.registration.get().copied()
    }

    fn new_region(
        &self,
        pd: &Arc<Pd>,
        shape: RegionShape,
        chosen: Option<GpuRegistration>,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<(MemoryRegion, Option<GpuRegistration>)> {
        let (driver, pd) = (self.driver.clone(), pd.clone());
        call_driver(tick, move || {
            let buffer = GpuBuffer::new(&driver, shape.bytes())?;
            let unregistered = Unregistered {
                driver: &*driver,
                buffer: &buffer,
                pd: &pd,
                shape,
            };
            // SAFETY: the region owns both, and drops the MRs first.
            let (parts, way) = unsafe { unregistered.register(chosen) }?;
            Ok((MemoryRegion::in_gpu(parts, buffer, shape), way))
        })
    }

    pub(super) fn allocate(
        &self,
        pd: &Arc<Pd>,
        shape: RegionShape,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<MemoryRegion> {
        let (region, way) = self.new_region(pd, shape, self.registration(), tick)?;
        if let Some(way) = way {
            self.registration.get_or_init(|| way);
        }
        Ok(region)
    }

    /// How a run on this PD's device would register its buffers, found by trying one page.
    pub fn try_with(&self, pd: &Arc<Pd>) -> Result<Option<GpuRegistration>> {
        let shape = RegionShape::whole(GPU_PAGE_BYTES as u64, Access::Write);
        let (_, way) = self.new_region(pd, shape, None, &mut check_signals)?;
        Ok(way)
    }
}
