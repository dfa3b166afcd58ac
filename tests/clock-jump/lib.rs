//! When preloaded, each SIGUSR1 moves the process's CLOCK_MONOTONIC_RAW 20 ms forward.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

const JUMP_NS: i64 = 20_000_000;
const SECOND: i64 = 1_000_000_000;

type ClockGettime = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> c_int;

static OFFSET_NS: AtomicI64 = AtomicI64::new(0);

extern "C" fn jump(_signal: c_int) {
    OFFSET_NS.fetch_add(JUMP_NS, Relaxed);
}

// SAFETY: the handler only adds to an atomic, and libc's function has this signature.
static REAL: LazyLock<ClockGettime> = LazyLock::new(|| unsafe {
    libc::signal(libc::SIGUSR1, jump as *const () as libc::sighandler_t);
    std::mem::transmute::<*mut c_void, ClockGettime>(libc::dlsym(
        libc::RTLD_NEXT,
        c"clock_gettime".as_ptr(),
    ))
});

#[unsafe(no_mangle)]
extern "C" fn clock_gettime(clock: libc::clockid_t, time: &mut libc::timespec) -> c_int {
    // SAFETY: `time` is valid for writing.
    let status = unsafe { REAL(clock, time) };
    if status == 0 && clock == libc::CLOCK_MONOTONIC_RAW {
        let nanos = time.tv_nsec + OFFSET_NS.load(Relaxed);
        time.tv_sec += nanos / SECOND;
        time.tv_nsec = nanos % SECOND;
    }
    status
}
