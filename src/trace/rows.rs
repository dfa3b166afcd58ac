//! Makes the rows of one connection and direction from its journal and the other end's.

use super::clock_mapping::{ClockMapping, Placed};
use super::replay::{Completed, OrderedArrivals, Outstanding, Posted, Posts, Replay, ReplayEvent};
use super::stamps::{Stamp, StampRange, Stamps};
use super::{Batch, Recording, Row, Sampler, Status, StreamCounts, StreamEntry, WcStatus};
use crate::clock::{HostNs, NicNs, RunNs, Ticks};
use crate::error::Result;
use crate::plan::{Direction, Pattern, Plan, Side, Timestamps};

/// An end's recording, with what is needed to read its times.
pub(super) struct EndView {
    pub recording: Recording,
    pub timeline: ClockMapping,
    pub stamps: Stamps,
    /// Whether this process made the recording. Any other came over the network.
    pub is_reference: bool,
}

pub(super) struct StreamRows<'a> {
    plan: &'a Plan,
    end: &'a EndView,
    other: Option<&'a EndView>,
    counts: &'a StreamCounts,
    stamps: Stamps,
    /// The number of polling threads on this side, and the index of this stream's thread. Together
    /// they turn a thread's poll number into one that is unique on its side.
    threads: u64,
    thread_index: u64,
    is_timed: bool,
    row: Row,

    /// The time of the row's post, if it is known.
    posted: Option<Placed>,
    /// The time of the row's completion: its NIC stamp if it has one, or else its poll.
    done: Option<RunNs>,
    /// The last poll's time, which most rows share with the row before.
    polled: ConvertedTime,
}

/// A reading of an end's clock in ticks, in nanoseconds and on the run's timeline.
#[derive(Clone, Copy)]
struct ConvertedTime {
    ticks: Ticks,
    host_ns: HostNs,
    placed: Placed,
}

impl ConvertedTime {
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

/// The error bound of an interval whose ends are on two clocks, rounded up.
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
            counts: &stream.counts,
            stamps: if end.recording.layout(stream.direction).has_stamps() {
                end.stamps.clone()
            } else {
                Stamps::Unused
            },
            threads,
            thread_index: u64::from(stream.connection) % threads,
            is_timed,
            row: Row {
                bytes: plan.size,
                ..Row::new(manifest.side, stream.connection, stream.direction)
            },
            posted: None,
            done: None,
            polled: ConvertedTime::of(manifest.started, &end.timeline),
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
        let mut outstanding = Outstanding::default();
        let sender = Some(&self.end.timeline);
        let signal_every = u64::from(self.plan.signal_every);
        let done_below = self.counts.settled_below;
        // Every `signal_every`th send is signalled, and so is the stream's last.
        let is_unsignalled = |seq: u64| {
            signal_every > 1 && !(seq + 1).is_multiple_of(signal_every) && seq + 1 < done_below
        };
        let without_completion = |seq| {
            if is_unsignalled(seq) {
                Status::Unsignalled
            } else {
                Status::Incomplete
            }
        };
        loop {
            let event = replay.next()?;
            // Outstanding sends below this `seq` will get no completion.
            let next_completed = match event {
                Some(ReplayEvent::Posted) => {
                    outstanding.push(&replay.posted)?;
                    if signal_every == 1 {
                        continue;
                    }
                    0
                }
                Some(ReplayEvent::Completed) => replay.completed.seq,
                None => u64::MAX,
            };
            while let Some(posted) =
                outstanding.pop_if(|seq| seq < next_completed || is_unsignalled(seq))
            {
                self.set_post(posted.seq, sender.zip(Some(&posted)));
                self.set_no_completion(without_completion(posted.seq));
                visit(&self.row)?;
            }
            match event {
                Some(ReplayEvent::Posted) => {}
                Some(ReplayEvent::Completed) => {
                    let posted = outstanding.pop_if(|seq| seq == next_completed);
                    self.set_post(next_completed, sender.zip(posted.as_ref()));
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
        let mut posts = self.other.and_then(posts_of);
        let sender = self.other.map(|other| &other.timeline);
        let is_pingpong = self.plan.pattern == Pattern::Pingpong;
        let has_round_trips = is_pingpong && self.row.side == Side::Client && self.is_timed;
        let mut requests = if has_round_trips {
            posts_of(self.end)
        } else {
            None
        };
        // Only datagrams get lost. On a reliable connection a gap is a completion that the library dropped.
        let missing = if self.plan.transport.can_lose() {
            Status::Lost
        } else {
            Status::Incomplete
        };
        let sampler = Sampler::new(self.plan, connection);

        let mut arrivals = OrderedArrivals::new(replay, self.counts.furthest_behind);
        let mut next_seq = 0;
        let mut posted = None;
        loop {
            let arrival = arrivals.next()?;
            let seq = arrival.map_or(self.counts.settled_below, |arrival| arrival.seq);
            let is_duplicate = arrival.is_some() && seq < next_seq;
            if let Some(posts) = &mut posts {
                while let Some(skipped) = posts.next_below(seq)? {
                    self.set_post(skipped.seq, sender.zip(Some(&skipped)));
                    self.set_no_completion(missing);
                    visit(&self.row)?;
                }
                if !is_duplicate {
                    posted = posts.next_below(seq.saturating_add(1))?;
                }
            } else if !is_pingpong && self.other.is_none() && self.end.is_reference {
                // Without the sender's journal, gaps in `seq` give the missing messages. That does
                // not hold for ping-pong, where only the other end knows whether a reply was ever
                // sent. Nor is it done for the other end's journal, whose gaps can be any size.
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
            if is_duplicate {
                self.row.status = Status::Duplicate;
            } else if let Some(requests) = &mut requests {
                while requests.next_below(seq)?.is_some() {}
                let request = requests.next_below(next_seq)?;
                self.row.scheduled_ns = None;
                if let Some(request) = request
                    && self.row.status == Status::Ok
                {
                    let timeline = &self.end.timeline;
                    self.row.scheduled_ns = request.due.map(|due| timeline.at(due).get());
                    if let Some(answered) = self.done {
                        self.row.rtt_ns = Some(answered - timeline.at(request.at));
                    }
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

        let row = &mut self.row;
        let number = completed
            .batch
            .number
            .wrapping_mul(self.threads)
            .wrapping_add(self.thread_index);
        row.batch = Some(Batch {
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
            self.polled = ConvertedTime::of(completed.at, &self.end.timeline);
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

    /// The earliest time at which the row's message can have completed, on this end's clock. That
    /// is the time of its post less the error between the two hosts' clocks, or the run's start if
    /// either is unknown.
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

    /// Adds the NIC's stamp to the row. Returns its time on the run's timeline, if it passes its
    /// checks and can be converted.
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
        let Stamp { located, elapsed } = self.stamps.convert(completed, range);
        self.row.nic_elapsed_ns = elapsed.map(NicNs::get);
        let stamp = located?;
        // Take the bound at the stamp's time, not the poll's. The poll can be seconds later and
        // nearer to a clock probe, where the bound is smaller.
        let placed = self.end.timeline.place(stamp.ns);
        self.row.completed_ns = Some(placed.ns.get());
        Some(Placed {
            bound_ns: placed.bound_ns.map(|bound| bound + stamp.bound_ns),
            ..placed
        })
    }
}
