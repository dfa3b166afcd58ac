//! One-sided limits on the offset between two clocks, and choosing the tightest of very many.

use super::{Bracket, Fit};
use crate::clock::{Clock, Nanos};

/// A run is divided into windows of this length, as far as their number allows.
const WINDOW_NS: i64 = 100_000_000;
const MIN_WINDOWS: i64 = 16;
const MAX_WINDOWS: i64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Earliest,
    Latest,
}

/// When clock `From` read `other`, our clock read `ours` at the earliest, or at the latest. Any
/// event on one clock that causes an event on the other gives one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockLimit<From, To> {
    pub other: Nanos<From>,
    pub ours: Nanos<To>,
    pub edge: Edge,
}

impl<From: Clock, To: Clock> ClockLimit<From, To> {
    /// The same limit, `nanos` looser.
    #[inline]
    #[must_use]
    pub fn loosened(self, nanos: i64) -> Self {
        let ours = match self.edge {
            Edge::Earliest => self.ours - nanos,
            Edge::Latest => self.ours + nanos,
        };
        Self { ours, ..self }
    }
}

impl<From: Clock, To: Clock> Bracket<From, To> {
    pub fn limits(&self) -> [ClockLimit<From, To>; 2] {
        [(self.before, Edge::Earliest), (self.after, Edge::Latest)].map(|(ours, edge)| ClockLimit {
            other: self.other,
            ours,
            edge,
        })
    }
}

impl<From: Clock, To: Clock> Fit<From, To> {
    /// How far the fit lies on the allowed side of `limit`, and the fit's bound there.
    #[inline]
    fn clearance(&self, limit: &ClockLimit<From, To>) -> (f64, f64) {
        let located = self.locate(limit.other);
        let clearance = match limit.edge {
            Edge::Earliest => located.ns - limit.ours,
            Edge::Latest => limit.ours - located.ns,
        };
        (clearance as f64, located.bound_ns)
    }

    /// By how much more than its bound the fit breaks the worst of `limits`. Zero if it breaks none.
    pub fn worst_miss_ns(&self, limits: &[ClockLimit<From, To>]) -> f64 {
        limits
            .iter()
            .map(|limit| self.clearance(limit))
            .map(|(clearance, bound)| -clearance - bound)
            .fold(0.0, f64::max)
    }
}

/// Equal parts of a run, whose number is bounded however long the run is.
#[derive(Clone, Copy)]
pub struct TimeWindows<C> {
    first: Nanos<C>,
    per_ns: f64,
    count: usize,
}

impl<C: Clock> TimeWindows<C> {
    pub fn new(first: Nanos<C>, last: Nanos<C>) -> Self {
        let length = (last - first).max(1);
        let count = (length / WINDOW_NS).clamp(MIN_WINDOWS, MAX_WINDOWS);
        Self {
            first,
            per_ns: count as f64 / length as f64,
            count: count as usize,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// A time outside the run belongs to the nearest window.
    #[inline]
    pub fn index(&self, at: Nanos<C>) -> usize {
        (((at - self.first) as f64 * self.per_ns) as usize).min(self.count - 1)
    }
}

/// A limit, with the distance from it to the fit that it was compared against.
type Candidate<From, To> = Option<(f64, ClockLimit<From, To>)>;

/// Keeps the tightest limit of each edge in each window of a run.
pub struct TightestLimits<'a, From, To> {
    /// Limits are compared by their distance from this fit, which takes out the drift.
    fit: &'a Fit<From, To>,
    windows: TimeWindows<From>,
    tightest: Vec<[Candidate<From, To>; 2]>,
}

impl<'a, From: Clock, To: Clock> TightestLimits<'a, From, To> {
    pub fn new(fit: &'a Fit<From, To>, windows: TimeWindows<From>) -> Self {
        Self {
            fit,
            windows,
            tightest: vec![[None; 2]; windows.count()],
        }
    }

    /// For a limit that is certain, even if it contradicts the fit.
    #[inline]
    pub fn offer(&mut self, limit: ClockLimit<From, To>) {
        self.keep(self.fit.clearance(&limit).0, limit);
    }

    /// For a limit that may be wrong, as a NIC's stamp can be. Returns false, and drops the limit,
    /// if it contradicts the fit.
    #[inline]
    pub fn offer_if_plausible(&mut self, limit: ClockLimit<From, To>) -> bool {
        let (clearance, bound) = self.fit.clearance(&limit);
        let is_plausible = clearance >= -bound;
        if is_plausible {
            self.keep(clearance, limit);
        }
        is_plausible
    }

    #[inline]
    fn keep(&mut self, clearance: f64, limit: ClockLimit<From, To>) {
        let kept = &mut self.tightest[self.windows.index(limit.other)][limit.edge as usize];
        if kept.is_none_or(|(least, _)| clearance < least) {
            *kept = Some((clearance, limit));
        }
    }

    pub fn into_limits(self) -> Vec<ClockLimit<From, To>> {
        let kept = self.tightest.into_iter().flatten().flatten();
        kept.map(|(_, limit)| limit).collect()
    }
}
