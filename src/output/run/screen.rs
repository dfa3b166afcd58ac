//! Fits a run's answer and its warnings on one screen.

use std::io::IsTerminal;

use super::answer::{self, IncidentDetail};
use super::tables;
use crate::explain::Cause;
use crate::output::Document;
use crate::output::terminal::{warning_text, width_up_to};
use crate::stats::Summary;
use crate::trace::{Warning, WarningCode};

const MAX_COLUMNS: usize = 80;
/// One of 24 lines is left for the prompt.
const MAX_LINES: usize = 23;
const MAX_MERGED_MESSAGES: usize = 3;

/// The choices of how many incidents to show and how many sentences of the worst, from long to short.
const DETAILS: [(usize, usize); 5] = [(3, 3), (2, 3), (1, 3), (1, 2), (1, 1)];

/// The warnings that add to what the answer says.
pub(super) fn warnings_beside_the_answer(summary: &Summary) -> Vec<Warning> {
    // A stall's incident says when it was and why. This warning would blame it on preemption.
    let worst = summary.listed_incidents().first();
    let shows_a_stall = worst.is_some_and(|worst| worst.cause == Cause::HostStall);
    let is_needed = |warning: &&Warning| !(shows_a_stall && warning.is(WarningCode::Preempted));
    merged(summary.warnings().filter(is_needed))
}

/// Makes one warning of all that have the same code.
fn merged<'a>(warnings: impl Iterator<Item = &'a Warning>) -> Vec<Warning> {
    let mut kinds: Vec<Vec<&Warning>> = Vec::new();
    for warning in warnings {
        match kinds.iter_mut().find(|kind| kind[0].code == warning.code) {
            Some(kind) => kind.push(warning),
            None => kinds.push(vec![warning]),
        }
    }
    let join = |kind: &[&Warning], text_of: fn(&Warning) -> &str| {
        let mut texts: Vec<&str> = kind.iter().map(|warning| text_of(warning)).collect();
        texts.dedup();
        let more = texts.len().saturating_sub(MAX_MERGED_MESSAGES);
        texts.truncate(MAX_MERGED_MESSAGES);
        let more = (more > 0).then(|| format!("and {more} more"));
        texts.extend(more.as_deref());
        texts.join("; ")
    };
    let merge = |kind: &Vec<&Warning>| Warning {
        code: kind[0].code.clone(),
        message: join(kind, |warning| &warning.message),
        remedy: join(kind, |warning| &warning.remedy),
    };
    kinds.iter().map(merge).collect()
}

pub(super) struct Screen {
    pub answer: String,
    pub warnings: String,
}

impl Screen {
    pub fn of(summary: &Summary) -> Self {
        let width = width_up_to(MAX_COLUMNS);
        let mut warnings = warnings_beside_the_answer(summary);
        let text_of = |warnings: &[Warning], width| -> String {
            (warnings.iter().map(|warning| warning_text(warning, width))).collect()
        };
        let fits = |answer: &str, warnings: &[Warning]| {
            answer.lines().count() + text_of(warnings, Some(width)).lines().count() <= MAX_LINES
        };

        let mut answer = String::new();
        for (incidents, sentences) in DETAILS {
            let detail = IncidentDetail {
                incidents,
                sentences: (sentences, 1),
                rest: ": see --verbose",
            };
            answer = document(summary, detail).to_text_within(width);
            if fits(&answer, &warnings) {
                break;
            }
        }

        // A log has no height, and is searched a line at a time.
        if !std::io::stderr().is_terminal() {
            let warnings = text_of(&warnings, None);
            return Self { answer, warnings };
        }
        if !fits(&answer, &warnings) {
            warnings.iter_mut().for_each(|it| it.remedy.clear());
            if let Some(last) = warnings.last_mut() {
                last.remedy = "--verbose says what to do about each".to_owned();
            }
        }
        let warnings = text_of(&warnings, Some(width));
        Self { answer, warnings }
    }
}

fn document(summary: &Summary, detail: IncidentDetail) -> Document {
    let mut blocks = answer::figures(summary);
    blocks.push(answer::incidents(summary, detail));
    Document {
        title: tables::title(summary),
        alert: tables::alert(summary),
        setting: answer::setting(summary),
        blocks,
        ..Document::default()
    }
}
