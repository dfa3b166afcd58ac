//! What a user waits for after the last message: the summary, the CSV, and `report` beside DuckDB.

use std::fs;
use std::path::Path;
use std::time::Instant;

use serde_json::Value;

use crate::environment::{Environment, Wrappers};
use crate::figure::{Figure, Series, Target, alternate};
use crate::report::Report;
use crate::{Result, Scale};

const PERCENTILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/cost/percentiles.py");
/// Writes the peak resident memory in KiB. `time` forks, so killing it would leave its program running without `setpriv`.
const PEAK: &str = "time -f %M -o peak setpriv --pdeathsig KILL";
/// How much more memory ten times the rows may take and still count as the same.
const SAME_MEMORY: Target = Target::AtMost(1.1);

struct Cost {
    rows: f64,
    seconds: f64,
    peak_mib: f64,
}

impl Cost {
    fn taken(environment: &Environment, rows: f64, seconds: f64) -> Result<Self> {
        let peak_mib = environment.take("peak")?.trim().parse::<f64>()? / 1024.0;
        Ok(Self {
            rows,
            seconds,
            peak_mib,
        })
    }
}

fn seconds(costs: &[Cost]) -> Result<Series> {
    Series::of(costs, |cost| cost.seconds)
}

fn peaks(costs: &[Cost]) -> Result<Series> {
    Series::of(costs, |cost| cost.peak_mib)
}

fn in_millions(rows: u64) -> String {
    format!("{} million rows", rows as f64 / 1e6)
}

fn read_json(environment: &Environment, name: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(
        environment.scratch().join(name),
    )?)?)
}

/// Saves a trace of sends, each of which has a row at both ends.
fn save_trace(environment: &Environment, rows: u64) -> Result<String> {
    let name = format!("{rows}.csv");
    environment.stream(
        &format!("-C {} --csv {name}", rows / 2),
        &Wrappers::default(),
    )?;
    Ok(name)
}

fn run_report(environment: &Environment, trace: &str, rows: u64) -> Result<Cost> {
    let started = Instant::now();
    let args = ["report", trace, "--json", "report.json"];
    environment.on_both_cores(PEAK, environment.cqtrace_path(), &args)?;
    let seconds = started.elapsed().as_secs_f64();
    let streams = &read_json(environment, "report.json")?["streams"];
    if streams[0]["rows"] != rows / 2 || streams[1]["rows"] != rows / 2 {
        return Err(format!("`report` did not read the {rows} rows of {trace}").into());
    }
    Cost::taken(environment, rows as f64, seconds)
}

/// Fails unless DuckDB's figures are those of the trace's summary, whose percentiles come from a histogram.
fn run_duckdb(environment: &Environment, python: &Path, trace: &str, rows: u64) -> Result<Cost> {
    let printed = environment.on_both_cores(PEAK, python, &[PERCENTILES, trace])?;
    let answer: Value = serde_json::from_str(&printed)?;
    let summary = read_json(environment, &format!("{trace}.json"))?;
    for stream in 0..2 {
        let (own, theirs) = (
            &summary["streams"][stream]["latency_ns"],
            &answer["streams"][stream],
        );
        let p99s = own["p99"].as_f64().zip(theirs[3][2].as_f64());
        let is_close =
            p99s.is_some_and(|(own, theirs)| (own - theirs).abs() <= theirs.abs() / 100.0);
        if !is_close || own["count"] != theirs[2] || own["max"] != theirs[4] {
            return Err(format!("DuckDB computed {theirs}, and cqtrace {own}").into());
        }
    }
    let seconds = answer["seconds"].as_f64().ok_or("DuckDB gave no time")?;
    Cost::taken(environment, rows as f64, seconds)
}

