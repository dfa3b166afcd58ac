//! `summary.csv`: a row for each point and repeat.

use std::path::Path;

use super::SweepResults;
use crate::error::Result;
use crate::output::SummaryCsv;
use crate::plan::{Direction, Plan, Side};
use crate::stats::{
    Judgement, KeyFigures, Outcome, Quantity, Statistic, Summary, Threshold, Total, plan_settings,
};

/// The last of the plan's keys in release 0.1.0. Newer columns go at the end of a row, so that the others keep their places.
const LAST_RELEASED_KEY: &str = "outstanding_reads";

/// `server_rx_latency_p99_ns`.
fn column(statistic: &Statistic) -> String {
    let unit = if matches!(statistic.quantity, Quantity::Time(..)) {
        "_ns"
    } else {
        ""
    };
    statistic.to_string().replace('.', "_") + unit
}

fn clock_bound(summary: &Summary, side: Side) -> Option<i64> {
    summary.stream(side, Direction::Rx)?.figures.clock_bound_ns
}

pub fn save(results: &SweepResults, thresholds: &[Threshold], path: &Path) -> Result<()> {
    let trust_one_way = results.trusts_one_way();
    let keys: Vec<String> = plan_settings(&Plan::default())
        .into_iter()
        .map(|(key, _)| key)
        .collect();
    let released_keys = 1 + keys
        .iter()
        .position(|key| key == LAST_RELEASED_KEY)
        .expect("a plan's keys are never removed");
    let is_measured = |statistic: &Statistic| {
        results
            .complete()
            .any(|summary| statistic.read(summary).is_some())
    };
    let mut statistics: Vec<Statistic> = Statistic::all().filter(is_measured).collect();
    // Columns that release 0.1.0 lacked go last, so that the others keep their places.
    statistics.sort_by_key(|statistic| statistic.quantity == Quantity::Total(Total::Unsent));

    let mut header = Vec::from(["point", "repeat", "status"].map(String::from));
    header.extend(
        keys[..released_keys]
            .iter()
            .cloned()
            .chain(SummaryCsv::KEY_FIGURE_COLUMNS.map(String::from)),
    );
    header.extend(["require", "error", "started_unix_ns"].map(String::from));
    header.extend(
        Side::ALL
            .iter()
            .map(|side| format!("{side}_rx_clock_bound_ns"))
            .chain(statistics.iter().map(column)),
    );
    header.extend(SummaryCsv::INCIDENT_COLUMNS.map(String::from));
    header.extend_from_slice(&keys[released_keys..]);
    let mut csv = SummaryCsv::create(path)?;
    csv.push(header)?;

    for (point, repeats) in results.points.iter().enumerate() {
        for (repeat, outcome) in repeats.iter().enumerate() {
            let summary = outcome.complete();
            let mut row = vec![
                point.to_string(),
                repeat.to_string(),
                outcome.ending.to_string(),
            ];
            let mut settings = settings(results, point, outcome, &keys);
            let newer_settings = settings.split_off(released_keys);
            row.extend(settings);
            let figures = summary.map(|summary| KeyFigures::of(summary, trust_one_way));
            row.extend(SummaryCsv::key_figure_cells(figures.as_ref()));
            row.push(SummaryCsv::cell(Judgement::of(outcome, thresholds)));
            row.push(SummaryCsv::cell(outcome.reason.as_ref()));
            let info = outcome
                .summary
                .as_ref()
                .and_then(|summary| summary.info.as_ref());
            row.push(SummaryCsv::cell(info.map(|info| info.started_unix_ns)));
            row.extend(Side::ALL.iter().map(|&side| {
                SummaryCsv::cell(summary.and_then(|summary| clock_bound(summary, side)))
            }));
            row.extend(statistics.iter().map(|statistic| {
                SummaryCsv::cell(summary.and_then(|summary| Some(statistic.read(summary)?.0)))
            }));
            row.extend(SummaryCsv::incident_cells(figures.as_ref()));
            row.extend(newer_settings);
            csv.push(row)?;
        }
    }
    csv.commit()
}

/// The plan's values for each of `keys`. If the run did not complete, only the flags that were
/// given are known.
fn settings(
    results: &SweepResults,
    point: usize,
    outcome: &Outcome,
    keys: &[String],
) -> Vec<String> {
    match outcome.complete().and_then(Summary::plan) {
        Some(plan) => plan_settings(plan)
            .into_iter()
            .map(|(_, value)| value)
            .collect(),
        None => keys
            .iter()
            .map(|key| results.given(point, key).unwrap_or_default().to_owned())
            .collect(),
    }
}
