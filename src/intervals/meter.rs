//! The thread that adds up each interval's messages. It keeps to the clock whatever the run does, so an interval in which
//! nothing completed still has its line.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use super::IntervalFigures;
use crate::clock::{HostNs, unix_now_ns};
use crate::error::{Error, Result};
use crate::os::{check_signals, spawn};
use crate::peer::{LiveCount, LiveStep};
use crate::plan::Side;
use crate::stats::Histogram;
use crate::trace::RunInfo;

/// The most records that are read at once, so that a fast run's ring does not fill up.
const MAX_STEP_NS: i64 = 100_000_000;
/// A run that ends within a tenth of an interval, and within this time, gets no line of its own for that.
const MAX_TAIL_NS: i64 = 100_000_000;
/// The wait for the ring to catch up, between two looks.
const RETRY: Duration = Duration::from_millis(5);

pub trait IntervalSink: Send + 'static {
    /// Called with each message's time, before its interval is written.
    fn record(&mut self, _nanos: i64) {}

    fn write(&mut self, interval: &IntervalFigures) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MeterSpan {
    /// From one run's start until its end.
    OneRun,
    /// From now until it is finished, over any number of runs.
    Watch,
}

enum MeterCommand {
    Follow(LiveCount),
    /// With the exact totals of a single run.
    Finish(Option<LiveStep>),
}

pub struct IntervalMeter {
    commands: Sender<MeterCommand>,
    thread: JoinHandle<Result<()>>,
}

impl IntervalMeter {
    pub fn start(length: Duration, span: MeterSpan, sink: impl IntervalSink) -> Result<Self> {
        let (commands, received) = mpsc::channel();
        let now = HostNs::now();
        let counter = IntervalCounter {
            sink,
            span,
            length_ns: length.as_nanos() as i64,
            zero: now,
            start: now,
            reached: now,
            count: None,
            message_bytes: 0,
            current: LiveStep::default(),
            written: LiveStep::default(),
            times: Histogram::default(),
            was_down: false,
            up_since: None,
            failure: None,
        };
        let thread = spawn("intervals", move || counter.run(&received))?;
        Ok(Self { commands, thread })
    }

    pub fn follow(&self, count: LiveCount) {
        // If the thread has ended, `finish` says why.
        let _ = self.commands.send(MeterCommand::Follow(count));
    }

    /// Writes the last interval. With a single run's `info`, that takes what the others have not counted, so that they add
    /// up to the summary. Returns the first failure to write one.
    pub fn finish(self, info: Option<&RunInfo>) -> Result<()> {
        let totals = info.map(|info| {
            let sends = info.sent_by(Side::Client);
            LiveStep {
                messages: sends.map_or(0, |sends| sends.messages),
                lost: (info.totals.iter()).fold(0, |sum, it| sum.saturating_add(it.lost)),
                is_behind: false,
            }
        });
        let _ = self.commands.send(MeterCommand::Finish(totals));
        (self.thread.join()).unwrap_or_else(|_| Err(Error::panicked("the intervals' thread")))
    }
}

struct IntervalCounter<S> {
    sink: S,
    span: MeterSpan,
    length_ns: i64,
    /// The first interval's start, and the current one's.
    zero: HostNs,
    start: HostNs,
    /// The messages before this time have been counted.
    reached: HostNs,
    count: Option<LiveCount>,
    message_bytes: u32,
    current: LiveStep,
    /// The sum of the intervals so far.
    written: LiveStep,
    times: Histogram,
    up_since: Option<HostNs>,
    /// Whether there was no run at some time in the current interval.
    was_down: bool,
    failure: Option<Error>,
}

impl<S: IntervalSink> IntervalCounter<S> {
    fn run(mut self, commands: &Receiver<MeterCommand>) -> Result<()> {
        let totals = loop {
            let wait = self.catch_up();
            match commands.recv_timeout(wait) {
                Ok(MeterCommand::Follow(count)) => self.follow(count),
                Ok(MeterCommand::Finish(totals)) => break totals,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break None,
            }
        };
        self.finish(totals);
        self.failure.map_or(Ok(()), Err)
    }

