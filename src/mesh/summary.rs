//! One pass over a mesh's runs, which writes `summary.csv` and keeps a few figures of each pair.

use std::collections::BTreeMap;

use super::{MeshResults, Topology};
use crate::error::Result;
use crate::output::{SummaryCsv, WarningSummary};
use crate::stats::{
    Aggregate, HeadlineLatency, Judgement, KeyFigures, Outcome, Score, Summary, Threshold,
};
use crate::trace::WarningCode;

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
pub(super) struct MeshSummary {
    /// Indexed by `from * ranks + to`. `None` if the pair has no complete run.
    pub pairs: Vec<Option<KeyFigures>>,
    pub first: Option<Summary>,
    pub score: Score,
    pub warnings: WarningSummary,
    /// Each reason for an incomplete run, with the first pair that has it and the number that do.
    pub reasons: BTreeMap<String, ((usize, usize), u64)>,
    /// The most runs that a server had at the same time.
    pub max_at_once: u32,
}

impl MeshResults {
    fn row(
        &self,
        (from, to): (usize, usize),
        outcome: &Outcome,
        pair: Option<&KeyFigures>,
        judgement: Option<Judgement>,
    ) -> Vec<String> {
        let mut row = vec![from.to_string(), to.to_string()];
        for member in [&self.members[from], &self.members[to]].map(Option::as_ref) {
            row.extend([
                SummaryCsv::cell(member.map(|member| &member.host)),
                SummaryCsv::cell(member.map(|member| &member.device)),
            ]);
        }
        row.push(outcome.ending.to_string());
        row.extend(SummaryCsv::key_figure_cells(pair));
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
        let info = outcome
            .summary
            .as_ref()
            .and_then(|summary| summary.info.as_ref());
        row.extend([
            SummaryCsv::cell(judgement),
            SummaryCsv::cell(outcome.reason.as_ref()),
            SummaryCsv::cell(info.map(|info| info.started_unix_ns)),
        ]);
        row.extend(SummaryCsv::incident_cells(pair));
        row
    }

    pub(super) fn summarise(
        &self,
        mut csv: Option<SummaryCsv>,
        thresholds: &[Threshold],
    ) -> Result<MeshSummary> {
        let ranks = self.schedule.ranks;
        let mut mesh = MeshSummary {
            pairs: vec![None; ranks * ranks],
            ..MeshSummary::default()
        };
        if let Some(csv) = &mut csv {
            csv.push(
                [
                    &PAIR_COLUMNS[..],
                    &SummaryCsv::KEY_FIGURE_COLUMNS,
                    &LAST_COLUMNS,
                    &SummaryCsv::INCIDENT_COLUMNS,
                ]
                .concat(),
            )?;
        }
        for from in 0..ranks {
            for (to, outcome) in self.sent_by(from)? {
                // A slow link widens the clock bound as much as the one-way time, so only times on
                // one clock are ranked.
                let pair = outcome
                    .complete()
                    .map(|summary| KeyFigures::of(summary, false));
                mesh.score
                    .add(&format!("{from} → {to}"), &outcome, thresholds);
                if let Some(csv) = &mut csv {
                    let judgement = Judgement::of(&outcome, thresholds);
                    csv.push(self.row((from, to), &outcome, pair.as_ref(), judgement))?;
                }
                mesh.pairs[from * ranks + to] = pair;
                let Some(summary) = outcome.complete() else {
                    mesh.reasons
                        .entry(outcome.explanation())
                        .or_insert(((from, to), 0))
                        .1 += 1;
                    continue;
                };
                let server = summary.info.as_ref().and_then(|info| info.server.as_ref());
                mesh.max_at_once = mesh
                    .max_at_once
                    .max(server.map_or(0, |server| server.other_clients.saturating_add(1)));
                mesh.warnings.add(summary);
                mesh.first.get_or_insert_with(|| summary.clone());
            }
        }
        // Other clients are the point of an incast, so that warning is noise.
        if self.schedule.topology == Topology::Incast {
            mesh.warnings.forget(WarningCode::OtherClients);
        }
        if let Some(csv) = csv {
            csv.commit()?;
        }
        Ok(mesh)
    }
}
