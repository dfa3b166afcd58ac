//! What the polling loops must not do: allocate, make system calls, or take page faults.
//!
//! Allocations are counted through a whole loop, and the others in its middle, to leave out starting and stopping.

use std::ops::Range;
use std::time::Duration;

use crate::callgrind::{self, Counts};
use crate::environment::{DATAPATHS, Environment, SIDES, Wrappers};
use crate::figure::{Figure, Series, Target};
use crate::report::Report;
use crate::threads::{polling_faults, watch};
use crate::{Result, Scale};

/// The first use of a rare branch's code can fault once, in any part of a run. A cost of the loop is in every run.
const ATTEMPTS: usize = 3;

/// How the stand-in raises a completion event, here or at the peer, for the clock probes of a sleeping thread. A NIC does that
/// with an interrupt. Locks use the futexes that are private to a process.
const STAND_INS_CALLS: [&str; 2] = ["pwritev2(", "FUTEX_WAKE, "];

/// The operations, and the ends that poll in a stream of each.
const STREAMS: [(&str, &[&str]); 2] = [("write", &["client"]), ("send", &SIDES)];

/// The range without its first and last tenth.
fn middle(start: f64, end: f64) -> Range<f64> {
    start + (end - start) / 10.0..end - (end - start) / 10.0
}

fn on_sides(sides: &[&str], wrapper: impl Fn(&str) -> String) -> Wrappers {
    Wrappers::each(|side| {
        if sides.contains(&side) {
            wrapper(side)
        } else {
            String::new()
        }
    })
}

/// Fails unless the allocations of a program that is known to have some are seen.
fn check_that_allocations_show(environment: &Environment) -> Result<()> {
    let wrapper = callgrind::whole("known-log");
    environment.on_both_cores(&wrapper, environment.cqtrace_path(), &["--version"])?;
    if Counts::parse(&environment.take("known-log")?)?.allocations == 0.0 {
        return Err("callgrind shows no allocation even in `cqtrace --version`".into());
    }
    Ok(())
}

fn allocations(environment: &Environment, flags: &str, sides: &[&str]) -> Result<f64> {
    let wrappers = on_sides(sides, |side| callgrind::in_loop(&format!("{side}-log")));
    environment.stream(flags, &wrappers)?;
    let of_side = |side: &&str| {
        let log = environment.take_thread_log(&format!("{side}-log"), callgrind::LOOP)?;
        Ok(Counts::parse(&log)?.allocations)
    };
    sides.iter().map(of_side).sum()
}

/// A polling thread calls `getrusage` just before and after its loop, which marks it.
fn system_calls(environment: &Environment, flags: &str, sides: &[&str]) -> Result<f64> {
    let strace =
        |side: &str| format!("strace --follow-forks --output-separately -ttt --output {side}-log");
    environment.stream(flags, &on_sides(sides, strace))?;
    let of_side = |side: &&str| -> Result<f64> {
        let log = environment.take_thread_log(&format!("{side}-log"), r#"PR_SET_NAME, "poll""#)?;
        let time = |line: &str| line.split(' ').next()?.parse::<f64>().ok();
        let marks = log.lines().filter(|line| line.contains("getrusage"));
        let [start, end] = Vec::from_iter(marks.filter_map(time))[..] else {
            return Err("strace does not show the loop".into());
        };
        let in_loop = |line: &&str| time(line).is_some_and(|at| middle(start, end).contains(&at));
        let is_own = |line: &&str| !STAND_INS_CALLS.iter().any(|call| line.contains(call));
        let calls = Vec::from_iter(log.lines().filter(in_loop).filter(is_own));
        if let Some(first) = calls.first() {
            eprintln!("the {side}'s loop, with {flags}: {first}");
        }
        Ok(calls.len() as f64)
    };
    sides.iter().map(of_side).sum()
}

fn page_faults(environment: &Environment, flags: &str, sides: &[&str]) -> Result<f64> {
    let sample_all = |ends: [u32; 2]| {
        let sum = || {
            ends[..sides.len()]
                .iter()
                .copied()
                .map(polling_faults)
                .sum::<Option<f64>>()
        };
        watch(ends[0], Duration::from_millis(2), sum)
    };
    let flags = Environment::stream_flags(flags);
    let (run, samples) = environment.watched_cqtrace(&flags, &Wrappers::default(), sample_all)?;
    let in_loop = |side: &&str| run.number(&format!("/{side}/polling/page_faults"));
    let Range { start, end } = middle(0.0, samples.len() as f64);
    if samples.len() < 10 || samples[end as usize] == 0.0 {
        return Err(format!("these samples show no thread starting up: {samples:?}").into());
    }
    // A thread maps its records' memory before its loop, which can take over a tenth of the samples.
    let in_whole_loop = sides.iter().map(in_loop).sum::<Result<f64>>()?;
    Ok(in_whole_loop.min(samples[end as usize] - samples[start as usize]))
}

/// The least of a few attempts at each stream, summed.
fn count(datapath: &str, in_stream: &dyn Fn(&str, &[&str]) -> Result<f64>) -> Result<f64> {
    let least = |(op, sides): &(&str, &[&str])| -> Result<f64> {
        let mut least = f64::INFINITY;
        for _ in 0..ATTEMPTS {
            if least > 0.0 {
                least = least.min(in_stream(
                    &format!("--op {op} --datapath {datapath}"),
                    sides,
                )?);
            }
        }
        Ok(least)
    };
    STREAMS.iter().map(least).sum()
}

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    report.section("In the loops of a stream of writes and of both ends of a stream of sends");
    check_that_allocations_show(environment)?;
    let long = |flags: &str| format!("{flags} -C {}", scale.gated);
    for datapath in DATAPATHS {
        let mut add =
            |what: &str, in_stream: &dyn Fn(&str, &[&str]) -> Result<f64>| -> Result<()> {
                let counted = Series::counted(count(datapath, in_stream)?)?;
                report.add_gate(
                    Figure::new(format!("{datapath}: {what}"), counted).target(Target::AtMost(0.0)),
                );
                Ok(())
            };
        add("allocations", &|flags, sides| {
            allocations(
                environment,
                &format!("{flags} -C {}", scale.under_callgrind[1]),
                sides,
            )
        })?;
        add("system calls", &|flags, sides| {
            system_calls(environment, &long(flags), sides)
        })?;
        add("page faults", &|flags, sides| {
            page_faults(environment, &long(flags), sides)
        })?;
    }
    Ok(())
}
