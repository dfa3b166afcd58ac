//! The highest that an offset can be at each moment, given upper limits on it at some moments.
//!
//! The lowest is the same problem with the offsets negated, and a run's start is the same as its end
//! with the times negated.

use crate::clock::fit::WANDER;

/// The drift at an end of the run is measured over at least this long. Over much longer, it could
/// have changed by more than [`WANDER`].
const DRIFT_SPAN_NS: f64 = 2e9;

#[derive(Clone, Copy, Debug)]
pub struct Vertex {
    pub time: f64,
    pub offset: f64,
}

impl Vertex {
    fn slope_to(self, later: Self) -> f64 {
        (later.offset - self.offset) / (later.time - self.time)
    }

    fn extended(self, slope: f64, time: f64) -> f64 {
        self.offset + slope * (time - self.time)
    }
}

/// The straight line from `from` to `to` at `time`, and how far a wandering drift can leave it there.
fn between(from: Vertex, to: Vertex, time: f64) -> (f64, f64) {
    let distance = (time - from.time).min(to.time - time);
    (from.extended(from.slope_to(to), time), distance * WANDER)
}

/// Drops each of the upper `limits` that its neighbours imply. The rest are returned in order.
pub fn essential(mut limits: Vec<Vertex>) -> Vec<Vertex> {
    limits.sort_by(|a, b| (a.time.total_cmp(&b.time)).then(a.offset.total_cmp(&b.offset)));
    limits.dedup_by_key(|limit| limit.time);
    let mut kept: Vec<Vertex> = Vec::new();
    for limit in limits {
        while let [.., from, middle] = kept[..] {
            let (line, wander) = between(from, limit, middle.time);
            if middle.offset <= line + wander {
                break;
            }
            kept.pop();
        }
        kept.push(limit);
    }
    kept
}

fn reversed(points: &[Vertex]) -> Vec<Vertex> {
    let mirror = |point: &Vertex| Vertex {
        time: -point.time,
        ..*point
    };
    points.iter().rev().map(mirror).collect()
}

/// Drops the last points for as long as they lie above the slope that `slope_after` gives for the
/// point before. Returns the slope after the last that is kept.
fn trim_end(points: &mut Vec<Vertex>, slope_after: impl Fn(Vertex) -> f64) -> f64 {
    while let [.., from, last] = points[..]
        && from.slope_to(last) > slope_after(from)
    {
        points.pop();
    }
    slope_after(points[points.len() - 1])
}

/// The most that the offset can rise per nanosecond from the upper limit `from` until `end`. It is
/// the rise since an earlier lower limit, of which `negated_lower` has the negatives.
fn steepest_rise(from: Vertex, end: f64, negated_lower: &[Vertex], max_drift: f64) -> f64 {
    let since = from.time - DRIFT_SPAN_NS.max(end - from.time);
    let before = |time: f64| negated_lower.partition_point(|limit| limit.time < time);
    negated_lower[before(since).saturating_sub(1)..before(from.time)]
        .iter()
        .map(|lower| (from.offset + lower.offset) / (from.time - lower.time) + WANDER)
        .fold(max_drift, f64::min)
}

/// Straight lines through some points, continued beyond the first and the last.
pub struct Envelope {
    /// In order, and never empty.
    points: Vec<Vertex>,
    slope_before: f64,
    slope_after: f64,
}

impl Envelope {
    /// Both arguments are from [`essential`], and `upper` is not empty.
    pub fn of_limits(upper: &[Vertex], negated_lower: &[Vertex], max_drift: f64) -> Self {
        let trim = |points: &mut Vec<Vertex>, negated_lower: &[Vertex]| {
            let end = points[points.len() - 1].time;
            trim_end(points, |from| {
                steepest_rise(from, end, negated_lower, max_drift)
            })
        };
        let mut points = upper.to_vec();
        let slope_after = trim(&mut points, negated_lower);
        let mut points = reversed(&points);
        let slope_before = -trim(&mut points, &reversed(negated_lower));
        Self {
            points: reversed(&points),
            slope_before,
            slope_after,
        }
    }

    /// The likeliest course of the tightest limits. A limit at an end of the run has no neighbour
    /// to show that it is loose, so this keeps to the drift from further in. With one limit only,
    /// it has `default_slope`.
    pub fn trend(&self, default_slope: f64) -> Self {
        let first = self.points[0].time;
        let last = self.points[self.points.len() - 1].time;
        let span = DRIFT_SPAN_NS.min((last - first) / 2.0);
        let slope_from = |time: f64| match span > 0.0 {
            true => (self.at(time + span).0 - self.at(time).0) / span,
            false => default_slope,
        };
        let slope_before = slope_from(first + span / 2.0);
        let slope_after = slope_from(last - span * 1.5);
        let mut points = self.points.clone();
        trim_end(&mut points, |_| slope_after + WANDER);
        let mut points = reversed(&points);
        trim_end(&mut points, |_| WANDER - slope_before);
        Self {
            points: reversed(&points),
            slope_before,
            slope_after,
        }
    }

    pub fn has_point_at(&self, time: f64) -> bool {
        let compare = |point: &Vertex| point.time.total_cmp(&time);
        self.points.binary_search_by(compare).is_ok()
    }

    /// The line at `time`, and how far above it a wandering drift can take the offset.
    pub fn at(&self, time: f64) -> (f64, f64) {
        let next = self.points.partition_point(|point| point.time <= time);
        match self.points.split_at(next) {
            (&[.., from], &[to, ..]) => between(from, to, time),
            (&[.., last], []) => (last.extended(self.slope_after, time), 0.0),
            ([], _) => (self.points[0].extended(self.slope_before, time), 0.0),
        }
    }
}
