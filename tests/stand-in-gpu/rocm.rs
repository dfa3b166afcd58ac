//! HIP, and HSA's dma-buf export. Each function's pointers must be what AMD's headers say.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::slice;

use crate::memory::{GpuId, state};
use crate::settings::{bus_ids, is_set, must_fail, store_text};

const hipSuccess: c_int = 0;
const hipErrorInvalidValue: c_int = 1;
const hipErrorOutOfMemory: c_int = 2;
const hipErrorNoDevice: c_int = 100;
const hipErrorInvalidDevice: c_int = 101;
const hipErrorUnknown: c_int = 999;
const hipMemcpyHostToDevice: c_int = 1;
const hipMemcpyDeviceToHost: c_int = 2;
const HSA_STATUS_SUCCESS: c_int = 0;
const HSA_STATUS_ERROR: c_int = 0x1000;

/// ROCm carves small allocations from larger ones, so they do not start their dma-buf.
const DMA_BUF_OFFSET: u64 = 128 << 10;

thread_local! {
    /// As in HIP, a thread that has chosen no device has the first.
    static CURRENT: Cell<c_int> = const { Cell::new(0) };
}

fn call(function: &str, body: impl FnOnce(GpuId) -> Result<(), c_int>) -> c_int {
    if must_fail(function) {
        hipErrorUnknown
    } else if bus_ids().is_empty() {
        hipErrorNoDevice
    } else {
        body(("rocm", CURRENT.get())).err().unwrap_or(hipSuccess)
    }
}

fn bus_id_of(device: c_int) -> Result<String, c_int> {
    bus_ids()
        .get(device as usize)
        .cloned()
        .ok_or(hipErrorInvalidDevice)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(status: c_int) -> *const c_char {
    let name = match status {
        hipErrorInvalidValue => c"hipErrorInvalidValue",
        hipErrorOutOfMemory => c"hipErrorOutOfMemory",
        _ => c"hipErrorUnknown",
    };
    name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceCount(count: &mut c_int) -> c_int {
    call("hipGetDeviceCount", |_| {
        *count = bus_ids().len() as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGet(device: &mut c_int, number: c_int) -> c_int {
    call("hipDeviceGet", |_| {
        bus_id_of(number).map(|_| *device = number)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipDeviceGetName(name: *mut c_char, length: c_int, device: c_int) -> c_int {
    call("hipDeviceGetName", |_| {
        // SAFETY: the caller has room for `length` bytes.
        bus_id_of(device).map(|_| unsafe { store_text("Stand-in ROCm GPU", name, length) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipDeviceGetPCIBusId(
    bus_id: *mut c_char,
    length: c_int,
    device: c_int,
) -> c_int {
    call("hipDeviceGetPCIBusId", |_| {
        // SAFETY: the caller has room for `length` bytes.
        bus_id_of(device).map(|text| unsafe { store_text(&text, bus_id, length) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(device: c_int) -> c_int {
    call("hipSetDevice", |_| {
        bus_id_of(device).map(|_| CURRENT.set(device))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceSynchronize() -> c_int {
    call("hipDeviceSynchronize", |gpu| {
        state().synchronise(gpu);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc(start: &mut *mut c_void, bytes: usize) -> c_int {
    call("hipMalloc", |gpu| {
        let address = state().allocate(gpu, bytes, DMA_BUF_OFFSET, false);
        *start = address.ok_or(hipErrorOutOfMemory)? as *mut c_void;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipFree(start: *mut c_void) -> c_int {
    call("hipFree", |gpu| {
        state().free(gpu, start as u64).ok_or(hipErrorInvalidValue)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemset(start: *mut c_void, value: c_int, bytes: usize) -> c_int {
    call("hipMemset", |gpu| {
        (state().write(gpu, start as u64, vec![value as u8; bytes])).ok_or(hipErrorInvalidValue)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpy(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    kind: c_int,
) -> c_int {
    call("hipMemcpy", |gpu| {
        // SAFETY: `kind` says which pointer is to this many of the host's bytes.
        let outcome = unsafe {
            match kind {
                hipMemcpyHostToDevice => state().write(
                    gpu,
                    to as u64,
                    slice::from_raw_parts(from.cast(), bytes).to_vec(),
                ),
                hipMemcpyDeviceToHost => state().read(
                    gpu,
                    from as u64,
                    slice::from_raw_parts_mut(to.cast(), bytes),
                ),
                _ => None,
            }
        };
        outcome.ok_or(hipErrorInvalidValue)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hsa_status_string(_status: c_int, text: &mut *const c_char) -> c_int {
    *text = c"HSA_STATUS_ERROR".as_ptr();
    HSA_STATUS_SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_portable_export_dmabuf(
    start: *const c_void,
    bytes: usize,
    fd: &mut c_int,
    offset: &mut u64,
) -> c_int {
    if is_set("NO_DMABUF") {
        return HSA_STATUS_ERROR;
    }
    let Some(exported) = state().export(None, start as u64, bytes) else {
        return HSA_STATUS_ERROR;
    };
    (*fd, *offset) = exported;
    HSA_STATUS_SUCCESS
}
