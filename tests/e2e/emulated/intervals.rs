//! `run --interval`.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Server, TestBed, World, eventually, in_each_case, released_program};

fn sum(lines: &[Value], pointer: &str) -> u64 {
    let value = |line: &Value| line.pointer(pointer).map_or(0, |it| it.as_u64().unwrap());
    lines.iter().map(value).sum()
}

#[test]
fn the_intervals_add_up_to_the_summary() {
    let paced = "--rate 2k --duration 500ms --wait event";
    let cases = [
        (format!("--pattern pingpong {paced}"), ""),
        (format!("-c 3 --threads 2 --warmup 7 {paced}"), ""),
        (format!("--pattern stream --sample 10 {paced}"), ""),
        (format!("--pattern stream --timestamps off {paced}"), ""),
        (
            "--pattern stream --op write --post-list 4 --signal-every 8 -C 300k".to_owned(),
            "",
        ),
        ("--pattern pingpong --op write -C 100".to_owned(), ""),
        ("-C 0".to_owned(), ""),
        (
            format!("--transport ud {paced}"),
            "drop=5+6+900,swap=20,duplicate=30",
        ),
        (
            format!("--transport ud --pattern pingpong {paced}"),
            "drop=5+9",
        ),
    ];
    in_each_case(TestBed::Emulator, &cases, |(flags, faults)| {
        let world = World::emulated();
        let server = Server::start(world.server("").nic("FAULT", faults));
        let arguments = format!("{flags} --interval 50ms --intervals i.jsonl --timeout 60s");
        let finished = (world.client(&server, &arguments).nic("FAULT", faults))
            .run()
            .succeeds();
        let (lines, summary) = (world.json_lines("i.jsonl"), world.json_file("t.csv.json"));
        let streams = summary["streams"].as_array().unwrap();
        assert_eq!(
            finished.stdout.matches(" s  ").count(),
            lines.len(),
            "{}",
            finished.stdout
        );
        assert_eq!(sum(&lines, "/messages"), streams[0]["messages"], "{flags}");
        assert_eq!(sum(&lines, "/lost"), sum(streams, "/lost"), "{flags}");
        assert_eq!(sum(&lines, "/lost") > 0, !faults.is_empty(), "{flags}");

        let times = match flags.contains("pingpong") {
            true => &streams[1]["rtt_ns"],
            false => &streams[0]["latency_ns"],
        };
        let count = times["count"].as_u64().unwrap_or(0);
        assert_eq!(sum(&lines, "/latency_ns/count"), count, "{flags}");
        let max = (lines.iter())
            .filter_map(|line| line["latency_ns"]["max"].as_i64())
            .max();
        // Each interval relates the NIC's clock to the host's by itself.
        let bound_ns = 2 * summary["client"]["nic_clock"]["bound_ns"]
            .as_i64()
            .unwrap_or(0);
        let (max, expected) = (max.unwrap_or(0), times["max"].as_i64().unwrap_or(0));
        assert!(
            (max - expected).abs() <= bound_ns + 1000 + expected / 10_000,
            "{max} {times} {flags}"
        );

        let mut start_ns = 0;
        for line in &lines {
            assert_eq!(line["start_ns"], start_ns);
            let [messages, duration_ns] =
                ["messages", "duration_ns"].map(|key| line[key].as_i64().unwrap());
            let rate = (messages * 800) as f64 * 1e9 / duration_ns as f64;
            assert!((line["bits_per_second"].as_f64().unwrap() - rate).abs() <= 1e-9 * rate);
            start_ns += duration_ns;
        }
    });
}

#[test]
fn a_stall_and_a_loss_show_while_the_run_goes_on() {
    let world = World::emulated();
    let server = world.serve("");
    let flags = "--transport ud --pattern stream --rate 1k --rx-depth 16 --duration 1h --timeout 60s --wait event";
    let client = world
        .client(
            &server,
            &format!("{flags} --interval 100ms --intervals i.jsonl"),
        )
        .nic("FAULT", "drop=3+4+8")
        .spawn();
    eventually("the server's losses", || {
        (sum(&world.json_lines("i.jsonl"), "/lost") == 3).then_some(())
    });
    server.process.signal(Signal::SIGSTOP);
    // The clock probe that waits for the server comes within two seconds, and must not hold these up.
    let empty = eventually("empty intervals", || {
        let mut lines = world.json_lines("i.jsonl");
        let last = lines.split_off(lines.len().checked_sub(25)?);
        (sum(&last, "/messages") == 0).then_some(last)
    });
    assert!(
        empty
            .iter()
            .all(|line| line["latency_ns"].is_null() && line["bits_per_second"] == 0.0)
    );
    server.process.signal(Signal::SIGCONT);
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
    assert_eq!(
        sum(&world.json_lines("i.jsonl"), "/messages"),
        world.json_file("t.csv.json")["streams"][0]["messages"]
    );
}

#[test]
fn standard_output_has_only_the_json_lines_and_wrong_flags_are_refused() {
    let world = World::emulated();
    let finished = world
        .cqtrace("run --loopback -C 50 --wait event --intervals -")
        .run();
    let finished = finished
        .succeeds()
        .says(&["Post to completion", "complete: 100 messages"]);
    let lines: Vec<Value> = (finished.stdout.lines())
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(sum(&lines, "/messages"), 50);
    for (flags, status, words) in [
        ("--interval 1ms", 2, "from 10ms to 24h"),
        (
            "--intervals a --json a",
            2,
            "--json and --intervals would both write",
        ),
        ("--intervals i.gz", 2, "cannot be compressed"),
        (
            "--interval 1s --transport ud --sample 4",
            2,
            "leave out --sample",
        ),
        ("--intervals no/i.jsonl", 1, "create its folder first"),
        (
            "--intervals /dev/full --csv t.csv --wait event",
            1,
            "cannot write /dev/full",
        ),
    ] {
        let command = world.cqtrace(&format!("run --loopback {flags}"));
        command.run().exits(status).says(&[words]);
    }
    assert_eq!(world.trace().json["status"], "complete");
}

#[test]
fn the_first_releases_server_serves_intervals_and_is_named_for_what_it_cannot() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    let server = Server::start(world.command(&format!("{released} serve -p 0")));
    world.run(&server, "-C 200 --wait event --intervals i.jsonl");
    assert_eq!(sum(&world.json_lines("i.jsonl"), "/messages"), 200);
    (world.client(&server, "--transport ud --interval 1s").run())
        .exits(1)
        .says(&["does not support intervals on UD"]);
    (world
        .cqtrace(&format!("watch 127.0.0.1 -p {}", server.port))
        .run())
    .exits(1)
    .says(&["does not support `cqtrace watch`"]);
}
