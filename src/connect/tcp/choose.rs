//! Chooses a port and a GID at each end, among those that the two offer. No I/O happens here.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::ports::{MAX_GIDS, MAX_PORTS, PortOffer};
use crate::error::{Error, Result};
use crate::rdma::{Gid, GidType};

/// What one end has.
#[derive(Clone, Copy)]
pub struct Candidates<'a> {
    pub ports: &'a [PortOffer],
    /// Its address in the TCP connection.
    pub address: IpAddr,
}

/// The place of a port in an offer, and of a GID among that port's.
pub type GidPlace = (usize, usize);

impl Candidates<'_> {
    fn gids(&self) -> impl Iterator<Item = (GidPlace, &PortOffer, &Gid)> {
        let ports = self.ports.iter().take(MAX_PORTS).enumerate();
        ports.flat_map(|(port_place, port)| {
            let gids = port.gids.iter().take(MAX_GIDS).enumerate();
            gids.map(move |(gid_place, gid)| ((port_place, gid_place), port, gid))
        })
    }

    fn list(&self) -> String {
        let ports: Vec<String> = self.ports.iter().take(4).map(ToString::to_string).collect();
        ports.join("; ")
    }
}

/// How good a pair of GIDs is. An earlier field outranks a later one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    /// Any two link-local addresses seem to share a subnet, though they may be on different links.
    routable_ends: u8,
    /// The TCP connection has shown that these two reach each other, and rdma_cm would take them too.
    is_tcp_route: bool,
    shares_subnet: bool,
    is_not_roce_v1: bool,
    bits_per_second: Option<u64>,
    /// On routed rails each NIC has a subnet of its own, and NICs of one name are usually on one rail.
    has_same_name: bool,
    is_ipv4: bool,
}

/// The client's place and the server's. Among equals it takes the first that each offered.
pub fn choose(client: Candidates, server: Candidates) -> Result<(GidPlace, GidPlace)> {
    let pairs = client
        .gids()
        .flat_map(|ours| server.gids().map(move |theirs| (ours, theirs)));
    let rated = pairs.filter_map(
        |((our_place, our_port, ours), (their_place, their_port, theirs))| {
            let is_ipv4 = ours.address().is_ipv4();
            let can_talk = our_port.link == their_port.link
                && ours.gid_type == theirs.gid_type
                && is_ipv4 == theirs.address().is_ipv4();
            let merit = Merit {
                routable_ends: match (ours.is_link_local(), theirs.is_link_local()) {
                    (false, false) => 2,
                    (true, true) => 1,
                    _ => 0,
                },
                is_tcp_route: (ours.address(), theirs.address())
                    == (client.address, server.address),
                shares_subnet: ours
                    .subnet()
                    .is_some_and(|subnet| subnet.contains(&theirs.address())),
                is_not_roce_v1: ours.gid_type != GidType::RoceV1,
                bits_per_second: our_port.bits_per_second.min(their_port.bits_per_second),
                has_same_name: (&our_port.device, our_port.port)
                    == (&their_port.device, their_port.port),
                is_ipv4,
            };
            can_talk.then_some((merit, (our_place, their_place)))
        },
    );
    let best = rated.min_by(|one, other| Reverse(&one.0).cmp(&Reverse(&other.0)));
    best.map(|(_, places)| places).ok_or_else(|| {
        Error::failed(format!(
            "no port of the client's ({}) can talk to one of the server's ({})",
            client.list(),
            server.list()
        ))
        .help(
            "both need the same link layer, and on RoCE a GID of the same version and IP family: \
             choose with --device, --peer-device and each end's --gid-index",
        )
    })
}

#[cfg(test)]
mod tests {
    use ipnet::IpNet;

    use super::*;
    use crate::plan::LinkLayer;

