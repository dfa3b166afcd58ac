//! An RDMA NIC in user space. Preloaded, it stands in for libibverbs and librdmacm.
//!
//! Each process is one host with one NIC. The sender does a NIC's work for both ends: inside the post call it takes
//! one of the peer's receives, copies the bytes, and leaves both completions marked with the time they fall due.
//!
//! - [`verbs`] and [`cm`] are the two libraries' C interfaces.
//! - [`wire`] carries out work requests.
//! - [`fabric`] finds other processes and listens to them, on one sleeping thread.
//! - [`shared`] is the memory that other processes see. It holds no locks.
//!
//! The entry points take references and [`handle::Handle`]s where C has pointers, so a program that passes a dangling
//! pointer fares as it would with the real libraries.

mod c_struct;
mod clock;
mod cm;
mod errno;
mod events;
mod fabric;
mod fault;
mod handle;
mod nic;
mod profile;
mod report;
mod settings;
mod shared;
mod sys;
mod verbs;
mod wire;
