//! The pass over the rows, which finds the messages that were slow, lost or never sent.

use std::ops::Range;

use super::groups::{Group, GroupCollector, Groups, PathTimes};
use super::hosts::{Hosts, Suspect};
use super::position::Position;
use super::usual::{LONG_STALL_NS, MIN_EXCESS_NS, StreamTimes, UsualTimes};
use crate::plan::{Direction, LinkLayer, Pattern, Side};
use crate::trace::{MessageTimes, PeriodSet, Row, Status, clamp_time};

/// A message that is posted behind this many unacknowledged packets may have to wait for their
/// ACKs, so its one-way time says nothing about which direction was slow. It is Soft-RoCE's window.
const MAX_PACKETS_IN_FLIGHT: u64 = 128;
/// The same on iWARP, where TCP's congestion window starts at ten packets.
const MAX_TCP_PACKETS_IN_FLIGHT: u64 = 8;

/// What a late message's time is measured over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lateness {
    Latency,
    RoundTrip,
    /// The run has no schedule, and a stall kept the message from being posted.
    HeldByStall,
    /// The run has no schedule, and the message had no credit.
    HeldForCredit,
    NeverSent,
}

#[derive(Clone, Debug)]
pub(super) struct LateMessage {
    pub side: Side,
    pub direction: Direction,
    pub connection: u32,
    pub lateness: Lateness,
    /// From when it was due, or else posted, until its poll.
    pub period: Range<i64>,
    pub usual_ns: i64,
    /// How much longer than usual it certainly took. Always positive.
    pub excess_ns: i64,
    pub post_delay_ns: i64,
    /// How much longer than usual it took from its post to its completion.
    pub transit_excess_ns: i64,
    /// Known only with the NIC's stamp.
    pub poll_delay_ns: Option<i64>,
    /// Whether its connection's previous CQE had been polled when this one was written.
    pub is_first_in_cq: bool,
}

impl LateMessage {
    /// A message that was not posted during `period`.
    fn unposted(side: Side, connection: u32, lateness: Lateness, period: Range<i64>) -> Self {
        let waited_ns = period.end - period.start;
        Self {
            side,
            direction: Direction::Tx,
            connection,
            lateness,
            period,
            usual_ns: 0,
            excess_ns: waited_ns,
            post_delay_ns: waited_ns,
            transit_excess_ns: 0,
            poll_delay_ns: None,
            is_first_in_cq: false,
        }
    }

    pub fn total_ns(&self) -> i64 {
        self.period.end - self.period.start
    }

    pub fn sender(&self) -> Side {
        match self.direction {
            Direction::Tx => self.side,
            Direction::Rx => self.side.other(),
        }
    }

    pub fn is_late_in_transit(&self) -> bool {
        2 * self.transit_excess_ns > self.excess_ns
    }

    /// Whether a NIC's stamp shows that most of the excess passed before the CQE was written.
    pub fn is_late_at_the_nic(&self) -> bool {
        self.lateness == Lateness::Latency
            && self.poll_delay_ns.is_some()
            && self.is_late_in_transit()
    }
}

pub(super) struct LateFinder<'a> {
    hosts: &'a Hosts<'a>,
    usual: &'a UsualTimes,
    collector: GroupCollector,
    position: Position,
    /// The open connection's stream's.
    times: StreamTimes,
    quick_ns: i64,
    posts_at_will: bool,
}

impl<'a> LateFinder<'a> {
    pub fn new(hosts: &'a Hosts<'a>, usual: &'a UsualTimes) -> Self {
        Self {
            hosts,
            usual,
            collector: GroupCollector::default(),
            position: Position::default(),
            times: StreamTimes::default(),
            quick_ns: 0,
            posts_at_will: false,
        }
    }

    /// A row of this stream that takes no longer than this is certainly not slow.
    pub fn quick_ns(&self, side: Side, direction: Direction) -> i64 {
        let times = self.usual.of(side, direction).copied().unwrap_or_default();
        times.limit_ns().min(LONG_STALL_NS)
    }

