//! `cqtrace mesh`: under a real launcher, and with ranks that fail.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::{Command, Process, World, eventually, is_available, number, on_path, seconds};

const QUICK: &str = "--pattern stream -C 9 --wait event";

fn rank(world: &World, rank: usize, ranks: usize, flags: &str) -> Command {
    world.cqtrace(&format!("mesh --rank {rank} --ranks {ranks} {flags}"))
}

fn start<const RANKS: usize>(world: &World, flags: &str) -> [Process; RANKS] {
    std::array::from_fn(|number| rank(world, number, RANKS, flags).spawn())
}

/// Each pair whose status is not `complete`, with its status and reason.
fn gaps(world: &World, pairs: usize) -> Vec<(usize, usize, String)> {
    let rows = world.sheet("m/summary.csv");
    assert_eq!(rows.len(), pairs);
    let gaps = rows
        .iter()
        .filter(|row| row["status"] != "complete")
        .inspect(|row| assert_eq!(row["p50_ns"], ""));
    gaps.map(|row| {
        (
            number(row, "from") as usize,
            number(row, "to") as usize,
            format!("{}: {}", row["status"], row["error"]),
        )
    })
    .collect()
}

/// Runs a shell script as each rank, on loopback alone.
fn mpirun(world: &World, ranks: usize, flags: &str, script: &str) -> Command {
    let as_root = if std::os::unix::fs::MetadataExt::uid(&world.path("").metadata().unwrap()) == 0 {
        "--allow-run-as-root"
    } else {
        ""
    };
    let line = format!(
        "mpirun {as_root} --oversubscribe --bind-to none --mca oob_tcp_if_include lo {flags} -n {ranks} sh -c"
    );
    world.command(&line).arg(script).env("NO_COLOR", "1")
}

/// Needs Open MPI, and Chromium for the page.
#[test]
fn under_mpirun_eight_ranks_fill_every_cell_and_the_slow_one_is_named() {
    if !is_available("mpirun", on_path("mpirun")) {
        return;
    }
    let world = World::emulated();
    let script = format!(
        "[ $OMPI_COMM_WORLD_RANK = 5 ] && export EMULATED_NIC_LINK_DELAY_NS=2000000; exec $CQTRACE mesh {QUICK} --timeout 30s --out m"
    );
    let finished = mpirun(&world, 8, "", &script)
        .nic("DELAY_NS", "500000")
        .run()
        .succeeds()
        .prints(&["Stands out rank 5 ("]);
    assert_eq!(
        finished
            .stdout
            .matches(": median post to completion")
            .count(),
        1,
        "{}",
        finished.stdout
    );
    assert_eq!(gaps(&world, 56), []);
    for row in world.sheet("m/summary.csv") {
        // A round trip crosses the emulator's wire twice.
        let truth = if row["from"] == "5" || row["to"] == "5" {
            5e6
        } else {
            1e6
        };
        assert!(
            (0.9 * truth..1.5 * truth).contains(&number(&row, "p50_ns")),
            "{row:?}"
        );
    }
    world
        .cqtrace("report m --require tx.p50<3ms")
        .run()
        .exits(3)
        .says(&["0 → 5", "the first of 14 misses"]);

    let Some(page) = world.browse("m/report.html") else {
        return;
    };
    let latency = page.split("</svg>").next().unwrap();
    assert_eq!(
        (
            latency.matches("class=\"h\"").count(),
            latency.matches("fill-opacity=\"0.68\"").count()
        ),
        (56, 14)
    );
}

