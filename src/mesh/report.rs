//! A mesh's results as a CSV, heat maps, and the names of what stands out.

use std::collections::{BTreeMap, BTreeSet};

use super::standouts::{Costs, MeshStandout};
use super::{MeshResults, Topology};
use crate::error::Result;
use crate::output::html::{Page, heat_chart};
use crate::output::overview::{self, WarningSummary, listed};
use crate::output::{ExportPaths, HeatMap, OutputFile, SummaryCsv, Tile};
use crate::plan::{Pattern, Transport};
use crate::stats::{
    Aggregate, HeadlineLatency, KeyFigures, Outcome, Score, Summary, Threshold, Unit, sources_name,
};

/// How much worse than typical stands out.
const SLOW_LATENCY: f64 = 1.5;
const SLOW_RATE: f64 = 1.25;
/// In a shorter run, one preemption moves the throughput by more than that.
const MIN_WINDOW_NS: i64 = 100_000_000;

const PAIR_COLUMNS: [&str; 7] = [
    "from",
    "to",
    "from_host",
    "from_device",
    "to_host",
    "to_device",
    "status",
];
const LAST_COLUMNS: [&str; 6] = [
    "one_way_p50_ns",
    "one_way_p99_ns",
    "one_way_bound_ns",
    "require",
    "error",
    "started_unix_ns",
];

/// What is kept of all the pairs.
#[derive(Default)]
struct MeshSummary {
    /// Row by row, from each sender.
    briefs: Vec<Option<KeyFigures>>,
    first: Option<Summary>,
    score: Score,
    concerns: WarningSummary,
    /// Each reason, with the first pair that has it and how many do.
    reasons: BTreeMap<String, ((usize, usize), u64)>,
    /// The most runs that a server had at the same time.
    max_at_once: u32,
}

/// One figure of every pair.
struct MeshFigure {
    name: String,
    unit: Unit,
    costs: Costs,
    /// Nothing if the runs say too little to name anyone.
    factor: Option<f64>,
}

impl MeshFigure {
    fn show(&self, cost: f64) -> String {
        self.unit.format(if self.unit == Unit::Nanoseconds {
            cost
        } else {
            1.0 / cost
        })
    }
}

impl MeshResults {
    fn row(
        &self,
        (from, to): (usize, usize),
        outcome: &Outcome,
        brief: Option<&KeyFigures>,
        verdict: &str,
    ) -> Vec<String> {
        let mut row = vec![from.to_string(), to.to_string()];
        for member in [&self.members[from], &self.members[to]].map(Option::as_ref) {
            row.extend([
                SummaryCsv::cell(member.map(|member| &member.host)),
                SummaryCsv::cell(member.map(|member| &member.device)),
            ]);
        }
        row.push(outcome.ending.to_string());
        row.extend(SummaryCsv::brief(brief));
        let one_way = |aggregate| {
            outcome
                .complete()
                .and_then(|summary| HeadlineLatency::ONE_WAY.statistic(aggregate).read(summary))
        };
        row.extend(
            [Aggregate::P50, Aggregate::P99]
                .map(|aggregate| SummaryCsv::cell(one_way(aggregate).map(|(time, _)| time))),
        );
        row.push(SummaryCsv::cell(
            one_way(Aggregate::P50).and_then(|(_, bound)| bound),
        ));
        let facts = outcome
            .summary
            .as_ref()
            .and_then(|summary| summary.facts.as_ref());
        row.extend([
            verdict.to_owned(),
            SummaryCsv::cell(outcome.reason.as_ref()),
            SummaryCsv::cell(facts.map(|facts| facts.started_unix_ns)),
        ]);
        row
    }

    fn digest(&self, mut csv: Option<SummaryCsv>, thresholds: &[Threshold]) -> Result<MeshSummary> {
        let ranks = self.layout.ranks;
        let mut digest = MeshSummary {
            briefs: vec![None; ranks * ranks],
            ..MeshSummary::default()
        };
        csv.as_mut().map_or(Ok(()), |csv| {
            csv.push([&PAIR_COLUMNS[..], &SummaryCsv::BRIEF, &LAST_COLUMNS].concat())
        })?;
        for from in 0..ranks {
            for (to, outcome) in self.sent_by(from)? {
                // A slow link widens the clock bound as much as the one-way time, so only times on one clock are ranked.
                let brief = outcome
                    .complete()
                    .map(|summary| KeyFigures::of(summary, false));
                let verdict = digest
                    .score
                    .add(&format!("{from} → {to}"), &outcome, thresholds);
                csv.as_mut().map_or(Ok(()), |csv| {
                    csv.push(self.row((from, to), &outcome, brief.as_ref(), verdict))
                })?;
                digest.briefs[from * ranks + to] = brief;
                let Some(summary) = outcome.complete() else {
                    digest
                        .reasons
                        .entry(outcome.explanation())
                        .or_insert(((from, to), 0))
                        .1 += 1;
                    continue;
                };
                let server = summary
                    .facts
                    .as_ref()
                    .and_then(|facts| facts.server.as_ref());
                digest.max_at_once = digest
                    .max_at_once
                    .max(server.map_or(0, |server| server.other_clients.saturating_add(1)));
                digest.concerns.add(summary);
                digest.first.get_or_insert_with(|| summary.clone());
            }
        }
        if self.layout.topology == Topology::Incast {
            digest.concerns.forget("other-clients");
        }
        csv.map_or(Ok(()), SummaryCsv::commit).map(|()| digest)
    }

