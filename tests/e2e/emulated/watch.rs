//! `cqtrace watch`.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Command, Process, Server, TestBed, Trace, World, eventually, in_each_case};

fn watch(world: &World, server: &Server, flags: &str) -> Command {
    world.cqtrace(&format!(
        "watch 127.0.0.1 -p {} --keep kept --prometheus w.prom --interval 100ms --intervals i.jsonl {flags}",
        server.port
    ))
}

/// Waits until so many more intervals have had messages.
fn wait_for_traffic(world: &World, intervals: usize) {
    let busy = || {
        let lines = world.json_lines("i.jsonl");
        lines.iter().filter(|line| line["messages"] != 0).count()
    };
    let wanted = busy() + intervals;
    eventually("messages", || (busy() >= wanted).then_some(()));
}

/// The kept incidents that `is_wanted` accepts, each with its trace's name.
fn kept_incidents(world: &World, is_wanted: impl Fn(&Value) -> bool) -> Vec<(String, Value)> {
    let mut found = Vec::new();
    for (name, summary) in world.kept_traces("kept") {
        let incidents = summary["incidents"].as_array().into_iter().flatten();
        found.extend((incidents.filter(|it| is_wanted(it))).map(|it| (name.clone(), it.clone())));
    }
    found
}

fn lasts(incident: &Value, time: Duration) -> bool {
    incident["worst_ns"].as_f64() > Some(0.9 * time.as_nanos() as f64)
}

fn stop(watch: Process) {
    watch.signal(Signal::SIGTERM);
    watch.finish().succeeds();
}

#[test]
fn a_stall_is_kept_once_with_both_ends_messages_in_any_workload() {
    const STALL: Duration = Duration::from_millis(1500);
    let paced = "--rate 200 --wait event";
    let cases = [
        ("server", String::new()),
        (
            "client",
            format!("--pattern stream --op write --connect tcp {paced}"),
        ),
        ("client", "-c 3 --threads 2 --warmup 5".to_owned()),
        (
            "server",
            format!("--pattern exchange --signal-every 4 -c 2 {paced}"),
        ),
        ("server", format!("--pattern exchange --op read {paced}")),
        (
            "server",
            format!("--pattern stream --op tagged --verify {paced}"),
        ),
        ("server", format!("--pattern stream --transport ud {paced}")),
        (
            "server",
            format!("--pattern exchange --transport xrc --sample 3 {paced}"),
        ),
    ];
    in_each_case(TestBed::Emulator, &cases, |(side, flags)| {
        let world = World::emulated();
        let server = Server::start(world.tcp_server(""));
        let watch = watch(&world, &server, &format!("{flags} --timeout 60s")).spawn();
        wait_for_traffic(&world, 25);
        (if *side == "server" {
            &server.process
        } else {
            &watch
        })
        .pause(STALL);
        let is_planted = |incident: &Value| lasts(incident, STALL * 9 / 10);
        eventually(flags, || kept_incidents(&world, is_planted).pop());
        wait_for_traffic(&world, 25);
        stop(watch);

        let found = kept_incidents(&world, is_planted);
        let [(name, incident)] = &found[..] else {
            panic!("{flags}: {found:?}")
        };
        assert!(
            incident["cause"] == "host-stall" && incident["side"] == *side,
            "{flags}: {incident}"
        );
        let trace = Trace::read(&world.path(name));
        for stream in trace.json["streams"].as_array().unwrap() {
            assert!(
                stream["errors"] == 0 && stream["lost"] == 0,
                "{flags}: {name}"
            );
            assert_ne!(stream["rows"], 0, "{flags}");
            assert!(stream["rows"] == stream["messages"] || flags.contains("--sample"));
        }
        let report = world.cqtrace(&format!("report {name} --json again.json"));
        report.run().succeeds();
        let again = world.json_file("again.json");
        assert_eq!(again["notices"], Value::Array(Vec::new()));
        for key in ["incidents", "streams"] {
            assert_eq!(again[key], trace.json[key], "{flags}");
        }
    });
}

