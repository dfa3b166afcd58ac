//! Device information from sysfs and procfs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::Device;

/// Substrings of the names of error and congestion counters. Other counters count ordinary traffic.
const ERROR_COUNTER_PATTERNS: &[&str] = &[
    "_err",
    "error",
    "retr",
    "rnr",
    "seq",
    "dup",
    "cnp",
    "ecn",
    "congest",
    "discard",
    "drop",
    "nak",
    "timeout",
    "out_of",
    "link_down",
    "wait",
    "slow",
    "icrc",
    "overrun",
    "fail",
    "invalid",
    "reject",
    "pause",
    "oos",
    "exceeded",
    "violation",
    "bad",
];

/// A port's error and congestion counters at one moment.
#[derive(Default)]
pub struct Counters(BTreeMap<String, u64>);

impl Counters {
    fn read(port_folder: &Path) -> Self {
        let files = ["counters", "hw_counters"]
            .into_iter()
            .filter_map(|kind| fs::read_dir(port_folder.join(kind)).ok());
        let counters = files.flatten().flatten().filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            let lowercase = name.to_ascii_lowercase();
            if !ERROR_COUNTER_PATTERNS
                .iter()
                .any(|part| lowercase.contains(part))
            {
                return None;
            }
            Some((
                name,
                fs::read_to_string(file.path()).ok()?.trim().parse().ok()?,
            ))
        });
        Self(counters.collect())
    }

    /// The counters that have risen since `earlier`, and by how much.
    pub fn risen_since(&self, earlier: &Self) -> BTreeMap<String, u64> {
        let rise = |(name, now): (&String, &u64)| {
            Some((name.clone(), now.checked_sub(*earlier.0.get(name)?)?))
        };
        self.0
            .iter()
            .filter_map(rise)
            .filter(|&(_, rise)| rise > 0)
            .collect()
    }
}

impl Device {
    pub fn counters(&self, port: u8) -> Counters {
        Counters::read(&self.sysfs_folder().join(format!("ports/{port}")))
    }

    pub fn numa_node(&self) -> Option<u32> {
        fs::read_to_string(self.sysfs_folder().join("device/numa_node"))
            .ok()?
            .trim()
            .parse()
            .ok()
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
    fn only_error_counters_that_rose_are_reported() {
        let port = tempfile::tempdir().unwrap();
        fs::create_dir(port.path().join("hw_counters")).unwrap();
        let read = |values: [u64; 3]| {
            for (name, value) in ["np_cnp_sent", "out_of_buffer", "rx_write_requests"]
                .into_iter()
                .zip(values)
            {
                fs::write(
                    port.path().join("hw_counters").join(name),
                    format!("{value}\n"),
                )
                .unwrap();
            }
            Counters::read(port.path())
        };
        let before = read([5, 9, 100]);
        assert_eq!(
            read([12, 9, 900]).risen_since(&before),
            BTreeMap::from([("np_cnp_sent".to_owned(), 7)])
        );
    }

    #[test]
    fn cpu_lists_take_ranges_and_refuse_nonsense() {
        assert_eq!(parse_cpu_list("0-2,8\n"), Ok(vec![0, 1, 2, 8]));
        for text in ["", "3-1", "0-99999999999", "a", "1,,2"] {
            assert!(parse_cpu_list(text).is_err(), "{text}");
        }
    }
}