/// Needs Open MPI.
#[test]
fn under_mpirun_a_rank_killed_in_mid_run_costs_only_its_own_cells() {
    if !is_available("mpirun", on_path("mpirun")) {
        return;
    }
    let world = World::emulated();
    let script = format!(
        "echo $$ > pid.$OMPI_COMM_WORLD_RANK; \
         exec $CQTRACE mesh --pattern stream --rate 100 -C 30 --wait event --timeout {} --out m",
        seconds(4)
    );
    let job = mpirun(&world, 4, "--enable-recovery", &script).spawn();
    // Rank 0 would have written the report.
    eventually("rank 0's first result", || {
        world.path("m/ranks/0.jsonl").exists().then_some(())
    });
    let victim = fs::read_to_string(world.path("pid.0"))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(victim), Signal::SIGKILL).unwrap();
    job.finish()
        .prints(&["died or froze"])
        .says(&["runs are not complete"]);
    let gaps = gaps(&world, 12);
    assert!(
        gaps.iter()
            .all(|(from, to, reason)| (*from == 0 || *to == 0) && reason.starts_with("failed: ")),
        "{gaps:?}"
    );
    assert!(
        gaps.iter().any(|gap| gap.2.contains("died or froze")),
        "{gaps:?}"
    );
}

#[test]
fn ranks_that_never_start_or_have_no_device_cost_only_their_own_cells() {
    let world = World::emulated();
    let patience = seconds(6);
    let flags = format!("{QUICK} --start-timeout {patience} --out m");
    let mut broken = rank(&world, 1, 5, &format!("{flags} --device nosuch")).spawn();
    broken.wait_for("there is no RDMA device called nosuch");
    let [reporter, others @ ..] = [2, 3, 4].map(|number| rank(&world, number, 5, &flags).spawn());
    reporter
        .finish()
        .exits(1)
        .says(&["14 of 20 runs are not complete"])
        .prints(&[&format!("rank 0 did not start within {patience}")]);
    others
        .into_iter()
        .for_each(|other| drop(other.finish().succeeds()));
    broken.finish().exits(1);
    for (from, to, reason) in gaps(&world, 20) {
        let expected = if from == 0 || (to == 0 && from != 1) {
            "rank 0 did not start"
        } else {
            "rank 1 could not start"
        };
        assert!(
            from.min(to) < 2 && reason.contains(expected),
            "{from} {to} {reason}"
        );
    }
    rank(&world, 0, 5, &flags)
        .run()
        .exits(1)
        .says(&["the others have gone on without this rank"]);
}

#[test]
fn an_earlier_jobs_files_are_never_taken_for_this_ones() {
    let world = World::emulated();
    let flags = format!("{QUICK} --timeout {} --out m", seconds(1));
    // Killed before its partner started, so that its files say it is still waiting.
    let earlier = rank(&world, 0, 2, &flags).spawn();
    eventually("the earlier job", || {
        world.path("m/ranks/0.json").exists().then_some(())
    });
    drop(earlier);
    for rank in start::<2>(&world, &flags) {
        rank.finish()
            .exits(2)
            .says(&["m holds the files of another job"]);
    }
    assert!(!world.path("m/summary.csv").exists() && !world.path("m/ranks/1.state").exists());
    world
        .cqtrace("sweep --loopback --out m")
        .run()
        .exits(2)
        .says(&["already has a mesh.json"]);
    world
        .cqtrace("mesh --out n")
        .run()
        .exits(2)
        .says(&["start it with srun or mpirun"]);
}

#[test]
fn the_senders_of_an_incast_wait_for_the_last_and_run_together() {
    let world = World::emulated();
    let flags = "--topology incast --target 1 --pattern stream --rate 100 --duration 2s --wait event --out m";
    let early = [0, 1, 2].map(|number| rank(&world, number, 4, flags).spawn());
    let is_connected = |rank| {
        fs::read_to_string(world.path(format!("m/ranks/{rank}.state")))
            .is_ok_and(|state| state.contains("\"step\":1,"))
    };
    eventually("two senders to connect", || {
        (is_connected(0) && is_connected(2)).then_some(())
    });
    let last_launched = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as f64;
    rank(&world, 3, 4, flags).run().succeeds();
    early
        .into_iter()
        .for_each(|rank| drop(rank.finish().succeeds()));

    let rows = world.sheet("m/summary.csv");
    assert_eq!(
        rows.iter()
            .map(|row| [&*row["from"], &row["to"]])
            .collect::<Vec<_>>(),
        [["0", "1"], ["2", "1"], ["3", "1"]]
    );
    assert!(
        rows.iter()
            .all(|row| number(row, "started_unix_ns") > last_launched)
    );
    assert_eq!(
        world.json_file("m/ranks/3.jsonl")["summary"]["server"]["other_clients"],
        2
    );
}

