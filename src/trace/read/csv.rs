//! Splits text into records and cells. `csv_core` is used directly so that an unclosed quote cannot
//! fill memory, and so that line numbers are right whatever ends the lines. Lines without a quote
//! need no parser, and are passed on whole for other threads to split.

use std::io::{BufRead, BufReader, Cursor, Read};

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::batch::RecordBatch;
use super::input::read_error;
use super::layout::column_named;
use super::record::{Dialect, Record, RecordNumbering, Records};
use crate::error::{Error, Result};

const MAX_HEADER_OFFSET: u64 = 1 << 16;
const MAX_RECORD_BYTES: usize = 1 << 16;
const MAX_CELLS: usize = 1 << 14;
/// A line that is shorter than two of these cannot reach the limits above.
const PLAIN_WINDOW_BYTES: usize = MAX_CELLS / 4;
const DELIMITERS: [u8; 4] = *b",;\t|";

pub(super) struct CsvRecords<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    parser: csv_core::Reader,
    newline: u8,
    newlines_read: u64,
    dialect: Dialect,
    /// The last [`Record`] that the parser read. Only the first `cell_count` ends belong to it.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    cell_count: usize,
    number: u64,
    is_terminated: bool,
}

fn count(bytes: &[u8], wanted: u8) -> u64 {
    memchr::memchr_iter(wanted, bytes).count() as u64
}

/// The whole lines at the start of `text`, up to the first that has a quote or may be too long.
fn plain_lines(text: &[u8]) -> &[u8] {
    let unquoted = &text[..memchr::memchr(b'"', text).unwrap_or(text.len())];
    let has_line_end = |window: &&[u8]| memchr::memchr2(b'\n', b'\r', window).is_some();
    let windows = unquoted.chunks(PLAIN_WINDOW_BYTES).take_while(has_line_end);
    let short = &text[..windows.map(<[u8]>::len).sum()];
    &text[..memchr::memrchr2(b'\n', b'\r', short).map_or(0, |last| last + 1)]
}

/// The offset and delimiter of the first line that names three of a trace's columns.
fn find_header(head: &[u8]) -> Option<(usize, u8)> {
    let mut offset = 0;
    for line in head.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
        let known = |delimiter: &u8| {
            line.split(|byte| byte == delimiter)
                .filter_map(column_named)
                .count()
        };
        if let Some(delimiter) = DELIMITERS
            .into_iter()
            .find(|delimiter| known(delimiter) >= 3)
        {
            return Some((offset, delimiter));
        }
        offset += line.len();
    }
    None
}

impl<'a> CsvRecords<'a> {
    /// Skips any title and blank lines. The first record is the header.
    pub fn at_header(mut text: Box<dyn Read + 'a>) -> Result<Self> {
        let mut head = Vec::new();
        text.by_ref()
            .take(MAX_HEADER_OFFSET)
            .read_to_end(&mut head)
            .map_err(read_error)?;
        let (offset, delimiter) = find_header(&head).ok_or_else(|| {
            let problem = if head.trim_ascii().is_empty() {
                "it is empty"
            } else {
                "it has no trace's header row"
            };
            Error::failed(problem).help(
                "a trace is a Parquet file, or a CSV that starts with side,connection,direction,seq,bytes,status",
            )
        })?;
        let newline = if head.contains(&b'\n') { b'\n' } else { b'\r' };
        let mut records = Self {
            newlines_read: count(&head[..offset], newline),
            text: BufReader::with_capacity(
                1 << 16,
                Box::new(Cursor::new(head.split_off(offset)).chain(text)),
            ),
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            newline,
            dialect: Dialect {
                delimiter,
                numbering: RecordNumbering::Lines,
            },
            bytes: vec![0; MAX_RECORD_BYTES],
            ends: vec![0; MAX_CELLS],
            cell_count: 0,
            number: 0,
            is_terminated: true,
        };
        while records.read_record()? && records.record().is_blank() {}
        Ok(records)
    }

