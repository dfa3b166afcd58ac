//! `serve --tcp` and `--connect tcp` on any device: limits, stray connections, sweeps and meshes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::everywhere::serving::LONG_RUN;
use crate::everywhere::signals::{reaction, start_long_run};
use crate::support::{Server, TestBed, Trace, World, eventually, number, stretched};

const TCP: &str = "--connect tcp --wait event";
/// The magic number, version 1, the purpose of a control connection, a run's id and an index.
const GREETING: &[u8] = b"CQTR\x01\0\0\0run's id\0\0\0\0";

/// `None` on iWARP, which has a test of its own.
fn world() -> Option<World> {
    Some(World::new()).filter(|world| world.bed != TestBed::Siw)
}

fn connect(world: &World, server: &Server) -> TcpStream {
    let stream = TcpStream::connect((world.bed.ipv4(), server.port)).unwrap();
    let deadline = stretched(Duration::from_secs(60));
    stream.set_read_timeout(Some(deadline)).unwrap();
    stream
}

fn frame(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

/// All that the server says before it closes the connection, which it may reset.
fn reply(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn iwarp_refuses_both_flags_by_name() {
    let world = match World::new() {
        world if world.bed == TestBed::Rxe => return,
        world => world,
    };
    let host = world.bed.ipv4();
    for (line, flag) in [
        (format!("serve --tcp -p 0 -b {host}"), "--tcp cannot"),
        (format!("run {host} --connect tcp"), "--connect tcp cannot"),
        (
            "run --loopback --connect tcp".to_owned(),
            "--connect tcp cannot",
        ),
    ] {
        let finished = world.cqtrace(&line).profile("iwarp").run();
        finished
            .exits(1)
            .says(&[flag, "iWARP connects only through rdma_cm"]);
    }
}

#[test]
fn tcp_is_off_unless_asked_for_and_then_both_ways_work() {
    let Some(world) = world() else { return };
    let without = world.serve("");
    let refused = world
        .client(&without, "--connect tcp --timeout 200ms")
        .run();
    refused
        .exits(1)
        .says(&["nobody is listening", "`cqtrace serve --tcp`"]);

    let server = Server::start(world.tcp_server(""));
    for (connect, has_index) in [("tcp", true), ("cm", false)] {
        let trace = world.run(
            &server,
            &format!("--connect {connect} --wait event -c 3 --threads 2 -C 20"),
        );
        trace.assert_complete(Trace::BOTH_WAYS, 3, 20);
        assert_eq!(trace.json["plan"]["connect"], connect);
        assert_eq!(trace.json["server"]["gid_index"].is_u64(), has_index);
        assert_eq!(trace.json["clock"]["method"], "probes");
    }
    let port = server.port;
    let second = world
        .cqtrace(&format!("serve --tcp -b {} -p {port}", world.bed.ipv4()))
        .run();
    second
        .exits(1)
        .says(&[&format!("TCP port {port} is in use")]);
}

#[test]
fn allow_and_the_limits_apply() {
    let Some(world) = world() else { return };
    let mut server = Server::start(world.tcp_server("--allow 198.51.100.0/24"));
    let refused = world.client(&server, TCP).run();
    refused
        .exits(1)
        .says(&["refused the connection", "--allow"]);
    server.process.wait_for("not among the server's --allow");

    let server = Server::start(world.tcp_server("--max-clients 1 --max-connections 8"));
    let refused = world.client(&server, &format!("{TCP} -c 9")).run();
    refused
        .exits(1)
        .says(&["on the server", "--max-connections"]);
    let mut first = world
        .client(&server, &format!("{LONG_RUN} --wait event"))
        .spawn();
    first.wait_until_polling();
    let refused = world.client(&server, TCP).run();
    refused
        .exits(1)
        .says(&["the server is full", "--max-clients"]);
}

#[test]
fn silent_stray_and_oversized_connections_cost_little_and_hold_up_no_run() {
    let Some(world) = world() else { return };
    let mut server = Server::start(world.tcp_server("--once --max-clients 1"));
    let idle = server.process.settled_usage();
    let oversized = [GREETING, &u32::MAX.to_le_bytes()].concat();
    let unreadable = [GREETING, &frame(b"\x1b[2J")].concat();
    for (bytes, reason) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], "is not cqtrace"),
        (b"6.06\0\0\0\0\0\0\0\0\0\0\0\0", "is perftest"),
        (b"CQTR\x02\0...............", "version 2"),
        (&oversized, "a frame of 4294967295 bytes"),
        (&unreadable, "offer is unreadable"),
    ] {
        let mut stray = connect(&world, &server);
        stray.write_all(bytes).unwrap();
        assert!(reply(stray).contains(reason), "{reason}");
        server.process.wait_for(reason);
    }

    // Every other one stops halfway through an offer.
    let silent: Vec<TcpStream> = (0..200)
        .map(|index| {
            let mut stream = connect(&world, &server);
            if index % 2 == 1 {
                stream
                    .write_all(&[GREETING, &frame(&[b' '; 100])[..50]].concat())
                    .unwrap();
            }
            stream
        })
        .collect();
    server.process.wait_for("128 connections are waiting");
    let flooded = server.process.settled_usage();
    assert_eq!(flooded.threads, idle.threads);
    assert!(flooded.descriptors <= idle.descriptors + 128, "{flooded:?}");
    world
        .run(&server, &format!("{TCP} -C 10"))
        .assert_complete(Trace::BOTH_WAYS, 1, 10);
    server.process.finish().succeeds();
    drop(silent);
}

