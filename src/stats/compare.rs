//! Compares two sets of runs point by point, and judges `compare --require`.

use std::collections::BTreeSet;
use std::str::FromStr;

use super::unsent::UnsentEffect;
use super::{
    Aggregate, Change, Comparison, HeadlineLatency, Outcome, Quantity, Score, Statistic,
    StatisticName, Summary, Threshold, Total, delivered, plan_settings, sources_name, sources_of,
};

use crate::error::{Error, Result};
use crate::plan::Side;
use crate::units::format_nanos;

/// `--require` on `compare`.
#[derive(Clone, Debug)]
pub enum Requirement {
    /// `p99<20us`, of every new run.
    Value(Threshold),
    /// `p99<+10%`, of the change in the median. The limit is in percent.
    Change(Threshold),
}

impl FromStr for Requirement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let relative = Comparison::split(text)
            .and_then(|(name, sign, limit)| Some((name, sign, limit.strip_suffix('%')?)));
        let Some((name, comparison, limit)) = relative else {
            return text.parse().map(Self::Value);
        };
        let wrong = |what: &str| Error::usage(format!("--require '{text}' {what}"));
        let statistic = name
            .parse()
            .map_err(|help: String| wrong("names no known statistic").help(help))?;
        // The sign is required, because `110%` could also mean 1.1 times the old value.
        let is_signed =
            |number: &f64| number.is_finite() && (limit.starts_with(['+', '-']) || *number == 0.0);
        let limit = limit.trim().parse().ok().filter(is_signed).ok_or_else(|| {
            wrong("has no valid limit")
                .help("give a change with its sign, as in 'p99<+10%' or 'bits_per_second>-5%'")
        })?;
        Ok(Self::Change(Threshold {
            text: text.trim().to_owned(),
            statistic,
            comparison,
            limit,
        }))
    }
}

/// Compares one point at a time, and collects the notes and the verdict on them all.
#[derive(Default)]
pub struct Comparer {
    requirements: Vec<Requirement>,
    /// Settings, hosts and devices that are not the same.
    pub differences: BTreeSet<String>,
    /// Runs and points that were left out.
    pub omissions: Vec<String>,
    refusal: Option<Error>,
    score: Score,
    compared: u64,
}

fn settings_and_hosts(summary: &Summary) -> Vec<(String, String)> {
    let Some(info) = &summary.info else {
        return Vec::new();
    };
    let mut settings = plan_settings(&info.plan);
    for (side, end) in Side::ALL
        .iter()
        .filter_map(|&side| Some((side, info.end(side)?)))
    {
        let named = [
            ("host", end.host.clone()),
            ("device", end.device.clone()),
            ("MTU", end.mtu.to_string()),
            ("firmware", end.versions.firmware.clone()),
            ("kernel", end.versions.kernel.clone()),
            ("cqtrace", end.versions.cqtrace.clone()),
        ];
        settings.extend(named.map(|(name, value)| (format!("{side} {name}"), value)));
    }
    settings
}

/// Fails if the runs' timestamp sources differ. A NIC's timestamp and a poll are different events,
/// so the gap between them would look like a change.
fn check_sources(old: &[&Summary], new: &[&Summary]) -> Result<()> {
    let all: Vec<_> = old.iter().chain(new).map(|run| sources_of(run)).collect();
    if all
        .iter()
        .all(|sources| *sources == all[0] && sources[0].is_some())
    {
        return Ok(());
    }
    let [old, new] = [old, new].map(|runs| {
        let names: BTreeSet<String> = runs
            .iter()
            .map(|run| sources_name(sources_of(run)))
            .collect();
        Vec::from_iter(names).join(" and ")
    });
    Err(Error::failed(format!(
        "latencies are not compared: the old timestamps are {old}, and the new are {new}"
    ))
    .help("measure both with the same --timestamps, and keep each trace's JSON beside it"))
}

impl Comparer {
    pub fn new(requirements: Vec<Requirement>) -> Self {
        Self {
            requirements,
            ..Self::default()
        }
    }

    /// Lists something as left out, without affecting the verdict.
    pub fn omit(&mut self, what: String) {
        self.omissions.push(what);
    }

    /// Lists something as left out that thresholds would have applied to, so they cannot pass.
    pub fn omit_unjudged(&mut self, what: String) {
        if !self.requirements.is_empty() {
            let error = Error::failed(format!("--require cannot be judged: {what}"));
            self.score
                .cannot_judge(error.help("thresholds need complete runs on both sides"));
        }
        self.omit(what);
    }

