//! An end's polling threads: starting them, watching them, and gathering what they recorded.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc;
use std::time::Duration;

use super::ThreadUsage;
use super::message::Numbering;
use super::recv_mode::RecvMode;
use super::worker::Worker;
use super::{Fault, RecordedStream, WorkerResources};
use crate::clock::HostScale;
use crate::error::{Error, Result};
use crate::os::Notifier;
use crate::os::spawn;
use crate::plan::Direction;
use crate::trace::PollingCost;

/// One thread's counts, on a cache line of their own.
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
    finished: Notifier,
}

/// An end's messages so far, with the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub sent: u64,
    pub received: u64,
    /// Rises while a loop waits on purpose, as it does for a slow `--rate`.
    pub waits: u64,
    /// Whether the other end has begun to send datagrams, and has yet to finish.
    pub expects_datagrams: bool,
}

/// What the threads did, one or all.
#[derive(Default)]
pub struct WorkerResult {
    pub streams: Vec<RecordedStream>,
    pub polling: PollingCost,
    pub busy_polls: u64,
    pub stale_datagrams: u64,

    pub fault: Option<Fault>,
    /// The queue pairs and buffers, which the other end may still be using.
    pub resources: Vec<Box<dyn Send>>,
}

impl WorkerResult {
    /// Runs the worker's loop on this thread, and gathers what it recorded.
    pub(super) fn of_running<M: RecvMode + Send + 'static>(
        mut worker: Worker<M>,
        numbering: Numbering,
        signals: &WorkerSignals,
    ) -> Self {
        let usage = ThreadUsage::start();
        let fault = worker.run(signals, numbering.thread as usize);
        let polling = PollingCost {
            longest_poll_gap_ns: worker.meter.nanos(worker.meter.longest_gap),
            credit_wait_ns: worker.meter.nanos(worker.sender.credit_wait),
            ..usage.finish()
        };

        let mut streams = Vec::new();
        let mut resources: Vec<Box<dyn Send>> = Vec::new();
        for (index, outbound) in worker.sender.connections.drain(..).enumerate() {
            let (connection, tally) = (numbering.connection(index), outbound.final_tally());
            streams.push(RecordedStream {
                connection,
                direction: Direction::Tx,
                tally,
                journal: outbound.journal,
            });
            resources.push(Box::new(outbound.list));
        }
        for (index, inbound) in worker.receiver.connections.drain(..).enumerate() {
            let (connection, tally) = (
                numbering.connection(index),
                inbound.final_tally(numbering.warmup),
            );
            streams.extend(inbound.journal.map(|journal| RecordedStream {
                connection,
                direction: Direction::Rx,
                tally,
                journal,
            }));
        }
        let (busy_polls, stale_datagrams) = (
            worker.queues.busy_polls(),
            worker.receiver.recv_mode.stale(),
        );

        resources.push(Box::new(worker));
        Self {
            streams,
            polling,
            busy_polls,
            stale_datagrams,
            fault,
            resources,
        }
    }

    fn merge(&mut self, mut other: Self) {
        self.streams.append(&mut other.streams);
        self.resources.append(&mut other.resources);
        self.busy_polls += other.busy_polls;
        self.stale_datagrams += other.stale_datagrams;

        if let Some(fault) = other.fault {
            fault.offer_to(&mut self.fault);
        }
        let (all, one) = (&mut self.polling, other.polling);
        all.cpus.extend(one.cpus);
        all.cpu_percent += one.cpu_percent;
        all.longest_poll_gap_ns = all.longest_poll_gap_ns.max(one.longest_poll_gap_ns);
        all.credit_wait_ns += one.credit_wait_ns;
        all.preemptions += one.preemptions;
        all.page_faults += one.page_faults;
    }
}

pub struct WorkerPool {
    signals: Arc<WorkerSignals>,
    finishing: mpsc::Receiver<Result<WorkerResult>>,
    working: usize,
    merged: WorkerResult,
}

impl WorkerPool {
    pub fn start(workers: Vec<WorkerResources>, scale: HostScale) -> Result<Self> {
        let progress = workers.iter().map(|_| SharedProgress::default()).collect();
        let signals = Arc::new(WorkerSignals {
            stop: false.into(),
            progress,
            finished: Notifier::new()?,
        });
        let (finish, finishing) = mpsc::channel();
        let mut pool = Self {
            signals,
            finishing,
            working: 0,
            merged: WorkerResult::default(),
        };
        for worker in workers {
            let (signals, finish) = (pool.signals.clone(), finish.clone());
            let work = move || {
                let result =
                    std::panic::catch_unwind(AssertUnwindSafe(|| worker.run(scale, &signals)));
                // If nobody is waiting any more, there is nobody to tell.
                if finish
                    .send(result.unwrap_or_else(|_| Err(Error::panicked("a polling thread"))))
                    .is_ok()
                {
                    signals.finished.notify();
                }
            };
            spawn("poll", work)?;
            pool.working += 1;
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

    /// Whether every thread has ended. One that fails stops the others.
    pub fn has_finished(&mut self) -> bool {
        self.signals.finished.clear();
        while let Ok(result) = self.finishing.try_recv() {
            self.take(result);
        }
        self.working == 0
    }

    fn take(&mut self, result: Result<WorkerResult>) {
        self.working -= 1;
        let failed = |error: Error| WorkerResult {
            fault: Some(error.into()),
            ..WorkerResult::default()
        };
        self.merged.merge(result.unwrap_or_else(failed));
        if self.merged.fault.is_some() {
            self.stop();
        }
    }

    /// Has the threads end as soon as they have recorded what is in flight.
    pub fn stop(&self) {
        self.signals.stop.store(true, Relaxed);
    }

    /// Stops the threads if they are still going. One that is stuck in the driver is left behind.
    pub fn finish(mut self) -> WorkerResult {
        const TIMEOUT: Duration = Duration::from_secs(5);
        self.stop();
        while self.working > 0 {
            let stuck = || {
                Error::failed("a polling thread did not stop")
                    .help("its driver may be stuck: see dmesg")
            };
            let result = self
                .finishing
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