    /// Whether this side posts as fast as it can, so that no schedule shows a late post.
    fn posts_at_will(&self, side: Side) -> bool {
        let plan = self.hosts.plan();
        plan.is_some_and(|plan| plan.rate.is_none() && plan.initiator(side, Direction::Tx) == side)
    }

    /// Every stall and credit wait of this side for which a message can count as held.
    pub fn long_waits(&self, side: Side) -> PeriodSet {
        let min_ns = self.usual.widest_limit_ns().min(LONG_STALL_NS);
        let waits = self.hosts.waits(side).filter(|_| self.posts_at_will(side));
        waits
            .filter(|wait| wait.end - wait.start > min_ns)
            .collect()
    }

    /// [`super::Outline`] must know of every kind of row that this can add a group for.
    #[inline(always)]
    pub fn add(&mut self, row: &Row) {
        if self.position.enter(row) {
            self.open_connection();
        }
        let mut is_slow = false;
        if row.status == Status::Ok
            && let Some(times) = MessageTimes::of(row)
            && times.total_ns() > self.quick_ns
        {
            is_slow = self.add_if_slow(row, &times);
        } else if row.status == Status::Lost {
            self.add_lost(row);
        }
        if self.posts_at_will
            && let Some(between) = self.position.earlier.long_pause_before(row)
        {
            self.add_if_held(row, between, is_slow);
        }
        self.position.earlier.add(row);
    }

    /// Passes over rows of which none is late.
    pub fn skip_to(&mut self, position: &Position) {
        let has_left_connection = position.connections != self.position.connections;
        self.position = position.clone();
        if has_left_connection {
            self.open_connection();
        }
    }

    #[cold]
    fn open_connection(&mut self) {
        self.collector.end_connection();
        if let Some((side, direction, _)) = self.position.open {
            self.times = self.usual.of(side, direction).copied().unwrap_or_default();
            self.quick_ns = self.quick_ns(side, direction);
            self.posts_at_will = direction == Direction::Tx && self.posts_at_will(side);
        }
    }

    /// Returns whether the message was slow.
    #[inline(never)]
    fn add_if_slow(&mut self, row: &Row, times: &MessageTimes) -> bool {
        let Some(posted) = times.posted_ns.map(clamp_time) else {
            return false;
        };
        let positive = |nanos: Option<i64>| clamp_time(nanos.unwrap_or(0)).max(0);
        let post_delay_ns = positive(times.post_delay_ns);
        let start = posted - post_delay_ns;
        let period = start..start + clamp_time(times.total_ns());
        let (lateness, clock_bound_ns) = match row.rtt_ns {
            Some(_) => (Lateness::RoundTrip, 0),
            None => (Lateness::Latency, positive(row.clock_bound_ns)),
        };
        let certain_ns = period.end - period.start - clock_bound_ns;
        let usual_ns = self.times.usual_ns();
        let mut excess_ns = certain_ns - usual_ns;
        if certain_ns <= self.times.limit_ns() {
            let threads = self.hosts.threads_of(row.connection);
            let stalls = threads.map(|thread| thread.stalls.longest_within(&period));
            match stalls.max() {
                Some(stall_ns) if stall_ns >= LONG_STALL_NS => excess_ns = excess_ns.max(stall_ns),
                _ => return false,
            }
        }

        let transit = posted..posted + clamp_time(times.transit_ns) - clock_bound_ns;
        let message = LateMessage {
            side: row.side,
            direction: row.direction,
            connection: row.connection,
            lateness,
            period,
            usual_ns,
            excess_ns,
            post_delay_ns,
            transit_excess_ns: transit.end - transit.start - self.times.transit_ns,
            poll_delay_ns: times.poll_delay_ns.map(clamp_time),
            is_first_in_cq: self.position.earlier.polled_ns() <= row.completed_ns,
        };
        let suspect = self.hosts.suspect(&message);
        let path = match suspect {
            Suspect::Path => self.path_times(row, &message, transit),
            _ => PathTimes::default(),
        };
        let group = Group::of_slow(suspect, message, path);
        self.collector.add(group, row.seq);
        true
    }

