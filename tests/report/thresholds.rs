//! A threshold passes only on a figure that was measured and that meets it.

use cqtrace::internals::Threshold;
use cqtrace::internals::{Direction, Pattern, Plan, Timestamps};
use cqtrace::internals::{Error, ErrorKind};
use cqtrace::internals::{Row, WarningKind};

use crate::made_up::{Run, plan};
use crate::tools::{report, report_command};

/// Every `tx` takes 5 us, every `rx` 3 us ±300 ns, and every round trip 7 us.
fn even_run(pattern: Pattern) -> Run {
    let mut run = Run::new(Plan {
        pattern,
        ..plan(2, 20)
    });
    for row in &mut run.rows {
        let latency = if row.direction == Direction::Tx {
            5000
        } else {
            3000
        };
        (row.latency_ns, row.rtt_ns) = (Some(latency), row.rtt_ns.and(Some(7000)));
        (row.completed_ns, row.polled_ns) = (None, row.posted_ns.map(|posted| posted + latency));
    }
    run
}

fn judge(run: &Run, text: &str) -> Result<(), ErrorKind> {
    text.parse::<Threshold>()
        .and_then(|threshold| run.summary().require(&[threshold]))
        .map_err(|error| error.kind())
}

#[test]
fn a_threshold_must_hold_on_every_stream_that_it_selects() {
    let run = even_run(Pattern::Exchange);
    for met in [
        "p99<=5us",
        "server.rx.p99 < 4us",
        "rx.latency_ns.max<3.4us",
        "lost==0",
        "messages>=40",
        "bits_per_second>400Mb/s",
    ] {
        assert_eq!(judge(&run, met), Ok(()), "{met}");
    }
    for missed in [
        "p99<5us",
        "client.p50<4us",
        "tx.min>5us",
        "messages>40",
        "bits_per_second>1G",
    ] {
        assert_eq!(judge(&run, missed), Err(ErrorKind::Threshold), "{missed}");
    }
}

#[test]
fn in_pingpong_a_bare_percentile_is_the_round_trips() {
    let run = even_run(Pattern::Pingpong);
    assert_eq!(judge(&run, "p50<6us"), Err(ErrorKind::Threshold));
    assert_eq!(judge(&run, "p50==7us"), Ok(()));
    assert_eq!(judge(&run, "latency.p50<6us"), Ok(()));
}

#[test]
fn a_one_way_time_must_clear_the_limit_by_the_clock_bound() {
    let run = even_run(Pattern::Stream);
    assert_eq!(judge(&run, "rx.p50<3.2us"), Err(ErrorKind::Threshold));
    assert_eq!(judge(&run, "rx.p50<=3.3us"), Ok(()));
    assert_eq!(judge(&run, "rx.stddev<1ns"), Ok(()));
}

#[test]
fn a_receivers_throughput_must_clear_the_limit_by_the_clock_bound() {
    // 40 messages in 193,001 ns ±300: from 206,931 to 207,576 a second.
    let mut run = even_run(Pattern::Stream);
    let verdicts = |run: &Run| {
        [">206.9k", "<207.6k", ">207k", "<207.5k"]
            .map(|limit| judge(run, &format!("rx.messages_per_second{limit}")))
    };
    let expected = [
        Ok(()),
        Ok(()),
        Err(ErrorKind::Threshold),
        Err(ErrorKind::Threshold),
    ];
    assert_eq!(verdicts(&run), expected);
    let miss = run
        .summary()
        .require(&["rx.bits_per_second>424M".parse().unwrap()])
        .unwrap_err();
    assert!(
        miss.message()
            .ends_with("is 424 Mb/s, over a time known to ±300 ns"),
        "{miss:?}"
    );

    run.info.plan.timestamps = Timestamps::Off;
    run.info.totals[1].last_polled_ns = Some(5000 + 193_001);
    run.rows.iter_mut().for_each(|row| {
        *row = Row {
            seq: row.seq,
            ..Row::new(row.side, row.connection, row.direction)
        }
    });
    assert_eq!(
        verdicts(&run),
        expected,
        "without times in the rows, the probes' bound holds"
    );
}

