//! The answer that a summary and a page start with: what ran and whether it was sound, the
//! headline figures, and the incidents in sentences.

use super::notes::{self, joined, labelled};
use super::tables;
use crate::output::{Block, Note, Table, listed};
use crate::plan::{Direction, Pattern, Side, Timestamps};
use crate::stats::{Coverage, Measure, Stream, Summary, ThroughputLimit, sources_of};
use crate::trace::{RunInfo, RunStatus};
use crate::units::{Unit, format_count, format_ns, format_plural};

/// How much is said about the incidents.
#[derive(Clone, Copy)]
pub(super) struct IncidentDetail {
    pub incidents: usize,
    /// The number of evidence sentences for the worst incident, and for each of the others.
    pub sentences: (usize, usize),
    /// Where the reader finds the incidents that are left out.
    pub rest: &'static str,
}

fn hosts(summary: &Summary) -> Option<String> {
    let info = summary.info.as_ref()?;
    let [client, server] = [Side::Client, Side::Server].map(|side| {
        let end = info.end(side)?;
        Some(format!("{} {}", end.host, end.device))
    });
    let names = match [client, server] {
        [Some(client), Some(server)] if client == server => format!("both ends {client}"),
        [None, None] => return None,
        [client, server] => {
            let [client, server] = [client, server].map(|it| it.unwrap_or("unknown".to_owned()));
            format!("client {client}, server {server}")
        }
    };
    let is_emulated = [&info.client, &info.server]
        .into_iter()
        .flatten()
        .any(|end| end.software);
    let label = if is_emulated { " (emulated)" } else { "" };
    Some(format!("{names}{label}"))
}

fn link(summary: &Summary) -> Option<String> {
    let info = summary.info.as_ref()?;
    let layer = info.client.as_ref().or(info.server.as_ref())?.link.clone();
    let speed = (summary.line_rate()).map(|rate| Unit::BitsPerSecond.format(rate as f64));
    joined(
        [
            Some(layer),
            speed,
            summary.mtu().map(|mtu| format!("MTU {mtu}")),
        ],
        ", ",
    )
}

fn timestamps(summary: &Summary) -> Option<String> {
    let name = |source| match source {
        Timestamps::Nic => "NIC",
        Timestamps::Off => "no",
        other => other.name(),
    };
    let sources = sources_of(summary);
    let has_stamps = |source| matches!(source, Some(Timestamps::Nic | Timestamps::Wallclock));
    if summary.plan().is_some_and(|plan| plan.polls_memory()) && sources.into_iter().any(has_stamps)
    {
        return Some("host timestamps for arrivals, which have no CQE".to_owned());
    }
    match sources.map(|source| source.map(name)) {
        [Some(client), Some(server)] if client != server => Some(format!(
            "{client} timestamps on the client, {server} on the server"
        )),
        [client, server] => Some(format!("{} timestamps", client.or(server)?)),
    }
}

/// Whether the receivers' counts show that no message was lost.
fn has_lost_none(summary: &Summary, info: &RunInfo) -> bool {
    let is_accounted_for = |sends: &Stream| {
        let arrivals = summary.stream(sends.side.other(), Direction::Rx);
        arrivals.is_some_and(|arrivals| arrivals.figures.lost == Some(0))
    };
    let mut sends = (summary.streams.iter()).filter(|stream| stream.direction == Direction::Tx);
    info.status == RunStatus::Complete
        && (!info.plan.transport.can_lose() || sends.all(is_accounted_for))
}

/// `complete: 8,000 messages sent, 3 LOST`.
fn result(summary: &Summary) -> Option<String> {
    let total = |count: fn(&Stream) -> Option<u64>| {
        (summary.streams.iter().filter_map(count)).reduce(u64::saturating_add)
    };
    let sent = total(|it| {
        it.figures
            .messages
            .filter(|_| it.direction == Direction::Tx)
    });
    let problems = [
        (total(|it| it.figures.lost), "LOST"),
        (total(|it| it.unsent), "NEVER SENT"),
        (total(|it| it.figures.errors), "failed or unfinished"),
        (total(|it| it.figures.duplicates), "repeated"),
        (total(|it| it.reordered), "reordered"),
    ];
    let problems = problems.map(|(count, what)| {
        let count = count.filter(|count| *count > 0)?;
        Some(format!("{} {what}", format_count(count)))
    });
    let info = summary.info.as_ref();
    let is_lossless = sent.is_some() && info.is_some_and(|info| has_lost_none(summary, info));
    let counts = [
        sent.map(|sent| format!("{} sent", format_plural(sent, "message"))),
        joined(problems, ", ").or(is_lossless.then(|| "none lost".to_owned())),
    ];
    let status = info.map(|info| info.status.to_string());
    joined([status, joined(counts, ", ")], ": ")
}

/// What ran where, and whether it was sound.
pub(super) fn setting(summary: &Summary) -> Vec<Note> {
    let mut setting = labelled([
        ("Hosts", hosts(summary)),
        ("Link", joined([link(summary), timestamps(summary)], "; ")),
        ("Path", summary.info.as_ref().and_then(notes::path)),
        ("Memory", summary.info.as_ref().and_then(notes::memory)),
        ("Result", result(summary)),
    ]);
    setting.extend(notes::caveats(summary));
    setting
}

