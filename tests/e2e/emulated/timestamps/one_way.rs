//! One-way times against the truth, between hosts whose clocks drift apart and whose delays differ.

use nix::sys::signal::Signal;

use crate::support::{Server, TestBed, Trace, World, in_each_case};

const DRIFT_PPM: i64 = 150;
/// No message of the control or credit connections has this size, with a GRH or without.
const SIZE: i64 = 777;

/// Runs against a server whose host's and NIC's clocks both drift, and leaves both ends' true times.
fn run_with_drift(world: &World, delays_ns: [u32; 2], arguments: &str) -> Trace {
    let server = Server::start(
        world
            .server("")
            .nic("DELAY_NS", delays_ns[1].to_string())
            .nic("HOST_DRIFT_PPM", DRIFT_PPM.to_string())
            .nic("CLOCK_DRIFT_PPM", "-70")
            .nic("TRUTH", "server.truth"),
    );
    world
        .client(&server, &format!("{arguments} -S {SIZE}"))
        .nic("DELAY_NS", delays_ns[0].to_string())
        .nic("TRUTH", "client.truth")
        .run()
        .succeeds();
    server.process.signal(Signal::SIGTERM);
    server.process.finish().succeeds();
    world.trace()
}

/// The true times at which each message that `side` received left and arrived, on the run's timeline.
fn true_times(world: &World, trace: &Trace, side: &str) -> Vec<(i64, i64)> {
    let zero = trace.json["clock"]["started_monotonic_ns"]
        .as_i64()
        .unwrap();
    let mut truth = csv::Reader::from_path(world.path(format!("{side}.truth"))).unwrap();
    let number = |text: &str| text.parse::<i64>().unwrap();
    truth
        .records()
        .map(Result::unwrap)
        .filter(|row| &row[3] == "rx" && [SIZE, SIZE + 40].contains(&number(&row[4])))
        .map(|row| (number(&row[5]) - zero, number(&row[6]) - zero))
        .collect()
}

#[track_caller]
fn assert_truth_within_every_bound(world: &World, trace: &Trace) {
    let warmup = trace.json["plan"]["warmup"].as_i64().unwrap();
    let mut checked = 0;
    for side in ["client", "server"] {
        // The bounds are relative to the cycle counter, and the true times are on CLOCK_MONOTONIC_RAW.
        let reading_ns = trace.json[side]["polling"]["clock_read_ns"]
            .as_f64()
            .unwrap();
        let tick_ns = 7;
        let allowance = (4.0 * reading_ns) as i64 + tick_ns;
        let truth = true_times(world, trace, side);
        for row in trace.stream(side, "rx") {
            let (left, arrived) = truth[(warmup + row.int("seq")) as usize];
            let bound = row.int("clock_bound_ns") + allowance;
            // A message leaves after its post and is polled after it arrives. Only its stamp is exact.
            let stamp_error = row.get("completed_ns").map_or(0, |stamp| stamp - arrived);
            assert!(
                row.int("posted_ns") <= left + bound
                    && row.int("polled_ns") >= arrived - bound
                    && stamp_error.abs() <= bound,
                "{row:?} left at {left} and arrived at {arrived}"
            );
            checked += 1;
        }
    }
    assert!(checked > 0 && !trace.has_warning("clock-jumped"));
    let clock = |key: &str| trace.json["clock"][key].as_f64().unwrap();
    // Each end's scale against its own CLOCK_MONOTONIC_RAW has a small error too.
    assert!(
        (clock("drift_ppm") - DRIFT_PPM as f64).abs() <= clock("drift_bound_ppm") + 10.0,
        "{}",
        trace.json["clock"]
    );
}

#[test]
fn the_truth_lies_within_every_rows_bound_with_drift_and_unequal_delays() {
    let workloads = [
        "--pattern stream -C 3000",
        "--pattern stream -C 3000 --transport ud --warmup 100",
        "--pattern stream -C 3000 --transport xrc --rx-depth 8 --post-list 4",
        "--pattern stream -C 3000 --op write-imm --sample 7 --rx-depth 16",
        "--pattern exchange -C 2000 --srq --signal-every 4",
        "--pattern exchange -C 300 --transport ud --rate 1k",
        "--pattern pingpong -C 300",
    ];
    let mut cases = Vec::new();
    for (index, workload) in workloads.into_iter().enumerate() {
        for (parity, source) in ["nic", "host"].into_iter().enumerate() {
            let delays_ns = [[200_000, 1000], [1000, 200_000]][(index + parity) % 2];
            cases.push((
                delays_ns,
                format!("{workload} --timestamps {source} --wait event"),
            ));
        }
    }
    in_each_case(TestBed::Emulator, &cases, |(delays_ns, arguments)| {
        let world = World::emulated();
        let trace = run_with_drift(&world, *delays_ns, arguments);
        assert_truth_within_every_bound(&world, &trace);
    });
}
