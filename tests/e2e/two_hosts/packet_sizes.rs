//! Ports with different MTUs, and a path that drops large packets.

use super::{Netem, RemoteServer, ip_length_has_bit, start_on_first_host};
use crate::support::{TestBed, Trace, World, eventually};

/// Sets one host's interface MTU to 1500 until dropped, which makes its RoCE MTU 1024.
pub struct SmallMtu<'a> {
    world: &'a World,
    is_on_server: bool,
}

impl<'a> SmallMtu<'a> {
    pub fn new(world: &'a World, is_on_server: bool) -> Self {
        let small = Self {
            world,
            is_on_server,
        };
        small.set(1500);
        small
    }

    fn set(&self, mtu: u32) {
        let command = format!("ip link set eth0 mtu {mtu}");
        if !self.is_on_server {
            self.world.command(&command).run().succeeds();
            return;
        }
        let name = format!("mtu-{}", fastrand::u32(..));
        start_on_first_host(&name, &format!("{command} && echo set"));
        eventually("the MTU", || {
            std::fs::read_to_string(format!("/lab/{name}.job.out"))
                .ok()
                .filter(|output| output == "set\n")
        });
    }
}

impl Drop for SmallMtu<'_> {
    fn drop(&mut self) {
        self.set(4200);
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn differing_mtus_run_what_fits_and_are_named_for_the_rest() {
    let world = World::new();
    let server = RemoteServer::serve(7530, "");
    for is_on_server in [true, false] {
        let _small = SmallMtu::new(&world, is_on_server);
        let trace = server.run(&world, "");
        trace.assert_complete(Trace::BOTH_WAYS, 1, 1000);
        assert_eq!(trace.has_warning("mtu-mismatch"), world.bed == TestBed::Rxe);

        let (client_mtu, server_mtu, smaller) = if is_on_server {
            (4096, 1024, "server")
        } else {
            (1024, 4096, "client")
        };
        let both_mtus =
            format!("the client's RoCE MTU is {client_mtu} and the server's is {server_mtu}");
        let remedy = format!("`ip link set DEV mtu 4200` on the {smaller}");
        let large = server.client(&world, "-S 64k -C 5").run();
        // iWARP is not affected, because TCP negotiates the smaller segment size.
        if is_on_server && world.bed == TestBed::Rxe {
            large.exits(1).says(&[&both_mtus, &remedy, "--size 1024"]);
        } else {
            large.succeeds();
        }
        if world.bed == TestBed::Rxe {
            server
                .client(&world, "--transport ud -S 2k")
                .run()
                .exits(1)
                .says(&[&both_mtus, &remedy]);
        }
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_path_that_drops_large_packets_is_named_and_loses_no_records() {
    let world = World::new();
    let server = RemoteServer::serve(7531, "");
    let _dropping = Netem::only_for(
        &world,
        &[0x800, 0x1000, 0x2000, 0x4000, 0x8000].map(ip_length_has_bit),
        "loss 100%",
    );
    let diagnosis = [
        "small packets pass and large ones do not",
        "1 KiB gets through",
        "a switch's MTU is the usual cause",
    ];
    let mut cases = vec!["-S 64k", "-S 64k --op write --pattern stream"];
    if world.bed == TestBed::Rxe {
        // The first ends in RETRY_EXC_ERR, before the timeout.
        cases.extend(["-S 4k --ack-timeout 12", "-S 4k --transport ud -C 100k"]);
    }
    for flags in cases {
        let finished = server
            .client(
                &world,
                &format!("{flags} --depth 4 --wait event --timeout 2s"),
            )
            .run()
            .exits(1)
            .says(&diagnosis);
        assert!(
            !finished.stderr.contains("pause frames"),
            "{}",
            finished.stderr
        );
    }
    let trace = server.run(&world, "--pattern pingpong -C 200 --wait event");
    trace.assert_complete(Trace::BOTH_WAYS, 1, 200);
    assert!(trace.has_warning("large-packets-dropped"));
}
