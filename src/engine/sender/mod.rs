//! A polling thread's sending half: which connection may post, and posting.

mod connection;
mod reap;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub use self::connection::SendConnection;
use super::credits::{CreditOutbox, NoticeKind};
use super::loop_clock::LoopClock;
use super::message::{MessageId, Numbering};
use super::pacing::CATCH_UP;
use super::worklist::Worklist;
use super::wr_builder::WrBuilder;
use crate::clock::TickSpan;
use crate::clock::Ticks;
use crate::error::Result;
use crate::plan::{Pattern, Plan, Side, Timestamps};

/// Numbers from here on are not messages, but the sends that follow verified writes. They complete only to fail.
const ANNOUNCEMENTS: u64 = MessageId::NUMBER_MASK - 1024;

/// What a pattern lets this end send.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    /// As far as the other end has granted.
    OnCredit,
    Freely,
    /// A request once the last has its reply.
    Requests,
    /// A reply to each request.
    Replies,
}

pub struct Sender {
    pub connections: Vec<SendConnection>,
    ready: Worklist,
    /// Paced connections whose next message is not due yet.
    scheduled: BinaryHeap<Reverse<(Ticks, u32)>>,
    wr_builder: WrBuilder,
    composes_each: bool,
    checks_results: bool,
    stamps_posts: bool,
    /// Whether each post is one message like the last, unpaced, stamped and recorded, as it is by default.
    posts_are_bare: bool,
    turn: Turn,
    numbering: Numbering,
    depth: u64,
    post_list: u64,
    /// The most messages between two polls, so that completions are not left waiting behind posts.
    burst: u64,
    /// By the first of the ready connections.
    posted_this_turn: u64,
    rx_depth: u64,
    duration: Option<TickSpan>,
    deadline: Option<Ticks>,
    outstanding: u64,
    warming_up: usize,
    unfinished: usize,
    short_of_credit: usize,
    pub completed: u64,
    pub credit_wait: TickSpan,
}

