//! Errors for system calls that have nothing to do with the RDMA device.

use std::fmt::Display;
use std::io;

use nix::sys::resource::{Resource, getrlimit};

use crate::error::Error;

/// "cannot `action`", with the limit that usually lies behind this error number.
#[cold]
pub fn os_failure(action: impl Display, error: &io::Error) -> Error {
    let plain = Error::failed(format!("cannot {action}: {error}"));
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
            Error::failed(format!(
                "cannot {action}: a run needs about 32 open files, and the open-file limit is {limit}"
            ))
            .help("raise it with `ulimit -n 4096`")
        }
        Some(libc::ENOMEM) => plain.help("free some memory, or raise `ulimit -v`"),
        _ => plain.help("check this process's limits with `ulimit -a`; dmesg may say more"),
    }
}
