//! Readings of another clock, each taken between two of the host's, collected through a run.

use serde::{Deserialize, Serialize};

use super::{Bracket, Clock, HostClock, HostScale, Monotonic, Nanos, TickSpan, Ticks};

/// The other clock showed `value` at some moment between `before` and `after`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading<T> {
    pub before: Ticks,
    pub value: T,
    pub after: Ticks,
}

impl<T> Reading<T> {
    pub fn width(&self) -> TickSpan {
        self.after.since(self.before)
    }

    /// Reads the other clock ten times, and returns the narrowest reading.
    pub fn take(clock: HostClock, mut read: impl FnMut() -> Option<T>) -> Option<Self> {
        let once = |_| {
            let (before, value, after) = clock.bracket(&mut read);
            Some(Self {
                before,
                value: value?,
                after,
            })
        };
        (0..10).filter_map(once).min_by_key(Self::width)
    }

    /// Converts this reading to nanoseconds. `other` is its `value`, already converted.
    pub fn bracket<C: Clock>(&self, scale: &HostScale, other: Nanos<C>) -> Bracket<C, Monotonic> {
        Bracket {
            before: scale.ns(self.before),
            other,
            after: scale.ns(self.after),
        }
    }
}

/// A series of readings that stays small however long the run is: when full, it drops every second
/// one. The first and the last are always kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Readings<T> {
    kept: Vec<Reading<T>>,
    #[serde(skip)]
    offered: u64,
    #[serde(skip)]
    halvings: u32,
}

impl<T> Default for Readings<T> {
    fn default() -> Self {
        Self {
            kept: Vec::new(),
            offered: 0,
            halvings: 0,
        }
    }
}

impl<T: Copy> Readings<T> {
    const MAX_READINGS: usize = 8192;

    pub fn push(&mut self, reading: Reading<T>) {
        // Only every `1 << halvings`th reading is kept for good. Any other stays in the last slot
        // just until the next one replaces it.
        if self.offered > 0 && !(self.offered - 1).is_multiple_of(1 << self.halvings) {
            self.kept.pop();
        }
        if self.kept.len() == Self::MAX_READINGS {
            self.kept = self.kept.iter().copied().step_by(2).collect();
            self.halvings += 1;
        }
        self.kept.push(reading);
        self.offered += 1;
    }

    pub fn as_slice(&self) -> &[Reading<T>] {
        &self.kept
    }
}

impl<T: Copy> Extend<Reading<T>> for Readings<T> {
    fn extend<I: IntoIterator<Item = Reading<T>>>(&mut self, readings: I) {
        for reading in readings {
            self.push(reading);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hundred_hours_of_readings_thin_evenly() {
        let mut readings = Readings::default();
        readings.extend((0..3_600_002).map(|value| Reading {
            before: Ticks(0),
            value,
            after: Ticks(0),
        }));
        let values: Vec<u64> = readings
            .as_slice()
            .iter()
            .map(|reading| reading.value)
            .collect();
        assert_eq!(
            values,
            (0..3_600_001)
                .step_by(512)
                .chain([3_600_001])
                .collect::<Vec<_>>()
        );
    }
}