    fn read_record(&mut self) -> Result<bool> {
        let mut length = 0;
        let mut has_begun = false;
        self.cell_count = 0;
        loop {
            let input = self.text.fill_buf().map_err(read_error)?;
            let (result, read, written, ended) = self.parser.read_record(
                input,
                &mut self.bytes[length..],
                &mut self.ends[self.cell_count..],
            );
            let start = input[..read]
                .iter()
                .position(|byte| !matches!(byte, b'\r' | b'\n'));
            if let Some(start) = start.filter(|_| !has_begun) {
                self.number = 1 + self.newlines_read + count(&input[..start], self.newline);
                has_begun = true;
            }
            self.newlines_read += count(&input[..read], self.newline);
            self.is_terminated = !input.is_empty();
            self.text.consume(read);
            length += written;
            self.cell_count += ended;
            let is_endless = match result {
                ReadRecordResult::InputEmpty => continue,
                ReadRecordResult::End => return Ok(false),
                // A quote that never closes takes the rest of the file for one cell.
                ReadRecordResult::Record => {
                    !self.is_terminated && self.newlines_read >= self.number && self.ends_in_quote()
                }
                ReadRecordResult::OutputFull | ReadRecordResult::OutputEndsFull => true,
            };
            if is_endless {
                return Err(self.record().locate(
                    Error::failed("the row does not end")
                        .help("look for a quote that is not closed"),
                ));
            }
            return Ok(true);
        }
    }

    fn ends_in_quote(&self) -> bool {
        self.record()
            .cells()
            .last()
            .is_some_and(|cell| cell.contains(&self.newline))
    }
}

impl Records for CsvRecords<'_> {
    fn record(&self) -> Record<'_> {
        Record {
            bytes: &self.bytes,
            ends: &self.ends[..self.cell_count],
            has_delimiters: false,
            dialect: self.dialect,
            number: self.number,
            is_terminated: self.is_terminated,
        }
    }

    fn read_into(&mut self, batch: &mut RecordBatch) -> Result<bool> {
        let lines = plain_lines(self.text.fill_buf().map_err(read_error)?);
        if !lines.is_empty() {
            batch.push_plain_lines(lines, 1 + self.newlines_read, self.newline);
            self.newlines_read += count(lines, self.newline);
            let length = lines.len();
            self.text.consume(length);
        } else if !self.read_record()? {
            return Ok(false);
        } else if !self.record().is_blank() {
            batch.push(self.record());
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::trace::read::record::read_batches;

    type Split = (Vec<(u64, bool, Vec<Vec<u8>>)>, Option<Error>);

    /// Each record's line and cells, and the error that ended them.
    fn split(text: &[u8], uses_only_the_parser: bool) -> Split {
        let mut records = CsvRecords::at_header(Box::new(text)).unwrap();
        let dialect = records.dialect;
        let mut found = Vec::new();
        let mut keep = |record: Record<'_>| {
            let cells = record.cells().map(<[u8]>::to_vec).collect();
            found.push((record.number, record.is_terminated, cells));
            Ok(())
        };
        let mut read = || {
            if !uses_only_the_parser {
                return read_batches(&mut records, &mut |batch| {
                    batch.for_each(dialect, &mut keep)
                })
                .map(drop);
            }
            while records.read_record()? {
                if !records.record().is_blank() {
                    keep(records.record())?;
                }
            }
            Ok(())
        };
        let error = read().err();
        (found, error)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(400))]

        #[test]
        fn plain_lines_are_split_as_the_parser_splits_them(
            pieces in prop::collection::vec((0..12usize, 0..200u32), 0..150),
            header_end in prop::sample::select(&["\n", "\r", "\r\n"][..]),
        ) {
            let mut text = format!("title{header_end}side,seq,status{header_end}").into_bytes();
            for (piece, rarity) in pieces {
                let piece: &[u8] = [
                    &b","[..], b",", b"\n", b"\r", b"\r\n", b" ", b"7", b"1234567,", b"\xac-",
                    b"a,b\n", b"\"x,\n\"", if rarity < 30 { b"\"" } else { b";" },
                ][piece];
                // Long runs cross the reader's blocks, and reach the limits on a record.
                text.extend(piece.repeat(if rarity < 2 { 9000 << rarity } else { 1 }));
            }
            prop_assert!(split(&text, false) == split(&text, true));
        }
    }
}
