//! Who sends to whom, and when.

use serde::{Deserialize, Serialize};

use crate::choice::choice;
use crate::error::{Error, Result};

/// Limited because the reporting rank holds a few figures for every pair in memory.
const MAX_RANKS: usize = 2048;

choice! {
    Topology {
        /// Every ordered pair, with each rank in one pair at a time
        Pairs = "pairs",
        /// All ranks to one, at the same time
        Incast = "incast",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub ranks: usize,
    pub topology: Topology,
    /// The rank that an incast sends to.
    pub target: usize,
    /// Whether only ranks on the same rail of different hosts are paired.
    #[serde(default)]
    pub rails: bool,
}

impl Schedule {
    pub fn check(&self) -> Result<()> {
        if !(2..=MAX_RANKS).contains(&self.ranks) {
            return Err(Error::usage(format!(
                "a mesh has from 2 to {MAX_RANKS} ranks, not {}",
                self.ranks
            ))
            .help("start one for each host or NIC, as in `srun -N 8 --ntasks-per-node 1`"));
        }
        self.check_rank(self.target)
    }

    pub fn check_rank(&self, rank: usize) -> Result<()> {
        if rank < self.ranks {
            return Ok(());
        }
        Err(Error::usage(format!("there is no rank {rank}"))
            .help(format!("ranks go from 0 to {}", self.ranks - 1)))
    }

    /// Whether the topology has this pair. `rails` may still leave it out.
    pub fn has_pair(&self, from: usize, to: usize) -> bool {
        from != to && (self.topology == Topology::Pairs || to == self.target)
    }

    /// A rank's partner in each round of a round robin. With an odd number of ranks, one is idle in
    /// each round.
    pub fn partners(&self, rank: usize) -> impl Iterator<Item = Option<usize>> + use<> {
        let ranks = self.ranks;
        // The circle method: the last of an even number stays put, and the others rotate.
        let circle = ranks.next_multiple_of(2) - 1;
        (0..circle).map(move |round| {
            let partner = match rank {
                _ if rank == circle => round,
                _ if rank == round => circle,
                _ => (2 * round + circle - rank) % circle,
            };
            (partner < ranks).then_some(partner)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everyone_meets_everyone_once_and_both_agree_on_the_round() {
        for ranks in 2..40 {
            let schedule = Schedule {
                ranks,
                topology: Topology::Pairs,
                target: 0,
                rails: false,
            };
            let rounds: Vec<Vec<_>> = (0..ranks)
                .map(|rank| schedule.partners(rank).collect())
                .collect();
            for (rank, partners) in rounds.iter().enumerate() {
                assert!(partners.len() <= ranks);
                for (round, partner) in partners.iter().enumerate() {
                    assert!(partner.is_none_or(|partner| rounds[partner][round] == Some(rank)));
                }
                let mut met: Vec<usize> =
                    partners.iter().flatten().copied().chain([rank]).collect();
                met.sort_unstable();
                assert_eq!(met, Vec::from_iter(0..ranks));
            }
        }
    }
}
