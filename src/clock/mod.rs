//! The host's, the NIC's and the other host's clocks, and the fit between them.
//! `docs/code-structure.md` has a table of them.

mod fit;
mod host;
mod nic;
mod readings;
mod ticks;
mod time;

pub use self::fit::{
    Bracket, ClockLimit, Edge, Estimate, Fit, Located, TightestLimits, TimeWindows,
};
pub use self::host::{Anchor, HostClock, HostScale, unix_now_ns};
pub use self::nic::{CountAtPoll, ElapsedCounter, NicCounter, NicFit, NicTicks, StampSpan};
pub use self::readings::{Reading, Readings};
pub use self::ticks::{PeerTicks, TickSpan, Ticks};
pub use self::time::{
    Clock, HostNs, Monotonic, Nanos, NicNominal, NicNs, Realtime, RunNs, RunTimeline, UnixNs,
};
