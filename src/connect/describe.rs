//! Describes the host and the port that a connection uses.

use crate::clock::HostClock;
use crate::error::Result;
use crate::os::host_name;
use crate::rdma::{CmId, Device, libibverbs_version, locked_memory_limit};
use crate::trace::{HostInfo, Versions};

/// Describes this end. `id` must already be bound to `device`.
pub fn describe(device: &Device, id: &CmId) -> Result<HostInfo> {
    Ok(HostInfo {
        address: id
            .local_address()
            .map_or_else(String::new, |address| address.ip().to_string()),
        gid: id.gid().to_string(),
        ..describe_port(device, id.port())?
    })
}

/// All but the addresses.
pub(super) fn describe_port(device: &Device, number: u8) -> Result<HostInfo> {
    let port = device.port(number)?;
    Ok(HostInfo {
        host: host_name(),
        versions: Versions {
            cqtrace: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: nix::sys::utsname::uname()
                .map(|names| names.release().to_string_lossy().into_owned())
                .unwrap_or_default(),
            libibverbs: libibverbs_version(),
            firmware: device.firmware(),
        },
        device: device.name(),
        port: number,
        link: port.link.to_string(),
        link_bits_per_second: port.bits_per_second,
        mtu: port.mtu,
        port_mtu: Some(port.mtu),
        software: device.is_software(),
        numa_node: device.numa_node(),
        pcie: device.pcie_link(),
        locked_memory_limit: locked_memory_limit(),
        host_clock: HostClock::get().name().to_owned(),
        ..HostInfo::default()
    })
}
