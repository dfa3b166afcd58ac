//! What an end records outside its polling loop: clock readings, the device's counters and the cost
//! of polling. Native runs and ucmatose-compatible runs both use it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::evidence::{CounterWatch, ThreadLogs};
use super::{Capture, Journal};
use crate::clock::{Anchor, HostClock, HostScale, NicTicks, Reading, Readings, Ticks, UnixNs};
use crate::plan::{Direction, Plan, Side, Timestamps};
use crate::rdma::Device;
use crate::trace::{
    Evidence, HostInfo, Period, PollingCost, RecordStore, Recording, RecordingManifest,
    StreamCounts, StreamEntry, WarningKind,
};

/// How often the NIC's clock and CLOCK_REALTIME are read during a run.
pub const CLOCK_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// The records of one direction of one connection, once its loop has ended.
pub struct RecordedStream {
    pub connection: u32,
    pub direction: Direction,
    pub counts: StreamCounts,
    pub journal: Journal,
}

/// The records of all of an end's loops, once they have ended.
pub struct LoopRecords {
    pub streams: Vec<RecordedStream>,
    /// `None` if the loop never ran.
    pub polling: Option<PollingCost>,
    /// With each thread's number. A thread that failed before its loop has none.
    pub logs: Vec<(u32, ThreadLogs)>,
    /// The number of polls that a CQ with wall-clock timestamps refused as busy.
    pub busy_polls: u64,
}

pub struct Recorder {
    side: Side,
    threads: u32,
    capture: Capture,
    device: Arc<Device>,
    counters: CounterWatch,
    clock: HostClock,
    pub(super) anchor: Anchor,
    clock_read_ns: f64,
    reads_realtime: bool,
    pub(super) nic_readings: Readings<NicTicks>,
    pub(super) realtime_readings: Readings<UnixNs>,
    last_sample: Instant,
    pub(super) started: Ticks,
    /// The estimate of the host clock's rate at the start of the run.
    pub first_scale: HostScale,
    pub started_unix: UnixNs,
}

impl Recorder {
    /// Starts the run's timeline. The earlier `anchor` was taken, the better the first estimate of
    /// the host clock's rate.
    pub fn start(
        plan: &Plan,
        side: Side,
        capture: &Capture,
        device: &Arc<Device>,
        port: u8,
        anchor: Anchor,
    ) -> Self {
        let clock = HostClock::get();
        let counters = CounterWatch::start(device.counters(port));
        let read_cost = clock.read_cost();
        let first_scale = clock.scale_since(anchor);
        let mut recorder = Self {
            side,
            threads: plan.threads,
            capture: capture.clone(),
            device: device.clone(),
            counters,
            clock,
            anchor,
            clock_read_ns: read_cost * first_scale.ns_per_tick,
            reads_realtime: plan.clocks_synced || capture.source == Timestamps::Wallclock,
            nic_readings: Readings::default(),
            realtime_readings: Readings::default(),
            last_sample: Instant::now(),
            started: anchor.ticks,
            first_scale,
            started_unix: UnixNs::default(),
        };
        recorder.sample_clocks();
        recorder.started = clock.read_ordered();
        recorder.started_unix = UnixNs::now();
        recorder
    }

    pub fn is_sample_due(&self) -> bool {
        self.last_sample.elapsed() >= CLOCK_SAMPLE_INTERVAL
    }

    /// Reads the NIC's clock and CLOCK_REALTIME, if the run needs them. This takes microseconds, so
    /// a native run calls it from a thread that does not poll.
    pub fn sample_clocks(&mut self) {
        self.last_sample = Instant::now();
        if self.capture.counter.is_some() {
            self.nic_readings
                .extend(Reading::take(self.clock, || self.device.read_clock()));
        }
        if self.reads_realtime {
            self.realtime_readings
                .extend(Reading::take(self.clock, || Some(UnixNs::now())));
        }
    }

