//! Stands in for libcuda.so.1, libamdhip64.so and libhsa-runtime64.so.1, when links with those names lead to it.
//!
//! It is as strict as the vendors' manuals allow a driver to be:
//!
//! - Memory is mapped with `PROT_NONE`, so any touch by the CPU is a `SIGSEGV`. Its memfd is the dma-buf.
//! - New memory is not zero.
//! - Each thread must choose its context or device, and may reach only that GPU's memory.
//! - A fill or a copy to the GPU takes effect only at the next synchronisation.
//! - CUDA's copy from the GPU gives stale bytes, unless the thread has just flushed RDMA writes.
//!
//! | `STAND_IN_GPU_` | Effect |
//! |---|---|
//! | `BUS_IDS` | The GPUs' PCI addresses, separated by commas. There are two by default |
//! | `LOG` | A file for a line on each export, and on each change in what the process holds |
//! | `ORDINARY_PAGES=1` | The CPU may touch the memory, as Soft-RoCE must |
//! | `NO_DMABUF=1` | Nothing can be exported |
//! | `INTEGRATED=1` | CUDA's GPUs have no memory of their own |
//! | `LATE_DATA=1` | A copy from the GPU gives stale bytes until it is repeated, as if it had overtaken an RDMA write |
//! | `FAIL=FUNCTION:N` | That function fails from its Nth call on |
//! | `SLOW=FUNCTION:MS` | Each call of that function takes this long |
//!
//! `scripts/check-gpu-headers` compares each function and constant here with the vendors' headers.
#![allow(nonstandard_style)]

mod cuda;
mod memory;
mod rocm;
mod settings;
