//! Chooses a core for each polling thread.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::error::{Error, Result};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Where a thread runs: one core, or any of several if none is free.
pub struct Core {
    cpus: Vec<usize>,
    /// An abstract socket named for the core. Other cqtrace threads on this host, in any process, see
    /// that the name is taken, and the kernel frees it however this process ends.
    _claim: Option<UnixDatagram>,
}

fn claim(cpu: usize) -> Option<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("cqtrace-core-{cpu}")).ok()?)
        .ok()
}

impl Core {
    /// A free core among `chosen`, or by default among those `nearby` that this process may use.
    pub fn choose(thread: usize, chosen: &[usize], nearby: Option<&[usize]>) -> Self {
        let mut candidates = chosen.to_vec();
        if chosen.is_empty() {
            let allowed = sched_getaffinity(THIS_THREAD).unwrap_or_default();
            candidates = (0..CpuSet::count())
                .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
                .collect();
            if let Some(nearby) =
                nearby.filter(|nearby| candidates.iter().any(|cpu| nearby.contains(cpu)))
            {
                candidates.retain(|cpu| nearby.contains(cpu));
            }
            // The scheduler has just found this core idle, which is more than is known of the others.
            let current = sched_getcpu()
                .ok()
                .and_then(|current| candidates.iter().position(|&cpu| cpu == current));
            candidates.rotate_left(current.unwrap_or(0));
        }
        match candidates.iter().find_map(|&cpu| Some((cpu, claim(cpu)?))) {
            Some((cpu, claim)) => Self {
                cpus: vec![cpu],
                _claim: Some(claim),
            },
            None if chosen.is_empty() => Self {
                cpus: candidates,
                _claim: None,
            },
            None => Self {
                cpus: vec![chosen[thread % chosen.len()]],
                _claim: None,
            },
        }
    }

    /// Refuses cores that this process cannot run on.
    pub fn check(chosen: &[usize]) -> Result<()> {
        chosen.iter().try_for_each(|&cpu| {
            Self {
                cpus: vec![cpu],
                _claim: None,
            }
            .visit()
            .map(drop)
        })
    }

    /// Moves the calling thread here for good.
    pub fn settle(&self) -> Result<()> {
        let mut set = CpuSet::new();
        let moved = self
            .cpus
            .iter()
            .try_for_each(|&cpu| set.set(cpu))
            .and_then(|()| sched_setaffinity(THIS_THREAD, &set));
        moved.map_err(|errno| {
            Error::usage(format!(
                "cannot run on core {:?}: {}",
                self.cpus,
                errno.desc()
            ))
            .help("give --cpus cores that exist and that this process may use: `lscpu` lists them")
        })
    }

    /// Moves the calling thread here until the result is dropped.
    pub fn visit(&self) -> Result<AffinityGuard> {
        let visit = AffinityGuard(sched_getaffinity(THIS_THREAD).ok());
        self.settle().map(|()| visit)
    }
}

pub struct AffinityGuard(Option<CpuSet>);

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        // It was allowed a moment ago. If it no longer is, staying here does no harm.
        let _ = self.0.map(|home| sched_setaffinity(THIS_THREAD, &home));
    }
}
