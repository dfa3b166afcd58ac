//! One point's key figures, over its complete repeats.

use crate::output::SummaryCsv;
use crate::stats::{KeyFigures, LatencyFigures, Outcome, Spread, WorstIncident, sources_name};

/// The median and range of each figure.
pub(super) struct Medians {
    /// The name of the latency that `p50`, `p99` and `max` describe.
    pub time: String,
    pub timestamps: String,
    pub p50: Option<Spread>,
    pub p99: Option<Spread>,
    pub max: Option<Spread>,
    pub clock_bound_ns: Option<i64>,
    pub messages_per_second: Option<Spread>,
    pub bits_per_second: Option<Spread>,
    pub lost: Option<Spread>,
    /// The worst of all the repeats.
    pub worst_incident: Option<WorstIncident>,
}

impl Medians {
    pub fn of(repeats: &[Outcome], trust_one_way: bool) -> Self {
        let runs: Vec<KeyFigures> = repeats
            .iter()
            .filter_map(|run| Some(KeyFigures::of(run.complete()?, trust_one_way)))
            .collect();
        let kind = |run: &KeyFigures| (run.sources, run.times.map(|times| times.latency));
        // Latencies of different kinds or timestamp sources cannot share a median.
        let is_alike = runs.iter().all(|run| kind(run) == kind(&runs[0]));
        let times = || runs.iter().map(|run| run.times.filter(|_| is_alike));
        let time = |of: fn(LatencyFigures) -> f64| Spread::of(times().map(|times| times.map(of)));
        let total = |of: fn(&KeyFigures) -> Option<f64>| Spread::of(runs.iter().map(of));
        Self {
            time: SummaryCsv::cell(times().flatten().next().map(|times| times.latency.name())),
            timestamps: SummaryCsv::cell(runs.first().map(|first| {
                if is_alike {
                    sources_name(first.sources)
                } else {
                    "mixed".into()
                }
            })),
            p50: time(|times| times.p50),
            p99: time(|times| times.p99),
            max: time(|times| times.max),
            clock_bound_ns: times()
                .filter_map(|times| times?.clock_bound_ns)
                .max()
                .filter(|&bound| bound > 0),
            messages_per_second: total(|run| run.messages_per_second),
            bits_per_second: total(|run| run.bits_per_second),
            lost: total(|run| run.lost).filter(|lost| lost.max > 0.0),
            worst_incident: (runs.iter().filter_map(|run| run.worst_incident))
                .max_by_key(WorstIncident::severity),
        }
    }
}

/// The text that all points share, if they do. Points where it is empty are ignored.
pub(super) fn common(medians: &[Medians], of: fn(&Medians) -> &str) -> Option<&str> {
    let mut all = medians.iter().map(of).filter(|text| !text.is_empty());
    all.next().filter(|&first| all.all(|other| other == first))
}