impl Sender {
    pub fn new(
        plan: &Plan,
        side: Side,
        numbering: Numbering,
        wr_builder: WrBuilder,
        mut connections: Vec<SendConnection>,
        meter: &LoopClock,
    ) -> Self {
        for (index, connection) in connections.iter_mut().enumerate() {
            wr_builder.compose(
                &mut connection.list,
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
            turn: match (plan.pattern, side) {
                (Pattern::Pingpong, Side::Client) => Turn::Requests,
                (Pattern::Pingpong, Side::Server) => Turn::Replies,
                _ if plan.uses_credits() => Turn::OnCredit,
                _ => Turn::Freely,
            },
            numbering,
            depth: plan.depth.into(),
            post_list: plan.post_list.into(),
            burst: plan.poll_batch.next_multiple_of(plan.post_list).into(),
            posted_this_turn: 0,
            rx_depth: plan.rx_depth.into(),
            duration: plan.duration().map(|duration| {
                meter.ticks(if plan.is_paced(side) {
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
        }
    }

    /// The other end is ready.
    pub fn begin(&mut self) {
        let allowed = match self.turn {
            Turn::OnCredit => self.rx_depth,
            Turn::Freely => u64::MAX,
            Turn::Requests => 1,
            Turn::Replies => 0,
        };
        (0..self.connections.len()).for_each(|index| self.allow(index, allowed));
    }

    #[inline]
    fn allow(&mut self, index: usize, below: u64) {
        let connection = &mut self.connections[index];
        connection.allowed = connection.allowed.max(below);
        self.ready.add(index);
    }

    pub fn grant(&mut self, index: usize, below: u64, now: Ticks) {
        let Some(connection) = self
            .connections
            .get_mut(index)
            .filter(|_| self.turn == Turn::OnCredit)
        else {
            return;
        };
        self.short_of_credit -= usize::from(std::mem::take(&mut connection.is_short_of_credit));
        self.credit_wait += connection
            .starved_since
            .take()
            .map_or(TickSpan::ZERO, |since| now.since(since).max(TickSpan::ZERO));
        self.allow(index, below);
    }

    #[inline]
    pub fn takes_turns(&self) -> bool {
        matches!(self.turn, Turn::Requests | Turn::Replies)
    }

    /// In ping-pong, this message has arrived.
    #[inline]
    pub fn answer(&mut self, id: MessageId) {
        if self.turn == Turn::Replies {
            self.connections[id.index].skip_replies_below(id.number);
        }
        self.allow(
            id.index,
            id.number + if self.turn == Turn::Requests { 2 } else { 1 },
        );
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline]
    pub fn has_outstanding(&self) -> bool {
        self.outstanding > 0
    }

    /// Whether it has anything to post or to wait for, other than an arrival.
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

    pub fn is_waiting_on_schedule(&self) -> bool {
        let next = self
            .scheduled
            .peek()
            .map(|&Reverse((_, index))| &self.connections[index as usize]);
        next.is_some_and(|connection| !connection.awaits_completion())
    }

    /// When there will next be something to do, if nothing arrives.
    pub fn next_deadline(&self) -> Option<Ticks> {
        self.scheduled
            .peek()
            .map(|&Reverse((due, _))| due)
            .into_iter()
            .chain(self.deadline)
            .min()
    }

    /// Posts a burst on the connection whose turn it is, and says whether any was ready.
    #[inline(always)]
    pub fn send(&mut self, meter: &mut LoopClock, outbox: &mut CreditOutbox) -> Result<bool> {
        if !self.scheduled.is_empty() {
            self.wake_those_due(meter);
        }
        let Some(index) = self.ready.first() else {
            return Ok(false);
        };
        if self.connections[index].is_at_a_boundary() {
            self.cross_boundary(index, meter, outbox);
        }
        let connection = &self.connections[index];
        let (before, limit) = (
            connection.posted,
            connection.limit(self.depth, self.post_list),
        );
        let burst_ends = limit.min(before + self.burst);
        let posting = match self.posts_are_bare && before >= self.numbering.warmup {
            true => self.post_bare(index, burst_ends, meter),
            false => self.post_up_to(index, burst_ends, meter),
        };
        let connection = &mut self.connections[index];
        // Those before a refused post still complete.
        self.outstanding += connection.posted - before;
        posting?;
        if self.turn == Turn::OnCredit {
            self.short_of_credit +=
                usize::from(connection.review_credit(self.rx_depth, self.post_list, meter.now));
        }
        // A turn lasts for a send queue's worth, since each change of connection costs cache misses.
        let was_cut_short = connection.posted == burst_ends && burst_ends < limit;
        self.posted_this_turn += connection.posted - before;
        if !was_cut_short || self.posted_this_turn >= self.depth {
            self.ready.take();
            self.posted_this_turn = 0;
            if was_cut_short || (connection.is_at_a_boundary() && !connection.is_finished) {
                self.ready.add(index);
            }
        }
        Ok(true)
    }

    /// Posts the messages below `end`, as far as they are due.
    #[inline(never)]
    fn post_up_to(&mut self, index: usize, end: u64, meter: &mut LoopClock) -> Result<()> {
        let connection = &mut self.connections[index];
        let (clock, warmup, mut last_post) = (meter.clock, self.numbering.warmup, meter.now);
        while connection.posted < end {
            let mut due = None;
            if connection.pacer.is_some() {
                due = connection.take_due(meter.now, |at| {
                    self.scheduled.push(Reverse((at, index as u32)))
                });
                if due.is_none() {
                    break;
                }
            }
            let (number, count) = (
                connection.posted,
                self.post_list.min(end - connection.posted) as u32,
            );
            let id = MessageId { index, number };
            if self.composes_each {
                connection.compose(&self.wr_builder, id, count);
            }
            let posting = connection.list.post(id.pack(), count, || {
                if self.stamps_posts {
                    clock.read()
                } else {
                    last_post
                }
            });
            last_post = posting.map_err(|error| error.within(self.numbering.message(id)))?;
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
                announcements.post(
                    MessageId {
                        index,
                        number: ANNOUNCEMENTS,
                    }
                    .pack(),
                    count,
                    || (),
                )?;
            }
        }
        meter.observe(last_post);
        Ok(())
    }

    /// [`Self::post_up_to`] for bare posts, in half the instructions. It stops early where a chunk of the journal
    /// ends, and their completions make the connection ready again.
    #[inline(never)]
    fn post_bare(&mut self, index: usize, end: u64, meter: &mut LoopClock) -> Result<()> {
        let SendConnection {
            list,
            journal,
            posted,
            ..
        } = &mut self.connections[index];
        let (clock, mut last_post, mut id) = (
            meter.clock,
            meter.now,
            MessageId {
                index,
                number: *posted,
            }
            .pack(),
        );
        let mut posting = Ok(());
        for place in journal.post_places((end - *posted) as usize) {
            match list.post(id, 1, || clock.read()) {
                Ok(at) => last_post = at,
                Err(error) => {
                    posting = Err(error);
                    break;
                }
            }
            // Only now, since a doorbell waits for earlier stores, and this one may miss the cache.
            place.set(last_post);
            id += 1;
        }
        let next = MessageId::unpack(id);
        journal.keep_posts((next.number - std::mem::replace(posted, next.number)) as usize);
        meter.observe(last_post);
        posting.map_err(|error| error.within(self.numbering.message(next)))
    }

    fn wake_those_due(&mut self, meter: &mut LoopClock) {
        meter.refresh();
        while let Some(&Reverse((_, index))) = self
            .scheduled
            .peek()
            .filter(|&&Reverse((due, _))| due <= meter.now)
        {
            self.scheduled.pop();
            self.connections[index as usize].is_scheduled = false;
            self.ready.add(index as usize);
        }
    }

    /// All that could be posted has completed: the warm-up is over, or replies are skipped, or the run is.
    #[cold]
    fn cross_boundary(&mut self, index: usize, meter: &mut LoopClock, outbox: &mut CreditOutbox) {
        meter.refresh();
        let connection = &mut self.connections[index];
        if connection.cross_boundary(meter.now) {
            self.warming_up -= 1;
            if self.warming_up == 0 && self.turn != Turn::Replies {
                self.deadline = self.duration.map(|duration| meter.now + duration);
            }
        }
        if connection.finish() {
            self.unfinished -= 1;
            self.short_of_credit -= usize::from(std::mem::take(&mut connection.is_short_of_credit));
            outbox.add(NoticeKind::Finished, index, connection.posted);
        }
    }

    /// Ends a timed run whose time is up, and replies once the requests have ended.
    pub fn close_if_over(&mut self, now: Ticks, requests_are_over: bool) {
        let replies_are_over = self.turn == Turn::Replies && requests_are_over && !self.is_done();
        if replies_are_over || self.deadline.take_if(|deadline| now >= *deadline).is_some() {
            self.scheduled.clear();
            for (index, connection) in self.connections.iter_mut().enumerate() {
                connection.close(replies_are_over);
                self.ready.add(index);
            }
        }
    }

    /// On UD, gets connections going again that wait for something that may have been lost.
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
            if self.turn == Turn::Requests && connection.has_waited_for_reply(now, reply_timeout) {
                connection.allowed += 1;
                self.ready.add(index);
            }
        }
    }
}
