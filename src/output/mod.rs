//! Everything that is shown or saved: the terminal, CSV, JSON and HTML.

mod changes;
mod console;
mod csv_line;
mod devices;
mod exports;
mod file;
pub mod folder;
mod heat;
pub mod html;
mod logger;
mod notes;
pub mod overview;
mod row_text;
mod saved;
mod stream;
mod summary_csv;
mod summary_tables;
mod table;
mod terminal;

pub use self::changes::{ChangeReport, Detail};
pub use self::console::{ProgressDisplay, log, plain, print, print_error, print_warning};
pub use self::devices::survey_text;
pub use self::exports::{ExportPaths, Exports, Source, companion_of};
pub use self::file::OutputFile;
pub use self::heat::{HeatMap, Tile};
pub use self::logger::Logger;
pub use self::saved::{Companion, Saved, report_on_bytes};
pub use self::summary_csv::SummaryCsv;
pub use self::table::Table;
pub use self::terminal::summary_text;
