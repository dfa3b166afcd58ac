//! NICs that stamp their completions, and whose counter cannot be read.

use nix::sys::signal::Signal;

use super::{assert_within_stated_bound, errors_against_truth, run_on};
use crate::support::{Command, Server, TestBed, Trace, World, in_each_case, released_program};

/// Runs with a counter that drifts and that wraps every 1.07 s, and leaves both ends' true times.
fn run_with_wraps(world: &World, profile: &str, server: Command, arguments: &str) -> Trace {
    let configure = |command: Command, truth: &str, ppm: &str| {
        command
            .profile(profile)
            .nic("CLOCK_KHZ", "1000000")
            .nic("CLOCK_BITS", "30")
            .nic("CLOCK_START", "900000000")
            .nic("CLOCK_DRIFT_PPM", ppm)
            .nic("TRUTH", truth)
    };
    let server = Server::start(configure(server, "server.truth", "-300"));
    configure(world.client(&server, arguments), "client.truth", "100")
        .run()
        .succeeds();
    server.process.signal(Signal::SIGTERM);
    server.process.finish().succeeds();
    world.trace()
}

/// Checks that each of an end's stamped rows has a `completed_ns` within the stated bounds of the truth.
#[track_caller]
fn assert_related(world: &World, trace: &Trace, side: &str) {
    let stamped = trace
        .rows
        .iter()
        .filter(|row| row.text("side") == side && row.get("nic_elapsed_ns").is_some());
    let errors = errors_against_truth(world, trace, side);
    assert!(
        !errors.is_empty() && errors.len() >= stamped.count(),
        "{side}: {}",
        trace.json
    );
    assert_within_stated_bound(trace, side, &errors);
}

#[test]
fn completions_relate_an_unreadable_clock_in_every_pattern_and_transport() {
    let cases = [
        ("mlx5-64k", "--pattern stream"),
        ("mlx5-64k", "--pattern stream --transport ud"),
        ("mlx5-64k", "--pattern stream --transport xrc -c 2"),
        (
            "mlx5-64k",
            "--pattern stream --op write-imm --signal-every 4",
        ),
        ("mlx5-64k", "--pattern pingpong --transport ud"),
        ("mlx5-64k", "--pattern exchange --sample 3"),
        ("irdma-gen3", "--pattern pingpong"),
        ("irdma-gen3", "--pattern exchange --srq"),
        ("irdma-gen3", "--pattern stream --op read"),
    ];
    in_each_case(TestBed::Emulator, &cases, |&(profile, flags)| {
        let world = World::emulated();
        let arguments = format!("{flags} --rate 200 -C 260 --wait event");
        let trace = run_with_wraps(&world, profile, world.server(""), &arguments);
        assert_related(&world, &trace, "client");
        if !flags.ends_with("read") {
            assert_related(&world, &trace, "server");
        }
    });
}

#[test]
fn a_released_servers_unreadable_clock_is_related_through_its_arrivals() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    let server = world.command(&format!("{released} serve -p 0"));
    let arguments = "--pattern stream --rate 200 -C 260 --wait event";
    let trace = run_with_wraps(&world, "mlx5-64k", server, arguments);
    assert_related(&world, &trace, "server");
}

#[test]
fn round_trip_times_never_become_completion_times() {
    let cases = [
        "-C 1",
        "-C 2 --pattern pingpong",
        "-C 200 --pattern stream --rate 2k",
    ];
    in_each_case(TestBed::Emulator, &cases, |flags| {
        let world = World::emulated();
        run_on(&world, &format!("{flags} --wait event"), |command| {
            command.profile("irdma-gen3-rtt")
        })
        .succeeds();
        let rows = world.trace().rows;
        assert!(!rows.is_empty() && rows.iter().all(|row| row.get("completed_ns").is_none()));
    });
}

#[test]
fn a_clock_that_stands_still_is_not_called_measured() {
    let devices = World::emulated()
        .cqtrace("devices")
        .nic("CLOCK_DRIFT_PPM", "-1000000")
        .run();
    devices
        .succeeds()
        .prints(&["156.25 MHz advertised; it stands still when read"]);
}

#[test]
fn an_unreadable_clock_gives_true_differences_across_a_wrap() {
    let world = World::emulated();
    let wrapping = |command: Command| {
        command
            .profile("irdma-gen3")
            .nic("CLOCK_BITS", "30")
            .nic("CLOCK_START", "900000000")
    };
    run_on(
        &world,
        "--pattern stream --rate 200 -C 240 --wait event",
        wrapping,
    )
    .succeeds();
    let trace = world.trace();
    let sends = trace.stream("client", "tx");
    assert!(
        sends
            .windows(2)
            .any(|pair| pair[1].int("nic_ticks") < pair[0].int("nic_ticks"))
    );
    for row in &sends {
        let since_first = row.int("nic_elapsed_ns") - sends[0].int("nic_elapsed_ns");
        let min = row.int("posted_ns") - sends[0].int("polled_ns");
        let max = row.int("polled_ns") - sends[0].int("posted_ns");
        assert!((min..=max).contains(&since_first), "{row:?}");
    }
}
