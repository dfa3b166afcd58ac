//! Memory follows the need, and a full disk costs neither end's records.

use super::libmlx5::{SCRIPT, has_stand_in, two_processes};
use crate::support::{Server, Trace, World, eventually, is_available, is_under_valgrind};

#[test]
fn slow_senders_take_little_of_the_servers_memory() {
    let world = World::emulated();
    let server = world.serve("");
    let idle = server.process.settled_usage();
    // A minute's records fit in memory, and a day's are spooled.
    let start = |duration| {
        world.cqtrace(&format!(
            "run 127.0.0.1 -p {} --duration {duration} --rate 100 --wait event",
            server.port
        ))
    };
    let _clients: Vec<_> = ["1m", "1day"]
        .repeat(6)
        .into_iter()
        .map(|duration| start(duration).spawn())
        .collect();
    eventually("all to run", || {
        (server
            .process
            .threads()
            .iter()
            .filter(|&name| name == "poll")
            .count()
            == 12)
            .then_some(())
    });
    let each_kib = (server.process.usage().resident_kib - idle.resident_kib) / 12;
    println!("each client takes {each_kib} KiB");
    // A thousand must fit in 4 GiB.
    assert!(
        each_kib < (4 << 20) / 1000 || is_under_valgrind(),
        "{each_kib} KiB"
    );
}

/// Runs until a spool disk of this size stops it, and checks that all of both ends' records were kept.
fn fill_the_clients_disk(size: &str, reason: &str) {
    let world = World::emulated();
    let on_small_disk = |command: &str| {
        let script =
            format!("mkdir -p small && mount -t tmpfs -o size={size} none small && exec {command}");
        // The stand-in admits only its own user, so the user's id stays as it is.
        world
            .command("unshare --map-current-user --keep-caps --mount sh -c")
            .arg(script)
    };
    if !has_stand_in()
        || !is_available(
            "user namespaces",
            on_small_disk("true").run().status == Some(0),
        )
    {
        return;
    }
    let server = Server::start(two_processes::server(&world, "", ""));
    // Many small messages fit between two processes, so the run is fast even if they share a core.
    let flags = "--pattern stream --duration 1h -S 8 --rx-depth 4096 --poll-batch 1 --timestamps host --spool-dir small --json t.json";
    on_small_disk(&format!(
        "env -u LD_PRELOAD \"$STAND_IN\" $CQTRACE run {} -p {} {flags}",
        two_processes::CONNECT,
        server.port
    ))
    .env("STAND_IN", SCRIPT)
    .run()
    .exits(1)
    .says(&[reason]);
    let trace = Trace {
        rows: Vec::new(),
        json: world.json_file("t.json"),
    };
    assert!(!trace.has_warning("no-peer-records"));
    let [sent, received] = [("client", "tx"), ("server", "rx")]
        .map(|(side, to)| trace.summary(side, to)["messages"].as_u64().unwrap());
    assert!(
        sent > 2_000_000 && sent.abs_diff(received) <= 4096,
        "{sent} {received}"
    );
}

#[test]
fn the_servers_records_go_into_memory_when_the_clients_own_have_filled_its_disk() {
    fill_the_clients_disk("70m", "No space left");
}

#[test]
fn a_run_stops_while_the_disk_has_room_for_what_memory_cannot_take() {
    fill_the_clients_disk("500m", "stopped early, to keep both ends' records");
}
