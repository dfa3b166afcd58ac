//! What needs a real kernel, root, or addresses that must not be tried on a real network.

mod memory;
mod ports;

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::everywhere::signals::{reaction, start_long_run};
use crate::support::{CQTRACE, Command, Server, TestBed, Trace, World};

fn lab() -> World {
    assert!(
        TestBed::current() != TestBed::Emulator && std::env::var("LAB_HOST").is_ok(),
        "this test is for the lab"
    );
    World::new()
}

fn shell(world: &World, script: &str) -> String {
    world.command("sh -ec").arg(script).run().succeeds().stdout
}

#[test]
#[ignore = "needs the lab"]
fn names_and_link_local_addresses_need_no_flag() {
    let world = lab();
    let server = world.serve("");
    // The first address of this name is not an RDMA one, as with a Debian host's own name.
    shell(
        &world,
        "printf '127.0.1.1 both\\n192.0.2.1 both\\n' >> /etc/hosts",
    );
    let link_local = shell(
        &world,
        "ip -6 -o addr show dev eth0 scope link | awk '{ sub(\"/.*\", \"\", $4); printf \"%s\", $4 }'",
    );
    let transport = if world.bed == TestBed::Rxe {
        "ud"
    } else {
        "rc"
    };
    for host in [
        "both".to_owned(),
        "[2001:db8::1]".to_owned(),
        format!("{link_local}%eth0"),
        format!("{link_local}%eth0 --transport {transport}"),
    ] {
        world
            .cqtrace(&format!("run {host} -p {} -C 5 --csv t.csv", server.port))
            .run()
            .succeeds();
        world.trace().assert_complete(Trace::BOTH_WAYS, 1, 5);
    }
    world
        .cqtrace(&format!("run {link_local}"))
        .run()
        .exits(2)
        .says(&["needs an interface"]);
    world
        .cqtrace(&format!("serve -b {link_local}%eth0 -p {}", server.port))
        .run()
        .exits(1)
        .says(&["is in use"]);
}

#[test]
#[ignore = "needs the lab"]
fn addresses_that_lead_nowhere_are_explained() {
    let world = lab();
    let listed = "this host's are 192.0.2.1 (";
    world
        .cqtrace("run 127.0.0.1")
        .run()
        .exits(1)
        .says(&["127.0.0.1 is not reached through an RDMA interface", listed]);
    world
        .cqtrace("serve -b 127.0.0.1")
        .run()
        .exits(1)
        .says(&["127.0.0.1 is not on an RDMA interface", listed]);
    world
        .cqtrace("serve -b 192.0.2.9")
        .run()
        .exits(1)
        .says(&["192.0.2.9 is not on an RDMA interface", listed]);
    world
        .cqtrace("run 198.51.100.1 --timeout 2s")
        .run()
        .exits(1)
        .says(&["198.51.100.1", listed]);
    world
        .cqtrace("run 192.0.2.9 --timeout 1s")
        .run()
        .exits(1)
        .says(&["192.0.2.9", "help: "]);
    world
        .cqtrace("run no-such-host.invalid --timeout 2s")
        .run()
        .exits(1)
        .says(&["cannot look up no-such-host.invalid"]);
}

#[test]
#[ignore = "needs the lab"]
fn low_limits_are_named_with_the_host_that_has_them() {
    let world = lab();
    shell(&world, "chmod 777 .");
    let limited = |limit: &str, command: &str| {
        world.command(&format!(
            "prlimit {limit} setpriv --reuid 65534 --regid 65534 --clear-groups cqtrace {command}"
        ))
    };
    let server = world.serve("");
    let run = format!("run 192.0.2.1 -p {} -C 5", server.port);
    let remedy = "ulimit -l unlimited";
    limited("--memlock=8388608", &run).run().succeeds();
    limited("--memlock=2097152", &format!("{run} -S 4M"))
        .run()
        .exits(1)
        .says(&["register 8.53 MiB", "limit is 2 MiB", remedy]);
    limited("--memlock=65536", &run).run().exits(1).says(&[
        "cannot register 512 KiB",
        "limit is 64 KiB",
        remedy,
    ]);
    // Each limit is reached in a different call.
    for files in 9..=12 {
        limited(&format!("--nofile={files}"), &run)
            .run()
            .exits(1)
            .says(&[&format!("open-file limit is {files}"), "ulimit -n"]);
    }

    for (limit, plan, parts) in [
        (
            "--memlock=2097152",
            "-S 4M",
            ["on the server (lab1)", "limit is 2 MiB", remedy],
        ),
        (
            "--memlock=65536",
            "",
            ["192.0.2.1 refused", "limit is 64 KiB", remedy],
        ),
        (
            "--nofile=15",
            "-c 4 --threads 4 --wait event",
            ["192.0.2.1 refused", "open-file limit is 15", "ulimit -n"],
        ),
    ] {
        let mut server = Server::start(limited(limit, "serve -p 0"));
        let finished = world.client(&server, plan).run().exits(1).says(&parts[1..]);
        assert!(
            finished.stderr.contains(parts[0]) || finished.stderr.contains("on the server (lab1)"),
            "{}",
            finished.stderr
        );
        server.process.wait_for(parts[1]);
        assert!(!server.process.has_ended());
    }
}

