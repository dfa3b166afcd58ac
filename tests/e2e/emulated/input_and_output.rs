//! Bad flags, bad files, and what goes to which stream.

use super::libmlx5::{has_stand_in, two_processes};
use crate::support::{Command, Server, Trace, World, has_tool, is_under_valgrind};

/// A loopback run whose address space is limited to `megabytes`, plus what valgrind needs.
fn run_with_memory_limit(world: &World, megabytes: u64, flags: &str) -> Command {
    let megabytes = megabytes + if is_under_valgrind() { 300 } else { 0 };
    world.command(&format!(
        "prlimit --as={megabytes}000000 cqtrace run --loopback {flags}"
    ))
}

#[test]
fn flags_past_their_limits_are_refused_at_once_under_a_memory_cap() {
    let world = World::emulated();
    for (flags, reason) in [
        ("-c 1000000", "choose from 1 to 16384"),
        ("-c 0", "--connections 0 is out of range"),
        ("-C 99999999999999999", "--count"),
        ("-C 1e30", "expected a whole number"),
        ("-S 3G", "--size"),
        ("-S 1T", "far too large"),
        ("-S=-1", "expected a whole number of bytes"),
        ("--depth 0", "--depth 0"),
        ("--duration 0s", "--duration"),
        ("--duration 1s -C 5", "cannot be used with"),
        ("--rate 1e300", "--rate"),
        ("--timeout 1ns", "--timeout"),
        ("--poll-batch 100000", "choose from 1 to 256"),
        ("--threads 2", "raise --connections"),
        ("--cpus 1000", "cannot run on core"),
        ("--sample 0", "--sample"),
        ("--wc-fields=colour", "expected all, or some of"),
        ("--op fetch-add -S 64", "always moves 8 bytes"),
        ("-s 4096", "use -S"),
        ("--iters 10", "use -C"),
        ("-c UD", "use --transport ud"),
        ("-S 64..1M", "cqtrace sweep"),
        ("--transport XRC --op tagged", "use --transport rc"),
    ] {
        let run = run_with_memory_limit(&world, 200, &format!("--csv t.csv {flags}")).run();
        assert_eq!(run.exits(2).says(&[reason]).stdout, "");
    }
    assert!(!world.path("t.csv").exists());
}

#[test]
fn plans_that_fit_the_flags_but_not_the_host_fail_cleanly() {
    let world = World::emulated();
    world
        .cqtrace("run --loopback -c 4000 -S 1G --verify --depth 8")
        .run()
        .exits(1)
        .says(&["of memory", "lower --connections"]);
    world
        .cqtrace("run --loopback -c 16 -C 90000G")
        .run()
        .exits(1)
        .says(&["cannot spool records", "is free", "--sample"]);
    run_with_memory_limit(&world, 700, "-S 1G")
        .run()
        .exits(1)
        .says(&["cannot allocate"]);
}

#[test]
fn a_missing_rdma_core_is_named_with_its_packages() {
    let world = World::emulated();
    for library in ["libibverbs.so.1", "librdmacm.so.1"] {
        std::fs::write(world.path(library), "").unwrap();
    }
    let run = world
        .cqtrace("run --loopback")
        .env("LD_PRELOAD", "")
        .env("LD_LIBRARY_PATH", world.path(""))
        .run();
    run.exits(1)
        .says(&["cannot load rdma-core", "apt install libibverbs1"]);
}

#[test]
fn an_export_that_cannot_be_created_stops_the_run_before_it_connects() {
    let world = World::emulated();
    let server = world.serve("");
    world
        .client(&server, "--json missing/t.json")
        .run()
        .exits(1)
        .says(&["cannot write missing/t.json", "create its folder"]);
    world
        .client(&server, "--spool-dir missing")
        .run()
        .exits(1)
        .says(&["cannot spool records in missing"]);
    assert_eq!(server.process.stderr().lines().count(), 1);
}

