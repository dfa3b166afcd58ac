//! Calls a GPU's driver on another thread. A call can take many seconds, or never return from a GPU that has failed, and
//! meanwhile the caller must send heartbeats and notice Ctrl-C.

use std::ops::Deref;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::os::spawn;
use crate::units::format_duration;

/// Without persistence mode, CUDA takes several seconds to initialise each of a host's GPUs.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// After this long, freeing goes on without the caller.
const DROP_TIMEOUT: Duration = Duration::from_secs(3);
/// A heartbeat can be due every 20 ms.
const TICK_INTERVAL: Duration = Duration::from_millis(10);

/// Runs `work`, and calls `tick` until it returns. After a timeout or an error from `tick`, the thread drops its result.
pub fn call_driver<T: Send + 'static>(
    tick: &mut impl FnMut() -> Result<()>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    call_within(CALL_TIMEOUT, tick, work)
}

fn call_within<T: Send + 'static>(
    timeout: Duration,
    tick: &mut impl FnMut() -> Result<()>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    spawn("gpu", move || drop(sender.send(work())))?;
    let started = Instant::now();
    loop {
        match outcome.recv_timeout(TICK_INTERVAL) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::panicked("the gpu thread")),
            Err(RecvTimeoutError::Timeout) if started.elapsed() < timeout => tick()?,
            Err(RecvTimeoutError::Timeout) => {
                return Err(Error::failed(format!(
                    "the GPU's driver has not answered for {}",
                    format_duration(timeout)
                ))
                .help("see dmesg, and whether nvidia-smi or rocm-smi answers"));
            }
        }
    }
}

/// A value whose drop calls the driver, and so is waited for only until a deadline.
pub struct TimedDrop<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> TimedDrop<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send + 'static> Deref for TimedDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send + 'static> Drop for TimedDrop<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        // If no thread can be started, the closure is dropped here, and the value with it.
        let _ = call_within(DROP_TIMEOUT, &mut || Ok(()), move || {
            drop(value);
            Ok(())
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_never_returns_is_an_error() {
        let (_kept_open, never) = mpsc::channel::<()>();
        let stuck = move || Ok(never.recv());
        let error = call_within(Duration::from_millis(30), &mut || Ok(()), stuck).unwrap_err();
        assert!(error.message().contains("has not answered"), "{error}");
    }
}
