//! Host names, socket addresses, and which of this host's addresses belong to RDMA devices.

mod slower_port;

use std::fmt;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::str::FromStr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::{CmId, Device, EventChannel, PortSpace};
use crate::error::{Error, Result};
use crate::plan::LinkLayer;
use crate::units::format_duration;

pub(super) fn to_std(address: &SockaddrStorage) -> Option<SocketAddr> {
    if let Some(&v4) = address.as_sockaddr_in() {
        return Some(SocketAddr::V4(v4.into()));
    }
    let &v6 = address.as_sockaddr_in6()?;
    Some(SocketAddr::V6(v6.into()))
}

fn host_addresses() -> impl Iterator<Item = SocketAddr> {
    super::host_addresses().into_iter().map(|ours| ours.address)
}

/// Gives a link-local address the scope of the interface that has `local`. Requests arrive without one.
pub(super) fn scoped_like(mut address: SocketAddr, local: SocketAddr) -> SocketAddr {
    if let SocketAddr::V6(unscoped) = &mut address
        && unscoped.ip().is_unicast_link_local()
        && unscoped.scope_id() == 0
    {
        let mut ours = host_addresses();
        if let Some(SocketAddr::V6(scoped)) = ours.find(|ours| ours.ip() == local.ip()) {
            unscoped.set_scope_id(scoped.scope_id());
        }
    }
    address
}

/// Converts an address to a full `sockaddr_storage`, because some librdmacm calls copy that many
/// bytes. The length is that of the address's family, since the kernel refuses any other.
pub(super) fn to_c(address: SocketAddr) -> (libc::sockaddr_storage, libc::socklen_t) {
    let length = match address {
        SocketAddr::V4(_) => size_of::<libc::sockaddr_in>(),
        SocketAddr::V6(_) => size_of::<libc::sockaddr_in6>(),
    };
    let address = SockaddrStorage::from(address);
    // SAFETY: zero is a valid `sockaddr_storage`, which is large enough for any address.
    unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        std::ptr::copy_nonoverlapping(
            address.as_ptr().cast::<u8>(),
            (&raw mut storage).cast(),
            length,
        );
        (storage, length as libc::socklen_t)
    }
}

/// Every address of a host, which may be a name, IPv4, or IPv6 with a `%scope`.
pub fn lookup_host(host: &str, port: u16, timeout: Duration) -> Result<Vec<SocketAddr>> {
    let name = host
        .trim_start_matches('[')
        .trim_end_matches(']')
        .to_owned();
    if let Ok(address) = name.parse::<IpAddr>() {
        if matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()) {
            return Err(
                Error::usage(format!("{host} is link-local, so it needs an interface"))
                    .help(format!("name it after the address, as in {name}%eth0, or give its device with --device")),
            );
        }
        return Ok(vec![SocketAddr::new(address, port)]);
    }
    // getaddrinfo has no timeout, so it runs on a thread that is abandoned if it takes too long.
    let (answer, answered) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || answer.send((name.as_str(), port).to_socket_addrs()))
        .map_err(|error| super::rdma_failure("start a thread", &error))?;
    let cause = match answered.recv_timeout(timeout) {
        Ok(Ok(addresses)) => return Ok(addresses.collect()),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {}", format_duration(timeout)),
    };
    Err(Error::failed(format!("cannot look up {host}: {cause}"))
        .help("check the name, or give the address of its RDMA interface; a port goes in --port"))
}

/// `NAME[:PORT]`, as `--device` takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceName {
    pub name: String,
    pub port: Option<u8>,
}

