//! Memory that other processes see.
//!
//! There are no locks here: every structure has one writer or changes in a single atomic step. So a process that is
//! stopped or killed at any instant blocks no other.

pub mod connection;
pub mod cq;
pub mod cq_ring;
pub mod cqe;
pub mod directory;
pub mod queue;
pub mod segment;
pub mod tags;
