//! What an end needs for a run's records, and turning its journals and clock readings into a recording.

use std::sync::Arc;

use super::buffers::Buffers;
use super::{Capture, MessageChannel, credits};
use crate::clock::{Anchor, HostClock, HostScale, Reading, Readings, Ticks, unix_now_ns};
use crate::plan::{Direction, Plan, Side, Timestamps};
use crate::rdma::Device;
use crate::trace::{Journal, RecordStore, Recording, RecordingManifest, StreamCounts, StreamEntry};

/// What a plan will take at one end, in bytes, worked out before any of it is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub buffers: u64,
    /// An estimate, since each driver has its own sizes.
    pub queues: u64,
    /// At most. Unknown for a timed run that is not paced.
    pub records: Option<u64>,
    /// The most that a second adds to the records, if the run is paced.
    pub records_per_second: Option<u64>,
    pub journals: usize,
}

impl Footprint {
    pub fn of(plan: &Plan, side: Side, capture: &Capture) -> Self {
        let worker = |thread| {
            let (source, sink) = Buffers::sizes(plan, side, plan.connections_of(thread).count());
            source
                .saturating_add(sink)
                .saturating_add(MessageChannel::locked_bytes(credits::MESSAGE_BYTES))
        };
        let (connections, words) = (u64::from(plan.connections), |each: u32| u64::from(each));
        let sends = if plan.sends(side) {
            words(plan.send_queue_size()) * words(128 + plan.inline) + words(plan.post_list) * 288
        } else {
            0
        };
        let receives = if plan.sends(side.other()) {
            words(plan.rx_depth + plan.tag_completions()) * 104 + 8192
        } else {
            0
        };
        let directions = || {
            Direction::ALL
                .iter()
                .filter(|&&direction| plan.has_stream(side, direction))
        };
        let record_bytes = |count: u64| {
            let words = directions().map(|&direction| {
                capture
                    .layout(direction)
                    .journal_words(plan, side, direction, count)
            });
            words
                .fold(0, u64::saturating_add)
                .saturating_mul(8 * connections)
        };
        Self {
            buffers: (0..plan.threads).map(worker).fold(0, u64::saturating_add),
            queues: connections * (sends + receives),
            records: plan.max_count().map(record_bytes),
            records_per_second: plan.rate.map(|rate| record_bytes(rate.ceil() as u64)),
            journals: directions().count() * plan.connections as usize,
        }
    }
}

pub struct RecordedStream {
    pub connection: u32,
    pub direction: Direction,
    pub tally: StreamCounts,
    pub journal: Journal,
}

/// Readings of an end's clocks, taken off the polling threads before, during and after a run.
pub struct ClockLog {
    clock: HostClock,
    anchor: Anchor,
    /// If its completions are stamped.
    nic: Option<Arc<Device>>,
    nic_readings: Readings,
    reads_realtime: bool,
    realtime_readings: Readings,
    started: Ticks,
}

impl ClockLog {
    /// The earlier `anchor` was taken, the better the first estimate of the host clock's rate.
    pub fn new(anchor: Anchor, plan: &Plan, device: &Arc<Device>, capture: &Capture) -> Self {
        Self {
            clock: HostClock::get(),
            anchor,
            nic: capture.counter.map(|_| device.clone()),
            nic_readings: Readings::default(),
            reads_realtime: plan.clocks_synced || capture.source == Timestamps::Wallclock,
            realtime_readings: Readings::default(),
            started: anchor.ticks,
        }
    }

    pub fn sample(&mut self) {
        self.nic_readings.extend(
            self.nic
                .as_ref()
                .and_then(|nic| Reading::take(self.clock, || nic.read_clock())),
        );
        self.realtime_readings.extend(Reading::take(self.clock, || {
            self.reads_realtime.then(|| unix_now_ns() as u64)
        }));
    }

    /// Marks the run's start. Gives the host clock's scale so far, and the time since 1970.
    pub fn start(&mut self) -> (HostScale, i64) {
        let scale = self.clock.scale_since(self.anchor);
        self.sample();
        self.started = self.clock.read_ordered();
        (scale, unix_now_ns())
    }

    /// Takes the last readings. Also says how many bytes were spooled.
    pub fn into_recording(
        mut self,
        side: Side,
        threads: u32,
        capture: &Capture,
        store: RecordStore,
        mut streams: Vec<RecordedStream>,
    ) -> (Recording, u64) {
        let ended = self.clock.read_ordered();
        self.sample();
        let mut closed = store.close();
        streams.sort_by_key(|stream| (stream.connection, stream.direction));
        let collect = |RecordedStream {
                           connection,
                           direction,
                           tally,
                           journal,
                       }| {
            let stored = closed.collect(journal.into_writer());
            (
                StreamEntry {
                    connection,
                    direction,
                    tally,
                    words: stored.words(),
                },
                stored,
            )
        };
        let (streams, journals) = streams.into_iter().map(collect).unzip();
        let manifest = RecordingManifest {
            side,
            scale: self.clock.scale_since(self.anchor),
            started: self.started,
            ended,
            threads,
            tx_layout: capture.tx_layout.clone(),
            rx_layout: capture.rx_layout.clone(),
            nic_counter: capture.counter,
            nic_readings: self.nic_readings,
            realtime_readings: self.realtime_readings,
            streams,
        };
        (Recording { manifest, journals }, closed.spooled_bytes)
    }
}
