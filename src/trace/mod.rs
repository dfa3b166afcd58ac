//! Records, the spool, and joining both ends into rows.

mod columns;
mod facts;
mod join;
mod journal;
pub mod read;
mod recording;
mod replay;
#[cfg(test)]
mod round_trip;
mod row;
mod rows;
mod spool;
mod stamps;
mod store;
mod timeline;
mod untrusted;
mod warning;

pub use self::columns::{Column, ExtraColumns};
pub use self::facts::{
    ClockMethod, End, Facts, NicClockFacts, PeerClock, Polling, RunStatus, Setup, StreamTotals,
    Versions,
};
pub use self::join::Trace;
pub use self::journal::{Journal, Layout, Poll, Sampler, mix};
pub use self::recording::{Manifest, Recording, StreamEntry, Tally};
pub use self::row::{Batch, Row, Rows, Sequel, Status, WcValues};
pub use self::spool::{Quota, SpoolDir, SpoolFile};
pub use self::store::{MOST_IN_MEMORY, PoolShape, Store, Stored, Writer};
pub use self::timeline::PeerLink;
pub use self::untrusted::join_untrusted;
pub use self::warning::{Concern, Warning};
