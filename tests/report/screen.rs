//! The default summary, which starts with the answer and fits 80 by 24.

use std::fs::File;
use std::io::Read;

use cqtrace::internals::{Direction, Error, Pattern, Plan, Side, Status, WarningKind};
use nix::pty::{Winsize, openpty};
use tempfile::tempdir;

use crate::made_up::{Run, plan};
use crate::tools::{report, report_command};

/// All that `report` shows on a terminal of 80 by 24, warnings included.
#[track_caller]
fn screen(run: &Run) -> String {
    let folder = tempdir().unwrap();
    run.save(folder.path(), "t.csv");
    let size = Winsize {
        ws_row: 24,
        ws_col: 80,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let pty = openpty(&size, None).unwrap();
    let mut child = report_command(folder.path(), &["t.csv.json"])
        .stdout(pty.slave.try_clone().unwrap())
        .stderr(pty.slave)
        .spawn()
        .unwrap();
    assert!(child.wait().unwrap().success());
    let mut shown = Vec::new();
    let mut master = File::from(pty.master);
    nix::fcntl::fcntl(&master, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    // Other tests' children may hold the terminal open, so read only what is there.
    master.read_to_end(&mut shown).unwrap_err();
    let shown = String::from_utf8(shown).unwrap().replace('\r', "");
    let shown = anstream::adapter::strip_str(&shown).to_string();
    assert!(
        shown.lines().count() <= 24 && shown.lines().all(|line| line.chars().count() <= 80),
        "{shown}"
    );
    shown
}

fn stream(count: u64) -> Plan {
    Plan {
        pattern: Pattern::Stream,
        ..plan(1, count)
    }
}

#[test]
fn a_sound_run() {
    insta::assert_snapshot!(screen(&Run::new(plan(4, 1000))));
}

#[test]
fn a_stall() {
    insta::assert_snapshot!(screen(&Run::with_a_stall()));
}

#[test]
fn a_pause_without_evidence() {
    insta::assert_snapshot!(screen(&Run::with_a_pause()));
}

#[test]
fn a_failed_run() {
    let mut run = Run::new(Plan {
        pattern: Pattern::Pingpong,
        ..plan(1, 100)
    });
    run.info
        .mark_failed(&Error::failed("the server (beta) disconnected"));
    insta::assert_snapshot!(screen(&run));
}

#[test]
fn lost_datagrams() {
    let mut run = Run::new(Plan {
        transport: serde_json::from_value("ud".into()).unwrap(),
        ..stream(20_000)
    });
    let arrivals = (run.rows.iter_mut()).filter(|row| row.direction == Direction::Rx);
    for row in arrivals.filter(|row| (500..503).contains(&row.seq)) {
        row.status = Status::Lost;
        (row.completed_ns, row.polled_ns, row.latency_ns) = (None, None, None);
    }
    (run.info.totals[1].messages, run.info.totals[1].lost) = (19_997, 3);
    insta::assert_snapshot!(screen(&run));
}

#[test]
fn a_small_mtu_and_a_shallow_queue() {
    let mut run = Run::new(Plan {
        size: 65_536,
        depth: 1,
        ..stream(20_000)
    });
    run.info.server.as_mut().unwrap().mtu = 1024;
    insta::assert_snapshot!(screen(&run));
}

#[test]
fn latency_that_is_the_wait_in_a_queue() {
    let mut run = Run::new(stream(20_000));
    // Each message waits for the 100 before it, or for as many as there are.
    for row in &mut run.rows {
        let wait_ns = 10_000 * row.seq.min(100) as i64;
        row.posted_ns = row.posted_ns.map(|posted| posted - wait_ns);
        row.latency_ns = row.latency_ns.map(|latency| latency + wait_ns);
    }
    insta::assert_snapshot!(screen(&run));
}

#[test]
fn many_warnings_are_merged_and_leave_room_for_the_incident() {
    let mut run = Run::with_a_stall();
    let at_each_end = Side::ALL.iter().flat_map(|&side| {
        let (cpu, node, folder) = (3, 1, "/tmp".to_owned());
        [
            WarningKind::FarCore { side, cpu, node },
            WarningKind::SpoolInMemory { side, folder },
        ]
    });
    let warnings = at_each_end.chain([WarningKind::OtherClients { most: 2 }]);
    run.info.warnings = warnings.map(|kind| kind.to_warning()).collect();
    insta::assert_snapshot!(screen(&run));

    let folder = tempdir().unwrap();
    run.save(folder.path(), "t.csv");
    let counts = |flags: &[&str]| {
        let stderr = report(folder.path(), flags).stderr;
        ["warning: ", "help: "].map(|label| stderr.matches(label).count())
    };
    assert_eq!(counts(&["t.csv"]), [3, 3]);
    assert_eq!(counts(&["t.csv", "--verbose"]), [5, 5]);
}

#[test]
fn everything_with_verbose() {
    let folder = tempdir().unwrap();
    Run::with_a_stall().save(folder.path(), "t.csv");
    insta::assert_snapshot!(report(folder.path(), &["t.csv", "--verbose"]).stdout);
}
