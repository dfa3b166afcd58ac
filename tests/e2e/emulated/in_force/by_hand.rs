//! The path of QPs that are connected by hand, on hosts that have no rdma_cm.

use serde_json::{Value, json};

use crate::support::{Command, Finished, Server, Trace, World};

/// One end's flags, and its emulator's settings as `NAME=VALUE`. `PROFILE` is the profile.
type End<'a> = (&'a str, &'a str);

fn with_settings(command: Command, settings: &str) -> Command {
    let command = command.nic("NO_CM", "1");
    settings
        .split_whitespace()
        .fold(command, |command, setting| {
            match setting.split_once('=').unwrap() {
                ("PROFILE", profile) => command.profile(profile),
                (name, value) => command.nic(name, value),
            }
        })
}

fn run(world: &World, client: End, server: End) -> Finished {
    let logging = |command: Command, name| command.nic("CALLS", "1").nic("LOG", world.path(name));
    let server = Server::start(with_settings(
        logging(world.tcp_server(server.0), "server"),
        server.1,
    ));
    let command = world.client(
        &server,
        &format!("--connect tcp --wait event -C 5 {}", client.0),
    );
    with_settings(logging(command, "client"), client.1).run()
}

/// The client's and the server's value of a key.
fn both(trace: &Trace, key: &str) -> Value {
    json!([trace.json["client"][key], trace.json["server"][key]])
}

/// Whether the driver at that end was given a path with all of these fields.
fn was_given(world: &World, side: &str, call: &str, fields: &str) -> bool {
    let log = std::fs::read_to_string(world.path(side)).unwrap();
    log.lines().any(|line| {
        let words: Vec<&str> = line.split(' ').collect();
        words.contains(&call) && fields.split(' ').all(|field| words.contains(&field))
    })
}

#[test]
fn infiniband_gets_its_sl_mtu_and_partition_and_each_end_its_own_pkey_index() {
    let world = World::emulated();
    let flags = "--sl 5 --mtu 2k --pkey-index 1 -S 8k --verify";
    run(&world, (flags, ""), ("", "PKEYS=0xffff,0x0002,0,0x0001"))
        .succeeds()
        .prints(&["MTU 2048", "LID ", "SL 5, P_Key 0x8001"]);
    let trace = world.trace();
    trace.assert_complete(Trace::BOTH_WAYS, 1, 5);
    assert_eq!(both(&trace, "pkey"), json!([0x8001, 0x0001]));
    assert_eq!(both(&trace, "mtu"), json!([2048, 2048]));
    assert_eq!(both(&trace, "ack_timeout"), json!([14, 14]));
    assert!(was_given(
        &world,
        "client",
        "modify_qp",
        "pkey_index=1 path_mtu=2048 sl=5 grh=false"
    ));
    assert!(was_given(
        &world,
        "server",
        "modify_qp",
        "pkey_index=3 path_mtu=2048 sl=5 grh=false"
    ));

    run(&world, ("--pkey-index 2", ""), ("", ""))
        .exits(1)
        .says(&["no P_Key that can talk", "0x0002"]);
    run(&world, ("--pkey-index 9", ""), ("", ""))
        .exits(1)
        .says(&["no P_Key at --pkey-index 9"]);
}

#[test]
fn infiniband_has_a_grh_only_where_it_needs_one() {
    for (client, server, has_grh) in [
        (("", ""), ("", ""), false),
        (("", "GRH_REQUIRED=1"), ("", ""), true),
        (("", ""), ("", "GRH_REQUIRED=1"), true),
        (("", "SUBNET=1"), ("", "SUBNET=2"), true),
        (("", ""), ("--gid-index 0", ""), true),
    ] {
        for transport in ["rc", "ud"] {
            let world = World::emulated();
            let flags = format!("{} --tos 104 --transport {transport} --verify", client.0);
            run(&world, (&flags, client.1), server).succeeds();
            let trace = world.trace();
            trace.assert_complete(Trace::BOTH_WAYS, 1, 5);
            assert_eq!(both(&trace, "tos_applied"), json!([has_grh, has_grh]));
            assert_eq!(trace.has_warning("tos-not-applied"), !has_grh);
        }
    }
}

