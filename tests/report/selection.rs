//! `report --from --to --connection`. In a made-up run, each connection posts a message every 10 us.

use std::fs;
use std::path::Path;

use cqtrace::internals::{Direction, Pattern, Plan, Row, Side, Status};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::made_up::{Run, plan};
use crate::tools::{Outcome, report};

fn stream_of(connections: u32, count: u64) -> Run {
    Run::new(Plan {
        pattern: Pattern::Stream,
        ..plan(connections, count)
    })
}

fn saved(run: &Run) -> TempDir {
    let folder = tempdir().unwrap();
    run.save(folder.path(), "t.csv");
    folder
}

fn report_with(folder: &Path, arguments: &str) -> Outcome {
    report(folder, &arguments.split(' ').collect::<Vec<_>>())
}

fn summary_of(folder: &Path, arguments: &str) -> Value {
    report_with(folder, &format!("{arguments} --json -")).json()
}

fn is_sent(row: &Row) -> bool {
    row.direction == Direction::Tx
}

#[test]
fn every_figure_and_export_is_of_the_rows_that_completed_in_the_window() {
    let run = stream_of(4, 1000);
    let folder = saved(&run);
    let flags = "t.csv --from 2ms --to 6ms --connection 0,2-3 --csv part.csv";
    let summary = summary_of(folder.path(), flags);
    assert_eq!(
        summary["selection"],
        json!({"from_ns": 2_000_000, "to_ns": 6_000_000, "connections": [0, 2, 3]})
    );
    let is_selected = |row: &&Row| {
        row.connection != 1 && (2_000_000..6_000_000).contains(&row.completed_ns.unwrap())
    };
    let selected = || run.rows.iter().filter(is_selected);
    for (at, side) in [Side::Client, Side::Server].into_iter().enumerate() {
        let rows = || selected().filter(|row| row.side == side);
        let stream = &summary["streams"][at];
        assert_eq!(stream["messages"], rows().count());
        assert_eq!(stream["window_ns"], 4_000_000);
        assert_eq!(stream["messages_per_second"], rows().count() as f64 * 250.0);
        let slowest = rows().filter_map(|row| row.latency_ns).max();
        assert_eq!(stream["latency_ns"]["max"].as_i64(), slowest);
        assert_eq!(stream["connections"][1]["connection"], 2);
        assert_eq!(stream["connections"][1]["window_ns"], 4_000_000);
    }
    let exported = fs::read_to_string(folder.path().join("part.csv")).unwrap();
    assert_eq!(exported.lines().count(), 1 + selected().count());
    let shown = report_with(folder.path(), flags).stdout;
    assert!(shown.contains("2.000 ms to 6.000 ms"), "{shown}");
}

#[test]
fn one_connection_has_the_figures_that_the_whole_summary_gives_it() {
    let folder = saved(&Run::new(plan(3, 300)));
    let whole = summary_of(folder.path(), "t.csv");
    let one = summary_of(folder.path(), "t.csv --connection 1");
    assert_eq!(whole.get("selection"), None);
    for at in 0..4 {
        let expected = &whole["streams"][at]["connections"][1];
        assert_eq!(one["streams"][at]["connections"], json!([expected]));
        for key in ["messages", "window_ns", "bits_per_second", "latency_ns"] {
            assert_eq!(one["streams"][at][key], expected[key], "{key}");
        }
    }
}

#[test]
fn a_stall_at_the_windows_edge_lowers_its_rates_and_fails_its_thresholds() {
    // Nothing is posted from 100 ms to 150 ms.
    let folder = saved(&Run::with_a_pause());
    let summary = summary_of(folder.path(), "t.csv --from 50ms --to 150ms");
    let sent = &summary["streams"][0];
    for rate in [&sent["messages_per_second"], &sent["rate"]["achieved"]] {
        assert!((rate.as_f64().unwrap() - 50_000.0).abs() < 50.0, "{rate}");
    }
    assert_eq!(sent["worst_interval"]["messages_per_second"], 0.0);

    let limit = "--require tx.scheduled_latency.max<1ms";
    report_with(folder.path(), &format!("t.csv --to 90ms {limit}")).assert_says(0, "");
    report_with(folder.path(), &format!("t.csv --from 90ms {limit}")).assert_says(3, "was missed");
    report_with(folder.path(), "t.csv --from 110ms --to 140ms")
        .assert_says(2, "no message completed");
}

