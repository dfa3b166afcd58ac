//! `--csv`: the trace. No cell comes from a user or the peer, so none needs quoting.

use std::sync::Arc;

use super::decimal::push_decimal;
use super::{Content, Format, LineFormat, RowEncoder};
use crate::trace::{CellValue, Column, Row};

pub const FORMAT: Format = Format {
    flag: "csv",
    help: "Save a row for each message at each end, and the summary as FILE.json; \
        - is standard output, and .gz compresses",
    takes_file: true,
    content: Content::Rows {
        encoder: |columns, _| RowEncoder::Lines(Arc::new(CsvLines::new(columns))),
        has_companion: true,
    },
};

/// The columns come in the order of [`Column::all`].
struct CsvLines {
    has_listed: [bool; Column::LISTED.len()],
    wc: Vec<Column>,
}

impl CsvLines {
    fn new(columns: &[Column]) -> Self {
        let wc = Column::all().skip(Column::LISTED.len());
        Self {
            has_listed: Column::LISTED.map(|column| columns.contains(&column)),
            wc: wc.filter(|column| columns.contains(column)).collect(),
        }
    }
}

#[inline(always)]
fn push_cell(value: CellValue, out: &mut Vec<u8>) {
    match value {
        CellValue::Empty => {}
        CellValue::Word(word) => word.bytes().for_each(|byte| out.push(byte)),
        CellValue::Number(number) => push_decimal(number, out),
        CellValue::Nanos(nanos) => {
            if nanos < 0 {
                out.push(b'-');
            }
            push_decimal(nanos.unsigned_abs(), out);
        }
        CellValue::Flag(flag) => out.push(b'0' + u8::from(flag)),
    }
    out.push(b',');
}

impl LineFormat for CsvLines {
    fn header(&self, out: &mut Vec<u8>) {
        let listed = Column::LISTED.iter().zip(self.has_listed);
        let listed = listed.filter_map(|(column, has)| has.then_some(column));
        let names: Vec<String> = listed.chain(&self.wc).map(Column::to_string).collect();
        out.extend_from_slice(names.join(",").as_bytes());
        out.push(b'\n');
    }

    fn lines(&self, rows: &[Row], out: &mut Vec<u8>) {
        for row in rows {
            Column::for_each_listed(
                #[inline(always)]
                |index, column| {
                    if self.has_listed[index] {
                        push_cell(column.value(row), out);
                    }
                },
            );
            for column in &self.wc {
                push_cell(column.value(row), out);
            }
            out.pop();
            out.push(b'\n');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Direction, Side};

    #[test]
    fn numbers_are_written_as_the_standard_library_writes_them() {
        let format = CsvLines::new(&[Column::Seq, Column::Polled, Column::Latency]);
        let mut row = Row::new(Side::Client, 0, Direction::Tx);
        let edges = (0..20).flat_map(|power| [10u64.pow(power) - 1, 10u64.pow(power)]);
        for number in edges.chain([u64::MAX, 1 << 63]) {
            let nanos = (number as i64).wrapping_neg();
            row.seq = number;
            row.latency_ns = Some(nanos);
            let mut line = Vec::new();
            format.lines(std::slice::from_ref(&row), &mut line);
            assert_eq!(line, format!("{number},,{nanos}\n").as_bytes());
        }
    }
}
