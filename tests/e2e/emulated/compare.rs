//! `cqtrace compare`, on real results whose figures are then set to known ones.

use serde_json::Value;

use crate::support::{World, number};

const FLAGS: &str = "--loopback --pattern stream -C 10 --wait event";

fn edit(world: &World, name: &str, change: impl FnOnce(&mut Value)) {
    let mut run = world.json_file(name);
    change(&mut run);
    std::fs::write(world.path(name), run.to_string()).unwrap();
}

fn set_one_way_p99(world: &World, name: &str, nanos: i64) {
    edit(world, name, |run| {
        run["streams"][1]["latency_ns"]["p99"] = nanos.into();
        run["streams"][1]["clock_bound_ns"] = 0.into();
    });
}

#[test]
fn two_runs_show_their_changes_and_how_their_plans_differ() {
    let world = World::emulated();
    world
        .cqtrace(&format!("run {FLAGS} -S 100 --json old.json --csv old.csv"))
        .run()
        .succeeds();
    world
        .cqtrace(&format!("run {FLAGS} -S 200 --json new.json"))
        .run()
        .succeeds();
    set_one_way_p99(&world, "old.json", 2000);
    set_one_way_p99(&world, "new.json", 2500);
    let compare = |flags: &str| {
        world
            .cqtrace(&format!("compare old.json new.json {flags}"))
            .run()
    };
    compare("").succeeds().prints(&[
        "server.rx.latency.p99 2.00 us 2.50 us +25.0% no repeats",
        "size: 100 → 200",
    ]);
    compare("--require rx.p99<=+25% --require rx.p99<3us").succeeds();
    compare("--require rx.p99<+20%")
        .exits(3)
        .says(&["server.rx.latency.p99 changed by +25.0%"]);
    compare("--require rx.p99<2.4us").exits(3);
    compare("--require rtt.p99<+20%")
        .exits(1)
        .says(&["was not measured"]);
    compare("--require p99<120%")
        .exits(2)
        .says(&["with its sign"]);
    compare("--csv old.json").exits(2);

    edit(&world, "new.json", |run| {
        run["streams"][1]["clock_bound_ns"] = 600.into()
    });
    compare("--require rx.p99<+30%")
        .exits(3)
        .prints(&["+25.0% ±600 ns within clock bound"]);

    // The new run's true window is from 900 to 1,100 us, so its true rate is from 13.6% to 38.9% higher.
    for (name, rate, bound) in [("old.json", 8000, 0), ("new.json", 10_000, 100_000)] {
        edit(&world, name, |run| {
            let received = &mut run["streams"][1];
            (received["messages_per_second"], received["clock_bound_ns"]) =
                (rate.into(), bound.into());
            received["window_ns"] = 1_000_000.into();
        });
    }
    compare("--require rx.messages_per_second>+13% --require rx.messages_per_second<+39%")
        .succeeds();
    compare("--require rx.messages_per_second>+14%")
        .exits(3)
        .says(&["+25.0%, give or take 100 us of clock error"]);
    compare("--require rx.messages_per_second<+38%").exits(3);

    world
        .cqtrace("compare old.csv old.csv.json --csv same.csv")
        .run()
        .succeeds();
    let rows = world.sheet("same.csv");
    assert!(
        rows.len() > 40 && rows.iter().all(|row| row["verdict"] == "same"),
        "{rows:?}"
    );
}

#[test]
fn latencies_from_different_timestamp_sources_are_refused() {
    let world = World::emulated();
    for source in ["nic", "host"] {
        world
            .cqtrace(&format!(
                "run {FLAGS} --timestamps {source} --json {source}.json"
            ))
            .run()
            .succeeds();
    }
    let compare = |flags: &str| {
        world
            .cqtrace(&format!("compare nic.json host.json {flags}"))
            .run()
    };
    let refused = compare("--all")
        .exits(1)
        .says(&["the old timestamps are nic, and the new are host"]);
    assert!(
        !refused
            .prints(&["client.tx.messages_per_second"])
            .stdout
            .contains(".p50")
    );
    compare("--require p99<+1000000%").exits(1);
    compare("--require messages==0%").succeeds();
}

#[test]
fn sweeps_are_matched_point_by_point_and_held_against_their_spread() {
    let world = World::emulated();
    world
        .cqtrace(&format!("sweep {FLAGS} -S 64,128,256 --repeat 3 --out old"))
        .run()
        .succeeds();
    world
        .cqtrace(&format!("sweep {FLAGS} -S 128,64 --repeat 3 --out new"))
        .run()
        .succeeds();
    let figures = [
        ("old", 0, [100, 110, 90]),
        ("old", 1, [100, 300, 200]),
        ("new", 0, [250, 150, 350]),
        ("new", 1, [200, 210, 190]),
    ];
    for (folder, point, repeats) in figures {
        for (repeat, nanos) in repeats.into_iter().enumerate() {
            set_one_way_p99(
                &world,
                &format!("{folder}/runs/000{point}-{repeat}.json"),
                nanos,
            );
        }
    }
    world
        .cqtrace("compare old new --csv c.csv")
        .run()
        .succeeds()
        .prints(&["size 256 B: only in the old"]);
    let rows = world.sheet("c.csv");
    let rows = rows
        .iter()
        .filter(|row| row["statistic"] == "server.rx.latency.p99");
    let found: Vec<_> = rows
        .map(|row| {
            (
                &*row["point"],
                number(row, "change_percent"),
                &*row["verdict"],
            )
        })
        .collect();
    assert_eq!(
        found,
        [
            ("size 128 B", 25.0, "within spread"),
            ("size 64 B", 100.0, "beyond spread")
        ]
    );

    world
        .cqtrace("compare old new --require rx.p99<+50%")
        .run()
        .exits(3)
        .says(&["at size 64 B"]);
    world
        .cqtrace("compare new old --require rx.p99<+50%")
        .run()
        .exits(1)
        .says(&["size 256 B: only in the new"]);
    std::fs::remove_file(world.path("new/runs/0000-1.json")).unwrap();
    world
        .cqtrace("compare old new --require rx.p99<+500%")
        .run()
        .exits(1)
        .says(&["1 of 3 new runs, pending"]);
}
