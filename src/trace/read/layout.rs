//! Which cell holds which column, and the row that a record's cells make.

use super::cells::{Flaw, whole_number};
use super::records::Records;
use crate::error::{Error, Result};
use crate::plan::{Direction, Side, WcField};
use crate::trace::{Batch, Column, ExtraColumns, Row, Status, Warning};

const REQUIRED: [Column; 6] = [
    Column::Side,
    Column::Connection,
    Column::Direction,
    Column::Seq,
    Column::Bytes,
    Column::Status,
];
const TIMES: [Column; 7] = [
    Column::Scheduled,
    Column::Posted,
    Column::Completed,
    Column::Polled,
    Column::Latency,
    Column::ClockBound,
    Column::Rtt,
];
/// As many as a plan can have. Each costs memory in the summary.
const MAX_CONNECTIONS: u32 = 16_384;
const USE_THE_ORIGINAL: &str = "mend or remove that line, or use the trace as cqtrace wrote it";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Column(Column),
    Wc(WcField),
}

impl Field {
    fn name(self) -> String {
        match self {
            Self::Column(column) => column.to_string(),
            Self::Wc(field) => ExtraColumns::wc_name(field),
        }
    }
}

/// Case, spaces and punctuation do not matter: `Latency (ns)` is `latency_ns`.
pub(super) fn field_named(name: &[u8]) -> Option<Field> {
    let letters = |name: &[u8]| -> Vec<u8> {
        // Other scripts' letters count, or `latency_µs` could pass for something else.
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
    let mut fields = Column::ALL
        .iter()
        .copied()
        .map(Field::Column)
        .chain(WcField::ALL.iter().copied().map(Field::Wc));
    fields.find(|field| !name.is_empty() && letters(field.name().as_bytes()) == name)
}

pub(super) struct CsvLayout {
    /// `None` for a column that someone added.
    fields: Vec<Option<Field>>,
    delimiter: u8,
    /// Whether the file has every column that `latency_ns` is made from.
    has_latency_terms: bool,
    has_latency: bool,
    has_completed: bool,
}

fn named<T: Copy>(cell: &[u8], all: &[T], name: fn(T) -> &'static str) -> Option<T> {
    all.iter()
        .copied()
        .find(|&choice| name(choice).as_bytes().eq_ignore_ascii_case(cell))
}

fn status_named(cell: &[u8]) -> Option<Status> {
    if cell == b"ok" {
        Some(Status::Ok)
    } else {
        Status::from_name(str::from_utf8(cell).ok()?)
    }
}

fn fit<T: TryFrom<i128>>(number: Option<i128>) -> Result<Option<T>, Flaw> {
    number
        .map(|number| T::try_from(number).map_err(|_| Flaw::OutOfRange))
        .transpose()
}

/// Within 36 years, so that sums and differences cannot overflow.
fn time(number: Option<i128>) -> Result<Option<i64>, Flaw> {
    fit(number).and_then(|time: Option<i64>| match time {
        Some(time) if time.unsigned_abs() > 1 << 60 => Err(Flaw::OutOfRange),
        time => Ok(time),
    })
}

#[cold]
fn bad_cell(field: Field, cell: &[u8], flaw: Flaw) -> Error {
    if field_named(cell) == Some(field) {
        return Error::failed("a second header row: two traces seem to have been joined")
            .help("report on each by itself");
    }
    let (problem, help) = match (field, flaw) {
        _ if cell.is_empty() => {
            return Error::failed(format!("{} is empty", field.name())).help(USE_THE_ORIGINAL);
        }
        (Field::Column(Column::Side), _) => ("is neither client nor server", USE_THE_ORIGINAL),
        (Field::Column(Column::Direction), _) => ("is neither tx nor rx", USE_THE_ORIGINAL),
        (Field::Column(Column::Status), _) => {
            ("is not a status that cqtrace writes", USE_THE_ORIGINAL)
        }
        (_, Flaw::NotWhole) => ("is not a whole number", USE_THE_ORIGINAL),
        (_, Flaw::OutOfRange) => ("is out of range", USE_THE_ORIGINAL),
        (_, Flaw::Rounded) => (
            "has lost precision",
            "save it again from the original, with all the digits of each number",
        ),
        (_, Flaw::Ambiguous) => (
            "is ambiguous: its mark could set off thousands or decimals",
            "save it without separators or decimals",
        ),
    };
    let shown: String = String::from_utf8_lossy(cell).chars().take(40).collect();
    Error::failed(format!("{} '{shown}' {problem}", field.name())).help(help)
}

impl CsvLayout {
    pub fn of(header: &Records<'_>) -> Result<Self> {
        let fields: Vec<_> = header.cells().map(field_named).collect();
        let has = |column| fields.contains(&Some(Field::Column(column)));
        let known: Vec<Field> = fields.iter().flatten().copied().collect();
        if let Some((_, twice)) = known
            .iter()
            .enumerate()
            .find(|&(at, field)| known[..at].contains(field))
        {
            return Err(
                Error::failed(format!("two columns are named {}", twice.name()))
                    .help("rename or remove one"),
            );
        }
        if let Some(missing) = REQUIRED.into_iter().find(|&column| !has(column)) {
            return Err(Error::failed(format!("the header has no {missing} column"))
                .help("keep at least side, connection, direction, seq, bytes and status"));
        }
        let has_latency_terms = [Column::Posted, Column::Completed, Column::Polled]
            .into_iter()
            .all(has);
        Ok(Self {
            has_latency_terms,
            has_latency: has(Column::Latency),
            has_completed: has(Column::Completed),
            delimiter: header.delimiter,
            fields,
        })
    }

    pub fn has(&self, column: Column) -> bool {
        self.fields.contains(&Some(Field::Column(column)))
    }

    pub fn extras(&self) -> ExtraColumns {
        let wc = WcField::ALL
            .iter()
            .copied()
            .filter(|&field| self.fields.contains(&Some(Field::Wc(field))));
        ExtraColumns {
            nic_elapsed: self.has(Column::NicElapsed),
            expected: self.has(Column::Expected),
            wc: wc.collect(),
        }
    }

    pub fn notices(&self) -> Vec<Warning> {
        let latency_ties = [
            Column::Posted,
            Column::Completed,
            Column::Polled,
            Column::Latency,
        ];
        let follows_from_the_others = |column| {
            matches!(column, Column::Latency | Column::Completed)
                && latency_ties
                    .into_iter()
                    .all(|other| other == column || self.has(other))
        };
        let is_lost = |&column: &Column| !self.has(column) && !follows_from_the_others(column);
        let lost: Vec<_> = TIMES
            .into_iter()
            .filter(is_lost)
            .map(Column::name)
            .collect();
        let notice = Warning {
            code: "missing-columns".to_owned(),
            message: format!(
                "the trace has no {}, so what depends on that counts as not measured",
                lost.join(" or ")
            ),
            remedy: "keep those columns, under the names that cqtrace gave them".to_owned(),
        };
        if lost.is_empty() {
            Vec::new()
        } else {
            vec![notice]
        }
    }

    /// A row may lack its last cells, since spreadsheets drop empty ones, unless the file ends in it.
    pub fn check_length(&self, record: &Records<'_>, notices: &mut Vec<Warning>) -> Result<()> {
        let (cells, columns) = (record.cells().len(), self.fields.len());
        if cells > columns
            && record
                .cells()
                .skip(columns)
                .any(|cell| !cell.trim_ascii().is_empty())
        {
            return Err(
                Error::failed(format!("{cells} cells under a header of {columns}"))
                    .help(USE_THE_ORIGINAL),
            );
        }
        if !record.is_terminated && self.fields.iter().skip(cells).any(Option::is_some) {
            return Err(
                Error::failed("the file is cut off in the middle of this row")
                    .help("copy it again"),
            );
        }
        if !record.is_terminated
            && record
                .cells()
                .zip(&self.fields)
                .last()
                .is_some_and(|(cell, field)| !cell.is_empty() && field.is_some())
        {
            notices.push(Warning {
                code: "unfinished-line".to_owned(),
                message: format!(
                    "line {} has no line end, so its last value may be cut off",
                    record.line()
                ),
                remedy: "if the file is whole, add one".to_owned(),
            });
        }
        Ok(())
    }

    /// The record's cells, with those of added columns emptied.
    pub fn known_cells<'a>(&self, record: &'a Records<'_>) -> impl Iterator<Item = &'a [u8]> {
        record.cells().zip(&self.fields).map(|(cell, field)| {
            if field.is_some() {
                cell.trim_ascii()
            } else {
                &[]
            }
        })
    }

    /// Fills `row`. Returns the name of a column that was left empty because it has lost precision.
    pub fn read<'a>(
        &self,
        cells: impl Iterator<Item = &'a [u8]>,
        row: &mut Row,
    ) -> Result<Option<String>> {
        let (mut batch, mut rounded) = ([None; 3], None);
        row.wc.clear();
        for (cell, &field) in cells.chain(std::iter::repeat(&[][..])).zip(&self.fields) {
            let (Some(field), cell) = (field, cell.trim_ascii()) else {
                continue;
            };
            match self.read_cell(field, cell, row, &mut batch) {
                Ok(()) => {}
                // These are 64 bits wide, so they suffer first, and no statistic needs them.
                Err(Flaw::Rounded)
                    if matches!(field, Field::Wc(_) | Field::Column(Column::NicTicks)) =>
                {
                    row.nic_ticks = row.nic_ticks.filter(|_| matches!(field, Field::Wc(_)));
                    rounded = Some(field.name());
                }
                Err(flaw) => return Err(bad_cell(field, cell, flaw)),
            }
        }
        row.batch = match batch {
            [Some(number), Some(index), Some(size)] => Some(Batch {
                number,
                index: index as u32,
                size: size as u32,
            }),
            _ => None,
        };
        if !self.has_completed {
            restore_completion(row);
        }
        self.settle_latency(row)?;
        Ok(rounded)
    }

    #[inline(always)]
    fn read_cell(
        &self,
        field: Field,
        cell: &[u8],
        row: &mut Row,
        batch: &mut [Option<u64>; 3],
    ) -> Result<(), Flaw> {
        let number = || whole_number(cell, self.delimiter);
        let column = match field {
            Field::Column(column) => column,
            Field::Wc(field) => {
                return fit(number()?)
                    .map(|value| value.into_iter().for_each(|value| row.wc.set(field, value)));
            }
        };
        match column {
            Column::Side => row.side = named(cell, Side::ALL, Side::name).ok_or(Flaw::NotWhole)?,
            Column::Direction => {
                row.direction =
                    named(cell, Direction::ALL, Direction::name).ok_or(Flaw::NotWhole)?
            }
            Column::Status => row.status = status_named(cell).ok_or(Flaw::NotWhole)?,
            Column::Connection => {
                let connection = fit(number()?)?.ok_or(Flaw::NotWhole)?;
                row.connection = Some(connection)
                    .filter(|&number| number < MAX_CONNECTIONS)
                    .ok_or(Flaw::OutOfRange)?;
            }
            Column::Seq => row.seq = fit(number()?)?.ok_or(Flaw::NotWhole)?,
            Column::Bytes => row.bytes = fit(number()?)?.ok_or(Flaw::NotWhole)?,
            Column::InFlight => row.in_flight = fit(number()?)?,
            Column::Batch => batch[0] = fit(number()?)?,
            Column::BatchIndex => batch[1] = fit::<u32>(number()?)?.map(u64::from),
            Column::BatchSize => batch[2] = fit::<u32>(number()?)?.map(u64::from),
            Column::Scheduled => row.scheduled_ns = time(number()?)?,
            Column::Posted => row.posted_ns = time(number()?)?,
            Column::Completed => row.completed_ns = time(number()?)?,
            Column::NicTicks => row.nic_ticks = fit(number()?)?,
            Column::Polled => row.polled_ns = time(number()?)?,
            Column::Latency => row.latency_ns = time(number()?)?,
            Column::ClockBound => row.clock_bound_ns = time(number()?)?,
            Column::Rtt => row.rtt_ns = time(number()?)?,
            Column::NicElapsed => row.nic_elapsed_ns = fit(number()?)?,
            Column::Expected if cell.eq_ignore_ascii_case(b"true") => row.expected = Some(true),
            Column::Expected if cell.eq_ignore_ascii_case(b"false") => row.expected = Some(false),
            Column::Expected => row.expected = fit::<u8>(number()?)?.map(|number| number != 0),
        }
        Ok(())
    }

    /// `latency_ns` follows from other columns, so it can be restored, and it shows up damage to them.
    fn settle_latency(&self, row: &mut Row) -> Result<()> {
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

/// Without `completed_ns`, the poll would pass for the completion of a row that the NIC stamped. The latency tells.
fn restore_completion(row: &mut Row) {
    let done = row
        .posted_ns
        .zip(row.latency_ns)
        .map(|(posted, latency)| posted + latency);
    row.completed_ns = done.filter(|&done| row.polled_ns.is_some_and(|polled| polled != done));
    row.polled_ns = row.polled_ns.filter(|_| done.is_some());
}
