//! The CPU time from a completion to the next post, which the stand-in measures in the same way for both tools.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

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

/// The server's instructions in the last run's stepped turnaround: their number, and how many each function has.
fn take_steps(environment: &Environment) -> Result<(f64, String)> {
    let steps = environment.take("server.steps")?;
    let mut counts = BTreeMap::<String, u64>::new();
    let mut own_offsets = Vec::new();
    for (offset, object) in steps.lines().filter_map(|line| line.split_once(' ')) {
        let object = Path::new(object);
        match object == environment.cqtrace_path() {
            true => own_offsets.push(offset),
            false => {
                let name = object.file_name().unwrap_or_default().display();
                *counts.entry(name.to_string()).or_default() += 1;
            }
        }
    }
    if !own_offsets.is_empty() {
        let mut addr2line = Command::new("addr2line");
        addr2line.args(["--functions", "--demangle", "--exe"]);
        let named = addr2line
            .arg(environment.cqtrace_path())
            .args(own_offsets)
            .output()?;
        for function in String::from_utf8(named.stdout)?.lines().step_by(2) {
            *counts.entry(function.to_owned()).or_default() += 1;
        }
    }
    let lines = counts
        .iter()
        .map(|(name, count)| format!("{count:7}  {name}\n"));
    Ok((counts.values().sum::<u64>() as f64, lines.collect()))
}

/// Counts the instructions of one turnaround of each tool.
fn step(environment: &Environment, report: &mut Report) -> Result<()> {
    const ROUND_TRIPS: u64 = 1000;
    let stepped = Wrappers::each(|side| {
        format!("env FAKE_MLX5_TURNAROUND={side}.turnaround FAKE_MLX5_STEPS={side}.steps")
    });
    let mut take = |name: &str| -> Result<f64> {
        let (count, profile) = take_steps(environment)?;
        let title = format!("Instructions from a receive's CQE to the next doorbell: {name}");
        report.add_profile(&title, &profile);
        Ok(count)
    };
    environment.perftest("ib_send_lat", &perftest_flags(ROUND_TRIPS), &stepped)?;
    let theirs = take("ib_send_lat")?;
    let mut figures = Vec::new();
    for datapath in DATAPATHS {
        environment.cqtrace(
            &format!("{FLAGS} -C {ROUND_TRIPS} --datapath {datapath}"),
            &stepped,
        )?;
        let own = Series::counted(take(datapath)?)?;
        let figure = Figure::new(format!("{datapath}: instructions"), own);
        figures.push(figure.against("`ib_send_lat`", Series::counted(theirs)?)?);
    }
    figures.into_iter().for_each(|figure| report.add(figure));
    Ok(())
}

fn perftest_flags(round_trips: u64) -> String {
    format!("--iters {round_trips} --inline_size 64 --rx-depth 512")
}

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let count = scale.round_trips;
    let timed = Wrappers::each(|side| format!("env FAKE_MLX5_TURNAROUND={side}.turnaround"));
    let cqtrace = |datapath: &str| {
        environment.cqtrace(&format!("{FLAGS} -C {count} --datapath {datapath}"), &timed)?;
        take_turnaround_ns(environment, count)
    };
    let perftest = || {
        environment.perftest("ib_send_lat", &perftest_flags(count), &timed)?;
        take_turnaround_ns(environment, count)
    };
    let [verbs, perftest, mlx5] = alternate(
        scale.rate_rounds,
        [&|| cqtrace("verbs"), &perftest, &|| cqtrace("mlx5")],
    )?;
    report.section("Ping-pong of 64-byte RC sends: ns from a receive's CQE to the next doorbell");
    report.add(Figure::new("`ib_send_lat`", Series::new(perftest.clone())?));
    for (datapath, own) in DATAPATHS.into_iter().zip([verbs, mlx5]) {
        // A time has a fault's taken off, so noise can make it zero or negative, which a ratio could not bear.
        let excess = Series::new(own.iter().zip(&perftest).map(|(own, theirs)| own - theirs))?;
        report.add(Figure::new(datapath, Series::new(own)?));
        let excess = Figure::new(format!("{datapath}, less `ib_send_lat`'s"), excess);
        report.add(excess.target(Target::AtMost(0.0)));
    }
    if cfg!(target_arch = "x86_64") {
        step(environment, report)?;
    }
    Ok(())
}
