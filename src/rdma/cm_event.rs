//! A copy of an rdma_cm event, which outlives its acknowledgement.

use std::sync::Arc;

use super::{CmId, EventChannel, IdKey};
use crate::sys;

/// Where to send datagrams.
#[derive(Clone, Copy)]
pub struct DatagramPeer {
    pub(super) path: sys::ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

pub enum CmEventKind {
    AddressResolved,
    AddressError,
    RouteResolved,
    RouteError,
    /// A new id on the listener's channel. Dropping it rejects the request.
    ConnectRequest(CmId),
    /// On UD, with the answer to the lookup.
    Established(Option<DatagramPeer>),
    ConnectError,
    Unreachable,
    Rejected,
    Disconnected,
    DeviceRemoved,
    /// The end of the time-wait state, a changed address and the like, which need no answer.
    Other,
}

pub struct CmEvent {
    /// For a request, the listener.
    pub id: IdKey,
    pub kind: CmEventKind,
    /// A negative errno, or the transport's own reason for a rejection.
    pub status: i32,
    /// InfiniBand and RoCE pad it with zeros.
    pub private_data: Vec<u8>,
}

impl CmEvent {
    /// # Safety
    /// `event` came from `channel`, is not yet acknowledged, and is copied only once.
    pub(super) unsafe fn copy(event: &sys::rdma_cm_event, channel: &Arc<EventChannel>) -> Self {
        // SAFETY: an unacknowledged event keeps its id and its private data. Both forms of `param`
        // start with the private data, and the datagram form is filled for UD ids.
        unsafe {
            let (data, ud) = (event.param.conn, event.param.ud);
            let is_request = event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST;
            let kind = match event.event {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => CmEventKind::AddressResolved,
                sys::RDMA_CM_EVENT_ADDR_ERROR => CmEventKind::AddressError,
                sys::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEventKind::RouteResolved,
                sys::RDMA_CM_EVENT_ROUTE_ERROR => CmEventKind::RouteError,
                sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                    CmEventKind::ConnectRequest(CmId::adopt(event.id, channel))
                }
                sys::RDMA_CM_EVENT_ESTABLISHED => CmEventKind::Established(
                    ((*event.id).qp_type == sys::IBV_QPT_UD).then_some(DatagramPeer {
                        path: ud.ah_attr,
                        qp_num: ud.qp_num,
                        qkey: ud.qkey,
                    }),
                ),
                sys::RDMA_CM_EVENT_CONNECT_ERROR => CmEventKind::ConnectError,
                sys::RDMA_CM_EVENT_UNREACHABLE => CmEventKind::Unreachable,
                sys::RDMA_CM_EVENT_REJECTED => CmEventKind::Rejected,
                sys::RDMA_CM_EVENT_DISCONNECTED => CmEventKind::Disconnected,
                sys::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEventKind::DeviceRemoved,
                _ => CmEventKind::Other,
            };
            let private_data = match data.private_data.is_null() {
                true => Vec::new(),
                false => std::slice::from_raw_parts(
                    data.private_data.cast(),
                    data.private_data_len.into(),
                )
                .to_vec(),
            };
            let id = IdKey(
                if is_request {
                    event.listen_id
                } else {
                    event.id
                }
                .addr(),
            );
            Self {
                id,
                kind,
                status: event.status,
                private_data,
            }
        }
    }

    /// Whether this rejection came from the other host's kernel, because nothing listens on the port.
    pub fn means_no_listener(&self) -> bool {
        const INVALID_SERVICE_ID: i32 = 8;
        matches!(self.kind, CmEventKind::Rejected)
            && (self.status == INVALID_SERVICE_ID
                || (self.status == -libc::ECONNREFUSED && self.private_data.is_empty()))
    }

    /// The status in words.
    pub fn cause(&self) -> String {
        match (self.status, &self.kind) {
            (status, _) if status < 0 => std::io::Error::from_raw_os_error(-status).to_string(),
            (4, CmEventKind::Rejected) => "timed out".to_owned(),
            (8, CmEventKind::Rejected) | (1, CmEventKind::Unreachable) => {
                "nobody is listening".to_owned()
            }
            (10, CmEventKind::Rejected) => "a stale connection is in the way".to_owned(),
            (28, CmEventKind::Rejected) | (2, CmEventKind::Unreachable) => {
                "rejected by the other end".to_owned()
            }
            (status, _) => format!("rdma_cm status {status}"),
        }
    }
}
