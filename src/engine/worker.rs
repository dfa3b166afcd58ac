//! The polling loop. It posts WRs, polls CQs, reads the clock and appends to journals.
//!
//! In the steady state it does not allocate, format, lock or make a system call. The exceptions
//! are:
//!
//! - A thread that sleeps (`--wait event`, or the target of one-sided operations) arms its CQs,
//!   waits on their completion channel and acknowledges its events.
//! - When a journal's chunk is full, the thread yields if the spool has no empty chunk ready, and
//!   allocates if there are more records than were planned for.
//! - In UD ping-pong, the queue of replies to skip grows if lost requests leave more than four gaps
//!   at once.
//! - `--verify` in a GPU's memory allocates, and calls the driver to copy.
//! - A failure allocates and formats its error.
//! - The provider may lock, or enter the kernel, inside `ibv_post_*` and `ibv_poll_cq`, and the
//!   kernel may be entered to read a clock that the vDSO cannot serve.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::credits::{self, CreditNotice, CreditOutbox, NoticeKind};
use super::evidence::BacklogLog;
use super::loop_clock::LoopClock;
use super::message::MessageId;
use super::pool::{Progress, WorkerSignals};
use super::queues::Queues;
use super::receiver::Receiver;
use super::recv_mode::RecvMode;
use super::sender::Sender;
use super::{Activity, Fault, MessageChannel};
use crate::clock::Ticks;
use crate::error::Result;
use crate::plan::{Datapath, Plan};
use crate::rdma::{Arming, Completions};

/// How often the loop checks its deadlines and the stop flag, and publishes its progress.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_micros(100);
/// Reading the clock would lengthen an empty poll by half, so it is read only once in this many
/// empty polls.
const IDLE_POLLS_PER_READING: usize = 16;
/// The most consecutive iterations that may skip posting to drain the receive CQ. The limit lets an
/// end that never catches up still send.
const MAX_DEFERRED_BURSTS: u32 = 3;
const MAX_SLEEP: Duration = Duration::from_millis(50);
/// How often UD connections are checked for a wait that a lost datagram may have caused.
const LOSS_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// How long a UD request waits for its reply before the next request is sent.
const REPLY_TIMEOUT: Duration = Duration::from_millis(100);

/// How much of a backlog is logged at a time, in a run that is watched.
const BACKLOG_PUBLISHING_INTERVAL: Duration = Duration::from_millis(100);

/// How long a stopped loop keeps polling, to record the WRs that were already in flight.
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// Why the polling loop returned.
enum LoopExit {
    /// This end has sent and received all of its messages.
    Finished,
    /// The stop flag was set, or a fault was recorded.
    Stopped,
}

pub struct Worker<M> {
    pub sender: Sender,
    pub receiver: Receiver<M>,
    pub queues: Queues,
    pub loop_clock: LoopClock,
    pub backlogs: BacklogLog,
    credit_channel: MessageChannel,
    outbox: CreditOutbox,
    cqes: Completions,
    fault: Option<Fault>,
    connections: usize,
    /// Whether the other end's `Begin` notice has arrived. No message is posted before it.
    peer_has_begun: bool,
    /// Whether [`Self::answer`] applies. It does only while the loop may post.
    answers_at_once: bool,
    /// Whether the thread busy-polls a single receive CQ.
    may_spin: bool,
    /// Whether the CQs are read directly. Looking at an empty ring costs so little that the time goes to the credit
    /// connection instead, which brings notices sooner.
    is_direct: bool,
    /// The index of the CQ pair that this iteration polls.
    pair: usize,
    /// Iterations since the loop last found any work.
    idle_iterations: usize,
    /// Iterations since the last receive CQE, or the last `Position` or `Finished` notice.
    quiet_iterations: usize,
    /// A clock reading from before the quiet iterations began. The current time would not do: if
    /// the thread was frozen, the clock may have jumped past CQEs that are still waiting.
    quiet_since: Ticks,
    deferred_bursts: u32,
    next_housekeeping: Ticks,
    /// `None` unless the transport can lose messages.
    next_loss_check: Option<Ticks>,
    /// Counts the housekeeping rounds that found the loop waiting on purpose.
    waits: u64,
}