#[test]
fn on_roce_each_end_has_its_own_gid_and_the_smaller_mtu_wins() {
    let world = World::emulated();
    let server = (
        "",
        "PROFILE=mlx5-roce MTU=512 GIDS=none,ipv6,link-local,ipv4",
    );
    let flags = "--flow-label 0x11 --tos 104 -S 8k --verify";
    run(&world, (flags, "PROFILE=mlx5-roce MTU=4096"), server)
        .succeeds()
        .prints(&["MTU 512", "GID 3 (10.0.", ") to GID 7 (10.0.", "RoCE v2"]);
    let trace = world.trace();
    trace.assert_complete(Trace::BOTH_WAYS, 1, 5);
    assert_eq!(both(&trace, "port_mtu"), json!([4096, 512]));
    assert_eq!(both(&trace, "flow_label"), json!([17, 17]));
    for (side, index) in [("client", 3), ("server", 7)] {
        let fields = format!("path_mtu=512 sgid_index={index} traffic_class=104 flow_label=17");
        assert!(was_given(&world, side, "modify_qp", &fields), "{side}");
    }

    // The other end follows with a GID of the same version and family.
    for (index, theirs, gid_type) in [(0, 4, "RoCE v1"), (1, 5, "RoCE v2"), (7, 3, "RoCE v2")] {
        run(
            &world,
            (
                &format!("--gid-index {index} --transport ud -S 64"),
                "PROFILE=mlx5-roce",
            ),
            server,
        )
        .succeeds();
        let trace = world.trace();
        trace.assert_complete(Trace::BOTH_WAYS, 1, 5);
        assert_eq!(both(&trace, "gid_index"), json!([index, theirs]));
        assert_eq!(both(&trace, "gid_type"), json!([gid_type, gid_type]));
    }
}

#[test]
fn a_path_that_cannot_work_is_named() {
    const ROCE: &str = "PROFILE=mlx5-roce";
    for (client, server, words) in [
        (
            ("--gid-index 4", ROCE),
            ("", ROCE),
            ["no GID at --gid-index 4", "GID 3 (RoCE v2 10.0."],
        ),
        (
            ("--gid-index 2", ROCE),
            ("--gid-index 3", ROCE),
            ["(RoCE v1 10.0.", "the same version"],
        ),
        (
            ("", ""),
            ("", ROCE),
            ["InfiniBand LID", "the same link layer"],
        ),
        (
            ("--mtu 4k", ""),
            ("", "MTU=1024"),
            ["on the server", "active MTU of 1024"],
        ),
        (
            ("-d nic9", ""),
            ("", ""),
            ["no RDMA device called nic9", "emulated_mlx5"],
        ),
        (
            ("--peer-device nic9", ""),
            ("", ""),
            ["refused the connection", "called nic9"],
        ),
        (
            ("--peer-device emulated_mlx5:2", ""),
            ("", ""),
            ["refused the connection", "has no port 2"],
        ),
        (
            ("--peer-device nic9", ""),
            ("-d emulated_mlx5", ""),
            ["--peer-device is nic9", "only emulated_mlx5"],
        ),
        (
            ("--gid-index 1", "PROFILE=mlx5-roce SUBNET=1"),
            ("", ROCE),
            [
                "RDMA packets do not pass from emulated_mlx5_roce:1, GID 1",
                "--gid-index",
            ],
        ),
    ] {
        run(&World::emulated(), client, server)
            .exits(1)
            .says(&words);
    }
}

#[test]
fn the_flags_of_a_path_need_tcp_and_rdma_cms_errors_suggest_it() {
    let world = World::emulated();
    for flag in [
        "--sl 1",
        "--mtu 1k",
        "--pkey-index 1",
        "--flow-label 1",
        "--gid-index 1",
        "--peer-device a",
    ] {
        let name = flag.split(' ').next().unwrap();
        let finished = world.cqtrace(&format!("run 127.0.0.1 {flag}")).run();
        finished
            .exits(2)
            .says(&[&format!("{name} goes with --connect tcp")]);
    }
    for (line, words) in [
        ("serve --gid-index 1", "goes with --tcp"),
        (
            "serve -b 127.0.0.1 -d emulated_mlx5",
            "--bind cannot be used with --device",
        ),
        (
            "run 127.0.0.1 --connect tcp --mtu 1500",
            "is not an RDMA MTU",
        ),
        (
            "run 127.0.0.1 --connect tcp --mtu 256 --transport ud -S 257",
            "must fit --mtu 256",
        ),
    ] {
        world.cqtrace(line).run().exits(2).says(&[words]);
    }
    for line in ["serve", "run 127.0.0.1"] {
        let finished = world.cqtrace(line).nic("NO_CM", "1").run();
        finished
            .exits(1)
            .says(&["`serve --tcp` and `--connect tcp`"]);
    }
}

#[test]
fn a_link_that_fails_leaves_both_ends_records() {
    for (fault, words) in [
        ("link-down=3:len=100", "RETRY_EXC_ERR"),
        ("link-silent=3:len=100", "neither end has made progress"),
        ("remove=3:len=100", "device was removed"),
    ] {
        let faulty = format!("FAULT={fault}");
        for (client, server) in [(&*faulty, ""), ("", &*faulty)] {
            let world = World::emulated();
            let flags = "--pattern pingpong --timeout 2s";
            run(&world, (flags, client), ("", server))
                .exits(1)
                .says(&[words]);
            let trace = world.trace();
            assert_eq!(trace.seqs("server", "rx", "ok")[..2], [0, 1], "{fault}");
            assert!(!trace.has_warning("no-peer-records"), "{fault}");
        }
    }
}
