//! Address vectors, by which one emulated NIC addresses another, and the GIDs of rdma_cm's addresses.

use std::net::{IpAddr, Ipv6Addr};

use super::port::{GidEntry, Port};
use crate::errno::{Result, require};
use crate::profile::Network;
use crate::settings::SETTINGS;
use crate::sys::*;

pub fn gid_from_c(gid: &ibv_gid) -> Ipv6Addr {
    // SAFETY: both members of the union are plain bytes.
    unsafe { gid.raw }.into()
}

pub fn gid_to_c(gid: Ipv6Addr) -> ibv_gid {
    ibv_gid { raw: gid.octets() }
}

/// The GID of one of rdma_cm's addresses. Every process has every loopback address, so these are in no GID table.
#[derive(Clone, Copy, Default)]
pub struct CmGid {
    pub node: u16,
    /// The low 32 bits of the loopback address, which select a `DELAY_TO` entry.
    pub ip_bits: u32,
}

impl CmGid {
    const PREFIX: u128 = 0xfe80 << 112;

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

    pub fn to_gid(self) -> Ipv6Addr {
        (Self::PREFIX | (u128::from(self.node) << 32) | u128::from(self.ip_bits)).into()
    }

    pub fn from_gid(gid: Ipv6Addr) -> Option<Self> {
        let parsed = Self {
            node: (gid.to_bits() >> 32) as u16,
            ip_bits: gid.to_bits() as u32,
        };
        (parsed.node != 0 && parsed.to_gid() == gid).then_some(parsed)
    }

    pub fn to_c(self) -> ibv_gid {
        gid_to_c(self.to_gid())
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

/// The fields of a global route header.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grh {
    pub sgid: Ipv6Addr,
    pub dgid: Ipv6Addr,
    pub gid_type: ibv_gid_type,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

/// An `ibv_ah_attr` that has been checked and resolved.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressVector {
    /// The node that the DLID, or on RoCE the DGID, leads to. No process is node 0.
    pub node: u16,
    pub sl: u8,
    pub grh: Option<Grh>,
}

impl AddressVector {
    /// Makes the checks that the kernel makes for an address handle or a QP's path.
    pub fn resolve(gid_table: &[Option<GidEntry>], port: Port, attr: &ibv_ah_attr) -> Result<Self> {
        let is_global = attr.is_global != 0;
        require(
            attr.port_num == 1 && (is_global || !port.needs_grh()),
            libc::EINVAL,
        )?;
        let mut av = Self {
            node: attr.dlid,
            sl: attr.sl & 0xf,
            grh: None,
        };
        if !is_global {
            return Ok(av);
        }
        let dgid = gid_from_c(&attr.grh.dgid);
        let mut grh = Grh {
            sgid: Ipv6Addr::UNSPECIFIED,
            dgid,
            gid_type: IBV_GID_TYPE_IB,
            flow_label: attr.grh.flow_label & 0xf_ffff,
            traffic_class: attr.grh.traffic_class,
            hop_limit: attr.grh.hop_limit,
        };
        if let Some(cm_gid) = CmGid::from_gid(dgid) {
            av.node = cm_gid.node;
        } else {
            let source = gid_table.get(usize::from(attr.grh.sgid_index));
            let source = source.ok_or(libc::EINVAL)?.ok_or(libc::ENODATA)?;
            (grh.sgid, grh.gid_type) = (source.gid, source.gid_type);
            if SETTINGS.profile.network == Network::Roce {
                av.node = resolve_neighbour(source, dgid)?;
            }
        }
        av.grh = Some(grh);
        Ok(av)
    }

    /// The destination, if it is one of rdma_cm's addresses.
    pub fn cm_gid(&self) -> Option<CmGid> {
        CmGid::from_gid(self.grh?.dgid)
    }
}

/// Stands for the kernel's lookup of a RoCE destination's MAC address.
fn resolve_neighbour(source: GidEntry, dgid: Ipv6Addr) -> Result<u16> {
    let node = Port::node_with_roce_gid(dgid);
    // RoCE v1 takes the MAC address out of a link-local GID, so nothing can fail.
    if source.gid_type == IBV_GID_TYPE_ROCE_V1 && dgid.is_unicast_link_local() {
        return Ok(node.unwrap_or(0));
    }
    let is_ipv4 = |gid: Ipv6Addr| gid.to_ipv4_mapped().is_some();
    require(is_ipv4(source.gid) == is_ipv4(dgid), libc::EINVAL)?;
    node.ok_or(libc::ETIMEDOUT)
}
