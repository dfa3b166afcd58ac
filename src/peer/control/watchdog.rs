//! The two timeouts of a run: the other end must be heard from, and one of the two ends must make progress.

use std::time::{Duration, Instant};

/// A shorter gap between two checks is normal, since the control thread sleeps for up to 100 ms.
const MIN_PAUSE: Duration = Duration::from_millis(300);
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

pub struct Watchdog {
    pub timeout: Duration,
    last_check: Instant,
    last_heard: Instant,
    /// At either end.
    last_progress: Instant,
    last_own_progress: Instant,
    last_heartbeat: Instant,
    /// What heartbeats carry: a number that rises whenever this end makes progress.
    progress: u64,
    peer_progress: u64,
}

impl Watchdog {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self {
            timeout,
            last_check: now,
            last_heard: now,
            last_progress: now,
            last_own_progress: now,
            last_heartbeat: now,
            progress: 0,
            peer_progress: 0,
        }
    }

    /// Leaves out the time since the last call if this process was stopped for it, since the other end may have been too.
    pub fn discount_own_pause(&mut self, now: Instant) {
        let gap = now - self.last_check;
        self.last_check = now;
        if gap > MIN_PAUSE.max(self.timeout / 2) {
            for time in [
                &mut self.last_heard,
                &mut self.last_progress,
                &mut self.last_own_progress,
            ] {
                *time = now.min(*time + gap);
            }
        }
    }

    pub fn note_progress(&mut self, now: Instant) {
        self.progress += 1;
        self.last_progress = now;
        self.last_own_progress = now;
    }

    pub fn note_peer_progress(&mut self, now: Instant) {
        self.last_progress = now;
    }

    pub fn note_peer_alive(&mut self, now: Instant) {
        self.last_heard = now;
    }

    pub fn take_heartbeat(&mut self, progress: u64, now: Instant) {
        if progress != self.peer_progress {
            self.peer_progress = progress;
            self.note_peer_progress(now);
        }
    }

    pub fn time_without_own_progress(&self, now: Instant) -> Duration {
        now - self.last_own_progress
    }

    pub fn silence(&self, now: Instant) -> Duration {
        now - self.last_heard
    }

    pub fn heartbeat_interval(&self) -> Duration {
        MAX_HEARTBEAT_INTERVAL.min(self.timeout / 5)
    }

    /// The number to send, if a heartbeat is due.
    pub fn next_heartbeat(&mut self, now: Instant) -> Option<u64> {
        if now - self.last_heartbeat < self.heartbeat_interval() {
            return None;
        }
        self.last_heartbeat = now;
        Some(self.progress)
    }

    fn is_stalled(&self, now: Instant) -> bool {
        now - self.last_progress > self.timeout
    }

    /// A stall is blamed on the other end if that has been silent for most of it.
    pub fn is_peer_silent(&self, now: Instant) -> bool {
        let allowed = if self.is_stalled(now) {
            self.timeout * 3 / 4
        } else {
            self.timeout
        };
        self.silence(now) > allowed
    }

    /// Reports each stall once, which leaves another timeout for handing over the records.
    pub fn take_stall(&mut self, now: Instant) -> bool {
        let is_stalled = self.is_stalled(now);
        if is_stalled {
            self.last_progress = now;
        }
        is_stalled
    }
}
