//! Reads a saved trace, as CSV or Parquet, also after it has been through a spreadsheet or pandas.
//!
//! Opening a trace checks every line, so that nothing is exported from a damaged file.

mod batch;
mod cells;
mod check;
mod csv;
mod input;
mod layout;
mod numbers;
mod parquet;
mod record;
mod sort;

use std::cell::RefCell;

use self::batch::RecordBatch;
pub(super) use self::cells::{CellText, Flaw};
use self::check::{Checked, check};
pub use self::check::{Checksum, StreamContents};
use self::csv::CsvRecords;
pub use self::input::InputFile;
use self::layout::Layout;
pub use self::parquet::PARQUET_SUMMARY_KEY;
use self::parquet::ParquetFile;
use self::record::{Records, read_batches};
use self::sort::{Key, Sorted, Sorter};
use super::parts::{self, FeedPart, PartSource, RowBuffer};
use super::{Column, Part, PartChoice, Row, Rows, Warning};
use crate::error::{Error, Result};
use crate::plan::{Direction, Side};

enum TraceFile {
    Csv(RefCell<InputFile>),
    Parquet(ParquetFile),
}

impl TraceFile {
    fn open(mut input: InputFile) -> Result<Self> {
        if input.is_parquet()? {
            ParquetFile::open(input.into_file()?).map(Self::Parquet)
        } else {
            Ok(Self::Csv(RefCell::new(input)))
        }
    }

    /// Calls `read` with the file's records, from its header on.
    fn with_records<T>(&self, read: impl FnOnce(&mut dyn Records) -> Result<T>) -> Result<T> {
        match self {
            Self::Csv(input) => read(&mut CsvRecords::at_header(input.borrow_mut().text()?)?),
            Self::Parquet(file) => read(&mut file.records()),
        }
    }
}

/// A file whose rows come in the trace's order, whatever their order in the file.
pub struct SavedTrace {
    file: TraceFile,
    layout: Layout,
    sorted: Option<Sorted>,
    checked: Checked,
}

fn sort(records: &mut dyn Records, layout: &Layout) -> Result<Sorted> {
    let dialect = layout.dialect();
    let mut sorter = Sorter::new(Sorter::DEFAULT_MEMORY)?;
    let mut row = Row::new(Side::Client, 0, Direction::Tx);
    let mut notices = Vec::new();
    read_batches(records, &mut |batch| {
        batch.for_each(dialect, |record| {
            layout.read(record, &mut row, &mut notices)?;
            sorter.add(Key::of(&row, record.number), layout.known_cells(record))
        })
    })?;
    let sorted = sorter.finish()?;
    let mut previous = None;
    sorted.for_each(|key, _| match previous.replace(key) {
        Some(previous) => key.check_after(&previous, dialect.numbering),
        None => Ok(()),
    })?;
    Ok(sorted)
}

impl SavedTrace {
    /// `progress` is told now and then how many rows have been checked. `visit` gets each
    /// [`Part`]'s rows once they are, for as long as the file is in the trace's order.
    pub fn open(
        input: InputFile,
        progress: impl FnMut(u64) + Send,
        visit: impl FnMut(&[Row]) + Send,
    ) -> Result<Self> {
        let file = TraceFile::open(input)?;
        let (layout, checked) = file.with_records(|records| {
            let header = records.record();
            let layout = Layout::of(header).map_err(|error| header.locate(error))?;
            let checked = check(records, &layout, progress, visit)?;
            Ok((layout, checked))
        })?;
        let sorted = (!checked.is_ordered)
            .then(|| file.with_records(|records| sort(records, &layout)))
            .transpose()?;
        Ok(Self {
            file,
            layout,
            sorted,
            checked,
        })
    }

    pub fn is_ordered(&self) -> bool {
        self.checked.is_ordered
    }

    pub fn contents(&self, side: Side, direction: Direction) -> &StreamContents {
        &self.checked.contents[side as usize][direction as usize]
    }

    pub fn rows(&self) -> u64 {
        let streams = self.checked.contents.as_flattened();
        streams.iter().map(|stream| stream.rows).sum()
    }

    pub fn is_parquet(&self) -> bool {
        matches!(self.file, TraceFile::Parquet(_))
    }

    /// The JSON of the summary that the file itself holds.
    pub fn embedded_summary(&self) -> Option<&str> {
        match &self.file {
            TraceFile::Csv(_) => None,
            TraceFile::Parquet(file) => file.summary(),
        }
    }

    pub fn has(&self, column: Column) -> bool {
        self.layout.has(column)
    }

    pub fn columns_to_write(&self) -> Vec<Column> {
        self.layout.columns_to_write()
    }

    /// Problems with the file that do not make its figures wrong.
    pub fn notices(&self) -> &[Warning] {
        &self.checked.notices
    }
}

impl PartSource for SavedTrace {
    type Input = RecordBatch;

    fn read_inputs(&self, _: &PartChoice, feed_part: &mut FeedPart<'_, RecordBatch>) -> Result<()> {
        let mut parts = 0;
        let feed = &mut |batch: &mut RecordBatch| {
            parts += 1;
            feed_part(parts - 1, batch)
        };
        if let Some(sorted) = &self.sorted {
            let mut batch = RecordBatch::default();
            sorted.for_each(|_, cells| {
                batch.push_cells(cells);
                if batch.is_full() {
                    feed(&mut batch)?;
                    batch.clear();
                }
                Ok(())
            })?;
            return feed(&mut batch);
        }
        let amount = (self.file).with_records(|records| read_batches(records, feed))?;
        if amount != self.checked.amount {
            return Err(Error::failed("the trace changed while it was being read")
                .help("wait until it has been written completely"));
        }
        Ok(())
    }

    fn row_maker(&self) -> impl Fn(&mut RecordBatch, &mut RowBuffer) -> Result<()> + Sync {
        let layout = &self.layout;
        |batch: &mut RecordBatch, buffer: &mut RowBuffer| {
            // Opening the trace has reported these.
            let mut notices = Vec::new();
            batch.for_each(layout.dialect(), |record| {
                buffer.push_with(|row| layout.read(record, row, &mut notices))
            })
        }
    }
}

impl Rows for SavedTrace {
    fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        parts::for_each_row(self, visit)
    }

    fn for_each_prepared_part<T: Default + Send>(
        &self,
        choice: &PartChoice,
        prepare: impl Fn(&[Row], &mut T) + Sync,
        visit: impl FnMut(Part<'_>, &T) -> Result<()> + Send,
    ) -> Result<()> {
        parts::for_each_prepared_part(self, choice, prepare, visit)
    }
}
