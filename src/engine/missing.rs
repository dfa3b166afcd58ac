//! Datagrams that are missing but may still arrive.
//!
//! A UD datagram that finds no receive is dropped. So the credit for a missing datagram is withheld
//! until it has arrived or is written off as lost. Otherwise cqtrace itself could cause a loss.

use crate::clock::{TickSpan, Ticks};

/// One connection's count of missing datagrams. Message numbers include the warm-up.
#[derive(Default)]
pub struct MissingDatagrams {
    /// Datagrams that have arrived, not counting duplicates.
    arrived: u64,
    /// Missing datagrams that are taken to be lost, and whose credits are no longer withheld.
    written_off: u64,
    /// The largest reordering seen: how far a datagram's number was below the highest before it.
    furthest_behind: u64,
    /// How many datagrams were missing at the last review, lowered as they arrive. At the next
    /// review, that many have been missing for a whole grace period.
    missing_at_review: u64,
    next_review: Ticks,
}

impl MissingDatagrams {
    /// Counts a datagram's first arrival. `behind` is how far its number is below the highest so
    /// far.
    #[inline]
    pub fn count_arrival(&mut self, behind: u64) {
        self.arrived += 1;
        self.furthest_behind = self.furthest_behind.max(behind);
    }

    /// The credits to withhold, where `next` is one past the highest number seen.
    ///
    /// A datagram that a later one has overtaken is usually lost. Withholding every such credit
    /// would throttle a lossy path, so only `usual_max` are withheld, or more on a path that has
    /// been seen to reorder by more.
    #[inline]
    pub fn credits_to_withhold(
        &mut self,
        next: u64,
        usual_max: u64,
        now: Ticks,
        grace: TickSpan,
    ) -> u64 {
        let missing = next.saturating_sub(self.arrived);
        if now >= self.next_review {
            self.written_off = self.written_off.max(self.missing_at_review);
            self.missing_at_review = missing;
            self.next_review = now + grace;
        }
        self.missing_at_review = self.missing_at_review.min(missing);
        self.written_off = self.written_off.min(missing);
        (missing - self.written_off).min(usual_max.max(self.furthest_behind))
    }

    /// Writes off every missing datagram below `next`. It is called once nothing has arrived for
    /// the grace period.
    pub fn write_off_below(&mut self, next: u64) {
        self.written_off = next.saturating_sub(self.arrived);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: TickSpan = TickSpan(250);

    #[test]
    fn a_credit_is_withheld_until_its_datagram_arrives() {
        let mut missing = MissingDatagrams::default();
        missing.count_arrival(0);
        assert_eq!(missing.credits_to_withhold(3, 4, Ticks(0), GRACE), 2);
        missing.count_arrival(2);
        assert_eq!(missing.credits_to_withhold(3, 4, Ticks(1), GRACE), 1);
    }

    #[test]
    fn a_datagram_is_written_off_only_after_a_whole_grace_period() {
        let mut missing = MissingDatagrams::default();
        missing.count_arrival(0);
        assert_eq!(missing.credits_to_withhold(1, 4, Ticks(0), GRACE), 0);
        missing.count_arrival(0);
        let withheld =
            [240, 260, 509, 510].map(|now| missing.credits_to_withhold(5, 4, Ticks(now), GRACE));
        assert_eq!(withheld, [3, 3, 3, 0]);
    }

    #[test]
    fn loss_withholds_no_more_than_usual_until_the_path_reorders_by_more() {
        let mut missing = MissingDatagrams::default();
        missing.count_arrival(0);
        assert_eq!(missing.credits_to_withhold(8, 4, Ticks(0), GRACE), 4);
        missing.count_arrival(7);
        assert_eq!(missing.credits_to_withhold(8, 4, Ticks(1), GRACE), 6);
        missing.write_off_below(8);
        assert_eq!(missing.credits_to_withhold(8, 4, Ticks(2), GRACE), 0);
    }
}
