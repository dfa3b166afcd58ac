//! A queue of events behind a descriptor that the program can poll, block on, or make non-blocking.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use crate::errno::{Result, checked};
use crate::fabric::socket::owned;
use crate::nic::{self, Nic};

pub struct Events<T> {
    /// An eventfd that counts the events.
    count: OwnedFd,
    queue: RefCell<VecDeque<T>>,
}

impl<T> Events<T> {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointer.
        let count = owned(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) })?;
        Ok(Self {
            count,
            queue: RefCell::new(VecDeque::new()),
        })
    }

    pub fn fd(&self) -> RawFd {
        self.count.as_raw_fd()
    }

    pub fn push(&self, event: T) {
        self.queue.borrow_mut().push_back(event);
        // SAFETY: the call takes no pointer.
        unsafe { libc::eventfd_write(self.fd(), 1) };
    }

    /// Takes the oldest event. Only for use inside [`wait`], which has already decremented the eventfd.
    pub fn pop(&self) -> Option<T> {
        self.queue.borrow_mut().pop_front()
    }

    pub fn withdraw(&self, unwanted: impl Fn(&T) -> bool) -> VecDeque<T> {
        let (withdrawn, kept): (VecDeque<T>, _) = self.queue.take().into_iter().partition(unwanted);
        self.queue.replace(kept);
        for _ in &withdrawn {
            let mut one = 0u64;
            let part = libc::iovec {
                iov_base: (&raw mut one).cast(),
                iov_len: 8,
            };
            // SAFETY: `part` covers `one`. The read does not block: if a waiter has already taken the count, that
            // waiter finds no event and waits again.
            unsafe { libc::preadv2(self.fd(), &part, 1, -1, libc::RWF_NOWAIT) };
        }
        withdrawn
    }
}

/// Waits on `fd`, unless it is non-blocking, until `take` gives an event.
pub fn wait<T>(fd: RawFd, mut take: impl FnMut(&mut Nic) -> Option<T>) -> Result<T> {
    loop {
        let mut one = 0;
        // SAFETY: `one` is writable.
        checked(unsafe { libc::eventfd_read(fd, &mut one) })?;
        if let Some(event) = nic::with(&mut take) {
            return Ok(event);
        }
    }
}
