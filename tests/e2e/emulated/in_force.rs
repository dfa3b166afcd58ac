//! Settings that take effect, or do not, on links and drivers that only the emulator has.

mod by_hand;

use serde_json::json;

use crate::everywhere::in_force::at_both_ends;
use crate::support::{Server, World, released_program};

/// The emulated subnet manager gives ToS 104 this SL, and 0 to a path that has no ToS.
const SL_OF_104: u8 = 3;

#[test]
fn xrc_gets_its_tos() {
    let world = World::emulated();
    let trace = world.run(&world.serve(""), "-C 5 --transport xrc --tos 104");
    assert_eq!(at_both_ends(&trace, "sl"), json!([SL_OF_104, SL_OF_104]));
    assert_eq!(at_both_ends(&trace, "tos_applied"), json!([true, true]));
}

#[test]
fn xrc_gives_its_addresses_the_lengths_that_the_kernel_requires() {
    let world = World::emulated();
    let server = Server::start(world.server("").nic("ADDRESS_LENGTHS", "1"));
    for host in ["127.0.0.1", "::1"] {
        let port = server.port;
        world
            .cqtrace(&format!("run {host} -p {port} -C 5 --transport xrc"))
            .nic("ADDRESS_LENGTHS", "1")
            .run()
            .succeeds();
    }
}

#[test]
fn a_release_that_sets_no_tos_on_xrc_is_warned_of() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    let server = Server::start(world.command(&format!("{released} serve -p 0")));
    world
        .client(&server, "-C 5 --transport xrc --tos 104 --verbose")
        .run()
        .succeeds()
        .prints(&["ToS 104 (not applied on the server)"]);
    assert!(world.trace().has_warning("tos-not-applied"));
}

#[test]
fn a_tos_that_cannot_reach_the_subnet_manager_is_a_warning_and_no_refusal() {
    let world = World::emulated();
    let server = world.serve("");
    for (host, ibacm, reason) in [
        ("::1", "0", "only with IPv4"),
        ("127.0.0.1", "1", "the path came from ibacm"),
    ] {
        let port = server.port;
        world
            .cqtrace(&format!(
                "run {host} -p {port} -C 5 --tos 104 --csv t.csv --verbose"
            ))
            .nic("IBACM", ibacm)
            .run()
            .succeeds()
            .says(&["--tos 104 was not applied", reason])
            .prints(&["ToS 104 (not applied)"]);
        let trace = world.trace();
        assert!(trace.has_warning("tos-not-applied"));
        assert_eq!(at_both_ends(&trace, "sl"), json!([0, 0]));
        assert_eq!(trace.json["client"]["tos_applied"], false);
    }
}

#[test]
fn ucmatose_reports_a_tos_that_was_not_applied() {
    let world = World::emulated();
    let server = world.cqtrace("ucmatose -b ::1 -C 5").spawn();
    world
        .cqtrace("ucmatose -s ::1 -C 5 -t 104 -a 16 --csv t.csv")
        .run()
        .succeeds();
    server.finish().succeeds();
    let trace = world.trace();
    assert!(trace.has_warning("tos-not-applied"));
    assert_eq!(trace.json["client"]["ack_timeout"], 16);
}

#[test]
fn an_ack_timeout_that_the_driver_ignores_is_a_warning_and_no_refusal() {
    let world = World::emulated();
    world
        .cqtrace("run --loopback -C 5 --ack-timeout 16 --csv t.csv --verbose")
        .profile("irdma")
        .run()
        .succeeds()
        .says(&["--ack-timeout 16 was not applied: emulated_irdma reports none"])
        .prints(&["ACK timeout 16 (not applied)"]);
    let trace = world.trace();
    assert_eq!(at_both_ends(&trace, "ack_timeout"), json!([null, null]));
    assert_eq!(
        at_both_ends(&trace, "ack_timeout_applied"),
        json!([false, false])
    );
}

#[test]
fn a_timeout_that_comes_before_the_last_retry_says_so() {
    let world = World::emulated();
    let server = world.serve("");
    world
        .client(&server, "-S 777 --ack-timeout 19 --timeout 2s --wait event")
        .nic("FAULT", "link-silent=100:len=777")
        .run()
        .exits(1)
        .says(&["8 tries take 17.2 s", "the port went down"]);
}

#[test]
fn the_mtu_is_the_paths_where_that_is_below_the_ports() {
    let world = World::emulated();
    let run = |flags: &str| {
        world
            .cqtrace(&format!("run --loopback -C 5 --csv t.csv {flags}"))
            .nic("PATH_MTU", "1024")
            .run()
            .succeeds()
            .prints(&["MTU 1024"]);
        world.trace()
    };
    let trace = run("-S 2k");
    assert_eq!(at_both_ends(&trace, "mtu"), json!([1024, 1024]));
    assert_eq!(at_both_ends(&trace, "port_mtu"), json!([4096, 4096]));
    for (size, is_too_large) in [(1024, false), (1025, true)] {
        let trace = run(&format!("--transport ud -S {size}"));
        assert_eq!(trace.has_warning("datagrams-exceed-path-mtu"), is_too_large);
    }
}
