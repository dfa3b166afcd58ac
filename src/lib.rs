//! cqtrace's internals, a library only so that tests and fuzzers can reach them. The public
//! interface is the command line, the files and the wire protocol.
//!
//! `docs/code-structure.md` says what each module does and which it may use.

pub mod cli;
pub mod clock;
pub mod compat;
pub mod engine;
pub mod error;
pub mod interrupt;
pub mod mesh;
pub mod os;
pub mod output;
pub mod peer;
pub mod plan;
pub mod rdma;
pub mod stats;
pub mod sweep;
pub mod sys;
pub mod trace;
pub mod units;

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
