//! The sending half of a polling thread: it chooses the next connection and posts its WRs.

mod connection;
mod pingpong;
mod reap;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub use self::connection::SendConnection;
use super::credits::{CreditOutbox, NoticeKind};
use super::evidence::PeriodLog;
use super::loop_clock::LoopClock;
use super::message::{MessageId, Numbering};
use super::pacing::CATCH_UP;
use super::worklist::Worklist;
use super::wr_builder::WrBuilder;
use super::{Activity, Journal};
use crate::clock::{TickSpan, Ticks};
use crate::error::Result;
use crate::plan::{Pattern, Plan, Side, Timestamps};

/// Message numbers from this one up mark the zero-length sends that follow verified writes. Those
/// are unsignalled, so they produce a CQE only when they fail.
const FIRST_ANNOUNCEMENT: u64 = MessageId::NUMBER_MASK - 1024;

/// The rule that decides when this end may post.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FlowControl {
    /// Up to the number that the other end has granted.
    Credits,
    /// Limited only by the depth of the send queue.
    Unlimited,
    /// A ping-pong client posts a request once the previous one has its reply.
    Requests,
    /// A ping-pong server posts one reply for each request.
    Replies,
}

pub struct Sender {
    pub connections: Vec<SendConnection>,
    /// Connections that may be able to post, in round-robin order.
    ready: Worklist,
    /// Paced connections whose next message is not due yet.
    scheduled: BinaryHeap<Reverse<(Ticks, u32)>>,
    wr_builder: WrBuilder,
    /// Whether the WRs must be filled in again before each post.
    composes_each: bool,
    checks_results: bool,
    stamps_posts: bool,
    /// Whether [`Self::post_bare`] applies, as it does by default: each post is one WR that is the
    /// same as the last, is not paced, and is timestamped and recorded.
    posts_are_bare: bool,
    flow_control: FlowControl,
    numbering: Numbering,
    depth: u64,
    post_list: u64,
    /// The most messages posted between two polls, so that CQEs do not wait behind a long series of
    /// posts.
    burst: u64,
    /// Messages posted by the connection at the head of `ready` since it got there.
    posted_this_turn: u64,
    rx_depth: u64,
    duration: Option<TickSpan>,
    deadline: Option<Ticks>,
    /// Messages posted and not yet completed, on all connections.
    outstanding: u64,
    /// How many connections are still in their warm-up.
    warming_up: usize,
    unfinished: usize,
    short_of_credit: usize,
    pub completed: u64,
    pub credit_wait: TickSpan,
    pub credit_waits: PeriodLog,
}

impl Sender {
    pub fn new(
        plan: &Plan,
        side: Side,
        numbering: Numbering,
        wr_builder: WrBuilder,
        mut connections: Vec<SendConnection>,
        loop_clock: &LoopClock,
    ) -> Self {
        for (index, connection) in connections.iter_mut().enumerate() {
            wr_builder.prepare(&mut connection.wr_chain, index);
            wr_builder.compose(
                &mut connection.wr_chain,
                MessageId { index, number: 0 },
                plan.post_list,
                u64::MAX,
            );
        }
        let count = connections.len();
        Self {
            connections,
            ready: Worklist::new(count),
            scheduled: BinaryHeap::with_capacity(count),
            composes_each: wr_builder.messages_differ(),
            checks_results: wr_builder.checks_results(),
            posts_are_bare: plan.post_list == 1
                && plan.sample == 1
                && plan.timestamps != Timestamps::Off
                && !(wr_builder.messages_differ()
                    || plan.is_paced(side)
                    || plan.announces_writes()),
            wr_builder,
            stamps_posts: plan.timestamps != Timestamps::Off,
            flow_control: match (plan.pattern, side) {
                (Pattern::Pingpong, Side::Client) => FlowControl::Requests,
                (Pattern::Pingpong, Side::Server) => FlowControl::Replies,
                _ if plan.uses_credits() => FlowControl::Credits,
                _ => FlowControl::Unlimited,
            },
            numbering,
            depth: plan.depth.into(),
            post_list: plan.post_list.into(),
            burst: plan.poll_batch.next_multiple_of(plan.post_list).into(),
            posted_this_turn: 0,
            rx_depth: plan.rx_depth.into(),
            duration: plan.duration().map(|duration| {
                loop_clock.ticks(if plan.is_paced(side) {
                    duration + CATCH_UP
                } else {
                    duration
                })
            }),
            deadline: None,
            outstanding: 0,
            warming_up: count,
            unfinished: count,
            short_of_credit: 0,
            completed: 0,
            credit_wait: TickSpan::ZERO,
            credit_waits: PeriodLog::new(loop_clock.log_limits),
        }
    }

