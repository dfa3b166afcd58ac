//! One signal stops a process and saves what it has, whatever else has stalled.

use std::io::{Read, Write};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::everywhere::serving::LONG_RUN;
use crate::support::{Finished, Process, Server, World, eventually, stretched};

/// Sends SIGTERM and checks that the process ends within the ten seconds allowed for a stall, plus
/// two.
#[track_caller]
fn stop(process: Process) -> Finished {
    process.signal(Signal::SIGTERM);
    let finished = process.finish();
    assert!(
        finished.waited < stretched(Duration::from_secs(12)),
        "{:?}",
        finished.waited
    );
    finished
}

fn start_run_with_long_timeout(world: &World) -> (Server, Process) {
    let mut server = world.serve("");
    let mut client = world
        .client(&server, &format!("{LONG_RUN} --wait event --timeout 1h"))
        .spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    (server, client)
}

#[test]
fn two_signals_at_once_as_timeout_sends_them_are_one_request() {
    let world = World::emulated();
    let (_server, client) = start_run_with_long_timeout(&world);
    client.signal(Signal::SIGSTOP);
    client.wait_until_stopped();
    // The signals differ because two of one kind would merge while the process is stopped.
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGCONT] {
        client.signal(signal);
    }
    client.finish().exits(130);
    assert_eq!(world.trace().json["status"], "interrupted");
}

#[test]
fn a_long_timeout_does_not_keep_a_stopped_end_waiting_for_a_frozen_one() {
    let worlds = [World::emulated(), World::emulated()];
    let [(server, frozen_client), (frozen_server, client)] =
        worlds.each_ref().map(start_run_with_long_timeout);
    frozen_client.signal(Signal::SIGSTOP);
    frozen_server.process.signal(Signal::SIGSTOP);
    std::thread::scope(|scope| {
        scope.spawn(|| stop(server.process).exits(130));
        stop(client).exits(130).says(&["has been silent for 10s"]);
    });
    let trace = worlds[1].trace();
    assert!(trace.json["status"] == "interrupted" && trace.has_warning("no-peer-records"));
}

/// Starts a run that prints more rows than the pipe holds, and waits until it begins to write them.
fn start_export_into_pipe(world: &World) -> (Process, std::fs::File) {
    let mut pipe = world.pipe("pipe");
    let run = world
        .command("sh -c")
        .arg("exec $CQTRACE run --loopback --wait event --print --csv t.csv > pipe")
        .spawn();
    eventually("the export", || pipe.read(&mut [0]).ok());
    (run, pipe)
}

#[test]
fn a_signal_during_the_export_lets_it_finish_and_shows_in_the_status() {
    let world = World::emulated();
    let (mut run, mut pipe) = start_export_into_pipe(&world);
    run.signal(Signal::SIGINT);
    let mut printed = Vec::new();
    eventually("the end", || {
        let has_ended = run.has_ended();
        pipe.read_to_end(&mut printed).unwrap_err();
        has_ended.then_some(())
    });
    run.finish()
        .exits(130)
        .says(&["while exporting: interrupted"]);
    let trace = world.trace();
    assert_eq!(
        (
            String::from_utf8(printed).unwrap().lines().count(),
            trace.rows.len()
        ),
        (4001, 4000)
    );
    assert_eq!(trace.json["status"], "interrupted");
}

#[test]
fn a_reader_that_has_stalled_costs_only_its_own_export() {
    let world = World::emulated();
    let (run, _unread) = start_export_into_pipe(&world);
    stop(run)
        .exits(130)
        .says(&["cannot write standard output: its reader has stalled"]);
    assert_eq!(world.trace().rows.len(), 4000);
}

#[test]
fn a_signal_ends_the_wait_for_a_pipes_reader() {
    let world = World::emulated();
    drop(world.pipe("pipe"));
    let run = world.cqtrace("run --loopback --csv pipe").spawn();
    eventually("the signal thread to start", || {
        run.threads().contains(&"signals".to_owned()).then_some(())
    });
    stop(run)
        .exits(130)
        .says(&["cannot write pipe: interrupted"]);
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_client_and_no_signal() {
    let world = World::emulated();
    let mut log = world.pipe("log");
    while log.write(&[0; 4096]).is_ok() {}
    let server = world
        .command("sh -c")
        .arg("exec $CQTRACE serve 2> log")
        .spawn();
    for _ in 0..3 {
        world
            .cqtrace("run 127.0.0.1 -C 1 --wait event --timeout 60s")
            .run()
            .succeeds();
    }
    server.settled_usage();
    stop(server).succeeds();
}
