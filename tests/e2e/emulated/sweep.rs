//! `cqtrace sweep`, and `report` on its folder.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::{Command, Trace, World, number, seconds};

fn sweep(world: &World, flags: &str) -> Command {
    // The wire is far longer than any clock bound, so that the headline latency is one-way.
    world
        .cqtrace(&format!("sweep --loopback --wait event --out s {flags}"))
        .nic("DELAY_NS", "500000")
}

fn column(world: &World, name: &str) -> Vec<String> {
    world
        .sheet("s/summary.csv")
        .iter()
        .map(|row| row[name].clone())
        .collect()
}

#[test]
fn repeats_are_interleaved_and_the_csv_agrees_with_each_trace() {
    let world = World::emulated();
    sweep(&world, "-S 1k,4k -C 50 --repeat 3 --traces")
        .run()
        .succeeds()
        .prints(&["2 points × 3 repeats", "spread"]);
    let mut rows = world.sheet("s/summary.csv");
    rows.sort_by_key(|row| row["started_unix_ns"].parse::<i64>().unwrap());
    assert_eq!(
        rows.iter().map(|row| &row["size"]).collect::<Vec<_>>(),
        ["1024", "4096"].repeat(3)
    );
    for row in &rows {
        let trace =
            Trace::read(&world.path(format!("s/runs/000{}-{}.csv", row["point"], row["repeat"])));
        let slowest = trace
            .stream("server", "rx")
            .iter()
            .map(|row| row.int("latency_ns"))
            .max()
            .unwrap() as f64;
        assert_eq!((&*row["time"], number(row, "max_ns")), ("one way", slowest));
        assert_eq!(number(row, "server_rx_latency_max_ns"), slowest);
    }
    world
        .cqtrace("report s/runs/0001-2.json")
        .run()
        .succeeds()
        .prints(&["50 messages of 4 KiB"]);
    world.cqtrace("report s --csv again.csv").run().succeeds();
    assert_eq!(
        fs::read(world.path("again.csv")).unwrap(),
        fs::read(world.path("s/summary.csv")).unwrap()
    );
}

#[test]
fn the_table_has_the_median_and_the_range_of_the_repeats() {
    let world = World::emulated();
    sweep(&world, "--pattern stream -C 5 --repeat 3")
        .run()
        .succeeds();
    for (repeat, p50) in [900_000, 400_000, 500_000].into_iter().enumerate() {
        let name = format!("s/runs/0000-{repeat}.json");
        let mut run = world.json_file(&name);
        run["streams"][1]["latency_ns"]["p50"] = p50.into();
        fs::write(world.path(name), run.to_string()).unwrap();
    }
    world
        .cqtrace("report s")
        .run()
        .succeeds()
        .prints(&["0 500 us 100% "]);
}

#[test]
fn unsupported_points_are_recorded_and_the_sweep_goes_on() {
    let world = World::emulated();
    let finished = sweep(&world, "-S 8k,64 --transport ud,rc --op write,send -C 5")
        .run()
        .exits(1);
    finished
        .says(&["3 of 8 runs are not complete: 3 unsupported"])
        .prints(&["UD carries only sends", "fit the MTU"]);
    let refused = [true, true, false, false, true, false, false, false];
    assert_eq!(
        column(&world, "status"),
        refused.map(|refused| if refused { "unsupported" } else { "complete" })
    );
    assert_eq!(
        column(&world, "p50_ns")
            .iter()
            .map(String::is_empty)
            .collect::<Vec<_>>(),
        refused
    );
    assert_eq!(column(&world, "size")[..2], ["8192", "8192"]);
}

#[test]
fn a_failed_point_gives_no_figures_and_is_run_again_only_when_asked() {
    let world = World::emulated();
    let flags = "-S 300,400 -C 20 --pattern stream";
    sweep(&world, flags)
        .nic("FAULT", "send-error=10:len=300")
        .run()
        .exits(1)
        .says(&["1 failed"]);
    assert_eq!(
        (column(&world, "status"), &*column(&world, "p50_ns")[0]),
        (vec!["failed".into(), "complete".into()], "")
    );
    world.cqtrace("report s --require p99<100s").run().exits(1);
    sweep(&world, flags)
        .run()
        .exits(1)
        .says(&["2 of 2 runs are already"]);
    sweep(&world, &format!("{flags} --retry-failed"))
        .run()
        .succeeds()
        .says(&["1 of 2 runs are already"]);
}

#[test]
fn a_trace_that_cannot_be_written_stops_the_sweep_and_keeps_its_summary() {
    let (world, flags) = (
        World::emulated(),
        "-S 300,400 -C 20 --pattern stream --traces --retry-failed",
    );
    let (trace, summary) = (world.path("s/runs/0000-0.csv"), "s/runs/0000-0.json");
    sweep(&world, flags).run().succeeds();
    [&trace, &world.path(summary)]
        .into_iter()
        .for_each(|file| fs::remove_file(file).unwrap());
    std::os::unix::fs::symlink("/dev/full", &trace).unwrap();
    for (fault, sent) in [("", 20), ("send-error=10:len=300", 9)] {
        sweep(&world, flags)
            .nic("FAULT", fault)
            .run()
            .exits(1)
            .says(&["0000-0.csv: No space left", "--retry-failed"]);
        assert_eq!(column(&world, "status"), ["failed", "complete"]);
        assert_eq!(world.json_file(summary)["streams"][0]["messages"], sent);
    }
    fs::remove_file(&trace).unwrap();
    sweep(&world, flags).run().succeeds();
}

