//! PDs, parent and thread domains, XRCDs and MRs.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use crate::errno::{Result, checked, or_code, or_null, require};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::profile::Quirk;
use crate::report;
use crate::settings::SETTINGS;
use crate::sys::*;

/// A PD, an XRCD or a thread domain. One type serves all, because the last two are `ibv_pd` without the `handle` field.
pub type Pd = Handle<Domain>;

#[repr(C)]
pub struct Domain {
    pub raw: ibv_pd,
    pub users: Cell<u32>,
    /// Of a parent domain: the PD whose handle it shares, and its thread domain.
    pub parent_of: Option<(Pd, Pd)>,
}

impl Pd {
    pub fn create(nic: &mut Nic, context: *mut ibv_context) -> Self {
        Self::new(Domain {
            raw: ibv_pd {
                context,
                handle: nic.new_domain(),
            },
            users: Cell::new(0),
            parent_of: None,
        })
    }

    fn open(call: &str, kind: &'static str, context: *mut ibv_context) -> Result<Self> {
        nic::set_up(call, |nic| {
            nic.live_objects.add(kind);
            Ok(Self::create(nic, context))
        })
    }

    /// # Safety
    /// The domain is not used again if this succeeds.
    unsafe fn close(self, kind: &'static str) -> c_int {
        or_code(nic::with(|nic| {
            require(self.users.get() == 0, libc::EBUSY)?;
            nic.live_objects.remove(kind);
            nic.xrcds_by_inode.retain(|_, xrcd| *xrcd != self);
            if let Some((pd, td)) = self.parent_of {
                pd.users.update(|n| n - 1);
                td.users.update(|n| n - 1);
            }
            // SAFETY: nothing uses it, and the caller does not use it again.
            unsafe { self.free() };
            Ok(())
        }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> Option<Pd> {
    or_null(Pd::open("ibv_alloc_pd", "PD", context))
}

/// # Safety
/// `pd` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: Pd) -> c_int {
    // SAFETY: the caller gives up the PD.
    unsafe { pd.close("PD") }
}

pub extern "C" fn alloc_td(context: *mut ibv_context, attr: &ibv_td_init_attr) -> Option<Pd> {
    or_null(
        require(attr.comp_mask == 0, libc::EINVAL)
            .and_then(|()| Pd::open("ibv_alloc_td", "TD", context)),
    )
}

/// # Safety
/// `td` is not used again once it has been destroyed.
pub unsafe extern "C" fn dealloc_td(td: Pd) -> c_int {
    // SAFETY: the caller gives up the thread domain.
    unsafe { td.close("TD") }
}

pub extern "C" fn alloc_parent_domain(
    _: *mut ibv_context,
    attr: &ibv_parent_domain_init_attr,
) -> Option<Pd> {
    or_null(nic::set_up("ibv_alloc_parent_domain", |nic| {
        // SAFETY: the program made both domains, or passes null.
        let given = unsafe { Pd::from_c(attr.pd).zip(Pd::from_c(attr.td)) };
        let (pd, td) = given.filter(|_| attr.comp_mask == 0).ok_or(libc::EINVAL)?;
        pd.users.update(|n| n + 1);
        td.users.update(|n| n + 1);
        nic.live_objects.add("PD");
        Ok(Pd::new(Domain {
            raw: pd.raw,
            users: Cell::new(0),
            parent_of: Some((pd, td)),
        }))
    }))
}

/// Opening a file's XRCD again gives the same domain, but only within one process.
pub extern "C" fn open_xrcd(context: *mut ibv_context, attr: &ibv_xrcd_init_attr) -> Option<Pd> {
    or_null(nic::set_up("ibv_open_xrcd", |nic| {
        let needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        require(attr.comp_mask == needed, libc::EINVAL)?;
        let status = (attr.fd != -1).then(|| file_status(attr.fd)).transpose()?;
        let inode = status.map(|status| (status.st_dev, status.st_ino));
        let existing = inode.and_then(|inode| nic.xrcds_by_inode.get(&inode).copied());
        let has = |flag| attr.oflags & flag != 0;
        let xrcd = match existing {
            Some(_) if has(libc::O_EXCL) => return Err(libc::EINVAL),
            Some(first) => Pd::new(Domain {
                raw: ibv_pd {
                    context,
                    ..first.raw
                },
                users: Cell::new(0),
                parent_of: None,
            }),
            None if has(libc::O_CREAT) => Pd::create(nic, context),
            None if inode.is_some() => return Err(libc::EAGAIN),
            None => return Err(libc::EINVAL),
        };
        if let Some(inode) = inode {
            nic.xrcds_by_inode.entry(inode).or_insert(xrcd);
        }
        nic.live_objects.add("XRCD");
        Ok(xrcd)
    }))
}

pub fn file_status(fd: c_int) -> Result<libc::stat> {
    // SAFETY: zeros are a valid `stat`, and it outlives the call.
    unsafe {
        let mut status = std::mem::zeroed();
        checked(libc::fstat(fd, &mut status))?;
        Ok(status)
    }
}

/// # Safety
/// `xrcd` is not used again once it has been destroyed.
pub unsafe extern "C" fn close_xrcd(xrcd: Pd) -> c_int {
    // SAFETY: the caller gives up the XRCD.
    unsafe { xrcd.close("XRCD") }
}

#[repr(C)]
struct MemoryRegion {
    raw: ibv_mr,
    pd: Pd,
    locked_bytes: u64,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(
    pd: Pd,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> Option<Handle<MemoryRegion>> {
    // libibverbs 28 passes optional flags on from this function, and an older kernel refuses them.
    or_null(require(
        access & IBV_ACCESS_RELAXED_ORDERING == 0,
        libc::EINVAL,
    ))?;
    register(pd, addr, length, access)
}

fn register(pd: Pd, addr: *mut c_void, length: usize, access: u32) -> Option<Handle<MemoryRegion>> {
    or_null(nic::set_up("ibv_reg_mr", |nic| {
        let profile = &SETTINGS.profile;
        let is_relaxed = access & IBV_ACCESS_RELAXED_ORDERING != 0;
        require(
            is_relaxed || !profile.has(Quirk::NeedsRelaxedOrdering),
            libc::EOPNOTSUPP,
        )?;
        require(
            !is_relaxed || !profile.has(Quirk::RefusesRelaxedOrdering),
            libc::EINVAL,
        )?;
        let writes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        require(
            length > 0 && (!writes || access & IBV_ACCESS_LOCAL_WRITE != 0),
            libc::EINVAL,
        )?;
        let locked_bytes = pin(
            addr as usize,
            length,
            memlock_limit().saturating_sub(nic.locked_bytes),
        )?;
        let key = nic.keys.take()?;
        nic.host
            .directory
            .register(key, pd.raw.handle, access, addr as u64, length as u64);
        nic.locked_bytes += locked_bytes;
        nic.live_objects.add("MR");
        report::note_call(|| format!("reg_mr bytes={length} relaxed={is_relaxed}"));
        pd.users.update(|n| n + 1);
        let raw = ibv_mr {
            context: pd.raw.context,
            pd: pd.as_c(),
            addr,
            length,
            handle: key,
            lkey: key,
            rkey: key,
        };
        Ok(Handle::new(MemoryRegion {
            raw,
            pd,
            locked_bytes,
        }))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    pd: Pd,
    addr: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> Option<Handle<MemoryRegion>> {
    or_null(require(iova == addr as u64, libc::EOPNOTSUPP))?;
    register(pd, addr, len, access)
}

/// Checks that the whole pages around a region are mapped and within `max_bytes`, and returns their size.
fn pin(address: usize, len: usize, max_bytes: u64) -> Result<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let end = address
        .checked_add(len)
        .and_then(|end| end.checked_next_multiple_of(page))
        .ok_or(libc::EINVAL)?;
    let start = address / page * page;
    require((end - start) as u64 <= max_bytes, libc::ENOMEM)?;
    // SAFETY: this advice changes no contents, and fails if part of the range is not mapped.
    let mapped =
        unsafe { libc::madvise(start as *mut c_void, end - start, libc::MADV_NORMAL) } == 0;
    require(mapped, libc::EFAULT)?;
    Ok((end - start) as u64)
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
unsafe extern "C" fn ibv_dereg_mr(mr: Handle<MemoryRegion>) -> c_int {
    nic::with(|nic| {
        let key = mr.raw.lkey;
        nic.host.directory.deregister(key);
        for peer in nic.fabric.peers() {
            peer.revoke(nic.fabric.node, key);
        }
        nic.keys.release(key);
        nic.locked_bytes -= mr.locked_bytes;
        nic.live_objects.remove("MR");
        mr.pd.users.update(|n| n - 1);
        // SAFETY: the caller does not use the object again.
        unsafe { mr.free() };
    });
    0
}
