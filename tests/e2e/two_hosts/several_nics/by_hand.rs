//! Two hosts that reach each other over a management network, which carries no RDMA.

use super::ExtraNics;
use crate::support::{CQTRACE, TestBed, Trace, World};
use crate::two_hosts::{Netem, RemoteServer, run_on_first_host, start_on_first_host};

/// Adds the management network, 198.51.100.0/24.
fn management_network(world: &World) -> ExtraNics<'_> {
    let nics = ExtraNics {
        world,
        removal: "ip link delete mgmt".to_owned(),
    };
    nics.on_both_hosts(
        "ip link add mgmt type vxlan id 9 remote 192.0.2.$((3 - LAB_HOST)) dstport 4789
         ip address add 198.51.100.$LAB_HOST/24 dev mgmt; ip link set mgmt up",
    );
    nics
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_management_address_is_enough_and_the_paths_settings_reach_the_wire() {
    let world = World::new();
    if world.bed != TestBed::Rxe {
        return;
    }
    let _network = management_network(&world);
    let port = 7560;
    start_on_first_host(port, &format!("{CQTRACE} serve --tcp -p {port}"));
    RemoteServer { port }.wait_for("listening");
    let run = |flags: &str| {
        let line = format!("run 198.51.100.1 -p {port} -C 5 --wait event --csv t.csv {flags}");
        world.cqtrace(&line).run()
    };
    run("")
        .exits(1)
        .says(&["RDMA interface", "`serve --tcp` and `--connect tcp`"]);
    run("--connect tcp -c 2 -S 16k --verify")
        .succeeds()
        .prints(&["(192.0.2.2) to GID", "(192.0.2.1)"]);
    world.trace().assert_complete(Trace::BOTH_WAYS, 2, 5);

    // Entry 0 is the link-local address, which needs no address to have been set.
    run("--connect tcp --gid-index 0")
        .succeeds()
        .prints(&["GID 0 (fe80::"]);

    // A port with a smaller MTU limits the path, instead of dropping its packets.
    run_on_first_host("ip link set eth0 mtu 1500");
    let finished = run("--connect tcp -S 16k --verify");
    run_on_first_host("ip link set eth0 mtu 4200");
    finished.succeeds().prints(&["MTU 1024"]);

    // Flow label 5 gives UDP source port 0xc005.
    let dead_path = Netem::only_for(&world, &["ip sport 49157 0xffff".to_owned()], "loss 100%");
    run("--connect tcp --flow-label 6").succeeds();
    run("--connect tcp --flow-label 5")
        .exits(1)
        .says(&["RDMA packets do not pass", "4791"]);
    drop(dead_path);

    let mesh = "mesh --connect tcp --subnet 198.51.100.0/24 --ranks 2 -C 5 --wait event --timeout 30s \
                --out /lab/by-hand";
    start_on_first_host("by-hand", &format!("{CQTRACE} {mesh} --rank 1"));
    world.cqtrace(&format!("{mesh} --rank 0")).run().succeeds();
    let rows = world.sheet("/lab/by-hand/summary.csv");
    assert_eq!(
        rows.iter()
            .filter(|row| row["status"] == "complete")
            .count(),
        2
    );
}
