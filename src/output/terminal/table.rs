//! A table as aligned lines.

use super::console::{BOLD, plain};
use crate::output::Table;

/// A longer cell does not widen its column, and so shifts only its own line.
const MAX_PADDED: usize = 100;

impl Table {
    /// Aligned lines under a bold header. Control characters are escaped.
    pub(super) fn to_text(&self) -> String {
        let lines = [&self.header].into_iter().chain(&self.rows);
        let lines: Vec<Vec<String>> = lines
            .map(|line| line.iter().map(|cell| plain(cell)).collect())
            .collect();
        let width = |column: usize| {
            lines
                .iter()
                .filter_map(|line| Some(line.get(column)?.chars().count()))
                .max()
        };
        let widths: Vec<usize> = (0..).map_while(width).collect();
        let mut text = String::new();
        for (number, line) in lines.iter().enumerate() {
            let cells = line
                .iter()
                .zip(&widths)
                .enumerate()
                .map(|(column, (cell, &width))| {
                    let width = width.min(MAX_PADDED);
                    if column < self.word_columns {
                        format!("{cell:<width$}")
                    } else {
                        format!("{cell:>width$}")
                    }
                });
            let line = cells.collect::<Vec<_>>().join("  ");
            text += &if number == 0 {
                format!("{BOLD}{}{BOLD:#}\n", line.trim_end())
            } else {
                format!("{}\n", line.trim_end())
            };
        }
        text
    }
}
