//! `--cpu_util`: user time as a share of user and idle time, over all of the host's cores.
//!
//! The part of the run that counts is known only afterwards, so the kernel's totals are logged throughout.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use procfs::{CurrentSI, KernelStats};

use crate::error::{Error, Result};
use crate::os::{lock, spawn};

const FIRST_INTERVAL: Duration = Duration::from_millis(50);
/// At this many readings every other one is dropped, and the interval doubles.
const MAX_READINGS: usize = 1 << 16;

#[derive(Clone, Copy)]
struct CpuTotals {
    at: Instant,
    user: u64,
    idle: u64,
}

impl CpuTotals {
    fn read() -> Result<Self> {
        let total = KernelStats::current()
            .map_err(|cause| {
                Error::failed(format!("cannot read /proc/stat: {cause}"))
                    .help("leave out --cpu_util")
            })?
            .total;
        Ok(Self {
            at: Instant::now(),
            user: total.user,
            idle: total.idle,
        })
    }
}

pub struct CpuLoadLog {
    readings: Arc<Mutex<Vec<CpuTotals>>>,
    /// The logging thread ends when this is dropped.
    _is_wanted: mpsc::Sender<()>,
}

impl CpuLoadLog {
    pub fn start() -> Result<Self> {
        let readings = Arc::new(Mutex::new(vec![CpuTotals::read()?]));
        let (is_wanted, wanted) = mpsc::channel();
        let log = readings.clone();
        spawn("cpu-load", move || {
            let mut interval = FIRST_INTERVAL;
            while wanted.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let mut log = lock(&log);
                log.extend(CpuTotals::read());
                if log.len() >= MAX_READINGS {
                    *log = log.iter().copied().step_by(2).collect();
                    interval *= 2;
                }
            }
        })?;
        Ok(Self {
            readings,
            _is_wanted: is_wanted,
        })
    }

    /// The percentage between two moments, each given by how long ago it was.
    pub fn percent(&self, ago: [Duration; 2]) -> f64 {
        percent_between(&lock(&self.readings), Instant::now(), ago)
    }
}

fn percent_between(readings: &[CpuTotals], now: Instant, ago: [Duration; 2]) -> f64 {
    let [from, until] = ago.map(|ago| {
        let distance = |reading: &&CpuTotals| (now - reading.at).abs_diff(ago);
        readings
            .iter()
            .min_by_key(distance)
            .expect("the log starts with a reading")
    });
    let user = until.user.saturating_sub(from.user);
    let idle = until.idle.saturating_sub(from.idle);
    100.0 * user as f64 / (user + idle).max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_readings_nearest_to_the_window_count() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let readings = [
            (0, 0, 0),
            (1, 0, 400),
            (2, 100, 700),
            (3, 200, 1000),
            (4, 200, 1400),
        ]
        .map(|(seconds, user, idle)| CpuTotals {
            at: after(seconds),
            user,
            idle,
        });
        let ago = [3900, 2100].map(Duration::from_millis);
        assert_eq!(percent_between(&readings, after(5), ago), 25.0);
    }
}
