//! Which latency stands for a run. One rule serves a run's summary, sweeps, meshes and `compare`.

use super::{Aggregate, Measure, Quantity, Statistic, Stream, Summary};
use crate::plan::{Direction, Side};

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum LatencyKind {
    RoundTrip,
    OneWay,
    PostToCompletion,
}

impl LatencyKind {
    /// What a stream's headline time is, if it has one.
    fn of(stream: &Stream) -> Option<Self> {
        stream.figures.headline()?;
        Some(match stream.direction {
            _ if stream.figures.rtt_ns.is_some() => Self::RoundTrip,
            Direction::Rx => Self::OneWay,
            Direction::Tx => Self::PostToCompletion,
        })
    }

    /// The rule: the round trip, or else one way if the clocks are trusted, or else post to
    /// completion.
    fn choose(streams: &[&Stream], trust_one_way: bool) -> Option<Self> {
        let measured = streams.iter().filter_map(|stream| Self::of(stream));
        measured
            .filter(|&kind| trust_one_way || kind != Self::OneWay)
            .min()
    }
}

/// Whether every one-way latency among these streams is larger than its clock bound.
fn one_way_is_trusted(streams: &[&Stream]) -> bool {
    streams
        .iter()
        .filter(|stream| LatencyKind::of(stream) == Some(LatencyKind::OneWay))
        .all(|stream| stream.is_clear_of_clock_error())
}

impl Summary {
    /// The streams whose latency a run's summary shows first, from both directions.
    pub fn headline_streams(&self) -> Vec<&Stream> {
        let mut streams: Vec<&Stream> = self.streams_by_flow().collect();
        // A doubtful one-way latency is shown, with its bound, if the run has nothing else.
        let kind = LatencyKind::choose(&streams, one_way_is_trusted(&streams))
            .unwrap_or(LatencyKind::OneWay);
        streams.retain(|stream| LatencyKind::of(stream) == Some(kind));
        streams
    }

    /// The side whose messages the headline figures describe: the client, unless the stream was reversed.
    pub fn leader(&self) -> Side {
        self.plan().map_or(Side::Client, |plan| plan.leader())
    }

    /// The streams that time the leader's messages: sending them, their arrival, and their replies.
    fn leader_message_streams(&self) -> Vec<&Stream> {
        let replies = self
            .stream(Side::Client, Direction::Rx)
            .filter(|stream| stream.figures.rtt_ns.is_some());
        let streams = [
            self.stream(self.leader(), Direction::Tx),
            self.stream(self.leader().other(), Direction::Rx),
            replies,
        ];
        streams.into_iter().flatten().collect()
    }
}

/// The one latency by which runs are set side by side. It is always of the leader's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadlineLatency {
    kind: LatencyKind,
    /// In a paced run it counts from the scheduled time, not from the post.
    from_schedule: bool,
    leader: Side,
}

impl HeadlineLatency {
    pub const ONE_WAY: Self = Self {
        kind: LatencyKind::OneWay,
        from_schedule: false,
        leader: Side::Client,
    };

    /// Runs that are shown together must be given the same `trust_one_way`.
    pub fn of(summary: &Summary, trust_one_way: bool) -> Option<Self> {
        let kind = LatencyKind::choose(&summary.leader_message_streams(), trust_one_way)?;
        let scheduled = Self {
            kind,
            from_schedule: true,
            leader: summary.leader(),
        };
        let from_schedule = scheduled.value(summary, Aggregate::P50).is_some();
        Some(Self {
            from_schedule,
            ..scheduled
        })
    }

    /// Whether the headline would be a one-way latency that is within the run's clock bound.
    pub fn doubts_one_way(summary: &Summary) -> bool {
        let streams = summary.leader_message_streams();
        LatencyKind::choose(&streams, true) == Some(LatencyKind::OneWay)
            && !one_way_is_trusted(&streams)
    }

    pub fn statistic(self, aggregate: Aggregate) -> Statistic {
        let (side, direction, measure) = match self.kind {
            LatencyKind::RoundTrip => (Side::Client, Direction::Rx, Measure::Rtt),
            LatencyKind::OneWay => (self.leader.other(), Direction::Rx, Measure::Latency),
            LatencyKind::PostToCompletion => (self.leader, Direction::Tx, Measure::Latency),
        };
        let measure = if self.from_schedule {
            Measure::ScheduledLatency
        } else {
            measure
        };
        Statistic {
            side: Some(side),
            direction: Some(direction),
            quantity: Quantity::Time(Some(measure), aggregate),
        }
    }

    pub(super) fn value(self, summary: &Summary, aggregate: Aggregate) -> Option<f64> {
        let (value, _) = self.statistic(aggregate).read(summary)?;
        Some(value)
    }

    pub fn name(self) -> &'static str {
        match (self.kind, self.from_schedule) {
            (LatencyKind::RoundTrip, false) => "round trip",
            (LatencyKind::RoundTrip, true) => "schedule to reply",
            (LatencyKind::OneWay, false) => "one way",
            (LatencyKind::OneWay, true) => "schedule to arrival",
            (LatencyKind::PostToCompletion, false) => "post to completion",
            (LatencyKind::PostToCompletion, true) => "schedule to completion",
        }
    }
}
