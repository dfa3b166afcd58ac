//! Faults that only the emulator can cause.

use crate::everywhere::signals::{reaction, timeout};
use crate::support::{Command, Server, Trace, World, in_every_mode};

/// A size that no control or credit message has, so that faults count only data.
const RUN: &str = "-S 777 -C 1000";

#[test]
fn a_failed_completion_is_the_cause_shown_at_both_ends_and_not_its_flushes() {
    in_every_mode(World::emulated, |world, mode| {
        let mut server = world.serve("");
        let fault = "send-error=41:len=777:status=4:vendor=0x88";
        let cause =
            "sending on connection 0, message 40 failed with LOC_PROT_ERR (vendor code 0x88)";
        world
            .client(&server, &format!("{RUN} {mode} --wc-fields=vendor-err"))
            .nic("FAULT", fault)
            .run()
            .exits(1)
            .says(&[cause, "IOMMU"]);
        server.process.wait_for(cause);
        let trace = world.trace();
        assert!(
            trace.json["status"] == "failed"
                && trace.json["error"].as_str().unwrap().contains(cause)
        );
        assert_eq!(trace.seqs("client", "tx", "LOC_PROT_ERR"), [40]);
        assert_eq!(trace.stream("client", "tx")[40].int("wc_vendor_err"), 0x88);
        assert!(
            trace.seqs("client", "tx", "ok").into_iter().eq(0..40)
                && trace.seqs("server", "rx", "ok").into_iter().eq(0..40),
            "{mode}"
        );
        assert!(
            trace.stream("client", "tx")[41..]
                .iter()
                .all(|row| row.text("status") == "flushed")
        );
    });
}

#[test]
fn the_receivers_error_is_preferred_to_the_senders_echo_of_it() {
    let world = World::emulated();
    let server = Server::start(
        world
            .server("")
            .nic("FAULT", "recv-error=8:len=777:vendor=0x32"),
    );
    let cause = "receiving on connection 0, message 7 failed with LOC_LEN_ERR (vendor code 0x32)";
    world
        .client(&server, &format!("{RUN} --pattern stream"))
        .run()
        .exits(1)
        .says(&["on the server", cause]);
    let trace = world.trace();
    assert_eq!(
        (
            trace.seqs("server", "rx", "LOC_LEN_ERR"),
            trace.seqs("client", "tx", "REM_INV_REQ_ERR")
        ),
        (vec![7], vec![7])
    );
    assert_eq!(
        trace.stream("server", "rx").len(),
        8,
        "receives that were only flushed are no messages"
    );
}

#[test]
fn verify_names_the_connection_message_and_offset_for_every_operation() {
    let world = World::emulated();
    let server = world.serve("");
    for (settings, length, offset) in [
        ("--op send", 777, 600),
        ("--op send --srq", 777, 0),
        ("--op send-imm --transport ud", 777, 776),
        ("--op write --transport xrc", 777, 5),
        ("--op write-imm", 777, 6),
        ("--op read", 777, 7),
        ("--op tagged", 793, 9),
    ] {
        let fault = format!("corrupt=4:len={length}:offset={}", offset + length - 777);
        let finished = world
            .client(
                &server,
                &format!("{RUN} --pattern stream --verify {settings}"),
            )
            .nic("FAULT", fault)
            .run();
        finished.exits(1).says(&[&format!(
            "connection 0, message 3: the payload differs at offset {offset}:"
        )]);
    }
    for op in ["fetch-add", "cmp-swap"] {
        let finished = world
            .client(&server, &format!("--pattern stream --verify --op {op}"))
            .nic("FAULT", "corrupt=4:len=8")
            .run();
        finished
            .exits(1)
            .says(&["connection 0, message 3: the atomic returned 252"]);
    }
    let finished = world
        .client(&server, &format!("{RUN} --op tagged"))
        .nic("FAULT", "corrupt=4:len=793:offset=15")
        .run();
    finished
        .exits(1)
        .says(&["message 3: the tag is 0xfc instead of 0x3"]);
}