#[test]
fn ctrl_c_leaves_a_report_of_what_there_is() {
    let world = World::emulated();
    let [mut sender, receiver] = start(&world, "--rate 10 --duration 1h --wait event --out m");
    sender.wait_until_polling();
    sender.signal(Signal::SIGINT);
    receiver.signal(Signal::SIGINT);
    sender.finish().exits(130);
    // It may have seen that the sender was gone, and reported, before its own signal came.
    assert_ne!(receiver.finish().status, Some(0));
    assert_eq!(gaps(&world, 2).len(), 2);
}

#[test]
fn two_meshes_are_compared_pair_by_pair() {
    let world = World::emulated();
    for (folder, delay) in [("old", "0"), ("new", "2000000")] {
        let ranks = [0, 1, 2].map(|number| {
            let rank = rank(&world, number, 3, &format!("{QUICK} --out {folder}"))
                .nic("DELAY_NS", "500000");
            rank.nic("LINK_DELAY_NS", if number == 2 { delay } else { "0" })
                .spawn()
        });
        ranks
            .into_iter()
            .for_each(|rank| drop(rank.finish().succeeds()));
    }
    world
        .cqtrace("compare old new --require tx.p50<+100%")
        .run()
        .exits(3)
        .says(&["→ rank 2", "the first of 4 misses"]);
    world
        .cqtrace("compare new old --require tx.p50<+100%")
        .run()
        .succeeds();
    fs::write(world.path("new/ranks/1.jsonl"), "{}\n").unwrap();
    world
        .cqtrace("compare old new")
        .run()
        .exits(1)
        .says(&["1.jsonl is damaged: line 1"]);
}

#[test]
fn an_incast_outwaits_a_frozen_sender_and_goes_on_without_it() {
    let world = World::emulated();
    let timeout = seconds(4);
    let flags = format!("--topology incast {QUICK} --timeout {timeout} --out m");
    let [target, frozen] = [0, 1].map(|number| rank(&world, number, 3, &flags).spawn());
    eventually("both to join", || {
        (world.path("m/ranks/0.json").exists() && world.path("m/ranks/1.json").exists())
            .then_some(())
    });
    frozen.signal(Signal::SIGSTOP);
    rank(&world, 2, 3, &flags).run().succeeds();
    target.finish().exits(1).prints(&["died or froze"]);
    let gaps = gaps(&world, 2);
    assert!(
        matches!(&gaps[..], [(1, 0, reason)] if reason.contains(&format!("silent for {timeout}"))),
        "{gaps:?}"
    );
}

#[test]
fn an_incasts_target_with_too_few_open_files_says_so_before_any_sender_connects() {
    let world = World::emulated();
    let flags = format!("--topology incast {QUICK} --threads 16 -c 16 --out m");
    let target = world
        .command(&format!(
            "prlimit --nofile=38 cqtrace mesh --rank 0 --ranks 3 {flags}"
        ))
        .spawn();
    let [reporter, other] = [1, 2].map(|number| rank(&world, number, 3, &flags).spawn());
    let reason = "an incast of 2 senders needs more than 38 open files";
    target.finish().exits(1).says(&[reason, "LimitNOFILE"]);
    reporter.finish().exits(1);
    other.finish().succeeds();
    let gaps = gaps(&world, 2);
    assert!(
        gaps.len() == 2 && gaps.iter().all(|gap| gap.2.contains(reason)),
        "{gaps:?}"
    );
}