#[test]
fn a_window_is_cut_to_the_run_which_lasts_at_least_its_duration() {
    let mut run = stream_of(1, 1000);
    let last = run.rows.iter().filter_map(|row| row.completed_ns).max();
    let summary = summary_of(saved(&run).path(), "t.csv --from 0 --to 1h");
    assert_eq!(summary["selection"]["from_ns"], 5000);
    assert_eq!(summary["selection"]["to_ns"], last.unwrap() + 1);
    assert_eq!(summary["streams"][0]["messages"], 1000);

    (run.info.plan.count, run.info.plan.duration_ns) = (None, Some(20_000_000));
    for totals in &mut run.info.totals {
        (totals.timed_from_ns, totals.timed_until_ns) = (Some(0), Some(20_000_000));
    }
    let folder = saved(&run);
    let summary = summary_of(folder.path(), "t.csv --from 5ms --csv part.csv");
    assert_eq!(summary["streams"][0]["window_ns"], 15_000_000);
    assert_eq!(summary_of(folder.path(), "part.csv.json"), summary);
    let summary = summary_of(folder.path(), "t.csv --connection 0");
    assert_eq!(summary["streams"][0]["window_ns"], 20_000_000);
}

#[test]
fn rows_without_a_completion_are_selected_too() {
    let mut run = stream_of(1, 1000);
    for row in &mut run.rows {
        row.status = match row.seq {
            seq if is_sent(row) && seq % 100 != 99 => Status::Unsignalled,
            100..400 if !is_sent(row) => Status::Lost,
            _ => continue,
        };
        (row.completed_ns, row.polled_ns, row.latency_ns) = (None, None, None);
    }
    let summary = summary_of(saved(&run).path(), "t.csv --from 1.5ms --to 3.8ms");
    // The sends that complete at 2 ms and at 3 ms each cover a hundred.
    assert_eq!(summary["streams"][0]["messages"], 200);
    let received = &summary["streams"][1];
    assert_eq!(received["lost"], 230);
    assert_eq!(received["messages_per_second"], 0.0);
}

#[test]
fn the_runs_totals_are_never_taken_for_a_selections() {
    let mut run = stream_of(2, 1000);
    run.info.totals[1].reordered = 7;
    run.rows.retain(is_sent);
    let summary = summary_of(saved(&run).path(), "t.csv --to 5ms");
    for key in ["messages", "messages_per_second", "reordered"] {
        assert_eq!(summary["streams"][1][key], Value::Null, "{key}");
    }

    let mut run = stream_of(2, 1000);
    run.info.plan.sample = 10;
    run.rows.retain(|row| row.seq % 10 == 0);
    let summary = summary_of(saved(&run).path(), "t.csv --to 5ms");
    let sent = &summary["streams"][0];
    assert_eq!(sent["latency_ns"]["count"], 100);
    assert!(sent["messages"].is_null() && sent["bits_per_second"].is_null());

    let mut run = Run::with_a_pause();
    run.info.totals[0].unsent = Some(9);
    report_with(saved(&run).path(), "t.csv --from 200ms --require tx.p99<1s")
        .assert_says(1, "never sent");
}

