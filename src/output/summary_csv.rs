//! A CSV with a row for each run, whose cells can hold text from users or the peer.

use std::path::Path;

use super::{OutputFile, plain};
use crate::error::Result;
use crate::stats::KeyFigures;

pub struct SummaryCsv {
    file: OutputFile,
    pending: csv::Writer<Vec<u8>>,
}

/// Puts a quote before text that a spreadsheet would run as a formula.
fn escape_formula(cell: &str) -> String {
    let is_formula =
        cell.trim_start().starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err();
    if is_formula {
        format!("'{}", plain(cell))
    } else {
        plain(cell)
    }
}

impl SummaryCsv {
    /// The columns of [`SummaryCsv::key_figure_cells`].
    pub const KEY_FIGURE_COLUMNS: [&str; 9] = [
        "time",
        "timestamp_source",
        "p50_ns",
        "p99_ns",
        "max_ns",
        "clock_bound_ns",
        "messages_per_second",
        "bits_per_second",
        "lost",
    ];

    /// The columns of [`SummaryCsv::incident_cells`].
    pub const INCIDENT_COLUMNS: [&str; 3] = ["worst_cause", "worst_side", "worst_incident_ns"];

    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            file: OutputFile::create(path)?,
            pending: csv::Writer::from_writer(Vec::new()),
        })
    }

    /// A value as a cell, which is empty if it was not measured.
    pub fn cell(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }

    pub fn key_figure_cells(figures: Option<&KeyFigures>) -> [String; 9] {
        let Some(figures) = figures else {
            return Default::default();
        };
        [
            Self::cell(figures.times.map(|times| times.latency.name())),
            crate::stats::sources_name(figures.sources),
            Self::cell(figures.times.map(|times| times.p50)),
            Self::cell(figures.times.map(|times| times.p99)),
            Self::cell(figures.times.map(|times| times.max)),
            Self::cell(figures.times.and_then(|times| times.clock_bound_ns)),
            Self::cell(figures.messages_per_second),
            Self::cell(figures.bits_per_second),
            Self::cell(figures.lost),
        ]
    }

    pub fn incident_cells(figures: Option<&KeyFigures>) -> [String; 3] {
        let Some(figures) = figures.filter(|figures| figures.has_incident_list) else {
            return Default::default();
        };
        let worst = figures.worst_incident;
        [
            worst.map_or("none", |worst| worst.cause.name()).to_owned(),
            Self::cell(worst.and_then(|worst| worst.side)),
            Self::cell(worst.and_then(|worst| worst.worst_ns)),
        ]
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let cells = cells.into_iter().map(|cell| escape_formula(cell.as_ref()));
        self.pending
            .write_record(cells)
            .expect("every row has the header's columns");
        if self.pending.get_ref().len() < 1 << 16 {
            Ok(())
        } else {
            self.flush()
        }
    }

    fn flush(&mut self) -> Result<()> {
        let full = std::mem::replace(&mut self.pending, csv::Writer::from_writer(Vec::new()));
        self.file
            .append(&full.into_inner().expect("memory takes any write"))
    }

    pub fn commit(mut self) -> Result<()> {
        self.flush()?;
        self.file.commit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_numbers_stay_numbers() {
        let cells = ["=1+1", " @SUM(A1)", "-2+3", "-2.5", "a\nb"].map(escape_formula);
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "'-2+3", "-2.5", "a\\nb"]);
    }
}
