//! For the tests that make up a run and report on it, and for the fuzzers.

pub use crate::error::{Error, ErrorKind, Result};
pub use crate::output::export::{ExportPaths, json::FORMAT as JSON_FORMAT};
pub use crate::output::run::{Verbosity, run_page, summary_text};
pub use crate::plan::{Direction, Op, Pattern, Plan, Side, Timestamps, WcField};
pub use crate::report::{Outputs, Source, finalise, report_on_bytes};
pub use crate::stats::{Distribution, Figures, Summary, Threshold, summarise};
pub use crate::sweep::expand_every_way;
pub use crate::trace::{
    Batch, ClockMethod, Evidence, HostInfo, NicClockInfo, PeerClock, PollingCost, Row, Rows,
    RunInfo, RunStatus, Setup, Status, StreamTotals, Warning, WarningKind,
};
pub use crate::units::{
    format_duration, format_size, parse_count, parse_duration, parse_rate, parse_size,
};
