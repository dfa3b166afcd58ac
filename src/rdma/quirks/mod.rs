//! Workarounds for Soft-iWARP. Each checks for that device, and does nothing on any other.

mod abandon;
mod alarm;
mod first_send;
mod mmap_offsets;

pub use self::abandon::abandon_requests;
pub(super) use self::alarm::limit_blocking_connect;
pub use self::first_send::pause_before_first_send;
pub(super) use self::mmap_offsets::SiwMmapWorkaround;
