//! The ports and GIDs that this host can offer for QPs that are connected by hand.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::connect::LocalChoice;
use crate::error::{Error, Result};
use crate::plan::LinkLayer;
use crate::rdma::{Device, DeviceName, Gid, PortInfo};

/// These bound an offer, and the server's work in comparing it with its own ports.
pub(super) const MAX_PORTS: usize = 32;
pub(super) const MAX_GIDS: usize = 64;
/// The bit of a P_Key that makes a port a full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;

/// An active port, as the other end is told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortOffer {
    pub device: String,
    pub port: u8,
    pub link: LinkLayer,
    pub bits_per_second: Option<u64>,
    pub mtu: u32,
    pub lid: u16,
    /// On InfiniBand: whether the port needs a GRH, or its user chose a GID.
    pub wants_grh: bool,
    /// On InfiniBand.
    pub pkey: Option<u16>,
    pub gids: Vec<Gid>,
}

impl fmt::Display for PortOffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.port)?;
        match self.gids[..] {
            _ if self.link == LinkLayer::InfiniBand => write!(f, ", InfiniBand LID {}", self.lid),
            [gid] => write!(f, ", {gid}"),
            _ => write!(f, ", {}", self.link),
        }
    }
}

/// One of this host's ports, with its device open.
#[derive(Clone)]
pub struct LocalPort {
    pub device: Arc<Device>,
    pub offer: PortOffer,
    pub pkey_index: u16,
}

fn refuse_iwarp(flag: &str, device: &str) -> Error {
    Error::unsupported(format!(
        "{flag} cannot work with {device}: iWARP connects only through rdma_cm, whose listener holds the TCP port"
    ))
    .help(format!("leave out {flag}, or choose an InfiniBand or RoCE device with --device"))
}

/// The chosen device, or all that open, other than iWARP's. `flag` is what iWARP is refused for.
fn open_devices(wanted: Option<&DeviceName>, flag: &str) -> Result<Vec<Arc<Device>>> {
    let opened = match wanted {
        Some(wanted) => vec![Device::open(&wanted.name)],
        None => Device::open_all()?.into_iter().map(|(_, it)| it).collect(),
    };
    let usable = |device: Arc<Device>| match wanted.and_then(|wanted| wanted.port) {
        _ if device.is_iwarp() => Err(refuse_iwarp(flag, &device.name())),
        Some(port) if !device.ports().any(|other| other == port) => Err(Error::failed(format!(
            "{} has no port {port}",
            device.name()
        ))
        .help("`cqtrace devices` shows each port")),
        _ => Ok(device),
    };
    all_or_first_error(opened.into_iter().map(|device| device.and_then(usable)))
}

/// The successes, or the first error if there is no success.
fn all_or_first_error<T>(results: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut first_error = None;
    let found: Vec<T> = results
        .filter_map(|it| {
            it.map_err(|error| first_error.get_or_insert(error).kind())
                .ok()
        })
        .collect();
    first_error
        .filter(|_| found.is_empty())
        .map_or(Ok(found), Err)
}

impl LocalPort {
    /// Fails if the choice is wrong whatever the state of the links.
    pub fn check(choice: &LocalChoice, flag: &str) -> Result<()> {
        let devices = open_devices(choice.device.as_ref(), flag)?;
        let is_active = |device: &Arc<Device>| {
            (device.ports()).all(|port| device.port(port).is_ok_and(|it| it.is_active()))
        };
        if choice.gid_index.is_some() && devices.iter().all(is_active) {
            Self::of_devices(&devices, choice, 0)?;
        }
        Ok(())
    }

    /// The active ports that fit the choice, the fastest first. There is at least one.
    pub fn all(choice: &LocalChoice, pkey_index: u16, flag: &str) -> Result<Vec<Self>> {
        let devices = open_devices(choice.device.as_ref(), flag)?;
        Self::of_devices(&devices, choice, pkey_index)
    }

