//! Soft-iWARP makes its TCP connection inside `rdma_connect`, which blocks for minutes if nothing answers.

use std::time::Duration;

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use crate::error::Result;
use crate::os::os_failure;
use crate::rdma::Device;

/// Until the result is dropped, `rdma_connect` on this thread fails with EINTR after `timeout`.
pub fn limit_blocking_connect(device: &Device, timeout: Duration) -> Result<Option<Timer>> {
    if !device.is_siw() {
        return Ok(None);
    }
    let timer =
        interrupt_after(timeout).map_err(|errno| os_failure("set a timer", &errno.into()))?;
    Ok(Some(timer))
}

extern "C" fn wake(_: libc::c_int) {}

/// A timer that sends SIGALRM to this thread.
pub(super) fn interrupt_after(timeout: Duration) -> nix::Result<Timer> {
    let action = SigAction::new(SigHandler::Handler(wake), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, and nothing else in the program uses this signal.
    unsafe { sigaction(Signal::SIGALRM, &action) }?;
    let notify = SigevNotify::SigevThreadId {
        signal: Signal::SIGALRM,
        thread_id: nix::unistd::gettid().as_raw(),
        si_value: 0,
    };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))?;
    timer.set(
        Expiration::Interval(timeout.into()),
        TimerSetTimeFlags::empty(),
    )?;
    Ok(timer)
}
