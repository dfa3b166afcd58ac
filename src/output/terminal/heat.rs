//! A heat map as shaded characters.

use anstyle::Style;

use super::console::{BOLD, RED, YELLOW};
use crate::output::HeatMap;
use crate::output::heat::{HeatCell, LEVELS, MAX_WITH_VALUES};

const SHADES: [char; 5] = ['·', '░', '▒', '▓', '█'];

impl HeatMap {
    /// Styled text. The shades carry the same information as the colours, for output without
    /// colour.
    pub(super) fn to_text(&self) -> String {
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
                let Some(HeatCell { level, value, .. }) = cell else {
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
    use crate::output::{HeatMap, Tile};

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
