//! The basic client and server run, and the figures in its summary.

use std::collections::HashMap;

use serde_json::Value;

use crate::support::{Row, TestBed, Trace, World, eventually};

#[track_caller]
fn assert_close(found: &Value, expected: f64, tolerance: f64, what: &str) {
    let found = found
        .as_f64()
        .unwrap_or_else(|| panic!("{what} is {found}"));
    assert!(
        (found - expected).abs() <= expected.abs() * tolerance + 1e-6,
        "{what} is {found}, not {expected}"
    );
}

#[track_caller]
fn assert_statistics(found: &Value, mut values: Vec<i64>) {
    if values.is_empty() {
        assert_eq!(found, &Value::Null);
        return;
    }
    values.sort_unstable();
    let count = values.len();
    assert_eq!(
        (&found["count"], &found["min"], &found["max"]),
        (&count.into(), &values[0].into(), &values[count - 1].into())
    );
    let mean = values.iter().sum::<i64>() as f64 / count as f64;
    let variance = values
        .iter()
        .map(|&value| (value as f64 - mean).powi(2))
        .sum::<f64>()
        / count as f64;
    assert_close(&found["mean"], mean, 1e-9, "the mean");
    assert_close(&found["stddev"], variance.sqrt(), 1e-9, "the deviation");
    for (name, per_10k) in [
        ("p50", 5000),
        ("p90", 9000),
        ("p99", 9900),
        ("p999", 9990),
        ("p9999", 9999),
    ] {
        assert_close(
            &found[name],
            values[(count * per_10k).div_ceil(10_000) - 1] as f64,
            0.001,
            name,
        );
    }
}

/// Recomputes a stream's or a connection's figures from rows that are all `ok`.
fn assert_figures(found: &Value, rows: &[&Row]) {
    let bytes: i64 = rows.iter().map(|row| row.int("bytes")).sum();
    assert_eq!(
        (&found["messages"], &found["bytes"]),
        (&rows.len().into(), &bytes.into())
    );
    assert_eq!(
        (&found["lost"], &found["errors"], &found["duplicates"]),
        (&0.into(), &0.into(), &0.into())
    );
    let completion = |row: &Row| {
        row.get("completed_ns")
            .unwrap_or_else(|| row.int("polled_ns"))
    };
    let window = rows.iter().map(|row| completion(row)).max().unwrap()
        - rows.iter().map(|row| row.int("posted_ns")).min().unwrap();
    assert_close(
        &found["messages_per_second"],
        rows.len() as f64 * 1e9 / window as f64,
        1e-9,
        "the message rate",
    );
    assert_close(
        &found["bits_per_second"],
        bytes as f64 * 8e9 / window as f64,
        1e-9,
        "the bit rate",
    );
    assert_eq!(
        found["clock_bound_ns"].as_i64(),
        rows.iter()
            .filter_map(|row| row.get("clock_bound_ns"))
            .max()
    );

    let column = |name: &str| rows.iter().filter_map(|row| row.get(name)).collect();
    let difference = |later, earlier| {
        rows.iter()
            .filter_map(|row| Some(row.get(later)? - row.get(earlier)?))
            .collect()
    };
    assert_statistics(&found["latency_ns"], column("latency_ns"));
    assert_statistics(&found["rtt_ns"], column("rtt_ns"));
    assert_statistics(
        &found["post_to_completion_ns"],
        difference("completed_ns", "posted_ns"),
    );
    assert_statistics(
        &found["poll_delay_ns"],
        difference("polled_ns", "completed_ns"),
    );
}

pub fn assert_json_follows_from_csv(trace: &Trace) {
    let schema = serde_json::from_str(include_str!("../../../docs/summary.schema.json")).unwrap();
    let problems: Vec<_> = jsonschema::validator_for(&schema)
        .unwrap()
        .iter_errors(&trace.json)
        .map(|error| error.to_string())
        .collect();
    assert_eq!(problems, [""; 0]);
    for &(side, direction) in Trace::BOTH_WAYS {
        let found = trace.summary(side, direction);
        let rows = trace.stream(side, direction);
        assert_figures(found, &rows);
        let connections = found["connections"].as_array().unwrap();
        assert_eq!(trace.json["plan"]["connections"], connections.len());
        for (found, connection) in connections.iter().zip(0..) {
            assert_figures(
                found,
                &rows
                    .iter()
                    .copied()
                    .filter(|row| row.int("connection") == connection)
                    .collect::<Vec<_>>(),
            );
        }
    }
}