#[test]
#[ignore = "needs the lab"]
fn low_soft_limits_are_raised_to_the_hard_ones() {
    let world = lab();
    shell(&world, "chmod 777 .");
    let limited = |command: &str| {
        world.command(&format!(
            "prlimit --memlock=65536:unlimited --nofile=9:1024 \
             setpriv --reuid 65534 --regid 65534 --clear-groups cqtrace {command}"
        ))
    };
    let server = Server::start(limited("serve -p 0"));
    limited(&format!("run 192.0.2.1 -p {} -S 1M -C 1", server.port))
        .run()
        .succeeds();
    limited("devices --json d.json").run().succeeds();
    assert!(world.json_file("d.json")["locked_memory_limit"].is_null());
}

#[test]
#[ignore = "needs the lab"]
fn root_in_a_user_namespace_is_held_to_the_locked_memory_limit_and_told_so() {
    let world = lab();
    let run = |wrapper: &str| {
        world
            .command(&format!(
                "prlimit --memlock=65536 {wrapper} cqtrace run --loopback -C 1"
            ))
            .run()
    };
    run("").succeeds();
    run("unshare --map-root-user")
        .exits(1)
        .says(&["the locked-memory limit is 64 KiB"]);
}

/// The target refuses an incast by a count of descriptors for each sender, which must not exceed what it really uses.
#[test]
#[ignore = "needs the lab"]
fn an_incasts_target_counts_no_more_open_files_than_its_senders_take() {
    let world = lab();
    let flags = "--pattern stream --rate 10 --duration 1h --wait event --timeout 60s";
    world
        .command(&format!(
            "prlimit --nofile=1024 cqtrace mesh --topology incast {flags} --rank 0 --ranks 1001 \
             --start-timeout 1ms --out m"
        ))
        .spawn()
        .wait_for("an incast of 1000 senders needs more than 5000 open files at its target, and the open-file limit is 1024");

    let mut server = world.serve("");
    world.run(&server, "-C 1");
    let idle = server.process.settled_usage().descriptors;
    let _sender = world.client(&server, flags).spawn();
    server.process.wait_until_polling();
    // One is the claim on a core, which a sender goes without once the cores are taken.
    let each = server.process.usage().descriptors - idle - 1;
    println!("a sender takes {each} descriptors");
    assert!(each >= 5, "{each}");
}

#[test]
#[ignore = "needs the lab"]
fn a_full_disk_and_a_closed_folder_leave_the_earlier_file() {
    let world = lab();
    let script = format!(
        "mkdir small; mount -t tmpfs -o size=16k none small; echo earlier > small/t.csv
         {CQTRACE} run --loopback -C 300 --csv small/t.csv || echo status $?; ls -A small; cat small/t.csv; umount small"
    );
    world
        .command("sh -ec")
        .arg(script)
        .run()
        .succeeds()
        .says(&["No space left"])
        .prints(&["status 1 t.csv earlier"]);
    shell(&world, "chmod 755 .");
    world
        .command("setpriv --reuid 65534 cqtrace run --loopback --csv t.csv")
        .run()
        .exits(1)
        .says(&["cannot write t.csv: Permission denied"]);
}

