//! A figure for every pair of ranks, shaded by how much worse than typical it is.

use anstyle::Style;

use super::console::{BOLD, RED, YELLOW, plain};

/// With more ranks, a cell stands for a block of pairs and shows the worst of them.
const MAX_BLOCKS: usize = 40;
/// With up to this many, each cell has room for its value.
pub(super) const MAX_WITH_VALUES: usize = 8;
/// A cell's level is how many of these its ratio to the typical cost reaches.
pub(super) const LEVELS: [f64; 4] = [1.1, 1.25, 1.5, 2.0];
const SHADES: [char; 5] = ['·', '░', '▒', '▓', '█'];

/// In order of how much it matters.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Tile {
    /// No run was to be made.
    Blank,
    /// More is worse.
    Measured {
        cost: f64,
    },
    Missing,
}

pub(super) struct Cell {
    pub pair: (usize, usize),
    /// Nothing if it is missing.
    pub level: Option<usize>,
    pub value: String,
}

pub struct HeatMap {
    pub(super) title: String,
    pub(super) hosts: Vec<String>,
    /// Ranks along each side of a cell.
    pub(super) block: usize,
    pub(super) rows: Vec<Vec<Option<Cell>>>,
}

impl HeatMap {
    pub fn new(
        title: String,
        hosts: Vec<String>,
        typical: f64,
        tile: impl Fn(usize, usize) -> Tile,
        show: impl Fn(f64) -> String,
    ) -> Self {
        let (ranks, block) = (hosts.len(), hosts.len().div_ceil(MAX_BLOCKS));
        let span = |first: usize| first..ranks.min(first + block);
        let cell = |top: usize, left: usize| {
            let tiles = span(top)
                .flat_map(|from| span(left).map(move |to| (from, to)))
                .map(|pair| (tile(pair.0, pair.1), pair));
            match tiles.reduce(|worst, next| if next.0 > worst.0 { next } else { worst })? {
                (Tile::Blank, _) => None,
                (Tile::Missing, pair) => Some(Cell {
                    pair,
                    level: None,
                    value: "no result".to_owned(),
                }),
                (Tile::Measured { cost }, pair) => {
                    let level = LEVELS
                        .iter()
                        .filter(|&&ratio| cost >= ratio * typical)
                        .count();
                    Some(Cell {
                        pair,
                        level: Some(level),
                        value: show(cost),
                    })
                }
            }
        };
        let firsts = || (0..ranks).step_by(block);
        let rows = firsts()
            .map(|top| firsts().map(|left| cell(top, left)).collect())
            .collect();
        let title = if block > 1 {
            format!("{title}; each cell is the worst of {block} × {block} pairs")
        } else {
            title
        };
        Self {
            title,
            hosts,
            block,
            rows,
        }
    }

    /// `3 node7`, or `24-47`.
    pub(super) fn row_label(&self, row: usize) -> String {
        match self.block {
            1 => format!(
                "{row} {}",
                plain(&self.hosts[row]).chars().take(14).collect::<String>()
            ),
            block => format!(
                "{}-{}",
                row * block,
                self.hosts.len().min((row + 1) * block) - 1
            ),
        }
    }

    /// Styled text, for `output::print`. The shades say the same without colour.
    pub fn to_text(&self) -> String {
        let has_values = self.rows.len() <= MAX_WITH_VALUES;
        let (width, labelled_every) = if has_values { (12, 1) } else { (2, 4) };
        let labels: Vec<String> = (0..self.rows.len())
            .map(|row| self.row_label(row))
            .collect();
        let margin = labels
            .iter()
            .map(|label| label.chars().count())
            .fold(9, usize::max)
            + 1;
        let mut lines = vec![
            format!("{BOLD}{}{BOLD:#}", self.title),
            format!("{:<margin$}", "from \\ to"),
        ];
        let columns = (0..self.rows.len()).step_by(labelled_every);
        lines[1].extend(
            columns.map(|column| format!("{:<1$}", column * self.block, width * labelled_every)),
        );
        for (label, row) in labels.iter().zip(&self.rows) {
            let cells = row.iter().map(|cell| {
                let Some(Cell { level, value, .. }) = cell else {
                    return " ".repeat(width);
                };
                let shade = level.map_or('x', |level| SHADES[level]);
                let text = if has_values {
                    format!("{shade} {value}")
                } else {
                    format!("{shade}{shade}")
                };
                let style = level.map_or(RED, |level| {
                    [Style::new(), Style::new(), YELLOW, RED, RED][level]
                });
                format!("{style}{text:<width$}{style:#}")
            });
            lines.push(format!("{label:<margin$}{}", cells.collect::<String>()));
        }
        let key = LEVELS
            .iter()
            .zip(&SHADES[1..])
            .map(|(ratio, shade)| format!("{shade} {ratio}×"));
        lines.push(format!(
            "{:margin$}worse by {}  x no result",
            "",
            key.collect::<Vec<_>>().join("  ")
        ));
        lines
            .iter()
            .map(|line| format!("{}\n", line.trim_end()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_pair_among_a_million_keeps_its_cell() {
        let tile = |from, to| Tile::Measured {
            cost: if (from, to) == (777, 3) { 2.0 } else { 1.0 },
        };
        let map = HeatMap::new(
            String::new(),
            vec![String::new(); 1000],
            1.0,
            tile,
            |cost| cost.to_string(),
        );
        let bad: Vec<_> = map
            .rows
            .iter()
            .flatten()
            .flatten()
            .filter(|cell| cell.level != Some(0))
            .map(|cell| cell.pair)
            .collect();
        assert_eq!(bad, [(777, 3)]);
        assert!(
            map.to_text()
                .lines()
                .any(|line| line.starts_with("775-799") && line.contains("██"))
        );
    }
}
