//! Carries out work requests: [`queue`] keeps them in order, [`transmit`] does one, over a [`route`], and [`deliver`]
//! puts a message into one of the peer's receives. [`express`] is the `null` profile's short cut past all of those.

pub mod deliver;
pub mod express;
pub mod queue;
pub mod route;
pub mod send_wr;
pub mod transmit;

use crate::sys::ibv_wc_status;

/// Why a request has not succeeded.
#[derive(Clone, Copy, PartialEq)]
pub enum TransmitError {
    /// The emulator is not ready, which no program should notice.
    Busy,
    Rnr,
    NoAck,
    /// A status and a vendor code.
    Failed(ibv_wc_status, u32),
}

pub type TransmitResult<T = ()> = Result<T, TransmitError>;

pub fn failed<T>(status: ibv_wc_status) -> TransmitResult<T> {
    Err(TransmitError::Failed(status, 0))
}
