//! CUDA's driver API. Each function's pointers must be what `cuda.h` says.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::memory::{GpuId, STALE, state};
use crate::settings::{bus_ids, is_set, log, must_fail, store_text};

const CUDA_SUCCESS: c_int = 0;
const CUDA_ERROR_INVALID_VALUE: c_int = 1;
const CUDA_ERROR_OUT_OF_MEMORY: c_int = 2;
const CUDA_ERROR_NOT_INITIALIZED: c_int = 3;
const CUDA_ERROR_NO_DEVICE: c_int = 100;
const CUDA_ERROR_INVALID_DEVICE: c_int = 101;
const CUDA_ERROR_INVALID_CONTEXT: c_int = 201;
const CUDA_ERROR_NOT_SUPPORTED: c_int = 801;
const CUDA_ERROR_UNKNOWN: c_int = 999;

const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_int = 18;
const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: c_int = 117;
const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_int = 124;
const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST: c_int = 1;
const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX: c_int = 0;
const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER: c_int = 100;

/// A device's handle is its number plus this, so that one cannot pass for the other.
const FIRST_HANDLE: c_int = 1000;

static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The handle of the current context's device.
    static CURRENT: Cell<c_int> = const { Cell::new(0) };
    static HAS_FLUSHED: Cell<bool> = const { Cell::new(false) };
}

type Outcome = Result<(), c_int>;

fn call(function: &str, body: impl FnOnce() -> Outcome) -> c_int {
    if must_fail(function) {
        CUDA_ERROR_UNKNOWN
    } else if function != "cuInit" && !IS_INITIALISED.load(Relaxed) {
        CUDA_ERROR_NOT_INITIALIZED
    } else {
        body().err().unwrap_or(CUDA_SUCCESS)
    }
}

fn gpu_of(device: c_int) -> Result<GpuId, c_int> {
    let number = device - FIRST_HANDLE;
    let exists = (0..bus_ids().len() as c_int).contains(&number);
    exists
        .then_some(("cuda", number))
        .ok_or(CUDA_ERROR_INVALID_DEVICE)
}

/// A call that needs a current context. `body` returns `None` for an invalid value.
fn in_context(function: &str, body: impl FnOnce(GpuId) -> Option<()>) -> c_int {
    call(function, || {
        body(current()?).ok_or(CUDA_ERROR_INVALID_VALUE)
    })
}

