//! Registered memory, in the host's pages or in a GPU.

mod gpu;
mod pages;
mod placement;
mod registration;
mod scatter_to_cqe;

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

pub use self::gpu::{Gpu, GpuBuffer, GpuIdentity, PciFunction, cuda_gpu_at, find_gpus};
use self::pages::Pages;
pub use self::placement::Placement;
use self::registration::{Registration, register_host_memory};
pub use self::scatter_to_cqe::ScatterToCqe;
use super::Pd;
use crate::error::Result;
use crate::sys;

/// The remote access that an MR allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    LocalOnly,
    Write,
    Read,
    ReadWrite,
    Atomic,
}

/// The address and rkey with which the other end accesses an MR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteMr {
    pub address: u64,
    pub key: u32,
    /// The MR's size, or 0 from a release that does not send it.
    #[serde(default)]
    pub bytes: u64,
}

/// The size of a [`MemoryRegion`], and how it is registered.
#[derive(Clone, Copy, Debug)]
pub struct RegionShape {
    /// The number of equal parts. Each is an MR with keys of its own.
    pub parts: usize,
    pub part_bytes: usize,
    pub remote: Access,
}

impl RegionShape {
    /// A single MR. It has at least one byte, since an empty one cannot be registered.
    pub fn whole(bytes: u64, remote: Access) -> Self {
        Self {
            parts: 1,
            part_bytes: bytes.max(1) as usize,
            remote,
        }
    }

    fn bytes(self) -> usize {
        self.parts * self.part_bytes
    }

    fn part_offsets(self) -> impl Iterator<Item = usize> {
        (0..self.bytes()).step_by(self.part_bytes)
    }
}

enum Backing {
    Host { _pages: Pages },
    Gpu(GpuBuffer),
}

/// A registered buffer. The NIC and any thread may write it at any time, so the CPU reaches its bytes only as atomic
/// words, and a GPU's only through its driver.
pub struct MemoryRegion {
    /// Declared before `backing`, so that the NIC has lost its access when the memory is freed.
    parts: Vec<Registration>,
    part_bytes: usize,
    address: u64,
    length: usize,
    /// Empty for a GPU's memory, so that an access by the CPU fails its bounds check.
    words: NonNull<[AtomicU64]>,
    backing: Backing,
}

// SAFETY: the registrations never change, and every access to the bytes from Rust is atomic.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// A single MR in ordinary host memory.
    pub fn new(pd: &Arc<Pd>, bytes: u64, remote: Access) -> Result<Arc<Self>> {
        let shape = RegionShape::whole(bytes, remote);
        Self::placed(pd, &Placement::Host, shape, &mut || Ok(()))
    }

    /// A zeroed buffer. `tick` is called now and then, since a large one takes seconds. An error from `tick` cancels it.
    pub fn placed(
        pd: &Arc<Pd>,
        placement: &Placement,
        shape: RegionShape,
        tick: &mut impl FnMut() -> Result<()>,
    ) -> Result<Arc<Self>> {
        let pd = pd.plain();
        let pages = match placement {
            Placement::Host => Pages::map(shape.bytes(), tick)?,
            &Placement::HugePages { run_bytes } => Pages::map_huge(shape.bytes(), run_bytes, tick)?,
            Placement::Gpu(gpu) => return gpu.allocate(pd, shape, tick).map(Arc::new),
        };
        let mut parts = Vec::with_capacity(shape.parts);
        for offset in shape.part_offsets() {
            let address = pages.address() + offset as u64;
            // SAFETY: the part lies in the pages, which are dropped after `parts`, here and in the region.
            parts.push(unsafe { register_host_memory(pd, address, shape) }?);
            tick()?;
        }
        Ok(Arc::new(Self {
            parts,
            part_bytes: shape.part_bytes,
            address: pages.address(),
            length: shape.bytes(),
            words: pages.words().into(),
            backing: Backing::Host { _pages: pages },
        }))
    }

    fn in_gpu(parts: Vec<Registration>, buffer: GpuBuffer, shape: RegionShape) -> Self {
        Self {
            parts,
            part_bytes: shape.part_bytes,
            address: buffer.address(),
            length: shape.bytes(),
            words: NonNull::from(&[]),
            backing: Backing::Gpu(buffer),
        }
    }

    #[inline]
    fn assert_inside(&self, offset: usize, length: usize) {
        assert!(
            offset <= self.length && length <= self.length - offset,
            "outside the buffer"
        );
    }

    /// The address of `length` bytes at `offset`. Panics unless they are inside the buffer, and it is the host's.
    pub(super) fn pointer_to(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(
            self.gpu_buffer().is_none(),
            "the CPU cannot read a GPU's buffer"
        );
        self.assert_inside(offset, length);
        self.words.as_ptr().cast::<u8>().wrapping_add(offset)
    }

    /// Panics if the bytes are not inside the buffer.
    #[inline]
    pub(super) fn sge(&self, offset: usize, length: u32) -> sys::ibv_sge {
        self.assert_inside(offset, length as usize);
        let part = match &self.parts[..] {
            [whole] => whole,
            parts => &parts[offset / self.part_bytes],
        };
        sys::ibv_sge {
            addr: self.address + offset as u64,
            length,
            lkey: part.lkey,
        }
    }

    pub fn pd(&self) -> &Arc<Pd> {
        &self.parts[0].pd
    }

    /// The first MR, which is the only one unless the buffer has several parts.
    pub fn remote(&self) -> RemoteMr {
        self.remote_at(0)
    }

    /// The MR that holds the byte at `offset`, or the last if none does.
    pub fn remote_at(&self, offset: usize) -> RemoteMr {
        let part = (offset / self.part_bytes).min(self.parts.len() - 1);
        RemoteMr {
            address: self.address + (part * self.part_bytes) as u64,
            key: self.parts[part].rkey,
            bytes: self.part_bytes as u64,
        }
    }

    /// The way to the bytes, if they are a GPU's. [`Self::write`] and [`Self::read`] panic for those.
    #[inline]
    pub fn gpu_buffer(&self) -> Option<&GpuBuffer> {
        match &self.backing {
            Backing::Host { .. } => None,
            Backing::Gpu(buffer) => Some(buffer),
        }
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the words are either none, or those of the pages that `self` owns.
        unsafe { self.words.as_ref() }
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        super::shared_bytes::write(self.words(), offset, bytes);
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        super::shared_bytes::read(self.words(), offset, bytes);
    }

    pub fn read_array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }
}
