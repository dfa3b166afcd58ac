//! Another process's NIC and memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::PeerLinkId;
use super::port::Port;
use crate::errno::Result;
use crate::shared::cq::RemoteCq;
use crate::shared::directory::HostMemory;
use crate::shared::queue::MappedQueue;
use crate::sys::ibv_sge;

pub struct Peer {
    pub node: u16,
    pub port: Port,
    pub link: PeerLinkId,
    pub host: HostMemory,
    pub dead: Cell<bool>,
    memory: File,
    pub queues: Mappings<u32, MappedQueue>,
    /// The peer's CQs, by their offset.
    pub cqs: Mappings<u64, RemoteCq>,
}

/// Why a peer's memory could not be reached.
pub enum AccessError {
    /// The lkey or rkey does not allow the access.
    Protection,
    /// The process has exited.
    PeerExited,
}

impl Peer {
    pub fn new(link: PeerLinkId, file: File, memory: File) -> Result<Self> {
        let host = HostMemory::open(file)?;
        let port = host.directory.port();
        let queues = Mappings(RefCell::default());
        let cqs = Mappings(RefCell::default());
        Ok(Self {
            node: port.node,
            port,
            link,
            host,
            dead: Cell::new(false),
            memory,
            queues,
            cqs,
        })
    }

    pub fn read(
        &self,
        sge: &ibv_sge,
        domain: u32,
        access: u32,
        into: &mut [u8],
    ) -> std::result::Result<(), AccessError> {
        if !self.host.directory.allows(sge, domain, access) {
            return Err(AccessError::Protection);
        }
        self.memory
            .read_exact_at(into, self.host.directory.address_of(sge))
            .map_err(|error| match error.raw_os_error() {
                Some(_) => AccessError::Protection,
                None => AccessError::PeerExited,
            })
    }

    /// Copies `bytes` to `sge`. With `last_byte_last` that byte is a copy of its own, since a copy has no order within.
    ///
    /// This process may be stopped between checking the key and copying, and resume after the peer has deregistered and
    /// reused the memory. So the kernel reads the length from shared memory, where [`Self::revoke`] can clear it.
    pub fn write(
        &self,
        own: &HostMemory,
        sge: &ibv_sge,
        domain: u32,
        access: u32,
        bytes: &[u8],
        last_byte_last: bool,
    ) -> std::result::Result<(), AccessError> {
        if bytes.is_empty() {
            return Ok(());
        }
        let active_copy = &own.directory.active_copy;
        let (head, tail) = bytes.split_at(bytes.len() - usize::from(last_byte_last));
        let result = loop {
            for (iovec, part) in active_copy.parts.iter().zip([head, tail]) {
                iovec.base.store(part.as_ptr() as usize, Relaxed);
                iovec.len.store(part.len(), Relaxed);
            }
            active_copy
                .target
                .store(copy_target(self.node, sge.lkey), SeqCst);
            // Read the address first: if the key still works afterwards, the address was that MR's.
            let address = self.host.directory.address_of(sge);
            if !self.host.directory.allows(sge, domain, access) {
                break Err(AccessError::Protection);
            }
            let iovecs = active_copy.parts.as_ptr().cast();
            // SAFETY: each iovec covers its part of `bytes` or nothing.
            let written = unsafe {
                libc::pwritev(self.memory.as_raw_fd(), iovecs, 2, address as libc::off_t)
            };
            let was_cancelled = || {
                let lens = active_copy.parts.iter().map(|iovec| iovec.len.load(SeqCst));
                lens.sum::<usize>() < bytes.len()
            };
            match usize::try_from(written) {
                Ok(written) if written == bytes.len() => break Ok(()),
                Ok(_) if was_cancelled() => {}
                Ok(0) => break Err(AccessError::PeerExited),
                _ => break Err(AccessError::Protection),
            }
        };
        active_copy.target.store(0, SeqCst);
        result
    }

    /// Stops this peer from writing with a key that `node` has just deregistered.
    pub fn revoke(&self, node: u16, key: u32) {
        let active_copy = &self.host.directory.active_copy;
        // Clearing the lengths cancels a copy that has not begun. One that has begun finishes, so wait for it.
        for _ in 0..200 {
            if active_copy.target.load(SeqCst) != copy_target(node, key) {
                return;
            }
            // The tail goes first, or it could be written in the place of a cancelled head.
            for iovec in active_copy.parts.iter().rev() {
                iovec.len.store(0, SeqCst);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn copy_target(node: u16, key: u32) -> u64 {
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
