//! What `cqtrace ucmatose` and `cqtrace udaddy` add: NIC timestamps, and their command lines.

use crate::support::{CQTRACE, Command, Finished, World};

/// Runs a client against a server of the same tool.
fn against_server(
    world: &World,
    tool: &str,
    flags: &str,
    client: impl FnOnce(Command) -> Command,
) -> Finished {
    let server = world.cqtrace(&format!("{tool} {flags}")).spawn();
    let finished = client(world.cqtrace(&format!("{tool} -s 127.0.0.1 {flags}")))
        .run()
        .succeeds();
    server.finish().succeeds();
    finished
}

#[test]
fn the_vendors_lines_are_in_the_nics_ticks() {
    let world = World::emulated();
    let printed = against_server(&world, "ucmatose", "-c 2 -C 20", |client| {
        client
            .arg("--print")
            .nic("TRUTH", "truth.csv")
            .nic("CLOCK_DRIFT_PPM", "100")
    });
    let number = |text: &str| text.trim_end_matches(',').parse::<i64>().unwrap();
    let mut posts = Vec::new();
    let mut completions = Vec::new();
    for line in printed.stdout.lines() {
        if let Some(ticks) = line.strip_prefix("Event: Post send was called in ") {
            posts.push(number(ticks));
        } else if let [
            "connection",
            connection,
            "batch",
            before,
            "packet",
            position,
            direction,
            "queried:",
            queried,
            "timestamp:",
            stamp,
        ] = line.split(' ').collect::<Vec<_>>()[..]
        {
            let (index, size) = position
                .split_once('/')
                .map(|(index, size)| (number(index), number(size)))
                .unwrap();
            assert!(index < size && size <= 8, "{line}");
            // A microsecond is 156 ticks.
            assert!(number(queried) > number(stamp) - 156, "{line}");
            completions.push((
                direction,
                number(connection),
                number(before) + index,
                number(stamp),
            ));
        }
    }
    assert!(printed.stdout.ends_with("test complete\nreturn status 0\n"));

    completions.sort_unstable();
    let expected = ["rx,", "tx,"]
        .into_iter()
        .flat_map(|direction| (0..40).map(move |index| (direction, index / 20, index % 20)));
    assert!(
        completions
            .iter()
            .map(|&(direction, connection, seq, _)| (direction, connection, seq))
            .eq(expected)
    );
    let truth = std::fs::read_to_string(world.path("truth.csv")).unwrap();
    let mut true_stamps: Vec<i64> = truth
        .lines()
        .skip(1)
        .map(|line| number(line.rsplit(',').next().unwrap()))
        .collect();
    let mut stamps: Vec<i64> = completions.iter().map(|completion| completion.3).collect();
    true_stamps.sort_unstable();
    stamps.sort_unstable();
    assert_eq!(stamps, true_stamps);

    // A send leaves during its post call and completes two delays of 156 ticks later. So each
    // post's time lies between the previous send's departure and its own.
    let departures: Vec<i64> = completions[40..]
        .iter()
        .map(|completion| completion.3 - 312)
        .collect();
    assert_eq!(posts.len(), 40);
    assert!(
        posts
            .iter()
            .zip(&departures)
            .all(|(post, departure)| *post < departure + 156),
        "{posts:?} {departures:?}"
    );
    assert!(
        posts[1..]
            .iter()
            .zip(&departures)
            .all(|(post, departure)| *post > departure - 156),
        "{posts:?} {departures:?}"
    );
}

#[test]
fn without_a_readable_nic_clock_print_gives_the_ordinary_lines() {
    let world = World::emulated();
    let printed = against_server(&world, "udaddy", "-C 3", |client| {
        client.arg("--print").arg("--timestamps=host")
    });
    assert!(!printed.stdout.contains("queried"));
    assert_eq!(
        printed
            .stdout
            .lines()
            .filter(|line| line.starts_with("client"))
            .count(),
        6,
        "{}",
        printed.stdout
    );
}

#[test]
fn an_export_to_standard_output_has_it_alone() {
    let finished = against_server(&World::emulated(), "udaddy", "-c 2", |client| {
        client.arg("--json=-")
    });
    let summary: serde_json::Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(summary["client"]["timestamp_source"], "nic");
    assert_eq!(summary["streams"][0]["messages"], 20);
    finished.says(&["test complete\nreturn status 0\n"]);
}

#[test]
fn udaddys_server_can_reply_on_every_kind_of_device() {
    let world = World::emulated();
    for profile in ["mlx4", "irdma", "irdma-gen3"] {
        let server = world.cqtrace("udaddy -c 2").profile(profile).spawn();
        world
            .cqtrace("udaddy -c 2 -s 127.0.0.1")
            .profile(profile)
            .run()
            .succeeds();
        server.finish().succeeds();
    }
}

#[test]
fn a_failed_completion_is_named_and_exported() {
    let world = World::emulated();
    let server = world
        .cqtrace("ucmatose --csv t.csv")
        .nic("FAULT", "send-error=4:vendor=0x81")
        .spawn();
    world
        .cqtrace("ucmatose -s 127.0.0.1")
        .run()
        .exits(1)
        .says(&["the other end disconnected", "received 3 of 10"]);
    server
        .finish()
        .exits(1)
        .says(&["connection 0, message 3 failed with RETRY_EXC_ERR (vendor code 0x81)"]);
    assert_eq!(world.trace().seqs("server", "tx", "RETRY_EXC_ERR"), [3]);
}

#[test]
fn what_a_device_cannot_do_is_refused() {
    let world = World::emulated();
    world
        .cqtrace("ucmatose -s 127.0.0.1 -C 40000")
        .run()
        .exits(1)
        .says(&["use -C 32768 or less"]);
    world
        .cqtrace("udaddy -s 127.0.0.1 -S 5000")
        .run()
        .exits(1)
        .says(&["must fit the MTU of 4096"]);
}

#[test]
fn a_removed_device_is_named_with_how_far_the_messages_got() {
    let world = World::emulated();
    let server = world.cqtrace("ucmatose").nic("FAULT", "remove=5").spawn();
    let _client = world.cqtrace("ucmatose -s 127.0.0.1").spawn();
    server.finish().exits(1).says(&[
        "while sending",
        "device was removed",
        "connection 0 had received 0 of 10 messages",
    ]);
}

#[test]
fn wrong_usage_has_status_1_and_a_link_stands_for_the_command() {
    let world = World::emulated();
    for line in [
        "ucmatose -x",
        "ucmatose -c 0",
        "udaddy -p 7174",
        "ucmatose -f gid",
        "udaddy -f ip -s localhost",
    ] {
        assert_eq!(
            world.cqtrace(line).run().exits(1).says(&["error: "]).stdout,
            ""
        );
    }
    let link = world.path("udaddy");
    std::os::unix::fs::symlink(CQTRACE, &link).unwrap();
    world
        .command(&format!("{} -x", link.display()))
        .run()
        .exits(1);
    let server = world
        .command(&format!("{} -c 9 -c 2", link.display()))
        .spawn();
    world.cqtrace("udaddy -c 2 -s 127.0.0.1").run().succeeds();
    server
        .finish()
        .succeeds()
        .prints(&["udaddy: starting server", "return status 0"]);
}
