//! The trace's columns. Every writer and the reader work from the one list here.

use std::fmt;

use super::read::{CellText, Flaw};
use super::{Batch, Row, RunInfo};
use crate::plan::{Direction, Pattern, Plan, Side, WcField};

/// What a row holds in one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellValue {
    /// Not measured.
    Empty,
    /// Fixed text, which never needs quoting in a CSV.
    Word(&'static str),
    Number(u64),
    Nanos(i64),
    Flag(bool),
}

/// A column's type, in the formats that have types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    Word,
    /// Never negative, but stored with a sign so that users can subtract one from another.
    Count,
    /// A device's own value, which can use all 64 bits.
    Raw,
    Nanos,
    Flag,
}

fn number(value: Option<impl Into<u64>>) -> CellValue {
    value.map_or(CellValue::Empty, |value| CellValue::Number(value.into()))
}

fn nanos(value: Option<i64>) -> CellValue {
    value.map_or(CellValue::Empty, CellValue::Nanos)
}

/// When a column is written, and what the reader does if a file lacks it.
#[derive(Clone, Copy)]
pub(super) enum Presence {
    /// Always written. The reader refuses a file without it.
    Required,
    /// Always written. Statistics use it, so the reader warns of a file without it.
    WarnIfMissing,
    /// Always written. The reader does not need it.
    Optional,
    /// Written only for the runs that pass this test.
    OnlyIf(fn(&RunInfo, Column) -> bool),
}

/// Whether `--print` shows a column, with what heading, and how wide.
enum Printed {
    No,
    /// `side` starts each line and `status` ends it, so they need no width.
    AtEdge,
    As(&'static str, usize),
    /// Left out if the plan is known and fails the test, since the column would be empty.
    If(fn(&Plan) -> bool, &'static str, usize),
}

/// Holds a day in microseconds.
const TIMESTAMP_WIDTH: usize = 15;
/// Holds ten seconds in microseconds.
const DURATION_WIDTH: usize = 12;
const WC_WIDTH: usize = 18;

/// Declares [`Column`] from the list below, and adds a column for each [`WcField`].
macro_rules! columns {
    ($($variant:ident {
        name: $name:literal,
        kind: $kind:expr,
        presence: $presence:expr,
        printed: $printed:expr,
        value: |$row:ident| $value:expr,
        read: |$target:ident, $cell:ident| $read:expr,
    })+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Column {
            $($variant,)+
            /// A field of the work completion, from `--wc-fields`.
            Wc(WcField),
        }

        impl Column {
            /// All but the `wc_*` columns, which follow these.
            pub const LISTED: [Self; [$($name),+].len()] = [$(Self::$variant),+];

            /// Visits [`Column::LISTED`] with their indexes. Unlike a loop, it is compiled to code
            /// for each column in turn, with no jump that depends on the column.
            #[inline(always)]
            pub fn for_each_listed(mut visit: impl FnMut(usize, Self)) {
                enum Listed { $($variant,)+ }
                $(visit(Listed::$variant as usize, Self::$variant);)+
            }

            /// Every column, in the file's order.
            pub fn all() -> impl Iterator<Item = Self> {
                let wc = WcField::ALL.iter().copied().map(Self::Wc);
                Self::LISTED.into_iter().chain(wc)
            }

            pub fn kind(self) -> ColumnType {
                match self {
                    $(Self::$variant => $kind,)+
                    Self::Wc(_) => ColumnType::Raw,
                }
            }

            pub(super) fn presence(self) -> Presence {
                match self {
                    $(Self::$variant => $presence,)+
                    Self::Wc(_) => Presence::OnlyIf(is_requested_wc_field),
                }
            }

            /// The heading and width in `--print`'s lines, if it is one of their aligned columns.
            pub fn printed(self, plan: Option<&Plan>) -> Option<(String, usize)> {
                let printed = match self {
                    $(Self::$variant => $printed,)+
                    Self::Wc(_) => return Some((self.to_string(), WC_WIDTH)),
                };
                match printed {
                    Printed::No | Printed::AtEdge => None,
                    Printed::If(applies, ..) if !plan.is_none_or(applies) => None,
                    Printed::As(heading, width) | Printed::If(_, heading, width) => {
                        Some((heading.to_owned(), width))
                    }
                }
            }

            #[inline(always)]
            pub fn value(self, row: &Row) -> CellValue {
                match self {
                    $(Self::$variant => { let $row = row; $value })+
                    Self::Wc(field) => number(row.wc.get(field)),
                }
            }

            /// Stores a cell of a saved trace in `row`.
            #[inline(always)]
            pub(super) fn read(self, row: &mut Row, cell: CellText<'_>) -> Result<(), Flaw> {
                match self {
                    $(Self::$variant => { let $target = row; let $cell = cell; $read })+
                    Self::Wc(field) => {
                        if let Some(value) = cell.number()? {
                            row.wc.set(field, value);
                        }
                    }
                }
                Ok(())
            }
        }

        /// The column's name in the CSV's header.
        impl fmt::Display for Column {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => f.write_str($name),)+
                    Self::Wc(field) => write!(f, "wc_{}", field.name().replace('-', "_")),
                }
            }
        }
    };
}

