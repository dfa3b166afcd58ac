use proptest::prelude::*;

use super::bandwidth::peak_rate;
use super::*;
use crate::trace::Status;

const MS: i64 = 1_000_000;

/// The rows of one stream, from each message's post and, unless it is unsignalled, its poll.
fn stream(
    side: Side,
    direction: Direction,
    times: impl IntoIterator<Item = (i64, Option<i64>)>,
) -> Vec<Row> {
    let row = |(posted, polled_ns): (i64, Option<i64>)| Row {
        posted_ns: Some(posted),
        polled_ns,
        status: if polled_ns.is_some() {
            Status::Ok
        } else {
            Status::Unsignalled
        },
        ..Row::new(side, 0, direction)
    };
    times.into_iter().map(row).collect()
}

fn measure(line: &str, side: Side, rows: &[Row]) -> EndFigures {
    EndFigures::measure(rows, &CommandLine::of(line).unwrap(), side).unwrap()
}

fn rates(figures: &EndFigures) -> Vec<(u64, f64, f64)> {
    let RowFigures::Bandwidth { own, other } = figures.row else {
        panic!("not a bandwidth")
    };
    let rounded = |it: MessageRates| (it.iterations, it.peak.round(), it.average.round());
    [own].into_iter().chain(other).map(rounded).collect()
}

/// Posts with these gaps between them, in nanoseconds.
fn posts_apart(gaps: impl IntoIterator<Item = i64>) -> Vec<Row> {
    let times = [0].into_iter().chain(gaps).scan(0, |time, gap| {
        *time += gap;
        Some((*time, Some(*time + 1)))
    });
    stream(Side::Client, Direction::Tx, times)
}

#[test]
fn the_average_runs_from_the_first_post_and_the_peak_is_the_best_range() {
    // The last four messages take 2 ms, and all six 10 ms.
    let times = [
        (0, None),
        (1, Some(8)),
        (8, None),
        (8, Some(10)),
        (8, None),
        (9, Some(10)),
    ];
    let times = times.map(|(post, poll)| (post * MS, poll.map(|poll| poll * MS)));
    let mut rows = stream(Side::Client, Direction::Tx, times);
    let of = |line, rows: &[Row]| rates(&measure(line, Side::Client, rows));
    assert_eq!(of("ib_write_bw -n 6", &rows), [(6, 2000.0, 600.0)]);
    assert_eq!(of("ib_write_bw -n 6 -N", &rows), [(6, 0.0, 600.0)]);

    // A second QP doubles the iterations, and the other direction has figures of its own.
    rows.extend(rows.clone());
    rows.extend(stream(Side::Server, Direction::Tx, times));
    assert_eq!(
        of("ib_write_bw -n 6 -q 2 -b", &rows),
        [(12, 4000.0, 1200.0), (6, 2000.0, 600.0)]
    );
}

#[test]
fn a_receiver_starts_at_its_first_poll_and_counts_only_what_came() {
    let mut rows = stream(
        Side::Server,
        Direction::Rx,
        (1..=6).map(|n| (0, Some(n * MS))),
    );
    (rows[2].status, rows[2].polled_ns) = (Status::Lost, None);
    let figures = measure("ib_send_bw -c UD -n 6", Side::Server, &rows);
    assert_eq!(rates(&figures), [(5, 0.0, 1000.0)]);

    let at_once = stream(Side::Server, Direction::Rx, [(0, Some(MS)); 5]);
    assert_eq!(
        rates(&measure("ib_send_bw -n 5", Side::Server, &at_once)),
        [(5, 0.0, 5000.0)]
    );
}

