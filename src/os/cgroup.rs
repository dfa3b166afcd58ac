//! The memory limits of this process's cgroups. Slurm, Kubernetes and systemd set these, and the kernel kills a
//! process that exceeds one instead of failing its allocation.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::Process;

use crate::error::{Error, Result};
use crate::units::format_size;

/// Memory reserved for what a plan does not count: thread stacks, the drivers' own memory, and the
/// summary and exports.
const RESERVED_BYTES: u64 = 16 << 20;
/// Cgroup v1 writes "no limit" as a number just below 2^63.
const NO_LIMIT: u64 = 1 << 62;

/// The file names of one version of the memory controller.
struct CgroupFiles {
    limit: &'static str,
    usage: &'static str,
    /// The keys in `memory.stat` of what the kernel frees before it kills anything.
    reclaimable: &'static [&'static str],
}

const V1: CgroupFiles = CgroupFiles {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};
const V2: CgroupFiles = CgroupFiles {
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// A cgroup that has a memory limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryCgroup {
    folder: PathBuf,
    limit_file: &'static str,
    limit: u64,
    /// What can still be allocated in it.
    pub available: u64,
}

impl MemoryCgroup {
    /// Of this process's cgroup and those above it, the one with the least memory available now.
    pub fn tightest() -> Option<Self> {
        let process = Process::myself().ok()?;
        let memberships = process.cgroups().ok()?.0;
        let mut found = Vec::new();
        for mount in process.mountinfo().ok()? {
            let (files, membership) = match mount.fs_type.as_str() {
                "cgroup2" => (&V2, memberships.iter().find(|cgroup| cgroup.hierarchy == 0)),
                "cgroup" if mount.super_options.contains_key("memory") => (
                    &V1,
                    memberships
                        .iter()
                        .find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory")),
                ),
                _ => continue,
            };
            // A container often has only its own part of the hierarchy mounted.
            let below_mount = membership
                .and_then(|cgroup| Path::new(&cgroup.pathname).strip_prefix(&mount.root).ok());
            if let Some(path) = below_mount
                && let Some(cgroup) = Self::tightest_from(&mount.mount_point, path, files)
            {
                found.push(cgroup);
            }
        }
        found.into_iter().min_by_key(|cgroup| cgroup.available)
    }

    fn tightest_from(mount_point: &Path, path: &Path, files: &CgroupFiles) -> Option<Self> {
        let limited = path
            .ancestors()
            .filter_map(|ancestor| Self::read(mount_point.join(ancestor), files));
        limited.min_by_key(|cgroup| cgroup.available)
    }

    /// `None` if the cgroup in this folder has no limit.
    fn read(folder: PathBuf, files: &CgroupFiles) -> Option<Self> {
        let number = |file: &str| {
            fs::read_to_string(folder.join(file))
                .ok()?
                .trim()
                .parse::<u64>()
                .ok()
        };
        let limit = number(files.limit).filter(|&limit| limit < NO_LIMIT)?;
        let statistics = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let reclaimable: u64 = statistics
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(key, _)| files.reclaimable.contains(key))
            .filter_map(|(_, bytes)| bytes.parse::<u64>().ok())
            .sum();
        let used = number(files.usage).unwrap_or(0).saturating_sub(reclaimable);
        let available = limit.saturating_sub(used + RESERVED_BYTES);
        Some(Self {
            folder,
            limit_file: files.limit,
            limit,
            available,
        })
    }

    /// What can still be allocated before any cgroup's limit is reached.
    pub fn available_bytes() -> u64 {
        Self::tightest().map_or(u64::MAX, |cgroup| cgroup.available)
    }

    /// Fails, naming this cgroup, unless `bytes` more fit in it.
    pub fn check(&self, bytes: u64) -> Result<()> {
        if bytes <= self.available {
            return Ok(());
        }
        let shortage = format!(
            "the plan needs {} of memory, and {self}",
            format_size(bytes)
        );
        Err(Error::unsupported(shortage).help(
            "lower --connections, --depth or --size, or raise that limit: it is Slurm's --mem, \
             a container's memory limit or systemd's MemoryMax",
        ))
    }
}

impl fmt::Display for MemoryCgroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.folder.join(self.limit_file);
        let limit = format_size(self.limit);
        let available = format_size(self.available);
        write!(
            f,
            "the cgroup's limit of {limit} ({}) leaves {available}",
            file.display()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn make_cgroup(
        folder: &Path,
        files: &CgroupFiles,
        limit: &str,
        used_mib: u64,
        statistics: &str,
    ) {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join(files.limit), format!("{limit}\n")).unwrap();
        fs::write(folder.join(files.usage), format!("{}\n", used_mib * MIB)).unwrap();
        fs::write(folder.join("memory.stat"), statistics).unwrap();
    }

    #[test]
    fn the_ancestor_with_the_least_left_is_the_tightest_and_its_page_cache_counts_as_free() {
        let mount = tempfile::tempdir().unwrap();
        let cache = format!(
            "anon 1\nfile {}\nactive_file {}\ninactive_file {}\n",
            90 * MIB,
            10 * MIB,
            20 * MIB
        );
        make_cgroup(
            &mount.path().join("job"),
            &V2,
            &(1024 * MIB).to_string(),
            978,
            &cache,
        );
        make_cgroup(
            &mount.path().join("job/step"),
            &V2,
            &(100 * MIB).to_string(),
            4,
            "",
        );
        make_cgroup(&mount.path().join("job/step/task"), &V2, "max", 4, "");
        let found =
            MemoryCgroup::tightest_from(mount.path(), Path::new("job/step/task"), &V2).unwrap();
        assert_eq!(found.available, (1024 - 978 + 30 - 16) * MIB);
        assert!(
            found
                .to_string()
                .ends_with("/job/memory.max) leaves 60 MiB"),
            "{found}"
        );
        assert!(found.check(60 * MIB).is_ok() && found.check(60 * MIB + 1).is_err());
    }

    #[test]
    fn version_1_has_its_own_files_and_its_own_word_for_no_limit() {
        let mount = tempfile::tempdir().unwrap();
        make_cgroup(mount.path(), &V1, "9223372036854771712", 500, "");
        assert_eq!(
            MemoryCgroup::tightest_from(mount.path(), Path::new("job"), &V1),
            None
        );
        let cache = format!("inactive_file 1\ntotal_inactive_file {}\n", 6 * MIB);
        make_cgroup(
            &mount.path().join("job"),
            &V1,
            &(100 * MIB).to_string(),
            10,
            &cache,
        );
        assert_eq!(
            MemoryCgroup::tightest_from(mount.path(), Path::new("job"), &V1)
                .unwrap()
                .available,
            80 * MIB
        );
    }
}
