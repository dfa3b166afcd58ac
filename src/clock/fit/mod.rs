//! Maps another clock onto ours, with a bound on the error.
//!
//! Each bracket confines the offset between the clocks to an interval. The fit interpolates
//! linearly from one narrow bracket to the next, so it follows drift. Wide brackets, caused by load
//! or a changed path, are often asymmetric, so they are used only to check the fit. `narrowing/`
//! then makes use of their tight edges, and of any other one-sided limits.

mod limits;
mod narrowing;

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use self::limits::{ClockLimit, Edge, TightestLimits, TimeWindows};
pub use self::narrowing::Estimate;
use super::{Clock, Nanos};

/// Clock `From` read `other` at some moment between `before` and `after` on clock `To`, which is called ours.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bracket<From, To> {
    pub before: Nanos<To>,
    pub other: Nanos<From>,
    pub after: Nanos<To>,
}

impl<From: Clock, To: Clock> Bracket<From, To> {
    fn width(&self) -> i64 {
        self.after - self.before
    }
}

/// The difference between readings of two different clocks. The types forbid this outside a fit.
fn offset_between<From: Clock, To: Clock>(other: Nanos<From>, ours: Nanos<To>) -> i64 {
    ours.get().wrapping_sub(other.get())
}

/// A time and the bound on its error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Located<C> {
    pub ns: Nanos<C>,
    pub bound_ns: f64,
}

/// How much a clock's rate may wander, with temperature, between one bracket and the next.
const WANDER: f64 = 2e-6;

/// A point of the piecewise linear fit. When the other clock reads `at`, our clock minus the other
/// lies within `bound` of `offset`.
#[derive(Clone, Copy, Debug)]
struct Knot<From> {
    at: Nanos<From>,
    offset: f64,
    bound: f64,
}

/// The segment of the last lookup. Times come mostly in order, so the next one usually hits it too.
/// No result depends on it, but threads that shared one would keep undoing each other's.
#[derive(Debug, Default)]
struct LastSegment(AtomicUsize);

impl Clone for LastSegment {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// A clone shares the knots, so each thread can have its own.
#[derive(Clone, Debug)]
pub struct Fit<From, To> {
    /// The knots' offsets are relative to this one, so that an `f64` resolves single nanoseconds.
    base: i64,
    knots: Arc<[Knot<From>]>,
    /// The offset's change per nanosecond, used to extrapolate beyond the first and last knots.
    slope: f64,
    /// The bound on the error of `slope`.
    slope_bound: f64,
    contradicted: bool,
    /// Added to every bound if a clock has jumped.
    jump_bound: f64,
    last_segment: LastSegment,
    to: PhantomData<To>,
}

impl<From: Clock, To: Clock> Fit<From, To> {
    /// `max_drift` is how far the clocks' rates can differ, such as 500e-6. Needs at least one bracket.
    pub fn through(brackets: &[Bracket<From, To>], max_drift: f64) -> Option<Self> {
        let mut brackets: Vec<Bracket<From, To>> = brackets
            .iter()
            .copied()
            .filter(|bracket| bracket.width() >= 0)
            .collect();
        brackets.sort_by_key(|bracket| (bracket.other, bracket.width()));
        brackets.dedup_by_key(|bracket| bracket.other);
        let narrowest = *brackets.iter().min_by_key(|bracket| bracket.width())?;
        let base = offset_between(narrowest.other, narrowest.before);
        let knot = |bracket: &Bracket<From, To>| {
            let min_offset = offset_between(bracket.other, bracket.before).wrapping_sub(base);
            let half_width = bracket.width() as f64 / 2.0;
            Knot {
                at: bracket.other,
                offset: min_offset as f64 + half_width,
                bound: half_width,
            }
        };
        let max_narrow_bound = narrowest.width() as f64 + 100.0;
        let (mut narrow_knots, wide_knots): (Vec<Knot<From>>, Vec<Knot<From>>) = brackets
            .iter()
            .map(knot)
            .partition(|knot| knot.bound <= max_narrow_bound);
        if let Some(tightened) = tighten(&narrow_knots, max_drift) {
            narrow_knots = tightened;
        }
        let mut fit = Self::from_knots(base, narrow_knots, max_drift);

        // Where the fit lies outside a wide bracket, add a knot at the bracket's nearest edge.
        let all: Vec<Knot<From>> = brackets.iter().map(knot).collect();
        let mut contradicted = tighten(&all, max_drift).is_none();
        let mut corrections = Vec::new();
        for wide in &wide_knots {
            let (offset, bound) = fit.offset_at(wide.at);
            let nearest = offset.clamp(wide.offset - wide.bound, wide.offset + wide.bound);
            let missed_by = (nearest - offset).abs();
            contradicted |= missed_by > bound;
            let bound = if missed_by > bound {
                2.0 * wide.bound
            } else {
                (bound - missed_by).min(2.0 * wide.bound)
            };
            if missed_by > 0.0 {
                corrections.push(Knot {
                    at: wide.at,
                    offset: nearest,
                    bound,
                });
            }
        }
        if !corrections.is_empty() {
            let mut knots = [&fit.knots[..], &corrections].concat();
            knots.sort_by_key(|knot| knot.at);
            fit = Self::from_knots(base, knots, max_drift);
        }
        Some(Self {
            contradicted,
            ..fit
        })
    }

