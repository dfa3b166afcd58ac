//! A process's port as its peers see it: its LID, its GIDs, and which packets reach it.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::address::AddressVector;
use crate::profile::Network;
use crate::settings::SETTINGS;
use crate::sys::*;

const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;
/// The EUI-64 of the MAC address 02:45:4d:00:00:00. The node number fills the last two bytes.
const INTERFACE_ID: u128 = 0x0045_4dff_fe00_0000;
const GUID: u64 = 0x02 << 56;

/// An address of a RoCE port's network interface. Each has a GID for each version of RoCE.
#[derive(Clone, Copy, PartialEq)]
pub enum IpKind {
    LinkLocal,
    Ipv4,
    Ipv6,
}

impl IpKind {
    const ALL: [Self; 3] = [Self::LinkLocal, Self::Ipv4, Self::Ipv6];
}

#[derive(Clone, Copy)]
pub struct GidEntry {
    pub gid: Ipv6Addr,
    pub gid_type: ibv_gid_type,
}

#[derive(Clone, Copy)]
pub struct Port {
    pub node: u16,
    pub subnet: u8,
    /// As an `ibv_mtu`.
    pub mtu: u8,
    is_infiniband: bool,
    grh_required: bool,
    has_roce_v1: bool,
    /// A bit for each [`IpKind`] that the interface has.
    ip_kinds: u8,
}

impl Port {
    pub fn own(node: u16) -> Self {
        let profile = &SETTINGS.profile;
        let ip_kinds = SETTINGS.gid_addresses.iter().flatten();
        Self {
            node,
            subnet: SETTINGS.subnet,
            mtu: profile.mtu() as u8,
            is_infiniband: profile.network == Network::InfiniBand,
            grh_required: SETTINGS.grh_required,
            has_roce_v1: profile.roce_v1,
            ip_kinds: ip_kinds.fold(0, |bits, kind| bits | (1 << *kind as u8)),
        }
    }

    pub fn to_bits(self) -> u64 {
        let [high, low] = self.node.to_be_bytes();
        u64::from_be_bytes([
            high,
            low,
            self.subnet,
            self.mtu,
            self.is_infiniband.into(),
            self.grh_required.into(),
            self.has_roce_v1.into(),
            self.ip_kinds,
        ])
    }

    pub fn from_bits(bits: u64) -> Self {
        let [high, low, subnet, mtu, infiniband, grh, roce_v1, ip_kinds] = bits.to_be_bytes();
        Self {
            node: u16::from_be_bytes([high, low]),
            subnet,
            mtu,
            is_infiniband: infiniband != 0,
            grh_required: grh != 0,
            has_roce_v1: roce_v1 != 0,
            ip_kinds,
        }
    }

    pub fn lid(self) -> u16 {
        if self.is_infiniband { self.node } else { 0 }
    }

    pub fn guid(self) -> u64 {
        GUID | u64::from(self.node)
    }

    pub fn mtu_bytes(self) -> u32 {
        128 << self.mtu
    }

    pub fn needs_grh(self) -> bool {
        self.grh_required || !self.is_infiniband
    }

    fn subnet_prefix(self) -> u128 {
        match self.subnet {
            0 => LINK_LOCAL_PREFIX,
            subnet => (0xfec0 << 112) | (u128::from(subnet) << 64),
        }
    }

    fn infiniband_gid(self) -> Ipv6Addr {
        (self.subnet_prefix() | u128::from(self.guid())).into()
    }

    fn roce_gid(self, kind: IpKind) -> Ipv6Addr {
        let [high, low] = self.node.to_be_bytes();
        match kind {
            IpKind::LinkLocal => (LINK_LOCAL_PREFIX | INTERFACE_ID | u128::from(self.node)).into(),
            IpKind::Ipv4 => Ipv4Addr::new(10, self.subnet, high, low).to_ipv6_mapped(),
            IpKind::Ipv6 => Ipv6Addr::new(0xfd00, 0, 0, self.subnet.into(), 0, 0, 0, self.node),
        }
    }

    /// The node that would have this RoCE GID, whether or not a process has that number.
    pub fn node_with_roce_gid(gid: Ipv6Addr) -> Option<u16> {
        let octets = gid.octets();
        let is_ipv4 = gid.to_ipv4_mapped().is_some();
        let port = Self {
            node: gid.segments()[7],
            subnet: octets[if is_ipv4 { 13 } else { 7 }],
            ..Self::from_bits(0)
        };
        let mut gids = IpKind::ALL.into_iter().map(|kind| port.roce_gid(kind));
        gids.any(|own| own == gid).then_some(port.node)
    }

