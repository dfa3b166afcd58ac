//! ROCm's HIP runtime, and the HSA runtime below it, which exports dma-bufs.

use std::ffi::{c_char, c_int, c_void};

pub const hipSuccess: c_int = 0;
pub const hipErrorOutOfMemory: c_int = 2;
pub const hipErrorNoDevice: c_int = 100;
pub const hipMemcpyHostToDevice: c_int = 1;
pub const hipMemcpyDeviceToHost: c_int = 2;
pub const HSA_STATUS_SUCCESS: c_int = 0;

function_table! {
    // AMD's own packages leave /opt/rocm/lib out of the loader's path.
    HipFunctions from [
        "libamdhip64.so",
        "libamdhip64.so.7",
        "libamdhip64.so.6",
        "libamdhip64.so.5",
        "/opt/rocm/lib/libamdhip64.so",
    ];
    required {
        fn hipGetErrorName(c_int) -> *const c_char;
        fn hipGetDeviceCount(*mut c_int) -> c_int;
        fn hipDeviceGet(*mut c_int, c_int) -> c_int;
        fn hipDeviceGetName(*mut c_char, c_int, c_int) -> c_int;
        fn hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> c_int;
        fn hipSetDevice(c_int) -> c_int;
        fn hipDeviceSynchronize() -> c_int;
        fn hipMalloc(*mut *mut c_void, usize) -> c_int;
        fn hipFree(*mut c_void) -> c_int;
        fn hipMemset(*mut c_void, c_int, usize) -> c_int;
        fn hipMemcpy(*mut c_void, *const c_void, usize, c_int) -> c_int;
    }
    optional {}
}

function_table! {
    // HIP has already loaded and initialised this library, so the loader finds that copy by its name.
    HsaFunctions from ["libhsa-runtime64.so.1"];
    required {
        fn hsa_status_string(c_int, *mut *const c_char) -> c_int;
    }
    optional {
        // Since ROCm 5.6.
        fn hsa_amd_portable_export_dmabuf(*const c_void, usize, *mut c_int, *mut u64) -> c_int;
    }
}
