//! Whole runs of cqtrace and of perftest between two processes on the real libmlx5, and the stand-in's own checks.

use std::net::TcpListener;

use super::{SCRIPT, has_stand_in};
use crate::everywhere::main_job::assert_rows_agree;
use crate::support::{CQTRACE, Command, Finished, Server, Trace, World, eventually, has_tool};

/// `cqtrace run`'s flags for reaching a server on the stand-in.
pub const CONNECT: &str = "127.0.0.1 --connect tcp";
const STREAM: &[(&str, &str)] = &[("client", "tx"), ("server", "rx")];
const ONE_SIDED: &[(&str, &str)] = &[("client", "tx")];

/// Runs `line` on the stand-in, with `settings` such as `FAKE_MLX5_DELIVER=1`.
pub fn on_stand_in(world: &World, settings: &str, line: &str) -> Command {
    let command = world.command(&format!("env -u LD_PRELOAD {settings}"));
    let words = line.split_whitespace();
    let words = words.map(|word| if word == "cqtrace" { CQTRACE } else { word });
    words.fold(command.arg(SCRIPT), Command::arg)
}

pub fn server(world: &World, settings: &str, flags: &str) -> Command {
    let line = format!("cqtrace serve --tcp -b 127.0.0.1 -p 0 {flags}");
    on_stand_in(world, settings, &line)
}

pub fn client(world: &World, server: &Server, settings: &str, flags: &str) -> Command {
    let line = format!("cqtrace run {CONNECT} -p {} {flags}", server.port);
    on_stand_in(world, settings, &line)
}

/// Runs with the same settings at both ends, and saves `t.csv`.
fn run(world: &World, settings: &str, flags: &str) -> Finished {
    let server = Server::start(server(world, settings, ""));
    client(world, &server, settings, &format!("--csv t.csv {flags}")).run()
}

#[track_caller]
fn assert_completes(
    settings: &str,
    flags: &str,
    streams: &[(&str, &str)],
    connections: i64,
    count: i64,
) {
    let world = World::emulated();
    let flags = format!("{flags} -c {connections} -C {count} --timestamps nic");
    run(&world, settings, &flags).succeeds();
    let trace = world.trace();
    trace.assert_complete(streams, connections, count);
    let is_stamped = |row: &crate::support::Row| row.get("completed_ns").is_some();
    assert!(trace.rows.iter().all(is_stamped), "{flags}");
    if streams == Trace::BOTH_WAYS {
        assert_rows_agree(&trace);
    }
}

#[test]
fn streams_give_a_stamped_row_for_every_message() {
    if !has_stand_in() {
        return;
    }
    for (flags, streams, connections, count) in [
        // More WQEs than their 16-bit counter holds.
        ("--op write -S 64 --inline 0", ONE_SIDED, 1, 70_000),
        ("--op read --post-list 16", ONE_SIDED, 1, 4000),
        ("--op write", ONE_SIDED, 1024, 20),
        ("--op send --verify", STREAM, 1024, 20),
        ("--op send --cq per-connection --threads 2", STREAM, 20, 200),
        ("--op write-imm", STREAM, 2, 1000),
    ] {
        assert_completes(
            "",
            &format!("--pattern stream {flags}"),
            streams,
            connections,
            count,
        );
    }
}

#[test]
fn sends_arrive_unchanged() {
    if !has_stand_in() {
        return;
    }
    const SCATTER: &str = "FAKE_MLX5_SCATTER=1 FAKE_MLX5_CHECK_OVERRUN=1";
    for (settings, flags, connections, count) in [
        ("", "--pattern pingpong", 1, 50),
        ("", "--pattern pingpong --wait event", 2, 50),
        // These messages are longer than an inbox, and their fragments alternate between the SRQ's QPs.
        ("", "--srq -S 300k --depth 4", 3, 20),
        ("", "--transport ud", 2, 1000),
        ("FAKE_MLX5_ROCE=1", "--transport ud", 1, 100),
        ("FAKE_MLX5_ROCE=1", "", 1, 100),
        (SCATTER, "-S 32", 1, 2000),
        (&format!("{SCATTER} MLX5_CQE_SIZE=128"), "-S 64", 1, 2000),
    ] {
        assert_completes(
            settings,
            &format!("--verify {flags}"),
            Trace::BOTH_WAYS,
            connections,
            count,
        );
    }
}

