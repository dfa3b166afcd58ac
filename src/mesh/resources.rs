//! Whether a rank has the cores and the open files for its part of the schedule.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::os::OPEN_FILES_REMEDY;
use crate::plan::{Plan, Side, Wait};
use crate::trace::{Warning, WarningCode};
use crate::units::format_plural;

/// A server's descriptors for each connected client: an rdma_cm channel, a notifier, and the control connection's
/// completion channel.
const FILES_PER_CLIENT: u64 = 3;
/// An incast's senders start within half a second of each other, so runs this long are all under way at once.
const OVERLAPPING_RUN: Duration = Duration::from_secs(1);

/// Whether a server's polling threads sleep, as they also do when they are only the target of reads or writes.
fn server_sleeps(plan: &Plan) -> bool {
    plan.wait == Wait::Event || !(plan.sends(Side::Server) || plan.consumes_receives())
}

/// The main and heartbeat threads use the shared folder throughout a run, and preempt a polling thread unless they have a
/// core too. `senders` is given for an incast's target.
pub fn few_cores_warning(plan: &Plan, senders: Option<usize>, cores: usize) -> Option<Warning> {
    let sleeps = match senders {
        Some(_) => server_sleeps(plan),
        None => plan.wait == Wait::Event,
    };
    let needed = senders.unwrap_or(1) * plan.threads as usize + 1;
    (!sleeps && cores < needed).then(|| {
        Warning::new(
            WarningCode::FewCores,
            format!(
                "it may use {} and needs {needed}, so its own threads preempt its polling",
                format_plural(cores as u64, "core")
            ),
            format!(
                "give it more with `srun -c {needed}` or `mpirun --bind-to none`, or use --wait event"
            ),
        )
    })
}

/// Refuses an incast whose target cannot hold all its senders, since the later ones would look like bad hosts. It counts
/// only the descriptors that are certain to be open at once, so that it never refuses an incast that would work.
pub fn check_open_files(plan: &Plan, senders: usize, limit: u64) -> Result<()> {
    let mut each = FILES_PER_CLIENT;
    if server_sleeps(plan) {
        // Each polling thread has a completion channel.
        each += u64::from(plan.threads);
    }
    if plan.duration() >= Some(OVERLAPPING_RUN) {
        // A run's polling threads share a notifier.
        each += 1;
    }
    let needed = senders as u64 * each;
    if needed < limit {
        return Ok(());
    }
    Err(Error::failed(format!(
        "an incast of {senders} senders needs more than {needed} open files at its target, \
         and the open-file limit is {limit} (RLIMIT_NOFILE)"
    ))
    .help(OPEN_FILES_REMEDY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_polling_thread_needs_a_core_and_the_other_threads_one_more() {
        let warns = |wait, threads, senders, cores| {
            let plan = Plan {
                wait,
                threads,
                ..Plan::default()
            };
            few_cores_warning(&plan, senders, cores).is_some()
        };
        assert!(warns(Wait::Poll, 1, None, 1) && !warns(Wait::Poll, 1, None, 2));
        assert!(warns(Wait::Poll, 2, Some(3), 6) && !warns(Wait::Poll, 2, Some(3), 7));
        assert!(!warns(Wait::Event, 2, Some(3), 1));
    }
}
