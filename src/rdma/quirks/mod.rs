//! Workarounds for Soft-iWARP. Each checks for that device, and does nothing on any other.

mod abandon;
mod alarm;
mod mmap_offsets;

pub use self::abandon::abandon_requests;
pub(super) use self::alarm::interrupt_after;
pub(super) use self::mmap_offsets::SiwMmapWorkaround;
