//! Samples the polling threads with perf, to show how much of their time is spent reading the clock.

use std::process::Command;

use crate::environment::{Environment, SIDES, Wrappers};
use crate::report::Report;
use crate::{Result, Scale};

fn perf(environment: &Environment, arguments: &str) -> Result<String> {
    let output = Command::new("perf")
        .args(arguments.split(' '))
        .current_dir(environment.scratch())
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

/// Counts the samples in clock reads. perf charges an instruction's time to the next instruction.
fn clock_read_samples(annotated: &str) -> f64 {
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

fn profile(environment: &Environment, side: &str) -> Result<String> {
    let listed = perf(
        environment,
        &format!("report --input {side}.perf --stdio --comms poll --fields sample,symbol"),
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
        clock += clock_read_samples(&perf(
            environment,
            &format!("annotate --input {side}.perf --stdio --show-nr-samples --symbol {name}"),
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

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    if let Err(refusal) = perf(environment, "record --output client.perf true") {
        report.add_profile(
            "Time by function: perf cannot sample here",
            &refusal.to_string(),
        );
        return Ok(());
    }
    let [client, server] = SIDES.map(|side| {
        ["perf", "record", "--output", &format!("{side}.perf")]
            .map(str::to_owned)
            .into()
    });
    let wrappers = Wrappers { client, server };
    let count = scale.in_memory[1];
    let runs: [(&str, &dyn Fn() -> Result<()>); 3] = [
        ("post list 1", &|| {
            environment.stream(count, 1, "", &wrappers).map(drop)
        }),
        ("post list 16", &|| {
            environment
                .stream(count, 1, "--post-list 16", &wrappers)
                .map(drop)
        }),
        ("ping-pong", &|| {
            environment
                .pingpong(4 * scale.round_trips, &wrappers)
                .map(drop)
        }),
    ];
    for (name, run) in runs {
        run()?;
        for side in SIDES {
            report.add_profile(
                &format!("Time by function: {name}, the {side}'s polling thread"),
                &profile(environment, side)?,
            );
        }
    }
    Ok(())
}
