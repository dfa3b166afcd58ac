//! What cqtrace asks of Linux, apart from RDMA.

mod cgroup;
mod signal;

pub use self::cgroup::MemoryCgroup;
pub use self::signal::is_signal_ignored;
