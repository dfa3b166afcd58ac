//! Every transport, operation, pattern and wait mode, with payloads checked.

use crate::support::{Server, TestBed, World};

pub const OPS: [&str; 8] = [
    "send",
    "send-imm",
    "write",
    "write-imm",
    "read",
    "fetch-add",
    "cmp-swap",
    "tagged",
];

/// Whether the target learns of a message, from a CQE or by polling its memory.
fn is_seen_by_target(op: &str, pattern: &str) -> bool {
    !matches!(op, "write" | "read" | "fetch-add" | "cmp-swap")
        || (op, pattern) == ("write", "pingpong")
}

/// The exit status and part of the reason, for a case that is refused. `docs/testing.md` has this as a table.
fn refusal(
    bed: TestBed,
    transport: &str,
    op: &str,
    pattern: &str,
    mode: &str,
) -> Option<(i32, &'static str)> {
    match (bed, transport, op) {
        (_, "ud", _) if !op.starts_with("send") => Some((2, "UD carries only sends")),
        (_, "xrc", "tagged") => Some((2, "tag matching works only on RC")),
        _ if pattern == "pingpong" && !is_seen_by_target(op, pattern) => {
            Some((2, "cannot ping-pong"))
        }
        (_, _, "write") if (pattern, mode) == ("pingpong", "--wait event") => {
            Some((2, "--wait event"))
        }
        (TestBed::Emulator, ..) => None,
        (_, "xrc", _) => Some((1, "has no XRC transport")),
        (_, _, "tagged") => Some((1, "has no tag matching")),
        (TestBed::Siw, "ud", _) => Some((1, "has no UD transport")),
        (TestBed::Siw, _, "send-imm" | "write-imm") => Some((1, "has no immediate data")),
        (TestBed::Siw, _, "fetch-add" | "cmp-swap") => Some((1, "has no atomic operations")),
        _ => None,
    }
}

#[test]
fn every_combination_passes_or_is_refused_with_its_reason() {
    let world = World::new();
    run_every_combination(&world, &world.serve(""), &["--wait poll", "--wait event"]);
}

#[test]
fn every_combination_does_the_same_without_rdma_cm() {
    let world = World::new();
    if world.bed != TestBed::Siw {
        let server = Server::start(world.tcp_server(""));
        run_every_combination(&world, &server, &["--connect tcp --wait event"]);
    }
}

fn run_every_combination(world: &World, server: &Server, modes: &[&str]) {
    for transport in ["rc", "ud", "xrc"] {
        for (op, pattern) in OPS
            .into_iter()
            .flat_map(|op| ["exchange", "stream", "pingpong"].map(|pattern| (op, pattern)))
        {
            for &(mut mode) in modes {
                if (op, pattern, mode) == ("write", "pingpong", "--connect tcp --wait event") {
                    mode = "--connect tcp";
                }
                // Use far more messages than receive WRs, so that credits and buffers are reused
                // several times.
                let case = format!(
                    "--transport {transport} --op {op} --pattern {pattern} {mode} \
                     --verify -c 2 -C 30 --depth 2"
                );
                let finished = world.client(server, &case).run();
                if let Some((status, reason)) = refusal(world.bed, transport, op, pattern, mode) {
                    finished.exits(status).says(&[reason, "help: "]);
                    continue;
                }
                finished.succeeds();
                let mut streams = vec![("client", "tx"), ("server", "rx")];
                if pattern != "stream" {
                    streams.extend([("server", "tx"), ("client", "rx")]);
                }
                streams
                    .retain(|&(_, direction)| direction == "tx" || is_seen_by_target(op, pattern));
                world.trace().assert_complete(&streams, 2, 30);
            }
        }
    }
}
