//! The 40 bytes that precede a datagram in its receive buffer.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::fabric::address::Grh;
use crate::sys::*;

pub const GRH_BYTES: usize = size_of::<ibv_grh>();
const NEXT_HEADER_BTH: u8 = 0x1b;
const NEXT_HEADER_UDP: u8 = 17;
const IPV4_BYTES: usize = 20;
/// The BTH, the DETH and the ICRC.
const TRANSPORT_BYTES: usize = 12 + 8 + 4;
const UDP_BYTES: usize = 8;

/// The header of a datagram of `len` bytes. RoCE v2 over IPv4 has an IPv4 header in the second half.
pub fn encode(grh: &Grh, len: usize) -> [u8; GRH_BYTES] {
    let is_v2 = grh.gid_type == IBV_GID_TYPE_ROCE_V2;
    let payload = len.next_multiple_of(4) + TRANSPORT_BYTES + if is_v2 { UDP_BYTES } else { 0 };
    let mut bytes = [0; GRH_BYTES];
    if let (true, Some(source), Some(destination)) =
        (is_v2, grh.sgid.to_ipv4_mapped(), grh.dgid.to_ipv4_mapped())
    {
        let header = &mut bytes[GRH_BYTES - IPV4_BYTES..];
        header[..2].copy_from_slice(&[0x45, grh.traffic_class]);
        header[2..4].copy_from_slice(&((IPV4_BYTES + payload) as u16).to_be_bytes());
        header[6..10].copy_from_slice(&[0x40, 0, grh.hop_limit, NEXT_HEADER_UDP]);
        header[12..16].copy_from_slice(&source.octets());
        header[16..].copy_from_slice(&destination.octets());
        let checksum = ipv4_checksum(header);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
    } else {
        let first_word = (6 << 28) | (u32::from(grh.traffic_class) << 20) | grh.flow_label;
        bytes[..4].copy_from_slice(&first_word.to_be_bytes());
        bytes[4..6].copy_from_slice(&(payload as u16).to_be_bytes());
        bytes[6] = if is_v2 {
            NEXT_HEADER_UDP
        } else {
            NEXT_HEADER_BTH
        };
        bytes[7] = grh.hop_limit;
        bytes[8..24].copy_from_slice(&grh.sgid.octets());
        bytes[24..].copy_from_slice(&grh.dgid.octets());
    }
    bytes
}

/// Reads a header back. RoCE v1's is the same as InfiniBand's, so both have the type `IBV_GID_TYPE_IB`.
pub fn decode(bytes: &[u8; GRH_BYTES]) -> Option<Grh> {
    let word = |at: usize| u32::from_be_bytes(std::array::from_fn(|index| bytes[at + index]));
    let gid =
        |at: usize| Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|index| bytes[at + index]));
    if bytes[0] >> 4 == 6 {
        return Some(Grh {
            sgid: gid(8),
            dgid: gid(24),
            gid_type: match bytes[6] {
                NEXT_HEADER_UDP => IBV_GID_TYPE_ROCE_V2,
                NEXT_HEADER_BTH => IBV_GID_TYPE_IB,
                _ => return None,
            },
            flow_label: word(0) & 0xf_ffff,
            traffic_class: (word(0) >> 20) as u8,
            hop_limit: bytes[7],
        });
    }
    (bytes[20] >> 4 == 4).then(|| Grh {
        sgid: Ipv4Addr::from_bits(word(32)).to_ipv6_mapped(),
        dgid: Ipv4Addr::from_bits(word(36)).to_ipv6_mapped(),
        gid_type: IBV_GID_TYPE_ROCE_V2,
        flow_label: 0,
        traffic_class: bytes[21],
        hop_limit: bytes[28],
    })
}

fn ipv4_checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter();
    let sum: u32 = words.map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_checksum_is_rfc_791s() {
        let header = 0x4500_0073_0000_4000_4011_0000_c0a8_0001_u128.to_be_bytes();
        assert_eq!(
            super::ipv4_checksum(&[&header[..], &[192, 168, 0, 199]].concat()),
            0xb861
        );
    }
}
