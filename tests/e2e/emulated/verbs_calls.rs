//! Arguments of verbs calls that change a real NIC's speed and nothing else, as the emulator reports them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::support::{CQTRACE, Server, Trace, World, released_program};

/// The fields of one reported call.
type Call = BTreeMap<String, String>;

/// A run, and the calls that each end made.
struct Observed {
    world: World,
    trace: Trace,
}

impl Observed {
    fn run(flags: &str) -> Self {
        Self::between(CQTRACE, CQTRACE, flags)
    }

    fn between(client: &str, server: &str, flags: &str) -> Self {
        let world = World::emulated();
        let reporting = |line: String, side| {
            let line = line.replace(CQTRACE, "cqtrace");
            world
                .command(&line)
                .nic("CALLS", "1")
                .nic("LOG", world.path(side))
        };
        let server = Server::start(reporting(format!("{server} serve -p 0"), "server"));
        let port = server.port;
        let line = format!("{client} run 127.0.0.1 -p {port} --csv t.csv --wait event {flags}");
        reporting(line, "client").run().succeeds();
        let trace = world.trace();
        Self { world, trace }
    }

    fn calls(&self, side: &str, name: &str) -> Vec<Call> {
        let log = std::fs::read_to_string(self.world.path(side)).unwrap();
        let prefix = format!("emulated-nic: {name} ");
        let field = |field: &str| {
            field
                .split_once('=')
                .map(|(key, value)| (key.into(), value.into()))
        };
        log.lines()
            .filter_map(|line| line.strip_prefix(&prefix)?.split(' ').map(field).collect())
            .collect()
    }

    /// `key` of the client's calls for messages of this size.
    fn numbers(&self, name: &str, bytes: u32, key: &str) -> Vec<u64> {
        let mut calls = self.calls("client", name);
        calls.retain(|call| call["bytes"] == bytes.to_string());
        calls
            .iter()
            .map(|call| call[key].parse().unwrap())
            .collect()
    }

    /// The different addresses among [`Self::numbers`], counted from the lowest.
    fn offsets(&self, name: &str, bytes: u32, key: &str) -> Vec<u64> {
        let addresses = BTreeSet::from_iter(self.numbers(name, bytes, key));
        let lowest = addresses.first().unwrap();
        addresses.iter().map(|address| address - lowest).collect()
    }
}

fn slots(count: u64, stride: u64) -> Vec<u64> {
    (0..count).map(|slot| slot * stride).collect()
}

#[test]
fn every_mr_has_relaxed_ordering_unless_it_is_turned_off() {
    for (flags, is_on) in [("", true), ("--relaxed-ordering off", false)] {
        let run = Observed::run(flags);
        for side in ["client", "server"] {
            let relaxed: Vec<bool> = run
                .calls(side, "reg_mr")
                .iter()
                .map(|call| call["relaxed"] == "true")
                .collect();
            // The control connection's comes before the plan. Then come the source, the sink and the credits.
            assert_eq!(relaxed, [true, is_on, is_on, is_on], "{side}");
            assert_eq!(run.trace.json[side]["relaxed_ordering"], is_on);
        }
    }
}

#[test]
fn a_server_of_the_first_release_is_not_said_to_have_relaxed_ordering() {
    let Some(released) = released_program() else {
        return;
    };
    for (flags, is_on) in [("", true), ("--relaxed-ordering off", false)] {
        let json = Observed::between(CQTRACE, &released, flags).trace.json;
        assert_eq!(
            json!([
                json["client"]["relaxed_ordering"],
                json["server"]["relaxed_ordering"]
            ]),
            json!([is_on, null])
        );
    }
}

#[test]
fn small_messages_step_through_a_page_unless_they_go_one_at_a_time() {
    let run = Observed::run("-S 130 --inline 0");
    assert_eq!(run.offsets("post_send", 130, "local"), slots(21, 192));
    assert_eq!(run.offsets("deliver", 130, "address"), slots(21, 192));
    let run = Observed::run("-S 130 --srq");
    assert_eq!(run.offsets("deliver", 130, "address"), slots(21, 192));
    let run = Observed::run("-S 130 --pattern pingpong -C 50");
    assert_eq!(run.offsets("deliver", 130, "address"), [0]);

    for (flags, bytes, expected) in [
        ("--op write -S 130", 130, slots(21, 192)),
        (
            "--op write-imm -S 130 --signal-every 4",
            130,
            slots(21, 192),
        ),
        ("--op write -S 130 --post-list 8", 130, slots(8, 192)),
        ("--op read -S 2k --timestamps off", 2048, slots(2, 2048)),
        ("--op read -S 2049", 2049, vec![0]),
        ("--op read -S 130 --depth 1 -C 50", 130, vec![0]),
        ("--op fetch-add", 8, slots(64, 64)),
    ] {
        let run = Observed::run(&format!("{flags} --inline 0"));
        for key in ["local", "remote"] {
            assert_eq!(run.offsets("post_send", bytes, key), expected, "{flags}");
        }
    }
    // An inline WR has no local address.
    let run = Observed::run("--op write -S 130");
    assert_eq!(run.offsets("post_send", 130, "remote"), slots(21, 192));
}

