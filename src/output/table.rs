//! A table of text, for the terminal or a page.

use super::console::{BOLD, plain};

/// A longer cell shifts only its own line.
const MAX_PADDED: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// How many columns, from the first, hold words. The others hold figures and align right.
    pub word_columns: usize,
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            header: header.into_iter().map(Into::into).collect(),
            rows: Vec::new(),
            word_columns: 1,
        }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        self.rows.push(cells.into_iter().map(Into::into).collect());
    }

    /// Leaves out the columns in which every cell is empty.
    #[must_use]
    pub fn without_empty_columns(mut self) -> Self {
        for column in (0..self.header.len()).rev() {
            if self
                .rows
                .iter()
                .all(|row| row.get(column).is_none_or(String::is_empty))
            {
                let lines = self
                    .rows
                    .iter_mut()
                    .chain([&mut self.header])
                    .filter(|line| column < line.len());
                lines.for_each(|line| drop(line.remove(column)));
                self.word_columns -= usize::from(column < self.word_columns);
            }
        }
        self
    }

    /// Aligned lines under a bold header, for `output::print`. Control characters are spelled out.
    pub fn to_text(&self) -> String {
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
