//! UD with chosen datagrams dropped, repeated and swapped.

use crate::support::{Server, Trace, World};

fn run_with(client_fault: &str, server_fault: &str, arguments: &str) -> Trace {
    let world = World::emulated();
    let server = Server::start(world.server("").nic("FAULT", server_fault));
    world
        .client(&server, &format!("--transport ud --verify {arguments}"))
        .nic("FAULT", client_fault)
        .run()
        .succeeds();
    world.trace()
}

#[test]
fn exactly_the_dropped_datagrams_are_lost_the_first_and_last_among_them() {
    for wait in ["poll", "event"] {
        let trace = run_with(
            "drop=1+2+500+1000",
            "drop=77",
            &format!("-C 1000 --depth 8 --wait {wait}"),
        );
        assert_eq!(trace.seqs("server", "rx", "lost"), [0, 1, 499, 999]);
        assert_eq!(trace.seqs("client", "rx", "lost"), [76]);
        assert_eq!(trace.rows.len(), 4000);
        assert_eq!(
            (
                &trace.summary("server", "rx")["lost"],
                &trace.summary("server", "rx")["messages"]
            ),
            (&4.into(), &996.into())
        );
        let lost = trace.stream("server", "rx")[0];
        assert!(
            lost.get("posted_ns").is_some()
                && lost.get("polled_ns").is_none()
                && lost.get("latency_ns").is_none()
        );
    }
}

#[test]
fn losing_every_credited_datagram_does_not_hang_the_sender() {
    for wait in ["poll", "event"] {
        let trace = run_with(
            "drop=5+6+7+8+9+10+11+12",
            "",
            &format!("--pattern stream -C 20 --rx-depth 4 --wait {wait}"),
        );
        assert_eq!(
            trace.seqs("server", "rx", "lost"),
            [4, 5, 6, 7, 8, 9, 10, 11]
        );
        let warnings = trace.json["warnings"].to_string();
        assert!(
            warnings.contains("all of the client's credits"),
            "{warnings}"
        );
    }
}

#[test]
fn repeats_and_reorderings_are_counted_and_rows_stay_in_order() {
    let trace = run_with(
        "duplicate=10,swap=20+30",
        "",
        "--pattern stream -C 50 --rx-depth 64",
    );
    assert_eq!(trace.seqs("server", "rx", "duplicate"), [9]);
    assert!(trace.seqs("server", "rx", "ok").into_iter().eq(0..50));
    let stream = trace.summary("server", "rx");
    assert_eq!(
        [
            &stream["messages"],
            &stream["duplicates"],
            &stream["reordered"],
            &stream["lost"]
        ],
        [50, 1, 2, 0]
    );
}

#[test]
fn pingpong_goes_on_after_a_lost_request_or_reply() {
    for wait in ["poll", "event"] {
        // The server's fifth reply answers request 6, since requests 0 and 3 never reach it.
        let trace = run_with(
            "drop=1+4+10",
            "drop=5",
            &format!("--pattern pingpong -C 10 --wait {wait}"),
        );
        assert_eq!(trace.seqs("server", "rx", "lost"), [0, 3, 9]);
        assert_eq!(trace.seqs("server", "tx", "ok"), [1, 2, 4, 5, 6, 7, 8]);
        assert_eq!(trace.seqs("client", "rx", "lost"), [6]);
        assert_eq!(trace.seqs("client", "rx", "ok"), [1, 2, 4, 5, 7, 8]);
        assert_eq!(trace.json["totals"][1]["lost"], 1);
    }
}

#[test]
fn losses_in_the_warm_up_are_recorded_nowhere_and_a_sample_counts_the_rest_exactly() {
    let trace = run_with(
        "drop=1+5+6+50+1005",
        "",
        "--pattern stream -C 1000 --warmup 5 --sample 10",
    );
    let stream = trace.summary("server", "rx");
    assert_eq!([&stream["messages"], &stream["lost"]], [997, 3]);
    let trace = run_with("drop=2+3+4", "", "--pattern pingpong -C 4 --warmup 3");
    assert_eq!(
        (
            trace.seqs("server", "rx", "lost"),
            trace.seqs("client", "rx", "ok")
        ),
        (vec![0], vec![1, 2, 3])
    );
}

#[test]
fn a_lookup_whose_reply_is_lost_is_answered_again_with_the_same_queue_pair() {
    let trace = run_with(
        "lose-lookup-reply=1+4",
        "lose-lookup-reply=3+4",
        "-c 3 -C 10",
    );
    trace.assert_complete(Trace::BOTH_WAYS, 3, 10);
}

#[test]
fn the_wait_for_a_burst_of_loss_is_not_taken_for_a_dead_path() {
    let lost: Vec<String> = (100..116).map(|number| number.to_string()).collect();
    let trace = run_with(
        &format!("drop={}", lost.join("+")),
        "",
        "--pattern stream -C 200 --rx-depth 2 --timeout 1s --wait event",
    );
    assert!(trace.seqs("server", "rx", "lost").into_iter().eq(99..115));
}
