//! NIC timestamps against the true times that the emulator logs, and each vendor's quirks.

mod one_way;
mod unreadable;
mod write_pingpong;

use std::collections::HashMap;
use std::time::Duration;

use crate::support::{Command, Finished, Row, Server, Trace, World, eventually, stretched};

/// Runs with the same settings at both ends.
fn run_on(world: &World, arguments: &str, configure: impl Fn(Command) -> Command) -> Finished {
    let server = Server::start(configure(world.server("")).nic("TRUTH", "server.truth"));
    configure(world.client(&server, arguments))
        .nic("TRUTH", "client.truth")
        .run()
}

/// The error of each of a side's NIC timestamps, against the true time in the emulator's log.
fn errors_against_truth(world: &World, trace: &Trace, side: &str) -> Vec<i64> {
    let mut truth = csv::Reader::from_path(world.path(format!("{side}.truth"))).unwrap();
    let by_stamp = truth
        .records()
        .map(Result::unwrap)
        .filter(|row| !row[7].is_empty());
    let truth: HashMap<(String, i64), i64> = by_stamp
        .map(|row| {
            (
                (row[3].to_owned(), row[7].parse().unwrap()),
                row[6].parse().unwrap(),
            )
        })
        .collect();
    let zero = trace.json["clock"]["started_monotonic_ns"]
        .as_i64()
        .unwrap();
    let error = |row: &Row| {
        Some(
            zero + row.get("completed_ns")?
                - truth[&(row.text("direction").to_owned(), row.int("nic_ticks"))],
        )
    };
    trace
        .rows
        .iter()
        .filter(|row| row.text("side") == side)
        .filter_map(error)
        .collect()
}

/// Checks that each error is within the bound that the summary states.
#[track_caller]
fn assert_within_stated_bound(trace: &Trace, side: &str, errors: &[i64]) {
    let end = &trace.json[side];
    let tick_ns = 1e9 / end["nic_clock"]["advertised_hz"].as_f64().unwrap();
    // The bound is relative to the host's cycle counter, but the true times are on
    // CLOCK_MONOTONIC_RAW. Relating the two adds the time of a few clock readings.
    let between_hosts = trace.json["clock"]["offset_bound_ns"].as_f64();
    let allowed = end["nic_clock"]["bound_ns"].as_f64().unwrap()
        + between_hosts.filter(|_| side == "server").unwrap_or(0.0)
        + tick_ns
        + 4.0 * end["polling"]["clock_read_ns"].as_f64().unwrap();
    let worst = errors.iter().map(|error| error.abs()).max().unwrap();
    assert!(
        worst as f64 <= allowed,
        "an error of {worst} ns, against {}",
        end["nic_clock"]
    );
}

fn percentile_99(errors: &[i64]) -> i64 {
    let mut sizes: Vec<i64> = errors.iter().map(|error| error.abs()).collect();
    sizes.sort_unstable();
    sizes[(sizes.len() * 99).div_ceil(100) - 1]
}

