//! What the control connection needs from whatever carries it.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::engine::Fault;
use crate::error::{Error, Result};

/// Why a transport can carry nothing more.
pub enum TransportFailure {
    Disconnected,
    DeviceRemoved,
    Other(Fault),
}

impl From<Error> for TransportFailure {
    fn from(error: Error) -> Self {
        Self::Other(error.into())
    }
}

/// Which frames a poll must look for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PollScope {
    All,
    /// Only probes and echoes. They are polled for in a loop, whose length widens the clocks' bound.
    Probes,
}

/// Carries frames reliably and in order. Only [`ControlTransport::wait`] may block.
pub trait ControlTransport {
    fn can_send(&self) -> bool;

    /// Call it only when [`ControlTransport::can_send`].
    fn send(&mut self, kind: u8, body: &[u8]) -> Result<()>;

    /// Sends even when [`ControlTransport::can_send`] is false, for an echo or a failure, which cannot wait.
    fn send_urgently(&mut self, kind: u8, body: &[u8]) -> Result<()>;

    /// Passes each frame that has arrived to `receive`.
    fn poll_frames(
        &mut self,
        scope: PollScope,
        receive: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), TransportFailure>;

    /// Checks that the connection is still up.
    fn poll_connection(&mut self) -> Result<(), TransportFailure>;

    /// The loss of the device, on a transport that outlives it.
    fn device_fault(&self) -> Option<Fault> {
        None
    }

    /// Why no probe can be answered any more, on a transport that still carries the other frames.
    fn probe_fault(&self) -> Option<Fault> {
        None
    }

    /// Sleeps until there may be something to poll, one of `others` is readable, or `timeout` has passed.
    fn wait(&mut self, others: [Option<BorrowedFd>; 2], timeout: Duration) -> Result<()>;
}
