//! Both tools on Soft-RoCE, in one boot of the lab.

use std::path::Path;
use std::process::Command;

use crate::Result;
use crate::environment::{Environment, Wrappers};
use crate::figure::{Figure, Series, Target, alternate};
use crate::process::{Process, first_line};
use crate::report::Report;
use crate::speed::median_round_trips;

const ROUNDS: usize = 5;
const MESSAGES: u64 = 16_000;
const ROUND_TRIPS: u64 = 2000;

/// Runs this program again inside the lab, and adds its figures to the report.
pub fn measure(programs: &Path, report: &mut Report) -> Result<()> {
    let mut lab = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/lab/lab"));
    lab.args(["one", r#""$BENCH" --inside-lab --programs "$PROGRAMS""#]);
    lab.env("LAB_DEVICE", "rxe")
        .env("LAB_ENV", "BENCH PROGRAMS");
    lab.env("BENCH", std::env::current_exe()?)
        .env("PROGRAMS", programs);
    let printed = Process::start(&mut lab, tempfile::NamedTempFile::new()?.path())?.finish()?;
    let (kernel, figures): (String, Vec<Figure>) =
        serde_json::from_str(printed.lines().last().unwrap_or_default())?;
    report.note(
        "lab",
        format!(
            "Linux {kernel}, {}",
            first_line("qemu-system-x86_64", &["--version"])?
        ),
    );
    for figure in figures {
        report.add(figure);
    }
    Ok(())
}

pub fn measure_inside(environment: &Environment) -> Result<()> {
    let stream = || {
        environment
            .stream(MESSAGES, 1, "", &Wrappers::default())?
            .rate()
    };
    let [own, perftest] = alternate(
        ROUNDS,
        [&stream, &|| environment.ib_send_bw(MESSAGES, 1, &[])],
    )?;
    let thousands = |rates| Series::of(rates, |rate: &f64| Ok(rate / 1e3));
    let rate = Figure::new("Soft-RoCE: thousand messages a second", thousands(&own)?)
        .against("`ib_send_bw`", thousands(&perftest)?)
        .target(Target::NoLower);

    let [own, perftest] = alternate(
        ROUNDS,
        [
            &|| environment.pingpong(ROUND_TRIPS, &Wrappers::default()),
            &|| environment.ib_send_lat(ROUND_TRIPS),
        ],
    )?;
    let round_trip = Figure::new(
        "Soft-RoCE: median round trip, µs",
        median_round_trips(&own, 1e3)?,
    )
    .against("`ib_send_lat`", median_round_trips(&perftest, 1e3)?)
    .target(Target::NoHigher);
    println!(
        "{}",
        serde_json::to_string(&(first_line("uname", &["-r"])?, [rate, round_trip]))?
    );
    Ok(())
}
