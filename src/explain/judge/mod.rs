//! Gives a group of late messages its cause, its side and the sentences that show them.

mod host;
mod path;

use super::counters::{CounterKind, CounterRise};
use super::groups::Group;
use super::hosts::{Hosts, Suspect};
use super::late::{Lateness, count_messages};
use super::usual::{LONG_STALL_NS, UsualTimes};
use super::{Cause, Incident};
use crate::plan::Side;
use crate::units::{format_count, format_ns, format_plural};

/// A software device works in kernel threads, whose stalls are not recorded. So there, a delay
/// that neither a stall nor a counter explains is jitter unless it reaches this length. If the
/// evidence says nothing of its cause, it must reach [`LONG_STALL_NS`].
const SOFTWARE_JITTER_NS: i64 = 20_000_000;
/// A smaller delay is no jitter if it holds for every message for this long.
const MIN_SUSTAINED_NS: i64 = 200_000_000;
/// The most counters that one sentence names.
const MAX_COUNTERS_NAMED: usize = 4;

struct Finding {
    cause: Cause,
    side: Option<Side>,
    sentences: Vec<String>,
}

impl Finding {
    fn new(cause: Cause, side: Option<Side>, sentence: String) -> Self {
        Self {
            cause,
            side,
            sentences: vec![sentence],
        }
    }

    fn unknown(sentence: String) -> Self {
        Self::new(Cause::Unknown, None, sentence)
    }

    fn and(mut self, sentence: impl Into<Option<String>>) -> Self {
        self.sentences.extend(sentence.into());
        self
    }
}

/// A group, and all that is known about its time.
struct Case<'a> {
    group: &'a Group,
    hosts: &'a Hosts<'a>,
    usual: &'a UsualTimes,
    rises: Vec<CounterRise<'a>>,
}

/// Returns `None` if the group is a software device's ordinary jitter.
pub(super) fn judge(group: Group, hosts: &Hosts, usual: &UsualTimes) -> Option<Incident> {
    let ends = Side::ALL.iter().filter_map(|side| hosts.end(*side));
    let mut rises: Vec<_> = ends
        .flat_map(|end| end.counters.rises_during(&group.period))
        .collect();
    rises.sort_by_key(|rise| (!rise.is_particular, rise.kind));
    let case = Case {
        group: &group,
        hosts,
        usual,
        rises,
    };
    let finding = match group.suspect {
        Suspect::Stall(side) => case.stall(side),
        Suspect::Backlog(side) => case.backlog(side),
        Suspect::Loss(sender) => case.loss(sender),
        Suspect::Path => case.path(),
    };
    if case.is_jitter(finding.cause) {
        return None;
    }
    let Finding {
        cause,
        side,
        sentences,
    } = finding.and(case.slowest_message());

    let slow = count_messages(group.slow, hosts.plan().map(|plan| plan.pattern));
    Some(Incident {
        start_ns: group.period.start,
        duration_ns: group.period.end - group.period.start,
        messages: (slow + group.lost).saturating_add(group.unsent),
        lost: group.lost,
        unsent: group.unsent,
        worst_ns: group.longest.map(|(longest_ns, _)| longest_ns),
        usual_ns: (group.longest.map(|(_, usual_ns)| usual_ns)).filter(|usual_ns| *usual_ns > 0),
        connections: group.connections,
        cause,
        side,
        evidence: sentences,
    })
}

