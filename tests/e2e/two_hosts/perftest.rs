//! The same command lines through Debian's perftest and through cqtrace.

use super::start_on_first_host;
use crate::everywhere::perftest::{sizes_and_iterations, table_rows};
use crate::support::{CQTRACE, Finished, TestBed, World, eventually, has_tool};

/// The tests of Soft-RoCE. Its GID 1 is that of the IPv4 address. Debian's perftest hangs in
/// `--perform_warm_up` unless every send is signalled.
const ROCE_LINES: &[&str] = &[
    "ib_write_bw -d rxe0 -x 1 -F --report_gbits -s 4K -n 100 -q 2",
    "ib_write_bw -x1 -bFs512 --iters=60 -l 4 -t 16 --report-both",
    "ib_read_bw -R -F -s 2048 -n 50 -o 4 -Q 1 --perform_warm_up",
    "ib_send_bw -x 1 -F -c UD -a -n 20 -m 256",
    "ib_send_bw -x 1 -F -s 64 -n 200 --use-srq -q 2 --reversed",
    "ib_atomic_bw -x 1 -F -A CMP_AND_SWAP -n 100",
    "ib_write_lat -x 1 -F -n 50",
    "ib_send_lat -x 1 -F -s 256 -n 20 -H",
    "ib_read_lat -x 1 -F -m 512 -n 50",
    "ib_atomic_lat -x 1 -F -D 1 --cpu_util",
];

const IWARP_LINES: &[&str] = &[
    "ib_write_bw -R -F --report_gbits -s 4K -n 100 -q 2",
    "ib_read_bw -R -F -s 2048 -n 50",
    "ib_send_lat -R -F -n 50",
    "ib_write_lat -R -F -n 50",
];

/// A server on the first host, which adds its exit status to its output.
struct RemoteEnd(String);

impl RemoteEnd {
    /// perftest's client does not wait for its server, so this waits until that listens.
    fn start(line: &str, port: u16) -> Self {
        let is_listening = format!("{{ ss -ltn; rdma resource show cm_id; }} | grep -q ':{port} '");
        let script = format!(
            "timeout 60 {line} -p {port} > /lab/{port}.stdout & \
             for _ in {{1..200}}; do {is_listening} && break; sleep 0.1; done; echo listening; wait $!; echo status $?."
        );
        start_on_first_host(port, &script);
        let end = Self(format!("/lab/{port}"));
        end.wait_for("listening");
        end
    }

    fn wait_for(&self, wanted: &str) -> String {
        let log = || std::fs::read_to_string(format!("{}.job.out", self.0)).ok();
        eventually(wanted, || {
            log().filter(|log| log.contains(wanted) && log.ends_with('\n'))
        })
    }

    /// Its standard output, and its standard error followed by its status.
    fn finish(self) -> (String, String) {
        let log = self.wait_for("status ");
        (
            std::fs::read_to_string(format!("{}.stdout", self.0)).unwrap(),
            log,
        )
    }
}

fn run_client(world: &World, line: &str, port: u16) -> Finished {
    world
        .command(&format!("timeout 60 {line} -p {port} 192.0.2.1"))
        .run()
}

/// What a script relies on, without the figures.
#[derive(Debug, PartialEq)]
struct Shape {
    headings: Vec<String>,
    /// A timed run's iterations are a figure, and are given as 0.
    sizes_and_iterations: Vec<(u64, u64)>,
    fields: Vec<usize>,
    listed_samples: usize,
    settings: Vec<String>,
}

impl Shape {
    fn of(output: &str, is_timed: bool) -> Self {
        const SETTINGS: [&str; 8] = [
            "Test",
            "Device",
            "Number of qps",
            "TX depth",
            "CQ Moderation",
            "Mtu",
            "Link type",
            "Outstand reads",
        ];
        let lines_with = |parts: &[&str]| -> Vec<String> {
            let lines = output
                .lines()
                .filter(|line| parts.iter().any(|part| line.contains(part)));
            // Later releases than Debian's call the same unit MiB.
            lines.map(|line| line.replace("[MB/", "[MiB/")).collect()
        };
        let rows = sizes_and_iterations(output).into_iter();
        Self {
            headings: lines_with(&["#bytes", "results:"]),
            sizes_and_iterations: rows
                .map(|(size, count)| (size, if is_timed { 0 } else { count }))
                .collect(),
            fields: table_rows(output).iter().map(Vec::len).collect(),
            listed_samples: output
                .lines()
                .filter(|line| {
                    line.split_once(", ")
                        .is_some_and(|(number, _)| number.parse::<u32>().is_ok())
                })
                .count(),
            settings: lines_with(&SETTINGS),
        }
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_line_gives_the_same_columns_sizes_and_iterations_as_in_debians_perftest() {
    if !has_tool("ib_write_bw") {
        return;
    }
    let world = World::new();
    let lines = if world.bed == TestBed::Siw {
        IWARP_LINES
    } else {
        ROCE_LINES
    };
    for (line, port) in lines.iter().zip((18_600..).step_by(2)) {
        let shapes = |line: &str, port| {
            let server = RemoteEnd::start(line, port);
            let client = run_client(&world, line, port).succeeds();
            let (output, log) = server.finish();
            assert!(log.ends_with("status 0.\n"), "{line}: {log}");
            [client.stdout, output].map(|output| Shape::of(&output, line.contains("-D")))
        };
        let theirs = shapes(line, port);
        assert!(!theirs[0].sizes_and_iterations.is_empty(), "{line}");
        assert_eq!(
            shapes(&format!("{CQTRACE} {line}"), port + 1),
            theirs,
            "{line}"
        );
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn meeting_a_real_perftest_is_an_error_at_either_end() {
    if !has_tool("ib_write_bw") {
        return;
    }
    let world = World::new();
    let flags: &[&str] = if world.bed == TestBed::Siw {
        &["-R"]
    } else {
        &["-x 1", "-R"]
    };
    for (flag, port) in flags.iter().zip((18_700..).step_by(2)) {
        let theirs = format!("ib_write_bw {flag}");
        let ours = format!("{CQTRACE} {theirs}");

        // With -R, perftest's server goes on waiting, asleep.
        RemoteEnd::start(&theirs, port);
        run_client(&world, &ours, port)
            .exits(1)
            .says(&["perftest", "help:"]);

        let server = RemoteEnd::start(&ours, port + 1);
        assert_eq!(run_client(&world, &theirs, port + 1).status, Some(1));
        let (_, log) = server.finish();
        assert!(
            log.contains("perftest") && log.ends_with("status 1.\n"),
            "{log}"
        );
    }
}
