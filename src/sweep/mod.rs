//! Many runs against one server: every combination of some flags' values. See `docs/sweeps.md`.

mod charts;
mod grid;
mod medians;
mod report;
mod runner;
mod store;
mod summary_csv;
mod values;

pub use self::grid::{Grid, MAX_RUNS, Parameter};
pub use self::report::{SweepResults, dry_run_text};
pub use self::runner::Sweep;
pub use self::values::{Scale, expand, expand_every_way};
