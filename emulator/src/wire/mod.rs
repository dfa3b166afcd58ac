//! Executes send WRs: [`queue`] keeps them in order, [`transmit`] sends one over a [`route`], and [`deliver`] puts a
//! message into one of the peer's receive WRs.

pub mod deliver;
pub mod grh;
pub mod queue;
pub mod route;
pub mod send_wr;
pub mod transmit;

use crate::sys::ibv_wc_status;

/// Why an attempt to transmit a WR did not succeed.
#[derive(Clone, Copy, PartialEq)]
pub enum TransmitError {
    /// The emulator itself is not ready. The WR is retried without limit, and the program sees no error.
    Busy,
    /// A plain write is on the wire, and its data may not appear before this time.
    InFlight(u64),
    /// The peer has no receive WR posted (receiver not ready).
    Rnr,
    /// The peer does not respond, so the WR is subject to the ACK timeout.
    NoAck,
    /// The WR completes with this status and vendor error.
    Failed(ibv_wc_status, u32),
}

pub type TransmitResult<T = ()> = Result<T, TransmitError>;

pub fn failed<T>(status: ibv_wc_status) -> TransmitResult<T> {
    Err(TransmitError::Failed(status, 0))
}
