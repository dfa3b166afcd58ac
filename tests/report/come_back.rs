//! A trace that has been through another program gives the same result, or a message with the cause.

use std::fs;

use cqtrace::internals::{Op, Pattern, Plan};
use tempfile::{TempDir, tempdir};

use crate::made_up::{Run, plan};
use crate::tools::{Outcome, report};

type Cells = Vec<Vec<String>>;
const STATUS: usize = 5;
const POSTED: usize = 11;
const COMPLETED: usize = 12;
const NIC_TICKS: usize = 13;
const LATENCY: usize = 15;

struct Sample {
    folder: TempDir,
    text: String,
}

fn joined(cells: &Cells, delimiter: &str) -> String {
    cells
        .iter()
        .map(|line| line.join(delimiter) + "\n")
        .collect()
}

impl Sample {
    fn new() -> Self {
        let folder = tempdir().unwrap();
        let mut run = Run::new(Plan {
            pattern: Pattern::Pingpong,
            op: Op::Tagged,
            rate: Some(1e5),
            ..plan(3, 200)
        });
        run.rows
            .iter_mut()
            .for_each(|row| row.expected = row.clock_bound_ns.map(|_| row.seq % 7 > 0));
        Self {
            text: fs::read_to_string(run.save(folder.path(), "t.csv")).unwrap(),
            folder,
        }
    }

    fn edited(&self, edit: impl FnOnce(&mut Cells)) -> String {
        let mut cells = self
            .text
            .lines()
            .map(|line| line.split(',').map(str::to_owned).collect())
            .collect();
        edit(&mut cells);
        joined(&cells, ",")
    }

    fn each_cell(&self, edit: impl Fn(&str) -> String) -> String {
        self.edited(|cells| {
            cells
                .iter_mut()
                .flatten()
                .for_each(|cell| *cell = edit(cell))
        })
    }

    fn report(&self, contents: impl AsRef<[u8]>, flags: &[&str]) -> Outcome {
        fs::write(self.folder.path().join("t.csv"), contents).unwrap();
        report(self.folder.path(), &[&["t.csv"], flags].concat())
    }
}

#[test]
fn rewritten_traces_give_the_original_rows_and_summary() {
    let sample = Sample::new();
    let text = &sample.text;
    let number = |cell: &str, suffix: &str| {
        cell.to_owned()
            + if cell.parse::<i64>().is_ok() {
                suffix
            } else {
                ""
            }
    };
    let index = |cells: &mut Cells| {
        for (at, line) in cells.iter_mut().enumerate() {
            line.insert(
                0,
                if at == 0 {
                    String::new()
                } else {
                    at.to_string()
                },
            );
        }
    };
    let variants = [
        (
            "BOM and CRLF",
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        ),
        ("CR", text.replace('\n', "\r")),
        ("no last newline", text.trim_end().to_owned()),
        (
            "semicolons and decimal commas",
            sample
                .each_cell(|cell| number(cell, ".0"))
                .replace(',', ";")
                .replace('.', ","),
        ),
        ("tabs", text.replace(',', "\t")),
        ("quotes", sample.each_cell(|cell| format!("\"{cell}\""))),
        (
            "floats and NaN",
            sample.each_cell(|cell| {
                if cell.is_empty() {
                    "NaN".into()
                } else {
                    number(cell, ".0")
                }
            }),
        ),
        (
            "capitals and spaces",
            sample.each_cell(|cell| format!(" {} ", cell.to_uppercase().replace('_', " "))),
        ),
        (
            "titles and blank rows",
            format!(
                "sep=,\nThe \"slow run,,\n,,,\n{}",
                text.replacen("\nserver", "\n\n,,,\nserver", 1)
            ),
        ),
        ("an index", sample.edited(index)),
        (
            "reversed columns",
            sample.edited(|cells| cells.iter_mut().for_each(|line| line.reverse())),
        ),
        (
            "a column of notes",
            sample.edited(|cells| {
                cells
                    .iter_mut()
                    .for_each(|line| line.push("\"a, b\nc\"".into()))
            }),
        ),
        (
            "no empty cells at the end",
            text.lines()
                .map(|line| format!("{}\n", line.trim_end_matches(',')))
                .collect(),
        ),
        (
            "no latency column",
            sample.edited(|cells| cells.iter_mut().for_each(|line| drop(line.remove(LATENCY)))),
        ),
        (
            "sorted",
            sample.edited(|cells| cells[1..].sort_by_key(|line| line[LATENCY].clone())),
        ),
    ];
    let utf16 = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let original = fs::read_to_string(sample.folder.path().join("t.csv.json")).unwrap();
    for (name, variant) in variants
        .map(|(name, text)| (name, text.into_bytes()))
        .into_iter()
        .chain([("UTF-16", utf16)])
    {
        let outcome = sample.report(variant, &["--csv", "-", "--json", "s.json"]);
        assert!(
            outcome.status == 0 && outcome.stdout == *text,
            "{name}: {}",
            outcome.stderr
        );
        assert!(
            fs::read_to_string(sample.folder.path().join("s.json")).unwrap() == original,
            "{name}"
        );
    }
}

