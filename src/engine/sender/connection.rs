//! One connection's sending state.

use std::collections::VecDeque;
use std::ops::Range;

use crate::clock::TickSpan;
use crate::clock::Ticks;
use crate::engine::Journal;
use crate::engine::message::MessageId;
use crate::engine::pacing::Pacer;
use crate::engine::wr_builder::WrBuilder;
use crate::plan::Plan;
use crate::rdma::SendWrChain;
use crate::trace::StreamCounts;

/// Messages go in two legs, the warm-up and the run, and the first drains before the second starts.
pub struct SendConnection {
    pub list: SendWrChain,
    pub journal: Journal,
    /// The next message's number.
    pub posted: u64,
    pub completed: u64,
    /// Credits, or the turn in ping-pong, allow messages below this.
    pub allowed: u64,
    /// Posting stops here until all has completed: the leg's end, or a reply to skip.
    pub stop: u64,
    /// Only once the warm-up is over.
    pub pacer: Option<Pacer>,
    /// The empty sends that follow verified writes.
    pub announcements: Option<SendWrChain>,
    pub is_scheduled: bool,
    pub is_short_of_credit: bool,
    pub is_finished: bool,
    pub starved_since: Option<Ticks>,
    /// The last position that the receiver was told.
    pub announced: u64,
    pub tally: StreamCounts,
    warmup: u64,
    signal_every: u64,
    is_recording: bool,
    is_timed: bool,
    /// Whether its time was up, as opposed to its being stopped early.
    is_closed: bool,
    total: u64,
    unstarted_pacer: Option<Pacer>,
    /// Replies whose requests were lost.
    to_skip: VecDeque<Range<u64>>,
    skipped: u64,
    /// The request whose reply is awaited, and when that was first noticed.
    awaiting: (u64, Ticks),
}

impl SendConnection {
    pub fn new(
        plan: &Plan,
        list: SendWrChain,
        announcements: Option<SendWrChain>,
        journal: Journal,
        pacer: Option<Pacer>,
    ) -> Self {
        Self {
            list,
            journal,
            posted: 0,
            completed: 0,
            allowed: 0,
            stop: plan.warmup,
            pacer: None,
            announcements,
            is_scheduled: false,
            is_short_of_credit: false,
            is_finished: false,
            starved_since: None,
            announced: 0,
            tally: StreamCounts::default(),
            warmup: plan.warmup,
            signal_every: plan.signal_every.into(),
            is_recording: false,
            is_timed: plan.duration_ns.is_some(),
            is_closed: false,
            total: plan
                .count
                .map_or(MessageId::NUMBER_MASK, |count| plan.warmup + count),
            unstarted_pacer: pacer,
            to_skip: VecDeque::with_capacity(4),
            skipped: 0,
            awaiting: (0, Ticks::default()),
        }
    }

    fn leg_end(&self) -> u64 {
        if self.is_recording {
            self.total
        } else {
            self.warmup.min(self.total)
        }
    }

    fn set_stop(&mut self) {
        self.stop = self
            .leg_end()
            .min(self.to_skip.front().map_or(u64::MAX, |skip| skip.start))
            .max(self.posted);
    }

    #[inline(always)]
    pub fn is_at_a_boundary(&self) -> bool {
        self.completed == self.stop
    }

    /// Messages below this may be posted now. Only a leg's last list is short.
    #[inline(always)]
    pub fn limit(&self, depth: u64, post_list: u64) -> u64 {
        let most = self
            .stop
            .min(self.allowed)
            .min(self.completed + depth)
            .max(self.posted);
        if post_list == 1 || most == self.stop {
            most
        } else {
            most - (most - self.posted) % post_list
        }
    }

