//! A deadline for a system call that has none of its own.

use std::time::Duration;

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

extern "C" fn wake(_: libc::c_int) {}

/// Until the result is dropped, a system call of this thread that is blocked after `timeout` fails with EINTR.
pub fn interrupt_after(timeout: Duration) -> nix::Result<Timer> {
    let action = SigAction::new(SigHandler::Handler(wake), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, and nothing else in the program uses this signal.
    unsafe { sigaction(Signal::SIGALRM, &action) }?;
    let notify = SigevNotify::SigevThreadId {
        signal: Signal::SIGALRM,
        thread_id: nix::unistd::gettid().as_raw(),
        si_value: 0,
    };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))?;
    timer
        .set(
            Expiration::Interval(timeout.into()),
            TimerSetTimeFlags::empty(),
        )
        .map(|()| timer)
}
