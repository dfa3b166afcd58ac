//! An RDMA NIC in user space. Preloaded, it stands in for libibverbs and librdmacm.
//!
//! Each process is one host with one NIC. The sender does the NIC's work for both sides: inside the post call it takes
//! one of the peer's receive WRs, copies the bytes, and writes both CQEs, each with the time at which it is due.
//!
//! - [`verbs`] and [`cm`] are the two libraries' C interfaces.
//! - [`wire`] carries out work requests.
//! - [`fabric`] finds other processes and listens to them, on one sleeping thread.
//! - [`shared`] is the memory that other processes see. It holds no locks.
//!
//! The entry points take references and [`handle::Handle`]s where C has pointers. Passing a dangling pointer is
//! undefined behaviour, as it is with the real libraries.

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
