//! Checks that a saved trace and a saved summary describe the same run.

use crate::plan::{Direction, Side};
use crate::stats::{Distribution, Summary};
use crate::trace::Column;
use crate::trace::read::{Checksum, SavedTrace};

/// Whether `values` are consistent with being all of those that `original` describes or, unless
/// `whole`, a subset of them.
fn agrees(values: &Checksum, original: Option<Distribution>, whole: bool) -> bool {
    match (values.range, original) {
        (None, original) => !whole || original.is_none(),
        (Some(_), None) => false,
        (Some(range), Some(original)) if whole => {
            // A tool that rewrites JSON may keep only 15 digits.
            let is_same_mean = (values.sum as f64 / values.count as f64 - original.mean).abs()
                <= 1e-14 * original.mean.abs();
            (values.count, range) == (original.count, (original.min, original.max)) && is_same_mean
        }
        (Some((min, max)), Some(original)) => original.min <= min && max <= original.max,
    }
}

/// The number of the summary's rows that the trace lacks. The error describes a difference which
/// shows that the trace is not the summary's.
pub(super) fn missing_rows(trace: &SavedTrace, summary: &Summary) -> Result<u64, String> {
    let mut missing = 0u64;
    for (&side, &direction) in Side::ALL
        .iter()
        .flat_map(|side| Direction::ALL.iter().map(move |to| (side, to)))
    {
        let found = trace.contents(side, direction);
        let stream = summary.stream(side, direction);
        let original = stream
            .map(|stream| stream.figures.clone())
            .unwrap_or_default();
        let last_connection = stream
            .and_then(|stream| stream.connections.last())
            .map(|last| last.connection);
        if found.rows > original.rows {
            return Err(format!(
                "it has {} {side} {direction} rows, and the trace {}",
                original.rows, found.rows
            ));
        }
        if found.rows > 0 && last_connection.is_some_and(|last| found.last_connection > last) {
            return Err(format!("it has no connection {}", found.last_connection));
        }
        for (column, values, original_values) in [
            (Column::Latency, &found.latency, original.latency_ns),
            (Column::Rtt, &found.rtt, original.rtt_ns),
        ] {
            if (trace.has(column) || values.count > 0)
                && !agrees(values, original_values, found.rows == original.rows)
            {
                return Err(format!("{column} differs on {side} {direction}"));
            }
        }
        missing = missing.saturating_add(original.rows - found.rows);
    }
    Ok(missing)
}