    /// Like [`Fit::through`], but allows for a clock that has jumped, which shows as brackets that
    /// contradict each other.
    pub fn allowing_for_jumps(brackets: &[Bracket<From, To>], max_drift: f64) -> Option<Self> {
        let fit = Self::through(brackets, max_drift)?;
        Some(if fit.contradicted {
            fit.after_a_jump(brackets, &[], max_drift)
        } else {
            fit
        })
    }

    /// This fit of `brackets`, for a clock that is known to have jumped. The time of the jump is
    /// unknown, so every bound is widened to cover all the offsets that the brackets show, and
    /// whatever `limits` need beyond that.
    #[must_use]
    pub fn after_a_jump(
        self,
        brackets: &[Bracket<From, To>],
        limits: &[ClockLimit<From, To>],
        max_drift: f64,
    ) -> Self {
        let offset = |ours: Nanos<To>, bracket: &Bracket<From, To>| {
            offset_between(bracket.other, ours).wrapping_sub(self.base) as f64
        };
        let lowest = brackets
            .iter()
            .map(|bracket| offset(bracket.before, bracket))
            .fold(f64::MAX, f64::min);
        let highest = brackets
            .iter()
            .map(|bracket| offset(bracket.after, bracket))
            .fold(f64::MIN, f64::max);
        let longest_gap = brackets
            .windows(2)
            .map(|pair| (pair[1].after - pair[0].before).unsigned_abs())
            .max()
            .unwrap_or(0);
        let jump_bound = highest - lowest + longest_gap as f64 * max_drift;
        // The measured slope includes the jump, so it is no estimate of the drift.
        Self {
            jump_bound: jump_bound + self.worst_miss_ns(limits),
            slope: 0.0,
            slope_bound: max_drift,
            contradicted: true,
            ..self
        }
    }

    fn from_knots(base: i64, knots: Vec<Knot<From>>, max_drift: f64) -> Self {
        let first = knots[0];
        let last = knots[knots.len() - 1];
        let span = (last.at - first.at) as f64;
        let mut min_slope = -max_drift;
        let mut max_slope = max_drift;
        if span > 0.0 {
            let measured = (last.offset - first.offset) / span;
            let error = (first.bound + last.bound) / span;
            if measured.abs() - error <= max_drift {
                min_slope = min_slope.max(measured - error);
                max_slope = max_slope.min(measured + error);
            } else {
                min_slope = measured - error;
                max_slope = measured + error;
            }
        }
        let slope = (min_slope + max_slope) / 2.0;
        let slope_bound = (max_slope - min_slope) / 2.0;
        Self {
            base,
            knots: knots.into(),
            slope,
            slope_bound,
            contradicted: false,
            jump_bound: 0.0,
            to: PhantomData,
            last_segment: LastSegment::default(),
        }
    }

