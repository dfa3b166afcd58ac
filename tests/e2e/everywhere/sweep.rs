//! A sweep that is killed and resumed.

use std::fs::read;

use nix::sys::signal::Signal;

use crate::support::{World, number};

#[test]
fn a_sweep_that_is_killed_halfway_ends_with_each_point_once() {
    let world = World::new();
    let server = world.serve("");
    // The rate makes each point take some time, so that the kill arrives while the sweep is
    // running.
    let flags = "-S 64..2k -c 1,2 --pattern stream,pingpong -C 10 --rate 200 --wait event --out s";
    let sweep = || {
        world.cqtrace(&format!(
            "sweep {} -p {} {flags}",
            world.bed.ipv4(),
            server.port
        ))
    };
    let run_file = |point: usize| world.path(format!("s/runs/{point:04}-0.json"));

    let mut first = sweep().spawn();
    first.wait_for("[12/24");
    first.signal(Signal::SIGKILL);
    first.finish();
    let kept: Vec<Vec<u8>> = (0..24)
        .map_while(|point| read(run_file(point)).ok())
        .collect();
    assert!(kept.len() >= 12);

    let second = sweep()
        .run()
        .succeeds()
        .says(&[&format!("{} of 24 runs are already in s", kept.len())]);
    assert_eq!(second.stderr.matches("/24, ").count(), 24 - kept.len());
    for (point, before) in kept.iter().enumerate() {
        assert!(
            read(run_file(point)).unwrap() == *before,
            "point {point} was run again"
        );
    }
    assert_eq!(
        std::fs::read_dir(world.path("s/runs"))
            .unwrap()
            .flatten()
            .filter(|file| file.path().extension().unwrap() == "json")
            .count(),
        24
    );

    let mut rows = world.sheet("s/summary.csv").into_iter();
    for connections in [1.0, 2.0] {
        for size in [64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0] {
            for pattern in ["stream", "pingpong"] {
                let row = rows.next().unwrap();
                assert_eq!((&*row["status"], &*row["pattern"]), ("complete", pattern));
                assert_eq!(
                    (number(&row, "connections"), number(&row, "size")),
                    (connections, size)
                );
                assert_eq!(number(&row, "server_rx_bytes"), 10.0 * connections * size);
            }
        }
    }
    assert!(rows.next().is_none());
}