#[test]
fn a_timed_run_counts_the_completions_between_its_margins() {
    // One message a millisecond in the first second and the last, and two in between.
    let posts = (0..8000).filter(|n| (2000..6000).contains(n) || n % 2 == 0);
    let times: Vec<_> = posts.map(|n| (n * MS / 2, Some(n * MS / 2 + 1))).collect();
    let mut rows = stream(Side::Client, Direction::Tx, times.clone());
    let figures = measure("ib_write_bw -D 4", Side::Client, &rows);
    assert_eq!(rates(&figures), [(4000, 0.0, 2000.0)]);
    assert_eq!(
        figures.hidden,
        ["the row leaves out the first and last 1 s, with 2,000 of the 6,000 completed messages"]
    );
    assert_eq!(
        rates(&measure("ib_write_bw -D 4 -f 0", Side::Client, &rows)),
        [(6000, 0.0, 1500.0)]
    );

    let timed = |average_us| RowFigures::TimedLatency {
        iterations: 4000,
        average_us,
        per_second: 2000.0,
    };
    assert_eq!(
        measure("ib_send_lat -D 4", Side::Client, &rows).row,
        timed(250.0)
    );
    assert_eq!(
        measure("ib_read_lat -D 4", Side::Client, &rows).row,
        timed(500.0)
    );

    rows.extend(stream(Side::Client, Direction::Rx, times));
    assert_eq!(
        rates(&measure("ib_send_bw -b -D 4", Side::Client, &rows)),
        [(8000, 0.0, 4000.0)]
    );
}

#[test]
fn latency_halves_the_gaps_and_drops_the_two_slowest() {
    let rows = posts_apart([4000, 200_000, 2000, 13_000, 60_000, 5000]);
    let figures = measure("ib_send_lat -n 7", Side::Client, &rows);
    // 1, 2, 2.5 and 6.5 are kept. Their deviations from 3 are cut down to 2, 1, 0 and 3.
    let expected = LatencyRow {
        iterations: 7,
        min: 1.0,
        max: 30.0,
        typical: 2.25,
        average: 3.0,
        stdev: 3.5f64.sqrt(),
        p99: 30.0,
        p999: 30.0,
    };
    assert_eq!(figures.row, RowFigures::Latency(expected));
    assert_eq!(
        Vec::from_iter(figures.gaps.unwrap().kept()),
        [1.0, 2.0, 2.5, 6.5]
    );
    assert!(
        figures.hidden[0].contains("100.00 and 30.00 usec; over all samples the mean is 23.67")
    );
}

#[test]
fn percentiles_have_perftests_indexes_and_reads_are_not_halved() {
    let rows = posts_apart((1..1000).rev().map(|us| us * 1000));
    let RowFigures::Latency(row) = measure("ib_read_lat", Side::Client, &rows).row else {
        panic!("not a latency")
    };
    // 997 are kept, so the indexes from 0 are 498, 988 and 997.
    assert_eq!(
        (row.iterations, row.typical, row.p99, row.p999, row.max),
        (1000, 499.0, 989.0, 998.0, 998.0)
    );
}

#[test]
fn a_run_without_completions_is_an_error_and_not_a_figure() {
    for line in [
        "ib_send_bw",
        "ib_send_bw -D 1",
        "ib_send_lat",
        "ib_send_lat -D 1",
    ] {
        let nothing: &[Row] = &[];
        assert!(
            EndFigures::measure(nothing, &CommandLine::of(line).unwrap(), Side::Server).is_err()
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases(200))]

    #[test]
    fn the_peak_equals_a_search_of_all_ranges(
        steps in prop::collection::vec((0..500i64, 1..3000i64), 1..80),
        signal_every in 1..5usize,
    ) {
        let (mut posts, mut polls) = (Vec::new(), Vec::<i64>::new());
        for (gap, latency) in steps {
            let posted = posts.last().unwrap_or(&0) + gap;
            posts.push(posted);
            polls.push((posted + latency).max(*polls.last().unwrap_or(&0)));
        }
        let (mut completions, mut done, mut expected) = (Vec::new(), 0, 0.0f64);
        for chunk in polls.chunks(signal_every) {
            let polled = chunk[chunk.len() - 1];
            completions.push((polled, chunk.len() as u64));
            done += chunk.len();
            for (first, posted) in posts[..done].iter().enumerate() {
                expected = expected.max((done - first) as f64 * 1e9 / (polled - posted) as f64);
            }
        }
        let found = peak_rate(posts, completions);
        prop_assert!((found / expected - 1.0).abs() < 1e-9, "{found} {expected}");
    }
}
