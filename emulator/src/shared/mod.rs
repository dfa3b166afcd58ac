//! Memory that other processes see.
//!
//! Nothing here is a lock: every structure has one writer or changes by a single atomic step, so a process that is
//! stopped or killed at any instant holds nobody up.

pub mod bytes;
pub mod cq;
pub mod cq_ring;
pub mod cqe;
pub mod directory;
pub mod queue;
pub mod segment;
pub mod tags;
