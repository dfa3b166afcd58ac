//! A heat map as SVG.

use super::chart::{WIDTH, figure, hover};
use super::escape;
use crate::output::HeatMap;
use crate::output::heat::{HeatCell, MAX_WITH_VALUES};

const LEFT: f64 = 96.0;
const TOP: f64 = 38.0;
const TYPICAL: usize = 0;
const WORSE: usize = 4;
const MISSING: usize = 7;

pub fn heat_chart(map: &HeatMap) -> String {
    let cell_width = (WIDTH - LEFT) / map.rows.len() as f64;
    let cell_height = cell_width.min(34.0);
    let mut body = String::new();
    for (row, cells) in map.rows.iter().enumerate() {
        let top = TOP + cell_height * row as f64;
        let baseline = top + cell_height / 2.0 + 3.0;
        body += &format!(
            "<text class=\"end\" x=\"{}\" y=\"{baseline:.1}\">{}</text>\n",
            LEFT - 6.0,
            escape(&map.row_label(row))
        );
        if row % (28.0 / cell_width).ceil() as usize == 0 {
            let centre = LEFT + cell_width * (row as f64 + 0.5);
            body += &format!(
                "<text class=\"mid\" x=\"{centre:.1}\" y=\"{}\">{}</text>\n",
                TOP - 6.0,
                row * map.block
            );
        }
        for (column, cell) in cells.iter().enumerate() {
            let Some(HeatCell {
                pair: (from, to),
                level,
                value,
            }) = cell
            else {
                continue;
            };
            let left = LEFT + cell_width * column as f64;
            let shape = format!(
                "d=\"M{left:.1} {top:.1}h{:.1}v{:.1}H{left:.1}\"",
                cell_width - 1.0,
                cell_height - 1.0
            );
            let (colour, opacity) = match *level {
                None => (MISSING, 0.45),
                Some(0) => (TYPICAL, 0.14),
                Some(level) => (WORSE, 0.17 * level as f64),
            };
            body +=
                &format!("<path class=\"bar c{colour}\" fill-opacity=\"{opacity:.2}\" {shape}/>");
            if map.rows.len() <= MAX_WITH_VALUES {
                let centre = left + cell_width / 2.0;
                body += &format!(
                    "<text class=\"mid value\" x=\"{centre:.1}\" y=\"{baseline:.1}\">{}</text>",
                    escape(value)
                );
            }
            body += &hover(
                &format!("<path {shape}/>"),
                &format!(
                    "{from} {} → {to} {}: {value}",
                    map.hosts[*from], map.hosts[*to]
                ),
            );
        }
    }
    let legend = [
        (TYPICAL, "typical"),
        (WORSE, "worse"),
        (MISSING, "no result"),
    ];
    figure(
        &map.title,
        &legend,
        TOP + cell_height * map.rows.len() as f64 + 4.0,
        &body,
    )
}
