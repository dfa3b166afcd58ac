//! MRs: of host memory, of a dma-buf, and of GPU memory through a peer-memory module.

use std::ffi::{c_int, c_void};

use super::domain::{Pd, file_status};
use super::pages::{Mapping, Pages, page_size};
use crate::errno::{Result, or_null, require};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::profile::Quirk;
use crate::report;
use crate::settings::SETTINGS;
use crate::shared::directory::Region;
use crate::sys::*;

const DMABUF_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC
    | IBV_ACCESS_RELAXED_ORDERING;

type Mr = Handle<MemoryRegion>;

#[repr(C)]
struct MemoryRegion {
    raw: ibv_mr,
    pd: Pd,
    memory: Memory,
}

/// What is behind an MR. The NIC reaches device memory through a mapping that the program does not know.
enum Memory {
    Host { locked_bytes: u64 },
    Peer(Mapping),
    DmaBuf(Mapping),
}

/// The arguments that all ways of registering have. A dma-buf's `addr` is its offset.
struct Request {
    pd: Pd,
    addr: usize,
    length: usize,
    iova: u64,
    access: u32,
}

impl Request {
    fn is_relaxed(&self) -> bool {
        self.access & IBV_ACCESS_RELAXED_ORDERING != 0
    }

    fn check(&self) -> Result {
        let profile = &SETTINGS.profile;
        let has = |flags| self.access & flags != 0;
        require(
            self.is_relaxed() || !profile.has(Quirk::NeedsRelaxedOrdering),
            libc::EOPNOTSUPP,
        )?;
        require(
            !self.is_relaxed() || !profile.has(Quirk::RefusesRelaxedOrdering),
            libc::EINVAL,
        )?;
        require(
            self.addr % page_size() == self.iova as usize % page_size()
                && (has(IBV_ACCESS_LOCAL_WRITE)
                    || !has(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)),
            libc::EINVAL,
        )
    }

    fn pages(&self) -> Result<Pages> {
        Pages::around(self.addr, self.length)
    }

    fn register(&self, nic: &mut Nic, memory: Memory) -> Result<Mr> {
        let Self {
            pd,
            addr,
            length,
            iova,
            access,
        } = *self;
        let key = nic.keys.take()?;
        let mapped = |mapping: &Mapping| mapping.start() + addr % page_size();
        let (kind, address) = match &memory {
            Memory::Host { locked_bytes } => {
                nic.locked_bytes += locked_bytes;
                ("host", addr)
            }
            Memory::Peer(mapping) => ("peermem", mapped(mapping)),
            Memory::DmaBuf(mapping) => ("dmabuf", mapped(mapping)),
        };
        let region = Region {
            iova,
            address: address as u64,
            len: length as u64,
        };
        nic.host
            .directory
            .register(key, pd.raw.handle, access, region);
        nic.live_objects.add("MR");
        report::note_call(|| {
            format!(
                "reg_mr bytes={length} relaxed={} kind={kind}",
                self.is_relaxed()
            )
        });
        pd.users.update(|n| n + 1);
        let raw = ibv_mr {
            context: pd.raw.context,
            pd: pd.as_c(),
            addr: addr as *mut c_void,
            length,
            handle: key,
            lkey: key,
            rkey: key,
        };
        Ok(Mr::new(MemoryRegion { raw, pd, memory }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(pd: Pd, addr: usize, length: usize, access: u32) -> Option<Mr> {
    ibv_reg_mr_iova(pd, addr, length, addr as u64, access)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova(
    pd: Pd,
    addr: usize,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Mr> {
    // libibverbs 28 passes optional flags on from this function, and an older kernel refuses them.
    or_null(require(
        access & IBV_ACCESS_RELAXED_ORDERING == 0,
        libc::EINVAL,
    ))?;
    ibv_reg_mr_iova2(pd, addr, length, iova, access)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    pd: Pd,
    addr: usize,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Mr> {
    let request = Request {
        pd,
        addr,
        length,
        iova,
        access,
    };
    or_null(nic::set_up("ibv_reg_mr", |nic| {
        request.check()?;
        let memory = pin(
            request.pages()?,
            memlock_limit().saturating_sub(nic.locked_bytes),
        )?;
        request.register(nic, memory)
    }))
}

/// As in the kernel, the peer-memory module is asked only about pages that cannot be pinned.
fn pin(pages: Pages, max_bytes: u64) -> Result<Memory> {
    let locked_bytes = pages.len as u64;
    let pinned = require(locked_bytes <= max_bytes, libc::ENOMEM)
        .and_then(|()| require(pages.are_readable(), libc::EFAULT));
    match pinned {
        Ok(()) => Ok(Memory::Host { locked_bytes }),
        Err(errno) if SETTINGS.has_peermem && !pages.are_readable() => {
            Mapping::alias(pages).map(Memory::Peer).map_err(|_| errno)
        }
        Err(errno) => Err(errno),
    }
}

/// Any file that can be mapped serves as a dma-buf.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    pd: Pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: u32,
) -> Option<Mr> {
    let request = Request {
        pd,
        addr: offset as usize,
        length,
        iova,
        access,
    };
    or_null(nic::set_up("ibv_reg_dmabuf_mr", |nic| {
        require(SETTINGS.profile.dmabuf, libc::EOPNOTSUPP)?;
        require(access & !DMABUF_ACCESS == 0, libc::EINVAL)?;
        request.check()?;
        // The descriptor is checked before the length, since NCCL probes for support with -1 and no length.
        let size = file_status(fd)?.st_size as u64;
        let pages = request.pages()?;
        require(offset + length as u64 <= size, libc::EINVAL)?;
        let mapping = Mapping::of_file(fd, pages).map_err(|_| libc::EINVAL)?;
        request.register(nic, Memory::DmaBuf(mapping))
    }))
}

fn memlock_limit() -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: u64::MAX,
        rlim_max: u64::MAX,
    };
    if SETTINGS.enforce_memlock {
        // SAFETY: `limit` is writable.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    }
    limit.rlim_cur
}

/// # Safety
/// `mr` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: Mr) -> c_int {
    nic::with(|nic| {
        let key = mr.raw.lkey;
        nic.host.directory.deregister(key);
        for peer in nic.fabric.peers() {
            peer.revoke(nic.fabric.node, key);
        }
        nic.keys.release(key);
        if let Memory::Host { locked_bytes } = mr.memory {
            nic.locked_bytes -= locked_bytes;
        }
        nic.live_objects.remove("MR");
        mr.pd.users.update(|n| n - 1);
        // SAFETY: the caller does not use the object again.
        unsafe { mr.free() };
    });
    0
}
