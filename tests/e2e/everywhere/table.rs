//! Every transport, operation, pattern and wait mode, with payloads checked.

use crate::support::{TestBed, World};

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

fn is_one_sided(op: &str) -> bool {
    matches!(op, "write" | "read" | "fetch-add" | "cmp-swap")
}

/// The exit status and part of the reason, for a case that is refused. `docs/testing.md` has this as a table.
fn refusal(bed: TestBed, transport: &str, op: &str, pattern: &str) -> Option<(i32, &'static str)> {
    match (bed, transport, op) {
        (_, "ud", _) if !op.starts_with("send") => Some((2, "UD carries only sends")),
        (_, "xrc", "tagged") => Some((2, "tag matching works only on RC")),
        _ if pattern == "pingpong" && is_one_sided(op) => Some((2, "cannot ping-pong")),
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
    let server = world.serve("");
    for transport in ["rc", "ud", "xrc"] {
        for (op, pattern) in OPS
            .into_iter()
            .flat_map(|op| ["exchange", "stream", "pingpong"].map(|pattern| (op, pattern)))
        {
            for wait in ["poll", "event"] {
                // Use far more messages than receive WRs, so that credits and buffers are reused
                // several times.
                let case = format!(
                    "--transport {transport} --op {op} --pattern {pattern} --wait {wait} \
                     --verify -c 2 -C 30 --depth 2"
                );
                let finished = world.client(&server, &case).run();
                if let Some((status, reason)) = refusal(world.bed, transport, op, pattern) {
                    finished.exits(status).says(&[reason, "help: "]);
                    continue;
                }
                finished.succeeds();
                let mut streams = vec![("client", "tx"), ("server", "rx")];
                if pattern != "stream" {
                    streams.extend([("server", "tx"), ("client", "rx")]);
                }
                streams.retain(|&(_, direction)| direction == "tx" || !is_one_sided(op));
                world.trace().assert_complete(&streams, 2, 30);
            }
        }
    }
}
