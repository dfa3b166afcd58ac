//! Incidents on the page: their marks on the charts over time, and a close view of each.

use std::cmp::Reverse;
use std::ops::Range;

use super::{charts, tables};
use crate::explain::Incident;
use crate::output::Block;
use crate::output::html::{Axis, Plot};
use crate::plan::Side;
use crate::stats::{ExcerptRow, MAX_EXCERPTED_INCIDENTS, Summary, surroundings};
use crate::trace::{Evidence, PeriodList, Status, ThreadEvidence, overlap_ns};
use crate::units::{Unit, format_count, format_moment, format_ns};

/// Only the worst few marks have a number, since more would cover each other.
const MAX_NUMBERED: usize = 5;
/// A lane shows its longest periods, which bounds the page's size.
const MAX_BARS: usize = 64;
const STALL_COLOUR: usize = 4;
const WAIT_COLOUR: usize = 5;
const COUNTER_COLOUR: usize = 6;

fn span(period: &Range<i64>) -> (f64, f64) {
    (period.start as f64, period.end as f64)
}

pub(super) fn mark_incidents(plot: &mut Plot, summary: &Summary) {
    for (place, incident) in summary.listed_incidents().iter().enumerate() {
        let label = (place < MAX_NUMBERED).then(|| (place + 1).to_string());
        plot.band(span(&incident.period()), &label.unwrap_or_default());
    }
}

/// Periods of one kind, each with its text.
struct Lane {
    name: String,
    colour: usize,
    bars: Vec<(Range<i64>, String)>,
}

impl Lane {
    fn new(name: String, colour: usize, bars: impl Iterator<Item = (Range<i64>, String)>) -> Self {
        let bars = bars.collect();
        Self { name, colour, bars }
    }

    fn within(mut self, shown: &Range<i64>) -> Self {
        (self.bars).retain(|(period, _)| overlap_ns(period, shown) > 0);
        (self.bars).sort_by_key(|(period, _)| Reverse(period.end - period.start));
        self.bars.truncate(MAX_BARS);
        self
    }
}

fn described(what: &str, period: Range<i64>) -> (Range<i64>, String) {
    let length = format_ns(period.end - period.start);
    let text = format!("{what}: {length} from {}", format_moment(period.start));
    (period, text)
}

/// One end's lanes. Those for stalls and counters are shown even if empty, since that is evidence too.
fn lanes_of(evidence: &Evidence, shown: &Range<i64>) -> Vec<Lane> {
    let side = evidence.side;
    let mut lanes = Vec::new();
    if !evidence.threads.is_empty() {
        let stalls = (evidence.threads.iter().flat_map(|thread| &thread.stalls))
            .map(|stall| described(&format!("stall, {}", stall.kind), stall.period.range()));
        lanes.push(Lane::new(format!("{side} stalls"), STALL_COLOUR, stalls).within(shown));
    }
    type ListOf = fn(&ThreadEvidence) -> &PeriodList;
    let waits: [(&str, &str, ListOf); 2] = [
        ("credits", "waiting for credits", |it| &it.credit_waits),
        ("backlog", "receive backlog", |it| &it.backlogs),
    ];
    for (name, what, list_of) in waits {
        let periods = (evidence.threads.iter()).flat_map(|thread| list_of(thread).ranges());
        let bars = periods.map(|period| described(what, period));
        let lane = Lane::new(format!("{side} {name}"), WAIT_COLOUR, bars).within(shown);
        lanes.extend(Some(lane).filter(|lane| !lane.bars.is_empty()));
    }
    if !evidence.counter_names.is_empty() {
        let samples = evidence.counters.iter().map(|sample| {
            let rises = (sample.rises.iter())
                .map(|(name, rise)| format!("{name} +{}", format_count(*rise)));
            (sample.period.range(), rises.collect::<Vec<_>>().join(", "))
        });
        lanes.push(Lane::new(format!("{side} counters"), COUNTER_COLOUR, samples).within(shown));
    }
    lanes
}

fn lost_lane(rows: &[&ExcerptRow], shown: &Range<i64>) -> Option<Lane> {
    let lost: Vec<_> = rows.iter().filter(|it| it.status == Status::Lost).collect();
    let bars = (lost.chunks(lost.len().div_ceil(MAX_BARS).max(1))).map(|neighbours| {
        let row = neighbours[0];
        let text = format!("lost: conn {}, seq {}", row.connection, row.seq);
        (row.began_ns..row.began_ns + 1, text)
    });
    (!lost.is_empty()).then(|| Lane::new("lost".to_owned(), STALL_COLOUR, bars).within(shown))
}

fn close_view(summary: &Summary, incident: &Incident) -> Option<String> {
    let shown = surroundings(&incident.period());
    let rows: Vec<&ExcerptRow> = (summary.excerpt.rows.iter())
        .filter(|row| shown.contains(&row.began_ns))
        .collect();
    let evidence = || summary.info.iter().flat_map(|info| &info.evidence);
    let ends = (Side::ALL.iter()).filter_map(|side| evidence().find(|end| end.side == *side));
    let mut lanes = Vec::from_iter(lost_lane(&rows, &shown));
    lanes.extend(ends.flat_map(|end| lanes_of(end, &shown)));
    if rows.is_empty() && lanes.is_empty() {
        return None;
    }

    let (from, to) = span(&shown);
    let x = Axis::linear("time since the run's start", Unit::Nanoseconds);
    let totals = rows.iter().filter_map(|row| row.total_ns);
    let y = Axis::log("from due or post to poll", Unit::Nanoseconds)
        .holding(totals.chain(incident.worst_ns).map(|nanos| nanos as f64));
    let names: Vec<&str> = lanes.iter().map(|lane| lane.name.as_str()).collect();
    let mut plot = Plot::with_lanes(x.starting_at(from).holding([to]), y, &names);
    plot.band(span(&incident.period()), "");
    let mut legend = Vec::new();
    for stream in tables::timed_streams(summary) {
        let points = (rows.iter())
            .filter(|row| (row.side, row.direction) == (stream.side, stream.direction))
            .filter_map(|row| Some((row.began_ns as f64, row.total_ns? as f64)));
        plot.scatter(charts::colour(stream), points);
        legend.push((charts::colour(stream), stream.name()));
    }
    for (place, lane) in lanes.iter().enumerate() {
        for (period, text) in &lane.bars {
            plot.lane_bar(place, lane.colour, span(period), text);
        }
    }
    let legend: Vec<_> = (legend.iter().filter(|_| !rows.is_empty()))
        .map(|(colour, name)| (*colour, name.as_str()))
        .collect();
    Some(plot.finish(
        "Each message, at the time when it was due or posted",
        &legend,
    ))
}

/// A section for each of the worst incidents, and the others in sentences.
pub(super) fn blocks(summary: &Summary) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut others = Vec::new();
    for (place, incident) in summary.listed_incidents().iter().enumerate() {
        let text = format!("{} {}", incident.headline(), incident.evidence.join(" "));
        let view = (place < MAX_EXCERPTED_INCIDENTS).then(|| close_view(summary, incident));
        match view.flatten() {
            Some(view) => {
                let cause = incident.cause.with_side(incident.side);
                let heading = format!("Incident {}: {cause}", place + 1);
                blocks.push(Block::charts(&heading, &text, [view]));
            }
            None => others.push(format!("{}. {text}", place + 1)),
        }
    }
    if !others.is_empty() {
        blocks.extend([
            Block::Heading("Further incidents"),
            Block::Paragraph("For a close view of one, report on the trace with --from and --to."),
            Block::Sentences(others),
        ]);
    }
    blocks
}
