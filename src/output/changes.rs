//! A comparison, as a table and a CSV.

use super::overview::{listed, notes_text, show};
use super::{ExportPaths, SummaryCsv, Table};
use crate::error::Result;
use crate::stats::{Aggregate, Change, Comparer, Measure, Quantity, Significance, Total};
use crate::units::format_nanos;

const MAX_ROWS: usize = 5000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// A few rows for each point.
    Leading,
    /// Each stream's throughput, mishaps and main times.
    Streams,
    All,
}

impl Detail {
    fn shows(self, change: &Change) -> bool {
        let is_nil = change.old.most == 0.0 && change.new.most == 0.0;
        match (self, change.statistic.quantity) {
            (Self::All, _) => true,
            (_, Quantity::Total(_)) if is_nil => false,
            (Self::Leading, _) => change.is_leading,
            (_, Quantity::Total(total)) => total != Total::Bytes,
            (_, Quantity::Time(measure, aggregate)) => {
                matches!(
                    measure,
                    Some(Measure::Latency | Measure::Rtt | Measure::ScheduledLatency)
                ) && !matches!(aggregate, Aggregate::Stddev | Aggregate::P9999)
            }
        }
    }
}

pub struct ChangeReport {
    detail: Detail,
    table: Table,
    unshown: u64,
    csv: Option<SummaryCsv>,
    paths: ExportPaths,
}

impl ChangeReport {
    pub fn open(detail: Detail, paths: ExportPaths) -> Result<Self> {
        let mut csv = paths.csv.as_deref().map(SummaryCsv::create).transpose()?;
        let header = "point,statistic,old,old_min,old_max,old_runs,new,new_min,new_max,new_runs,change_percent,\
                      clock_bound_ns,verdict";
        csv.as_mut()
            .map_or(Ok(()), |csv| csv.push(header.split(',')))?;
        let header = [
            "Point",
            "Statistic",
            "old",
            "spread",
            "new",
            "spread",
            "change",
            "clock",
            "verdict",
        ];
        let table = Table {
            word_columns: 2,
            ..Table::new(header)
        };
        Ok(Self {
            detail,
            table,
            unshown: 0,
            csv,
            paths,
        })
    }

    pub fn add(&mut self, point: &str, changes: &[Change]) -> Result<()> {
        let mut label = point;
        for change in changes {
            let percent = Some(change.percent()).filter(|percent| percent.is_finite());
            if let Some(csv) = &mut self.csv {
                let sides = [change.old, change.new]
                    .map(|side| [side.median, side.least, side.most, side.repeats as f64]);
                let figures = sides
                    .into_iter()
                    .flatten()
                    .map(Some)
                    .chain([percent, change.clock_bound_ns()]);
                let names = [point.to_owned(), change.statistic.to_string()];
                csv.push(
                    names
                        .into_iter()
                        .chain(figures.map(SummaryCsv::cell))
                        .chain([change.significance().to_string()]),
                )?;
            }
            if !self.detail.shows(change) {
                continue;
            }
            if self.table.rows.len() == MAX_ROWS {
                self.unshown += 1;
                continue;
            }
            let unit = change.statistic.unit();
            let bound = change.clock_bound_ns().filter(|&bound| bound > 0.0);
            self.table.push([
                std::mem::take(&mut label).to_owned(),
                change.statistic.to_string(),
                unit.format(change.old.median),
                change.old.percent_text(),
                unit.format(change.new.median),
                change.new.percent_text(),
                percent.map_or_else(|| "from 0".to_owned(), |percent| format!("{percent:+.1}%")),
                SummaryCsv::cell(bound.map(|bound| format!("±{}", format_nanos(bound)))),
                change.significance().to_string(),
            ]);
        }
        Ok(())
    }

    pub fn finish(self, comparer: &Comparer) -> Result<()> {
        let mut notes = listed("Differs", comparer.differences.iter().cloned());
        notes.extend(listed("Left out", comparer.omissions.iter().cloned()));
        notes.extend(
            comparer
                .refusal()
                .map(|refusal| ("Refused", refusal.message().to_owned())),
        );
        if self.table.rows.iter().any(|row| {
            row.last()
                .is_some_and(|last| last == Significance::NoRepeats.name())
        }) {
            let hint = "unknown without repeats, so a change may be chance; a sweep with --repeat measures it";
            notes.push(("Spread", hint.to_owned()));
        }
        notes.extend((self.unshown > 0).then(|| {
            (
                "Not shown",
                format!("{} more rows; --csv has all", self.unshown),
            )
        }));
        let table = if self.table.rows.is_empty() {
            String::new()
        } else {
            self.table.without_empty_columns().to_text()
        };
        self.csv.map_or(Ok(()), SummaryCsv::commit)?;
        show(&self.paths, &[table, notes_text(&notes)])
    }
}
