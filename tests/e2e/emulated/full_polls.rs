//! At full speed a poll returns many messages, whose rows are made and summarised together.

use super::libmlx5::{has_stand_in, two_processes};
use crate::everywhere::main_job::{assert_json_follows_from_csv, assert_rows_agree};
use crate::support::{Server, Trace, World};

#[test]
fn rows_made_together_give_the_figures_that_they_give_one_by_one() {
    if !has_stand_in() {
        return;
    }
    let world = World::emulated();
    let server = Server::start(two_processes::server(&world, "", ""));
    for timestamps in ["nic", "host"] {
        let flags = format!(
            "-c 3 -C 3000 -S 64 --post-list 5 --timestamps {timestamps} --csv t.csv --html run.html"
        );
        two_processes::client(&world, &server, "", &flags)
            .run()
            .succeeds();
        let trace = world.trace();
        trace.assert_complete(Trace::BOTH_WAYS, 3, 3000);
        for &(side, direction) in Trace::BOTH_WAYS {
            assert!(
                trace
                    .stream(side, direction)
                    .iter()
                    .any(|row| row.int("batch_index") > 3),
                "{side} {direction}"
            );
        }
        assert_rows_agree(&trace);
        assert_json_follows_from_csv(&trace);

        world
            .cqtrace("report t.csv --json again.json --html again.html")
            .run()
            .succeeds();
        assert_eq!(
            world.json_file("again.json")["streams"],
            trace.json["streams"]
        );
        let page = |name| std::fs::read_to_string(world.path(name)).unwrap();
        assert!(page("run.html") == page("again.html"), "the pages differ");
    }
}
