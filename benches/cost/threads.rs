//! Reads what the kernel counts for a running program's threads.

use std::fs;
use std::time::{Duration, Instant};

/// The files of this name, such as `stat`, of the process's threads that have one of the names.
fn thread_files(process: u32, names: &[&str], file: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{process}/task"));
    let of_task = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        let is_wanted = names.contains(&name.trim_end());
        is_wanted.then(|| fs::read_to_string(task.path().join(file)).ok())?
    };
    tasks
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(of_task)
        .collect()
}

/// The minor and major page faults so far of a process's polling thread, if it has one.
pub fn polling_faults(process: u32) -> Option<f64> {
    let stat = thread_files(process, &["poll"], "stat").pop()?;
    let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
    Some(fields.get(7)?.parse::<f64>().ok()? + fields.get(9)?.parse::<f64>().ok()?)
}

/// The CPU time so far of the named threads together, if the process has any of them.
pub fn cpu_ns(process: u32, names: &[&str]) -> Option<f64> {
    let files = thread_files(process, names, "schedstat");
    let first_field = |file: &String| file.split(' ').next()?.parse::<f64>().ok();
    files
        .iter()
        .filter_map(first_field)
        .reduce(|sum, ns| sum + ns)
}

fn is_running(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Takes samples from when `sample` first gives one until it gives none, or the process ends.
pub fn watch<T>(process: u32, period: Duration, sample: impl Fn() -> Option<T>) -> Vec<T> {
    let deadline = Instant::now() + crate::process::DEADLINE;
    let mut samples = Vec::new();
    while Instant::now() < deadline && is_running(process) {
        match sample() {
            Some(sample) => samples.push(sample),
            None if samples.is_empty() => {}
            None => break,
        }
        std::thread::sleep(period);
    }
    samples
}
