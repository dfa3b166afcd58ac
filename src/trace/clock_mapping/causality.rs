//! What a run's own messages say about its clocks, since an effect never comes before its cause.
//!
//! | Cause | Effect | Relates |
//! |---|---|---|
//! | a post | the message's arrival | the two hosts |
//! | the poll of an arrival | the post that its credit allows | the two hosts, in the other direction |
//! | a post | the stamp of its send, or of its arrival | a NIC and its host |
//! | a stamp | its poll | a NIC and its host |
//!
//! A send's completion says nothing about the other host. It can come before the arrival on UD and
//! on iWARP, and before the arrival's poll anywhere.
//!
//! A damaged journal only ends the search here. Its error is reported when its rows are read.

use super::{ClockMapping, HostTimes};
use crate::clock::{
    ClockLimit, Edge, HostNs, Monotonic, NicCounter, NicTicks, RunTimeline, StampSpan, Ticks,
    TightestLimits,
};
use crate::error::Result;
use crate::plan::{Direction, Plan};
use crate::trace::replay::{
    Completed, OrderedArrivals, Outstanding, Posted, Posts, Replay, ReplayEvent,
};
use crate::trace::rows::EndView;
use crate::trace::{Recording, StreamCounts, WcStatus};

/// Of a recording with more words than this, only a share of the messages is converted. That
/// still leaves hundreds in each window of the longest run.
const MAX_EXAMINED_WORDS: u64 = 1 << 24;
/// How early the unfenced reading before a post can be. Only as an effect does that matter.
const UNFENCED_NS: i64 = 200;
/// What converting both hosts' ticks to nanoseconds can lose.
const ROUNDING_NS: i64 = 2;

/// Picks every Nth message. N is odd, so that it does not keep to one place in a batch.
struct Stride {
    every: u64,
    left: u64,
}

impl Stride {
    fn over(recording: &Recording) -> Self {
        let words: u64 = recording.journals.iter().map(|words| words.words()).sum();
        Self {
            every: (words / MAX_EXAMINED_WORDS) | 1,
            left: 1,
        }
    }

    #[inline]
    fn picks(&mut self) -> bool {
        self.left -= 1;
        let is_picked = self.left == 0;
        if is_picked {
            self.left = self.every;
        }
        is_picked
    }
}

/// Picks stretches of consecutive messages, so that the journals between them need not be decoded. Each connection's
/// first messages, which often find the queues empty, are one.
#[derive(Clone, Copy)]
struct Stretches {
    /// How many messages lie between two.
    gap: u64,
    left: u64,
}

impl Stretches {
    const ALL: Self = Self {
        gap: 0,
        left: u64::MAX,
    };
    const MESSAGES: u64 = 61;
    /// A recording with no more words than this is examined whole.
    const MIN_EXAMINED_WORDS: u64 = 1 << 19;
    /// The most stretches that are skipped for each one that is read, until [`MAX_EXAMINED_WORDS`] are read.
    const MAX_SKIPPED: u64 = 16;

    /// Of datagrams it picks all, since only a whole journal shows which are duplicates.
    fn over(plan: &Plan, recording: &Recording) -> Self {
        let words: u64 = recording.journals.iter().map(|words| words.words()).sum();
        let max_skipped = Self::MAX_SKIPPED.max(words / MAX_EXAMINED_WORDS);
        match (words / Self::MIN_EXAMINED_WORDS).min(max_skipped) {
            skipped @ 1.. if !plan.transport.can_lose() => Self {
                gap: (skipped * Self::MESSAGES).saturating_mul(plan.sample),
                left: Self::MESSAGES,
            },
            _ => Self::ALL,
        }
    }

    /// Where the next stretch starts, if message `seq` ends one.
    #[inline]
    fn after(&mut self, seq: u64) -> Option<u64> {
        self.left -= 1;
        (self.left == 0).then(|| {
            self.left = Self::MESSAGES;
            seq.saturating_add(self.gap)
        })
    }
}

