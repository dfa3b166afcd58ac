//! Each figure means what docs/formats.md says.

use cqtrace::internals::{Direction, Op, Pattern, Plan, Side, Timestamps};
use cqtrace::internals::{Distribution, Figures, Summary};
use cqtrace::internals::{Row, RunInfo, Status, Warning};
use serde_json::Value;

use crate::made_up::{BOUND_NS, Run, plan};

fn stream_plan(connections: u32, count: u64) -> Plan {
    Plan {
        pattern: Pattern::Stream,
        ..plan(connections, count)
    }
}

fn assert_describes(found: Option<Distribution>, mut values: Vec<i64>) {
    let Some(found) = found else {
        return assert_eq!(values, [0; 0]);
    };
    values.sort_unstable();
    let count = values.len();
    let mean = values.iter().sum::<i64>() as f64 / count as f64;
    assert_eq!(
        (found.count, found.min, found.mean, found.max),
        (count as u64, values[0], mean, values[count - 1])
    );
    let variance = values
        .iter()
        .map(|&value| (value as f64 - mean).powi(2))
        .sum::<f64>()
        / count as f64;
    assert!((found.stddev - variance.sqrt()).abs() < 1e-6);
    for (value, share) in [
        (found.p50, 5000),
        (found.p90, 9000),
        (found.p99, 9900),
        (found.p999, 9990),
        (found.p9999, 9999),
    ] {
        let exact = values[(count * share).div_ceil(10_000) - 1];
        assert!(
            (value - exact).abs() <= exact.abs() / 1000,
            "{value} for {exact}"
        );
    }
}

fn assert_recomputes(figures: &Figures, rows: &[&Row]) {
    let values =
        |of: fn(&Row) -> Option<i64>| rows.iter().filter_map(|row| of(row)).collect::<Vec<_>>();
    assert_describes(figures.latency_ns, values(|row| row.latency_ns));
    assert_describes(figures.rtt_ns, values(|row| row.rtt_ns));
    assert_describes(
        figures.poll_delay_ns,
        values(|row| Some(row.polled_ns? - row.completed_ns?)),
    );
    assert_describes(
        figures.post_to_completion_ns,
        values(|row| Some(row.completed_ns? - row.posted_ns?)),
    );
    assert_describes(
        figures.scheduled_latency_ns,
        values(|row| Some(row.completed_ns? - row.scheduled_ns?)),
    );
    let window = values(|row| row.completed_ns).iter().max().unwrap()
        - values(|row| row.posted_ns).iter().min().unwrap();
    assert_eq!(
        (figures.messages, figures.bytes),
        (Some(rows.len() as u64), Some(256 * rows.len() as u64))
    );
    assert_eq!(
        figures.bits_per_second,
        Some(2048e9 * rows.len() as f64 / window as f64)
    );
}

#[test]
fn every_stream_and_connection_can_be_recomputed_from_its_rows() {
    let run = Run::new(Plan {
        pattern: Pattern::Pingpong,
        rate: Some(1e5),
        ..plan(3, 5000)
    });
    let summary = run.summary();
    assert_eq!(summary.streams.len(), 4);
    for stream in &summary.streams {
        let rows = || {
            run.rows
                .iter()
                .filter(|row| (row.side, row.direction) == (stream.side, stream.direction))
        };
        assert_recomputes(&stream.figures, &rows().collect::<Vec<_>>());
        assert_eq!(stream.connections.len(), 3);
        for connection in &stream.connections {
            let own: Vec<_> = rows()
                .filter(|row| row.connection == connection.connection)
                .collect();
            assert_recomputes(&connection.figures, &own);
        }
        assert_eq!(
            stream.figures.clock_bound_ns,
            (stream.direction == Direction::Rx).then_some(BOUND_NS)
        );
    }
}

#[test]
fn only_ok_rows_have_latency_and_each_status_has_its_count() {
    use Status::*;
    let mut run = Run::new(Plan {
        op: Op::Tagged,
        ..stream_plan(1, 8)
    });
    let statuses = [
        Ok,
        Ok,
        Ok,
        Unsignalled,
        Lost,
        Duplicate,
        Flushed,
        Incomplete,
    ];
    for (row, (status, latency)) in run.rows[8..]
        .iter_mut()
        .zip(statuses.into_iter().zip([-30, 10, 50, 9, 9, 9, 9, 9]))
    {
        (row.status, row.latency_ns, row.expected) = (status, Some(latency), Some(latency != 50));
    }
    let figures = &run.summary().streams[1].figures;
    let counts = [
        figures.messages,
        figures.lost,
        figures.duplicates,
        figures.errors,
        figures.unexpected,
    ];
    assert_eq!(counts, [4, 1, 1, 2, 1].map(Some));
    assert_describes(figures.latency_ns, vec![-30, 10, 50]);
    assert_describes(figures.expected_latency_ns, vec![-30, 10]);
    assert_describes(figures.unexpected_latency_ns, vec![50]);
}

