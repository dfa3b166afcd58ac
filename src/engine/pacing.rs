//! The schedule for `--rate`. Deadlines are absolute, so that a late message does not delay those
//! after it.

use std::time::Duration;

use crate::clock::{TickSpan, Ticks};
use crate::plan::{Arrivals, Plan, Side};
use crate::splitmix::mix;

/// How long past its duration a paced run may keep sending overdue messages, so that a stall at the
/// end of the run is measured too.
pub const CATCH_UP: Duration = Duration::from_secs(1);

/// One connection's schedule.
pub struct Pacer {
    start: Ticks,
    /// The mean time between bursts, in ticks. A burst is usually one message.
    gap: f64,
    burst: u32,
    /// The messages of the current burst that have been taken.
    taken: u32,
    /// When the next message is due, in gaps since the start.
    position: f64,
    /// The run's duration, in gaps.
    length: f64,
    /// The random generator's state with Poisson arrivals, or `None` with fixed gaps.
    random_state: Option<u64>,
}

impl Pacer {
    pub fn new(plan: &Plan, side: Side, connection: u32, ticks_per_second: f64) -> Option<Self> {
        if !plan.is_paced(side) {
            return None;
        }
        let rate = plan.rate? / f64::from(plan.burst);
        let stream = u64::from(connection) << 1 | side as u64;
        let mut pacer = Self {
            start: Ticks::default(),
            gap: ticks_per_second / rate,
            burst: plan.burst,
            taken: 0,
            // Connections are staggered across one gap, so that they are not all due at once.
            position: f64::from(connection) / f64::from(plan.connections),
            length: plan
                .duration()
                .map_or(f64::INFINITY, |duration| duration.as_secs_f64() * rate),
            random_state: (plan.arrivals == Arrivals::Poisson)
                .then(|| mix(mix(plan.seed) ^ stream)),
        };
        if pacer.random_state.is_some() {
            pacer.position = 0.0;
            pacer.next_burst();
        }
        Some(pacer)
    }

    pub fn start_at(&mut self, start: Ticks) {
        self.start = start;
    }

    #[inline]
    pub fn due(&self) -> Ticks {
        self.start + TickSpan((self.position * self.gap) as i64)
    }

    /// Whether the next message would be due after the run's duration.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.position >= self.length
    }

    /// The messages that are still to fall due within the duration; with Poisson arrivals, their
    /// expected number.
    pub fn left(&self) -> u64 {
        let bursts = (self.length - self.position).ceil() as u64;
        (bursts.saturating_mul(self.burst.into())).saturating_sub(self.taken.into())
    }

    #[inline]
    pub fn advance(&mut self) {
        self.taken += 1;
        if self.taken == self.burst {
            self.taken = 0;
            self.next_burst();
        }
    }

    #[inline]
    fn next_burst(&mut self) {
        let Some(state) = &mut self.random_state else {
            self.position += 1.0;
            return;
        };
        *state = state.wrapping_add(1);
        let uniform = ((mix(*state) >> 11) + 1) as f64 / (1u64 << 53) as f64;
        // The negated logarithm of a uniform value in (0, 1] is exponential with a mean of 1.
        self.position -= uniform.ln();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(plan: &Plan, connection: u32, messages: usize) -> Vec<u64> {
        let mut pacer = Pacer::new(plan, Side::Client, connection, 1e9).unwrap();
        let next = || {
            let due = pacer.due().0;
            pacer.advance();
            due
        };
        std::iter::repeat_with(next).take(messages).collect()
    }

    #[test]
    fn fixed_deadlines_do_not_accumulate_rounding() {
        let plan = Plan {
            rate: Some(3e6),
            connections: 2,
            ..Plan::default()
        };
        assert_eq!(schedule(&plan, 0, 3_000_001)[3_000_000], 1_000_000_000);
        assert_eq!(schedule(&plan, 1, 3), [166, 500, 833]);
    }

    #[test]
    fn a_burst_falls_due_at_once_and_the_mean_rate_stays() {
        let plan = Plan {
            rate: Some(1e6),
            burst: 3,
            duration_ns: Some(7000),
            ..Plan::default()
        };
        assert_eq!(schedule(&plan, 0, 7), [0, 0, 0, 3000, 3000, 3000, 6000]);
        let mut pacer = Pacer::new(&plan, Side::Client, 0, 1e9).unwrap();
        pacer.advance();
        assert_eq!(pacer.left(), 8);
    }

    #[test]
    fn poisson_gaps_are_exponential_and_repeat_with_the_seed() {
        let plan = Plan {
            rate: Some(1e6),
            arrivals: Arrivals::Poisson,
            connections: 2,
            ..Plan::default()
        };
        let due = schedule(&plan, 0, 1_000_000);
        assert!((due[999_999] as f64 / 1e9 - 1.0).abs() < 0.005);
        let longer_than_the_mean = due.windows(2).filter(|two| two[1] - two[0] > 1000).count();
        assert!((longer_than_the_mean as f64 / 1e6 - (-1f64).exp()).abs() < 0.003);
        assert_eq!(schedule(&plan, 0, 10), due[..10]);
        assert_ne!(schedule(&plan, 1, 10), due[..10]);
        assert_ne!(schedule(&Plan { seed: 2, ..plan }, 0, 10), due[..10]);
    }
}
