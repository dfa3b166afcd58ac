//! Makes the rows of one connection and direction from its journal and the other end's.

use super::clock_mapping::ClockMapping;
use super::replay::{Completed, OrderedArrivals, Outstanding, Posted, Posts, Replay, ReplayEvent};
use super::stamps::{Stamp, StampRange, Stamps};
use super::{Recording, Row, Sampler, Status, StreamCounts, StreamEntry};
use crate::clock::Ticks;
use crate::error::Result;
use crate::plan::{Direction, Pattern, Plan, Side, Timestamps, Transport};
use crate::trace::WcStatus;

/// An end's recording, with what is needed to read its times.
pub(super) struct EndView {
    pub recording: Recording,
    pub timeline: ClockMapping,
    pub stamps: Stamps,
}

pub(super) struct StreamRows<'a> {
    plan: &'a Plan,
    end: &'a EndView,
    other: Option<&'a EndView>,
    tally: &'a StreamCounts,
    stamps: Stamps,
    /// Turns a thread's poll number into one that is unique on its side.
    thread: (u64, u64),
    is_timed: bool,
    row: Row,

    /// The sender's clock against the timeline, at the row's post.
    posted_bound_ns: Option<f64>,
    /// The last poll's time, which most rows share with the row before.
    polled: Moment,
}

/// A reading of an end's clock, converted.
#[derive(Clone, Copy)]
struct Moment {
    ticks: Ticks,
    host_ns: i64,
    /// On the timeline.
    ns: i64,
    bound_ns: Option<f64>,
}

impl Moment {
    #[inline(never)]
    fn of(ticks: Ticks, timeline: &ClockMapping) -> Self {
        let host_ns = timeline.host_ns(ticks);
        let (ns, bound_ns) = timeline.place(host_ns);
        Self {
            ticks,
            host_ns,
            ns,
            bound_ns,
        }
    }
}

/// Of a time between two clocks, rounded up.
#[inline(always)]
fn joint_bound(here: Option<f64>, there: Option<f64>) -> Option<i64> {
    Some((here? + there? + 0.999) as i64)
}

impl<'a> StreamRows<'a> {
    pub fn new(
        plan: &'a Plan,
        end: &'a EndView,
        other: Option<&'a EndView>,
        stream: &'a StreamEntry,
    ) -> Self {
        let manifest = &end.recording.manifest;
        let is_timed = plan.timestamps != Timestamps::Off;
        let threads = u64::from(manifest.threads.max(1));
        Self {
            plan,
            end,
            other,
            tally: &stream.tally,
            stamps: end.stamps.clone(),
            thread: (threads, u64::from(stream.connection) % threads),
            is_timed,
            row: Row {
                bytes: plan.size,
                ..Row::new(manifest.side, stream.connection, stream.direction)
            },
            posted_bound_ns: None,
            polled: Moment::of(manifest.started, &end.timeline),
        }
    }

    pub fn visit(
        mut self,
        replay: Replay,
        visit: &mut impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        match self.row.direction {
            Direction::Tx => self.visit_sends(replay, visit),
            Direction::Rx => self.visit_receives(replay, visit),
        }
    }

    #[inline(never)]
    fn visit_sends(
        &mut self,
        mut replay: Replay,
        visit: &mut impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        let (mut outstanding, sender) = (Outstanding::default(), Some(&self.end.timeline));
        let (every, done_below) = (u64::from(self.plan.signal_every), self.tally.settled_below);
        // The last of all is signalled too.
        let is_unsignalled =
            |seq: u64| every > 1 && !(seq + 1).is_multiple_of(every) && seq + 1 < done_below;
        let without_completion = |seq| {
            if is_unsignalled(seq) {
                Status::Unsignalled
            } else {
                Status::Incomplete
            }
        };
        loop {
            let event = replay.next()?;
            let passed = match event {
                Some(ReplayEvent::Posted) => {
                    outstanding.push(&replay.posted)?;
                    if every == 1 {
                        continue;
                    }
                    0
                }
                Some(ReplayEvent::Completed) => replay.completed.seq,
                None => u64::MAX,
            };
            while let Some(posted) = outstanding.pop_if(|seq| seq < passed || is_unsignalled(seq)) {
                self.set_post(posted.seq, sender.zip(Some(&posted)));
                self.set_no_completion(without_completion(posted.seq));
                visit(&self.row)?;
            }
            match event {
                Some(ReplayEvent::Posted) => {}
                Some(ReplayEvent::Completed) => {
                    let posted = outstanding.pop_if(|seq| seq == passed);
                    self.set_post(passed, sender.zip(posted.as_ref()));
                    self.set_completion(&replay.completed);
                    visit(&self.row)?;
                }
                None => return Ok(()),
            }
        }
    }

