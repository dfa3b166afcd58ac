//! The first pass over a saved trace, which checks every record and sums up what the file holds.

use super::batch::RecordBatch;
use super::layout::Layout;
use super::record::{AmountRead, Records, read_batches};
use super::sort::Key;
use crate::error::{Error, Result};
use crate::trace::parallel::map_in_order;
use crate::trace::parts::RowBuffer;
use crate::trace::{Row, Status, Warning, WarningCode};

/// A shorter trace is checked too quickly to need a progress bar.
const MIN_ROWS_FOR_PROGRESS: u64 = 1 << 18;

/// The count, sum and range of a column, to check whether a summary was made from it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checksum {
    pub count: u64,
    pub sum: i128,
    pub range: Option<(i64, i64)>,
}

impl Checksum {
    #[inline]
    fn add(&mut self, value: Option<i64>) {
        if let Some(value) = value {
            self.count += 1;
            self.sum += i128::from(value);
            self.range = Some(self.range.map_or((value, value), |(min, max)| {
                (min.min(value), max.max(value))
            }));
        }
    }
}

/// What the file holds of one stream. The checksums cover its `ok` rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamContents {
    pub rows: u64,
    pub last_connection: u32,
    pub latency: Checksum,
    pub rtt: Checksum,
}

impl StreamContents {
    #[inline]
    fn add(&mut self, row: &Row) {
        self.rows += 1;
        self.last_connection = self.last_connection.max(row.connection);
        if row.status == Status::Ok {
            self.latency.add(row.latency_ns);
            self.rtt.add(row.rtt_ns);
        }
    }
}

pub(super) struct Checked {
    pub contents: [[StreamContents; 2]; 2],
    pub notices: Vec<Warning>,
    /// Whether the rows are in the trace's order.
    pub is_ordered: bool,
    pub amount: AmountRead,
}

#[derive(Default)]
struct CheckedBatch {
    buffer: RowBuffer,
    /// Each row's line, or its row in a Parquet file.
    numbers: Vec<u64>,
    notices: Vec<Warning>,
    /// Why the rows end early.
    failure: Option<Error>,
}

/// See [`super::SavedTrace::open`].
pub(super) fn check(
    records: &mut dyn Records,
    layout: &Layout,
    mut progress: impl FnMut(u64) + Send,
    mut visit: impl FnMut(&[Row]) + Send,
) -> Result<Checked> {
    let dialect = layout.dialect();
    let read = |batch: &mut RecordBatch, checked: &mut CheckedBatch| {
        checked.buffer.clear();
        checked.numbers.clear();
        let outcome = batch.for_each(dialect, |record| {
            checked.numbers.push(record.number);
            (checked.buffer).push_with(|row| layout.read(record, row, &mut checked.notices))
        });
        checked.failure = outcome.err();
    };

    let mut contents = [[StreamContents::default(); 2]; 2];
    let mut notices = layout.notices();
    let mut previous = None::<Key>;
    let mut is_ordered = true;
    let mut rows = 0;
    let add = |checked: &mut CheckedBatch| {
        for (row, &number) in checked.buffer.rows().iter().zip(&checked.numbers) {
            let key = Key::of(row, number);
            if let Some(previous) = previous.replace(key) {
                is_ordered &= previous <= key;
                key.check_after(&previous, dialect.numbering)?;
            }
            contents[row.side as usize][row.direction as usize].add(row);
        }
        for notice in checked.notices.drain(..) {
            let is_rounding = |notice: &Warning| notice.is(WarningCode::RoundedColumn);
            if !is_rounding(&notice) || !notices.iter().any(is_rounding) {
                notices.push(notice);
            }
        }
        if is_ordered {
            visit(checked.buffer.rows());
        }
        rows += checked.numbers.len() as u64;
        if rows >= MIN_ROWS_FOR_PROGRESS {
            progress(rows);
        }
        checked.failure.take().map_or(Ok(()), Err)
    };

    let mut amount = AmountRead::default();
    map_in_order(
        |feed| read_batches(records, feed).map(|read| amount = read),
        read,
        add,
    )?;
    Ok(Checked {
        contents,
        notices,
        is_ordered,
        amount,
    })
}
