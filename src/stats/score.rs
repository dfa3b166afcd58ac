//! The verdict on many runs together.

use std::collections::BTreeMap;

use super::threshold::miss_error;
use super::{Ending, Outcome, Threshold};
use crate::choice::choice;
use crate::error::{Error, Result};

choice! {
    /// How one run fared against all the thresholds: the `require` column of `summary.csv`.
    Judgement {
        Met = "met",
        Missed = "missed",
        /// The run is not complete, or a statistic was not measured or is in doubt.
        Unjudged = "unjudged",
    }
}

impl Judgement {
    /// `None` if there are no thresholds.
    pub fn of(outcome: &Outcome, thresholds: &[Threshold]) -> Option<Self> {
        if thresholds.is_empty() {
            return None;
        }
        Some(match outcome.judge(thresholds) {
            Ok(verdicts) if verdicts.iter().any(|verdict| !verdict.met) => Self::Missed,
            Ok(verdicts) if !verdicts.is_empty() => Self::Met,
            Ok(_) | Err(_) => Self::Unjudged,
        })
    }
}

/// Counts the runs by how they ended, and their missed thresholds. These decide the exit status.
#[derive(Default)]
pub struct Score {
    endings: BTreeMap<Ending, u64>,
    first_unjudged: Option<Error>,
    first_miss: Option<String>,
    misses: u64,
    /// Whether a clock bound had a part in any miss.
    any_miss_has_clock_bound: bool,
}

impl Score {
    /// Counts a run. `name` stands for it in messages.
    pub fn add(&mut self, name: &str, outcome: &Outcome, thresholds: &[Threshold]) {
        *self.endings.entry(outcome.ending).or_default() += 1;
        match outcome.judge(thresholds) {
            Ok(verdicts) => {
                if let Some(miss) = verdicts.iter().find(|verdict| !verdict.met) {
                    let finding = format!(
                        "'{}' was missed at {name}: {}",
                        miss.require,
                        miss.finding()
                    );
                    self.miss(finding, miss.has_clock_bound());
                }
            }
            Err(error) => self.cannot_judge(error.within(name)),
        }
    }

    pub(super) fn miss(&mut self, finding: String, has_clock_bound: bool) {
        self.any_miss_has_clock_bound |= has_clock_bound;
        self.misses += 1;
        self.first_miss.get_or_insert(finding);
    }

    pub(super) fn cannot_judge(&mut self, error: Error) {
        self.first_unjudged.get_or_insert(error);
    }

    /// `2 of 24 runs are not complete: 1 failed, 1 pending`.
    fn shortfall(&self) -> Option<String> {
        let others = || {
            self.endings
                .iter()
                .filter(|&(&ending, _)| ending != Ending::Complete)
        };
        let kinds: Vec<String> = others()
            .map(|(ending, count)| format!("{count} {ending}"))
            .collect();
        let some: u64 = others().map(|(_, count)| count).sum();
        let all: u64 = self.endings.values().sum();
        let verb = if some == 1 { "is" } else { "are" };
        (some > 0).then(|| {
            format!(
                "{some} of {all} runs {verb} not complete: {}",
                kinds.join(", ")
            )
        })
    }

    /// A failure outranks a missed threshold, which it then mentions.
    pub fn verdict(&self) -> Result<()> {
        let missed = self.first_miss.as_ref().map(|first| match self.misses {
            1 => first.clone(),
            all => format!("{first} (the first of {all} misses)"),
        });
        let incomplete = self
            .shortfall()
            .map(|text| Error::failed(text).help("the reasons are listed above"));
        match (incomplete.or_else(|| self.first_unjudged.clone()), missed) {
            (Some(failure), Some(missed)) => Err(failure.noting(format_args!("also: {missed}"))),
            (Some(failure), None) => Err(failure),
            (None, Some(missed)) => Err(miss_error(missed, self.any_miss_has_clock_bound)),
            (None, None) => Ok(()),
        }
    }
}
