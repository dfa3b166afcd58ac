//! Devices that depart from the usual, each on the profile that models it.

use serde_json::{Value, json};

use crate::support::{Finished, Server, Trace, World};

/// Runs a client against a server of its own, both on `profile`.
fn run_on(world: &World, profile: &str, flags: &str) -> Finished {
    let server = Server::start(world.server("").profile(profile));
    world.client(&server, flags).profile(profile).run()
}

/// The trace of 100 messages each way, all of which must arrive.
#[track_caller]
fn exchange_on(profile: &str, flags: &str) -> Trace {
    let world = World::emulated();
    run_on(&world, profile, &format!("-C 100 --wait event {flags}")).succeeds();
    let trace = world.trace();
    trace.assert_complete(Trace::BOTH_WAYS, 1, 100);
    trace
}

fn device(profile: &str) -> Value {
    let shown = World::emulated()
        .cqtrace("devices --json")
        .profile(profile)
        .run();
    serde_json::from_str::<Value>(&shown.stdout).unwrap()["devices"][0].take()
}

fn relaxed_ordering(trace: &Trace) -> Value {
    json!(["client", "server"].map(|side| &trace.json[side]["relaxed_ordering"]))
}

#[test]
fn a_device_that_needs_relaxed_ordering_runs_by_default_and_names_the_flag_otherwise() {
    let trace = exchange_on("mlx5-relaxed-only", "--verify");
    assert_eq!(relaxed_ordering(&trace), json!([true, true]));
    assert_eq!(device("mlx5-relaxed-only")["features"]["atomics"], true);
    run_on(
        &World::emulated(),
        "mlx5-relaxed-only",
        "--relaxed-ordering off",
    )
    .exits(1)
    .says(&["cannot register", "use --relaxed-ordering on"]);
}

#[test]
fn mana_runs_without_a_largest_message_inline_data_or_relaxed_ordering() {
    let trace = exchange_on("mana", "");
    assert_eq!(trace.json["plan"]["inline"], 0);
    assert_eq!(trace.json["plan"]["relaxed_ordering"], "on");
    assert_eq!(relaxed_ordering(&trace), json!([false, false]));
    assert_eq!(device("mana")["limits"]["max_inline"], 0);
}

#[test]
fn hns_sends_32_bytes_inline_by_default_and_more_if_asked() {
    assert_eq!(exchange_on("hns", "").json["plan"]["inline"], 32);
    exchange_on("hns", "--inline 512 -S 512 --verify");
    assert_eq!(device("hns")["limits"]["max_inline"], 512);
}

#[test]
fn an_inline_size_that_the_device_cuts_down_runs_and_is_reported_as_it_took_effect() {
    for (profile, in_force) in [("hns", 512), ("mana", 0)] {
        let trace = exchange_on(profile, "--inline 600 -S 600 --verify");
        assert_eq!(trace.json["plan"]["inline"], in_force);
        assert!(trace.has_warning("inline-reduced"));
    }
    run_on(&World::emulated(), "irdma", "--inline 600")
        .exits(1)
        .says(&["use --inline 101 or less"]);
}

#[test]
fn other_bits_in_a_datagrams_length_are_not_taken_for_corruption() {
    exchange_on("bnxt-re", "--transport ud --verify");
}

#[test]
fn irdma_has_immediate_data_on_writes_over_iwarp() {
    exchange_on("irdma-iwarp", "--op write-imm --verify");
    let world = World::emulated();
    run_on(&world, "irdma-iwarp", "--op send-imm")
        .exits(1)
        .says(&["has no immediate data"]);
    let devices = world.cqtrace("devices").profile("irdma-iwarp");
    devices.run().prints(&["immediate data on writes only"]);
}

#[test]
fn tag_matching_keeps_33_spare_receives_and_no_send_queue() {
    // Every message is unexpected, so each uses up a receive and the spare ones take turns with four buffers.
    let trace = exchange_on("mlx5-strict", "--op tagged --tags 0 --rx-depth 4 --verify");
    assert_eq!(trace.summary("server", "rx")["unexpected"], 100);
    exchange_on(
        "mlx5-strict",
        "--op tagged --pattern pingpong --rx-depth 2 -S 10k --verify",
    );
    assert_eq!(device("mlx5-strict")["features"]["tag_matching"], true);
}

#[test]
fn tags_that_are_advertised_and_cannot_be_used_are_not_offered() {
    assert_eq!(device("mlx5-roce")["limits"]["max_tags"], 0);
    run_on(&World::emulated(), "mlx5-roce", "--op tagged")
        .exits(1)
        .says(&["has no tag matching"]);
}

#[test]
fn a_deep_queue_on_mlx5_runs_or_is_refused_with_the_real_limit() {
    let world = World::emulated();
    for flags in ["-S 237", "--inline 0"] {
        exchange_on("mlx5-strict", &format!("--depth 8192 {flags}"));
    }
    for (flags, remedy) in [
        ("--depth 8192", "use --depth 6553 or less, or --inline 0\n"),
        ("--depth 64k --pattern stream", "use --depth 6553 or less\n"),
        (
            "--transport xrc --inline 828 -S 828",
            "use --inline 812 or less\n",
        ),
    ] {
        run_on(&world, "mlx5-strict", flags)
            .exits(1)
            .says(&["is beyond emulated_mlx5_strict's limit", remedy]);
    }
    let ucmatose = world.cqtrace("ucmatose -s 127.0.0.1 -C 9000");
    ucmatose
        .profile("mlx5-strict")
        .run()
        .exits(1)
        .says(&["use -C 8192 or less"]);
    let devices = world.cqtrace("devices").profile("mlx5-strict");
    devices
        .run()
        .prints(&["RC send queues 8,192 deep without inline data, and 2,048 with the most, 828 B"]);
}

#[test]
fn queues_count_as_locked_memory_where_the_driver_pins_them() {
    let world = World::emulated();
    // Root is exempt from RLIMIT_MEMLOCK unless it drops CAP_IPC_LOCK.
    let is_root =
        std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").unwrap()) == 0;
    let unprivileged = if is_root {
        "setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock"
    } else {
        ""
    };
    let run = |profile| {
        let flags = "--loopback -c 4 -C 1 --rx-depth 32k --wait event";
        let line = format!("{unprivileged} prlimit --memlock=4194304 cqtrace run {flags}");
        world.command(&line).profile(profile).run()
    };
    run("hns")
        .exits(1)
        .says(&["at least 6.00 MiB of queues", "limit is 4 MiB"]);
    run("iwarp").succeeds();
}
