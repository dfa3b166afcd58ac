//! Warns when a port that nobody chose is not this host's best. The first interface is often the management network's.

use super::{DeviceName, LocalAddress};
use crate::plan::{Connect, LinkLayer};
use crate::rdma::Device;
use crate::trace::{Warning, WarningCode};
use crate::units::Unit;

struct ActivePort {
    /// With the port's number only if the device has several, as `--device` would be given it.
    name: DeviceName,
    link: LinkLayer,
    bits_per_second: Option<u64>,
    /// Whether a run could use it as it is: rdma_cm needs an IP address on it, and iWARP needs rdma_cm.
    is_usable: bool,
}

impl ActivePort {
    /// Leaves out the devices that cannot be opened or queried, since no run could use them.
    fn all(connect: Connect) -> Option<Vec<Self>> {
        let addresses = match connect {
            Connect::Cm => LocalAddress::all().ok()?,
            Connect::Tcp => Vec::new(),
        };
        let mut found = Vec::new();
        for (name, device) in Device::open_all().ok()? {
            let Ok(device) = device else { continue };
            for number in device.ports() {
                let Some(port) = device.port(number).ok().filter(|port| port.is_active()) else {
                    continue;
                };
                found.push(Self {
                    name: DeviceName {
                        name: name.clone(),
                        port: (device.ports().count() > 1).then_some(number),
                    },
                    link: port.link,
                    bits_per_second: port.bits_per_second,
                    is_usable: match connect {
                        Connect::Cm => (addresses.iter())
                            .any(|local| local.device == name && local.port == number),
                        Connect::Tcp => {
                            port.link != LinkLayer::Iwarp
                                && device.gids(number).is_ok_and(|gids| !gids.is_empty())
                        }
                    },
                });
            }
        }
        Some(found)
    }

    /// `mlx5_0 (RoCE, 25.0 Gb/s)`.
    fn describe(&self) -> String {
        let speed = self
            .bits_per_second
            .map(|speed| format!(", {}", Unit::BitsPerSecond.format(speed as f64)));
        format!("{} ({}{})", self.name, self.link, speed.unwrap_or_default())
    }

    fn is_faster_than(&self, other: &Self) -> bool {
        other.bits_per_second.is_some() && self.bits_per_second > other.bits_per_second
    }
}

/// The first of the fastest.
fn fastest<'a>(ports: impl Iterator<Item = &'a ActivePort>) -> Option<&'a ActivePort> {
    ports.min_by_key(|port| std::cmp::Reverse(port.bits_per_second))
}

fn warning(used: &ActivePort, ports: &[ActivePort]) -> Option<Warning> {
    let faster = ports
        .iter()
        .filter(|port| port.is_usable && port.is_faster_than(used));
    // IPoIB is often not set up, because MPI does not need it.
    let skipped = ports.iter().filter(|port| {
        !port.is_usable
            && port.link == LinkLayer::InfiniBand
            && (used.link != LinkLayer::InfiniBand || port.is_faster_than(used))
    });
    let mut findings = Vec::new();
    let mut remedies = Vec::new();
    if let Some(port) = fastest(faster) {
        findings.push(format!("{} is faster", port.describe()));
        remedies.push(format!("use `--device {}`", port.name));
    }
    if let Some(port) = fastest(skipped) {
        findings.push(format!(
            "{} was skipped because it has no IP address",
            port.describe()
        ));
        remedies.push(format!(
            "use `--connect tcp --device {0}`, which needs no IPoIB",
            port.name
        ));
    }
    (!findings.is_empty()).then(|| {
        Warning::new(
            WarningCode::SlowerPort,
            format!(
                "{} was used by default, and {}",
                used.describe(),
                findings.join(", and ")
            ),
            remedies.join(", or "),
        )
    })
}

impl LocalAddress {
    /// The warning for a port that was used by default, if this host has a faster one or an InfiniBand port that rdma_cm
    /// cannot use.
    pub fn slower_port_warning(device: &str, port: u8, connect: Connect) -> Option<Warning> {
        let ports = ActivePort::all(connect)?;
        let used = ports
            .iter()
            .find(|found| found.name.matches(device, port))?;
        warning(used, &ports)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use LinkLayer::{InfiniBand, Roce};

    /// The message and remedy when the first port is used. Each is a name, a link, Gb/s, and whether it has an address.
    fn warned(ports: &[(&str, LinkLayer, Option<u64>, bool)]) -> Option<[String; 2]> {
        let ports: Vec<_> = ports
            .iter()
            .map(|&(name, link, gigabits, is_usable)| ActivePort {
                name: name.parse().unwrap(),
                link,
                bits_per_second: gigabits.map(|gigabits| gigabits * 1_000_000_000),
                is_usable,
            })
            .collect();
        warning(&ports[0], &ports).map(|warning| [warning.message, warning.remedy])
    }

    #[test]
    fn the_first_of_the_fastest_ports_is_named_with_its_flag() {
        let ports = [
            ("bnxt_re0", Roce, Some(100), true),
            ("mlx5_0", Roce, Some(200), true),
            ("mlx5_1:2", InfiniBand, Some(400), true),
            ("mlx5_2", InfiniBand, Some(400), true),
        ];
        assert_eq!(
            warned(&ports).unwrap(),
            [
                "bnxt_re0 (RoCE, 100 Gb/s) was used by default, and mlx5_1:2 (InfiniBand, 400 Gb/s) is faster",
                "use `--device mlx5_1:2`"
            ]
        );
    }

    #[test]
    fn infiniband_without_an_address_is_named_beside_ethernet_of_any_speed() {
        let ports = [
            ("mlx5_0", Roce, Some(200), true),
            ("mlx5_1", InfiniBand, Some(100), false),
        ];
        assert_eq!(
            warned(&ports).unwrap(),
            [
                "mlx5_0 (RoCE, 200 Gb/s) was used by default, and mlx5_1 (InfiniBand, 100 Gb/s) was skipped \
                 because it has no IP address",
                "use `--connect tcp --device mlx5_1`, which needs no IPoIB"
            ]
        );
    }

    #[test]
    fn ports_that_are_not_known_to_be_better_give_no_warning() {
        for (speed, other) in [
            (Some(200), ("equal", InfiniBand, Some(200), true)),
            (Some(200), ("spare", InfiniBand, Some(200), false)),
            (Some(200), ("unused", Roce, Some(400), false)),
            (Some(200), ("unknown", InfiniBand, None, true)),
            (None, ("known", InfiniBand, Some(200), true)),
        ] {
            let used = ("mlx5_0", InfiniBand, speed, true);
            assert_eq!(warned(&[used, other]), None, "{other:?}");
        }
    }
}