    /// The knots at both ends of segment `index`, if `at` lies in it.
    #[inline(always)]
    fn segment(&self, index: usize, at: Nanos<From>) -> Option<&[Knot<From>; 2]> {
        let ends = self.knots.get(index..)?.first_chunk::<2>()?;
        (ends[0].at <= at && at < ends[1].at).then_some(ends)
    }

    #[inline(always)]
    fn offset_at(&self, at: Nanos<From>) -> (f64, f64) {
        match self.segment(self.last_segment.0.load(Ordering::Relaxed), at) {
            Some(ends) => Self::interpolate(ends, at),
            None => self.search_offset_at(at),
        }
    }

    #[inline(never)]
    fn search_offset_at(&self, at: Nanos<From>) -> (f64, f64) {
        let index = (self.knots.partition_point(|knot| knot.at <= at)).saturating_sub(1);
        self.last_segment.0.store(index, Ordering::Relaxed);
        if let Some(ends) = self.segment(index, at) {
            return Self::interpolate(ends, at);
        }
        let nearest = self.knots[index];
        let distance = (at - nearest.at) as f64;
        (
            nearest.offset + distance * self.slope,
            nearest.bound + distance.abs() * (self.slope_bound + WANDER),
        )
    }

    #[inline(always)]
    fn interpolate([from, to]: &[Knot<From>; 2], at: Nanos<From>) -> (f64, f64) {
        let behind = (at - from.at) as f64;
        let ahead = (to.at - at) as f64;
        let fraction = behind / (behind + ahead);
        let bound = from.bound + (to.bound - from.bound) * fraction + behind.min(ahead) * WANDER;
        (from.offset + (to.offset - from.offset) * fraction, bound)
    }

    /// Our time when the other clock read `other`.
    #[inline(always)]
    pub fn locate(&self, other: Nanos<From>) -> Located<To> {
        let (offset, bound) = self.offset_at(other);
        // The extra nanosecond in the bound covers rounding to whole nanoseconds.
        Located {
            ns: Nanos::new(other.get()) + self.base + offset as i64,
            bound_ns: bound + self.jump_bound + 1.0,
        }
    }

    /// The same fit, from our clock to the other.
    #[must_use]
    pub fn inverse(&self) -> Fit<To, From> {
        let flip = |knot: &Knot<From>| Knot {
            at: self.locate(knot.at).ns,
            offset: -knot.offset,
            bound: knot.bound,
        };
        let mut knots: Vec<Knot<To>> = self.knots.iter().map(flip).collect();
        knots.sort_by_key(|knot| knot.at);
        let slope = -self.slope / (1.0 + self.slope);
        Fit {
            base: self.base.wrapping_neg(),
            knots: knots.into(),
            slope,
            slope_bound: self.slope_bound,
            contradicted: self.contradicted,
            jump_bound: self.jump_bound,
            last_segment: LastSegment::default(),
            to: PhantomData,
        }
    }

    /// How much faster the other clock runs, as a fraction, and that figure's bound.
    pub fn drift(&self) -> (f64, f64) {
        (-self.slope / (1.0 + self.slope), self.slope_bound)
    }

    /// The largest bound from `first` to `last` on the other clock.
    pub fn worst_bound_ns(&self, first: Nanos<From>, last: Nanos<From>) -> f64 {
        let middles = self
            .knots
            .windows(2)
            .map(|ends| ends[0].at + (ends[1].at - ends[0].at) / 2);
        let inside = self
            .knots
            .iter()
            .map(|knot| knot.at)
            .chain(middles)
            .filter(|at| (first..=last).contains(at));
        inside
            .chain([first, last])
            .map(|at| self.locate(at).bound_ns)
            .fold(0.0, f64::max)
    }

