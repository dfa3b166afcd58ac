//! A port's tables of GIDs and P_Keys.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Device, PortInfo};
use crate::choice::choice;
use crate::error::Result;
use crate::plan::LinkLayer;
use crate::rdma::failure::rdma_failure;
use crate::sys;

choice! {
    GidType {
        InfiniBand = "IB",
        RoceV1 = "RoCE v1",
        RoceV2 = "RoCE v2",
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
    #[serde(rename = "type")]
    pub gid_type: GidType,
    /// That of [`Gid::address`], if it is known.
    pub prefix_length: Option<u8>,
}

impl Gid {
    /// On RoCE, the IP address that the GID stands for.
    pub fn address(&self) -> IpAddr {
        self.value.to_canonical()
    }

    pub fn subnet(&self) -> Option<IpNet> {
        Some(
            IpNet::new(self.address(), self.prefix_length?)
                .ok()?
                .trunc(),
        )
    }

    /// Whether a router would not forward its packets. InfiniBand's default prefix only looks link-local.
    pub fn is_link_local(&self) -> bool {
        self.gid_type != GidType::InfiniBand
            && match self.address() {
                IpAddr::V4(address) => address.is_link_local(),
                IpAddr::V6(address) => address.is_unicast_link_local(),
            }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "GID {} ({} {})",
            self.index,
            self.gid_type,
            self.address()
        )
    }
}

impl Device {
    /// The entries that are in use. Those beyond index 255 are left out, since an address vector cannot name them.
    pub fn gids(&self, port: u8) -> Result<Vec<Gid>> {
        let info = self.port(port)?;
        let entries = match sys::query_gid_table() {
            Some(query) => self.gid_table(query)?,
            None => self.gid_table_from_sysfs(port, &info),
        };
        let interfaces = crate::rdma::host_addresses();
        let gid = |entry: &sys::ibv_gid_entry| {
            // SAFETY: both members of the union are plain bytes.
            let value = Ipv6Addr::from(unsafe { entry.gid.raw });
            let gid_type = match entry.gid_type {
                _ if info.link == LinkLayer::InfiniBand => GidType::InfiniBand,
                sys::IBV_GID_TYPE_ROCE_V2 => GidType::RoceV2,
                _ => GidType::RoceV1,
            };
            let prefix_length = match gid_type {
                GidType::InfiniBand => Some(64),
                _ => (interfaces.iter())
                    .find(|ours| ours.address.ip() == value.to_canonical())
                    .map(|ours| ours.prefix_length),
            };
            // An unused entry of InfiniBand's table may have the subnet's prefix, and no GUID.
            let is_used = value.to_bits() as u64 != 0;
            (is_used && entry.port_num == u32::from(port)).then_some(Gid {
                index: entry.gid_index.try_into().ok()?,
                value,
                gid_type,
                prefix_length,
            })
        };
        Ok(entries.iter().filter_map(gid).collect())
    }

    /// The entries of all ports.
    fn gid_table(&self, query: sys::QueryGidTable) -> Result<Vec<sys::ibv_gid_entry>> {
        let lengths = self
            .ports()
            .map(|port| Ok(self.port(port)?.gid_table_length as usize));
        let mut entries = vec![sys::ibv_gid_entry::default(); lengths.sum::<Result<_>>()?];
        let entry_bytes = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the context is open, and the call is told the number and size of the entries that it may fill.
        let count = unsafe {
            query(
                self.context(),
                entries.as_mut_ptr(),
                entries.len(),
                0,
                entry_bytes,
            )
        };
        entries.truncate(count.try_into().map_err(|_| {
            let error = std::io::Error::from_raw_os_error(-count as i32);
            rdma_failure(format_args!("read {}'s GIDs", self.name()), &error)
        })?);
        Ok(entries)
    }

    /// Before rdma-core 32, only sysfs has the types.
    fn gid_table_from_sysfs(&self, port: u8, info: &PortInfo) -> Vec<sys::ibv_gid_entry> {
        let entry = |index: u32| {
            let mut gid = sys::ibv_gid::default();
            // SAFETY: the context is open, and the call fills in only the GID.
            let status =
                unsafe { (self.verbs.ibv_query_gid)(self.context(), port, index as i32, &mut gid) };
            let file = format!("ports/{port}/gid_attrs/types/{index}");
            let is_v2 = std::fs::read_to_string(self.sysfs_folder().join(file))
                .is_ok_and(|name| name.trim() == GidType::RoceV2.name());
            (status == 0).then_some(sys::ibv_gid_entry {
                gid,
                gid_index: index,
                port_num: port.into(),
                gid_type: if is_v2 {
                    sys::IBV_GID_TYPE_ROCE_V2
                } else {
                    sys::IBV_GID_TYPE_IB
                },
                ndev_ifindex: 0,
            })
        };
        (0..info.gid_table_length.min(256))
            .filter_map(entry)
            .collect()
    }

    /// The entry of a port's P_Key table, if it is in use. Its top bit says that the port is a full member.
    pub fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open, and the call fills in only the P_Key.
        let status =
            unsafe { (self.verbs.ibv_query_pkey)(self.context(), port, index.into(), &mut pkey) };
        Some(u16::from_be(pkey)).filter(|pkey| status == 0 && pkey & 0x7fff != 0)
    }
}