#[test]
fn standard_output_holds_only_the_export_and_head_causes_no_error() {
    let world = World::emulated();
    let json = world
        .cqtrace("run --loopback -C 5 --json -")
        .run()
        .succeeds()
        .stdout;
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["status"],
        "complete"
    );
    let piped = world
        .command("bash -o pipefail -c")
        .arg("$CQTRACE run --loopback -C 20k --csv - | head -n 1")
        .run()
        .succeeds();
    assert!(
        piped.stdout.starts_with("side,connection,direction,seq,")
            && !piped.stderr.contains("error"),
        "{}",
        piped.stderr
    );
    world
        .cqtrace("run --loopback -C 5 --csv /dev/full --json t.json")
        .run()
        .exits(1)
        .says(&["No space left"]);
    assert!(world.path("t.json").exists());
    let reader_gone = world
        .command("bash -c")
        .arg("$CQTRACE run --loopback -C 20k --csv >(head -n 1)")
        .run();
    reader_gone
        .exits(1)
        .says(&["Broken pipe", "the program that was reading it"]);
}

#[test]
fn progress_is_drawn_only_on_a_terminal() {
    let world = World::emulated();
    let run = "run --loopback --rate 100 -C 60 --wait event";
    assert!(
        !world
            .cqtrace(run)
            .run()
            .succeeds()
            .stderr
            .contains("moving messages")
    );
    if has_tool("script") {
        let on_terminal = world
            .command("script -qe /dev/null -c")
            .arg(format!("stty cols 100 rows 40; $CQTRACE {run}"))
            .env("TERM", "xterm");
        on_terminal.run().succeeds().prints(&["moving messages"]);
    }
}

#[test]
fn a_spooled_run_gives_every_row_and_leaves_no_file() {
    if !has_stand_in() {
        return;
    }
    let world = World::emulated();
    // Too little memory for this run's records, so the server must spool them.
    let spool = tempfile::tempdir_in("/dev/shm").unwrap();
    let server = Server::start(
        two_processes::server(&world, "", "--max-memory 80M --spool-dir").arg(spool.path()),
    );
    // Many small messages fit between two processes, so the run is fast even if they share a core.
    let flags = "--pattern stream -c 2 -C 3M -S 8 --rx-depth 4096 --poll-batch 1 --timestamps host --json t.json";
    two_processes::client(&world, &server, "", flags)
        .run()
        .succeeds()
        .says(&[&format!("{}, which is in memory", spool.path().display())]);
    let trace = Trace {
        rows: Vec::new(),
        json: serde_json::from_slice(&std::fs::read(world.path("t.json")).unwrap()).unwrap(),
    };
    assert!(
        trace.json["server"]["polling"]["spooled_bytes"]
            .as_u64()
            .unwrap()
            > 90_000_000
    );
    assert_eq!(
        [
            &trace.summary("server", "rx")["rows"],
            &trace.summary("server", "rx")["latency_ns"]["count"]
        ],
        [6_000_000; 2]
    );
    // The spool file is unlinked, so a leak would show only as an open descriptor.
    server.process.settled_usage();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap();
    assert!(
        descriptors
            .map(|entry| entry.unwrap().path().read_link().unwrap())
            .all(|file| !file.starts_with(spool.path()))
    );
    assert_eq!(std::fs::read_dir(spool.path()).unwrap().count(), 0);
}

#[test]
fn a_spool_that_fills_fails_the_run_and_keeps_what_was_measured() {
    if !has_stand_in() {
        return;
    }
    let world = World::emulated();
    let server = Server::start(two_processes::server(&world, "", "--max-spool 2M"));
    let flags = "--pattern stream --duration 100s --poll-batch 1 --timestamps host --json t.json";
    two_processes::client(&world, &server, "", flags)
        .run()
        .exits(1)
        .says(&["on the server", "--max-spool"]);
    let trace = Trace {
        rows: Vec::new(),
        json: serde_json::from_slice(&std::fs::read(world.path("t.json")).unwrap()).unwrap(),
    };
    // The limit alone holds 2 MiB of records, at 16 bytes a message.
    let rows = trace.summary("server", "rx")["rows"].as_u64().unwrap();
    assert!(rows >= (2 << 20) / 16, "{rows}");
    assert_eq!(trace.json["totals"][1]["messages"], rows);
}

#[test]
fn threads_are_pinned_and_sharing_a_core_is_warned_of() {
    let world = World::emulated();
    let trace = world.run(&world.serve("--cpus 0"), "--cpus 0 -c 2 --threads 2 -C 20");
    assert_eq!(
        trace.json["client"]["polling"]["cpus"],
        serde_json::json!([0, 0])
    );
    assert!(trace.has_warning("shared-core"));
}
