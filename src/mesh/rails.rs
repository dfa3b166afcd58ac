//! Which ranks `--rails` pairs: those on different hosts whose NICs are on one rail.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::shared_dir::Member;
use crate::rdma::LocalAddress;

/// What tells a rank's port from the other ports of its host, besides the device's name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rail {
    /// Tells apart two hosts that have one name.
    boot_id: String,
    device_port: u8,
    /// These are only compared, so they are kept as text.
    subnet: String,
    /// Those of the host's other active ports.
    other_subnets: Vec<String>,
}

impl Rail {
    pub fn new(local: &LocalAddress, all: &[LocalAddress], boot_id: String) -> Self {
        let subnet = |local: &LocalAddress| {
            IpNet::new(local.address.ip(), local.prefix_length)
                .map_or_else(|_| local.host(), |subnet| subnet.trunc().to_string())
        };
        let others = all.iter().filter(|other| {
            other.active && (&other.device, other.port) != (&local.device, local.port)
        });
        Self {
            boot_id,
            device_port: local.port,
            subnet: subnet(local),
            other_subnets: others.map(subnet).collect(),
        }
    }

    /// Whether the host has several ports, and only this one is in its subnet.
    fn has_own_subnet(&self) -> bool {
        !self.other_subnets.is_empty() && !self.other_subnets.contains(&self.subnet)
    }
}

/// Subnets decide where they tell the rails apart, since two hosts may number their NICs differently. Device names decide
/// where all rails share a subnet, or where rails are routed and each NIC has a subnet to itself.
///
/// The answer depends on these two ranks alone and not on their order, so both reach it without waiting for any other.
pub fn are_paired(one: &Member, other: &Member) -> bool {
    let (ours, theirs) = (&one.rail, &other.rail);
    if one.host == other.host && ours.boot_id == theirs.boot_id {
        return false;
    }
    let have_same_name = one.device == other.device && ours.device_port == theirs.device_port;
    if ours.subnet == theirs.subnet {
        return have_same_name || (ours.has_own_subnet() && theirs.has_own_subnet());
    }
    let has_other_port_in = |rail: &Rail, subnet| rail.other_subnets.contains(subnet);
    have_same_name
        && !has_other_port_in(ours, &theirs.subnet)
        && !has_other_port_in(theirs, &ours.subnet)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::LinkLayer;

    /// A rank on each port of a host. A port is `DEVICE:PORT ADDRESS/PREFIX`.
    fn host(name: &str, boot_id: &str, ports: &[&str]) -> Vec<Member> {
        let local = |port: &&str| {
            let (device, address) = port.split_once(' ').unwrap();
            let (device, port) = device.split_once(':').unwrap();
            let address: IpNet = address.parse().unwrap();
            LocalAddress {
                address: (address.addr(), 0).into(),
                prefix_length: address.prefix_len(),
                interface: String::new(),
                device: device.to_owned(),
                port: port.parse().unwrap(),
                link: LinkLayer::Roce,
                active: true,
            }
        };
        let all: Vec<_> = ports.iter().map(local).collect();
        let member = |local: &LocalAddress| Member {
            host: name.to_owned(),
            device: local.device.clone(),
            address: local.address.ip(),
            port: 0,
            link: None,
            rail: Rail::new(local, &all, boot_id.to_owned()),
            warnings: Vec::new(),
        };
        all.iter().map(member).collect()
    }

    /// The ranks of the first host come first. Both hosts have one name, as hosts that were never given one do.
    fn pairs(first: &[&str], second: &[&str]) -> Vec<(usize, usize)> {
        let ranks = [
            host("localhost", "1", first),
            host("localhost", "2", second),
        ]
        .concat();
        let mut pairs = Vec::new();
        for (low, one) in ranks.iter().enumerate() {
            for (high, other) in ranks.iter().enumerate().skip(low + 1) {
                assert_eq!(are_paired(one, other), are_paired(other, one));
                pairs.extend(are_paired(one, other).then_some((low, high)));
            }
        }
        pairs
    }

    #[test]
    fn a_subnet_for_each_rail_outranks_the_devices_names() {
        let first = ["a:1 10.0.0.1/24", "b:1 10.0.1.1/24"];
        let swapped = ["a:1 10.0.1.2/24", "b:1 10.0.0.2/24"];
        assert_eq!(pairs(&first, &swapped), [(0, 3), (1, 2)]);
        let renamed = ["c:1 10.0.0.2/24", "d:1 10.0.1.2/24"];
        assert_eq!(pairs(&first, &renamed), [(0, 2), (1, 3)]);
    }

    #[test]
    fn in_one_subnet_devices_and_ports_decide() {
        let first = ["a:1 10.0.0.1/24", "a:2 10.0.0.2/24", "b:1 10.0.0.3/24"];
        let second = ["b:1 10.0.0.4/24", "a:2 10.0.0.5/24", "a:1 10.0.0.6/24"];
        assert_eq!(pairs(&first, &second), [(0, 5), (1, 4), (2, 3)]);
        // Each of these is in a container that was given one of its host's NICs.
        assert_eq!(pairs(&["a:1 10.0.0.1/24"], &["b:1 10.0.0.2/24"]), []);
    }

    #[test]
    fn on_routed_rails_devices_decide() {
        let first = ["a:1 10.0.0.0/31", "b:1 10.1.0.0/31"];
        let second = ["a:1 10.0.0.2/31", "b:1 10.1.0.2/31"];
        assert_eq!(pairs(&first, &second), [(0, 2), (1, 3)]);
    }

    #[test]
    fn two_ranks_on_one_nic_are_not_paired() {
        let rank = &host("node1", "1", &["a:1 10.0.0.1/24"])[0];
        assert!(!are_paired(rank, &rank.clone()));
    }
}
