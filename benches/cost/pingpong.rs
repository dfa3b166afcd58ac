//! The CPU time from a completion to the next post, which the stand-in measures in the same way for both tools.

use crate::environment::{DATAPATHS, Environment, SIDES, Wrappers};
use crate::figure::{Figure, Series, Target, alternate};
use crate::report::Report;
use crate::{Result, Scale};

/// Both tools' default at this size on a ConnectX, and `ib_send_lat`'s depth and poll batch.
const FLAGS: &str = "--pattern pingpong --inline 64 --depth 1 --poll-batch 1";

/// The mean of the two ends' median times in the last run.
fn take_turnaround_ns(environment: &Environment, round_trips: u64) -> Result<f64> {
    let of_side = |side: &&str| -> Result<f64> {
        let text = environment.take(&format!("{side}.turnaround"))?;
        let (samples, median_ns) = text.trim().split_once(' ').unwrap_or_default();
        // Setting up adds a few samples, which a median ignores.
        if samples.parse::<u64>()?.abs_diff(round_trips) > round_trips / 5 {
            return Err(format!("the {side} has {samples} samples of {round_trips} turns").into());
        }
        Ok(median_ns.parse()?)
    };
    Ok(SIDES.iter().map(of_side).sum::<Result<f64>>()? / 2.0)
}

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let count = scale.round_trips;
    let timed = Wrappers::each(|side| format!("env FAKE_MLX5_TURNAROUND={side}.turnaround"));
    let cqtrace = |datapath: &str| {
        environment.cqtrace(&format!("{FLAGS} -C {count} --datapath {datapath}"), &timed)?;
        take_turnaround_ns(environment, count)
    };
    let perftest = || {
        let flags = format!("--iters {count} --inline_size 64 --rx-depth 512");
        environment.perftest("ib_send_lat", &flags, &timed)?;
        take_turnaround_ns(environment, count)
    };
    let [verbs, perftest, mlx5] = alternate(
        scale.rate_rounds,
        [&|| cqtrace("verbs"), &perftest, &|| cqtrace("mlx5")],
    )?;
    report.section("Ping-pong of 64-byte RC sends: ns from a receive's CQE to the next doorbell");
    for (datapath, own) in DATAPATHS.into_iter().zip([verbs, mlx5]) {
        let figure = Figure::new(datapath, Series::new(own)?);
        let figure = figure.against("`ib_send_lat`", Series::new(perftest.clone())?)?;
        report.add(figure.target(Target::AtMost(1.0)));
    }
    Ok(())
}
