//! The findings that put a host at fault.

use std::ops::Range;

use super::{Case, Finding};
use crate::explain::Cause;
use crate::explain::counters::CounterKind;
use crate::plan::Side;
use crate::trace::{PeriodSet, StallKind, overlap_ns};
use crate::units::format_ns;

/// A thread's stalls during an incident, without those too short to matter to it.
struct StallSummary {
    count: usize,
    total_ns: i64,
    longest_ns: i64,
    /// The kind that took most of the time.
    kind: StallKind,
}

impl StallSummary {
    /// `300 ms`, or `120 ms in 31 stalls of up to 4.02 ms`.
    fn length(&self) -> String {
        let longest = format_ns(self.longest_ns);
        if self.count == 1 {
            return longest;
        }
        let total = format_ns(self.total_ns);
        format!("{total} in {} stalls of up to {longest}", self.count)
    }

    fn sentence(&self, side: Side) -> String {
        let length = self.length();
        match self.kind {
            StallKind::CoreWait => format!(
                "The {side} did not run: other tasks had its polling thread's core for {length}."
            ),
            StallKind::OffCpu => {
                format!("The {side} did not run: its polling thread was off the CPU for {length}.")
            }
            StallKind::OnCpu => format!(
                "The {side} did not poll for {length}, although its polling thread kept its core."
            ),
            StallKind::Unknown => format!("The {side} did not poll for {length}."),
        }
    }

    fn advice(&self, side: Side) -> Option<String> {
        match self.kind {
            StallKind::CoreWait => Some(format!(
                "Give the {side} a core that nothing else uses, with --cpus, and check its cgroup's CPU quota."
            )),
            StallKind::OffCpu => Some(format!(
                "On the {side}, look for a stopped process, a CPU quota, swapping, or a paused virtual machine."
            )),
            StallKind::OnCpu => Some(format!(
                "On the {side}, look for interrupts on that core, a slow call in the driver, or a paused virtual machine."
            )),
            StallKind::Unknown => None,
        }
    }
}

impl Case<'_> {
    fn stalls(&self, side: Side) -> Option<StallSummary> {
        let thread = self.hosts.thread(side, self.connection())?;
        let length = |period: Range<i64>| period.end - period.start;
        let mut stalls: Vec<(i64, StallKind)> = (thread.evidence.stalls.iter())
            .filter(|stall| overlap_ns(&stall.period.range(), &self.group.period) > 0)
            .map(|stall| (length(stall.period.range()), stall.kind))
            .collect();
        let (longest_ns, _) = *stalls.iter().max()?;
        stalls.retain(|&(length_ns, _)| length_ns >= longest_ns / 10);
        let total_of = |kind: Option<StallKind>| {
            let chosen = stalls
                .iter()
                .filter(|stall| kind.is_none_or(|kind| kind == stall.1));
            chosen.fold(0i64, |total, stall| total.saturating_add(stall.0))
        };
        Some(StallSummary {
            count: stalls.len(),
            total_ns: total_of(None),
            longest_ns,
            kind: *StallKind::ALL
                .iter()
                .max_by_key(|kind| total_of(Some(**kind)))?,
        })
    }

    /// `side` is `None` if both hosts stalled.
    pub(super) fn stall(&self, side: Option<Side>) -> Finding {
        let Some(side) = side else {
            let length = |side| self.stalls(side).map_or_else(String::new, |it| it.length());
            let sentence = format!(
                "Both ends stalled at once: the client for {}, and the server for {}.",
                length(Side::Client),
                length(Side::Server)
            );
            return Finding::new(Cause::HostStall, None, sentence)
                .and(self.counters())
                .and("If they share a machine or a hypervisor, look there.".to_owned());
        };
        let excess_ns = self.group.excess_ns();
        match self.stalls(side).filter(|it| it.total_ns >= excess_ns / 3) {
            Some(stalls) => Finding::new(Cause::HostStall, Some(side), stalls.sentence(side))
                .and(self.counters())
                .and(stalls.advice(side)),
            None => self.late_poll(side),
        }
    }

    /// A stall that only a NIC's stamp shows.
    fn late_poll(&self, side: Side) -> Finding {
        let worst = self.group.worst.as_ref();
        let waited_ns = worst.and_then(|worst| worst.poll_delay_ns).unwrap_or(0);
        let sentence = format!(
            "The {side} did not poll: a completion waited {} in its CQ after the NIC had stamped it.",
            format_ns(waited_ns)
        );
        let pause = (self.hosts.longest_poll_gap_ns(side))
            .filter(|gap_ns| *gap_ns >= waited_ns / 2)
            .map(|gap_ns| format!("Its longest pause between polls was {}.", format_ns(gap_ns)));
        Finding::new(Cause::HostStall, Some(side), sentence)
            .and(pause)
            .and(self.counters())
    }

    pub(super) fn backlog(&self, side: Side) -> Finding {
        let (period, connection) = (&self.group.period, self.connection());
        let backlog_ns = (self.hosts.thread(side, connection))
            .map_or(0, |thread| thread.backlogs.total_within(period));
        let backlog = format_ns(backlog_ns);
        if self.is_backlog_in_doubt() {
            return Finding::unknown(format!(
                "The {side}'s receive CQ had a backlog for {backlog}, but the messages may have been late before they reached it."
            ))
            .and(self.counters())
            .and("NIC timestamps would tell the two apart, as would a run with one connection and a lower --rate.".to_owned());
        }

        let credit_wait_ns = self
            .hosts
            .thread(side.other(), connection)
            .map_or(0, |sender| {
                let waits: PeriodSet = sender.evidence.credit_waits.ranges().collect();
                waits.total_within(period)
            });
        let credits = (credit_wait_ns > 0).then(|| {
            let waited = format_ns(credit_wait_ns);
            format!("The {} waited for credits for {waited}.", side.other())
        });
        let sentence = format!(
            "The {side} ran, but too slowly: for {backlog}, its polls of the receive CQ kept coming back full."
        );
        Finding::new(Cause::ReceiverBehind, Some(side), sentence)
            .and(credits)
            .and(self.counters())
    }

    /// Without a NIC's stamp, a backlog beside a slow message does not show that the message was in
    /// it: other connections may have kept the receiver busy while this one was retransmitted.
    fn is_backlog_in_doubt(&self) -> bool {
        let worst = self.group.worst.as_ref();
        if worst.is_none_or(|worst| worst.poll_delay_ns.is_some()) {
            return false;
        }
        let sharing_the_thread = self.hosts.plan().map_or(0, |plan| {
            plan.connections.checked_div(plan.threads).unwrap_or(0)
        });
        self.group.connections.len() < sharing_the_thread as usize
            || self.has_moved(CounterKind::Retransmission)
    }
}