impl<M: RecvMode> Worker<M> {
    pub fn new(
        plan: &Plan,
        sender: Sender,
        receiver: Receiver<M>,
        queues: Queues,
        credit_channel: MessageChannel,
        loop_clock: LoopClock,
    ) -> Self {
        let connections = sender.connections.len().max(receiver.connections.len());
        Self {
            may_spin: receiver.gets_completions()
                && queues.channel.is_none()
                && queues.pairs.len() == 1,
            backlogs: BacklogLog::new(loop_clock.log_limits, queues.pairs.len()),
            sender,
            receiver,
            queues,
            credit_channel,
            outbox: CreditOutbox::new(connections),
            cqes: Completions::with_capacity(plan.poll_batch as usize),
            fault: None,
            connections,
            peer_has_begun: false,
            answers_at_once: false,
            is_direct: plan.datapath == Datapath::Mlx5,
            pair: 0,
            idle_iterations: 0,
            quiet_iterations: 0,
            quiet_since: loop_clock.now,
            // The first burst is never deferred, or the end that starts second would start later
            // still.
            deferred_bursts: MAX_DEFERRED_BURSTS,
            next_housekeeping: loop_clock.now,
            next_loss_check: plan.transport.can_lose().then_some(loop_clock.now),
            waits: 0,
            loop_clock,
        }
    }

    pub fn post_first_receives(&mut self) -> Result<()> {
        if self.receiver.gets_completions() {
            for index in 0..self.connections {
                self.receiver.recv_mode.refill(index, 0)?;
            }
        }
        Ok(())
    }

    /// Runs until both ends have finished, something fails, or the stop flag is set.
    pub fn run(&mut self, signals: &WorkerSignals, thread: usize) -> Option<Fault> {
        self.loop_clock.resume();
        self.outbox.add(NoticeKind::Begin, 0, 0);
        let exit = match self.poll_until_done(signals, thread) {
            Ok(exit) => exit,
            Err(fault) => {
                fault.keep_if_more_certain(&mut self.fault);
                LoopExit::Stopped
            }
        };
        // A stall since the last reading may be what ended the run.
        self.loop_clock.refresh();
        self.sender.end_credit_waits(self.loop_clock.now);
        if let LoopExit::Stopped = exit {
            signals.stop.store(true, Relaxed);
            self.drain_cqs();
        }
        self.publish(signals, thread);
        self.fault.take()
    }

    #[inline(never)]
    fn poll_until_done(
        &mut self,
        signals: &WorkerSignals,
        thread: usize,
    ) -> Result<LoopExit, Fault> {
        let sleeps = self.queues.channel.is_some();
        loop {
            // An end that is only waiting for a message sees it sooner if it polls the receive CQ
            // several times before it runs the rest of the iteration.
            let spins = self.idle_iterations > 0 && self.may_spin && !self.sender.has_work();
            let tries = if spins { IDLE_POLLS_PER_READING } else { 1 };
            let received = self.receiver.gets_completions() && self.poll_receives(tries)? > 0;
            let is_full = received && self.cqes.is_full();
            self.backlogs.note_poll(is_full, self.loop_clock.now);
            let may_send = self.peer_has_begun && !self.is_catching_up(is_full);
            // Posting comes first, so that a ping-pong reply does not wait for its request to be
            // recorded or for the receive WR to be replaced.
            let sent = if may_send {
                self.sender.send(&mut self.loop_clock, &mut self.outbox)
            } else {
                Ok(Activity::Idle)
            };
            if received {
                self.receiver.record(&mut self.cqes, &mut self.loop_clock);
            }
            let mut busy = sent? == Activity::Busy;
            self.receiver.refill(&mut self.outbox)?;
            let reaped = self.sender.has_outstanding() && self.poll_sends()? > 0;
            busy |= reaped;
            if self.fault.is_some() {
                return Ok(LoopExit::Stopped);
            }
            self.pair = if self.pair + 1 < self.queues.pairs.len() {
                self.pair + 1
            } else {
                0
            };
            self.quiet_iterations = if received {
                0
            } else {
                self.quiet_iterations + 1
            };

            let housekeeping_is_due = self.loop_clock.now >= self.next_housekeeping;
            if housekeeping_is_due
                || self.receiver.has_notices()
                || sleeps
                || (self.is_direct && !received && !reaped)
                || !self.peer_has_begun
                || self.sender.wants_credit()
                || !self.outbox.is_empty()
            {
                busy |= self.exchange_notices()? == Activity::Busy;
                if self.sender.is_done() && self.receiver.is_done() && self.outbox.is_empty() {
                    return Ok(LoopExit::Finished);
                }
            }
            if housekeeping_is_due {
                if signals.stop.load(Relaxed) {
                    return Ok(LoopExit::Stopped);
                }
                busy |= self.do_housekeeping(signals, thread) == Activity::Busy;
            }
            self.idle_iterations = if received || busy {
                0
            } else {
                self.idle_iterations + 1
            };
            if sleeps && self.idle_iterations >= self.queues.pairs.len() {
                self.sleep()?;
            } else if (spins && !received)
                || self.idle_iterations % IDLE_POLLS_PER_READING == IDLE_POLLS_PER_READING - 1
            {
                self.loop_clock.refresh();
            }
        }
    }

