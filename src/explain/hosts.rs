//! What both hosts were doing while a message was late.

use std::ops::Range;

use super::counters::CounterHistory;
use super::late::LateMessage;
use super::usual::MIN_EXCESS_NS;
use crate::plan::{Direction, Plan, Side, Wait};
use crate::trace::{Evidence, PeriodSet, RunInfo, ThreadEvidence};

/// What one message's own timeline points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Suspect {
    /// A stall of this host, or of both.
    Stall(Option<Side>),
    /// A backlog of receive CQEs at this host.
    Backlog(Side),
    /// Datagrams from this host never arrived.
    Loss(Side),
    /// Neither host is seen to have held it up, which leaves the NICs and the network.
    Path,
}

/// One polling thread's evidence, arranged for queries.
pub(super) struct ThreadHistory<'a> {
    pub evidence: &'a ThreadEvidence,
    pub stalls: PeriodSet,
    pub off_cpu: PeriodSet,
    pub backlogs: PeriodSet,
    /// The share of the whole run that the thread was off the CPU.
    off_cpu_share: f64,
}

impl<'a> ThreadHistory<'a> {
    fn new(evidence: &'a ThreadEvidence, watched: &Range<i64>) -> Self {
        let stalls = || evidence.stalls.iter();
        let off_cpu: PeriodSet = stalls()
            .filter(|stall| stall.kind.is_off_cpu())
            .map(|stall| stall.period.range())
            .collect();
        let watched_ns = (watched.end - watched.start).max(1);
        Self {
            evidence,
            stalls: stalls().map(|stall| stall.period.range()).collect(),
            off_cpu_share: off_cpu.total_within(watched) as f64 / watched_ns as f64,
            off_cpu,
            backlogs: evidence.backlogs.ranges().collect(),
        }
    }

    /// How much of the message's time this thread's stalls account for, if that is enough to explain it.
    ///
    /// Many short stalls count only if the thread was off the CPU, and only beyond what is usual
    /// for it: on a software device, short stalls on the CPU are the ordinary cost of each post.
    fn stall_explaining(&self, message: &LateMessage) -> Option<i64> {
        let period = &message.period;
        let longest = self.stalls.longest_within(period);
        let ordinary = self.off_cpu_share * (period.end - period.start) as f64;
        let scattered = self.off_cpu.total_within(period) - ordinary as i64;
        let explains = 2 * longest >= message.excess_ns || 5 * scattered >= 2 * message.excess_ns;
        explains.then_some(longest.max(scattered))
    }

    /// The longest credit wait that lies wholly within `period`.
    pub fn credit_wait_within(&self, period: &Range<i64>) -> Option<Range<i64>> {
        let waits = self.evidence.credit_waits.ranges();
        waits
            .filter(|wait| period.start <= wait.start && wait.end <= period.end)
            .max_by_key(|wait| wait.end - wait.start)
    }

    /// How much of `period` this thread may have added to a message's time.
    fn busy_ns(&self, period: &Range<i64>) -> i64 {
        let stalled = self.off_cpu.total_within(period);
        stalled.max(self.stalls.longest_within(period)) + self.backlogs.total_within(period)
    }
}

pub(super) struct EndHistory<'a> {
    threads: Vec<ThreadHistory<'a>>,
    pub counters: CounterHistory<'a>,
}

impl<'a> EndHistory<'a> {
    fn new(evidence: &'a Evidence) -> Self {
        let watched = evidence.watched.range();
        let thread = |thread| ThreadHistory::new(thread, &watched);
        Self {
            threads: evidence.threads.iter().map(thread).collect(),
            counters: CounterHistory::new(evidence),
        }
    }
}

pub(super) struct Hosts<'a> {
    pub info: Option<&'a RunInfo>,
    ends: [Option<EndHistory<'a>>; 2],
}

impl<'a> Hosts<'a> {
    pub fn new(info: Option<&'a RunInfo>) -> Self {
        let end = |side| {
            let evidence = info?.evidence.iter().find(|end| end.side == side);
            evidence.map(EndHistory::new)
        };
        Self {
            info,
            ends: [Side::Client, Side::Server].map(end),
        }
    }