    /// Sets each connection's first limit, once the other end's `Begin` notice has arrived.
    pub fn begin(&mut self) {
        let allowed = match self.flow_control {
            FlowControl::Credits => self.rx_depth,
            FlowControl::Unlimited => u64::MAX,
            FlowControl::Requests => 1,
            FlowControl::Replies => 0,
        };
        for index in 0..self.connections.len() {
            self.allow(index, allowed);
        }
    }

    #[inline]
    fn allow(&mut self, index: usize, below: u64) {
        let connection = &mut self.connections[index];
        connection.allowed = connection.allowed.max(below);
        self.ready.add(index);
    }

    /// Handles a `Grant` notice, which allows the messages numbered under `below`.
    pub fn grant(&mut self, index: usize, below: u64, now: Ticks) {
        if self.flow_control != FlowControl::Credits {
            return;
        }
        let Some(connection) = self.connections.get_mut(index) else {
            return;
        };
        if std::mem::take(&mut connection.is_short_of_credit) {
            self.short_of_credit -= 1;
        }
        if let Some(since) = connection.starved_since.take() {
            self.credit_wait += now.since(since).max(TickSpan::ZERO);
            self.credit_waits.offer(since, now);
        }
        self.allow(index, below);
    }

    /// Logs the credit waits that no grant ended before the loop did.
    pub fn end_credit_waits(&mut self, now: Ticks) {
        for since in self.connections.iter().filter_map(|one| one.starved_since) {
            self.credit_waits.offer(since, now);
        }
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline]
    pub fn has_outstanding(&self) -> bool {
        self.outstanding > 0
    }

