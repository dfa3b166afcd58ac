//! Heartbeats. A rank writes its own, and waits for another rank only while that one's continues.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::shared_dir::{Departure, RankState, SharedDir, StateFile};
use crate::error::{Error, Result};
use crate::os::{Interrupt, wait_for_input};
use crate::units::format_duration;

/// The longest wait between two reads of another rank's files.
pub const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many ranks' heartbeats to watch before joining a job that has no id.
const MAX_RANKS_WATCHED: usize = 16;

pub enum RankStatus {
    Ready(RankState),
    NotYet,
    Gone,
}

/// How a wait for another rank ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitOutcome {
    Reached,
    Gone,
}

struct OwnState {
    state: RankState,
    /// When the main thread last made progress. `None` during a computation, which has no time
    /// limit.
    last_progress: Option<Instant>,
}

pub struct Liveness<'a> {
    shared_dir: &'a SharedDir,
    rank: usize,
    interrupt: &'a Interrupt,
    timeout: Duration,
    start_timeout: Duration,
    started: Instant,
    own: Mutex<OwnState>,
    /// Each rank's latest heartbeat count, and when this rank first saw that count.
    beats: Mutex<HashMap<usize, (Option<u64>, Instant)>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> Liveness<'a> {
    pub fn new(
        shared_dir: &'a SharedDir,
        rank: usize,
        interrupt: &'a Interrupt,
        timeout: Duration,
        start_timeout: Duration,
    ) -> Self {
        let own = Mutex::new(OwnState {
            state: RankState::default(),
            last_progress: Some(Instant::now()),
        });
        Self {
            shared_dir,
            rank,
            interrupt,
            timeout,
            start_timeout,
            started: Instant::now(),
            own,
            beats: Mutex::default(),
        }
    }

    fn beat_interval(&self) -> Duration {
        (self.timeout / 10).min(Duration::from_secs(1))
    }

    /// Writes heartbeats until `stop`. They pause while the main thread is stuck, or the other
    /// ranks would wait for it for ever.
    pub fn beat_until(&self, stop: &Interrupt) {
        let max_stall = 3 * self.timeout + Duration::from_secs(60);
        while wait_for_input([stop.as_fd()], self.beat_interval()).is_ok() && !stop.is_raised() {
            if locked(&self.own)
                .last_progress
                .is_none_or(|last_progress| last_progress.elapsed() < max_stall)
            {
                // If the write keeps failing, the main thread's next step fails too and reports it.
                let _ = self.update(|_| ());
            }
        }
    }

    pub fn update(&self, change: impl FnOnce(&mut RankState)) -> Result<()> {
        let mut own = locked(&self.own);
        change(&mut own.state);
        own.state.beat += 1;
        self.shared_dir.set_state(self.rank, own.state)
    }

    pub fn reach(&self, step: u32) -> Result<()> {
        self.update(|state| state.step = Some(step))
    }

    /// Records local progress. A running measurement calls this, so it must not wait for the lock,
    /// which is held during file writes.
    pub fn note_progress(&self) {
        if let Ok(mut own) = self.own.try_lock() {
            own.last_progress = Some(Instant::now());
        }
    }

    /// Runs `work` with no limit on how long it may take before heartbeats stop.
    pub fn computing<T>(&self, work: impl FnOnce() -> T) -> T {
        locked(&self.own).last_progress = None;
        let result = work();
        locked(&self.own).last_progress = Some(Instant::now());
        result
    }

    /// Whether any rank's heartbeat advances within the timeout. If none does, the files are from
    /// an earlier job.
    pub fn sees_heartbeat(&self, ranks: usize) -> Result<bool> {
        let mut first_seen = HashMap::new();
        let since = Instant::now();
        while since.elapsed() < self.timeout {
            self.interrupt.check()?;
            let beats = (0..ranks)
                .filter_map(|rank| Some((rank, self.shared_dir.state(rank).ok()?.state()?.beat)));
            if beats
                .take(MAX_RANKS_WATCHED)
                .any(|(rank, beat)| *first_seen.entry(rank).or_insert(beat) != beat)
            {
                return Ok(true);
            }
            wait_for_input([self.interrupt.as_fd()], self.beat_interval() / 2)?;
        }
        Ok(false)
    }

    /// Checks once whether a rank has reached a step, and declares it gone if it is overdue.
    pub fn poll(&self, rank: usize, step: u32, waited: Duration) -> Result<RankStatus> {
        self.note_progress();
        self.interrupt.check()?;
        if self.shared_dir.gone(rank)?.is_some() {
            return Ok(RankStatus::Gone);
        }
        let overdue = match self.shared_dir.state(rank)? {
            StateFile::Missing => (self.started.elapsed() > self.start_timeout).then(|| {
                format!(
                    "did not start within {}",
                    format_duration(self.start_timeout)
                )
            }),
            file => {
                let state = file.state();
                let silence = self.silence(rank, state.map(|state| state.beat));
                if let Some(state) = state.filter(|state| state.has_reached(step)) {
                    return Ok(RankStatus::Ready(state));
                }
                // The whole job may have been suspended, this rank included, so allow the other
                // rank a few heartbeats before giving up on it.
                (silence > self.timeout && waited > 3 * self.beat_interval()).then(|| {
                    format!(
                        "died or froze: it was silent for {}",
                        format_duration(self.timeout)
                    )
                })
            }
        };
        let Some(reason) = overdue else {
            return Ok(RankStatus::NotYet);
        };
        self.shared_dir
            .declare_gone(rank, &Departure::Failed(reason))?;
        Ok(RankStatus::Gone)
    }

    fn silence(&self, rank: usize, beat: Option<u64>) -> Duration {
        let mut beats = locked(&self.beats);
        let last = beats.entry(rank).or_insert((beat, Instant::now()));
        if beat > last.0 {
            *last = (beat, Instant::now());
        }
        last.1.elapsed()
    }

    /// Waits until a rank has reached a step or is gone. This cannot deadlock: a rank waits only
    /// for those that are behind it, so every chain of waits ends at one that is working or silent.
    pub fn wait_for(&self, rank: usize, step: u32) -> Result<WaitOutcome> {
        let since = Instant::now();
        loop {
            match self.poll(rank, step, since.elapsed())? {
                RankStatus::Ready(_) => return Ok(WaitOutcome::Reached),
                RankStatus::Gone => return Ok(WaitOutcome::Gone),
                RankStatus::NotYet => {}
            }
            let pause = (since.elapsed() / 4).clamp(Duration::from_millis(2), MAX_POLL_INTERVAL);
            wait_for_input([self.interrupt.as_fd()], pause)?;
        }
    }

    /// Fails if the other ranks have given up on this one, since its traffic would disturb their
    /// runs.
    pub fn check_not_gone(&self) -> Result<()> {
        let Some(reason) = self.shared_dir.gone(self.rank)? else {
            return Ok(());
        };
        Err(Error::failed(format!(
            "the others have gone on without this rank, which {reason}"
        ))
        .help("if it is only slow, raise --start-timeout or --timeout"))
    }
}
