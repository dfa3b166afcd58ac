//! Tag matching.

use crate::support::{Trace, World};

#[test]
fn with_a_tag_for_every_credit_all_messages_are_expected() {
    let world = World::emulated();
    // Longer than the MTU, so that each match completes twice.
    let trace = world.run(
        &world.serve(""),
        "--op tagged -c 2 -C 500 -S 10k --verify --wc-fields=tag",
    );
    trace.assert_complete(Trace::BOTH_WAYS, 2, 500);
    for row in trace.stream("server", "rx") {
        assert_eq!(
            (row.int("expected"), row.int("wc_tag")),
            (1, row.int("connection") << 48 | row.int("seq"))
        );
    }
    assert_eq!(trace.summary("server", "rx")["unexpected"], 0);
}

#[test]
fn unexpected_messages_are_counted_and_timed_apart_and_matching_resumes() {
    let world = World::emulated();
    let server = world.serve("");
    let trace = world.run(
        &server,
        "--op tagged --pattern stream -C 300 --tags 0 --verify",
    );
    let stream = trace.summary("server", "rx");
    assert!(
        stream["unexpected"] == 300
            && stream["unexpected_latency_ns"]["count"] == 300
            && stream["expected_latency_ns"].is_null()
    );

    // Post lists of 32 outrun two tags. After the first two messages, a match is possible only if
    // the receiver has synced with the NIC.
    let trace = world.run(
        &server,
        "--op tagged --pattern stream -C 640 --tags 2 --post-list 32 --depth 32 --rx-depth 32 \
         --verify",
    );
    trace.assert_complete(Trace::ONE_WAY, 1, 640);
    let expected = trace
        .stream("server", "rx")
        .iter()
        .filter(|row| row.int("expected") == 1)
        .count();
    assert!((3..640).contains(&expected), "{expected}");
    assert_eq!(trace.summary("server", "rx")["unexpected"], 640 - expected);
}