    fn figures(&self, digest: &MeshSummary) -> Vec<MeshFigure> {
        let briefs = || digest.briefs.iter().flatten();
        let costs = |of: &dyn Fn(&KeyFigures) -> Option<f64>| Costs {
            ranks: self.layout.ranks,
            cells: digest
                .briefs
                .iter()
                .map(|brief| of(brief.as_ref()?))
                .collect(),
        };
        let lead = briefs().find_map(|brief| Some(brief.times?.lead));
        let latency = lead.map(|lead| MeshFigure {
            name: format!("median {}", lead.name()),
            unit: Unit::Nanoseconds,
            costs: costs(&|brief| {
                brief
                    .times
                    .filter(|times| times.lead == lead)
                    .map(|times| times.p50)
            }),
            factor: Some(SLOW_LATENCY),
        });
        let plan = digest.first.as_ref().and_then(Summary::plan);
        let has_payload = plan.is_some_and(|plan| plan.size > 0);
        let long_runs = briefs()
            .filter(|brief| brief.window_ns >= Some(MIN_WINDOW_NS))
            .count();
        // In ping-pong it would only repeat the round trip.
        let throughput = plan
            .filter(|plan| plan.pattern != Pattern::Pingpong || lead.is_none())
            .map(|_| MeshFigure {
                name: "throughput".to_owned(),
                unit: if has_payload {
                    Unit::BitsPerSecond
                } else {
                    Unit::MessagesPerSecond
                },
                costs: costs(&|brief| {
                    if has_payload {
                        brief.bits_per_second
                    } else {
                        brief.messages_per_second
                    }
                    .map(f64::recip)
                }),
                factor: (2 * long_runs > briefs().count()).then_some(SLOW_RATE),
            });
        [latency, throughput]
            .into_iter()
            .flatten()
            .filter(|figure| figure.costs.typical().is_some())
            .collect()
    }

    fn standouts(&self, figure: &MeshFigure) -> Vec<String> {
        let (Some(factor), Some(typical)) = (figure.factor, figure.costs.typical()) else {
            return Vec::new();
        };
        let describe = |standout| {
            let (who, how) = match standout {
                MeshStandout::Link { from, to, cost } => (
                    format!("{} → {}", self.name(from), self.name(to)),
                    figure.show(cost),
                ),
                MeshStandout::Rank(rank, costs) => {
                    let roles = costs.into_iter().zip(["from", "to"]);
                    let roles = roles.filter_map(|(cost, role)| {
                        Some(format!("{} {role} it", figure.show(cost?)))
                    });
                    (self.name(rank), roles.collect::<Vec<_>>().join(" and "))
                }
            };
            format!(
                "{who}: {} {how}, against {}",
                figure.name,
                figure.show(typical)
            )
        };
        figure
            .costs
            .standouts(factor)
            .into_iter()
            .map(describe)
            .collect()
    }

    fn heat_map(&self, figure: &MeshFigure) -> HeatMap {
        let (ranks, typical) = (
            self.layout.ranks,
            figure.costs.typical().unwrap_or(f64::NAN),
        );
        let title = format!("{}: typically {}", figure.name, figure.show(typical));
        let tile = |from, to| match figure.costs.cells[from * ranks + to] {
            Some(cost) => Tile::Measured { cost },
            None if self.layout.measures(from, to) => Tile::Missing,
            None => Tile::Blank,
        };
        let hosts = self
            .members
            .iter()
            .map(|member| SummaryCsv::cell(member.as_ref().map(|member| &member.host)));
        HeatMap::new(title, hosts.collect(), typical, tile, |cost| {
            figure.show(cost)
        })
    }

