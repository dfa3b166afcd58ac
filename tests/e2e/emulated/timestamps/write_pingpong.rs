//! Ping-pong with plain writes, whose arrivals are found by polling memory and so have no CQE.

use crate::support::{Server, Trace, World};

const PINGPONG: &str = "--pattern pingpong --op write";

#[test]
fn the_round_trip_includes_the_wire_and_only_sends_have_the_nics_times() {
    for (profile, timestamps) in [("mlx5", "nic"), ("mlx5", "wallclock"), ("mlx5-64k", "nic")] {
        let world = World::emulated();
        let delayed =
            |command: crate::support::Command| command.profile(profile).nic("DELAY_NS", "200000");
        let server = Server::start(delayed(world.server("")));
        // The last byte wraps after 256 messages.
        let flags = format!(
            "{PINGPONG} -c 3 --poll-batch 2 -C 290 --warmup 10 -S 1 --timestamps {timestamps}"
        );
        let finished = delayed(world.client(&server, &flags)).run().succeeds();
        finished.prints(&["round trip", "host timestamps for arrivals"]);
        let trace = world.trace();
        trace.assert_complete(Trace::BOTH_WAYS, 3, 290);
        assert!(
            !trace.has_warning("timestamps-rejected"),
            "{profile} {timestamps}"
        );
        for side in ["client", "server"] {
            assert_eq!(trace.json[side]["timestamp_source"], timestamps);
            assert_eq!(trace.json[side]["relaxed_ordering"], false);
            assert!(
                trace
                    .stream(side, "tx")
                    .iter()
                    .all(|row| row.get("nic_ticks").is_some())
            );
            for row in trace.stream(side, "rx") {
                assert_eq!(
                    (row.get("completed_ns"), row.get("nic_ticks")),
                    (None, None)
                );
            }
        }
        for row in trace.stream("client", "rx") {
            assert!(row.int("rtt_ns") >= 400_000, "{}", row.int("rtt_ns"));
        }
    }
}

#[test]
fn a_wrong_last_byte_fails_the_run_and_with_verify_so_does_any_other() {
    for (offset, flags, words) in [
        (63, "", "message 4: the last byte is 0xfa instead of 0x05"),
        (
            10,
            "--verify",
            "message 4: the payload differs at offset 10",
        ),
    ] {
        let world = World::emulated();
        let server = world.serve("");
        let client = world.client(&server, &format!("{PINGPONG} -C 10 -S 64 {flags}"));
        let finished = client
            .nic("FAULT", format!("corrupt=5:len=64:offset={offset}"))
            .run();
        finished.exits(1).says(&["on the server", words]);
    }
}

#[test]
fn a_write_that_never_comes_ends_the_wait() {
    let world = World::emulated();
    let server = Server::start(world.server("").nic("FAULT", "link-silent=3:len=64"));
    let flags = format!("{PINGPONG} -C 10 -S 64 --timeout 1s");
    world
        .client(&server, &flags)
        .run()
        .exits(1)
        .says(&["while moving messages"]);
    assert!(!world.trace().seqs("client", "rx", "ok").is_empty());
}