#[test]
fn sampled_and_untimed_runs_take_their_counts_from_the_totals() {
    let mut sampled = Run::new(Plan {
        sample: 10,
        ..stream_plan(2, 100)
    });
    sampled.rows.retain(|row| row.seq % 10 == 3);
    let mut untimed = Run::new(Plan {
        timestamps: Timestamps::Off,
        ..stream_plan(2, 100)
    });
    for row in &mut untimed.rows {
        (
            row.posted_ns,
            row.completed_ns,
            row.polled_ns,
            row.latency_ns,
        ) = (None, None, None, None);
    }
    for (mut run, timed, per_connection) in [(sampled, Some(20), None), (untimed, None, Some(100))]
    {
        run.info.totals[0].first_posted_ns = Some(1000);
        (
            run.info.totals[1].first_posted_ns,
            run.info.totals[1].last_polled_ns,
        ) = (None, Some(2_001_000));
        let received = &run.summary().streams[1];
        assert_eq!(
            (
                received.figures.messages,
                received.figures.messages_per_second
            ),
            (Some(200), Some(100_000.0))
        );
        assert_eq!(
            received.figures.latency_ns.map(|latency| latency.count),
            timed
        );
        let connection = &received.connections[0].figures;
        assert_eq!(
            (connection.messages, connection.messages_per_second),
            (per_connection, None)
        );
    }
}

#[test]
fn what_was_not_measured_is_null() {
    let mut run = Run::new(plan(1, 10));
    run.rows.retain(|row| row.side == Side::Client);
    run.info.totals.truncate(2);
    for row in &mut run.rows[10..] {
        (row.posted_ns, row.latency_ns) = (None, None);
    }
    let summary = run.summary();
    let received = &summary.streams[1].figures;
    assert_eq!(
        (
            received.messages,
            received.messages_per_second,
            received.latency_ns
        ),
        (Some(10), None, None)
    );
    assert_eq!(summary.streams[2].figures, Figures::default());
}

#[test]
fn a_senders_pause_shows_from_the_schedule_and_in_the_worst_interval() {
    let summary = Run::with_a_pause().summary();
    let sent = &summary.streams[0];
    assert!(sent.figures.latency_ns.unwrap().max < 50_000);
    // The 10,000 late messages are spread evenly up to 50 ms, and a tenth of all 30,000 is 3,000 of them.
    assert!((sent.figures.scheduled_latency_ns.unwrap().p90 - 35_000_000).abs() < 50_000);
    let stall = sent.stall.as_ref().unwrap();
    assert_eq!((stall.seq, stall.duration_ns), (10_000, 50_000_000));
    assert_eq!(
        (sent.slowest[0].seq, sent.slowest[0].post_delay_ns),
        (10_000, Some(50_000_100))
    );
    let worst = sent.worst_interval.as_ref().unwrap();
    assert!(
        worst.messages_per_second == 0.0 && (100_000_000..150_000_000).contains(&worst.start_ns)
    );
    let rate = sent.rate.as_ref().unwrap();
    assert_eq!([rate.asked, rate.scheduled, rate.achieved], [Some(1e5); 3]);
}

/// Moves every post and completion of a run later, as a stall before its first would.
fn delay(run: &mut Run, posts_ns: i64, completions_ns: i64) {
    for row in &mut run.rows {
        row.posted_ns = row.posted_ns.map(|ns| ns + posts_ns);
        row.completed_ns = row.completed_ns.map(|ns| ns + completions_ns);
    }
}

#[test]
fn a_stall_before_the_first_post_is_in_the_window_and_the_worst_interval() {
    let mut paced = Run::new(Plan {
        rate: Some(1e5),
        ..stream_plan(1, 10_000)
    });
    let mut timed = Run::new(stream_plan(1, 10_000));
    (timed.info.plan.count, timed.info.plan.duration_ns) = (None, Some(200_000_000));
    for totals in &mut timed.info.totals {
        (totals.timed_from_ns, totals.timed_until_ns) = (Some(0), Some(200_000_000));
    }
    for run in [&mut paced, &mut timed] {
        delay(run, 100_000_000, 100_000_000);
        for stream in run.summary().streams {
            assert!(
                (stream.figures.messages_per_second.unwrap() - 50_000.0).abs() < 50.0,
                "{stream:?}"
            );
            assert_eq!(stream.worst_interval.unwrap().messages_per_second, 0.0);
        }
    }
}

