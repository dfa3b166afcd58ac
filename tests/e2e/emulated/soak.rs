//! Random plans with random faults against one server. `CQTRACE_SOAK_RUNS` and `CQTRACE_SOAK_SEED` choose them.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;

use crate::support::{Server, World, seconds};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

struct Case {
    flags: String,
    /// The number of messages that each sending end sends.
    messages: u64,
    /// The bytes of one message as posted, including any tag header.
    length: u64,
    is_ud: bool,
}

fn random_case(random: &mut Rng) -> Case {
    let mut pick = |choices: &[&'static str]| random.choice(choices).copied().unwrap();
    let transport = pick(&["rc", "rc", "ud", "xrc"]);
    let op = match transport {
        "ud" => pick(&["send", "send-imm"]),
        "xrc" => pick(&["send", "write-imm", "read"]),
        _ => pick(&crate::everywhere::table::OPS),
    };
    let is_one_sided = matches!(op, "write" | "read" | "fetch-add" | "cmp-swap");
    let pattern = pick(if is_one_sided {
        &["exchange", "stream"]
    } else {
        &["exchange", "stream", "pingpong"]
    });
    let queues = match pattern {
        "pingpong" => "",
        _ => pick(&[
            "",
            "--depth 1",
            "--depth 9 --post-list 4 --signal-every 3",
            "--rx-depth 2",
            "--rate 50k --arrivals poisson",
        ]),
    };
    let srq = if transport == "rc" && op != "tagged" {
        pick(&["", "--srq"])
    } else {
        ""
    };
    let polling = [
        pick(&["--wait poll", "--wait event"]),
        pick(&["", "--cq per-connection"]),
        pick(&["", "--timestamps host", "--sample 3"]),
    ];
    let size = if matches!(op, "fetch-add" | "cmp-swap") {
        8
    } else {
        random.choice([1, 3, 777, 4095]).unwrap()
    };
    let connections = random.u64(1..6);
    let count = random.u64(1..120);
    let warmup = random.u64(0..3);
    let flags = format!(
        "--transport {transport} --op {op} --pattern {pattern} \
         -c {connections} -C {count} --warmup {warmup} -S {size} \
         --threads {} {queues} {srq} {} --verify --timeout {}",
        random.u64(1..=connections.min(2)),
        polling.join(" "),
        seconds(2)
    );
    Case {
        flags,
        messages: connections * count,
        length: size + if op == "tagged" { 16 } else { 0 },
        is_ud: transport == "ud",
    }
}

#[test]
fn no_fault_hangs_a_run_passes_it_falsely_or_wears_the_server() {
    let world = World::emulated();
    let runs = setting("CQTRACE_SOAK_RUNS", 60);
    let mut server = Server::start(world.server("").nic("LEAKS", "1"));
    let mut random = Rng::with_seed(setting("CQTRACE_SOAK_SEED", 1));
    let mut outcomes = BTreeMap::new();
    let mut early = None;
    for run in 0..runs {
        let Case {
            flags,
            messages,
            length,
            is_ud,
        } = random_case(&mut random);
        let kinds = [
            "none",
            "none",
            "send-error",
            "corrupt",
            "remove",
            "link-down",
            "fail-call",
            "remove-at-call",
            "drop",
            "kill",
            "interrupt",
        ];
        let kind = random.choice(kinds).unwrap();
        let message = random.u64(1..=messages);
        let fault = match kind {
            "send-error" | "corrupt" | "remove" | "link-down" => {
                format!("{kind}={message}:len={length}")
            }
            "fail-call" | "remove-at-call" => format!("{kind}={}", random.u32(1..60)),
            "drop" => format!("drop={message}"),
            _ => String::new(),
        };
        let _ = std::fs::remove_file(world.path("t.csv"));
        let client = world.client(&server, &flags).nic("FAULT", &fault).spawn();
        let signal = match kind {
            "kill" => Some(Signal::SIGKILL),
            "interrupt" => Some(Signal::SIGINT),
            _ => None,
        };
        if let Some(signal) = signal {
            std::thread::sleep(Duration::from_micros(random.u64(0..30_000)));
            client.signal(signal);
        }
        let finished = client.finish();
        let context = format!("run {run}, {kind} {fault}, {flags}\n{}", finished.stderr);
        match (kind, finished.status) {
            ("none" | "drop" | "fail-call" | "remove-at-call" | "kill" | "interrupt", Some(0)) => {
                let trace = world.trace();
                assert_eq!(
                    (&trace.json["status"], &trace.json["streams"][0]["messages"]),
                    (&"complete".into(), &messages.into()),
                    "{context}"
                );
                let lost: u64 = trace.json["streams"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(|stream| stream["lost"].as_u64())
                    .sum();
                assert!(lost <= u64::from(is_ud && kind == "drop"), "{context}");
            }
            ("none" | "drop", _) => panic!("{context}"),
            ("kill" | "interrupt", None) => {}
            ("interrupt", Some(130)) => {
                assert_eq!(world.trace().json["status"], "interrupted", "{context}")
            }
            (_, Some(1)) if !fault.is_empty() => {
                assert_eq!(world.trace().json["status"], "failed", "{context}")
            }
            (_, status) => panic!("status {status:?} in {context}"),
        }
        *outcomes.entry(finished.status).or_insert(0) += 1;
        if run == runs / 3 {
            early = Some(server.process.settled_usage());
        }
    }
    let early = early.unwrap();
    let late = server.process.settled_usage();
    println!(
        "{runs} runs by exit status: {outcomes:?}\n\
         the server after a third: {early:?}\nand after all: {late:?}"
    );
    late.assert_grew_less_than(8192, &early);
    assert!(!server.process.has_ended() && !server.process.stderr().contains("panicked"));
    server.process.signal(Signal::SIGTERM);
    server.process.finish().succeeds().says(&["no leaks"]);
}
