//! Event channels and events.

use std::ffi::c_int;

use super::id::{self, Id};
use crate::errno::{Result, or_minus_one, or_null};
use crate::events::{self, Events};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::sys::*;

pub type Channel = Handle<EventChannel>;
pub type Event = Handle<CmEvent>;

#[repr(C)]
pub struct EventChannel {
    raw: rdma_event_channel,
    pub events: Events<Event>,
    /// Its ids, its readers and the program. It is freed when the last lets go.
    users: u32,
}

#[repr(C)]
pub struct CmEvent {
    pub raw: rdma_cm_event,
    pub id: Id,
    /// The id that cannot be destroyed until this is acknowledged: for a request, the listener.
    pub owner: Id,
    private: [u8; 256],
}

impl Channel {
    pub fn create(nic: &mut Nic) -> Result<Self> {
        let events = Events::new()?;
        let channel = Self::new(EventChannel {
            raw: rdma_event_channel { fd: events.fd() },
            events,
            users: 0,
        });
        nic.cm.channels.insert(channel.as_c());
        Ok(channel)
    }

    pub fn hold(mut self) -> Self {
        self.users += 1;
        self
    }

    pub fn release(mut self, nic: &mut Nic) {
        self.users -= 1;
        if self.users == 0 {
            nic.cm.channels.remove(&self.as_c());
            // SAFETY: nobody holds it.
            unsafe { self.free() };
        }
    }

    pub fn next_event(mut self) -> Result<Event> {
        events::wait(self.raw.fd, |_| {
            let mut event = self.events.pop()?;
            event.owner.unacknowledged += 1;
            Some(event)
        })
    }
}

impl Event {
    pub fn create(id: Id, kind: rdma_cm_event_type, status: c_int) -> Self {
        let raw = rdma_cm_event {
            id: id.as_c(),
            event: kind,
            status,
            ..Default::default()
        };
        Self::new(CmEvent {
            raw,
            id,
            owner: id,
            private: [0; 256],
        })
    }

    /// Attaches private data, padded with zeros to `reported_len`. It lies in the same place for UD.
    pub fn with_private_data(mut self, data: &[u8], reported_len: u8) -> Self {
        self.private[..data.len()].copy_from_slice(data);
        if reported_len > 0 {
            self.raw.param.conn.private_data = self.private.as_ptr().cast();
            self.raw.param.conn.private_data_len = reported_len;
        }
        self
    }

    pub fn raise(self) {
        let mut channel = self.owner.channel;
        channel.events.push(self);
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> Option<Channel> {
    or_null(nic::set_up("rdma_create_event_channel", |nic| {
        let channel = Channel::create(nic)?.hold();
        nic.census.add("event channel");
        Ok(channel)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Channel) {
    nic::with(|nic| {
        nic.census.remove("event channel");
        channel.release(nic);
    });
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_cm_event(channel: Channel, into: &mut *mut rdma_cm_event) -> c_int {
    // rping destroys its channel while a thread is on its way back here. Teardown on hardware takes so long that the
    // thread is asleep in the kernel by then, and stays so.
    while nic::with(|nic| {
        nic.cm
            .channels
            .contains(&channel.as_c())
            .then(|| channel.hold())
    })
    .is_none()
    {
        std::thread::park();
    }
    let event = channel.next_event();
    nic::with(|nic| channel.release(nic));
    or_minus_one(event.map(|event| *into = event.as_c()))
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_ack_cm_event(event: Option<Event>) -> c_int {
    or_minus_one(event.ok_or(libc::EINVAL).map(|mut event| {
        nic::with(|_| event.owner.unacknowledged -= 1);
        // SAFETY: the program gives it up.
        unsafe { event.free() };
    }))
}

/// Acknowledges the event that a synchronous id keeps from its last operation.
pub fn acknowledge_kept(mut id: Id) {
    // SAFETY: only this library sets the field.
    if let Some(event) = unsafe { Event::from_c(std::mem::take(&mut id.raw.event)) } {
        rdma_ack_cm_event(Some(event));
    }
}

/// Ends an operation: a synchronous id waits for its event.
pub fn finish(mut id: Id) -> Result {
    if !id.synchronous {
        return Ok(());
    }
    acknowledge_kept(id);
    let event = id.channel.next_event()?;
    id.raw.event = event.as_c();
    match (event.raw.event, event.raw.status) {
        (_, 0) => Ok(()),
        (RDMA_CM_EVENT_REJECTED, _) | (_, 1..) => Err(libc::ECONNREFUSED),
        (_, status) => Err(-status),
    }
}

/// Drops the events of an id that is being destroyed, and the ids of requests that nobody has seen.
pub fn discard(nic: &mut Nic, mut id: Id) {
    let doomed = id;
    for event in id.channel.events.withdraw(|event| event.owner == doomed) {
        if event.id != doomed {
            id::destroy(nic, event.id);
        }
        // SAFETY: the program never saw it.
        unsafe { event.free() };
    }
}
