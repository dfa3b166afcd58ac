//! What a device's counters mean, and which of them moved with an incident.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::plan::Side;
use crate::trace::{CounterSample, Evidence, overlap_ns};

/// The kernel serves `hw_counters` from a cache, so a rise can show this much later.
const MAX_COUNTER_LAG_NS: i64 = 20_000_000;
/// A sample longer than this, and than four times the incident, does not show that a counter moved with it.
const MAX_SAMPLE_NS: i64 = 1_000_000_000;
/// A counter that rises all through the run moved with an incident only if it rose this many times as fast.
const STANDS_OUT_FACTOR: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CounterKind {
    Retransmission,
    Congestion,
    /// Any other error or discard.
    Other,
}

/// Whose packets a counter is about, as seen from the end that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Packets {
    Sent,
    Received,
    /// A timeout or a duplicate can come from a lost request or from a lost ACK.
    Either,
}

/// Parts of names, in lower case. The first entry that matches holds. They cover mlx5, mlx4,
/// bnxt_re, irdma and Soft-RoCE, and the ethtool statistics of their Ethernet drivers.
const MEANINGS: &[(&[&str], CounterKind, Packets)] = {
    use CounterKind::{Congestion, Other, Retransmission};
    use Packets::{Either, Received, Sent};
    &[
        (&["discard"], Other, Either),
        // A pause frame that is received stops this end's sending.
        (&["rx", "pause"], Congestion, Sent),
        (&["tx", "pause"], Congestion, Received),
        (&["pause"], Congestion, Either),
        (&["xmit_wait"], Congestion, Sent),
        (&["cnp", "handled"], Congestion, Sent),
        (&["cnp", "sent"], Congestion, Received),
        (&["cnp"], Congestion, Either),
        (&["ecn"], Congestion, Received),
        (&["marked"], Congestion, Received),
        (&["congest"], Congestion, Either),
        (&["implied_nak"], Retransmission, Received),
        (&["out_of_seq"], Retransmission, Received),
        (&["sq_", "oos"], Retransmission, Sent),
        (&["oos"], Retransmission, Received),
        (&["seq_err"], Retransmission, Sent),
        (&["retr"], Retransmission, Either),
        (&["ack_timeout"], Retransmission, Either),
        (&["dup"], Retransmission, Either),
        (&["rnr"], Retransmission, Either),
        (&["nak"], Retransmission, Either),
    ]
};

fn meaning(name: &str) -> (CounterKind, Packets) {
    let name = name.to_ascii_lowercase();
    MEANINGS
        .iter()
        .find(|(parts, ..)| parts.iter().all(|part| name.contains(part)))
        .map_or(
            (CounterKind::Other, Packets::Either),
            |&(_, kind, packets)| (kind, packets),
        )
}

/// A counter that rose in the samples around an incident.
#[derive(Debug)]
pub(super) struct CounterRise<'a> {
    /// The end that has the counter.
    pub side: Side,
    pub name: &'a str,
    pub rise: u64,
    pub kind: CounterKind,
    /// The end that sent the packets that it counts, if its name tells.
    pub sender: Option<Side>,
    /// Whether the rise belongs to the incident's time, and not just as well to the rest of the run.
    pub is_particular: bool,
}

/// How much one counter rose, and the total length of the samples in which it did.
#[derive(Clone, Copy, Default)]
struct Movement {
    rise: u64,
    moving_ns: i64,
}

fn movements<'a>(samples: impl Iterator<Item = &'a CounterSample>) -> BTreeMap<&'a str, Movement> {
    let mut movements = BTreeMap::<&str, Movement>::new();
    for sample in samples {
        let period = sample.period.range();
        for (name, &rise) in sample.rises.iter().filter(|(_, rise)| **rise > 0) {
            let movement = movements.entry(name).or_default();
            movement.rise = movement.rise.saturating_add(rise);
            movement.moving_ns = movement.moving_ns.saturating_add(period.end - period.start);
        }
    }
    movements
}

pub(super) struct CounterHistory<'a> {
    evidence: &'a Evidence,
    whole_run: BTreeMap<&'a str, Movement>,
}

impl<'a> CounterHistory<'a> {
    pub fn new(evidence: &'a Evidence) -> Self {
        Self {
            evidence,
            whole_run: movements(evidence.counters.iter()),
        }
    }

    pub fn has_counters(&self) -> bool {
        !self.evidence.counter_names.is_empty()
    }

    pub fn rises_during(&self, period: &Range<i64>) -> Vec<CounterRise<'a>> {
        let around = period.start..period.end + MAX_COUNTER_LAG_NS;
        let max_sample_ns = MAX_SAMPLE_NS.max((period.end - period.start).saturating_mul(4));
        let samples = || {
            let samples = self.evidence.counters.iter();
            samples.filter(|sample| overlap_ns(&sample.period.range(), &around) > 0)
        };
        let in_short_samples =
            movements(samples().filter(|sample| sample.period.duration_ns <= max_sample_ns));
        let side = self.evidence.side;
        let describe = |(name, during): (&'a str, Movement)| {
            let (kind, packets) = meaning(name);
            // Each retransmission delays a message, however many others the run had.
            let stands_out = kind == CounterKind::Retransmission || self.stands_out(name, during);
            CounterRise {
                side,
                name,
                rise: during.rise,
                kind,
                sender: match packets {
                    Packets::Sent => Some(side),
                    Packets::Received => Some(side.other()),
                    Packets::Either => None,
                },
                is_particular: stands_out && in_short_samples.contains_key(name),
            }
        };
        movements(samples()).into_iter().map(describe).collect()
    }

    /// Whether the counter was mostly still in the rest of the run, or rose much more slowly there.
    fn stands_out(&self, name: &str, during: Movement) -> bool {
        let whole = self.whole_run[name];
        let rest_ns = self.evidence.watched.duration_ns as f64 - during.moving_ns as f64;
        let moving_in_rest_ns = (whole.moving_ns - during.moving_ns) as f64;
        if moving_in_rest_ns <= (rest_ns / 2.0).max(0.0) {
            return true;
        }
        let rate_in_rest = (whole.rise - during.rise) as f64 / rest_ns;
        during.rise as f64 / during.moving_ns as f64 >= STANDS_OUT_FACTOR * rate_in_rest
    }
}

#[cfg(test)]
mod tests {
    use super::CounterKind::*;
    use super::Packets::*;
    use super::*;

    #[test]
    fn the_drivers_names_are_understood() {
        for (name, expected) in [
            ("packet_seq_err", (Retransmission, Sent)),
            ("out_of_sequence", (Retransmission, Received)),
            ("local_ack_timeout_err", (Retransmission, Either)),
            ("roce_adp_retrans", (Retransmission, Either)),
            ("rcvd_seq_err", (Retransmission, Sent)),
            ("out_of_seq_request", (Retransmission, Received)),
            ("completer_retry_err", (Retransmission, Either)),
            ("RetransSegs", (Retransmission, Either)),
            ("rx_prio3_pause_duration", (Congestion, Sent)),
            ("tx_pause_ctrl_phy", (Congestion, Received)),
            ("port_xmit_wait", (Congestion, Sent)),
            ("rp_cnp_handled", (Congestion, Sent)),
            ("cnpSent", (Congestion, Received)),
            ("np_ecn_marked_roce_packets", (Congestion, Received)),
            ("rx_prio3_cong_discard", (Other, Either)),
            ("out_of_buffer", (Other, Either)),
            ("symbol_error", (Other, Either)),
        ] {
            assert_eq!(meaning(name), expected, "{name}");
        }
    }
}
