//! Pipes and devices. They are written without blocking, so that a stalled reader cannot hold up
//! Ctrl-C.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use crate::os::{STOP_TIMEOUT, check_signals};

/// How long a named pipe may go without a reader.
const READER_TIMEOUT: Duration = Duration::from_secs(10);

fn try_open(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .append(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

pub(super) fn open(path: &Path) -> io::Result<File> {
    let deadline = Instant::now() + READER_TIMEOUT;
    loop {
        match try_open(path) {
            Err(cause)
                if cause.raw_os_error() == Some(libc::ENXIO)
                    && fs::metadata(path)?.file_type().is_fifo() =>
            {
                check_signals().map_err(|stop| io::Error::new(ErrorKind::Interrupted, stop))?;
                if Instant::now() > deadline {
                    return Err(io::Error::new(
                        ErrorKind::TimedOut,
                        "nothing reads from that pipe",
                    ));
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            opened => return opened,
        }
    }
}

/// Standard output. A pipe is reopened if possible, since setting `O_NONBLOCK` on the inherited
/// descriptor would affect the other processes that share it.
pub(super) fn stdout() -> io::Result<File> {
    let inherited = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let reopened = inherited
        .metadata()?
        .file_type()
        .is_fifo()
        .then(|| try_open(Path::new("/proc/self/fd/1")).ok());
    Ok(reopened.flatten().unwrap_or(inherited))
}

/// Waits for a slow reader, such as a pager, without limit, unless a signal asks the process to
/// stop.
pub(super) fn write_all(file: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    let mut last_write = Instant::now();
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => {
                bytes = &bytes[written..];
                last_write = Instant::now();
            }
            Err(cause)
                if !matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                return Err(cause);
            }
            Err(_) if check_signals().is_err() && last_write.elapsed() > STOP_TIMEOUT => {
                return Err(io::Error::new(
                    ErrorKind::WouldBlock,
                    "its reader has stalled",
                ));
            }
            // If `poll` fails, the next write reports the cause.
            Err(_) => drop(poll(
                &mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)],
                100u8,
            )),
        }
    }
    Ok(())
}
