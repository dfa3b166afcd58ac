//! The NIC's free-running counter: unwrapping it, and placing its stamps on the host's clock.

use serde::{Deserialize, Serialize};

use super::{Fit, HostNs, HostScale, Located, Monotonic, NicNominal, NicNs, Reading};

/// A reading of the NIC's free-running counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicTicks(pub u64);

/// The counter as the device advertises it. The rate is only a first guess: mlx4 rounds it to whole MHz.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NicCounter {
    pub mask: u64,
    pub khz: u64,
}

/// How far the advertised rate can be from the true one.
const MAX_DRIFT: f64 = 0.01;

impl NicCounter {
    fn ticks_per_ns(&self) -> f64 {
        self.khz as f64 / 1e6
    }

    /// Nanoseconds at the advertised rate.
    #[inline]
    fn nominal_ns(&self, ticks: i64) -> NicNs {
        NicNs::new((ticks as f64 / self.ticks_per_ns()) as i64)
    }

    /// The time between wraps.
    pub fn period_ns(&self) -> f64 {
        (self.mask as f64 + 1.0) / self.ticks_per_ns()
    }

    /// Returns the unwrapped count whose masked value is `shown`. It is the latest such count that
    /// is at most `ahead` past `expected`.
    #[inline]
    fn unwrap(&self, shown: u64, expected: i64, ahead: u64) -> i64 {
        let latest = expected.wrapping_add(ahead as i64);
        latest.wrapping_sub(((latest as u64).wrapping_sub(shown) & self.mask) as i64)
    }

    /// Whether `stamp` may be too early. On mlx4, a stamp whose low 16 bits are zero needs a
    /// correction, which the kernel driver makes and the user-space library does not.
    #[inline]
    pub fn may_be_early(&self, stamp: NicTicks) -> bool {
        self.mask == (1 << 48) - 1 && stamp.0 & 0xffff == 0
    }
}

/// Maps the stamps of a NIC whose counter can be read onto the host's clock.
#[derive(Clone, Debug)]
pub struct NicFit {
    counter: NicCounter,
    /// The counter's first reading. Unwrapped counts are relative to it.
    first: u64,
    to_host: Fit<NicNominal, Monotonic>,
    to_nic: Fit<Monotonic, NicNominal>,
}

impl NicFit {
    /// Fits `readings`, using the host's clock to tell how many times the counter wrapped between
    /// two of them.
    pub fn new(
        counter: NicCounter,
        readings: &[Reading<NicTicks>],
        scale: &HostScale,
    ) -> Option<Self> {
        let first = readings.first()?;
        let mut count = 0i64;
        let mut counted_at = 0;
        let mut ticks_per_ns = counter.ticks_per_ns();
        let mut brackets = Vec::with_capacity(readings.len());
        for reading in readings {
            let elapsed = scale.ns(reading.before) - scale.ns(first.before);
            let expected =
                count.wrapping_add((elapsed.wrapping_sub(counted_at) as f64 * ticks_per_ns) as i64);
            count = counter.unwrap(
                reading.value.0.wrapping_sub(first.value.0),
                expected,
                counter.mask / 2,
            );
            counted_at = elapsed;
            if elapsed > 1_000_000_000 {
                ticks_per_ns = count as f64 / elapsed as f64;
            }
            brackets.push(reading.bracket(scale, counter.nominal_ns(count)));
        }
        let to_host = Fit::through(&brackets, MAX_DRIFT)?;
        Some(Self {
            counter,
            first: first.value.0,
            to_nic: to_host.inverse(),
            to_host,
        })
    }

    /// The host's time of a stamp that was polled at `polled_ns`. The stamp must be less than one
    /// wrap older than the poll.
    #[inline]
    pub fn locate(&self, stamp: NicTicks, polled_ns: HostNs) -> Located<Monotonic> {
        let expected =
            (self.to_nic.locate(polled_ns).ns.get() as f64 * self.counter.ticks_per_ns()) as i64;
        let count = self.counter.unwrap(
            stamp.0.wrapping_sub(self.first),
            expected,
            self.counter.mask / 16,
        );
        self.to_host.locate(self.counter.nominal_ns(count))
    }

    /// The counter's value at `host_ns`.
    pub fn ticks_at(&self, host_ns: HostNs) -> NicTicks {
        let count = (self.to_nic.locate(host_ns).ns.get() as f64 * self.counter.ticks_per_ns())
            .round() as i64;
        NicTicks(self.first.wrapping_add_signed(count) & self.counter.mask)
    }

    /// The counter's rate, measured against the host's clock.
    pub fn measured_hz(&self) -> f64 {
        self.counter.khz as f64 * 1e3 * (1.0 + self.to_host.drift().0)
    }

    /// The largest error of a stamp between two of the host's times.
    pub fn worst_bound_ns(&self, first_ns: HostNs, last_ns: HostNs) -> f64 {
        self.to_nic.worst_bound_ns(first_ns, last_ns)
    }
}

/// For a NIC whose counter cannot be read: gives the time since a first stamp, at the advertised
/// rate.
#[derive(Clone, Copy, Debug)]
pub struct ElapsedCounter {
    counter: NicCounter,
    first: u64,
    count: i64,
    counted_at_ns: HostNs,
}

