//! `cqtrace check`, and `--udp-port`. The network's faults are in `two_hosts::check`.

use serde_json::{Value, json};

use crate::support::{Command, Server, World, released_program};

fn check(world: &World, server: &Server, flags: &str) -> Command {
    let port = server.port;
    world.cqtrace(&format!(
        "check 127.0.0.1 -p {port} --timeout 60s --json c.json {flags}"
    ))
}

fn outcome(world: &World, name: &str) -> Value {
    let report = world.json_file("c.json");
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks.find(|check| check["name"] == name).unwrap().clone()
}

#[test]
fn every_check_has_a_line_and_what_cannot_be_judged_is_skipped() {
    let world = World::emulated();
    let server = Server::start(world.tcp_server("").profile("mlx5-roce"));
    let flags = "--connect tcp --paths 3 --udp-port 65534 --html c.html --prometheus c.prom";
    let finished = check(&world, &server, flags)
        .profile("mlx5-roce")
        .run()
        .succeeds();
    let report = world.json_file("c.json");
    let names = [
        "setup",
        "sizes",
        "latency",
        "bandwidth",
        "latency-under-load",
        "paths",
    ];
    assert_eq!(report["checks"].as_array().unwrap().len(), names.len());
    for (name, check) in names.iter().zip(report["checks"].as_array().unwrap()) {
        let verdict = check["verdict"].as_str().unwrap();
        let has_line = |line: &str| line.split_whitespace().take(2).eq([*name, verdict]);
        assert!(
            check["name"] == *name && finished.stdout.lines().any(has_line),
            "{check}"
        );
        let labels = format!("check=\"{name}\",verdict=\"{verdict}\"");
        assert_eq!(
            world.metric("c.prom", "cqtrace_check_verdict", &labels),
            Some(1.0)
        );
    }
    for name in ["bandwidth", "latency-under-load"] {
        assert_eq!(outcome(&world, name)["verdict"], "skipped");
    }
    let paths = report["paths"].as_array().unwrap().iter();
    let ports: Vec<_> = paths
        .map(|path| path["udp_port"].as_u64().unwrap())
        .collect();
    assert_eq!(ports, [65_534, 65_535, 49_152]);
    world.assert_promtool_accepts("c.prom");
    assert!(
        world
            .browse("c.html")
            .is_none_or(|page| page.contains(">65535<"))
    );
}

#[test]
fn damage_is_put_down_to_its_size() {
    let world = World::emulated();
    let server = world.serve("");
    let sends: Vec<String> = (1..=8).map(|send| send.to_string()).collect();
    let fault = format!("corrupt={}:len=4096", sends.join("+"));
    let finished = check(&world, &server, "").nic("FAULT", fault).run();
    finished
        .exits(3)
        .prints(&["and 4 KiB does not", "Data changed on its way"]);
    assert_eq!(
        outcome(&world, "sizes")["figures"]["smallest_failed_bytes"],
        4096.0
    );
    for name in ["bandwidth", "paths"] {
        assert_eq!(outcome(&world, name)["verdict"], "skipped");
    }
}

#[test]
fn a_run_that_fails_once_is_warned_of_and_one_that_fails_twice_is_a_failure() {
    // The checks before `latency` make fewer than 20 sends of 64 bytes.
    for (sends, status, verdict, words) in [
        ("20", 0, "warn", "a run failed once"),
        ("20+35", 3, "fail", "the ping-pong did not finish"),
    ] {
        let world = World::emulated();
        let server = world.serve("");
        let fault = format!("send-error={sends}:len=64");
        let finished = check(&world, &server, "").nic("FAULT", fault).run();
        finished.exits(status).prints(&[words]);
        assert_eq!(outcome(&world, "latency")["verdict"], verdict);
    }
}

#[test]
fn a_narrow_pcie_link_at_the_server_is_named() {
    let world = World::emulated();
    std::fs::create_dir_all(world.path("nic/device")).unwrap();
    for (file, text) in [
        ("current_link_width", "4"),
        ("current_link_speed", "8.0 GT/s PCIe"),
        ("max_link_width", "16"),
        ("max_link_speed", "16.0 GT/s PCIe"),
    ] {
        std::fs::write(world.path("nic/device").join(file), format!("{text}\n")).unwrap();
    }
    let server = Server::start(world.server("").nic("SYSFS", world.path("nic")));
    let finished = check(&world, &server, "").run().exits(3);
    finished.prints(&[
        "the server's PCIe link is x4 at 8 GT/s",
        "at most 31.5 Gb/s",
        "can do x16 at 16 GT/s",
    ]);
    assert_eq!(outcome(&world, "setup")["verdict"], "fail");
}

