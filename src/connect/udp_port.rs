//! RoCE v2's UDP source port, by which switches choose among equal-cost paths. The driver derives it from a connection's
//! flow label, so it is chosen by choosing that.

use std::ops::RangeInclusive;

use crate::plan::{MAX_FLOW_LABEL, UDP_PORTS};

const PORT_BITS: u32 = 14;
const PORT_MASK: u32 = (1 << PORT_BITS) - 1;
/// rdma_cm's label is its source port times this, plus its destination port.
const CM_MULTIPLIER: u32 = 31;
/// The lower ones are for root.
const CM_SOURCE_PORTS: RangeInclusive<u32> = 1024..=0xffff;

pub fn port_of_label(label: u32) -> u16 {
    UDP_PORTS.start() | ((label ^ (label >> PORT_BITS)) & PORT_MASK) as u16
}

/// Every label that gives this port. One of them can be 0, which leaves the choice to the driver.
fn labels_of(port: u16) -> impl Iterator<Item = u32> {
    (0..=MAX_FLOW_LABEL >> PORT_BITS)
        .map(move |high| high << PORT_BITS | (u32::from(port) ^ high) & PORT_MASK)
        .filter(|&label| label != 0)
}

pub fn label_of_port(port: u16) -> u32 {
    labels_of(port).next().expect("only one of them is 0")
}

/// The label that stands in for 0.
pub fn label_of_qps(qp_num: u32, peer_qp_num: u32) -> u32 {
    let product = u64::from(qp_num) * u64::from(peer_qp_num);
    let folded = product ^ (product >> 20);
    (folded ^ (folded >> 40)) as u32 & MAX_FLOW_LABEL
}

/// The source ports from which rdma_cm, dialling `to_port`, gives a connection this UDP port.
pub fn cm_source_ports(udp_port: u16, to_port: u16) -> impl Iterator<Item = u16> {
    // The sum is cut to 20 bits, and so can have lost up to two carries.
    let sums =
        labels_of(udp_port).flat_map(|label| (0..3).map(move |carries| carries << 20 | label));
    sums.filter_map(move |sum| sum.checked_sub(to_port.into()))
        .filter(|product| product.is_multiple_of(CM_MULTIPLIER))
        .map(|product| product / CM_MULTIPLIER)
        .filter(|port| CM_SOURCE_PORTS.contains(port))
        .map(|port| port as u16)
}

/// The ports from `first` on, wrapping around without end.
pub fn ports_from(first: u16) -> impl Iterator<Item = u16> {
    (first..=*UDP_PORTS.end()).chain(UDP_PORTS.cycle())
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn every_port_has_a_label_that_is_not_zero() {
        assert_eq!(
            [1, 0x3fff, 0xf_c000].map(port_of_label),
            [49_153, 65_535, 49_215]
        );
        for port in UDP_PORTS {
            let label = label_of_port(port);
            assert_eq!((port_of_label(label), label > 0), (port, true));
        }
    }

    #[test]
    fn the_source_ports_are_those_that_trying_each_one_finds() {
        for to_port in [7472u16, 65_535] {
            let mut tried: BTreeMap<u16, BTreeSet<u16>> = BTreeMap::new();
            for from_port in 1024..=u16::MAX {
                let label = (u32::from(from_port) * 31 + u32::from(to_port)) & 0xf_ffff;
                if label != 0 {
                    tried
                        .entry(port_of_label(label))
                        .or_default()
                        .insert(from_port);
                }
            }
            for port in UDP_PORTS {
                let found: BTreeSet<u16> = cm_source_ports(port, to_port).collect();
                assert_eq!(found, tried[&port]);
            }
        }
    }
}
