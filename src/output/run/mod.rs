//! The documents of one run: one screen, the terminal's full text, and the page.

mod answer;
mod charts;
mod close_view;
mod notes;
mod screen;
mod tables;

use self::answer::IncidentDetail;
use self::screen::{Screen, warnings_beside_the_answer};
pub use self::tables::{is_under_load, title};
use super::terminal::warning_text;
use super::{Block, Document};
use crate::stats::Summary;

const SLOWEST_ON_TERMINAL: usize = 3;
const SLOWEST_ON_PAGE: usize = 10;

const OVER_TIME_HINT: &str = "Every message lies in a shaded cell, so a lone mark is an outlier. \
    Red dots add the waits to be posted and polled, where those are long. \
    Tinted bands are incidents, numbered from the worst. \
    Point at any chart for its values.";

#[derive(Clone, Copy)]
pub enum Verbosity {
    /// One screen.
    Brief,
    Full,
}

/// Styled text for `output::print`.
pub fn summary_text(summary: &Summary, verbosity: Verbosity) -> String {
    if let Verbosity::Brief = verbosity {
        return Screen::of(summary).answer;
    }
    let everything = IncidentDetail {
        incidents: usize::MAX,
        sentences: (usize::MAX, usize::MAX),
        rest: "",
    };
    let mut blocks = terminal_blocks(summary);
    blocks.push(answer::incidents(summary, everything));
    let findings = [
        notes::caveats(summary),
        answer::advice(summary),
        notes::findings(summary),
    ];
    let document = Document {
        title: title(summary),
        alert: tables::alert(summary),
        setting: notes::setting(summary),
        findings: findings.concat(),
        blocks,
        method: notes::method(summary),
        ..Document::default()
    };
    document.to_text()
}

/// What follows the summary on standard error.
pub fn warnings_text(summary: &Summary, verbosity: Verbosity) -> String {
    match verbosity {
        Verbosity::Brief => Screen::of(summary).warnings,
        Verbosity::Full => (summary.warnings().map(|it| warning_text(it, None))).collect(),
    }
}

/// The page that `--html` saves.
pub fn run_page(summary: &Summary) -> String {
    let worst_few = IncidentDetail {
        incidents: 3,
        sentences: (3, 1),
        rest: ": see below",
    };
    let mut blocks = answer::figures(summary);
    blocks.push(answer::incidents(summary, worst_few));
    blocks.push(Block::Warnings(warnings_beside_the_answer(summary)));
    blocks.extend(page_blocks(summary));
    let document = Document {
        title: title(summary),
        alert: tables::alert(summary),
        setting: answer::setting(summary),
        blocks,
        method: [notes::setting(summary), notes::method(summary)].concat(),
        ..Document::default()
    };
    document.to_html()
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
    let mut blocks = Vec::new();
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
    blocks.push(Block::charts(
        "Latency over time",
        OVER_TIME_HINT,
        over_time,
    ));
    blocks.extend(close_view::blocks(summary));
    blocks.extend([
        Block::Heading("Every figure"),
        Block::Table(tables::throughput(summary)),
        Block::Table(tables::latency(summary, tables::Breakdown::Full)),
        Block::Notes(notes::findings(summary)),
        Block::charts("The tail and the throughput", "", tail_and_throughput),
        Block::charts("Where the time went", "", charts::breakdown(summary)),
        Block::Table(tables::slowest(summary, &streams, SLOWEST_ON_PAGE)),
        Block::charts("Connections side by side", "", connections),
    ]);
    blocks
}
