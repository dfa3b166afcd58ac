//! The few figures by which many runs are set side by side. All are of what the client sends.

use super::{Aggregate, Measure, Quantity, Statistic, Stream, Summary, Total};
use crate::plan::{Direction, Side, Timestamps, Transport};

/// The time that stands for a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadlineLatency {
    side: Side,
    direction: Direction,
    measure: Measure,
}

impl HeadlineLatency {
    const ROUND_TRIP: Self = Self {
        side: Side::Client,
        direction: Direction::Rx,
        measure: Measure::Rtt,
    };
    pub const ONE_WAY: Self = Self {
        side: Side::Server,
        direction: Direction::Rx,
        measure: Measure::Latency,
    };
    const SENDING: Self = Self {
        side: Side::Client,
        direction: Direction::Tx,
        measure: Measure::Latency,
    };

    /// The round trip, or else one way, or else post to completion. In a paced run it counts from
    /// the scheduled time. Runs that are shown together must agree on `trust_one_way`.
    pub fn of(summary: &Summary, trust_one_way: bool) -> Option<Self> {
        let is_measured = |lead: &Self| lead.value(summary, Aggregate::P50).is_some();
        let choices = [
            Some(Self::ROUND_TRIP),
            trust_one_way.then_some(Self::ONE_WAY),
            Some(Self::SENDING),
        ];
        let lead = choices.into_iter().flatten().find(is_measured)?;
        Some(Self {
            measure: Measure::ScheduledLatency,
            ..lead
        })
        .filter(is_measured)
        .or(Some(lead))
    }

    /// Whether the run would lead with a one-way time that its clocks are too poor for.
    pub fn doubts_one_way(summary: &Summary) -> bool {
        let one_way = Self::of(summary, true).filter(|lead| lead.is_one_way());
        one_way
            .and_then(|lead| lead.stream(summary))
            .is_some_and(|stream| !stream.is_clear_of_clock_error())
    }

    fn is_one_way(self) -> bool {
        self.side == Side::Server
    }

    fn stream(self, summary: &Summary) -> Option<&Stream> {
        summary.stream(self.side, self.direction)
    }

    pub fn statistic(self, aggregate: Aggregate) -> Statistic {
        let quantity = Quantity::Time(Some(self.measure), aggregate);
        Statistic {
            side: Some(self.side),
            direction: Some(self.direction),
            quantity,
        }
    }

    fn value(self, summary: &Summary, aggregate: Aggregate) -> Option<f64> {
        self.statistic(aggregate).value(self.stream(summary)?)
    }

    pub fn name(self) -> &'static str {
        match (
            self.side,
            self.direction,
            self.measure == Measure::ScheduledLatency,
        ) {
            (Side::Server, _, false) => "one way",
            (Side::Server, _, true) => "schedule to arrival",
            (_, Direction::Rx, false) => "round trip",
            (_, Direction::Rx, true) => "schedule to reply",
            (_, Direction::Tx, false) => "post to completion",
            (_, Direction::Tx, true) => "schedule to completion",
        }
    }
}

/// The client's and the server's timestamp source, where known.
pub type Sources = [Option<Timestamps>; 2];

pub fn sources_of(summary: &Summary) -> Sources {
    [Side::Client, Side::Server].map(|side| summary.facts.as_ref()?.end(side)?.timestamp_source)
}

/// `nic`, or `nic/host` if the ends differ.
pub fn sources_name(sources: Sources) -> String {
    let [client, server] = sources.map(|source| source.map_or("unknown", Timestamps::name));
    if client == server {
        client.to_owned()
    } else {
        format!("{client}/{server}")
    }
}

/// A total of what was delivered. A reliable sender knows that, and on one clock. The server's
/// throughput starts at the client's first post, so it has the clocks' error in it.
pub fn delivered(summary: &Summary, total: Total) -> Statistic {
    let can_lose = summary
        .plan()
        .is_some_and(|plan| plan.transport == Transport::Ud);
    let (side, direction) = if can_lose {
        (Side::Server, Direction::Rx)
    } else {
        (Side::Client, Direction::Tx)
    };
    Statistic {
        side: Some(side),
        direction: Some(direction),
        quantity: Quantity::Total(total),
    }
}

impl Statistic {
    /// The stream that it names, if it names one.
    pub(super) fn stream<'a>(&self, summary: &'a Summary) -> Option<&'a Stream> {
        summary.stream(self.side?, self.direction?)
    }

    /// The value of a statistic that names its stream, and its clock bound.
    pub fn read(&self, summary: &Summary) -> Option<(f64, Option<i64>)> {
        let stream = self.stream(summary)?;
        Some((self.value(stream)?, self.clock_bound_ns(stream)))
    }

    /// Every statistic of every stream, in the order that a message meets them.
    pub fn all() -> impl Iterator<Item = Self> {
        let times = |&measure| {
            Aggregate::ALL
                .iter()
                .map(move |&aggregate| Quantity::Time(Some(measure), aggregate))
        };
        let flows = Side::ALL
            .iter()
            .flat_map(|&sender| [(sender, Direction::Tx), (sender.other(), Direction::Rx)]);
        flows.flat_map(move |(side, direction)| {
            let quantities = Total::ALL
                .iter()
                .copied()
                .map(Quantity::Total)
                .chain(Measure::ALL.iter().flat_map(times));
            quantities.map(move |quantity| Self {
                side: Some(side),
                direction: Some(direction),
                quantity,
            })
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Times {
    pub lead: HeadlineLatency,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
    pub clock_bound_ns: Option<i64>,
}

#[derive(Clone, Copy, Debug)]
pub struct KeyFigures {
    pub times: Option<Times>,
    pub sources: Sources,
    pub messages_per_second: Option<f64>,
    pub bits_per_second: Option<f64>,
    pub lost: Option<f64>,
    pub window_ns: Option<i64>,
}

impl KeyFigures {
    pub fn of(summary: &Summary, trust_one_way: bool) -> Self {
        let times = HeadlineLatency::of(summary, trust_one_way).and_then(|lead| {
            let (p50, clock_bound_ns) = lead.statistic(Aggregate::P50).read(summary)?;
            let (p99, max) = (
                lead.value(summary, Aggregate::P99)?,
                lead.value(summary, Aggregate::Max)?,
            );
            Some(Times {
                lead,
                p50,
                p99,
                max,
                clock_bound_ns,
            })
        });
        let total = |total| {
            delivered(summary, total)
                .read(summary)
                .map(|(value, _)| value)
        };
        Self {
            times,
            sources: sources_of(summary),
            messages_per_second: total(Total::MessagesPerSecond),
            bits_per_second: total(Total::BitsPerSecond),
            lost: total(Total::Lost),
            window_ns: HeadlineLatency::SENDING
                .stream(summary)
                .and_then(|stream| stream.figures.window_ns),
        }
    }
}
