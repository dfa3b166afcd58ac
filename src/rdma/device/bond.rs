//! Watches a bonded interface through sysfs.
//!
//! rdma_cm reports a failover only if it changes the bond's hardware address, which by default it does not, and the RDMA
//! port of a bond stays active while any of its links is up.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::rdma::interface_with;
use crate::trace::DeviceEventKind;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Bond {
    folder: PathBuf,
    links: Vec<PathBuf>,
    /// The active link's name. It is empty in modes that use all links at once, such as 802.3ad.
    active: String,
    link_failures: u64,
    checked: Instant,
}

/// The folders of the interfaces directly under this one.
fn lower_interfaces(interface: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(interface).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("lower_"))
        .map(|entry| entry.path())
}

impl Bond {
    /// The bond that has this address, or that is under the VLAN that has it.
    pub fn under(address: IpAddr) -> Option<Self> {
        Self::at_or_under(&Path::new("/sys/class/net").join(interface_with(address)?))
    }

    fn at_or_under(interface: &Path) -> Option<Self> {
        if !interface.join("bonding").is_dir() {
            return lower_interfaces(interface).find_map(|lower| Self::at_or_under(&lower));
        }
        let mut bond = Self {
            folder: interface.to_owned(),
            links: lower_interfaces(interface).collect(),
            active: String::new(),
            link_failures: 0,
            checked: Instant::now(),
        };
        (bond.active, bond.link_failures) = bond.read()?;
        Some(bond)
    }

    /// The active link, and the sum of all links' failures.
    fn read(&self) -> Option<(String, u64)> {
        let failures = |link: &PathBuf| {
            let count = fs::read_to_string(link.join("bonding_slave/link_failure_count")).ok()?;
            count.trim().parse::<u64>().ok()
        };
        let active = fs::read_to_string(self.folder.join("bonding/active_slave")).ok()?;
        Some((active, self.links.iter().filter_map(failures).sum()))
    }

    /// What has changed since the last check.
    pub fn changes(&mut self) -> [Option<DeviceEventKind>; 2] {
        self.checked = Instant::now();
        self.checked = Instant::now();
        let Some((active, link_failures)) = self.read() else {
            return [None, None];
        };
        let changes = [
            (link_failures > self.link_failures).then_some(DeviceEventKind::BondLinkDown),
            (active != self.active && !active.is_empty()).then_some(DeviceEventKind::BondFailover),
        ];
        self.link_failures = link_failures;
        // A bond whose links are all down has no active one, and getting the same one back is no failover.
        if !active.is_empty() {
            self.active = active;
        }
        changes
    }

    pub fn is_check_due(&self) -> bool {
        self.checked.elapsed() >= CHECK_INTERVAL
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceEventKind::{BondFailover, BondLinkDown};
    use super::*;

    #[test]
    fn a_bond_under_a_vlan_reports_each_failed_link_and_failover_once() {
        let vlan = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = vlan.path().join("lower_bond0").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        assert!(Bond::at_or_under(vlan.path()).is_none());
        write("bonding/active_slave", "eth0\n");
        write("lower_eth0/bonding_slave/link_failure_count", "3\n");
        write("lower_eth1/bonding_slave/link_failure_count", "0\n");
        let mut bond = Bond::at_or_under(vlan.path()).unwrap();
        assert_eq!(bond.changes(), [None, None]);

        write("lower_eth0/bonding_slave/link_failure_count", "4\n");
        write("bonding/active_slave", "eth1\n");
        assert_eq!(bond.changes(), [Some(BondLinkDown), Some(BondFailover)]);
        for active in ["eth1\n", "", "eth1\n"] {
            write("bonding/active_slave", active);
            assert_eq!(bond.changes(), [None, None]);
        }
    }
}
