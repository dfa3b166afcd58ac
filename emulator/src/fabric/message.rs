//! The messages that processes exchange over their sockets.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// The first message in each direction. It carries descriptors of the sender's memory file and `/proc/self/mem`.
pub const HELLO: u32 = 1;
/// The armed CQ at offset `to` of the memory file has a new CQE.
pub const WAKE: u32 = 2;
/// The QP numbered `to` has been put into the error state.
pub const QP_ERROR: u32 = 3;
// For rdma_cm, `to` and `from` are the serial numbers of ids.
pub const REQUEST: u32 = 4;
pub const REPLY: u32 = 5;
pub const READY: u32 = 6;
pub const REJECT: u32 = 7;
pub const DISCONNECT: u32 = 8;

/// One message. It has no padding, because its bytes are sent directly.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Message {
    pub to: u64,
    pub from: u64,
    pub kind: u32,
    pub status: i32,
    pub port_space: u32,
    pub qp_type: u32,
    pub qp_num: u32,
    pub source: Address,
    pub destination: Address,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub private_len: u8,
    pub private: [u8; 255],
}

const _: () = assert!(size_of::<Message>() == 16 + 20 + 40 + 5 + 255);

impl Message {
    pub fn new(kind: u32, to: u64) -> Self {
        // SAFETY: every field is an integer.
        Self {
            kind,
            to,
            ..unsafe { std::mem::zeroed() }
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Address {
    octets: [u8; 16],
    port: u32,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self {
            octets: ip.octets(),
            port: address.port().into(),
        }
    }
}

impl From<Address> for SocketAddr {
    fn from(address: Address) -> Self {
        Self::new(
            Ipv6Addr::from(address.octets).to_canonical(),
            address.port as u16,
        )
    }
}