    fn complete_runs<'a>(
        &mut self,
        name: &str,
        age: &str,
        outcomes: &'a [Outcome],
    ) -> Vec<&'a Summary> {
        let others: Vec<&Outcome> = outcomes
            .iter()
            .filter(|outcome| outcome.complete().is_none())
            .collect();
        if let Some(first) = others.first() {
            self.omit_unjudged(format!(
                "{name}: {} of {} {age} runs, {}",
                others.len(),
                outcomes.len(),
                first.explanation()
            ));
        }
        outcomes.iter().filter_map(Outcome::complete).collect()
    }

    /// The change in every statistic that all the complete runs of one point have.
    pub fn compare(&mut self, name: &str, old: &[Outcome], new: &[Outcome]) -> Vec<Change> {
        let old_runs = self.complete_runs(name, "old", old);
        let new_runs = self.complete_runs(name, "new", new);
        let (Some(first_old), Some(first_new)) = (old_runs.first(), new_runs.first()) else {
            return Vec::new();
        };
        self.compared += 1;
        self.note_differences(first_old, first_new);

        let sources = check_sources(&old_runs, &new_runs);
        let trust_one_way = !old_runs
            .iter()
            .chain(&new_runs)
            .any(|run| HeadlineLatency::doubts_one_way(run));
        let times = HeadlineLatency::of(first_new, trust_one_way)
            .map(|latency| [Aggregate::P50, Aggregate::P99].map(|at| latency.statistic(at)));
        let totals =
            [Total::MessagesPerSecond, Total::Lost].map(|total| delivered(first_new, total));
        let changes: Vec<Change> = Statistic::all()
            .filter(|statistic| sources.is_ok() || matches!(statistic.quantity, Quantity::Total(_)))
            .filter_map(|statistic| Change::between(statistic, &old_runs, &new_runs))
            .map(|mut change| {
                change.is_key_figure = times
                    .iter()
                    .flatten()
                    .chain(&totals)
                    .any(|&key| key == change.statistic);
                change
            })
            .collect();

        for requirement in self.requirements.clone() {
            match requirement {
                Requirement::Value(threshold) => {
                    for outcome in new.iter().filter(|outcome| outcome.complete().is_some()) {
                        self.score
                            .add(name, outcome, std::slice::from_ref(&threshold));
                    }
                }
                Requirement::Change(threshold) => {
                    let is_time = matches!(threshold.statistic.quantity, Quantity::Time(..));
                    let judged = if is_time { sources.clone() } else { Ok(()) };
                    let runs = [old, new].into_iter().flatten();
                    if let Err(error) =
                        judged.and_then(|()| self.judge_change(name, &threshold, runs, &changes))
                    {
                        self.score.cannot_judge(error.within(name));
                    }
                }
            }
        }
        self.refusal = self.refusal.take().or(sources.err());
        changes
    }

    fn note_differences(&mut self, old: &Summary, new: &Summary) {
        if old.info.is_none() || new.info.is_none() {
            self.differences
                .insert("unknown, because a trace has no JSON with its settings".to_owned());
        }
        if old.coverage != new.coverage {
            self.differences
                .insert(format!("rows: {} → {}", old.coverage, new.coverage));
        }
        if old.selection != new.selection {
            let [was, now] = [old, new].map(|summary| match &summary.selection {
                Some(selection) => selection.to_string(),
                None => "the whole run".to_owned(),
            });
            self.differences.insert(format!("selection: {was} → {now}"));
        }
        let before = settings_and_hosts(old);
        let or_none = |text: &str| if text.is_empty() { "none" } else { text }.to_owned();
        for (key, now) in settings_and_hosts(new) {
            if let Some((_, was)) = before
                .iter()
                .find(|(old_key, was)| *old_key == key && *was != now)
            {
                self.differences
                    .insert(format!("{key}: {} → {}", or_none(was), or_none(&now)));
            }
        }
    }

    fn judge_change<'a>(
        &mut self,
        name: &str,
        threshold: &Threshold,
        runs: impl Iterator<Item = &'a Outcome>,
        changes: &[Change],
    ) -> Result<()> {
        // Judging each run finds which streams are meant, and whether all were measured.
        let mut selected = Vec::new();
        for run in runs {
            for verdict in run.judge(std::slice::from_ref(threshold))? {
                if !selected.contains(&verdict.statistic) {
                    selected.push(verdict.statistic);
                }
            }
        }
        selected.sort_by_cached_key(StatisticName::to_string);
        for statistic in selected {
            let is_selected =
                |change: &&Change| StatisticName::Known(change.statistic) == statistic;
            let Some(change) = changes.iter().find(is_selected) else {
                let text = &threshold.text;
                let message =
                    format!("--require '{text}' cannot be judged: not every run has {statistic}");
                return Err(Error::failed(message).help(
                    "name a stream and statistic that both sides have, as in 'client.tx.p99<+10%'",
                ));
            };
            if !change.meets(threshold.comparison, threshold.limit) {
                let bound = change.clock_bound_ns().filter(|&bound| bound > 0.0);
                let bound = bound
                    .map(|bound| format!(", give or take {} of clock error", format_nanos(bound)));
                let finding = format!(
                    "'{}' was missed at {name}: {statistic} changed by {:+.1}%{}",
                    threshold.text,
                    change.percent(),
                    bound.as_deref().unwrap_or_default()
                );
                self.score.miss(finding, bound.is_some());
            } else if change.lacks_due_messages {
                return Err(threshold.cannot_judge(&change.statistic, UnsentEffect::error()));
            }
        }
        Ok(())
    }

    /// Why latencies were left out, if they were.
    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    /// If there are thresholds, they alone decide. Otherwise, being unable to compare latencies is
    /// a failure.
    pub fn verdict(&self) -> Result<()> {
        match &self.refusal {
            _ if self.compared == 0 => Err(Error::failed(
                "there is nothing to compare: no point is complete on both sides",
            )
            .help(
                "compare complete runs, sweeps over the same values, or meshes over the same hosts",
            )),
            Some(refusal) if self.requirements.is_empty() => Err(refusal.clone()),
            _ => self.score.verdict(),
        }
    }
}
