//! A sweep's results: each point's medians, as a table, a CSV and a page.

use super::medians::{Medians, common};
use super::store::SweepManifest;
use super::{Grid, Parameter, charts, summary_csv};
use crate::error::Result;
use crate::output::export::{ExportPaths, csv};
use crate::output::{Block, Document, Note, SummaryCsv, Table, WarningSummary, listed, run};
use crate::plan::{Request, Side};
use crate::report::publish;
use crate::stats::{
    Ending, HeadlineLatency, Judgement, Outcome, Score, Spread, Summary, Threshold,
};
use crate::units::{Unit, format_nanos};

pub struct SweepResults {
    pub(super) manifest: SweepManifest,
    /// For each point, each repeat.
    pub points: Vec<Vec<Outcome>>,
}

fn title(grid: &Grid) -> String {
    let count = |number: usize, thing: &str| {
        format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
    };
    let names: Vec<String> = grid.varying().map(Parameter::title).collect();
    let over = if names.is_empty() {
        String::new()
    } else {
        format!(" over {}", names.join(", "))
    };
    format!(
        "Sweep{over}: {} × {}",
        count(grid.points(), "point"),
        count(grid.repeats, "repeat")
    )
}

fn fixed(grid: &Grid) -> Option<Note> {
    let fixed = grid
        .parameters
        .iter()
        .filter(|parameter| parameter.values.len() == 1);
    let settings: Vec<String> = fixed.map(|parameter| parameter.setting(0)).collect();
    (!settings.is_empty()).then(|| ("With", settings.join(", ")))
}

fn point_table(grid: &Grid, more: &[&str]) -> Table {
    let header: Vec<String> = ["point".to_owned()]
        .into_iter()
        .chain(grid.varying().map(Parameter::title))
        .collect();
    Table {
        word_columns: header.len(),
        ..Table::new(
            header
                .into_iter()
                .chain(more.iter().map(|&name| name.to_owned())),
        )
    }
}

fn point_cells(grid: &Grid, point: usize) -> impl Iterator<Item = String> {
    [point.to_string()].into_iter().chain(
        grid.varying_at(point)
            .map(|(parameter, index)| parameter.label(index)),
    )
}

/// `--dry-run`'s list of the points, with the reason beside any that no device could run.
pub fn dry_run_text(grid: &Grid, requests: &[Request]) -> String {
    let mut table = point_table(grid, &["unsupported"]);
    table.word_columns += 1;
    for (point, request) in requests.iter().enumerate() {
        table.push(point_cells(grid, point).chain([SummaryCsv::cell(request.fit(&[]).err())]));
    }
    let document = Document {
        title: title(grid),
        setting: Vec::from_iter(fixed(grid)),
        blocks: vec![Block::Table(table.without_empty_columns())],
        ..Document::default()
    };
    document.to_text()
}

impl SweepResults {
    pub fn grid(&self) -> &Grid {
        &self.manifest.grid
    }

    /// A flag's value at a point, if it was given.
    pub fn given(&self, point: usize, name: &str) -> Option<&str> {
        let (parameter, index) = self
            .grid()
            .at(point)
            .find(|(parameter, _)| parameter.name == name)?;
        Some(&parameter.values[index])
    }

    pub(super) fn complete(&self) -> impl Iterator<Item = &Summary> {
        self.points.iter().flatten().filter_map(Outcome::complete)
    }

    /// Decided once for all points, or a curve would jump from one kind of latency to another.
    pub(super) fn trusts_one_way(&self) -> bool {
        !self.complete().any(HeadlineLatency::doubts_one_way)
    }

    fn score(&self, thresholds: &[Threshold]) -> Score {
        let mut score = Score::default();
        for (point, repeat) in self.grid().runs() {
            score.add(
                &self.grid().name(point),
                &self.points[point][repeat],
                thresholds,
            );
        }
        score
    }

    /// What went wrong at a point, as in `failed` or `1 failed, 2 missed`. Empty if nothing did.
    fn status(&self, point: usize, thresholds: &[Threshold]) -> String {
        let repeats = &self.points[point];
        let mut counts = Vec::new();
        for &ending in Ending::ALL
            .iter()
            .filter(|&&ending| ending != Ending::Complete)
        {
            let count = repeats.iter().filter(|run| run.ending == ending).count();
            counts.push((ending.name(), count));
        }
        let missed = repeats
            .iter()
            .filter(|run| Judgement::of(run, thresholds) == Some(Judgement::Missed));
        counts.push((Judgement::Missed.name(), missed.count()));
        let named = counts.into_iter().filter_map(|(name, count)| match count {
            0 => None,
            _ if count == repeats.len() => Some(name.to_owned()),
            _ => Some(format!("{count} {name}")),
        });
        named.collect::<Vec<_>>().join(", ")
    }