    /// What a message that the hosts do not explain says about the path.
    fn path_times(&self, row: &Row, message: &LateMessage, transit: Range<i64>) -> PathTimes {
        let mut path = PathTimes::default();
        // The time behind the connection's earlier messages is the run's own queue, not the path's
        // delay. If the previous message has no row, its end is not known.
        if row.seq == self.position.earlier.next_seq || row.in_flight == Some(0) {
            let front = self.position.earlier.done_ns().map_or(i64::MIN, clamp_time);
            let at_front = transit.start.max(front)..transit.end;
            self.note_wait(&mut path, row.connection, &at_front, self.times.limit_ns());
        }

        let sender = message.sender() as usize;
        if row.direction == Direction::Tx {
            path.acknowledged_ns[sender] = message.transit_excess_ns;
            // A datagram completes when it leaves, so only its wait for a credit shows the way back.
            if path.longest_wait_ns == 0
                && let Some(wait) = self.credit_wait_before(row, transit.start)
            {
                self.note_wait(&mut path, row.connection, &wait, self.times.limit_ns());
                let acknowledged_ns = &mut path.acknowledged_ns[sender];
                *acknowledged_ns = path.longest_wait_ns.max(*acknowledged_ns);
            }
        } else if let Some(latency_ns) = row.latency_ns {
            let clock_bound_ns = clamp_time(row.clock_bound_ns.unwrap_or(0));
            let excess_ns = clamp_time(latency_ns) - clock_bound_ns - self.times.latency_ns;
            if self.may_have_awaited_acks(row) {
                path.queued_one_way_ns[sender] = excess_ns;
            } else {
                path.one_way_ns[sender] = excess_ns;
            }
        }
        path
    }

    /// The longest credit wait between the connection's previous post and this row's.
    fn credit_wait_before(&self, row: &Row, posted_ns: i64) -> Option<Range<i64>> {
        let between = clamp_time(self.position.earlier.posted_ns?)..posted_ns;
        let is_long = between.end - between.start > MIN_EXCESS_NS;
        let thread = self.hosts.thread(row.side, row.connection);
        let wait = (thread.filter(|_| is_long)?).credit_wait_within(&between)?;
        // Before the message was due, the wait was another connection's.
        Some(wait.start.max(clamp_time(row.scheduled_ns?))..wait.end)
    }

    /// Records `wait` as the path's, if it is longer than `limit_ns` even without the hosts' part in it.
    fn note_wait(&self, path: &mut PathTimes, connection: u32, wait: &Range<i64>, limit_ns: i64) {
        let whole_ns = wait.end - wait.start;
        let net_ns = whole_ns - self.hosts.busy_ns(connection, wait);
        if net_ns > limit_ns && 2 * net_ns >= whole_ns {
            path.longest_wait_ns = net_ns;
            path.total_wait_ns = net_ns;
        }
    }

    fn may_have_awaited_acks(&self, row: &Row) -> bool {
        let Some(info) = self.hosts.info else {
            return row.in_flight != Some(0);
        };
        if info.plan.transport.can_lose() {
            return false;
        }
        let host = info.end(row.side.other());
        let mtu = host.map_or(0, |host| host.mtu).max(256);
        let window = match host.and_then(|host| host.link_layer()) {
            Some(LinkLayer::Iwarp) => MAX_TCP_PACKETS_IN_FLIGHT,
            _ => MAX_PACKETS_IN_FLIGHT,
        };
        let packets = u64::from(row.bytes.div_ceil(mtu).max(1));
        row.in_flight
            .is_none_or(|earlier| (u64::from(earlier) + 1) * packets > window)
    }

