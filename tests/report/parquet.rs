//! `--parquet` holds the CSV's rows and the summary, as DuckDB and pyarrow read them, and `report`
//! reads it back, also after those have rewritten it.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use cqtrace::internals::{Op, Pattern, Plan, Status, WcField, report_on_bytes};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::made_up::{Run, plan};
use crate::tools::{Outcome, python_with, report, report_command};

/// `t.csv` and `t.parquet` of a run that has every column, with the extreme values of each type.
fn saved(count: u64) -> TempDir {
    let mut run = Run::new(Plan {
        pattern: Pattern::Pingpong,
        op: Op::Tagged,
        rate: Some(1e5),
        wc_fields: vec![WcField::Tag],
        ..plan(2, count)
    });
    for row in &mut run.rows {
        row.expected = row.clock_bound_ns.map(|_| row.seq % 7 > 0);
        row.nic_ticks = Some((1 << 60) + row.seq);
        if row.seq % 3 > 0 {
            row.wc
                .set(WcField::Tag, [0, u64::MAX, 1][row.seq as usize % 3]);
        }
    }
    if let [first, second, ..] = &mut run.rows[..] {
        first.scheduled_ns = Some(-5);
        (second.status, second.latency_ns) = (Status::Flushed, None);
    }
    let folder = tempdir().unwrap();
    run.save(folder.path(), "t.csv");
    report(folder.path(), &["t.csv", "--parquet", "t.parquet"]).assert_says(0, "");
    folder
}

fn summary_of(folder: &Path, arguments: &[&str]) -> Value {
    report(folder, &[arguments, &["--json", "-"]].concat()).json()
}

fn run_python(mut python: Command, folder: &Path, script: &str) -> Value {
    Outcome::of(python.current_dir(folder).args(["-c", script])).json()
}

#[test]
fn a_parquet_file_alone_gives_back_the_csv_and_its_summary() {
    // The largest has more than one row group.
    for count in [0, 20, 17_000] {
        let folder = saved(count);
        let at = |name: &str| folder.path().join(name);
        report(folder.path(), &["t.parquet", "--csv", "back.csv"]).assert_says(0, "");
        for (back, original) in [("back.csv", "t.csv"), ("back.csv.json", "t.csv.json")] {
            let [found, expected] = [back, original].map(|name| fs::read(at(name)).unwrap());
            assert!(found == expected, "{back} of {count} messages");
        }
        assert!(!at("t.parquet.json").exists());
    }
}

