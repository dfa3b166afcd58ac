//! One connection's sending state.

use std::collections::VecDeque;
use std::ops::Range;

use crate::clock::{TickSpan, Ticks};
use crate::engine::Journal;
use crate::engine::message::MessageId;
use crate::engine::pacing::Pacer;
use crate::engine::wr_builder::WrBuilder;
use crate::plan::Plan;
use crate::rdma::SendWrChain;
use crate::trace::StreamCounts;

/// A connection sends in two stages, the warm-up and then the measured run. Every warm-up message
/// completes before the first measured one is posted.
pub struct SendConnection {
    pub wr_chain: SendWrChain,
    pub journal: Journal,
    /// The next message's number.
    pub posted: u64,
    /// All messages below this have completed.
    pub completed: u64,
    /// Messages below this may be posted. Credits raise it, or in ping-pong the other end's
    /// messages do.
    pub allowed: u64,
    /// Posting pauses at this number until every posted WR has completed. It is the end of the
    /// stage, or the next reply to skip.
    pub stop: u64,
    /// `None` until the warm-up is over, since the warm-up is not paced.
    pub pacer: Option<Pacer>,
    /// The zero-length sends that follow verified writes, to tell the target to check them.
    pub announcements: Option<SendWrChain>,
    /// Whether the connection is in the sender's heap of paced connections.
    pub is_scheduled: bool,
    /// Whether credits are low enough that the loop polls for a grant in every iteration.
    pub is_short_of_credit: bool,
    pub is_finished: bool,
    /// When the credits became too few for one post, if no grant has arrived since.
    pub starved_since: Option<Ticks>,
    /// The number in the last `Position` notice.
    pub announced: u64,
    pub counts: StreamCounts,
    warmup: u64,
    signal_every: u64,
    is_recording: bool,
    is_timed: bool,
    /// Whether the run reached its planned end through [`Self::close`], rather than being stopped
    /// early.
    is_closed: bool,
    /// One past the last message's number.
    total: u64,
    unstarted_pacer: Option<Pacer>,
    /// The numbers of the replies that will not be sent, because their requests were lost.
    to_skip: VecDeque<Range<u64>>,
    skipped: u64,
    /// The value of `posted` when the wait for a reply was first noticed.
    awaited_at_posted: u64,
    /// When that wait was first noticed.
    awaiting_since: Ticks,
}

impl SendConnection {
    pub fn new(
        plan: &Plan,
        wr_chain: SendWrChain,
        announcements: Option<SendWrChain>,
        journal: Journal,
        pacer: Option<Pacer>,
    ) -> Self {
        Self {
            wr_chain,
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
            counts: StreamCounts::default(),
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
            awaited_at_posted: 0,
            awaiting_since: Ticks::default(),
        }
    }

    fn stage_end(&self) -> u64 {
        if self.is_recording {
            self.total
        } else {
            self.warmup.min(self.total)
        }
    }

    fn set_stop(&mut self) {
        self.stop = self
            .stage_end()
            .min(self.to_skip.front().map_or(u64::MAX, |skip| skip.start))
            .max(self.posted);
    }

    /// Whether every message below `stop` has completed, so that [`Self::cross_boundary`] is due.
    #[inline(always)]
    pub fn is_at_a_boundary(&self) -> bool {
        self.completed == self.stop
    }

    /// Messages below the result may be posted now. It is rounded down to whole post lists, except
    /// for the last list before `stop`.
    #[inline(always)]
    pub fn limit(&self, depth: u64, post_list: u64) -> u64 {
        let limit = self
            .stop
            .min(self.allowed)
            .min(self.completed + depth)
            .max(self.posted);
        if post_list == 1 || limit == self.stop {
            limit
        } else {
            limit - (limit - self.posted) % post_list
        }
    }

