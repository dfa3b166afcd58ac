//! Two lab hosts, each with its own clock, joined by a link that can be made slow or lossy. These
//! tests run on the second host, and the `agent` script starts their servers on the first.

mod check;
mod nfs;
mod packet_sizes;
mod perftest;
mod planted;
mod several_nics;
mod watch;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::everywhere::main_job::assert_rows_agree;
use crate::everywhere::serving::LONG_RUN;
use crate::everywhere::signals::{reaction, timeout};
use crate::support::{CQTRACE, Command, Row, TestBed, Trace, World, eventually};

const HOUR_NS: i64 = 3_600_000_000_000;

/// Has the agent run `script` on the first host. Its output goes to `/lab/NAME.job.out`.
fn start_on_first_host(name: impl std::fmt::Display, script: &str) {
    assert_eq!(
        std::env::var("LAB_HOST").as_deref(),
        Ok("2"),
        "this test is for the second host of `lab pair`"
    );
    std::fs::write(format!("/lab/{name}.new"), script).unwrap();
    std::fs::rename(format!("/lab/{name}.new"), format!("/lab/{name}.job")).unwrap();
}

/// Runs `script` on the first host, and fails unless it succeeds.
fn run_on_first_host(script: &str) {
    static SCRIPTS: AtomicUsize = AtomicUsize::new(0);
    let name = format!("script{}", SCRIPTS.fetch_add(1, Relaxed));
    start_on_first_host(&name, &format!("(set -e\n{script}\n); echo status $?."));
    let output = eventually(script, || {
        std::fs::read_to_string(format!("/lab/{name}.job.out"))
            .ok()
            .filter(|output| output.contains("status ") && output.ends_with(".\n"))
    });
    assert!(output.ends_with("status 0.\n"), "{script}\n{output}");
}

/// A server on the first host. It runs until the lab shuts down.
struct RemoteServer {
    port: u16,
}

impl RemoteServer {
    fn serve(port: u16, wrapper: &str) -> Self {
        start_on_first_host(port, &format!("{wrapper} {CQTRACE} serve -p {port}"));
        let remote = Self { port };
        remote.wait_for("listening");
        remote
    }

    #[track_caller]
    fn wait_for(&self, wanted: &str) {
        eventually(wanted, || {
            std::fs::read_to_string(format!("/lab/{}.job.out", self.port))
                .ok()
                .filter(|log| log.contains(wanted))
        });
    }

    fn client(&self, world: &World, arguments: &str) -> Command {
        world.cqtrace(&format!(
            "run 192.0.2.1 -p {} --csv t.csv {arguments}",
            self.port
        ))
    }

    #[track_caller]
    fn run(&self, world: &World, arguments: &str) -> Trace {
        self.client(world, arguments).run().succeeds();
        world.trace()
    }
}

/// A netem qdisc that delays or drops the packets that this host sends. It is removed on drop.
struct Netem<'a>(&'a World);

impl<'a> Netem<'a> {
    fn add(world: &'a World, settings: &str) -> Self {
        world
            .command(&format!("tc qdisc add dev eth0 root netem {settings}"))
            .run()
            .succeeds();
        Self(world)
    }

    /// Applies `settings` only to the IPv4 packets that one of these `u32` selectors matches.
    fn only_for(world: &'a World, selectors: &[String], settings: &str) -> Self {
        let mut script = format!(
            "tc qdisc add dev eth0 root handle 1: prio bands 2 priomap {}; \
             tc qdisc add dev eth0 parent 1:2 netem {settings}",
            "0 ".repeat(16)
        );
        for selector in selectors {
            script += &format!(
                "; tc filter add dev eth0 parent 1: protocol ip prio 1 \
                 u32 match {selector} flowid 1:2"
            );
        }
        world.command("sh -ec").arg(script).run().succeeds();
        Self(world)
    }
}

/// Selects the packets whose IP length has this bit set.
fn ip_length_has_bit(bit: u16) -> String {
    format!("u16 {bit:#x} {bit:#x} at 2")
}

impl Drop for Netem<'_> {
    fn drop(&mut self) {
        self.0.command("tc qdisc del dev eth0 root").run();
    }
}

/// This host's system clock, moved forward until this is dropped.
struct MovedClock<'a>(&'a World);

impl<'a> MovedClock<'a> {
    fn forward(world: &'a World) -> Self {
        world.command("date -s").arg("+30 seconds").run().succeeds();
        Self(world)
    }
}

impl Drop for MovedClock<'_> {
    fn drop(&mut self) {
        self.0.command("date -s").arg("-30 seconds").run();
    }
}

fn median_latency<'a>(rows: impl IntoIterator<Item = &'a &'a Row>) -> i64 {
    let mut latencies: Vec<i64> = rows.into_iter().map(|row| row.int("latency_ns")).collect();
    latencies.sort_unstable();
    latencies[latencies.len() / 2]
}

