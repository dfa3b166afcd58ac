//! Converts rdma-core's three error conventions into errors with a cause and a remedy.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;
use std::ptr::NonNull;

use crate::error::{Error, Result};
pub use crate::os::locked_memory_limit;
use crate::os::{LOCKED_MEMORY_REMEDY, os_failure};
use crate::units::format_size;

/// Whether too few descriptors are left to open a device. It takes two, and reading its files in sysfs takes a third.
pub(super) fn is_near_open_file_limit() -> bool {
    let spare: io::Result<Vec<_>> = (0..3).map(|_| std::fs::File::open("/dev/null")).collect();
    spare.is_err_and(|error| error.raw_os_error() == Some(libc::EMFILE))
}

pub(super) fn no_device() -> Error {
    // libibverbs lists no devices if it cannot open the files that name their providers.
    if is_near_open_file_limit() {
        return os_failure(
            "look for RDMA devices",
            &io::Error::from_raw_os_error(libc::EMFILE),
        );
    }
    Error::failed("there is no RDMA device").help(
        "load your NIC's driver and install ibverbs-providers, or add Soft-RoCE: \
         `sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev eth0`",
    )
}

/// The error for a device-removal event. `whose` is "the", or names the end that lost its device.
pub fn device_removed(whose: impl Display) -> Error {
    Error::failed(format!("{whose} RDMA device was removed"))
        .help("see dmesg for the reason, then restore the device")
}

/// "cannot `action`", with whatever limit or circumstance usually lies behind this error number.
#[cold]
pub fn rdma_failure(action: impl Display, error: &io::Error) -> Error {
    let plain = Error::failed(format!("cannot {action}: {error}"));
    match (error.raw_os_error(), locked_memory_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Error::failed(format!(
            "cannot {action}: the locked-memory limit is {} (RLIMIT_MEMLOCK)",
            format_size(limit)
        ))
        .help(format!(
            "{LOCKED_MEMORY_REMEDY}, or lower --depth or --size"
        )),
        (Some(libc::ENOMEM), None) => {
            plain.help("free some memory, or lower --connections, --depth or --size")
        }
        (Some(libc::EMFILE), _) => os_failure(action, error),
        (Some(libc::EACCES | libc::EPERM), _) => {
            plain.help("check this user's access to /dev/infiniband/*")
        }
        _ => plain.help(
            "`cqtrace devices` shows whether the device is still usable, and dmesg may say more",
        ),
    }
}

/// For calls that return null and set errno.
pub(super) fn created<T>(pointer: *mut T, action: impl Display) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| rdma_failure(action, &io::Error::last_os_error()))
}

/// For rdma_cm's calls, which return -1 and set errno.
pub(super) fn errno_result(status: c_int) -> io::Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// For verbs that return the error number. Some providers negate it, or return -1 and set errno.
#[inline]
pub(super) fn returned(status: c_int, action: &str) -> Result<()> {
    #[cold]
    fn failure(status: c_int, action: &str) -> Error {
        let error = if status == -1 {
            io::Error::last_os_error()
        } else {
            io::Error::from_raw_os_error(status.abs())
        };
        Error::failed(format!("cannot {action}: {error}")).help(
            "`cqtrace devices` shows whether the device is still usable, and dmesg may say more",
        )
    }
    if status == 0 {
        Ok(())
    } else {
        Err(failure(status, action))
    }
}

pub(super) fn lacks(feature: &str) -> Error {
    Error::unsupported(format!("the device has no {feature}"))
        .help("`cqtrace devices` shows what it can do")
}
