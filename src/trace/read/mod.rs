//! Reads a saved trace, as CSV or Parquet, also after it has been through a spreadsheet or pandas.
//!
//! Opening a trace checks every line, so that nothing is exported from a damaged file.

mod cells;
mod csv;
mod input;
mod layout;
mod numbers;
mod parquet;
mod record;
mod sort;

use std::cell::RefCell;

pub(super) use self::cells::{CellText, Flaw};
use self::csv::CsvRecords;
pub use self::input::InputFile;
use self::layout::Layout;
pub use self::parquet::PARQUET_SUMMARY_KEY;
use self::parquet::ParquetFile;
use self::record::{Record, RecordNumbering, Records};
use self::sort::{Key, Sorted, Sorter};
use super::{Column, Row, Rows, Status, Warning, WarningCode};
use crate::error::{Error, Result};
use crate::plan::{Direction, Side};

/// The count, sum and range of a column, to check whether a summary was made from it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checksum {
    pub count: u64,
    pub sum: i128,
    pub range: Option<(i64, i64)>,
}

impl Checksum {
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

    fn numbering(&self) -> RecordNumbering {
        match self {
            Self::Csv(_) => RecordNumbering::Lines,
            Self::Parquet(_) => RecordNumbering::Rows,
        }
    }

    /// Calls `visit` with each row, in the file's order, and the record that it came from.
    fn scan(
        &self,
        mut visit: impl FnMut(&Row, &Record, &Layout) -> Result<()>,
    ) -> Result<(Layout, Vec<Warning>)> {
        match self {
            Self::Csv(input) => {
                let mut input = input.borrow_mut();
                scan(&mut CsvRecords::at_header(input.text()?)?, &mut visit)
            }
            Self::Parquet(file) => scan(&mut file.records(), &mut visit),
        }
    }
}

/// A file whose rows come in the trace's order, whatever their order in the file.
pub struct SavedTrace {
    file: TraceFile,
    layout: Layout,
    sorted: Option<Sorted>,
    contents: [[StreamContents; 2]; 2],
    notices: Vec<Warning>,
}

fn blank_row() -> Row {
    Row::new(Side::Client, 0, Direction::Tx)
}

fn scan(
    records: &mut dyn Records,
    visit: &mut impl FnMut(&Row, &Record, &Layout) -> Result<()>,
) -> Result<(Layout, Vec<Warning>)> {
    let header = records.record();
    let layout = Layout::of(header).map_err(|error| header.locate(error))?;
    let mut row = blank_row();
    let mut notices = layout.notices();
    while records.advance()? {
        let record = records.record();
        layout
            .check_length(record, &mut notices)
            .map_err(|error| record.locate(error))?;
        let rounded = layout
            .read(record.cells(), &mut row)
            .map_err(|error| record.locate(error))?;
        if let Some(column) = rounded
            && !notices
                .iter()
                .any(|notice| notice.is(WarningCode::RoundedColumn))
        {
            notices.push(Warning::new(
                WarningCode::RoundedColumn,
                format!(
                    "{}: {column} has lost precision, so such values are left out",
                    record.place()
                ),
                "no statistic uses them; pandas keeps them with dtype_backend='numpy_nullable'",
            ));
        }
        visit(&row, record, &layout)?;
    }
    Ok((layout, notices))
}

impl SavedTrace {
    /// `progress` is told now and then how many rows have been checked.
    pub fn open(input: InputFile, mut progress: impl FnMut(u64)) -> Result<Self> {
        let file = TraceFile::open(input)?;
        let mut contents = [[StreamContents::default(); 2]; 2];
        let mut previous = None::<Key>;
        let mut is_ordered = true;
        let mut rows = 0u64;
        let (layout, notices) = file.scan(|row, record, _| {
            let key = Key::of(row, record.number);
            if let Some(previous) = previous.replace(key) {
                is_ordered &= previous <= key;
                key.check_after(&previous, record.numbering)?;
            }
            let stream = &mut contents[row.side as usize][row.direction as usize];
            stream.rows += 1;
            stream.last_connection = stream.last_connection.max(row.connection);
            if row.status == Status::Ok {
                stream.latency.add(row.latency_ns);
                stream.rtt.add(row.rtt_ns);
            }
            rows += 1;
            if rows.is_multiple_of(1 << 18) {
                progress(rows);
            }
            Ok(())
        })?;
        let sorted = if is_ordered {
            None
        } else {
            Some(Self::sort(&file)?)
        };
        Ok(Self {
            file,
            layout,
            sorted,
            contents,
            notices,
        })
    }

    fn sort(file: &TraceFile) -> Result<Sorted> {
        let mut sorter = Sorter::new(Sorter::DEFAULT_MEMORY)?;
        file.scan(|row, record, layout| {
            sorter.add(Key::of(row, record.number), layout.known_cells(record))
        })?;
        let sorted = sorter.finish()?;
        let mut previous = None;
        sorted.for_each(|key, _| match previous.replace(key) {
            Some(previous) => key.check_after(&previous, file.numbering()),
            None => Ok(()),
        })?;
        Ok(sorted)
    }

    pub fn contents(&self, side: Side, direction: Direction) -> &StreamContents {
        &self.contents[side as usize][direction as usize]
    }

    pub fn rows(&self) -> u64 {
        self.contents
            .as_flattened()
            .iter()
            .map(|stream| stream.rows)
            .sum()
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
        &self.notices
    }
}

impl Rows for SavedTrace {
    fn for_each_row(&self, mut visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        if let Some(sorted) = &self.sorted {
            let mut row = blank_row();
            return sorted
                .for_each(|_, cells| self.layout.read(cells, &mut row).and_then(|_| visit(&row)));
        }
        let mut rows = 0;
        self.file.scan(|row, _, _| {
            rows += 1;
            visit(row)
        })?;
        if rows != self.rows() {
            return Err(Error::failed("the trace changed while it was being read")
                .help("wait until it has been written completely"));
        }
        Ok(())
    }
}
