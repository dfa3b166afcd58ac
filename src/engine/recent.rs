//! What an end has recorded lately, for making a recording of part of a run while the run goes on.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::evidence::{CounterWatch, LogLimits, ThreadLogs};
use super::pool::WorkerSignals;
use super::{CLOCK_SAMPLE_INTERVAL, LOSS_GRACE, Recorder, RunContext, WorkerPool};
use crate::clock::{Anchor, HostClock, HostScale, NicTicks, Reading, TickSpan, Ticks, UnixNs};
use crate::os::{Periodic, PeriodicTask, Subscription, lock};
use crate::plan::{Direction, Plan, Timestamps};
use crate::trace::{Evidence, Period, Recording, RecordingManifest, Ring, Stored, StreamEntry};

/// Two minutes of them, unless the process was stopped meanwhile.
const MAX_ROUNDS: usize = 1200;
/// A recording's evidence and clock readings begin this long before its first message.
const LEAD: Duration = Duration::from_millis(500);

/// The clocks' readings at one time, and what the threads had logged since the round before.
struct RecentRound {
    at: Ticks,
    nic: Option<Reading<NicTicks>>,
    realtime: Option<Reading<UnixNs>>,
    logs: Vec<ThreadLogs>,
}

struct RecentRounds {
    context: Arc<RunContext>,
    threads: Arc<WorkerSignals>,
    rounds: Mutex<VecDeque<RecentRound>>,
}

impl RecentRounds {
    fn add_round(&self) {
        let (clock, context) = (HostClock::get(), &self.context);
        let device = context.pd.device();
        let reads_realtime =
            context.plan.clocks_synced || context.capture.source == Timestamps::Wallclock;
        let mut rounds = lock(&self.rounds);
        if rounds.len() == MAX_ROUNDS {
            rounds.pop_front();
        }
        rounds.push_back(RecentRound {
            nic: (context.capture.counter)
                .and_then(|_| Reading::take(clock, || device.read_clock())),
            realtime: reads_realtime
                .then(|| Reading::take(clock, || Some(UnixNs::now())))
                .flatten(),
            logs: self.threads.take_logs(),
            at: clock.read(),
        });
    }
}

/// It has a thread of its own, since the one that keeps the control connection can be waiting for a stalled peer.
struct RoundTaker;

impl PeriodicTask for RoundTaker {
    type Subscriber = RecentRounds;
    const NAME: &str = "recent";

    fn new() -> Self {
        Self
    }

    fn interval(_: &RecentRounds) -> Duration {
        CLOCK_SAMPLE_INTERVAL
    }

    fn run(&mut self, subscribers: &[Arc<RecentRounds>], _: Duration) {
        subscribers.iter().for_each(|it| it.add_round());
    }
}

pub struct RecentRecords {
    pub ring: Arc<Ring>,
    /// The timeline's zero.
    pub started: Ticks,
    /// Set once the loops have ended, and the ring has all that they wrote.
    pub ended: OnceLock<Ticks>,
    anchor: Anchor,
    rounds: Subscription<RoundTaker>,
    /// Only a run that is watched has its evidence read.
    counters: Option<CounterWatch>,
}

impl RecentRecords {
    pub fn start(
        ring: &Arc<Ring>,
        context: &Arc<RunContext>,
        port: u8,
        recorder: &Recorder,
        pool: &WorkerPool,
    ) -> Arc<Self> {
        static ROUND_TAKER: Periodic<RoundTaker> = Periodic::new();
        let first = RecentRound {
            at: recorder.started,
            nic: recorder.nic_readings.as_slice().first().copied(),
            realtime: recorder.realtime_readings.as_slice().first().copied(),
            logs: Vec::new(),
        };
        Arc::new(Self {
            ring: ring.clone(),
            started: recorder.started,
            ended: OnceLock::new(),
            anchor: recorder.anchor,
            rounds: ROUND_TAKER.subscribe(RecentRounds {
                context: context.clone(),
                threads: pool.signals.clone(),
                rounds: Mutex::new([first].into()),
            }),
            counters: (context.plan.watch)
                .then(|| CounterWatch::start(context.pd.device().counters(port))),
        })
    }

