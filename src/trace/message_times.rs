//! A message's time, split at its post and at its completion.

use super::Row;

/// The parts that are known add up to [`MessageTimes::total_ns`].
#[derive(Clone, Copy, Debug)]
pub struct MessageTimes {
    /// When it was posted; for a round trip, when the request was.
    pub posted_ns: Option<i64>,
    /// From when it was due until its post.
    pub post_delay_ns: Option<i64>,
    /// The round trip, or else the latency.
    pub transit_ns: i64,
    /// From the NIC's stamp until the poll.
    pub poll_delay_ns: Option<i64>,
}

impl MessageTimes {
    /// Returns `None` for a row without a latency. The arithmetic wraps, since a file can hold any number.
    #[inline(always)]
    pub fn of(row: &Row) -> Option<Self> {
        let between = |from: Option<i64>, to: Option<i64>| Some(to?.wrapping_sub(from?));
        let transit_ns = row.rtt_ns.or(row.latency_ns)?;
        let posted_ns = if row.rtt_ns.is_some() {
            between(row.rtt_ns, row.completed_ns.or(row.polled_ns))
        } else {
            row.posted_ns
        };
        Some(Self {
            posted_ns,
            post_delay_ns: between(row.scheduled_ns, posted_ns),
            transit_ns,
            poll_delay_ns: between(row.completed_ns, row.polled_ns),
        })
    }

    #[inline(always)]
    pub fn total_ns(&self) -> i64 {
        self.transit_ns
            .wrapping_add(self.post_delay_ns.unwrap_or(0))
            .wrapping_add(self.poll_delay_ns.unwrap_or(0))
    }
}