#[test]
fn it_outlives_a_restart_and_the_servers_time_limit() {
    let world = World::emulated();
    let server = world.serve("");
    let mut watch = watch(&world, &server, "").spawn();
    let metric = |name| world.metric("w.prom", name, "server=\"127.0.0.1\"");
    wait_for_traffic(&world, 3);
    assert_eq!(metric("cqtrace_peer_up"), Some(1.0));

    let port = server.port;
    drop(server);
    watch.wait_for("Outage: ");
    eventually("an interval without the server", || {
        let last = world.json_lines("i.jsonl").pop()?;
        (last["peer_up"] == false && last["messages"] == 0).then_some(())
    });
    assert_eq!(metric("cqtrace_peer_up"), Some(0.0));

    let _server = Server::start(world.cqtrace(&format!("serve -p {port} --max-time 1s")));
    watch.wait_for("a run may last 1s (--max-time)");
    wait_for_traffic(&world, 3);
    stop(watch);

    let traces = world.kept_traces("kept");
    let outages: Vec<_> = (traces.iter())
        .filter(|(name, _)| name.ends_with("-outage.csv"))
        .collect();
    assert_eq!(metric("cqtrace_outages_total"), Some(outages.len() as f64));
    for ((name, summary), cause) in outages.iter().zip(["disconnected", "--max-time"]) {
        assert!(
            summary["error"].as_str().unwrap().contains(cause),
            "{summary}"
        );
        let report = world.cqtrace(&format!("report {name}")).run();
        report.prints(&["FAILED", cause]);
    }
    assert!(outages.len() >= 2);
    let lines = world.json_lines("i.jsonl");
    let messages: f64 = lines
        .iter()
        .map(|it| it["messages"].as_f64().unwrap())
        .sum();
    assert_eq!(metric("cqtrace_messages_total"), Some(messages));
    assert!((messages - metric("cqtrace_latency_seconds_count").unwrap()).abs() <= 3.0);
    world.assert_promtool_accepts("w.prom");
}

#[test]
fn loss_and_a_delay_that_outlasts_a_window_are_counted_by_cause() {
    let world = World::emulated();
    let mut events = world.pipe("events");
    let server = world.serve("");
    let flags = "--pattern stream --transport ud --rate 200 --wait event --timeout 60s";
    let watch = watch(&world, &server, flags)
        .nic("EVENTS", world.path("events"))
        .nic("FAULT", "drop=50+51+52")
        .spawn();
    let (_, loss) = eventually("the loss", || {
        kept_incidents(&world, |incident| incident["cause"] == "loss").pop()
    });
    assert!(loss["lost"] == 3 && loss["side"] == "client", "{loss}");
    wait_for_traffic(&world, 20);
    // Most of the window's messages are then slow, so only the time before it shows that they are.
    events.write_all(b"slow 100000000 6000000000\n").unwrap();
    let is_delay = |incident: &Value| lasts(incident, Duration::from_millis(100));
    eventually("the delay", || {
        let found = kept_incidents(&world, is_delay);
        let messages = found.iter().map(|(_, it)| it["messages"].as_u64().unwrap());
        (messages.sum::<u64>() >= 1100).then_some(())
    });
    stop(watch);
    let metric = |name, label| world.metric("w.prom", name, label);
    assert_eq!(
        metric("cqtrace_incidents_total", "cause=\"loss\""),
        Some(1.0)
    );
    assert_eq!(metric("cqtrace_lost_messages_total", ""), Some(3.0));
}

#[test]
fn a_loss_that_shows_only_windows_later_is_counted_once() {
    let world = World::emulated();
    let server = world.serve("");
    // The next datagram, which shows the loss, comes two windows after it.
    let flags = "--pattern stream --transport ud --rate 0.5 --wait event --timeout 60s";
    let watch = watch(&world, &server, flags).nic("FAULT", "drop=2").spawn();
    let is_loss = |incident: &Value| incident["cause"] == "loss";
    eventually("the loss", || kept_incidents(&world, is_loss).pop());
    wait_for_traffic(&world, 2);
    stop(watch);
    assert_eq!(kept_incidents(&world, is_loss).len(), 1);
    let counted = world.metric("w.prom", "cqtrace_incidents_total", "cause=\"loss\"");
    assert_eq!(counted, Some(1.0));
}

#[test]
fn a_long_stall_and_the_catching_up_after_it_are_one_incident() {
    let world = World::emulated();
    let server = world.serve("");
    let watch = watch(&world, &server, "--rate 1k --timeout 60s").spawn();
    wait_for_traffic(&world, 25);
    server.process.pause(Duration::from_secs(9));
    let is_planted = |incident: &Value| lasts(incident, Duration::from_secs(5));
    eventually("the stall", || kept_incidents(&world, is_planted).pop());
    wait_for_traffic(&world, 25);
    stop(watch);
    let found = kept_incidents(&world, is_planted);
    assert_eq!(found.len(), 1, "{found:?}");
}