/// Visits each send that succeeded, with its post.
fn for_each_send(mut replay: Replay, mut visit: impl FnMut(&Posted, &Completed)) -> Result<()> {
    let mut outstanding = Outstanding::default();
    while let Some(event) = replay.next()? {
        match event {
            ReplayEvent::Posted(posted) => outstanding.push(posted)?,
            ReplayEvent::Completed(completed) => {
                while let Some(posted) = outstanding.pop_if(|seq| seq <= completed.seq) {
                    if posted.seq == completed.seq && completed.status == WcStatus::SUCCESS {
                        visit(&posted, &completed);
                    }
                }
            }
        }
    }
    Ok(())
}

/// Visits the first successful arrival of each message whose post is in `sends`.
fn for_each_arrival(
    (counts, receives): (&StreamCounts, Replay),
    sends: Replay,
    mut stretches: Stretches,
    mut visit: impl FnMut(&Posted, &Completed),
) -> Result<()> {
    let mut arrivals = OrderedArrivals::new(receives, counts.furthest_behind);
    let mut posts = Posts::new(sends);
    while let Some(arrival) = arrivals.next()? {
        while let Some(posted) = posts.next_below(arrival.seq.saturating_add(1))? {
            if posted.seq == arrival.seq && arrival.status == WcStatus::SUCCESS {
                visit(&posted, &arrival);
            }
        }
        if let Some(next) = stretches.after(arrival.seq) {
            arrivals.skip_to(next)?;
            posts.skip_to(next)?;
        }
    }
    Ok(())
}

/// Visits the time of a receiver's poll, and the first time at which the sender is known to have
/// had the credit that followed it. Message N is posted only after N - `rx_depth` has been polled.
fn for_each_credit(
    plan: &Plan,
    mut receives: Replay,
    mut sends: Replay,
    mut stretches: Stretches,
    mut visit: impl FnMut(Ticks, Ticks),
) -> Result<()> {
    let mut next_arrival = receives.next_completion()?;
    let mut highest = None;
    while next_arrival.is_some()
        && let Some(event) = sends.next()?
    {
        if let ReplayEvent::Posted(Posted { seq, at, .. }) = event
            && let Some(last_polled) = seq.checked_sub(plan.rx_depth.into())
        {
            let mut polled = None;
            while let Some(arrival) = next_arrival.filter(|arrival| arrival.seq <= last_polled) {
                // A duplicate can be polled after the credit that its original earned.
                if Some(arrival.seq) > highest && arrival.status == WcStatus::SUCCESS {
                    (highest, polled) = (Some(arrival.seq), Some(arrival.at));
                }
                next_arrival = receives.next_completion()?;
            }
            if let Some(polled) = polled {
                visit(polled, at);
            }
            if let Some(next) = stretches.after(seq) {
                sends.skip_to_post(next)?;
                receives.skip_to_completion(next - u64::from(plan.rx_depth))?;
            }
        }
    }
    Ok(())
}

/// The receiving and the sending journal of each connection from `sender` to `receiver`.
fn connections<'a>(
    sender: &'a Recording,
    receiver: &'a Recording,
) -> impl Iterator<Item = ((&'a StreamCounts, Replay<'a>), Replay<'a>)> {
    receiver
        .streams()
        .filter(|(stream, _)| stream.direction == Direction::Rx)
        .filter_map(|(stream, receives)| {
            let (_, sends) = sender.stream(stream.connection, Direction::Tx)?;
            Some(((&stream.counts, receives), sends))
        })
}

