//! The few figures that sweeps and meshes show for each run. All describe the client's messages.

use super::{Aggregate, HeadlineLatency, Quantity, Statistic, Summary, Total};
use crate::explain::Cause;
use crate::plan::{Direction, Side, Timestamps};

/// The client's and the server's timestamp source, where known.
pub type TimestampSources = [Option<Timestamps>; 2];

pub fn sources_of(summary: &Summary) -> TimestampSources {
    [Side::Client, Side::Server].map(|side| summary.info.as_ref()?.end(side)?.timestamp_source)
}

/// `nic`, or `nic/host` if the ends differ.
pub fn sources_name(sources: TimestampSources) -> String {
    let [client, server] = sources.map(|source| source.map_or("unknown", Timestamps::name));
    if client == server {
        client.to_owned()
    } else {
        format!("{client}/{server}")
    }
}

/// The statistic for a total of delivered messages. On a reliable transport it is the sender's,
/// which uses one clock. The server's is used only for UD, because its window starts at the
/// client's first post and so includes the clocks' error.
pub fn delivered(summary: &Summary, total: Total) -> Statistic {
    let can_lose = summary.plan().is_some_and(|plan| plan.transport.can_lose());
    let (side, direction) = if can_lose {
        (summary.leader().other(), Direction::Rx)
    } else {
        (summary.leader(), Direction::Tx)
    };
    Statistic {
        side: Some(side),
        direction: Some(direction),
        quantity: Quantity::Total(total),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LatencyFigures {
    pub latency: HeadlineLatency,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
    pub clock_bound_ns: Option<i64>,
}

#[derive(Clone, Copy, Debug)]
pub struct WorstIncident {
    pub cause: Cause,
    pub side: Option<Side>,
    /// Lost or never sent.
    pub missing: u64,
    pub worst_ns: Option<i64>,
}

impl WorstIncident {
    /// Greater for a worse incident.
    pub fn severity(&self) -> (u64, Option<i64>) {
        (self.missing, self.worst_ns)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct KeyFigures {
    /// Whether the run was searched for incidents. One without times, or saved by release 0.1.0, was not.
    pub has_incident_list: bool,
    pub worst_incident: Option<WorstIncident>,
    pub times: Option<LatencyFigures>,
    pub sources: TimestampSources,
    pub messages_per_second: Option<f64>,
    pub bits_per_second: Option<f64>,
    pub lost: Option<f64>,
    pub window_ns: Option<i64>,
}

impl KeyFigures {
    pub fn of(summary: &Summary, trust_one_way: bool) -> Self {
        let times = HeadlineLatency::of(summary, trust_one_way).and_then(|latency| {
            let (p50, clock_bound_ns) = latency.statistic(Aggregate::P50).read(summary)?;
            let p99 = latency.value(summary, Aggregate::P99)?;
            let max = latency.value(summary, Aggregate::Max)?;
            Some(LatencyFigures {
                latency,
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
            has_incident_list: summary.incidents.is_some(),
            worst_incident: summary
                .listed_incidents()
                .first()
                .map(|worst| WorstIncident {
                    cause: worst.cause,
                    side: worst.side,
                    missing: worst.severity().0,
                    worst_ns: worst.worst_ns,
                }),
            times,
            sources: sources_of(summary),
            messages_per_second: total(Total::MessagesPerSecond),
            bits_per_second: total(Total::BitsPerSecond),
            lost: total(Total::Lost),
            window_ns: summary
                .stream(summary.leader(), Direction::Tx)
                .and_then(|stream| stream.figures.window_ns),
        }
    }
}
