//! What is said about many runs at once, the same on the terminal and on the page.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::console::{BOLD, print_aside};
use super::file::OutputTarget;
use super::html::Page;
pub use super::summary_tables::{is_under_load, title as workload_title};
pub use super::terminal::notes_text;
use super::{ExportPaths, plain, print, print_warning};
use crate::error::Result;
use crate::plan::Side;
use crate::stats::Summary;
use crate::trace::Warning;

const MAX_LISTED: usize = 12;

/// The first few, and how many more there are.
pub fn abridged(items: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut items = items.into_iter();
    let mut listed: Vec<String> = items.by_ref().take(MAX_LISTED).collect();
    listed.extend(
        Some(items.count())
            .filter(|&more| more > 0)
            .map(|more| format!("and {more} more")),
    );
    listed
}

/// Notes with one label, which only the first shows.
pub fn listed(
    label: &'static str,
    items: impl IntoIterator<Item = String>,
) -> Vec<(&'static str, String)> {
    std::iter::once(label)
        .chain(std::iter::repeat(""))
        .zip(abridged(items))
        .collect()
}

/// A bold title and labelled notes, for `output::print`.
pub fn heading_text(title: &str, notes: &[(&'static str, String)]) -> String {
    format!("{BOLD}{}{BOLD:#}\n{}", plain(title), notes_text(notes))
}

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
            .filter_map(|&side| summary.facts.as_ref()?.end(side));
        self.counters.extend(ends.flat_map(|end| {
            end.counters
                .keys()
                .map(|name| format!("{name} on {}", end.host))
        }));
    }

    pub fn forget(&mut self, code: &str) {
        self.warnings.remove(code);
    }

    pub fn counters(&self) -> Option<(&'static str, String)> {
        let names = abridged(self.counters.iter().cloned());
        (!names.is_empty()).then(|| {
            (
                "Counters",
                format!("moved in some run: {}", names.join(", ")),
            )
        })
    }

    fn warnings(&self) -> impl Iterator<Item = Warning> {
        self.warnings.values().map(|(first, runs)| Warning {
            message: format!(
                "{} (the first of {runs} such runs in {})",
                first.message, self.runs
            ),
            ..first.clone()
        })
    }

    pub fn print(&self) {
        self.warnings().for_each(|warning| print_warning(&warning));
    }

    pub fn show_on(&self, page: &mut Page) {
        self.warnings().for_each(|warning| {
            page.alert(&format!("Warning: {}; {}", warning.message, warning.remedy))
        });
    }
}

/// Prints on standard output, unless an export has gone there.
pub fn show(exports: &ExportPaths, sections: &[String]) -> Result<()> {
    let text = sections
        .iter()
        .filter(|section| !section.is_empty())
        .cloned()
        .collect::<Vec<_>>()
        .join("\n");
    let is_stdout =
        |path: &PathBuf| OutputTarget::of(path).is_ok_and(|place| place == OutputTarget::Stdout);
    if [&exports.csv, &exports.html]
        .into_iter()
        .flatten()
        .any(is_stdout)
    {
        print_aside(&text);
        return Ok(());
    }
    print(&text)
}