impl Case<'_> {
    fn is_jitter(&self, cause: Cause) -> bool {
        let has_evidence = self.hosts.thread(Side::Client, self.connection()).is_some();
        let limit_ns = match cause {
            Cause::Unknown if has_evidence => LONG_STALL_NS,
            Cause::ReceiverBehind | Cause::NetworkDelay | Cause::Unknown => SOFTWARE_JITTER_NS,
            _ => return false,
        };
        self.group.unsent == 0 && self.group.excess_ns() < limit_ns && self.is_brief_on_software()
    }

    fn is_brief_on_software(&self) -> bool {
        self.hosts.has_software_device() && self.group.sustained_ns < MIN_SUSTAINED_NS
    }

    /// The connection whose threads the evidence is taken from.
    fn connection(&self) -> u32 {
        self.group
            .worst
            .as_ref()
            .map_or(0, |worst| worst.connection)
    }

    fn loss(&self, sender: Side) -> Finding {
        let sentence = format!(
            "The network or a NIC dropped {} from the {sender}: the {} had receives posted, and they never came.",
            format_plural(self.group.lost, "datagram"),
            sender.other()
        );
        Finding::new(Cause::Loss, Some(sender), sentence).and(self.counters())
    }

    fn has_moved(&self, kind: CounterKind) -> bool {
        self.rises
            .iter()
            .any(|rise| rise.kind == kind && rise.is_particular)
    }

    /// `the client's packet_seq_err by 3, the server's out_of_sequence by 3`.
    fn list_rises(&self) -> String {
        let describe = |rise: &CounterRise| {
            let by = format_count(rise.rise);
            format!("the {}'s {} by {by}", rise.side, rise.name)
        };
        let named = self.rises.iter().take(MAX_COUNTERS_NAMED);
        let mut parts: Vec<String> = named.map(describe).collect();
        if self.rises.len() > MAX_COUNTERS_NAMED {
            parts.push(format!(
                "and {} more",
                self.rises.len() - MAX_COUNTERS_NAMED
            ));
        }
        parts.join(", ")
    }

    /// What the counters did, if any were read.
    fn counters(&self) -> Option<String> {
        if !self.rises.is_empty() {
            return Some(format!("Counters rose meanwhile: {}.", self.list_rises()));
        }
        let has_counters = |side: &&Side| {
            let end = self.hosts.end(**side);
            end.is_some_and(|end| end.counters.has_counters())
        };
        match Side::ALL.iter().filter(has_counters).collect::<Vec<_>>()[..] {
            [] => None,
            [only] => Some(format!("No counter of the {only}'s device moved.")),
            _ => Some("No device counter moved.".to_owned()),
        }
    }

    /// Where the time of the slowest message went.
    fn slowest_message(&self) -> Option<String> {
        let worst = self.group.worst.as_ref()?;
        let (sender, connection) = (worst.sender(), worst.connection);
        let total = format_ns(worst.total_ns());
        let (what, transit) = match worst.lateness {
            Lateness::NeverSent => return None,
            Lateness::HeldByStall => {
                return Some(format!(
                    "The {sender} posted nothing on connection {connection} for {total}."
                ));
            }
            Lateness::HeldForCredit => {
                return Some(format!(
                    "The {sender} had no credit on connection {connection} for {total}."
                ));
            }
            Lateness::RoundTrip => ("round trip".to_owned(), "until the reply"),
            Lateness::Latency if worst.poll_delay_ns.is_some() => (
                format!("message from the {sender}"),
                "until the NIC's stamp",
            ),
            Lateness::Latency => (format!("message from the {sender}"), "until its poll"),
        };
        let poll_delay_ns = worst.poll_delay_ns.unwrap_or(0);
        let transit_ns = worst.total_ns() - worst.post_delay_ns - poll_delay_ns;
        let mut parts = Vec::new();
        if worst.post_delay_ns > 0 {
            parts.push(format!("{} until its post", format_ns(worst.post_delay_ns)));
        }
        parts.push(format!("{} {transit}", format_ns(transit_ns)));
        if worst.poll_delay_ns.is_some() {
            let waited = format_ns(poll_delay_ns);
            parts.push(format!("{waited} until the {}'s poll", worst.side));
        }
        let split = match parts.len() {
            1 => String::new(),
            _ => format!(": {}", parts.join(", then ")),
        };
        Some(format!(
            "A {what} on connection {connection} took {total}, where {} is usual{split}.",
            format_ns(worst.usual_ns)
        ))
    }
}
