//! The flags with which a host chooses its own end of the path.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::plan::Connect;
use crate::rdma::{Device, DeviceName, LocalAddress, host_addresses, lookup_host};

/// `--bind`, `--device` and `--gid-index`. rdma_cm takes the device from an address. Over TCP, `bind` is only the TCP
/// connection's address.
#[derive(Clone, Debug, Default)]
pub struct LocalChoice {
    pub bind: Option<String>,
    pub device: Option<DeviceName>,
    pub gid_index: Option<u8>,
    /// Leaves out the GIDs that stand for IPv4 addresses, as perftest's `--ipv6` does.
    pub only_ipv6_gids: bool,
}

impl LocalChoice {
    /// Refuses what rdma_cm cannot follow.
    pub fn check(&self, connect: Connect) -> Result<()> {
        connect.check_flags(&[("--gid-index", self.gid_index.is_some())])?;
        let has_both = self.bind.is_some() && self.device.is_some();
        if connect == Connect::Cm && has_both && self.bind.as_deref().and_then(unscoped).is_none() {
            return Err(Error::usage(
                "--bind cannot be used with --device, since rdma_cm takes the device from the address",
            )
            .help("leave out one of them"));
        }
        Ok(())
    }

    /// The addresses to connect from or listen on, with port 0. The list is empty if any will do.
    pub fn addresses(&self, connect: Connect, timeout: Duration) -> Result<Vec<SocketAddr>> {
        match (&self.bind, &self.device) {
            (Some(host), _) => self.lookup(host, 0, connect, timeout),
            (None, Some(device)) if connect == Connect::Cm => {
                Ok(LocalAddress::usable(Some(device))?
                    .iter()
                    .map(|local| local.address)
                    .collect())
            }
            (None, _) => Ok(Vec::new()),
        }
    }

    /// As [`lookup_host`], but a link-local address that names no interface gets the device's.
    pub fn lookup(
        &self,
        host: &str,
        port: u16,
        connect: Connect,
        timeout: Duration,
    ) -> Result<Vec<SocketAddr>> {
        let (Some(address), Some(device)) = (unscoped(host), &self.device) else {
            return lookup_host(host, port, timeout);
        };
        let own_addresses = match connect {
            Connect::Cm => (LocalAddress::usable(Some(device))?.iter())
                .map(|local| local.address)
                .collect(),
            Connect::Tcp => addresses_with_gids_of(device)?,
        };
        let scope = own_addresses.iter().find_map(|own| match own {
            SocketAddr::V6(own) => Some(own.scope_id()).filter(|&scope| scope != 0),
            SocketAddr::V4(_) => None,
        });
        let scope = scope.ok_or_else(|| {
            Error::failed(format!(
                "{host} is link-local, and {device} has no interface with such an address"
            ))
            .help(format!("name the interface, as in {address}%eth0"))
        })?;
        Ok(vec![SocketAddrV6::new(address, port, 0, scope).into()])
    }
}

/// The address, if it is link-local and names no interface.
fn unscoped(host: &str) -> Option<Ipv6Addr> {
    let address: Ipv6Addr = host.trim_matches(['[', ']']).parse().ok()?;
    address.is_unicast_link_local().then_some(address)
}

/// This host's addresses that a device's GIDs stand for. IPoIB makes its link-local address from the port's GUID, with the
/// universal bit set.
fn addresses_with_gids_of(name: &DeviceName) -> Result<Vec<SocketAddr>> {
    const UNIVERSAL_BIT: u128 = 1 << 57;
    let device = Device::open(&name.name)?;
    let mut gids = Vec::new();
    for port in device
        .ports()
        .filter(|&port| name.matches(&name.name, port))
    {
        gids.extend(device.gids(port)?);
    }
    let interface_id = |address: &Ipv6Addr| (address.to_bits() | UNIVERSAL_BIT) as u64;
    let has_gid = |address: &SocketAddr| {
        matches!(address, SocketAddr::V6(own)
            if gids.iter().any(|gid| interface_id(&gid.value) == interface_id(own.ip())))
    };
    let all = host_addresses().into_iter().map(|own| own.address);
    Ok(all.filter(has_gid).collect())
}
