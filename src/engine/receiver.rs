//! A polling thread's receiving half: recording arrivals, replacing receives, and granting credits.

use std::time::Duration;

use super::credits::{CreditOutbox, NoticeKind};
use super::loop_clock::LoopClock;
use super::message::{CompletionSpans, MessageId, Numbering};
use super::missing::MissingDatagrams;
use super::recv_mode::{RecvMode, RecvState};
use super::worklist::Worklist;
use super::{Fault, Journal};
use crate::clock::{TickSpan, Ticks};
use crate::error::Result;
use crate::plan::Plan;
use crate::rdma::{Completion, Completions};
use crate::trace::{StreamCounts, WcStatus};

/// A missing datagram counts as lost this long after the last arrival.
pub const LOSS_GRACE: Duration = Duration::from_millis(250);

/// One connection's receiving state.
pub struct RecvConnection {
    /// Absent if the messages have no `rx` rows.
    pub journal: Option<Journal>,
    /// One more than the highest message number seen.
    pub next: u64,
    pub counts: StreamCounts,
    /// The sender may send the messages below this number.
    granted: u64,
    /// Where the sender says that its messages ended.
    total: Option<u64>,
    pub missing: MissingDatagrams,
    /// Where a UD sender says that it ran out of credits, until it has been granted more.
    starved_at: Option<u64>,
    /// On UD, the connection's last arrival or notice.
    last_heard: Ticks,
    is_done: bool,
}

impl RecvConnection {
    pub fn new(plan: &Plan, journal: Option<Journal>) -> Self {
        Self {
            journal,
            next: 0,
            counts: StreamCounts::default(),
            granted: plan.rx_depth.into(),
            total: None,
            missing: MissingDatagrams::default(),
            starved_at: None,
            last_heard: Ticks::default(),
            is_done: false,
        }
    }

    pub fn final_counts(&self, warmup: u64) -> StreamCounts {
        let StreamCounts {
            messages: arrivals,
            duplicates,
            ..
        } = self.counts;
        let settled_below = self
            .total
            .filter(|_| self.is_done)
            .unwrap_or(self.next)
            .saturating_sub(warmup);
        StreamCounts {
            messages: arrivals - duplicates,
            settled_below,
            ..self.counts
        }
    }
}

pub struct Receiver<I> {
    pub connections: Vec<RecvConnection>,
    pub recv_mode: I,
    /// Connections that have consumed receive WRs.
    to_refill: Worklist,
    /// Connections with a notice from their sender that has yet to be acted on.
    with_notices: Worklist,
    numbering: Numbering,
    rx_depth: u64,
    /// Credits are granted in batches of this many, up to the run's planned end.
    grant_batch: u64,
    grants_end: u64,
    post_list: u64,
    /// The most credits that are withheld for missing datagrams, on a path that keeps its order.
    usual_max_withheld: u64,
    /// [`LOSS_GRACE`] in ticks.
    grace: TickSpan,
    gets_completions: bool,
    can_lose: bool,
    unfinished: usize,
    /// Connections whose sender has not said that it has finished.
    still_sending: usize,
    last_heard: Ticks,
    pub arrived: u64,
}

impl<I: RecvMode> Receiver<I> {
    pub fn new(
        plan: &Plan,
        numbering: Numbering,
        connections: Vec<RecvConnection>,
        recv_mode: I,
        clock: &LoopClock,
    ) -> Self {
        let count = connections.len();
        // Batches and missing datagrams together withhold at most this, or a sender could wait for a full post list's credits.
        let spare_credits = u64::from(plan.rx_depth.saturating_sub(plan.post_list));
        let grant_batch = u64::from(plan.rx_depth / 4).clamp(1, spare_credits + 1);
        Self {
            connections,
            recv_mode,
            to_refill: Worklist::new(count),
            with_notices: Worklist::new(count),
            numbering,
            rx_depth: plan.rx_depth.into(),
            grant_batch,
            post_list: plan.post_list.into(),
            usual_max_withheld: u64::from(plan.rx_depth / 2).min(spare_credits + 1 - grant_batch),
            grace: clock.ticks(LOSS_GRACE),
            grants_end: if plan.uses_credits() {
                plan.count.map_or(u64::MAX, |count| plan.warmup + count)
            } else {
                0
            },
            gets_completions: count > 0 && (plan.consumes_receives() || plan.polls_memory()),
            can_lose: plan.transport.can_lose(),
            unfinished: count,
            still_sending: count,
            last_heard: Ticks::default(),
            arrived: 0,
        }
    }

