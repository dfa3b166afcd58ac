//! Runs `cqtrace report`, and finds the outside programs that some tests need.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            status: output.status.code().unwrap(),
            stdout,
            stderr,
        }
    }

    pub fn json(&self) -> Value {
        assert_eq!(self.status, 0, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_says(&self, status: i32, words: &str) {
        assert!(
            self.status == status && self.stderr.contains(words),
            "status {}: {}",
            self.status,
            self.stderr
        );
    }
}

pub fn report_command(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cqtrace"));
    command
        .current_dir(folder)
        .env_remove("CLICOLOR_FORCE")
        .arg("report")
        .args(arguments);
    command
}

pub fn report(folder: &Path, arguments: &[&str]) -> Outcome {
    Outcome::of(&mut report_command(folder, arguments))
}

/// The first of these programs that succeeds with these arguments. If none does, the test is to be
/// skipped, unless `CQTRACE_REQUIRE_TOOLS=1` makes that a failure.
pub fn find_tool<'a>(programs: &[&'a str], arguments: &[&str]) -> Option<&'a str> {
    let works = |program: &&str| {
        Command::new(program)
            .args(arguments)
            .output()
            .is_ok_and(|ran| ran.status.success())
    };
    let found = programs.iter().copied().find(works);
    if found.is_none() {
        let message = format!(
            "this test needs `{} {}` to work",
            programs[0],
            arguments.join(" ")
        );
        assert!(
            std::env::var("CQTRACE_REQUIRE_TOOLS").as_deref() != Ok("1"),
            "{message}"
        );
        // Not `eprintln!`, which the test harness would hide.
        let _ = std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("skipped: {message}\n").as_bytes(),
        );
    }
    found
}

/// The Python that `CQTRACE_PYTHON` names, or else `python3`, if it has these modules.
pub fn python_with(module: &str) -> Option<Command> {
    let python = std::env::var("CQTRACE_PYTHON").unwrap_or_else(|_| "python3".to_owned());
    find_tool(&[&python], &["-c", &format!("import {module}")]).map(Command::new)
}
