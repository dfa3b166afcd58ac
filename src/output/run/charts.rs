//! The charts of one run. Their size depends on their width in pixels, not on the number of rows.

use super::close_view::mark_incidents;
use super::tables;
use crate::output::html::{Axis, Bar, Plot, Point, Series, bar_chart, line_chart, line_chart_over};
use crate::stats::{ConnectionFigures, Distribution, Stream, Summary};
use crate::units::{Unit, format_count, format_moment, format_nanos, format_ns};

const MAX_COLUMNS: usize = 256;
const NEUTRAL: usize = 7;
const DELAYED: usize = 4;

/// A stream's colour, which is the same in every chart.
pub(super) fn colour(stream: &Stream) -> usize {
    [[2, 1], [3, 0]][stream.side as usize][stream.direction as usize]
}

/// The name of a stream's headline time, with the clock bound if it is one-way.
fn name(summary: &Summary, stream: &Stream) -> String {
    let bound = if stream.is_one_way() {
        format!(" {}", tables::bound(summary, stream))
    } else {
        String::new()
    };
    tables::headline_name(stream) + &bound
}

fn run_time(starts: impl Iterator<Item = f64> + Clone) -> Axis {
    let (first, last) = (
        starts.clone().fold(f64::INFINITY, f64::min),
        starts.clone().fold(0.0, f64::max),
    );
    let axis = Axis::linear("time since the run's start", Unit::Nanoseconds);
    // After a long set-up or warm-up, an axis from zero would be mostly empty.
    if first > 0.05 * last {
        axis.starting_at(first)
    } else {
        axis
    }
    .holding(starts)
}

pub(super) fn latency_over_time(summary: &Summary, stream: &Stream) -> Option<String> {
    let headline = stream.figures.headline()?;
    let time_slices = stream.time_slices.at_most(MAX_COLUMNS);
    let span = |start: i64| (start as f64, start as f64 + time_slices.slice_ns() as f64);
    let middle = |start: i64| start as f64 + time_slices.slice_ns() as f64 / 2.0;
    let slices: Vec<_> = time_slices
        .slices()
        .filter_map(|(start, slice)| Some((start, slice, slice.slowest?)))
        .collect();
    slices.first()?;
    // Time spent waiting to be posted or polled is drawn only where it changes the picture.
    let delayed = slices.iter().filter_map(|&(start, slice, (slowest, ..))| {
        let total = slice
            .longest_total_ns
            .filter(|&total| total as f64 > 1.5 * (slowest as f64).abs())?;
        Some((middle(start), total as f64))
    });
    let delayed: Vec<_> = delayed.collect();
    let extremes = [headline.min as f64, headline.max as f64]
        .into_iter()
        .chain(delayed.iter().map(|point| point.1));
    let mut plot = Plot::new(
        run_time(
            slices
                .iter()
                .flat_map(|slice| <[f64; 2]>::from(span(slice.0))),
        ),
        Axis::log("latency", Unit::Nanoseconds).holding(extremes),
    );
    mark_incidents(&mut plot, summary);
    for &(start, slice, (slowest, ..)) in &slices {
        let within = |edge: i64| edge.max(headline.min).min(slowest) as f64;
        plot.column(
            colour(stream),
            span(start),
            slice.bands().map(|(low, high)| (within(low), within(high))),
        );
    }
    // The line breaks where nothing completed.
    for unbroken in slices.chunk_by(|a, b| b.0.abs_diff(a.0) == time_slices.slice_ns() as u64) {
        plot.line(
            NEUTRAL,
            unbroken
                .iter()
                .filter_map(|&(start, slice, _)| Some((middle(start), slice.mean_ns()?))),
        );
    }
    plot.dots(DELAYED, delayed.iter().copied());
    for &(start, slice, (slowest, connection, seq)) in &slices {
        let mean = format_nanos(slice.mean_ns()?);
        let waits = slice.longest_total_ns.filter(|&total| total > slowest);
        let waits = waits
            .map(|total| format!(" · with waits {}", format_ns(total)))
            .unwrap_or_default();
        let text = format!(
            "{}: mean {mean} · max {} (conn {connection}, seq {seq}){waits}",
            format_moment(start),
            format_ns(slowest)
        );
        plot.hover_between(span(start), &text);
    }
    let legend = [
        (colour(stream), "messages"),
        (NEUTRAL, "mean"),
        (DELAYED, "with waits"),
    ];
    Some(plot.finish(
        &name(summary, stream),
        &legend[..if delayed.is_empty() { 2 } else { 3 }],
    ))
}

