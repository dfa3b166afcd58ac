//! GIDs, by which one emulated NIC addresses another.

use std::net::IpAddr;

use crate::sys::*;

/// The contents of a GID. The node number is also the LID.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gid {
    pub node: u16,
    /// The low 32 bits of the loopback address, which select a `DELAY_TO` entry; 0 without rdma_cm.
    pub ip_bits: u32,
}

impl Gid {
    pub fn new(node: u16, address: IpAddr) -> Self {
        Self {
            node,
            ip_bits: Self::ip_bits_of(address),
        }
    }

    pub fn ip_bits_of(address: IpAddr) -> u32 {
        match address.to_canonical() {
            IpAddr::V4(address) => address.to_bits(),
            IpAddr::V6(address) => address.to_bits() as u32,
        }
    }

    pub fn to_bytes(self) -> [u8; 16] {
        ((0xfe80 << 112) | (u128::from(self.node) << 32) | u128::from(self.ip_bits)).to_be_bytes()
    }

    pub fn to_c(self) -> ibv_gid {
        ibv_gid {
            raw: self.to_bytes(),
        }
    }

    pub fn from_c(gid: &ibv_gid) -> Self {
        // SAFETY: both members of the union are plain bytes.
        let bits = u128::from_be_bytes(unsafe { gid.raw });
        Self {
            node: (bits >> 32) as u16,
            ip_bits: bits as u32,
        }
    }

    pub fn from_ah_attr(attr: &ibv_ah_attr) -> Self {
        if attr.is_global == 0 {
            Self {
                node: attr.dlid,
                ip_bits: 0,
            }
        } else {
            Self::from_c(&attr.grh.dgid)
        }
    }

    pub fn to_ah_attr(self) -> ibv_ah_attr {
        let grh = ibv_global_route {
            dgid: self.to_c(),
            hop_limit: 64,
            ..Default::default()
        };
        ibv_ah_attr {
            grh,
            dlid: self.node,
            is_global: 1,
            port_num: 1,
            ..Default::default()
        }
    }
}
