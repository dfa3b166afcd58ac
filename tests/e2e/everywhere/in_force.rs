//! The ToS, the ACK timeout and the MTU are reported as they took effect.

use serde_json::{Value, json};

use crate::support::{TestBed, Trace, World};

/// A key's value at the client and at the server.
pub fn at_both_ends(trace: &Trace, key: &str) -> Value {
    json!([trace.json["client"][key], trace.json["server"][key]])
}

#[test]
fn the_tos_and_the_ack_timeout_are_read_back_from_the_connection() {
    let world = World::new();
    let server = world.serve("");
    if world.bed == TestBed::Siw {
        world
            .client(&server, "-C 5 --tos 104 --verbose")
            .run()
            .succeeds()
            .says(&["--tos 104 was not applied: this iWARP driver ignores it"])
            .prints(&["ToS 104 (not applied)"]);
        let trace = world.trace();
        assert_eq!(at_both_ends(&trace, "tos_applied"), json!([false, false]));
        assert_eq!(at_both_ends(&trace, "ack_timeout"), json!([null, null]));
        return;
    }
    let trace = world.run(&server, "-C 5");
    // The kernel's default on RoCE is its packet lifetime of 16, plus 1, or 2 with the NIC's own delay.
    let defaults = if world.bed == TestBed::Rxe {
        17..=18
    } else {
        14..=14
    };
    for side in ["client", "server"] {
        let end = &trace.json[side];
        assert!(
            defaults.contains(&end["ack_timeout"].as_u64().unwrap()),
            "{end}"
        );
        assert!(end["tos_applied"].is_null() && end["ack_timeout_applied"].is_null());
    }

    let finished = world
        .client(&server, "-C 5 --tos 104 --ack-timeout 16 --verbose")
        .run()
        .succeeds()
        .prints(&["ToS 104, ACK timeout 16"]);
    assert!(!(finished.stdout + &finished.stderr).contains("not applied"));
    let trace = world.trace();
    assert_eq!(at_both_ends(&trace, "ack_timeout"), json!([16, 16]));
    assert_eq!(at_both_ends(&trace, "mtu"), json!([4096, 4096]));
    assert_eq!(trace.json["client"]["tos_applied"], true);
    if world.bed == TestBed::Rxe {
        assert_eq!(at_both_ends(&trace, "tos"), json!([104, 104]));
        let trace = world.run(&server, "-C 5 --tos 104 --transport ud");
        assert_eq!(at_both_ends(&trace, "tos"), json!([104, 104]));
    }
}
