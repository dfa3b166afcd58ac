//! A sweep's results: each point's medians, as a table, a CSV and a page.

use super::store::SweepManifest;
use super::{Grid, Parameter, charts, summary_csv};
use crate::error::Result;
use crate::output::html::Page;
use crate::output::overview::{self, WarningSummary};
use crate::output::{ExportPaths, OutputFile, SummaryCsv, Table};
use crate::plan::{Request, Side};
use crate::stats::{
    Ending, HeadlineLatency, KeyFigures, Outcome, Score, Spread, Summary, Threshold, Times, Unit,
    sources_name,
};
use crate::units::format_nanos;

pub struct SweepResults {
    pub(super) manifest: SweepManifest,
    /// For each point, each repeat.
    pub points: Vec<Vec<Outcome>>,
}

/// One point, over its complete repeats.
pub(super) struct Medians {
    /// Which time `p50`, `p99` and `max` are of.
    pub time: String,
    pub timestamps: String,
    pub p50: Option<Spread>,
    pub p99: Option<Spread>,
    pub max: Option<Spread>,
    pub clock_bound_ns: Option<i64>,
    pub messages_per_second: Option<Spread>,
    pub bits_per_second: Option<Spread>,
    pub lost: Option<Spread>,
}

impl Medians {
    fn of(repeats: &[Outcome], trust_one_way: bool) -> Self {
        let briefs: Vec<KeyFigures> = repeats
            .iter()
            .filter_map(|run| Some(KeyFigures::of(run.complete()?, trust_one_way)))
            .collect();
        let kind = |brief: &KeyFigures| (brief.sources, brief.times.map(|times| times.lead));
        // Times of different events have no median.
        let is_alike = briefs.iter().all(|brief| kind(brief) == kind(&briefs[0]));
        let times = || briefs.iter().map(|brief| brief.times.filter(|_| is_alike));
        let time = |of: fn(Times) -> f64| Spread::of(times().map(|times| times.map(of)));
        let total = |of: fn(&KeyFigures) -> Option<f64>| Spread::of(briefs.iter().map(of));
        Self {
            time: SummaryCsv::cell(times().flatten().next().map(|times| times.lead.name())),
            timestamps: SummaryCsv::cell(briefs.first().map(|first| {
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
            messages_per_second: total(|brief| brief.messages_per_second),
            bits_per_second: total(|brief| brief.bits_per_second),
            lost: total(|brief| brief.lost).filter(|lost| lost.most > 0.0),
        }
    }
}

/// What all points that have one agree on, if they do.
pub(super) fn common(medians: &[Medians], of: fn(&Medians) -> &str) -> Option<&str> {
    let mut all = medians.iter().map(of).filter(|text| !text.is_empty());
    all.next().filter(|&first| all.all(|other| other == first))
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

fn fixed(grid: &Grid) -> Option<(&'static str, String)> {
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

/// The points, and those that no device could run.
pub fn dry_run_text(grid: &Grid, requests: &[Request]) -> String {
    let mut table = point_table(grid, &["unsupported"]);
    table.word_columns += 1;
    for (point, request) in requests.iter().enumerate() {
        table.push(point_cells(grid, point).chain([SummaryCsv::cell(request.fit(&[]).err())]));
    }
    let heading = overview::heading_text(&title(grid), fixed(grid).as_slice());
    format!("{heading}\n{}", table.without_empty_columns().to_text())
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

    /// One choice for all points, or a curve would jump from one kind of time to another.
    pub(super) fn trusts_one_way(&self) -> bool {
        !self.complete().any(HeadlineLatency::doubts_one_way)
    }

    pub fn score(&self, thresholds: &[Threshold]) -> Score {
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

    fn status(&self, point: usize, thresholds: &[Threshold]) -> String {
        let repeats = &self.points[point];
        let verdicts: Vec<&str> = repeats
            .iter()
            .map(|run| Score::default().add("", run, thresholds))
            .collect();
        let endings = Ending::ALL.iter().map(|&ending| {
            (
                ending.name(),
                repeats.iter().filter(|run| run.ending == ending).count(),
            )
        });
        let missed = (
            "missed",
            verdicts
                .iter()
                .filter(|&&verdict| verdict == "missed")
                .count(),
        );
        let counts = endings
            .chain([missed])
            .filter(|&(name, count)| count > 0 && name != Ending::Complete.name());
        let named = counts.map(|(name, count)| {
            if count == repeats.len() {
                name.to_owned()
            } else {
                format!("{count} {name}")
            }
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
        ];
        let mut table = point_table(self.grid(), &columns);
        table.word_columns += 3;
        let (is_one_time, is_one_source) = (
            common(medians, |at| &at.time).is_some(),
            common(medians, |at| &at.timestamps).is_some(),
        );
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
                    SummaryCsv::cell(at.max.map(|max| format_nanos(max.most))),
                    SummaryCsv::cell(
                        at.clock_bound_ns
                            .map(|bound| format!("±{}", format_nanos(bound as f64))),
                    ),
                    median(Unit::MessagesPerSecond, at.messages_per_second),
                    spread(at.messages_per_second),
                    median(Unit::BitsPerSecond, at.bits_per_second),
                    SummaryCsv::cell(at.lost.map(|lost| Unit::Count.format(lost.most))),
                ]),
            );
        }
        table.without_empty_columns()
    }

    fn notes(&self, medians: &[Medians]) -> Vec<(&'static str, String)> {
        let mut notes = Vec::new();
        if let Some(facts) = self.complete().find_map(|summary| summary.facts.as_ref()) {
            let ends = [("Client", Side::Client), ("Server", Side::Server)];
            let ends = ends
                .into_iter()
                .filter_map(|(label, side)| Some((label, facts.end(side)?)));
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
            notes.push(("First run", overview::workload_title(first)));
            let is_loaded = self
                .complete()
                .filter_map(Summary::plan)
                .any(overview::is_under_load);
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

    /// Saves the CSV and the page where asked, and prints the table.
    pub fn present(&self, paths: &ExportPaths, thresholds: &[Threshold]) -> Result<()> {
        let trust_one_way = self.trusts_one_way();
        let medians: Vec<Medians> = self
            .points
            .iter()
            .map(|repeats| Medians::of(repeats, trust_one_way))
            .collect();
        let mut concerns = WarningSummary::default();
        self.complete().for_each(|summary| concerns.add(summary));
        let (title, table, mut notes) = (
            title(self.grid()),
            self.table(&medians, thresholds),
            self.notes(&medians),
        );
        notes.extend(concerns.counters());
        let reasons = overview::listed("Reasons", self.reasons());

        paths
            .csv
            .as_ref()
            .map_or(Ok(()), |path| summary_csv::save(self, thresholds, path))?;
        if let Some(path) = &paths.html {
            let mut page = Page::new(&title);
            self.score(thresholds)
                .verdict()
                .err()
                .inspect(|error| page.alert(error.message()));
            page.notes(&notes);
            concerns.show_on(&mut page);
            charts::draw(&mut page, self.grid(), &medians);
            page.heading("Every point");
            page.table(&table);
            page.notes(&reasons);
            OutputFile::save(path, page.finish().as_bytes())?;
        }
        let sections = [
            overview::heading_text(&title, &notes),
            table.to_text(),
            overview::notes_text(&reasons),
        ];
        overview::show(paths, &sections)?;
        concerns.print();
        Ok(())
    }
}
