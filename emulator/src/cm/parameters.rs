//! Connection parameters: from the program's `rdma_conn_param` into a message, and from a message into an event.

use std::ffi::c_int;

use super::event::CmEvent;
use super::id::Id;
use crate::errno::{Result, require};
use crate::fabric::message::*;
use crate::profile::MAX_RD_ATOMIC;
use crate::settings::SETTINGS;
use crate::sys::*;

/// How much private data a message of this kind holds.
fn max_private_data(kind: u32, qp_type: u32) -> u8 {
    match (kind, qp_type == IBV_QPT_UD) {
        _ if SETTINGS.profile.is_iwarp() => 255,
        (REQUEST, false) => 56,
        (REPLY, false) => 196,
        (_, false) => 148,
        (REQUEST, true) => 180,
        (_, true) => 136,
    }
}

/// Builds a message from the program's parameters, which are checked against the device's limits.
pub fn build_message(id: Id, kind: u32, param: &rdma_conn_param) -> Result<Message> {
    let mut message = Message::new(kind, 0);
    require(
        param.private_data_len <= max_private_data(kind, id.raw.qp_type()),
        libc::EINVAL,
    )?;
    if !param.private_data.is_null() {
        message.private_len = param.private_data_len;
        // SAFETY: the program says that the private data is this long.
        let data = unsafe {
            std::slice::from_raw_parts(param.private_data.cast(), param.private_data_len.into())
        };
        message.private[..data.len()].copy_from_slice(data);
    }
    // 255 (`RDMA_MAX_RESP_RES`, `RDMA_MAX_INIT_DEPTH`) asks for the device's maximum.
    let reads = |count| match count {
        u8::MAX => Ok(MAX_RD_ATOMIC),
        _ => require(count <= MAX_RD_ATOMIC, libc::EINVAL).map(|()| count),
    };
    message.responder_resources = reads(param.responder_resources)?;
    message.initiator_depth = reads(param.initiator_depth)?;
    message.retry_count = param.retry_count.min(7);
    message.rnr_retry_count = param.rnr_retry_count.min(7);
    message.port_space = id.raw.ps();
    message.qp_type = id.raw.qp_type();
    message.qp_num = id.qp.get().map_or(param.qp_num, |qp| qp.raw.qp_num());
    Ok(message)
}

pub fn defaults(responder_resources: u8, initiator_depth: u8) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources,
        initiator_depth,
        retry_count: 7,
        rnr_retry_count: 7,
        ..Default::default()
    }
}

/// Builds the event for a message. Initiator depth and responder resources are swapped to the receiver's view.
pub fn event_for(id: Id, kind: rdma_cm_event_type, status: c_int, message: &Message) -> CmEvent {
    let mut event = CmEvent::new(id, kind, status);
    if id.raw.qp_type() != IBV_QPT_UD {
        event.raw.get_mut().param.conn = rdma_conn_param {
            responder_resources: message.initiator_depth,
            initiator_depth: message.responder_resources,
            retry_count: message.retry_count,
            rnr_retry_count: message.rnr_retry_count,
            qp_num: message.qp_num,
            ..Default::default()
        };
    }
    let padded = max_private_data(message.kind, id.raw.qp_type());
    let reported_len = if SETTINGS.profile.is_iwarp() {
        message.private_len
    } else {
        padded
    };
    event.with_private_data(&message.private[..message.private_len.into()], reported_len)
}
