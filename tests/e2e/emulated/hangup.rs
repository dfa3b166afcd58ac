//! SIGHUP, which a process gets when its ssh connection drops.

use std::time::Duration;

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::Signal;

use crate::everywhere::serving::LONG_RUN;
use crate::support::{Process, World, eventually};

/// Starts cqtrace with its output on a terminal, which hangs up when the master is dropped.
fn start_on_a_terminal(world: &World, arguments: &str) -> (Process, PtyMaster) {
    let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    grantpt(&master).unwrap();
    unlockpt(&master).unwrap();
    let script = format!(
        "exec $CQTRACE {arguments} > {} 2>&1",
        ptsname_r(&master).unwrap()
    );
    let mut process = world.command("sh -c").arg(script).spawn();
    process.wait_until_polling();
    std::thread::sleep(Duration::from_millis(300));
    (process, master)
}

#[test]
fn a_run_whose_terminal_has_gone_is_saved_even_if_a_second_hangup_comes() {
    let world = World::emulated();
    let server = world.serve("");
    let run = format!(
        "run 127.0.0.1 -p {} {LONG_RUN} --wait event --timeout 60s --csv t.csv",
        server.port
    );
    let (client, terminal) = start_on_a_terminal(&world, &run);
    // The client waits for the frozen server's records, and so is still there for the second signal.
    server.process.signal(Signal::SIGSTOP);
    drop(terminal);
    client.signal(Signal::SIGHUP);
    eventually("the first signal to be handled", || {
        (!client.threads().contains(&"signals".to_owned())).then_some(())
    });
    client.signal(Signal::SIGHUP);
    server.process.signal(Signal::SIGCONT);
    client.finish().exits(130);
    let trace = world.trace();
    assert!(trace.json["status"] == "interrupted" && !trace.seqs("server", "rx", "ok").is_empty());
}

#[test]
fn a_sweep_and_a_mesh_leave_their_reports() {
    for command in ["sweep --loopback", "mesh --rank 0 --ranks 2"] {
        let world = World::emulated();
        let flags = format!("{LONG_RUN} --wait event --out d");
        let partner = command.starts_with("mesh").then(|| {
            world
                .cqtrace(&format!("mesh --rank 1 --ranks 2 {flags}"))
                .spawn()
        });
        let (process, terminal) = start_on_a_terminal(&world, &format!("{command} {flags}"));
        drop(terminal);
        process.signal(Signal::SIGHUP);
        process.finish().exits(130);
        // The other rank got no signal. It ends because its only partner has gone.
        if let Some(partner) = partner {
            partner
                .finish()
                .exits(1)
                .prints(&["rank 0", "was interrupted"]);
        }
        assert_eq!(
            world.sheet("d/summary.csv")[0]["status"],
            "interrupted",
            "{command}"
        );
    }
}

#[test]
fn a_server_hands_over_its_records_first() {
    let world = World::emulated();
    let mut server = world.serve("");
    let client = crate::everywhere::signals::start_long_run(&world, &mut server, "--wait event");
    server.process.signal(Signal::SIGHUP);
    client.finish().exits(1).says(&["was stopped", "SIGHUP"]);
    server.process.finish().exits(130);
    assert!(!world.trace().seqs("server", "rx", "ok").is_empty());
}

#[test]
fn under_nohup_it_stays_ignored() {
    let world = World::emulated();
    let mut run = world
        .command("nohup cqtrace run --loopback --rate 100 -C 100 --wait event --csv t.csv")
        .spawn();
    run.wait_until_polling();
    run.signal(Signal::SIGHUP);
    run.finish().succeeds();
    assert_eq!(world.trace().rows.len(), 400);
}
