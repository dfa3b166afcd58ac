//! A run's title and tables, for both the terminal and the page.

use crate::output::Table;
use crate::plan::{Direction, Pattern, Plan};
use crate::stats::{Distribution, Measure, SlowMessage, Stream, Summary};
use crate::trace::{ClockMethod, RunStatus};
use crate::units::{
    Unit, format_count, format_duration, format_moment, format_ns, format_plural, format_size,
};

fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".to_owned())
}

/// `RC send, exchange: 4 connections × 1,000 messages of 256 B, depth 128`.
pub fn title(summary: &Summary) -> String {
    let Some(plan) = summary.plan() else {
        let rows = summary.streams.iter().fold(0u64, |rows, stream| {
            rows.saturating_add(stream.figures.rows)
        });
        return format!(
            "A trace of {}, from an unknown plan",
            format_plural(rows, "row")
        );
    };
    let connections = format_plural(plan.connections.into(), "connection");
    let size = format_size(plan.size.into());
    let amount = match plan.duration() {
        Some(duration) => format!(
            "{connections}, {} of {size} messages",
            format_duration(duration)
        ),
        None => format!(
            "{connections} × {} of {size}",
            format_plural(plan.count.unwrap_or(0), "message")
        ),
    };
    let depth = if plan.pattern == Pattern::Pingpong {
        String::new()
    } else {
        format!(", depth {}", plan.depth)
    };
    format!(
        "{} {}, {}: {amount}{depth}",
        plan.transport.name().to_uppercase(),
        plan.op,
        plan.pattern
    )
}

/// The alert for a run that did not complete.
pub(super) fn alert(summary: &Summary) -> Option<String> {
    let info = summary
        .info
        .as_ref()
        .filter(|info| info.status != RunStatus::Complete)?;
    let cause = info
        .error
        .as_deref()
        .filter(|_| info.status == RunStatus::Failed);
    let cause = cause.map(|error| format!(": {error}")).unwrap_or_default();
    let has_figures = summary
        .streams
        .iter()
        .any(|stream| stream.figures.messages.is_some());
    let when = if has_figures {
        ", so these figures cover only part of the run"
    } else {
        " before any message"
    };
    Some(format!(
        "{}{when}{cause}",
        info.status.name().to_uppercase()
    ))
}

pub(super) fn throughput(summary: &Summary) -> Table {
    let mut table = Table::new([
        "Throughput",
        "messages",
        "rate",
        "payload",
        "over",
        "unsent",
        "lost",
        "errors",
        "repeated",
        "reordered",
        "unexpected",
    ]);
    for stream in summary
        .streams_by_flow()
        .filter(|stream| stream.figures.messages.is_some())
    {
        let figures = &stream.figures;
        let measured = [
            figures.messages.map(format_count),
            figures
                .messages_per_second
                .map(|rate| Unit::MessagesPerSecond.format(rate)),
            figures
                .bits_per_second
                .map(|rate| Unit::BitsPerSecond.format(rate)),
            // An `rx` window starts on the other host's clock, which matters in a short run.
            figures.window_ns.map(|window| {
                match figures.clock_bound_ns.filter(|&bound| bound > window / 100) {
                    Some(bound) => format!("{} ±{}", format_ns(window), format_ns(bound)),
                    None => format_ns(window),
                }
            }),
        ];
        let problems = [
            stream.unsent,
            figures.lost,
            figures.errors,
            figures.duplicates,
            stream.reordered,
            figures.unexpected,
        ];
        let problems = problems.map(|problems| {
            problems
                .filter(|&problems| problems > 0)
                .map(format_count)
                .unwrap_or_default()
        });
        table.push(
            [stream.name()]
                .into_iter()
                .chain(measured.map(or_dash))
                .chain(problems),
        );
    }
    table.without_empty_columns()
}

/// Whether messages can wait behind one another.
pub fn is_under_load(plan: &Plan) -> bool {
    plan.pattern != Pattern::Pingpong && plan.depth > 1 && plan.count != Some(1)
}

fn latency_name(stream: &Stream) -> String {
    match stream.direction {
        Direction::Tx if stream.figures.post_to_completion_ns.is_some() => {
            format!("{} tx, post to NIC", stream.side)
        }
        Direction::Tx => format!("{} tx, post to poll", stream.side),
        Direction::Rx => format!("{} rx, one way", stream.side),
    }
}

/// The name of a stream's headline time.
pub(super) fn headline_name(stream: &Stream) -> String {
    if stream.figures.rtt_ns.is_some() {
        "round trip".to_owned()
    } else {
        latency_name(stream)
    }
}

/// The clock bound to show beside a time that compares two clocks.
pub(super) fn bound(summary: &Summary, stream: &Stream) -> String {
    let is_shared = summary
        .info
        .as_ref()
        .is_some_and(|info| info.clock.method == Some(ClockMethod::Shared));
    match stream.figures.clock_bound_ns {
        Some(bound) => format!("±{}", format_ns(bound)),
        None if is_shared => "±0 ns".to_owned(),
        None => "±unknown".to_owned(),
    }
}

