//! Planted causes on Soft-RoCE. Each is planted on this host, so the ends swap places as needed.

use std::io::Write;
use std::process::Stdio;
use std::thread::sleep;

use serde_json::Value;

use super::{Netem, start_on_first_host};
use crate::planting::{Case, Plant, Planted, at_its_time, keep_flag, plant_causes};
use crate::support::{CQTRACE, Server, TestBed, World, eventually};

/// With a rate, netem keeps packets in order when its delay is taken away.
const UNDISTURBED: &str = "limit 100000 rate 10gbit";

fn wait_for_output(job: &str, wanted: &str) -> String {
    eventually(wanted, || {
        let output = std::fs::read_to_string(format!("/lab/{job}.job.out")).ok();
        output.filter(|output| output.contains(wanted))
    })
}

fn run(case: &Case) -> Planted {
    let world = World::new();
    let _netem = Netem::add(&world, UNDISTURBED);
    // It is started now, since starting a program in the run would stall this host's one core.
    let mut tc = std::process::Command::new("tc")
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut set_netem = |settings: &str| {
        let line = format!("qdisc change dev eth0 root netem {UNDISTURBED} {settings}\n");
        (tc.stdin.as_mut().unwrap())
            .write_all(line.as_bytes())
            .unwrap();
    };
    set_netem("");

    let job = format!("planted{}", case.seed);
    let flags = format!("{} --json /lab/{job}.json {}", case.flags, keep_flag(case));
    let start_peer = |arguments: &str| {
        start_on_first_host(&job, &format!("{CQTRACE} {arguments}; echo status $?."));
    };
    let mut process = if case.side == "client" {
        let port = 10_000 + case.seed % 10_000;
        start_peer(&format!("serve -p {port} --once"));
        wait_for_output(&job, "listening");
        let client = world.cqtrace(&format!("run 192.0.2.1 -p {port} {flags}"));
        case.prepare(client, world.bed).spawn()
    } else {
        let server = Server::start(case.prepare(world.server("--once"), world.bed));
        start_peer(&format!("run 192.0.2.2 -p {} {flags}", server.port));
        server.process
    };
    process.wait_until_polling();

    let period = at_its_time(case, || {
        let settings = match case.plant {
            Plant::Delay => format!("delay {}us", case.length.as_micros() / 2),
            Plant::RcLoss | Plant::UdLoss if case.is_partial => "loss 30%".to_owned(),
            Plant::RcLoss | Plant::UdLoss => "loss 100%".to_owned(),
            _ => return case.plant_on_host(&process, 0),
        };
        set_netem(&settings);
        sleep(case.length);
        set_netem("delay 0 loss 0%");
    });
    sleep(3 * case.length);
    process.finish().succeeds();
    let output = wait_for_output(&job, "status ");
    assert!(output.contains("status 0"), "{output}");
    drop(tc.stdin.take());
    assert!(tc.wait().unwrap().success());
    let summary: Value = world.json_file(&format!("/lab/{job}.json"));

    // virtio_net has no pause counters, but this one is read through ethtool in the same way.
    let names = summary["evidence"][0]["counter_names"].as_array().unwrap();
    assert!(names.contains(&"rx_drops".into()), "{names:?}");
    Planted { summary, period }
}

#[test]
#[ignore = "needs two lab hosts"]
fn planted_causes_are_named() {
    // Soft-iWARP has no UD, and no counters of retransmissions.
    if TestBed::current() == TestBed::Rxe {
        plant_causes(TestBed::Rxe, run);
    }
}
