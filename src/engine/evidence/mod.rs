//! Collects the evidence from which incidents are explained.
//!
//! A polling loop only stores the two ends of a long gap or wait, from readings that it takes
//! anyway. Two background threads read the scheduler's accounts and the device's counters.

mod counter_watch;
mod period_log;
mod shared_logs;
mod stalls;
mod thread_watch;

pub use self::counter_watch::CounterWatch;
pub use self::period_log::{BacklogLog, LogLimits, PeriodLog};
pub use self::shared_logs::SharedLogs;
pub use self::stalls::ThreadLogs;
pub use self::thread_watch::ThreadWatch;
