//! The records of one part of a saved trace, on their way from the thread that reads the file to
//! the one that makes their rows.

use std::ops::Range;

use super::record::{Dialect, Record};
use crate::error::Result;
use crate::trace::parts::PART_ROWS;

/// A batch is full with this much text, which one block of a CSV exceeds.
const FULL_BYTES: usize = 48 << 10;

enum BatchEntry {
    Record {
        bytes: Range<usize>,
        ends: Range<usize>,
        number: u64,
        is_terminated: bool,
    },
    /// Whole lines without a quote, which are not split yet.
    PlainLines {
        bytes: Range<usize>,
        first_number: u64,
        /// The line end that the numbers count.
        newline: u8,
    },
}

#[derive(Default)]
pub(in crate::trace) struct RecordBatch {
    entries: Vec<BatchEntry>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

fn append<T: Copy>(to: &mut Vec<T>, items: &[T]) -> Range<usize> {
    to.extend_from_slice(items);
    to.len() - items.len()..to.len()
}

/// Finds where each of a line's cells ends, eight bytes at a time.
#[inline(always)]
fn find_cell_ends(line: &[u8], delimiter: u8, ends: &mut Vec<usize>) {
    const LOW_BITS: u64 = u64::from_ne_bytes([0x7f; 8]);
    ends.clear();
    let (words, rest) = line.as_chunks();
    for (index, &word) in words.iter().enumerate() {
        let difference = u64::from_le_bytes(word) ^ u64::from_ne_bytes([delimiter; 8]);
        // The top bit of each byte that is zero in `difference`.
        let mut found = !(((difference & LOW_BITS) + LOW_BITS) | difference | LOW_BITS);
        while found != 0 {
            ends.push(8 * index + found.trailing_zeros() as usize / 8);
            found &= found - 1;
        }
    }
    for (at, &byte) in (8 * words.len()..).zip(rest) {
        if byte == delimiter {
            ends.push(at);
        }
    }
    ends.push(line.len());
}

impl RecordBatch {
    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.bytes.clear();
        self.ends.clear();
    }

    pub(super) fn is_full(&self) -> bool {
        self.size() >= FULL_BYTES || self.entries.len() >= PART_ROWS
    }

    /// Counts a byte for each cell's delimiter.
    pub(super) fn size(&self) -> usize {
        self.bytes.len() + self.ends.len()
    }

    /// For a record whose cells follow each other without delimiters.
    pub(super) fn push(&mut self, record: Record<'_>) {
        let length = record.ends.last().map_or(0, |&end| end);
        self.entries.push(BatchEntry::Record {
            bytes: append(&mut self.bytes, &record.bytes[..length]),
            ends: append(&mut self.ends, record.ends),
            number: record.number,
            is_terminated: record.is_terminated,
        });
    }

    /// For a record that has been checked, so that no message will need its number.
    pub(super) fn push_cells<'a>(&mut self, cells: impl Iterator<Item = &'a [u8]>) {
        let (start, first_end) = (self.bytes.len(), self.ends.len());
        for cell in cells {
            self.bytes.extend_from_slice(cell);
            self.ends.push(self.bytes.len() - start);
        }
        self.entries.push(BatchEntry::Record {
            bytes: start..self.bytes.len(),
            ends: first_end..self.ends.len(),
            number: 0,
            is_terminated: true,
        });
    }

    pub(super) fn push_plain_lines(&mut self, text: &[u8], first_number: u64, newline: u8) {
        self.entries.push(BatchEntry::PlainLines {
            bytes: append(&mut self.bytes, text),
            first_number,
            newline,
        });
    }

    /// Skips blank lines.
    pub(super) fn for_each(
        &self,
        dialect: Dialect,
        mut visit: impl FnMut(Record<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut line_ends = Vec::new();
        for entry in &self.entries {
            match entry {
                BatchEntry::Record {
                    bytes,
                    ends,
                    number,
                    is_terminated,
                } => visit(Record {
                    bytes: &self.bytes[bytes.clone()],
                    ends: &self.ends[ends.clone()],
                    has_delimiters: false,
                    dialect,
                    number: *number,
                    is_terminated: *is_terminated,
                })?,
                BatchEntry::PlainLines {
                    bytes,
                    first_number,
                    newline,
                } => {
                    let text = &self.bytes[bytes.clone()];
                    let (mut start, mut number) = (0, *first_number);
                    for end in memchr::memchr2_iter(b'\n', b'\r', text) {
                        let line = &text[start..end];
                        find_cell_ends(line, dialect.delimiter, &mut line_ends);
                        let record = Record {
                            bytes: line,
                            ends: &line_ends,
                            has_delimiters: true,
                            dialect,
                            number,
                            is_terminated: true,
                        };
                        if !record.is_blank() {
                            visit(record)?;
                        }
                        start = end + 1;
                        number += u64::from(text[end] == *newline);
                    }
                }
            }
        }
        Ok(())
    }
}
