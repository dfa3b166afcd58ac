//! Hosts with more than one NIC: rails, and the port that is used when none is chosen. Neither depends on the
//! driver, so they are tested only with Soft-RoCE.

mod by_hand;

use super::{RemoteServer, run_on_first_host, start_on_first_host};
use crate::support::{CQTRACE, Finished, TestBed, World, number};

const QUICK: &str = "--pattern pingpong -C 5 --wait event --timeout 30s";

/// Interfaces and devices that a test adds to both hosts. They are removed on drop.
struct ExtraNics<'a> {
    world: &'a World,
    removal: String,
}

impl<'a> ExtraNics<'a> {
    /// Each is a name, the arguments of `ip link add` that make it, and a /24. The host's number ends its address.
    fn add(world: &'a World, nics: &[(&str, &str, &str)]) -> Self {
        let mut script = String::new();
        let mut removal = String::new();
        for (name, kind, subnet) in nics {
            script += &format!(
                "ip link add {name} {kind}; ip address add {subnet}.$LAB_HOST/24 dev {name}
                 ip link set {name} up; rdma link add {name} type rxe netdev {name}\n"
            );
            removal += &format!("rdma link delete {name}; ip link delete {name}\n");
        }
        let nics = Self { world, removal };
        nics.on_both_hosts(&script);
        nics
    }

    fn on_both_hosts(&self, script: &str) {
        self.world.command("sh -ec").arg(script).run().succeeds();
        run_on_first_host(script);
    }
}

impl Drop for ExtraNics<'_> {
    fn drop(&mut self) {
        // A second panic would abort all the tests.
        if std::thread::panicking() {
            start_on_first_host("remove-nics", &self.removal);
            self.world.command("sh -c").arg(&self.removal).run();
        } else {
            self.on_both_hosts(&self.removal);
        }
    }
}

/// Ranks 0 and 1 are on this host, and 2 and 3 on the first, in the opposite order of rails.
fn run_on_rails(world: &World, name: &str, flags: &str) -> (Finished, Vec<String>) {
    let mesh = format!("mesh --ranks 4 {QUICK} {flags} --out /lab/{name}");
    start_on_first_host(
        name,
        &format!(
            "{CQTRACE} {mesh} --rank 2 --device rail1 & {CQTRACE} {mesh} --rank 3 --device rail0"
        ),
    );
    let [first, second] = [0, 1].map(|rank| {
        world
            .cqtrace(&format!("{mesh} --rank {rank} --device rail{rank}"))
            .spawn()
    });
    let finished = first.finish();
    second.finish().succeeds();
    let rows = world.sheet(&format!("/lab/{name}/summary.csv"));
    let pairs = rows.iter().map(|row| {
        format!(
            "{} {} {}",
            number(row, "from"),
            number(row, "to"),
            row["status"]
        )
    });
    (finished, pairs.collect())
}

#[test]
#[ignore = "needs two lab hosts"]
fn rails_pairs_like_with_like_and_leaves_out_each_hosts_own_pairs() {
    let world = World::new();
    if world.bed != TestBed::Rxe {
        return;
    }
    // These are tunnels because the addresses of a VLAN or a macvlan would belong to the cable's own device.
    let tunnel = |id| format!("type vxlan id {id} remote 192.0.2.$((3 - LAB_HOST)) dstport 4789");
    let _nics = ExtraNics::add(
        &world,
        &[
            ("rail0", &tunnel(1), "198.51.100"),
            ("rail1", &tunnel(2), "203.0.113"),
        ],
    );
    let (finished, pairs) = run_on_rails(&world, "rails", "--rails --require messages==5");
    let finished = finished.succeeds().prints(&["every pair on the same rail"]);
    assert_eq!(
        pairs,
        [
            "0 3 complete",
            "1 2 complete",
            "2 1 complete",
            "3 0 complete"
        ]
    );
    assert!(!finished.stdout.contains("Caution"), "{}", finished.stdout);

    let (finished, pairs) = run_on_rails(&world, "incast", "--rails --topology incast --target 1");
    let finished = finished.succeeds();
    assert_eq!(pairs, ["2 1 complete"]);
    assert!(
        !finished.stdout.contains("no run from or to it"),
        "{}",
        finished.stdout
    );
}

#[test]
#[ignore = "needs two lab hosts"]
fn the_default_port_stays_the_first_and_a_faster_one_is_named() {
    let world = World::new();
    if world.bed != TestBed::Rxe {
        return;
    }
    // The kernel rates the cable at 2.5 Gb/s, and a veth at 10.
    let nics = ExtraNics::add(
        &world,
        &[("fast", "type veth peer name far_end", "198.51.100")],
    );
    nics.on_both_hosts("ip link set far_end up");
    let first = "rxe0";
    let warning = [
        "was used by default, and fast (",
        "10.0 Gb/s) is faster",
        "use `--device fast`",
    ];

    let run = |flags: &str| {
        world
            .cqtrace(&format!("run {QUICK} --csv t.csv {flags}"))
            .run()
            .succeeds()
    };
    run("--loopback").says(&warning);
    assert!(
        world.trace().has_warning("slower-port") && world.trace().json["client"]["device"] == first
    );
    run(&format!("--loopback --device {first}"));
    assert!(!world.trace().has_warning("slower-port"));
    world
        .cqtrace(&format!("sweep --loopback {QUICK} --out s"))
        .run()
        .succeeds()
        .says(&warning);

    // A server that stayed would keep the device open, and so delay its removal.
    world
        .command("sh -c")
        .arg("echo 192.0.2.1 first-host >> /etc/hosts")
        .run()
        .succeeds();
    for (port, host, warns) in [(7530, "first-host", true), (7531, "192.0.2.1", false)] {
        start_on_first_host(port, &format!("{CQTRACE} serve -p {port} --once"));
        RemoteServer { port }.wait_for("listening");
        run(&format!("{host} -p {port}"));
        assert_eq!(world.trace().has_warning("slower-port"), warns, "{host}");
    }

    let mesh = format!("mesh --ranks 2 {QUICK} --out /lab/default");
    start_on_first_host("default", &format!("{CQTRACE} {mesh} --rank 1"));
    world
        .cqtrace(&format!("{mesh} --rank 0"))
        .run()
        .succeeds()
        .says(&warning)
        .says(&[
            &format!("rank 0 (lab2 {first}): "),
            "the first of 2 such ranks",
        ]);
}
