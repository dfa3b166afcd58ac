//! What differs when `scripts/memcheck` puts every cqtrace under valgrind.

use std::time::Duration;

use super::CQTRACE;

/// Names a program that runs cqtrace under valgrind.
const WRAPPER: &str = "CQTRACE_UNDER_VALGRIND";

pub fn is_under_valgrind() -> bool {
    std::env::var_os(WRAPPER).is_some()
}

pub(super) fn program() -> String {
    std::env::var(WRAPPER).unwrap_or_else(|_| CQTRACE.to_owned())
}

/// Lengthens a timeout or pause under valgrind, which stops all threads to translate each new piece of code.
pub fn stretched(time: Duration) -> Duration {
    if is_under_valgrind() { 5 * time } else { time }
}

/// As [`stretched`], in the form that a flag takes.
pub fn seconds(seconds: u64) -> String {
    format!("{}s", stretched(Duration::from_secs(seconds)).as_secs())
}
