//! Where a NIC and a GPU are in the PCIe tree, from sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use crate::rdma::{Device, parse_cpu_list};
use crate::trace::survey::PcieDistance;

/// Where the extended capabilities start in a function's configuration space.
const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const ACS_CAPABILITY: u16 = 0x000d;
const ACS_CONTROL_OFFSET: usize = 6;
/// P2P Request Redirect and P2P Completion Redirect.
const ACS_REDIRECTS: u16 = 1 << 2 | 1 << 3;

pub struct PciFunction {
    sysfs: PathBuf,
    /// The folders of the host bridge, of each bridge below it, and last of the function.
    chain: Vec<PathBuf>,
}

fn file_name(folder: &Path) -> &str {
    folder
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

fn read_line(file: PathBuf) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

/// Where sysfs is mounted, as libibverbs has it. A device's folder is `class/infiniband/NAME` below that.
fn sysfs_of(device: &Device) -> Option<PathBuf> {
    device.sysfs_folder().ancestors().nth(3).map(Path::to_owned)
}

impl PciFunction {
    /// `None` for a device that is not on PCIe.
    pub fn of_nic(device: &Device) -> Option<Self> {
        Self::at(sysfs_of(device)?, &device.sysfs_folder().join("device"))
    }

    /// `any_nic` says where sysfs is.
    pub fn of_gpu(pci_address: &str, any_nic: Option<&Device>) -> Option<Self> {
        let sysfs = any_nic.and_then(sysfs_of).unwrap_or_else(|| "/sys".into());
        let link = sysfs.join("bus/pci/devices").join(pci_address);
        Self::at(sysfs, &link)
    }

    fn at(sysfs: PathBuf, link: &Path) -> Option<Self> {
        let folder = fs::canonicalize(link).ok()?;
        let mut chain = Vec::new();
        // A function is named like 0000:3b:00.0, and a host bridge like pci0000:3a. A subfunction's folder is neither.
        for ancestor in folder.ancestors() {
            let name = file_name(ancestor);
            match name.matches(':').count() {
                2 => chain.insert(0, ancestor.to_owned()),
                1 if name.starts_with("pci") && !chain.is_empty() => {
                    chain.insert(0, ancestor.to_owned());
                    return Some(Self { sysfs, chain });
                }
                _ => {}
            }
        }
        None
    }

    fn attribute(&self, name: &str) -> Option<String> {
        read_line(self.chain.last()?.join(name))
    }

    /// `None` if the firmware does not say.
    pub fn numa_node(&self) -> Option<u32> {
        self.attribute("numa_node")?.parse().ok()
    }

    fn socket(&self) -> Option<String> {
        let system = self.sysfs.join("devices/system");
        let cpus = read_line(system.join(format!("node/node{}/cpulist", self.numa_node()?)))?;
        let cpu = *parse_cpu_list(&cpus).ok()?.first()?;
        read_line(system.join(format!("cpu/cpu{cpu}/topology/physical_package_id")))
    }

    /// Whether an IOMMU translates this function's DMA, instead of passing it through.
    pub fn is_translated(&self) -> bool {
        self.attribute("iommu_group/type")
            .is_some_and(|kind| kind.starts_with("DMA"))
    }

    fn shared_levels(&self, other: &Self) -> usize {
        let pairs = self.chain.iter().zip(&other.chain);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// `None` if they are under different host bridges whose places are not known.
    pub fn distance(&self, other: &Self) -> Option<PcieDistance> {
        Some(match self.shared_levels(other) {
            0 if self.numa_node()? == other.numa_node()? => PcieDistance::NumaNode,
            0 if self.socket()? == other.socket()? => PcieDistance::Socket,
            0 => PcieDistance::AcrossSockets,
            1 => PcieDistance::HostBridge,
            // Two devices can share a root port only through a switch.
            _ => PcieDistance::Switch,
        })
    }

    /// The switch ports between the two whose ACS sends peer-to-peer traffic up to the CPU. `None` if they share no
    /// switch, or if a port's settings cannot be read, which only root can do.
    pub fn redirecting_ports(&self, other: &Self) -> Option<Vec<String>> {
        let shared = self.shared_levels(other);
        if shared < 2 {
            return None;
        }
        let mut ports = Vec::new();
        for chain in [&self.chain, &other.chain] {
            for bridge in chain[..chain.len() - 1].iter().skip(shared) {
                if redirects(&fs::read(bridge.join("config")).ok()?)? {
                    ports.push(file_name(bridge).to_owned());
                }
            }
        }
        Some(ports)
    }
}

/// Whether a port's configuration space has an ACS redirect on. `None` if that part of it is missing.
fn redirects(config: &[u8]) -> Option<bool> {
    let word = |at: usize| Some(u16::from_le_bytes(*config.get(at..)?.first_chunk()?));
    let mut at = FIRST_EXTENDED_CAPABILITY;
    // The limit ends a list that loops.
    for _ in 0..config.len() / 4 {
        if word(at)? == ACS_CAPABILITY {
            return Some(word(at + ACS_CONTROL_OFFSET)? & ACS_REDIRECTS != 0);
        }
        at = usize::from(word(at + 2)? >> 4);
        if at < FIRST_EXTENDED_CAPABILITY {
            return Some(false);
        }
    }
    None
}
