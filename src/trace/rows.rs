//! Makes the rows of one connection and direction from its journal and the other end's.

use super::clock_mapping::ClockMapping;
use super::clock_mapping::Placed;
use super::replay::{Completed, OrderedArrivals, Outstanding, Posted, Posts, Replay, ReplayEvent};
use super::stamps::{Stamp, StampRange, Stamps};
use super::{Recording, Row, Sampler, Status, StreamCounts, StreamEntry};
use crate::clock::Ticks;
use crate::clock::{HostNs, RunNs};
use crate::error::Result;
use crate::plan::{Direction, Pattern, Plan, Side, Timestamps};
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

    /// The row's post, if its time is known.
    posted: Option<Placed>,
    /// The row's completion: its NIC stamp, or else its poll.
    done: Option<RunNs>,
    /// The last poll's time, which most rows share with the row before.
    polled: Moment,
}

/// A reading of an end's clock, converted.
#[derive(Clone, Copy)]
struct Moment {
    ticks: Ticks,
    host_ns: HostNs,
    placed: Placed,
}

impl Moment {
    #[inline(never)]
    fn of(ticks: Ticks, timeline: &ClockMapping) -> Self {
        let host_ns = timeline.host_ns(ticks);
        Self {
            ticks,
            host_ns,
            placed: timeline.place(host_ns),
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
            posted: None,
            done: None,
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
        let missing = if self.plan.transport.can_lose() {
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
                    request.and_then(|request| Some(self.end.timeline.at(request.due?).get()));
                if let (Some(answered), Some(request)) = (self.done, request) {
                    self.row.rtt_ns = Some(answered - self.end.timeline.at(request.at));
                }
            }
            visit(&self.row)?;
        }
    }

    #[inline(always)]
    fn set_post(&mut self, seq: u64, post: Option<(&ClockMapping, &Posted)>) {
        let row = &mut self.row;
        row.seq = seq;
        row.in_flight = post.map(|(_, posted)| posted.in_flight);
        row.scheduled_ns = None;
        self.posted = None;
        if let Some((timeline, posted)) = post
            && self.is_timed
        {
            self.posted = Some(timeline.place(timeline.host_ns(posted.at)));
            row.scheduled_ns = posted.due.map(|due| timeline.at(due).get());
        }
        row.posted_ns = self.posted.map(|posted| posted.ns.get());
    }

    #[inline]
    fn set_no_completion(&mut self, status: Status) {
        self.done = None;
        let row = &mut self.row;
        row.status = status;
        row.batch = None;
        row.expected = None;
        row.completed_ns = None;
        row.nic_ticks = None;
        row.nic_elapsed_ns = None;
        row.polled_ns = None;
        row.latency_ns = None;
        row.clock_bound_ns = None;
        row.rtt_ns = None;
        row.wc.clear();
    }

    #[inline(always)]
    fn set_completion(&mut self, completed: &Completed) {
        self.set_no_completion(completed.status.into());
        let succeeded = completed.status == WcStatus::SUCCESS;
        let (threads, thread) = self.thread;
        let row = &mut self.row;
        let number = completed
            .batch
            .number
            .wrapping_mul(threads)
            .wrapping_add(thread);
        row.batch = Some(super::Batch {
            number,
            ..completed.batch
        });
        if succeeded && self.end.recording.layout(row.direction).matched {
            row.expected = Some(completed.matched);
        }
        if !self.plan.wc_fields.is_empty() {
            row.wc = completed.wc;
        }
        if !self.is_timed {
            return;
        }
        if completed.at != self.polled.ticks {
            self.polled = Moment::of(completed.at, &self.end.timeline);
        }
        row.polled_ns = Some(self.polled.placed.ns.get());
        if succeeded {
            let stamped = if matches!(self.stamps, Stamps::Unused) {
                None
            } else {
                self.set_stamp(completed)
            };
            self.set_latency(stamped.unwrap_or(self.polled.placed));
        }
    }

    #[inline(always)]
    fn set_latency(&mut self, done: Placed) {
        self.done = Some(done.ns);
        let Some(posted) = self.posted else { return };
        self.row.latency_ns = Some(done.ns - posted.ns);
        if self.row.direction == Direction::Rx {
            self.row.clock_bound_ns = joint_bound(done.bound_ns, posted.bound_ns);
        }
    }

    /// The earliest that the row's message can have completed, on this end's clock: when it was posted, as far as the
    /// two hosts' clocks can tell, or else when the run started.
    fn earliest_completion(&self) -> HostNs {
        let polled = self.polled;
        let since_post = self.posted.and_then(|posted| {
            let clock_error = match self.row.direction {
                Direction::Rx => polled.placed.bound_ns? + posted.bound_ns?,
                Direction::Tx => 0.0,
            };
            Some((polled.placed.ns - posted.ns).saturating_add(clock_error as i64))
        });
        match since_post {
            Some(nanos) => polled.host_ns - nanos,
            None => self
                .end
                .timeline
                .host_ns(self.end.recording.manifest.started),
        }
    }

    /// Adds the NIC's stamp to the row. Returns its time, if it can be believed and placed.
    #[inline(never)]
    fn set_stamp(&mut self, completed: &Completed) -> Option<Placed> {
        let range = StampRange {
            earliest_ns: self.earliest_completion(),
            polled_ns: self.polled.host_ns,
        };
        let has_ticks = self.end.recording.layout(self.row.direction).ticks;
        self.row.nic_ticks = Some(if has_ticks {
            completed.ticks
        } else {
            completed.wallclock
        });
        match self.stamps.convert(completed, range)? {
            Stamp::Host(stamp) => {
                // The bound is taken at the stamp. The poll can be seconds later, and so nearer to a clock probe.
                let placed = self.end.timeline.place(stamp.ns);
                self.row.completed_ns = Some(placed.ns.get());
                Some(Placed {
                    bound_ns: placed.bound_ns.map(|bound| bound + stamp.bound_ns),
                    ..placed
                })
            }
            Stamp::Elapsed(elapsed) => {
                self.row.nic_elapsed_ns = Some(elapsed.get());
                None
            }
        }
    }
}
