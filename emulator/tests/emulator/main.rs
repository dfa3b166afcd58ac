//! The emulator, tested through its C interface from processes that preload it.

mod aborts;
mod addresses;
mod by_hand;
mod connections;
mod device_memory;
mod faults;
mod processes;
mod scenario;
mod support;
mod time;
mod tools;
mod transports;
mod wr_builders;
mod writes;

#[allow(
    dead_code,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals
)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    use libc::{
        pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage,
        socklen_t, timespec,
    };

    include!("../../../src/sys/generated/types.rs");
    include!("../../../src/sys/generated/functions.rs");
}
