//! How each statistic changed between two sets of runs, and whether that means anything.

use std::collections::BTreeSet;
use std::str::FromStr;

use super::unsent::UnsentEffect;
use super::{
    Aggregate, Comparison, HeadlineLatency, Outcome, Quantity, Score, Spread, Statistic, Summary,
    Threshold, Total, delivered, plan_settings, sources_name, sources_of,
};
use crate::choice::choice;
use crate::error::{Error, Result};
use crate::plan::Side;
use crate::units::format_nanos;

choice! {
    Significance {
        Same = "same",
        BeyondSpread = "beyond spread",
        WithinSpread = "within spread",
        WithinClockBound = "within clock bound",
        /// It takes two runs on each side to have a spread.
        NoRepeats = "no repeats",
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub statistic: Statistic,
    pub old: Spread,
    pub new: Spread,
    /// The widest among the old runs, and among the new.
    pub clock_bounds_ns: [Option<i64>; 2],
    /// How far below and above each median the truth can lie for those.
    leeways: [[f64; 2]; 2],
    /// Whether messages that some run never sent could have changed it.
    lacks_due_messages: bool,
    /// One of the few to show when there are many points.
    pub is_leading: bool,
}

fn percent_change(old: f64, new: f64) -> f64 {
    if new == old {
        0.0
    } else {
        100.0 * (new - old) / old.abs()
    }
}

impl Change {
    fn between(statistic: Statistic, old: &[&Summary], new: &[&Summary]) -> Option<Self> {
        let spread =
            |runs: &[&Summary]| Spread::of(runs.iter().map(|run| Some(statistic.read(run)?.0)));
        let clock_bounds_ns =
            [old, new].map(|runs| runs.iter().filter_map(|run| statistic.read(run)?.1).max());
        let leeways = [old, new].map(|runs| {
            let streams = runs.iter().filter_map(|run| statistic.stream(run));
            streams
                .map(|stream| statistic.leeway(stream))
                .fold([0.0; 2], |a, b| [b[0].max(a[0]), b[1].max(a[1])])
        });
        let lacks_due_messages = old.iter().chain(new).any(|run| {
            statistic.stream(run).is_some_and(|stream| {
                UnsentEffect::on(&statistic, stream, run) != UnsentEffect::None
            })
        });
        Some(Self {
            statistic,
            old: spread(old)?,
            new: spread(new)?,
            clock_bounds_ns,
            leeways,
            lacks_due_messages,
            is_leading: false,
        })
    }

    /// Of the medians. It is infinite if the old one is zero.
    pub fn percent(&self) -> f64 {
        percent_change(self.old.median, self.new.median)
    }

    /// The least and the most that the old median can truly be, and the new.
    fn possible(&self) -> [[f64; 2]; 2] {
        let range = |median: f64, [below, above]: [f64; 2]| [median - below, median + above];
        [
            range(self.old.median, self.leeways[0]),
            range(self.new.median, self.leeways[1]),
        ]
    }

    /// How far the clocks alone can move the difference between the times behind the two values.
    pub fn clock_bound_ns(&self) -> Option<f64> {
        self.clock_bounds_ns
            .iter()
            .flatten()
            .map(|&bound| bound as f64)
            .reduce(|old, new| old + new)
    }

    pub fn significance(&self) -> Significance {
        match self.possible() {
            _ if self.new.median == self.old.median => Significance::Same,
            [old, new] if old[0] <= new[1] && new[0] <= old[1] => Significance::WithinClockBound,
            _ if self.old.repeats < 2 || self.new.repeats < 2 => Significance::NoRepeats,
            _ if self.old.is_apart_from(&self.new) => Significance::BeyondSpread,
            _ => Significance::WithinSpread,
        }
    }

    /// Whether a limit on the change holds wherever in their clock bounds the true values lie.
    fn keeps(&self, comparison: Comparison, percent: f64) -> bool {
        let [old, new] = self.possible();
        // No true time is negative, and from zero any change is infinite.
        let holds = |old: f64, new: f64| {
            comparison.holds(percent_change(old.max(0.0), new.max(0.0)), percent)
        };
        holds(old[1], new[0]) && holds(old[0], new[1])
    }
}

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
        // Without its sign, 110% could be meant as a share of the old value.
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

/// Takes one point after another, and keeps what is to be said about them all.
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

fn circumstances(summary: &Summary) -> Vec<(String, String)> {
    let Some(facts) = &summary.facts else {
        return Vec::new();
    };
    let mut settings = plan_settings(&facts.plan);
    for (side, end) in Side::ALL
        .iter()
        .filter_map(|&side| Some((side, facts.end(side)?)))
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

/// A NIC's timestamp and a poll are different events, so the difference would be taken for a change.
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

    /// Leaves something out. If `matters`, thresholds then cannot pass.
    pub fn omit(&mut self, what: String, matters: bool) {
        if matters && !self.requirements.is_empty() {
            let error = Error::failed(format!("--require cannot be judged: {what}"));
            self.score
                .cannot_judge(error.help("thresholds need complete runs on both sides"));
        }
        self.omissions.push(what);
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
            let (some, all) = (others.len(), outcomes.len());
            self.omit(
                format!(
                    "{name}: {some} of {all} {age} runs, {}",
                    first.explanation()
                ),
                true,
            );
        }
        outcomes.iter().filter_map(Outcome::complete).collect()
    }

    /// Every statistic that all the complete runs of one point have.
    pub fn compare(&mut self, name: &str, old: &[Outcome], new: &[Outcome]) -> Vec<Change> {
        let (old_runs, new_runs) = (
            self.complete_runs(name, "old", old),
            self.complete_runs(name, "new", new),
        );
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
            .map(|lead| [Aggregate::P50, Aggregate::P99].map(|at| lead.statistic(at)));
        let totals =
            [Total::MessagesPerSecond, Total::Lost].map(|total| delivered(first_new, total));
        let changes: Vec<Change> = Statistic::all()
            .filter(|statistic| sources.is_ok() || matches!(statistic.quantity, Quantity::Total(_)))
            .filter_map(|statistic| Change::between(statistic, &old_runs, &new_runs))
            .map(|change| {
                let is_leading = times
                    .iter()
                    .flatten()
                    .chain(&totals)
                    .any(|&leader| leader == change.statistic);
                Change {
                    is_leading,
                    ..change
                }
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
        if old.facts.is_none() || new.facts.is_none() {
            self.differences
                .insert("perhaps anything, since a trace has no JSON".to_owned());
        }
        if old.coverage != new.coverage {
            self.differences
                .insert(format!("rows: {} → {}", old.coverage, new.coverage));
        }
        let (before, or_none) = (circumstances(old), |text: &str| {
            if text.is_empty() { "none" } else { text }.to_owned()
        });
        for (key, now) in circumstances(new) {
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
        let mut selected = BTreeSet::new();
        for run in runs {
            selected.extend(
                run.judge(std::slice::from_ref(threshold))?
                    .into_iter()
                    .map(|verdict| verdict.statistic),
            );
        }
        for statistic in selected {
            let change = changes.iter().find(|change| change.statistic.to_string() == statistic).ok_or_else(|| {
                Error::failed(format!("--require '{}' cannot be judged: not every run has {statistic}", threshold.text))
                    .help("name a stream and statistic that both sides have, as in 'client.tx.p99<+10%'")
            })?;
            if !change.keeps(threshold.comparison, threshold.limit) {
                let bound = change.clock_bound_ns().filter(|&bound| bound > 0.0);
                let bound = bound
                    .map(|bound| format!(", give or take {} of clock error", format_nanos(bound)));
                let (text, percent, bound) =
                    (&threshold.text, change.percent(), bound.unwrap_or_default());
                self.score.miss(
                    format!("'{text}' was missed at {name}: {statistic} changed by {percent:+.1}%{bound}"),
                    !bound.is_empty(),
                );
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

    /// With thresholds, they alone decide. Without, a refusal to compare latencies is a failure.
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
