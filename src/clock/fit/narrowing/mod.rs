//! Narrows a fit with one-sided limits.
//!
//! The limits of each edge are joined on their own, so a tight one is of use even if no tight one
//! of the other edge is near it. That is the usual case under load, where one direction is queued.

mod envelope;
#[cfg(test)]
mod tests;

use self::envelope::{Envelope, Vertex, essential};
use super::{ClockLimit, Edge, Fit, Knot, offset_between};
use crate::clock::{Clock, Nanos};

/// Where a narrowed fit runs between the limits of the two edges. Its bound reaches to both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Estimate {
    /// Through the middle where they are closest. Elsewhere the fit moves only as far as it must to
    /// stay as clear of both, so a queue in one direction is not taken for an offset.
    Middle,
    /// Along the [`Edge::Latest`] limits, for when those are known to be much the tighter.
    Latest,
}

/// What the limits allow the offset to be at one moment.
struct Allowed<From> {
    at: Nanos<From>,
    /// The straight lines between the limits of each edge.
    lower_line: f64,
    upper_line: f64,
    /// The same, with room for the drift to wander.
    min: f64,
    max: f64,
}

impl<From: Clock, To: Clock> Fit<From, To> {
    /// The fit that `limits` give, which should include those of this fit's own brackets. Returns
    /// `None` if they contradict each other, or if an edge has none.
    pub fn narrowed(
        &self,
        limits: &[ClockLimit<From, To>],
        max_drift: f64,
        estimate: Estimate,
    ) -> Option<Self> {
        let origin = i128::from(self.knots[0].at.get());
        let time_of = |at: Nanos<From>| (i128::from(at.get()) - origin) as f64;
        let points = |edge: Edge, sign: f64| {
            let point = |limit: &ClockLimit<From, To>| Vertex {
                time: time_of(limit.other),
                offset: sign
                    * offset_between(limit.other, limit.ours).wrapping_sub(self.base) as f64,
            };
            let of_edge = limits.iter().filter(|limit| limit.edge == edge);
            Some(essential(of_edge.map(point).collect())).filter(|points| !points.is_empty())
        };
        let (latest, earliest) = (points(Edge::Latest, 1.0)?, points(Edge::Earliest, -1.0)?);
        let upper = Envelope::of_limits(&latest, &earliest, max_drift);
        let negated_lower = Envelope::of_limits(&earliest, &latest, max_drift);

        let mut times: Vec<Nanos<From>> = limits.iter().map(|limit| limit.other).collect();
        times.sort_unstable();
        times.dedup();
        let ends = [times[0], times[times.len() - 1]];
        times.retain(|&at| {
            ends.contains(&at)
                || upper.has_point_at(time_of(at))
                || negated_lower.has_point_at(time_of(at))
        });
        let allowed_at = |at: Nanos<From>| {
            let (upper_line, above) = upper.at(time_of(at));
            let (negated_line, below) = negated_lower.at(time_of(at));
            let (min, max) = (-negated_line - below, upper_line + above);
            (min <= max).then_some(Allowed {
                at,
                lower_line: -negated_line,
                upper_line,
                min,
                max,
            })
        };
        let allowed: Vec<_> = times.into_iter().map(allowed_at).collect::<Option<_>>()?;

        let clearance = allowed
            .iter()
            .map(|allowed| (allowed.upper_line - allowed.lower_line).max(0.0) / 2.0)
            .fold(f64::MAX, f64::min);
        let trend = upper.trend(self.slope);
        let knot = |allowed: &Allowed<From>| {
            let likeliest = match estimate {
                Estimate::Middle => (self.offset_at(allowed.at).0)
                    .max(allowed.lower_line + clearance)
                    .min(allowed.upper_line - clearance),
                Estimate::Latest => trend.at(time_of(allowed.at)).0,
            };
            let offset = likeliest.clamp(allowed.min, allowed.max);
            Knot {
                at: allowed.at,
                offset,
                bound: (allowed.max - offset).max(offset - allowed.min),
            }
        };
        let knots = allowed.iter().map(knot).collect();
        Some(Self::from_knots(self.base, knots, max_drift))
    }
}