#[test]
fn damage_is_refused_with_its_line_and_cause() {
    let sample = Sample::new();
    let with = |column: usize, cell: &str| sample.edited(|cells| cells[4][column] = cell.into());
    let cases = [
        (
            with(11, "1.23457E+11"),
            "line 5: posted_ns '1.23457E+11' has lost precision",
        ),
        (
            with(11, "35.000"),
            "line 5: posted_ns '35.000' is ambiguous",
        ),
        (
            with(11, "35.5").replace('\n', "\r\n"),
            "line 5: posted_ns '35.5' is not a whole number",
        ),
        (
            format!("title\n\n{}", with(3, "-1")),
            "line 7: seq '-1' is out of range",
        ),
        (
            with(1, "4000000000"),
            "line 5: connection '4000000000' is out of range",
        ),
        (
            with(5, "\x1b[2J"),
            r"line 5: status '\u{1b}[2J' is not a status",
        ),
        (with(0, ""), "line 5: side is empty"),
        (with(LATENCY, "1"), "line 5: latency_ns holds 1, but"),
        (with(6, "\"open"), "line 5: the row does not end"),
        (with(18, ",9"), "line 5: 20 cells under a header of 19"),
        (
            sample.text[..sample.text.len() - 30].to_owned(),
            "line 2401: the file is cut off",
        ),
        (sample.text.repeat(2), "line 2402: a second header row"),
        (
            sample.edited(|cells| cells.push(cells[4].clone())),
            "line 2402: the same side, connection, direction and seq as line 5",
        ),
        (
            sample.text.replacen("seq", "number", 1),
            "line 1: the header has no seq column",
        ),
        (
            sample.text.replacen("rtt_ns", "Latency (ns)", 1),
            "line 1: two columns are named latency_ns",
        ),
        ("name,age\nAda,36\n".to_owned(), "no trace's header row"),
        (String::new(), "it is empty"),
    ];
    for (contents, message) in cases {
        let outcome = sample.report(contents, &["--csv", "-"]);
        outcome.assert_says(1, message);
        assert!(
            outcome.stdout.is_empty() && outcome.stderr.contains("help: "),
            "{message}"
        );
    }
    let packed =
        fs::read(Run::new(plan(1, 2000)).save(sample.folder.path(), "other.csv.gz")).unwrap();
    sample
        .report(&packed[..packed.len() - 4], &["--rows-only"])
        .assert_says(1, "compressed data is cut off");
}

#[test]
fn rounded_raw_ticks_are_noticed_but_change_no_figure() {
    let sample = Sample::new();
    let original = sample.report(&sample.text, &["--json", "-"]).json();
    let rounded = sample.edited(|cells| {
        cells[2..]
            .iter_mut()
            .for_each(|line| line[NIC_TICKS] = "1.7345e+18".into())
    });
    let outcome = sample.report(rounded, &["--json", "-"]);
    outcome.assert_says(0, "line 3: nic_ticks has lost precision");
    assert_eq!(outcome.json()["streams"], original["streams"]);
}

