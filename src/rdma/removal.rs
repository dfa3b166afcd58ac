//! Releases a device that is being removed.
//!
//! A software device's removal waits for every process to close it, and librdmacm never closes the
//! last context that it opened. So that context's descriptors are replaced with /dev/null, which is
//! allowed only while no [`super::Device`] uses it.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::CmId;
use crate::sys;

/// The number of `Device`s that use each context, keyed by the context's address.
static CONTEXT_USERS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

fn context_users() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    CONTEXT_USERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a context from being released until this is dropped.
pub(super) struct ContextUse(usize);

impl ContextUse {
    pub fn new(context: NonNull<sys::ibv_context>) -> Self {
        let address = context.addr().get();
        *context_users().entry(address).or_default() += 1;
        Self(address)
    }
}

impl Drop for ContextUse {
    fn drop(&mut self) {
        context_users().retain(|&address, users| {
            if address == self.0 {
                *users -= 1;
            }
            *users > 0
        });
    }
}

impl CmId {
    /// Closes the id's device, which is being removed. If the device is still in use, returns the
    /// id so that the caller can try again.
    pub fn release_device(self) -> Option<Self> {
        let context = NonNull::new(self.context())?;
        let users = context_users();
        if users.contains_key(&context.addr().get()) {
            return Some(self);
        }
        let Ok(null) = std::fs::File::open("/dev/null") else {
            return Some(self);
        };
        // SAFETY: the id keeps the context alive, and no verbs object of it exists or can be made while `users` is
        // locked. The descriptors stay valid for librdmacm to close later.
        unsafe {
            for descriptor in [context.as_ref().cmd_fd, context.as_ref().async_fd] {
                libc::dup3(null.as_raw_fd(), descriptor, libc::O_CLOEXEC);
            }
        }
        None
    }
}