    /// Polls the current receive CQ up to `tries` times, and returns how many CQEs it gave. They
    /// are left in `cqes` for the caller to record.
    #[inline(always)]
    fn poll_receives(&mut self, mut tries: usize) -> Result<usize> {
        let cq = &mut self.queues.pairs[self.pair].receive;
        let count = loop {
            let count = self.receiver.recv_mode.poll(cq, &mut self.cqes)?;
            if count > 0 {
                break count;
            }
            tries -= 1;
            if tries == 0 {
                return Ok(0);
            }
        };
        if count == 1 && self.answers_at_once && self.answer() {
            return Ok(count);
        }
        self.loop_clock.polled();
        self.receiver.identify(&mut self.cqes, &mut self.fault);
        if self.sender.is_pingpong() && self.fault.is_none() {
            for cqe in self.cqes.entries() {
                self.sender.on_pingpong_message(MessageId::unpack(cqe.id()));
            }
        }
        Ok(count)
    }

    /// Answers the only CQE of a ping-pong's poll, if it is a plain message and nothing else is in the way.
    #[inline(always)]
    fn answer(&mut self) -> bool {
        if !self.receiver.has_only_plain_messages(&mut self.cqes) {
            return false;
        }
        let id = MessageId::unpack(self.cqes.entries()[0].id());
        (self.sender.answer(id, &mut self.loop_clock)).unwrap_or_else(|error| {
            Fault::from(error).keep_if_more_certain(&mut self.fault);
            true
        })
    }

    /// Whether to skip posting in this iteration. After a full poll more receive CQEs are probably
    /// waiting, and posting first would add to their latency.
    #[inline(always)]
    fn is_catching_up(&mut self, was_poll_full: bool) -> bool {
        let is_behind = was_poll_full && !self.sender.is_pingpong();
        self.deferred_bursts = if is_behind && self.deferred_bursts < MAX_DEFERRED_BURSTS {
            self.deferred_bursts + 1
        } else {
            0
        };
        self.deferred_bursts > 0
    }

    /// Polls the current send CQ, records its CQEs, and returns how many there were.
    #[inline(always)]
    fn poll_sends(&mut self) -> Result<usize> {
        let count = self.queues.pairs[self.pair].send.poll(&mut self.cqes)?;
        if count > 0 {
            self.loop_clock.polled();
            self.sender
                .reap(&mut self.cqes, &mut self.loop_clock, &mut self.fault)?;
        }
        Ok(count)
    }

    /// Handles the notices that have arrived on the credit connection, and sends those in the
    /// outbox.
    fn exchange_notices(&mut self) -> Result<Activity, Fault> {
        let Self {
            sender,
            receiver,
            loop_clock,
            peer_has_begun,
            answers_at_once,
            quiet_iterations,
            ..
        } = self;
        let mut busy = self.credit_channel.poll(|message| {
            loop_clock.refresh();
            for notice in credits::decode(message, self.connections) {
                let CreditNotice {
                    kind,
                    index,
                    number,
                } = notice?;
                match kind {
                    NoticeKind::Begin if *peer_has_begun => {}
                    NoticeKind::Begin => {
                        *peer_has_begun = true;
                        *answers_at_once = sender.can_answer_at_once();
                        sender.begin();
                    }
                    NoticeKind::Grant => sender.grant(index, number, loop_clock.now),
                    NoticeKind::Position | NoticeKind::Finished => {
                        receiver.take_notice(kind, index, number, loop_clock.now);
                        *quiet_iterations = 0;
                    }
                }
            }
            Ok(())
        })?;
        if receiver.has_notices() && *quiet_iterations >= self.queues.pairs.len() {
            receiver.settle(self.quiet_since);
            self.quiet_since = loop_clock.now;
            *quiet_iterations = 0;
            receiver.refill(&mut self.outbox)?;
            if receiver.is_done() {
                self.outbox.drop_grants();
                sender.close_if_over(loop_clock.now, true);
                busy = true;
            }
        }
        if !self.outbox.is_empty() {
            self.outbox.flush(&mut self.credit_channel)?;
        }
        Ok(if busy { Activity::Busy } else { Activity::Idle })
    }

