//! Reads a saved trace, also after it has been through a spreadsheet or pandas.
//!
//! Opening a trace checks every line, so that nothing is exported from a damaged file.

mod cells;
mod input;
mod layout;
mod numbers;
mod records;
mod sort;

use std::cell::RefCell;

pub(super) use self::cells::{CellText, Flaw};
pub use self::input::InputFile;
use self::layout::CsvLayout;
use self::records::Records;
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

/// A CSV whose rows come in the trace's order, whatever their order in the file.
pub struct SavedTrace {
    input: RefCell<InputFile>,
    layout: CsvLayout,
    sorted: Option<Sorted>,
    contents: [[StreamContents; 2]; 2],
    notices: Vec<Warning>,
}

fn blank_row() -> Row {
    Row::new(Side::Client, 0, Direction::Tx)
}

/// Calls `visit` with each row and the record that it came from.
fn scan(
    input: &mut InputFile,
    mut visit: impl FnMut(&Row, &Records<'_>, &CsvLayout) -> Result<()>,
) -> Result<(CsvLayout, Vec<Warning>)> {
    let mut records = Records::at_header(input.text()?)?;
    let layout = CsvLayout::of(&records).map_err(|error| records.locate(error))?;
    let mut row = blank_row();
    let mut notices = layout.notices();
    while records.advance()? {
        layout
            .check_length(&records, &mut notices)
            .map_err(|error| records.locate(error))?;
        let rounded = layout
            .read(records.cells(), &mut row)
            .map_err(|error| records.locate(error))?;
        if let Some(column) = rounded
            && !notices
                .iter()
                .any(|notice| notice.is(WarningCode::RoundedColumn))
        {
            notices.push(Warning::new(
                WarningCode::RoundedColumn,
                format!(
                    "line {}: {column} has lost precision, so such values are left out",
                    records.line()
                ),
                "no statistic uses them; pandas keeps them with dtype_backend='numpy_nullable'",
            ));
        }
        visit(&row, &records, &layout)?;
    }
    Ok((layout, notices))
}

impl SavedTrace {
    /// `progress` is told now and then how many rows have been checked.
    pub fn open(mut input: InputFile, mut progress: impl FnMut(u64)) -> Result<Self> {
        let mut contents = [[StreamContents::default(); 2]; 2];
        let mut previous = None::<Key>;
        let mut is_ordered = true;
        let mut rows = 0u64;
        let (layout, notices) = scan(&mut input, |row, records, _| {
            let key = Key::of(row, records.line());
            if let Some(previous) = previous.replace(key) {
                is_ordered &= previous <= key;
                key.check_after(&previous)?;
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
            Some(Self::sort(&mut input)?)
        };
        Ok(Self {
            input: RefCell::new(input),
            layout,
            sorted,
            contents,
            notices,
        })
    }

    fn sort(input: &mut InputFile) -> Result<Sorted> {
        let mut sorter = Sorter::new(Sorter::DEFAULT_MEMORY)?;
        scan(input, |row, records, layout| {
            sorter.add(Key::of(row, records.line()), layout.known_cells(records))
        })?;
        let sorted = sorter.finish()?;
        let mut previous = None;
        sorted.for_each(|key, _| match previous.replace(key) {
            Some(previous) => key.check_after(&previous),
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
        scan(&mut self.input.borrow_mut(), |row, _, _| {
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