#[test]
fn a_silent_connection_is_closed_and_so_is_one_that_oversteps_after_its_offer() {
    let Some(world) = world() else { return };
    let mut server = Server::start(world.tcp_server(""));
    let idle = server.process.settled_usage();
    let silent = connect(&world, &server);

    // A real client's offer is taken from a listener that never answers it.
    let recorder = TcpListener::bind((world.bed.ipv4(), 0)).unwrap();
    let port = recorder.local_addr().unwrap().port();
    let client = world
        .cqtrace(&format!(
            "run {} -p {port} {TCP} --timeout 1s",
            world.bed.ipv4()
        ))
        .spawn();
    recorder.set_nonblocking(true).unwrap();
    let (mut recorded, _) = eventually("the client", || recorder.accept().ok());
    client
        .finish()
        .exits(1)
        .says(&["did not answer in time", "`cqtrace serve --tcp`"]);
    let mut offer = Vec::new();
    recorded.read_to_end(&mut offer).unwrap();

    for (bytes, reason) in [
        (
            1_000_000u32.to_le_bytes().to_vec(),
            "a frame of 1000000 bytes",
        ),
        (frame(b"\x03\0\0\0\0\0\0\0\0"), "on the wrong connection"),
        (frame(&[0; 16_000]).repeat(140), "an overlong message"),
    ] {
        let mut stream = connect(&world, &server);
        // The server may close the connection before all of it is written.
        let _ = stream.write_all(&[&offer[..], &bytes].concat());
        reply(stream);
        server.process.wait_for(reason);
    }
    assert!(reply(silent).contains("no request within 10s"));
    eventually("the connections to be freed", || {
        let usage = server.process.usage();
        // The emulator starts a thread of its own, and opens a few descriptors, at its first use.
        (usage.descriptors <= idle.descriptors + 5 && usage.threads <= idle.threads + 1)
            .then_some(())
    });
    world.run(&server, &format!("{TCP} -C 1"));
}

#[test]
fn another_program_on_the_port_is_named_at_once() {
    let Some(world) = world() else { return };
    for (answer, reason) in [
        (&b"HTTP/1.1 400 Bad Request\r\n"[..], "is not cqtrace"),
        (b"6.06\0", "is perftest"),
    ] {
        let other = TcpListener::bind((world.bed.ipv4(), 0)).unwrap();
        let port = other.local_addr().unwrap().port();
        let client = world
            .cqtrace(&format!(
                "run {} -p {port} {TCP} --timeout 1h",
                world.bed.ipv4()
            ))
            .spawn();
        other.set_nonblocking(true).unwrap();
        let (mut stream, _) = eventually("the client", || other.accept().ok());
        stream.write_all(answer).unwrap();
        client.finish().exits(1).says(&[reason, "help: "]);
    }
}

#[test]
fn a_killed_or_frozen_server_fails_the_run_and_an_interrupted_client_has_both_halves() {
    let Some(world) = world() else { return };
    for (signal, reason) in [
        (Signal::SIGKILL, "disconnected"),
        (Signal::SIGSTOP, "silent"),
    ] {
        let mut server = Server::start(world.tcp_server(""));
        let client = start_long_run(&world, &mut server, &format!("{TCP} --ack-timeout 20"));
        server.process.signal(signal);
        let finished = client
            .finish()
            .exits(1)
            .says(&["while moving messages", reason]);
        assert!(finished.waited < reaction(), "{:?}", finished.waited);
        assert!(!world.trace().seqs("client", "tx", "ok").is_empty());
    }
    let mut server = Server::start(world.tcp_server(""));
    let client = start_long_run(&world, &mut server, TCP);
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
    assert!(!world.trace().seqs("server", "rx", "ok").is_empty());
}

#[test]
fn sweeps_and_meshes_connect_this_way_too() {
    let Some(world) = world() else { return };
    let server = Server::start(world.tcp_server(""));
    let host = world.bed.ipv4();
    let port = server.port;
    let sweep = format!("sweep {host} -p {port} {TCP} --mtu 256,1k -S 2k -C 5 --out s");
    world.cqtrace(&sweep).run().succeeds();
    let rows = world.sheet("s/summary.csv");
    let mtus: Vec<_> = rows
        .iter()
        .map(|row| (number(row, "mtu"), &*row["status"]))
        .collect();
    assert_eq!(mtus, [(256.0, "complete"), (1024.0, "complete")]);

    let rank = |rank: usize| {
        let flags =
            format!("--ranks 3 --rank {rank} -b {host} --timeout 30s --require messages==5");
        let mesh = world.cqtrace(&format!(
            "mesh {TCP} --pattern pingpong -C 5 --out m {flags}"
        ));
        mesh.nic("NO_CM", "1").spawn()
    };
    for rank in [0, 1, 2].map(rank) {
        rank.finish().succeeds();
    }
    let rows = world.sheet("m/summary.csv");
    assert_eq!(rows.iter().filter(|row| row["require"] == "met").count(), 6);
}
