//! The server's clock against the client's, from the probes and then from the run's messages.

use super::causality::offer_peer_limits;
use super::{ClockMapping, MappingKind};
use crate::clock::{
    Bracket, Estimate, Fit, Monotonic, PeerTicks, Reading, RunTimeline, Ticks, TightestLimits,
    TimeWindows,
};
use crate::plan::{Plan, Timestamps};
use crate::trace::rows::EndView;
use crate::trace::{ClockMethod, PeerClock, Recording, WarningKind};

/// The largest drift assumed between two hosts' clocks.
const MAX_DRIFT: f64 = 500e-6;
/// A message may break the probes' bound by this much without a warning, since the counters of one
/// host's cores can differ a little.
const MAX_MISS_NS: f64 = 1000.0;

pub(in crate::trace) struct ProbedClock {
    probes: Vec<Bracket<Monotonic, RunTimeline>>,
    fit: Fit<Monotonic, RunTimeline>,
}

impl ProbedClock {
    /// Returns `None` if no probe relates the two clocks.
    pub fn new(
        reference: &Recording,
        other: &Recording,
        probes: &[Reading<PeerTicks>],
    ) -> Option<Self> {
        let ours = ClockMapping::of_reference(reference);
        let bracket = |probe: &Reading<PeerTicks>| Bracket {
            before: ours.at(probe.before),
            other: other.manifest.scale.ns(Ticks(probe.value.0)),
            after: ours.at(probe.after),
        };
        let probes: Vec<_> = probes.iter().map(bracket).collect();
        Some(Self {
            fit: Fit::allowing_for_jumps(&probes, MAX_DRIFT)?,
            probes,
        })
    }

    pub fn mapping(&self, other: &Recording) -> ClockMapping {
        ClockMapping {
            scale: other.manifest.scale,
            kind: MappingKind::Probed(self.fit.clone()),
        }
    }

    /// Narrows the fit with the fastest messages and probes of each direction. They can also show
    /// a jump that the probes alone do not.
    pub fn narrow(&mut self, plan: &Plan, reference: &EndView, other: &EndView) {
        if self.fit.was_contradicted() {
            return;
        }
        let [started, ended] = other.recording.span();
        let mut tightest = TightestLimits::new(&self.fit, TimeWindows::new(started, ended));
        // Without timestamps, the journals hold no true times of posts.
        if plan.timestamps != Timestamps::Off {
            offer_peer_limits(plan, reference, other, &mut tightest);
        }
        let mut limits = tightest.into_limits();
        limits.extend(self.probes.iter().flat_map(Bracket::limits));
        match self.fit.narrowed(&limits, MAX_DRIFT, Estimate::Middle) {
            Some(narrowed) => self.fit = narrowed,
            None if self.fit.worst_miss_ns(&limits) > MAX_MISS_NS => {
                self.fit = self
                    .fit
                    .clone()
                    .after_a_jump(&self.probes, &limits, MAX_DRIFT);
            }
            None => {}
        }
    }

    /// What the summary says of the two clocks, once `other` has its final mapping.
    pub fn describe(&self, other: &EndView, warnings: &mut Vec<WarningKind>) -> PeerClock {
        let [started, ended] = other.recording.span();
        let has_jumped = self.fit.was_contradicted();
        warnings.extend(has_jumped.then_some(WarningKind::ClockJumped));
        let mut clock = PeerClock {
            probes: self.probes.len() as u32,
            ..PeerClock::default()
        };
        if let MappingKind::Synced { .. } = other.timeline.kind {
            clock.method = Some(ClockMethod::Synced);
            warnings.extend(other.timeline.check_against(&self.probes));
            return clock;
        }
        clock.method = Some(ClockMethod::Probes);
        clock.offset_bound_ns = Some(self.fit.worst_bound_ns(started, ended).ceil() as i64);
        if !has_jumped {
            let (drift, drift_bound) = self.fit.drift();
            clock.drift_ppm = Some(drift * 1e6);
            clock.drift_bound_ppm = Some(drift_bound * 1e6);
        }
        clock
    }
}
