//! The host's, the NIC's and the other host's clocks, and the fit between them.

mod fit;
mod host;
mod nic;
mod readings;

pub use self::fit::{Bracket, Fit, Located};
pub use self::host::{Anchor, HostClock, HostScale, Ticks, unix_now_ns};
pub use self::nic::{ElapsedCounter, NicCounter, NicFit, NicTicks};
pub use self::readings::{Reading, Readings};