/// The percentile that one message in `one_in` reaches.
fn percentile(one_in: f64) -> String {
    let decimals = (one_in.log10().ceil() as usize).saturating_sub(1).min(12);
    let number = format!("{:.decimals$}", 100.0 - 100.0 / one_in);
    format!(
        "p{}",
        if decimals > 0 {
            number.trim_end_matches('0').trim_end_matches('.')
        } else {
            &number
        }
    )
}

/// The percentile curve of a saved summary, which keeps only a few points of it.
fn coarse_tail(time: &Distribution) -> Vec<(f64, i64)> {
    let points = [
        (1.0, time.min),
        (2.0, time.p50),
        (10.0, time.p90),
        (100.0, time.p99),
        (1e3, time.p999),
        (1e4, time.p9999),
    ];
    points
        .into_iter()
        .filter(|point| point.0 < time.count as f64)
        .chain([(time.count as f64, time.max)])
        .collect()
}

pub(super) fn percentiles(summary: &Summary) -> Option<String> {
    let curve = |name: String, colour: usize, tail: &[(f64, i64)]| {
        let points = tail.iter().enumerate().map(|(at, &(one_in, nanos))| {
            let label = if at + 1 == tail.len() {
                "max".to_owned()
            } else {
                percentile(one_in)
            };
            Point {
                hover: Some(format!("{label} is {}", format_ns(nanos))),
                ..Point::new(one_in, nanos as f64)
            }
        });
        Series {
            name,
            colour,
            points: points.collect(),
        }
    };
    let streams = tables::timed_streams(summary);
    let mut series = Vec::new();
    for stream in &streams {
        let Some(headline) = stream.figures.headline() else {
            continue;
        };
        let tail = if stream.tail.is_empty() {
            &coarse_tail(headline)
        } else {
            &stream.tail
        };
        series.push(curve(name(summary, stream), colour(stream), tail));
    }
    if let Some((stream, time)) = streams
        .iter()
        .find_map(|stream| Some((stream, stream.figures.scheduled_latency_ns?)))
    {
        series.push(curve(
            format!("{}, from scheduled time", stream.name()),
            DELAYED,
            &coarse_tail(&time),
        ));
    }
    let ticks = (0..13)
        .map(|power| 10f64.powi(power))
        .map(|one_in| (one_in, percentile(one_in)))
        .collect();
    let (x, y) = (
        Axis::log("percentile", Unit::Count).with_ticks(ticks),
        Axis::log("latency", Unit::Nanoseconds),
    );
    (!series.is_empty()).then(|| line_chart("Percentiles", x, y, &series))
}

pub(super) fn throughput_over_time(summary: &Summary) -> Option<String> {
    let sample = summary.plan().map_or(1, |plan| plan.sample) as f64;
    let timed = summary
        .streams_by_flow()
        .filter(|stream| stream.worst_interval.is_some());
    let series = timed.filter_map(|stream| {
        // Uses the interval length of the summary's worst interval, so that it can be found on the
        // chart.
        let length_ns = stream.worst_interval.as_ref()?.length_ns;
        let time_slices = stream.time_slices.with_slices_of(length_ns);
        let slices: Vec<_> = time_slices.slices().collect();
        let points = slices
            .get(1..slices.len().checked_sub(1)?)?
            .iter()
            .map(|&(start, slice)| {
                let [messages, bytes] = [slice.messages, slice.bytes]
                    .map(|count| count as f64 * sample * 1e9 / length_ns as f64);
                let rate = Unit::MessagesPerSecond.format(messages);
                let payload = Unit::BitsPerSecond.format(8.0 * bytes);
                let hover = Some(format!(
                    "{rate}, {payload} in the {} from {}",
                    format_ns(length_ns),
                    format_moment(start)
                ));
                Point {
                    hover,
                    ..Point::new(start as f64 + length_ns as f64 / 2.0, messages)
                }
            });
        Some(Series {
            name: stream.name(),
            colour: colour(stream),
            points: points.collect(),
        })
    });
    let series: Vec<_> = series.collect();
    let x = run_time(
        series
            .iter()
            .flat_map(|series| &series.points)
            .map(|point| point.x),
    );
    let title = if sample > 1.0 {
        "Throughput over time, estimated from the sample"
    } else {
        "Throughput over time"
    };
    (!series.is_empty()).then(|| {
        line_chart_over(
            |plot| mark_incidents(plot, summary),
            title,
            x,
            Axis::linear("rate", Unit::MessagesPerSecond),
            &series,
        )
    })
}

const PARTS: [(usize, &str); 5] = [
    (4, "waiting to be posted"),
    (0, "send queue, NIC and wire"),
    (6, "both ways and the server's turn"),
    (7, "post to poll, undivided"),
    (1, "waiting to be polled"),
];

