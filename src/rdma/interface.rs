//! This host's network interfaces.

use std::net::IpAddr;

use super::address::to_std;

/// The name of this host's network interface that has this address.
pub fn interface_with(address: IpAddr) -> Option<String> {
    let interface = nix::ifaddrs::getifaddrs().ok()?.find(|interface| {
        let found = interface.address.as_ref().and_then(to_std);
        found.is_some_and(|found| found.ip() == address.to_canonical())
    })?;
    // An IPv4 address may have a label, as in `bond0:1`.
    let name = interface.interface_name.split(':').next()?;
    Some(name.to_owned())
}
