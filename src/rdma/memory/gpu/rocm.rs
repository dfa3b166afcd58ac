//! AMD's GPUs, through HIP.

use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use super::driver::{
    DmaBuf, GpuDriver, GpuIdentity, OUT_OF_MEMORY_REMEDY, check_number, status_text, text_from,
};
use crate::error::{Error, Result};
use crate::plan::Memory;
use crate::sys::gpu::LoadFailure;
use crate::sys::gpu::rocm::*;

fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// The runtime, once it is initialised.
#[derive(Clone, Copy)]
pub struct Hip {
    api: &'static HipFunctions,
    pub count: u16,
}

impl Hip {
    pub fn is_installed() -> bool {
        !matches!(HipFunctions::get(), Err(LoadFailure::NotInstalled(_)))
    }

    pub fn start() -> Result<Self> {
        let api = HipFunctions::get().map_err(|failure| {
            let (LoadFailure::NotInstalled(cause) | LoadFailure::LacksFunction(cause)) = failure;
            Error::unsupported(format!("cannot load ROCm's HIP runtime: {cause}"))
                .help("install ROCm 5 or later, or add its lib folder to LD_LIBRARY_PATH")
        })?;
        let mut hip = Self { api, count: 0 };
        let mut count = 0;
        // SAFETY: the call only stores the count. HIP initialises itself on its first call.
        let status = unsafe { (api.hipGetDeviceCount)(&mut count) };
        if status != hipErrorNoDevice {
            hip.check("hipGetDeviceCount", status)?;
            hip.count = count as u16;
        }
        Ok(hip)
    }

    fn check(self, function: &str, status: c_int) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        // SAFETY: the call returns a static string.
        let name = unsafe { status_text((self.api.hipGetErrorName)(status), status) };
        let remedy = if status == hipErrorOutOfMemory {
            OUT_OF_MEMORY_REMEDY
        } else {
            "see whether rocm-smi shows the GPU as usable, this user's access to /dev/kfd, and dmesg"
        };
        Err(Error::failed(format!("{function} failed with {name}")).help(remedy))
    }

    pub fn identity(self, number: u16) -> Result<GpuIdentity> {
        let name = Memory::Rocm(number);
        check_number(
            name,
            number,
            self.count,
            "HIP_VISIBLE_DEVICES or a lack of access to /dev/kfd",
        )?;
        let mut device = 0;
        // SAFETY: the call only stores the handle.
        self.check("hipDeviceGet", unsafe {
            (self.api.hipDeviceGet)(&mut device, number.into())
        })?;
        let text = |name, function: unsafe extern "C" fn(_, _, _) -> _, device: c_int| {
            // SAFETY: both functions write at most `length` bytes.
            text_from(|text, length| self.check(name, unsafe { function(text, length, device) }))
        };
        let bus_id = self.api.hipDeviceGetPCIBusId;
        Ok(GpuIdentity {
            name,
            model: text("hipDeviceGetName", self.api.hipDeviceGetName, device)?,
            pci_address: text("hipDeviceGetPCIBusId", bus_id, number.into())?.to_lowercase(),
        })
    }

    pub fn open(self, number: u16) -> Result<RocmGpu> {
        let gpu = RocmGpu {
            hip: self,
            identity: self.identity(number)?,
            number: number.into(),
        };
        (gpu.synchronise()).map_err(|error| error.within(gpu.identity.name))?;
        Ok(gpu)
    }
}

pub struct RocmGpu {
    hip: Hip,
    identity: GpuIdentity,
    number: c_int,
}

impl RocmGpu {
    /// Chooses the GPU, which each thread does separately, and then makes the call.
    fn call(&self, function: &str, call: impl FnOnce(&HipFunctions) -> c_int) -> Result<()> {
        // SAFETY: the call has no preconditions.
        let status = unsafe { (self.hip.api.hipSetDevice)(self.number) };
        self.hip.check("hipSetDevice", status)?;
        self.hip.check(function, call(self.hip.api))
    }

    /// A fill or a copy can return before its bytes are in the GPU, where the NIC will read them.
    fn synchronise(&self) -> Result<()> {
        // SAFETY: the call has no preconditions.
        self.call("hipDeviceSynchronize", |api| unsafe {
            (api.hipDeviceSynchronize)()
        })
    }
}

impl GpuDriver for RocmGpu {
    fn identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn is_integrated(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut start = ptr::null_mut();
        // SAFETY: the call only stores the address.
        self.call("hipMalloc", |api| unsafe {
            (api.hipMalloc)(&mut start, bytes)
        })?;
        Ok(start.expose_provenance() as u64)
    }

    unsafe fn initialise(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.call("hipMemset", |api| unsafe {
            (api.hipMemset)(pointer(address), 0, bytes)
        })?;
        self.synchronise()
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller vouches for the address. Nothing more can be done after a failure.
        let _ = self.call("hipFree", |api| unsafe { (api.hipFree)(pointer(address)) });
    }

    unsafe fn copy_in(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let from = bytes.as_ptr().cast();
        // SAFETY: the call reads only the slice, and the caller vouches for the range.
        self.call("hipMemcpy", |api| unsafe {
            (api.hipMemcpy)(pointer(address), from, bytes.len(), hipMemcpyHostToDevice)
        })?;
        self.synchronise()
    }

    unsafe fn copy_out(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: the call writes only the slice, and the caller vouches for the range.
        self.call("hipMemcpy", |api| unsafe {
            (api.hipMemcpy)(to, pointer(address), bytes.len(), hipMemcpyDeviceToHost)
        })
    }

    unsafe fn export(&self, address: u64, bytes: usize) -> Result<DmaBuf> {
        let remedy = "use ROCm 5.6 or later, and a kernel with CONFIG_DMABUF_MOVE_NOTIFY and CONFIG_PCI_P2PDMA";
        let hsa = HsaFunctions::get().ok();
        let Some((hsa, export)) = hsa.zip(hsa.and_then(|hsa| hsa.hsa_amd_portable_export_dmabuf))
        else {
            return Err(Error::unsupported("libhsa-runtime64 does not offer it").help(remedy));
        };
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the call only stores its two results, and the caller vouches for the range.
        let status = unsafe { export(pointer(address), bytes, &mut fd, &mut offset) };
        if status != HSA_STATUS_SUCCESS {
            let mut text = ptr::null();
            // SAFETY: the call stores a static string, or nothing for a status that it does not know.
            let text = unsafe {
                (hsa.hsa_status_string)(status, &mut text);
                status_text(text, status)
            };
            let message = format!("hsa_amd_portable_export_dmabuf failed with {text}");
            return Err(Error::failed(message).help(remedy));
        }
        // SAFETY: the descriptor is new, and is the caller's to close.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        Ok(DmaBuf { fd, offset })
    }

    fn peermem_remedy(&self) -> &'static str {
        "use AMD's amdgpu-dkms driver with OFED's RDMA drivers, and enable a large BAR in the BIOS"
    }
}
