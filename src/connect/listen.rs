//! Listens for connection requests.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use crate::error::Result;
use crate::rdma::{CmId, EventChannel, PortSpace};

/// The addresses that together cover every device: IPv4's wildcard, and IPv6's if the kernel has IPv6.
pub fn wildcard_addresses(port: u16) -> Vec<SocketAddr> {
    let mut addresses = vec![(Ipv4Addr::UNSPECIFIED, port).into()];
    if Path::new("/proc/net/if_inet6").exists() {
        addresses.push((Ipv6Addr::UNSPECIFIED, port).into());
    }
    addresses
}

/// Port 0 takes any free port. IPv6's wildcard does not take IPv4 requests, whatever the host's default.
pub fn listen(
    channel: &Arc<EventChannel>,
    port_space: PortSpace,
    address: SocketAddr,
) -> Result<CmId> {
    let id = CmId::new(channel, port_space)?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        id.set_ipv6_only()?;
    }
    id.listen_on(address)?;
    Ok(id)
}
