//! NVIDIA's GPUs, through CUDA's driver API.

use std::ffi::{CString, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr;

use nix::unistd::{SysconfVar, sysconf};

use super::driver::{
    DmaBuf, GpuDriver, GpuIdentity, OUT_OF_MEMORY_REMEDY, check_number, status_text, text_from,
};
use crate::error::{Error, Result};
use crate::plan::Memory;
use crate::sys::gpu::LoadFailure;
use crate::sys::gpu::cuda::*;

/// The files that show a loaded peer-memory client: NVIDIA's own, and the older one from Mellanox.
const PEERMEM_FILES: [&str; 3] = [
    "/sys/module/nvidia_peermem",
    "/sys/kernel/mm/memory_peers/nv_mem",
    "/sys/kernel/mm/memory_peers/nv_mem_nc",
];

/// The driver, once it is initialised.
#[derive(Clone, Copy)]
pub struct Cuda {
    api: &'static CudaFunctions,
    pub count: u16,
}

impl Cuda {
    pub fn is_installed() -> bool {
        !matches!(CudaFunctions::get(), Err(LoadFailure::NotInstalled(_)))
    }

    pub fn start() -> Result<Self> {
        let api = CudaFunctions::get().map_err(|failure| match failure {
            LoadFailure::NotInstalled(cause) => Error::unsupported(format!(
                "cannot load NVIDIA's driver: {cause}"
            ))
            .help("install the driver, or give this container the GPUs; no toolkit is needed"),
            LoadFailure::LacksFunction(cause) => {
                Error::unsupported(format!("NVIDIA's driver is too old: {cause}"))
                    .help("install one for CUDA 11 or later")
            }
        })?;
        let mut cuda = Self { api, count: 0 };
        // SAFETY: the call has no preconditions, and may be repeated.
        match unsafe { (api.cuInit)(0) } {
            CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => return Ok(cuda),
            status => cuda.check("cuInit", status)?,
        }
        let mut count = 0;
        // SAFETY: the call only stores the count.
        cuda.check("cuDeviceGetCount", unsafe {
            (api.cuDeviceGetCount)(&mut count)
        })?;
        cuda.count = count as u16;
        Ok(cuda)
    }

    fn check(self, function: &str, status: c_int) -> Result<()> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the call stores a static string, or null for a status that it does not know.
        let name = unsafe {
            (self.api.cuGetErrorName)(status, &mut name);
            status_text(name, status)
        };
        let remedy = match status {
            CUDA_ERROR_OUT_OF_MEMORY => OUT_OF_MEMORY_REMEDY,
            _ => "see whether nvidia-smi shows the GPU as usable, and dmesg",
        };
        Err(Error::failed(format!("{function} failed with {name}")).help(remedy))
    }

    fn device(self, number: u16) -> Result<c_int> {
        check_number(
            Memory::Cuda(number),
            number,
            self.count,
            "CUDA_VISIBLE_DEVICES",
        )?;
        let mut device = 0;
        // SAFETY: the call only stores the handle.
        let status = unsafe { (self.api.cuDeviceGet)(&mut device, number.into()) };
        self.check("cuDeviceGet", status).map(|()| device)
    }

    /// 0 if the driver is too old to know the attribute.
    fn attribute(self, device: c_int, attribute: c_int) -> c_int {
        let mut value = 0;
        // SAFETY: the call only stores the value.
        let status = unsafe { (self.api.cuDeviceGetAttribute)(&mut value, attribute, device) };
        if status == CUDA_SUCCESS { value } else { 0 }
    }

    pub fn identity(self, number: u16) -> Result<GpuIdentity> {
        let device = self.device(number)?;
        let text = |name, function: unsafe extern "C" fn(_, _, _) -> _| {
            // SAFETY: both functions write at most `length` bytes.
            text_from(|text, length| self.check(name, unsafe { function(text, length, device) }))
        };
        Ok(GpuIdentity {
            name: Memory::Cuda(number),
            model: text("cuDeviceGetName", self.api.cuDeviceGetName)?,
            pci_address: text("cuDeviceGetPCIBusId", self.api.cuDeviceGetPCIBusId)?.to_lowercase(),
        })
    }

    /// The GPU at a PCI address, in any spelling that CUDA takes.
    pub fn gpu_at(self, bus_id: &str) -> Result<Memory> {
        let mut wanted = 0;
        let is_found = CString::new(bus_id).is_ok_and(|bus_id| {
            // SAFETY: the call reads the string and stores the handle.
            unsafe {
                (self.api.cuDeviceGetByPCIBusId)(&mut wanted, bus_id.as_ptr()) == CUDA_SUCCESS
            }
        });
        let number = (0..self.count).find(|&number| is_found && self.device(number) == Ok(wanted));
        number.map(Memory::Cuda).ok_or_else(|| {
            Error::unsupported(format!("CUDA sees no GPU at the PCI address {bus_id}"))
                .help("`cqtrace devices` lists each GPU's address, such as 0000:3b:00.0")
        })
    }

    pub fn open(self, number: u16) -> Result<CudaGpu> {
        let identity = self.identity(number)?;
        let device = self.device(number)?;
        let mut context = ptr::null_mut();
        // SAFETY: the call only stores the context.
        let status = unsafe { (self.api.cuDevicePrimaryCtxRetain)(&mut context, device) };
        self.check("cuDevicePrimaryCtxRetain", status)
            .map_err(|error| error.within(identity.name))?;
        let flushes = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
        Ok(CudaGpu {
            cuda: self,
            identity,
            device,
            context,
            is_integrated: self.attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0,
            can_flush: self.attribute(device, flushes)
                & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
                != 0,
        })
    }
}