    /// Whether the sender has anything to post, or waits for anything other than an incoming
    /// message.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_outstanding()
            || self.has_ready()
            || self.wants_credit()
            || !self.scheduled.is_empty()
    }

    #[inline]
    pub fn wants_credit(&self) -> bool {
        self.short_of_credit > 0
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    /// Whether the next paced connection waits only for its due time, and not for a CQE.
    pub fn is_waiting_on_schedule(&self) -> bool {
        let next = self
            .scheduled
            .peek()
            .map(|&Reverse((_, index))| &self.connections[index as usize]);
        next.is_some_and(|connection| !connection.awaits_completion())
    }

    /// The next time at which the sender has work even if nothing arrives: a paced message, or the
    /// end of a timed run.
    pub fn next_deadline(&self) -> Option<Ticks> {
        let next_due = self.scheduled.peek().map(|&Reverse((due, _))| due);
        [next_due, self.deadline].into_iter().flatten().min()
    }

    /// Posts a burst on the connection at the head of `ready`. Returns `Idle` if no connection was
    /// ready.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        loop_clock: &mut LoopClock,
        outbox: &mut CreditOutbox,
    ) -> Result<Activity> {
        if !self.scheduled.is_empty() {
            self.wake_those_due(loop_clock);
        }
        let Some(index) = self.ready.first() else {
            return Ok(Activity::Idle);
        };
        if self.connections[index].is_at_a_boundary() {
            self.cross_boundary(index, loop_clock, outbox);
        }
        let connection = &self.connections[index];
        let before = connection.posted;
        let limit = connection.limit(self.depth, self.post_list);
        let burst_ends = limit.min(before + self.burst);
        let posting = if self.posts_are_bare && before >= self.numbering.warmup {
            self.post_bare(index, burst_ends, loop_clock)
        } else {
            self.post_up_to(index, burst_ends, loop_clock)
        };
        let connection = &mut self.connections[index];
        // Count the WRs before checking for an error, since those before a refused one still
        // complete.
        self.outstanding += connection.posted - before;
        posting?;
        if self.flow_control == FlowControl::Credits {
            self.short_of_credit += usize::from(connection.review_credit(
                self.rx_depth,
                self.post_list,
                loop_clock.now,
            ));
        }
        // A connection stays at the head for up to `depth` messages, since each change of
        // connection costs cache misses.
        let was_cut_short = connection.posted == burst_ends && burst_ends < limit;
        self.posted_this_turn += connection.posted - before;
        if !was_cut_short || self.posted_this_turn >= self.depth {
            self.ready.take();
            self.posted_this_turn = 0;
            if was_cut_short || (connection.is_at_a_boundary() && !connection.is_finished) {
                self.ready.add(index);
            }
        }
        Ok(Activity::Busy)
    }

    /// Posts the messages below `end`. A paced connection stops at the first that is not yet due.
    #[inline(never)]
    fn post_up_to(&mut self, index: usize, end: u64, loop_clock: &mut LoopClock) -> Result<()> {
        let connection = &mut self.connections[index];
        let clock = loop_clock.clock;
        let warmup = self.numbering.warmup;
        let mut last_post = loop_clock.now;
        while connection.posted < end {
            let mut due = None;
            if connection.pacer.is_some() {
                due = connection.take_due(loop_clock.now, |at| {
                    self.scheduled.push(Reverse((at, index as u32)))
                });
                if due.is_none() {
                    break;
                }
            }
            let number = connection.posted;
            let count = self.post_list.min(end - number) as u32;
            let id = MessageId { index, number };
            if self.composes_each {
                connection.compose(&self.wr_builder, id, count);
            }
            if self.stamps_posts {
                last_post = clock.read();
            }
            let posting = connection.wr_chain.post(id.pack(), count);
            posting.map_err(|error| error.within(self.numbering.message(id)))?;
            connection.wr_chain.next_slot();
            connection.posted += u64::from(count);
            if number >= warmup {
                connection.journal.posted(
                    number - warmup,
                    count,
                    number - connection.completed,
                    last_post,
                    due,
                );
            }
            if let Some(announcements) = &mut connection.announcements {
                let first = MessageId {
                    index,
                    number: FIRST_ANNOUNCEMENT,
                };
                announcements.post(first.pack(), count)?;
            }
        }
        loop_clock.observe(last_post);
        Ok(())
    }

    /// Does the work of [`Self::post_up_to`] in half the instructions, when `posts_are_bare`. It
    /// stops early at the end of a journal chunk. The CQEs of what it did post then make the
    /// connection ready again.
    #[inline(never)]
    fn post_bare(&mut self, index: usize, end: u64, loop_clock: &mut LoopClock) -> Result<()> {
        let SendConnection {
            wr_chain,
            journal,
            posted,
            ..
        } = &mut self.connections[index];
        let clock = loop_clock.clock;
        let first = MessageId {
            index,
            number: *posted,
        };
        let words = journal.room_for_posts((end - *posted) as usize);
        let mut last_post = loop_clock.now;
        let (count, posting) = wr_chain.post_singly(first.pack(), words, || {
            last_post = clock.read();
            Journal::post_word(last_post)
        });
        loop_clock.observe(last_post);
        journal.keep_posts(count);
        *posted += count as u64;
        let number = *posted;
        posting.map_err(|error| error.within(self.numbering.message(MessageId { index, number })))
    }

    fn wake_those_due(&mut self, loop_clock: &mut LoopClock) {
        loop_clock.refresh();
        while let Some(&Reverse((due, index))) = self.scheduled.peek()
            && due <= loop_clock.now
        {
            self.scheduled.pop();
            self.connections[index as usize].is_scheduled = false;
            self.ready.add(index as usize);
        }
    }

    /// Handles a connection whose messages below `stop` have all completed. Either its warm-up is
    /// over, or it has replies to skip, or it has finished.
    #[cold]
    fn cross_boundary(
        &mut self,
        index: usize,
        loop_clock: &mut LoopClock,
        outbox: &mut CreditOutbox,
    ) {
        loop_clock.refresh();
        let connection = &mut self.connections[index];
        if connection.cross_boundary(loop_clock.now) {
            self.warming_up -= 1;
            if self.warming_up == 0 && self.flow_control != FlowControl::Replies {
                self.deadline = self.duration.map(|duration| loop_clock.now + duration);
            }
        }
        if connection.finish() {
            self.unfinished -= 1;
            if std::mem::take(&mut connection.is_short_of_credit) {
                self.short_of_credit -= 1;
            }
            outbox.add(NoticeKind::Finished, index, connection.posted);
        }
    }

    /// Closes every connection if a timed run's deadline has passed, or if this end sends replies
    /// and the requests have ended.
    pub fn close_if_over(&mut self, now: Ticks, requests_are_over: bool) {
        let replies_are_over =
            self.flow_control == FlowControl::Replies && requests_are_over && !self.is_done();
        if replies_are_over || self.deadline.take_if(|deadline| now >= *deadline).is_some() {
            self.scheduled.clear();
            for (index, connection) in self.connections.iter_mut().enumerate() {
                connection.close(replies_are_over);
                self.ready.add(index);
            }
        }
    }

    /// On UD, restarts the connections that a lost datagram may have stalled. One without credits
    /// reports its position, and one whose reply has timed out sends its next request.
    pub fn recover_from_loss(
        &mut self,
        now: Ticks,
        reply_timeout: TickSpan,
        outbox: &mut CreditOutbox,
    ) {
        for (index, connection) in self.connections.iter_mut().enumerate() {
            if connection.starved_since.is_some() && connection.announced != connection.posted {
                connection.announced = connection.posted;
                outbox.add(NoticeKind::Position, index, connection.posted);
            }
            if self.flow_control == FlowControl::Requests
                && connection.has_waited_for_reply(now, reply_timeout)
            {
                connection.allowed += 1;
                self.ready.add(index);
            }
        }
    }
}
