//! The polling loop. It posts, polls, reads the clock and appends to journals, and nothing else: no
//! allocation, no formatting and, unless it was asked to sleep, no system call.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::credits::{self, CreditOutbox, NoticeKind};
use super::loop_clock::LoopClock;
use super::message::MessageId;
use super::pool::{Progress, WorkerSignals};
use super::queues::Queues;
use super::receiver::Receiver;
use super::recv_mode::RecvMode;
use super::sender::Sender;
use super::{Fault, MessageChannel};
use crate::clock::Ticks;
use crate::error::Result;
use crate::plan::Plan;
use crate::rdma::Completions;

/// How often the loop looks at deadlines and at the stop flag, and publishes its progress.
const CHORES: Duration = Duration::from_micros(100);
/// Reading the clock would lengthen every empty poll by half, so only one in this many does.
const IDLE_POLLS_PER_READING: usize = 16;
/// How many turns in a row may go to receiving alone, so that an end which stays behind still sends.
const MAX_BURSTS_PUT_OFF: u32 = 3;
const MAX_SLEEP: Duration = Duration::from_millis(50);
/// How often UD connections are searched for one that waits on something lost.
const LOSS_CHECK: Duration = Duration::from_millis(2);
/// How long a UD request waits for its reply before the next one goes.
const REPLY_TIMEOUT: Duration = Duration::from_millis(100);

/// How long a stopped loop goes on recording what was already in flight.
const LINGER: Duration = Duration::from_millis(100);

pub struct Worker<I> {
    pub sender: Sender,
    pub receiver: Receiver<I>,
    pub queues: Queues,
    pub meter: LoopClock,
    link: MessageChannel,
    outbox: CreditOutbox,
    found: Completions,
    fault: Option<Fault>,
    connections: usize,
    has_begun: bool,
    /// Whether it busy-polls one receive CQ.
    may_spin: bool,
    /// The CQ pair whose turn it is.
    pair: usize,
    /// Turns since anything happened, and since a receive CQ or the link last had something.
    idle_turns: usize,
    quiet_turns: usize,
    /// A time from before the quiet turns began. If the thread was frozen, the clock may since have leapt past arrivals.
    quiet_since: Ticks,
    bursts_put_off: u32,
    next_chores: Ticks,
    /// Only on UD.
    next_loss_check: Option<Ticks>,
    /// Counts chores during which the loop waited on purpose.
    waits: u64,
}

impl<I: RecvMode> Worker<I> {
    pub fn new(
        plan: &Plan,
        sender: Sender,
        receiver: Receiver<I>,
        queues: Queues,
        link: MessageChannel,
        meter: LoopClock,
    ) -> Self {
        let connections = sender.connections.len().max(receiver.connections.len());
        Self {
            may_spin: receiver.gets_completions()
                && queues.channel.is_none()
                && queues.pairs.len() == 1,
            sender,
            receiver,
            queues,
            link,
            outbox: CreditOutbox::new(connections),
            found: Completions::with_room(plan.poll_batch as usize),
            fault: None,
            connections,
            has_begun: false,
            pair: 0,
            idle_turns: 0,
            quiet_turns: 0,
            quiet_since: meter.now,
            // The first burst is never put off, or an end that starts second would start later still.
            bursts_put_off: MAX_BURSTS_PUT_OFF,
            next_chores: meter.now,
            next_loss_check: (plan.transport.can_lose()).then_some(meter.now),
            waits: 0,
            meter,
        }
    }

    pub fn post_first_receives(&mut self) -> Result<()> {
        let connections = if self.receiver.gets_completions() {
            self.connections
        } else {
            0
        };
        (0..connections).try_for_each(|index| self.receiver.recv_mode.refill(index, 0))
    }

    /// Runs until both ends have finished, something fails, or it is told to stop.
    pub fn run(&mut self, signals: &WorkerSignals, thread: usize) -> Option<Fault> {
        self.meter.resume();
        self.outbox.add(NoticeKind::Begin, 0, 0);
        let ended = self.poll_until_done(signals, thread);
        if ended.map_err(|fault| fault.offer_to(&mut self.fault)) != Ok(true) {
            signals.stop.store(true, Relaxed);
            self.linger();
        }
        self.publish(signals, thread);
        self.fault.take()
    }

