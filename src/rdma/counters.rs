//! A port's error and congestion counters, from sysfs and from its network interface.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::Device;
use crate::os::{InterfaceStatistics, lock};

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

/// The same for ethtool's statistics, most of which are about the kernel's own traffic.
const INTERFACE_PATTERNS: &[&str] = &["pause", "ecn", "marked", "discard", "pci_stall", "rx_drops"];

/// The kernel's cache expires on a timer tick, and ticks are at most this far apart.
const MAX_TICK: Duration = Duration::from_millis(10);
/// A cache can be set to last ten seconds, which no run should wait for.
const MAX_CACHE_WAIT: Duration = Duration::from_millis(200);

/// The counters' values at one moment.
#[derive(Clone, Default)]
pub struct Counters(BTreeMap<String, u64>);

impl Counters {
    pub fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    /// The counters that have risen since `earlier`, and by how much.
    pub fn risen_since(&self, earlier: &Self) -> BTreeMap<String, u64> {
        let rise = |(name, now): (&String, &u64)| {
            let rise = now.checked_sub(*earlier.0.get(name)?)?;
            (rise > 0).then(|| (name.clone(), rise))
        };
        self.0.iter().filter_map(rise).collect()
    }
}

/// The open files of one port's counters. All runs on the port share them.
pub struct PortCounters {
    folder: PathBuf,
    files: Vec<(String, File)>,
    interfaces: Vec<InterfaceStatistics>,
    /// How old a value can be, because the kernel serves `hw_counters` from a cache.
    pub max_age: Duration,
}

fn has_any(name: &str, patterns: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    patterns.iter().any(|part| name.contains(part))
}

/// Leaves out the statistics of single queues, such as `rx3_ecn_mark`, which the totals repeat.
fn is_wanted_statistic(name: &str) -> bool {
    let prefix = name.split('_').next().unwrap_or_default();
    let is_of_a_queue = prefix.contains(|c: char| c.is_ascii_digit()) || name.contains("queue");
    has_any(name, INTERFACE_PATTERNS) && !is_of_a_queue
}

/// The names and paths of a folder's entries.
fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// The port's Ethernet interface, and those below it if it is a bond.
fn interfaces_of(port_folder: &Path) -> Vec<String> {
    let Ok(name) = fs::read_to_string(port_folder.join("gid_attrs/ndevs/0")) else {
        return Vec::new();
    };
    let name = name.trim();
    entries(&Path::new("/sys/class/net").join(name))
        .filter_map(|(entry, _)| Some(entry.strip_prefix("lower_")?.to_owned()))
        .chain([name.to_owned()])
        .collect()
}

impl PortCounters {
    fn open(folder: PathBuf) -> Self {
        let files = ["counters", "hw_counters"]
            .into_iter()
            .flat_map(|kind| entries(&folder.join(kind)))
            .filter(|(name, _)| has_any(name, ERROR_COUNTER_PATTERNS))
            .filter_map(|(name, path)| Some((name, File::open(path).ok()?)))
            .collect();
        let interfaces = interfaces_of(&folder)
            .iter()
            .filter_map(|name| InterfaceStatistics::open(name, is_wanted_statistic))
            .collect();
        let lifespan = fs::read_to_string(folder.join("hw_counters/lifespan")).ok();
        let lifespan = lifespan.and_then(|text| text.trim().parse().ok());
        Self {
            max_age: lifespan.map_or(Duration::ZERO, |millis| {
                (Duration::from_millis(millis) + MAX_TICK).min(MAX_CACHE_WAIT)
            }),
            folder,
            files,
            interfaces,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.interfaces.is_empty()
    }

    /// On hardware this can take milliseconds, since it asks the firmware.
    pub fn read(&self) -> Counters {
        let value_of = |file: &File| {
            let mut text = [0; 32];
            let length = file.read_at(&mut text, 0).ok()?;
            str::from_utf8(&text[..length]).ok()?.trim().parse().ok()
        };
        let mut counters: BTreeMap<String, u64> = (self.files.iter())
            .filter_map(|(name, file)| Some((name.clone(), value_of(file)?)))
            .collect();
        for (name, value) in self.interfaces.iter().flat_map(InterfaceStatistics::read) {
            let total = counters.entry(name.to_owned()).or_default();
            *total = total.saturating_add(value);
        }
        Counters(counters)
    }
}

impl Device {
    pub fn counters(&self, port: u8) -> Arc<PortCounters> {
        static OPEN: Mutex<Vec<Weak<PortCounters>>> = Mutex::new(Vec::new());
        let folder = self.sysfs_folder().join(format!("ports/{port}"));
        let mut open = lock(&OPEN);
        open.retain(|counters| counters.strong_count() > 0);
        let mut shared = open.iter().filter_map(Weak::upgrade);
        if let Some(counters) = shared.find(|counters| counters.folder == folder) {
            return counters;
        }
        let counters = Arc::new(PortCounters::open(folder));
        open.push(Arc::downgrade(&counters));
        counters
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_error_counters_that_rose_are_reported_and_the_cache_is_allowed_for() {
        let port = tempfile::tempdir().unwrap();
        let folder = port.path().join("hw_counters");
        fs::create_dir(&folder).unwrap();
        let set = |values: [u64; 4]| {
            let names = [
                "np_cnp_sent",
                "out_of_buffer",
                "rx_write_requests",
                "lifespan",
            ];
            for (name, value) in names.into_iter().zip(values) {
                fs::write(folder.join(name), format!("{value}\n")).unwrap();
            }
        };
        set([5, 9, 100, 12]);
        let counters = PortCounters::open(port.path().to_owned());
        let before = counters.read();
        set([12, 9, 900, 12]);
        assert_eq!(
            counters.read().risen_since(&before),
            BTreeMap::from([("np_cnp_sent".to_owned(), 7)])
        );
        assert_eq!(counters.max_age, Duration::from_millis(22));
    }

    #[test]
    fn an_interfaces_pause_and_ecn_totals_are_wanted_and_its_queues_are_not() {
        for name in [
            "rx_prio3_pause",
            "tx_pause_ctrl_phy",
            "rx_prio3_marked",
            "rx_discards_phy",
        ] {
            assert!(is_wanted_statistic(name), "{name}");
        }
        for name in [
            "rx3_ecn_mark",
            "rx_queue_0_discards",
            "rx_prio3_bytes",
            "tx_packets",
        ] {
            assert!(!is_wanted_statistic(name), "{name}");
        }
    }
}
