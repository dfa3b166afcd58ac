//! What the summary says with `--verbose`.

use cqtrace::internals::RunInfo;
use cqtrace::internals::{Error, ErrorKind};
use cqtrace::internals::{Op, Pattern, Plan};
use cqtrace::internals::{Verbosity, summary_text};

use crate::made_up::{Run, plan};

fn text(run: &Run) -> String {
    anstream::adapter::strip_str(&summary_text(&run.summary(), Verbosity::Full)).to_string()
}

#[track_caller]
fn assert_says(run: &Run, phrases: &[&str]) {
    let text = text(run);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    phrases
        .iter()
        .for_each(|phrase| assert!(words.contains(phrase), "no '{phrase}' in\n{text}"));
}

fn first_latency_line(run: &Run) -> String {
    text(run)
        .lines()
        .skip_while(|line| !line.starts_with("Latency"))
        .nth(1)
        .unwrap()
        .to_owned()
}

#[test]
fn the_full_summary_says_how_the_run_was_measured() {
    let run = Run::new(plan(4, 1000));
    let text = text(&run);
    assert!(
        text.lines().all(|line| line.chars().count() <= 104),
        "{text}"
    );
    assert_says(
        &run,
        &[
            "RC send, exchange: 4 connections × 1,000 messages of 256 B",
            "made_up0:1 RoCE 100 Gb/s, MTU 4096 (emulated)",
            "nic (its stamps passed the checks)",
            "server rx 4,000 400 kmsg/s 820 Mb/s",
            "Latency under load",
            "--pattern pingpong",
            "Set-up 4.20 ms",
            "100% CPU, credit wait 0 ns, clock read 9 ns, longest poll gap 4.10 us",
        ],
    );
}

#[test]
fn one_way_latency_is_the_headline_only_if_the_clocks_allow() {
    let mut run = Run::new(plan(1, 100));
    let line = first_latency_line(&run);
    assert!(
        line.starts_with("server rx, one way") && line.ends_with("±300 ns"),
        "{line}"
    );
    run.rows
        .iter_mut()
        .for_each(|row| row.clock_bound_ns = row.clock_bound_ns.and(Some(9000)));
    assert!(first_latency_line(&run).starts_with("client tx"));
    assert_says(&run, &["±9.00 us", "the bound exceeds the one-way median"]);
    assert!(
        first_latency_line(&Run::new(Plan {
            pattern: Pattern::Pingpong,
            ..plan(1, 9)
        }))
        .starts_with("round trip")
    );
}

#[test]
fn the_slowest_message_is_shown_whichever_stream_has_it() {
    for place in [7, 107, 207, 307] {
        let mut run = Run::new(plan(1, 100));
        let row = &mut run.rows[place];
        let done = row.posted_ns.map(|posted| posted + 9_000_000);
        (row.completed_ns, row.polled_ns, row.latency_ns) = (done, done, Some(9_000_000));
        let stream = format!("{} {}", row.side, row.direction);
        let text = text(&run);
        let slowest = text
            .lines()
            .skip_while(|line| !line.starts_with("Slowest"))
            .nth(1)
            .unwrap();
        assert!(
            slowest.starts_with(&stream) && slowest.contains("9.00 ms"),
            "{text}"
        );
    }
}

#[test]
fn what_affects_the_figures_is_said() {
    assert_says(
        &Run::with_a_pause(),
        &[
            "the client's sender stalled for 50.0 ms",
            "from scheduled time",
            "asked for 100,000",
        ],
    );
    let mut run = Run::new(Plan {
        op: Op::Read,
        outstanding_reads: Some(16),
        sample: 8,
        ..plan(1, 100)
    });
    let server = run.info.server.as_mut().unwrap();
    server.counters.insert("out_of_sequence".into(), 1200);
    server.other_clients = 2;
    server.nic_clock.as_mut().unwrap().measured_hz = None;
    let phrases = [
        "up to 16 reads",
        "sampled, 1 message in 8",
        "server: out_of_sequence +1,200",
        "2 other clients",
    ];
    assert_says(&run, &phrases);
    assert_says(&run, &["the NIC's clock cannot be read"]);
}

#[test]
fn a_run_that_never_started_says_so_and_shows_no_figures() {
    let mut run = Run {
        info: RunInfo::new(plan(1, 1000), 0),
        rows: Vec::new(),
    };
    run.info.mark_failed(&Error::failed("nobody listens"));
    assert_says(&run, &["FAILED", "nobody listens", "Both ends unknown"]);
    assert!(!text(&run).contains("Throughput"));
    run.info
        .mark_failed(&Error::new(ErrorKind::Interrupted, "interrupted"));
    assert_says(&run, &["INTERRUPTED"]);
}

#[test]
fn a_peers_text_cannot_steer_the_terminal() {
    let mut run = Run::new(plan(1, 1));
    run.info.server.as_mut().unwrap().host = "a\x1b[2J\nb\u{202e}".into();
    assert_says(&run, &[r"a\u{1b}[2J\nb\u{202e}"]);
}
