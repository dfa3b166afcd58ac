//! Chooses a core for each polling thread.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::error::{Error, Result};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// A thread's CPU affinity: one core, or several if no core was free.
pub struct Core {
    cpus: Vec<usize>,
    /// An abstract Unix socket named after the core, which acts as a lock. Other cqtrace threads on
    /// this host, in any process, see that the name is taken, and the kernel frees it however this
    /// process ends.
    _claim: Option<UnixDatagram>,
}

fn claim(cpu: usize) -> Option<UnixDatagram> {
    let address = SocketAddr::from_abstract_name(format!("cqtrace-core-{cpu}")).ok()?;
    UnixDatagram::bind_addr(&address).ok()
}

impl Core {
    /// Claims a free core among `chosen`. If `chosen` is empty, the candidates are the cores that
    /// this process may use, narrowed to `nearby` if any of them is there.
    pub fn choose(thread: usize, chosen: &[usize], nearby: Option<&[usize]>) -> Self {
        let mut candidates = chosen.to_vec();
        if chosen.is_empty() {
            let allowed = sched_getaffinity(THIS_THREAD).unwrap_or_default();
            candidates = (0..CpuSet::count())
                .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
                .collect();
            if let Some(nearby) = nearby
                && candidates.iter().any(|cpu| nearby.contains(cpu))
            {
                candidates.retain(|cpu| nearby.contains(cpu));
            }
            // Try the current core first. The scheduler has just found it idle, and nothing is
            // known about the others.
            if let Ok(current) = sched_getcpu()
                && let Some(position) = candidates.iter().position(|&cpu| cpu == current)
            {
                candidates.rotate_left(position);
            }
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
        for &cpu in chosen {
            let core = Self {
                cpus: vec![cpu],
                _claim: None,
            };
            core.pin_temporarily()?;
        }
        Ok(())
    }

    /// Pins the calling thread to these cores.
    pub fn pin(&self) -> Result<()> {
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
            .help("set --cpus to cores that this process may use: `lscpu` lists them")
        })
    }

    /// Pins the calling thread to these cores until the guard is dropped.
    pub fn pin_temporarily(&self) -> Result<AffinityGuard> {
        let guard = AffinityGuard(sched_getaffinity(THIS_THREAD).ok());
        self.pin()?;
        Ok(guard)
    }
}

pub struct AffinityGuard(Option<CpuSet>);

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        // The old affinity was valid a moment ago. If it no longer is, keeping the current one does
        // no harm.
        if let Some(previous) = &self.0 {
            let _ = sched_setaffinity(THIS_THREAD, previous);
        }
    }
}
