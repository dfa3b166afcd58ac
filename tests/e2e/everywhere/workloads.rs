//! The flags that shape a workload.

use super::main_job::assert_rows_agree;
use crate::support::{TestBed, Trace, World};

#[test]
fn empty_messages_and_no_messages_work() {
    let world = World::new();
    let server = world.serve("");
    for op in ["write", "read"] {
        world
            .run(
                &server,
                &format!("-S 0 -C 5 --op {op} --pattern stream --verify"),
            )
            .assert_complete(&[("client", "tx")], 1, 5);
    }
    let trace = world.run(&server, "-S 0 -C 40 --depth 2");
    trace.assert_complete(Trace::BOTH_WAYS, 1, 40);
    assert!(trace.rows.iter().all(|row| row.int("bytes") == 0));
    let trace = world.run(&server, "-C 0 -c 3");
    assert!(trace.rows.is_empty() && trace.json["status"] == "complete");
    assert!(trace.json["setup"]["connect_ns"].as_u64().unwrap() > 0);
}

#[test]
fn queue_and_polling_settings_keep_every_message() {
    let world = World::new();
    let server = world.serve("");
    for settings in [
        "--srq --depth 4",
        "--srq --cq per-connection --wait event --rx-depth 1",
        "--threads 2 --cq per-connection --wait event",
        "--post-list 8 --signal-every 3 --depth 10 --rx-depth 8 --warmup 5",
        "--poll-batch 1 --inline 0 --comp-vector 0 --tos 0x20 -S 20k --depth 3",
        "--op write --post-list 4 --signal-every 4 --depth 4",
        "--op read --signal-every 5 --depth 5 -S 5000",
    ] {
        let trace = world.run(&server, &format!("-c 3 -C 50 --verify {settings}"));
        let streams = if settings.contains("--op") {
            &[("client", "tx"), ("server", "tx")]
        } else {
            Trace::BOTH_WAYS
        };
        trace.assert_complete(streams, 3, 50);
        assert_rows_agree(&trace);
        let poll_batch = trace.json["plan"]["poll_batch"].as_i64().unwrap();
        assert!(
            trace
                .rows
                .iter()
                .all(|row| row.get("batch_size").is_none_or(|size| size <= poll_batch))
        );
        assert_eq!(
            trace.json["plan"]["outstanding_reads"]
                .as_u64()
                .is_some_and(|reads| reads > 1),
            settings.contains("read ")
        );
    }
    if world.bed == TestBed::Siw {
        world
            .client(&server, "--ack-timeout 16")
            .run()
            .exits(1)
            .says(&["no ACK timeout"]);
    } else {
        world
            .run(&server, "--ack-timeout 16 -C 5")
            .assert_complete(Trace::BOTH_WAYS, 1, 5);
    }
}

#[test]
fn unsignalled_sends_have_a_row_but_no_completion() {
    let world = World::new();
    let trace = world.run(
        &world.serve(""),
        "--pattern stream -C 10 --signal-every 4 --post-list 2",
    );
    assert_eq!(trace.seqs("client", "tx", "ok"), [3, 7, 9]);
    assert_eq!(
        trace.seqs("client", "tx", "unsignalled"),
        [0, 1, 2, 4, 5, 6, 8]
    );
    let sends = trace.stream("client", "tx");
    assert!(
        ["batch", "polled_ns", "latency_ns"]
            .iter()
            .all(|column| sends[0].get(column).is_none())
    );
    assert!(
        sends
            .chunks(2)
            .all(|list| list[0].int("posted_ns") == list[1].int("posted_ns"))
    );
    assert_eq!(trace.summary("client", "tx")["messages"], 10);
}

#[test]
fn a_timed_run_receives_all_that_it_sent_and_lasts_its_time() {
    let world = World::new();
    let server = world.serve("");
    for settings in [
        "--signal-every 7 --depth 8 --warmup 20",
        "--pattern pingpong --wait event",
    ] {
        let trace = world.run(&server, &format!("-c 2 --duration 200ms {settings}"));
        assert_eq!(
            (&trace.json["status"], &trace.json["plan"]["count"]),
            (&"complete".into(), &serde_json::Value::Null)
        );
        for (sender, receiver) in [("client", "server"), ("server", "client")] {
            let sent = trace.summary(sender, "tx");
            let received = trace.summary(receiver, "rx");
            assert!(
                sent["messages"] == received["messages"] && sent["errors"] == 0,
                "{settings}: {sent} {received}"
            );
        }
        assert!(
            trace
                .rows
                .iter()
                .filter_map(|row| row.get("polled_ns"))
                .max()
                .unwrap()
                >= 199_000_000
        );
    }
}