#[test]
fn a_server_that_goes_away_is_no_verdict_on_the_link() {
    let world = World::emulated();
    let server = Server::start(world.server("--once").profile("mlx5-roce"));
    let line = format!(
        "check 127.0.0.1 -p {} --timeout 2s --json c.json --prometheus c.prom",
        server.port
    );
    let finished = world.cqtrace(&line).profile("mlx5-roce").run();
    finished
        .exits(1)
        .says(&["the server stopped answering during the checks"]);
    assert_eq!(world.named_checks("c.json"), [""; 0]);
    assert_eq!(outcome(&world, "paths")["verdict"], "skipped");
    assert_eq!(
        world.metric("c.prom", "cqtrace_check_completed", ""),
        Some(0.0)
    );
}

#[test]
fn a_hosts_limit_is_no_verdict_on_the_link() {
    for (server_flags, spool, name, words) in [
        ("", "missing", "paths", "missing"),
        (
            "--max-clients 1",
            ".",
            "latency-under-load",
            "could not both start",
        ),
    ] {
        let world = World::emulated();
        let server = Server::start(world.server(server_flags).profile("mlx5-roce"));
        let command = check(&world, &server, "--paths 2").profile("mlx5-roce");
        command.env("TMPDIR", spool).run().succeeds();
        let outcome = outcome(&world, name);
        let detail = outcome["detail"].as_str().unwrap();
        assert!(
            outcome["verdict"] == "skipped" && detail.contains(words),
            "{outcome}"
        );
    }
}

#[test]
fn the_first_releases_server_is_checked_as_far_as_it_can_be() {
    let Some(released) = released_program() else {
        return;
    };
    let world = World::emulated();
    let server = Server::start(
        world
            .command(&format!("{released} serve -p 0"))
            .profile("mlx5-roce"),
    );
    check(&world, &server, "--paths 2")
        .profile("mlx5-roce")
        .run()
        .succeeds();
    let verdicts = ["setup", "sizes", "bandwidth", "paths"]
        .map(|name| outcome(&world, name)["verdict"].clone());
    assert_eq!(verdicts, ["skipped", "pass", "skipped", "pass"]);
    let figures = &outcome(&world, "bandwidth")["figures"];
    assert!(figures["to_server_bits_per_second"].as_f64() > Some(0.0));
}

#[test]
fn udp_ports_are_chosen_where_they_can_be_and_refused_elsewhere() {
    let world = World::emulated();
    for (profile, flags, outcome) in [
        (
            "mlx5-roce",
            "--udp-port 65535 -c 2 --connect tcp",
            Ok(json!([65_535, 49_152])),
        ),
        (
            "mlx5-roce",
            "--flow-label 7 --connect tcp",
            Ok(json!([49_159])),
        ),
        (
            "mlx5-roce",
            "--udp-port 50000 -c 2 -p 7472",
            Ok(json!([50_000, 50_001])),
        ),
        ("mlx5-roce", "--transport ud", Ok(json!([]))),
        ("bnxt-re", "", Ok(json!([]))),
        ("mlx5", "", Ok(json!([]))),
        ("mlx5", "--udp-port 50000", Err((1, "it needs RoCE v2"))),
        ("bnxt-re", "--udp-port 50000", Err((1, "it needs RoCE v2"))),
        (
            "mlx5-roce",
            "--udp-port 4791",
            Err((2, "choose from 49152 to 65535")),
        ),
        (
            "mlx5-roce",
            "--udp-port 50000 --transport ud",
            Err((2, "on UD the driver chooses")),
        ),
    ] {
        let line = format!("run --loopback -C 5 --wait event --json s.json {flags}");
        let finished = world.cqtrace(&line).profile(profile).run();
        match outcome {
            Ok(ports) => {
                finished.succeeds();
                assert_eq!(
                    world.json_file("s.json")["client"]["udp_ports"],
                    ports,
                    "{flags}"
                );
            }
            Err((status, words)) => drop(finished.exits(status).says(&[words])),
        }
    }
}
