//! What identifies this host, and which of its cores this process may use.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

pub fn host_name() -> String {
    nix::unistd::gethostname()
        .map(|name| name.to_string_lossy().into_owned())
        .unwrap_or_default()
}

/// The same for all processes on one host, in containers too.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// The calling thread's CPU affinity, unless the host has more cores than a `CpuSet` holds.
pub fn allowed_cores() -> Option<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
    let cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    Some(cores.collect())
}
