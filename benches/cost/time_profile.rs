//! Samples the client with perf, to show where its time goes and how much is spent reading the clock.

use std::collections::BTreeMap;
use std::process::Command;

use crate::environment::{Environment, Wrappers};
use crate::rates::MANY_CONNECTIONS;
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

/// `threads` are names with commas between.
fn profile(environment: &Environment, threads: &str) -> Result<String> {
    let listed = perf(
        environment,
        &format!("report --input client.perf --stdio --comms {threads} --fields sample,dso,symbol"),
    )?;
    // Debian's libmlx5 has no symbols, so a library's samples are added up.
    let mut by_name = BTreeMap::<String, f64>::new();
    for line in listed.lines() {
        let object = line.split_whitespace().nth(1);
        if let (Some(samples), Some(object), Some((_, function))) =
            (first_number(line), object, line.split_once("] "))
        {
            let name = if object.contains(".so") {
                object
            } else {
                function.trim_end()
            };
            *by_name.entry(name.to_owned()).or_default() += samples;
        }
    }
    let mut functions = Vec::from_iter(by_name.into_iter().map(|(name, samples)| (samples, name)));
    functions.sort_by(|one, other| other.0.total_cmp(&one.0));
    let all: f64 = functions.iter().map(|(samples, _)| samples).sum();
    let mut clock = 0.0;
    for (_, name) in functions
        .iter()
        .filter(|(samples, name)| name.starts_with("cqtrace::") && *samples >= all / 100.0)
    {
        clock += clock_read_samples(&perf(
            environment,
            &format!("annotate --input client.perf --stdio --show-nr-samples --symbol {name}"),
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
    let sampled = Wrappers::client("perf record --output client.perf");
    let mut cases = Vec::from_iter(scale.profiled_post_lists.iter().map(|list| (1, *list)));
    cases.extend(
        scale
            .profiles_many_connections
            .then_some((MANY_CONNECTIONS, 1)),
    );
    for datapath in scale.profiled_datapaths {
        for (connections, post_list) in &cases {
            let case = format!("--datapath {datapath} -c {connections} --post-list {post_list}");
            let count = scale.writes / connections;
            environment.stream(&format!("--op write -C {count} {case}"), &sampled)?;
            report.add_profile(
                &format!("Time by function, writes: {case}"),
                &profile(environment, "poll")?,
            );
        }
    }
    for (what, flags) in [
        ("the summary", ""),
        ("the summary and the CSV", "--csv t.csv"),
    ] {
        environment.stream(&format!("-C {} {flags}", scale.rows / 2), &sampled)?;
        report.add_profile(
            &format!(
                "Time by function, outside the polling thread, after a stream of sends: {what}"
            ),
            &profile(environment, "cqtrace,rows,export")?,
        );
    }
    Ok(())
}
