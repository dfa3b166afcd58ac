//! Programs that were written for real NICs run unchanged.

use std::io::Write;
use std::net::TcpListener;
use std::process::{Child, Stdio};

use crate::scenario::{eventually, new_fabric, preloaded};

/// A missing program skips its test, or fails it under `CQTRACE_REQUIRE_TOOLS=1`.
fn is_installed(command_line: &str) -> bool {
    let program = command_line.split(' ').next().unwrap();
    let found = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .any(|folder| folder.join(program).exists());
    if !found {
        assert!(
            std::env::var("CQTRACE_REQUIRE_TOOLS").as_deref() != Ok("1"),
            "{program} is not installed"
        );
        // Not `eprintln`, which the test harness hides.
        std::io::stderr()
            .write_all(format!("skipped: {program} is not installed\n").as_bytes())
            .unwrap();
    }
    found
}

fn start(command_line: &str, fabric: &str, settings: &str) -> Child {
    let mut words = command_line.split_whitespace();
    let mut command = preloaded(words.next().unwrap(), fabric, settings);
    command
        .args(words)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Waits for the program to succeed, and returns all of its output.
fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{}\n{text}", output.status);
    text
}

fn has_line(table: &str, parts: [&str; 2]) -> bool {
    let text = std::fs::read(table).unwrap_or_default();
    String::from_utf8_lossy(&text)
        .lines()
        .any(|line| parts.iter().all(|part| line.contains(part)))
}

/// Runs a server and then a client, each of which must print `expected`.
fn run_server_and_client(settings: &str, server: &str, client: &str, expected: &str) {
    if !is_installed(server) || !is_installed(client) {
        return;
    }
    let fabric = new_fabric();
    let tcp_port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let start = |command_line: &str| {
        start(
            &command_line.replace("TCP_PORT", &tcp_port.to_string()),
            &fabric,
            settings,
        )
    };
    let listens = || match server.contains("TCP_PORT") {
        true => ["/proc/net/tcp", "/proc/net/tcp6"]
            .iter()
            .any(|table| has_line(table, [&format!(":{tcp_port:04X} "), " 0A "])),
        false => has_line(
            "/proc/net/unix",
            [&format!("/{fabric}/port/"), " 00010000 "],
        ),
    };
    let mut server = start(server);
    eventually(|| (listens() || server.try_wait().unwrap().is_some()).then_some(()));
    for text in [start(client), server].map(finish) {
        assert!(text.contains(expected), "no `{expected}` in:\n{text}");
    }
}

#[test]
fn ucmatose() {
    for profile in ["mlx5", "irdma"] {
        run_server_and_client(
            &format!("{profile} LEAKS=1"),
            "ucmatose -c 8 -m",
            "ucmatose -c 8 -m -s 127.0.0.1",
            "no leaks",
        );
    }
    run_server_and_client(
        "mlx4",
        "ucmatose -f ipv6 -b ::1",
        "ucmatose -f ipv6 -s ::1",
        "return status 0",
    );
}

#[test]
fn udaddy() {
    run_server_and_client(
        "",
        "udaddy -c 3",
        "udaddy -c 3 -s 127.0.0.1",
        "return status 0",
    );
}

#[test]
fn rping() {
    for profile in ["mlx5", "iwarp"] {
        run_server_and_client(
            profile,
            "rping -s -a 127.0.0.1 -C 5 -vV",
            "rping -c -a 127.0.0.1 -C 5 -vV",
            "rdma-ping-4: EFGH",
        );
    }
}

#[test]
fn rdma_xclient_and_xserver() {
    run_server_and_client("", "rdma_xserver -c x", "rdma_xclient -c x", "end 0");
}

#[test]
fn ibv_devinfo() {
    if is_installed("ibv_devinfo") {
        let text = finish(start("ibv_devinfo -v", &new_fabric(), "mlx4"));
        assert!(
            [
                "emulated_mlx4",
                "0x0000ffffffffffff",
                "427000kHZ",
                "PORT_ACTIVE"
            ]
            .iter()
            .all(|part| text.contains(part))
        );
    }
}

#[test]
fn ibv_rc_pingpong_with_timestamps() {
    let server = "ibv_rc_pingpong -t -n 100 -p TCP_PORT";
    run_server_and_client(
        "POST_IN_BATCH=1",
        server,
        &format!("{server} 127.0.0.1"),
        "Average receive completion clock cycles",
    );
}

fn run_both_ends(settings: &str, server: &str, expected: &str) {
    let server = format!("{server} -p TCP_PORT");
    run_server_and_client(settings, &server, &format!("{server} 127.0.0.1"), expected);
}

#[test]
fn the_pingpong_examples_connect_by_hand() {
    for (settings, gid) in [
        ("mlx5", ""),
        ("mlx4 GRH_REQUIRED=1", "-g 0"),
        ("mlx5-roce", "-g 3"),
    ] {
        for program in [
            "ibv_rc_pingpong -c",
            "ibv_rc_pingpong -e",
            "ibv_ud_pingpong -s 512",
            "ibv_srq_pingpong -e",
        ] {
            let settings = format!("{settings} NO_CM=1");
            run_both_ends(&settings, &format!("{program} -n 50 {gid}"), "50 iters in");
        }
        run_both_ends(
            settings,
            &format!("ibv_xsrq_pingpong -n 50 {gid}"),
            "success",
        );
    }
}

#[test]
fn ibv_rc_pingpong_with_wr_builders() {
    run_both_ends("", "ibv_rc_pingpong -N -c -n 50", "50 iters in");
}

#[test]
fn ib_write_lat() {
    run_both_ends("DELAY_NS=200000", "ib_write_lat -F -n 50", "t_typical");
}

#[test]
fn perftest_connects_by_hand() {
    for profile in ["mlx5", "mlx5-roce"] {
        for program in [
            "ib_send_bw -c UD -s 512",
            "ib_write_bw -c XRC",
            "ib_read_bw -q 2",
            "ib_atomic_bw",
        ] {
            run_both_ends(
                &format!("{profile} NO_CM=1"),
                &format!("{program} -F -n 200"),
                "MsgRate",
            );
        }
    }
}

/// perftest's server tells its client to connect before it listens, so the client must wait for the listener.
const FOR_PERFTEST: &str = "LISTENER_WAIT_MS=30000";

#[test]
fn ib_send_lat() {
    run_server_and_client(
        FOR_PERFTEST,
        "ib_send_lat -R -F -n 200",
        "ib_send_lat -R -F -n 200 127.0.0.1",
        "t_typical",
    );
}

#[test]
fn ib_send_bw() {
    let server = "ib_send_bw -R -F -s 64 -Q 1 -n 30000";
    run_server_and_client(
        FOR_PERFTEST,
        server,
        &format!("{server} 127.0.0.1"),
        "MsgRate",
    );
}

#[test]
fn loading_the_library_does_nothing() {
    let text = finish(start(
        "ls -l /proc/self/fd",
        &new_fabric(),
        "no-such-profile LEAKS=1",
    ));
    assert!(!text.contains("emulated-nic"), "{text}");
}
