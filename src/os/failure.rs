//! Errors for system calls that have nothing to do with the RDMA device.

use std::fmt::Display;
use std::io;

use super::{OPEN_FILES_REMEDY, open_file_limit};
use crate::error::Error;

/// "cannot `action`", with the limit that usually lies behind this error number.
#[cold]
pub fn os_failure(action: impl Display, error: &io::Error) -> Error {
    let plain = Error::failed(format!("cannot {action}: {error}"));
    match error.raw_os_error() {
        Some(libc::EMFILE) => Error::failed(format!(
            "cannot {action}: the open-file limit is {} (RLIMIT_NOFILE)",
            open_file_limit()
        ))
        .help(OPEN_FILES_REMEDY),
        Some(libc::ENOMEM) => plain.help("free some memory, or raise `ulimit -v`"),
        _ => plain.help("check this process's limits with `ulimit -a`; dmesg may say more"),
    }
}
