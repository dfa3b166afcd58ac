//! An end is killed, frozen, cut off or loses its device at each step of a run, from connecting to
//! the last control message.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Instant;

use crate::everywhere::signals::{reaction, timeout};
use crate::support::{
    Command, Process, Server, TestBed, Trace, World, eventually, in_each_case, modes,
};

/// The size of clock probes, their echoes and heartbeats: the message channel's header, the frame's
/// kind, and 64 bits. Their number varies between runs, so faults count them apart from other
/// messages.
const PROBE_BYTES: u32 = 4 + 1 + 8;

#[derive(Clone, Copy, PartialEq)]
enum End {
    Client,
    Server,
}

/// The `FAULT` settings that inject one kind of fault at each control and data message, at some
/// probes, and at some set-up calls. `N` in the templates stands for the step's number.
fn faults_at_each_step(victim: End, (at_messages, at_calls): (&str, Option<&str>)) -> Vec<String> {
    let at = |kind: &str, step: u32| kind.replace('N', &step.to_string());
    let messages =
        (1..=18).map(|message| format!("{}:not-len={PROBE_BYTES}", at(at_messages, message)));
    // Earlier calls come before the control connection.
    let first_call = if victim == End::Server { 40 } else { 14 };
    let calls = at_calls.into_iter().flat_map(|kind| {
        (first_call..)
            .step_by(5)
            .take(12)
            .map(move |call| at(kind, call))
    });
    // A burst has at least four probes, and on a slow machine heartbeats come before it.
    let probes = (2..=14)
        .step_by(3)
        .map(|probe| format!("{}:len={PROBE_BYTES}", at(at_messages, probe)));
    messages.chain(probes).chain(calls).collect()
}

fn fault_was_injected(process: &Process) -> bool {
    process.stderr().contains(" struck ")
}

/// Injects `fault` at `victim`, and returns the other end's error if that failed the run.
fn survivors_error(world: &World, mode: &str, victim: End, fault: &str) -> Option<String> {
    let with_fault =
        |command: Command, end: End| command.nic("FAULT", if end == victim { fault } else { "" });
    let server = Server::start(with_fault(world.server(""), End::Server));
    let flags = format!("-c 2 -C 2 {mode} --timeout {}s", timeout().as_secs());
    let mut client = with_fault(world.client(&server, &flags), End::Client).spawn();
    eventually("the fault, or the end", || {
        (fault_was_injected(&client) || fault_was_injected(&server.process) || client.has_ended())
            .then_some(())
    });
    let injected_at = Instant::now();
    let error = match victim {
        End::Server => {
            let finished = client.finish();
            let trace = world.trace();
            assert!(
                injected_at.elapsed() < reaction(),
                "{fault} {mode}: {:?} {}",
                injected_at.elapsed(),
                finished.stderr
            );
            if finished.status == Some(0) {
                trace.assert_complete(Trace::BOTH_WAYS, 2, 2);
                return None;
            }
            finished.exits(1).says(&["error: ", "help: "]);
            assert_eq!(trace.json["status"], "failed");
            trace.json["error"].as_str().unwrap().to_owned()
        }
        End::Client => {
            server.process.settled_usage();
            assert!(
                injected_at.elapsed() < reaction(),
                "{fault} {mode}: {:?} {}",
                injected_at.elapsed(),
                server.process.stderr()
            );
            drop(client);
            let log = server.process.stderr();
            world
                .run(&server, &flags)
                .assert_complete(Trace::BOTH_WAYS, 2, 2);
            log.split_once("failed: ")?.1.to_owned()
        }
    };
    assert!(
        error.starts_with("while ") && error.contains(" messages were done"),
        "{fault} {mode}: {error}"
    );
    Some(error)
}

/// Runs once for each fault, and returns the phases that the surviving end named in its errors.
fn inject_each_fault(victim: End, faults: Vec<String>) -> BTreeSet<String> {
    let modes = modes(TestBed::Emulator);
    let phases = Mutex::new(BTreeSet::new());
    let cases: Vec<_> = faults.iter().zip(modes.iter().cycle()).collect();
    in_each_case(TestBed::Emulator, &cases, |(fault, mode)| {
        let error = survivors_error(&World::emulated(), mode, victim, fault);
        if let Some(error) = error {
            let phase = error.split(':').next().unwrap();
            phases.lock().unwrap().insert(phase.to_owned());
        }
    });
    phases.into_inner().unwrap()
}

const FAULTS: [(&str, Option<&str>); 4] = [
    ("signal=N:number=9", Some("signal-at-call=N:number=9")),
    ("signal=N:number=19", Some("signal-at-call=N:number=19")),
    ("link-silent=N", None),
    ("remove=N", Some("remove-at-call=N")),
];

fn assert_survives_each_fault(victim: End, phases: &[&str]) {
    let mut named = BTreeSet::new();
    for fault in FAULTS {
        let found = inject_each_fault(victim, faults_at_each_step(victim, fault));
        assert!(found.len() >= 3, "{fault:?} {found:?}");
        named.extend(found);
    }
    for phase in phases {
        assert!(
            named.contains(&format!("while {phase}")),
            "{phase} {named:?}"
        );
    }
}

#[test]
fn a_client_reports_the_loss_of_its_server_in_any_phase() {
    let phases = [
        "agreeing on the plan",
        "allocating",
        "making the connections",
        "probing the clocks",
        "moving messages",
        "fetching the server's records",
    ];
    assert_survives_each_fault(End::Server, &phases);
}

#[test]
fn a_server_reports_and_outlives_the_loss_of_a_client_in_any_phase() {
    let phases = [
        "agreeing on the plan",
        "allocating",
        "making the connections",
        "moving messages",
        "handing over the records",
    ];
    assert_survives_each_fault(End::Client, &phases);
}
