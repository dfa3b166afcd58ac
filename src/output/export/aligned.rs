//! `--print`: the rows as aligned lines, with times in microseconds.

use std::sync::Arc;

use super::{Content, Format, LineFormat, RowEncoder};
use crate::plan::Plan;
use crate::trace::{CellValue, Column, Row};

pub const FORMAT: Format = Format {
    flag: "print",
    help: "Print a line for each message at each end; the summary then goes to standard error",
    takes_file: false,
    content: Content::Rows {
        encoder: aligned_lines,
        has_companion: false,
    },
};

struct AlignedColumn {
    column: Column,
    heading: String,
    width: usize,
}

/// Holds the columns between `side`, which starts each line, and `status`, which ends it.
struct AlignedLines(Vec<AlignedColumn>);

fn aligned_lines(columns: &[Column], plan: Option<&Plan>) -> RowEncoder {
    let aligned = columns.iter().filter_map(|&column| {
        let (heading, width) = column.printed(plan)?;
        Some(AlignedColumn {
            column,
            heading,
            width,
        })
    });
    RowEncoder::Lines(Arc::new(AlignedLines(aligned.collect())))
}

impl LineFormat for AlignedLines {
    fn header(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(b"side  ");
        for aligned in &self.0 {
            right_aligned(out, aligned.width, &aligned.heading);
        }
        out.extend_from_slice(b"  status\n");
    }

    fn lines(&self, rows: &[Row], out: &mut Vec<u8>) {
        rows.iter().for_each(|row| self.line(row, out));
    }
}

impl AlignedLines {
    fn line(&self, row: &Row, out: &mut Vec<u8>) {
        out.extend_from_slice(row.side.name().as_bytes());
        for &AlignedColumn { column, width, .. } in &self.0 {
            match column.value(row) {
                CellValue::Empty => right_aligned(out, width, "-"),
                CellValue::Word(word) => right_aligned(out, width, word),
                CellValue::Number(number) => {
                    right_aligned(out, width, itoa::Buffer::new().format(number))
                }
                CellValue::Nanos(nanos) => microseconds(out, width, nanos),
                CellValue::Flag(flag) => right_aligned(out, width, if flag { "yes" } else { "no" }),
            }
        }
        out.extend_from_slice(b"  ");
        out.extend_from_slice(row.status.name().as_bytes());
        out.push(b'\n');
    }
}

/// Appends a space, and then `cell` padded to `width`.
fn right_aligned(out: &mut Vec<u8>, width: usize, cell: &str) {
    out.resize(out.len() + 1 + width.saturating_sub(cell.len()), b' ');
    out.extend_from_slice(cell.as_bytes());
}

/// Appends microseconds with three decimals. Floating point would lose nanoseconds.
fn microseconds(out: &mut Vec<u8>, width: usize, nanos: i64) {
    let mut digits = itoa::Buffer::new();
    let whole = if (-999..0).contains(&nanos) {
        "-0"
    } else {
        digits.format(nanos / 1000)
    };
    right_aligned(out, width - ".000".len(), whole);
    let digit = |unit: u64| b'0' + (nanos.unsigned_abs() / unit % 10) as u8;
    out.extend_from_slice(&[b'.', digit(100), digit(10), digit(1)]);
}
