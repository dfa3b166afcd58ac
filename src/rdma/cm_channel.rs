//! rdma_cm's event channels.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::failure::{errno_result, rdma_failure};
use super::{CmEvent, Device};
use crate::error::Result;
use crate::sys::{self, Functions};

pub(super) fn set_nonblocking(channel: impl AsFd) -> Result<()> {
    fcntl(channel, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
        .map(drop)
        .map_err(|errno| rdma_failure("make a channel non-blocking", &errno.into()))
}

/// A non-blocking event channel. To wait for an event, poll its descriptor with a timeout.
pub struct EventChannel {
    pub(super) cm: &'static Functions,
    pub(super) raw: NonNull<sys::rdma_event_channel>,
    ids: Mutex<()>,
}

// SAFETY: a channel is a file descriptor, and librdmacm locks what it shares.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    pub fn new() -> Result<Arc<Self>> {
        let cm = sys::functions()?;
        // SAFETY: no preconditions.
        let Some(raw) = NonNull::new(unsafe { (cm.rdma_create_event_channel)() }) else {
            let error = io::Error::last_os_error();
            let failure = rdma_failure("open rdma_cm", &error);
            if error.raw_os_error() == Some(libc::EMFILE) {
                return Err(failure);
            }
            // The usual cause is that there is no device at all, which librdmacm reports in several ways.
            Device::open_all()?;
            return Err(match error.raw_os_error() {
                // librdmacm gives the same error when it may not open the file as when there is none.
                _ if std::path::Path::new("/dev/infiniband/rdma_cm").exists() => {
                    failure.help("check this user's access to /dev/infiniband/*")
                }
                Some(libc::ENOENT | libc::ENODEV) => failure.help(
                    "load its module with `sudo modprobe rdma_ucm`, or do without it: \
                         `serve --tcp` and `--connect tcp`",
                ),
                _ => failure,
            });
        };
        let channel = Self {
            cm,
            raw,
            ids: Mutex::default(),
        };
        set_nonblocking(&channel)?;
        Ok(Arc::new(channel))
    }

    /// Guards the fields of every id on this channel, since reading an event writes those of the id that it is for.
    pub(super) fn lock_ids(&self) -> MutexGuard<'_, ()> {
        self.ids.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The next event, if one is waiting. It is acknowledged at once, so destroying an id never blocks.
    pub fn next_event(self: &Arc<Self>) -> Result<Option<CmEvent>> {
        let _ids = self.lock_ids();
        let mut event = ptr::null_mut();
        Errno::clear();
        // SAFETY: the channel is open.
        match errno_result(unsafe { (self.cm.rdma_get_cm_event)(self.raw.as_ptr(), &mut event) }) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(rdma_failure("read an rdma_cm event", &error)),
            // SAFETY: the event is valid until it is acknowledged, and all that is kept of it is copied.
            Ok(()) => unsafe {
                let copy = CmEvent::copy(&*event, Errno::last_raw(), self);
                (self.cm.rdma_ack_cm_event)(event);
                Ok(Some(copy))
            },
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every id on the channel holds an `Arc` of it, so none is left.
        unsafe { (self.cm.rdma_destroy_event_channel)(self.raw.as_ptr()) }
    }
}