/// `long` has about ten times the rows of `short`. Its time is scaled to exactly that.
fn add_growth(report: &mut Report, what: &str, short: &[Cost], long: &[Cost]) -> Result<()> {
    let rows = |costs: &[Cost]| format!("{:.1} million rows", costs[0].rows / 1e6);
    let scaled = |(short, long): (&Cost, &Cost)| long.seconds * 10.0 * short.rows / long.rows;
    let scaled = Series::new(short.iter().zip(long).map(scaled))?;
    let time = Figure::new(format!("{what}, ten times the rows: seconds"), scaled);
    report.add(
        time.against(rows(short), seconds(short)?)?
            .target(Target::AtMost(11.0)),
    );
    let memory = Figure::new(
        format!("{what}, ten times the rows: peak MiB"),
        peaks(long)?,
    );
    report.add(
        memory
            .against(rows(short), peaks(short)?)?
            .target(SAME_MEMORY),
    );
    Ok(())
}

fn measure_report(
    environment: &Environment,
    scale: &Scale,
    python: &Path,
    report: &mut Report,
) -> Result<()> {
    let (rows, few) = (scale.rows, scale.few_rows);
    let trace = save_trace(environment, rows)?;
    let [own, duckdb] = alternate(
        scale.rounds,
        [&|| run_report(environment, &trace, rows), &|| {
            run_duckdb(environment, python, &trace, rows)
        }],
    )?;
    let measure = |unit| format!("`report` on a CSV of {}: {unit}", in_millions(rows));
    let time = Figure::new(measure("seconds"), seconds(&own)?);
    report.add(
        time.against("DuckDB", seconds(&duckdb)?)?
            .target(Target::AtMost(1.0)),
    );
    report.add(Figure::new(measure("peak MiB"), peaks(&own)?).target(Target::AtMost(256.0)));
    environment.remove(&trace)?;

    let (short_trace, long_trace) = (
        save_trace(environment, few)?,
        save_trace(environment, 10 * few)?,
    );
    let [short, long] = alternate(
        scale.rounds,
        [&|| run_report(environment, &short_trace, few), &|| {
            run_report(environment, &long_trace, 10 * few)
        }],
    )?;
    environment.remove(&short_trace)?;
    environment.remove(&long_trace)?;
    add_growth(report, "`report`", &short, &long)
}

fn measure_summary(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let run = |flags: &str| {
        let run = environment.stream(flags, &Wrappers::client(PEAK))?;
        Cost::taken(environment, run.rows()?, run.seconds_after()?)
    };
    let counted = format!("-C {}", scale.rows / 2);
    let saved = || {
        let cost = run(&format!("{counted} --csv t.csv"))?;
        // Otherwise the next run would be timed with freeing this file.
        environment.remove("t.csv").map(|()| cost)
    };
    let [summary, csv] = alternate(scale.rounds, [&|| run(&counted), &saved])?;
    for (what, costs, min) in [
        ("The summary", summary, 20.0),
        ("The summary and the CSV", csv, 8.0),
    ] {
        let measure = format!(
            "{what} of {}: million rows a second",
            in_millions(scale.rows)
        );
        let rates = Series::of(&costs, |cost| cost.rows / cost.seconds / 1e6)?;
        report.add(Figure::new(measure, rates).target(Target::AtLeast(min)));
    }

    // A counted run that fits in memory keeps its records there, so only a timed one can take the same memory.
    let timed = |seconds: f64| run(&format!("--duration {seconds}s"));
    let [short, long] = alternate(
        scale.rounds,
        [&|| timed(scale.spooled_seconds), &|| {
            timed(10.0 * scale.spooled_seconds)
        }],
    )?;
    add_growth(report, "The summary of a spooled run", &short, &long)
}

pub fn measure(
    environment: &Environment,
    scale: &Scale,
    python: &Path,
    report: &mut Report,
) -> Result<()> {
    report.section("After a stream of sends, with NIC timestamps and incidents, on two cores");
    measure_report(environment, scale, python, report)?;
    measure_summary(environment, scale, report)
}
