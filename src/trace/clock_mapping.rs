//! Puts an end's times on the run's one timeline.

use super::stamps::realtime_fit;
use super::{ClockMethod, PeerClock, Recording, WarningKind};
use crate::clock::{Bracket, Fit, HostScale, Reading, Ticks};

/// Two crystals, and two kernels' calibrations of them.
const MAX_DRIFT: f64 = 500e-6;

#[derive(Clone)]
enum MappingKind {
    /// The end whose clock the timeline is, or one that shares it.
    Same,
    Probed(Fit),
    Synced {
        to_realtime: Fit,
        from_realtime: Fit,
    },
}

#[derive(Clone)]
pub(super) struct ClockMapping {
    scale: HostScale,
    mapping: MappingKind,
    zero_ns: i64,
}

/// How the other end's clock relates to the reference end's.
pub enum PeerLink<'a> {
    SameProcess,
    /// Each is the other end's ticks, between two of the reference end's.
    Probes(&'a [Reading]),
}

impl ClockMapping {
    /// The timeline starts when this end's loops did.
    pub fn of_reference(reference: &Recording) -> Self {
        let scale = reference.manifest.scale;
        Self {
            scale,
            mapping: MappingKind::Same,
            zero_ns: scale.ns(reference.manifest.started),
        }
    }

    /// `None` if nothing relates the two clocks.
    pub fn of_other(
        reference: &Recording,
        other: &Recording,
        link: &PeerLink,
        synced: bool,
        concerns: &mut Vec<WarningKind>,
    ) -> Option<(Self, PeerClock)> {
        let ours = Self::of_reference(reference);
        let PeerLink::Probes(probes) = link else {
            let (method, zero) = (Some(ClockMethod::Shared), Some(0));
            let clock = PeerClock {
                method,
                offset_ns: zero,
                offset_bound_ns: zero,
                drift_ppm: Some(0.0),
                drift_bound_ppm: Some(0.0),
                ..PeerClock::default()
            };
            return Some((ours, clock));
        };
        let scale = other.manifest.scale;
        let brackets: Vec<Bracket> = probes
            .iter()
            .map(|probe| probe.bracket(&ours.scale, scale.ns(Ticks(probe.value))))
            .collect();
        let fit = Fit::allowing_for_jumps(&brackets, MAX_DRIFT)?;
        concerns.extend(fit.was_contradicted().then_some(WarningKind::ClockJumped));
        let (first_ns, last_ns) = (
            scale.ns(other.manifest.started),
            scale.ns(other.manifest.ended),
        );
        let mut clock = PeerClock {
            probes: brackets.len() as u32,
            ..PeerClock::default()
        };
        let mapping = if synced {
            clock.method = Some(ClockMethod::Synced);
            MappingKind::Synced {
                to_realtime: realtime_fit(other)?.inverse(),
                from_realtime: realtime_fit(reference)?,
            }
        } else {
            clock.method = Some(ClockMethod::Probes);
            if !fit.was_contradicted() {
                let (drift, drift_bound) = fit.drift();
                clock.drift_ppm = Some(drift * 1e6);
                clock.drift_bound_ppm = Some(drift_bound * 1e6);
            }
            clock.offset_bound_ns = Some(fit.worst_bound_ns(first_ns, last_ns).ceil() as i64);
            MappingKind::Probed(fit)
        };
        let theirs = Self {
            scale,
            mapping,
            zero_ns: ours.zero_ns,
        };
        let on_reference = |ns: i64| theirs.place(ns).0.wrapping_add(ours.zero_ns);
        clock.offset_ns = Some(first_ns.wrapping_sub(on_reference(first_ns)));
        if synced {
            let outside = |probe: &Bracket| {
                let mapped = on_reference(probe.other);
                probe
                    .before
                    .saturating_sub(mapped)
                    .max(mapped.saturating_sub(probe.after))
            };
            let by_ns = brackets
                .iter()
                .map(outside)
                .max()
                .filter(|&by_ns| by_ns > 1000);
            concerns.extend(by_ns.map(|by_ns| WarningKind::ClocksNotSynced { by_ns }));
        }
        Some((theirs, clock))
    }

    /// Nanoseconds on this end's own clock.
    #[inline]
    pub fn host_ns(&self, ticks: Ticks) -> i64 {
        self.scale.ns(ticks)
    }

    /// A time of this end's clock on the timeline, and its bound if that is known.
    #[inline]
    pub fn place(&self, host_ns: i64) -> (i64, Option<f64>) {
        let (ns, bound) = match &self.mapping {
            MappingKind::Same => (host_ns, Some(0.0)),
            MappingKind::Probed(fit) => {
                let located = fit.locate(host_ns);
                (located.ns, Some(located.bound_ns))
            }
            MappingKind::Synced {
                to_realtime,
                from_realtime,
            } => (
                from_realtime.locate(to_realtime.locate(host_ns).ns).ns,
                None,
            ),
        };
        (ns.wrapping_sub(self.zero_ns), bound)
    }

    #[inline]
    pub fn at(&self, ticks: Ticks) -> i64 {
        self.place(self.host_ns(ticks)).0
    }
}