    pub fn plan(&self) -> Option<&'a Plan> {
        self.info.map(|info| &info.plan)
    }

    pub fn end(&self, side: Side) -> Option<&EndHistory<'a>> {
        self.ends[side as usize].as_ref()
    }

    /// The thread that serves `connection` at `side`.
    pub fn thread(&self, side: Side, connection: u32) -> Option<&ThreadHistory<'a>> {
        let threads = &self.end(side)?.threads;
        threads.get((connection as usize).checked_rem(threads.len())?)
    }

    /// The stalls and credit waits of all of this end's polling threads.
    pub fn waits(&self, side: Side) -> impl Iterator<Item = Range<i64>> {
        let threads = self.end(side).into_iter().flat_map(|end| &end.threads);
        threads.flat_map(|thread| {
            let stalls = thread.stalls.periods().iter().cloned();
            stalls.chain(thread.evidence.credit_waits.ranges())
        })
    }

    /// Whether a stall or a credit wait was long enough to have held a message back.
    pub fn has_long_wait(&self) -> bool {
        let mut waits = Side::ALL.iter().flat_map(|&side| self.waits(side));
        waits.any(|wait| wait.end - wait.start > MIN_EXCESS_NS)
    }

    /// Whether a driver does a NIC's work on a host's CPU.
    pub fn has_software_device(&self) -> bool {
        let is_software = |side: &Side| Some(self.info?.end(*side)?.software);
        Side::ALL.iter().filter_map(is_software).any(|is| is)
    }

    /// Whether this end's polling thread has a part in any message. The target of a one-sided stream has none.
    pub fn takes_part(&self, side: Side) -> bool {
        self.plan()
            .is_none_or(|plan| plan.sends(side) || plan.consumes_receives())
    }

    /// The polling threads that have a part in `connection`'s messages.
    pub fn threads_of(&self, connection: u32) -> impl Iterator<Item = &ThreadHistory<'a>> {
        let sides = Side::ALL.iter().filter(|side| self.takes_part(**side));
        sides.filter_map(move |side| self.thread(*side, connection))
    }

    /// How much of `period` the two hosts may have added to a message's time. It includes the
    /// target of one-sided operations on a software device, whose CPU does the NIC's work.
    pub fn busy_ns(&self, connection: u32, period: &Range<i64>) -> i64 {
        Side::ALL
            .iter()
            .filter(|side| self.takes_part(**side) || self.has_software_device())
            .filter_map(|side| self.thread(*side, connection))
            .map(|thread| thread.busy_ns(period))
            .sum()
    }

    /// The longest pause between this end's polls. Release 0.1.0 recorded that, but not its time.
    pub fn longest_poll_gap_ns(&self, side: Side) -> Option<i64> {
        let polling = self.info?.end(side)?.polling.as_ref()?;
        polling.longest_poll_gap_ns.try_into().ok()
    }

    pub fn suspect(&self, message: &LateMessage) -> Suspect {
        let stall = |side: Side| {
            // Between a post and a NIC's stamp, hardware needs nothing from the receiver's CPU.
            let is_cleared = side != message.sender()
                && message.is_late_at_the_nic()
                && !self.has_software_device();
            self.thread(side, message.connection)
                .filter(|_| self.takes_part(side) && !is_cleared)?
                .stall_explaining(message)
        };
        match (stall(Side::Client), stall(Side::Server)) {
            (Some(client), Some(server)) if 2 * client.max(server) < 3 * client.min(server) => {
                return Suspect::Stall(None);
            }
            (None, None) => {}
            (client, server) if client > server => return Suspect::Stall(Some(Side::Client)),
            _ => return Suspect::Stall(Some(Side::Server)),
        }

        let backlogs = Side::ALL
            .iter()
            .filter_map(|&side| Some((self.backlog_explaining(side, message)?, side)));
        if let Some((_, side)) = backlogs.max() {
            Suspect::Backlog(side)
        } else if self.was_slow_to_poll(message) {
            Suspect::Stall(Some(message.side))
        } else {
            Suspect::Path
        }
    }

    /// How much of the message's time a backlog at `side` accounts for, if that is enough to explain it.
    fn backlog_explaining(&self, side: Side, message: &LateMessage) -> Option<i64> {
        // A NIC acknowledges a message whether its host polls or not.
        let awaited_only_an_ack = message.direction == Direction::Tx
            && side != message.side
            && message.is_late_in_transit();
        if message.is_late_at_the_nic() || awaited_only_an_ack {
            return None;
        }
        let backlogs = &self.thread(side, message.connection)?.backlogs;
        let beyond_usual = backlogs.total_within(&message.period) - message.usual_ns;
        (2 * beyond_usual >= message.excess_ns).then_some(beyond_usual)
    }

    /// Whether the NIC's stamp shows the CQE waiting for a host whose stalls may not all be listed.
    fn was_slow_to_poll(&self, message: &LateMessage) -> bool {
        if 2 * message.poll_delay_ns.unwrap_or(0) < message.excess_ns + message.usual_ns {
            return false;
        }
        match self.thread(message.side, message.connection) {
            // Nothing watches the time from a CQE to the interrupt that wakes the thread. On a
            // software device that time may be the sender's.
            Some(thread) => thread.evidence.sleeps && !self.has_software_device(),
            // Without a list of stalls, a long wait for the poll could also be a backlog.
            None => {
                let gap_ns = self.longest_poll_gap_ns(message.side).unwrap_or(0);
                let was_idle = message.is_first_in_cq
                    && self
                        .plan()
                        .is_some_and(|plan| plan.wait == Wait::Event && plan.connections == 1);
                gap_ns >= message.excess_ns / 2 || was_idle
            }
        }
    }
}
