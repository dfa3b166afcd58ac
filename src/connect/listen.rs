//! Listens for connection requests.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use super::LocalChoice;
use super::tcp::LocalPort;
use crate::error::Result;
use crate::plan::{Connect, LinkLayer, Plan};
use crate::rdma::{CmId, Device, EventChannel, LocalAddress, PortSpace};

/// Where a server listens. The addresses have port 0.
#[derive(Clone, Debug, Default)]
pub struct Listening {
    /// If it is 0, a free one is chosen.
    pub port: u16,
    pub cm: Vec<SocketAddr>,
    pub tcp: Vec<SocketAddr>,
    /// Its device and GID index are those for clients that come over TCP.
    pub local: LocalChoice,
}

impl Listening {
    /// In one way, on the chosen addresses or else on all.
    pub fn with(connect: Connect, local: &LocalChoice, port: u16) -> Result<Self> {
        local.check(connect)?;
        let mut addresses = local.addresses(connect, Plan::default().timeout())?;
        if addresses.is_empty() {
            addresses = wildcard_addresses(0);
        }
        if connect == Connect::Tcp {
            // A port that is down now may come up later, but a wrong name or GID index stays wrong.
            LocalPort::check(local, "--tcp")?;
        }
        Ok(Self::at(connect, addresses, local.clone(), port))
    }

    /// In one way, on these addresses.
    pub fn at(connect: Connect, addresses: Vec<SocketAddr>, local: LocalChoice, port: u16) -> Self {
        let (cm, tcp) = match connect {
            Connect::Cm => (addresses, Vec::new()),
            Connect::Tcp => (Vec::new(), addresses),
        };
        Self {
            port,
            cm,
            tcp,
            local,
        }
    }

    /// Over TCP, and with rdma_cm too where this host has that for the chosen device and address.
    pub fn in_both_ways(local: &LocalChoice, port: u16) -> Result<Self> {
        let mut listening = Self::with(Connect::Tcp, local, port)?;
        let Ok(all) = LocalAddress::all() else {
            return Ok(listening);
        };
        let is_anywhere = listening.tcp.iter().all(|it| it.ip().is_unspecified());
        // iWARP's listener would take the TCP port on its own addresses, so a wildcard must not cover one.
        let has_iwarp = (Device::open_all()?.iter())
            .any(|(_, device)| device.as_ref().is_ok_and(|it| it.is_iwarp()));
        if is_anywhere && local.device.is_none() && !has_iwarp {
            listening.cm = listening.tcp.clone();
            return Ok(listening);
        }
        let is_chosen = |found: &&LocalAddress| {
            found.active
                && found.link != LinkLayer::Iwarp
                && (is_anywhere || listening.tcp.contains(&found.address))
                && (local.device.as_ref())
                    .is_none_or(|name| name.matches(&found.device, found.port))
        };
        listening.cm = all.iter().filter(is_chosen).map(|it| it.address).collect();
        Ok(listening)
    }
}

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
