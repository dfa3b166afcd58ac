//! Made-up timelines, whose true offset is known at every moment.

use proptest::prelude::*;

use super::*;
use crate::clock::{Bracket, HostNs, Monotonic, RunNs, RunTimeline, TightestLimits, TimeWindows};

const MS: i64 = 1_000_000;
const SECOND: i64 = 1000 * MS;
const MINUTE: i64 = 60 * SECOND;
const MAX_DRIFT: f64 = 500e-6;

type PeerFit = Fit<Monotonic, RunTimeline>;
type Limit = ClockLimit<Monotonic, RunTimeline>;

/// A clock that gains `ppm`, and whose rate swings by `swing_ppm` each way in two minutes.
#[derive(Clone, Copy, Debug)]
struct OtherClock {
    ppm: f64,
    swing_ppm: f64,
}

const STEADY: OtherClock = OtherClock {
    ppm: 80.0,
    swing_ppm: 0.0,
};

impl OtherClock {
    fn at(self, ours: i64) -> HostNs {
        let radian = 2.0 * MINUTE as f64 / std::f64::consts::TAU;
        let swing = self.swing_ppm * radian * (ours as f64 / radian).sin();
        HostNs::new(3600 * SECOND + ours + ((self.ppm * ours as f64 + swing) / 1e6) as i64)
    }

    fn probe(self, at: i64, there: i64, back: i64) -> Bracket<Monotonic, RunTimeline> {
        Bracket {
            before: RunNs::new(at - there),
            other: self.at(at),
            after: RunNs::new(at + back),
        }
    }

    /// A message to the other host, or from it, that is there at `at`.
    fn message(self, edge: Edge, at: i64, delay: i64) -> Limit {
        self.probe(at, delay, delay).limits()[edge as usize]
    }

    /// The largest error and the largest bound at a thousand times of a run, each error checked against its bound.
    #[track_caller]
    fn worst(self, fit: &PeerFit, length: i64) -> (i64, f64) {
        let mut worst = (0, 0.0f64);
        for at in (0..=1000).map(|step| length / 1000 * step) {
            let located = fit.locate(self.at(at));
            let error = (located.ns.get() - at).abs();
            assert!(
                error as f64 <= located.bound_ns + 1.0,
                "{located:?} at {at}"
            );
            worst = (worst.0.max(error), worst.1.max(located.bound_ns));
        }
        worst
    }
}

/// The fit from the probes alone, and from the messages too.
fn fits(
    probes: &[Bracket<Monotonic, RunTimeline>],
    messages: impl IntoIterator<Item = Limit>,
    estimate: Estimate,
) -> (PeerFit, Option<PeerFit>) {
    let probed = Fit::through(probes, MAX_DRIFT).unwrap();
    let windows = TimeWindows::new(probes[0].other, probes[probes.len() - 1].other);
    let mut tightest = TightestLimits::new(&probed, windows);
    for message in messages {
        tightest.offer(message);
    }
    let mut limits = tightest.into_limits();
    assert!(limits.len() <= 2 * 4096);
    limits.extend(probes.iter().flat_map(Bracket::limits));
    let narrowed = probed.narrowed(&limits, MAX_DRIFT, estimate);
    (probed, narrowed)
}

fn every(interval: i64, length: i64) -> impl Iterator<Item = i64> + Clone {
    (1..=length / interval).map(move |step| step * interval)
}

/// A good probe before the run, and one of these delays every 2 s of a minute.
fn probes_of(clock: OtherClock, there: i64, back: i64) -> Vec<Bracket<Monotonic, RunTimeline>> {
    let later = every(2 * SECOND, MINUTE).map(|at| clock.probe(at, there, back));
    [clock.probe(0, 1500, 1500)]
        .into_iter()
        .chain(later)
        .collect()
}

/// Messages every millisecond, of which one in 50 meets no queue.
fn mostly_queued(clock: OtherClock, edge: Edge) -> impl Iterator<Item = Limit> {
    let delay = |at: i64| if at % (50 * MS) == 0 { 1500 } else { 9 * MS };
    every(MS, MINUTE).map(move |at| clock.message(edge, at, delay(at)))
}

#[test]
fn a_loaded_minute_has_a_bound_within_twice_an_idle_ones() {
    let idle = Fit::through(&probes_of(STEADY, 1500, 1500), MAX_DRIFT).unwrap();
    let (_, idle_bound) = STEADY.worst(&idle, MINUTE);
    let both = [Edge::Earliest, Edge::Latest];
    // Probes that are slow both ways, and probes that are slow only in the direction that has messages.
    for (back, edges) in [(30 * MS, &both[..]), (1500, &both[..1])] {
        let messages = edges.iter().flat_map(|&edge| mostly_queued(STEADY, edge));
        let probes = probes_of(STEADY, 30 * MS, back);
        let (probed, narrowed) = fits(&probes, messages, Estimate::Middle);
        assert!(STEADY.worst(&probed, MINUTE).1 > 10e6);
        let narrowed = narrowed.unwrap();
        let (_, bound) = STEADY.worst(&narrowed, MINUTE);
        assert!(bound <= 2.0 * idle_bound, "{bound} against {idle_bound}");
        assert!((narrowed.drift().0 - 80e-6).abs() < 0.2e-6);
    }
}

