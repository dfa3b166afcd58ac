//! A comparison, as a table and a CSV.

use std::path::Path;

use super::{Block, Document, SummaryCsv, Table, listed};
use crate::error::Result;
use crate::stats::{Aggregate, Change, Comparer, Measure, Quantity, Significance, Total};
use crate::units::format_nanos;

const MAX_ROWS: usize = 5000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// A few rows for each point.
    KeyFigures,
    /// Each stream's throughput, error counts and main latencies.
    Streams,
    All,
}

impl Detail {
    fn shows(self, change: &Change) -> bool {
        let is_nil = change.old.max == 0.0 && change.new.max == 0.0;
        match (self, change.statistic.quantity) {
            (Self::All, _) => true,
            (_, Quantity::Total(_)) if is_nil => false,
            (Self::KeyFigures, _) => change.is_key_figure,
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
    /// Whether any row that is shown has too few repeats for a spread.
    lacks_repeats: bool,
}

impl ChangeReport {
    pub fn open(detail: Detail, csv: Option<&Path>) -> Result<Self> {
        let mut csv = csv.map(SummaryCsv::create).transpose()?;
        let header = "point,statistic,old,old_min,old_max,old_runs,new,new_min,new_max,new_runs,change_percent,\
            clock_bound_ns,verdict";
        if let Some(csv) = &mut csv {
            csv.push(header.split(','))?;
        }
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
            lacks_repeats: false,
        })
    }

    pub fn add(&mut self, point: &str, changes: &[Change]) -> Result<()> {
        let mut label = point;
        for change in changes {
            let percent = Some(change.percent()).filter(|percent| percent.is_finite());
            if let Some(csv) = &mut self.csv {
                let sides = [change.old, change.new]
                    .map(|side| [side.median, side.min, side.max, side.repeats as f64]);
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
            self.lacks_repeats |= change.significance() == Significance::NoRepeats;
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

    /// Commits the CSV, and returns what to show.
    pub fn finish(self, comparer: &Comparer) -> Result<Document> {
        let mut notes = listed("Differs", comparer.differences.iter().cloned());
        notes.extend(listed("Left out", comparer.omissions.iter().cloned()));
        notes.extend(
            comparer
                .refusal()
                .map(|refusal| ("Refused", refusal.message().to_owned())),
        );
        if self.lacks_repeats {
            let hint = "unknown without repeats, so a change may be chance; a sweep with \
                --repeat measures it";
            notes.push(("Spread", hint.to_owned()));
        }
        if self.unshown > 0 {
            notes.push((
                "Not shown",
                format!("{} more rows; --csv has all", self.unshown),
            ));
        }
        if let Some(csv) = self.csv {
            csv.commit()?;
        }
        Ok(Document {
            blocks: vec![Block::Table(self.table.without_empty_columns())],
            findings: notes,
            ..Document::default()
        })
    }
}
