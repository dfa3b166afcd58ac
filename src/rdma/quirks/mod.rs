//! Workarounds for ibacm and for Soft-iWARP. Those for Soft-iWARP check for that device, and do nothing on any other.

mod abandon;
mod alarm;
mod first_send;
mod ibacm;
mod mmap_offsets;

pub use self::abandon::abandon_requests;
pub(super) use self::alarm::limit_blocking_connect;
pub use self::first_send::pause_before_first_send;
pub(super) use self::ibacm::limit_wait_for_ibacm;
pub(super) use self::mmap_offsets::SiwMmapWorkaround;