#[test]
fn timestamps_off_leaves_every_time_empty() {
    let world = World::new();
    let trace = world.run(
        &world.serve(""),
        "--timestamps off -C 20 --pattern pingpong",
    );
    trace.assert_complete(Trace::BOTH_WAYS, 1, 20);
    let times = [
        "scheduled_ns",
        "posted_ns",
        "completed_ns",
        "nic_ticks",
        "polled_ns",
        "latency_ns",
        "clock_bound_ns",
        "rtt_ns",
    ];
    assert!(
        trace
            .rows
            .iter()
            .all(|row| times.iter().all(|column| row.get(column).is_none()))
    );
    let stream = trace.summary("client", "rx");
    assert!(
        stream["latency_ns"].is_null() && stream["messages_per_second"].as_f64().unwrap() > 0.0
    );
}

#[test]
fn nic_timestamps_are_given_or_refused() {
    let world = World::new();
    let server = world.serve("");
    for source in ["nic", "wallclock"] {
        let finished = world
            .client(&server, &format!("-C 20 --timestamps {source}"))
            .run();
        if world.bed == TestBed::Emulator {
            finished.succeeds();
            assert_eq!(world.trace().json["client"]["timestamp_source"], source);
        } else {
            finished
                .exits(1)
                .says(&["no completion timestamps", "--timestamps host"]);
        }
    }
    let trace = world.run(&server, "-C 20 --timestamps host");
    assert!(
        trace
            .rows
            .iter()
            .all(|row| row.get("completed_ns").is_none() && row.get("nic_ticks").is_none())
    );
}

#[test]
fn a_sample_is_the_same_at_both_ends_and_counts_stay_exact() {
    let world = World::new();
    let server = world.serve("");
    world
        .client(
            &server,
            "-c 2 -C 2000 --sample 16 --post-list 16 --pattern stream",
        )
        .run()
        .succeeds()
        .prints(&["sample"]);
    let trace = world.trace();
    let kept = |side, direction| -> Vec<_> {
        trace
            .stream(side, direction)
            .iter()
            .map(|row| (row.int("connection"), row.int("seq"), row.int("posted_ns")))
            .collect()
    };
    assert_eq!(kept("client", "tx"), kept("server", "rx"));
    assert!((200..300).contains(&kept("client", "tx").len()));
    assert_eq!(
        (
            &trace.summary("client", "tx")["messages"],
            &trace.summary("server", "rx")["messages"]
        ),
        (&4000.into(), &4000.into())
    );
}

#[test]
fn paced_messages_are_due_on_absolute_deadlines_and_never_early() {
    let world = World::new();
    let server = world.serve("");
    for wait in ["poll", "event"] {
        let trace = world.run(
            &server,
            &format!("--pattern stream --rate 200 -C 40 --warmup 3 --wait {wait}"),
        );
        let sends = trace.stream("client", "tx");
        let receives = trace.stream("server", "rx");
        for (send, receive) in sends.iter().zip(&receives) {
            let due = send.int("scheduled_ns") - sends[0].int("scheduled_ns");
            assert!(
                (due - send.int("seq") * 5_000_000).abs() <= due / 1000 + 2,
                "{send:?}"
            );
            assert!(
                send.int("posted_ns") >= send.int("scheduled_ns")
                    && receive.int("scheduled_ns") == send.int("scheduled_ns")
            );
        }
        assert_eq!(sends.len(), 40);
    }
}

#[test]
fn completion_fields_are_filled_where_they_are_offered() {
    let world = World::new();
    let op = if world.bed == TestBed::Siw {
        "send"
    } else {
        "send-imm"
    };
    let trace = world.run(
        &world.serve(""),
        &format!("--pattern stream -C 5 --op {op} --wc-fields"),
    );
    // IBV_WC_SEND and IBV_WC_RECV.
    for (side, direction, opcode) in [("client", "tx", 0), ("server", "rx", 128)] {
        for row in trace.stream(side, direction) {
            assert_eq!(row.int("wc_opcode"), opcode);
            assert_eq!(
                row.get("wc_imm"),
                (direction == "rx" && op == "send-imm").then(|| row.int("seq"))
            );
            assert_eq!(
                row.get("wc_cvlan").is_some(),
                direction == "rx" && world.bed == TestBed::Emulator
            );
            assert!(
                row.int("wc_qp_num") > 0
                    && row.get("wc_tag").is_none()
                    && row.get("wc_vendor_err").is_none()
            );
        }
    }
}

#[test]
fn a_datagram_may_fill_the_mtu_and_no_more() {
    let world = World::new();
    let server = world.serve("");
    if world.bed == TestBed::Siw {
        world
            .client(&server, "--transport ud -S 4096")
            .run()
            .exits(1)
            .says(&["no UD transport"]);
        return;
    }
    let trace = world.run(&server, "--transport ud -S 4096 -C 10 --verify");
    trace.assert_complete(Trace::BOTH_WAYS, 1, 10);
    assert!(trace.rows.iter().all(|row| row.int("bytes") == 4096));
    world
        .client(&server, "--transport ud -S 4097")
        .run()
        .exits(1)
        .says(&["MTU of 4096", "use --size 4096 or less"]);
}
