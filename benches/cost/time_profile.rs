//! Where the polling threads' time goes, by perf's sampling, for the targets that clock readings stand in the way of.

use std::process::Command;

use crate::report::Report;
use crate::tools::{Bed, ENDS, Wrappers};
use crate::{Result, Scale};

fn perf(bed: &Bed, arguments: &str) -> Result<String> {
    let output = Command::new("perf")
        .args(arguments.split(' '))
        .current_dir(bed.scratch())
        .output()?;
    if output.status.success() {
        Ok(String::from_utf8(output.stdout)?)
    } else {
        Err(String::from_utf8(output.stderr)?.into())
    }
}

fn first_number(line: &str) -> Option<f64> {
    line.split_whitespace().next()?.parse().ok()
}

/// The samples at a clock reading. An instruction's time is charged to the one after it.
fn at_the_clock(annotated: &str) -> f64 {
    let instructions: Vec<&str> = annotated
        .lines()
        .filter(|line| first_number(line).is_some() && line.contains(':'))
        .collect();
    let reads_the_clock = |line: &str| {
        ["rdtsc", "lfence", "cntvct", "isb"]
            .iter()
            .any(|name| line.contains(name))
    };
    instructions
        .windows(2)
        .filter(|two| reads_the_clock(two[0]))
        .filter_map(|two| first_number(two[1]))
        .sum()
}

fn profile(bed: &Bed, end: &str) -> Result<String> {
    let listed = perf(
        bed,
        &format!("report --input {end}.perf --stdio --comms poll --fields sample,symbol"),
    )?;
    let function = |line: &'_ str| {
        Some((
            first_number(line)?,
            line.split_once("] ")?.1.trim_end().to_owned(),
        ))
    };
    let functions: Vec<(f64, String)> = listed.lines().filter_map(function).collect();
    let all: f64 = functions.iter().map(|(samples, _)| samples).sum();
    let mut clock = 0.0;
    for (_, name) in functions
        .iter()
        .filter(|(_, name)| name.starts_with("cqtrace::engine"))
    {
        clock += at_the_clock(&perf(
            bed,
            &format!("annotate --input {end}.perf --stdio --show-nr-samples --symbol {name}"),
        )?);
    }
    let line = |samples: f64, name: &str| format!("{:7.1}%  {name}\n", 100.0 * samples / all);
    let shown = functions
        .iter()
        .filter(|(samples, _)| *samples >= all / 100.0)
        .map(|(samples, name)| line(*samples, name));
    Ok(shown
        .chain([line(clock, "(within those, reading the clock)")])
        .collect())
}

pub fn measure(bed: &Bed, scale: &Scale, report: &mut Report) -> Result<()> {
    if let Err(refusal) = perf(bed, "record --output client.perf true") {
        report.add_profile(
            "Time by function: perf cannot sample here",
            &refusal.to_string(),
        );
        return Ok(());
    }
    let [client, server] = ENDS.map(|end| {
        ["perf", "record", "--output", &format!("{end}.perf")]
            .map(str::to_owned)
            .into()
    });
    let wrappers = Wrappers { client, server };
    let count = scale.in_memory[1];
    let runs: [(&str, &dyn Fn() -> Result<()>); 3] = [
        ("post list 1", &|| {
            bed.stream(count, 1, "", &wrappers).map(drop)
        }),
        ("post list 16", &|| {
            bed.stream(count, 1, "--post-list 16", &wrappers).map(drop)
        }),
        ("ping-pong", &|| {
            bed.pingpong(4 * scale.round_trips, &wrappers).map(drop)
        }),
    ];
    for (name, run) in runs {
        run()?;
        for end in ENDS {
            report.add_profile(
                &format!("Time by function: {name}, the {end}'s polling thread"),
                &profile(bed, end)?,
            );
        }
    }
    Ok(())
}
