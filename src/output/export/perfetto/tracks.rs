//! Encodes tracks, and the slices and counter values on them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use prost::Message;

use super::proto::*;

#[derive(Clone, Copy)]
pub struct TrackId(u64);

/// An empty period makes an instant. The event's type and track are filled in.
pub type TrackSlice = (Range<i64>, TrackEvent);

#[derive(Default)]
pub struct Tracks {
    pub bytes: Vec<u8>,
    last_id: u64,
}

impl Tracks {
    fn push(&mut self, packet: TracePacket) {
        let packet = vec![TracePacket {
            trusted_packet_sequence_id: 1,
            ..packet
        }];
        PerfettoTrace { packet }
            .encode(&mut self.bytes)
            .expect("memory takes any write");
    }

    fn describe(&mut self, parent: Option<TrackId>, track: TrackDescriptor) -> TrackId {
        self.last_id += 1;
        let track_descriptor = Some(TrackDescriptor {
            uuid: self.last_id,
            parent_uuid: parent.map(|parent| parent.0),
            sibling_order_rank: self.last_id as i32,
            ..track
        });
        self.push(TracePacket {
            track_descriptor,
            ..TracePacket::default()
        });
        TrackId(self.last_id)
    }

    /// A track's children are shown in the order in which they are made.
    pub fn track(&mut self, parent: Option<TrackId>, name: &str) -> TrackId {
        let track = TrackDescriptor {
            name: name.to_owned(),
            child_ordering: CHILD_ORDERING_EXPLICIT,
            ..TrackDescriptor::default()
        };
        self.describe(parent, track)
    }

    fn event(&mut self, track: TrackId, kind: i32, at_ns: i64, event: TrackEvent) {
        self.push(TracePacket {
            // Perfetto has no negative times, and the clocks' error can put one just before the start.
            timestamp: Some(at_ns.max(0) as u64),
            track_event: Some(TrackEvent {
                r#type: kind,
                track_uuid: track.0,
                ..event
            }),
            ..TracePacket::default()
        });
    }

    /// Slices on one track must nest. Those that overlap go to further tracks of the same name,
    /// which Perfetto shows as one.
    pub fn slices(
        &mut self,
        parent: TrackId,
        name: &str,
        slices: impl Iterator<Item = TrackSlice>,
    ) {
        let mut slices: Vec<TrackSlice> = slices.collect();
        slices.sort_by_key(|(period, _)| period.start);
        let mut free_at = BinaryHeap::<Reverse<(i64, u64)>>::new();
        for (period, event) in slices {
            let track = match free_at.peek() {
                Some(&Reverse((at_ns, id))) if at_ns <= period.start => {
                    free_at.pop();
                    TrackId(id)
                }
                _ => self.track(Some(parent), name),
            };
            free_at.push(Reverse((period.end.max(period.start), track.0)));
            if period.is_empty() {
                self.event(track, TYPE_INSTANT, period.start, event);
            } else {
                self.event(track, TYPE_SLICE_BEGIN, period.start, event);
                self.event(track, TYPE_SLICE_END, period.end, TrackEvent::default());
            }
        }
    }

    /// `values` are pairs of a time and the value from then on.
    pub fn counter(&mut self, parent: TrackId, name: &str, values: &[(i64, i64)]) {
        let track = TrackDescriptor {
            name: name.to_owned(),
            counter: Some(CounterDescriptor {}),
            ..TrackDescriptor::default()
        };
        let track = self.describe(Some(parent), track);
        for &(at_ns, value) in values {
            let event = TrackEvent {
                counter_value: Some(value),
                ..TrackEvent::default()
            };
            self.event(track, TYPE_COUNTER, at_ns, event);
        }
    }
}
