//! What each of perftest's ends prints of a run.

use std::ops::Range;
use std::time::Duration;

use super::figures::{EndFigures, for_each_gap};
use super::line::CommandLine;
use super::notes::{Entry, RowEntry};
use super::text::{Banner, LIST_HEADING, list_line, table_heading};
use crate::clock::unix_now_ns;
use crate::error::Result;
use crate::peer::ConnectedQp;
use crate::plan::Side;
use crate::trace::{RunInfo, Trace};
use crate::units::format_plural;

/// Text is passed on in pieces of about this size, so that a long list takes little memory.
const PIECE_BYTES: usize = 16 << 10;

pub type EntrySink<'a> = &'a mut dyn FnMut(Entry) -> Result<()>;

/// Gathers lines into pieces.
struct TextPieces<'a> {
    sink: EntrySink<'a>,
    piece: String,
}

impl<'a> TextPieces<'a> {
    fn new(sink: EntrySink<'a>) -> Self {
        Self {
            sink,
            piece: String::new(),
        }
    }

    fn add(&mut self, lines: &str) -> Result<()> {
        self.piece += lines;
        if self.piece.len() > PIECE_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> Result<()> {
        if self.piece.is_empty() {
            return Ok(());
        }
        (self.sink)(Entry::Text(std::mem::take(&mut self.piece)))
    }
}

/// One end, with its line as [`super::pairing::Pairing::as_seen_by`] gives it.
pub struct EndResults {
    pub line: CommandLine,
    pub side: Side,
}

impl EndResults {
    /// Whether this end sees nothing of the messages, since they are one-sided and all the other's.
    fn is_only_a_target(&self) -> bool {
        let line = &self.line;
        self.side != line.active_side()
            && line.op.is_one_sided()
            && !(line.is_bidirectional || line.program.is_pingpong())
    }

    /// The side whose figures this end prints. A target repeats the other end's last bandwidth.
    fn reported_side(&self, is_last: bool) -> Option<Side> {
        if !self.is_only_a_target() {
            return Some(self.side);
        }
        (is_last && self.line.program.is_bandwidth()).then(|| self.side.other())
    }

    /// The banner and the table's heading.
    pub fn print_start(&self, info: &RunInfo, qps: &[ConnectedQp], sink: EntrySink) -> Result<()> {
        let banner = Banner::of(&self.line, self.side, info);
        let Some(banner) = banner.filter(|_| self.line.only_figure.is_none()) else {
            return Ok(());
        };
        let mut pieces = TextPieces::new(sink);
        for line in banner.text(qps).split_inclusive('\n') {
            pieces.add(line)?;
        }
        if self.reported_side(true).is_some() {
            pieces.add(&table_heading(&self.line))?;
        }
        pieces.flush()
    }

    /// `-U` and `-H`.
    fn print_samples(&self, trace: &Trace, figures: &EndFigures, sink: EntrySink) -> Result<()> {
        let line = &self.line;
        let Some(gaps) = figures
            .gaps
            .as_ref()
            .filter(|_| line.lists_sorted || line.lists_unsorted)
        else {
            return Ok(());
        };
        let mut pieces = TextPieces::new(sink);
        if line.lists_unsorted {
            pieces.add(LIST_HEADING)?;
            let mut number = 0;
            for_each_gap(trace, line, self.side, |sample| {
                number += 1;
                pieces.add(&list_line(number, sample))
            })?;
        }
        if line.lists_sorted {
            pieces.add(LIST_HEADING)?;
            for (number, sample) in (1..).zip(gaps.kept()) {
                pieces.add(&list_line(number, sample))?;
            }
        }
        if line.only_figure.is_none() {
            pieces.add(&table_heading(line))?;
        }
        pieces.flush()
    }

    /// The row of a complete run, and what it hides.
    pub fn print_row(&self, trace: &Trace, is_last: bool, sink: EntrySink) -> Result<()> {
        let Some(side) = self.reported_side(is_last) else {
            return Ok(());
        };
        let info = &trace.info;
        let figures = EndFigures::measure(trace, &self.line, side)?;
        self.print_samples(trace, &figures, sink)?;
        let banner = Banner::of(&self.line, self.side, info);
        sink(Entry::Row(Box::new(RowEntry {
            size: info.plan.size,
            figures: figures.row,
            test_info: banner.map(|banner| banner.test_info()).unwrap_or_default(),
            window_ago: figures.window_ns.map(|window| how_long_ago(info, window)),
        })))?;
        let mut remarks = figures.hidden.into_iter().chain(losses(info));
        remarks.try_for_each(|text| sink(self.remark(info, &text)))
    }

    /// Where a table has several sizes, a remark says which it is about.
    pub fn remark(&self, info: &RunInfo, text: &str) -> Entry {
        if self.line.all_sizes {
            Entry::Remark(format!("at {} bytes: {text}", info.plan.size))
        } else {
            Entry::Remark(text.to_owned())
        }
    }
}

fn how_long_ago(info: &RunInfo, window_ns: Range<i64>) -> [Duration; 2] {
    let now_ns = unix_now_ns() - info.started_unix_ns;
    let ago = |time_ns| Duration::from_nanos(now_ns.saturating_sub(time_ns).max(0) as u64);
    [window_ns.start, window_ns.end].map(ago)
}

/// The datagrams that never came. perftest's sender counts them as if they had.
fn losses(info: &RunInfo) -> impl Iterator<Item = String> {
    let lossy = info.totals.iter().filter(|totals| totals.lost > 0);
    lossy.map(|totals| {
        let sender = totals.side.other();
        let lost = format_plural(totals.lost, "datagram");
        format!("LOST: {lost} from the {sender}, which its own row counts as sent")
    })
}
