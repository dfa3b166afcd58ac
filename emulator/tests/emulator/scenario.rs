//! Runs part of a test in a process of its own, since settings are for a whole process and misuse aborts it.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::panic::Location;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A timeout long enough that only a hang reaches it.
const DEADLINE: Duration = Duration::from_secs(60);

pub fn new_fabric() -> String {
    static FABRICS: AtomicU32 = AtomicU32::new(0);
    format!(
        "test-{}-{}",
        std::process::id(),
        FABRICS.fetch_add(1, Relaxed)
    )
}

/// A command on the emulator. `settings` is like `mlx4 DELAY_NS=5`: a profile, and variables without their prefix.
pub fn preloaded(program: impl AsRef<OsStr>, fabric: &str, settings: &str) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["--signal=KILL", &DEADLINE.as_secs().to_string()])
        .arg(program);
    command.env(
        "LD_PRELOAD",
        std::env::current_exe()
            .unwrap()
            .with_file_name("libemulated_nic.so"),
    );
    command.env("EMULATED_NIC_FABRIC", fabric);
    for setting in settings.split_whitespace() {
        match setting.split_once('=') {
            Some((name, value)) => command.env(format!("EMULATED_NIC_{name}"), value),
            None => command.env("EMULATED_NIC", setting),
        };
    }
    command
}

/// Runs the calling test again in a new process, in which only this call runs its body. In that process, other calls
/// return `None`.
#[track_caller]
fn run(settings: &str, body: impl FnOnce()) -> Option<(Output, String)> {
    let this_call = format!("{} {settings}", Location::caller());
    if let Ok(wanted) = std::env::var("SCENARIO") {
        if wanted == this_call {
            body();
            println!("the scenario ended");
            std::process::exit(0);
        }
        return None;
    }
    let mut command = preloaded(std::env::current_exe().unwrap(), &new_fabric(), settings);
    command
        .args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ])
        .env("SCENARIO", this_call);
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    Some((output, errors))
}

#[track_caller]
pub fn passes(settings: &str, body: impl FnOnce()) {
    reports(settings, "", body);
}

#[track_caller]
pub fn reports(settings: &str, text: &str, body: impl FnOnce()) {
    if let Some((output, errors)) = run(settings, body) {
        let ended = String::from_utf8_lossy(&output.stdout).contains("the scenario ended");
        assert!(
            output.status.success() && ended,
            "with `{settings}`: {}\n{errors}",
            output.status
        );
        assert!(
            errors.contains(text),
            "with `{settings}`, no `{text}` in:\n{errors}"
        );
    }
}

#[track_caller]
pub fn aborts(settings: &str, text: &str, body: impl FnOnce()) {
    if let Some(errors) = dies(settings, libc::SIGABRT, body) {
        assert!(
            errors.contains("emulated-nic: ") && errors.contains(text),
            "no `{text}` in:\n{errors}"
        );
    }
}

/// Returns what the process wrote to standard error before `signal` killed it.
#[track_caller]
pub fn dies(settings: &str, signal: i32, body: impl FnOnce()) -> Option<String> {
    let without_core_dump = || {
        // SAFETY: the limit outlives the call.
        unsafe {
            libc::setrlimit(
                libc::RLIMIT_CORE,
                &libc::rlimit {
                    rlim_cur: 0,
                    rlim_max: 0,
                },
            )
        };
        body();
    };
    let (output, errors) = run(settings, without_core_dump)?;
    assert_eq!(output.status.signal(), Some(signal), "{errors}");
    Some(errors)
}

pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE / 2, "waited in vain");
        std::thread::sleep(Duration::from_micros(50));
    }
}
