//! Child processes that cannot outlive or hang their test.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::{eventually, is_under_valgrind, poll_until_deadline};

pub struct Command(std::process::Command);

impl Command {
    pub fn new<'a>(mut words: impl Iterator<Item = &'a str>, folder: &Path) -> Self {
        let mut command = std::process::Command::new(words.next().unwrap());
        command.args(words).current_dir(folder).stdin(Stdio::null());
        Self(command)
    }

    /// Adds one argument, which may contain spaces.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Sets one of the emulator's variables, named without `EMULATED_NIC_`.
    pub fn nic(self, setting: &str, value: impl AsRef<OsStr>) -> Self {
        self.env(&format!("EMULATED_NIC_{setting}"), value)
    }

    pub fn profile(self, profile: &str) -> Self {
        self.env("EMULATED_NIC", profile)
    }

    #[track_caller]
    pub fn spawn(mut self) -> Process {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        let line = self
            .0
            .get_args()
            .fold(self.0.get_program().display().to_string(), |line, word| {
                format!("{line} {}", word.display())
            });
        let child = self
            .0
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {line}: {error}"));
        Process {
            child,
            line,
            stdout,
            stderr,
            terminate_on_drop: false,
        }
    }

    #[track_caller]
    pub fn run(self) -> Finished {
        self.spawn().finish()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Usage {
    pub threads: usize,
    pub descriptors: usize,
    pub resident_kib: u64,
    /// Voluntary context switches only, which count how often a thread went to sleep.
    pub context_switches: u64,
}

impl Usage {
    /// Memory is not checked under valgrind, which holds back freed blocks and finds leaks itself.
    #[track_caller]
    pub fn assert_grew_less_than(&self, kib: u64, early: &Self) {
        assert_eq!(
            (self.descriptors, self.threads),
            (early.descriptors, early.threads)
        );
        assert!(
            self.resident_kib < early.resident_kib + kib || is_under_valgrind(),
            "{early:?} {self:?}"
        );
    }
}

/// A child process, which is killed when this is dropped.
pub struct Process {
    child: Child,
    line: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    /// Whether dropping sends SIGTERM first, because valgrind cannot check a killed process for leaks.
    pub(super) terminate_on_drop: bool,
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(file.path()).unwrap()).into_owned()
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn wait_until_stopped(&self) {
        eventually("it to stop", || self.is_stopped().then_some(()));
    }

    /// Stops the process for at least `time`.
    pub fn pause(&self, time: Duration) {
        self.signal(Signal::SIGSTOP);
        self.wait_until_stopped();
        std::thread::sleep(time);
        self.signal(Signal::SIGCONT);
    }

    fn is_stopped(&self) -> bool {
        self.of_each_thread("status")
            .iter()
            .all(|status| status.contains("T (stopped)"))
    }

    fn of_each_thread(&self, file: &str) -> Vec<String> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.id()))
            .into_iter()
            .flatten()
            .flatten();
        tasks
            .filter_map(|task| std::fs::read_to_string(task.path().join(file)).ok())
            .collect()
    }

    pub fn usage(&self) -> Usage {
        let statuses = self.of_each_thread("status");
        let number = |status: &String, key: &str| -> u64 {
            status
                .split(key)
                .nth(1)
                .and_then(|rest| rest.split_whitespace().next()?.parse().ok())
                .unwrap_or(0)
        };
        Usage {
            threads: statuses.len(),
            descriptors: std::fs::read_dir(format!("/proc/{}/fd", self.id()))
                .unwrap()
                .count(),
            resident_kib: number(&statuses[0], "VmRSS:"),
            context_switches: statuses
                .iter()
                .map(|status| number(status, "voluntary_ctxt_switches:"))
                .sum(),
        }
    }

    /// A server's usage, once it has no run and the figures have stopped changing.
    pub fn settled_usage(&self) -> Usage {
        eventually("the server to settle", || {
            let before = self.usage();
            std::thread::sleep(Duration::from_millis(200));
            let is_asleep = self
                .of_each_thread("status")
                .iter()
                .all(|status| status.contains("S (sleeping)"));
            Some(self.usage()).filter(|now| {
                *now == before && is_asleep && !self.threads().contains(&"run".to_owned())
            })
        })
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits until the process has printed `wanted`, and returns all of its output.
    #[track_caller]
    pub fn wait_for(&mut self, wanted: &str) -> String {
        let has_it = |process: &Self| {
            Some(text(&process.stdout) + &process.stderr()).filter(|all| all.contains(wanted))
        };
        eventually(&format!("`{wanted}` from {}", self.line), || {
            (self.has_ended() || has_it(self).is_some()).then_some(())
        });
        has_it(self)
            .unwrap_or_else(|| panic!("{} ended without `{wanted}`:\n{}", self.line, self.stderr()))
    }

    /// The names of the process's threads.
    pub fn threads(&self) -> Vec<String> {
        self.of_each_thread("comm")
            .iter()
            .map(|name| name.trim().to_owned())
            .collect()
    }

    /// Waits until the process has a polling thread, which means that messages are moving.
    #[track_caller]
    pub fn wait_until_polling(&mut self) {
        eventually("polling to start", || {
            assert!(
                !self.has_ended(),
                "{} ended early:\n{}",
                self.line,
                self.stderr()
            );
            self.threads()
                .iter()
                .any(|name| name == "poll")
                .then_some(())
        });
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let started = Instant::now();
        let status = eventually(&format!("{} to end", self.line), || {
            self.child.try_wait().unwrap()
        });
        let stdout = text(&self.stdout);
        let stderr = self.stderr();
        Finished {
            line: self.line.clone(),
            status: status.code(),
            stdout,
            stderr,
            waited: started.elapsed(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.line, self.stderr());
        } else if self.terminate_on_drop && !self.has_ended() {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
            // After SIGCONT the process may stop itself again instead of exiting.
            poll_until_deadline(|| (self.has_ended() || self.is_stopped()).then_some(()));
        }
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

pub struct Finished {
    line: String,
    /// The exit status, or `None` if a signal ended the process.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// How long `finish` waited for the process to exit.
    pub waited: Duration,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(
            self.status,
            Some(status),
            "{}\n{}\n{}",
            self.line,
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Asserts that standard error contains each of `parts`.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        for part in parts {
            assert!(
                self.stderr.contains(part),
                "{} did not say `{part}`:\n{}",
                self.line,
                self.stderr
            );
        }
        self
    }

    /// Asserts that standard output contains each of `parts`, however its lines are wrapped.
    #[track_caller]
    pub fn prints(self, parts: &[&str]) -> Self {
        let unwrapped = self.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        for part in parts {
            assert!(
                unwrapped.contains(part),
                "{} did not print `{part}`:\n{}",
                self.line,
                self.stdout
            );
        }
        self
    }
}
