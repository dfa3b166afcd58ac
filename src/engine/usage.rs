//! Measures a polling thread's resource usage.

use std::time::Instant;

use nix::sys::resource::{Usage, UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::trace::PollingCost;

/// The calling thread's CPU time, preemptions and page faults since it started polling.
pub struct ThreadUsage {
    started: Instant,
    before: Usage,
}

fn usage_so_far() -> Usage {
    getrusage(UsageWho::RUSAGE_THREAD).expect("a thread can ask for its own usage")
}

impl ThreadUsage {
    pub fn start() -> Self {
        Self {
            started: Instant::now(),
            before: usage_so_far(),
        }
    }

    /// Must be called on the thread that called `start`. The figures that only the loop knows are
    /// left at zero.
    pub fn finish(self) -> PollingCost {
        let after = usage_so_far();
        let elapsed = self.started.elapsed();
        let rise = |count: fn(&Usage) -> i64| (count(&after) - count(&self.before)) as u64;
        let cpu_us = rise(|usage| (usage.user_time() + usage.system_time()).num_microseconds());
        PollingCost {
            cpus: nix::sched::sched_getcpu().into_iter().collect(),
            cpu_percent: (cpu_us as f64 / 1e4 / elapsed.as_secs_f64()).min(100.0),
            preemptions: rise(Usage::involuntary_context_switches),
            page_faults: rise(|usage| usage.minor_page_faults() + usage.major_page_faults()),
            ..PollingCost::default()
        }
    }
}
