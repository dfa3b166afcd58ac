//! A CSV with a row for each run, whose cells can hold text from users or the peer.

use std::path::Path;

use super::{OutputFile, plain};
use crate::error::Result;
use crate::stats::KeyFigures;

pub struct SummaryCsv {
    file: OutputFile,
    pending: csv::Writer<Vec<u8>>,
}

/// A spreadsheet would run a cell that starts like a formula.
fn inert(cell: &str) -> String {
    let is_formula =
        cell.trim_start().starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err();
    if is_formula {
        format!("'{}", plain(cell))
    } else {
        plain(cell)
    }
}

impl SummaryCsv {
    /// The columns of [`SummaryCsv::brief`].
    pub const BRIEF: [&str; 9] = [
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

    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            file: OutputFile::create(path)?,
            pending: csv::Writer::from_writer(Vec::new()),
        })
    }

    /// What was not measured is empty.
    pub fn cell(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }

    pub fn brief(brief: Option<&KeyFigures>) -> [String; 9] {
        let Some(brief) = brief else {
            return Default::default();
        };
        [
            Self::cell(brief.times.map(|times| times.lead.name())),
            crate::stats::sources_name(brief.sources),
            Self::cell(brief.times.map(|times| times.p50)),
            Self::cell(brief.times.map(|times| times.p99)),
            Self::cell(brief.times.map(|times| times.max)),
            Self::cell(brief.times.and_then(|times| times.clock_bound_ns)),
            Self::cell(brief.messages_per_second),
            Self::cell(brief.bits_per_second),
            Self::cell(brief.lost),
        ]
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let cells = cells.into_iter().map(|cell| inert(cell.as_ref()));
        self.pending
            .write_record(cells)
            .expect("every row has the header's columns");
        if self.pending.get_ref().len() < 1 << 16 {
            Ok(())
        } else {
            self.drain()
        }
    }

    fn drain(&mut self) -> Result<()> {
        let full = std::mem::replace(&mut self.pending, csv::Writer::from_writer(Vec::new()));
        self.file
            .append(&full.into_inner().expect("memory takes any write"))
    }

    pub fn commit(mut self) -> Result<()> {
        self.drain()?;
        self.file.commit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_numbers_stay_numbers() {
        let cells = ["=1+1", " @SUM(A1)", "-2+3", "-2.5", "a\nb"].map(inert);
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "'-2+3", "-2.5", "a\\nb"]);
    }
}
