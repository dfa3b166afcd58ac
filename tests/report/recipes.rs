//! The recipes in docs/reports.md work as printed, on a real trace. They need pandas and DuckDB in the Python that
//! `CQTRACE_PYTHON` names, or else in `python3`.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::tools::{Outcome, python_with, report};

fn recipe(language: &str) -> &'static str {
    let (_, rest) = include_str!("../../docs/reports.md")
        .split_once(&format!("```{language}\n"))
        .unwrap();
    rest.split_once("```").unwrap().0
}

/// A folder with the `t.csv` of a run on the emulated NIC, and the run's summary.
fn trace() -> (TempDir, Value) {
    trace_of("-c 3 -C 500")
}

fn trace_of(flags: &str) -> (TempDir, Value) {
    let folder = tempdir().unwrap();
    let mut run = Command::new(env!("CARGO_BIN_EXE_cqtrace"));
    run.current_dir(folder.path())
        .args(["run", "--loopback", "--csv", "t.csv"])
        .args(flags.split(' '));
    run.env(
        "LD_PRELOAD",
        std::env::current_exe()
            .unwrap()
            .with_file_name("libemulated_nic.so"),
    );
    // Ticks too large for floating point, as a NIC that has been up for years has.
    run.env("EMULATED_NIC", "mlx5")
        .env("EMULATED_NIC_CLOCK_START", (1u64 << 60).to_string());
    Outcome::of(run.env("EMULATED_NIC_FABRIC", folder.path().file_name().unwrap()))
        .assert_says(0, "emulated");
    let summary =
        serde_json::from_slice(&std::fs::read(folder.path().join("t.csv.json")).unwrap()).unwrap();
    (folder, summary)
}

fn streams(summary: &Value) -> &[Value] {
    summary["streams"].as_array().unwrap()
}

fn streams_in(folder: &Path, trace: &str) -> Value {
    report(folder, &[trace, "--summary", "t.csv.json", "--json", "-"]).json()["streams"].take()
}

#[test]
fn pandas_agrees_with_the_summary_and_its_files_come_back() {
    let Some(mut python) = python_with("pandas") else {
        return;
    };
    let (folder, summary) = trace();
    let careless = "pd.read_csv('t.csv').sort_values('latency_ns').to_csv('sorted.csv.gz', sep=';', decimal=',')";
    let ran = Outcome::of(
        python
            .current_dir(folder.path())
            .args(["-c", &format!("{}{careless}", recipe("python"))]),
    );
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    for stream in streams(&summary) {
        let [count, min, max] =
            ["count", "min", "max"].map(|key| stream["latency_ns"][key].to_string());
        let is_its_line = |line: &str| {
            let words: Vec<_> = line.split_whitespace().rev().collect();
            matches!(words[..], [its_max, _, its_min, its_count, ..] if [its_count, its_min, its_max] == [&count, &min, &max])
        };
        assert!(
            ran.stdout.lines().any(is_its_line),
            "{count} {min} {max} in\n{}",
            ran.stdout
        );
    }
    assert_eq!(
        streams_in(folder.path(), "sorted.csv.gz"),
        summary["streams"]
    );
    assert_eq!(
        streams_in(folder.path(), "one.csv")[0]["latency_ns"],
        summary["streams"][0]["connections"][0]["latency_ns"]
    );
}

/// The rows of each statement after the first, which makes the view.
fn query(python: &mut Command, folder: &Path, sql: &str) -> Value {
    let script = "import duckdb, json, sys\n\
        results = [duckdb.sql(each.query) for each in duckdb.extract_statements(sys.argv[1])]\n\
        print(json.dumps([result.fetchall() for result in results[1:]]))";
    Outcome::of(python.current_dir(folder).args(["-c", script, sql])).json()
}

#[test]
fn every_numeric_column_is_read_as_a_number_however_late_its_first_value() {
    let is_text = |column: &Value| {
        ["side", "direction", "status"]
            .iter()
            .any(|name| column == name)
    };
    for flags in [
        "--pattern stream -C 60k",
        "--pattern pingpong -C 30k --op tagged --wc-fields",
        "-C 0",
    ] {
        let (Some(mut duckdb), Some(mut pandas)) = (python_with("duckdb"), python_with("pandas"))
        else {
            return;
        };
        let (folder, summary) = trace_of(flags);
        let sql = format!(
            "{}; DESCRIBE trace; SELECT max(rtt_ns), max(clock_bound_ns) FROM trace",
            recipe("sql")
        );
        let results = query(&mut duckdb, folder.path(), &sql);
        for column in results[2].as_array().unwrap() {
            assert_eq!(
                column[1].as_str().unwrap().ends_with("BIGINT"),
                !is_text(&column[0]),
                "{flags}: {column}"
            );
        }
        let max = |of: fn(&Value) -> &Value| {
            streams(&summary)
                .iter()
                .filter_map(|stream| of(stream).as_i64())
                .max()
        };
        let expected = [
            max(|stream| &stream["rtt_ns"]["max"]),
            max(|stream| &stream["clock_bound_ns"]),
        ];
        assert_eq!(
            [0, 1].map(|at| results[3][0][at].as_i64()),
            expected,
            "{flags}"
        );

        let reading: Vec<&str> = recipe("python")
            .lines()
            .take_while(|line| !line.starts_with("ok ="))
            .collect();
        let script = format!(
            "{}\nimport json; print(json.dumps(list(trace.select_dtypes(exclude='number'))))",
            reading.join("\n")
        );
        let texts = Outcome::of(pandas.current_dir(folder.path()).args(["-c", &script])).json();
        assert!(
            flags == "-C 0" || texts.as_array().unwrap().iter().all(is_text),
            "{flags}: {texts}"
        );
    }
}

#[test]
fn duckdb_agrees_with_the_summary() {
    let Some(mut python) = python_with("duckdb") else {
        return;
    };
    let (folder, summary) = trace();
    let results = query(&mut python, folder.path(), recipe("sql"));
    assert_eq!(results[0].as_array().unwrap().len(), 4);
    for row in results[0].as_array().unwrap() {
        let stream = streams(&summary)
            .iter()
            .find(|stream| (&stream["side"], &stream["direction"]) == (&row[0], &row[1]));
        let latency = &stream.unwrap()["latency_ns"];
        assert_eq!((&row[2], &row[4]), (&latency["count"], &latency["max"]));
        let [exact, found] = [&row[3], &latency["p99"]].map(|p99| p99.as_i64().unwrap());
        assert!(
            (found - exact).abs() <= exact.abs() / 1000,
            "{found} for {exact}"
        );
    }
    let sent = streams(&summary)
        .iter()
        .filter(|stream| stream["direction"] == "tx");
    assert_eq!(
        results[1][0][4].as_i64(),
        sent.filter_map(|stream| stream["latency_ns"]["max"].as_i64())
            .max()
    );
}
