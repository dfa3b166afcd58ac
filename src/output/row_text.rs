//! Rows as text: the CSV, and `--print`'s aligned lines.

use std::io::{self, Write};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use super::OutputFile;
use super::csv_line::CsvLines;
use crate::error::{Error, Result};
use crate::trace::{ExtraColumns, Row};

const CHUNK_BYTES: usize = 1 << 18;
const QUEUED_CHUNKS: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum RowFormat {
    Csv,
    /// `scheduled` and `rtt` say whether those columns are worth their room.
    Aligned {
        scheduled: bool,
        rtt: bool,
    },
}

/// Formats rows, and hands them to a thread that compresses and writes them. It keeps a failure to
/// itself until the end, so that the pass goes on for the other exports.
pub(super) struct RowWriter<'a> {
    format: RowFormat,
    extras: &'a ExtraColumns,
    text: Vec<u8>,
    csv: CsvLines,
    /// `None` once the thread has failed, or nobody reads.
    chunks: Option<SyncSender<Vec<u8>>>,
    thread: io::Result<JoinHandle<Result<OutputFile>>>,
}

impl<'a> RowWriter<'a> {
    pub fn new(mut file: OutputFile, format: RowFormat, extras: &'a ExtraColumns) -> Self {
        let header = match format {
            RowFormat::Csv => extras.header().join(","),
            RowFormat::Aligned { scheduled, rtt } => aligned_header(scheduled, rtt, extras),
        };
        let (chunks, queue) = sync_channel::<Vec<u8>>(QUEUED_CHUNKS);
        let write = move || {
            while let (false, Ok(chunk)) = (file.is_unread(), queue.recv()) {
                file.append(&chunk)?;
            }
            Ok(file)
        };
        let thread = thread::Builder::new()
            .name("export".to_owned())
            .spawn(write);
        Self {
            format,
            extras,
            text: (header + "\n").into_bytes(),
            csv: CsvLines::default(),
            chunks: Some(chunks),
            thread,
        }
    }

    #[inline(never)]
    pub fn write(&mut self, row: &Row) {
        if self.chunks.is_none() {
            return;
        }
        match self.format {
            RowFormat::Csv => self.text.extend_from_slice(self.csv.of(row, self.extras)),
            RowFormat::Aligned { scheduled, rtt } => {
                aligned_line(&mut self.text, row, scheduled, rtt, self.extras)
            }
        }
        if self.text.len() >= CHUNK_BYTES {
            self.hand_over();
        }
    }

    fn hand_over(&mut self) {
        let chunk = std::mem::replace(&mut self.text, Vec::with_capacity(2 * CHUNK_BYTES));
        self.chunks = self
            .chunks
            .take()
            .filter(|chunks| chunks.send(chunk).is_ok());
    }

    /// The file, written but not yet committed.
    pub fn finish(mut self) -> Result<OutputFile> {
        self.hand_over();
        drop(self.chunks);
        let thread = self.thread.map_err(|cause| {
            Error::failed(format!("cannot start a thread to write the rows: {cause}"))
                .help("raise `ulimit -u`")
        })?;
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Widths: a moment holds a day, and a span ten seconds, before the line shifts.
const MOMENT: usize = 15;
const SPAN: usize = 12;
const WC: usize = 18;

fn aligned_header(scheduled: bool, rtt: bool, extras: &ExtraColumns) -> String {
    let columns = [
        (scheduled, "scheduled_us", MOMENT),
        (true, "posted_us", MOMENT),
        (true, "completed_us", MOMENT),
        (true, "polled_us", MOMENT),
        (true, "latency_us", SPAN),
        (true, "bound_us", SPAN),
        (rtt, "rtt_us", SPAN),
        (extras.nic_elapsed, "nic_elapsed_us", MOMENT),
        (extras.expected, "expected", 8),
    ];
    let mut header = format!("side   {:>5} dir {:>9} {:>8}", "conn", "seq", "bytes");
    header.extend(
        columns
            .iter()
            .filter(|column| column.0)
            .map(|(_, name, width)| format!(" {name:>width$}")),
    );
    header.extend(
        extras
            .wc
            .iter()
            .map(|&field| format!(" {:>WC$}", ExtraColumns::wc_name(field))),
    );
    header + "  status"
}

fn right_aligned(text: &mut Vec<u8>, width: usize, cell: &str) {
    text.resize(text.len() + 1 + width.saturating_sub(cell.len()), b' ');
    text.extend_from_slice(cell.as_bytes());
}

/// To the nanosecond, without floating point.
fn microseconds(text: &mut Vec<u8>, width: usize, nanos: Option<i64>) {
    let Some(nanos) = nanos else {
        return right_aligned(text, width, "-");
    };
    let mut buffer = itoa::Buffer::new();
    let whole = if (-999..0).contains(&nanos) {
        "-0"
    } else {
        buffer.format(nanos / 1000)
    };
    right_aligned(text, width - 4, whole);
    let digit = |unit: u64| b'0' + (nanos.unsigned_abs() / unit % 10) as u8;
    text.extend_from_slice(&[b'.', digit(100), digit(10), digit(1)]);
}

fn aligned_line(text: &mut Vec<u8>, row: &Row, scheduled: bool, rtt: bool, extras: &ExtraColumns) {
    // Writing to memory cannot fail.
    let _ = write!(
        text,
        "{} {:>5} {:>3} {:>9} {:>8}",
        row.side, row.connection, row.direction, row.seq, row.bytes
    );
    let times = [
        (scheduled, row.scheduled_ns, MOMENT),
        (true, row.posted_ns, MOMENT),
        (true, row.completed_ns, MOMENT),
        (true, row.polled_ns, MOMENT),
        (true, row.latency_ns, SPAN),
        (true, row.clock_bound_ns, SPAN),
        (rtt, row.rtt_ns, SPAN),
        (extras.nic_elapsed, row.nic_elapsed_ns, MOMENT),
    ];
    for (_, nanos, width) in times.into_iter().filter(|time| time.0) {
        microseconds(text, width, nanos);
    }
    if extras.expected {
        right_aligned(
            text,
            8,
            row.expected
                .map_or("-", |expected| if expected { "yes" } else { "no" }),
        );
    }
    for &field in &extras.wc {
        let mut buffer = itoa::Buffer::new();
        right_aligned(
            text,
            WC,
            row.wc.get(field).map_or("-", |value| buffer.format(value)),
        );
    }
    let _ = writeln!(text, "  {}", row.status.name());
}