    /// `NAME GBPS GID...`, where a GID is `ib`, `v1` or `v2`, then `=` and an address with its prefix.
    fn port(text: &str) -> PortOffer {
        let words: Vec<&str> = text.split(' ').collect();
        let gid = |(word, index): (&&str, u8)| {
            let (kind, address) = word.split_once('=').unwrap();
            let address: IpNet = address.parse().unwrap();
            Gid {
                index,
                value: match address.addr() {
                    IpAddr::V4(address) => address.to_ipv6_mapped(),
                    IpAddr::V6(address) => address,
                },
                gid_type: match kind {
                    "ib" => GidType::InfiniBand,
                    "v1" => GidType::RoceV1,
                    _ => GidType::RoceV2,
                },
                prefix_length: Some(address.prefix_len()),
            }
        };
        PortOffer {
            device: words[0].to_owned(),
            port: 1,
            link: if words[2].starts_with("ib") {
                LinkLayer::InfiniBand
            } else {
                LinkLayer::Roce
            },
            bits_per_second: Some(words[1].parse().unwrap()),
            mtu: 1024,
            lid: 1,
            wants_grh: false,
            pkey: None,
            gids: words[2..].iter().zip(0..).map(gid).collect(),
        }
    }

    /// The TCP connection goes from 192.0.2.1 to 192.0.2.2.
    fn chosen(client: &[&str], server: &[&str]) -> Result<(GidPlace, GidPlace)> {
        let [client, server] =
            [client, server].map(|it| it.iter().map(|it| port(it)).collect::<Vec<_>>());
        let end = |ports, last| Candidates {
            ports,
            address: [192, 0, 2, last].into(),
        };
        choose(end(&client, 1), end(&server, 2))
    }

    #[test]
    fn each_end_gets_its_own_index_of_a_routable_roce_v2_gid() {
        let client = "a 100 v1=fe80::1/64 v2=fe80::1/64 v1=10.0.0.1/24 v2=10.0.0.1/24";
        let server = "a 100 v1=fe80::2/64 v2=fe80::2/64 v1=10.9.0.2/24 v2=10.9.0.2/24 v1=10.0.0.2/24 v2=10.0.0.2/24";
        assert_eq!(chosen(&[client], &[server]), Ok(((0, 3), (0, 5))));
        let routed = "a 100 v2=fe80::2/64 v2=2001:db8::2/64 v2=10.9.0.2/31";
        assert_eq!(chosen(&[client], &[routed]), Ok(((0, 3), (0, 2))));
        let without_address = "a 100 v1=fe80::2/64 v2=fe80::2/64";
        assert_eq!(chosen(&[client], &[without_address]), Ok(((0, 1), (0, 1))));
    }

    #[test]
    fn the_server_takes_the_clients_rail() {
        let rails = ["a 400 v2=10.0.0.2/24", "b 400 v2=10.0.1.2/24"];
        assert_eq!(
            chosen(&["a 400 v2=10.0.1.1/24"], &rails),
            Ok(((0, 0), (1, 0)))
        );
        assert_eq!(
            chosen(&["b 400 v2=10.7.0.1/31"], &rails),
            Ok(((0, 0), (1, 0)))
        );
        let infiniband = ["a 400 ib=fe80::2/64", "b 400 ib=fe80::3/64"];
        assert_eq!(
            chosen(&["b 400 ib=fe80::1/64"], &infiniband),
            Ok(((0, 0), (1, 0)))
        );
    }

    #[test]
    fn the_dialled_port_outranks_a_faster_one_and_otherwise_the_fastest_wins() {
        let host = |last: u8, subnet: &str| {
            [
                format!("slow 25 v2={subnet}.{last}/24"),
                format!("fast 400 ib=fe80::{last}/64"),
            ]
        };
        for (subnet, place) in [("192.0.2", 0), ("10.0.0", 1)] {
            let ([a, b], [c, d]) = (host(1, subnet), host(2, subnet));
            assert_eq!(chosen(&[&a, &b], &[&c, &d]), Ok(((place, 0), (place, 0))));
        }
    }

    #[test]
    fn ends_that_cannot_talk_are_both_named() {
        for server in [
            "b 100 ib=fe80::2/64",
            "b 100 v1=10.0.0.2/24",
            "b 100 v2=2001:db8::2/64",
        ] {
            let error = chosen(&["a 100 v2=10.0.0.1/24"], &[server]).unwrap_err();
            let start = "no port of the client's (a:1, GID 0 (RoCE v2 10.0.0.1)) can talk to one of the server's (b:1, ";
            assert!(error.message().starts_with(start), "{error}");
        }
    }
}