#[test]
fn filtered_rows_are_noticed_and_never_pass_for_the_run() {
    let sample = Sample::new();
    let original = sample.report(&sample.text, &["--json", "-"]).json();
    let one_connection =
        sample.edited(|cells| cells.retain(|line| !["0", "2"].contains(&line[1].as_str())));
    let outcome = sample.report(&one_connection, &["--json", "-"]);
    outcome.assert_says(0, "800 of the 2,400 rows");
    let filtered = outcome.json();
    assert_eq!(filtered["coverage"], "partial");
    for key in ["messages", "messages_per_second", "latency_ns"] {
        assert_eq!(
            filtered["streams"][3][key],
            original["streams"][3]["connections"][1][key]
        );
    }
    sample
        .report(&one_connection, &["--require", "p99<1s"])
        .assert_says(1, "has lost rows");
    assert_eq!(
        sample
            .report(&one_connection, &["--require", "p99<1s", "--rows-only"])
            .status,
        0
    );

    let thinned = sample.edited(|cells| cells.retain(|line| !line[3].ends_with('7')));
    for flags in [&["--json", "-"][..], &["--json", "-", "--rows-only"]] {
        let stream = &sample.report(&thinned, flags).json()["streams"][0];
        assert_eq!(
            (&stream["messages"], &stream["messages_per_second"]),
            (&540.into(), &().into())
        );
    }
}

#[test]
fn another_runs_json_is_not_believed() {
    let sample = Sample::new();
    let edited = sample.edited(|cells| cells[201][17] = "6500".into());
    sample.report(edited, &[]).assert_says(
        1,
        "t.csv.json does not describe t.csv: rtt_ns differs on client rx",
    );
    Run::new(plan(3, 199)).save(sample.folder.path(), "t.csv");
    sample
        .report(&sample.text, &[])
        .assert_says(1, "it has 597 client tx rows, and the trace 600");

    let json = sample.folder.path().join("t.csv.json");
    fs::write(
        &json,
        fs::read_to_string(&json)
            .unwrap()
            .replace("\"complete\"", "\"fine\""),
    )
    .unwrap();
    sample
        .report(&sample.text, &[])
        .assert_says(1, "t.csv.json: not a cqtrace summary, or a damaged one");
}

#[test]
fn a_missing_column_is_restored_or_leaves_its_figures_unmeasured() {
    let sample = Sample::new();
    let without = |columns: &[usize]| {
        sample.edited(|cells| {
            cells.iter_mut().for_each(|line| {
                columns
                    .iter()
                    .rev()
                    .for_each(|&column| drop(line.remove(column)))
            })
        })
    };
    let streams = |text: &str| sample.report(text, &["--json", "-"]).json()["streams"].take();
    assert_eq!(streams(&without(&[COMPLETED])), streams(&sample.text));

    let bare = streams(&without(&[POSTED, COMPLETED]));
    assert!(
        bare[0]["latency_ns"].is_object() && bare[0]["scheduled_latency_ns"].is_null(),
        "{}",
        bare[0]
    );
    assert_eq!(
        sample
            .report(without(&[POSTED]), &["--csv", "clean.csv"])
            .status,
        0
    );
    assert_eq!(
        report(sample.folder.path(), &["clean.csv", "--json", "-"]).json()["streams"],
        streams(&without(&[POSTED]))
    );
}

#[test]
fn a_repeated_row_is_refused_whatever_its_status() {
    let sample = Sample::new();
    let repeated = sample.edited(|cells| {
        cells[1][STATUS] = "flushed".to_owned();
        cells.push(cells[1].clone());
    });
    sample
        .report(repeated, &["--rows-only"])
        .assert_says(1, "the same side, connection, direction and seq as line 2");
}