#[test]
fn ranks_on_one_core_and_on_different_link_types_are_warned_of() {
    let world = World::emulated();
    let core = nix::sched::sched_getcpu().unwrap();
    let ranks = [(0, "mlx5"), (1, "irdma")].map(|(rank, profile)| {
        world
            .command(&format!(
                "taskset -c {core} cqtrace mesh --rank {rank} --ranks 2 --pattern stream -C 9 --timeout 30s --out m"
            ))
            .profile(profile)
            .spawn()
    });
    let warnings = [
        "it may use 1 core and needs 2, so its own threads preempt its polling (the first of 2 such ranks)",
        "srun -c 2",
        "emulated_mlx5) is on InfiniBand, and rank 1 (",
        "emulated_irdma) on RoCE",
    ];
    let [reporter, _] = ranks.map(Process::finish);
    reporter.succeeds().says(&warnings);
    world.cqtrace("report m").run().succeeds().says(&warnings);
}

#[test]
fn rails_on_one_host_leaves_no_pair_and_does_not_pass() {
    let world = World::emulated();
    let [reporter, other] = start(
        &world,
        &format!("{QUICK} --rails --require errors==0 --out m"),
    );
    reporter
        .finish()
        .exits(1)
        .says(&["--rails left no pair to measure"])
        .prints(&["and 1 more: not measured, since no other host"]);
    other.finish().succeeds();
    assert_eq!(gaps(&world, 0), []);
}

/// The ranks' files are rewritten as if from two hosts, since the emulator has only one. The lab has the real thing.
#[test]
fn pairs_that_rails_left_out_are_not_failures_in_report_or_compare() {
    let world = World::emulated();
    for rank in start::<4>(&world, &format!("{QUICK} --out all")) {
        rank.finish().succeeds();
    }
    let edit = |name: String, change: &dyn Fn(&mut serde_json::Value)| {
        let mut json = world.json_file(&name);
        change(&mut json);
        fs::write(world.path(name), json.to_string()).unwrap();
    };
    for rank in 0..4 {
        edit(format!("all/ranks/{rank}.json"), &|member| {
            member["host"] = format!("node{}", rank / 2).into();
            member["device"] = format!("mlx5_{}", rank % 2).into();
        });
    }
    world.command("cp -r all rails").run().succeeds();
    edit("rails/mesh.json".to_owned(), &|manifest| {
        manifest["rails"] = true.into()
    });
    for rank in 0..4 {
        let path = world.path(format!("rails/ranks/{rank}.jsonl"));
        let runs = fs::read_to_string(&path).unwrap();
        let on_rail = runs
            .lines()
            .find(|run| run.starts_with(&format!("{{\"to\":{},", rank ^ 2)));
        fs::write(path, on_rail.unwrap()).unwrap();
    }

    let report = world
        .cqtrace("report rails --require errors==0 --csv pairs.csv --html page.html")
        .run()
        .succeeds();
    assert_eq!(world.sheet("pairs.csv").len(), 4);
    let page = fs::read_to_string(world.path("page.html")).unwrap();
    // The key to the colours says it once for each map.
    let maps = report.stdout.matches("from \\ to").count();
    assert_eq!(
        report.stdout.matches("no result").count(),
        maps,
        "{}",
        report.stdout
    );
    assert!(!page.contains("not measured") && !page.contains("not complete"));
    for old in ["rails", "all"] {
        world
            .cqtrace(&format!("compare {old} rails --require errors==0"))
            .run()
            .succeeds();
    }
}

#[test]
fn a_frozen_rank_is_named_as_a_host_and_not_as_its_links() {
    let world = World::emulated();
    let flags = "--pattern pingpong --rate 500 --duration 1s --wait event --timeout 60s --out m";
    let [first, mut second] = start(&world, flags);
    second.wait_until_polling();
    std::thread::sleep(Duration::from_millis(100));
    second.pause(Duration::from_secs(2));
    second.finish().succeeds();
    first
        .finish()
        .succeeds()
        .prints(&["Causes host-stall on rank 1 ("]);

    let rows = world.sheet("m/summary.csv");
    let frozen = rows
        .iter()
        .find(|row| !row["worst_incident_ns"].is_empty() && number(row, "worst_incident_ns") > 1e9)
        .unwrap();
    let side = match frozen["from"].as_str() {
        "1" => "client",
        _ => "server",
    };
    assert_eq!(
        [&frozen["worst_cause"], &frozen["worst_side"]],
        ["host-stall", side]
    );
}
