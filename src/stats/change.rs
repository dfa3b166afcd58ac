//! How one statistic changed between two sets of runs, and whether that is more than noise.

use super::unsent::UnsentEffect;
use super::{Comparison, Spread, Statistic, Summary};
use crate::choice::choice;

choice! {
    Significance {
        Same = "same",
        BeyondSpread = "beyond spread",
        WithinSpread = "within spread",
        WithinClockBound = "within clock bound",
        /// A side has only one run, so there is no spread to compare with.
        NoRepeats = "no repeats",
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub statistic: Statistic,
    pub old: Spread,
    pub new: Spread,
    /// The widest clock bound among the old runs, and among the new.
    pub clock_bounds_ns: [Option<i64>; 2],
    /// How far below and above each median the true value can lie, given those bounds.
    uncertainties: [[f64; 2]; 2],
    /// Whether messages that some run never sent could have changed it.
    pub(super) lacks_due_messages: bool,
    /// Whether it is one of the few statistics to show when there are many points.
    pub is_key_figure: bool,
}

fn percent_change(old: f64, new: f64) -> f64 {
    if new == old {
        0.0
    } else {
        100.0 * (new - old) / old.abs()
    }
}

impl Change {
    pub(super) fn between(
        statistic: Statistic,
        old: &[&Summary],
        new: &[&Summary],
    ) -> Option<Self> {
        let spread =
            |runs: &[&Summary]| Spread::of(runs.iter().map(|run| Some(statistic.read(run)?.0)));
        let clock_bounds_ns =
            [old, new].map(|runs| runs.iter().filter_map(|run| statistic.read(run)?.1).max());
        let uncertainties = [old, new].map(|runs| {
            let streams = runs.iter().filter_map(|run| statistic.stream(run));
            streams
                .map(|stream| statistic.uncertainty(stream))
                .fold([0.0; 2], |a, b| [b[0].max(a[0]), b[1].max(a[1])])
        });
        let lacks_due_messages = old.iter().chain(new).any(|run| {
            statistic.stream(run).is_some_and(|stream| {
                UnsentEffect::on(&statistic, stream, run) != UnsentEffect::None
            })
        });
        Some(Self {
            statistic,
            old: spread(old)?,
            new: spread(new)?,
            clock_bounds_ns,
            uncertainties,
            lacks_due_messages,
            is_key_figure: false,
        })
    }

    /// The change in the median. It is infinite if the old median is zero.
    pub fn percent(&self) -> f64 {
        percent_change(self.old.median, self.new.median)
    }

    /// The range in which the true old median lies, and the same for the new.
    fn possible(&self) -> [[f64; 2]; 2] {
        let range = |median: f64, [below, above]: [f64; 2]| [median - below, median + above];
        [
            range(self.old.median, self.uncertainties[0]),
            range(self.new.median, self.uncertainties[1]),
        ]
    }

    /// How much of the difference the two sides' clock errors could explain.
    pub fn clock_bound_ns(&self) -> Option<f64> {
        self.clock_bounds_ns
            .iter()
            .flatten()
            .map(|&bound| bound as f64)
            .reduce(|old, new| old + new)
    }

    pub fn significance(&self) -> Significance {
        match self.possible() {
            _ if self.new.median == self.old.median => Significance::Same,
            [old, new] if old[0] <= new[1] && new[0] <= old[1] => Significance::WithinClockBound,
            _ if self.old.repeats < 2 || self.new.repeats < 2 => Significance::NoRepeats,
            _ if self.old.is_apart_from(&self.new) => Significance::BeyondSpread,
            _ => Significance::WithinSpread,
        }
    }

    /// Whether a limit on the change holds wherever in their clock bounds the true values lie.
    pub(super) fn meets(&self, comparison: Comparison, percent: f64) -> bool {
        let [old, new] = self.possible();
        // No true time is negative, and from zero any change is infinite.
        let holds = |old: f64, new: f64| {
            comparison.holds(percent_change(old.max(0.0), new.max(0.0)), percent)
        };
        holds(old[1], new[0]) && holds(old[0], new[1])
    }
}
