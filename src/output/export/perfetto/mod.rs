//! `--perfetto`: the run's messages, evidence and incidents on one timeline.

mod proto;
mod tracks;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use self::proto::{DebugAnnotation, TrackEvent};
use self::tracks::{TrackId, TrackSlice, Tracks};
use super::{Content, Format, Needs};
use crate::error::Result;
use crate::explain::Incident;
use crate::output::{OutputFile, log, run};
use crate::plan::{Direction, Side};
use crate::stats::{ExcerptRow, MAX_EXCERPTED_INCIDENTS, Summary};
use crate::trace::{Evidence, Status, overlap_ns};
use crate::units::{format_count, format_plural};

pub const FORMAT: Format = Format {
    flag: "perfetto",
    help: "Save a timeline for ui.perfetto.dev; a long run keeps the messages around its incidents",
    takes_file: true,
    content: Content::Summary {
        sink: save,
        needs: Needs::Excerpt,
    },
};

/// A message's sender, connection and `seq`.
type MessageKey = (Side, u32, u64);

fn key_of(row: &ExcerptRow) -> MessageKey {
    match row.direction {
        Direction::Tx => (row.side, row.connection, row.seq),
        Direction::Rx => (row.side.other(), row.connection, row.seq),
    }
}

fn is_arrival(row: &ExcerptRow) -> bool {
    row.direction == Direction::Rx && row.status == Status::Ok
}

/// A number for the arrow of each message that has both its send and its arrival among `rows`.
fn flow_ids(rows: &[ExcerptRow]) -> HashMap<MessageKey, u64> {
    let arrived: HashSet<_> = rows
        .iter()
        .filter(|row| is_arrival(row))
        .map(key_of)
        .collect();
    let sent = rows.iter().filter(|row| row.direction == Direction::Tx);
    let both = sent.map(key_of).filter(|key| arrived.contains(key));
    both.zip(1..).collect()
}

fn named(name: impl ToString) -> TrackEvent {
    TrackEvent {
        name: name.to_string(),
        ..TrackEvent::default()
    }
}

/// A send lasts from its post to its poll, and a receive from the NIC's stamp to its poll.
fn message_slice(row: &ExcerptRow, flows: &HashMap<MessageKey, u64>) -> TrackSlice {
    let (what, start) = match row.direction {
        Direction::Tx => ("send", row.posted_ns),
        Direction::Rx => ("receive", row.completed_ns.or(row.polled_ns)),
    };
    let start = start.or(row.posted_ns).unwrap_or(row.began_ns);
    let mut event = match row.status {
        Status::Ok => named(what),
        status => named(status.name()),
    };
    let figures = [
        ("seq", row.seq.try_into().ok()),
        ("latency_ns", row.latency_ns),
        ("clock_bound_ns", row.clock_bound_ns),
    ];
    event.debug_annotations = (figures.into_iter())
        .filter_map(|(name, value)| Some(DebugAnnotation::number(name, value?)))
        .collect();
    let flow = flows.get(&key_of(row));
    if row.direction == Direction::Tx {
        event.flow_ids.extend(flow);
    } else if is_arrival(row) {
        event.terminating_flow_ids.extend(flow);
    }
    (start..row.polled_ns.unwrap_or(start), event)
}

fn incident_slice(incident: &Incident) -> TrackSlice {
    let mut event = named(incident.cause.with_side(incident.side));
    event.debug_annotations = vec![
        DebugAnnotation::text("what", incident.headline()),
        DebugAnnotation::text("why", incident.evidence.join(" ")),
    ];
    (incident.period(), event)
}

