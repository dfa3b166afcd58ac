//! The NIC's free-running counter: unwrapping it, and placing its stamps on the host's clock.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Bracket, Estimate, Fit, HostNs, HostScale, Located, Monotonic, NicNominal, NicNs, Reading,
    TightestLimits, TimeWindows,
};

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

/// Nanoseconds at the advertised rate.
#[inline]
fn nominal_ns(ticks: i64, ticks_per_ns: f64) -> NicNs {
    NicNs::new((ticks as f64 / ticks_per_ns) as i64)
}

impl NicCounter {
    fn ticks_per_ns(&self) -> f64 {
        self.khz as f64 / 1e6
    }

    /// A tick, with the nanoseconds that are lost in rounding both clocks' times.
    fn resolution_ns(&self) -> i64 {
        (1.0 / self.ticks_per_ns() + 3.0) as i64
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

/// The counter showed `stamp` at some moment between two of the host's times.
#[derive(Clone, Copy, Debug)]
pub struct StampSpan {
    pub earliest_ns: HostNs,
    pub stamp: NicTicks,
    pub latest_ns: HostNs,
}

/// The unwrapped count that a [`NicFit`] expects at a poll. It tells which wrap a stamp is from.
#[derive(Clone, Copy, Default)]
pub struct CountAtPoll(i64);

/// Maps a NIC's stamps onto the host's clock.
#[derive(Clone, Debug)]
pub struct NicFit {
    counter: NicCounter,
    /// The counter's advertised rate and period, kept because each costs a division.
    ticks_per_ns: f64,
    period_ns: f64,
    /// The counter's first reading. Unwrapped counts are relative to it.
    first: u64,
    brackets: Arc<[Bracket<NicNominal, Monotonic>]>,
    to_host: Fit<NicNominal, Monotonic>,
    to_nic: Fit<Monotonic, NicNominal>,
}

impl NicFit {
    pub fn new(
        counter: NicCounter,
        readings: &[Reading<NicTicks>],
        scale: &HostScale,
    ) -> Option<Self> {
        let span = |reading: &Reading<NicTicks>| StampSpan {
            earliest_ns: scale.ns(reading.before),
            stamp: reading.value,
            latest_ns: scale.ns(reading.after),
        };
        Self::through(counter, &readings.iter().map(span).collect::<Vec<_>>())
    }

    /// Fits `spans`, which are in order. The host's clock tells how many times the counter wrapped
    /// between two of them.
    pub fn through(counter: NicCounter, spans: &[StampSpan]) -> Option<Self> {
        let first = spans.first()?;
        let mut count = 0i64;
        let mut counted_at = 0;
        let mut ticks_per_ns = counter.ticks_per_ns();
        let mut brackets = Vec::with_capacity(spans.len());
        for span in spans {
            let elapsed = span.latest_ns - first.latest_ns;
            let expected =
                count.wrapping_add((elapsed.wrapping_sub(counted_at) as f64 * ticks_per_ns) as i64);
            count = counter.unwrap(
                span.stamp.0.wrapping_sub(first.stamp.0),
                expected,
                counter.mask / 2,
            );
            counted_at = elapsed;
            if elapsed > 1_000_000_000 {
                ticks_per_ns = count as f64 / elapsed as f64;
            }
            brackets.push(Bracket {
                before: span.earliest_ns,
                other: nominal_ns(count, counter.ticks_per_ns()),
                after: span.latest_ns,
            });
        }
        let to_host = Fit::through(&brackets, MAX_DRIFT)?;
        Some(Self {
            counter,
            ticks_per_ns: counter.ticks_per_ns(),
            period_ns: counter.period_ns(),
            first: first.stamp.0,
            brackets: brackets.into(),
            to_nic: to_host.inverse(),
            to_host,
        })
    }

    /// [`NicCounter::period_ns`].
    pub fn period_ns(&self) -> f64 {
        self.period_ns
    }

    #[inline]
    pub fn count_at_poll(&self, polled_ns: HostNs) -> CountAtPoll {
        CountAtPoll((self.to_nic.locate(polled_ns).ns.get() as f64 * self.ticks_per_ns) as i64)
    }

    #[inline(always)]
    fn unwrapped(&self, stamp: NicTicks, poll: CountAtPoll) -> NicNs {
        let shown = stamp.0.wrapping_sub(self.first);
        let count = self.counter.unwrap(shown, poll.0, self.counter.mask / 16);
        nominal_ns(count, self.ticks_per_ns)
    }

    /// The host's time of a stamp that was polled at `polled_ns`. The stamp must be less than one
    /// wrap older than the poll.
    #[inline]
    pub fn locate(&self, stamp: NicTicks, polled_ns: HostNs) -> Located<Monotonic> {
        self.locate_before(stamp, self.count_at_poll(polled_ns))
    }

    /// [`NicFit::locate`] for one of a poll's many stamps.
    #[inline(always)]
    pub fn locate_before(&self, stamp: NicTicks, poll: CountAtPoll) -> Located<Monotonic> {
        self.to_host.locate(self.unwrapped(stamp, poll))
    }

    /// The latest time that a stamp can be from, with the bound and the stamp's own resolution.
    #[inline]
    pub fn latest_ns(&self, stamp: NicTicks, polled_ns: HostNs) -> HostNs {
        let located = self.locate(stamp, polled_ns);
        located.ns + located.bound_ns as i64 + self.counter.resolution_ns()
    }

    /// Whether the counter showed one value in all of several readings.
    pub fn stands_still(&self) -> bool {
        matches!(&self.brackets[..], [first, .., last] if first.other == last.other)
    }

    /// Whether the readings cannot be those of a steady clock of about the advertised rate.
    pub fn was_contradicted(&self) -> bool {
        self.stands_still() || self.to_host.was_contradicted()
    }

    /// Starts to collect what the completions from `first_ns` to `last_ns` say about this fit.
    pub fn limits(&self, first_ns: HostNs, last_ns: HostNs) -> StampLimits<'_> {
        let [first, last] = [first_ns, last_ns].map(|time| self.to_nic.locate(time).ns);
        StampLimits {
            fit: self,
            tightest: TightestLimits::new(&self.to_host, TimeWindows::new(first, last)),
        }
    }

    /// The counter's value at `host_ns`.
    pub fn ticks_at(&self, host_ns: HostNs) -> NicTicks {
        let count = (self.to_nic.locate(host_ns).ns.get() as f64 * self.counter.ticks_per_ns())
            .round() as i64;
        NicTicks(self.first.wrapping_add_signed(count) & self.counter.mask)
    }

    /// The counter's rate, measured against the host's clock.
    pub fn measured_hz(&self) -> f64 {
        if self.stands_still() {
            return 0.0;
        }
        self.counter.khz as f64 * 1e3 * (1.0 + self.to_host.drift().0)
    }

    /// The largest error of a stamp between two of the host's times.
    pub fn worst_bound_ns(&self, first_ns: HostNs, last_ns: HostNs) -> f64 {
        self.to_nic.worst_bound_ns(first_ns, last_ns)
    }
}

/// The tightest of the limits that completions put on a [`NicFit`].
pub struct StampLimits<'a> {
    fit: &'a NicFit,
    tightest: TightestLimits<'a, NicNominal, Monotonic>,
}