#[test]
fn an_outage_of_datagrams_dates_from_the_last_that_arrived() {
    let world = World::emulated();
    let mut events = world.pipe("events");
    let server = world.serve("");
    let mut watch = watch(&world, &server, "--transport ud --timeout 3s")
        .nic("EVENTS", world.path("events"))
        .spawn();
    wait_for_traffic(&world, 3);
    events.write_all(b"lossy 600000000000\n").unwrap();
    watch.wait_for("The trace up to the outage");
    stop(watch);
    let traces = world.kept_traces("kept");
    let (name, summary) = (traces.iter())
        .find(|(name, _)| name.ends_with("-outage.csv"))
        .unwrap();
    let (date, clock) = name["kept/".len()..].split_at("2026-01-01T".len());
    let clock = clock.trim_end_matches("-outage.csv").replace('-', ":");
    let named = humantime::parse_rfc3339(&format!("{date}{clock}")).unwrap();
    let named_ns = named.duration_since(UNIX_EPOCH).unwrap().as_nanos() as i64;
    let trace = Trace::read(&world.path(name));
    let arrived = (trace.rows.iter())
        .filter(|row| row.text("direction") == "rx" && row.text("status") == "ok")
        .map(|row| row.int("polled_ns"));
    let last_ns = summary["started_unix_ns"].as_i64().unwrap() + arrived.max().unwrap();
    assert!(
        (named_ns - last_ns).abs() < 250_000_000,
        "{name}: {last_ns}"
    );
}

#[test]
fn the_mildest_trace_makes_room_and_the_users_files_stay() {
    let world = World::emulated();
    let server = world.serve("");
    // A stopped watch keeps its last window, so each of these makes one trace of about its stall's length.
    let watch_a_stall = |millis, flags: &str| {
        let watch = watch(&world, &server, &format!("--rate 1k --timeout 60s {flags}")).spawn();
        wait_for_traffic(&world, 2);
        server.process.pause(Duration::from_millis(millis));
        wait_for_traffic(&world, 3);
        stop(watch);
        let is_long = |incident: &Value| lasts(incident, Duration::from_millis(600));
        let mut found = kept_incidents(&world, is_long);
        found.dedup_by_key(|(name, _)| name.clone());
        Vec::from_iter(found.into_iter().map(|(name, _)| name))
    };
    let bytes = |name: &String| {
        let size = |name: &str| world.path(name).metadata().unwrap().len();
        size(name) + size(&format!("{name}.json"))
    };
    let worst = watch_a_stall(4000, "").remove(0);
    let mildest = watch_a_stall(700, "").remove(1);
    for ending in ["", ".json"] {
        let to = world.path(format!("kept/mine.csv{ending}"));
        std::fs::copy(world.path(format!("{mildest}{ending}")), to).unwrap();
    }
    // Whatever else the host's own stalls left is milder still. A sparse file takes the place of a long trace.
    let limit = bytes(&worst) + (100 << 20);
    let file = std::fs::File::options()
        .write(true)
        .open(world.path(&mildest))
        .unwrap();
    let json_bytes = bytes(&mildest) - file.metadata().unwrap().len();
    file.set_len((100 << 20) - json_bytes).unwrap();
    let left = watch_a_stall(2000, &format!("--keep-size {limit}"));
    assert!(
        left.len() == 3 && left[0] == worst && left[1] != mildest && left[2] == "kept/mine.csv",
        "{left:?}"
    );
}

#[test]
fn wrong_flags_are_refused_and_an_absent_server_is_waited_for() {
    let world = World::emulated();
    for (flags, status, words) in [
        ("-C 10", 2, "takes no --count"),
        ("--timestamps off", 2, "can find no incident"),
        ("--keep-size 1G", 2, "--keep <DIR>"),
        ("--keep k --keep-size 1k", 2, "give 256k or more"),
        (
            "--keep /dev/null/k",
            1,
            "give --keep a folder that you can write to",
        ),
        ("--prometheus no/w.prom", 1, "create its folder first"),
        ("--prometheus a --intervals a", 2, "would both write"),
        ("--inline 900", 1, "--inline 900 is beyond"),
    ] {
        let command = world.cqtrace(&format!("watch --loopback {flags}"));
        command.run().exits(status).says(&[words]);
    }
    let mut watch = (world.cqtrace("watch 127.0.0.1 --timeout 200ms --prometheus w.prom")).spawn();
    watch.wait_for("Cannot connect: ");
    stop(watch);
    assert_eq!(world.metric("w.prom", "cqtrace_peer_up", ""), Some(0.0));
    world.assert_promtool_accepts("w.prom");
    let timed = world.cqtrace("watch 127.0.0.1 --duration 300ms").run();
    timed.succeeds().prints(&["down"]);
}
