//! A set of moments, kept as disjoint periods, that answers how much of it lies within another period.

use std::ops::Range;

/// About nine years. Sums and small multiples of times within it cannot overflow.
const MAX_TIME_NS: i64 = 1 << 58;

/// Limits a time from a peer or a file to what the arithmetic on periods can take.
pub fn clamp_time(nanos: i64) -> i64 {
    nanos.clamp(-MAX_TIME_NS, MAX_TIME_NS)
}

/// The length of what two periods have in common.
pub fn overlap_ns(one: &Range<i64>, other: &Range<i64>) -> i64 {
    (one.end
        .min(other.end)
        .saturating_sub(one.start.max(other.start)))
    .max(0)
}

/// Queries take logarithmic time, since one is made for each slow message.
#[derive(Default)]
pub struct PeriodSet {
    /// In order, and apart from each other.
    periods: Vec<Range<i64>>,
    /// Entry `i` is the total length of the first `i` periods.
    totals: Vec<i64>,
    /// Entry `i` of level `k` is the greatest length among the `2^k` periods from period `i` on.
    longest: Vec<Vec<i64>>,
}

impl FromIterator<Range<i64>> for PeriodSet {
    fn from_iter<I: IntoIterator<Item = Range<i64>>>(periods: I) -> Self {
        let mut periods: Vec<_> = periods.into_iter().filter(|one| !one.is_empty()).collect();
        periods.sort_by_key(|period| period.start);
        periods.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });

        let lengths: Vec<i64> = periods.iter().map(|one| one.end - one.start).collect();
        let mut totals = vec![0];
        for (index, length) in lengths.iter().enumerate() {
            totals.push(totals[index] + length);
        }
        let mut longest = vec![lengths];
        for level in 0..periods.len().max(1).ilog2() as usize {
            let halves = longest[level].iter().zip(&longest[level][1 << level..]);
            longest.push(halves.map(|(first, second)| *first.max(second)).collect());
        }
        Self {
            periods,
            totals,
            longest,
        }
    }
}

impl PeriodSet {
    pub fn periods(&self) -> &[Range<i64>] {
        &self.periods
    }

    fn indexes_within(&self, within: &Range<i64>) -> Range<usize> {
        let first = self.periods.partition_point(|one| one.end <= within.start);
        let end = self.periods.partition_point(|one| one.start < within.end);
        first..end.max(first)
    }

    /// The periods that overlap `within`, whole.
    pub fn overlapping(&self, within: &Range<i64>) -> &[Range<i64>] {
        &self.periods[self.indexes_within(within)]
    }

    /// How much of `within` the set covers.
    pub fn total_within(&self, within: &Range<i64>) -> i64 {
        let Range { start, end } = self.indexes_within(within);
        match &self.periods[start..end] {
            [] => 0,
            [only] => overlap_ns(only, within),
            [first, .., last] => {
                let between = self.totals[end - 1] - self.totals[start + 1];
                overlap_ns(first, within) + between + overlap_ns(last, within)
            }
        }
    }

    /// The longest part of `within` that one period covers.
    pub fn longest_within(&self, within: &Range<i64>) -> i64 {
        let Range { start, end } = self.indexes_within(within);
        match &self.periods[start..end] {
            [] => 0,
            [only] => overlap_ns(only, within),
            [first, between @ .., last] => {
                let at_the_ends = overlap_ns(first, within).max(overlap_ns(last, within));
                let Some(level) = between.len().checked_ilog2() else {
                    return at_the_ends;
                };
                let longest = &self.longest[level as usize];
                at_the_ends
                    .max(longest[start + 1])
                    .max(longest[end - 1 - (1 << level)])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(300))]

        #[test]
        fn queries_agree_with_counting_each_moment(
            periods in prop::collection::vec((0..400i64, 0..12i64), 0..40),
            start in -5..400i64,
            length in 0..400i64,
        ) {
            let periods: Vec<_> = periods.iter().map(|&(at, length)| at..at + length).collect();
            let set: PeriodSet = periods.iter().cloned().collect();
            let within = start..start + length;
            let covered: Vec<bool> = within
                .clone()
                .map(|moment| periods.iter().any(|period| period.contains(&moment)))
                .collect();
            let runs = || covered.split(|covered| !covered).map(|run| run.len() as i64);
            prop_assert_eq!(set.total_within(&within), runs().sum::<i64>());
            prop_assert_eq!(set.longest_within(&within), runs().max().unwrap());
        }
    }
}
