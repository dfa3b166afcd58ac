//! Which port a rank measures, and at which address the other ranks reach it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;

use crate::connect::LocalChoice;
use crate::connect::tcp::{LocalPort, PortOffer};
use crate::error::{Error, Result};
use crate::os::host_name;
use crate::plan::{Connect, LinkLayer, Plan};
use crate::rdma::{
    DeviceName, GidType, LocalAddress, host_addresses, lookup_host, no_rdma_address,
};

/// `--device`, `--bind`, `--gid-index` and `--subnet`.
pub struct InterfaceChoice {
    pub local: LocalChoice,
    pub subnet: Option<IpNet>,
}

pub struct RankInterface {
    /// Where the rank listens, with port 0.
    pub address: SocketAddr,
    /// What its server and its clients are given, so that all use the same port.
    pub choice: LocalChoice,
    /// The RDMA port. Over TCP, its address is a GID.
    pub port: LocalAddress,
    /// All of the host's ports, in the same form.
    pub all_ports: Vec<LocalAddress>,
}

/// An address as text that can be dialled, through the interface of `own` if it is link-local.
pub fn dialled_from(address: IpAddr, own: SocketAddr) -> String {
    match (address, own) {
        (IpAddr::V6(address), SocketAddr::V6(own)) if address.is_unicast_link_local() => {
            format!("{address}%{}", own.scope_id())
        }
        _ => address.to_string(),
    }
}

/// A port under the GID that it is likeliest to use.
fn under_its_gid(offer: &PortOffer) -> LocalAddress {
    let gids = offer.gids.iter();
    let gid = gids
        .min_by_key(|gid| {
            (
                gid.is_link_local(),
                gid.gid_type == GidType::RoceV1,
                gid.address().is_ipv6(),
            )
        })
        .expect("an offer has a GID");
    LocalAddress {
        address: (gid.address(), 0).into(),
        prefix_length: gid.prefix_length.unwrap_or(0),
        interface: String::new(),
        device: offer.device.clone(),
        port: offer.port,
        link: offer.link,
        active: true,
    }
}

impl InterfaceChoice {
    pub fn is_default(&self) -> bool {
        self.local.device.is_none() && self.local.bind.is_none() && self.subnet.is_none()
    }

    fn is_in_subnet(&self, address: &SocketAddr) -> bool {
        self.subnet
            .is_none_or(|subnet| subnet.contains(&address.ip()))
    }

    pub fn choose(&self, plan: &Plan) -> Result<RankInterface> {
        self.local.check(plan.connect)?;
        let named = self.local.addresses(plan.connect, plan.timeout())?;
        match plan.connect {
            Connect::Cm => self.for_cm(&named),
            Connect::Tcp => self.for_tcp(named, plan),
        }
    }

    fn for_cm(&self, named: &[SocketAddr]) -> Result<RankInterface> {
        let usable = LocalAddress::usable(self.local.device.as_ref())?;
        let chosen = usable.into_iter().find(|local| {
            self.is_in_subnet(&local.address)
                && (named.is_empty() || named.iter().any(|named| named.ip() == local.address.ip()))
        });
        let port = chosen.ok_or_else(|| {
            no_rdma_address(
                "no active RDMA address here matches --device, --bind and --subnet".into(),
            )
        })?;
        Ok(RankInterface {
            address: port.address,
            choice: LocalChoice {
                bind: Some(port.host()),
                ..LocalChoice::default()
            },
            port,
            all_ports: LocalAddress::all()?,
        })
    }

    /// Without `--bind`: the address that the host's name stands for, since launchers rely on that one, or else the first.
    fn tcp_address(&self, named: Vec<SocketAddr>, timeout: Duration) -> Result<SocketAddr> {
        let mut candidates = named;
        if candidates.is_empty() {
            let running = host_addresses().into_iter().filter(|own| own.is_running);
            candidates = running.map(|own| own.address).collect();
            let by_name = match self.subnet {
                None => lookup_host(&host_name(), 0, timeout / 2).unwrap_or_default(),
                Some(_) => Vec::new(),
            };
            candidates.sort_by_key(|own| {
                let is_link_local =
                    matches!(own.ip(), IpAddr::V6(own) if own.is_unicast_link_local());
                (
                    own.ip().is_loopback(),
                    is_link_local,
                    !by_name.contains(own),
                    own.is_ipv6(),
                )
            });
        }
        candidates
            .into_iter()
            .find(|own| self.is_in_subnet(own))
            .ok_or_else(|| {
                Error::failed("no address here matches --bind and --subnet")
                    .help("`ip address` lists this host's")
            })
    }

    fn for_tcp(&self, named: Vec<SocketAddr>, plan: &Plan) -> Result<RankInterface> {
        let ports = LocalPort::all(&self.local, plan.pkey_index.unwrap_or(0), "--connect tcp")?;
        let address = self.tcp_address(named, plan.timeout())?;
        let has_address = |port: &&LocalPort| {
            let mut gids = port.offer.gids.iter();
            port.offer.link == LinkLayer::Roce && gids.any(|gid| gid.address() == address.ip())
        };
        // An address that nobody chose is usually the management network's, and says nothing about the port to measure.
        let chosen = ports
            .iter()
            .find(has_address)
            .filter(|_| !self.is_default());
        let port = under_its_gid(&chosen.unwrap_or(&ports[0]).offer);
        let all = LocalPort::all(&LocalChoice::default(), 0, "--connect tcp")?;
        Ok(RankInterface {
            address,
            choice: LocalChoice {
                bind: Some(dialled_from(address.ip(), address)),
                device: Some(DeviceName {
                    name: port.device.clone(),
                    port: Some(port.port),
                }),
                ..self.local.clone()
            },
            port,
            all_ports: all.iter().map(|port| under_its_gid(&port.offer)).collect(),
        })
    }
}
