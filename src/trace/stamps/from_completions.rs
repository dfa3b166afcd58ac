//! Relates a NIC's counter to its host's clock through the run's completions, each of which was
//! stamped after its post and before its poll.

use super::{Stamps, worst_bound_ns};
use crate::clock::{Estimate, NicCounter, NicFit, StampSpan, TimeWindows};
use crate::trace::Recording;
use crate::trace::clock_mapping::{PostsOfPeer, for_each_stamp};

/// No CQE reaches a CPU soon enough to narrow a bound that is already this small.
const MIN_NARROWED_BOUND_NS: i64 = 300;

fn narrow(
    recording: &Recording,
    counter: NicCounter,
    peer: Option<PostsOfPeer>,
    fit: &NicFit,
    estimate: Estimate,
) -> Option<NicFit> {
    let [first_ns, last_ns] = recording.polled_span();
    let mut limits = fit.limits(first_ns, last_ns);
    for_each_stamp(recording, counter, peer, |span| limits.offer(span));
    limits.narrowed_fit(estimate)
}

/// `fit`, which is from readings of the counter, narrowed as far as the completions allow.
pub(super) fn narrowed(recording: &Recording, counter: NicCounter, fit: NicFit) -> NicFit {
    let bound_ns = worst_bound_ns(recording, &fit);
    if fit.was_contradicted() || bound_ns <= MIN_NARROWED_BOUND_NS {
        return fit;
    }
    narrow(recording, counter, None, &fit, Estimate::Middle)
        .filter(|narrowed| worst_bound_ns(recording, narrowed) < bound_ns)
        .unwrap_or(fit)
}

fn width_ns(span: &StampSpan) -> i64 {
    span.latest_ns - span.earliest_ns
}

/// The narrowest span in each window of the run, in order.
fn narrowest_spans(
    recording: &Recording,
    counter: NicCounter,
    peer: Option<PostsOfPeer>,
) -> Vec<StampSpan> {
    let [first_ns, last_ns] = recording.polled_span();
    let windows = TimeWindows::new(first_ns, last_ns);
    // The wraps between two spans are counted by the host's clock, so each must be a small part of one.
    let widths = 0..(counter.period_ns() / 16.0) as i64;
    let mut narrowest: Vec<Option<StampSpan>> = vec![None; windows.count()];
    for_each_stamp(recording, counter, peer, |span| {
        let kept = &mut narrowest[windows.index(span.latest_ns)];
        let width = width_ns(&span);
        if widths.contains(&width) && kept.is_none_or(|kept| width < width_ns(&kept)) {
            *kept = Some(span);
        }
    });
    narrowest.into_iter().flatten().collect()
}

/// Whether two of the spans are far enough apart to tell a clock from a round-trip time, which also
/// rises while a queue fills.
fn can_show_a_clock(spans: &[StampSpan]) -> bool {
    let first_end = spans
        .iter()
        .map(|span| span.latest_ns + width_ns(span))
        .min();
    let last_start = spans
        .iter()
        .map(|span| span.earliest_ns - width_ns(span))
        .max();
    first_end < last_start
}

/// For `stamps` without a fit, the same with one from the messages, and its worst bound.
///
/// A post is a round trip or a queue away from its stamp, while the fastest poll is very near. So
/// the fit keeps to the fastest polls, and its bound reaches back to the posts.
pub(in crate::trace) fn relate_by_messages(
    recording: &Recording,
    stamps: &Stamps,
    peer: Option<PostsOfPeer>,
) -> Option<(Stamps, i64)> {
    let &Stamps::Elapsed(counter, elapsed_counter, None) = stamps else {
        return None;
    };
    let spans = narrowest_spans(recording, counter, peer);
    let rough = NicFit::through(counter, &spans)
        .filter(|fit| can_show_a_clock(&spans) && !fit.was_contradicted())?;
    let fit = narrow(recording, counter, peer, &rough, Estimate::Latest)?;
    // The fit widens quickly after the last poll, where there are no stamps.
    let [started, _] = recording.span();
    let [_, last_polled] = recording.polled_span();
    let bound_ns = fit.worst_bound_ns(started, last_polled).ceil() as i64;
    Some((
        Stamps::Elapsed(counter, elapsed_counter, Some(fit)),
        bound_ns,
    ))
}
