//! The distribution of one kind of time, in fixed memory.
//!
//! The buckets are HdrHistogram's, but that crate has no negative values, which one-way times need,
//! and it scans all of its buckets for each of thousands of connections.

use serde::{Deserialize, Serialize};

/// With 512 buckets to an octave, a bucket's middle is within 0.098% of everything in it.
const PRECISION: u32 = 9;
/// The bucket of zero. Negative values mirror the positive ones below it.
const ZERO: usize = (65 - PRECISION as usize) << PRECISION;
pub(super) const BUCKETS: usize = 2 * ZERO;
const SHOWN_BINS: usize = 64;

#[inline]
pub(super) fn bucket_of(value: i64) -> usize {
    let size = value.unsigned_abs();
    let shift = (size | 1 << PRECISION).ilog2() - PRECISION;
    let distance = ((shift as usize) << PRECISION) + (size >> shift) as usize;
    if value < 0 {
        ZERO - distance
    } else {
        ZERO + distance
    }
}

/// The minimum and maximum value in a bucket.
pub(super) fn bucket_range(bucket: usize) -> (i64, i64) {
    let distance = bucket.abs_diff(ZERO);
    let shift = (distance >> PRECISION).saturating_sub(1);
    let near = ((distance - (shift << PRECISION)) as i128) << shift;
    let far = near + (1 << shift) - 1;
    let fit = |value: i128| value.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
    if bucket < ZERO {
        (fit(-far), fit(-near))
    } else {
        (fit(near), fit(far))
    }
}

fn bucket_middle(bucket: usize) -> i64 {
    let (min, greatest) = bucket_range(bucket);
    min.midpoint(greatest)
}

/// In nanoseconds. Percentiles are nearest-rank and within 0.1%; the rest are exact.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    pub count: u64,
    pub min: i64,
    pub mean: f64,
    /// Of the population: the divisor is `count`.
    pub stddev: f64,
    pub p50: i64,
    pub p90: i64,
    pub p99: i64,
    pub p999: i64,
    pub p9999: i64,
    pub max: i64,
}

/// A histogram to draw. Bin `i` counts values from `edges_ns[i]` up to, but not including, the next
/// edge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bins {
    pub edges_ns: Vec<i64>,
    pub counts: Vec<u64>,
}

pub struct Histogram {
    /// Large, but only the memory pages between the minimum and the maximum are ever touched.
    buckets: Vec<u64>,
    count: u64,
    min: i64,
    max: i64,
    sum: i128,
    /// The sum of the values' squares, modulo 2^128.
    squares: u128,
}

impl Default for Histogram {
    fn default() -> Self {
        Self::empty(vec![0; BUCKETS])
    }
}

impl Histogram {
    fn empty(buckets: Vec<u64>) -> Self {
        Self {
            buckets,
            count: 0,
            min: i64::MAX,
            max: i64::MIN,
            sum: 0,
            squares: 0,
        }
    }

    #[inline(always)]
    pub fn record(&mut self, value: i64) {
        self.buckets[bucket_of(value)] += 1;
        self.count += 1;
        if value < self.min || value > self.max {
            self.min = self.min.min(value);
            self.max = self.max.max(value);
        }
        self.sum += i128::from(value);
        self.squares = self
            .squares
            .wrapping_add((i128::from(value) * i128::from(value)) as u128);
    }

    fn used(&self) -> std::ops::Range<usize> {
        if self.count == 0 {
            0..0
        } else {
            bucket_of(self.min)..bucket_of(self.max) + 1
        }
    }

    pub fn add(&mut self, other: &Self) {
        for (from, to) in other.buckets[other.used()]
            .iter()
            .zip(&mut self.buckets[other.used()])
        {
            *to += from;
        }
        self.count += other.count;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.sum += other.sum;
        self.squares = self.squares.wrapping_add(other.squares);
    }

    pub fn clear(&mut self) {
        let used = self.used();
        self.buckets[used].fill(0);
        *self = Self::empty(std::mem::take(&mut self.buckets));
    }

    /// The values at these ranks, which count from 1 and ascend.
    fn at_ranks(&self, ranks: impl IntoIterator<Item = u64>) -> impl Iterator<Item = i64> {
        let mut next = self.used().start;
        let mut seen = 0;
        ranks.into_iter().map(move |rank| match rank {
            ..=1 => self.min,
            _ if rank >= self.count => self.max,
            _ => {
                while seen < rank {
                    seen += self.buckets[next];
                    next += 1;
                }
                bucket_middle(next - 1).clamp(self.min, self.max)
            }
        })
    }

    fn variance(&self) -> f64 {
        let count = i128::from(self.count);
        let centre = self.sum.div_euclid(count);
        let excess = self.sum.rem_euclid(count);
        if u128::from(self.max.abs_diff(self.min))
            .pow(2)
            .checked_mul(self.count.into())
            .is_none()
        {
            // The exact sum would overflow, so estimate it from the buckets. This happens only for
            // times that are days apart.
            let square = |bucket| {
                (bucket_middle(bucket) as f64 - centre as f64).powi(2) * self.buckets[bucket] as f64
            };
            return self.used().map(square).sum::<f64>() / count as f64;
        }
        // The sum of squares about an integer centre fits in 128 bits, so any wrapping in the terms
        // cancels out.
        let about_centre = self
            .squares
            .wrapping_sub(centre.wrapping_mul(self.sum.wrapping_add(excess)) as u128);
        (about_centre as f64 / count as f64 - (excess as f64 / count as f64).powi(2)).max(0.0)
    }

