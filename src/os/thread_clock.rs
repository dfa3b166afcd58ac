//! How long a thread has run, and how long it has waited for a core. Neither needs a privilege.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::time::ClockId;

/// Any thread can read it. Once its own thread has ended, it gives nothing.
pub struct ThreadClock {
    cpu_clock: Option<ClockId>,
    schedstat: Option<PathBuf>,
}

impl ThreadClock {
    #[allow(unsafe_code)]
    pub fn of_this_thread() -> Self {
        let mut cpu_clock = 0;
        // SAFETY: the calling thread is alive, and `cpu_clock` is valid for writing.
        let status = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut cpu_clock) };
        let folder = std::fs::read_link("/proc/thread-self").ok();
        Self {
            cpu_clock: (status == 0).then_some(ClockId::from_raw(cpu_clock)),
            schedstat: folder.map(|folder| Path::new("/proc").join(folder).join("schedstat")),
        }
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        Some(self.cpu_clock?.now().ok()?.into())
    }

    /// The time spent ready to run. The kernel adds each wait when it ends, and only with
    /// CONFIG_SCHED_INFO.
    pub fn core_wait(&self) -> Option<Duration> {
        let text = std::fs::read_to_string(self.schedstat.as_ref()?).ok()?;
        Some(Duration::from_nanos(text.split(' ').nth(1)?.parse().ok()?))
    }
}
