//! This process's limits on locked memory and open files.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

/// The remedy for a low limit on locked memory. The soft limit is already the hard one, which only root can raise. The
/// first clause is all that fits in a server's rejection.
pub const LOCKED_MEMORY_REMEDY: &str = "run `ulimit -l unlimited` as root, or raise the hard limit with `memlock` in \
    /etc/security/limits.conf or a unit's LimitMEMLOCK (under Slurm, slurmd's)";
/// The same for open files.
pub const OPEN_FILES_REMEDY: &str = "run `ulimit -n 65536` as root, or raise the hard limit with `nofile` in \
    /etc/security/limits.conf or a unit's LimitNOFILE (under Slurm, slurmd's)";

/// Raises the soft limits to the hard ones. Slurm copies the soft limits of the login node, which are often 8 MiB and
/// 1,024 files, to a job on nodes that allow far more.
pub fn raise_soft_limits() {
    for resource in [Resource::RLIMIT_MEMLOCK, Resource::RLIMIT_NOFILE] {
        // If this is refused, the old limit may still be enough, and an error names it if it is not.
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
}

pub fn open_file_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(RLIM_INFINITY, |(soft, _)| soft)
}

/// The bytes that this process may lock, unless it is exempt or has no limit.
pub fn locked_memory_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (limit != RLIM_INFINITY && !may_lock_any_amount()).then_some(limit)
}

/// The kernel exempts a process that has CAP_IPC_LOCK in the initial user namespace. Root in a rootless container has it
/// only in the container's.
fn may_lock_any_amount() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    /// The kernel's PROC_USER_INIT_INO.
    const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let capabilities = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    // A kernel without user namespaces has no such file.
    let is_in_other_namespace = fs::metadata("/proc/self/ns/user")
        .is_ok_and(|namespace| namespace.ino() != INITIAL_USER_NAMESPACE);
    capabilities.unwrap_or(0) & CAP_IPC_LOCK != 0 && !is_in_other_namespace
}