    /// Moves on from `stop`, past skipped replies or into the measured run. Returns whether the
    /// warm-up has just ended.
    pub fn cross_boundary(&mut self, now: Ticks) -> bool {
        if let Some(skip) = self.to_skip.front().cloned()
            && skip.start == self.posted
        {
            self.to_skip.pop_front();
            self.skipped += skip.end.saturating_sub(skip.start.max(self.warmup));
            self.posted = skip.end;
            self.completed = skip.end;
            self.journal
                .renumber(skip.end.saturating_sub(self.warmup), 0);
        }
        let starts_recording = !self.is_recording && self.posted >= self.stage_end();
        if starts_recording {
            self.is_recording = true;
            self.counts.first_posted = Some(now);
            self.pacer = self.unstarted_pacer.take();
            if let Some(pacer) = &mut self.pacer {
                pacer.start_at(now);
            }
        }
        self.set_stop();
        starts_recording
    }

    /// Whether a signalled WR is outstanding. Valid only until the stage's last message is posted,
    /// since that one is always signalled.
    pub fn awaits_completion(&self) -> bool {
        self.posted - self.completed >= self.signal_every
    }

    /// Marks the connection as finished if its last message has completed. Returns true only the
    /// first time.
    pub fn finish(&mut self) -> bool {
        self.is_recording
            && self.completed >= self.total
            && !std::mem::replace(&mut self.is_finished, true)
    }

    /// Ends the run. With `after_replies`, the replies still owed are sent first. Otherwise one
    /// more message is sent if the last was unsignalled, so that a CQE covers every WR.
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

    /// If the next paced message is due by `now`, advances the schedule and returns its due time.
    /// If it is due later, passes that time to `wake_at`, unless the connection is already
    /// scheduled.
    pub fn take_due(&mut self, now: Ticks, wake_at: impl FnOnce(Ticks)) -> Option<Ticks> {
        let pacer = self.pacer.as_ref()?;
        let due = pacer.due();
        if pacer.is_over() {
            self.close(false);
        }
        if self.posted == self.stop {
            return None;
        }
        if due > now {
            if !self.is_scheduled {
                self.is_scheduled = true;
                wake_at(due);
            }
            return None;
        }
        self.pacer.as_mut()?.advance();
        Some(due)
    }

    pub fn compose(&mut self, wr_builder: &WrBuilder, first: MessageId, count: u32) {
        let end = self.stage_end();
        wr_builder.compose(&mut self.wr_chain, first, count, end);
    }

    /// Records whether credits are running low, and returns true if the shortage is new.
    #[inline(always)]
    pub fn review_credit(&mut self, rx_depth: u64, post_list: u64, now: Ticks) -> bool {
        let left = self.allowed - self.posted;
        if self.allowed >= self.stop || (left > rx_depth / 2 && left >= post_list) {
            return false;
        }
        if left < post_list {
            self.starved_since.get_or_insert(now);
        }
        !std::mem::replace(&mut self.is_short_of_credit, true)
    }

    /// Request `number` has arrived. Earlier requests that have not arrived count as lost and get
    /// no reply.
    #[inline]
    pub fn skip_replies_below(&mut self, number: u64) {
        if number > self.allowed {
            self.to_skip.push_back(self.allowed..number);
            self.set_stop();
        }
    }

    /// Whether the last request has had no reply for `timeout`, counted from the first call that
    /// saw it waiting.
    pub fn has_waited_for_reply(&mut self, now: Ticks, timeout: TickSpan) -> bool {
        if self.awaited_at_posted != self.posted {
            self.awaited_at_posted = self.posted;
            self.awaiting_since = now;
        }
        self.posted > 0 && self.allowed == self.posted && now >= self.awaiting_since + timeout
    }

    pub fn final_counts(&self) -> StreamCounts {
        let settled_below = self.completed.saturating_sub(self.warmup);
        let errors = self.posted.saturating_sub(self.warmup) - settled_below;
        // A timed run keeps its start time even if it posted nothing, since its window starts
        // there.
        let has_started = self.is_timed || self.posted > self.warmup;
        let first_posted = if has_started {
            self.counts.first_posted
        } else {
            None
        };
        let unsent = match &self.pacer {
            Some(pacer) if self.is_closed => Some(pacer.left()),
            _ => None,
        };
        StreamCounts {
            messages: settled_below - self.skipped,
            errors,
            settled_below,
            unsent,
            first_posted,
            ..self.counts
        }
    }
}
