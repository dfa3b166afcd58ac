//! What the real kernel and librdmacm make of a port that flaps, a second NIC, a stuck ibacm, and XRC's ToS.

use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use cqtrace::internals::{CmEventKind, CmId, EventChannel};
use nix::sys::signal::Signal;

use super::{lab, shell};
use crate::everywhere::serving::LONG_RUN;
use crate::support::{Server, TestBed, Trace, World, eventually};

/// Two more NICs, joined by a cable: `nic1` at 198.51.100.1 and `nic2` at 198.51.100.2. They are removed on drop.
struct TwoNics<'a>(&'a World);

impl<'a> TwoNics<'a> {
    fn add(world: &'a World) -> Self {
        let driver = if world.bed == TestBed::Rxe {
            "rxe"
        } else {
            "siw"
        };
        let script = format!(
            "ip link add nic1 type veth peer name nic2
             for n in 1 2; do ip address add 198.51.100.$n/24 dev nic$n; ip link set nic$n up; done
             for n in 1 2; do rdma link add nic$n type {driver} netdev nic$n; done"
        );
        shell(world, &script);
        Self(world)
    }
}

impl Drop for TwoNics<'_> {
    fn drop(&mut self) {
        let script = "rdma link delete nic1; rdma link delete nic2; ip link delete nic1
                      cd /proc/sys/net/ipv4/conf/all; echo 0 > accept_local; echo 0 > arp_ignore";
        self.0.command("sh -c").arg(script).run();
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_port_that_flaps_is_named_at_both_ends() {
    let world = lab();
    let _nics = TwoNics::add(&world);
    let mut server = world.serve("--device nic1");
    let port = server.port;
    let mut client = world
        .cqtrace(&format!(
            "run 198.51.100.1 -p {port} {LONG_RUN} --wait event --timeout 3s --csv t.csv"
        ))
        .spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();
    shell(&world, "ip link set nic1 down; ip link set nic1 up");
    // Whether the run outlives the flap is up to the driver.
    if !client.has_ended() {
        client.signal(Signal::SIGINT);
    }
    let finished = client.finish().says(&["on the client, the port went down"]);
    let trace = world.trace();
    assert!(trace.has_warning("device-events"));
    let events = trace.json["client"]["device_events"].as_array().unwrap();
    assert!(events.iter().any(|event| event["kind"] == "port-down"));
    // If the control connection broke, only the server's own log can name its event.
    let on_the_server = "on the server, the port went down";
    if trace.has_warning("no-peer-records") {
        server.process.wait_for(on_the_server);
    } else {
        finished.says(&[on_the_server]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_tentative_ipv6_address_does_not_stop_a_server() {
    let world = lab();
    let _nics = TwoNics::add(&world);
    shell(
        &world,
        "echo 1000 > /proc/sys/net/ipv6/conf/nic1/dad_transmits
         ip address add 2001:db8:1::1/64 dev nic1",
    );
    let server = world.serve("--device nic1");
    world
        .cqtrace(&format!("run 198.51.100.1 -p {} -C 5", server.port))
        .run()
        .succeeds();
    if world.bed == TestBed::Siw {
        world
            .cqtrace("serve -b 2001:db8:1::1")
            .run()
            .exits(1)
            .says(&["has not passed IPv6's duplicate address detection"]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn the_sysctls_that_a_second_nic_of_this_host_needs_are_named_and_suffice() {
    let world = lab();
    let _nics = TwoNics::add(&world);
    let server = world.serve("--device nic2");
    let port = server.port;
    let run = |timeout: &str| {
        let flags = format!("--device nic1 -C 5 --wait event --timeout {timeout}");
        world
            .cqtrace(&format!("run 198.51.100.2 -p {port} {flags}"))
            .run()
    };
    let failed = run("1s").exits(1).says(&["both addresses are this host's"]);
    let advised = failed.stderr.split('`').nth(1).unwrap();
    shell(
        &world,
        &format!(
            "busybox {}; ip neighbour flush all",
            advised.replace("sysctl", "sysctl -w")
        ),
    );
    // The first request can be lost, and the kernel sends it again after about 4 s.
    run("20s").succeeds();
}

#[test]
#[ignore = "needs the lab"]
fn a_device_that_a_container_was_not_given_is_named_and_no_limit_is_blamed() {
    let world = lab();
    let _nics = TwoNics::add(&world);
    let script = "mkdir given; mount -t tmpfs none given; cp -a /dev/infiniband/* given
        rm given/$(grep -lx nic1 /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5)
        mount --bind given /dev/infiniband; exec $CQTRACE run 198.51.100.1 --timeout 2s";
    world
        .command("unshare --mount sh -ec")
        .arg(script)
        .run()
        .exits(1)
        .says(&["198.51.100.1 is reached through an RDMA device that this process cannot open"]);
}

#[test]
#[ignore = "needs the lab"]
fn a_request_that_the_kernel_rejects_is_not_blamed_on_the_program_alone() {
    let world = lab();
    // Only InfiniBand's connection manager, which RoCE uses, gives such a rejection.
    if world.bed == TestBed::Siw {
        return;
    }
    let _nics = TwoNics::add(&world);
    shell(&world, "ip address add 198.51.100.3/24 dev nic1");
    let server = world.serve("-b 198.51.100.1");
    world
        .cqtrace(&format!("run 198.51.100.3 -p {} --timeout 2s", server.port))
        .run()
        .exits(1)
        .says(&[
            "kernel did not pass the request on",
            "its --bind or --device",
        ]);
}

#[test]
#[ignore = "needs the lab"]
fn an_ibacm_that_never_answers_is_given_up_on() {
    const SOCKET: &str = "/run/ibacm.sock";
    let world = lab();
    // librdmacm does not ask it on iWARP.
    if world.bed == TestBed::Siw {
        return;
    }
    let server = world.serve("");
    let stuck = UnixListener::bind(SOCKET).unwrap();
    let client = world
        .client(&server, "-c 4 -C 5 --wait event --timeout 3s")
        .spawn();
    stuck.set_nonblocking(true).unwrap();
    let (mut asked, _) = eventually("a connection to ibacm", || stuck.accept().ok());
    std::fs::remove_file(SOCKET).unwrap();
    client.finish().succeeds();
    world.trace().assert_complete(Trace::BOTH_WAYS, 4, 5);
    // A question has its length at offset 6.
    let mut questions = Vec::new();
    asked.read_to_end(&mut questions).unwrap();
    let length = u16::from_ne_bytes([questions[6], questions[7]]);
    assert_eq!(questions.len(), usize::from(length), "it was asked again");
}

/// Soft-RoCE has no XRC QPs, but rdma_cm makes their ids and routes on any RoCE device.
#[test]
#[ignore = "needs the lab"]
fn xrc_ids_are_made_and_take_a_tos_before_their_route_is_resolved() {
    let bed = lab().bed;
    if bed == TestBed::Siw {
        return;
    }
    let timeout = Duration::from_secs(10);
    let channel = EventChannel::new().unwrap();
    let next_event = || eventually("an event", || channel.next_event().unwrap()).kind;
    for host in [bed.ipv4(), bed.ipv6()] {
        let local = SocketAddr::new(host.parse().unwrap(), 0);
        let listener = CmId::xrc_receiver(&channel, local).unwrap();
        listener.listen().unwrap();
        let id = CmId::xrc_sender(&channel, local).unwrap();
        id.resolve_address(None, listener.local_address().unwrap(), timeout)
            .unwrap();
        assert!(matches!(next_event(), CmEventKind::AddressResolved));
        id.set_tos(104).unwrap();
        id.resolve_route(timeout).unwrap();
        assert!(matches!(next_event(), CmEventKind::RouteResolved));
        assert_eq!(id.path().unwrap().traffic_class, 104);
    }
}

#[test]
#[ignore = "needs the lab"]
fn two_nics_of_this_host_connect_by_hand_without_rdma_cms_device_file() {
    let world = lab();
    if world.bed == TestBed::Siw {
        return;
    }
    let _nics = TwoNics::add(&world);
    let without_cm = |line: &str| {
        let script = format!(
            "cd $(mktemp -d); mount -t tmpfs none $PWD; cd $PWD; cp -a /dev/infiniband/uverbs* .
             mount --bind . /dev/infiniband; cd {}; exec $CQTRACE {line}",
            world.path("").display()
        );
        world.command("unshare --mount sh -ec").arg(script)
    };
    let mut server = Server::start(without_cm("serve --tcp -p 0"));
    server.process.wait_for("without rdma_cm");
    let port = server.port;
    let run = |flags: &str| {
        without_cm(&format!(
            "run localhost -p {port} -C 5 --wait event --csv t.csv {flags}"
        ))
        .run()
    };
    run("")
        .exits(1)
        .says(&["cannot open rdma_cm", "--connect tcp"]);

    let between = "--connect tcp -d nic1 --peer-device nic2 -S 4k --verify";
    let failed = run(between)
        .exits(1)
        .says(&["both addresses are this host's"]);
    let advised = failed.stderr.split('`').nth(1).unwrap();
    let advised = advised.replace("sysctl", "sysctl -w");
    shell(
        &world,
        &format!("busybox {advised}; ip neighbour flush all"),
    );
    run(between)
        .succeeds()
        .prints(&["(198.51.100.1) to GID", "(198.51.100.2)"]);
    let trace = world.trace();
    trace.assert_complete(Trace::BOTH_WAYS, 1, 5);
    assert_eq!(
        [
            &trace.json["client"]["device"],
            &trace.json["server"]["device"]
        ],
        ["nic1", "nic2"]
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_link_local_address_takes_its_interface_from_the_device() {
    let world = lab();
    let address = shell(
        &world,
        "ip -6 -o addr show dev eth0 scope link | awk '{ sub(\"/.*\", \"\", $4); printf \"%s\", $4 }'",
    );
    let (device, listen, ways) = match world.bed {
        TestBed::Siw => ("siw0", "", &["cm"][..]),
        _ => ("rxe0", "--tcp", &["cm", "tcp"][..]),
    };
    let server = world.serve(listen);
    for connect in ways {
        let line = format!(
            "run {address} -p {} --connect {connect} -C 5 --wait event",
            server.port
        );
        world
            .cqtrace(&line)
            .run()
            .exits(2)
            .says(&["link-local", "--device"]);
        world
            .cqtrace(&format!("{line} -d {device}"))
            .run()
            .succeeds();
    }
}