#[test]
fn a_narrowed_export_reads_back_the_same_and_can_be_narrowed_further() {
    let folder = saved(&Run::new(plan(3, 1000)));
    let folder = folder.path();
    let flags = "--from 2ms --to 8ms --connection 1..2";
    let exports = "--csv part.csv --parquet part.parquet";
    let part = summary_of(folder, &format!("t.csv {flags} {exports}"));
    let smaller = summary_of(folder, "t.csv --from 5ms --to 8ms --connection 2");
    for name in ["part.csv", "part.parquet"] {
        assert_eq!(summary_of(folder, name), part, "{name}");
        let again = summary_of(folder, &format!("{name} --from 5ms --to 1s --connection 2"));
        assert_eq!(again, smaller, "{name}");
        report_with(folder, &format!("{name} --to 1ms"))
            .assert_says(2, "from 2.000 ms to 8.000 ms");
    }
    assert_eq!(summary_of(folder, "part.csv.json"), part);

    // Cut off within its first stream, the rows no longer fill the window.
    let text = fs::read_to_string(folder.join("part.csv")).unwrap();
    let cut: String = text.split_inclusive('\n').take(301).collect();
    fs::write(folder.join("part.csv"), cut).unwrap();
    let summary = summary_of(folder, "part.csv");
    assert_eq!(summary["coverage"], "partial");
    let rate = summary["streams"][0]["messages_per_second"]
        .as_f64()
        .unwrap();
    assert!((rate - 100_000.0).abs() < 2000.0, "{rate}");
}

#[test]
fn a_filtered_trace_has_no_rate_in_a_selection_either() {
    let folder = saved(&stream_of(1, 1000));
    let text = fs::read_to_string(folder.path().join("t.csv")).unwrap();
    let every_other: String = text.split_inclusive('\n').step_by(2).collect();
    fs::write(folder.path().join("t.csv"), every_other).unwrap();
    for flags in ["t.csv --to 5ms", "t.csv --to 5ms --rows-only"] {
        let sent = &summary_of(folder.path(), flags)["streams"][0];
        assert!(sent["rows"] != 0 && sent["messages_per_second"].is_null());
    }
}

#[test]
fn a_selection_of_nothing_is_an_error_that_writes_no_file() {
    let mut run = stream_of(4, 1000);
    let folder = saved(&run);
    for (flags, cause) in [
        (
            "t.csv --from 5",
            "outside the trace, which runs from 0.005 ms to 10.000 ms",
        ),
        ("t.csv --from 3ms --to 2ms", "from 3ms to 2ms is empty"),
        ("t.csv --to 0", "is empty"),
        ("t.csv --from -1s", "expected a time"),
        ("t.csv --connection 2-5", "no connections 4-5"),
        ("t.csv --connection 3-1", "expected connection numbers"),
        ("t.csv.json --to 1ms", "has no rows"),
        (". --to 1ms", "not a folder"),
    ] {
        report_with(folder.path(), &format!("{flags} --json s.json")).assert_says(2, cause);
    }
    assert!(!folder.path().join("s.json").exists());

    for row in &mut run.rows {
        (
            row.posted_ns,
            row.completed_ns,
            row.polled_ns,
            row.latency_ns,
        ) = (None, None, None, None);
    }
    let folder = saved(&run);
    report_with(folder.path(), "t.csv --to 1ms").assert_says(2, "has no times");
    let summary = summary_of(folder.path(), "t.csv --connection 3");
    assert_eq!(summary["streams"][0]["messages"], 1000);
}

#[test]
fn a_selection_has_the_incidents_in_it_by_the_whole_runs_usual_time() {
    let folder = saved(&Run::with_a_stall());
    let before = summary_of(folder.path(), "t.csv --to 90ms");
    assert_eq!(before["incidents"], json!([]));

    // Every message in this part was slow, so its own median would hide them all.
    let inside = summary_of(
        folder.path(),
        "t.csv --from 150ms --to 160ms --csv part.csv",
    );
    let incident = &inside["incidents"][0];
    assert_eq!(
        [&incident["cause"], &incident["side"]],
        ["host-stall", "client"]
    );
    assert_eq!(incident["messages"], inside["streams"][1]["messages"]);
    let again = summary_of(folder.path(), "part.csv");
    assert_eq!(again["incidents"], inside["incidents"]);
}
