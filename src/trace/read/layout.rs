//! Maps a file's header to columns, and turns a record's cells into a row.

use super::record::{Dialect, Record};
use super::{CellText, Flaw};
use crate::error::{Error, Result};
use crate::trace::columns::Presence;
use crate::trace::{Batch, Column, Row, Status, Warning, WarningCode};

const USE_THE_ORIGINAL: &str = "fix or remove that row, or use the trace as cqtrace wrote it";

/// The column that a header cell names. Case, spaces and punctuation are ignored, so `Latency (ns)`
/// is `latency_ns`.
pub(super) fn column_named(name: &[u8]) -> Option<Column> {
    let letters = |name: &[u8]| -> Vec<u8> {
        // Non-ASCII letters are kept, or `latency_µs` could match a column with another unit.
        name.iter()
            .filter(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii())
            .map(u8::to_ascii_lowercase)
            .collect()
    };
    let name = letters(
        String::from_utf8_lossy(name)
            .replace(['\u{a0}', '\u{feff}', '\u{200b}'], "")
            .as_bytes(),
    );
    Column::all().find(|column| letters(column.to_string().as_bytes()) == name)
}

pub(super) struct Layout {
    /// The column of each cell, or `None` for one that cqtrace does not know.
    columns: Vec<Option<Column>>,
    /// The index of the cell of each of [`Column::LISTED`]. No record has a missing column's.
    listed_cells: [usize; Column::LISTED.len()],
    wc_cells: Vec<(usize, Column)>,
    dialect: Dialect,
    /// Whether the file has every column that `latency_ns` is made from.
    has_latency_terms: bool,
    has_latency: bool,
    has_completed: bool,
}

#[cold]
fn bad_cell(column: Column, cell: &[u8], flaw: Flaw) -> Error {
    if column_named(cell) == Some(column) {
        return Error::failed("a second header row: two traces seem to have been joined")
            .help("report on each by itself");
    }
    if cell.is_empty() {
        return Error::failed(format!("{column} is empty")).help(USE_THE_ORIGINAL);
    }
    let problem = match flaw {
        Flaw::Neither(words) => &format!("is neither {words}"),
        Flaw::UnknownStatus => "is not a status that cqtrace writes",
        Flaw::NotWhole => "is not a whole number",
        Flaw::OutOfRange => "is out of range",
        Flaw::Rounded => "has lost precision",
        Flaw::Ambiguous => "is ambiguous: its separator could mark thousands or decimals",
    };
    let help = match flaw {
        Flaw::Rounded => "save it again from the original, with all the digits of each number",
        Flaw::Ambiguous => "save it without separators or decimals",
        _ => USE_THE_ORIGINAL,
    };
    let shown: String = String::from_utf8_lossy(cell).chars().take(40).collect();
    Error::failed(format!("{column} '{shown}' {problem}")).help(help)
}

/// [`Column::read`] for a column that is not a constant, where inlining it would copy every column's code.
#[inline(never)]
fn read_cell(column: Column, row: &mut Row, cell: CellText<'_>) -> Result<(), Flaw> {
    column.read(row, cell)
}