impl DeviceName {
    pub fn matches(&self, device: &str, port: u8) -> bool {
        self.name == device && self.port.is_none_or(|wanted| wanted == port)
    }
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, port) = match text.split_once(':') {
            Some((name, port)) => (name, Some(port.parse())),
            None => (text, None),
        };
        match port.transpose() {
            Ok(port) if !name.is_empty() => Ok(Self {
                name: name.to_owned(),
                port,
            }),
            _ => Err("expected a device and perhaps a port, such as mlx5_0 or mlx5_0:1".to_owned()),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(f, "{}:{port}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// Whether IPv6's duplicate address detection, which takes a second or two after a link comes up, has yet to pass the address.
pub(super) fn is_tentative(address: SocketAddr) -> bool {
    address.is_ipv6()
        && host_addresses().any(|ours| ours.ip() == address.ip())
        && UdpSocket::bind(address).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

/// One of this host's addresses that rdma_cm accepts.
#[derive(Clone, Debug)]
pub struct LocalAddress {
    /// With port 0, and the scope if it is link-local.
    pub address: SocketAddr,
    pub prefix_length: u8,
    pub interface: String,
    pub device: String,
    pub port: u8,
    pub link: LinkLayer,
    pub active: bool,
}

impl LocalAddress {
    /// Lists every such address, the most useful first: active ports, then IPv4, then global IPv6.
    pub fn all() -> Result<Vec<Self>> {
        let channel = EventChannel::new()?;
        let interfaces = super::interface::try_host_addresses()
            .map_err(|errno| super::rdma_failure("list this host's addresses", &errno.into()))?;
        let mut found = Vec::new();
        for interface in interfaces {
            let address = interface.address;
            // Binding is the one test that agrees with rdma_cm on bonds, VLANs and IPoIB.
            let id = Arc::new(CmId::new(&channel, PortSpace::Tcp)?);
            if id.bind(address).is_err() || id.context().is_null() {
                continue;
            }
            let device = Device::of(&id)?;
            let port = id.port();
            let info = device.port(port)?;
            // iWARP listens with a TCP socket, so unlike the others it cannot use such an address.
            if info.link == LinkLayer::Iwarp && is_tentative(address) {
                continue;
            }
            found.push(Self {
                address,
                prefix_length: interface.prefix_length,
                interface: interface.interface,
                device: device.name(),
                port,
                link: info.link,
                active: info.is_active(),
            });
        }
        found.sort_by_key(|local| {
            (
                !local.active,
                local.address.is_ipv6(),
                local.is_link_local(),
            )
        });
        Ok(found)
    }

    /// Lists the addresses on the active ports of one device, or of all devices. Fails if there are
    /// none.
    pub fn usable(wanted: Option<&DeviceName>) -> Result<Vec<Self>> {
        let matches =
            |local: &Self| wanted.is_none_or(|wanted| wanted.matches(&local.device, local.port));
        let found: Vec<Self> = Self::all()?
            .into_iter()
            .filter(|local| local.active && matches(local))
            .collect();
        if !found.is_empty() {
            return Ok(found);
        }
        if let Some(wanted) = wanted {
            Device::open(&wanted.name)?;
        }
        let names: Vec<String> = Device::open_all()?
            .into_iter()
            .map(|(name, _)| name)
            .collect();
        let subject = match wanted {
            Some(DeviceName {
                name,
                port: Some(port),
            }) => format!("port {port} of {name} is not active with"),
            Some(wanted) => format!("{} has no active port with", wanted.name),
            None => format!(
                "no RDMA device ({}) has an active port with",
                names.join(", ")
            ),
        };
        Err(Error::failed(format!("{subject} an IP address")).help(
            "bring its interface up and give it an address, or on InfiniBand do without one: \
             `serve --tcp` and `--connect tcp`. `cqtrace devices` shows each port",
        ))
    }

    fn is_link_local(&self) -> bool {
        matches!(self.address.ip(), IpAddr::V6(v6) if v6.is_unicast_link_local())
    }

    /// The address as a user would type it.
    pub fn host(&self) -> String {
        let address = self.address.ip();
        if self.is_link_local() {
            format!("{address}%{}", self.interface)
        } else {
            address.to_string()
        }
    }
}

impl fmt::Display for LocalAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.host(), self.device)
    }
}

/// The error for an address that no RDMA device has or reaches, listing those that this host has.
pub fn no_rdma_address(message: String) -> Error {
    match LocalAddress::usable(None) {
        Ok(found) => {
            let list = found
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", ");
            Error::failed(message).help(format!(
                "use an address on an RDMA interface; this host's are {list}"
            ))
        }
        Err(error) => error.within(message),
    }
}
