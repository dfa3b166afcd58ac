//! The findings for messages that no stall and no backlog explains.

use super::{Case, Finding, SOFTWARE_JITTER_NS};
use crate::explain::Cause;
use crate::explain::counters::CounterKind;
use crate::explain::usual::LONG_STALL_NS;
use crate::plan::{Direction, Side};
use crate::trace::clamp_time;
use crate::units::format_ns;

/// A host is shown to have been running if every stall of this fraction of the delay would be listed.
const RESOLUTION_FACTOR: i64 = 4;

impl Case<'_> {
    pub(super) fn path(&self) -> Finding {
        if self.has_moved(CounterKind::Retransmission) {
            if let Some(side) = self.stall_before_retries() {
                return self.stall(Some(side));
            }
            if self.is_late_on_the_path() {
                return self.counted(Cause::Retransmission, CounterKind::Retransmission);
            }
        }
        if self.has_moved(CounterKind::Congestion) && self.is_late_on_the_path() {
            return self.counted(Cause::Congestion, CounterKind::Congestion);
        }
        if let Some(finding) = Side::ALL.iter().find_map(|side| self.unwatched(*side)) {
            return finding;
        }
        let path = &self.group.path;
        let may_be_jitter =
            self.is_brief_on_software() && path.longest_wait_ns < SOFTWARE_JITTER_NS;
        if path.total_wait_ns < self.group.excess_ns() / 5 * 2
            || path.longest_wait_ns == 0
            || may_be_jitter
        {
            return self.queued().and(self.counters());
        }
        let wait = format_ns(path.longest_wait_ns);
        if !self.rises.is_empty() {
            return Finding::unknown(format!(
                "Both hosts were running while a message waited {wait}, and the counters that rose do not single out this time or this cause: {}.",
                self.list_rises()
            ))
            .and("Counters are shared by all of a port's traffic. A run on a quiet port, or the switches' counters, would decide it.".to_owned());
        }

        let sender = self.slow_direction();
        let direction = match sender {
            Some(sender) => format!(" from the {sender} to the {}", sender.other()),
            None => String::new(),
        };
        let counters = self.counters().unwrap_or_else(|| {
            "The devices have no counters, so retransmissions would not show.".to_owned()
        });
        let sentence = format!(
            "The path{direction} was slow: a message waited {wait} with none before it, while both hosts were running."
        );
        Finding::new(Cause::NetworkDelay, sender, sentence).and(counters)
    }

    /// Whether anything took longer between the hosts. If messages were only posted late, a counter
    /// that moved meanwhile is not the reason.
    fn is_late_on_the_path(&self) -> bool {
        let path = &self.group.path;
        let times = [
            path.one_way_ns,
            path.queued_one_way_ns,
            path.acknowledged_ns,
        ];
        let longest_ns = times.into_iter().flatten().max().unwrap_or(0);
        longest_ns.max(path.total_wait_ns) >= self.group.excess_ns() / 10
    }

    /// A software device cannot acknowledge while its host is stalled, so the other end retries,
    /// and that can take far longer than the stall did.
    fn stall_before_retries(&self) -> Option<Side> {
        let worst = self
            .group
            .worst
            .as_ref()
            .filter(|_| self.hosts.has_software_device())?;
        let first_half = worst.period.start..worst.period.start + worst.total_ns() / 2;
        let stall = |side: &Side| {
            let thread = self.hosts.thread(*side, worst.connection)?;
            Some((thread.stalls.longest_within(&first_half), *side))
        };
        let (stall_ns, side) = Side::ALL.iter().filter_map(stall).max()?;
        (stall_ns >= LONG_STALL_NS).then_some(side)
    }

    /// The finding when counters of `kind` moved with the incident.
    fn counted(&self, cause: Cause, kind: CounterKind) -> Finding {
        let moved = self
            .rises
            .iter()
            .filter(|rise| rise.kind == kind && rise.is_particular);
        let mut senders: Vec<Side> = moved.filter_map(|rise| rise.sender).collect();
        senders.extend(self.slow_direction());
        senders.sort();
        senders.dedup();
        let sender = match senders[..] {
            [only] => Some(only),
            _ => None,
        };
        let packets = match sender {
            Some(sender) => format!("Packets from the {sender}"),
            None => "Packets".to_owned(),
        };
        let fate = match cause {
            Cause::Retransmission => "were lost or out of order, and had to be sent again",
            _ => "were held back by flow control or congestion control",
        };
        let sentence = format!("{packets} {fate}. Counters rose: {}.", self.list_rises());
        Finding::new(cause, sender, sentence)
    }

    /// The end whose packets were delayed, if the one-way times show it.
    fn slow_direction(&self) -> Option<Side> {
        let path = &self.group.path;
        let wait_ns = path.longest_wait_ns;
        let only_side_with = |times: [i64; 2]| match times.map(|time_ns| 2 * time_ns >= wait_ns) {
            [true, false] => Some(Side::Client),
            [false, true] => Some(Side::Server),
            _ => None,
        };
        if wait_ns == 0 {
            return None;
        }
        let one_way_times = [path.one_way_ns, path.queued_one_way_ns];
        if one_way_times
            .iter()
            .flatten()
            .any(|time_ns| 4 * time_ns >= wait_ns)
        {
            return only_side_with(path.one_way_ns);
        }
        // The messages arrived in time and their ACKs or credits did not. That holds only if an
        // arrival this late would have counted as slow.
        let sender = only_side_with(path.acknowledged_ns)?;
        let arrivals = self.usual.of(sender.other(), Direction::Rx)?;
        (wait_ns >= 2 * (arrivals.limit_ns() + arrivals.clock_bound_ns)).then_some(sender.other())
    }

    /// The finding if `side` cannot be shown to have been running.
    fn unwatched(&self, side: Side) -> Option<Finding> {
        let Some(thread) = self.hosts.thread(side, self.connection()) else {
            return (self.hosts.takes_part(side) || self.hosts.end(side).is_none())
                .then(|| self.unrecorded(side));
        };
        let evidence = thread.evidence;
        let Some(min_stall_ns) = evidence.min_stall_ns else {
            return Some(
                Finding::unknown(format!(
                    "The {side}'s polling thread could not be watched while it slept, so a stall there cannot be ruled out."
                ))
                .and("A run with --wait poll would decide it.".to_owned()),
            );
        };
        let unlisted_ns = clamp_time(min_stall_ns.max(evidence.backlogs.min_ns));
        let delay_ns = match self.group.path.longest_wait_ns {
            0 => self.group.excess_ns(),
            wait_ns => wait_ns,
        };
        (self.hosts.takes_part(side) && RESOLUTION_FACTOR * unlisted_ns > delay_ns).then(|| {
            Finding::unknown(format!(
                "The {side}'s stalls and backlogs of under {} were not all recorded, and could account for this.",
                format_ns(unlisted_ns)
            ))
            .and(self.counters())
            .and("A shorter run with --wait poll records shorter ones.".to_owned())
        })
    }

    /// The finding when the run has no evidence from `side`.
    fn unrecorded(&self, side: Side) -> Finding {
        let lacks = |side: &Side| self.hosts.thread(*side, 0).is_none();
        let whose = if Side::ALL.iter().all(lacks) {
            "the hosts'".to_owned()
        } else {
            format!("the {side}'s")
        };
        let mut finding = Finding::unknown(format!(
            "The cause is not known, because there is no record of {whose} stalls."
        ));
        for &side in Side::ALL.iter().filter(|side| lacks(side)) {
            let pause = (self.hosts.longest_poll_gap_ns(side))
                .filter(|gap_ns| *gap_ns >= self.group.excess_ns() / 2)
                .map(|gap_ns| {
                    let gap = format_ns(gap_ns);
                    format!("At some time in the run, the {side} did not poll for {gap}.")
                });
            finding = finding.and(pause);
        }
        let remedy = match self.hosts.info {
            Some(_) => "A run that completes with cqtrace 0.2 or later at both ends records them.",
            None => "They are in the JSON that was saved beside the trace.",
        };
        finding.and(self.counters()).and(remedy.to_owned())
    }

    /// The finding when no message waited long on its own account.
    fn queued(&self) -> Finding {
        let worst = self.group.worst.as_ref();
        match worst.filter(|worst| 2 * worst.post_delay_ns > worst.excess_ns) {
            Some(worst) if self.hosts.plan().is_some_and(|plan| plan.rate.is_some()) => {
                let initiator = self.hosts.plan().map_or(worst.sender(), |plan| {
                    plan.initiator(worst.side, worst.direction)
                });
                Finding::unknown(format!(
                    "The {initiator} fell {} behind its schedule, and no one stall or delay accounts for that: --rate may be more than it or the path can carry.",
                    format_ns(worst.post_delay_ns)
                ))
                .and("A run at a lower --rate would decide it.".to_owned())
            }
            _ => Finding::unknown(format!(
                "The messages took up to {} longer than usual in small steps or behind each other, and no one stall or delay accounts for that.",
                format_ns(self.group.excess_ns())
            ))
            .and("A run with --depth 1 or --pattern pingpong has no queue of its own, and would decide it.".to_owned()),
        }
    }
}
