//! `--datapath mlx5`, on the real libmlx5 over the stand-in of `scripts/fake-mlx5`.

mod differential;

use crate::support::{CQTRACE, Command, Server, Trace, World, has_tool, is_available};

const FAKE_MLX5: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/fake-mlx5");
/// The stand-in then moves real bytes, and checks all that it can.
const CHECKS: [&str; 3] = [
    "FAKE_MLX5_DELIVER",
    "FAKE_MLX5_SCATTER",
    "FAKE_MLX5_CHECK_OVERRUN",
];

fn has_libmlx5() -> bool {
    let has_headers = std::fs::exists("/usr/include/infiniband/mlx5dv.h").unwrap();
    has_tool("gcc") && is_available("libibverbs-dev", has_headers)
}

fn on_libmlx5(world: &World, line: &str) -> Command {
    let command = Command::new(
        [FAKE_MLX5].into_iter().chain(line.split_whitespace()),
        &world.path(""),
    );
    CHECKS
        .iter()
        .fold(command, |command, check| command.env(check, "1"))
}

fn client(world: &World, server: &Server, flags: &str) -> Command {
    let port = server.port;
    let line = format!(
        "{CQTRACE} run 127.0.0.1 -p {port} --connect tcp --datapath mlx5 --csv t.csv {flags}"
    );
    on_libmlx5(world, &line)
}

fn server(world: &World) -> Command {
    on_libmlx5(world, &format!("{CQTRACE} serve --tcp -b 127.0.0.1 -p 0"))
}

#[test]
fn whole_runs_deliver_every_payload_with_its_timestamp() {
    if !has_libmlx5() {
        return;
    }
    let world = World::emulated();
    let server = Server::start(server(&world));
    let sends_only: &[_] = &[("client", "tx")];
    for (flags, streams) in [
        ("-S 24 --op send-imm", Trace::BOTH_WAYS),
        ("-S 200 --cq per-connection", Trace::BOTH_WAYS),
        (
            "-S 5000 --op write-imm --post-list 4 --threads 2",
            Trace::BOTH_WAYS,
        ),
        ("-S 0 --pattern stream", Trace::ONE_WAY),
        ("-S 8 --pattern pingpong", Trace::BOTH_WAYS),
        ("-S 8 --pattern pingpong --op write", Trace::BOTH_WAYS),
        ("-S 64 --pattern stream --op write --inline 0", sends_only),
        ("-S 16 --pattern stream --op read", sends_only),
    ] {
        let flags = format!("{flags} -c 3 -C 40 --warmup 5 --depth 16 --verify --timestamps nic");
        client(&world, &server, &flags).run().succeeds();
        let trace = world.trace();
        trace.assert_complete(streams, 3, 40);
        assert_eq!(trace.json["client"]["posting"], "mlx5dv");
        assert_eq!(trace.json["client"]["timestamp_source"], "nic");
        let sends = trace.stream("client", "tx");
        assert!(
            sends.iter().all(|row| row.get("completed_ns").is_some()),
            "{flags}"
        );
    }
}

#[test]
fn an_error_cqe_fails_the_run_and_names_its_message() {
    if !has_libmlx5() {
        return;
    }
    let world = World::emulated();
    let server = Server::start(server(&world));
    let failing = client(&world, &server, "--pattern stream --op write -C 1000");
    let finished = failing.env("FAKE_MLX5_SEND_ERROR", "500:19:136").run();
    let finished = finished
        .exits(1)
        .says(&["REM_ACCESS_ERR (vendor code 0x88)"]);
    let trace = world.trace();
    let delivered = trace.seqs("client", "tx", "ok").len();
    finished.says(&[&format!("connection 0, message {delivered} failed")]);
}

#[test]
fn what_it_cannot_do_is_refused_by_name() {
    let world = World::emulated();
    let run = |flags: &str| {
        world
            .cqtrace(&format!("run --loopback --datapath mlx5 {flags}"))
            .run()
    };
    for flag in [
        "--transport ud",
        "--transport xrc",
        "--op fetch-add",
        "--op tagged",
        "--srq",
        "--wait event",
        "--timestamps wallclock",
    ] {
        run(flag).exits(2).says(&[
            &format!("--datapath mlx5 cannot do {flag}"),
            "--datapath verbs",
        ]);
    }
    run("")
        .exits(1)
        .says(&["emulated_mlx5's driver is not mlx5", "--datapath verbs"]);
    if has_libmlx5() {
        let server = Server::start(server(&world));
        let signing = client(&world, &server, "").env("MLX5_QP_SIGNATURE", "1");
        signing.run().exits(1).says(&["MLX5_QP_SIGNATURE"]);
    }
}