// In the file's order. Add a new column at the end, since scripts may rely on the positions.
columns! {
    Side {
        name: "side",
        kind: ColumnType::Word,
        presence: Presence::Required,
        printed: Printed::AtEdge,
        value: |row| CellValue::Word(row.side.name()),
        read: |row, cell| row.side = cell.word(Side::ALL, Side::name, "client nor server")?,
    }
    Connection {
        name: "connection",
        kind: ColumnType::Count,
        presence: Presence::Required,
        printed: Printed::As("conn", 5),
        value: |row| CellValue::Number(row.connection.into()),
        read: |row, cell| row.connection = cell.connection()?,
    }
    Direction {
        name: "direction",
        kind: ColumnType::Word,
        presence: Presence::Required,
        printed: Printed::As("dir", 3),
        value: |row| CellValue::Word(row.direction.name()),
        read: |row, cell| row.direction = cell.word(Direction::ALL, Direction::name, "tx nor rx")?,
    }
    Seq {
        name: "seq",
        kind: ColumnType::Count,
        presence: Presence::Required,
        printed: Printed::As("seq", 9),
        value: |row| CellValue::Number(row.seq),
        read: |row, cell| row.seq = cell.required_number()?,
    }
    Bytes {
        name: "bytes",
        kind: ColumnType::Count,
        presence: Presence::Required,
        printed: Printed::As("bytes", 8),
        value: |row| CellValue::Number(row.bytes.into()),
        read: |row, cell| row.bytes = cell.required_number()?,
    }
    Status {
        name: "status",
        kind: ColumnType::Word,
        presence: Presence::Required,
        printed: Printed::AtEdge,
        value: |row| CellValue::Word(row.status.name()),
        read: |row, cell| row.status = cell.status()?,
    }
    InFlight {
        name: "in_flight",
        kind: ColumnType::Count,
        presence: Presence::Optional,
        printed: Printed::No,
        value: |row| number(row.in_flight),
        read: |row, cell| row.in_flight = cell.number()?,
    }
    Batch {
        name: "batch",
        kind: ColumnType::Count,
        presence: Presence::Optional,
        printed: Printed::No,
        value: |row| number(row.batch.map(|batch| batch.number)),
        read: |row, cell| set_batch_part(row, cell.number()?, |batch| &mut batch.number),
    }
    BatchIndex {
        name: "batch_index",
        kind: ColumnType::Count,
        presence: Presence::Optional,
        printed: Printed::No,
        value: |row| number(row.batch.map(|batch| batch.index)),
        read: |row, cell| set_batch_part(row, cell.number()?, |batch| &mut batch.index),
    }
    BatchSize {
        name: "batch_size",
        kind: ColumnType::Count,
        presence: Presence::Optional,
        printed: Printed::No,
        value: |row| number(row.batch.map(|batch| batch.size)),
        read: |row, cell| set_batch_part(row, cell.number()?, |batch| &mut batch.size),
    }
    Scheduled {
        name: "scheduled_ns",
        kind: ColumnType::Nanos,
        presence: Presence::WarnIfMissing,
        printed: Printed::If(|plan| plan.rate.is_some(), "scheduled_us", TIMESTAMP_WIDTH),
        value: |row| nanos(row.scheduled_ns),
        read: |row, cell| row.scheduled_ns = cell.time()?,
    }
    Posted {
        name: "posted_ns",
        kind: ColumnType::Nanos,
        presence: Presence::WarnIfMissing,
        printed: Printed::As("posted_us", TIMESTAMP_WIDTH),
        value: |row| nanos(row.posted_ns),
        read: |row, cell| row.posted_ns = cell.time()?,
    }
    Completed {
        name: "completed_ns",
        kind: ColumnType::Nanos,
        presence: Presence::WarnIfMissing,
        printed: Printed::As("completed_us", TIMESTAMP_WIDTH),
        value: |row| nanos(row.completed_ns),
        read: |row, cell| row.completed_ns = cell.time()?,
    }
    NicTicks {
        name: "nic_ticks",
        kind: ColumnType::Raw,
        presence: Presence::Optional,
        printed: Printed::No,
        value: |row| number(row.nic_ticks),
        read: |row, cell| row.nic_ticks = cell.number()?,
    }
    Polled {
        name: "polled_ns",
        kind: ColumnType::Nanos,
        presence: Presence::WarnIfMissing,
        printed: Printed::As("polled_us", TIMESTAMP_WIDTH),
        value: |row| nanos(row.polled_ns),
        read: |row, cell| row.polled_ns = cell.time()?,
    }
    Latency {
        name: "latency_ns",
        kind: ColumnType::Nanos,
        presence: Presence::WarnIfMissing,
        printed: Printed::As("latency_us", DURATION_WIDTH),
        value: |row| nanos(row.latency_ns),
        read: |row, cell| row.latency_ns = cell.time()?,
    }
    ClockBound {
        name: "clock_bound_ns",
        kind: ColumnType::Nanos,
        presence: Presence::WarnIfMissing,
        printed: Printed::As("bound_us", DURATION_WIDTH),
        value: |row| nanos(row.clock_bound_ns),
        read: |row, cell| row.clock_bound_ns = cell.time()?,
    }
    Rtt {
        name: "rtt_ns",
        kind: ColumnType::Nanos,
        presence: Presence::WarnIfMissing,
        printed: Printed::If(|plan| plan.pattern == Pattern::Pingpong, "rtt_us", DURATION_WIDTH),
        value: |row| nanos(row.rtt_ns),
        read: |row, cell| row.rtt_ns = cell.time()?,
    }
    NicElapsed {
        name: "nic_elapsed_ns",
        kind: ColumnType::Nanos,
        presence: Presence::OnlyIf(|info, _| has_unreadable_nic_clock(info)),
        printed: Printed::As("nic_elapsed_us", TIMESTAMP_WIDTH),
        value: |row| nanos(row.nic_elapsed_ns),
        read: |row, cell| row.nic_elapsed_ns = cell.number()?,
    }
    Expected {
        name: "expected",
        kind: ColumnType::Flag,
        presence: Presence::OnlyIf(|info, _| info.plan.op.is_tagged()),
        printed: Printed::As("expected", 8),
        value: |row| row.expected.map_or(CellValue::Empty, CellValue::Flag),
        read: |row, cell| row.expected = cell.flag()?,
    }
}

