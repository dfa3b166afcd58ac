//! Either end is interrupted, killed or frozen in mid-run, on every transport and wait mode.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::serving::LONG_RUN;
use crate::support::{Process, Server, Trace, World, eventually, in_every_mode, stretched};

pub fn timeout() -> Duration {
    stretched(Duration::from_secs(2))
}

/// The time within which cqtrace promises to report a failure: [`timeout`] plus two seconds.
pub fn reaction() -> Duration {
    stretched(Duration::from_secs(4))
}

pub fn start_long_run(world: &World, server: &mut Server, mode: &str) -> Process {
    let mut client = world
        .client(
            server,
            &format!("{LONG_RUN} --timeout {}s {mode}", timeout().as_secs()),
        )
        .spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    std::thread::sleep(stretched(Duration::from_millis(500)));
    client
}

fn has_ok_rows(trace: &Trace, side: &str, direction: &str) -> bool {
    !trace.seqs(side, direction, "ok").is_empty()
}

#[test]
fn a_killed_or_frozen_server_fails_the_run_and_the_clients_half_is_kept() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        in_every_mode(World::new, |world, mode| {
            let mut server = world.serve("");
            let client = start_long_run(world, &mut server, mode);
            server.process.signal(signal);
            let finished = client.finish().exits(1).says(&[
                "while moving messages",
                "connection 0 had",
                " of 20000",
            ]);
            assert!(
                finished.waited < reaction(),
                "{mode}: {:?}",
                finished.waited
            );
            let trace = world.trace();
            assert!(trace.json["status"] == "failed" && trace.has_warning("no-peer-records"));
            assert!(
                has_ok_rows(&trace, "client", "tx")
                    && has_ok_rows(&trace, "client", "rx")
                    && trace.stream("server", "rx").is_empty()
            );
            assert!(
                trace
                    .stream("client", "rx")
                    .iter()
                    .all(|row| row.get("posted_ns").is_none() && row.get("latency_ns").is_none())
            );
        });
    }
}

#[test]
fn a_server_outlives_a_killed_or_frozen_client() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        in_every_mode(World::new, |world, mode| {
            let mut server = world.serve("--max-clients 1");
            let client = start_long_run(world, &mut server, mode);
            client.signal(signal);
            let started = std::time::Instant::now();
            let log = server.process.wait_for("failed: while moving messages");
            assert!(
                started.elapsed() < reaction() && log.contains("connection 0 had"),
                "{mode}: {:?} {log}",
                started.elapsed()
            );
            assert!(
                !world.path("t.csv").exists(),
                "a run that never exported left a file"
            );
            world
                .run(&server, &format!("-C 5 {mode}"))
                .assert_complete(Trace::BOTH_WAYS, 1, 5);
        });
    }
}

#[test]
fn an_interrupted_run_exports_both_ends_records() {
    in_every_mode(World::new, |world, mode| {
        let mut server = world.serve("");
        let client = start_long_run(world, &mut server, mode);
        client.signal(if mode.contains("poll") {
            Signal::SIGINT
        } else {
            Signal::SIGTERM
        });
        client.finish().exits(130).says(&["interrupted"]);
        server.process.wait_for("interrupted");
        let trace = world.trace();
        assert_eq!(trace.json["status"], "interrupted");
        assert!(
            Trace::BOTH_WAYS
                .iter()
                .all(|(side, direction)| has_ok_rows(&trace, side, direction))
        );
        assert!(
            trace
                .rows
                .iter()
                .all(|row| row.text("status") != "lost" && row.get("posted_ns").is_some()),
            "{mode}"
        );
    });
}

#[test]
fn a_stopped_server_hands_over_its_records_first() {
    let world = World::new();
    let mut server = world.serve("");
    let client = start_long_run(&world, &mut server, "--wait event");
    server.process.signal(Signal::SIGTERM);
    client
        .finish()
        .exits(1)
        .says(&["the server", "was stopped"]);
    server.process.finish().exits(130);
    // Otherwise `systemctl stop` during a run would leave the service failed.
    let unit = include_str!("../../../packaging/cqtrace.service");
    assert!(unit.lines().any(|line| line == "SuccessExitStatus=130"));
    assert!(
        world.trace().json["status"] == "failed" && has_ok_rows(&world.trace(), "server", "rx")
    );
}

#[test]
fn a_second_interrupt_exits_at_once_and_leaves_the_earlier_file() {
    let world = World::new();
    let mut server = world.serve("");
    std::fs::write(world.path("t.csv"), "earlier").unwrap();
    let mut client = world
        .client(&server, &format!("{LONG_RUN} --wait event --timeout 1h"))
        .spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    // With the server frozen, the first interrupt makes the client wait ten seconds for its
    // records.
    server.process.signal(Signal::SIGSTOP);
    client.signal(Signal::SIGINT);
    let is_handled = || {
        !client
            .threads()
            .iter()
            .any(|thread| thread == "poll" || thread == "signals")
    };
    eventually("the first signal to be handled", || {
        is_handled().then_some(())
    });
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
    assert_eq!(
        std::fs::read_to_string(world.path("t.csv")).unwrap(),
        "earlier"
    );
}

#[test]
fn a_pause_of_the_sender_shows_in_the_scheduled_latency_and_is_named() {
    let world = World::new();
    let mut server = world.serve("");
    let mut client = world
        .client(
            &server,
            "--pattern stream --rate 500 -C 1500 --wait event --verbose",
        )
        .spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    std::thread::sleep(Duration::from_millis(300));
    client.pause(Duration::from_millis(50));
    client.finish().succeeds().prints(&["stall"]);
    let trace = world.trace();
    let sends = trace.summary("client", "tx");
    assert!(
        sends["scheduled_latency_ns"]["max"].as_i64().unwrap() >= 48_000_000,
        "{sends}"
    );
    // The pause delayed 25 messages, by 50 ms down to 0. The p99 is the 15th worst, which waited 20
    // ms.
    assert!(
        sends["scheduled_latency_ns"]["p99"].as_i64().unwrap() >= 18_000_000,
        "{sends}"
    );
    world
        .cqtrace("report t.csv --verbose")
        .run()
        .succeeds()
        .prints(&["stall"]);
}