/// Holds the GPU's primary context, which a server's runs share. The driver frees it when the last of them ends.
pub struct CudaGpu {
    cuda: Cuda,
    identity: GpuIdentity,
    device: c_int,
    context: *mut c_void,
    is_integrated: bool,
    can_flush: bool,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for CudaGpu {}
// SAFETY: as above.
unsafe impl Sync for CudaGpu {}

impl CudaGpu {
    /// Makes the context current, which it is for each thread separately, and then makes the call.
    fn call(&self, function: &str, call: impl FnOnce(&CudaFunctions) -> c_int) -> Result<()> {
        // SAFETY: `self` retains the context.
        let status = unsafe { (self.cuda.api.cuCtxSetCurrent)(self.context) };
        self.cuda.check("cuCtxSetCurrent", status)?;
        self.cuda.check(function, call(self.cuda.api))
    }

    /// A fill, or a copy from pageable memory, can return before its bytes are in the GPU, where the NIC will read them.
    fn synchronise(&self) -> Result<()> {
        // SAFETY: the call needs only a current context.
        self.call("cuCtxSynchronize", |api| unsafe {
            (api.cuCtxSynchronize)()
        })
    }
}

impl GpuDriver for CudaGpu {
    fn identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn is_integrated(&self) -> bool {
        self.is_integrated
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        if self.is_integrated {
            let mut start = ptr::null_mut();
            // SAFETY: the call only stores the address.
            self.call("cuMemAllocHost", |api| unsafe {
                (api.cuMemAllocHost_v2)(&mut start, bytes)
            })?;
            return Ok(start.expose_provenance() as u64);
        }
        let mut address = 0;
        // SAFETY: the call only stores the address.
        self.call("cuMemAlloc", |api| unsafe {
            (api.cuMemAlloc_v2)(&mut address, bytes)
        })?;
        Ok(address)
    }

    unsafe fn initialise(&self, address: u64, bytes: usize) -> Result<()> {
        if !self.is_integrated {
            // NVIDIA requires this of memory that another device accesses, so that no copy is still under way then.
            let on: c_uint = 1;
            // SAFETY: the value is the attribute's type, and the caller vouches for the address.
            self.call("cuPointerSetAttribute", |api| unsafe {
                let value = (&raw const on).cast();
                (api.cuPointerSetAttribute)(value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address)
            })?;
        }
        // SAFETY: the caller vouches for the range.
        self.call("cuMemsetD8", |api| unsafe {
            (api.cuMemsetD8_v2)(address, 0, bytes)
        })?;
        self.synchronise()
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller vouches for the address. After a failure, releasing the context frees the memory.
        let _ = self.call("cuMemFree", |api| unsafe {
            if self.is_integrated {
                (api.cuMemFreeHost)(ptr::with_exposed_provenance_mut(address as usize))
            } else {
                (api.cuMemFree_v2)(address)
            }
        });
    }

    unsafe fn copy_in(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the call reads only the slice, and the caller vouches for the range.
        self.call("cuMemcpyHtoD", |api| unsafe {
            (api.cuMemcpyHtoD_v2)(address, bytes.as_ptr().cast(), bytes.len())
        })?;
        self.synchronise()
    }

    unsafe fn copy_out(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        if let Some(flush) = self.cuda.api.cuFlushGPUDirectRDMAWrites
            && self.can_flush
        {
            // SAFETY: the call needs only a current context.
            self.call("cuFlushGPUDirectRDMAWrites", |_| unsafe {
                flush(
                    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
                )
            })?;
        }
        // SAFETY: the call writes only the slice, and the caller vouches for the range.
        self.call("cuMemcpyDtoH", |api| unsafe {
            (api.cuMemcpyDtoH_v2)(bytes.as_mut_ptr().cast(), address, bytes.len())
        })
    }

    unsafe fn export(&self, address: u64, bytes: usize) -> Result<DmaBuf> {
        let remedy = "use NVIDIA's open kernel module, with CUDA 11.7 and Linux 5.12 or later, on a GPU that has GPUDirect RDMA";
        let is_offered =
            (self.cuda).attribute(self.device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0;
        let Some(export) = (self.cuda.api.cuMemGetHandleForAddressRange).filter(|_| is_offered)
        else {
            return Err(Error::unsupported("CUDA does not offer it for this GPU").help(remedy));
        };
        // CUDA exports only whole pages of the host's size.
        let page_bytes = sysconf(SysconfVar::PAGE_SIZE)
            .ok()
            .flatten()
            .unwrap_or(4096) as u64;
        let offset = address % page_bytes;
        let length = (offset + bytes as u64).next_multiple_of(page_bytes) as usize;
        let mut fd: c_int = -1;
        // SAFETY: this type of handle is an int, and the caller vouches for the range.
        self.call("cuMemGetHandleForAddressRange", |_| unsafe {
            let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
            export((&raw mut fd).cast(), address - offset, length, kind, 0)
        })
        .map_err(|error| error.help(remedy))?;
        // SAFETY: the descriptor is new, and is the caller's to close.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        Ok(DmaBuf { fd, offset })
    }

    fn peermem_remedy(&self) -> &'static str {
        if PEERMEM_FILES.iter().any(|file| Path::new(file).exists()) {
            "its module is loaded, so see dmesg, and whether the buffers fit the free BAR1 memory in `nvidia-smi -q`"
        } else {
            "run `sudo modprobe nvidia-peermem`, which needs NVIDIA's OFED drivers"
        }
    }
}

impl Drop for CudaGpu {
    fn drop(&mut self) {
        // SAFETY: `self` retained the context once, and each of its buffers has been freed.
        unsafe { (self.cuda.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
