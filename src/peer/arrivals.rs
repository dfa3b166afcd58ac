//! The timeout of a UD run. A UD send completes whether or not it arrives, so the sender alone would never give up.

use std::time::{Duration, Instant};

use crate::engine::{Fault, LOSS_GRACE, Progress};
use crate::error::Error;
use crate::plan::Plan;
use crate::units::format_duration;

/// At a low `--rate`, this many datagrams in a row must be missing. A few are only loss, which the run is there to count.
const MIN_MISSING: f64 = 16.0;
/// A sender whose outstanding datagrams are all lost waits for the receiver's grace period before it sends more. With a
/// small `--rx-depth`, the timeout is lengthened so that this many in a row can still be lost.
const MIN_MISSING_WHEN_STARVED: u32 = 64;
/// Recovering from one loss can take the receiver's grace period, so a shorter `--timeout` does not apply.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ArrivalWatchdog {
    timeout: Duration,
    received: u64,
    waiting_since: Instant,
}

impl ArrivalWatchdog {
    pub fn new(plan: &Plan, now: Instant) -> Self {
        let paced_ms = plan.rate.map_or(0.0, |rate| 1000.0 * MIN_MISSING / rate);
        let timeout = plan
            .timeout()
            .max(MIN_TIMEOUT)
            .max(LOSS_GRACE * MIN_MISSING_WHEN_STARVED / plan.rx_depth.max(1))
            .max(Duration::from_millis(paced_ms as u64));
        Self {
            timeout,
            received: 0,
            waiting_since: now,
        }
    }

    /// Fails once datagrams have been expected for the timeout, and none has come.
    pub fn check(&mut self, progress: Progress, now: Instant) -> Result<(), Fault> {
        if progress.received != self.received || !progress.expects_datagrams {
            self.received = progress.received;
            self.waiting_since = now;
        }
        if now - self.waiting_since <= self.timeout {
            return Ok(());
        }
        let error = Error::failed(format!(
            "no datagram has arrived for {}",
            format_duration(self.timeout)
        ));
        Err(Fault::undelivered(error.help(
            "the control connection still works, so look for what drops only the datagrams",
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each check fails, given its second, the arrivals so far and whether more are expected.
    fn failures<const N: usize>(plan: &Plan, checks: [(u64, u64, bool); N]) -> [bool; N] {
        let start = Instant::now();
        let mut watchdog = ArrivalWatchdog::new(plan, start);
        checks.map(|(second, received, expects_datagrams)| {
            let progress = Progress {
                received,
                expects_datagrams,
                sent: second,
                waits: second,
            };
            watchdog
                .check(progress, start + Duration::from_secs(second))
                .is_err()
        })
    }

    #[test]
    fn only_arrivals_put_the_timeout_off_and_only_while_more_are_expected() {
        let checks = [
            (30, 0, false),
            (39, 1, true),
            (49, 1, true),
            (50, 1, true),
            (51, 1, false),
        ];
        assert_eq!(
            failures(&Plan::default(), checks),
            [false, false, false, true, false]
        );
    }

    #[test]
    fn a_slow_sender_may_lose_fifteen_in_a_row() {
        let plan = Plan {
            rate: Some(0.1),
            ..Plan::default()
        };
        assert_eq!(
            failures(&plan, [(0, 1, true), (160, 1, true), (161, 1, true)]),
            [false, false, true]
        );
    }

    #[test]
    fn a_sender_with_one_credit_may_lose_dozens_in_a_row() {
        let plan = Plan {
            rx_depth: 1,
            ..Plan::default()
        };
        assert_eq!(
            failures(&plan, [(0, 1, true), (16, 1, true), (17, 1, true)]),
            [false, false, true]
        );
    }
}
