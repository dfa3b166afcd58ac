//! Putting a thread to sleep, and waking it from another.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::error::Result;
use crate::os::os_failure;

/// Sleeps until one of the descriptors can be read, a signal arrives, or the time is up.
pub fn wait_for_input<const N: usize>(
    descriptors: [BorrowedFd; N],
    timeout: Duration,
) -> Result<()> {
    wait_for(
        &mut descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
        timeout,
    )
}

/// As [`wait_for_input`], for any number of descriptors and any events.
pub fn wait_for(descriptors: &mut [PollFd], timeout: Duration) -> Result<()> {
    match ppoll(descriptors, Some(timeout.into()), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(os_failure("wait for an event", &errno.into())),
    }
}

/// An eventfd that is readable from `notify` until `clear`. Clones share the descriptor.
#[derive(Clone)]
pub struct Notifier(Arc<EventFd>);

impl Notifier {
    pub fn new() -> Result<Self> {
        match EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC) {
            Ok(counter) => Ok(Self(Arc::new(counter))),
            Err(errno) => Err(os_failure("create an event descriptor", &errno.into())),
        }
    }

    pub fn notify(&self) {
        self.0.write(1).expect("an event counter has room");
    }

    /// Call this before checking the shared state, so that no notification is missed.
    pub fn clear(&self) {
        // The read fails only if no notification was pending.
        let _ = self.0.read();
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