/// The length of each of [`PARTS`]. Time on the wire can be separated out only for a one-way
/// message with NIC timestamps.
fn parts(
    stream: &Stream,
    post_delay: Option<f64>,
    transit: f64,
    poll_delay: Option<f64>,
) -> Vec<Option<f64>> {
    match (stream.figures.rtt_ns, poll_delay) {
        (None, Some(_)) => vec![post_delay, Some(transit), None, None, poll_delay],
        (Some(_), Some(_)) => vec![post_delay, None, Some(transit), None, poll_delay],
        (_, None) => vec![post_delay, None, None, Some(transit), None],
    }
}

pub(super) fn breakdown(summary: &Summary) -> Vec<String> {
    let streams = tables::timed_streams(summary);
    let means = streams.iter().filter_map(|stream| {
        let figures = &stream.figures;
        let transit = stream.figures.headline()?.mean;
        let post_delay = figures
            .scheduled_latency_ns
            .map(|scheduled| scheduled.mean - transit);
        Some((
            name(summary, stream),
            parts(
                stream,
                post_delay,
                transit,
                figures.poll_delay_ns.map(|delay| delay.mean),
            ),
        ))
    });
    let slowest = tables::slowest_of(&streams, 6)
        .into_iter()
        .map(|(stream, message)| {
            let [post_delay, poll_delay] =
                [message.post_delay_ns, message.poll_delay_ns].map(|part| Some(part? as f64));
            let label = format!(
                "{}, conn {}, seq {}",
                stream.name(),
                message.connection,
                message.seq
            );
            (
                label,
                parts(stream, post_delay, message.transit_ns as f64, poll_delay),
            )
        });
    let charts: [(_, Vec<Bar>); 2] = [
        ("The mean message", means.collect()),
        ("The slowest", slowest.collect()),
    ];
    let drawn = charts.iter().filter(|(_, bars)| !bars.is_empty());
    drawn
        .map(|(title, bars)| bar_chart(title, Axis::linear("", Unit::Nanoseconds), &PARTS, bars))
        .collect()
}

/// Where there are more connections than columns, each column shows the worst of its neighbours.
pub(super) fn connections(summary: &Summary, stream: &Stream) -> Option<String> {
    let timed = stream
        .connections
        .iter()
        .filter_map(|connection| Some((connection, connection.figures.headline()?)));
    let timed: Vec<(&ConnectionFigures, &Distribution)> = timed.collect();
    timed.get(1)?;
    let numbers = || {
        timed
            .iter()
            .map(|(connection, _)| f64::from(connection.connection))
    };
    let mut plot = Plot::new(
        Axis::linear("connection", Unit::Count)
            .holding(numbers().flat_map(|number| [number - 0.5, number + 0.5])),
        Axis::log("latency", Unit::Nanoseconds).holding(
            timed
                .iter()
                .flat_map(|(_, time)| [time.p50 as f64, time.max as f64]),
        ),
    );
    let groups = || timed.chunks(timed.len().div_ceil(MAX_COLUMNS));
    let legend = [(NEUTRAL, "max"), (DELAYED, "p99"), (colour(stream), "p50")];
    let readers: [fn(&Distribution) -> i64; 3] =
        [|time| time.max, |time| time.p99, |time| time.p50];
    for ((colour, _), read) in legend.into_iter().zip(readers) {
        let worst = groups().filter_map(|group| group.iter().max_by_key(|(_, time)| read(time)));
        plot.dots(
            colour,
            worst.map(|(connection, time)| (f64::from(connection.connection), read(time) as f64)),
        );
    }
    for group in groups() {
        let (first, last) = (group.first()?.0.connection, group.last()?.0.connection);
        let [max, p99, p50] = readers
            .map(|read| format_ns(group.iter().map(|(_, time)| read(time)).max().unwrap_or(0)));
        let which = if first == last {
            format!("connection {first}")
        } else {
            format!("worst of {first} to {last}")
        };
        let rates = group
            .iter()
            .filter_map(|(connection, _)| connection.figures.messages_per_second);
        let rate = rates
            .reduce(f64::min)
            .map(|rate| Unit::MessagesPerSecond.format(rate));
        let rate =
            rate.unwrap_or_else(|| format!("{} rows", format_count(group[0].0.figures.rows)));
        let span = (f64::from(first) - 0.5, f64::from(last) + 0.5);
        plot.hover_between(
            span,
            &format!("{which}: p50 {p50} · p99 {p99} · max {max} · {rate}"),
        );
    }
    Some(plot.finish(&name(summary, stream), &legend))
}