/// Checks the relations that must hold between the columns of any complete trace with timestamps.
pub fn assert_rows_agree(trace: &Trace) {
    let depth = trace.json["plan"]["depth"].as_i64().unwrap();
    let key = |row: &Row| {
        (
            row.text("side") == "client",
            row.int("connection"),
            row.int("seq"),
        )
    };
    let sent: HashMap<_, _> = trace
        .rows
        .iter()
        .filter(|row| row.text("direction") == "tx")
        .map(|row| (key(row), row))
        .collect();
    let mut polls: HashMap<_, Vec<&Row>> = HashMap::new();
    for row in trace.rows.iter().filter(|row| row.text("status") == "ok") {
        assert_eq!(
            row.int("latency_ns"),
            row.get("completed_ns").unwrap_or(row.int("polled_ns")) - row.int("posted_ns")
        );
        assert!((0..depth).contains(&row.int("in_flight")), "{row:?}");
        if row.text("direction") == "rx" {
            let (is_client, connection, seq) = key(row);
            assert_eq!(
                row.int("posted_ns"),
                sent[&(!is_client, connection, seq)].int("posted_ns")
            );
            assert!(
                row.int("latency_ns") >= -row.int("clock_bound_ns"),
                "it arrived before it was sent: {row:?}"
            );
        } else {
            assert!(
                row.int("polled_ns") > row.int("posted_ns") && row.get("clock_bound_ns").is_none(),
                "{row:?}"
            );
        }
        polls
            .entry((row.text("side"), row.int("batch")))
            .or_default()
            .push(row);
    }
    for mut rows in polls.into_values() {
        rows.sort_by_key(|row| row.int("batch_index"));
        for (row, index) in rows.iter().zip(0..) {
            let poll = (
                row.int("batch_index"),
                row.int("batch_size"),
                row.int("polled_ns"),
            );
            assert_eq!(
                poll,
                (index, rows.len() as i64, rows[0].int("polled_ns")),
                "{rows:?}"
            );
        }
    }
}

#[test]
fn four_connections_give_16000_rows_from_which_the_json_follows() {
    let world = World::new();
    let mut server = world.cqtrace("serve").spawn();
    let finished = world
        .cqtrace(&format!(
            "run {} -c 4 -C 1000 -S 256 --csv t.csv --json t.json",
            world.bed.ipv4()
        ))
        .run();
    let summary = finished
        .succeeds()
        .prints(&[
            "4 connections",
            "emulated",
            "p99",
            "8,000 messages sent, none lost",
        ])
        .stdout;
    assert!(summary.lines().count() <= 24, "{summary}");
    server.wait_for("4 x 1000 x 256 B: complete, 8000 messages");

    let trace = world.trace();
    assert_eq!(trace.rows.len(), 16_000);
    assert_eq!(
        std::fs::read(world.path("t.json")).unwrap(),
        std::fs::read(world.path("t.csv.json")).unwrap()
    );
    trace.assert_complete(Trace::BOTH_WAYS, 4, 1000);
    assert_rows_agree(&trace);
    assert_json_follows_from_csv(&trace);
    assert!(trace.rows.iter().all(|row| row.int("bytes") == 256));
    assert!(trace.has_warning("software-device"));
    for side in ["client", "server"] {
        assert_eq!(trace.json[side]["extended_cq"], world.bed != TestBed::Siw);
        assert_eq!(
            trace.json[side]["timestamp_source"],
            if world.bed == TestBed::Emulator {
                "nic"
            } else {
                "host"
            }
        );
    }
    // Both ends read one machine's clock, so the true offset is known.
    assert!(
        trace.json["clock"]["offset_ns"].as_i64().unwrap().abs()
            <= trace.json["clock"]["offset_bound_ns"].as_i64().unwrap() + 100
    );
}

