//! Splits text into records and cells. `csv_core` is used directly so that an unclosed quote cannot
//! fill memory, and so that line numbers are right whatever ends the lines.

use std::io::{BufRead, BufReader, Cursor, Read};

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::input::read_error;
use super::layout::column_named;
use super::record::{Record, RecordNumbering, Records};
use crate::error::{Error, Result};

const MAX_HEADER_OFFSET: u64 = 1 << 16;
const MAX_RECORD_BYTES: usize = 1 << 16;
const MAX_CELLS: usize = 1 << 14;
const DELIMITERS: [u8; 4] = *b",;\t|";

pub(super) struct CsvRecords<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    parser: csv_core::Reader,
    newline: u8,
    newlines_read: u64,
    record: Record,
}

fn count(bytes: &[u8], wanted: u8) -> u64 {
    bytes.iter().filter(|&&byte| byte == wanted).count() as u64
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
            record: Record {
                bytes: vec![0; MAX_RECORD_BYTES],
                ends: vec![0; MAX_CELLS],
                cell_count: 0,
                delimiter,
                numbering: RecordNumbering::Lines,
                number: 0,
                is_terminated: true,
            },
        };
        records.advance()?;
        Ok(records)
    }

    fn read_record(&mut self) -> Result<bool> {
        let mut length = 0;
        let mut has_begun = false;
        self.record.cell_count = 0;
        loop {
            let input = self.text.fill_buf().map_err(read_error)?;
            let (result, read, written, ended) = self.parser.read_record(
                input,
                &mut self.record.bytes[length..],
                &mut self.record.ends[self.record.cell_count..],
            );
            let start = input[..read]
                .iter()
                .position(|byte| !matches!(byte, b'\r' | b'\n'));
            if let Some(start) = start.filter(|_| !has_begun) {
                self.record.number = 1 + self.newlines_read + count(&input[..start], self.newline);
                has_begun = true;
            }
            self.newlines_read += count(&input[..read], self.newline);
            self.record.is_terminated = !input.is_empty();
            self.text.consume(read);
            length += written;
            self.record.cell_count += ended;
            let is_endless = match result {
                ReadRecordResult::InputEmpty => continue,
                ReadRecordResult::End => return Ok(false),
                // A quote that never closes takes the rest of the file for one cell.
                ReadRecordResult::Record => {
                    !self.record.is_terminated
                        && self.newlines_read >= self.record.number
                        && self.ends_in_quote()
                }
                ReadRecordResult::OutputFull | ReadRecordResult::OutputEndsFull => true,
            };
            if is_endless {
                return Err(self.record.locate(
                    Error::failed("the row does not end")
                        .help("look for a quote that is not closed"),
                ));
            }
            return Ok(true);
        }
    }

    fn ends_in_quote(&self) -> bool {
        self.record
            .cells()
            .last()
            .is_some_and(|cell| cell.contains(&self.newline))
    }
}

impl Records for CsvRecords<'_> {
    fn record(&self) -> &Record {
        &self.record
    }

    /// Skips blank records.
    fn advance(&mut self) -> Result<bool> {
        while self.read_record()? {
            if self
                .record
                .cells()
                .any(|cell| !cell.trim_ascii().is_empty())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
