//! `cqtrace report` as a program: its streams, its files and its exit status.

use std::fs::{self, File};
use std::io::Read;
use std::process::{Command, Stdio};

use tempfile::{TempDir, tempdir};

use crate::made_up::{Run, plan};
use crate::tools::{Outcome, report, report_command};

fn folder_with_trace(count: u64) -> TempDir {
    let folder = tempdir().unwrap();
    Run::new(plan(2, count)).save(folder.path(), "t.csv");
    folder
}

#[test]
fn a_trace_and_its_json_alone_both_give_the_runs_summary() {
    let folder = folder_with_trace(500);
    let original = fs::read_to_string(folder.path().join("t.csv.json")).unwrap();
    let shown = report(folder.path(), &["t.csv"]);
    assert!(
        shown.stdout.starts_with("RC send") && shown.stderr.is_empty(),
        "{}",
        shown.stderr
    );
    for input in ["t.csv", "t.csv.json"] {
        let exported = report(folder.path(), &[input, "--json", "-"]);
        assert_eq!(exported.stdout, original);
        assert_eq!(
            exported.stderr, shown.stdout,
            "the summary makes way for the export"
        );
    }
    report(folder.path(), &["t.csv.json", "--print"]).assert_says(2, "has no rows");
}

#[test]
fn without_its_json_a_trace_has_the_same_figures_and_nothing_invented() {
    let folder = folder_with_trace(500);
    let mut original = report(folder.path(), &["t.csv", "--json", "-"]).json();
    let trace = File::open(folder.path().join("t.csv")).unwrap();
    let piped = Outcome::of(report_command(folder.path(), &["-", "--json", "-"]).stdin(trace));
    piped.assert_says(0, "not known whether the run completed");
    let alone = piped.json();
    original["streams"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|stream| stream["reordered"] = ().into());
    assert_eq!(alone["streams"], original["streams"]);
    assert_eq!(
        (alone.get("status"), alone.get("plan"), &alone["coverage"]),
        (None, None, &"unknown".into())
    );
}

#[test]
fn print_aligns_a_line_for_each_row() {
    let (folder, mut run) = (tempdir().unwrap(), Run::new(plan(2, 30)));
    let row = &mut run.rows[0];
    (row.completed_ns, row.polled_ns, row.latency_ns) = (None, Some(4993), Some(-7));
    run.save(folder.path(), "t.csv");
    let printed = report(folder.path(), &["t.csv", "--print"]).stdout;
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(
        lines[1].split_whitespace().collect::<Vec<_>>().join(" "),
        "client 0 tx 0 256 5.000 - 4.993 -0.007 - ok"
    );
    assert_eq!(lines.len(), 241);
    assert!(
        lines[1..]
            .iter()
            .all(|line| line.rfind("ok") == lines[0].rfind("status")),
        "{printed}"
    );
}

#[test]
fn a_closed_pipe_is_silent_and_costs_no_other_export() {
    let folder = folder_with_trace(5000);
    let mut command = report_command(folder.path(), &["t.csv", "--csv", "-", "--json", "s.json"]);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 100])
        .unwrap();
    let ended = child.wait_with_output().unwrap();
    assert_eq!(
        (
            ended.status.code(),
            String::from_utf8_lossy(&ended.stderr).as_ref()
        ),
        (Some(0), "")
    );
    assert_eq!(
        fs::read(folder.path().join("s.json")).unwrap(),
        fs::read(folder.path().join("t.csv.json")).unwrap()
    );
}

#[test]
fn an_earlier_trace_and_its_json_survive_running_out_of_room() {
    let folder = folder_with_trace(5000);
    for name in ["old.csv", "old.csv.json"] {
        fs::write(folder.path().join(name), "earlier").unwrap();
    }
    let script =
        "trap '' XFSZ; ulimit -f 400; exec \"$0\" report t.csv --csv old.csv --json s.json";
    Outcome::of(Command::new("sh").current_dir(folder.path()).args([
        "-c",
        script,
        env!("CARGO_BIN_EXE_cqtrace"),
    ]))
    .assert_says(1, "error: cannot write old.csv: File too large");
    for name in ["old.csv", "old.csv.json"] {
        assert_eq!(
            fs::read_to_string(folder.path().join(name)).unwrap(),
            "earlier"
        );
    }
    assert_eq!(
        fs::read_dir(folder.path()).unwrap().count(),
        5,
        "s.json is written, and nothing is left over"
    );
}

#[test]
fn inputs_are_never_overwritten_and_stdout_holds_one_thing() {
    let folder = folder_with_trace(2);
    report(folder.path(), &["t.csv", "--html", "./t.csv"]).assert_says(2, "is an input");
    report(folder.path(), &["t.csv", "--json", "t.csv.json"]).assert_says(2, "is an input");
    report(folder.path(), &["t.csv", "--print", "--json", "-"])
        .assert_says(2, "both write to standard output");
    report(folder.path(), &["gone.csv"]).assert_says(1, "gone.csv: cannot read it");
}

#[test]
fn a_trace_finds_its_json_after_it_is_unpacked() {
    let (folder, run) = (tempdir().unwrap(), Run::new(plan(1, 5)));
    let packed = run.save(folder.path(), "t.csv.gz");
    let mut unpacked = File::create(folder.path().join("t.csv")).unwrap();
    std::io::copy(
        &mut flate2::read::GzDecoder::new(File::open(&packed).unwrap()),
        &mut unpacked,
    )
    .unwrap();
    assert_eq!(
        report(folder.path(), &["t.csv.gz", "--json", "-"]).json()["status"],
        "complete"
    );
    fs::remove_file(packed).unwrap();
    assert_eq!(
        report(folder.path(), &["t.csv", "--json", "-"]).json()["status"],
        "complete"
    );
}

#[test]
fn a_limit_on_file_size_is_named_and_leaves_the_earlier_file() {
    let folder = folder_with_trace(500);
    fs::write(folder.path().join("u.csv"), "earlier").unwrap();
    let mut limited = Command::new("prlimit");
    limited.args([
        "--fsize=9999",
        env!("CARGO_BIN_EXE_cqtrace"),
        "report",
        "t.csv",
        "--csv",
        "u.csv",
    ]);
    Outcome::of(limited.current_dir(folder.path())).assert_says(1, "raise `ulimit -f`");
    assert_eq!(
        fs::read_to_string(folder.path().join("u.csv")).unwrap(),
        "earlier"
    );
}
