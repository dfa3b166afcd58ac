//! A minimal RDMA program for the tests. Objects are freed only when a test asks.

// Every unsafe block calls C with objects that this module created and has not destroyed.
#![allow(clippy::undocumented_unsafe_blocks)]

pub mod by_hand;
mod cq;
mod endpoint;
mod id;

use std::mem::offset_of;
use std::sync::LazyLock;

pub use self::cq::Cq;
pub use self::endpoint::{Endpoint, pair, pair_with_message};
pub use self::id::Id;
use crate::sys::*;

/// Loading fails unless every function that cqtrace calls is exported.
pub static API: LazyLock<Functions> = LazyLock::new(|| unsafe {
    Functions::from_library(libloading::os::unix::Library::this()).unwrap()
});

/// Calls C on a test's own objects.
macro_rules! c {
    ($function:ident($($argument:expr),*)) => { crate::support::c!(crate::support::API.$function($($argument),*)) };
    ($anything:expr) => {{
        #[allow(clippy::undocumented_unsafe_blocks, clippy::macro_metavars_in_unsafe)]
        unsafe { $anything }
    }};
}
pub(crate) use c;

/// Calls an exported function that cqtrace's bindings may lack. The arguments' types are taken as its signature.
macro_rules! exported {
    ($function:ident($($argument:expr),*) -> $returned:ty) => {
        crate::support::c!({
            let library = libloading::os::unix::Library::this();
            let name = stringify!($function).as_bytes();
            let function = library.get::<unsafe extern "C" fn($(crate::support::inferred!($argument)),*) -> $returned>(name);
            function.unwrap()($($argument),*)
        })
    };
}
macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}
pub(crate) use {exported, inferred};

pub const PORT: u16 = 7000;
pub const BUFFER_BYTES: usize = 1 << 16;
pub const TIMESTAMP: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
pub const WALLCLOCK: u32 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

pub fn read_clock(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn now() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC_RAW)
}

pub fn is_readable(fd: i32, wait_ms: i32) -> bool {
    unsafe {
        libc::poll(
            &mut libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            },
            1,
            wait_ms,
        ) == 1
    }
}

pub fn extended(context: *mut ibv_context) -> &'static verbs_context {
    unsafe { &*context.byte_sub(offset_of!(verbs_context, context)).cast() }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum RecvQueue {
    #[default]
    PerQp,
    Srq,
    TagMatchingSrq,
}

#[derive(Clone, Copy)]
pub struct Config {
    pub address: &'static str,
    pub datagrams: bool,
    pub depth: u32,
    pub cqe: u32,
    /// If set, the CQs are extended and have these fields.
    pub wc_flags: Option<u32>,
    pub channel: bool,
    pub rnr_retry: u8,
    pub recv_queue: RecvQueue,
    pub max_recv_sge: u32,
}

pub const RC: Config = Config {
    address: "127.0.0.1",
    datagrams: false,
    depth: 32,
    cqe: 64,
    wc_flags: None,
    channel: false,
    rnr_retry: 7,
    recv_queue: RecvQueue::PerQp,
    max_recv_sge: 2,
};
pub const UD: Config = Config {
    datagrams: true,
    ..RC
};
pub const TIMESTAMPED: Config = Config {
    wc_flags: Some(TIMESTAMP),
    ..RC
};
