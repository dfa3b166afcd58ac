//! Message rates beside perftest's, and those of many connections beside one's.

use crate::environment::{Environment, Wrappers};
use crate::figure::{Figure, Series, Target, alternate};
use crate::report::Report;
use crate::{Result, Scale};

pub const MANY_CONNECTIONS: u64 = 1024;

fn add(
    report: &mut Report,
    measure: &str,
    own: &[f64],
    (name, other): (&str, &[f64]),
    min_ratio: Option<f64>,
) -> Result<()> {
    let figure = Figure::new(measure, Series::new(own.to_vec())?);
    let figure = figure.against(name, Series::new(other.to_vec())?)?;
    report.add(figure.target(min_ratio.map(Target::AtLeast)));
    Ok(())
}

pub fn measure_writes(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let count = scale.writes;
    let cqtrace = |connections: u64, flags: &str| {
        let flags = format!(
            "--op write -c {connections} -C {} {flags}",
            count / connections
        );
        environment.stream(&flags, &Wrappers::default())?.rate()
    };
    let perftest = |flags: &str| {
        let flags = format!("--iters {count} {flags}");
        environment.perftest_stream("ib_write_bw", &flags, &Wrappers::default())
    };
    // Those that are compared are next to each other, so that they run at nearly the same time.
    let [
        verbs_many,
        verbs,
        each,
        mlx5,
        default,
        mlx5_many,
        verbs_listed,
        listed,
        mlx5_listed,
    ] = alternate(
        scale.rate_rounds,
        [
            &|| cqtrace(MANY_CONNECTIONS, "--datapath verbs"),
            &|| cqtrace(1, "--datapath verbs"),
            &|| perftest("-Q 1"),
            &|| cqtrace(1, "--datapath mlx5"),
            &|| perftest(""),
            &|| cqtrace(MANY_CONNECTIONS, "--datapath mlx5"),
            &|| cqtrace(1, "--datapath verbs --post-list 16"),
            &|| perftest("-Q 1 -l 16"),
            &|| cqtrace(1, "--datapath mlx5 --post-list 16"),
        ],
    )?;
    let each = ("`ib_write_bw -Q 1`", &each[..]);
    let listed = ("`ib_write_bw -Q 1 -l 16`", &listed[..]);
    let default = ("`ib_write_bw`, one completion in 100", &default[..]);
    report.section(
        "Million 64-byte RC writes a second, each signalled and recorded with its NIC timestamp",
    );
    for (measure, own, other, min_ratio) in [
        ("verbs, post list 1", &verbs, each, Some(1.0)),
        ("verbs, post list 16", &verbs_listed, listed, Some(0.9)),
        ("mlx5, post list 1", &mlx5, each, Some(2.0)),
        ("mlx5, post list 1", &mlx5, default, Some(1.3)),
        ("mlx5, post list 16", &mlx5_listed, listed, None),
        (
            "verbs, 1,024 connections",
            &verbs_many,
            ("1 connection", &verbs[..]),
            Some(0.8),
        ),
        (
            "mlx5, 1,024 connections",
            &mlx5_many,
            ("1 connection", &mlx5[..]),
            Some(0.8),
        ),
    ] {
        add(report, measure, own, other, min_ratio)?;
    }
    Ok(())
}

pub fn measure_sends(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let count = scale.sends;
    let cqtrace = |datapath: &str| {
        let flags = format!("--op send -C {count} --datapath {datapath}");
        environment.stream(&flags, &Wrappers::default())?.rate()
    };
    // cqtrace replaces a poll's receive WRs in one call, so perftest is given a receive post list too.
    let flags = format!("--iters {count} -Q 1 --rx-depth 512 --recv_post_list 16");
    let [verbs, perftest, mlx5] = alternate(
        scale.rounds,
        [
            &|| cqtrace("verbs"),
            &|| environment.perftest_stream("ib_send_bw", &flags, &Wrappers::default()),
            &|| cqtrace("mlx5"),
        ],
    )?;
    report.section("Million 64-byte RC sends a second, recorded with NIC timestamps at both ends");
    let perftest = ("`ib_send_bw -Q 1`", &perftest[..]);
    add(report, "verbs, post list 1", &verbs, perftest, None)?;
    add(report, "mlx5, post list 1", &mlx5, perftest, None)
}