#[test]
fn a_folders_report_reaches_a_named_pipe() {
    let world = World::emulated();
    sweep(&world, "-C 5").run().succeeds();
    let piped = world
        .command("sh -ec")
        .arg("mkfifo pipe; cat pipe & $CQTRACE report s --csv pipe >&2; wait")
        .run();
    assert_eq!(
        piped.succeeds().stdout,
        fs::read_to_string(world.path("s/summary.csv")).unwrap()
    );
}

#[test]
fn a_sweep_without_a_server_stops_early_and_can_be_finished() {
    let world = World::emulated();
    let sweep = || {
        world.cqtrace(&format!(
            "sweep 127.0.0.1 -S 1..16 -C 1 --wait event --timeout {} --out s",
            seconds(2)
        ))
    };
    // A server that refuses this address fails each run at once.
    let refusing = crate::support::Server::start(world.cqtrace("serve --allow 127.0.0.9"));
    sweep()
        .run()
        .exits(1)
        .says(&["3 runs in a row did not reach the server"]);
    assert_eq!(
        column(&world, "status"),
        ["failed", "failed", "failed", "pending", "pending"]
    );
    drop(refusing);
    let _server = crate::support::Server::start(world.cqtrace("serve"));
    sweep().run().succeeds();
    assert_eq!(column(&world, "status"), ["complete"; 5]);
}

#[test]
fn nothing_else_mixes_into_a_sweeps_folder() {
    let world = World::emulated();
    sweep(&world, "-S 1k,2k -C 5").run().succeeds();
    let before = fs::read(world.path("s/summary.csv")).unwrap();
    sweep(&world, "-S 1k,4k -C 5")
        .run()
        .exits(2)
        .says(&["--size was 1024,2048 and is now 1024,4096"]);
    sweep(&world, "-S 1k,2k -C 5 --verify")
        .run()
        .exits(2)
        .says(&["--verify was not given"]);
    sweep(&world, "-C 5 -S 1024..2048")
        .run()
        .succeeds()
        .says(&["2 of 2 runs are already"]);
    assert_eq!(fs::read(world.path("s/summary.csv")).unwrap(), before);

    fs::copy(
        world.path("s/runs/0000-0.json"),
        world.path("s/runs/0001-0.json"),
    )
    .unwrap();
    world
        .cqtrace("report s")
        .run()
        .exits(1)
        .says(&["0001-0.json is not that run of this sweep"]);
    fs::write(world.path("s/sweep.json"), r#"{"format": 2}"#).unwrap();
    world
        .cqtrace("report s")
        .run()
        .exits(1)
        .says(&["has format 2"]);
    fs::remove_file(world.path("s/sweep.json")).unwrap();
    sweep(&world, "-S 1k,2k -C 5")
        .run()
        .exits(2)
        .says(&["already has a summary.csv"]);
}

#[test]
fn a_second_process_is_kept_out_and_ctrl_c_keeps_what_is_done() {
    let world = World::emulated();
    let flags = "--duration 10ms,1h,2h --rate 100";
    let mut first = sweep(&world, flags).spawn();
    first.wait_for("[1/3");
    first.wait_until_polling();
    sweep(&world, flags)
        .run()
        .exits(1)
        .says(&["another sweep is running in s"]);
    first.signal(Signal::SIGINT);
    first
        .finish()
        .exits(130)
        .says(&["the same command finishes the rest"]);
    assert_eq!(
        column(&world, "status"),
        ["complete", "interrupted", "pending"]
    );
    assert!(
        fs::read_to_string(world.path("s/report.html"))
            .unwrap()
            .contains("2 of 3 runs are not complete")
    );
}

#[test]
fn thresholds_are_judged_on_every_run() {
    let world = World::emulated();
    sweep(&world, "-C 5,20 --require messages>=10")
        .run()
        .exits(3)
        .says(&["was missed at count 5"]);
    assert_eq!(column(&world, "require"), ["missed", "met"]);
    world
        .cqtrace("report s --require messages>=5")
        .run()
        .succeeds();
    world
        .cqtrace("report s --require rtt.p99<1s")
        .run()
        .exits(1)
        .says(&["was not measured"]);
}

#[test]
fn a_dry_run_and_a_refusal_touch_nothing() {
    let world = World::emulated();
    let listed = sweep(&world, "--transport rc,ud --srq=off,on --dry-run")
        .run()
        .succeeds();
    listed.prints(&["4 points", "1 rc true 2 ud false 3 ud true --srq is for RC"]);
    for (flags, reason) in [
        ("-S 1..1G:+1", "more than 10000 values"),
        (
            "-S 1..9999:+1 -C 1..9999:+1 --warmup 1..9999:+1",
            "the limit is 10000 runs",
        ),
        ("--repeat 10001", "the limit is 10000 runs"),
        ("-S 4k..1k", "from the smaller value"),
        ("--transport rc,tcp", "expected some of rc, ud, xrc"),
        ("-C 1,2 --duration 1s", "cannot be used with"),
        (
            "--transport ud --op read,write",
            "every point of the sweep is invalid",
        ),
    ] {
        sweep(&world, flags).run().exits(2).says(&[reason]);
    }
    assert!(!world.path("s").exists());
}

/// Needs Chromium.
#[test]
fn a_browser_shows_latency_against_load() {
    let world = World::emulated();
    sweep(
        &world,
        "--rate 1k..4k -c 1,2 -C 10 --pattern pingpong --repeat 2",
    )
    .run()
    .succeeds();
    let Some(page) = world.browse("s/report.html") else {
        return;
    };
    assert_eq!(page.matches("</svg></figure>").count(), 4);
    assert_eq!(page.matches("<circle").count(), 4 * 6);
    for text in [
        "Latency against load",
        "schedule to reply",
        ">2k/s<",
        ">connections 2<",
    ] {
        assert!(page.contains(text), "{text}");
    }
}
