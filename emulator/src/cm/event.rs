//! Event channels and events.

use std::cell::Cell;
use std::ffi::c_int;

use super::id::{self, Id};
use crate::c_struct::CStruct;
use crate::errno::{Result, or_minus_one, or_null, require};
use crate::events::{self, Events};
use crate::handle::Handle;
use crate::nic::{self, Nic};
use crate::settings::SETTINGS;
use crate::sys::*;

pub type CmChannel = Handle<EventChannel>;
pub type Event = Handle<CmEvent>;

#[repr(C)]
pub struct EventChannel {
    raw: rdma_event_channel,
    pub events: Events<Event>,
    /// A reference count: the channel's ids, threads in `rdma_get_cm_event`, and the program.
    users: Cell<u32>,
}

#[repr(C)]
pub struct CmEvent {
    pub raw: CStruct<rdma_cm_event>,
    pub id: Id,
    /// The id that cannot be destroyed until this is acknowledged: for a request, the listener.
    pub owner: Id,
    private_data: [u8; 256],
    private_data_len: u8,
}

impl CmChannel {
    pub fn create(nic: &mut Nic) -> Result<Self> {
        require(SETTINGS.has_cm, libc::ENOENT)?;
        let events = Events::new()?;
        let channel = Self::new(EventChannel {
            raw: rdma_event_channel { fd: events.fd() },
            events,
            users: Cell::new(0),
        });
        nic.cm.channels.insert(channel.as_c());
        Ok(channel)
    }

    pub fn hold(self) -> Self {
        self.users.update(|n| n + 1);
        self
    }

    /// # Safety
    /// The caller gives up a count that it took with [`Self::hold`], and does not use this handle again.
    pub unsafe fn release(self, nic: &mut Nic) {
        self.users.update(|n| n - 1);
        if self.users.get() == 0 {
            nic.cm.channels.remove(&self.as_c());
            // SAFETY: the reference count is zero.
            unsafe { self.free() };
        }
    }

    pub fn next_event(self) -> Result<Event> {
        events::wait(self.raw.fd, |_| {
            let event = self.events.pop()?;
            event.owner.unacknowledged.update(|n| n + 1);
            Some(event)
        })
    }
}

impl CmEvent {
    pub fn new(id: Id, kind: rdma_cm_event_type, status: c_int) -> Self {
        let raw = rdma_cm_event {
            id: id.as_c(),
            event: kind,
            status,
            ..Default::default()
        };
        Self {
            raw: CStruct::new(raw),
            id,
            owner: id,
            private_data: [0; 256],
            private_data_len: 0,
        }
    }

    /// Attaches private data, padded with zeros to `reported_len`.
    pub fn with_private_data(mut self, data: &[u8], reported_len: u8) -> Self {
        self.private_data[..data.len()].copy_from_slice(data);
        self.private_data_len = reported_len;
        self
    }

    /// Moves the event to its final address and queues it on its owner's channel.
    pub fn raise(self) {
        let event = Event::new(self);
        if event.private_data_len > 0 {
            // `param.ud` has these two fields at the same offsets as `param.conn`.
            event
                .raw
                .set_private_data(event.private_data.as_ptr().cast());
            event.raw.set_private_data_len(event.private_data_len);
        }
        event.enqueue();
    }
}

impl Event {
    pub fn enqueue(self) {
        self.owner.channel.get().events.push(self);
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> Option<CmChannel> {
    or_null(nic::set_up("rdma_create_event_channel", |nic| {
        let channel = CmChannel::create(nic)?.hold();
        nic.live_objects.add("event channel");
        Ok(channel)
    }))
}

/// # Safety
/// `channel` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_event_channel(channel: CmChannel) {
    nic::with(|nic| {
        nic.live_objects.remove("event channel");
        // SAFETY: the program gives up the count taken by `rdma_create_event_channel`.
        unsafe { channel.release(nic) };
    });
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_cm_event(channel: CmChannel, into: &mut *mut rdma_cm_event) -> c_int {
    // rping destroys its channel while another thread is about to call this again. On hardware, teardown is slow enough
    // that the thread is already blocked in the kernel and stays there, so block for ever here too.
    let exists = nic::with(|nic| {
        let exists = nic.cm.channels.contains(&channel.as_c());
        if exists {
            channel.hold();
        }
        exists
    });
    if !exists {
        loop {
            std::thread::park();
        }
    }
    let event = channel.next_event();
    // SAFETY: the count was taken above.
    nic::with(|nic| unsafe { channel.release(nic) });
    or_minus_one(event.map(|event| *into = event.as_c()))
}

/// # Safety
/// `event` is not used afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_ack_cm_event(event: Option<Event>) -> c_int {
    let Some(event) = event else {
        return or_minus_one(Err(libc::EINVAL));
    };
    nic::with(|_| event.owner.unacknowledged.update(|n| n - 1));
    // SAFETY: the event has left its channel, and the caller gives it up.
    unsafe { event.free() };
    0
}

/// Acknowledges the event that a synchronous id keeps from its last operation.
pub fn acknowledge_kept(id: Id) {
    let kept = id.raw.event();
    id.raw.set_event(std::ptr::null_mut());
    // SAFETY: only this library sets the field, which held the only pointer to the event.
    unsafe {
        if let Some(event) = Event::from_c(kept) {
            rdma_ack_cm_event(Some(event));
        }
    }
}

/// Ends an operation. On a synchronous id, waits for its event and returns that event's status.
pub fn finish(id: Id) -> Result {
    if !id.synchronous.get() {
        return Ok(());
    }
    acknowledge_kept(id);
    let event = id.channel.get().next_event()?;
    id.raw.set_event(event.as_c());
    match (event.raw.event(), event.raw.status()) {
        (_, 0) => Ok(()),
        (RDMA_CM_EVENT_REJECTED, _) | (_, 1..) => Err(libc::ECONNREFUSED),
        (_, status) => Err(-status),
    }
}

/// Drops the events of an id that is being destroyed, and the ids of connection requests that were never reported.
pub fn discard(nic: &mut Nic, id: Id) {
    for event in id.channel.get().events.withdraw(|event| event.owner == id) {
        if event.id != id {
            // SAFETY: this event was the only way for the program to learn of the request's id.
            unsafe { id::destroy(nic, event.id) };
        }
        // SAFETY: the event has left its channel, and the program never saw it.
        unsafe { event.free() };
    }
}
