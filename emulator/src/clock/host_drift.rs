//! Makes the program's CLOCK_MONOTONIC_RAW drift, as another host's would. True time does not.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use super::SECOND;
use crate::report;

type ClockGettime = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> c_int;

// SAFETY: libc has this function, with this signature.
pub static REAL_CLOCK_GETTIME: LazyLock<ClockGettime> = LazyLock::new(|| unsafe {
    let function = libc::dlsym(libc::RTLD_NEXT, c"clock_gettime".as_ptr());
    std::mem::transmute::<*mut c_void, ClockGettime>(function)
});

/// This is not among the other settings, since a program reads its clock before its first verbs call.
static DRIFT_PPM: LazyLock<i64> = LazyLock::new(|| {
    const NAME: &str = "EMULATED_NIC_HOST_DRIFT_PPM";
    let Some(text) = std::env::var(NAME).ok().filter(|text| !text.is_empty()) else {
        return 0;
    };
    let ppm = text
        .parse()
        .ok()
        .filter(|ppm: &i64| ppm.unsigned_abs() < 1_000_000);
    ppm.unwrap_or_else(|| {
        report::abort(&format!(
            "cannot use {NAME}={text}: it is a whole number within a million of 0"
        ))
    })
});

/// # Safety
/// `time` is writable.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    // SAFETY: the caller vouches for `time`.
    let status = unsafe { REAL_CLOCK_GETTIME(clock, time) };
    if status == 0 && clock == libc::CLOCK_MONOTONIC_RAW && *DRIFT_PPM != 0 {
        // SAFETY: the call has just filled it in.
        let time = unsafe { &mut *time };
        let second = i128::from(SECOND);
        let nanos = i128::from(time.tv_sec) * second + i128::from(time.tv_nsec);
        let drifted = nanos * i128::from(1_000_000 + *DRIFT_PPM) / 1_000_000;
        time.tv_sec = (drifted / second) as i64;
        time.tv_nsec = (drifted % second) as i64;
    }
    status
}