    fn of_devices(
        devices: &[Arc<Device>],
        choice: &LocalChoice,
        pkey_index: u16,
    ) -> Result<Vec<Self>> {
        let mut active = Vec::new();
        for device in devices {
            let name = device.name();
            let is_chosen =
                |&port: &u8| (choice.device.as_ref()).is_none_or(|it| it.matches(&name, port));
            for number in device.ports().filter(is_chosen) {
                active.extend(
                    device
                        .port(number)
                        .ok()
                        .filter(PortInfo::is_active)
                        .map(|info| (device, number, info)),
                );
            }
        }
        if active.is_empty() {
            let names: Vec<String> = match &choice.device {
                Some(wanted) => vec![wanted.to_string()],
                None => devices.iter().map(|device| device.name()).collect(),
            };
            return Err(Error::failed(format!("no port of {} is active", names.join(", ")))
                .help("bring the link up, and on InfiniBand start a subnet manager; `cqtrace devices` shows each port"));
        }
        active.sort_by_key(|(_, _, info)| std::cmp::Reverse(info.bits_per_second));
        let mut ports =
            all_or_first_error(active.iter().map(|(device, number, info)| {
                Self::new(device, *number, info, choice, pkey_index)
            }))?;
        ports.truncate(MAX_PORTS);
        Ok(ports)
    }

    fn new(
        device: &Arc<Device>,
        port: u8,
        info: &PortInfo,
        choice: &LocalChoice,
        pkey_index: u16,
    ) -> Result<Self> {
        let name = format!("{}:{port}", device.name());
        let is_infiniband = info.link == LinkLayer::InfiniBand;
        let gid_index = choice.gid_index;
        let mut all = device.gids(port)?;
        if choice.only_ipv6_gids && gid_index.is_none() {
            all.retain(|gid| gid.address().is_ipv6());
        }
        // Where containers share a NIC, its table also has the addresses of the others.
        all.sort_by_key(|gid| gid.prefix_length.is_none());
        let is_chosen = |gid: &Gid| gid_index.is_none_or(|index| index == gid.index);
        // InfiniBand's other GIDs are aliases.
        let most = if is_infiniband { 1 } else { MAX_GIDS };
        let gids: Vec<Gid> = all.iter().copied().filter(is_chosen).take(most).collect();
        match gid_index {
            _ if all.is_empty() => {
                return Err(Error::failed(format!(
                    "{name} has no {}GID",
                    if choice.only_ipv6_gids { "IPv6 " } else { "" }
                ))
                .help("give its interface an IP address; a link-local one is enough on one link"));
            }
            Some(index) if gids.is_empty() => {
                let list: Vec<String> = all.iter().take(8).map(ToString::to_string).collect();
                return Err(
                    Error::failed(format!("{name} has no GID at --gid-index {index}")).help(
                        format!("leave that out, or choose among {}", list.join(", ")),
                    ),
                );
            }
            _ => {}
        }
        let pkey = is_infiniband
            .then(|| device.pkey(port, pkey_index))
            .flatten();
        if pkey.is_none() && pkey_index > 0 {
            return Err(Error::failed(format!("{name} has no P_Key at --pkey-index {pkey_index}"))
                .help("only InfiniBand has partitions, which /sys/class/infiniband/*/ports/*/pkeys lists"));
        }
        Ok(Self {
            device: device.clone(),
            offer: PortOffer {
                device: device.name(),
                port,
                link: info.link,
                bits_per_second: info.bits_per_second,
                mtu: info.mtu,
                lid: info.lid,
                wants_grh: is_infiniband && (info.needs_grh || gid_index.is_some()),
                pkey,
                gids,
            },
            pkey_index,
        })
    }

    /// Keeps only the GID at this place in the offer.
    pub(super) fn with_gid(&self, place: usize) -> Option<Self> {
        let mut port = self.clone();
        port.offer.gids = vec![*self.offer.gids.get(place)?];
        Some(port)
    }

    /// Takes this port's entry for the other end's partition. Each host's table has an order of its own.
    pub(super) fn join_partition(&mut self, theirs: u16) -> Result<()> {
        let port = self.offer.port;
        let can_talk =
            |ours: &u16| (ours ^ theirs) & !FULL_MEMBER == 0 && (ours | theirs) & FULL_MEMBER != 0;
        let entry = |index| Some((index, self.device.pkey(port, index).filter(can_talk)?));
        let (index, pkey) = (0..self.device.port(port)?.pkey_table_length)
            .find_map(entry)
            .ok_or_else(|| {
                Error::failed(format!(
                    "{} has no P_Key that can talk to the client's {theirs:#06x}",
                    self.offer.device
                ))
                .help("choose with --pkey-index a partition that both ports are in, one of them as a full member")
            })?;
        (self.pkey_index, self.offer.pkey) = (index, Some(pkey));
        Ok(())
    }
}