/// Prints the measured figure for results/ when run with `--nocapture`.
#[test]
fn stamps_follow_drift_through_a_wrap() {
    let world = World::emulated();
    // A 32-bit counter at 156.25 MHz, set to wrap one second before the run would end if its set-up
    // took no time.
    let length = stretched(Duration::from_millis(1500)).as_secs_f64();
    let start = (1u64 << 32) - ((length - 1.0) * 156.25e6) as u64;
    let rate = 7500.0 / length;
    world
        .cqtrace(&format!(
            "run --loopback --rate {rate} -C 7500 --timestamps nic --csv t.csv"
        ))
        .nic("CLOCK_BITS", "32")
        .nic("CLOCK_DRIFT_PPM", "100")
        .nic("CLOCK_START", start.to_string())
        .nic("TRUTH", "client.truth")
        .run()
        .succeeds();
    std::fs::copy(world.path("client.truth"), world.path("server.truth")).unwrap();
    let trace = world.trace();
    let ticks: Vec<i64> = trace
        .stream("client", "tx")
        .iter()
        .map(|row| row.int("nic_ticks"))
        .collect();
    assert_eq!(
        ticks.windows(2).filter(|pair| pair[1] < pair[0]).count(),
        1,
        "the clock wraps once in the run"
    );

    let errors_of = |side| {
        let errors = errors_against_truth(&world, &trace, side);
        assert_within_stated_bound(&trace, side, &errors);
        errors
    };
    let errors = ["client", "server"].map(errors_of).concat();
    let p99 = percentile_99(&errors);
    let worst = errors.iter().map(|error| error.abs()).max().unwrap();
    let within = errors.iter().filter(|error| error.abs() <= 200).count();
    println!(
        "rows {}, within 200 ns {within}, p99 error {p99} ns, worst {worst} ns",
        errors.len()
    );
    assert_eq!(errors.len(), 30_000);
    // The errors must also be small, not just within the bound. Ignoring the drift would give
    // errors of 150,000 ns.
    assert!(p99 <= 5000, "{p99}");
    let measured_hz = trace.json["client"]["nic_clock"]["measured_hz"]
        .as_f64()
        .unwrap();
    assert!((measured_hz / 156.25e6 - 1.0001).abs() < 10e-6);
}

#[test]
fn the_true_one_way_delay_lies_within_the_bound_when_the_directions_differ() {
    let world = World::emulated();
    let server = Server::start(
        world
            .server("")
            .nic("DELAY_NS", "20000")
            .nic("CLOCK_DRIFT_PPM", "-70")
            .nic("TRUTH", "server.truth"),
    );
    world
        .client(&server, "--pattern pingpong -C 200")
        .nic("DELAY_NS", "300000")
        .nic("TRUTH", "client.truth")
        .run()
        .succeeds();
    server.process.signal(nix::sys::signal::Signal::SIGTERM);
    server.process.finish().succeeds();
    let trace = world.trace();
    // Both ends share one clock, so the error of the server's stamps comes only from the clock
    // probes.
    let errors = errors_against_truth(&world, &trace, "server");
    let bound = trace.summary("server", "rx")["clock_bound_ns"]
        .as_i64()
        .unwrap();
    assert!(
        errors.len() == 400 && errors.iter().all(|error| error.abs() <= bound),
        "{errors:?} against {bound}"
    );
    for (side, delay) in [("server", 300_000), ("client", 20_000)] {
        // A message leaves a little after it is posted, so the quickest comes closest to the wire's delay.
        let quickest = trace
            .stream(side, "rx")
            .into_iter()
            .min_by_key(|row| row.int("latency_ns"))
            .unwrap();
        assert!(
            (quickest.int("latency_ns") - delay).abs() <= quickest.int("clock_bound_ns") + 5000,
            "{quickest:?}"
        );
    }
    let round_trip = trace.summary("client", "tx")["latency_ns"]["min"]
        .as_i64()
        .unwrap();
    assert!(
        (319_000..340_000).contains(&round_trip),
        "an RC send completes on its ACK, not after {round_trip}"
    );
}

#[test]
fn a_stalled_receiver_shows_in_the_poll_delay_and_not_in_the_latency() {
    let world = World::emulated();
    let mut server = world.serve("");
    let mut client = world
        .client(
            &server,
            "--pattern stream --rate 5000 -C 7500 --rx-depth 7500 --wait event --verbose",
        )
        .spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    std::thread::sleep(Duration::from_millis(200));
    // Pause for longer than the 5 ms checked below, since on a busy machine the sender may miss the
    // start of the pause.
    server.process.pause(Duration::from_millis(12));
    client.finish().succeeds().prints(&["then NIC to poll"]);
    let trace = world.trace();
    let waited = |row: &&Row| row.int("polled_ns") - row.int("completed_ns") >= 5_000_000;
    let stalled: Vec<&Row> = trace
        .stream("server", "rx")
        .into_iter()
        .filter(waited)
        .collect();
    assert!(
        stalled
            .iter()
            .any(|row| row.int("latency_ns") < 1_000_000 + row.int("clock_bound_ns")),
        "{stalled:?}"
    );
}

