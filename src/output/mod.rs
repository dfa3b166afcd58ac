//! Everything that is shown or saved.
//!
//! A result becomes a [`Document`], which `terminal` and `html` render. `run` builds the document
//! of one run, `export` has the formats that a run can be saved in, and `files` writes them safely.

mod changes;
mod document;
pub mod export;
mod files;
mod heat;
pub mod html;
mod metrics_file;
pub mod run;
mod summary_csv;
mod table;
mod terminal;
mod warning_summary;

pub use self::changes::{ChangeReport, Detail};
pub use self::document::{Block, Document, Note, listed};
pub use self::files::{LineFile, OutputFile, folder};
pub use self::heat::{HeatMap, Tile};
pub use self::metrics_file::MetricsFile;
pub use self::summary_csv::SummaryCsv;
pub use self::table::Table;
pub use self::terminal::{
    LiveConsole, Logger, ProgressDisplay, log, plain, print, print_error, print_to_stderr,
    print_warning, survey_text,
};
pub use self::warning_summary::WarningSummary;
