//! `--csv`: the trace. No cell comes from a user or the peer, so none needs quoting.

use std::sync::Arc;

use super::{Content, Format, LineFormat, RowEncoder};
use crate::trace::{CellValue, Column, Row};

pub const FORMAT: Format = Format {
    flag: "csv",
    help: "Save a row for each message at each end, and the summary as FILE.json; \
        - is standard output, and .gz compresses",
    takes_file: true,
    content: Content::Rows {
        encoder: |columns, _| RowEncoder::Lines(Arc::new(CsvLines(columns.to_vec()))),
        has_companion: true,
    },
};

struct CsvLines(Vec<Column>);

impl LineFormat for CsvLines {
    fn header(&self, out: &mut Vec<u8>) {
        let names: Vec<String> = self.0.iter().map(Column::to_string).collect();
        out.extend_from_slice(names.join(",").as_bytes());
        out.push(b'\n');
    }

    fn line(&self, row: &Row, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        for column in &self.0 {
            match column.value(row) {
                CellValue::Empty => {}
                CellValue::Word(word) => out.extend_from_slice(word.as_bytes()),
                CellValue::Number(number) => {
                    out.extend_from_slice(digits.format(number).as_bytes())
                }
                CellValue::Nanos(nanos) => out.extend_from_slice(digits.format(nanos).as_bytes()),
                CellValue::Flag(flag) => out.push(b'0' + u8::from(flag)),
            }
            out.push(b',');
        }
        out.pop();
        out.push(b'\n');
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Direction, Side};

    #[test]
    fn numbers_are_written_as_the_standard_library_writes_them() {
        let format = CsvLines(vec![Column::Seq, Column::Rtt, Column::Latency]);
        let mut row = Row::new(Side::Client, 0, Direction::Tx);
        let edges = (0..20).flat_map(|power| [10u64.pow(power) - 1, 10u64.pow(power)]);
        for number in edges.chain([u64::MAX, 1 << 63]) {
            let nanos = (number as i64).wrapping_neg();
            row.seq = number;
            row.latency_ns = Some(nanos);
            let mut line = Vec::new();
            format.line(&row, &mut line);
            assert_eq!(line, format!("{number},,{nanos}\n").as_bytes());
        }
    }
}