fn latency(summary: &Summary) -> Table {
    let mut table = Table::new(["Latency", "p50", "p99", "p99.9", "max", "clock"]);
    for stream in summary.headline_streams() {
        let own = match stream.figures.rtt_ns {
            Some(_) => Measure::Rtt,
            None => Measure::Latency,
        };
        let lines = [
            (own, tables::headline_name(stream)),
            (
                Measure::ScheduledLatency,
                "  from scheduled time".to_owned(),
            ),
        ];
        for (measure, name) in lines {
            let Some(time) = measure.of(&stream.figures) else {
                continue;
            };
            let bound = (measure.spans_two_clocks(stream)).then(|| tables::bound(summary, stream));
            let times = [time.p50, time.p99, time.p999, time.max].map(format_ns);
            table.push(
                [name]
                    .into_iter()
                    .chain(times)
                    .chain([bound.unwrap_or_default()]),
            );
        }
    }
    table.without_empty_columns()
}

fn throughput(summary: &Summary, stream: &Stream) -> Option<String> {
    let figures = &stream.figures;
    let payload = figures.bits_per_second.filter(|bits| *bits > 0.0);
    let share = payload.and(summary.share_of_line_rate(stream));
    let share = share.map(|share| match 100.0 * share {
        ..0.1 => "under 0.1% of the line rate".to_owned(),
        percent => format!("{percent:.1}% of the line rate"),
    });
    let rate = Unit::MessagesPerSecond.format(figures.messages_per_second?);
    let parts = [
        Some(format!("{} {rate}", stream.name())),
        payload.map(|bits| Unit::BitsPerSecond.format(bits)),
        share,
    ];
    joined(parts, ", ")
}

fn limit(limit: ThroughputLimit) -> String {
    match limit {
        ThroughputLimit::SmallMtu { mtu, max_share } => format!(
            "a small MTU of {mtu} leaves payload at most {:.0}% of the line rate",
            100.0 * max_share
        ),
        ThroughputLimit::ShortColdRun { window_ns } => format!(
            "a short, cold run of {}: try --duration 5s",
            format_ns(window_ns)
        ),
        ThroughputLimit::ShallowQueue { depth } => {
            format!("a shallow queue of {depth}: try a larger --depth")
        }
    }
}

fn queueing(summary: &Summary) -> Option<String> {
    let plan = summary.plan().filter(|plan| tables::is_under_load(plan))?;
    summary.headline_streams().first()?;
    // Reads and atomics cannot ping-pong, and a write's ping-pong is not timed to its completion.
    let idle = if plan.op.is_one_sided() {
        "--pattern stream --depth 1"
    } else {
        "--pattern pingpong"
    };
    match summary.queued_messages() {
        Some(queued) => Some(format!(
            "latency is mostly the wait behind about {} earlier messages; {idle} gives the idle latency",
            Unit::Count.format(queued)
        )),
        None if plan.rate.is_none() => Some(format!(
            "latency includes any wait behind earlier messages; {idle} gives the idle latency"
        )),
        None => None,
    }
}

/// How to read the headline figures.
pub(super) fn advice(summary: &Summary) -> Vec<Note> {
    let mut advice = listed(
        "Limited by",
        summary.throughput_limits().into_iter().map(limit),
    );
    advice.extend(labelled([
        ("Queueing", queueing(summary)),
        ("Stands out", notes::standout(summary)),
    ]));
    advice
}

pub(super) fn figures(summary: &Summary) -> Vec<Block> {
    // In ping-pong, the replies' rate is the requests'.
    let is_pingpong = (summary.plan()).is_some_and(|plan| plan.pattern == Pattern::Pingpong);
    let senders = Side::ALL.iter().take(if is_pingpong { 1 } else { 2 });
    let rates = senders.filter_map(|sender| throughput(summary, summary.delivered_by(*sender)?));
    let notes = [listed("Throughput", rates), advice(summary)];
    vec![Block::Table(latency(summary)), Block::Notes(notes.concat())]
}

fn no_incidents(summary: &Summary) -> &'static str {
    let is_whole = summary.coverage == Coverage::Whole
        && summary.selection.is_none()
        && summary.status() == Some(RunStatus::Complete);
    if is_whole {
        "No incidents: no message was slow, lost or unsent."
    } else {
        "No incidents among the messages that these figures cover."
    }
}

pub(super) fn incidents(summary: &Summary, detail: IncidentDetail) -> Block {
    let Some(incidents) = &summary.incidents else {
        let has_times = !summary.headline_streams().is_empty();
        let remedy = "This summary has no incidents. Report on its trace to find them.";
        return Block::Sentences(Vec::from_iter(has_times.then(|| remedy.to_owned())));
    };
    let shown = incidents.iter().take(detail.incidents).enumerate();
    let mut paragraphs: Vec<String> = shown
        .map(|(place, incident)| {
            let (for_the_worst, for_others) = detail.sentences;
            let count = if place == 0 {
                for_the_worst
            } else {
                for_others
            };
            let evidence = incident.evidence.iter().take(count);
            evidence.fold(incident.headline(), |text, next| text + " " + next)
        })
        .collect();
    let more =
        (summary.incidents_omitted).saturating_add((incidents.len() - paragraphs.len()) as u64);
    match paragraphs.last_mut() {
        None => paragraphs.push(no_incidents(summary).to_owned()),
        Some(last) if more > 0 => {
            let at_least = if summary.incidents_omitted > 0 {
                "at least "
            } else {
                ""
            };
            let more = format_plural(more, "smaller incident");
            *last += &format!(" (And {at_least}{more}{}.)", detail.rest);
        }
        Some(_) => {}
    }
    Block::Sentences(paragraphs)
}