#[test]
fn every_profile_gives_right_numbers_or_says_why_not() {
    // With --timestamps auto: the source, whether completed_ns is filled, and part of the reason.
    for (profile, source, is_converted, reason) in [
        ("mlx5", "nic", true, "stamps its completions"),
        ("mlx4", "nic", true, "stamps its completions"),
        ("mlx5-64k", "nic", true, "stamps its completions"),
        ("irdma-gen3", "nic", true, "stamps its completions"),
        ("irdma-gen3-rtt", "host", false, "not a clock"),
        ("irdma", "host", false, "no clock behind"),
        ("mlx5-realtime", "host", false, "refuses free-running"),
        ("iwarp", "host", false, "no extended CQs"),
        ("no-stamps", "host", false, "no completion timestamps"),
    ] {
        let world = World::emulated();
        run_on(&world, "-C 300 --rate 20k --verbose", |command| {
            command.profile(profile)
        })
        .succeeds()
        .prints(&[reason]);
        let trace = world.trace();
        trace.assert_complete(Trace::BOTH_WAYS, 1, 300);
        assert_eq!(
            [
                &trace.json["client"]["timestamp_source"],
                &trace.json["server"]["timestamp_source"]
            ],
            [source; 2],
            "{profile}"
        );
        assert!(
            trace
                .rows
                .iter()
                .all(|row| row.get("nic_ticks").is_some() == (source == "nic")),
            "{profile}"
        );
        if is_converted {
            let errors = errors_against_truth(&world, &trace, "client");
            // An unreadable clock is off by the fastest poll, which depends on the machine's load.
            let is_readable = !trace.json["client"]["nic_clock"]["measured_hz"].is_null();
            let is_small = |error: &i64| error.abs() <= 5000;
            assert!(
                errors.len() >= 598 && (!is_readable || errors.iter().all(is_small)),
                "{profile}: {errors:?}"
            );
            assert_within_stated_bound(&trace, "client", &errors);
        } else {
            assert!(
                trace
                    .rows
                    .iter()
                    .all(|row| row.get("completed_ns").is_none()),
                "{profile}"
            );
        }
        let with_nic_required = run_on(&world, "-C 300 --timestamps nic", |command| {
            command.profile(profile)
        });
        if source == "nic" {
            with_nic_required.succeeds();
        } else {
            with_nic_required
                .exits(1)
                .says(&[reason, "--timestamps host"]);
        }
    }
}

#[test]
fn each_end_chooses_its_own_source() {
    let world = World::emulated();
    let trace = world.run(&Server::start(world.server("").profile("irdma")), "-C 10");
    assert_eq!(
        [
            &trace.json["client"]["timestamp_source"],
            &trace.json["server"]["timestamp_source"]
        ],
        ["nic", "host"]
    );
    assert!(
        trace
            .rows
            .iter()
            .all(|row| row.get("completed_ns").is_some() == (row.text("side") == "client"))
    );
}

#[test]
fn mlx4s_early_stamps_are_left_out_and_slid_gives_way_to_timestamps() {
    let world = World::emulated();
    // One stamp in 65,536 is early, so one run in two thousand has none and is repeated.
    eventually("an early stamp", || {
        run_on(
            &world,
            "--pattern stream -C 250k --timestamps nic",
            |command| command.profile("mlx4"),
        )
        .succeeds();
        let trace = world.trace();
        for row in &trace.rows {
            assert_eq!(
                row.get("completed_ns").is_none(),
                row.int("nic_ticks") % 65_536 == 0,
                "{row:?}"
            );
        }
        trace
            .rows
            .iter()
            .any(|row| row.get("completed_ns").is_none())
            .then_some(())
    });
    for (source, has_slid) in [("nic", false), ("host", true)] {
        run_on(
            &world,
            &format!("-C 2 --wc-fields=slid,qp-num --timestamps {source}"),
            |command| command.profile("mlx4"),
        )
        .succeeds();
        assert!(
            world
                .trace()
                .stream("server", "rx")
                .iter()
                .all(|row| row.get("wc_slid").is_some() == has_slid && row.int("wc_qp_num") > 0)
        );
    }
}