#[test]
fn one_sided_operations_move_their_data_only_when_asked_to() {
    if !has_stand_in() {
        return;
    }
    const DELIVER: &str = "FAKE_MLX5_DELIVER=1";
    for op in ["write", "read", "fetch-add", "cmp-swap"] {
        let flags = format!("--pattern stream --op {op} --verify");
        assert_completes(DELIVER, &flags, ONE_SIDED, 1, 300);
    }
    run(
        &World::emulated(),
        DELIVER,
        "--pattern pingpong --op write -C 50",
    )
    .succeeds();
    run(
        &World::emulated(),
        "",
        "--pattern stream --op read --verify",
    )
    .exits(1)
    .says(&["differs"]);
}

#[test]
fn a_planted_error_cqe_reaches_the_program_through_libmlx5() {
    if !has_stand_in() {
        return;
    }
    for (setting, reported) in [
        (
            "FAKE_MLX5_SEND_ERROR=600:0x13:0x88",
            "REM_ACCESS_ERR (vendor code 0x88)",
        ),
        (
            "FAKE_MLX5_RECV_ERROR=600:0x04:0x33",
            "LOC_PROT_ERR (vendor code 0x33)",
        ),
    ] {
        let world = World::emulated();
        let server = Server::start(server(&world, "", ""));
        client(&world, &server, setting, "-C 2000")
            .run()
            .exits(1)
            .says(&[reported]);
    }
}

#[test]
fn the_log_has_each_write_as_libmlx5_lays_it_out() {
    if !has_stand_in() {
        return;
    }
    let world = World::emulated();
    run(
        &world,
        "FAKE_MLX5_LOG=log",
        "--pattern stream --op write -S 77 --inline 0 -C 1",
    )
    .succeeds();
    let log = std::fs::read_to_string(world.path("log")).unwrap();
    // The second WQE of its QP, after the one that checks the path, with opcode 8.
    let write = log
        .lines()
        .find(|line| line.starts_with("send ") && line.contains(" 1 00000108"));
    let [_, qp, _, wqe] = Vec::from_iter(write.expect(&log).split(' '))[..] else {
        panic!("{write:?}");
    };
    // Three segments of 16 bytes, of which the last starts with the length.
    assert_eq!((wqe.len(), &wqe[64..72]), (96, "0000004d"));
    assert!(log.contains(&format!("send-doorbell {qp} 2\n")));
    let rung = format!("blueflame {qp} ");
    assert!(
        log.lines()
            .any(|line| line.starts_with(&rung) && line.contains(wqe))
    );
}

#[test]
fn perftest_runs_between_two_processes() {
    if !has_stand_in() || !has_tool("ib_write_bw") {
        return;
    }
    for (settings, program, count) in [
        ("", "ib_write_bw", 5000),
        ("", "ib_read_bw", 5000),
        ("", "ib_send_bw", 5000),
        ("", "ib_send_lat", 50),
        ("", "ib_send_lat --events", 50),
        ("FAKE_MLX5_DELIVER=1", "ib_write_lat", 50),
    ] {
        let world = World::emulated();
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let line = format!("{program} -F -s 64 -n {count} -p {port}");
        let server = on_stand_in(&world, settings, &line).spawn();
        // perftest's client does not wait for its server.
        let listener = format!(":{port:04X} 00000000:0000 0A");
        eventually("perftest to listen", || {
            let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
            sockets.contains(&listener).then_some(())
        });
        let client = on_stand_in(&world, settings, &format!("{line} 127.0.0.1"));
        let printed = client.run().succeeds().stdout;
        let result = ["64".to_owned(), count.to_string()];
        let is_result = |line: &str| line.split_whitespace().take(2).eq(&result);
        assert!(printed.lines().any(is_result), "{printed}");
        server.finish().succeeds();
    }
}
