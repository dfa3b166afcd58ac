//! An end's polling threads: starting them, watching them, and gathering what they recorded.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc;
use std::time::Duration;

use super::evidence::{LogLimits, SharedLogs, ThreadLogs, ThreadWatch};
use super::message::Numbering;
use super::recv_mode::RecvMode;
use super::worker::Worker;
use super::{Fault, RecordedStream, ThreadUsage, WorkerResources};
use crate::clock::HostScale;
use crate::error::{Error, Result};
use crate::os::{Notifier, spawn};
use crate::plan::Direction;
use crate::trace::PollingCost;

/// One thread's progress counters, aligned so that no other thread writes to their cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct SharedProgress {
    sent: AtomicU64,
    received: AtomicU64,
    waits: AtomicU64,
    expects_datagrams: AtomicBool,
}

impl SharedProgress {
    pub fn publish(&self, progress: Progress) {
        self.sent.store(progress.sent, Relaxed);
        self.received.store(progress.received, Relaxed);
        self.waits.store(progress.waits, Relaxed);
        self.expects_datagrams
            .store(progress.expects_datagrams, Relaxed);
    }
}

pub(super) struct WorkerSignals {
    pub stop: AtomicBool,
    pub progress: Vec<SharedProgress>,
    watches: Vec<ThreadWatch>,
    /// One for each thread in a run that is watched, and otherwise none.
    shared_logs: Vec<SharedLogs>,
    finished: Notifier,
}

impl WorkerSignals {
    /// What each thread has logged since the last call, in a run that is watched.
    pub fn take_logs(&self) -> Vec<ThreadLogs> {
        let threads = self.shared_logs.iter().zip(&self.watches);
        threads.map(|(logs, watch)| logs.take(watch)).collect()
    }
}

/// An end's message counts so far, including the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub sent: u64,
    pub received: u64,
    /// Rises while a loop waits on purpose, as it does for a slow `--rate`.
    pub waits: u64,
    /// Whether the other end has begun to send datagrams, and has yet to finish.
    pub expects_datagrams: bool,
}

/// The result of one polling thread, or of all of them once merged.
#[derive(Default)]
pub struct WorkerResult {
    pub streams: Vec<RecordedStream>,
    pub polling: PollingCost,
    /// With each thread's number.
    pub logs: Vec<(u32, ThreadLogs)>,
    pub busy_polls: u64,
    pub stale_datagrams: u64,
    pub fault: Option<Fault>,
    /// The QPs and MRs, kept alive because the other end may still be using them.
    pub resources: Vec<Box<dyn Send>>,
}

impl WorkerResult {
    /// Runs the worker's loop on this thread, and gathers what it recorded.
    pub(super) fn of_running<M: RecvMode + Send + 'static>(
        mut worker: Worker<M>,
        numbering: Numbering,
        signals: &WorkerSignals,
    ) -> Self {
        let watch = &signals.watches[numbering.thread as usize];
        let shared_logs = signals.shared_logs.get(numbering.thread as usize);
        if let Some(shared) = shared_logs {
            worker.loop_clock.gaps.queue = Some(shared.gaps.clone());
            worker.loop_clock.late_wakeups.queue = Some(shared.late_wakeups.clone());
            worker.sender.credit_waits.queue = Some(shared.credit_waits.clone());
            worker.backlogs.log.queue = Some(shared.backlogs.clone());
        }
        watch.begin();
        let usage = ThreadUsage::start();
        let fault = worker.run(signals, numbering.thread as usize);
        let polling = PollingCost {
            longest_poll_gap_ns: worker.loop_clock.nanos(worker.loop_clock.longest_gap),
            credit_wait_ns: worker.loop_clock.nanos(worker.sender.credit_wait),
            ..usage.finish()
        };
        let mut logs = ThreadLogs {
            observations: watch.end(),
            sleeps: worker.queues.channel.is_some(),
            gaps: std::mem::take(&mut worker.loop_clock.gaps),
            late_wakeups: std::mem::take(&mut worker.loop_clock.late_wakeups),
            credit_waits: std::mem::take(&mut worker.sender.credit_waits),
            backlogs: worker.backlogs.finish(worker.loop_clock.now),
        };
        if let Some(shared) = shared_logs {
            shared.leave(logs.observations.take());
        }

        let mut streams = Vec::new();
        let mut resources: Vec<Box<dyn Send>> = Vec::new();
        for (index, sending) in worker.sender.connections.drain(..).enumerate() {
            streams.push(RecordedStream {
                connection: numbering.connection(index),
                direction: Direction::Tx,
                counts: sending.final_counts(),
                journal: sending.journal,
            });
            resources.push(Box::new(sending.wr_chain));
        }
        for (index, receiving) in worker.receiver.connections.drain(..).enumerate() {
            let counts = receiving.final_counts(numbering.warmup);
            if let Some(journal) = receiving.journal {
                streams.push(RecordedStream {
                    connection: numbering.connection(index),
                    direction: Direction::Rx,
                    counts,
                    journal,
                });
            }
        }
        let busy_polls = worker.queues.busy_polls();
        let stale_datagrams = worker.receiver.recv_mode.stale();

        resources.push(Box::new(worker));
        Self {
            streams,
            polling,
            logs: vec![(numbering.thread, logs)],
            busy_polls,
            stale_datagrams,
            fault,
            resources,
        }
    }

    fn merge(&mut self, mut other: Self) {
        self.streams.append(&mut other.streams);
        self.logs.append(&mut other.logs);
        self.resources.append(&mut other.resources);
        self.busy_polls += other.busy_polls;
        self.stale_datagrams += other.stale_datagrams;

        if let Some(fault) = other.fault {
            fault.keep_if_more_certain(&mut self.fault);
        }
        let total = &mut self.polling;
        let one = other.polling;
        total.cpus.extend(one.cpus);
        total.cpu_percent += one.cpu_percent;
        total.longest_poll_gap_ns = total.longest_poll_gap_ns.max(one.longest_poll_gap_ns);
        total.credit_wait_ns += one.credit_wait_ns;
        total.preemptions += one.preemptions;
        total.page_faults += one.page_faults;
    }
}

