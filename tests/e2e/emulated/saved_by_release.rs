//! What release 0.1.0 saved opens whole.

use std::fs;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Server, World, released_program};

/// Every key of `old` is in `new`, with the same value.
#[track_caller]
fn assert_includes(new: &Value, old: &Value, place: &str) {
    match old {
        Value::Object(keys) => keys
            .iter()
            .for_each(|(key, old)| assert_includes(&new[key], old, &format!("{place}.{key}"))),
        Value::Array(items) => {
            assert_eq!(new.as_array().map(Vec::len), Some(items.len()), "{place}");
            items
                .iter()
                .enumerate()
                .for_each(|(at, old)| assert_includes(&new[at], old, &format!("{place}[{at}]")));
        }
        _ => assert_eq!(new, old, "{place}"),
    }
}

#[test]
fn its_traces_give_the_same_rows_and_figures() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    for flags in [
        "-c 3 --wc-fields",
        "--pattern pingpong",
        "--op tagged --sample 7",
        "--transport ud --timestamps off",
    ] {
        world
            .command(&format!(
                "{released} run --loopback -C 100 --wait event --csv old.csv {flags}"
            ))
            .run()
            .succeeds();
        world
            .cqtrace("report old.csv --csv new.csv")
            .run()
            .succeeds();
        world
            .cqtrace("report old.csv.json --json alone.json")
            .run()
            .succeeds();
        assert_eq!(
            fs::read(world.path("new.csv")).unwrap(),
            fs::read(world.path("old.csv")).unwrap()
        );
        for new in ["new.csv.json", "alone.json"] {
            assert_includes(
                &world.json_file(new),
                &world.json_file("old.csv.json"),
                flags,
            );
        }
    }
}

#[test]
fn its_overstated_throughput_is_corrected_and_its_unsent_messages_are_heeded() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    let mut server = Server::start(world.command(&format!("{released} serve -p 0")));
    let flags = "--pattern stream --duration 1s --rate 1k --rx-depth 16 --wait event --timeout 60s --csv t.csv";
    let client = world
        .command(&format!(
            "{released} run 127.0.0.1 -p {} {flags}",
            server.port
        ))
        .spawn();
    server.process.wait_until_polling();
    std::thread::sleep(Duration::from_millis(200));
    server.process.pause(Duration::from_millis(2500));
    client.finish().succeeds();
    let messages = world.trace().stream("client", "tx").len() as f64;
    for file in ["t.csv", "t.csv.json"] {
        world
            .cqtrace(&format!(
                "report {file} --json new.json --require client.tx.messages_per_second>950"
            ))
            .run()
            .exits(3);
        assert_eq!(
            world.json_file("new.json")["streams"][0]["messages_per_second"],
            messages
        );
        let sent = &world.json_file("new.json")["streams"][0];
        assert_eq!(sent["rate"]["achieved"], messages);
        assert_eq!(
            sent["stall"]["duration_ns"].as_i64() > Some(400_000_000),
            file == "t.csv",
            "{sent}"
        );
        world
            .cqtrace(&format!("report {file} --require client.tx.p99<1s"))
            .run()
            .exits(1)
            .says(&["never sent"]);
    }

    // Its trace has no evidence, so the server's stall is named only if the rows alone show it.
    world
        .cqtrace("report t.csv --json new.json")
        .run()
        .succeeds();
    let worst = &world.json_file("new.json")["incidents"][0];
    assert!(worst["worst_ns"].as_i64() > Some(2_000_000_000), "{worst}");
    assert!(
        worst["cause"] == "unknown" || worst["cause"] == "host-stall" && worst["side"] == "server",
        "{worst}"
    );
}

/// The folder's CSV as this release reports it has every column that the saved one has, in its place and with its values.
#[track_caller]
fn assert_folder_opens_whole(world: &World, rows: usize) {
    world
        .cqtrace("report d --csv new.csv --html new.html")
        .run()
        .succeeds();
    let [old, new] =
        ["d/summary.csv", "new.csv"].map(|name| fs::read_to_string(world.path(name)).unwrap());
    assert_eq!([old.lines().count(), new.lines().count()], [1 + rows; 2]);
    assert!(
        new.lines()
            .zip(old.lines())
            .all(|(new, old)| new.starts_with(old)),
        "{old}\n{new}"
    );
    world
        .cqtrace("compare d d --require client.tx.p50<=+0%")
        .run()
        .succeeds();
}

#[test]
fn its_sweep_opens_and_can_be_finished() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    let sweep = "sweep --loopback -S 64,128 -C 50 --repeat 2 --wait event --traces --out d";
    world
        .command(&format!("{released} {sweep}"))
        .run()
        .succeeds();
    assert_folder_opens_whole(&world, 4);
    fs::remove_file(world.path("d/runs/0001-1.json")).unwrap();
    world
        .cqtrace(sweep)
        .run()
        .succeeds()
        .says(&["cqtrace 0.1.0 began this sweep", "3 of 4 runs are already"]);
    assert!(
        world
            .sheet("d/summary.csv")
            .iter()
            .all(|row| row["status"] == "complete")
    );
}

#[test]
fn its_mesh_opens() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    let rank = |rank| {
        world
            .command(&format!(
                "{released} mesh --rank {rank} --ranks 3 -C 9 --wait event --out d"
            ))
            .spawn()
    };
    for rank in [0, 1, 2].map(rank) {
        rank.finish().succeeds();
    }
    assert_folder_opens_whole(&world, 6);
}
