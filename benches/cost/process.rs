//! A program that has a deadline, and does not outlive the benchmark.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Result;

pub const DEADLINE: Duration = Duration::from_secs(240);

pub struct Process {
    child: Child,
    description: String,
    output: PathBuf,
}

impl Process {
    /// Starts a program. Its output goes to a file, because a thread reading a pipe would compete for its core.
    pub fn start(command: &mut Command, output: &Path) -> Result<Self> {
        let description = format!("{command:?}");
        let file = File::create(output)?;
        let child = command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file)
            .spawn();
        let child = child.map_err(|error| format!("cannot start {description}: {error}"))?;
        Ok(Self {
            child,
            description,
            output: output.to_owned(),
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits until `is_ready`, and fails if the program ends first.
    pub fn wait_until(&mut self, is_ready: impl Fn() -> bool) -> Result<()> {
        let deadline = Instant::now() + DEADLINE;
        while !is_ready() {
            if self.child.try_wait()?.is_some() || Instant::now() > deadline {
                let printed = fs::read_to_string(&self.output)?;
                return Err(format!("{} did not start:\n{printed}", self.description).into());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// Waits for the program, and returns its output if it succeeded.
    pub fn finish(mut self) -> Result<String> {
        let (finished, watched) = mpsc::channel::<()>();
        let pid = Pid::from_raw(self.child.id().try_into()?);
        std::thread::spawn(move || {
            if watched.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout) {
                // The error is ignored, because the program may have just exited.
                let _ = kill(pid, Signal::SIGKILL);
            }
        });
        let status = self.child.wait()?;
        drop(finished);
        let printed = fs::read_to_string(&self.output)?;
        if status.success() {
            Ok(printed)
        } else {
            Err(format!("{}: {status}\n{printed}", self.description).into())
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both calls do nothing if the child has already been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The first line that a program prints, whatever its status.
pub fn first_line(program: impl AsRef<Path>, args: &[&str]) -> Result<String> {
    let program = program.as_ref();
    let output = Command::new(program).args(args).output();
    let output = output.map_err(|error| format!("cannot start {}: {error}", program.display()))?;
    Ok(String::from_utf8(output.stdout)?
        .lines()
        .next()
        .unwrap_or("unknown")
        .to_owned())
}
