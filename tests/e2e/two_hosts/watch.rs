//! `cqtrace watch` across a cable that is cut.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::{Netem, RemoteServer};
use crate::support::{World, eventually};

#[test]
#[ignore = "needs two lab hosts"]
fn a_watch_keeps_a_stall_and_outlives_a_cut_cable() {
    let world = World::new();
    let server = RemoteServer::serve(7570, "");
    let flags = "--rate 20 --timeout 4s --keep kept --interval 500ms --intervals i.jsonl";
    let mut watch = (world.cqtrace(&format!("watch 192.0.2.1 -p {} {flags}", server.port))).spawn();
    let wait_for_traffic = || {
        let before = world.json_lines("i.jsonl").len();
        eventually("messages", || {
            let lines = world.json_lines("i.jsonl");
            (lines[before..].iter().any(|line| line["peer_up"] == true)).then_some(())
        })
    };
    wait_for_traffic();
    watch.pause(Duration::from_secs(1));
    eventually("the stall", || {
        world.kept_traces("kept").into_iter().find(|(_, summary)| {
            let worst = &summary["incidents"][0];
            (worst["cause"] == "host-stall" && worst["side"] == "client")
                && worst["worst_ns"].as_i64() > Some(900_000_000)
                && summary["streams"][2]["rows"].as_u64() > Some(0)
        })
    });

    let cut = Netem::add(&world, "loss 100%");
    watch.wait_for("The trace up to the outage is kept/");
    drop(cut);
    watch.wait_for("Connected to lab1, after ");
    wait_for_traffic();
    watch.signal(Signal::SIGTERM);
    watch.finish().succeeds();
}