#[test]
fn a_stall_before_the_first_completion_is_the_worst_interval() {
    let mut run = Run::new(stream_plan(1, 10_000));
    delay(&mut run, 0, 100_000_000);
    assert_eq!(
        run.summary().streams[0]
            .worst_interval
            .as_ref()
            .unwrap()
            .messages_per_second,
        0.0
    );
}

#[test]
fn a_timed_stream_that_moved_nothing_has_a_rate_of_zero_and_no_latency_to_pass() {
    let mut run = Run::new(plan(1, 100));
    (run.info.plan.count, run.info.plan.duration_ns) = (None, Some(1_000_000));
    run.rows
        .retain(|row| (row.side, row.direction) != (Side::Server, Direction::Tx));
    for totals in &mut run.info.totals {
        (totals.timed_from_ns, totals.timed_until_ns) = (Some(0), Some(1_000_000));
        totals.messages *=
            u64::from((totals.side, totals.direction) != (Side::Server, Direction::Tx));
    }
    let status = |text: &str| {
        run.summary()
            .require(&[text.parse().unwrap()])
            .map_err(|error| error.exit_status())
    };
    assert_eq!(
        [status("messages_per_second>1"), status("p99<1s")],
        [Err(3), Err(1)]
    );
}

#[test]
fn a_steady_run_has_no_stall_and_no_odd_connection_but_a_slow_one_is_named() {
    let mut run = Run::new(Plan {
        rate: Some(1e5),
        signal_every: 4,
        ..stream_plan(5, 900)
    });
    for row in run
        .rows
        .iter_mut()
        .filter(|row| row.direction == Direction::Tx && row.seq % 4 != 3)
    {
        (row.status, row.completed_ns, row.polled_ns, row.latency_ns) =
            (Status::Unsignalled, None, None, None);
    }
    for stream in run.summary().streams {
        assert_eq!((stream.stall, stream.standout), (None, None));
        assert!((420e3..=500e3).contains(&stream.worst_interval.unwrap().messages_per_second));
    }
    run.rows
        .iter_mut()
        .filter(|row| row.connection == 3)
        .for_each(|row| row.latency_ns = row.latency_ns.map(|ns| 3 * ns));
    assert_eq!(
        run.summary().streams[1]
            .standout
            .as_ref()
            .map(|odd| odd.connection),
        Some(3)
    );
}

/// The published schema allows new keys. This one does not, so that none goes undocumented.
fn closed(mut schema: Value) -> Value {
    fn close(schema: &mut Value) {
        let Value::Object(keywords) = schema else {
            return;
        };
        keywords.values_mut().for_each(close);
        if keywords.contains_key("properties") && !keywords.contains_key("$comment") {
            keywords.insert("unevaluatedProperties".into(), false.into());
        }
    }
    close(&mut schema);
    schema
}

#[test]
fn the_json_follows_the_published_schema() {
    let schema = serde_json::from_str(include_str!("../../docs/summary.schema.json")).unwrap();
    let schema = jsonschema::validator_for(&closed(schema)).unwrap();
    let mut full = Run::with_a_pause().summary();
    full.require(&["p99<1s".parse().unwrap()]).unwrap();
    full.notices.push(Warning {
        code: "a".into(),
        message: "b".into(),
        remedy: "c".into(),
    });
    let mut uneven = Run::new(Plan {
        pattern: Pattern::Pingpong,
        ..plan(3, 50)
    });
    uneven.rows[..50]
        .iter_mut()
        .for_each(|row| row.latency_ns = Some(1_000_000));
    let mut never_started = Run {
        info: RunInfo::new(plan(1, 1), 0),
        rows: Vec::new(),
    };
    never_started
        .info
        .mark_failed(&cqtrace::internals::Error::failed("nobody listens"));
    let without_info = Summary {
        info: None,
        ..full.clone()
    };

    for summary in [
        full,
        uneven.summary(),
        never_started.summary(),
        without_info,
    ] {
        let mut json = serde_json::to_value(&summary).unwrap();
        let flaws: Vec<_> = schema
            .iter_errors(&json)
            .map(|flaw| format!("{}: {:.200}", flaw.instance_path(), flaw.to_string()))
            .collect();
        assert_eq!(flaws, [""; 0]);
        assert_eq!(
            serde_json::to_value(Summary::from_json(&json.to_string()).unwrap()).unwrap(),
            json
        );
        json["streams"][0]["messages"] = "many".into();
        assert!(!schema.is_valid(&json));
    }
}