    pub fn distribution(&self) -> Option<Distribution> {
        let Self {
            count, min, max, ..
        } = *self;
        if count == 0 {
            return None;
        }
        let mut values =
            self.at_ranks([2, 10, 100, 1000, 10_000].map(|one_in| count - count / one_in));
        let [p50, p90, p99, p999, p9999] = std::array::from_fn(|_| values.next().unwrap_or(max));
        let mean = self.sum as f64 / count as f64;
        let stddev = self.variance().sqrt();
        Some(Distribution {
            count,
            min,
            mean,
            stddev,
            p50,
            p90,
            p99,
            p999,
            p9999,
            max,
        })
    }

    /// The percentile curve: pairs of N and the value that one message in N reaches, from the
    /// minimum to the maximum.
    pub fn tail(&self) -> Vec<(f64, i64)> {
        let count = self.count as f64;
        let steps = (0..)
            .map(|step| 10f64.powf(f64::from(step) / 10.0))
            .take_while(|&one_in| one_in < count);
        let mut one_ins: Vec<f64> = steps
            .chain([2.0, count])
            .filter(|&one_in| one_in > 0.0 && one_in <= count)
            .collect();
        one_ins.sort_by(f64::total_cmp);
        let rank = |&one_in: &f64| {
            if one_in == count {
                self.count
            } else {
                self.count - (count / one_in) as u64
            }
        };
        one_ins
            .iter()
            .copied()
            .zip(self.at_ranks(one_ins.iter().map(rank)))
            .collect()
    }

    /// Bins that widen with the value. Their edges are buckets' edges, so their counts are exact.
    pub fn bins(&self) -> Option<Bins> {
        if self.count == 0 {
            return None;
        }
        // asinh is a logarithm that can cross zero.
        let linear_within = if self.min > 0 {
            1.0
        } else {
            1.0 - self.min as f64
        };
        let [low, high] = [self.min, self.max].map(|value| (value as f64 / linear_within).asinh());
        let edge = |bin| {
            ((low + (high - low) * bin as f64 / SHOWN_BINS as f64).sinh() * linear_within) as i64
        };
        let mut starts = vec![self.used().start];
        starts.extend((1..SHOWN_BINS).map(|bin| bucket_of(edge(bin).clamp(self.min, self.max))));
        starts.push(self.used().end);
        starts.dedup();
        let counts = starts
            .windows(2)
            .map(|pair| self.buckets[pair[0]..pair[1]].iter().sum())
            .collect();
        let edges_ns = starts.iter().map(|&bucket| {
            bucket_range(bucket)
                .0
                .clamp(self.min, self.max.saturating_add(1))
        });
        Some(Bins {
            edges_ns: edges_ns.collect(),
            counts,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn histogram(values: &[i64]) -> Histogram {
        let mut part = Histogram::default();
        let mut whole = Histogram::default();
        for chunk in values.chunks(97) {
            chunk.iter().for_each(|&value| part.record(value));
            whole.add(&part);
            part.clear();
        }
        whole
    }

    #[test]
    fn a_textbook_deviation_survives_a_huge_offset() {
        for offset in [0, -5, 3_600_000_000_000, -(1 << 62)] {
            let found = histogram(&[2, 4, 4, 4, 5, 5, 7, 9].map(|value| value + offset))
                .distribution()
                .unwrap();
            assert_eq!((found.mean, found.stddev), ((5 + offset) as f64, 2.0));
        }
    }

    #[test]
    fn percentiles_are_nearest_rank() {
        let found = histogram(&[15, 20, 35, 40, 50]).distribution().unwrap();
        assert_eq!((found.p50, found.p90), (35, 50));
        let found = histogram(&(1..=1000).collect::<Vec<_>>())
            .distribution()
            .unwrap();
        assert_eq!(
            [found.p50, found.p90, found.p99, found.p999, found.p9999],
            [500, 900, 990, 999, 1000]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(300))]

        #[test]
        fn figures_agree_with_sorting(
            raw in prop::collection::vec((any::<i64>(), 0..12u32), 1..600), scale in 0..52u32, signed: bool,
        ) {
            let value = |&(value, shift): &(i64, u32)| (if signed { value } else { value & i64::MAX }) >> (scale + shift);
            let mut values: Vec<i64> = raw.iter().map(value).collect();
            let histogram = histogram(&values);
            let found = histogram.distribution().unwrap();
            values.sort_unstable();
            prop_assert_eq!((found.min, found.max), (values[0], values[values.len() - 1]));
            for (value, per_mille) in [(found.p50, 500), (found.p90, 900), (found.p99, 990), (found.p999, 999)] {
                let exact = values[(values.len() * per_mille).div_ceil(1000) - 1];
                prop_assert!(value.abs_diff(exact) <= exact.unsigned_abs() / 1000, "{value} for {exact}");
            }
            let squares: f64 = values.iter().map(|&value| (value as f64 - found.mean).powi(2)).sum();
            let stddev = (squares / values.len() as f64).sqrt();
            let tolerance = if scale < 6 { 2e-3 } else { 1e-9 };
            prop_assert!((found.stddev - stddev).abs() <= stddev * tolerance);
            let bins = histogram.bins().unwrap();
            for (edges, &count) in bins.edges_ns.windows(2).zip(&bins.counts) {
                prop_assert_eq!(values.iter().filter(|value| (edges[0]..edges[1]).contains(value)).count() as u64, count);
            }
            prop_assert_eq!(bins.counts.iter().sum::<u64>(), found.count);
        }
    }
}
