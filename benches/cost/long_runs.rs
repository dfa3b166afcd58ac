//! What must not grow with a run's length: the time for each row, and memory.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::time::Instant;

use crate::environment::{Environment, Run, SIDES, Wrappers};
use crate::figure::{Figure, Series, Target, alternate};
use crate::report::Report;
use crate::{Result, Scale};

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let stream = |count, flags| {
        environment
            .stream(count, 1, flags, &Wrappers::default())?
            .spooled(false)
    };
    let short_and_long = |[short, long]: [u64; 2], flags| {
        alternate(
            scale.rounds,
            [&|| stream(short, flags), &|| stream(long, flags)],
        )
    };
    let [short, long] = short_and_long(scale.in_memory, "")?;
    let clock_reads = Series::of(&long, |run| run.number("/client/polling/clock_read_ns"))?;
    report.add(Figure::new(
        "A fenced reading of the clock, ns",
        clock_reads,
    ));
    add_row_rates(report, "summary", [&short, &long], 20.0)?;
    let [short, long] = short_and_long(scale.exported, "--csv /dev/null")?;
    add_row_rates(report, "CSV and summary", [&short, &long], 5.0)?;

    let saved = (0..scale.rounds)
        .map(|_| save_and_copy(environment, scale.exported[1]))
        .collect::<Result<Vec<_>>>()?;
    report.add(
        Figure::new(
            "Million rows a second, CSV and summary, synced to disk",
            Series::of(&saved, |[own, _]| Ok(own / 1e6))?,
        )
        .against(
            "writing as many bytes",
            Series::of(&saved, |[_, disk]| Ok(disk / 1e6))?,
        )
        .target(Target::AtLeast(5.0)),
    );
    measure_spooling(environment, scale, report)
}

/// Returns two rates in rows a second: an export's, and that of only writing and syncing a file of the same size.
fn save_and_copy(environment: &Environment, count: u64) -> Result<[f64; 2]> {
    let run = environment.stream(count, 1, "--csv trace.csv", &Wrappers::default())?;
    let path = environment.scratch().join("trace.csv");
    let bytes = fs::metadata(&path)?.len();
    // Delete the file now, or truncating it would be timed with the next write.
    fs::remove_file(&path)?;
    let started = Instant::now();
    let mut file = BufWriter::with_capacity(1 << 18, File::create(&path)?);
    io::copy(&mut io::repeat(b'1').take(bytes), &mut file)?;
    file.into_inner()?.sync_data()?;
    let seconds = started.elapsed().as_secs_f64();
    fs::remove_file(&path)?;
    Ok([run.rows_per_second()?, run.rows()? / seconds])
}

fn in_millions(count: u64) -> String {
    format!("{} million", count as f64 / 1e6)
}

fn add_row_rates(
    report: &mut Report,
    output: &str,
    [short, long]: [&[Run]; 2],
    min: f64,
) -> Result<()> {
    let rates = |runs| Series::of(runs, |run: &Run| Ok(run.rows_per_second()? / 1e6));
    let rows = |runs: &[Run]| {
        runs[0]
            .rows()
            .map(|rows| format!("{} rows", in_millions(rows as u64)))
    };
    let figure = |runs| -> Result<Figure> {
        Ok(Figure::new(
            format!("Million rows a second, {output}, {}", rows(runs)?),
            rates(runs)?,
        ))
    };
    report.add(figure(short)?.target(Target::AtLeast(min)));
    report.add(figure(long)?.target(Target::AtLeast(min)));
    let linear = Figure::new(format!("The same, for linearity ({output})"), rates(long)?);
    report.add(
        linear
            .against(rows(short)?, rates(short)?)
            .target(Target::RatioAtLeast(0.9)),
    );
    Ok(())
}

/// Returns the run, and the peak resident memory of each of [`SIDES`] in MiB.
fn spool(environment: &Environment, count: u64) -> Result<(Run, [f64; 2])> {
    // `time` forks, so killing it would leave cqtrace running without `--pdeathsig`.
    let timed = |side| {
        [
            "time",
            "-f",
            "%M",
            "-o",
            side,
            "setpriv",
            "--pdeathsig",
            "KILL",
        ]
        .map(str::to_owned)
        .into()
    };
    let run = environment
        .stream(
            count,
            1,
            "",
            &Wrappers {
                client: timed(SIDES[0]),
                server: timed(SIDES[1]),
            },
        )?
        .spooled(true)?;
    let peak = |side| -> Result<f64> {
        Ok(fs::read_to_string(environment.scratch().join(side))?
            .trim()
            .parse::<f64>()?
            / 1024.0)
    };
    Ok((run, [peak(SIDES[0])?, peak(SIDES[1])?]))
}

fn measure_spooling(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let [short_count, long_count] = scale.spooled;
    let [short] = alternate(scale.rounds, [&|| spool(environment, short_count)])?;
    let long = vec![spool(environment, long_count)?];
    for (index, side) in SIDES.iter().enumerate() {
        let peaks = |runs| Series::of(runs, |(_, peaks): &(Run, [f64; 2])| Ok(peaks[index]));
        report.add(
            Figure::new(
                format!(
                    "Peak MiB of the {side}, {} messages",
                    in_millions(long_count)
                ),
                peaks(&long)?,
            )
            .against(in_millions(short_count), peaks(&short)?)
            .target(Target::FlatAndUnder(512.0)),
        );
    }
    for (count, runs) in [(short_count, &short), (long_count, &long)] {
        let rates = Series::of(runs, |(run, _)| Ok(run.rate()? / 1e6))?;
        report.add(Figure::new(
            format!(
                "Million messages a second while spooling {}",
                in_millions(count)
            ),
            rates,
        ));
    }
    Ok(())
}
