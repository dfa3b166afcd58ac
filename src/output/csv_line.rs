//! Rows as lines of the CSV. No cell comes from a user or the peer, so none needs quoting.
//!
//! Formatting numbers is most of an export's time. A column mostly stays close to its last value, so each remembers
//! the text of all but its last four digits, and those come from a table.

use crate::plan::{Direction, Side};
use crate::trace::{ExtraColumns, Row, Status};

/// More than every column at its widest.
const LINE_ROOM: usize = 1024;
/// More than a comma, a sign and any number.
const CELL_ROOM: usize = 24;
const MAX_COLUMNS: usize = 32;

static FOUR_DIGITS: [[u8; 4]; 10_000] = {
    let (mut table, mut at) = ([[b'0'; 4]; 10_000], 0);
    while at < 4 * table.len() {
        table[at / 4][at % 4] += (at / 4 / [1000, 100, 10, 1][at % 4] % 10) as u8;
        at += 1;
    }
    table
};

/// The start of a cell: its comma, and its number but for the last four digits.
#[derive(Clone, Copy)]
struct Stem {
    /// The number with those digits zero.
    base: u64,
    text: [u8; CELL_ROOM],
    length: usize,
}

impl Stem {
    #[cold]
    fn of(number: u64) -> Self {
        let (mut text, mut buffer) = ([b','; CELL_ROOM], itoa::Buffer::new());
        let digits = buffer.format(number / 10_000).as_bytes();
        text[1..=digits.len()].copy_from_slice(digits);
        Self {
            base: number - number % 10_000,
            text,
            length: 1 + digits.len(),
        }
    }
}

struct LineBuffer<'a> {
    room: &'a mut [u8; LINE_ROOM + CELL_ROOM],
    length: usize,
    stems: &'a mut [Stem; MAX_COLUMNS],
    column: usize,
}

impl LineBuffer<'_> {
    /// Writes all of `bytes` and keeps `count`, since a copy of fixed length is the cheaper.
    #[inline(always)]
    fn push_first(&mut self, count: usize, bytes: &[u8]) {
        // The remainder changes nothing, but spares a bounds check.
        self.room[self.length % LINE_ROOM..][..bytes.len()].copy_from_slice(bytes);
        self.length += count;
    }

    #[inline(always)]
    fn push(&mut self, bytes: &[u8]) {
        self.push_first(bytes.len(), bytes);
    }

    #[inline(always)]
    fn unsigned(&mut self, number: u64) {
        if let Some(&digits) = usize::try_from(number)
            .ok()
            .and_then(|small| FOUR_DIGITS.get(small))
        {
            let zeros =
                (u32::from_le_bytes(digits) ^ u32::from_le_bytes(*b"000\0")).trailing_zeros() / 8;
            let cell = u64::from(u32::from_le_bytes(digits) >> (8 * zeros)) << 8 | u64::from(b',');
            return self.push_first(5 - zeros as usize, &cell.to_le_bytes());
        }
        let stem = &mut self.stems[self.column % MAX_COLUMNS];
        if number < stem.base || number - stem.base >= 10_000 {
            *stem = Stem::of(number);
        }
        let Stem { base, text, length } = *stem;
        self.push_first(length, &text);
        self.push(&FOUR_DIGITS[(number - base) as usize]);
    }

    #[inline(always)]
    fn cell(&mut self, value: Option<impl Into<i128>>) {
        self.column += 1;
        match value.map(Into::into) {
            None => self.push(b","),
            Some(value @ 0..) => self.unsigned(value as u64),
            Some(value) => {
                self.push(b",");
                self.push(itoa::Buffer::new().format(value as i64).as_bytes());
            }
        }
    }

    #[inline(always)]
    fn word(&mut self, word: &str) {
        self.push(b",");
        self.push(word.as_bytes());
    }

    #[inline(always)]
    fn write(mut self, row: &Row, extras: &ExtraColumns) -> usize {
        self.push(if row.side == Side::Client {
            b"client"
        } else {
            b"server"
        });
        self.cell(Some(row.connection));
        self.push(if row.direction == Direction::Tx {
            b",tx"
        } else {
            b",rx"
        });
        self.cell(Some(row.seq));
        self.cell(Some(row.bytes));
        if matches!(row.status, Status::Ok) {
            self.word(Status::Ok.name())
        } else {
            self.word(row.status.name())
        }
        self.cell(row.in_flight);
        self.cell(row.batch.map(|batch| batch.number));
        self.cell(row.batch.map(|batch| batch.index));
        self.cell(row.batch.map(|batch| batch.size));
        self.cell(row.scheduled_ns);
        self.cell(row.posted_ns);
        self.cell(row.completed_ns);
        self.cell(row.nic_ticks);
        self.cell(row.polled_ns);
        self.cell(row.latency_ns);
        self.cell(row.clock_bound_ns);
        self.cell(row.rtt_ns);
        if extras.nic_elapsed {
            self.cell(row.nic_elapsed_ns);
        }
        if extras.expected {
            self.cell(row.expected.map(u8::from));
        }
        for &field in &extras.wc {
            self.cell(row.wc.get(field));
        }
        self.push(b"\n");
        self.length
    }
}

pub(super) struct CsvLines {
    text: Vec<u8>,
    stems: [Stem; MAX_COLUMNS],
}

impl Default for CsvLines {
    fn default() -> Self {
        Self {
            text: Vec::new(),
            stems: [Stem::of(10_000); MAX_COLUMNS],
        }
    }
}

impl CsvLines {
    pub fn of(&mut self, row: &Row, extras: &ExtraColumns) -> &[u8] {
        let mut length = 0;
        length += self.write_at(length, row, extras);
        &self.text[..length]
    }

    #[inline(never)]
    fn write_at(&mut self, start: usize, row: &Row, extras: &ExtraColumns) -> usize {
        if self.text.len() < start + LINE_ROOM + CELL_ROOM {
            self.text.resize(start + LINE_ROOM + CELL_ROOM, 0);
        }
        let room = self.text[start..]
            .first_chunk_mut()
            .expect("it has just been given room");
        LineBuffer {
            room,
            length: 0,
            stems: &mut self.stems,
            column: 0,
        }
        .write(row, extras)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_written_as_the_standard_library_writes_them() {
        let edges = (0..20).flat_map(|power| [10i128.pow(power) - 1, 10i128.pow(power)]);
        // Every value that a group of four digits can have, in each group.
        let groups =
            (0..10_000).flat_map(|group| [group, group * 10_001, -group * 1_0001_0001_0001]);
        let neighbours = (99_990..130_010).chain((99_990..130_010).rev());
        let mut stems = CsvLines::default().stems;
        for number in
            edges
                .chain(groups)
                .chain(neighbours)
                .chain([u64::MAX.into(), 10_000, i64::MIN.into()])
        {
            let mut line = LineBuffer {
                room: &mut [0; LINE_ROOM + CELL_ROOM],
                length: 0,
                stems: &mut stems,
                column: 0,
            };
            line.cell(Some(number));
            assert_eq!(&line.room[..line.length], format!(",{number}").as_bytes());
        }
    }
}
