//! Readings of another clock, each taken between two of the host's, collected through a run.

use serde::{Deserialize, Serialize};

use super::{Bracket, HostClock, HostScale, Ticks};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub before: Ticks,
    pub value: u64,
    pub after: Ticks,
}

impl Reading {
    pub fn width(&self) -> i64 {
        self.after.since(self.before)
    }

    /// The narrowest of ten.
    pub fn take(clock: HostClock, mut read: impl FnMut() -> Option<u64>) -> Option<Self> {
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

    /// In nanoseconds, given those of the value.
    pub fn bracket(&self, scale: &HostScale, other: i64) -> Bracket {
        Bracket {
            before: scale.ns(self.before),
            other,
            after: scale.ns(self.after),
        }
    }
}

/// Stays small however long the run is, by thinning itself evenly. The first and the last are kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    kept: Vec<Reading>,
    #[serde(skip)]
    offered: u64,
    #[serde(skip)]
    halvings: u32,
}

impl Readings {
    const MAX_READINGS: usize = 8192;

    pub fn push(&mut self, reading: Reading) {
        // The newest stands in the last place until a later one arrives, and stays only if it was due.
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

    pub fn as_slice(&self) -> &[Reading] {
        &self.kept
    }
}

impl Extend<Reading> for Readings {
    fn extend<T: IntoIterator<Item = Reading>>(&mut self, readings: T) {
        readings.into_iter().for_each(|reading| self.push(reading));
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