    /// Says whether it ran to the end.
    #[inline(never)]
    fn poll_until_done(&mut self, signals: &WorkerSignals, thread: usize) -> Result<bool, Fault> {
        let sleeps = self.queues.channel.is_some();
        loop {
            // An end that waits for nothing but an arrival sees it sooner if it skips the rest of its turn a few times.
            let spins = self.idle_turns > 0 && self.may_spin && !self.sender.has_work();
            let received = self.receiver.gets_completions()
                && self.poll_receives(if spins { IDLE_POLLS_PER_READING } else { 1 })?;
            let may_send = self.has_begun && !self.is_catching_up(received);
            // A ping-pong reply goes out before the message that it answers is recorded, or its receive replaced.
            let sent = if may_send {
                self.sender.send(&mut self.meter, &mut self.outbox)
            } else {
                Ok(false)
            };
            if received {
                self.receiver.record(&mut self.found, &mut self.meter);
            }
            let mut busy = sent?;
            self.receiver.refill(&mut self.outbox)?;
            busy |= self.sender.has_outstanding() && self.poll_sends()?;
            if self.fault.is_some() {
                return Ok(false);
            }
            self.pair = if self.pair + 1 < self.queues.pairs.len() {
                self.pair + 1
            } else {
                0
            };
            self.quiet_turns = if received { 0 } else { self.quiet_turns + 1 };

            let chores_are_due = self.meter.now >= self.next_chores;
            if chores_are_due
                || self.receiver.has_notices()
                || sleeps
                || !self.has_begun
                || self.sender.wants_credit()
                || !self.outbox.is_empty()
            {
                busy |= self.exchange_notices()?;
                if self.sender.is_done() && self.receiver.is_done() && self.outbox.is_empty() {
                    return Ok(true);
                }
            }
            if chores_are_due {
                if signals.stop.load(Relaxed) {
                    return Ok(false);
                }
                busy |= self.do_chores(signals, thread);
            }
            self.idle_turns = if received || busy {
                0
            } else {
                self.idle_turns + 1
            };
            if sleeps && self.idle_turns >= self.queues.pairs.len() {
                self.sleep()?;
            } else if (spins && !received)
                || self.idle_turns % IDLE_POLLS_PER_READING == IDLE_POLLS_PER_READING - 1
            {
                self.meter.refresh();
            }
        }
    }

    /// Leaves what arrived in `found`, to be recorded.
    #[inline(always)]
    fn poll_receives(&mut self, mut tries: usize) -> Result<bool> {
        let cq = &mut self.queues.pairs[self.pair].receive;
        while cq.poll(&mut self.found)? == 0 {
            tries -= 1;
            if tries == 0 {
                return Ok(false);
            }
        }
        self.meter.polled();
        self.receiver.identify(&mut self.found, &mut self.fault);
        if self.sender.takes_turns() && self.fault.is_none() {
            self.found
                .entries()
                .iter()
                .for_each(|arrival| self.sender.answer(MessageId::unpack(arrival.id())));
        }
        Ok(true)
    }

    /// After a full poll more arrivals are probably waiting, and posting first would add to their latency.
    #[inline(always)]
    fn is_catching_up(&mut self, received: bool) -> bool {
        let is_behind = received && self.found.is_full() && !self.sender.takes_turns();
        self.bursts_put_off = if is_behind && self.bursts_put_off < MAX_BURSTS_PUT_OFF {
            self.bursts_put_off + 1
        } else {
            0
        };
        self.bursts_put_off > 0
    }

    #[inline(always)]
    fn poll_sends(&mut self) -> Result<bool> {
        if self.queues.pairs[self.pair].send.poll(&mut self.found)? == 0 {
            return Ok(false);
        }
        self.meter.polled();
        self.sender
            .reap(&mut self.found, &mut self.meter, &mut self.fault)
            .map(|()| true)
    }