pub struct WorkerPool {
    pub(super) signals: Arc<WorkerSignals>,
    results: mpsc::Receiver<Result<WorkerResult>>,
    running: usize,
    merged: WorkerResult,
}

impl WorkerPool {
    pub fn start(workers: Vec<WorkerResources>, scale: HostScale) -> Result<Self> {
        let progress = workers.iter().map(|_| SharedProgress::default()).collect();
        let limits = LogLimits::new(workers.len() as u32, &scale);
        let watch = |worker: &WorkerResources| {
            ThreadWatch::new(worker.queues.channel.is_some(), scale, limits)
        };
        let signals = Arc::new(WorkerSignals {
            stop: false.into(),
            progress,
            watches: workers.iter().map(watch).collect(),
            shared_logs: (workers.iter())
                .filter(|worker| worker.context.plan.watch)
                .map(|_| SharedLogs::new(limits))
                .collect(),
            finished: Notifier::new()?,
        });
        let (result_sender, results) = mpsc::channel();
        let mut pool = Self {
            signals,
            results,
            running: 0,
            merged: WorkerResult::default(),
        };
        for worker in workers {
            let signals = pool.signals.clone();
            let result_sender = result_sender.clone();
            let work = move || {
                let result =
                    std::panic::catch_unwind(AssertUnwindSafe(|| worker.run(scale, &signals)))
                        .unwrap_or_else(|_| Err(Error::panicked("a polling thread")));
                // The send fails only if the pool has been dropped, and then nothing waits for the
                // notification.
                if result_sender.send(result).is_ok() {
                    signals.finished.notify();
                }
            };
            spawn("poll", work)?;
            pool.running += 1;
        }
        Ok(pool)
    }

    pub fn progress(&self) -> Progress {
        let mut sum = Progress::default();
        for counts in &self.signals.progress {
            sum.sent += counts.sent.load(Relaxed);
            sum.received += counts.received.load(Relaxed);
            sum.waits += counts.waits.load(Relaxed);
            sum.expects_datagrams |= counts.expects_datagrams.load(Relaxed);
        }
        sum
    }

    /// Collects the results that are ready, and returns whether every thread has ended. If one has
    /// failed, the others are told to stop.
    pub fn has_finished(&mut self) -> bool {
        self.signals.finished.clear();
        while let Ok(result) = self.results.try_recv() {
            self.take(result);
        }
        self.running == 0
    }

    fn take(&mut self, result: Result<WorkerResult>) {
        self.running -= 1;
        let failed = |error: Error| WorkerResult {
            fault: Some(error.into()),
            ..WorkerResult::default()
        };
        self.merged.merge(result.unwrap_or_else(failed));
        if self.merged.fault.is_some() {
            self.stop();
        }
    }

    /// Tells the threads to end as soon as they have recorded what is in flight.
    pub fn stop(&self) {
        self.signals.stop.store(true, Relaxed);
    }

    /// Stops the threads that are still running, and returns the merged result. A thread that is
    /// stuck in the driver is abandoned after a timeout.
    pub fn finish(mut self) -> WorkerResult {
        const TIMEOUT: Duration = Duration::from_secs(5);
        self.stop();
        while self.running > 0 {
            let stuck = || {
                Error::failed("a polling thread did not stop")
                    .help("its driver may be stuck: see dmesg")
            };
            let result = self
                .results
                .recv_timeout(TIMEOUT)
                .unwrap_or_else(|_| Err(stuck()));
            self.take(result);
        }
        std::mem::take(&mut self.merged)
    }
}

/// Readable when a thread has ended.
impl AsFd for WorkerPool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.finished.as_fd()
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.stop();
    }
}
