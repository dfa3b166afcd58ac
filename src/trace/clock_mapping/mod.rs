//! Puts an end's times on the run's timeline.

mod causality;
mod probed;
#[cfg(test)]
mod tests;

pub(super) use self::causality::{PostsOfPeer, for_each_stamp};
pub(super) use self::probed::ProbedClock;
use super::stamps::realtime_fit;
use super::{Recording, WarningKind};
use crate::clock::{
    Bracket, Fit, HostNs, HostScale, Monotonic, PeerTicks, Reading, Realtime, RunNs, RunTimeline,
    Ticks,
};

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

/// The inverse of a [`ClockMapping`].
pub(super) enum HostTimes {
    Same { zero: HostNs },
    Probed(Fit<RunTimeline, Monotonic>),
    Unbounded,
}

impl HostTimes {
    /// The earliest that this end's clock can have read at `time`, if that is known.
    #[inline]
    pub fn earliest(&self, time: Placed) -> Option<HostNs> {
        let earliest = time.ns - time.bound_ns?.ceil() as i64;
        match self {
            Self::Same { zero } => Some(*zero + earliest.get()),
            Self::Probed(fit) => {
                let located = fit.locate(earliest);
                Some(located.ns - located.bound_ns.ceil() as i64)
            }
            Self::Unbounded => None,
        }
    }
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

    /// The other end's mapping through each end's CLOCK_REALTIME. Returns `None` if an end has no
    /// readings of that.
    pub fn synced(reference: &Recording, other: &Recording) -> Option<Self> {
        let manifest = &reference.manifest;
        Some(Self {
            scale: other.manifest.scale,
            kind: MappingKind::Synced {
                to_realtime: realtime_fit(other)?.inverse(),
                from_realtime: realtime_fit(reference)?,
                zero: manifest.scale.ns(manifest.started),
            },
        })
    }

    /// Maps the run's timeline back to this end's clock.
    pub fn inverse(&self) -> HostTimes {
        match &self.kind {
            MappingKind::Same { zero } => HostTimes::Same { zero: *zero },
            MappingKind::Probed(fit) => HostTimes::Probed(fit.inverse()),
            MappingKind::Synced { .. } => HostTimes::Unbounded,
        }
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

    #[inline(always)]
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
