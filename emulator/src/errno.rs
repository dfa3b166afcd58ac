//! Errors, and the three ways in which the C interfaces report them.

use std::ffi::c_int;
use std::io;

/// The error is a positive `errno` value.
pub type Result<T = ()> = std::result::Result<T, c_int>;

pub fn require(condition: bool, otherwise: c_int) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub fn from_io(error: io::Error) -> c_int {
    error.raw_os_error().unwrap_or(libc::EIO)
}

pub fn last() -> c_int {
    from_io(io::Error::last_os_error())
}

/// Turns a system call's negative return value into `errno`.
pub fn checked<T: Default + PartialOrd>(returned: T) -> Result<T> {
    if returned < T::default() {
        Err(last())
    } else {
        Ok(returned)
    }
}

fn set(errno: c_int) {
    // SAFETY: the location is this thread's own `errno`.
    unsafe { *libc::__errno_location() = errno };
}

/// Reports an error as calls that create something do: a null pointer, with `errno` set.
pub fn or_null<T>(result: Result<T>) -> Option<T> {
    if let Err(errno) = result {
        set(errno);
    }
    result.ok()
}

/// Reports an error as most verbs do: as the return value, and in `errno` too.
pub fn or_code(result: Result) -> c_int {
    match result {
        Ok(()) => 0,
        Err(errno) => {
            set(errno);
            errno
        }
    }
}

/// Reports an error as rdma_cm does: -1, with `errno` set.
pub fn or_minus_one(result: Result) -> c_int {
    match result {
        Ok(()) => 0,
        Err(errno) => {
            set(errno);
            -1
        }
    }
}
