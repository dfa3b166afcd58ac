//! Finds the hosts and links that are worse than the rest.

/// A standout must also be this many median deviations from typical, so that noise is not reported.
const DEVIATIONS: f64 = 5.0;

/// A cost for each ordered pair, where higher is worse: a time, or the inverse of a rate.
pub struct Costs {
    pub ranks: usize,
    /// Indexed by `from * ranks + to`.
    pub cells: Vec<Option<f64>>,
}

#[derive(Debug, PartialEq)]
pub enum MeshStandout {
    /// A rank, with its median as a client and as a server, each given only if it stands out.
    Rank(usize, [Option<f64>; 2]),
    Link {
        from: usize,
        to: usize,
        cost: f64,
    },
}

/// Takes the lower of two middle values, so that the median is still good if half the values are
/// bad.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// The cost above which one of `values` stands out.
fn limit(values: &[f64], factor: f64) -> f64 {
    let Some(typical) = median(values.iter().copied()) else {
        return f64::INFINITY;
    };
    let deviation = median(values.iter().map(|value| (value - typical).abs())).unwrap_or(0.0);
    (typical * factor).max(typical + DEVIATIONS * deviation)
}

impl Costs {
    /// Each rank's median as a client, and as a server.
    fn medians(&self) -> [Vec<Option<f64>>; 2] {
        [(self.ranks, 1), (1, self.ranks)].map(|(own, other)| {
            let of = |rank: usize| {
                median(
                    (0..self.ranks).filter_map(|partner| self.cells[rank * own + partner * other]),
                )
            };
            (0..self.ranks).map(of).collect()
        })
    }

    /// The median of the ranks' medians. The median of all cells would not do: in a small mesh, one
    /// bad rank can be in most of them.
    pub fn typical(&self) -> Option<f64> {
        median(self.medians()[0].iter().flatten().copied()).filter(|&typical| typical > 0.0)
    }

    /// The ranks that are worse than typical by more than `factor`, and then the bad links that
    /// those ranks do not explain, worst first.
    pub fn standouts(&self, factor: f64) -> Vec<MeshStandout> {
        let bad = self.medians().map(|medians| {
            let limit = limit(
                &medians.iter().flatten().copied().collect::<Vec<_>>(),
                factor,
            );
            medians
                .into_iter()
                .map(|median| median.filter(|&median| median > limit))
                .collect::<Vec<_>>()
        });
        let ranks = (0..self.ranks).map(|rank| (rank, [bad[0][rank], bad[1][rank]]));
        let mut found: Vec<MeshStandout> = ranks
            .filter(|(_, costs)| *costs != [None; 2])
            .map(|(rank, costs)| MeshStandout::Rank(rank, costs))
            .collect();

        let links = self
            .cells
            .iter()
            .enumerate()
            .filter_map(|(at, &cost)| Some((at / self.ranks, at % self.ranks, cost?)));
        let mut links: Vec<_> = links
            .filter(|&(from, to, _)| bad[0][from].is_none() && bad[1][to].is_none())
            .collect();
        let limit = limit(&links.iter().map(|link| link.2).collect::<Vec<_>>(), factor);
        links.retain(|link| link.2 > limit);
        links.sort_by(|one, other| other.2.total_cmp(&one.2));
        found.extend(
            links
                .into_iter()
                .map(|(from, to, cost)| MeshStandout::Link { from, to, cost }),
        );
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn standouts(ranks: usize, cost: impl Fn(usize, usize) -> f64) -> Vec<MeshStandout> {
        let cells = (0..ranks * ranks)
            .map(|at| (at / ranks != at % ranks).then(|| cost(at / ranks, at % ranks)));
        Costs {
            ranks,
            cells: cells.collect(),
        }
        .standouts(1.5)
    }

    #[test]
    fn a_slow_rank_is_named_and_its_links_are_not_even_among_three() {
        for ranks in [3, 4, 8, 33] {
            let found = standouts(
                ranks,
                |from, to| if from == 2 || to == 2 { 30.0 } else { 10.0 },
            );
            assert_eq!(
                found,
                [MeshStandout::Rank(2, [Some(30.0); 2])],
                "{ranks} ranks"
            );
        }
    }

    #[test]
    fn one_slow_direction_and_one_slow_link_are_told_apart() {
        let found = standouts(8, |from, to| match (from, to) {
            (_, 6) => 20.0,
            (1, 4) => 40.0,
            _ => 10.0,
        });
        assert_eq!(
            found,
            [
                MeshStandout::Rank(6, [None, Some(20.0)]),
                MeshStandout::Link {
                    from: 1,
                    to: 4,
                    cost: 40.0
                }
            ]
        );
    }

    #[test]
    fn noise_names_nobody() {
        assert_eq!(
            standouts(8, |from, to| 10.0 + 3.0 * ((3 * from + 5 * to) % 8) as f64),
            []
        );
    }
}
