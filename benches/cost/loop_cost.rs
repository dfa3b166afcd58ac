//! The polling loops' cost for each message. To exclude start-up and shutdown, callgrind's figures are a long run minus
//! a short one, and the others cover the middle of a run.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::callgrind::{self, Counts};
use crate::environment::{Environment, Wrappers};
use crate::figure::{Figure, Series, Target};
use crate::report::Report;
use crate::{Result, Scale};

const LOOP: &str = "poll_until_done";
/// What the names of callgrind's and strace's files start with.
const LOG: &str = "thread-log";
/// The message count of the runs in which system calls and page faults are counted.
const WATCHED: u64 = 20_000_000;

/// Deletes the logs, and returns the one that contains `mark`.
fn take_log(environment: &Environment, mark: &str) -> Result<String> {
    let mut marked = Vec::new();
    for entry in fs::read_dir(environment.scratch())? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(LOG) {
            let log = fs::read_to_string(entry.path())?;
            if log.contains(mark) {
                marked.push(log);
            }
            fs::remove_file(entry.path())?;
        }
    }
    let [log] = marked
        .try_into()
        .map_err(|_| format!("not exactly one thread's log has {mark}"))?;
    Ok(log)
}

/// Wraps one side at a time, so that the other runs at full speed.
fn each_side(wrapper: &[String]) -> [Wrappers; 2] {
    [
        Wrappers {
            client: wrapper.into(),
            server: Vec::new(),
        },
        Wrappers {
            client: Vec::new(),
            server: wrapper.into(),
        },
    ]
}

/// The range without its first and last tenth.
fn middle(start: f64, end: f64) -> Range<f64> {
    start + (end - start) / 10.0..end - (end - start) / 10.0
}

/// Counts both polling threads' system calls. Each calls `getrusage` just before and after its loop, which marks it.
fn system_calls(environment: &Environment, count: u64) -> Result<f64> {
    let strace = [
        "strace",
        "--follow-forks",
        "--output-separately",
        "-ttt",
        "--output",
        LOG,
    ]
    .map(str::to_owned);
    let of_side = |wrappers: &Wrappers| -> Result<f64> {
        environment.stream(count, 1, "", wrappers)?;
        let log = take_log(environment, r#"PR_SET_NAME, "poll""#)?;
        let times = |call| {
            log.lines()
                .filter(move |line| line.contains(call))
                .filter_map(|line| line.split(' ').next()?.parse().ok())
        };
        let [start, end] = times("getrusage").collect::<Vec<f64>>()[..] else {
            return Err("strace does not show the loop".into());
        };
        Ok(times("(")
            .filter(|time| middle(start, end).contains(time))
            .count() as f64)
    };
    each_side(&strace).iter().map(of_side).sum()
}

/// The page faults so far of a process's polling thread, if it has one.
fn polling_faults(process: u32) -> Option<f64> {
    fs::read_dir(format!("/proc/{process}/task"))
        .ok()?
        .flatten()
        .find_map(|task| {
            let stat = fs::read_to_string(task.path().join("stat")).ok()?;
            let fields: Vec<&str> = stat.split_once("(poll) ")?.1.split(' ').collect();
            // The sum of minor and major faults.
            Some(fields.get(7)?.parse::<f64>().ok()? + fields.get(9)?.parse::<f64>().ok()?)
        })
}

/// Counts both polling threads' page faults, by reading /proc every few milliseconds.
fn page_faults(environment: &Environment, count: u64) -> Result<f64> {
    let watch = |pids: [u32; 2]| {
        let deadline = Instant::now() + Duration::from_secs(120);
        let mut samples = Vec::new();
        while Instant::now() < deadline {
            match pids.into_iter().map(polling_faults).sum::<Option<f64>>() {
                Some(sample) => samples.push(sample),
                None if samples.is_empty() => {}
                None => break,
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        samples
    };
    let (_, samples) = environment.watched_cqtrace(
        &format!("--pattern stream --count {count}"),
        &Wrappers::default(),
        watch,
    )?;
    let Range { start, end } = middle(0.0, samples.len() as f64);
    if samples.len() < 20 || samples[end as usize] == 0.0 {
        return Err(format!("these samples show no thread starting up: {samples:?}").into());
    }
    Ok(samples[end as usize] - samples[start as usize])
}

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let [short, long] = scale.under_callgrind;
    let difference = |run: &dyn Fn(u64) -> Result<String>| -> Result<Counts> {
        let shorter = Counts::parse(&run(short)?)?;
        let longer = Counts::parse(&run(long)?)?;
        if shorter.allocations == 0.0 {
            return Err("callgrind shows no allocation even in set-up".into());
        }
        Ok(longer.per_extra_message(&shorter, long - short))
    };
    let counted = |wrappers: &Wrappers| {
        difference(&|count| {
            environment
                .stream(count, 1, "", wrappers)
                .and_then(|_| take_log(environment, LOOP))
        })
    };
    let in_loop = callgrind::wrapper(LOG, Some(LOOP));
    let mut extended = Wrappers::extended_cqs();
    extended.client.extend(in_loop.clone());
    let [sender, receiver] = each_side(&in_loop);
    let sender = counted(&sender)?;
    let receiver = counted(&receiver)?;
    let extended = counted(&extended)?;
    // Debian's perftest has no symbols, so all of it is counted.
    let whole = callgrind::wrapper(LOG, None);
    let perftest = difference(&|count| {
        environment
            .ib_send_bw(count, 1, &whole)
            .and_then(|_| take_log(environment, "events:"))
    })?;

    let instructions = |counts: &Counts| Series::single(counts.own_instructions());
    report.add(
        Figure::new(
            "Own instructions a message, sending",
            instructions(&sender)?,
        )
        .against("`ib_send_bw`", instructions(&perftest)?)
        .target(Target::AtMost(70.0)),
    );
    report.add(
        Figure::new("The same with an extended CQ", instructions(&extended)?)
            .target(Target::AtMost(70.0)),
    );
    report.add(Figure::new(
        "Own instructions a message, receiving",
        instructions(&receiver)?,
    ));
    for (what, messages, count) in [
        (
            "Allocations",
            long - short,
            sender.allocations + receiver.allocations,
        ),
        (
            "System calls",
            WATCHED / 10 * 8,
            system_calls(environment, WATCHED)?,
        ),
        (
            "Page faults",
            WATCHED / 10 * 8,
            page_faults(environment, WATCHED)?,
        ),
    ] {
        let measure = format!(
            "{what} in both loops, over {} million messages",
            messages as f64 / 1e6
        );
        report.add(Figure::new(measure, Series::single(count)?).target(Target::AtMost(0.0)));
    }
    for (title, counts) in [
        ("cqtrace, sending", sender),
        ("cqtrace, receiving", receiver),
        ("ib_send_bw, sending", perftest),
    ] {
        report.add_profile(
            &format!("Instructions a message: {title}"),
            &counts.profile(),
        );
    }
    Ok(())
}
