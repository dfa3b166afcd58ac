//! Gathers late messages into groups, in bounded memory. Each group becomes at most one incident.

use std::cmp::Reverse;
use std::ops::Range;

use super::hosts::Suspect;
use super::late::{LateMessage, Lateness};
use super::usual::stream_number;

/// Beyond this many separate groups, the mildest are dropped and counted.
const MAX_GROUPS: usize = 16 * 1024;
/// Groups with one suspect that are no further apart than this are joined, if they are about equally bad.
const MAX_GAP_NS: i64 = 20_000_000;
const MAX_JOINED_RATIO: i64 = 4;
/// Losses that are no further apart than this are one incident. It is how long a UD sender waits
/// before its missing datagrams count as lost.
const MAX_LOSS_GAP_NS: i64 = 250_000_000;

/// What a group's messages say about the path between the hosts. Each array has the largest excess
/// over the usual time, for each sending side.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PathTimes {
    /// The longest that a message waited with nothing before it on its connection, and both hosts running.
    pub longest_wait_ns: i64,
    /// The most that such waits add up to on one connection.
    pub total_wait_ns: i64,
    /// From the post to the arrival.
    pub one_way_ns: [i64; 2],
    /// The same, for messages that may have waited for earlier ones' ACKs.
    pub queued_one_way_ns: [i64; 2],
    /// From the post to the ACK, or the wait for a credit. Both include the way back.
    pub acknowledged_ns: [i64; 2],
}

impl PathTimes {
    fn merge(&mut self, other: &Self) {
        let larger = |own: [i64; 2], other: [i64; 2]| [own[0].max(other[0]), own[1].max(other[1])];
        *self = Self {
            longest_wait_ns: self.longest_wait_ns.max(other.longest_wait_ns),
            total_wait_ns: self.total_wait_ns.max(other.total_wait_ns),
            one_way_ns: larger(self.one_way_ns, other.one_way_ns),
            queued_one_way_ns: larger(self.queued_one_way_ns, other.queued_one_way_ns),
            acknowledged_ns: larger(self.acknowledged_ns, other.acknowledged_ns),
        };
    }
}

#[derive(Debug)]
pub(super) struct Group {
    pub suspect: Suspect,
    pub period: Range<i64>,
    /// In order, and each once.
    pub connections: Vec<u32>,
    /// The number of slow rows of each stream.
    pub slow: [u64; 4],
    pub lost: u64,
    pub unsent: u64,
    /// The message that took longest, of those that point to the suspect.
    pub worst: Option<LateMessage>,
    /// The longest time of any message that was sent, with its stream's usual time.
    pub longest: Option<(i64, i64)>,
    /// The longest period in which every message of one connection was slow.
    pub sustained_ns: i64,
    pub path: PathTimes,
}

impl Group {
    pub fn new(suspect: Suspect, period: Range<i64>, connections: Vec<u32>) -> Self {
        Self {
            suspect,
            period,
            connections,
            slow: [0; 4],
            lost: 0,
            unsent: 0,
            worst: None,
            longest: None,
            sustained_ns: 0,
            path: PathTimes::default(),
        }
    }

    pub fn of_slow(suspect: Suspect, message: LateMessage, path: PathTimes) -> Self {
        let mut group = Self::new(suspect, message.period.clone(), vec![message.connection]);
        group.slow[stream_number(message.side, message.direction)] = 1;
        group.longest = Some((message.total_ns(), message.usual_ns));
        group.worst = Some(message);
        group.path = path;
        group
    }

    pub fn excess_ns(&self) -> i64 {
        self.worst.as_ref().map_or(0, |worst| worst.excess_ns)
    }

    /// Adds the messages of `other`, but not what they say about a cause.
    fn add_messages(&mut self, other: &Self) {
        self.period =
            self.period.start.min(other.period.start)..self.period.end.max(other.period.end);
        for connection in &other.connections {
            if let Err(place) = self.connections.binary_search(connection) {
                self.connections.insert(place, *connection);
            }
        }
        for (own, other) in self.slow.iter_mut().zip(other.slow) {
            *own += other;
        }
        self.lost += other.lost;
        self.unsent = self.unsent.saturating_add(other.unsent);
        self.longest = self.longest.max(other.longest);
    }

    /// Adds a group that has the same suspect.
    fn merge(&mut self, other: &mut Self) {
        self.add_messages(other);
        self.sustained_ns = self.sustained_ns.max(other.sustained_ns);
        self.path.merge(&other.path);
        // A message that was sent shows where its time went, and one that was not does not.
        let rank =
            |message: &LateMessage| (message.lateness != Lateness::NeverSent, message.excess_ns);
        if other.worst.as_ref().map(rank) > self.worst.as_ref().map(rank) {
            self.worst = other.worst.take();
        }
    }

    /// Whether `next`, which starts no earlier, has this group's suspect and meets it.
    fn meets(&self, next: &Self) -> bool {
        let gap_ns = match self.suspect {
            Suspect::Loss(_) => MAX_LOSS_GAP_NS,
            _ => 0,
        };
        self.suspect == next.suspect && next.period.start <= self.period.end + gap_ns
    }

