//! Linux facilities other than RDMA.

mod cgroup;
mod ethtool;
mod failure;
mod host;
mod interrupt;
mod notifier;
mod periodic;
mod rlimit;
mod shared_words;
mod signal;
mod thread;
mod thread_clock;

pub use self::cgroup::MemoryCgroup;
pub use self::ethtool::InterfaceStatistics;
pub use self::failure::os_failure;
pub use self::host::{allowed_cores, boot_id, host_name};
pub use self::interrupt::{Interrupt, STOP_TIMEOUT, check_signals};
pub use self::notifier::{Notifier, wait_for, wait_for_input};
pub use self::periodic::{Periodic, PeriodicTask, Subscription, lock};
pub use self::rlimit::{
    LOCKED_MEMORY_REMEDY, OPEN_FILES_REMEDY, locked_memory_limit, open_file_limit,
    raise_soft_limits,
};
pub use self::shared_words::SharedWords;
pub use self::thread::{spawn, spawn_scoped};
pub use self::thread_clock::ThreadClock;