    /// Looks for a stall or a credit wait between two posts. Other time between them is the
    /// connection's wait for its turn, or for a message that is itself slow.
    #[inline(never)]
    fn add_if_held(&mut self, row: &Row, between: Range<i64>, is_counted: bool) {
        let Some(thread) = self.hosts.thread(row.side, row.connection) else {
            return;
        };
        let length = |period: &Range<i64>| period.end - period.start;
        let limit_ns = self.usual.widest_limit_ns();
        let stall = (thread.stalls.overlapping(&between).iter())
            .map(|stall| stall.start.max(between.start)..stall.end.min(between.end))
            .filter(|stall| length(stall) > limit_ns.min(LONG_STALL_NS))
            .map(|stall| (stall, Lateness::HeldByStall));
        let credit_wait = thread
            .credit_wait_within(&between)
            .filter(|wait| length(wait) > limit_ns)
            .map(|wait| (wait, Lateness::HeldForCredit));
        let longest = stall.chain(credit_wait).max_by_key(|wait| length(&wait.0));
        let Some((period, lateness)) = longest else {
            return;
        };

        let message = LateMessage::unposted(row.side, row.connection, lateness, period);
        let suspect = self.hosts.suspect(&message);
        let mut path = PathTimes::default();
        if suspect == Suspect::Path {
            self.note_wait(&mut path, row.connection, &message.period, limit_ns);
            path.acknowledged_ns[row.side as usize] = message.excess_ns;
        }
        let mut group = Group::of_slow(suspect, message, path);
        if is_counted {
            group.slow = [0; 4];
        }
        self.collector.add(group, row.seq);
    }

    #[inline(never)]
    fn add_lost(&mut self, row: &Row) {
        // Without the sender's records, the last arrival is the best guess of when it was sent.
        let at = clamp_time(
            row.posted_ns
                .or(self.position.earlier.done_ns())
                .unwrap_or(0),
        );
        let suspect = Suspect::Loss(row.side.other());
        let mut group = Group::new(suspect, at..at, vec![row.connection]);
        group.lost = 1;
        self.collector.add(group, row.seq);
    }

    /// The messages that were never sent were due from the last that was sent until the run's end.
    fn add_unsent(&mut self, side: Side) -> Option<()> {
        let unsent = self.usual.of(side, Direction::Tx)?.unsent;
        let info = self.hosts.info.filter(|_| unsent > 0)?;
        let is_own = |side_of, direction| (side_of, direction) == (side, Direction::Tx);
        let mut totals = info.totals.iter();
        let totals = totals.find(|totals| is_own(totals.side, totals.direction))?;
        let start = clamp_time(self.position.last_due_ns[side as usize].or(totals.timed_from_ns)?);
        let end = clamp_time(totals.timed_until_ns?).max(start + MIN_EXCESS_NS);

        let message = LateMessage::unposted(side, 0, Lateness::NeverSent, start..end);
        // The count is of all connections together, and no row says which they were due on.
        let mut group = Group::new(self.hosts.suspect(&message), start..end, Vec::new());
        group.unsent = unsent;
        group.worst = Some(message);
        self.collector.add(group, 0);
        self.collector.end_connection();
        Some(())
    }

    pub fn finish(mut self) -> Groups {
        self.collector.end_connection();
        self.position.close_connection();
        for &side in Side::ALL {
            self.add_unsent(side);
        }
        self.collector.finish()
    }
}

/// The number of messages behind each stream's count of slow rows. A message has a row at each end,
/// and in ping-pong a request and its reply are one round trip.
pub(super) fn count_messages(slow_rows: [u64; 4], pattern: Option<Pattern>) -> u64 {
    let [client_tx, client_rx, server_tx, server_rx] = slow_rows;
    let from_client = client_tx.max(server_rx);
    let from_server = server_tx.max(client_rx);
    if pattern == Some(Pattern::Pingpong) {
        from_client.max(from_server)
    } else {
        from_client + from_server
    }
}
