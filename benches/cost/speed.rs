//! Runs that fit in memory: message rates and round trips beside perftest's, and many connections beside one.

use crate::environment::{Environment, RoundTrips, Wrappers};
use crate::figure::{Figure, Series, Target, alternate};
use crate::report::Report;
use crate::{Result, Scale};

const MANY_CONNECTIONS: u64 = 1024;

pub fn millions(rates: &[f64]) -> Result<Series> {
    Series::of(rates, |rate| Ok(rate / 1e6))
}

pub fn median_round_trips(runs: &[RoundTrips], unit_ns: f64) -> Result<Series> {
    Series::of(runs, |run| Ok(run.median_ns / unit_ns))
}

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let rounds = scale.compared_rounds;
    let count = scale.in_memory[1];
    let rate = |connections, flags| {
        environment
            .stream(count, connections, flags, &Wrappers::default())?
            .spooled(false)?
            .rate()
    };

    let extended = || {
        environment
            .stream(count, 1, "", &Wrappers::extended_cqs())?
            .rate()
    };
    let [one, perftest, many, extended] = alternate(
        rounds,
        [
            &|| rate(1, ""),
            &|| environment.ib_send_bw(count, 1, &[]),
            &|| rate(MANY_CONNECTIONS, ""),
            &extended,
        ],
    )?;
    report.add(
        Figure::new("Million messages a second, post list 1", millions(&one)?)
            .against("`ib_send_bw`", millions(&perftest)?)
            .target(Target::RatioAtLeast(1.2)),
    );
    report.add(
        Figure::new("The same with an extended CQ", millions(&extended)?)
            .against("`ib_send_bw`", millions(&perftest)?),
    );
    let [listed, perftest] = alternate(
        rounds,
        [&|| rate(1, "--post-list 16"), &|| {
            environment.ib_send_bw(count, 16, &[])
        }],
    )?;
    report.add(
        Figure::new(
            "Million messages a second, post list 16",
            millions(&listed)?,
        )
        .against("`ib_send_bw`", millions(&perftest)?)
        .target(Target::RatioAtLeast(1.0)),
    );
    report.add(
        Figure::new(
            "Million messages a second, 1,024 connections",
            millions(&many)?,
        )
        .against("1 connection", millions(&one)?)
        .target(Target::RatioAtLeast(0.8)),
    );

    let count = scale.round_trips;
    let [own, perftest] = alternate(
        rounds,
        [
            &|| environment.pingpong(count, &Wrappers::default()),
            &|| environment.ib_send_lat(count),
        ],
    )?;
    report.add(
        Figure::new("Median round trip, ns", median_round_trips(&own, 1.0)?)
            .against("`ib_send_lat`", median_round_trips(&perftest, 1.0)?)
            .target(Target::RatioAtMost(1.0)),
    );
    let cycles = |runs: &[RoundTrips]| Series::of(runs, |run| Ok(run.mean_cycle_ns));
    report.add(
        Figure::new("Mean from one ping to the next, ns", cycles(&own)?)
            .against("`ib_send_lat`", cycles(&perftest)?),
    );
    Ok(())
}