    /// Says whether anything came of it.
    fn exchange_notices(&mut self) -> Result<bool, Fault> {
        let Self {
            sender,
            receiver,
            meter,
            has_begun,
            quiet_turns,
            ..
        } = self;
        let mut busy = self.link.poll(|message| {
            meter.refresh();
            for notice in credits::decode(message, self.connections) {
                let credits::CreditNotice {
                    kind,
                    index,
                    number,
                } = notice?;
                match kind {
                    NoticeKind::Begin if !std::mem::replace(has_begun, true) => sender.begin(),
                    NoticeKind::Begin => {}
                    NoticeKind::Grant => sender.grant(index, number, meter.now),
                    NoticeKind::Position | NoticeKind::Finished => {
                        receiver.take_notice(kind, index, number, meter.now);
                        *quiet_turns = 0;
                    }
                }
            }
            Ok(())
        })?;
        if receiver.has_notices() && *quiet_turns >= self.queues.pairs.len() {
            receiver.settle(std::mem::replace(&mut self.quiet_since, meter.now));
            *quiet_turns = 0;
            receiver.refill(&mut self.outbox)?;
            if receiver.is_done() {
                self.outbox.drop_grants();
                sender.close_if_over(meter.now, true);
                busy = true;
            }
        }
        if !self.outbox.is_empty() {
            self.outbox.flush(&mut self.link)?;
        }
        Ok(busy)
    }

    /// Says whether there is now something to do.
    #[cold]
    fn do_chores(&mut self, signals: &WorkerSignals, thread: usize) -> bool {
        let now = self.meter.now;
        self.next_chores = now + self.meter.ticks(CHORES);
        self.sender.close_if_over(now, self.receiver.is_done());
        if let Some(next_check) = self
            .next_loss_check
            .as_mut()
            .filter(|next_check| now >= **next_check)
        {
            *next_check = now + self.meter.ticks(LOSS_CHECK);
            self.sender
                .recover_from_loss(now, self.meter.ticks(REPLY_TIMEOUT), &mut self.outbox);
        }
        self.waits +=
            u64::from(self.sender.is_waiting_on_schedule() || self.receiver.is_in_grace());
        self.publish(signals, thread);
        self.sender.has_ready() || (!self.outbox.is_empty() && self.link.can_send())
    }

    fn publish(&self, signals: &WorkerSignals, thread: usize) {
        signals.progress[thread].publish(Progress {
            sent: self.sender.completed,
            received: self.receiver.arrived,
            waits: self.waits,
            expects_datagrams: self.has_begun && self.receiver.expects_datagrams(),
        });
    }

    /// Every CQ has just been found empty.
    fn sleep(&mut self) -> Result<()> {
        self.idle_turns = 0;
        self.meter.refresh();
        if self.queues.arm(self.link.cq())? {
            return Ok(());
        }
        let is_at_risk = self.sender.wants_credit() || self.sender.takes_turns();
        let wake_at = self
            .sender
            .next_deadline()
            .into_iter()
            .chain(self.next_loss_check.filter(|_| is_at_risk))
            .min();
        let timeout = wake_at.map_or(MAX_SLEEP, |moment| {
            self.meter.time_until(moment).min(MAX_SLEEP)
        });
        self.queues.sleep(self.link.cq(), timeout)?;
        self.meter.resume();
        Ok(())
    }

    /// Records what completes after the end, and looks among it for the real cause of a flush.
    #[cold]
    fn linger(&mut self) {
        let gap = self.meter.longest_gap;
        let until = self.meter.clock.read() + self.meter.ticks(LINGER);
        loop {
            // One more round after the time is up, in case this thread spent all of it preempted.
            let is_last_round = self.meter.clock.read() >= until;
            for pair in 0..self.queues.pairs.len() {
                self.pair = pair;
                while self.poll_receives(1) == Ok(true) {
                    self.receiver.record(&mut self.found, &mut self.meter);
                }
                while self.poll_sends() == Ok(true) {}
            }
            if is_last_round {
                self.meter.longest_gap = gap;
                return;
            }
            if self.queues.channel.is_some() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
