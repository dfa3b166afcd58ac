//! A stall counts wherever in a run it comes.

use std::time::Duration;

use serde_json::Value;

use crate::support::{Command, Finished, Server, TestBed, World, in_each_case, number, stretched};

/// Runs `command` for a second, with the server frozen from early in the run until the client has given up catching up.
fn with_the_server_frozen_to_the_end(
    server: &mut Server,
    command: impl FnOnce(&Server) -> Command,
) -> Finished {
    // The delay keeps an unpaced run to some thousands of rows.
    let mut client = command(server).nic("DELAY_NS", "500000").spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    std::thread::sleep(stretched(Duration::from_millis(300)));
    server.process.pause(stretched(Duration::from_millis(2500)));
    client.finish()
}

fn timed(flags: &str) -> String {
    format!(
        "--duration {0}s --timeout 60s --wait event --depth 16 {flags}",
        stretched(Duration::from_secs(1)).as_secs()
    )
}

#[track_caller]
fn assert_covers_the_duration(figures: &Value, plan: &Value) {
    let [window, messages, rate] =
        ["window_ns", "messages", "messages_per_second"].map(|key| figures[key].as_f64().unwrap());
    assert!(
        window >= plan["duration_ns"].as_f64().unwrap(),
        "{window} for {plan}"
    );
    assert!((rate - messages * 1e9 / window).abs() < 1e-6);
}

#[test]
fn a_timed_runs_window_covers_a_stall_at_its_end() {
    let cases = [
        "--pattern stream",
        "--pattern stream -c 3 --warmup 20",
        "--pattern stream --op write-imm --transport xrc",
        "--pattern stream --transport ud",
        "--pattern stream --timestamps host",
        "--pattern stream --timestamps off",
        "--pattern stream --sample 10",
        "--pattern exchange",
        "--pattern pingpong",
    ];
    in_each_case(TestBed::Emulator, &cases, |flags| {
        let world = World::emulated();
        with_the_server_frozen_to_the_end(&mut world.serve(""), |server| {
            world.client(server, &timed(flags))
        })
        .succeeds();
        let trace = world.trace();
        for stream in trace.json["streams"].as_array().unwrap() {
            assert_covers_the_duration(stream, &trace.json["plan"]);
            let connections = stream["connections"].as_array().unwrap().iter();
            for connection in connections.filter(|connection| !connection["window_ns"].is_null()) {
                assert_covers_the_duration(connection, &trace.json["plan"]);
            }
        }
        world
            .cqtrace("report t.csv --json again.json")
            .run()
            .succeeds();
        assert_eq!(
            world.json_file("again.json")["streams"],
            trace.json["streams"],
            "{flags}"
        );
        assert_eq!(
            world.json_file("again.json")["incidents"],
            trace.json["incidents"]
        );

        let sent = trace.summary("client", "tx");
        let too_much = 1.1 * sent["messages"].as_f64().unwrap()
            / stretched(Duration::from_secs(1)).as_secs_f64();
        world
            .cqtrace(&format!(
                "report t.csv --require client.tx.messages_per_second>{too_much}"
            ))
            .run()
            .exits(3);
        if sent["latency_ns"]["count"].as_u64() > Some(2000) && !flags.contains("sample") {
            assert_eq!(
                sent["worst_interval"]["messages_per_second"], 0.0,
                "{flags}"
            );
        }
    });
}

