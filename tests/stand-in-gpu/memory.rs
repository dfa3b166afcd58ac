//! The GPUs' memory.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use crate::settings::{is_set, log};

/// What new memory holds, and what a copy that is too early finds.
pub const STALE: u8 = 0xa5;
const GPU_BYTES: usize = 256 << 20;

/// A vendor's name and a GPU's number.
pub type GpuId = (&'static str, i32);

struct Allocation {
    gpu: GpuId,
    address: u64,
    bytes: usize,
    file: File,
    /// Where the memory starts in the file.
    file_offset: u64,
    /// The offsets and bytes of the writes that have not taken effect.
    pending: Vec<(u64, Vec<u8>)>,
}

impl Allocation {
    fn synchronise(&mut self) {
        for (offset, bytes) in self.pending.drain(..) {
            self.file.write_all_at(&bytes, offset).unwrap();
        }
    }
}

pub struct State {
    allocations: Vec<Allocation>,
    /// One entry for each time that a context has been retained and not released.
    contexts: Vec<GpuId>,
}

pub fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        allocations: Vec::new(),
        contexts: Vec::new(),
    });
    STATE.lock().unwrap()
}

impl State {
    fn report(&self) {
        let (allocations, contexts) = (self.allocations.len(), self.contexts.len());
        log(format!(
            "holding allocations={allocations} contexts={contexts}"
        ));
    }

    pub fn retain(&mut self, gpu: GpuId) {
        self.contexts.push(gpu);
        self.report();
    }

    pub fn is_retained(&self, gpu: GpuId) -> bool {
        self.contexts.contains(&gpu)
    }

    pub fn release(&mut self, gpu: GpuId) -> Option<()> {
        let index = self.contexts.iter().position(|&held| held == gpu)?;
        self.contexts.remove(index);
        self.report();
        Some(())
    }

    /// `None` if the GPU is full.
    pub fn allocate(
        &mut self,
        gpu: GpuId,
        bytes: usize,
        file_offset: u64,
        is_host: bool,
    ) -> Option<u64> {
        let own = self.allocations.iter().filter(|other| other.gpu == gpu);
        if bytes > GPU_BYTES - own.map(|other| other.bytes).sum::<usize>() {
            return None;
        }
        // SAFETY: the name is a C string, and the descriptor is new.
        let file = unsafe {
            let fd = libc::memfd_create(c"stand-in-gpu".as_ptr(), libc::MFD_CLOEXEC);
            assert!(fd >= 0);
            File::from_raw_fd(fd)
        };
        file.write_all_at(&vec![STALE; file_offset as usize + bytes], 0)
            .unwrap();
        let protection = if is_host || is_set("ORDINARY_PAGES") {
            libc::PROT_READ | libc::PROT_WRITE
        } else {
            libc::PROT_NONE
        };
        let (fd, offset) = (file.as_raw_fd(), file_offset as i64);
        // SAFETY: a new mapping overlaps no existing memory.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                bytes,
                protection,
                libc::MAP_SHARED,
                fd,
                offset,
            )
        };
        assert_ne!(start, libc::MAP_FAILED);
        self.allocations.push(Allocation {
            gpu,
            address: start as u64,
            bytes,
            file,
            file_offset,
            pending: Vec::new(),
        });
        log(format!("allocate gpu={}:{} bytes={bytes}", gpu.0, gpu.1));
        self.report();
        Some(start as u64)
    }

    pub fn free(&mut self, gpu: GpuId, address: u64) -> Option<()> {
        let is_it = |known: &Allocation| (known.gpu, known.address) == (gpu, address);
        let freed = self
            .allocations
            .remove(self.allocations.iter().position(is_it)?);
        // SAFETY: this is the whole mapping.
        unsafe { libc::munmap(address as *mut _, freed.bytes) };
        // By now the run's QPs have been created, so this is what a later run's would be created with.
        let scatter = std::env::var("MLX5_SCATTER_TO_CQE").unwrap_or_default();
        log(format!("free MLX5_SCATTER_TO_CQE={scatter}"));
        self.report();
        Some(())
    }

    /// The allocation that holds the whole range, and the range's offset in its file. `gpu` is `None` for any.
    fn find(
        &mut self,
        gpu: Option<GpuId>,
        address: u64,
        bytes: usize,
    ) -> Option<(&mut Allocation, u64)> {
        let found = self.allocations.iter_mut().find(|known| {
            gpu.is_none_or(|gpu| gpu == known.gpu)
                && known.address <= address
                && address + bytes as u64 <= known.address + known.bytes as u64
        })?;
        let offset = found.file_offset + address - found.address;
        Some((found, offset))
    }

    pub fn holds(&mut self, gpu: GpuId, address: u64) -> bool {
        self.find(Some(gpu), address, 1).is_some()
    }

    pub fn write(&mut self, gpu: GpuId, address: u64, bytes: Vec<u8>) -> Option<()> {
        let (allocation, offset) = self.find(Some(gpu), address, bytes.len())?;
        allocation.pending.push((offset, bytes));
        Some(())
    }

    pub fn read(&mut self, gpu: GpuId, address: u64, bytes: &mut [u8]) -> Option<()> {
        static LAST_ADDRESS: AtomicU64 = AtomicU64::new(0);
        let (allocation, offset) = self.find(Some(gpu), address, bytes.len())?;
        allocation.synchronise();
        allocation.file.read_exact_at(bytes, offset).unwrap();
        if is_set("LATE_DATA") && LAST_ADDRESS.swap(address, Relaxed) != address {
            bytes.fill(STALE);
        }
        Some(())
    }

    pub fn synchronise(&mut self, gpu: GpuId) {
        let own = self.allocations.iter_mut().filter(|known| known.gpu == gpu);
        own.for_each(Allocation::synchronise);
    }

    /// A new descriptor of the range's file, and the range's offset in that.
    pub fn export(
        &mut self,
        gpu: Option<GpuId>,
        address: u64,
        bytes: usize,
    ) -> Option<(RawFd, u64)> {
        let (allocation, offset) = self.find(gpu, address, bytes)?;
        let mut contents = vec![0; allocation.bytes];
        (allocation
            .file
            .read_exact_at(&mut contents, allocation.file_offset))
        .unwrap();
        let is_zeroed = contents.iter().all(|&byte| byte == 0);
        log(format!("export zeroed={is_zeroed}"));
        Some((allocation.file.try_clone().unwrap().into_raw_fd(), offset))
    }
}