impl StampLimits<'_> {
    /// Takes a completion that was polled at `span.latest_ns`. A stamp that the fit puts outside its
    /// span is wrong, and is ignored.
    #[inline]
    pub fn offer(&mut self, span: StampSpan) {
        let bracket = Bracket {
            before: span.earliest_ns,
            other: self
                .fit
                .unwrapped(span.stamp, self.fit.count_at_poll(span.latest_ns)),
            after: span.latest_ns,
        };
        for limit in bracket.limits() {
            self.tightest.offer_if_plausible(limit);
        }
    }

    /// The fit that its readings and these limits give together, unless they contradict each other.
    pub fn narrowed_fit(self, estimate: Estimate) -> Option<NicFit> {
        let fit = self.fit;
        let limits: Vec<_> = (fit.brackets.iter().flat_map(Bracket::limits))
            .chain(self.tightest.into_limits())
            .map(|limit| limit.loosened(fit.counter.resolution_ns()))
            .collect();
        let to_host = fit.to_host.narrowed(&limits, MAX_DRIFT, estimate)?;
        Some(NicFit {
            to_nic: to_host.inverse(),
            to_host,
            ..fit.clone()
        })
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
        nominal_ns(self.count, self.counter.ticks_per_ns())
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

    #[test]
    fn a_counter_that_stands_still_is_not_measured_at_its_advertised_rate() {
        let clock = TrueClock {
            counter: NicCounter {
                mask: u64::MAX >> 1,
                khz: 156_250,
            },
            start: 77,
            ppm: -1_000_000,
        };
        let readings = [clock.reading(SECOND), clock.reading(2 * SECOND)];
        let fit = NicFit::new(clock.counter, &readings, &SCALE).unwrap();
        assert!(fit.measured_hz() == 0.0 && fit.was_contradicted());
    }

    #[test]
    fn prompt_polls_narrow_wide_readings_and_a_wrong_stamp_is_ignored() {
        const MS: i64 = 1_000_000;
        let clock = TrueClock {
            counter: NicCounter {
                mask: u32::MAX.into(),
                khz: 1_000_000,
            },
            start: 0,
            ppm: 100,
        };
        // The counter is read at the very start of each 3 us.
        let reading = |ns: i64| Reading {
            before: Ticks(ns as u64 - 100),
            after: Ticks(ns as u64 + 2900),
            ..clock.reading(ns)
        };
        let readings: Vec<_> = (10..=100).map(|step| reading(step * 100 * MS)).collect();
        let fit = NicFit::new(clock.counter, &readings, &SCALE).unwrap();
        let mut limits = fit.limits(HostNs::new(SECOND), HostNs::new(10 * SECOND));
        for at in (1000..10_000).map(|step| step * MS) {
            let error = if at == 5 * SECOND { 65_536 } else { 0 };
            limits.offer(StampSpan {
                earliest_ns: HostNs::new(at - 4000),
                stamp: NicTicks(clock.at(at + error)),
                latest_ns: HostNs::new(at + 300),
            });
        }
        let narrowed = limits.narrowed_fit(Estimate::Middle).unwrap();
        for truth in (1000..10_000).step_by(7).map(|step| step * MS) {
            let [wide, narrow] = [&fit, &narrowed]
                .map(|fit| fit.locate(NicTicks(clock.at(truth)), HostNs::new(truth + 300)));
            assert!(
                wide.bound_ns > 1500.0 && narrow.bound_ns < 600.0,
                "{narrow:?}"
            );
            assert!((narrow.ns.get() - truth).abs() as f64 <= narrow.bound_ns);
        }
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