impl Layout {
    pub fn of(header: Record<'_>) -> Result<Self> {
        let columns: Vec<_> = header.cells().map(column_named).collect();
        let has = |column| columns.contains(&Some(column));
        let known: Vec<Column> = columns.iter().flatten().copied().collect();
        if let Some((_, twice)) = known
            .iter()
            .enumerate()
            .find(|&(at, column)| known[..at].contains(column))
        {
            return Err(Error::failed(format!("two columns are named {twice}"))
                .help("rename or remove one"));
        }
        let mut required =
            Column::all().filter(|column| matches!(column.presence(), Presence::Required));
        if let Some(missing) = required.find(|&column| !has(column)) {
            return Err(Error::failed(format!("the header has no {missing} column"))
                .help("keep at least side, connection, direction, seq, bytes and status"));
        }
        let has_latency_terms = [Column::Posted, Column::Completed, Column::Polled]
            .into_iter()
            .all(has);
        let index_of = |column| columns.iter().position(|&it| it == Some(column));
        let wc_cells = (Column::all().skip(Column::LISTED.len()))
            .filter_map(|column| Some((index_of(column)?, column)));
        Ok(Self {
            listed_cells: Column::LISTED.map(|column| index_of(column).unwrap_or(usize::MAX)),
            wc_cells: wc_cells.collect(),
            has_latency_terms,
            has_latency: has(Column::Latency),
            has_completed: has(Column::Completed),
            dialect: header.dialect,
            columns,
        })
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub fn has(&self, column: Column) -> bool {
        self.columns.contains(&Some(column))
    }

    /// The columns to write when this trace is exported again.
    pub fn columns_to_write(&self) -> Vec<Column> {
        Column::all()
            .filter(|&column| self.has(column) || !matches!(column.presence(), Presence::OnlyIf(_)))
            .collect()
    }

    pub fn notices(&self) -> Vec<Warning> {
        let latency_columns = [
            Column::Posted,
            Column::Completed,
            Column::Polled,
            Column::Latency,
        ];
        let follows_from_the_others = |column| {
            matches!(column, Column::Latency | Column::Completed)
                && latency_columns
                    .into_iter()
                    .all(|other| other == column || self.has(other))
        };
        let is_lost = |&column: &Column| !self.has(column) && !follows_from_the_others(column);
        let lost: Vec<String> = Column::all()
            .filter(|column| matches!(column.presence(), Presence::WarnIfMissing))
            .filter(is_lost)
            .map(|column| column.to_string())
            .collect();
        if lost.is_empty() {
            return Vec::new();
        }
        vec![Warning::new(
            WarningCode::MissingColumns,
            format!(
                "the trace has no {}, so what depends on that counts as not measured",
                lost.join(" or ")
            ),
            "keep those columns, under the names that cqtrace gave them",
        )]
    }

    /// Checks the number of cells. A row may lack its last cells, since spreadsheets drop empty
    /// ones, unless the file ends in that row without a line end.
    #[inline(always)]
    fn check_length(&self, record: Record<'_>, notices: &mut Vec<Warning>) -> Result<()> {
        let cells = record.ends.len();
        let width = self.columns.len();
        if cells > width
            && record
                .cells()
                .skip(width)
                .any(|cell| !cell.trim_ascii().is_empty())
        {
            return Err(
                Error::failed(format!("{cells} cells under a header of {width}"))
                    .help(USE_THE_ORIGINAL),
            );
        }
        if !record.is_terminated && self.columns.iter().skip(cells).any(Option::is_some) {
            return Err(
                Error::failed("the file is cut off in the middle of this row")
                    .help("copy it again"),
            );
        }
        if !record.is_terminated
            && record
                .cells()
                .zip(&self.columns)
                .last()
                .is_some_and(|(cell, column)| !cell.is_empty() && column.is_some())
        {
            notices.push(Warning::new(
                WarningCode::UnfinishedLine,
                format!(
                    "line {} has no line end, so its last value may be cut off",
                    record.number
                ),
                "if the file is complete, add one",
            ));
        }
        Ok(())
    }

    /// The record's cells, with those of added columns emptied.
    pub fn known_cells<'a>(&self, record: Record<'a>) -> impl Iterator<Item = &'a [u8]> {
        record.cells().zip(&self.columns).map(|(cell, column)| {
            if column.is_some() {
                cell.trim_ascii()
            } else {
                &[]
            }
        })
    }

    /// Fills `row`, which is blank or from this layout. Adds to `notices` what is odd about the record.
    pub fn read(
        &self,
        record: Record<'_>,
        row: &mut Row,
        notices: &mut Vec<Warning>,
    ) -> Result<()> {
        let rounded = (self.check_length(record, notices))
            .and_then(|()| self.read_cells(record, row))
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
        Ok(())
    }

    /// Returns a column that was left empty because it has lost precision, if any.
    #[inline(always)]
    fn read_cells(&self, record: Record<'_>, row: &mut Row) -> Result<Option<Column>> {
        row.batch = Some(Batch::default());
        row.wc.clear();
        let mut has_flaw = false;
        Column::for_each_listed(
            #[inline(always)]
            |index, column| {
                let cell = self.text(record.cell(self.listed_cells[index]));
                has_flaw |= column.read(row, cell).is_err();
            },
        );
        if !self.wc_cells.is_empty() {
            has_flaw |= !self.read_wc_cells(record, row);
        }
        let rounded = if has_flaw {
            self.examine_flaws(record, row)?
        } else {
            None
        };
        if !self.has_completed {
            restore_completion(row);
        }
        self.check_or_restore_latency(row)?;
        Ok(rounded)
    }

    #[inline(always)]
    fn text<'a>(&self, bytes: &'a [u8]) -> CellText<'a> {
        CellText {
            bytes,
            delimiter: self.dialect.delimiter,
        }
    }

    /// Returns whether all could be read. It stops at the first that cannot.
    #[inline(never)]
    fn read_wc_cells(&self, record: Record<'_>, row: &mut Row) -> bool {
        let mut cells = self.wc_cells.iter();
        cells.all(|&(index, column)| read_cell(column, row, self.text(record.cell(index))).is_ok())
    }

    /// Reads the cells again in the file's order, so that an error is about the leftmost.
    #[cold]
    fn examine_flaws(&self, record: Record<'_>, row: &mut Row) -> Result<Option<Column>> {
        let mut rounded = None;
        for (index, &column) in self.columns.iter().enumerate() {
            let Some(column) = column else { continue };
            let cell = record.cell(index).trim_ascii();
            let outcome = match read_cell(column, row, self.text(cell)) {
                // Floating point rounds these 64-bit values first, and no statistic needs them.
                Err(Flaw::Rounded) if matches!(column, Column::Wc(_) | Column::NicTicks) => {
                    rounded = Some(column);
                    read_cell(column, row, self.text(&[]))
                }
                outcome => outcome,
            };
            outcome.map_err(|flaw| bad_cell(column, cell, flaw))?;
        }
        Ok(rounded)
    }

    /// `latency_ns` can be computed from other columns. If it is missing it is restored, and
    /// otherwise it is checked, which detects damage to those columns.
    fn check_or_restore_latency(&self, row: &mut Row) -> Result<()> {
        if !self.has_latency_terms {
            return Ok(());
        }
        let span = row
            .completed_ns
            .or(row.polled_ns)
            .zip(row.posted_ns)
            .and_then(|(done, posted)| done.checked_sub(posted));
        if !self.has_latency {
            row.latency_ns = span;
        } else if row.status == Status::Ok && span.is_some() && row.latency_ns != span {
            let [stated, span] = [row.latency_ns, span]
                .map(|time| time.map_or("nothing".to_owned(), |time| time.to_string()));
            return Err(Error::failed(format!(
                "latency_ns holds {stated}, but the row's own times give {span}"
            ))
            .help("a value was rounded, edited or moved: use the trace as cqtrace wrote it"));
        }
        Ok(())
    }
}

/// Restores a missing `completed_ns` from `posted_ns` and `latency_ns`. Otherwise the poll's time
/// would be taken for the completion of a row that the NIC stamped.
fn restore_completion(row: &mut Row) {
    let done = row
        .posted_ns
        .zip(row.latency_ns)
        .map(|(posted, latency)| posted + latency);
    row.completed_ns = done.filter(|&done| row.polled_ns.is_some_and(|polled| polled != done));
    row.polled_ns = row.polled_ns.filter(|_| done.is_some());
}