    /// Takes the last clock readings, and fills in `host`'s polling cost and counters. Returns the
    /// recording, and warnings about whatever disturbed the measurement.
    pub fn finish(
        mut self,
        store: RecordStore,
        records: LoopRecords,
        host: &mut HostInfo,
    ) -> (Recording, Vec<WarningKind>) {
        let ended = self.clock.read_ordered();
        self.sample_clocks();
        let LoopRecords {
            mut streams,
            polling,
            mut logs,
            busy_polls,
        } = records;
        let spool_wait_ns = store.waited_ns();
        let mut closed = store.close();

        let mut warnings = Vec::new();
        if let Some(mut polling) = polling {
            polling.cpus.sort_unstable();
            polling.clock_read_ns = self.clock_read_ns;
            polling.spool_wait_ns = spool_wait_ns;
            polling.spooled_bytes = closed.spooled_bytes;
            let nearby = self.device.numa_node().zip(self.device.nearby_cpus());
            warnings = polling_warnings(self.side, &polling, nearby);
            host.polling = Some(polling);
        }
        if busy_polls > 0 {
            warnings.push(WarningKind::BusyPolls {
                side: self.side,
                polls: busy_polls,
            });
        }
        let scale = self.clock.scale_since(self.anchor);
        let counters = self.counters.finish(&scale);
        host.counters = counters.totals;
        // A connection's thread is found by its place in the list, so the list is whole or empty.
        if logs.len() != self.threads as usize {
            logs.clear();
        }
        logs.sort_by_key(|(thread, _)| *thread);
        let evidence = Evidence {
            side: self.side,
            watched: Period::between(scale.ns(self.started), scale.ns(ended)),
            threads: logs
                .iter()
                .map(|(_, logs)| logs.to_evidence(&scale))
                .collect(),
            counter_names: counters.names,
            counters: counters.samples,
        };

        streams.sort_by_key(|stream| (stream.connection, stream.direction));
        let mut entries = Vec::new();
        let mut journals = Vec::new();
        for RecordedStream {
            connection,
            direction,
            counts,
            journal,
        } in streams
        {
            let stored = closed.collect(journal.into_writer());
            entries.push(StreamEntry {
                connection,
                direction,
                counts: StreamCounts {
                    credits_follow_polls: counts.loss_waits == 0 && counts.furthest_behind == 0,
                    ..counts
                },
                words: stored.words(),
            });
            journals.push(stored);
        }
        let manifest = RecordingManifest {
            side: self.side,
            scale,
            started: self.started,
            ended,
            threads: self.threads,
            tx_layout: self.capture.tx_layout,
            rx_layout: self.capture.rx_layout,
            nic_counter: self.capture.counter,
            nic_readings: self.nic_readings,
            realtime_readings: self.realtime_readings,
            streams: entries,
            evidence: Some(evidence),
        };
        (Recording { manifest, journals }, warnings)
    }
}

/// `nearby` is the NIC's NUMA node and the cores on it, if the NIC has a node.
fn polling_warnings(
    side: Side,
    polling: &PollingCost,
    nearby: Option<(u32, Vec<usize>)>,
) -> Vec<WarningKind> {
    // Shorter pauses are timer ticks and interrupts, which no cqtrace option can remove.
    const NOTICEABLE_NS: u64 = 100_000;
    let &PollingCost {
        preemptions: times,
        longest_poll_gap_ns: longest_gap_ns,
        spool_wait_ns,
        ..
    } = polling;
    let mut warnings = Vec::new();
    if times > 0 && longest_gap_ns >= NOTICEABLE_NS {
        warnings.push(WarningKind::Preempted {
            side,
            times,
            longest_gap_ns,
        });
    }
    if let Some((node, nearby_cpus)) = nearby
        && let Some(&cpu) = polling.cpus.iter().find(|cpu| !nearby_cpus.contains(cpu))
    {
        warnings.push(WarningKind::FarCore { side, cpu, node });
    }
    if spool_wait_ns > 0 {
        warnings.push(WarningKind::SpoolWaited {
            side,
            ns: spool_wait_ns,
        });
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_core_and_a_long_preemption_are_warned_of_and_a_timer_tick_is_not() {
        let side = Side::Server;
        let nearby = Some((1, vec![8, 9]));
        let calm = PollingCost {
            cpus: vec![9],
            preemptions: 3,
            longest_poll_gap_ns: 20_000,
            ..PollingCost::default()
        };
        assert_eq!(polling_warnings(side, &calm, nearby.clone()), []);
        assert_eq!(
            polling_warnings(
                side,
                &PollingCost {
                    cpus: vec![9, 2],
                    longest_poll_gap_ns: 4_000_000,
                    ..calm
                },
                nearby
            ),
            [
                WarningKind::Preempted {
                    side,
                    times: 3,
                    longest_gap_ns: 4_000_000
                },
                WarningKind::FarCore {
                    side,
                    cpu: 2,
                    node: 1
                }
            ]
        );
    }
}