#[test]
fn it_is_read_from_a_pipe_or_gzip_and_keeps_the_verdicts() {
    let folder = saved(20);
    let expected = summary_of(folder.path(), &["t.csv"]);
    report(folder.path(), &["t.csv", "--parquet", "t.parquet.gz"]).assert_says(0, "");
    assert_eq!(summary_of(folder.path(), &["t.parquet.gz"]), expected);
    let file = File::open(folder.path().join("t.parquet")).unwrap();
    let piped = Outcome::of(report_command(folder.path(), &["-", "--json", "-"]).stdin(file));
    assert_eq!(piped.json(), expected);

    let missed = [
        "t.csv",
        "--parquet",
        "missed.parquet",
        "--require",
        "p99<1ns",
    ];
    report(folder.path(), &missed).assert_says(3, "was missed");
    let bytes = fs::read(folder.path().join("missed.parquet")).unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains(r#""met":false"#));
}

#[test]
fn duckdb_and_pyarrow_read_the_csvs_values_with_their_types() {
    let Some(python) = python_with("duckdb, pyarrow") else {
        return;
    };
    let folder = saved(700);
    let script = r#"
import csv, duckdb, json, pyarrow.parquet as pq
def text(value): return "" if value is None else str(int(value) if isinstance(value, bool) else value)
header, *rows = csv.reader(open("t.csv"))
table, query = pq.read_table("t.parquet"), duckdb.sql("FROM 't.parquet'")
assert table.column_names == query.columns == header and len(rows) == 5600
assert [[text(value) for value in row.values()] for row in table.to_pylist()] == rows
assert [[text(value) for value in row] for row in query.fetchall()] == rows
[(saved,)] = duckdb.sql("SELECT decode(value) FROM parquet_kv_metadata('t.parquet')").fetchall()
assert saved.encode() == table.schema.metadata[b"cqtrace.summary"]
types = {name: str(kind) for name, kind in zip(header, query.types) if str(kind) != "BIGINT"}
print(json.dumps([types, json.loads(saved)]))"#;
    let found = run_python(python, folder.path(), script);
    let other_types = json!({
        "side": "VARCHAR", "direction": "VARCHAR", "status": "VARCHAR",
        "nic_ticks": "UBIGINT", "expected": "BOOLEAN", "wc_tag": "UBIGINT",
    });
    assert_eq!(found[0], other_types);
    assert_eq!(found[1], summary_of(folder.path(), &["t.csv.json"]));
}

const REWRITES: &str = r#"
import duckdb, pandas as pd, pyarrow as pa, pyarrow.compute as pc, pyarrow.parquet as pq
table = pq.read_table("t.parquet")
def copy(name, query): duckdb.sql(f"COPY ({query}) TO '{name}.parquet'")
def changed(name, values): return table.set_column(table.column_names.index(name), name, values)
pq.write_table(table.sort_by("latency_ns"), "sorted.parquet", row_group_size=100)
pq.write_table(table, "plain.parquet", compression="none", data_page_version="2.0", use_dictionary=False)
pq.write_table(table.filter(pc.field("connection") == 1), "filtered.parquet")
pq.write_table(table, "zstd.parquet", compression="zstd")
pq.write_table(pa.concat_tables([table, table]), "twice.parquet")
pq.write_table(changed("rtt_ns", pc.multiply(table["rtt_ns"], 2)), "edited.parquet")
pq.write_table(changed("posted_ns", table["posted_ns"].cast(pa.timestamp("ns"))), "dates.parquet")
pq.write_table(table.drop_columns("seq"), "no-seq.parquet")
pd.read_parquet("t.parquet").astype({"side": "category"}).set_index("seq").to_parquet("pandas.parquet")
copy("duckdb", "SELECT [1, 2] AS list, {'seq': 1} AS struct, * FROM 't.parquet' ORDER BY polled_ns")
copy("retyped", "SELECT * REPLACE (seq::UINTEGER AS seq, bytes::DECIMAL(9) AS bytes, rtt_ns::TEXT AS rtt_ns) FROM 't.parquet'")
copy("from-csv", "FROM 't.csv'")
copy("float", "SELECT * REPLACE (posted_ns::FLOAT AS posted_ns) FROM 't.parquet'")
copy("scaled", "SELECT * REPLACE (rtt_ns / 1000 AS rtt_ns) FROM 't.parquet'")
print("null")"#;

#[test]
fn a_rewritten_file_gives_the_same_figures_or_the_cause() {
    let Some(python) = python_with("duckdb, pandas, pyarrow") else {
        return;
    };
    let folder = saved(100);
    let folder = folder.path();
    run_python(python, folder, REWRITES);
    let original = summary_of(folder, &["t.parquet"]);
    for name in ["sorted.parquet", "plain.parquet"] {
        assert_eq!(summary_of(folder, &[name]), original, "{name}");
    }
    for name in ["duckdb", "retyped", "from-csv", "pandas"] {
        let name = format!("{name}.parquet");
        let summary = summary_of(folder, &[&name, "--summary", "t.parquet"]);
        assert_eq!(summary["streams"], original["streams"], "{name}");
        report(folder, &[&name]).assert_says(0, "name the original file with --summary");
    }

    let filtered = summary_of(folder, &["filtered.parquet"]);
    assert_eq!(filtered["coverage"], "partial");
    assert_eq!(filtered["notices"][0]["code"], "rows-missing");
    assert_eq!(
        filtered["streams"][0]["latency_ns"],
        original["streams"][0]["connections"][1]["latency_ns"]
    );

    for (name, cause) in [
        ("zstd", "compressed with ZSTD"),
        (
            "twice",
            "row 801: the same side, connection, direction and seq as row 1",
        ),
        ("edited", "rtt_ns differs on client rx"),
        ("dates", "posted_ns is stored as a date"),
        ("float", "posted_ns is stored as FLOAT"),
        ("scaled", "is not a whole number"),
        ("no-seq", "no seq column"),
    ] {
        report(folder, &[&format!("{name}.parquet")]).assert_says(1, cause);
    }
    let edited = summary_of(folder, &["edited.parquet", "--rows-only"]);
    assert_eq!(edited["coverage"], "unknown");
}

#[test]
fn a_damaged_file_gives_a_result_or_an_error_and_never_a_panic() {
    let folder = saved(4);
    let whole = fs::read(folder.path().join("t.parquet")).unwrap();
    let cut = report_on_bytes(&whole[..whole.len() / 2]).unwrap_err();
    assert!(cut.message().contains("cut off or damaged"), "{cut}");

    // The summary's JSON is most of the file, and `damage.rs` covers it.
    let json = whole
        .windows(9)
        .position(|at| at == br#"{"schema""#)
        .unwrap();
    let mut random = fastrand::Rng::with_seed(15);
    for _ in 0..1500 {
        let mut bytes = whole.clone();
        bytes[random.usize(..json)] = random.u8(..);
        if let Err(error) = report_on_bytes(&bytes) {
            assert!(error.remedy().is_some(), "{error}");
        }
    }
}