    #[inline]
    pub fn gets_completions(&self) -> bool {
        self.gets_completions
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    /// Whether the CQEs need nothing of [`Self::identify`], since they are right as they are.
    #[inline(always)]
    pub fn has_only_plain_messages(&self, found: &mut Completions) -> bool {
        (self.recv_mode).are_all_plain_messages(found, self.connections.len())
    }

    /// Checks each CQE and sets its id to its message's. CQEs that are not messages are removed.
    #[inline(always)]
    pub fn identify(&mut self, found: &mut Completions, fault: &mut Option<Fault>) {
        if !self.has_only_plain_messages(found) {
            self.identify_each(found, fault);
        }
    }

    #[inline(never)]
    fn identify_each(&mut self, found: &mut Completions, fault: &mut Option<Fault>) {
        let Self {
            recv_mode,
            connections,
            to_refill,
            numbering,
            ..
        } = self;
        found.retain(|completion, extras| {
            let id = if completion.succeeded() {
                recv_mode.identify(
                    completion,
                    extras,
                    &mut RecvState {
                        connections,
                        to_refill,
                        fault,
                    },
                )
            } else {
                failed_message(
                    completion,
                    recv_mode.blame(completion, connections),
                    *numbering,
                    fault,
                )
            };
            if let Some(id) = id {
                completion.set_id(id.pack());
            }
            id.is_some()
        });
    }

    /// Records a poll that [`Receiver::identify`] has been through.
    #[inline(always)]
    pub fn record(&mut self, found: &mut Completions, clock: &mut LoopClock) {
        let warmup = self.numbering.warmup;
        self.arrived += found.entries().len() as u64;
        self.last_heard = clock.now;
        if warmup > 0 {
            found.retain(|completion, _| {
                let id = MessageId::unpack(completion.id());
                self.advance(id.index, id.number + 1);
                id.number >= warmup
            });
        }
        let poll = clock.last_poll(found);
        for run in CompletionSpans::of(found) {
            let connection = self.advance(run.first.index, run.first.number + run.count as u64);
            let Some(journal) = &mut connection.journal else {
                continue;
            };
            if run.succeeded {
                connection.counts.messages += run.count as u64;
                connection.counts.last_polled = Some(poll.at);
                journal.completed(run.first.number - warmup, poll, run.place, run.count);
            } else {
                connection.counts.errors += 1;
                journal.failed(run.first.number - warmup, poll, run.place);
            }
        }
    }

    #[inline(always)]
    fn advance(&mut self, index: usize, next: u64) -> &mut RecvConnection {
        self.to_refill.add(index);
        let connection = &mut self.connections[index];
        connection.next = connection.next.max(next);
        connection
    }

    /// Replaces the receives that were used, and grants the sender as many more.
    #[inline(always)]
    pub fn refill(&mut self, outbox: &mut CreditOutbox) -> Result<()> {
        while let Some(index) = self.to_refill.take() {
            let connection = &mut self.connections[index];
            self.recv_mode.refill(index, connection.next)?;
            let mut below = connection.next + self.rx_depth;
            if self.can_lose {
                let now = self.last_heard;
                connection.last_heard = now;
                below -= connection
                    .missing
                    .credits_to_withhold(connection.next, self.usual_max_withheld, now, self.grace)
                    .min(self.rx_depth);
            }
            if connection.granted < self.grants_end
                && below >= connection.granted + self.grant_batch
            {
                connection.granted = below;
                outbox.add(NoticeKind::Grant, index, below);
            }
        }
        Ok(())
    }

    pub fn take_notice(&mut self, kind: NoticeKind, index: usize, number: u64, now: Ticks) {
        let Some(connection) = self.connections.get_mut(index) else {
            return;
        };
        if kind == NoticeKind::Finished {
            self.still_sending -= usize::from(connection.total.is_none());
            connection.total = Some(number);
            connection.starved_at = None;
        } else if self.can_lose {
            connection.starved_at = Some(number);
        }
        connection.last_heard = now;
        self.last_heard = now;
        self.with_notices.add(index);
    }

    #[inline]
    pub fn has_notices(&self) -> bool {
        !self.with_notices.is_empty()
    }

    /// Acts on the senders' notices. A notice can overtake datagrams that are on their way or wait in a CQ, so missing
    /// ones get a grace period. Every CQ must have been found empty since `drained_at`.
    pub fn settle(&mut self, drained_at: Ticks) {
        for _ in 0..self.with_notices.len() {
            let index = self.with_notices.take().expect("it has that many");
            self.settle_position(index, drained_at);
            self.settle_end(index, drained_at);
            let connection = &self.connections[index];
            if connection.starved_at.is_some()
                || (connection.total.is_some() && !connection.is_done)
            {
                self.with_notices.add(index);
            }
        }
    }

    /// Gives a starved UD sender its credits back, once its last datagrams count as lost.
    fn settle_position(&mut self, index: usize, drained_at: Ticks) {
        let connection = &mut self.connections[index];
        let Some(position) = connection.starved_at else {
            return;
        };
        if connection.granted >= self.grants_end.min(position + self.post_list) {
            connection.starved_at = None;
        } else if drained_at >= connection.last_heard + self.grace {
            connection.starved_at = None;
            connection.counts.loss_waits += 1;
            let connection = self.advance(index, position);
            connection.missing.write_off_below(connection.next);
        }
    }

    fn settle_end(&mut self, index: usize, drained_at: Ticks) {
        let connection = &mut self.connections[index];
        let Some(total) = connection.total.filter(|_| !connection.is_done) else {
            return;
        };
        connection.is_done = if self.can_lose {
            let StreamCounts {
                messages,
                duplicates,
                ..
            } = connection.counts;
            let has_all =
                duplicates == 0 && messages == total.saturating_sub(self.numbering.warmup);
            has_all || drained_at >= self.last_heard + self.grace
        } else {
            !self.gets_completions || connection.next >= total
        };
        self.unfinished -= usize::from(connection.is_done);
    }

    /// Whether a UD sender has yet to finish.
    pub fn expects_datagrams(&self) -> bool {
        self.can_lose && self.still_sending > 0
    }

    /// Whether it is waiting out the grace period of missing datagrams, which must not count as a stall.
    pub fn is_in_grace(&self) -> bool {
        self.can_lose && self.has_notices()
    }
}

/// Reports a failed receive, and gives the message that it was, if any.
#[cold]
fn failed_message(
    completion: &Completion,
    blamed: Option<MessageId>,
    numbering: Numbering,
    fault: &mut Option<Fault>,
) -> Option<MessageId> {
    let what = blamed.map_or_else(
        || "receiving".to_owned(),
        |id| format!("receiving on {}", numbering.message(id)),
    );
    Fault::of_completion(completion, what).keep_if_more_certain(fault);
    // A flushed receive WR held no message.
    blamed.filter(|_| completion.status() != WcStatus::FLUSHED)
}