#[test]
fn pingpong_gives_whole_round_trips_one_at_a_time() {
    let world = World::new();
    let trace = world.run(&world.serve(""), "--pattern pingpong -c 2 -C 50 --warmup 5");
    trace.assert_complete(Trace::BOTH_WAYS, 2, 50);
    assert_rows_agree(&trace);
    assert_json_follows_from_csv(&trace);
    let requests = trace.stream("client", "tx");
    let replies = trace.stream("client", "rx");
    for (index, (request, reply)) in requests.iter().zip(&replies).enumerate() {
        assert_eq!(
            reply.int("rtt_ns"),
            reply.get("completed_ns").unwrap_or(reply.int("polled_ns")) - request.int("posted_ns")
        );
        assert!(
            request.int("seq") == 0
                || request.int("posted_ns") >= replies[index - 1].int("polled_ns")
        );
    }
    assert_eq!(
        trace
            .rows
            .iter()
            .filter(|row| row.get("rtt_ns").is_some())
            .count(),
        100
    );
}

#[test]
fn loopback_prints_an_aligned_line_for_each_row_and_has_no_clock_offset() {
    let world = World::new();
    let finished = world
        .cqtrace("run --loopback -C 3 --print --csv t.csv")
        .run()
        .succeeds();
    let lines: Vec<&str> = finished.stdout.lines().collect();
    assert_eq!(lines.len(), 1 + 12, "{lines:#?}");
    assert!(
        lines[1..]
            .iter()
            .all(|line| line.ends_with(" ok") && line.len() == lines[1].len()),
        "{lines:#?}"
    );
    let clock = &world.trace().json["clock"];
    assert_eq!(
        (&clock["offset_ns"], &clock["offset_bound_ns"]),
        (&0.into(), &0.into())
    );
}

#[test]
fn many_connections_and_many_messages_complete() {
    let world = World::new();
    let server = world.serve("");
    world
        .run(&server, "-c 256 -C 4")
        .assert_complete(Trace::BOTH_WAYS, 256, 4);
    let trace = world.run(&server, "-C 100000 --depth 16 --pattern stream");
    trace.assert_complete(Trace::ONE_WAY, 1, 100_000);
    assert!(trace.rows.iter().all(|row| row.int("in_flight") < 16));
    // A message may be posted only once the server has polled the one that frees its receive.
    let arrivals = trace.stream("server", "rx");
    let rx_depth = trace.json["plan"]["rx_depth"].as_u64().unwrap() as usize;
    for (earlier, later) in arrivals.iter().zip(&arrivals[rx_depth..]) {
        let bound = trace.json["clock"]["offset_bound_ns"].as_i64().unwrap();
        assert!(
            later.int("posted_ns") >= earlier.int("polled_ns") - bound,
            "{later:?} had no credit until {earlier:?}"
        );
    }
    if world.bed == TestBed::Rxe {
        assert!(
            !trace.json["server"]["counters"]
                .as_object()
                .unwrap()
                .keys()
                .any(|name| name.contains("rnr"))
        );
    }
}

#[test]
fn twenty_runs_leave_the_server_as_it_was() {
    let world = World::new();
    let mut server = world.serve("");
    let mut usage_after = |runs: std::ops::Range<usize>| {
        for _ in runs.clone() {
            world
                .run(&server, "-c 4 -C 50")
                .assert_complete(Trace::BOTH_WAYS, 4, 50);
        }
        eventually("the log", || {
            (server.process.stderr().matches(": complete").count() == runs.end).then_some(())
        });
        assert!(!server.process.has_ended());
        let resources = (world.bed != TestBed::Emulator)
            .then(|| world.command("rdma resource show").run().succeeds().stdout);
        (server.process.settled_usage(), resources)
    };
    // The allocator and the libraries keep some memory after its first use, so the baseline is
    // taken after four runs.
    let (early, early_resources) = usage_after(0..4);
    let (late, late_resources) = usage_after(4..20);
    assert_eq!(late_resources, early_resources);
    late.assert_grew_less_than(2048, &early);
}
