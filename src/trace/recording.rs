//! Everything that one end measured, still in its own ticks. The server sends its recording to the
//! client.

use serde::{Deserialize, Serialize};

use super::replay::Replay;
use super::{Evidence, JournalLayout, Stored};
use crate::clock::{HostNs, HostScale, Monotonic, NicCounter, NicTicks, Readings, Ticks, UnixNs};
use crate::plan::{Direction, Plan, Side};

/// One connection and direction's exact counts, without the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamCounts {
    /// Sent or received without error, each counted once.
    pub messages: u64,
    /// Failed, flushed or incomplete.
    pub errors: u64,
    /// Sends below this `seq` have finished, whether signalled or not. Missing datagrams below it
    /// count as lost.
    pub settled_below: u64,
    pub duplicates: u64,
    pub reordered: u64,
    /// The largest reordering distance: how far a datagram's `seq` was below the highest received
    /// before it.
    pub furthest_behind: u64,
    pub unexpected: u64,
    /// How often a UD sender had no credits until its missing datagrams counted as lost.
    pub loss_waits: u64,
    /// On UD, whether every credit was granted after the poll of all earlier datagrams that ever
    /// arrived. Release 0.1.0 does not send this.
    pub credits_follow_polls: bool,
    /// Messages that fell due in a paced, timed run and were never posted. Release 0.1.0 does not send this.
    pub unsent: Option<u64>,
    /// When the connection's recorded messages could begin, after its warm-up.
    pub first_posted: Option<Ticks>,
    pub last_polled: Option<Ticks>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamEntry {
    pub connection: u32,
    pub direction: Direction,
    #[serde(rename = "tally")]
    pub counts: StreamCounts,
    /// The length of the stream's journal.
    pub words: u64,
}

/// A recording without its journals.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordingManifest {
    pub side: Side,
    pub scale: HostScale,
    /// Everything recorded lies between these.
    pub started: Ticks,
    pub ended: Ticks,
    /// Poll numbers count from 0 on each of this many threads.
    pub threads: u32,
    pub tx_layout: JournalLayout,
    pub rx_layout: JournalLayout,
    pub nic_counter: Option<NicCounter>,
    pub nic_readings: Readings<NicTicks>,
    pub realtime_readings: Readings<UnixNs>,
    /// Sorted by connection, then direction.
    pub streams: Vec<StreamEntry>,
    /// Release 0.1.0 does not send this.
    pub evidence: Option<Evidence<Monotonic>>,
}

impl RecordingManifest {
    /// Returns the total size of the journals in bytes, or `None` if it overflows, the streams are
    /// out of order, or one of them is not in the plan.
    pub fn check_streams(&self, plan: &Plan) -> Option<u64> {
        let is_in_order = self
            .streams
            .is_sorted_by(|a, b| (a.connection, a.direction) < (b.connection, b.direction));
        let is_planned = |stream: &StreamEntry| {
            stream.connection < plan.connections && plan.has_stream(self.side, stream.direction)
        };
        if !is_in_order || !self.streams.iter().all(is_planned) {
            return None;
        }
        self.streams.iter().try_fold(0u64, |bytes, stream| {
            bytes.checked_add(stream.words.checked_mul(8)?)
        })
    }
}

pub struct Recording {
    pub manifest: RecordingManifest,
    /// One for each of the manifest's streams.
    pub journals: Vec<Stored>,
}

impl Recording {
    pub(super) fn layout(&self, direction: Direction) -> &JournalLayout {
        match direction {
            Direction::Tx => &self.manifest.tx_layout,
            Direction::Rx => &self.manifest.rx_layout,
        }
    }

    /// The number of messages sent and received, over all connections.
    pub fn messages(&self) -> u64 {
        self.manifest
            .streams
            .iter()
            .map(|stream| stream.counts.messages)
            .sum()
    }

    pub fn send_counts(&self) -> impl Iterator<Item = &StreamCounts> {
        let sends = self
            .manifest
            .streams
            .iter()
            .filter(|stream| stream.direction == Direction::Tx);
        sends.map(|stream| &stream.counts)
    }

    /// The recording's start and end.
    pub(super) fn span(&self) -> [HostNs; 2] {
        let manifest = &self.manifest;
        [manifest.started, manifest.ended].map(|at| manifest.scale.ns(at))
    }

    /// The first and the last poll that gave a completion, which in a short run are far inside
    /// [`Recording::span`].
    pub(super) fn polled_span(&self) -> [HostNs; 2] {
        let scale = &self.manifest.scale;
        let first_poll =
            |(_, mut replay): (_, Replay)| Some(scale.ns(replay.next_completion().ok()??.at));
        let last_poll = |stream: &StreamEntry| Some(scale.ns(stream.counts.last_polled?));
        let first = self.streams().filter_map(first_poll).min();
        let last = self.manifest.streams.iter().filter_map(last_poll).max();
        let [started, ended] = self.span();
        [first.unwrap_or(started), last.unwrap_or(ended)]
    }

    pub(super) fn streams(&self) -> impl Iterator<Item = (&StreamEntry, Replay<'_>)> {
        let streams = self.manifest.streams.iter().zip(&self.journals);
        streams
            .map(|(stream, journal)| (stream, Replay::new(journal, self.layout(stream.direction))))
    }

    pub(super) fn stream(
        &self,
        connection: u32,
        direction: Direction,
    ) -> Option<(&StreamCounts, Replay<'_>)> {
        let streams = &self.manifest.streams;
        let index = streams
            .binary_search_by_key(&(connection, direction), |stream| {
                (stream.connection, stream.direction)
            })
            .ok()?;
        Some((
            &streams[index].counts,
            Replay::new(self.journals.get(index)?, self.layout(direction)),
        ))
    }
}
