//! Connecting to the server, and the errors when the other end is absent or is another program.

mod over_tcp;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use cqtrace::internals::{
    ChannelSettings, CmEvent, CmEventKind, CmId, Device, DialOutcome, DialRequest, Dialer,
    EventChannel, MessageChannel, Pd, PortSpace, QpOwner, QpType, Route,
};
use nix::sys::signal::Signal;

use super::signals::{reaction, timeout};
use crate::support::{Server, TestBed, Trace, World, eventually, has_tool, seconds};

#[test]
fn the_client_may_start_first_and_once_ends_the_server() {
    let world = World::new();
    let client = world
        .cqtrace(&format!(
            "run {} -p 7480 -C 5 --timeout 60s --csv t.csv",
            world.bed.ipv6()
        ))
        .spawn();
    let head_start_ms = if world.bed == TestBed::Emulator {
        300
    } else {
        1300
    };
    std::thread::sleep(Duration::from_millis(head_start_ms));
    world.cqtrace("serve -p 7480 --once").run().succeeds();
    client.finish().succeeds();
    world.trace().assert_complete(Trace::BOTH_WAYS, 1, 5);
    assert_eq!(world.trace().json["server"]["address"], world.bed.ipv6());
}

#[test]
fn a_device_can_be_chosen_by_name_at_both_ends() {
    let world = World::new();
    let name = match world.bed {
        TestBed::Emulator => "emulated_mlx5",
        TestBed::Rxe => "rxe0",
        TestBed::Siw => "siw0",
    };
    let server = world.serve(&format!("-d {name}"));
    assert_eq!(
        world.run(&server, &format!("-d {name}:1 -C 1")).json["client"]["device"],
        name
    );
    world
        .client(&server, "-d mlx5_9")
        .run()
        .exits(1)
        .says(&["no RDMA device called mlx5_9", name]);
}

#[test]
fn an_absent_server_and_a_taken_port_are_explained() {
    let world = World::new();
    let absent = world
        .cqtrace(&format!(
            "run {} -p 7481 --timeout 300ms --csv t.csv",
            world.bed.ipv4()
        ))
        .run();
    absent
        .exits(1)
        .says(&["nobody is listening", "port 7481", "cqtrace serve"]);
    assert_eq!(world.trace().json["status"], "failed");
    let server = world.serve("");
    for bind_flag in [String::new(), format!("-b {}", world.bed.ipv4())] {
        world
            .cqtrace(&format!("serve -p {} {bind_flag}", server.port))
            .run()
            .exits(1)
            .says(&["is in use", "--port"]);
    }
}

#[test]
fn a_server_frozen_before_the_run_is_given_up_on() {
    let world = World::new();
    let server = world.serve("");
    server.process.signal(Signal::SIGSTOP);
    let finished = world
        .client(&server, &format!("--timeout {}", seconds(1)))
        .run()
        .exits(1)
        .says(&["did not answer", "frozen"]);
    assert!(finished.waited < reaction(), "{:?}", finished.waited);
    server.process.signal(Signal::SIGCONT);
    world
        .run(&server, "-C 1")
        .assert_complete(Trace::BOTH_WAYS, 1, 1);
}

#[test]
fn a_server_frozen_among_the_connections_is_given_up_on() {
    let world = World::new();
    // The emulator connects too fast for a signal from outside to arrive in time, so there the
    // server stops itself.
    let mut server = Server::start(
        world
            .server("")
            .nic("FAULT", "signal-at-call=100:number=19"),
    );
    let client = world
        .client(
            &server,
            &format!("-c 200 -C 1 --timeout {}s", timeout().as_secs()),
        )
        .spawn();
    if world.bed == TestBed::Emulator {
        server.process.wait_for(" struck ");
    } else {
        let maps = format!("/proc/{}/maps", server.process.id());
        eventually("twenty queues", || {
            let maps = std::fs::read_to_string(&maps).unwrap();
            (maps.matches("uverbs").count() > 20).then_some(())
        });
        server.process.signal(Signal::SIGSTOP);
    }
    let finished = client.finish().exits(1).says(&[
        "while making the connections",
        "connection ",
        "was not made yet",
    ]);
    assert!(
        finished.waited < reaction() && world.trace().json["status"] == "failed",
        "{:?}",
        finished.waited
    );
    if world.bed != TestBed::Emulator {
        server.process.signal(Signal::SIGCONT);
        world
            .run(&server, "-C 1")
            .assert_complete(Trace::BOTH_WAYS, 1, 1);
    }
}