impl Column {
    /// The columns to write for a run.
    pub fn of_run(info: &RunInfo) -> Vec<Self> {
        let applies = |column: &Self| match column.presence() {
            Presence::OnlyIf(applies) => applies(info, *column),
            Presence::Required | Presence::WarnIfMissing | Presence::Optional => true,
        };
        Self::all().filter(applies).collect()
    }
}

fn has_unreadable_nic_clock(info: &RunInfo) -> bool {
    let hosts = Side::ALL.iter().filter_map(|&side| info.end(side));
    hosts
        .flat_map(|host| &host.nic_clock)
        .any(|clock| clock.measured_hz.is_none())
}

fn is_requested_wc_field(info: &RunInfo, column: Column) -> bool {
    matches!(column, Column::Wc(field) if info.plan.wc_fields.contains(&field))
}

/// The reader starts each row with a blank batch, which is kept only if all three parts have
/// values.
fn set_batch_part<T>(row: &mut Row, value: Option<T>, part: fn(&mut Batch) -> &mut T) {
    match (&mut row.batch, value) {
        (Some(batch), Some(value)) => *part(batch) = value,
        _ => row.batch = None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Guards a new column whose `value` and `read` name different fields, or whose `kind` is not
    /// its value's.
    #[test]
    fn each_column_gives_back_what_it_read_and_changes_no_other() {
        let blank = Row {
            batch: Some(Batch::default()),
            ..Row::new(Side::Client, 0, Direction::Tx)
        };
        for column in Column::all() {
            let (text, expected) = match column {
                Column::Side => ("server", CellValue::Word("server")),
                Column::Direction => ("rx", CellValue::Word("rx")),
                Column::Status => ("lost", CellValue::Word("lost")),
                _ => match column.kind() {
                    ColumnType::Word => panic!("{column} needs a case here"),
                    ColumnType::Flag => ("1", CellValue::Flag(true)),
                    ColumnType::Nanos => ("-7", CellValue::Nanos(-7)),
                    ColumnType::Count | ColumnType::Raw => ("7", CellValue::Number(7)),
                },
            };
            let mut row = blank.clone();
            let cell = CellText {
                bytes: text.as_bytes(),
                delimiter: b',',
            };
            column.read(&mut row, cell).unwrap();
            assert_eq!(column.value(&row), expected, "{column}");
            for other in Column::all().filter(|&other| other != column) {
                assert_eq!(
                    other.value(&row),
                    other.value(&blank),
                    "{column} changed {other}"
                );
            }
        }
    }
}
