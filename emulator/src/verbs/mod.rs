//! libibverbs.

pub mod address;
pub mod async_events;
pub mod channel;
pub mod cq;
pub mod device;
pub mod domain;
pub mod extended;
mod mr;
mod pages;
pub mod poll;
mod port;
pub mod post;
pub mod qp;
mod qp_ex;
pub mod qp_state;
pub mod scatter_to_cqe;
pub mod srq;
pub mod tag_list;
mod transitions;
mod unsupported;