#[test]
fn what_was_not_measured_never_passes() {
    let mut run = even_run(Pattern::Stream);
    for unmeasured in [
        "rtt.p99<1s",
        "poll_delay.max<1s",
        "scheduled_latency.p50<1s",
        "server.tx.lost==0",
    ] {
        assert_eq!(
            judge(&run, unmeasured),
            Err(ErrorKind::Failed),
            "{unmeasured}"
        );
    }
    run.rows[40..]
        .iter_mut()
        .for_each(|row| row.latency_ns = None);
    assert_eq!(
        judge(&run, "p99<1s"),
        Err(ErrorKind::Failed),
        "one stream does not speak for another"
    );
    assert_eq!(judge(&run, "tx.p99<1s"), Ok(()));
    for malformed in [
        "p99", "p99<", "p99<20", "p98<1us", "<1us", "p99<<1us", "p99!=1us",
    ] {
        assert_eq!(judge(&run, malformed), Err(ErrorKind::Usage), "{malformed}");
    }
}

#[test]
fn the_exit_status_tells_a_miss_from_a_failed_run() {
    let (folder, mut run) = (tempfile::tempdir().unwrap(), even_run(Pattern::Stream));
    let require = |limit| {
        report(
            folder.path(),
            &[
                "t.csv",
                "--require",
                "lost==0",
                "--require",
                limit,
                "--json",
                "s.json",
            ],
        )
    };
    run.save(folder.path(), "t.csv");
    require("p99<4us").assert_says(
        3,
        "error: 'p99<4us' was missed: client.tx.latency.p99 is 5.00 us\n",
    );
    assert!(
        folder.path().join("s.json").exists(),
        "a miss still exports"
    );
    assert_eq!(require("p99<6us").status, 0);
    run.info.mark_failed(&Error::failed("the link went down"));
    run.save(folder.path(), "t.csv");
    require("p99<6us").assert_says(1, "the run's status is failed");
}

#[test]
fn a_time_that_is_in_doubt_is_not_judged() {
    for concern in [
        WarningKind::ClocksNotSynced { by_ns: 1_000_000 },
        WarningKind::ClockJumped,
    ] {
        let mut run = even_run(Pattern::Stream);
        run.info.warnings.push(concern.to_warning());
        assert_eq!(
            (judge(&run, "rx.p99<1s"), judge(&run, "tx.p99<1s")),
            (Err(ErrorKind::Failed), Ok(()))
        );
        let rates =
            ["rx", "tx"].map(|direction| judge(&run, &format!("{direction}.bits_per_second>1")));
        assert_eq!(rates, [Err(ErrorKind::Failed), Ok(())]);
    }
    let mut run = even_run(Pattern::Stream);
    run.rows
        .iter_mut()
        .for_each(|row| row.clock_bound_ns = None);
    assert_eq!(
        judge(&run, "rx.p99<1s"),
        Err(ErrorKind::Failed),
        "the probes gave a bound, which has been lost"
    );
    run.info.clock.method = Some(cqtrace::internals::ClockMethod::Synced);
    assert_eq!(judge(&run, "rx.p99<1s"), Ok(()));
    run.rows
        .iter_mut()
        .for_each(|row| row.latency_ns = Some(-5));
    assert_eq!(
        judge(&run, "rx.p99<1s"),
        Err(ErrorKind::Failed),
        "nothing arrives before it is sent"
    );

    let mut run = even_run(Pattern::Pingpong);
    run.rows.iter_mut().for_each(|row| row.rtt_ns = None);
    assert_eq!(
        judge(&run, "p50<6us"),
        Err(ErrorKind::Failed),
        "half of a round trip does not stand in for it"
    );
}

#[test]
fn a_reader_that_has_left_changes_no_verdict() {
    let (folder, mut run) = (tempfile::tempdir().unwrap(), even_run(Pattern::Stream));
    let unread = |mut command: std::process::Command| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        command
            .current_dir(folder.path())
            .stdout(writer)
            .output()
            .unwrap()
            .status
            .code()
    };
    let report = |limit| {
        unread(report_command(
            folder.path(),
            &["t.csv", "--print", "--require", limit],
        ))
    };
    run.save(folder.path(), "t.csv");
    assert_eq!((report("p99<6us"), report("p99<4us")), (Some(0), Some(3)));
    let mut compare = std::process::Command::new(env!("CARGO_BIN_EXE_cqtrace"));
    compare.args([
        "compare",
        "t.csv",
        "t.csv",
        "--csv",
        "-",
        "--require",
        "tx.p99<-1%",
    ]);
    assert_eq!(unread(compare), Some(3));
    run.info.mark_failed(&Error::failed("the link went down"));
    run.save(folder.path(), "t.csv");
    assert_eq!(report("p99<6us"), Some(1));
}