    /// What a reader must know before trusting the maps.
    fn caveats(&self, digest: &MeshSummary, figures: &[MeshFigure]) -> Vec<String> {
        let briefs = || digest.briefs.iter().flatten();
        let sources: BTreeSet<String> = briefs().map(|brief| sources_name(brief.sources)).collect();
        let plan = digest.first.as_ref().and_then(Summary::plan);
        let (senders, lossy) = (
            briefs().count(),
            briefs().filter(|brief| brief.lost > Some(0.0)).count(),
        );
        let caveats = [
            (sources.len() > 1).then(|| {
                format!(
                    "timestamp sources differ ({}), and times with them: use --timestamps host",
                    Vec::from_iter(sources).join(", ")
                )
            }),
            (lossy > 0).then(|| format!("{lossy} pairs lost datagrams: see `lost` in summary.csv")),
            plan.filter(|plan| plan.transport == Transport::Ud && plan.pattern != Pattern::Pingpong).map(|_| {
                "a datagram completes when it leaves, so these times leave out the network: use --pattern pingpong"
                    .to_owned()
            }),
            figures
                .iter()
                .any(|figure| figure.factor.is_none())
                .then(|| "the runs are too short to judge throughput: use --duration 1s".to_owned()),
            (self.layout.topology == Topology::Incast && (digest.max_at_once as usize) < senders).then(|| {
                format!(
                    "at most {} of the {senders} senders ran at the same time: use a longer --duration",
                    digest.max_at_once
                )
            }),
        ];
        caveats.into_iter().flatten().collect()
    }

    fn findings(
        &self,
        digest: &MeshSummary,
        figures: &[MeshFigure],
    ) -> Vec<(&'static str, String)> {
        let ranks = self.layout.ranks;
        let is_cut_off = |&rank: &usize| {
            let has_result = |other: usize| {
                digest.briefs[rank * ranks + other].is_some()
                    || digest.briefs[other * ranks + rank].is_some()
            };
            digest.first.is_some() && self.gone[rank].is_none() && !(0..ranks).any(has_result)
        };
        let cut_off = (0..ranks)
            .filter(is_cut_off)
            .map(|rank| format!("{}: no run from or to it is complete", self.name(rank)));
        let mut named: Vec<String> = cut_off
            .chain(figures.iter().flat_map(|figure| self.standouts(figure)))
            .collect();
        if named.is_empty() && ranks > 2 && figures.iter().any(|figure| figure.factor.is_some()) {
            named.push("no host or link, among those measured".to_owned());
        }
        let gone =
            self.gone.iter().enumerate().filter_map(|(rank, reason)| {
                Some(format!("{} {}", self.name(rank), reason.as_ref()?))
            });
        let reasons = digest
            .reasons
            .iter()
            .map(|(reason, &((from, to), pairs))| match pairs {
                1 => format!("{from} → {to}, {reason}"),
                _ => format!("{from} → {to} and {} more, {reason}", pairs - 1),
            });
        let counters = Vec::from_iter(digest.concerns.counters());
        [
            listed("Stands out", named),
            listed("Gone", gone),
            listed("Reasons", reasons),
            listed("Caution", self.caveats(digest, figures)),
            counters,
        ]
        .concat()
    }

    /// Saves the CSV and the page where asked, prints the maps, and says how the runs fared.
    pub fn present(&self, paths: &ExportPaths, thresholds: &[Threshold]) -> Result<Score> {
        let digest = self.digest(
            paths.csv.as_deref().map(SummaryCsv::create).transpose()?,
            thresholds,
        )?;
        let title = match self.layout.topology {
            Topology::Pairs => format!("Mesh of {} ranks: every pair", self.layout.ranks),
            Topology::Incast => {
                format!(
                    "Mesh of {} ranks: all to {}",
                    self.layout.ranks,
                    self.name(self.layout.target)
                )
            }
        };
        let setting = Vec::from_iter(
            digest
                .first
                .as_ref()
                .map(|first| ("Each run", overview::workload_title(first))),
        );
        let figures = self.figures(&digest);
        let findings = self.findings(&digest, &figures);
        let maps: Vec<HeatMap> = figures.iter().map(|figure| self.heat_map(figure)).collect();

        if let Some(path) = &paths.html {
            let mut page = Page::new(&title);
            digest
                .score
                .verdict()
                .err()
                .inspect(|error| page.alert(error.message()));
            page.notes(&[&setting[..], &findings].concat());
            digest.concerns.show_on(&mut page);
            let hint = "A row is a client and a column its server. Red starts at 10% worse than typical, and is deepest at twice. Point at a cell for its value.";
            page.charts(
                "Every pair",
                hint,
                &maps.iter().map(heat_chart).collect::<Vec<_>>(),
            );
            OutputFile::save(path, page.finish().as_bytes())?;
        }
        let mut sections = vec![overview::heading_text(&title, &setting)];
        sections.extend(
            maps.iter()
                .map(HeatMap::to_text)
                .chain([overview::notes_text(&findings)]),
        );
        overview::show(paths, &sections)?;
        digest.concerns.print();
        Ok(digest.score)
    }
}
