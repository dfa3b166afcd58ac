//! Puts an end's times on the run's timeline.

use super::stamps::realtime_fit;
use super::{ClockMethod, PeerClock, Recording, WarningKind};
use crate::clock::{
    Bracket, Fit, HostNs, HostScale, Monotonic, PeerTicks, Reading, Realtime, RunNs, RunTimeline,
    Ticks,
};

/// The largest drift assumed between two hosts' clocks.
const MAX_DRIFT: f64 = 500e-6;
/// With `--clocks-synced`, a probe's echo may fall this far outside its round trip without a
/// warning.
const MAX_SYNC_ERROR_NS: i64 = 1000;

#[derive(Clone)]
enum MappingKind {
    /// For the reference end, whose clock defines the timeline, or for an end in the same process.
    Same {
        zero: HostNs,
    },
    Probed(Fit<Monotonic, RunTimeline>),
    /// Through each end's CLOCK_REALTIME. `from_realtime` maps to the client's clock, which `zero`
    /// is on.
    Synced {
        to_realtime: Fit<Monotonic, Realtime>,
        from_realtime: Fit<Realtime, Monotonic>,
        zero: HostNs,
    },
}

#[derive(Clone)]
pub(super) struct ClockMapping {
    scale: HostScale,
    kind: MappingKind,
}

/// A time on the run's timeline.
#[derive(Clone, Copy)]
pub(super) struct Placed {
    pub ns: RunNs,
    /// The bound on its error. Unknown with `--clocks-synced`.
    pub bound_ns: Option<f64>,
}

/// How the server's clock is related to the client's.
pub enum PeerClockSource<'a> {
    SameProcess,
    Probes(&'a [Reading<PeerTicks>]),
}

impl ClockMapping {
    /// The mapping for the reference end, whose clock defines the timeline. The timeline starts
    /// when that end's polling loops did.
    pub fn of_reference(reference: &Recording) -> Self {
        let scale = reference.manifest.scale;
        Self {
            scale,
            kind: MappingKind::Same {
                zero: scale.ns(reference.manifest.started),
            },
        }
    }

    /// The mapping for the other end. Returns `None` if no reading relates the two clocks.
    pub fn of_other(
        reference: &Recording,
        other: &Recording,
        link: &PeerClockSource,
        is_synced: bool,
        warnings: &mut Vec<WarningKind>,
    ) -> Option<(Self, PeerClock)> {
        let ours = Self::of_reference(reference);
        let PeerClockSource::Probes(probes) = link else {
            let clock = PeerClock {
                method: Some(ClockMethod::Shared),
                offset_ns: Some(0),
                offset_bound_ns: Some(0),
                drift_ppm: Some(0.0),
                drift_bound_ppm: Some(0.0),
                ..PeerClock::default()
            };
            return Some((ours, clock));
        };

        let scale = other.manifest.scale;
        let bracket = |probe: &Reading<PeerTicks>| Bracket {
            before: ours.at(probe.before),
            other: scale.ns(Ticks(probe.value.0)),
            after: ours.at(probe.after),
        };
        let brackets: Vec<_> = probes.iter().map(bracket).collect();
        let fit = Fit::allowing_for_jumps(&brackets, MAX_DRIFT)?;
        if fit.was_contradicted() {
            warnings.push(WarningKind::ClockJumped);
        }
        let zero = ours.host_ns(reference.manifest.started);
        let started = scale.ns(other.manifest.started);
        let mut clock = PeerClock {
            probes: brackets.len() as u32,
            ..PeerClock::default()
        };
        let kind = if is_synced {
            clock.method = Some(ClockMethod::Synced);
            MappingKind::Synced {
                to_realtime: realtime_fit(other)?.inverse(),
                from_realtime: realtime_fit(reference)?,
                zero,
            }
        } else {
            clock.method = Some(ClockMethod::Probes);
            if !fit.was_contradicted() {
                let (drift, drift_bound) = fit.drift();
                clock.drift_ppm = Some(drift * 1e6);
                clock.drift_bound_ppm = Some(drift_bound * 1e6);
            }
            let bound_ns = fit.worst_bound_ns(started, scale.ns(other.manifest.ended));
            clock.offset_bound_ns = Some(bound_ns.ceil() as i64);
            MappingKind::Probed(fit)
        };
        let theirs = Self { scale, kind };
        // The offset is by definition the difference between the two ends' readings of one moment.
        clock.offset_ns = Some(started - (zero + theirs.place(started).ns.get()));
        if is_synced && let Some(warning) = theirs.check_against(&brackets) {
            warnings.push(warning);
        }
        Some((theirs, clock))
    }

    /// Warns if this mapping puts the echo of any probe before it was sent or after it came back.
    fn check_against(&self, probes: &[Bracket<Monotonic, RunTimeline>]) -> Option<WarningKind> {
        let distance_outside = |probe: &Bracket<Monotonic, RunTimeline>| {
            let echoed = self.place(probe.other).ns;
            (probe.before - echoed).max(echoed - probe.after)
        };
        let by_ns = probes.iter().map(distance_outside).max()?;
        (by_ns > MAX_SYNC_ERROR_NS).then_some(WarningKind::ClocksNotSynced { by_ns })
    }

    #[inline]
    pub fn host_ns(&self, ticks: Ticks) -> HostNs {
        self.scale.ns(ticks)
    }

    #[inline]
    pub fn place(&self, time: HostNs) -> Placed {
        match &self.kind {
            MappingKind::Same { zero } => Placed {
                ns: RunNs::new(time - *zero),
                bound_ns: Some(0.0),
            },
            MappingKind::Probed(fit) => {
                let located = fit.locate(time);
                Placed {
                    ns: located.ns,
                    bound_ns: Some(located.bound_ns),
                }
            }
            MappingKind::Synced {
                to_realtime,
                from_realtime,
                zero,
            } => {
                let on_client = from_realtime.locate(to_realtime.locate(time).ns).ns;
                Placed {
                    ns: RunNs::new(on_client - *zero),
                    bound_ns: None,
                }
            }
        }
    }

    #[inline]
    pub fn at(&self, ticks: Ticks) -> RunNs {
        self.place(self.host_ns(ticks)).ns
    }
}
