//! Puts records back in the trace's order, in bounded memory: sorted runs in a temporary file,
//! merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::input::scratch_error;
use super::record::RecordNumbering;
use crate::error::{Error, Result};
use crate::trace::{Row, Status};

/// Sorts as the trace does: by side, connection and direction; `seq`; a message before its repeats;
/// line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key([u64; 4]);

impl Key {
    pub fn of(row: &Row, line: u64) -> Self {
        let place = (row.side as u64) << 33 | u64::from(row.connection) << 1 | row.direction as u64;
        Self([
            place,
            row.seq,
            u64::from(row.status == Status::Duplicate),
            line,
        ])
    }

    /// Refuses a message that has two rows, which would count twice.
    pub fn check_after(&self, previous: &Self, numbering: RecordNumbering) -> Result<()> {
        match (previous.0, self.0) {
            ([place, seq, 0, first], [same_place, same_seq, 0, line])
                if (place, seq) == (same_place, same_seq) =>
            {
                Err(Error::failed(format!(
                    "{numbering} {line}: the same side, connection, direction and seq as {numbering} {first}"
                ))
                .help(
                    "remove the repeated row; if two traces were joined, report on each by itself",
                ))
            }
            _ => Ok(()),
        }
    }
}

/// These separate cells and records in the temporary file. The cells have already been validated,
/// so they contain neither.
const CELL_END: u8 = 0;
const RECORD_END: u8 = 1;

pub(super) struct Sorter {
    memory: usize,
    keys: Vec<(Key, Range<usize>)>,
    text: Vec<u8>,
    sorted: Sorted,
}

impl Sorter {
    pub const DEFAULT_MEMORY: usize = 12 << 20;

    pub fn new(memory: usize) -> Result<Self> {
        let sorted = Sorted {
            file: tempfile::tempfile().map_err(scratch_error)?,
            runs: Vec::new(),
        };
        Ok(Self {
            memory,
            keys: Vec::new(),
            text: Vec::new(),
            sorted,
        })
    }

    pub fn add<'a>(&mut self, key: Key, cells: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let start = self.text.len();
        for cell in cells {
            self.text.extend_from_slice(cell);
            self.text.push(CELL_END);
        }
        self.text.push(RECORD_END);
        self.keys.push((key, start..self.text.len()));
        if self.text.len() + size_of_val(&self.keys[..]) >= self.memory {
            self.spill().map_err(scratch_error)?;
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let start = self.sorted.runs.last().map_or(0, |run| run.end);
        self.sorted
            .runs
            .push(start..start + (self.keys.len() * size_of::<Key>() + self.text.len()) as u64);
        self.keys.sort_unstable_by_key(|(key, _)| *key);
        let mut file = BufWriter::with_capacity(1 << 16, &self.sorted.file);
        for (key, record) in self.keys.drain(..) {
            file.write_all(key.0.map(u64::to_ne_bytes).as_flattened())?;
            file.write_all(&self.text[record])?;
        }
        self.text.clear();
        file.flush()
    }

    pub fn finish(mut self) -> Result<Sorted> {
        self.spill().map_err(scratch_error)?;
        Ok(self.sorted)
    }
}

pub(super) struct Sorted {
    file: File,
    runs: Vec<Range<u64>>,
}

/// The unread part of one sorted run in the temporary file.
struct SortedRun<'a>(&'a File, Range<u64>);

impl Read for SortedRun<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.1.end - self.1.start).min(buffer.len() as u64) as usize;
        let read = self.0.read_at(&mut buffer[..wanted], self.1.start)?;
        self.1.start += read as u64;
        Ok(read)
    }
}

fn next_key(run: &mut impl BufRead) -> io::Result<Option<Key>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut words = [[0; 8]; 4];
    run.read_exact(words.as_flattened_mut())?;
    Ok(Some(Key(words.map(u64::from_ne_bytes))))
}

impl Sorted {
    pub fn for_each(
        &self,
        mut visit: impl FnMut(Key, &mut dyn Iterator<Item = &[u8]>) -> Result<()>,
    ) -> Result<()> {
        let buffer = (Sorter::DEFAULT_MEMORY / self.runs.len()).clamp(1 << 11, 1 << 16);
        let open =
            |run: &Range<u64>| BufReader::with_capacity(buffer, SortedRun(&self.file, run.clone()));
        let mut runs: Vec<_> = self.runs.iter().map(open).collect();
        let mut heads = BinaryHeap::new();
        for (number, run) in runs.iter_mut().enumerate() {
            heads.extend(
                next_key(run)
                    .map_err(scratch_error)?
                    .map(|key| Reverse((key, number))),
            );
        }
        let mut record = Vec::new();
        while let Some(Reverse((key, number))) = heads.pop() {
            record.clear();
            runs[number]
                .read_until(RECORD_END, &mut record)
                .map_err(scratch_error)?;
            record.pop();
            visit(key, &mut record.split(|&byte| byte == CELL_END))?;
            heads.extend(
                next_key(&mut runs[number])
                    .map_err(scratch_error)?
                    .map(|key| Reverse((key, number))),
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_runs_merge_into_one_order() {
        let mut numbers: Vec<u64> = (0..5000).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        let mut sorter = Sorter::new(4000).unwrap();
        for number in numbers {
            sorter
                .add(
                    Key([0, number, 0, 0]),
                    [b"", number.to_string().as_bytes()].into_iter(),
                )
                .unwrap();
        }
        let sorted = sorter.finish().unwrap();
        let mut seen = Vec::new();
        assert!(sorted.runs.len() > 50);
        let note = |_, cells: &mut dyn Iterator<Item = &[u8]>| {
            seen.push(
                str::from_utf8(cells.nth(1).unwrap())
                    .unwrap()
                    .parse::<u64>()
                    .unwrap(),
            );
            Ok(())
        };
        sorted.for_each(note).unwrap();
        assert_eq!(seen, (0..5000).collect::<Vec<_>>());
    }
}
