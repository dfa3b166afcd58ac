//! cqtrace's internals, a library only so that tests and fuzzers can reach them. The public
//! interface is the command line, the files and the wire protocol.
//!
//! `docs/code-structure.md` says what each module does and which it may use.

mod check;
mod choice;
mod cli;
mod clock;
mod compat;
mod connect;
mod engine;
mod error;
mod explain;
pub mod internals;
mod intervals;
mod mesh;
mod os;
mod output;
mod peer;
mod plan;
mod rdma;
mod report;
mod splitmix;
mod stats;
mod sweep;
mod sys;
mod trace;
mod units;
mod watch;

pub use self::cli::main;

/// Property tests try the same inputs every time, so that a failure can be repeated.
#[cfg(test)]
pub(crate) fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7472);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
