//! One record of a saved trace as text cells. Both formats are read into this, so that their rows
//! pass the same checks.

use std::fmt;

use super::batch::RecordBatch;
use crate::error::{Error, Result};
use crate::trace::parallel::Feed;

/// What a format's records are counted in, for messages.
#[derive(Clone, Copy, Debug)]
pub(super) enum RecordNumbering {
    Lines,
    Rows,
}

impl fmt::Display for RecordNumbering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lines => "line",
            Self::Rows => "row",
        })
    }
}

/// What all of a file's records have in common.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    /// The file's delimiter, which tells whether a comma can be a decimal mark.
    pub delimiter: u8,
    pub numbering: RecordNumbering,
}

#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub bytes: &'a [u8],
    /// Where each cell ends in `bytes`.
    pub ends: &'a [usize],
    /// Whether `bytes` still has a delimiter between each two cells.
    pub has_delimiters: bool,
    pub dialect: Dialect,
    /// The line on which the record starts, or its row, counted from 1. A header without a line
    /// has 0.
    pub number: u64,
    /// False if the file ended within this record's line.
    pub is_terminated: bool,
}

impl<'a> Record<'a> {
    #[inline(always)]
    pub fn cells(self) -> impl ExactSizeIterator<Item = &'a [u8]> {
        (0..self.ends.len()).map(move |index| self.cell(index))
    }

    /// Empty if the record has too few cells.
    #[inline(always)]
    pub fn cell(self, index: usize) -> &'a [u8] {
        let Some(&end) = self.ends.get(index) else {
            return &[];
        };
        let after = |before: usize| self.ends[before] + usize::from(self.has_delimiters);
        &self.bytes[index.checked_sub(1).map_or(0, after)..end]
    }

    #[inline]
    pub fn is_blank(self) -> bool {
        self.cells().all(|cell| cell.trim_ascii().is_empty())
    }

    /// `line 7`.
    pub fn place(&self) -> String {
        format!("{} {}", self.dialect.numbering, self.number)
    }

    pub fn locate(&self, error: Error) -> Error {
        match self.number {
            0 => error,
            _ => error.within(self.place()),
        }
    }
}

/// Reads a file's records in turn.
pub(super) trait Records {
    /// The last record that was split, which at first is the header.
    fn record(&self) -> Record<'_>;

    /// Adds the next records, or none if they are blank. Returns false at the end of the file.
    fn read_into(&mut self, batch: &mut RecordBatch) -> Result<bool>;
}

/// How much a pass read, which shows whether the file has changed since another.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct AmountRead {
    batches: u64,
    bytes: u64,
}

/// Feeds all the records after the header, or those before an error.
pub(super) fn read_batches(
    records: &mut dyn Records,
    feed: &mut Feed<'_, RecordBatch>,
) -> Result<AmountRead> {
    let mut batch = RecordBatch::default();
    let mut amount = AmountRead::default();
    loop {
        let has_more = records.read_into(&mut batch);
        if batch.is_full() || !matches!(has_more, Ok(true)) {
            amount.batches += 1;
            amount.bytes += batch.size() as u64;
            feed(&mut batch)?;
            batch.clear();
        }
        if !has_more? {
            return Ok(amount);
        }
    }
}
