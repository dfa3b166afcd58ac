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

/// Checks the result of a system call.
pub fn checked<T: Default + PartialOrd>(returned: T) -> Result<T> {
    if returned < T::default() {
        Err(last())
    } else {
        Ok(returned)
    }
}

/// For calls that create something: a null pointer, with `errno` set.
pub fn or_null<T>(result: Result<T>) -> Option<T> {
    // SAFETY: the location is this thread's own `errno`.
    result
        .map_err(|error| unsafe { *libc::__errno_location() = error })
        .ok()
}

/// For most verbs: the error is the return value.
pub fn or_code(result: Result) -> c_int {
    or_null(result);
    result.err().unwrap_or(0)
}

/// For rdma_cm: -1, with `errno` set.
pub fn or_minus_one(result: Result) -> c_int {
    or_null(result).map_or(-1, |()| 0)
}
