//! When a run is given up: the other end must be heard from, and one of the two must get somewhere, within the timeout.

use std::time::{Duration, Instant};

pub struct Watchdog {
    pub timeout: Duration,
    last_heard: Instant,
    last_moved: Instant,
    last_moved_here: Instant,
    last_heartbeat: Instant,
    /// What heartbeats carry: a number that rises whenever an end gets somewhere.
    progress: u64,
    peer_progress: u64,
}

impl Watchdog {
    pub fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            timeout,
            last_heard: now,
            last_moved: now,
            last_moved_here: now,
            last_heartbeat: now,
            progress: 0,
            peer_progress: 0,
        }
    }

    /// This end has got somewhere.
    pub fn note_progress(&mut self) {
        self.progress += 1;
        self.last_moved = Instant::now();
        self.last_moved_here = self.last_moved;
    }

    pub fn idle_here(&self) -> Duration {
        self.last_moved_here.elapsed()
    }

    /// The other end has got somewhere.
    pub fn note_peer_progress(&mut self) {
        self.last_moved = Instant::now();
    }

    /// The other end has shown life.
    pub fn heard(&mut self) {
        self.last_heard = Instant::now();
    }

    pub fn take_heartbeat(&mut self, progress: u64) {
        if progress != std::mem::replace(&mut self.peer_progress, progress) {
            self.note_peer_progress();
        }
    }

    pub fn heartbeat_interval(&self) -> Duration {
        (self.timeout / 5).min(Duration::from_millis(500))
    }

    /// What to send, if a heartbeat is due.
    pub fn next_heartbeat(&mut self) -> Option<u64> {
        let is_due = self.last_heartbeat.elapsed() >= self.heartbeat_interval();
        is_due
            .then(|| self.last_heartbeat = Instant::now())
            .map(|()| self.progress)
    }

    pub fn silence(&self) -> Duration {
        self.last_heard.elapsed()
    }

    /// A stall is blamed on the other end if that has been silent for most of it.
    pub fn has_gone_silent(&self) -> bool {
        self.silence()
            > if self.last_moved.elapsed() > self.timeout {
                self.timeout * 3 / 4
            } else {
                self.timeout
            }
    }

    /// Says so once, which leaves another timeout for handing over the records.
    pub fn has_just_stalled(&mut self) -> bool {
        let is_stalled = self.last_moved.elapsed() > self.timeout;
        if is_stalled {
            self.last_moved = Instant::now();
        }
        is_stalled
    }
}