#[test]
fn each_spread_compare_and_swap_expects_what_its_word_holds() {
    let run = Observed::run("--op cmp-swap -c 2 -C 200");
    let mut words = BTreeMap::new();
    let addresses = run.numbers("post_send", 8, "remote");
    for (address, compare) in addresses
        .into_iter()
        .zip(run.numbers("post_send", 8, "compare"))
    {
        let word = words.entry(address).or_insert(0);
        assert_eq!(compare, *word);
        *word += 1;
    }
    assert_eq!((words.len(), words.values().sum::<u64>()), (128, 400));
}

#[test]
fn writes_stay_within_the_buffer_of_a_release_that_does_not_spread() {
    let Some(released) = released_program() else {
        return;
    };
    for (client, server) in [(CQTRACE, &*released), (&released, CQTRACE)] {
        let run = Observed::between(client, server, "--op write -S 130 -c 3");
        assert_eq!(run.offsets("post_send", 130, "remote"), slots(3, 192));
        Observed::between(client, server, "--op cmp-swap -c 3");
    }
}

#[test]
fn clock_probes_and_credits_are_sent_inline() {
    let run = Observed::run("-S 4k");
    for side in ["client", "server"] {
        let mut small = run.calls(side, "post_send");
        small.retain(|call| (1..=64).contains(&call["bytes"].parse::<u32>().unwrap()));
        let qps: BTreeSet<_> = small.iter().map(|call| &call["qp"]).collect();
        assert_eq!(qps.len(), 2, "the control and credit connections");
        assert!(
            small.iter().all(|call| call["inline"] == "true"),
            "{small:?}"
        );
    }
}

#[test]
fn each_threads_qps_are_made_on_its_core_and_in_its_own_thread_domain() {
    let qps_of_threads = |run: &Observed| {
        let mut counts = BTreeMap::new();
        // The credit QPs and data QPs are the last to be made.
        for call in run.calls("client", "create_qp").iter().rev().take(6) {
            *counts
                .entry((call["td"].clone(), call["cpus"].clone()))
                .or_insert(0) += 1;
        }
        counts
    };
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
    let cpu = (0..)
        .find(|&cpu| allowed.is_set(cpu).unwrap())
        .unwrap()
        .to_string();

    let counts = qps_of_threads(&Observed::run(&format!(
        "-C 1 -c 4 --threads 2 --cpus {cpu}"
    )));
    assert_eq!(counts.values().collect::<Vec<_>>(), [&3, &3]);
    assert!(
        counts.keys().all(|(td, cpus)| td != "0" && *cpus == cpu),
        "{counts:?}"
    );

    let counts = qps_of_threads(&Observed::run(&format!("-C 1 -c 5 --cpus {cpu}")));
    let [((td, cpus), 6)] = &Vec::from_iter(counts)[..] else {
        panic!("one thread's QPs differ")
    };
    assert!(td != "0" && *cpus == cpu);
}

#[test]
fn messages_are_posted_with_ibv_wr_where_the_provider_has_it() {
    for (profile, flags, posting) in [
        ("mlx5", "", "ibv_wr"),
        ("mlx5", "--connect tcp --transport ud", "ibv_wr"),
        ("mlx5", "-S 0", "ibv_post_send"),
        ("mlx5", "--datapath post-send", "ibv_post_send"),
        ("mlx4", "", "ibv_post_send"),
        ("iwarp", "", "ibv_post_send"),
        // These two have it, with faults.
        ("hns", "", "ibv_post_send"),
        ("bnxt-re", "", "ibv_post_send"),
    ] {
        let world = World::emulated();
        let line = format!("run --loopback --pattern stream -C 5 --wait event --csv t.csv {flags}");
        world.cqtrace(&line).profile(profile).run().succeeds();
        let json = world.trace().json;
        assert_eq!(
            json!([json["client"]["posting"], json["server"]["posting"]]),
            json!([posting, null])
        );
    }
}
