//! Mistakes, faults, and peers that are not what was expected.

use std::io::Write;
use std::net::TcpStream;

use nix::sys::signal::Signal;

use super::succeed;
use crate::everywhere::perftest::{Ends, free_port, sizes_and_iterations, table_rows};
use crate::support::{Server, TestBed, World, in_each_case};

#[test]
fn different_lines_run_where_perftest_runs_them_and_fail_at_both_ends_where_it_does_not() {
    let [client, server] = succeed(
        "ib_write_bw",
        "-s 64 -n 10 --output message_rate",
        "-a -F --csv t.csv",
    );
    assert!(
        client
            .stdout
            .strip_suffix('\n')
            .unwrap()
            .parse::<f64>()
            .unwrap()
            > 0.0
    );
    assert_eq!(
        sizes_and_iterations(
            &server
                .says(&["the ends differ in -a", "count only there"])
                .stdout
        ),
        [(64, 10)]
    );

    for (client, server, why) in [
        ("-q 2", "", "the client has -q 2, and the server has -q 1"),
        ("-c UD -s 8192", "-c UD", "must fit the MTU of 4096"),
        ("-t 15000 -n 20000 -I 1000", "", "--inline_size 1000"),
    ] {
        for end in Ends::new(&World::emulated(), "ib_send_bw", client, server).run() {
            assert!(table_rows(&end.exits(1).says(&[why, "help:"]).stdout).is_empty());
        }
    }
}

#[test]
fn a_missed_limit_or_threshold_sets_the_status_after_the_table() {
    let world = World::emulated();
    for (flag, status, why) in [
        ("-w 1e9", 1, "is below -w"),
        ("-y 1e6", 1, "is below -y"),
        ("--require=max<1ns", 3, "max<1ns"),
    ] {
        let [client, server] = Ends::new(&world, "ib_read_bw -n 5 -s 8", flag, "").run();
        assert_eq!(
            sizes_and_iterations(&client.exits(status).says(&[why]).stdout),
            [(8, 5)]
        );
        server.succeeds();
    }
}

#[test]
fn lost_datagrams_are_reported_at_both_ends() {
    let world = World::emulated();
    let mut ends = Ends::new(&world, "ib_send_bw -c UD -s 77 -n 50", "", "");
    ends.client = ends.client.nic("FAULT", "drop=3+9:len=77");
    let [client, server] = ends
        .succeed()
        .map(|end| end.says(&["LOST: 2 datagrams from the client"]));
    assert_eq!(
        sizes_and_iterations(&client.says(&["incident, loss"]).stdout),
        [(77, 50)]
    );
    assert_eq!(sizes_and_iterations(&server.stdout), [(77, 48)]);
}

#[test]
fn a_failed_run_prints_no_row_and_ends_both() {
    let faults = [("send-error=7:len=77", Some(1)), ("signal=7:len=77", None)];
    in_each_case(TestBed::Emulator, &faults, |&(fault, client_status)| {
        let world = World::emulated();
        let mut ends = Ends::new(&world, "ib_write_bw -s 77 -n 50", "", "");
        ends.client = ends.client.nic("FAULT", fault);
        let [client, server] = ends.run();
        assert_eq!(client.status, client_status);
        assert!(
            table_rows(&client.stdout).is_empty()
                && table_rows(&server.exits(1).says(&["error:"]).stdout).is_empty()
        );
    });
}

#[test]
fn the_server_waits_for_a_slow_client_between_runs_but_not_for_a_dead_one() {
    let world = World::emulated();
    // The client blocks in opening its second trace, since nothing reads that.
    world.command("mkfifo t-4.csv").run().succeeds();
    let Ends { client, server } =
        Ends::new(&world, "ib_send_bw -a -n 5 --timeout 1s", "--csv t.csv", "");
    let (mut server, client) = (server.spawn(), client.spawn());
    server.wait_for("\n 2   ");
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert!(!server.has_ended(), "{}", server.stderr());
    client.signal(Signal::SIGKILL);
    server.finish().exits(1).says(&["the client has been gone"]);
}

#[test]
fn a_stray_connection_does_not_use_up_the_server() {
    let (world, port) = (World::emulated(), free_port());
    let mut server = world
        .cqtrace(&format!("ib_read_lat -n 5 -p {port}"))
        .spawn();
    server.wait_for("Waiting for client");
    drop(TcpStream::connect(("127.0.0.1", port)).unwrap());
    TcpStream::connect(("127.0.0.1", port))
        .unwrap()
        .write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        .unwrap();
    world
        .cqtrace(&format!("ib_read_lat -n 5 -p {port} 127.0.0.1"))
        .run()
        .succeeds();
    server.finish().succeeds();
}

#[test]
fn a_client_also_runs_against_cqtrace_serve_and_an_export_can_take_standard_output() {
    let world = World::emulated();
    let server = Server::start(world.server("--tcp"));
    let line = format!("ib_write_bw -s 8 -n 5 -p {} 127.0.0.1 --csv -", server.port);
    let client = world.cqtrace(&line).run().succeeds();
    assert_eq!(client.stdout.lines().count(), 6);
    assert_eq!(sizes_and_iterations(&client.stderr), [(8, 5)]);
}

#[test]
fn help_names_only_the_options_that_work_and_every_mistake_exits_with_1() {
    let world = World::emulated();
    let help = world.cqtrace("ib_write_bw --help").run().succeeds();
    let help = help.prints(&[
        "-d, --ib-dev",
        "--use_cuda_dmabuf",
        "--use_rocm",
        "--report_gbits",
        "--csv",
    ]);
    assert!(
        !help.stdout.contains("--use_data_direct") && !help.stdout.contains("--report-unsorted")
    );
    assert_eq!(
        world.cqtrace("ib_read_lat -V").run().succeeds().stdout,
        "Version: 6.29\n"
    );
    for (line, why) in [
        ("--odp", "--odp is not supported"),
        ("-d mlx5_9", "mlx5_9"),
        ("-i 2", "has no port 2"),
        ("--timeout soon", "--timeout"),
        ("--csv missing/t.csv 127.0.0.1", "missing/t.csv"),
        (
            "--out_json --out_json_file missing/t.json",
            "missing/t.json",
        ),
    ] {
        world
            .cqtrace(&format!("ib_write_bw {line}"))
            .run()
            .exits(1)
            .says(&[why, "help:"]);
    }
    world
        .cqtrace("ib_write_bw")
        .profile("iwarp")
        .run()
        .exits(1)
        .says(&["add -R at both ends"]);
    let alone = format!("ib_write_bw -p {} --timeout 200ms 127.0.0.1", free_port());
    world
        .cqtrace(&alone)
        .run()
        .exits(1)
        .says(&["start `cqtrace ib_write_bw` on the server"]);
}