#[test]
fn what_a_paced_run_never_sent_is_counted_and_meets_no_threshold_that_it_could_change() {
    in_each_case(
        TestBed::Emulator,
        &["stream", "exchange", "pingpong"],
        |pattern| {
            let world = World::emulated();
            let flags = timed(&format!(
                "--pattern {pattern} --rate 500 --require client.tx.messages_per_second>475"
            ));
            with_the_server_frozen_to_the_end(&mut world.serve(""), |server| {
                world.client(server, &flags)
            })
            .exits(3)
            .prints(&["NEVER SENT", "never sent. The server did not run"]);
            let trace = world.trace();
            let due = 500 * stretched(Duration::from_secs(1)).as_secs() as usize;
            let sent = trace.summary("client", "tx");
            assert_eq!(sent["unsent"], due - trace.stream("client", "tx").len());
            assert_eq!(sent["rate"]["achieved"], sent["messages_per_second"]);
            for (threshold, status) in [
                ("client.tx.p99<1000s", 1),
                ("server.rx.max<1000s", 1),
                ("client.tx.messages<1M", 1),
                ("unsent==0", 3),
                ("client.tx.min<1000s", 0),
                ("client.tx.messages>0", 0),
                ("lost==0", 0),
            ] {
                for file in ["t.csv", "t.csv.json"] {
                    world
                        .cqtrace(&format!("report {file} --require {threshold}"))
                        .run()
                        .exits(status);
                }
            }
            world
                .cqtrace("compare t.csv t.csv --require client.tx.p99<+10%")
                .run()
                .exits(1)
                .says(&["never sent"]);
        },
    );
}

#[test]
fn a_sweep_sees_the_same_stall() {
    let world = World::emulated();
    let flags =
        timed("--pattern stream --rate 500 --out s --require client.tx.messages_per_second>475");
    let sweep =
        |server: &Server| world.cqtrace(&format!("sweep 127.0.0.1 -p {} {flags}", server.port));
    with_the_server_frozen_to_the_end(&mut world.serve(""), sweep).exits(3);
    let row = &world.sheet("s/summary.csv")[0];
    assert_eq!(
        [&row["worst_cause"], &row["worst_side"]],
        ["host-stall", "server"]
    );
    world
        .cqtrace("report s")
        .run()
        .succeeds()
        .prints(&["worst cause", "host-stall on the server"]);
    let seconds = stretched(Duration::from_secs(1)).as_secs_f64();
    assert_eq!(
        number(row, "client_tx_messages") + number(row, "client_tx_unsent"),
        500.0 * seconds
    );
    assert!(number(row, "messages_per_second") <= number(row, "client_tx_messages") / seconds);
}

#[test]
fn a_sender_that_is_already_behind_stalls_when_it_stalls_and_not_when_it_was_due() {
    let world = World::emulated();
    let server = world.serve("");
    let client = world.client(
        &server,
        "--pattern stream -S 777 --rate 1M -C 2000 --depth 4 --wait event --verbose",
    );
    let client = client
        .nic("DELAY_NS", "500000")
        .nic("FAULT", "signal=1001:len=777:number=19")
        .spawn();
    client.wait_until_stopped();
    client.pause(stretched(Duration::from_secs(1)));
    let finished = client.finish().succeeds();
    let trace = world.trace();
    let stall = &trace.summary("client", "tx")["stall"];
    // The signal takes a moment to reach the polling thread.
    let seq = stall["seq"].as_u64().unwrap() as usize;
    let last_post_before = trace.stream("client", "tx")[seq - 1].int("posted_ns");
    let start_ns = stall["start_ns"].as_i64().unwrap();
    // The next message was due 1 us later.
    assert!(
        (start_ns - last_post_before - 1000).abs() <= 2 && seq >= 1000,
        "{stall} {last_post_before}"
    );
    let shown = if start_ns < 1_000_000_000 {
        format!("{:.3} ms", start_ns as f64 / 1e6)
    } else {
        format!("{:.6} s", start_ns as f64 / 1e9)
    };
    finished.prints(&[&format!("at {shown} (connection 0, seq {seq})")]);
}

#[test]
fn a_sampled_run_that_stalled_to_its_end_names_no_shorter_stall() {
    let world = World::emulated();
    let flags = timed("--pattern stream --rate 2k --sample 10");
    with_the_server_frozen_to_the_end(&mut world.serve(""), |server| world.client(server, &flags))
        .succeeds();
    let trace = world.trace();
    let sent = trace.summary("client", "tx");
    assert!(
        sent["unsent"].as_u64() > Some(0) && sent["stall"].is_null(),
        "{sent}"
    );
}
