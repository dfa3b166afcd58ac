//! A server's rdma_cm listeners, which outlive the removal and return of a device.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::listen;
use crate::error::Result;
use crate::rdma::{CmEventKind, CmId, EventChannel, PortSpace};

pub struct CmListeners {
    events: Arc<EventChannel>,
    /// An id is missing while its device is.
    listeners: Vec<(SocketAddr, Option<CmId>)>,
    /// One id on each device that has been used, to receive its DEVICE_REMOVAL event. librdmacm keeps such a device
    /// open, which would block its removal for ever, so the server then releases it.
    watchers: Vec<CmId>,
    /// Watchers of removed devices that runs still use.
    removed: Vec<CmId>,
}

impl CmListeners {
    /// Listens on `port` of each address. If that is 0, it becomes the free one that was chosen.
    pub fn bind(addresses: &[SocketAddr], port: &mut u16) -> Result<Self> {
        let events = EventChannel::new()?;
        let mut listeners = Vec::new();
        for mut address in addresses.iter().copied() {
            address.set_port(*port);
            let id = listen(&events, PortSpace::Tcp, address)?;
            *port = id.local_address().map_or(*port, |bound| bound.port());
            address.set_port(*port);
            listeners.push((address, Some(id)));
        }
        Ok(Self {
            events,
            listeners,
            watchers: Vec::new(),
            removed: Vec::new(),
        })
    }

    /// Releases the device with this address if it is ever removed.
    pub fn watch_device_at(&mut self, address: SocketAddr) {
        let is_new = |new: &CmId| {
            !self
                .watchers
                .iter()
                .any(|watcher| watcher.device_key() == new.device_key())
        };
        self.watchers
            .extend(CmId::watching(&self.events, address).filter(is_new));
    }

    /// The next connection request and its private data, if one is waiting.
    pub fn next_request(&mut self) -> Result<Option<(CmId, Vec<u8>)>> {
        while let Some(event) = self.events.next_event()? {
            match event.kind {
                CmEventKind::ConnectRequest(id) => return Ok(Some((id, event.private_data))),
                CmEventKind::DeviceRemoved => {
                    let gone = self.watchers.extract_if(.., |it| it.key() == event.id);
                    self.removed.extend(gone);
                    for (_, id) in &mut self.listeners {
                        id.take_if(|id| id.key() == event.id);
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Releases the removed devices, and listens again on those that are back. Returns whether nothing is left to try again.
    pub fn recover(&mut self) -> bool {
        self.removed = std::mem::take(&mut self.removed)
            .into_iter()
            .filter_map(CmId::release_device)
            .collect();
        for (address, id) in self.listeners.iter_mut().filter(|(_, id)| id.is_none()) {
            *id = listen(&self.events, PortSpace::Tcp, *address).ok();
        }
        self.removed.is_empty() && self.listeners.iter().all(|(_, id)| id.is_some())
    }
}

impl AsFd for CmListeners {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
