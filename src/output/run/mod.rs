//! The document of one run: a short one for the terminal, and a full one for the page.

mod charts;
mod notes;
mod tables;

pub use self::tables::{is_under_load, title};
use super::{Block, Document};
use crate::stats::Summary;

const SLOWEST_ON_TERMINAL: usize = 3;
const SLOWEST_ON_PAGE: usize = 10;

const OVER_TIME_HINT: &str = "Every message lies in a shaded cell, so a lone mark is an outlier. \
    Red dots add the waits to be posted and polled, where those are long. \
    Point at any chart for its values.";

/// The summary on one screen, as styled text for `output::print`.
pub fn summary_text(summary: &Summary) -> String {
    document(summary, terminal_blocks(summary)).to_text()
}

/// The page that `--html` saves.
pub fn run_page(summary: &Summary) -> String {
    document(summary, page_blocks(summary)).to_html()
}

fn document(summary: &Summary, blocks: Vec<Block>) -> Document {
    Document {
        title: title(summary),
        alert: tables::alert(summary),
        error: None,
        setting: notes::setting(summary),
        findings: notes::findings(summary),
        warnings: summary.warnings().cloned().collect(),
        blocks,
        method: notes::method(summary),
    }
}

fn terminal_blocks(summary: &Summary) -> Vec<Block> {
    let mut blocks = vec![
        Block::Table(tables::throughput(summary)),
        Block::Table(tables::latency(summary, tables::Breakdown::Main)),
    ];
    if let Some(stream) = summary.headline_streams().first()
        && let Some(bins) = &stream.histogram
    {
        let bound = if stream.is_one_way() {
            tables::bound(summary, stream)
        } else {
            String::new()
        };
        blocks.push(Block::Histogram {
            captions: [tables::headline_name(stream), bound],
            bins: bins.clone(),
        });
    }
    // A round trip includes the other streams' times, so their slowest would only repeat it.
    let streams = if summary.has_round_trips() {
        summary.headline_streams()
    } else {
        tables::timed_streams(summary)
    };
    blocks.push(Block::Table(tables::slowest(
        summary,
        &streams,
        SLOWEST_ON_TERMINAL,
    )));
    blocks
}

fn page_blocks(summary: &Summary) -> Vec<Block> {
    let mut blocks = vec![
        Block::Table(tables::throughput(summary)),
        Block::Table(tables::latency(summary, tables::Breakdown::Full)),
    ];
    let streams = tables::timed_streams(summary);
    let over_time: Vec<String> = streams
        .iter()
        .filter_map(|stream| charts::latency_over_time(summary, stream))
        .collect();
    if over_time.is_empty() && !summary.headline_streams().is_empty() {
        blocks.push(Block::Paragraph(
            "Charts over time need the trace, and this page was made from the summary alone.",
        ));
    }
    let tail_and_throughput = charts::percentiles(summary)
        .into_iter()
        .chain(charts::throughput_over_time(summary));
    let connections = streams
        .iter()
        .filter_map(|stream| charts::connections(summary, stream));
    blocks.extend([
        Block::charts("Latency over time", OVER_TIME_HINT, over_time),
        Block::charts("The tail and the throughput", "", tail_and_throughput),
        Block::charts("Where the time went", "", charts::breakdown(summary)),
        Block::Table(tables::slowest(summary, &streams, SLOWEST_ON_PAGE)),
        Block::charts("Connections side by side", "", connections),
    ]);
    blocks
}