    /// This process's GID table, in which `None` is an empty entry.
    pub fn own_gid_table(self) -> Vec<Option<GidEntry>> {
        let entry = |gid, gid_type| Some(GidEntry { gid, gid_type });
        match SETTINGS.profile.network {
            // The entries to which the subnet manager has given no GUID still have the prefix.
            Network::InfiniBand => {
                let mut table = vec![entry(self.subnet_prefix().into(), IBV_GID_TYPE_IB); 8];
                table[0] = entry(self.infiniband_gid(), IBV_GID_TYPE_IB);
                table
            }
            // An iWARP device's one GID starts with its MAC address.
            Network::Iwarp => {
                let mac = 0x0245_4d00_0000 | u128::from(self.node);
                vec![entry((mac << 80).into(), IBV_GID_TYPE_IB)]
            }
            Network::Roce => {
                let versions = [IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2];
                let versions = &versions[usize::from(!self.has_roce_v1)..];
                let mut table = Vec::new();
                for kind in &SETTINGS.gid_addresses {
                    for &version in versions {
                        table.push(kind.and_then(|kind| entry(self.roce_gid(kind), version)));
                    }
                }
                table.resize(32, None);
                table
            }
        }
    }

    /// Whether a packet that this port sends with `av` arrives at `to`.
    pub fn reaches(self, to: Self, av: &AddressVector) -> bool {
        if av.node != to.node {
            return false;
        }
        if av.cm_gid().is_some() {
            return true;
        }
        if self.is_infiniband != to.is_infiniband {
            return false;
        }
        let same_subnet = self.subnet == to.subnet;
        let Some(grh) = av.grh else {
            return same_subnet && !to.grh_required;
        };
        if self.is_infiniband {
            // A hop limit of 0 or 1 keeps a packet within its subnet.
            return grh.sgid == self.infiniband_gid()
                && grh.dgid == to.infiniband_gid()
                && (same_subnet || grh.hop_limit > 1);
        }
        let is_v1 = grh.gid_type == IBV_GID_TYPE_ROCE_V1;
        let is_routable =
            !is_v1 && !grh.sgid.is_unicast_link_local() && !grh.dgid.is_unicast_link_local();
        let is_address =
            |kind| to.ip_kinds & (1 << kind as u8) != 0 && to.roce_gid(kind) == grh.dgid;
        IpKind::ALL.into_iter().any(is_address)
            && (to.has_roce_v1 || !is_v1)
            && (same_subnet || is_routable)
    }
}

/// Whether two P_Keys name one partition, of which at least one is a full member.
pub fn pkeys_match(one: u16, other: u16) -> bool {
    const FULL_MEMBER: u16 = 0x8000;
    let partition = one & !FULL_MEMBER;
    partition != 0 && partition == other & !FULL_MEMBER && (one | other) & FULL_MEMBER != 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::address::Grh;

    fn ports(is_infiniband: bool) -> [Port; 2] {
        [1, 2].map(|node| Port {
            node,
            subnet: node as u8,
            mtu: 3,
            is_infiniband,
            grh_required: false,
            has_roce_v1: true,
            ip_kinds: 0b011,
        })
    }

    fn towards_node_2(
        [sgid, dgid]: [Ipv6Addr; 2],
        gid_type: ibv_gid_type,
        hop_limit: u8,
    ) -> AddressVector {
        let grh = Grh {
            sgid,
            dgid,
            gid_type,
            flow_label: 0,
            traffic_class: 0,
            hop_limit,
        };
        AddressVector {
            node: 2,
            sl: 0,
            grh: Some(grh),
        }
    }

    #[test]
    fn another_infiniband_subnet_needs_a_grh_that_may_be_routed() {
        let [from, to] = ports(true);
        let av = |hops| towards_node_2([from, to].map(Port::infiniband_gid), IBV_GID_TYPE_IB, hops);
        assert!(from.reaches(to, &av(2)));
        assert!(!from.reaches(to, &av(1)));
        assert!(!from.reaches(to, &AddressVector { grh: None, ..av(2) }));
    }

    #[test]
    fn only_roce_v2_with_global_addresses_crosses_a_router() {
        let [from, to] = ports(false);
        let reaches = |kind, version| {
            from.reaches(
                to,
                &towards_node_2([from, to].map(|port| port.roce_gid(kind)), version, 64),
            )
        };
        assert!(reaches(IpKind::Ipv4, IBV_GID_TYPE_ROCE_V2));
        assert!(!reaches(IpKind::Ipv4, IBV_GID_TYPE_ROCE_V1));
        assert!(!reaches(IpKind::LinkLocal, IBV_GID_TYPE_ROCE_V2));
        // Neither port has an IPv6 address.
        assert!(!reaches(IpKind::Ipv6, IBV_GID_TYPE_ROCE_V2));
    }
}