#[test]
fn wall_clock_stamps_are_checked_against_the_hosts_time() {
    // The NIC's lead over UTC, and the source that results.
    for (profile, lead, source) in [
        ("mlx5", 0i64, "wallclock"),
        ("mlx5", 37_000_000_000, "wallclock"),
        ("mlx5-realtime", 37_000_000_000, "wallclock"),
        ("mlx5", 3_000_000, "nic"),
        ("mlx5-realtime", -250_000_000, "host"),
    ] {
        let world = World::emulated();
        let configure = |command: Command| {
            command
                .profile(profile)
                .nic("WALLCLOCK_OFFSET_NS", lead.to_string())
        };
        run_on(
            &world,
            "-C 200 --rate 20k --timestamps wallclock",
            configure,
        )
        .succeeds();
        let trace = world.trace();
        for side in ["client", "server"] {
            assert_eq!(
                trace.json[side]["timestamp_source"], source,
                "{side} {profile} {lead}"
            );
        }
        assert_eq!(
            trace.has_warning("timestamps-rejected"),
            source != "wallclock"
        );
        if source == "wallclock" {
            assert_eq!(
                trace.json["client"]["nic_clock"]["wallclock_offset_ns"],
                lead
            );
        }
        let errors = errors_against_truth(&world, &trace, "client");
        assert!(
            errors.len() == if source == "host" { 0 } else { 400 }
                && errors.iter().all(|error| error.abs() <= 5000),
            "{errors:?}"
        );
        if source != "host" {
            assert_within_stated_bound(&trace, "client", &errors);
        }
    }
}

#[test]
fn a_busy_wall_clock_cq_is_retried_and_a_lost_completion_misnumbers_nothing() {
    let world = World::emulated();
    let run = |fault: &str| {
        let server = Server::start(world.server("").nic("FAULT", fault));
        world.run(
            &server,
            "--pattern stream -C 100 --poll-batch 1 --timestamps wallclock --verify",
        )
    };
    let retried = run("busy=10+20");
    retried.assert_complete(Trace::ONE_WAY, 1, 100);
    assert!(retried.has_warning("busy-polls"));
    // The first completion is the connection's first message, which is not measured, so the 12th is
    // `seq` 10.
    let lossy = run("busy-lose=12");
    assert_eq!(lossy.seqs("server", "rx", "incomplete"), [10]);
    assert!(
        lossy
            .seqs("server", "rx", "ok")
            .into_iter()
            .eq((0..100).filter(|&seq| seq != 10))
    );
}

#[test]
fn synced_clocks_give_no_bound_and_see_through_a_lopsided_path() {
    let world = World::emulated();
    let server = world.serve("");
    world
        .client(&server, "--pattern pingpong -C 100 --clocks-synced")
        .nic("DELAY_NS", "300000")
        .run()
        .succeeds();
    let trace = world.trace();
    assert!(
        trace.json["clock"]["method"] == "synced"
            && trace.json["clock"]["offset_bound_ns"].is_null()
    );
    assert!(
        trace
            .rows
            .iter()
            .all(|row| row.get("clock_bound_ns").is_none())
            && !trace.has_warning("clocks-not-synced")
    );
    assert!(
        (295_000..320_000).contains(
            &trace.summary("server", "rx")["latency_ns"]["min"]
                .as_i64()
                .unwrap()
        )
    );
}
