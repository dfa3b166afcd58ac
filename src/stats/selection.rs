//! A part of a run, as `report --from --to --connection` selects it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::window::TimeWindow;
use super::{Coverage, Summary};
use crate::explain::UsualTimes;
use crate::plan::{Direction, Side};
use crate::units::format_moment;

/// Which part of a run a summary describes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// From `from_ns` up to but not including `to_ns`. In a summary both are set or neither, and
    /// they lie within the run.
    pub from_ns: Option<i64>,
    pub to_ns: Option<i64>,
    /// In ascending order.
    pub connections: Option<Vec<u32>>,
}

impl Selection {
    pub fn has_connection(&self, connection: u32) -> bool {
        let listed = self.connections.as_ref();
        listed.is_none_or(|listed| listed.binary_search(&connection).is_ok())
    }

    pub fn has_time(&self, time_ns: i64) -> bool {
        self.from_ns.is_none_or(|from| from <= time_ns) && self.to_ns.is_none_or(|to| time_ns < to)
    }

    pub fn limits_time(&self) -> bool {
        self.from_ns.is_some() || self.to_ns.is_some()
    }

    pub(super) fn window(&self) -> Option<TimeWindow> {
        Some(TimeWindow {
            start_ns: self.from_ns?,
            end_ns: self.to_ns?,
        })
    }
}

/// `connection 3`, `connections 0,2-5`. The numbers are in ascending order.
pub fn format_connections(connections: &[u32]) -> String {
    const MAX_RANGES: usize = 8;
    let mut ranges = connections
        .chunk_by(|a, b| a.checked_add(1) == Some(*b))
        .map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        });
    let mut shown: Vec<_> = ranges.by_ref().take(MAX_RANGES).collect();
    shown.extend(ranges.next().map(|_| "…".to_owned()));
    let ending = if connections.len() == 1 { "" } else { "s" };
    format!("connection{ending} {}", shown.join(","))
}

/// `1.000000 s to 2.000000 s, connections 0-3`.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.limits_time().then(|| {
            let from = self.from_ns.map_or("the start".to_owned(), format_moment);
            let to = self.to_ns.map_or("the end".to_owned(), format_moment);
            format!("{from} to {to}")
        });
        let connections = self.connections.as_deref().map(format_connections);
        let parts: Vec<_> = time.into_iter().chain(connections).collect();
        f.write_str(&parts.join(", "))
    }
}

/// A selection, and what its rows can be trusted to show. The selected rows alone cannot tell a
/// stream that was idle from one that was not recorded.
#[derive(Clone, Debug)]
pub struct Scope {
    pub selection: Selection,
    /// The whole run's. Within an incident, slow would be usual.
    pub usual: UsualTimes,
    /// The streams whose rows give their counts, even if none of those rows is selected.
    counted: Vec<(Side, Direction)>,
    /// Those of them that have a row and its times for every message, and so a throughput.
    timed: Vec<(Side, Direction)>,
    /// Whether rows were removed after the selection was made. Its window may then be too long.
    has_lost_rows: bool,
}

impl Scope {
    /// `around` summarises all the rows that were selected from, or the same selection earlier.
    pub fn new(selection: Selection, around: &Summary) -> Self {
        let is_sampled = around.coverage == Coverage::Sampled
            || around.plan().is_some_and(|plan| plan.sample > 1);
        let counted = around.streams.iter().filter(|stream| {
            // Without rows, the counts of a whole run come from its totals.
            let is_from_rows = stream.figures.rows > 0 || around.selection.is_some();
            !is_sampled && is_from_rows && stream.figures.messages.is_some()
        });
        let timed = counted
            .clone()
            .filter(|stream| stream.figures.window_ns.is_some());
        Self {
            selection,
            usual: around.usual_times(),
            counted: counted.map(|of| (of.side, of.direction)).collect(),
            timed: timed.map(|of| (of.side, of.direction)).collect(),
            has_lost_rows: false,
        }
    }

    /// A selection that was saved, and has been filtered or cut off since.
    pub fn with_lost_rows(selection: Selection, saved: &Summary) -> Self {
        Self {
            selection,
            usual: saved.usual_times(),
            counted: Vec::new(),
            timed: Vec::new(),
            has_lost_rows: true,
        }
    }

    pub fn has_lost_rows(&self) -> bool {
        self.has_lost_rows
    }

    pub(super) fn is_counted(&self, side: Side, direction: Direction) -> bool {
        self.counted.contains(&(side, direction))
    }

    pub(super) fn is_timed(&self, side: Side, direction: Direction) -> bool {
        self.timed.contains(&(side, direction))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_are_listed_as_the_flag_takes_them() {
        assert_eq!(format_connections(&[3]), "connection 3");
        assert_eq!(format_connections(&[0, 2, 3, 4]), "connections 0,2-4");
        let even: Vec<u32> = (0..100).step_by(2).collect();
        assert_eq!(
            format_connections(&even),
            "connections 0,2,4,6,8,10,12,14,…"
        );
    }
}
