//! A copy of an rdma_cm event, which outlives its acknowledgement.

use std::sync::Arc;

use super::failure::is_near_open_file_limit;
use super::{CmId, EventChannel, IdKey};
use crate::sys;

// The InfiniBand CM's REJ reasons, which are the status of a `Rejected` event.
const REJ_TIMEOUT: i32 = 4;
const REJ_INVALID_SERVICE_ID: i32 = 8;
const REJ_STALE_CONN: i32 = 10;
const REJ_INVALID_GID: i32 = 12;
const REJ_CONSUMER_DEFINED: i32 = 28;
// The statuses of a SIDR reply, which are the status of an `Unreachable` event on UD.
const SIDR_UNSUPPORTED: i32 = 1;
const SIDR_REJECT: i32 = 2;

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
    /// The kernel resolved the address, to a device that this process cannot open.
    DeviceNotOpened,
    RouteResolved,
    RouteError,
    /// A new id on the listener's channel. Dropping it rejects the request.
    ConnectRequest(CmId),
    /// On UD this carries the peer's address, from the SIDR reply.
    Established(Option<DatagramPeer>),
    ConnectError,
    Unreachable,
    Rejected,
    Disconnected,
    DeviceRemoved,
    /// A bond failed over, and took another hardware address.
    AddressChanged,
    /// An event that needs no response, such as the end of the time-wait state.
    Other,
}

pub struct CmEvent {
    /// The id that the event is for. For a connection request it is the listener.
    pub id: IdKey,
    pub kind: CmEventKind,
    /// A negative errno, or the transport's own reason for a rejection.
    pub status: i32,
    /// The peer's private data, which InfiniBand and RoCE pad with zeros.
    pub private_data: Vec<u8>,
}

/// librdmacm does work of its own as it reads an event, such as opening the device or moving the QP to RTS. If that fails it
/// sets the status to -1, which would read as EPERM, and leaves the cause in errno.
fn library_errno(event: &sys::rdma_cm_event, errno: i32) -> Option<i32> {
    if event.status != -1 || errno == 0 {
        return None;
    }
    // Any failure to open the device is ENODEV, even at the open-file limit.
    let is_out_of_files = errno == libc::ENODEV && is_near_open_file_limit();
    Some(if is_out_of_files { libc::EMFILE } else { errno })
}

impl CmEvent {
    /// `errno` is what reading the event left, having been 0 before.
    ///
    /// # Safety
    /// `event` came from `channel`, is not yet acknowledged, and is copied only once.
    pub(super) unsafe fn copy(
        event: &sys::rdma_cm_event,
        errno: i32,
        channel: &Arc<EventChannel>,
    ) -> Self {
        let library_errno = library_errno(event, errno);
        // SAFETY: an unacknowledged event keeps its id and its private data. Both forms of `param`
        // start with the private data, and the datagram form is filled for UD ids.
        unsafe {
            let data = event.param.conn;
            let ud = event.param.ud;
            let is_request = event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST;
            let kind = match event.event {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => CmEventKind::AddressResolved,
                sys::RDMA_CM_EVENT_ADDR_ERROR if library_errno == Some(libc::ENODEV) => {
                    CmEventKind::DeviceNotOpened
                }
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
                sys::RDMA_CM_EVENT_ADDR_CHANGE => CmEventKind::AddressChanged,
                _ => CmEventKind::Other,
            };
            let private_data = if data.private_data.is_null() {
                Vec::new()
            } else {
                let length = data.private_data_len.into();
                std::slice::from_raw_parts(data.private_data.cast(), length).to_vec()
            };
            let raw_id = if is_request {
                event.listen_id
            } else {
                event.id
            };
            let id = IdKey(raw_id.addr());
            Self {
                id,
                kind,
                status: library_errno.map_or(event.status, |errno| -errno),
                private_data,
            }
        }
    }

    /// Whether this rejection came from the other host's kernel, because nothing listens on the port.
    pub fn means_no_listener(&self) -> bool {
        matches!(self.kind, CmEventKind::Rejected)
            && (self.status == REJ_INVALID_SERVICE_ID
                || (self.status == -libc::ECONNREFUSED && self.private_data.is_empty()))
    }

    /// Whether this is the reply to a UD lookup of a port on which nothing listens.
    pub fn means_no_ud_listener(&self) -> bool {
        matches!(self.kind, CmEventKind::Unreachable) && self.status == SIDR_UNSUPPORTED
    }

    /// Whether the other end rejected the request or closed the connection. Unless the private data says why, this may
    /// also be its kernel, which gives the same reason whenever it cannot pass a request to a listener.
    pub fn is_plain_rejection(&self) -> bool {
        matches!(self.kind, CmEventKind::Rejected)
            && [REJ_CONSUMER_DEFINED, -libc::ECONNRESET].contains(&self.status)
    }

    /// Whether the other host's kernel has no GID, or no route back, for the request's addresses.
    pub fn means_invalid_gid(&self) -> bool {
        matches!(self.kind, CmEventKind::Rejected) && self.status == REJ_INVALID_GID
    }

    /// The status in words.
    pub fn cause(&self) -> String {
        match (self.status, &self.kind) {
            (status, _) if status < 0 => std::io::Error::from_raw_os_error(-status).to_string(),
            (REJ_TIMEOUT, CmEventKind::Rejected) => "timed out".to_owned(),
            (REJ_INVALID_SERVICE_ID, CmEventKind::Rejected)
            | (SIDR_UNSUPPORTED, CmEventKind::Unreachable) => "nobody is listening".to_owned(),
            (REJ_STALE_CONN, CmEventKind::Rejected) => {
                "the other end still has a stale connection to this QP".to_owned()
            }
            (REJ_INVALID_GID, CmEventKind::Rejected) => {
                "its kernel rejected the request's GID".to_owned()
            }
            (REJ_CONSUMER_DEFINED, CmEventKind::Rejected)
            | (SIDR_REJECT, CmEventKind::Unreachable) => "rejected by the other end".to_owned(),
            (status, _) => format!("rdma_cm status {status}"),
        }
    }
}