    /// Says whether the warm-up has just ended.
    pub fn cross_boundary(&mut self, now: Ticks) -> bool {
        if let Some(skip) = self
            .to_skip
            .front()
            .filter(|skip| skip.start == self.posted)
            .cloned()
        {
            self.to_skip.pop_front();
            self.skipped += skip.end.saturating_sub(skip.start.max(self.warmup));
            (self.posted, self.completed) = (skip.end, skip.end);
            self.journal
                .renumber(skip.end.saturating_sub(self.warmup), 0);
        }
        let starts_recording = !self.is_recording && self.posted >= self.leg_end();
        if starts_recording {
            (self.is_recording, self.tally.first_posted) = (true, Some(now));
            self.pacer = self.unstarted_pacer.take();
            self.pacer.iter_mut().for_each(|pacer| pacer.start_at(now));
        }
        self.set_stop();
        starts_recording
    }

    /// Whether a signalled send is outstanding, in a leg whose last has yet to be posted.
    pub fn awaits_completion(&self) -> bool {
        self.posted - self.completed >= self.signal_every
    }

    /// Says whether the last message has just completed.
    pub fn finish(&mut self) -> bool {
        self.is_recording
            && self.completed >= self.total
            && !std::mem::replace(&mut self.is_finished, true)
    }

    /// Ends the run after the replies that are owed, or else as soon as the last message is a signalled one.
    pub fn close(&mut self, after_replies: bool) {
        let ends_unsignalled = !self
            .posted
            .saturating_sub(self.warmup)
            .is_multiple_of(self.signal_every);
        let last = if after_replies {
            self.allowed
        } else {
            self.posted + u64::from(ends_unsignalled)
        };
        self.total = self.total.min(last);
        self.is_scheduled = false;
        self.is_closed = true;
        self.set_stop();
    }

    /// When the next message was due, if it is by `now`. Otherwise it asks to be woken.
    pub fn take_due(&mut self, now: Ticks, wake_at: impl FnOnce(Ticks)) -> Option<Ticks> {
        let (due, is_over) = self
            .pacer
            .as_ref()
            .map(|pacer| (pacer.due(), pacer.is_over()))?;
        if is_over {
            self.close(false);
        }
        if self.posted == self.stop {
            return None;
        }
        if due > now {
            if !std::mem::replace(&mut self.is_scheduled, true) {
                wake_at(due);
            }
            return None;
        }
        self.pacer.as_mut()?.advance();
        Some(due)
    }

    pub fn compose(&mut self, wr_builder: &WrBuilder, first: MessageId, count: u32) {
        let end = self.leg_end();
        wr_builder.compose(&mut self.list, first, count, end);
    }

    /// Notes a shortage of credit, and says whether it is a new one.
    #[inline(always)]
    pub fn review_credit(&mut self, rx_depth: u64, post_list: u64, now: Ticks) -> bool {
        let left = self.allowed - self.posted;
        if self.allowed >= self.stop || left > rx_depth / 2 && left >= post_list {
            return false;
        }
        if left < post_list {
            self.starved_since.get_or_insert(now);
        }
        !std::mem::replace(&mut self.is_short_of_credit, true)
    }

    /// Request `number` has arrived. Any before it that have not are not waited for.
    #[inline]
    pub fn skip_replies_below(&mut self, number: u64) {
        if number > self.allowed {
            self.to_skip.push_back(self.allowed..number);
            self.set_stop();
        }
    }

    pub fn has_waited_for_reply(&mut self, now: Ticks, timeout: TickSpan) -> bool {
        if self.awaiting.0 != self.posted {
            self.awaiting = (self.posted, now);
        }
        self.posted > 0 && self.allowed == self.posted && now >= self.awaiting.1 + timeout
    }

    pub fn final_tally(&self) -> StreamCounts {
        let settled_below = self.completed.saturating_sub(self.warmup);
        let errors = self.posted.saturating_sub(self.warmup) - settled_below;
        // A timed run's window starts here even if nothing was ever posted.
        let first_posted = self
            .tally
            .first_posted
            .filter(|_| self.is_timed || self.posted > self.warmup);
        let unsent = self
            .pacer
            .as_ref()
            .filter(|_| self.is_closed)
            .map(Pacer::left);
        StreamCounts {
            messages: settled_below - self.skipped,
            errors,
            settled_below,
            unsent,
            first_posted,
            ..self.tally
        }
    }
}