impl ElapsedCounter {
    pub fn new(counter: NicCounter, first: NicTicks, polled_ns: HostNs) -> Self {
        Self {
            counter,
            first: first.0,
            count: 0,
            counted_at_ns: polled_ns,
        }
    }

    /// The time from the first stamp to `stamp`. Stamps must come roughly in order, and each must
    /// be polled within half a wrap.
    #[inline]
    pub fn elapsed_ns(&mut self, stamp: NicTicks, polled_ns: HostNs) -> NicNs {
        let passed = ((polled_ns - self.counted_at_ns) as f64 * self.counter.ticks_per_ns()) as i64;
        let expected = self.count.wrapping_add(passed);
        self.count = self.counter.unwrap(
            stamp.0.wrapping_sub(self.first),
            expected,
            self.counter.mask / 2,
        );
        self.counted_at_ns = polled_ns;
        self.counter.nominal_ns(self.count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::clock::{Anchor, Readings, Ticks};

    const SECOND: i64 = 1_000_000_000;
    const SCALE: HostScale = HostScale {
        start: Anchor {
            ticks: Ticks(0),
            ns: HostNs::new(0),
        },
        ns_per_tick: 1.0,
    };

    #[derive(Debug)]
    struct TrueClock {
        counter: NicCounter,
        start: u64,
        ppm: i64,
    }

    impl TrueClock {
        fn at(&self, ns: i64) -> u64 {
            let ticks =
                i128::from(ns) * i128::from(self.counter.khz) * i128::from(1_000_000 + self.ppm)
                    / 1_000_000_000_000;
            self.start.wrapping_add(ticks as u64) & self.counter.mask
        }

        fn reading(&self, ns: i64) -> Reading<NicTicks> {
            Reading {
                before: Ticks(ns as u64 - 500),
                value: NicTicks(self.at(ns)),
                after: Ticks(ns as u64 + 500),
            }
        }
    }

    #[test]
    fn a_stamp_before_a_wrap_and_polled_after_it_is_placed_exactly() {
        let counter = NicCounter {
            mask: u32::MAX.into(),
            khz: 1_000_000,
        };
        let clock = TrueClock {
            counter,
            start: (1 << 32) - 1_500_150_000,
            ppm: 100,
        };
        assert_eq!(clock.at(3 * SECOND / 2), 0);
        let fit = NicFit::new(
            counter,
            &[clock.reading(SECOND), clock.reading(2 * SECOND)],
            &SCALE,
        )
        .unwrap();
        let stamp = NicTicks(clock.at(1_400_000_000));
        let located = fit.locate(stamp, HostNs::new(1_900_000_000));
        assert!((located.ns.get() - 1_400_000_000).abs() <= 1);
        assert!((fit.measured_hz() - 1_000_100_000.0).abs() < 1.0);
    }

    fn clocks() -> impl Strategy<Value = TrueClock> {
        let counter = prop_oneof![
            Just((32, 1_000_000)),
            Just((41, 156_250)),
            Just((48, 427_000)),
            Just((63, 156_250)),
            Just((64, 1_000_000))
        ];
        (counter, any::<u64>(), -2500i64..2500).prop_map(|((bits, khz), start, ppm)| TrueClock {
            counter: NicCounter {
                mask: u64::MAX >> (64 - bits),
                khz,
            },
            start,
            ppm,
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(40))]

        #[test]
        fn stamps_convert_through_any_wraps_for_up_to_100_hours(
            clock in clocks(),
            seconds in prop_oneof![2..100i64, 100..360_000i64, Just(360_000)],
            share in 0.0..1.0f64,
            poll_delay in 0..3 * SECOND,
        ) {
            let mut readings = Readings::default();
            readings.extend((1..=seconds).map(|second| clock.reading(second * SECOND)));
            let fit = NicFit::new(clock.counter, readings.as_slice(), &SCALE).unwrap();
            let truth = SECOND + (((seconds - 1) * SECOND) as f64 * share) as i64;
            let located = fit.locate(NicTicks(clock.at(truth)), HostNs::new(truth + poll_delay));
            // A tick is up to 6.4 ns, and both the stamp and the readings are whole ticks.
            prop_assert!((located.ns.get() - truth).abs() <= 14, "{located:?} for {truth}");
        }

        #[test]
        fn an_unreadable_counter_gives_differences_across_wraps(
            clock in clocks(),
            steps in prop::collection::vec((0..60 * SECOND, 0..SECOND), 1..200),
        ) {
            let mut counter = ElapsedCounter::new(clock.counter, NicTicks(clock.at(0)), HostNs::new(0));
            let mut now = 0;
            for (gap, poll_delay) in steps {
                now += gap;
                let on_the_nic = now + (i128::from(now) * i128::from(clock.ppm) / 1_000_000) as i64;
                let elapsed = counter.elapsed_ns(NicTicks(clock.at(now)), HostNs::new(now + poll_delay));
                prop_assert!((elapsed.get() - on_the_nic).abs() <= 8);
            }
        }
    }
}
