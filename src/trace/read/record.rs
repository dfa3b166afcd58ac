//! One record of a saved trace as text cells. Both formats are read into this, so that their rows
//! pass the same checks.

use std::fmt;

use crate::error::{Error, Result};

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

pub(super) struct Record {
    pub bytes: Vec<u8>,
    /// Where each cell ends in `bytes`. Only the first `cell_count` belong to this record.
    pub ends: Vec<usize>,
    pub cell_count: usize,
    /// The file's delimiter, which tells whether a comma can be a decimal mark.
    pub delimiter: u8,
    pub numbering: RecordNumbering,
    /// The line on which the record starts, or its row, counted from 1. A header without a line
    /// has 0.
    pub number: u64,
    /// False if the file ended within this record's line.
    pub is_terminated: bool,
}

impl Record {
    pub fn cells(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut start = 0;
        self.ends[..self.cell_count]
            .iter()
            .map(move |&end| &self.bytes[std::mem::replace(&mut start, end)..end])
    }

    /// `line 7`.
    pub fn place(&self) -> String {
        format!("{} {}", self.numbering, self.number)
    }

    pub fn locate(&self, error: Error) -> Error {
        match self.number {
            0 => error,
            _ => error.within(self.place()),
        }
    }
}

/// Reads a file's records in turn. It starts at the header.
pub(super) trait Records {
    fn record(&self) -> &Record;

    /// Moves to the next record. Returns false at the end of the file.
    fn advance(&mut self) -> Result<bool>;
}