    fn table(&self, medians: &[Medians], thresholds: &[Threshold]) -> Table {
        let columns = [
            "time",
            "timestamps",
            "status",
            "p50",
            "spread",
            "p99",
            "spread",
            "max",
            "clock",
            "messages",
            "spread",
            "payload",
            "lost",
            "worst cause",
        ];
        let mut table = point_table(self.grid(), &columns);
        table.word_columns += 3;
        let is_one_time = common(medians, |at| &at.time).is_some();
        let is_one_source = common(medians, |at| &at.timestamps).is_some();
        for (point, at) in medians.iter().enumerate() {
            let median = |unit: Unit, spread: Option<Spread>| {
                SummaryCsv::cell(spread.map(|spread| unit.format(spread.median)))
            };
            let spread = |spread: Option<Spread>| {
                SummaryCsv::cell(spread.map(|spread| spread.percent_text()))
            };
            table.push(
                point_cells(self.grid(), point).chain([
                    if is_one_time {
                        String::new()
                    } else {
                        at.time.clone()
                    },
                    if is_one_source {
                        String::new()
                    } else {
                        at.timestamps.clone()
                    },
                    self.status(point, thresholds),
                    median(Unit::Nanoseconds, at.p50),
                    spread(at.p50),
                    median(Unit::Nanoseconds, at.p99),
                    spread(at.p99),
                    SummaryCsv::cell(at.max.map(|max| format_nanos(max.max))),
                    SummaryCsv::cell(
                        at.clock_bound_ns
                            .map(|bound| format!("±{}", format_nanos(bound as f64))),
                    ),
                    median(Unit::MessagesPerSecond, at.messages_per_second),
                    spread(at.messages_per_second),
                    median(Unit::BitsPerSecond, at.bits_per_second),
                    SummaryCsv::cell(at.lost.map(|lost| Unit::Count.format(lost.max))),
                    SummaryCsv::cell(at.worst_incident.map(|it| it.cause.with_side(it.side))),
                ]),
            );
        }
        table.without_empty_columns()
    }

    fn notes(&self, medians: &[Medians]) -> Vec<Note> {
        let mut notes = Vec::new();
        if let Some(info) = self.complete().find_map(|summary| summary.info.as_ref()) {
            let ends = [("Client", Side::Client), ("Server", Side::Server)];
            let ends = ends
                .into_iter()
                .filter_map(|(label, side)| Some((label, info.end(side)?)));
            notes.extend(ends.map(|(label, end)| {
                (
                    label,
                    format!(
                        "{}, {} ({}, MTU {})",
                        end.host, end.device, end.link, end.mtu
                    ),
                )
            }));
        }
        notes.extend(fixed(self.grid()));
        if let Some(first) = self.complete().next() {
            notes.push(("First run", run::title(first)));
            let is_loaded = self
                .complete()
                .filter_map(Summary::plan)
                .any(run::is_under_load);
            let remarks = [
                Some("from client to server".to_owned()),
                common(medians, |at| &at.time).map(|time| format!("times are {time}")),
                common(medians, |at| &at.timestamps).map(|source| format!("{source} timestamps")),
                is_loaded.then(|| "with a depth above 1, latency is under load".to_owned()),
                (self.grid().repeats > 1).then(|| {
                    "medians of the repeats and their range, but the worst max".to_owned()
                }),
            ];
            notes.push((
                "Figures",
                remarks.into_iter().flatten().collect::<Vec<_>>().join("; "),
            ));
        }
        notes
    }

    fn reasons(&self) -> impl Iterator<Item = String> {
        self.points.iter().enumerate().flat_map(|(point, repeats)| {
            let mut reasons: Vec<String> = repeats
                .iter()
                .filter(|run| run.reason.is_some())
                .map(Outcome::explanation)
                .collect();
            reasons.dedup();
            reasons
                .into_iter()
                .map(move |reason| format!("point {point}, {reason}"))
        })
    }

    fn document(&self, thresholds: &[Threshold], score: &Score) -> Document {
        let trust_one_way = self.trusts_one_way();
        let medians: Vec<Medians> = self
            .points
            .iter()
            .map(|repeats| Medians::of(repeats, trust_one_way))
            .collect();
        let mut warnings = WarningSummary::default();
        for summary in self.complete() {
            warnings.add(summary);
        }
        let mut setting = self.notes(&medians);
        setting.extend(warnings.counters());
        let mut blocks = charts::blocks(self.grid(), &medians);
        blocks.extend([
            Block::Heading("Every point"),
            Block::Table(self.table(&medians, thresholds)),
            Block::Notes(listed("Reasons", self.reasons())),
        ]);
        Document {
            title: title(self.grid()),
            error: score.verdict().err().map(|error| error.to_string()),
            setting,
            warnings: warnings.warnings(),
            blocks,
            ..Document::default()
        }
    }

    /// Saves the CSV and the page where asked, prints the table, and returns how the runs fared.
    pub fn present(&self, paths: &ExportPaths, thresholds: &[Threshold]) -> Result<Score> {
        if let Some(path) = paths.get(&csv::FORMAT) {
            summary_csv::save(self, thresholds, path)?;
        }
        let score = self.score(thresholds);
        publish(&self.document(thresholds, &score), paths)?;
        Ok(score)
    }
}