#[test]
fn a_plan_beyond_the_device_is_refused_with_what_fits() {
    let world = World::new();
    let server = world.serve("");
    world
        .client(&server, "-c 1000 --depth 1M")
        .run()
        .exits(1)
        .says(&["--depth 1048576 is beyond", "or less"]);
    world
        .client(&server, "--inline 1024")
        .run()
        .exits(1)
        .says(&["--inline 1024 is beyond", "or less"]);
    world
        .client(&server, "--comp-vector 4000")
        .run()
        .exits(1)
        .says(&["completion vectors"]);
}

#[test]
fn other_programs_are_named_as_such_at_either_end() {
    if !has_tool("ucmatose") || !has_tool("rping") {
        return;
    }
    let world = World::new();
    let mut server = world.serve("");
    let address = world.bed.ipv4();
    for client in [
        format!("ucmatose -s {address}"),
        format!("rping -c -C 1 -a {address}"),
    ] {
        assert_ne!(
            world
                .command(&format!("{client} -p {}", server.port))
                .run()
                .status,
            Some(0)
        );
    }
    eventually("the log", || {
        let log = server.process.stderr();
        (log.matches("the client is not cqtrace").count() == 2).then_some(())
    });
    world.run(&server, "-C 1");
    assert!(!server.process.has_ended());

    for (listener, port) in [
        ("ucmatose".to_owned(), 7482),
        (format!("rping -s -a {address}"), 7483),
    ] {
        let _listener = world.command(&format!("{listener} -p {port}")).spawn();
        world
            .cqtrace(&format!("run {address} -p {port}"))
            .run()
            .exits(1)
            .says(&["is not cqtrace", "cqtrace serve"]);
    }
}

const VERSION_2: &[u8] = b"CQTR\x02\x00 and whatever follows in it";

fn next_event(channel: &Arc<EventChannel>) -> CmEvent {
    loop {
        if let Some(event) = channel.next_event().unwrap() {
            return event;
        }
        cqtrace::internals::wait_for_input([channel.as_fd()], Duration::from_secs(1)).unwrap();
    }
}

/// Acts as a release with protocol version 2, first as a server and then as a client.
fn speak_version_2(server: std::net::SocketAddr) {
    let channel = EventChannel::new().unwrap();
    let mut listen_address = server;
    listen_address.set_port(7484);
    let listener = CmId::new(&channel, PortSpace::Tcp).unwrap();
    listener.listen_on(listen_address).unwrap();
    let request = next_event(&channel);
    assert!(request.private_data.starts_with(b"CQTR\x01\x00"));
    let CmEventKind::ConnectRequest(id) = request.kind else {
        panic!("not a request")
    };
    id.reject(VERSION_2);

    let mut dialer = Dialer::new(&channel, Duration::from_secs(5));
    let mut connection = None;
    let mut prepare = |(), id: &Arc<CmId>| {
        let settings = ChannelSettings {
            name: "",
            message_bytes: 8,
            dialled: true,
            channel: None,
            label: 0,
        };
        let pd = Pd::new(&Device::of(id)?)?;
        let qp = connection
            .insert(MessageChannel::new(
                QpOwner::Cm(id.clone()),
                &pd,
                &settings,
            )?)
            .qp()
            .clone();
        Ok(DialRequest {
            qp,
            private_data: VERSION_2.to_vec(),
            outstanding_reads: 0,
        })
    };
    let route = Route {
        udp_port: None,
        qp_type: QpType::Rc,
        port_space: PortSpace::Tcp,
        from: None,
        to: server,
        tos: None,
        ack_timeout: None,
    };
    dialer.start((), route).unwrap();
    let mut outcome = None;
    while outcome.is_none() {
        outcome = dialer.advance(next_event(&channel), &mut prepare).unwrap();
    }
    let Some(DialOutcome::Refused { event, .. }) = outcome else {
        panic!("version 2 was accepted")
    };
    assert!(event.private_data.starts_with(b"CQTR\x01\x00"));
}

#[test]
fn another_protocol_version_is_named_at_either_end() {
    // The version 2 peer is this same test, run in a child process that has the bed's libraries.
    if let Ok(server) = std::env::var("SERVER_FOR_VERSION_2") {
        return speak_version_2(server.parse().unwrap());
    }
    let world = World::new();
    let mut server = world.serve("");
    let address = world.bed.ipv4();
    let version_2_peer = world.command(&format!(
        "{} another_protocol_version_is_named",
        std::env::current_exe().unwrap().display()
    ));
    let version_2_peer = version_2_peer
        .env("SERVER_FOR_VERSION_2", format!("{address}:{}", server.port))
        .spawn();
    world
        .cqtrace(&format!("run {address} -p 7484 --timeout 60s"))
        .run()
        .exits(1)
        .says(&["version 2", "version 1", "same release"]);
    server
        .process
        .wait_for("the client speaks version 2 of cqtrace's protocol, and this end version 1");
    version_2_peer.finish().succeeds().prints(&["1 passed"]);
}
