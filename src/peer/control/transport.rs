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

/// Carries frames reliably and in order. Only [`ControlTransport::wait`] may block.
pub trait ControlTransport {
    fn can_send(&self) -> bool;

    /// Call it only when [`ControlTransport::can_send`].
    fn send(&mut self, kind: u8, body: &[u8]) -> Result<()>;

    /// Sends even when [`ControlTransport::can_send`] is false, for an echo or a failure, which cannot wait.
    fn send_urgently(&mut self, kind: u8, body: &[u8]) -> Result<()>;

    /// Passes each frame that has arrived to `receive`. Clock probes call it in a loop, so it must be fast.
    fn poll_frames(
        &mut self,
        receive: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<(), TransportFailure>;

    /// Checks that the connection is still up.
    fn poll_connection(&mut self) -> Result<(), TransportFailure>;

    /// Sleeps until there may be something to poll, one of `others` is readable, or `timeout` has passed.
    fn wait(&mut self, others: [Option<BorrowedFd>; 2], timeout: Duration) -> Result<()>;
}