#[test]
#[ignore = "needs the lab"]
fn a_device_removed_in_mid_run_or_at_rest_is_let_go_and_the_server_serves_its_successor() {
    let world = lab();
    let kind = if world.bed == TestBed::Rxe {
        "rxe"
    } else {
        "siw"
    };
    let add =
        format!("rdma link add {kind}0 type {kind} netdev eth0 && chmod 666 /dev/infiniband/*");
    let (mut server, bound) = (world.serve(""), world.serve("-b 192.0.2.1"));
    world.run(&bound, "-C 1");
    let client = start_long_run(&world, &mut server, "--wait event");
    let removal = world.command(&format!("rdma link delete {kind}0")).spawn();
    let finished = client
        .finish()
        .exits(1)
        .says(&["while moving messages", "connection 0 had"]);
    assert!(
        finished.waited < reaction() + Duration::from_secs(1),
        "{:?}, with a second for `rdma` to start",
        finished.waited
    );
    assert!(world.trace().json["status"] == "failed" && !world.trace().rows.is_empty());
    // It ends only once every process has let go.
    removal.finish().succeeds();
    world
        .cqtrace("run --loopback")
        .run()
        .exits(1)
        .says(&["there is no RDMA device", "rdma link add rxe0 type rxe"]);
    shell(&world, &add);
    for server in [&server, &bound] {
        world
            .run(server, "-C 5")
            .assert_complete(Trace::BOTH_WAYS, 1, 5);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_clock_that_jumps_is_warned_of_and_stays_within_every_rows_bound() {
    let world = lab();
    let library = std::env::current_exe()
        .unwrap()
        .with_file_name("libclock_jump.so");
    let mut server = Server::start(world.server("").env("LD_PRELOAD", library));
    let client = world
        .client(
            &server,
            "--pattern pingpong --rate 100 -C 120 --wait event --require server.rx.max<1s",
        )
        .spawn();
    server.process.wait_until_polling();
    std::thread::sleep(Duration::from_millis(300));
    server.process.signal(Signal::SIGUSR1);
    client
        .finish()
        .exits(1)
        .says(&["cannot be judged", "clock jumped"]);
    let trace = world.trace();
    assert!(trace.has_warning("clock-jumped") && trace.json["clock"]["drift_ppm"].is_null());
    // The round trip is on one clock, and each true one-way time lies between zero and that.
    for (request, reply) in trace
        .stream("server", "rx")
        .into_iter()
        .zip(trace.stream("client", "rx"))
    {
        for row in [request, reply] {
            let bound = row.int("clock_bound_ns");
            assert!(
                bound >= 20_000_000
                    && (-bound..=reply.int("rtt_ns") + bound).contains(&row.int("latency_ns")),
                "{row:?}"
            );
        }
    }
}

/// cqtrace in a cgroup without a limit of its own, below one of 100 MiB.
fn in_small_cgroup(world: &World, job: &str, arguments: &str) -> Command {
    let script = format!(
        "mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
         mkdir -p /sys/fs/cgroup/{job}/step; echo 100M > /sys/fs/cgroup/{job}/memory.max
         echo $$ > /sys/fs/cgroup/{job}/step/cgroup.procs; exec $CQTRACE {arguments}"
    );
    world.command("sh -ec").arg(script)
}

#[test]
#[ignore = "needs the lab"]
fn a_cgroups_limit_is_named_at_either_end_and_kills_neither() {
    let world = lab();
    let limit =
        |job: &str| format!("the cgroup's limit of 100 MiB (/sys/fs/cgroup/{job}/memory.max)");
    let large = "-S 128M -C 1";
    let server = world.serve("");
    let client = |flags: &str| {
        in_small_cgroup(
            &world,
            "client",
            &format!("run 192.0.2.1 -p {} {flags}", server.port),
        )
        .run()
    };
    client(large).exits(1).says(&[&limit("client"), "--mem"]);
    in_small_cgroup(
        &world,
        "client",
        "ucmatose -s 192.0.2.1 -p 7999 -c 32 -S 4000000",
    )
    .run()
    .exits(1)
    .says(&[&limit("client")]);

    let small_server = Server::start(in_small_cgroup(
        &world,
        "server",
        "serve -p 0 --max-memory 1G",
    ));
    world
        .client(&small_server, large)
        .run()
        .exits(1)
        .says(&["on the server", &limit("server")]);
    world
        .run(&small_server, "-C 5")
        .assert_complete(Trace::BOTH_WAYS, 1, 5);
    // Two pools of the usual 64 MiB would not fit.
    in_small_cgroup(
        &world,
        "client",
        "run --loopback --duration 200ms --wait event",
    )
    .run()
    .succeeds();
}
