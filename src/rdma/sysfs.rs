//! Device information from sysfs and procfs.

use std::fs;

use super::Device;
use crate::trace::PcieLink;

impl Device {
    pub fn numa_node(&self) -> Option<u32> {
        fs::read_to_string(self.sysfs_folder().join("device/numa_node"))
            .ok()?
            .trim()
            .parse()
            .ok()
    }

    /// A virtual function has no link of its own, and reports 0 lanes at an unknown speed.
    pub fn pcie_link(&self) -> Option<PcieLink> {
        // The speeds read like `16.0 GT/s PCIe`.
        let number = |name: &str| -> Option<f64> {
            let text = fs::read_to_string(self.sysfs_folder().join("device").join(name)).ok()?;
            (text.split_whitespace().next()?.parse().ok()).filter(|&number| number > 0.0)
        };
        Some(PcieLink {
            lanes: number("current_link_width")? as u32,
            gigatransfers_per_second: number("current_link_speed")?,
            max_lanes: number("max_link_width")? as u32,
            max_gigatransfers_per_second: number("max_link_speed")?,
        })
    }

    /// The cores on the NIC's NUMA node, if it has one.
    pub fn nearby_cpus(&self) -> Option<Vec<usize>> {
        let list = fs::read_to_string(format!(
            "/sys/devices/system/node/node{}/cpulist",
            self.numa_node()?
        ))
        .ok()?;
        parse_cpu_list(&list).ok()
    }
}

/// Reads a list in the kernel's form, such as `0-3,8`.
pub fn parse_cpu_list(text: &str) -> Result<Vec<usize>, String> {
    const MAX_CORES: usize = libc::CPU_SETSIZE as usize;
    let core = |number: &str| {
        number
            .trim()
            .parse::<usize>()
            .ok()
            .filter(|&core| core < MAX_CORES)
    };
    let mut cores = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (core(first), core(last)) {
            (Some(first), Some(last)) if first <= last && cores.len() < MAX_CORES => {
                cores.extend(first..=last)
            }
            _ => {
                return Err(format!(
                    "expected cores below {MAX_CORES}, such as 2 or 0-3,8"
                ));
            }
        }
    }
    Ok(cores)
}

/// The version in the loaded library's file name, such as `1.14.44.0`.
pub fn libibverbs_version() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines()
        .find_map(|line| Some(line.split_once("/libibverbs.so.")?.1.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_take_ranges_and_refuse_nonsense() {
        assert_eq!(parse_cpu_list("0-2,8\n"), Ok(vec![0, 1, 2, 8]));
        for text in ["", "3-1", "0-99999999999", "a", "1,,2"] {
            assert!(parse_cpu_list(text).is_err(), "{text}");
        }
    }
}