#[test]
#[ignore = "needs two lab hosts"]
fn the_main_job_runs_between_two_hosts() {
    let world = World::new();
    let trace = RemoteServer::serve(7500, "").run(&world, "-c 4 -C 1000 -S 256 --verify");
    trace.assert_complete(Trace::BOTH_WAYS, 4, 1000);
    assert_rows_agree(&trace);
    assert_eq!(
        [&trace.json["client"]["host"], &trace.json["server"]["host"]],
        ["lab2", "lab1"]
    );
    assert!(!trace.has_warning("shared-core"));
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_clock_moved_by_an_hour_is_found() {
    let world = World::new();
    // The hosts booted at different times, so a server with an unmoved clock gives the baseline
    // offset.
    let servers = [
        RemoteServer::serve(7501, ""),
        RemoteServer::serve(7502, "unshare --time --monotonic 3600 --fork"),
    ];
    let [unmoved, moved] =
        servers.map(|server| server.run(&world, "--pattern pingpong -C 50 --wait event"));
    let clock = |trace: &Trace, key: &str| trace.json["clock"][key].as_i64().unwrap();
    let drift_between =
        (clock(&moved, "started_monotonic_ns") - clock(&unmoved, "started_monotonic_ns")) / 2000;
    let error = clock(&moved, "offset_ns") - clock(&unmoved, "offset_ns") - HOUR_NS;
    let bound = clock(&moved, "offset_bound_ns") + clock(&unmoved, "offset_bound_ns");
    println!("the hour was found to within {error} ns, with a bound of {bound} ns");
    assert!(error.abs() <= bound + drift_between && bound < 50_000_000);
    assert_rows_agree(&moved);
}

#[test]
#[ignore = "needs two lab hosts"]
fn delay_added_to_one_direction_shows_in_that_direction_alone() {
    let world = World::new();
    let server = RemoteServer::serve(7503, "");
    let mut client = server
        .client(&world, "--pattern pingpong --wait event --rate 25 -C 150")
        .spawn();
    client.wait_until_polling();
    std::thread::sleep(Duration::from_millis(2200));
    let _slow = Netem::add(&world, "delay 20ms");
    client.finish().succeeds();
    let trace = world.trace();
    let rise = |side| {
        let rows = trace.stream(side, "rx");
        median_latency(&rows[120..]) - median_latency(&rows[..40])
    };
    let towards_server = rise("server");
    let towards_client = rise("client");
    println!(
        "one way rose by {towards_server} ns towards the server \
         and by {towards_client} ns towards the client"
    );
    assert!((16_000_000..25_000_000).contains(&towards_server) && towards_client.abs() < 4_000_000);
}

#[test]
#[ignore = "needs two lab hosts"]
fn hosts_that_are_not_in_step_contradict_clocks_synced() {
    let world = World::new();
    let server = RemoteServer::serve(7504, "");
    let _moved = MovedClock::forward(&world);
    let trace = server.run(&world, "--clocks-synced -C 5");
    assert!(trace.has_warning("clocks-not-synced"));
}

#[test]
#[ignore = "needs two lab hosts"]
fn loss_is_reported_as_lost_datagrams_or_as_counters() {
    let world = World::new();
    let server = RemoteServer::serve(7505, "");
    if world.bed == TestBed::Siw {
        server
            .client(&world, "--transport ud")
            .run()
            .exits(1)
            .says(&["no UD transport"]);
        return;
    }
    // The timeout is long because a lost connection request is retried only after seconds.
    let flags = "--pattern stream --wait event --timeout 60s";
    let _lossy = Netem::add(&world, "loss 2%");
    let trace = server.run(&world, &format!("{flags} --transport ud -C 3000 --depth 8"));
    let lost = trace.seqs("server", "rx", "lost").len();
    println!("{lost} of 3000 datagrams were lost");
    // 60 losses are expected, and these limits are five standard deviations from that.
    assert!((22..=98).contains(&lost) && trace.summary("server", "rx")["messages"] == 3000 - lost);

    server
        .client(
            &world,
            &format!("{flags} --ack-timeout 14 -C 800 --depth 8 --verbose"),
        )
        .run()
        .succeeds()
        .prints(&["Counters", "out_of_seq_request"]);
    world.trace().assert_complete(Trace::ONE_WAY, 1, 800);
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_slow_path_that_keeps_moving_never_times_out() {
    let world = World::new();
    let server = RemoteServer::serve(7506, "");
    let _slow = Netem::add(&world, "delay 150ms");
    let trace = server.run(
        &world,
        &format!(
            "--pattern pingpong --wait event -C 25 --timeout {}s",
            timeout().as_secs()
        ),
    );
    assert!(
        trace.summary("client", "rx")["window_ns"].as_u64().unwrap() > timeout().as_nanos() as u64
    );
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_cut_cable_fails_both_ends_in_time_and_the_server_goes_on() {
    let world = World::new();
    let transports: &[&str] = if world.bed == TestBed::Rxe {
        &["rc", "ud"]
    } else {
        &["rc"]
    };
    for (port, (transport, wait)) in (7510..).zip(
        transports
            .iter()
            .flat_map(|transport| [(transport, "poll"), (transport, "event")]),
    ) {
        let server = RemoteServer::serve(port, "");
        let mut client = server
            .client(
                &world,
                &format!(
                    "{LONG_RUN} --transport {transport} --wait {wait} --timeout {}s",
                    timeout().as_secs()
                ),
            )
            .spawn();
        client.wait_until_polling();
        std::thread::sleep(Duration::from_millis(300));
        let cut = Netem::add(&world, "loss 100%");
        let finished = client
            .finish()
            .exits(1)
            .says(&["while moving messages", "connection 0 had"]);
        assert!(
            finished.waited < reaction() && world.trace().json["status"] == "failed",
            "{:?}",
            finished.waited
        );
        server.wait_for("failed: while moving messages");
        drop(cut);
        server
            .run(&world, "-C 5")
            .assert_complete(Trace::BOTH_WAYS, 1, 5);
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn an_interrupt_brings_the_other_hosts_records() {
    let world = World::new();
    let mut client = RemoteServer::serve(7507, "")
        .client(&world, LONG_RUN)
        .spawn();
    client.wait_until_polling();
    std::thread::sleep(Duration::from_millis(500));
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
    assert!(!world.trace().seqs("server", "rx", "ok").is_empty());
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_mesh_meets_on_a_shared_file_system_and_keeps_to_its_subnet() {
    let world = World::new();
    for (name, subnet, prefix) in [
        ("global", "2001:db8::/64", "2001:db8::"),
        ("local", "fe80::/64", "fe80::"),
    ] {
        let mesh = format!(
            "mesh --ranks 2 --subnet {subnet} --pattern pingpong -C 20 --wait event \
             --out /lab/{name}"
        );
        start_on_first_host(name, &format!("{CQTRACE} {mesh} --rank 1"));
        world
            .cqtrace(&format!("{mesh} --rank 0 --require messages==20"))
            .run()
            .succeeds();
        let rows = world.sheet(&format!("/lab/{name}/summary.csv"));
        let pairs: Vec<_> = rows
            .iter()
            .map(|row| [&*row["from_host"], &row["to_host"], &row["status"]])
            .collect();
        assert_eq!(
            pairs,
            [["lab2", "lab1", "complete"], ["lab1", "lab2", "complete"]]
        );
        let run = &world.json_file(&format!("/lab/{name}/ranks/0.jsonl"))["summary"];
        assert!(
            ["client", "server"]
                .iter()
                .all(|end| run[end]["address"].as_str().unwrap().starts_with(prefix)),
            "{run}"
        );
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_run_whose_data_connections_alone_are_cut_ends_at_its_timeout() {
    let world = World::new();
    let server = RemoteServer::serve(7520, "");
    let mut cases = vec![
        (1, "--pattern stream"),
        (3, "--pattern stream --rate 100"),
        (3, "--pattern pingpong"),
    ];
    if world.bed == TestBed::Rxe {
        cases.extend([
            (3, "--pattern exchange"),
            (3, "--pattern stream --transport ud"),
            (1, "--pattern pingpong --transport ud"),
        ]);
    }
    // Soft-iWARP does not apply the ToS, so its data packets are matched by MPA's length field,
    // which is the payload plus an 18-byte header.
    let data = if world.bed == TestBed::Rxe {
        "ip tos 0x20 0xfc"
    } else {
        "u16 530 0xffff at 52"
    };
    // The clocks are probed every 2 s, so the cases have timeouts both below and above that.
    for (seconds, flags) in cases {
        let _filter = Netem::only_for(&world, &[data.to_owned()], "loss 0%");
        let flags = format!(
            "{flags} --tos 32 -S 512 --duration 1h --depth 8 --wait event --timeout {seconds}s"
        );
        let mut client = server.client(&world, &flags).spawn();
        client.wait_until_polling();
        std::thread::sleep(Duration::from_millis(300));
        world
            .command("tc qdisc change dev eth0 parent 1:2 netem loss 100%")
            .run()
            .succeeds();
        let finished = client.finish().exits(1).says(&["while moving messages"]);
        assert!(
            finished.waited < Duration::from_secs(seconds) + reaction(),
            "{flags}: {:?}",
            finished.waited
        );
        assert!(
            !finished.stderr.contains("MTU is the usual")
                && !world.trace().has_warning("no-peer-records"),
            "{flags}: {}",
            finished.stderr
        );
    }
}

#[test]
#[ignore = "needs two lab hosts"]
fn datagrams_that_are_slower_than_their_credits_are_not_lost_while_the_receiver_is_frozen() {
    let world = World::new();
    if world.bed == TestBed::Siw {
        return;
    }
    let stop_and_go = "while sleep 0.1; do kill -STOP $!; sleep 0.1; kill -CONT $!; done";
    start_on_first_host(
        7521,
        &format!("{CQTRACE} serve -p 7521 --once & {stop_and_go} 2> /dev/null & wait -n; kill $!"),
    );
    let server = RemoteServer { port: 7521 };
    server.wait_for("listening");
    let _slow = Netem::only_for(&world, &[ip_length_has_bit(0x800)], "delay 60ms");
    let trace = server.run(
        &world,
        "--pattern stream --transport ud -S 2100 -C 200 --rx-depth 8 --wait event",
    );
    trace.assert_complete(Trace::ONE_WAY, 1, 200);
}
