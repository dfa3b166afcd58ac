//! What about a run's own settings limits its throughput or makes up its latency.

use super::{Stream, Summary};
use crate::plan::{Direction, LinkLayer, Pattern, Plan, Side};
use crate::trace::HostInfo;

const MAX_MTU: u32 = 4096;
/// Ethernet's preamble, header, FCS and gap, and the IPv4, UDP, BTH and ICRC of RoCE v2.
const ROCE_PACKET_OVERHEAD: u32 = 82;
/// LRH, BTH, ICRC and VCRC.
const INFINIBAND_PACKET_OVERHEAD: u32 = 26;
/// A run without a warm-up that is shorter than this is still filling caches.
const MIN_STEADY_NS: i64 = 100_000_000;
/// At this share of the line rate, nothing but the link limits a run.
const FULL_SHARE: f64 = 0.9;

/// Something that keeps a run's throughput below the line rate.
#[derive(Debug, PartialEq)]
pub enum ThroughputLimit {
    /// Payload can be at most `max_share` of the line rate.
    SmallMtu {
        mtu: u32,
        max_share: f64,
    },
    ShortColdRun {
        window_ns: i64,
    },
    ShallowQueue {
        depth: u32,
    },
}

impl Stream {
    /// The mean number of its messages that were under way at once, by Little's law.
    fn mean_in_flight(&self) -> Option<f64> {
        Some(self.figures.messages_per_second? * self.figures.headline()?.mean / 1e9)
    }
}

impl Summary {
    fn ends(&self) -> impl Iterator<Item = &HostInfo> {
        (Side::ALL.iter()).filter_map(|side| self.info.as_ref()?.end(*side))
    }

    /// The slower end's, in bits a second.
    pub fn line_rate(&self) -> Option<u64> {
        let rates = self.ends().filter_map(|end| end.link_bits_per_second);
        rates.filter(|rate| *rate > 0).min()
    }

    pub fn mtu(&self) -> Option<u32> {
        self.ends().map(|end| end.mtu).filter(|mtu| *mtu > 0).min()
    }

    /// The stream whose figures give `sender`'s throughput. Only the receiver knows which datagrams arrived.
    pub fn delivered_by(&self, sender: Side) -> Option<&Stream> {
        let mut streams = [(sender, Direction::Tx), (sender.other(), Direction::Rx)];
        if self.plan().is_some_and(|plan| plan.transport.can_lose()) {
            streams.reverse();
        }
        (streams.into_iter())
            .filter_map(|(side, direction)| self.stream(side, direction))
            .find(|stream| stream.figures.messages_per_second.is_some())
    }

    pub fn share_of_line_rate(&self, stream: &Stream) -> Option<f64> {
        Some(stream.figures.bits_per_second? / self.line_rate()? as f64)
    }

    fn small_mtu(&self, plan: &Plan) -> Option<ThroughputLimit> {
        let mtu = self.mtu().filter(|mtu| *mtu < MAX_MTU.min(plan.size))?;
        let overhead = match self.ends().next()?.link_layer()? {
            LinkLayer::InfiniBand => INFINIBAND_PACKET_OVERHEAD,
            LinkLayer::Roce => ROCE_PACKET_OVERHEAD,
            // TCP chooses the segments, whatever MTU the port reports.
            LinkLayer::Iwarp => return None,
        };
        let max_share = f64::from(mtu) / f64::from(mtu + overhead);
        Some(ThroughputLimit::SmallMtu { mtu, max_share })
    }

    /// The send queues were mostly full, and yet their messages hardly waited for each other.
    fn shallow_queue(&self, plan: &Plan) -> Option<ThroughputLimit> {
        let sends = self.stream(self.leader(), Direction::Tx)?;
        let latency = sends.figures.latency_ns?;
        let queues = sends.connections.len().max(1) as f64;
        let is_full = sends.mean_in_flight()? >= 0.5 * queues * f64::from(plan.depth);
        let is_shallow = plan.depth == 1 || is_full && latency.p50 / 2 <= latency.min;
        is_shallow.then_some(ThroughputLimit::ShallowQueue { depth: plan.depth })
    }

    /// Empty for a run whose rate is set by a schedule or by its replies.
    pub fn throughput_limits(&self) -> Vec<ThroughputLimit> {
        let is_flat_out = |plan: &&Plan| plan.rate.is_none() && plan.pattern != Pattern::Pingpong;
        let (Some(plan), Some(stream)) = (
            self.plan().filter(is_flat_out),
            self.delivered_by(self.leader()),
        ) else {
            return Vec::new();
        };
        let mut limits = Vec::from_iter(self.small_mtu(plan));
        if self.share_of_line_rate(stream) < Some(FULL_SHARE) {
            let is_cold = plan.warmup == 0 && self.selection.is_none();
            let window_ns = stream.figures.window_ns;
            let short_ns = window_ns.filter(|window_ns| is_cold && *window_ns < MIN_STEADY_NS);
            limits.extend(short_ns.map(|window_ns| ThroughputLimit::ShortColdRun { window_ns }));
            limits.extend(self.shallow_queue(plan));
        }
        limits
    }

    /// If the headline latency is mostly the wait behind earlier messages: how many were under way at once.
    pub fn queued_messages(&self) -> Option<f64> {
        let stream = *self.headline_streams().first()?;
        let time = stream.figures.headline()?;
        let idle_ns = time
            .min
            .saturating_add(stream.figures.clock_bound_ns.unwrap_or(0));
        // The mean alone would take one stall for a queue.
        let in_flight = stream.figures.messages_per_second? * time.p50 as f64 / 1e9;
        (time.p50 / 3 >= idle_ns && in_flight >= 2.0).then_some(in_flight)
    }
}