/// The streams that have times, with the headline streams first.
pub(super) fn timed_streams(summary: &Summary) -> Vec<&Stream> {
    let headlines = summary.headline_streams();
    let mut streams: Vec<_> = summary.streams_by_flow().collect();
    streams.retain(|stream| {
        Measure::ALL
            .iter()
            .any(|measure| measure.of(&stream.figures).is_some())
    });
    streams.sort_by_key(|&stream| {
        !headlines
            .iter()
            .any(|&headline| std::ptr::eq(headline, stream))
    });
    streams
}

/// Which streams have their latency split into its parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Breakdown {
    /// The headline streams, and those that were slow to poll.
    Main,
    Full,
}

pub(super) fn latency(summary: &Summary, breakdown: Breakdown) -> Table {
    let in_full = breakdown == Breakdown::Full;
    let heading = if summary.plan().is_some_and(is_under_load) {
        "Latency under load"
    } else {
        "Latency"
    };
    let mut table = Table::new([heading, "min", "p50", "p90", "p99", "p99.9", "max", "clock"]);
    let headline_count = summary.headline_streams().len();
    let streams = timed_streams(summary);
    let has_scheduled_latency = streams
        .iter()
        .take(headline_count)
        .any(|stream| stream.figures.scheduled_latency_ns.is_some());
    for (place, stream) in streams.into_iter().enumerate() {
        let in_detail = in_full || place < headline_count;
        let has_latency = stream.figures.headline().is_some();
        let part = |name: &str| {
            if has_latency {
                format!("  {name}")
            } else {
                format!("{}, {name}", stream.name())
            }
        };
        let longest = |time: Option<Distribution>| time.map(|time| time.max);
        let is_slow_to_poll =
            longest(stream.figures.poll_delay_ns) > longest(stream.figures.latency_ns);
        let mut lines = [
            (Measure::Rtt, headline_name(stream), true),
            (
                Measure::ScheduledLatency,
                part("from scheduled time"),
                in_detail || !has_scheduled_latency,
            ),
            (Measure::Latency, latency_name(stream), true),
            (Measure::PostDelay, part("schedule to post"), in_full),
            (
                Measure::ExpectedLatency,
                part("expected tags"),
                stream.figures.unexpected_latency_ns.is_some(),
            ),
            (Measure::UnexpectedLatency, part("unexpected tags"), true),
            (
                Measure::PollDelay,
                part("then NIC to poll"),
                in_detail || is_slow_to_poll,
            ),
        ];
        if stream.figures.rtt_ns.is_none() {
            lines.swap(1, 2);
        }
        for (measure, name, _) in lines.into_iter().filter(|line| line.2) {
            let Some(&Distribution {
                min,
                p50,
                p90,
                p99,
                p999,
                max,
                ..
            }) = measure.of(&stream.figures)
            else {
                continue;
            };
            let bound = if measure.spans_two_clocks(stream) {
                bound(summary, stream)
            } else {
                String::new()
            };
            table.push(
                [name]
                    .into_iter()
                    .chain([min, p50, p90, p99, p999, max].map(format_ns))
                    .chain([bound]),
            );
        }
    }
    table.without_empty_columns()
}

pub(super) fn slowest_of<'a>(
    streams: &[&'a Stream],
    max: usize,
) -> Vec<(&'a Stream, &'a SlowMessage)> {
    let mut messages: Vec<_> = streams
        .iter()
        .flat_map(|&stream| stream.slowest.iter().map(move |message| (stream, message)))
        .collect();
    messages.sort_by_key(|(_, message)| std::cmp::Reverse(message.total_ns));
    messages.truncate(max);
    messages
}

/// The slowest messages of these streams, and where their time went.
pub(super) fn slowest(summary: &Summary, streams: &[&Stream], max: usize) -> Table {
    let messages = slowest_of(streams, max);
    let is_split = messages
        .iter()
        .all(|(_, message)| message.poll_delay_ns.is_some());
    // A round trip includes the server's turn, which is not time on the wire.
    let has_round_trips = messages
        .iter()
        .any(|(stream, _)| stream.figures.rtt_ns.is_some());
    let transit = match (is_split, has_round_trips) {
        (true, false) => "queue+NIC+wire",
        (true, true) => "post to NIC",
        (false, _) => "in transit",
    };
    let mut table = Table::new([
        "Slowest",
        "conn",
        "seq",
        "posted at",
        "total",
        "to post",
        transit,
        "to poll",
        "clock",
    ]);
    for (stream, message) in messages {
        let has_parts = message.post_delay_ns.is_some() || message.poll_delay_ns.is_some();
        table.push([
            if stream.figures.rtt_ns.is_some() {
                headline_name(stream)
            } else {
                stream.name()
            },
            message.connection.to_string(),
            message.seq.to_string(),
            or_dash(message.posted_ns.map(format_moment)),
            format_ns(message.total_ns),
            message.post_delay_ns.map(format_ns).unwrap_or_default(),
            if has_parts {
                format_ns(message.transit_ns)
            } else {
                String::new()
            },
            message.poll_delay_ns.map(format_ns).unwrap_or_default(),
            if stream.is_one_way() {
                bound(summary, stream)
            } else {
                String::new()
            },
        ]);
    }
    table.without_empty_columns()
}
