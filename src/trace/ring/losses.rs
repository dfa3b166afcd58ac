//! Counts a connection's lost datagrams while it runs.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::clock::Ticks;

#[derive(Default)]
pub(super) struct LossCount {
    /// One more than the highest `seq` that has arrived.
    next: u64,
    /// The gaps that a late datagram may still fill, by their starts: each one's end, and when it showed.
    gaps: BTreeMap<u64, (u64, Ticks)>,
    lost: u64,
}

impl LossCount {
    pub fn note_arrivals(&mut self, seqs: Range<u64>, at: Ticks) {
        if seqs.start > self.next {
            self.gaps.insert(self.next, (seqs.start, at));
        }
        for late in seqs.start..seqs.end.min(self.next) {
            if let Some((&start, &(end, showed))) = self.gaps.range(..=late).next_back()
                && late < end
            {
                self.gaps.remove(&start);
                for rest in [start..late, late + 1..end] {
                    if !rest.is_empty() {
                        self.gaps.insert(rest.start, (rest.end, showed));
                    }
                }
            }
        }
        self.next = self.next.max(seqs.end);
    }

    /// Counts the gaps that showed before `time` as lost, and returns the total so far.
    pub fn write_off_before(&mut self, time: Ticks) -> u64 {
        while let Some(oldest) = self.gaps.first_entry()
            && time.since(oldest.get().1).0 > 0
        {
            let (start, (end, _)) = oldest.remove_entry();
            self.lost += end - start;
        }
        self.lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_or_repeated_datagram_is_not_lost() {
        let mut count = LossCount::default();
        for (seqs, at) in [(0..2, 10), (6..7, 20), (3..4, 30), (3..4, 40), (9..10, 50)] {
            count.note_arrivals(seqs, Ticks(at));
        }
        let totals = [20, 21, 51].map(|time| count.write_off_before(Ticks(time)));
        assert_eq!(totals, [0, 3, 5]);
    }
}