    /// Whether the brackets imply more than the maximum drift, or one lay outside the fit's bound.
    /// A clock jump causes both.
    pub fn was_contradicted(&self) -> bool {
        self.contradicted
    }
}

/// Narrows each knot's interval to what its neighbours and `max_drift` allow. Without this, the
/// noise of two brackets close in time would look like a large drift and stretch every interval
/// between them. Returns `None` if the knots imply more than `max_drift`.
fn tighten<From: Clock>(knots: &[Knot<From>], max_drift: f64) -> Option<Vec<Knot<From>>> {
    let mut ranges: Vec<(f64, f64)> = knots
        .iter()
        .map(|knot| (knot.offset - knot.bound, knot.offset + knot.bound))
        .collect();
    let forwards = (1..knots.len()).map(|index| (index - 1, index));
    let backwards = (1..knots.len()).rev().map(|index| (index, index - 1));
    for (from, to) in forwards.chain(backwards) {
        let max_change = (knots[to].at - knots[from].at).unsigned_abs() as f64 * max_drift;
        ranges[to] = (
            ranges[to].0.max(ranges[from].0 - max_change),
            ranges[to].1.min(ranges[from].1 + max_change),
        );
    }
    let narrowed = |(knot, &(min, max)): (&Knot<From>, &(f64, f64))| {
        (min <= max).then_some(Knot {
            at: knot.at,
            offset: (min + max) / 2.0,
            bound: (max - min) / 2.0,
        })
    };
    knots.iter().zip(&ranges).map(narrowed).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::clock::{HostNs, Monotonic, RunNs, RunTimeline};

    const SECOND: i64 = 1_000_000_000;
    const HOUR: i64 = 3600 * SECOND;

    /// A clock an hour ahead of ours that gains `ppm`.
    fn other_clock(ours: i64, ppm: i64) -> HostNs {
        HostNs::new(HOUR) + ours + (i128::from(ours) * i128::from(ppm) / 1_000_000) as i64
    }

    fn probe(at: i64, there: i64, back: i64, ppm: i64) -> Bracket<Monotonic, RunTimeline> {
        Bracket {
            before: RunNs::new(at - there),
            other: other_clock(at, ppm),
            after: RunNs::new(at + back),
        }
    }

    #[test]
    fn even_probes_give_the_offset_and_the_drift() {
        let fit = Fit::through(
            &[
                probe(0, 1000, 1000, 100),
                probe(10 * SECOND, 1000, 1000, 100),
            ],
            500e-6,
        )
        .unwrap();
        let located = fit.locate(other_clock(SECOND, 100));
        assert_eq!(
            (located.ns.get(), located.bound_ns.round()),
            (SECOND, 1000.0 + 2000.0 + 1.0)
        );
        assert!((fit.drift().0 - 100e-6).abs() < 1e-12);
        assert!(
            (fit.inverse().locate(RunNs::new(7 * SECOND)).ns - other_clock(7 * SECOND, 100)).abs()
                <= 1
        );
    }

    #[test]
    fn a_path_that_became_slow_one_way_does_not_move_the_fit() {
        let probes = [
            probe(0, 1000, 1000, 0),
            probe(5 * SECOND, 20_000_000, 1000, 0),
        ];
        let fit = Fit::through(&probes, 500e-6).unwrap();
        let located = fit.locate(other_clock(4 * SECOND, 0));
        assert_eq!(located.ns.get(), 4 * SECOND);
        assert!(
            located.bound_ns > 2_000_000.0,
            "with the drift unknown, the bound grows"
        );
        assert!(!fit.was_contradicted());
    }

    #[test]
    fn a_jump_seen_only_by_a_wide_probe_is_reported() {
        let jumped = Bracket {
            other: other_clock(SECOND, 0) + SECOND,
            ..probe(SECOND, 50_000, 50_000, 0)
        };
        let fit = Fit::through(&[probe(0, 1000, 1000, 0), jumped], 500e-6).unwrap();
        assert!(fit.was_contradicted());
        assert!((fit.locate(jumped.other).ns.get() - SECOND).abs() <= 50_000);
    }

    #[test]
    fn two_narrow_probes_that_need_too_much_drift_show_a_jump() {
        let jumped = |by: i64| Bracket {
            other: other_clock(SECOND, 0) + by,
            ..probe(SECOND, 1000, 1000, 0)
        };
        let is_contradicted = |by| {
            Fit::allowing_for_jumps(&[probe(0, 1000, 1000, 0), jumped(by)], 500e-6)
                .unwrap()
                .was_contradicted()
        };
        assert_eq!(
            [-20_000_000, -499_000, 499_000, 504_000].map(is_contradicted),
            [true, false, false, true]
        );
    }

    #[test]
    fn noise_in_a_short_run_is_not_taken_for_drift() {
        let fit = Fit::through(
            &[probe(0, 9000, 1000, 0), probe(100_000, 1000, 9000, 0)],
            500e-6,
        )
        .unwrap();
        let length = fit.locate(other_clock(100_000, 0)).ns - fit.locate(other_clock(0, 0)).ns;
        assert!((length - 100_000).abs() <= 51, "{length}");
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn the_truth_lies_within_the_bound_for_up_to_100_hours(
            length in prop_oneof![1_000_000..SECOND, SECOND..100 * HOUR],
            ppm in -400i64..400,
            delays in prop::collection::vec((1..3000i64, prop_oneof![4 => 1..3000i64, 1 => 1..30_000_000i64]), 1..40),
            fraction in -0.1..1.1f64,
        ) {
            let at = |index: usize| length / delays.len() as i64 * index as i64;
            let probes: Vec<_> = delays.iter().enumerate().map(|(index, &(there, back))| probe(at(index), there, back, ppm)).collect();
            let fit = Fit::through(&probes, 500e-6).unwrap();
            let truth = (length as f64 * fraction) as i64;
            let located = fit.locate(other_clock(truth, ppm));
            prop_assert!((located.ns.get() - truth).abs() as f64 <= located.bound_ns + 1.0, "{located:?} for {truth}");
            prop_assert!(!fit.was_contradicted());
        }

        #[test]
        fn the_truth_lies_within_the_bound_on_both_sides_of_a_jump(
            ppm in -400i64..400,
            delays in prop::collection::vec((1..3000i64, prop_oneof![1..3000i64, 1..3_000_000i64]), 2..8),
            jump in prop_oneof![20_000_000..SECOND, SECOND..HOUR, -HOUR..-SECOND, -SECOND..-20_000_000],
            jump_share in 0.01..0.99f64,
            fraction in -0.1..1.1f64,
        ) {
            let length = 2 * SECOND * (delays.len() as i64 - 1);
            let jumped_clock = |at: i64| other_clock(at, ppm) + if at as f64 > length as f64 * jump_share { jump } else { 0 };
            let probes: Vec<_> = (0..).step_by(2 * SECOND as usize).zip(&delays)
                .map(|(at, &(there, back))| Bracket { other: jumped_clock(at), ..probe(at, there, back, ppm) })
                .collect();
            let fit = Fit::allowing_for_jumps(&probes, 500e-6).unwrap();
            prop_assert!(fit.was_contradicted());
            let truth = (length as f64 * fraction) as i64;
            let located = fit.locate(jumped_clock(truth));
            prop_assert!((located.ns.get() - truth).abs() as f64 <= located.bound_ns, "{located:?} for {truth}");
        }

        #[test]
        fn no_brackets_panic_the_fit(brackets in prop::collection::vec(any::<(i64, i64, i64)>(), 0..6), at: i64) {
            let brackets: Vec<_> = brackets.into_iter().map(|(before, other, after)| Bracket { before: RunNs::new(before), other: HostNs::new(other), after: RunNs::new(after) }).collect();
            let fit = Fit::allowing_for_jumps(&brackets, 500e-6);
            prop_assert_eq!(fit.is_some(), brackets.iter().any(|bracket| bracket.width() >= 0));
            let _ = fit.map(|fit| (fit.locate(Nanos::new(at)), fit.inverse().locate(Nanos::new(at)), fit.worst_bound_ns(Nanos::new(0), Nanos::new(at))));
        }
    }
}
