//! perftest's programs. `two_hosts/perftest.rs` compares them with Debian's.

mod emulated;

use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::support::{Command, Finished, TestBed, World};

/// These programs cannot take any free port. This one is free now, and the kernel gives it to nobody unasked.
fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 20_000 + (std::process::id() % 24) as u16 * 500;
    let ports = std::iter::repeat_with(|| first + TAKEN.fetch_add(1, Relaxed) % 500);
    ports
        .take(500)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// The commands of both ends, to which a test can add.
struct Ends {
    client: Command,
    server: Command,
}

impl Ends {
    /// `both` starts with the program's name.
    fn new(world: &World, both: &str, client: &str, server: &str) -> Self {
        let port = free_port();
        Self {
            client: world.cqtrace(&format!("{both} -p {port} {} {client}", world.bed.ipv4())),
            server: world.cqtrace(&format!("{both} -p {port} {server}")),
        }
    }

    /// The client's result and the server's.
    fn run(self) -> [Finished; 2] {
        let server = self.server.spawn();
        [self.client.run(), server.finish()]
    }

    #[track_caller]
    fn succeed(self) -> [Finished; 2] {
        self.run().map(Finished::succeeds)
    }
}

/// The fields of each row, found as scripts find them.
pub fn table_rows(output: &str) -> Vec<Vec<f64>> {
    let fields = |line: &str| {
        line.split_whitespace()
            .map(|field| field.parse().ok())
            .collect::<Option<Vec<f64>>>()
    };
    let lines = output.lines().skip_while(|line| !line.contains("#bytes"));
    lines
        .filter_map(fields)
        .filter(|row| !row.is_empty())
        .collect()
}

pub fn sizes_and_iterations(output: &str) -> Vec<(u64, u64)> {
    table_rows(output)
        .iter()
        .map(|row| (row[0] as u64, row[1] as u64))
        .collect()
}

#[test]
fn a_link_with_a_programs_name_is_that_program_and_writes_a_trace() {
    let world = World::new();
    let link = world.path("ib_send_bw");
    std::os::unix::fs::symlink(crate::support::CQTRACE, &link).unwrap();
    let connect = if world.bed == TestBed::Siw { "-R" } else { "" };
    let line = format!(
        "{} -Fs256 --iter=40 -q 2 -p {} {connect}",
        link.display(),
        free_port()
    );
    let ends = Ends {
        client: world.command(&format!(
            "{line} {} --csv t.csv --timeout 60s",
            world.bed.ipv4()
        )),
        server: world.command(&line),
    };
    for end in ends.succeed() {
        assert_eq!(sizes_and_iterations(&end.stdout), [(256, 80)]);
    }
    world
        .trace()
        .assert_complete(&[("client", "tx"), ("server", "rx")], 2, 40);
}
