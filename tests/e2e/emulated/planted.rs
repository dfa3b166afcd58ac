//! Planted causes on the emulator. It has no packets, so loss on RC and a pause are a delay with
//! the rise that mlx5's counters would show.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::thread::sleep;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::planting::{Case, Plant, Planted, at_its_time, keep_flag, plant_causes};
use crate::support::{Command, Server, TestBed, World, is_available};

const COUNTERS: [&str; 4] = [
    "packet_seq_err",
    "out_of_sequence",
    "port_xmit_wait",
    "rp_cnp_handled",
];

fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    (0..CpuSet::count())
        .filter(|core| allowed.is_set(*core).unwrap())
        .collect()
}

fn counter_path(side: &str, name: &str) -> String {
    format!("{side}/ports/1/hw_counters/{name}")
}

fn with_counters(world: &World, side: &str, command: Command) -> Command {
    std::fs::create_dir_all(world.path(counter_path(side, ""))).unwrap();
    for name in COUNTERS {
        std::fs::write(world.path(counter_path(side, name)), "100\n").unwrap();
    }
    command.nic("SYSFS", world.path(side))
}

/// Writes in place, since a reader would take an empty file for a counter that has gone.
fn raise_counter(world: &World, side: &str, name: &str) {
    let path = world.path(counter_path(side, name));
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(b"117\n", 0).unwrap();
}

fn run(case: &Case) -> Planted {
    let world = World::emulated();
    let mut events = world.pipe("events");
    let cores = allowed_cores();
    let prepare = |side: &str, command| {
        let command = with_counters(&world, side, command);
        if side != case.side {
            return command;
        }
        case.prepare(command, world.bed)
            .nic("EVENTS", world.path("events"))
    };
    let server = world.server(&format!("--cpus {}", cores[1]));
    let mut server = Server::start(prepare("server", server));
    let client = world.cqtrace(&format!(
        "run 127.0.0.1 -p {} --cpus {} --json t.json {} {}",
        server.port,
        cores[0],
        case.flags,
        keep_flag(case)
    ));
    let mut client = prepare("client", client).spawn();
    client.wait_until_polling();
    server.process.wait_until_polling();

    let (process, core, other_side) = match case.side {
        "client" => (&client, cores[0], "server"),
        _ => (&server.process, cores[1], "client"),
    };
    let length = case.length.as_nanos();
    let period = at_its_time(case, || {
        let event = match case.plant {
            Plant::Delay => format!("slow {} {length}\n", length / 2),
            Plant::RcLoss | Plant::Pause => format!("slow {length} {length}\n"),
            Plant::UdLoss => format!("lossy {length}\n"),
            _ => return case.plant_on_host(process, core),
        };
        events.write_all(event.as_bytes()).unwrap();
        sleep(case.length / 2);
        if case.plant == Plant::RcLoss {
            raise_counter(&world, case.side, "packet_seq_err");
            raise_counter(&world, other_side, "out_of_sequence");
        } else if case.plant == Plant::Pause {
            raise_counter(&world, case.side, "port_xmit_wait");
        }
        sleep(case.length / 2);
    });
    client.finish().succeeds();
    let summary = world.json_file("t.json");
    Planted { summary, period }
}

#[test]
#[ignore = "other tests would stall it, so scripts/test runs it alone"]
fn planted_causes_are_named() {
    if is_available("two cores", allowed_cores().len() >= 2) {
        plant_causes(TestBed::Emulator, run);
    }
}
