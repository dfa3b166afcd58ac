//! Completion channels.

use std::ffi::{c_int, c_void};

use super::cq::Cq;
use crate::c_struct::CStruct;
use crate::errno::{or_code, or_minus_one, or_null, require};
use crate::events::{self, Events};
use crate::handle::Handle;
use crate::sys::*;
use crate::{nic, report};

pub type CompChannel = Handle<CompletionChannel>;

#[repr(C)]
pub struct CompletionChannel {
    pub raw: CStruct<ibv_comp_channel>,
    pub events: Events<Cq>,
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> Option<CompChannel> {
    or_null(nic::set_up("ibv_create_comp_channel", |nic| {
        let events = Events::new()?;
        nic.live_objects.add("completion channel");
        Ok(CompChannel::new(CompletionChannel {
            raw: CStruct::new(ibv_comp_channel {
                context,
                fd: events.fd(),
                refcnt: 0,
            }),
            events,
        }))
    }))
}

/// # Safety
/// `channel` is not used again once it has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: CompChannel) -> c_int {
    or_code(nic::with(|nic| {
        require(channel.raw.refcnt() == 0, libc::EBUSY)?;
        nic.live_objects.remove("completion channel");
        // SAFETY: no CQ uses it, and the caller does not use it again.
        unsafe { channel.free() };
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: CompChannel,
    cq: &mut *mut ibv_cq,
    context: &mut *mut c_void,
) -> c_int {
    or_minus_one(events::wait(channel.raw.fd(), |_| {
        let source = channel.events.pop()?;
        source.unacknowledged.update(|n| n + 1);
        *cq = source.as_c();
        *context = source.raw.cq_context();
        Some(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: Cq, count: u32) {
    nic::with(|_| {
        let left = cq.unacknowledged.get().checked_sub(count);
        cq.unacknowledged.set(
            left.unwrap_or_else(|| {
                report::abort("more completion events acknowledged than were got")
            }),
        );
    });
}
