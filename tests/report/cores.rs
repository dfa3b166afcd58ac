//! The number of cores changes nothing that `report` writes.

use std::fs;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use tempfile::tempdir;

use crate::made_up::Run;
use crate::tools::{Outcome, report};

/// A child process inherits the affinity of the thread that starts it.
fn report_on_one_core(folder: &Path, arguments: &[&str]) -> Outcome {
    let confined = || {
        let own = Pid::from_raw(0);
        let allowed = sched_getaffinity(own).unwrap();
        let first = (0..CpuSet::count()).find(|&core| allowed.is_set(core).unwrap());
        let mut one = CpuSet::new();
        one.set(first.unwrap()).unwrap();
        sched_setaffinity(own, &one).unwrap();
        report(folder, arguments)
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

#[test]
fn one_core_and_all_write_the_same_files() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let trace = Run::with_a_stall().save(folder, "t.csv");
    let exports = ["csv", "parquet", "json", "html", "perfetto"];
    let flags = exports.map(|export| format!("--{export}={export}.out"));
    let mut arguments = vec!["t.csv", "--verbose"];
    arguments.extend(flags.iter().map(String::as_str));

    let [one, all] = [report_on_one_core, report].map(|report| {
        let outcome = report(folder, &arguments);
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
        let files = exports.map(|export| fs::read(folder.join(format!("{export}.out"))).unwrap());
        (outcome.stdout, outcome.stderr, files)
    });
    assert!(one == all);
    assert!(all.2[0] == fs::read(trace).unwrap());
    let summary: serde_json::Value = serde_json::from_slice(&all.2[2]).unwrap();
    assert_eq!(summary["incidents"][0]["cause"], "host-stall");
}

#[test]
fn one_core_and_all_name_the_first_of_several_damaged_lines() {
    let folder = tempdir().unwrap();
    let trace = Run::with_a_pause().save(folder.path(), "t.csv");
    let text = fs::read_to_string(&trace).unwrap();
    let mut lines: Vec<&str> = text.lines().collect();
    lines[20_000] = lines[19_999];
    lines[20_001] = "client,0,tx,x";
    lines[21_000] = "\"";
    fs::write(&trace, lines.join("\r\n")).unwrap();
    for report in [report_on_one_core, report] {
        report(folder.path(), &["t.csv"]).assert_says(
            1,
            "line 20001: the same side, connection, direction and seq as line 20000",
        );
    }
}
