//! librdmacm asks the ibacm daemon for each InfiniBand or RoCE path before it asks the kernel, and waits for the answer
//! without a deadline.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, shutdown};

use super::alarm::interrupt_after;
use crate::rdma::address::to_std;

const SOCKET_NAME: &str = "ibacm.sock";
/// ibacm writes this if it listens on TCP instead.
const PORT_FILE: &str = "/run/ibacm.port";

/// Runs a call that may ask ibacm, and interrupts its wait after half of `timeout`. librdmacm then asks the kernel. The
/// other half is for the kernel's answer, and for the other end not to take this one for dead.
pub fn limit_wait_for_ibacm<T>(timeout: Duration, call: impl FnOnce() -> T) -> T {
    let limit = timeout / 2;
    let started = Instant::now();
    // Most hosts have no ibacm, so a process that can have no timer goes on without one.
    let _alarm = interrupt_after(limit);
    let result = call();
    // librdmacm would take a late answer for that to its next question, which may be about another host.
    if started.elapsed() >= limit
        && let Some(socket) = socket_to_ibacm()
    {
        let _ = shutdown(socket, Shutdown::Both);
    }
    result
}

/// librdmacm connects it once, and never closes it.
fn socket_to_ibacm() -> Option<RawFd> {
    let port = fs::read_to_string(PORT_FILE).ok();
    let port: Option<u16> = port.and_then(|port| port.trim().parse().ok());
    let is_ibacm = |peer: SockaddrStorage| match peer.as_unix_addr() {
        Some(unix) => {
            unix.path().and_then(|path| path.file_name()) == Some(OsStr::new(SOCKET_NAME))
        }
        None => to_std(&peer).is_some_and(|to| to.ip().is_loopback() && Some(to.port()) == port),
    };
    fs::read_dir("/proc/self/fd")
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .find(|&descriptor| getpeername(descriptor).is_ok_and(is_ibacm))
}
