//! The formats that a run can be saved in. To add one, write its file and list it in [`FORMATS`].

pub mod aligned;
pub mod csv;
mod decimal;
mod exports;
pub mod html;
pub mod json;
pub mod parquet;
mod paths;
pub mod perfetto;
mod row_writer;

use std::sync::Arc;

pub use self::exports::{Exports, Lines, PendingExports};
pub use self::paths::{ExportPaths, companion_of};
use super::OutputFile;
use crate::error::Result;
use crate::plan::Plan;
use crate::stats::Summary;
use crate::trace::{Column, Row};

/// Each gets a flag in every command that ends in a summary. `--help` shows them in this order.
pub const FORMATS: &[&Format] = &[
    &aligned::FORMAT,
    &csv::FORMAT,
    &parquet::FORMAT,
    &json::FORMAT,
    &html::FORMAT,
    &perfetto::FORMAT,
];

pub struct Format {
    /// The flag, without its dashes.
    pub flag: &'static str,
    pub help: &'static str,
    /// Whether the flag takes a file. If not, it is a switch that writes to standard output.
    pub takes_file: bool,
    pub content: Content,
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.flag == other.flag
    }
}

/// What a format is made from.
pub enum Content {
    Rows {
        /// Makes the encoder for these columns. The plan is unknown for a trace without its JSON.
        encoder: fn(&[Column], Option<&Plan>) -> RowEncoder,
        /// Whether the summary is saved beside the file, as `FILE.json`.
        has_companion: bool,
    },
    Summary {
        sink: SummarySink,
        needs: Needs,
    },
}

/// What a format needs in the summary. All but the first make the analysis slower.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Figures,
    /// Latency over time and the rows around the incidents, if there are rows.
    Charts,
    /// An excerpt of the rows, without which it cannot be made.
    Excerpt,
}

/// Encodes rows by appending to `out`. The caller compresses, writes and commits the bytes.
pub enum RowEncoder {
    Lines(Arc<dyn LineFormat>),
    Sink(Box<dyn RowSink>),
}

/// A format in which each row's bytes depend on that row alone, so that any thread can make them.
pub trait LineFormat: Send + Sync {
    fn header(&self, out: &mut Vec<u8>);

    fn lines(&self, rows: &[Row], out: &mut Vec<u8>);
}

/// A format that must be given every row in order.
pub trait RowSink: Send {
    fn row(&mut self, row: &Row, out: &mut Vec<u8>);

    /// Ends the file, once the summary is final.
    fn footer(self: Box<Self>, summary: &Summary, out: &mut Vec<u8>) -> Result<()>;
}

/// Writes a summary to a file, which the caller then commits.
pub type SummarySink = fn(&Summary, &mut OutputFile) -> Result<()>;