    /// Checks deadlines, recovers from UD loss and publishes progress. Returns `Busy` if there is
    /// now a message or a notice to send.
    #[cold]
    fn do_housekeeping(&mut self, signals: &WorkerSignals, thread: usize) -> Activity {
        let now = self.loop_clock.now;
        self.next_housekeeping = now + self.loop_clock.ticks(HOUSEKEEPING_INTERVAL);
        self.sender.close_if_over(now, self.receiver.is_done());
        if self.next_loss_check.is_some_and(|due| now >= due) {
            self.next_loss_check = Some(now + self.loop_clock.ticks(LOSS_CHECK_INTERVAL));
            self.sender.recover_from_loss(
                now,
                self.loop_clock.ticks(REPLY_TIMEOUT),
                &mut self.outbox,
            );
        }
        if self.sender.is_waiting_on_schedule() || self.receiver.is_in_grace() {
            self.waits += 1;
        }
        (self.backlogs).publish(now, self.loop_clock.ticks(BACKLOG_PUBLISHING_INTERVAL));
        self.publish(signals, thread);
        let can_send_notices = !self.outbox.is_empty() && self.credit_channel.can_send();
        if self.sender.has_ready() || can_send_notices {
            Activity::Busy
        } else {
            Activity::Idle
        }
    }

    fn publish(&self, signals: &WorkerSignals, thread: usize) {
        signals.progress[thread].publish(Progress {
            sent: self.sender.completed,
            received: self.receiver.arrived,
            waits: self.waits,
            expects_datagrams: self.peer_has_begun && self.receiver.expects_datagrams(),
        });
    }

    /// Sleeps until a CQ has an event or a deadline passes. The caller must have just found every
    /// CQ empty.
    fn sleep(&mut self) -> Result<()> {
        self.idle_iterations = 0;
        self.loop_clock.refresh();
        if self.queues.arm(self.credit_channel.cq())? == Arming::JustArmed {
            return Ok(());
        }
        let mut timeout = MAX_SLEEP;
        if let Some(deadline) = self.sender.next_deadline() {
            timeout = timeout.min(self.loop_clock.time_until(deadline));
        }
        // Only a sender that waits for a credit or a reply can be stalled by a lost datagram.
        if let Some(loss_check) = self.next_loss_check
            && (self.sender.wants_credit() || self.sender.is_pingpong())
        {
            timeout = timeout.min(self.loop_clock.time_until(loss_check));
        }
        self.queues.sleep(self.credit_channel.cq(), timeout)?;
        self.loop_clock.wake(timeout);
        Ok(())
    }

    /// Records the CQEs that arrive after the loop has stopped. One of them may hold the error that
    /// caused a flush.
    #[cold]
    fn drain_cqs(&mut self) {
        self.loop_clock.ignore_gaps();
        self.answers_at_once = false;
        let until = self.loop_clock.clock.read() + self.loop_clock.ticks(DRAIN_TIME);
        loop {
            // Poll once more after the time is up, in case this thread was preempted for all of it.
            let is_last_round = self.loop_clock.clock.read() >= until;
            for pair in 0..self.queues.pairs.len() {
                self.pair = pair;
                while self.poll_receives(1).is_ok_and(|count| count > 0) {
                    self.receiver.record(&mut self.cqes, &mut self.loop_clock);
                }
                while self.poll_sends().is_ok_and(|count| count > 0) {}
            }
            if is_last_round {
                return;
            }
            if self.queues.channel.is_some() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
