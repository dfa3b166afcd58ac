//! `cqtrace ucmatose` and `cqtrace udaddy`, against the originals from rdma-core and against each
//! other.

use nix::sys::signal::Signal;

use crate::support::{Finished, Process, TestBed, World, has_tool, seconds};

const CLIENT: &[(&str, &str)] = &[("client", "tx"), ("client", "rx")];
const SERVER: &[(&str, &str)] = &[("server", "tx"), ("server", "rx")];

/// A new `World`, or `None` if the original tool is not installed.
fn world_with(tool: &str) -> Option<World> {
    has_tool(tool).then(World::new)
}

/// Starts a server that sends data. That is the original, except on Soft-iWARP, where the
/// original's first message can overtake its accept.
fn data_server(world: &World, flags: &str) -> Process {
    let program = if world.bed == TestBed::Siw {
        "cqtrace ucmatose"
    } else {
        "ucmatose"
    };
    world.command(&format!("{program} {flags}")).spawn()
}

/// The tools that this bed can run.
fn tools() -> &'static [&'static str] {
    if TestBed::current() == TestBed::Siw {
        &["ucmatose"]
    } else {
        &["ucmatose", "udaddy"]
    }
}

/// Starts cqtrace as the server and waits for "starting server", which it prints only once it
/// listens. The original clients do not wait for a server.
fn our_server(world: &World, tool: &str, flags: &str) -> Process {
    let mut server = world
        .cqtrace(&format!("{tool} {flags} --csv t.csv"))
        .spawn();
    server.wait_for("starting server");
    server
}

fn their_client(world: &World, tool: &str, flags: &str) -> Process {
    world
        .command(&format!("{tool} -s {} {flags}", world.bed.ipv4()))
        .spawn()
}

fn our_client(world: &World, tool: &str, flags: &str) -> Finished {
    world
        .cqtrace(&format!(
            "{tool} -s {} {flags} --csv t.csv",
            world.bed.ipv4()
        ))
        .run()
}

#[track_caller]
fn assert_fails(finished: Finished, parts: &[&str]) {
    let stdout = finished.exits(1).says(parts).stdout;
    assert!(stdout.ends_with("test complete\nreturn status 1\n"));
}

#[test]
fn either_end_can_be_swapped_and_prints_what_the_original_does() {
    for &tool in tools() {
        let Some(world) = world_with(tool) else {
            return;
        };
        let extra = if tool == "ucmatose" {
            "-m -p 7500 -t 0x20"
        } else {
            "-t 32"
        };
        let ipv4 = world.bed.ipv4();
        let ipv6 = world.bed.ipv6();
        for (address, flags, connections, count) in [
            (ipv4, "-c 3 -C 20 -S 300".to_owned(), 3, 20),
            (ipv6, format!("-c 2 -f ipv6 {extra}"), 2, 10),
            (ipv4, "-c 2 -S 0".to_owned(), 2, 0),
        ] {
            let server = our_server(&world, tool, &flags);
            let their_client = world
                .command(&format!("{tool} -s {address} {flags}"))
                .run()
                .succeeds();
            let our_server = server.finish().succeeds();
            world.trace().assert_complete(SERVER, connections, count);
            if world.bed == TestBed::Siw && count > 0 {
                continue;
            }

            let server = world
                .command(&format!("{tool} -b {address} {flags}"))
                .spawn();
            let our_client = world
                .cqtrace(&format!("{tool} -s {address} {flags} --csv t.csv"))
                .run()
                .succeeds();
            let their_server = server.finish().succeeds();
            let trace = world.trace();
            trace.assert_complete(CLIENT, connections, count);
            // A completion can appear to precede its post only by the error of the NIC's clock fit.
            let bound = trace.json["client"]["nic_clock"]["bound_ns"]
                .as_i64()
                .unwrap_or(0);
            assert!(
                trace
                    .stream("client", "tx")
                    .iter()
                    .all(|row| row.int("latency_ns") > -bound)
            );
            assert!(
                trace
                    .stream("client", "rx")
                    .iter()
                    .all(|row| row.get("latency_ns").is_none())
            );
            assert!(trace.json["server"].is_null());

            assert_eq!(
                (our_client.stdout, our_server.stdout),
                (their_client.stdout, their_server.stdout)
            );
        }
    }
}

#[test]
fn sizes_that_differ_fail_where_the_originals_pass() {
    for &tool in tools() {
        let Some(world) = world_with(tool) else {
            return;
        };
        let is_rc = tool == "ucmatose";
        // Only the end that receives first can detect the mismatch, so cqtrace plays that end.
        for (theirs, reason) in [
            (60, "has 60 bytes, not 100"),
            (200, "has 200 bytes, not 100"),
        ] {
            let too_long = if world.bed == TestBed::Rxe {
                "longer than its buffer"
            } else {
                "failed with LOC_LEN_ERR"
            };
            let reason = if is_rc && theirs > 100 {
                too_long
            } else {
                reason
            };
            if is_rc {
                let _server = data_server(&world, &format!("-S {theirs}"));
                assert_fails(our_client(&world, tool, ""), &[reason]);
            } else {
                let server = our_server(&world, tool, "");
                let _client = their_client(&world, tool, &format!("-S {theirs}"));
                assert_fails(server.finish(), &[reason]);
            }
            let trace = world.trace();
            assert_eq!(trace.json["status"], "failed");
            assert!(
                trace.rows.iter().all(|row| row.text("status") != "ok"),
                "{:?}",
                trace.rows
            );
        }
    }
}