    fn follow(&mut self, count: LiveCount) {
        if self.span == MeterSpan::OneRun {
            self.zero = count.started();
            (self.start, self.reached) = (self.zero, self.zero);
        } else {
            self.count_rest();
        }
        self.message_bytes = count.message_bytes();
        self.up_since = Some(count.started());
        self.count = Some(count);
    }

    fn tail_ns(&self) -> i64 {
        (self.length_ns / 10).min(MAX_TAIL_NS)
    }

    fn ended(&self) -> Option<HostNs> {
        self.count.as_ref()?.ended()
    }

    /// Counts and writes all that is due, and returns how long it is until more may be.
    fn catch_up(&mut self) -> Duration {
        loop {
            let end = self.start + self.length_ns;
            let next = end.min(self.reached + MAX_STEP_NS);
            let due = next + if next == end { self.tail_ns() } else { 0 };
            let is_last = |ended| next == end && ended <= due || ended < next;
            let waits_for_command = match self.span {
                MeterSpan::OneRun => self.count.is_none() || self.ended().is_some_and(is_last),
                // The time that a watch takes to stop is no outage.
                MeterSpan::Watch => check_signals().is_err() && self.ended().is_some_and(is_last),
            };
            if waits_for_command {
                return Duration::from_nanos(MAX_STEP_NS as u64);
            }
            if let Ok(early @ 1..) = u64::try_from(due - HostNs::now()) {
                return Duration::from_nanos(early);
            }
            if (self.count.as_ref()).is_some_and(|count| !count.has_reached(next)) {
                return RETRY;
            }
            self.count_until(next);
            if self.span == MeterSpan::Watch && self.ended().is_some_and(|ended| ended < next) {
                self.count_rest();
            }
            if next == end {
                self.write(end);
            }
        }
    }

    fn count_until(&mut self, time: HostNs) {
        self.reached = time;
        if let Some(count) = &mut self.count {
            let step = count.advance(time, |nanos| {
                self.times.record(nanos);
                self.sink.record(nanos);
            });
            self.current.messages += step.messages;
            self.current.lost = self.current.lost.saturating_add(step.lost);
            self.current.is_behind |= step.is_behind;
        }
    }

    /// Counts what is left of a run that has ended, and lets go of it.
    fn count_rest(&mut self) {
        let reached = self.reached;
        self.count_until(HostNs::now());
        self.reached = reached;
        self.was_down |= self.count.take().is_some();
        self.up_since = None;
    }

    fn finish(&mut self, totals: Option<LiveStep>) {
        self.catch_up();
        let end = match (self.ended(), self.span) {
            (Some(ended), _) => ended,
            (None, MeterSpan::Watch) => HostNs::now(),
            (None, MeterSpan::OneRun) => return,
        };
        self.count_until(HostNs::now());
        if let Some(totals) = totals {
            let rest = |total: u64, written| total.saturating_sub(written);
            self.current.messages = rest(totals.messages, self.written.messages);
            self.current.lost = rest(totals.lost, self.written.lost);
        }
        self.write(end.max(self.start + 1));
    }

    fn write(&mut self, end: HostNs) {
        let counted = std::mem::take(&mut self.current);
        let duration_ns = end - self.start;
        let bits = 8.0 * counted.messages as f64 * f64::from(self.message_bytes);
        let was_up = !std::mem::take(&mut self.was_down)
            && self.up_since.is_some_and(|since| since <= self.start);
        let interval = IntervalFigures {
            start_ns: self.start - self.zero,
            duration_ns,
            unix_ns: unix_now_ns() - (HostNs::now() - self.start),
            messages: counted.messages,
            lost: counted.lost,
            bits_per_second: bits * 1e9 / duration_ns as f64,
            latency_ns: self.times.distribution(),
            peer_up: (self.span == MeterSpan::Watch).then_some(was_up),
            latency_is_partial: counted.is_behind,
        };
        if let Err(error) = self.sink.write(&interval) {
            self.failure.get_or_insert(error);
        }
        self.written.messages += counted.messages;
        self.written.lost = self.written.lost.saturating_add(counted.lost);
        self.times.clear();
        self.start = end;
    }
}
