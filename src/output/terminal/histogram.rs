//! A histogram as two lines of block characters.

use super::console::CYAN;
use crate::stats::Bins;
use crate::units::format_ns;

const HISTOGRAM_LINES: u64 = 2;
const HISTOGRAM_WIDTH: usize = 64;

/// Draws vertical bars above an axis. A bin with even one message gets a bar, so that the tail is
/// visible.
pub(super) fn histogram(captions: &[String; 2], bins: &Bins) -> Option<String> {
    const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let tallest =
        *bins.counts.iter().max().filter(|&&tallest| {
            tallest > 0 && (2..=HISTOGRAM_WIDTH).contains(&bins.counts.len())
        })?;
    let bar_width = HISTOGRAM_WIDTH / bins.counts.len();
    let eighths =
        |count: u64| (count as f64 / tallest as f64 * (8 * HISTOGRAM_LINES) as f64).ceil() as u64;
    let mut text = String::new();
    for (line, caption) in (0..HISTOGRAM_LINES).rev().zip(captions) {
        let block = |&count: &u64| BLOCKS[eighths(count).saturating_sub(8 * line).min(8) as usize];
        let bars: String = bins
            .counts
            .iter()
            .flat_map(|count| std::iter::repeat_n(block(count), bar_width))
            .collect();
        text += &format!("{caption:<24}{CYAN}{}{CYAN:#}\n", bars.trim_end());
    }
    let mut axis = String::new();
    for (bin, &edge) in bins.edges_ns.iter().enumerate().take(bins.counts.len() + 1) {
        let column = bin * bar_width;
        if column >= axis.chars().count().next_multiple_of(16) {
            axis = format!("{axis:<column$}╵{}", format_ns(edge));
        }
    }
    Some(format!("{text}{:<24}{axis}\n", ""))
}
