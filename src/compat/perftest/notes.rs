//! What the ends tell each other outside the runs.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::figures::RowFigures;
use super::pairing::Introduction;
use crate::error::{Error, Result};

/// Between runs, the client sends a note at least this often.
pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct ClientNote {
    /// A random number that tells the client's notes from another's.
    pub client: u64,
    pub content: NoteContent,
}

#[derive(Serialize, Deserialize)]
pub enum NoteContent {
    Hello(Box<Introduction>),
    /// With no entries, it only shows that the client is alive.
    Print(Vec<Entry>),
    /// The last entries, and why the test failed if it did.
    End(Vec<Entry>, Option<Error>),
}

/// The server introduces itself in answer to `Hello`. A `cqtrace serve` answers every note with null instead.
pub type NoteAnswer = Result<Option<Introduction>>;

/// A part of one end's output.
#[derive(Serialize, Deserialize)]
pub enum Entry {
    /// Lines for standard output.
    Text(String),
    Row(Box<RowEntry>),
    /// A sentence for standard error.
    Remark(String),
}

#[derive(Serialize, Deserialize)]
pub struct RowEntry {
    pub size: u32,
    pub figures: RowFigures,
    /// The banner, as `--out_json` has it.
    pub test_info: Map<String, Value>,
    /// How long ago the counted part of a timed run began and ended. The hosts' clocks may differ.
    pub window_ago: Option<[Duration; 2]>,
}