#[test]
fn a_server_whose_messages_are_too_long_for_the_client_fails() {
    let Some(world) = world_with("ucmatose") else {
        return;
    };
    let server = our_server(&world, "ucmatose", "-S 200");
    let _client = their_client(&world, "ucmatose", "-S 100");
    // iWARP has no acknowledgement to carry the reason back.
    assert_fails(
        server.finish(),
        if world.bed == TestBed::Siw {
            &["error: while"]
        } else {
            &["the send on connection 0", "REM_"]
        },
    );
}

#[test]
fn too_few_messages_end_at_the_deadline_where_the_originals_spin() {
    for &tool in tools() {
        let Some(world) = world_with(tool) else {
            return;
        };
        let flags = format!("-C 20 --timeout {}", seconds(2));
        let timed_out = format!("nothing happened for {}", seconds(2));
        let reasons = [
            &timed_out,
            "had received 10 of 20 messages",
            "the same -c, -C and -S",
        ];
        let side = if tool == "ucmatose" {
            // The server is cqtrace, which says when it listens. It must do so before the client's
            // short timeout starts.
            let mut server = world.cqtrace("ucmatose -C 10 --timeout 1h").spawn();
            server.wait_for("starting server");
            assert_fails(our_client(&world, tool, &flags), &reasons);
            "client"
        } else {
            let server = our_server(&world, tool, &flags);
            let _client = their_client(&world, tool, "-C 10");
            assert_fails(server.finish(), &reasons);
            "server"
        };
        assert_eq!(
            world.trace().seqs(side, "rx", "ok"),
            (0..10).collect::<Vec<_>>()
        );
    }
}

#[test]
fn too_many_messages_are_noticed() {
    let Some(world) = world_with("ucmatose") else {
        return;
    };
    let _server = data_server(&world, "-C 11");
    assert_fails(
        our_client(&world, "ucmatose", "-C 10"),
        &["received more than the 10 messages expected", "the same -C"],
    );
}

#[test]
fn connection_counts_that_differ_are_named() {
    let Some(world) = world_with("ucmatose") else {
        return;
    };
    let server = our_server(
        &world,
        "ucmatose",
        &format!("-c 3 --timeout {}", seconds(2)),
    );
    let client = their_client(&world, "ucmatose", "-c 2");
    assert_fails(server.finish(), &["only 2 of 3 connections were made"]);
    drop(client);

    let server = our_server(&world, "ucmatose", "-c 2 -p 7501");
    let _client = their_client(&world, "ucmatose", "-c 3 -p 7501");
    assert_fails(server.finish(), &["more connections than -c 2"]);
}

#[test]
fn an_interrupted_end_exports_what_it_measured() {
    let world = World::new();
    let (end, side, sent) = if world.bed == TestBed::Siw {
        (our_server(&world, "ucmatose", ""), "server", 0)
    } else {
        // The server's timeout shows that the client has sent its messages. On UD the client is not
        // told of it, and keeps waiting.
        let server = world
            .cqtrace(&format!("udaddy -C 20 --timeout {}", seconds(2)))
            .spawn();
        let client = world
            .cqtrace(&format!(
                "udaddy -s {} -C 10 --timeout 1h --csv t.csv",
                world.bed.ipv4()
            ))
            .spawn();
        assert_fails(server.finish(), &["had received 10 of 20 messages"]);
        (client, "client", 10)
    };
    end.signal(Signal::SIGINT);
    end.finish()
        .exits(130)
        .says(&["interrupted"])
        .prints(&["return status 130"]);
    let trace = world.trace();
    assert_eq!(
        (
            trace.json["status"].as_str(),
            trace.seqs(side, "tx", "ok").len()
        ),
        (Some("interrupted"), sent)
    );
}

#[test]
fn both_ends_say_so_when_one_speaks_cqtraces_own_protocol() {
    let world = World::new();
    let serve = world.serve("");
    assert_fails(
        our_client(&world, "ucmatose", &format!("-p {}", serve.port)),
        &["is `cqtrace serve`, not ucmatose"],
    );

    let server = our_server(&world, "ucmatose", "");
    world
        .cqtrace(&format!("run {} -p 7471", world.bed.ipv4()))
        .run()
        .exits(1)
        .says(&["has `cqtrace ucmatose`"]);
    assert_fails(server.finish(), &["the client is `cqtrace run`"]);
}

#[test]
fn a_client_waits_for_its_server_until_the_deadline() {
    let world = World::new();
    for &tool in tools() {
        assert_fails(
            our_client(&world, tool, "--timeout 1s"),
            &["nobody is listening"],
        );
    }
    if world.bed == TestBed::Siw {
        assert_fails(our_client(&world, "udaddy", ""), &["has no UD transport"]);
    }
}
