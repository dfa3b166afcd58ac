//! The warnings of a sweep or a mesh, merged so that each kind is shown once.

use std::collections::{BTreeMap, BTreeSet};

use super::document::{Note, abridged};
use crate::plan::Side;
use crate::stats::Summary;
use crate::trace::{Warning, WarningCode};

/// The warnings of many runs, each kind once, and the counters that moved in any.
#[derive(Default)]
pub struct WarningSummary {
    runs: u64,
    warnings: BTreeMap<String, (Warning, u64)>,
    counters: BTreeSet<String>,
}

impl WarningSummary {
    pub fn add(&mut self, summary: &Summary) {
        self.runs += 1;
        let kinds: BTreeMap<&str, &Warning> = summary
            .warnings()
            .map(|warning| (&*warning.code, warning))
            .collect();
        for warning in kinds.into_values() {
            self.warnings
                .entry(warning.code.clone())
                .or_insert_with(|| (warning.clone(), 0))
                .1 += 1;
        }
        let ends = Side::ALL
            .iter()
            .filter_map(|&side| summary.info.as_ref()?.end(side));
        self.counters.extend(ends.flat_map(|end| {
            end.counters
                .keys()
                .map(|name| format!("{name} on {}", end.host))
        }));
    }

    pub fn forget(&mut self, code: WarningCode) {
        self.warnings.remove(code.name());
    }

    pub fn counters(&self) -> Option<Note> {
        let names = abridged(self.counters.iter().cloned());
        (!names.is_empty()).then(|| {
            (
                "Counters",
                format!("moved in some run: {}", names.join(", ")),
            )
        })
    }

    pub fn warnings(&self) -> Vec<Warning> {
        self.warnings
            .values()
            .map(|(first, runs)| Warning {
                message: format!(
                    "{} (the first of {runs} such runs in {})",
                    first.message, self.runs
                ),
                ..first.clone()
            })
            .collect()
    }
}