/// Adds what of one end's evidence touches `shown`.
fn add_evidence(tracks: &mut Tracks, host: TrackId, evidence: &Evidence, shown: &Range<i64>) {
    let is_shown = |(period, _): &TrackSlice| overlap_ns(period, shown) > 0;
    for (number, thread) in evidence.threads.iter().enumerate() {
        let stalls = (thread.stalls.iter()).map(|stall| {
            (
                stall.period.range(),
                named(format!("stall: {}", stall.kind)),
            )
        });
        let name = format!("thread {number} stalls");
        tracks.slices(host, &name, stalls.filter(is_shown));
        for (what, list) in [
            ("credit wait", &thread.credit_waits),
            ("receive backlog", &thread.backlogs),
        ] {
            let slices = list.ranges().map(|period| (period, named(what)));
            let name = format!("thread {number} {what}s");
            tracks.slices(host, &name, slices.filter(is_shown));
        }
    }

    // A counter's track is its rise since the first sample that is shown.
    let mut counters = BTreeMap::<&str, Vec<(i64, i64)>>::new();
    for sample in &evidence.counters {
        let period = sample.period.range();
        if overlap_ns(&period, shown) == 0 {
            continue;
        }
        for (name, &rise) in &sample.rises {
            let values = counters.entry(name).or_insert(vec![(period.start, 0)]);
            let before = values.last().map_or(0, |(_, total)| *total);
            values.push((period.end, before.saturating_add_unsigned(rise)));
        }
    }
    for (name, values) in counters {
        tracks.counter(host, name, &values);
    }
}

/// What was left out, if anything was.
fn omission(summary: &Summary) -> Option<String> {
    if !summary.excerpt.is_partial {
        return None;
    }
    let all = summary.streams.iter().map(|it| it.figures.rows).sum();
    let which = match summary.listed_incidents().len() {
        0 => "the first, since there was no incident".to_owned(),
        count => format!(
            "those in and around its worst {}, thinned where they are many",
            format_plural(count.min(MAX_EXCERPTED_INCIDENTS) as u64, "incident")
        ),
    };
    Some(format!(
        "the timeline has {} of the run's {} rows: {which}. For another part, use report with --from and --to",
        format_count(summary.excerpt.rows.len() as u64),
        format_count(all)
    ))
}

fn save(summary: &Summary, file: &mut OutputFile) -> Result<()> {
    let mut tracks = Tracks::default();
    let run = tracks.track(None, &run::title(summary));
    let mut rows = summary.excerpt.rows.clone();
    if let Some(omission) = omission(summary) {
        log(&format!("--perfetto: {omission}"));
        let times = || rows.iter().map(|row| row.began_ns);
        let period = times().min().unwrap_or(0)..times().max().unwrap_or(0);
        tracks.slices(run, "left out", [(period, named(omission))].into_iter());
    }
    let incidents = summary.listed_incidents().iter().map(incident_slice);
    tracks.slices(run, "incidents", incidents);

    let selection = summary.selection.clone().unwrap_or_default();
    let shown = selection.from_ns.unwrap_or(i64::MIN)..selection.to_ns.unwrap_or(i64::MAX);
    let flows = flow_ids(&rows);
    rows.sort_by_key(|row| (row.side, row.connection, row.direction));
    for &side in Side::ALL {
        let info = summary.info.as_ref();
        let name = match info.and_then(|info| info.end(side)) {
            Some(end) => format!("{side}: {} {}", end.host, end.device),
            None => side.to_string(),
        };
        let host = tracks.track(Some(run), &name);
        let evidence = info.iter().flat_map(|info| &info.evidence);
        for evidence in evidence.filter(|evidence| evidence.side == side) {
            add_evidence(&mut tracks, host, evidence, &shown);
        }
        let place = |row: &ExcerptRow| (row.side, row.connection, row.direction);
        let streams = rows.chunk_by(|a, b| place(a) == place(b));
        for stream in streams.filter(|stream| stream[0].side == side) {
            let name = format!(
                "connection {} {}",
                stream[0].connection, stream[0].direction
            );
            let slices = stream.iter().map(|row| message_slice(row, &flows));
            tracks.slices(host, &name, slices);
            file.append(&std::mem::take(&mut tracks.bytes))?;
        }
    }
    file.append(&tracks.bytes)
}