fn current() -> Result<GpuId, c_int> {
    let gpu = gpu_of(CURRENT.get()).ok();
    gpu.filter(|&gpu| state().is_retained(gpu))
        .ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: c_uint) -> c_int {
    call("cuInit", || match flags {
        0 if bus_ids().is_empty() => Err(CUDA_ERROR_NO_DEVICE),
        0 => {
            IS_INITIALISED.store(true, Relaxed);
            Ok(())
        }
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: c_int, name: &mut *const c_char) -> c_int {
    let text = match status {
        CUDA_ERROR_INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        CUDA_ERROR_OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        CUDA_ERROR_INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
        CUDA_ERROR_UNKNOWN => c"CUDA_ERROR_UNKNOWN",
        _ => {
            *name = std::ptr::null();
            return CUDA_ERROR_INVALID_VALUE;
        }
    };
    *name = text.as_ptr();
    CUDA_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut c_int) -> c_int {
    call("cuDeviceGetCount", || {
        *count = bus_ids().len() as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut c_int, number: c_int) -> c_int {
    call("cuDeviceGet", || {
        gpu_of(FIRST_HANDLE + number)?;
        *device = FIRST_HANDLE + number;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetByPCIBusId(device: &mut c_int, bus_id: *const c_char) -> c_int {
    // SAFETY: the caller passes a C string.
    let bus_id = unsafe { CStr::from_ptr(bus_id) }.to_string_lossy();
    call("cuDeviceGetByPCIBusId", || {
        let number = bus_ids()
            .iter()
            .position(|known| known.eq_ignore_ascii_case(&bus_id));
        *device = FIRST_HANDLE + number.ok_or(CUDA_ERROR_INVALID_DEVICE)? as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int) -> c_int {
    // SAFETY: the caller has room for `length` bytes.
    call("cuDeviceGetName", || {
        gpu_of(device).map(|_| unsafe { store_text("Stand-in CUDA GPU", name, length) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(
    bus_id: *mut c_char,
    length: c_int,
    device: c_int,
) -> c_int {
    call("cuDeviceGetPCIBusId", || {
        // SAFETY: the caller has room for `length` bytes.
        gpu_of(device)
            .map(|(_, number)| unsafe { store_text(&bus_ids()[number as usize], bus_id, length) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int) -> c_int {
    call("cuDeviceGetAttribute", || {
        gpu_of(device)?;
        *value = match attribute {
            CU_DEVICE_ATTRIBUTE_INTEGRATED => is_set("INTEGRATED").into(),
            CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED => (!is_set("NO_DMABUF")).into(),
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS => {
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
            }
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut *mut c_void, device: c_int) -> c_int {
    call("cuDevicePrimaryCtxRetain", || {
        state().retain(gpu_of(device)?);
        *context = device as *mut c_void;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> c_int {
    call("cuDevicePrimaryCtxRelease_v2", || {
        state()
            .release(gpu_of(device)?)
            .ok_or(CUDA_ERROR_INVALID_CONTEXT)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: *mut c_void) -> c_int {
    call("cuCtxSetCurrent", || {
        CURRENT.set(context as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> c_int {
    call("cuCtxSynchronize", || {
        current().map(|gpu| state().synchronise(gpu))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut c_ulonglong, bytes: usize) -> c_int {
    call("cuMemAlloc_v2", || {
        let gpu = current()?;
        *address = (state().allocate(gpu, bytes, 0, false)).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: c_ulonglong) -> c_int {
    in_context("cuMemFree_v2", |gpu| state().free(gpu, address))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(start: &mut *mut c_void, bytes: usize) -> c_int {
    call("cuMemAllocHost_v2", || {
        let gpu = current()?;
        let address = state().allocate(gpu, bytes, 0, true);
        *start = address.ok_or(CUDA_ERROR_OUT_OF_MEMORY)? as *mut c_void;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(start: *mut c_void) -> c_int {
    in_context("cuMemFreeHost", |gpu| state().free(gpu, start as u64))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(address: c_ulonglong, value: u8, bytes: usize) -> c_int {
    in_context("cuMemsetD8_v2", |gpu| {
        state().write(gpu, address, vec![value; bytes])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(
    address: c_ulonglong,
    from: *const c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller passes this many bytes.
    let from = unsafe { slice::from_raw_parts(from.cast(), bytes) };
    in_context("cuMemcpyHtoD_v2", |gpu| {
        state().write(gpu, address, from.to_vec())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut c_void, address: c_ulonglong, bytes: usize) -> c_int {
    // SAFETY: the caller has room for this many bytes.
    let to = unsafe { slice::from_raw_parts_mut(to.cast(), bytes) };
    in_context("cuMemcpyDtoH_v2", |gpu| {
        state().read(gpu, address, to)?;
        if !HAS_FLUSHED.take() {
            to.fill(STALE);
        }
        Some(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerSetAttribute(
    value: *const c_void,
    attribute: c_int,
    address: c_ulonglong,
) -> c_int {
    in_context("cuPointerSetAttribute", |gpu| {
        let is_valid = attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && state().holds(gpu, address);
        // SAFETY: this attribute's value is an unsigned int.
        is_valid.then(|| {
            log(format!("sync_memops value={}", unsafe {
                *value.cast::<c_uint>()
            }))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFlushGPUDirectRDMAWrites(target: c_int, scope: c_int) -> c_int {
    in_context("cuFlushGPUDirectRDMAWrites", |_| {
        let is_valid = target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX
            && scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        is_valid.then(|| HAS_FLUSHED.set(true))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemGetHandleForAddressRange(
    handle: *mut c_void,
    address: c_ulonglong,
    bytes: usize,
    kind: c_int,
    flags: c_ulonglong,
) -> c_int {
    if is_set("NO_DMABUF") {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    in_context("cuMemGetHandleForAddressRange", |gpu| {
        let is_aligned = (address | bytes as u64).is_multiple_of(4096);
        if kind != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags != 0 || !is_aligned {
            return None;
        }
        let (fd, offset) = state().export(Some(gpu), address, bytes)?;
        assert_eq!(
            offset, 0,
            "the stand-in exports only from an allocation's start"
        );
        // SAFETY: this kind of handle is an int.
        unsafe { handle.cast::<c_int>().write(fd) };
        Some(())
    })
}
