//! The product, run as its users run it.
//!
//! | Module | Runs on |
//! |---|---|
//! | `everywhere` | the bed that `CQTRACE_BED` names: `emulator` by default, or `rxe` or `siw` inside the lab |
//! | `emulated` | the emulator |
//! | `lab` | one lab host; ignored elsewhere |
//! | `two_hosts` | the second of two lab hosts; ignored elsewhere |
//!
//! `planting` is what `emulated::planted` and `two_hosts::planted` share. `scripts/test` runs them all.

mod bindings;
mod emulated;
mod everywhere;
mod lab;
mod planting;
mod support;
mod two_hosts;