    #[inline(never)]
    fn visit_receives(
        &mut self,
        replay: Replay,
        visit: &mut impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        let connection = self.row.connection;
        let posts_of = |end: &'a EndView| {
            Some(Posts::new(
                end.recording.stream(connection, Direction::Tx)?.1,
            ))
        };
        let (mut posts, sender) = (
            self.other.and_then(posts_of),
            self.other.map(|other| &other.timeline),
        );
        let is_pingpong = self.plan.pattern == Pattern::Pingpong;
        let mut requests = posts_of(self.end)
            .filter(|_| is_pingpong && self.row.side == Side::Client && self.is_timed);
        // Only datagrams get lost. On a reliable connection a gap is a completion that the library dropped.
        let missing = if self.plan.transport == Transport::Ud {
            Status::Lost
        } else {
            Status::Incomplete
        };
        let sampler = Sampler::new(self.plan, connection);

        let mut arrivals = OrderedArrivals::new(replay, self.tally.furthest_behind);
        let (mut next_seq, mut posted) = (0, None);
        loop {
            let arrival = arrivals.next()?;
            let seq = arrival.map_or(self.tally.settled_below, |arrival| arrival.seq);
            let is_repeat = arrival.is_some() && seq < next_seq;
            if let Some(posts) = &mut posts {
                while let Some(skipped) = posts.next_below(seq)? {
                    self.set_post(skipped.seq, sender.zip(Some(&skipped)));
                    self.set_no_completion(missing);
                    visit(&self.row)?;
                }
                if !is_repeat {
                    posted = posts.next_below(seq.saturating_add(1))?;
                }
            } else if !is_pingpong && self.other.is_none() {
                // In ping-pong only the other end knows whether a missing reply was ever sent.
                for skipped in
                    (next_seq..seq).filter(|&seq| sampler.is_none_or(|sampler| sampler.keeps(seq)))
                {
                    self.set_post(skipped, None);
                    self.set_no_completion(missing);
                    visit(&self.row)?;
                }
            }
            let Some(arrival) = arrival else {
                return Ok(());
            };
            next_seq = seq + 1;
            self.set_post(seq, sender.zip(posted.as_ref()));
            self.set_completion(arrival);
            if is_repeat {
                self.row.status = Status::Duplicate;
            } else if let Some(requests) = &mut requests {
                while requests.next_below(seq)?.is_some() {}
                let request = requests
                    .next_below(next_seq)?
                    .filter(|_| self.row.status == Status::Ok);
                self.row.scheduled_ns =
                    request.and_then(|request| Some(self.end.timeline.at(request.due?)));
                let answered = self.row.completed_ns.or(self.row.polled_ns).zip(request);
                self.row.rtt_ns = answered.map(|(answered, request)| {
                    answered.wrapping_sub(self.end.timeline.at(request.at))
                });
            }
            visit(&self.row)?;
        }
    }

    #[inline(always)]
    fn set_post(&mut self, seq: u64, post: Option<(&ClockMapping, &Posted)>) {
        let row = &mut self.row;
        (row.seq, row.in_flight) = (seq, post.map(|(_, posted)| posted.in_flight));
        (row.scheduled_ns, row.posted_ns) = (None, None);
        if let Some((timeline, posted)) = post.filter(|_| self.is_timed) {
            let (ns, bound) = timeline.place(timeline.host_ns(posted.at));
            (row.posted_ns, self.posted_bound_ns) = (Some(ns), bound);
            row.scheduled_ns = posted.due.map(|due| timeline.at(due));
        }
    }

    #[inline]
    fn set_no_completion(&mut self, status: Status) {
        let row = &mut self.row;
        (row.status, row.batch, row.expected) = (status, None, None);
        (
            row.completed_ns,
            row.nic_ticks,
            row.nic_elapsed_ns,
            row.polled_ns,
        ) = (None, None, None, None);
        (row.latency_ns, row.clock_bound_ns, row.rtt_ns) = (None, None, None);
        row.wc.clear();
    }

    #[inline(always)]
    fn set_completion(&mut self, completed: &Completed) {
        self.set_no_completion(completed.status.into());
        self.set_poll(completed);
        let row = &mut self.row;
        let (layout, succeeded) = (
            self.end.recording.layout(row.direction),
            completed.status == WcStatus::SUCCESS,
        );
        row.expected = (layout.matched && succeeded).then_some(completed.matched);
        if !self.plan.wc_fields.is_empty() {
            row.wc = completed.wc;
        }
        if !self.is_timed {
            row.polled_ns = None;
        } else if succeeded {
            let bound = if matches!(self.stamps, Stamps::Unused) {
                self.polled.bound_ns
            } else {
                self.set_stamp(completed)
            };
            self.set_latency(self.row.completed_ns.unwrap_or(self.polled.ns), bound);
        }
    }

    #[inline(always)]
    fn set_poll(&mut self, completed: &Completed) {
        if completed.at != self.polled.ticks {
            self.polled = Moment::of(completed.at, &self.end.timeline);
        }
        let number = completed
            .batch
            .number
            .wrapping_mul(self.thread.0)
            .wrapping_add(self.thread.1);
        (self.row.batch, self.row.polled_ns) = (
            Some(super::Batch {
                number,
                ..completed.batch
            }),
            Some(self.polled.ns),
        );
    }

    #[inline(always)]
    fn set_latency(&mut self, done_ns: i64, bound_ns: Option<f64>) {
        let row = &mut self.row;
        row.latency_ns = row
            .posted_ns
            .map(|posted_ns| done_ns.wrapping_sub(posted_ns));
        if row.direction == Direction::Rx {
            row.clock_bound_ns =
                joint_bound(bound_ns, self.posted_bound_ns).filter(|_| row.posted_ns.is_some());
        }
    }

    /// Adds the NIC's stamp, and gives the bound of the completion's time.
    #[inline(never)]
    fn set_stamp(&mut self, completed: &Completed) -> Option<f64> {
        let (row, timeline, polled) = (&mut self.row, &self.end.timeline, self.polled);
        // Nothing completes before it is posted, as far as the two hosts' clocks can tell.
        let doubt = match row.direction {
            Direction::Rx => polled
                .bound_ns
                .zip(self.posted_bound_ns)
                .map(|(here, there)| here + there),
            Direction::Tx => Some(0.0),
        };
        let waited = row.posted_ns.zip(doubt).map(|(posted_ns, doubt)| {
            polled
                .ns
                .wrapping_sub(posted_ns)
                .saturating_add(doubt as i64)
        });
        let started_ns = || timeline.host_ns(self.end.recording.manifest.started);
        let earliest_ns =
            waited.map_or_else(started_ns, |waited| polled.host_ns.wrapping_sub(waited));
        let has_ticks = self.end.recording.layout(row.direction).ticks;
        row.nic_ticks = Some(if has_ticks {
            completed.ticks
        } else {
            completed.wallclock
        });
        match self.stamps.convert(
            completed,
            StampRange {
                earliest_ns,
                polled_ns: polled.host_ns,
            },
        ) {
            Some(Stamp::Host(stamp)) => {
                // The poll can be seconds later, and so much nearer to a clock probe or further from one.
                let (completed_ns, bound_ns) = timeline.place(stamp.ns);
                row.completed_ns = Some(completed_ns);
                return bound_ns.map(|bound| bound + stamp.bound_ns);
            }
            Some(Stamp::Elapsed(ns)) => row.nic_elapsed_ns = Some(ns),
            None => {}
        }
        polled.bound_ns
    }
}
