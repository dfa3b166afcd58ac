//! A polling thread's logs, in a run whose evidence is read while it goes on.

use std::sync::{Arc, Mutex};

use super::period_log::PeriodQueue;
use super::thread_watch::Observations;
use super::{LogLimits, ThreadLogs, ThreadWatch};
use crate::os::lock;

pub struct SharedLogs {
    pub gaps: Arc<PeriodQueue>,
    pub late_wakeups: Arc<PeriodQueue>,
    pub credit_waits: Arc<PeriodQueue>,
    pub backlogs: Arc<PeriodQueue>,
    /// What the thread's watch still had when the loop ended.
    last_observations: Mutex<Option<Observations>>,
}

impl SharedLogs {
    pub fn new(limits: LogLimits) -> Self {
        Self {
            gaps: PeriodQueue::new(limits),
            late_wakeups: PeriodQueue::new(limits),
            credit_waits: PeriodQueue::new(limits),
            backlogs: PeriodQueue::new(limits),
            last_observations: Mutex::new(None),
        }
    }

    pub fn leave(&self, observations: Option<Observations>) {
        *lock(&self.last_observations) = observations;
    }

    /// All that has been logged since the last call.
    pub fn take(&self, watch: &ThreadWatch) -> ThreadLogs {
        ThreadLogs {
            sleeps: watch.sleeps(),
            gaps: self.gaps.take(),
            late_wakeups: self.late_wakeups.take(),
            credit_waits: self.credit_waits.take(),
            backlogs: self.backlogs.take(),
            observations: (watch.take_so_far()).or_else(|| lock(&self.last_observations).take()),
        }
    }
}
