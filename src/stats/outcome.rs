//! One of many runs, as a sweep or a mesh keeps it, and the verdict on them all.

use std::collections::BTreeMap;

use serde_json::Value;

use super::threshold::miss_error;
use super::{Summary, Threshold, Verdict};
use crate::choice::choice;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::Plan;
use crate::trace::RunStatus;

choice! {
    Ending {
        Complete = "complete",
        Failed = "failed",
        Interrupted = "interrupted",
        /// The flags, a device or the server's limits rule it out.
        Unsupported = "unsupported",
        /// Not run yet.
        Pending = "pending",
    }
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub ending: Ending,
    pub reason: Option<String>,
    pub summary: Option<Box<Summary>>,
}

impl Outcome {
    pub const PENDING: Self = Self {
        ending: Ending::Pending,
        reason: None,
        summary: None,
    };

    /// Keeps the streams' figures, and drops what grows with the connections.
    pub fn of(mut summary: Summary) -> Self {
        for stream in &mut summary.streams {
            (stream.connections, stream.slowest, stream.tail) = Default::default();
            (stream.histogram, stream.timeline) = Default::default();
        }
        let ending = match summary.status() {
            Some(RunStatus::Complete) | None => Ending::Complete,
            Some(RunStatus::Failed) => Ending::Failed,
            Some(RunStatus::Interrupted) => Ending::Interrupted,
        };
        let reason = summary.facts.as_ref().and_then(|facts| facts.error.clone());
        Self {
            ending,
            reason,
            summary: Some(Box::new(summary)),
        }
    }

    /// The figures of part of a run would pass for the whole, so only a complete one gives any.
    pub fn complete(&self) -> Option<&Summary> {
        self.summary
            .as_deref()
            .filter(|_| self.ending == Ending::Complete)
    }

    /// `failed: the reason`.
    pub fn explanation(&self) -> String {
        self.reason.as_ref().map_or_else(
            || self.ending.to_string(),
            |reason| format!("{}: {reason}", self.ending),
        )
    }

    /// A verdict for each threshold and stream. A run that is not complete has none.
    pub fn judge(&self, thresholds: &[Threshold]) -> Result<Vec<Verdict>> {
        let Some(summary) = self.complete().filter(|_| !thresholds.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut judged = summary.clone();
        match judged.require(thresholds) {
            Err(error) if error.kind() != ErrorKind::Threshold => Err(error),
            _ => Ok(judged.thresholds),
        }
    }
}

/// A plan's keys, with their values as a table or a CSV has them. What is not set is empty.
pub fn plan_settings(plan: &Plan) -> Vec<(String, String)> {
    fn text(value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
            Value::Number(number) if number.is_f64() => {
                number.as_f64().unwrap_or_default().to_string()
            }
            other => other.to_string(),
        }
    }
    let Ok(Value::Object(keys)) = serde_json::to_value(plan) else {
        unreachable!("a plan is a JSON object")
    };
    keys.into_iter()
        .map(|(key, value)| (key, text(&value)))
        .collect()
}

/// Counts how many runs ended each way and missed a threshold, which decides the exit status.
#[derive(Default)]
pub struct Score {
    endings: BTreeMap<Ending, u64>,
    first_unjudged: Option<Error>,
    first_miss: Option<String>,
    missing: u64,
    /// Whether a clock bound had a part in any miss.
    misses_by_clocks: bool,
}

impl Score {
    /// Says `met`, `missed` or `unjudged`; nothing if there are no thresholds.
    pub fn add(&mut self, name: &str, outcome: &Outcome, thresholds: &[Threshold]) -> &'static str {
        *self.endings.entry(outcome.ending).or_default() += 1;
        match outcome.judge(thresholds) {
            _ if thresholds.is_empty() => "",
            Ok(verdicts) if verdicts.is_empty() => "unjudged",
            Ok(verdicts) => match verdicts.iter().find(|verdict| !verdict.met) {
                Some(miss) => {
                    self.miss(
                        format!(
                            "'{}' was missed at {name}: {}",
                            miss.require,
                            miss.finding()
                        ),
                        miss.has_clock_bound(),
                    );
                    "missed"
                }
                None => "met",
            },
            Err(error) => {
                self.cannot_judge(error.within(name));
                "unjudged"
            }
        }
    }

    pub(super) fn miss(&mut self, finding: String, has_clock_bound: bool) {
        self.misses_by_clocks |= has_clock_bound;
        self.missing += 1;
        self.first_miss.get_or_insert(finding);
    }

    pub(super) fn cannot_judge(&mut self, error: Error) {
        self.first_unjudged.get_or_insert(error);
    }

    /// `2 of 24 runs are not complete: 1 failed, 1 pending`.
    pub fn shortfall(&self) -> Option<String> {
        let others = || {
            self.endings
                .iter()
                .filter(|&(&ending, _)| ending != Ending::Complete)
        };
        let kinds: Vec<String> = others()
            .map(|(ending, count)| format!("{count} {ending}"))
            .collect();
        let (some, all): (u64, u64) = (
            others().map(|(_, count)| count).sum(),
            self.endings.values().sum(),
        );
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
        let missed = self.first_miss.as_ref().map(|first| match self.missing {
            1 => first.clone(),
            all => format!("{first} (the first of {all} misses)"),
        });
        let incomplete = self
            .shortfall()
            .map(|text| Error::failed(text).help("the reasons are listed above"));
        match (incomplete.or_else(|| self.first_unjudged.clone()), missed) {
            (Some(failure), Some(missed)) => Err(failure.noting(format_args!("also: {missed}"))),
            (Some(failure), None) => Err(failure),
            (None, Some(missed)) => Err(miss_error(missed, self.misses_by_clocks)),
            (None, None) => Ok(()),
        }
    }
}
