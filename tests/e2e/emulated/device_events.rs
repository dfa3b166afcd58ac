//! A port that flaps, a bond that fails over, and a device that fails.

use std::fs::File;
use std::io::Write;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use serde_json::Value;

use crate::everywhere::serving::LONG_RUN;
use crate::everywhere::signals::timeout;
use crate::support::{CQTRACE, Command, Process, Server, Trace, World, released_program};

/// Two seconds of messages, which is the time that a test has to cause its events.
const PACED: &str = "--rate 100 -C 200 --wait event";

/// The pipe through which one process is given events.
struct EventPipe {
    name: &'static str,
    file: File,
}

impl EventPipe {
    fn new(world: &World, name: &'static str) -> Self {
        let path = world.path(name);
        nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
        // A pipe that is also open for reading needs no other reader yet.
        let file = File::options().read(true).write(true).open(path).unwrap();
        Self { name, file }
    }

    fn given_to(&self, command: Command) -> Command {
        command.nic("EVENTS", self.name)
    }

    fn cause(&self, event: &str, process: &mut Process) {
        writeln!(&self.file, "{event}").unwrap();
        process.wait_for(&format!("emulated-nic: event {event}"));
    }
}

fn events<'a>(trace: &'a Trace, side: &str) -> &'a [Value] {
    trace.json[side]["device_events"].as_array().unwrap()
}

fn kinds<'a>(trace: &'a Trace, side: &str) -> Vec<&'a str> {
    let kind = |event: &'a Value| event["kind"].as_str().unwrap();
    events(trace, side).iter().map(kind).collect()
}

#[test]
fn each_ends_events_are_named_and_timed_in_a_run_that_outlives_them() {
    let world = World::emulated();
    let [at_client, at_server] = ["client", "server"].map(|name| EventPipe::new(&world, name));
    let mut server = Server::start(at_server.given_to(world.server("")));
    let mut client = at_client.given_to(world.client(&server, PACED)).spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    std::thread::sleep(std::time::Duration::from_millis(200));
    let unix_ns = || std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64;
    let caused = unix_ns();
    at_server.cause("port-flap", &mut server.process);
    at_client.cause("failover", &mut client);
    client.finish().succeeds().says(&[
        "on the client, a failover changed the bond's hardware address at ",
        "on the server, the port went down at ",
        "then the port came up at ",
    ]);
    let trace = world.trace();
    trace.assert_complete(Trace::BOTH_WAYS, 1, 200);
    assert!(trace.has_warning("device-events"));
    assert_eq!(kinds(&trace, "client"), ["address-change"]);
    assert_eq!(kinds(&trace, "server"), ["port-down", "port-up"]);
    // Both ends share this host's real-time clock, which so gives the true place on the timeline.
    let started = trace.json["started_unix_ns"].as_i64().unwrap();
    for event in [&events(&trace, "client")[0], &events(&trace, "server")[0]] {
        let [at, unix] = ["at_ns", "unix_ns"].map(|key| event[key].as_i64().unwrap());
        assert!(
            unix >= caused && (started + at - unix).abs() < 50_000_000,
            "{event} {started}"
        );
    }
    world
        .cqtrace("report t.csv")
        .run()
        .succeeds()
        .says(&["on the server, the port went down at "]);

    // What happens while the server is idle is no part of its next run.
    at_server.cause("failover", &mut server.process);
    writeln!(&at_server.file, "port-flap").unwrap();
    at_server.cause("port-up", &mut server.process);
    let trace = world.run(&server, "-C 5");
    assert!(kinds(&trace, "server").is_empty() && !trace.has_warning("device-events"));
}

#[test]
fn every_run_of_a_server_gets_its_ports_events() {
    let world = World::emulated();
    let pipe = EventPipe::new(&world, "events");
    let mut server = Server::start(pipe.given_to(world.server("")));
    let clients = [(); 2].map(|()| {
        let mut client = world
            .cqtrace(&format!(
                "run 127.0.0.1 -p {} {LONG_RUN} --wait event",
                server.port
            ))
            .spawn();
        client.wait_until_polling();
        client
    });
    pipe.cause("port-flap", &mut server.process);
    for client in clients {
        client.signal(Signal::SIGINT);
        client
            .finish()
            .exits(130)
            .says(&["on the server, the port went down"]);
    }
}

#[test]
fn a_fatal_device_or_a_port_that_stays_down_is_named_by_the_end_that_has_it() {
    for (event, side, named) in [
        (
            "fatal",
            "client",
            "the client's RDMA device reported a fatal error",
        ),
        (
            "fatal",
            "server",
            "the server's RDMA device reported a fatal error",
        ),
        (
            "port-down",
            "client",
            "on the client, the port went down at ",
        ),
        ("port-down", "server", "on the server, the port went down"),
    ] {
        let world = World::emulated();
        let pipe = EventPipe::new(&world, "events");
        let at = |end, command| {
            if end == side {
                pipe.given_to(command)
            } else {
                command
            }
        };
        let mut server = Server::start(at("server", world.server("")));
        let flags = format!("{LONG_RUN} --wait event --timeout {}s", timeout().as_secs());
        let mut client = at("client", world.client(&server, &flags)).spawn();
        client.wait_until_polling();
        server.process.wait_until_polling();
        std::thread::sleep(std::time::Duration::from_millis(200));
        if side == "server" {
            pipe.cause(event, &mut server.process);
            server.process.wait_for(named);
            client.finish().exits(1);
        } else {
            pipe.cause(event, &mut client);
            client.finish().exits(1);
            let trace = world.trace();
            let error = trace.json["error"].as_str().unwrap();
            assert!(error.contains(named), "{error}");
            assert_eq!(kinds(&trace, "client").len(), 1);
        }
    }
}

#[test]
fn an_ends_events_are_kept_with_a_peer_of_the_first_release() {
    let Some(released) = released_program() else {
        return;
    };
    for (client, server, side) in [
        (CQTRACE, &*released, "client"),
        (&released, CQTRACE, "server"),
    ] {
        let world = World::emulated();
        let pipe = EventPipe::new(&world, "events");
        let at = |end, command| {
            if end == side {
                pipe.given_to(command)
            } else {
                command
            }
        };
        let mut server =
            Server::start(at("server", world.command(&format!("{server} serve -p 0"))));
        let run = format!(
            "{client} run 127.0.0.1 -p {} {PACED} --csv t.csv",
            server.port
        );
        let mut client = at("client", world.command(&run)).spawn();
        client.wait_until_polling();
        let ours = if side == "client" {
            &mut client
        } else {
            &mut server.process
        };
        pipe.cause("port-flap", ours);
        client
            .finish()
            .succeeds()
            .says(&[&format!("on the {side}, the port went down")]);
        assert!(world.trace().has_warning("device-events"));
    }
}
