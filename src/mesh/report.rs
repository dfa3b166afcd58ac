//! A mesh's document: heat maps, and the hosts and links that stand out.

use std::collections::BTreeSet;

use super::standouts::{Costs, MeshStandout};
use super::summary::MeshSummary;
use super::{MeshResults, Topology};
use crate::error::{Error, Result};
use crate::output::export::{ExportPaths, csv};
use crate::output::{Block, Document, HeatMap, Note, SummaryCsv, Tile, listed, run};
use crate::plan::Pattern;
use crate::report::publish;
use crate::stats::{KeyFigures, Score, Summary, Threshold, sources_name};
use crate::units::Unit;

/// A latency or a rate stands out if it is worse than typical by this factor.
const SLOW_LATENCY: f64 = 1.5;
const SLOW_RATE: f64 = 1.25;
/// Throughput is judged only in runs this long. In a shorter one, a single preemption can move it
/// by more than `SLOW_RATE`.
const MIN_WINDOW_NS: i64 = 100_000_000;

const HEAT_MAP_HINT: &str = "A row is a client and a column its server. Red starts at 10% worse \
    than typical, and is deepest at twice. Point at a cell for its value.";

/// One figure of every pair.
struct MeshFigure {
    name: String,
    unit: Unit,
    costs: Costs,
    /// The factor that stands out, or `None` if the runs are too short to judge.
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
    fn figures(&self, mesh: &MeshSummary) -> Vec<MeshFigure> {
        let pairs = || mesh.pairs.iter().flatten();
        let costs = |of: &dyn Fn(&KeyFigures) -> Option<f64>| Costs {
            ranks: self.schedule.ranks,
            cells: mesh.pairs.iter().map(|pair| of(pair.as_ref()?)).collect(),
        };
        let latency = pairs().find_map(|pair| Some(pair.times?.latency));
        let latency = latency.map(|latency| MeshFigure {
            name: format!("median {}", latency.name()),
            unit: Unit::Nanoseconds,
            costs: costs(&|pair| {
                pair.times
                    .filter(|times| times.latency == latency)
                    .map(|times| times.p50)
            }),
            factor: Some(SLOW_LATENCY),
        });
        let plan = mesh.first.as_ref().and_then(Summary::plan);
        let has_payload = plan.is_some_and(|plan| plan.size > 0);
        let long_runs = pairs()
            .filter(|pair| pair.window_ns >= Some(MIN_WINDOW_NS))
            .count();
        // In ping-pong, throughput is only the inverse of the round trip, so it gets no map.
        let throughput = plan
            .filter(|plan| plan.pattern != Pattern::Pingpong || latency.is_none())
            .map(|_| MeshFigure {
                name: "throughput".to_owned(),
                unit: if has_payload {
                    Unit::BitsPerSecond
                } else {
                    Unit::MessagesPerSecond
                },
                costs: costs(&|pair| {
                    if has_payload {
                        pair.bits_per_second
                    } else {
                        pair.messages_per_second
                    }
                    .map(f64::recip)
                }),
                factor: (2 * long_runs > pairs().count()).then_some(SLOW_RATE),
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
        let ranks = self.schedule.ranks;
        let typical = figure.costs.typical().unwrap_or(f64::NAN);
        let title = format!("{}: typically {}", figure.name, figure.show(typical));
        let tile = |from, to| match figure.costs.cells[from * ranks + to] {
            Some(cost) => Tile::Measured { cost },
            None if self.measures(from, to) => Tile::Missing,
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

    fn is_paired(&self, rank: usize) -> bool {
        (0..self.schedule.ranks)
            .any(|other| self.measures(rank, other) || self.measures(other, rank))
    }

    /// What a reader must know before trusting the maps.
    fn caveats(&self, mesh: &MeshSummary, figures: &[MeshFigure]) -> Vec<String> {
        let pairs = || mesh.pairs.iter().flatten();
        let sources: BTreeSet<String> = pairs().map(|pair| sources_name(pair.sources)).collect();
        let plan = mesh.first.as_ref().and_then(Summary::plan);
        let senders = pairs().count();
        let lossy = pairs().filter(|pair| pair.lost > Some(0.0)).count();
        let mut caveats = Vec::new();
        // An incast on one rail is meant to leave out the ranks on the others.
        let mut unpaired = (0..self.schedule.ranks)
            .filter(|&rank| self.schedule.topology == Topology::Pairs && !self.is_paired(rank));
        if let Some(first) = unpaired.next() {
            let who = match unpaired.count() {
                0 => self.name(first),
                more => format!("{} and {more} more", self.name(first)),
            };
            caveats.push(format!(
                "{who}: not measured, since no other host has a rank on the same rail"
            ));
        }
        if sources.len() > 1 {
            let sources = Vec::from_iter(sources).join(", ");
            caveats.push(format!(
                "timestamp sources differ ({sources}), and times with them: use --timestamps host"
            ));
        }
        if lossy > 0 {
            caveats.push(format!(
                "{lossy} pairs lost datagrams: see `lost` in summary.csv"
            ));
        }
        if plan.is_some_and(|plan| plan.transport.can_lose() && plan.pattern != Pattern::Pingpong) {
            let caveat = "a datagram completes when it leaves, so these times leave out the \
                network: use --pattern pingpong";
            caveats.push(caveat.to_owned());
        }
        if figures.iter().any(|figure| figure.factor.is_none()) {
            caveats
                .push("the runs are too short to judge throughput: use --duration 1s".to_owned());
        }
        let at_once = mesh.max_at_once as usize;
        if self.schedule.topology == Topology::Incast && at_once < senders {
            caveats.push(format!(
                "at most {at_once} of the {senders} senders ran at the same time: \
                 use a longer --duration"
            ));
        }
        caveats
    }

    fn findings(&self, mesh: &MeshSummary, figures: &[MeshFigure]) -> Vec<Note> {
        let ranks = self.schedule.ranks;
        let is_cut_off = |&rank: &usize| {
            let has_result = |other: usize| {
                mesh.pairs[rank * ranks + other].is_some()
                    || mesh.pairs[other * ranks + rank].is_some()
            };
            mesh.first.is_some()
                && self.gone[rank].is_none()
                && self.is_paired(rank)
                && !(0..ranks).any(has_result)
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
        let reasons = mesh
            .reasons
            .iter()
            .map(|(reason, &((from, to), pairs))| match pairs {
                1 => format!("{from} → {to}, {reason}"),
                _ => format!("{from} → {to} and {} more, {reason}", pairs - 1),
            });
        let counters = Vec::from_iter(mesh.warnings.counters());
        [
            listed("Stands out", named),
            listed("Causes", self.causes(mesh)),
            listed("Gone", gone),
            listed("Reasons", reasons),
            listed("Caution", self.caveats(mesh, figures)),
            counters,
        ]
        .concat()
    }

    /// Saves the CSV and the page where asked, prints the maps, and returns how the runs fared.
    pub fn present(&self, paths: &ExportPaths, thresholds: &[Threshold]) -> Result<Score> {
        let csv = paths
            .get(&csv::FORMAT)
            .map(SummaryCsv::create)
            .transpose()?;
        let mesh = self.summarise(csv, thresholds)?;
        publish(&self.document(&mesh), paths)?;
        self.check_has_pairs()?;
        Ok(mesh.score)
    }

    /// A mesh that measured nothing must not pass.
    fn check_has_pairs(&self) -> Result<()> {
        match self.pairs().next() {
            Some(_) => Ok(()),
            None => Err(Error::failed("--rails left no pair to measure").help(
                "it needs ranks on two hosts, with devices of the same name or a subnet for each rail",
            )),
        }
    }

    fn document(&self, mesh: &MeshSummary) -> Document {
        let pairs = match self.schedule.topology {
            Topology::Pairs => "every pair".to_owned(),
            Topology::Incast => format!("all to {}", self.name(self.schedule.target)),
        };
        let rails = if self.schedule.rails {
            " on the same rail"
        } else {
            ""
        };
        let title = format!("Mesh of {} ranks: {pairs}{rails}", self.schedule.ranks);
        let setting = Vec::from_iter(
            mesh.first
                .as_ref()
                .map(|first| ("Each run", run::title(first))),
        );
        let figures = self.figures(mesh);
        let maps = Block::HeatMaps {
            heading: "Every pair",
            hint: HEAT_MAP_HINT,
            maps: figures.iter().map(|figure| self.heat_map(figure)).collect(),
        };
        Document {
            title,
            error: self
                .check_has_pairs()
                .and(mesh.score.verdict())
                .err()
                .map(|error| error.to_string()),
            setting,
            findings: self.findings(mesh, &figures),
            warnings: [self.rank_warnings(), mesh.warnings.warnings()].concat(),
            blocks: vec![maps],
            ..Document::default()
        }
    }
}
