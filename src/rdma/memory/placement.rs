//! Where an end's buffers go, once any driver for that is ready.

use std::sync::Arc;

use super::pages::huge_page_bytes;
use super::{Gpu, ScatterToCqe, gpu};
use crate::error::Result;
use crate::plan::Memory;

#[derive(Clone)]
pub enum Placement {
    Host,
    /// `run_bytes` is the size of all of the end's buffers, for the error when there are too few pages.
    HugePages {
        run_bytes: u64,
    },
    Gpu(Arc<Gpu>),
}

impl Placement {
    /// Call this before pinning the thread, since the threads that a GPU's driver starts inherit its cores.
    pub fn open(
        memory: Memory,
        run_bytes: u64,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        Ok(match memory {
            Memory::Host => Self::Host,
            Memory::HugePages => Self::HugePages { run_bytes },
            Memory::Cuda(_) | Memory::Rocm(_) => Self::Gpu(Gpu::open(memory, tick)?),
        })
    }

    /// A buffer in this memory takes a multiple of this many bytes. Ordinary pages are too small to count.
    pub fn unit_bytes(memory: Memory) -> u64 {
        match memory {
            Memory::Host => 1,
            Memory::HugePages => huge_page_bytes().unwrap_or(1),
            Memory::Cuda(_) | Memory::Rocm(_) => gpu::GPU_PAGE_BYTES as u64,
        }
    }

    /// What a QP needs whose WRs point into this memory.
    pub fn scatter_to_cqe(&self) -> ScatterToCqe {
        match self {
            Self::Host | Self::HugePages { .. } => ScatterToCqe::Allowed,
            Self::Gpu(_) => ScatterToCqe::Off,
        }
    }
}
