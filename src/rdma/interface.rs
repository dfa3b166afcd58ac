//! This host's network interfaces.

use std::net::{IpAddr, SocketAddr};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;

use super::address::to_std;

/// One of this host's IP addresses, on any kind of interface.
#[derive(Clone, Debug)]
pub struct HostAddress {
    /// With port 0, and the scope if it is link-local.
    pub address: SocketAddr,
    pub prefix_length: u8,
    /// An IPv4 address may have a label, as in `bond0:1`.
    pub interface: String,
    pub is_running: bool,
}

/// Fails only if the process can open no socket.
pub(super) fn try_host_addresses() -> nix::Result<Vec<HostAddress>> {
    let address = |found: InterfaceAddress| {
        let netmask = found.netmask.as_ref().and_then(to_std);
        Some(HostAddress {
            address: to_std(&found.address?)?,
            prefix_length: netmask
                .and_then(|netmask| ipnet::ip_mask_to_prefix(netmask.ip()).ok())
                .unwrap_or(0),
            interface: found.interface_name,
            is_running: found.flags.contains(InterfaceFlags::IFF_RUNNING),
        })
    };
    Ok(getifaddrs()?.filter_map(address).collect())
}

pub fn host_addresses() -> Vec<HostAddress> {
    try_host_addresses().unwrap_or_default()
}

/// The name of this host's network interface that has this address.
pub fn interface_with(address: IpAddr) -> Option<String> {
    let mut all = host_addresses().into_iter();
    let found = all.find(|found| found.address.ip() == address.to_canonical())?;
    Some(found.interface.split(':').next()?.to_owned())
}
