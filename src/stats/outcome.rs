//! One of many runs, as a sweep, a mesh or a comparison keeps it.

use serde_json::Value;

use super::{Summary, Threshold, TimeSlices, Verdict};
use crate::choice::choice;
use crate::error::{ErrorKind, Result};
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

    /// Keeps the streams' figures and the worst incident, and drops the rest to save memory.
    pub fn of(mut summary: Summary) -> Self {
        for stream in &mut summary.streams {
            stream.connections = Vec::new();
            stream.slowest = Vec::new();
            stream.tail = Vec::new();
            stream.histogram = None;
            stream.time_slices = TimeSlices::default();
        }
        if let Some(incidents) = &mut summary.incidents {
            let dropped = incidents.len().saturating_sub(1) as u64;
            summary.incidents_omitted = summary.incidents_omitted.saturating_add(dropped);
            incidents.truncate(1);
        }
        if let Some(info) = &mut summary.info {
            info.evidence = Vec::new();
        }
        let ending = match summary.status() {
            Some(RunStatus::Complete) | None => Ending::Complete,
            Some(RunStatus::Failed) => Ending::Failed,
            Some(RunStatus::Interrupted) => Ending::Interrupted,
        };
        let reason = summary.info.as_ref().and_then(|info| info.error.clone());
        Self {
            ending,
            reason,
            summary: Some(Box::new(summary)),
        }
    }

    /// The summary, if the run completed. A partial run's figures would be mistaken for a whole
    /// one's.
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
