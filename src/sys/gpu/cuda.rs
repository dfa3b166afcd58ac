//! CUDA's driver API, as of CUDA 11.0. A name that has a `_v2` form is the 32-bit ABI without it.

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

pub const CUDA_SUCCESS: c_int = 0;
pub const CUDA_ERROR_OUT_OF_MEMORY: c_int = 2;
pub const CUDA_ERROR_STUB_LIBRARY: c_int = 34;
pub const CUDA_ERROR_NO_DEVICE: c_int = 100;

pub const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_int = 18;
pub const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: c_int = 117;
pub const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_int = 124;
pub const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
pub const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
pub const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST: c_int = 1;
pub const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX: c_int = 0;
pub const CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER: c_int = 100;

function_table! {
    CudaFunctions from ["libcuda.so.1"];
    required {
        fn cuInit(c_uint) -> c_int;
        fn cuGetErrorName(c_int, *mut *const c_char) -> c_int;
        fn cuDeviceGetCount(*mut c_int) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuDeviceGetByPCIBusId(*mut c_int, *const c_char) -> c_int;
        fn cuDeviceGetName(*mut c_char, c_int, c_int) -> c_int;
        fn cuDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> c_int;
        fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut *mut c_void, c_int) -> c_int;
        fn cuDevicePrimaryCtxRelease_v2(c_int) -> c_int;
        fn cuCtxSetCurrent(*mut c_void) -> c_int;
        fn cuCtxSynchronize() -> c_int;
        fn cuMemAlloc_v2(*mut c_ulonglong, usize) -> c_int;
        fn cuMemFree_v2(c_ulonglong) -> c_int;
        fn cuMemAllocHost_v2(*mut *mut c_void, usize) -> c_int;
        fn cuMemFreeHost(*mut c_void) -> c_int;
        fn cuMemsetD8_v2(c_ulonglong, u8, usize) -> c_int;
        fn cuMemcpyHtoD_v2(c_ulonglong, *const c_void, usize) -> c_int;
        fn cuMemcpyDtoH_v2(*mut c_void, c_ulonglong, usize) -> c_int;
        fn cuPointerSetAttribute(*const c_void, c_int, c_ulonglong) -> c_int;
    }
    optional {
        // Since CUDA 11.3.
        fn cuFlushGPUDirectRDMAWrites(c_int, c_int) -> c_int;
        // Since CUDA 11.7.
        fn cuMemGetHandleForAddressRange(*mut c_void, c_ulonglong, usize, c_int, c_ulonglong) -> c_int;
    }
}