#[test]
fn a_dead_link_or_a_removed_device_at_either_end_fails_the_run_in_time() {
    for (kind, at_server) in [
        ("link-down", false),
        ("link-silent", true),
        ("remove", false),
        ("remove", true),
    ] {
        in_every_mode(World::emulated, |world, mode| {
            let fault = |command: Command, is_faulty: bool| {
                let fault = if is_faulty {
                    format!("{kind}=100:len=777")
                } else {
                    String::new()
                };
                command.nic("FAULT", fault)
            };
            let mut server = Server::start(fault(world.server(""), at_server));
            let mut client = fault(
                world.client(
                    &server,
                    &format!("{RUN} {mode} --timeout {}s", timeout().as_secs()),
                ),
                !at_server,
            )
            .spawn();
            let faulty = if at_server {
                &mut server.process
            } else {
                &mut client
            };
            faulty.wait_for("emulated-nic: fault");
            let finished = client
                .finish()
                .exits(1)
                .says(&["while moving messages", "connection 0 had"]);
            assert!(
                finished.waited < reaction(),
                "{kind} {mode}: {:?}",
                finished.waited
            );
            assert!(
                at_server || kind != "remove" || finished.stderr.contains("device was removed"),
                "{}",
                finished.stderr
            );
            assert!(world.trace().json["status"] == "failed" && !world.trace().rows.is_empty());
            server.process.wait_for("failed: while moving messages");
            assert!(!server.process.has_ended());
        });
    }
}

/// Plans that between them make every kind of set-up call.
const SET_UPS: [&str; 3] = [
    "--srq --wait event --tos 4 --ack-timeout 15",
    "--transport ud",
    "--transport xrc --op read",
];

/// Injects the fault at each set-up call in turn, one run for each. With `--loopback` one process
/// is both ends, so this covers the calls of both.
fn inject_at_each_call(kind: &str, settings: &str) {
    let world = World::emulated();
    let mut failures = 0;
    for call in 1.. {
        let run = world.cqtrace(&format!(
            "run --loopback -C 3 --timeout 20s --csv t.csv {settings}"
        ));
        let finished = run
            .nic("LEAKS", "1")
            .nic("FAULT", format!("{kind}={call}"))
            .run();
        let finished = finished.says(&["emulated-nic: no leaks"]);
        let trace = world.trace();
        assert!(
            finished.waited.as_secs() < 20,
            "call {call} was only noticed by the timeout:\n{}",
            finished.stderr
        );
        if !finished.stderr.contains(" struck ") {
            finished.succeeds();
            assert!(failures > 20, "only {failures} of {call} calls mattered");
            return;
        }
        // A failed capability probe only disables a feature, so the run may still succeed.
        if finished.status == Some(0) {
            assert_eq!(trace.json["streams"][0]["messages"], 3);
        } else {
            finished.exits(1).says(&["error: ", "help: "]);
            assert_eq!(trace.json["status"], "failed");
            failures += 1;
        }
    }
}

#[test]
fn any_set_up_call_may_fail_without_a_leak_or_a_hang() {
    for settings in SET_UPS {
        inject_at_each_call("fail-call", settings);
    }
}

#[test]
fn the_device_may_go_at_any_set_up_call() {
    inject_at_each_call("remove-at-call", "--op tagged");
}

#[test]
fn a_server_outlives_its_own_failing_calls() {
    let world = World::emulated();
    let every_seventh = (8..60)
        .map(|call| (7 * call).to_string())
        .collect::<Vec<_>>()
        .join("+");
    let server = Server::start(
        world
            .server("")
            .nic("LEAKS", "1")
            .nic("FAULT", format!("fail-call={every_seventh}")),
    );
    let outcomes: Vec<_> = (0..70)
        .map(|_| world.client(&server, "-C 3").run().status)
        .collect();
    assert!(
        outcomes.contains(&Some(1)) && outcomes.iter().all(|status| matches!(status, Some(0 | 1))),
        "{outcomes:?}"
    );
    world
        .run(&server, "-C 3")
        .assert_complete(Trace::BOTH_WAYS, 1, 3);
    server.process.signal(nix::sys::signal::Signal::SIGTERM);
    server.process.finish().succeeds().says(&["no leaks"]);
}
