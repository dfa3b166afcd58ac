//! A stream over time, in fixed memory: slices that double in length whenever the run outgrows
//! them.

use super::histogram::{BUCKETS, bucket_of, bucket_range};

const SLICES: usize = 512;
/// A band is 64 buckets of the histogram: an eighth of an octave.
const BAND_SHIFT: u32 = 6;
const BAND_WORDS: usize = (BUCKETS >> BAND_SHIFT).div_ceil(64);

/// The `ok` messages that completed within one stretch of time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slice {
    /// Includes the unsignalled messages that these completions covered.
    pub messages: u64,
    pub bytes: u64,
    /// The greatest headline time, and its connection and `seq`.
    pub slowest: Option<(i64, u32, u64)>,
    /// The greatest time from schedule or post to poll.
    pub longest_total_ns: Option<i64>,
    timed: u64,
    sum: i128,
    /// A bit for each band that holds a message, so that no outlier is averaged away.
    bands: [u64; BAND_WORDS],
}

impl Slice {
    #[inline(always)]
    pub(super) fn add_time(&mut self, nanos: i64, total_ns: i64, connection: u32, seq: u64) {
        self.timed += 1;
        self.sum += i128::from(nanos);
        let band = bucket_of(nanos) >> BAND_SHIFT;
        self.bands[band / 64] |= 1 << (band % 64);
        if self.slowest.is_none_or(|(slowest, ..)| nanos > slowest) {
            self.slowest = Some((nanos, connection, seq));
        }
        self.longest_total_ns = self.longest_total_ns.max(Some(total_ns));
    }

    fn merge(&mut self, other: &Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.slowest = self.slowest.max(other.slowest);
        self.longest_total_ns = self.longest_total_ns.max(other.longest_total_ns);
        self.timed += other.timed;
        self.sum += other.sum;
        for (word, other) in self.bands.iter_mut().zip(other.bands) {
            *word |= other;
        }
    }

    pub fn mean_ns(&self) -> Option<f64> {
        (self.timed > 0).then(|| self.sum as f64 / self.timed as f64)
    }

    /// Ascending ranges of headline time, each of which holds a message, and which together hold
    /// all.
    pub fn bands(&self) -> impl Iterator<Item = (i64, i64)> {
        let occupied = (0..BUCKETS >> BAND_SHIFT)
            .filter(|band| self.bands[band / 64] & (1 << (band % 64)) != 0);
        occupied.map(|band| {
            (
                bucket_range(band << BAND_SHIFT).0,
                bucket_range(((band + 1) << BAND_SHIFT) - 1).1,
            )
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TimeSlices {
    /// A ring: the slice of time `t` is number `t >> shift`. Empty until the first message.
    ring: Vec<Slice>,
    shift: u32,
    first_ns: i64,
    last_ns: i64,
}

impl TimeSlices {
    #[inline(always)]
    pub(super) fn slice_at(&mut self, time_ns: i64) -> &mut Slice {
        if self.ring.is_empty() || !(self.first_ns..=self.last_ns).contains(&time_ns) {
            self.stretch_to(time_ns);
        }
        &mut self.ring[(time_ns >> self.shift) as usize % SLICES]
    }

    /// The earliest time that it covers, unless it is empty.
    pub(super) fn first_ns(&self) -> Option<i64> {
        (!self.ring.is_empty()).then_some(self.first_ns)
    }

    #[cold]
    pub(super) fn stretch_to(&mut self, time_ns: i64) {
        if self.ring.is_empty() {
            *self = Self {
                ring: vec![Slice::default(); SLICES],
                shift: 0,
                first_ns: time_ns,
                last_ns: time_ns,
            };
        }
        let (first, last) = (self.first_ns.min(time_ns), self.last_ns.max(time_ns));
        while (last >> self.shift).abs_diff(first >> self.shift) >= SLICES as u64 {
            self.coarsen();
        }
        // Cover the whole last slice, so that its other messages do not take this slow path.
        self.first_ns = first;
        self.last_ns = last | (self.slice_ns() - 1);
    }

    /// Doubles the slices' length.
    fn coarsen(&mut self) {
        let mut ring = vec![Slice::default(); SLICES];
        for (start_ns, slice) in self.slices() {
            ring[(start_ns >> (self.shift + 1)) as usize % SLICES].merge(slice);
        }
        self.ring = ring;
        self.shift += 1;
    }

    pub fn slice_ns(&self) -> i64 {
        1 << self.shift
    }

    /// Each slice from the first to the last, with the time at which it starts.
    pub fn slices(&self) -> impl Iterator<Item = (i64, &Slice)> {
        let numbers = (self.first_ns >> self.shift)..=(self.last_ns >> self.shift);
        numbers.filter_map(|number| {
            Some((
                number << self.shift,
                self.ring.get(number as usize % SLICES)?,
            ))
        })
    }

    /// The same messages in slices at least this long.
    #[must_use]
    pub fn with_slices_of(&self, length_ns: i64) -> Self {
        let mut coarse = self.clone();
        while !coarse.ring.is_empty() && coarse.slice_ns() < length_ns.min(1 << 62) {
            coarse.coarsen();
        }
        coarse
    }

    /// The same messages in at most `max` slices, or four if that is more.
    #[must_use]
    pub fn at_most(&self, max: usize) -> Self {
        let mut coarse = self.clone();
        while coarse.slices().count() > max.max(4) {
            coarse.coarsen();
        }
        coarse
    }
}
