//! A long-lived server with several clients, and its limits.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::signals::timeout;
use crate::support::{Trace, World};

/// A run that lasts long enough to be interrupted, and is slow enough to make few rows.
pub const LONG_RUN: &str = "--rate 200 -C 20000";

#[test]
fn a_stuck_client_holds_up_no_other_and_each_hears_of_the_other() {
    let world = World::new();
    let other_flags = "--csv other.csv --wait event --timeout 100s";
    let mut server = world.serve("");
    let mut stuck = world
        .cqtrace(&format!(
            "run {} -p {} {LONG_RUN} {other_flags}",
            world.bed.ipv4(),
            server.port
        ))
        .spawn();
    stuck.wait_until_polling();
    server.process.wait_until_polling();
    stuck.signal(Signal::SIGSTOP);
    let trace = world.run(&server, "-C 10");
    assert!(trace.has_warning("other-clients") && trace.json["server"]["other_clients"] == 1);
    stuck.signal(Signal::SIGCONT);
    stuck.signal(Signal::SIGINT);
    stuck.finish().exits(130);
    assert!(Trace::read(&world.path("other.csv")).has_warning("other-clients"));
    assert!(!world.run(&server, "-C 10").has_warning("other-clients"));
}

#[test]
fn each_limit_is_refused_by_name_and_the_server_goes_on() {
    let world = World::new();
    let server = world.serve(
        "--max-clients 1 --max-connections 8 --max-memory 100M --max-spool 1G --max-time 10m",
    );
    for (plan, limit) in [
        ("-c 9", "--max-connections"),
        ("-S 4M --verify --depth 8", "--max-memory"),
        ("-C 1G", "--max-spool"),
        ("--duration 11m", "--max-time"),
        ("--rate 1 -C 1000", "--max-time"),
    ] {
        world
            .client(&server, plan)
            .run()
            .exits(1)
            .says(&["on the server", limit]);
    }
    let mut first = world
        .client(&server, &format!("{LONG_RUN} --wait event"))
        .spawn();
    first.wait_until_polling();
    world
        .client(&server, "")
        .run()
        .exits(1)
        .says(&["the server is full", "--max-clients"]);
    first.signal(Signal::SIGINT);
    first.finish().exits(130);
    world
        .run(&server, "-c 8 -C 1")
        .assert_complete(Trace::BOTH_WAYS, 8, 1);
}

#[test]
fn a_run_that_outlasts_the_limit_is_stopped_and_keeps_its_records() {
    let world = World::new();
    let server = world.serve("--max-time 4s");
    world
        .client(
            &server,
            "--pattern pingpong --wait event -C 100M --sample 1000",
        )
        .run()
        .exits(1)
        .says(&["--max-time"]);
    assert!(
        world.trace().summary("server", "rx")["messages"]
            .as_u64()
            .unwrap()
            > 0
    );
}

#[test]
fn only_allowed_addresses_are_served() {
    let world = World::new();
    let mut server = world.serve(&format!("--allow 198.51.100.0/24,{}", world.bed.ipv6()));
    world
        .client(&server, "-C 1")
        .run()
        .exits(1)
        .says(&["refused the connection", "--allow"]);
    server.process.wait_for("not among the server's --allow");
    world
        .cqtrace(&format!("run {} -p {} -C 1", world.bed.ipv6(), server.port))
        .run()
        .succeeds();
}

#[test]
fn an_idle_server_never_runs_and_stops_cleanly_on_sigterm() {
    let world = World::new();
    let mut server = world.serve("");
    world.run(&server, "-C 1");
    server.process.wait_for(": complete");
    let before = server.process.settled_usage();
    std::thread::sleep(Duration::from_millis(700));
    assert_eq!(
        server.process.usage().context_switches,
        before.context_switches
    );
    server.process.signal(Signal::SIGTERM);
    assert_eq!(
        server.process.finish().succeeds().stderr.lines().count(),
        2,
        "one line to start and one for the run"
    );
}

#[test]
fn a_slow_rate_does_not_time_out_and_event_mode_sleeps_through_it() {
    let world = World::new();
    let server = world.serve("");
    let rate = 0.6 / timeout().as_secs_f64();
    let slow = format!(
        "--rate {rate} -C 2 --timeout {}s --wait event --pattern stream",
        timeout().as_secs()
    );
    let trace = world.run(&server, &slow);
    trace.assert_complete(Trace::ONE_WAY, 1, 2);
    for side in ["client", "server"] {
        assert!(
            trace.json[side]["polling"]["cpu_percent"].as_f64().unwrap() < 50.0,
            "{}",
            trace.json[side]["polling"]
        );
    }
    let trace = world.run(&server, &format!("{slow} --signal-every 2 --op write"));
    assert_eq!(
        [
            trace.seqs("client", "tx", "unsignalled"),
            trace.seqs("client", "tx", "ok")
        ],
        [[0], [1]]
    );
}