    /// Whether `next`, which starts no earlier, is more of the same after a short break.
    fn is_continued_by(&self, next: &Self) -> bool {
        let [milder, worse] =
            [i64::min, i64::max].map(|pick| pick(self.excess_ns(), next.excess_ns()));
        self.suspect == next.suspect
            && next.period.start <= self.period.end + MAX_GAP_NS
            && worse / MAX_JOINED_RATIO <= milder
    }

    /// The last moment at which a consequence of this group can begin.
    fn reach_ns(&self) -> i64 {
        match self.suspect {
            Suspect::Loss(_) => self.period.end + MAX_LOSS_GAP_NS,
            _ => self.period.end,
        }
    }

    /// Whether `later`, which begins within this group's reach, is its consequence: the queue that
    /// built up behind it, or the wait for the credits of lost datagrams. A stall never is.
    fn leads_to(&self, later: &Self) -> bool {
        match (self.suspect, later.suspect) {
            (_, Suspect::Stall(_) | Suspect::Loss(_)) => false,
            (Suspect::Loss(_), suspect) => {
                let is_unposted = |worst: &LateMessage| !worst.is_late_in_transit();
                suspect == Suspect::Path && later.worst.as_ref().is_some_and(is_unposted)
            }
            _ => later.excess_ns() <= 2 * self.excess_ns(),
        }
    }
}

pub(super) struct Groups {
    pub kept: Vec<Group>,
    pub dropped: u64,
}

/// A group that the rows of the open connection are still adding to.
struct OpenGroup {
    group: Group,
    last_seq: u64,
}

#[derive(Default)]
pub(super) struct GroupCollector {
    /// At most one for each suspect.
    open: Vec<OpenGroup>,
    closed: Vec<Group>,
    dropped: u64,
}

/// Sorts `groups` by suspect and time, and merges each into the one before it if `belongs` says so.
fn merge_neighbours(groups: &mut Vec<Group>, belongs: impl Fn(&Group, &Group) -> bool) {
    groups.sort_by_key(|group| (group.suspect, group.period.start));
    groups.dedup_by(|next, kept| {
        let belongs = belongs(kept, next);
        if belongs {
            kept.merge(next);
        }
        belongs
    });
}

impl GroupCollector {
    /// Adds the group of message `seq` of the open connection. Messages must come in order.
    pub fn add(&mut self, mut group: Group, seq: u64) {
        let has_suspect = |open: &OpenGroup| open.group.suspect == group.suspect;
        if let Some(index) = self.open.iter().position(has_suspect) {
            let open = &mut self.open[index];
            // At a low rate, messages that meet one long delay do not overlap.
            let is_next = group.suspect == Suspect::Path && seq.wrapping_sub(open.last_seq) <= 1;
            if is_next || open.group.meets(&group) {
                let waits_ns = [&open.group, &group].map(|group| group.path.total_wait_ns);
                open.group.merge(&mut group);
                open.group.path.total_wait_ns = waits_ns[0].saturating_add(waits_ns[1]);
                open.last_seq = seq;
                return;
            }
            let ended = self.open.swap_remove(index);
            self.close(ended.group);
        }
        self.open.push(OpenGroup {
            group,
            last_seq: seq,
        });
    }

    pub fn end_connection(&mut self) {
        while let Some(open) = self.open.pop() {
            self.close(open.group);
        }
    }

    fn close(&mut self, mut group: Group) {
        group.sustained_ns = group.period.end - group.period.start;
        self.closed.push(group);
        if self.closed.len() >= 2 * MAX_GROUPS {
            merge_neighbours(&mut self.closed, Group::meets);
            self.closed.sort_by_key(|group| {
                Reverse((group.lost.saturating_add(group.unsent), group.excess_ns()))
            });
            // The same moment can be dropped once for each connection, so a sum would overstate it.
            let beyond = self.closed.len().saturating_sub(MAX_GROUPS);
            self.dropped = self.dropped.max(beyond as u64);
            self.closed.truncate(MAX_GROUPS);
        }
    }

    pub fn finish(mut self) -> Groups {
        self.end_connection();
        merge_neighbours(&mut self.closed, Group::meets);
        let mut kept = fold_consequences(self.closed);
        merge_neighbours(&mut kept, Group::is_continued_by);
        Groups {
            kept,
            dropped: self.dropped,
        }
    }
}

/// Moves the messages of each group that is the consequence of another into that one.
fn fold_consequences(mut groups: Vec<Group>) -> Vec<Group> {
    // The first message that a host holds up may have been posted just after one that its hold-up
    // reaches indirectly, so a host's groups count as starting a little earlier.
    let onset_ns = |group: &Group| match group.suspect {
        Suspect::Path => group.period.start,
        _ => group.period.start - group.excess_ns() / 10,
    };
    groups.sort_by_key(|group| (onset_ns(group), group.suspect));

    let mut kept: Vec<Group> = Vec::new();
    let mut reaching: Vec<usize> = Vec::new();
    for group in groups {
        reaching.retain(|&index| kept[index].reach_ns() >= onset_ns(&group));
        let origin = reaching
            .iter()
            .copied()
            .filter(|&index| kept[index].reach_ns() >= group.period.start)
            .filter(|&index| kept[index].leads_to(&group))
            .max_by_key(|&index| kept[index].excess_ns());
        if let Some(index) = origin {
            kept[index].add_messages(&group);
        } else {
            reaching.push(kept.len());
            kept.push(group);
        }
    }
    kept
}