    pub fn plan(&self) -> &Plan {
        &self.rounds.subscriber.context.plan
    }

    pub fn scale(&self) -> HostScale {
        HostClock::get().scale_since(self.anchor)
    }

    /// The time `span` before `time`.
    pub fn before(&self, time: Ticks, span: Duration) -> Ticks {
        time + TickSpan(-self.scale().span_ticks(span).0)
    }

    /// The datagrams that had been missing for long enough at `time` to count as lost.
    pub fn lost_at(&self, time: Ticks) -> u64 {
        self.ring.lost_before(self.before(time, 2 * LOSS_GRACE))
    }

    /// A recording of one range of messages from each stream, without evidence. Returns `None` if any is overwritten.
    pub fn recording(
        &self,
        range_of: impl Fn((u32, Direction)) -> Range<u64>,
    ) -> Option<Recording> {
        let (mut streams, mut journals) = (Vec::new(), Vec::new());
        let mut started = HostClock::get().read();
        for (connection, direction) in self.ring.streams() {
            let stream = (connection, direction);
            let slice = self.ring.slice(stream, range_of(stream))?;
            if let Some(first) = slice.started {
                started = started + first.since(started).min(TickSpan::ZERO);
            }
            streams.push(StreamEntry {
                connection,
                direction,
                counts: slice.counts,
                words: slice.words.len() as u64,
            });
            journals.push(Stored::in_memory(slice.words));
        }
        let recent = &self.rounds.subscriber;
        recent.add_round();
        let RunContext {
            plan,
            side,
            capture,
            ..
        } = &*recent.context;
        let mut manifest = RecordingManifest {
            side: *side,
            scale: self.scale(),
            started,
            ended: HostClock::get().read(),
            threads: plan.threads,
            tx_layout: capture.tx_layout.clone(),
            rx_layout: capture.rx_layout.clone(),
            nic_counter: capture.counter,
            nic_readings: Default::default(),
            realtime_readings: Default::default(),
            streams,
            evidence: None,
        };
        let rounds = lock(&recent.rounds);
        for round in rounds.range(self.first_round(&rounds, started)..) {
            manifest.nic_readings.extend(round.nic);
            manifest.realtime_readings.extend(round.realtime);
        }
        Some(Recording { manifest, journals })
    }

    /// The index of the last round that came well before `started`, or else of the oldest.
    fn first_round(&self, rounds: &VecDeque<RecentRound>, started: Ticks) -> usize {
        let earliest = self.before(started, LEAD);
        (rounds.partition_point(|round| round.at < earliest)).saturating_sub(1)
    }

    /// Adds the stalls, waits and counters of a recording's time. Returns how much each counter rose.
    pub fn add_evidence(&self, manifest: &mut RecordingManifest) -> BTreeMap<String, u64> {
        let Some(counters) = &self.counters else {
            return BTreeMap::new();
        };
        let scale = &manifest.scale;
        let rounds = lock(&self.rounds.subscriber.rounds);
        let first = self.first_round(&rounds, manifest.started);
        let limits = LogLimits::new(manifest.threads, scale);
        let thread = |thread| {
            let later = rounds.range(first + 1..);
            let logs: Vec<_> = later.map(|round| &round.logs[thread]).collect();
            ThreadLogs::merged(&logs, limits).to_evidence(scale)
        };
        let counters = counters.since(rounds[first].at, scale);
        manifest.evidence = Some(Evidence {
            side: manifest.side,
            watched: Period::between(scale.ns(rounds[first].at), scale.ns(manifest.ended)),
            threads: (0..manifest.threads as usize).map(thread).collect(),
            counter_names: counters.names,
            counters: counters.samples,
        });
        counters.totals
    }
}
