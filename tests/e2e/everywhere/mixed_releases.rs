//! Release 0.1.0's client against this server, and the reverse.

use super::main_job::assert_rows_agree;
use crate::support::{CQTRACE, Server, TestBed, Trace, World, released_program};

#[test]
fn either_releases_client_runs_against_the_others_server() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::new();
    let mut cases = vec![
        ("-c 4 -S 256 --verify", Trace::BOTH_WAYS, 4),
        ("--pattern pingpong --wait event", Trace::BOTH_WAYS, 1),
        (
            "--pattern stream --op read --verify",
            &[("client", "tx")],
            1,
        ),
    ];
    if world.bed != TestBed::Siw {
        cases.push((
            "--transport ud --rx-depth 4 --wait event",
            Trace::BOTH_WAYS,
            1,
        ));
    }
    if world.bed == TestBed::Emulator {
        cases.push((
            "--transport xrc --pattern stream --wc-fields --signal-every 4",
            Trace::ONE_WAY,
            1,
        ));
        cases.push(("--op tagged --verify", Trace::BOTH_WAYS, 1));
    }
    for (client, server, versions) in [
        (CQTRACE, &*released, [env!("CARGO_PKG_VERSION"), "0.1.0"]),
        (&released, CQTRACE, ["0.1.0", env!("CARGO_PKG_VERSION")]),
    ] {
        let server = Server::start(world.command(&format!("{server} serve -p 0")));
        let run = |flags: &str| {
            world
                .command(&format!(
                    "{client} run {} -p {} --csv t.csv {flags}",
                    world.bed.ipv4(),
                    server.port
                ))
                .run()
                .succeeds();
            world.trace()
        };
        for &(flags, streams, connections) in &cases {
            let trace = run(&format!("-C 100 {flags}"));
            trace.assert_complete(streams, connections, 100);
            assert_rows_agree(&trace);
            assert_eq!(
                ["client", "server"].map(|side| &trace.json[side]["versions"]["cqtrace"]),
                versions
            );
        }
        run("--duration 200ms --rate 100 --wait event").assert_complete(Trace::BOTH_WAYS, 1, 20);
    }
}