/// Offers what the messages and credits of both directions say about the other end's clock.
pub(super) fn offer_peer_limits(
    plan: &Plan,
    reference: &EndView,
    other: &EndView,
    tightest: &mut TightestLimits<Monotonic, RunTimeline>,
) {
    // The limit from a cause at `from`, and its effect at the end that is not `from`.
    let limit = |from: &EndView, cause: HostNs, effect: HostNs| {
        let (theirs, ours, edge) = if from.is_reference {
            (effect, cause, Edge::Earliest)
        } else {
            (cause, effect, Edge::Latest)
        };
        ClockLimit {
            other: theirs,
            ours: reference.timeline.place(ours).ns,
            edge,
        }
        .loosened(ROUNDING_NS)
    };
    for (sender, receiver) in [(reference, other), (other, reference)] {
        let stretches = Stretches::over(plan, &receiver.recording);
        let mut stride = Stride::over(&receiver.recording);
        for (receives, sends) in connections(&sender.recording, &receiver.recording) {
            let _ = for_each_arrival(receives, sends, stretches, |posted, arrival| {
                if stretches.gap == 0 && !stride.picks() {
                    return;
                }
                let posted_ns = sender.timeline.host_ns(posted.at);
                let polled_ns = receiver.timeline.host_ns(arrival.at);
                let is_stamp_taken = (receiver.stamps.latest_ns(arrival, polled_ns))
                    .filter(|&stamped_ns| stamped_ns < polled_ns)
                    .is_some_and(|stamped_ns| {
                        tightest.offer_if_plausible(limit(sender, posted_ns, stamped_ns))
                    });
                if !is_stamp_taken {
                    tightest.offer(limit(sender, posted_ns, polled_ns));
                }
            });
        }
        let has_credits = |counts: &StreamCounts| {
            plan.uses_credits() && (counts.credits_follow_polls || !plan.transport.can_lose())
        };
        for ((counts, receives), sends) in connections(&sender.recording, &receiver.recording) {
            if has_credits(counts) {
                let _ = for_each_credit(plan, receives, sends, stretches, |polled, credited| {
                    let polled_ns = receiver.timeline.host_ns(polled);
                    let credited_ns = sender.timeline.host_ns(credited);
                    tightest.offer(limit(receiver, polled_ns, credited_ns).loosened(UNFENCED_NS));
                });
            }
        }
    }
}

/// The other end, for the times at which a recording's arrivals were posted.
#[derive(Clone, Copy)]
pub(in crate::trace) struct PostsOfPeer<'a> {
    pub recording: &'a Recording,
    pub timeline: &'a ClockMapping,
    /// Maps the run's timeline to the receiving end's clock.
    pub to_receiver: &'a HostTimes,
}

/// Visits the stamps of a recording's successful completions, each between its post and its poll.
/// Without `peer`, an arrival is known only to be later than the run's start.
pub(in crate::trace) fn for_each_stamp(
    recording: &Recording,
    counter: NicCounter,
    peer: Option<PostsOfPeer>,
    mut visit: impl FnMut(StampSpan),
) {
    let scale = &recording.manifest.scale;
    let mut stride = Stride::over(recording);
    let mut offer = |completed: &Completed, earliest_ns: &dyn Fn() -> HostNs| {
        let stamp = NicTicks(completed.ticks);
        if stride.picks() && !counter.may_be_early(stamp) {
            visit(StampSpan {
                earliest_ns: earliest_ns(),
                stamp,
                latest_ns: scale.ns(completed.at),
            });
        }
    };
    let started_ns = scale.ns(recording.manifest.started);
    let streams = recording.streams();
    for (stream, mut replay) in streams.filter(|(it, _)| recording.layout(it.direction).ticks) {
        let sends = peer.and_then(|peer| {
            let (_, sends) = peer.recording.stream(stream.connection, Direction::Tx)?;
            Some((peer, sends))
        });
        let _ = match (stream.direction, sends) {
            (Direction::Tx, _) => for_each_send(replay, |posted, completed| {
                offer(completed, &|| scale.ns(posted.at));
            }),
            (Direction::Rx, Some((peer, sends))) => for_each_arrival(
                (&stream.counts, replay),
                sends,
                Stretches::ALL,
                |posted, completed| {
                    offer(completed, &|| {
                        let posted = peer.timeline.place(peer.timeline.host_ns(posted.at));
                        peer.to_receiver.earliest(posted).unwrap_or(started_ns)
                    });
                },
            ),
            (Direction::Rx, None) => {
                while let Ok(Some(ReplayEvent::Completed(completed))) = replay.next()
                    && completed.status == WcStatus::SUCCESS
                {
                    offer(&completed, &|| started_ns);
                }
                Ok(())
            }
        };
    }
}
