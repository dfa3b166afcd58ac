//! Another process's NIC and memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::LinkId;
use crate::errno::Result;
use crate::shared::directory::Host;
use crate::shared::endpoint::Endpoint;
use crate::shared::inbox::Outlet;
use crate::sys::ibv_sge;

pub struct Peer {
    pub node: u16,
    pub link: LinkId,
    pub host: Host,
    pub dead: Cell<bool>,
    memory: File,
    pub endpoints: Mappings<u32, Endpoint>,
    /// By inbox, and for express lanes by the sending CQ.
    pub outlets: Mappings<(u64, Option<u64>), Outlet>,
}

/// Why a peer's memory could not be reached.
pub enum Denied {
    /// The key does not allow it.
    Key,
    /// The process has exited.
    Gone,
}

impl Peer {
    pub fn new(link: LinkId, file: File, memory: File) -> Result<Self> {
        let host = Host::open(file)?;
        let node = host.directory.node.load(Relaxed) as u16;
        let endpoints = Mappings(RefCell::default());
        let outlets = Mappings(RefCell::default());
        Ok(Self {
            node,
            link,
            host,
            dead: Cell::new(false),
            memory,
            endpoints,
            outlets,
        })
    }

    pub fn read(
        &self,
        span: &ibv_sge,
        domain: u32,
        access: u32,
        into: &mut [u8],
    ) -> std::result::Result<(), Denied> {
        if !self.host.directory.allows(span, domain, access) {
            return Err(Denied::Key);
        }
        self.memory
            .read_exact_at(into, span.addr)
            .map_err(|error| match error.raw_os_error() {
                Some(_) => Denied::Key,
                None => Denied::Gone,
            })
    }

    /// Copies `bytes` to `span`.
    ///
    /// This process may be stopped between checking the key and copying, and go on when the peer has long reused the
    /// memory. So the kernel reads the length from shared memory, where [`Self::revoke`] can clear it.
    pub fn write(
        &self,
        own: &Host,
        span: &ibv_sge,
        domain: u32,
        access: u32,
        bytes: &[u8],
    ) -> std::result::Result<(), Denied> {
        let window = &own.directory.window;
        window.base.store(bytes.as_ptr() as usize, Relaxed);
        let result = loop {
            window.len.store(bytes.len(), Relaxed);
            window
                .target
                .store(window_target(self.node, span.lkey), SeqCst);
            if !self.host.directory.allows(span, domain, access) {
                break Err(Denied::Key);
            }
            let iovec = std::ptr::from_ref(window).cast();
            // SAFETY: the window starts with an iovec that covers `bytes` or nothing.
            let written = unsafe {
                libc::pwritev(self.memory.as_raw_fd(), iovec, 1, span.addr as libc::off_t)
            };
            match usize::try_from(written) {
                Ok(written) if written == bytes.len() => break Ok(()),
                Ok(0) if window.len.load(SeqCst) == 0 => {}
                Ok(0) => break Err(Denied::Gone),
                _ => break Err(Denied::Key),
            }
        };
        window.target.store(0, SeqCst);
        result
    }

    /// Makes sure that this peer writes no more with a key that `node` has just withdrawn.
    pub fn revoke(&self, node: u16, key: u32) {
        let window = &self.host.directory.window;
        // A copy that the kernel has begun ends by itself. One that has not begun by now never will.
        for _ in 0..200 {
            if window.target.load(SeqCst) != window_target(node, key) {
                return;
            }
            window.len.store(0, SeqCst);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn window_target(node: u16, key: u32) -> u64 {
    (u64::from(node) << 32) | u64::from(key)
}

/// Lets QPs share a mapping for as long as one of them uses it.
pub struct Mappings<K, V>(RefCell<BTreeMap<K, Weak<V>>>);

impl<K: Ord, V> Mappings<K, V> {
    pub fn get(&self, key: K, open: impl FnOnce() -> Result<V>) -> Result<Rc<V>> {
        let mut known = self.0.borrow_mut();
        if let Some(mapping) = known.get(&key).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        if known.len().is_power_of_two() {
            known.retain(|_, mapping| mapping.strong_count() > 0);
        }
        let mapping = Rc::new(open()?);
        known.insert(key, Rc::downgrade(&mapping));
        Ok(mapping)
    }
}
