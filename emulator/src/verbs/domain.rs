//! PDs, parent and thread domains, and XRCDs.

use std::cell::Cell;
use std::ffi::c_int;

use crate::errno::{Result, checked, or_code, or_null, require};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::sys::*;

/// A PD, an XRCD or a thread domain. One type serves all, because the last two are `ibv_pd` without the `handle` field.
pub type Pd = Handle<Domain>;

#[repr(C)]
pub struct Domain {
    pub raw: ibv_pd,
    pub users: Cell<u32>,
    /// Of a parent domain: the PD whose handle it shares, and its thread domain if it has one.
    pub parent_of: Option<(Pd, Option<Pd>)>,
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
                for domain in td.into_iter().chain([pd]) {
                    domain.users.update(|n| n - 1);
                }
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
        let (pd, td) = unsafe { (Pd::from_c(attr.pd), Pd::from_c(attr.td)) };
        let pd = pd.ok_or(libc::EINVAL)?;
        // The allocators are never called, because the queues must be in the memory file.
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        require(attr.comp_mask & !known == 0, libc::EINVAL)?;
        for domain in td.into_iter().chain([pd]) {
            domain.users.update(|n| n + 1);
        }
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
