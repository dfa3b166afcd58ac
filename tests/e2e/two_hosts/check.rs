//! `cqtrace check` on a healthy link, and on one with each fault that it must name.

use serde_json::Value;

use super::packet_sizes::SmallMtu;
use super::{Netem, RemoteServer, ip_length_has_bit, start_on_first_host};
use crate::support::{CQTRACE, Finished, TestBed, World};

/// A server that has TCP too, unless the device is iWARP.
fn serve(world: &World, port: u16) -> RemoteServer {
    let tcp = if world.bed == TestBed::Rxe {
        "--tcp"
    } else {
        ""
    };
    start_on_first_host(port, &format!("{CQTRACE} serve -p {port} {tcp}"));
    let server = RemoteServer { port };
    server.wait_for("listening");
    server
}

/// Runs the checks, and asserts that only `named` fails or warns.
#[track_caller]
fn check(world: &World, server: &RemoteServer, flags: &str, named: Option<&str>) -> Finished {
    let line = format!("check 192.0.2.1 -p {} --json c.json {flags}", server.port);
    let finished = world.cqtrace(&line).run();
    let failed = Vec::from_iter(named.map(|name| format!("{name} fail")));
    assert_eq!(
        world.named_checks("c.json"),
        failed,
        "{}{}",
        finished.stdout,
        finished.stderr
    );
    finished.exits(if named.is_some() { 3 } else { 0 })
}

/// Selects packets by their UDP source port.
fn from_port(port: u16, mask: u16) -> [String; 1] {
    [format!(
        "ip protocol 17 0xff match ip sport {port} {mask:#x}"
    )]
}

fn ports_with(world: &World, verdict: &str) -> Vec<u64> {
    let report = world.json_file("c.json");
    let paths = report["paths"].as_array().unwrap().iter();
    (paths.filter(|path| path["verdict"] == verdict))
        .map(|path| path["udp_port"].as_u64().unwrap())
        .collect()
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_healthy_pair_passes() {
    let world = World::new();
    let server = serve(&world, 7560);
    check(&world, &server, "", None);
    let paths = if world.bed == TestBed::Rxe { 16 } else { 0 };
    assert_eq!(ports_with(&world, "pass").len(), paths);
}

/// The rest are Soft-RoCE's alone: TCP hides MTUs and paths from iWARP.
fn on_rxe(port: u16, test: impl FnOnce(&World, &RemoteServer)) {
    let world = World::new();
    if world.bed == TestBed::Rxe {
        test(&world, &serve(&world, port));
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn differing_mtus_are_named() {
    on_rxe(7561, |world, server| {
        let _small = SmallMtu::new(world, true);
        check(world, server, "--paths 2", Some("setup"))
            .prints(&["4096 on the client, 1024 on the server"]);
    });
}

#[test]
#[ignore = "needs two lab hosts"]
fn dropped_large_packets_are_named() {
    on_rxe(7562, |world, server| {
        let selectors = [0x800, 0x1000].map(ip_length_has_bit);
        let _dropping = Netem::only_for(world, &selectors, "loss 100%");
        check(world, server, "--paths 2", Some("sizes"))
            .prints(&["A switch's MTU is the usual cause"]);
        // IP, UDP, the BTH and the ICRC take 44 bytes of the 2,048.
        let figures = world.json_file("c.json")["checks"][1]["figures"].clone();
        let [passed, failed] = ["largest_passed_bytes", "smallest_failed_bytes"]
            .map(|key| figures[key].as_f64().unwrap());
        assert!(
            (1750.0..2004.0).contains(&passed) && failed == 2048.0,
            "{figures}"
        );
    });
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_throttled_direction_is_named_and_a_class_that_escapes_its_queue_passes() {
    on_rxe(7563, |world, server| {
        let best_effort = ["ip tos 0 0xe0".to_owned()];
        let _throttled = Netem::only_for(world, &best_effort, "rate 10mbit");
        check(
            world,
            server,
            "--paths 0 --probe-tos 192",
            Some("bandwidth"),
        )
        .prints(&["from the client to the server"]);
        assert_eq!(world.json_file("c.json")["checks"][4]["verdict"], "pass");
        let line = format!(
            "check 192.0.2.1 -p {} --paths 0 --probe-tos 16",
            server.port
        );
        world
            .cqtrace(&line)
            .run()
            .exits(3)
            .prints(&["ToS 16 does not protect"]);
    });
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_quarter_of_the_paths_are_named_as_slow_and_a_run_gives_their_port() {
    on_rxe(7564, |world, server| {
        let _slow = Netem::only_for(world, &from_port(2, 3), "delay 20ms");
        check(world, server, "--paths 8 --connect tcp", Some("paths"))
            .prints(&["of 8 paths: 2 slow"]);
        let (slow, good) = (ports_with(world, "fail"), ports_with(world, "pass"));
        assert!(slow.iter().all(|port| port % 4 == 2) && good.iter().all(|port| port % 4 != 2));

        let pingpong = "--pattern pingpong --wait event";
        let chosen = server.client(
            world,
            &format!("{pingpong} --rate 20 -C 30 -c 4 --udp-port 50001"),
        );
        chosen
            .run()
            .succeeds()
            .prints(&["connection 1 (UDP port 50002)"]);
        // The ports that nobody chose are recorded too, as the packets have them.
        for connect in ["cm", "tcp"] {
            let trace = server.run(
                world,
                &format!("{pingpong} --rate 4 -C 4 -c 16 --connect {connect}"),
            );
            let ports = trace.json["client"]["udp_ports"].as_array().unwrap();
            let connections = trace.summary("client", "rx")["connections"]
                .as_array()
                .unwrap();
            let is_slow = |figures: &Value| figures["rtt_ns"]["min"].as_i64() >= Some(20_000_000);
            let expected = ports.iter().map(|port| port.as_u64().unwrap() % 4 == 2);
            assert!(
                connections.iter().map(is_slow).eq(expected),
                "{connect}: {ports:?} {connections:?}"
            );
        }
    });
}

#[test]
#[ignore = "needs two lab hosts"]
fn one_dead_path_is_named_and_stops_no_other() {
    on_rxe(7565, |world, server| {
        // One of two links: most first runs, whose ports nobody chooses, have a connection on it.
        let _dead = Netem::only_for(world, &from_port(1, 1), "loss 100%");
        check(world, server, "--paths 3 --udp-port 49154", Some("paths"))
            .prints(&["1 dead", "--udp-port 49155"]);
        assert_eq!(ports_with(world, "fail"), [49_155]);
        assert_eq!(ports_with(world, "pass"), [49_154, 49_156]);
    });
}

#[test]
#[ignore = "needs two lab hosts"]
fn one_path_that_drops_large_packets_is_named() {
    on_rxe(7566, |world, server| {
        let [port] = from_port(49_153, 0xffff);
        let large = [format!("{port} match {}", ip_length_has_bit(0x1000))];
        let _dropping = Netem::only_for(world, &large, "loss 100%");
        check(world, server, "--paths 2", Some("paths")).prints(&["1 dropping large packets"]);
        assert_eq!(ports_with(world, "fail"), [49_153]);
    });
}
