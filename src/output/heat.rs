//! A figure for every pair of ranks, shaded by how much worse than typical it is.

use super::plain;

/// With more ranks, a cell stands for a block of pairs and shows the worst of them.
const MAX_BLOCKS: usize = 40;
/// With up to this many rows, each cell has room for its value.
pub(super) const MAX_WITH_VALUES: usize = 8;
/// Ratios to the typical cost. A cell's level is the number of these that it reaches.
pub(super) const LEVELS: [f64; 4] = [1.1, 1.25, 1.5, 2.0];

/// One pair's result. The variants are ordered from best to worst, and a block shows its worst.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Tile {
    /// This pair was not meant to be measured.
    Blank,
    /// A higher cost is worse.
    Measured {
        cost: f64,
    },
    Missing,
}

pub(super) struct HeatCell {
    pub pair: (usize, usize),
    /// `None` if the pair has no result.
    pub level: Option<usize>,
    pub value: String,
}

pub struct HeatMap {
    pub(super) title: String,
    pub(super) hosts: Vec<String>,
    /// Ranks along each side of a cell.
    pub(super) block: usize,
    pub(super) rows: Vec<Vec<Option<HeatCell>>>,
}

impl HeatMap {
    pub fn new(
        title: String,
        hosts: Vec<String>,
        typical: f64,
        tile: impl Fn(usize, usize) -> Tile,
        show: impl Fn(f64) -> String,
    ) -> Self {
        let ranks = hosts.len();
        let block = hosts.len().div_ceil(MAX_BLOCKS);
        let span = |first: usize| first..ranks.min(first + block);
        let cell = |top: usize, left: usize| {
            let tiles = span(top)
                .flat_map(|from| span(left).map(move |to| (from, to)))
                .map(|pair| (tile(pair.0, pair.1), pair));
            match tiles.reduce(|worst, next| if next.0 > worst.0 { next } else { worst })? {
                (Tile::Blank, _) => None,
                (Tile::Missing, pair) => Some(HeatCell {
                    pair,
                    level: None,
                    value: "no result".to_owned(),
                }),
                (Tile::Measured { cost }, pair) => {
                    let level = LEVELS
                        .iter()
                        .filter(|&&ratio| cost >= ratio * typical)
                        .count();
                    Some(HeatCell {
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
}