#[test]
fn a_queue_in_one_direction_does_not_move_the_fit() {
    let mut probes = probes_of(STEADY, 20 * MS, 1500);
    probes.push(STEADY.probe(MINUTE + MS, 1500, 1500));
    let queued = every(MS, MINUTE).map(|at| STEADY.message(Edge::Earliest, at, 20 * MS));
    let replies = mostly_queued(STEADY, Edge::Latest);
    let (_, narrowed) = fits(&probes, queued.chain(replies), Estimate::Middle);
    let (error, bound) = STEADY.worst(&narrowed.unwrap(), MINUTE);
    assert!(error <= 10 && bound <= 61_700.0, "{error} {bound}");
}

#[test]
fn messages_follow_a_drift_that_changes_by_more_than_distant_probes_allow_for() {
    let clock = OtherClock {
        swing_ppm: 10.0,
        ..STEADY
    };
    let probes = [0, MINUTE].map(|at| clock.probe(at, 1500, 1500));
    let messages = mostly_queued(clock, Edge::Earliest).chain(mostly_queued(clock, Edge::Latest));
    let (probed, narrowed) = fits(&probes, messages, Estimate::Middle);
    let halfway = probed.locate(clock.at(MINUTE / 2));
    assert!((halfway.ns.get() - MINUTE / 2).abs() as f64 > halfway.bound_ns);
    assert!(clock.worst(&narrowed.unwrap(), MINUTE).1 < 3000.0);
}

#[test]
fn a_jump_that_the_probes_take_for_drift_contradicts_the_messages() {
    let jumped = |limit: Limit| ClockLimit {
        other: limit.other
            + if limit.ours.get() > SECOND {
                300_000
            } else {
                0
            },
        ..limit
    };
    let probes = [0, 2 * SECOND].map(|at| Bracket {
        other: jumped(STEADY.message(Edge::Latest, at, 0)).other,
        ..STEADY.probe(at, 1500, 1500)
    });
    let messages: Vec<Limit> = every(MS, 2 * SECOND)
        .map(|at| jumped(STEADY.message(Edge::Earliest, at, 1500)))
        .collect();
    let (probed, narrowed) = fits(&probes, messages.clone(), Estimate::Middle);
    assert!(!probed.was_contradicted() && narrowed.is_none());
    assert!(probed.worst_miss_ns(&messages) > 100_000.0);
}

#[test]
fn the_latest_estimate_keeps_to_the_tight_edge() {
    let probes = [MS, MINUTE].map(|at| STEADY.probe(at, MS, 300));
    let messages = mostly_queued(STEADY, Edge::Latest);
    let (_, narrowed) = fits(&probes, messages, Estimate::Latest);
    let (error, _) = STEADY.worst(&narrowed.unwrap(), MINUTE);
    assert!(error <= 1502, "{error}");
}

fn delays() -> impl Strategy<Value = i64> {
    prop_oneof![1..3000i64, 1..300_000i64, 1..30 * MS]
}

proptest! {
    #![proptest_config(crate::seeded_cases(200))]

    #[test]
    fn the_truth_lies_within_the_narrowed_bound(
        length in prop_oneof![MS..SECOND, SECOND..10 * MINUTE, MINUTE..6000 * MINUTE],
        ppm in -400.0..400.0f64,
        swing_ppm in 0.0..0.9f64,
        probes in prop::collection::vec((delays(), delays()), 2..20),
        messages in prop::collection::vec((0.0..1.0f64, any::<bool>(), delays()), 0..300),
        estimate in prop_oneof![Just(Estimate::Middle), Just(Estimate::Latest)],
    ) {
        let clock = OtherClock { ppm, swing_ppm };
        let interval = length / (probes.len() as i64 - 1);
        let probes: Vec<_> = (0..).zip(probes).map(|(step, (there, back))| clock.probe(step * interval, there, back)).collect();
        let messages = messages.into_iter().map(|(share, is_outgoing, delay)| {
            let edge = if is_outgoing { Edge::Earliest } else { Edge::Latest };
            clock.message(edge, (length as f64 * share) as i64, delay)
        });
        let (_, narrowed) = fits(&probes, messages, estimate);
        clock.worst(&narrowed.unwrap(), length);
    }

    #[test]
    fn no_limits_panic_the_narrowing(limits in prop::collection::vec(any::<(i64, i64, bool)>(), 0..6), at: i64) {
        let probe = STEADY.probe(0, 1000, 1000);
        let limit = |(other, ours, is_latest)| ClockLimit {
            other: HostNs::new(other),
            ours: RunNs::new(ours),
            edge: if is_latest { Edge::Latest } else { Edge::Earliest },
        };
        let has_limits = !limits.is_empty();
        for estimate in [Estimate::Middle, Estimate::Latest] {
            let (_, narrowed) = fits(&[probe], limits.iter().copied().map(limit), estimate);
            prop_assert!(has_limits || narrowed.is_some());
            let _ = narrowed.map(|fit| fit.inverse().locate(RunNs::new(at)));
        }
    }
}
