//! The summary on one screen.

use super::console::{BOLD, CYAN, RED, plain};
use super::notes::{self, Note};
use super::summary_tables::{self, time};
use crate::stats::{Bins, Stream, Summary};

const WIDTH: usize = 104;
const LABEL: usize = 12;
const HISTOGRAM_LINES: u64 = 2;
const HISTOGRAM_WIDTH: usize = 64;
const SLOWEST_SHOWN: usize = 3;

/// Words that start in column `indent`, and go on there after each break.
fn wrapped(words: &str, indent: usize) -> String {
    let (mut text, mut column) = (String::new(), indent);
    for word in plain(words).split_inclusive(' ') {
        if column + word.trim_end().chars().count() > WIDTH && column > indent {
            text = format!("{}\n{:indent$}", text.trim_end(), "");
            column = indent;
        }
        text += word;
        column += word.chars().count();
    }
    text
}

pub fn notes_text(notes: &[Note]) -> String {
    notes
        .iter()
        .map(|(label, note)| format!("{BOLD}{label:<LABEL$}{BOLD:#}{}\n", wrapped(note, LABEL)))
        .collect()
}

/// Upright bars. A bin with even one message shows, so that the tail does.
fn histogram(summary: &Summary, stream: &Stream, bins: &Bins) -> Option<String> {
    const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let tallest =
        *bins.counts.iter().max().filter(|&&tallest| {
            tallest > 0 && (2..=HISTOGRAM_WIDTH).contains(&bins.counts.len())
        })?;
    let bar_width = HISTOGRAM_WIDTH / bins.counts.len();
    let eighths =
        |count: u64| (count as f64 / tallest as f64 * (8 * HISTOGRAM_LINES) as f64).ceil() as u64;
    let bound = if stream.is_one_way() {
        summary_tables::bound(summary, stream)
    } else {
        String::new()
    };
    let mut text = String::new();
    for (line, caption) in (0..HISTOGRAM_LINES)
        .rev()
        .zip([summary_tables::headline_name(stream), bound])
    {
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
            axis = format!("{axis:<column$}╵{}", time(edge));
        }
    }
    Some(format!("{text}{:<24}{axis}\n", ""))
}

/// Styled text, for `output::print`.
pub fn summary_text(summary: &Summary) -> String {
    let alarm = summary_tables::alarm(summary)
        .map(|alarm| format!("{RED}{}{RED:#}\n", wrapped(&alarm, 0)))
        .unwrap_or_default();
    let heading = format!(
        "{BOLD}{}{BOLD:#}\n{alarm}{}",
        summary_tables::title(summary),
        notes_text(&notes::setting(summary))
    );
    let leading = summary.leading_streams();
    let table = |table: super::Table| {
        if table.rows.is_empty() {
            String::new()
        } else {
            table.to_text()
        }
    };
    let bars = leading
        .first()
        .and_then(|stream| histogram(summary, stream, stream.histogram.as_ref()?));
    let sections = [
        heading,
        table(summary_tables::throughput(summary)),
        table(summary_tables::latency(summary, false)),
        bars.unwrap_or_default(),
        table(summary_tables::slowest(
            summary,
            &summary_tables::rival_streams(summary),
            SLOWEST_SHOWN,
        )),
        notes_text(&[notes::findings(summary), notes::method(summary)].concat()),
    ];
    sections
        .into_iter()
        .filter(|section| !section.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}
