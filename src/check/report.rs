//! The verdicts. These types are the JSON of `cqtrace check`, so keys are only ever added.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_json::json;

use crate::choice::choice;
use crate::clock::unix_now_ns;
use crate::error::Error;
use crate::trace::HostInfo;

choice! {
    CheckName {
        Setup = "setup",
        Sizes = "sizes",
        Latency = "latency",
        Bandwidth = "bandwidth",
        LatencyUnderLoad = "latency-under-load",
        Paths = "paths",
    }
}

choice! {
    /// From the best to the worst.
    CheckVerdict {
        Pass = "pass",
        Skipped = "skipped",
        Warn = "warn",
        Fail = "fail",
    }
}

#[derive(Clone, Debug)]
pub struct CheckOutcome {
    pub verdict: CheckVerdict,
    /// What was measured, in a line.
    pub figure: String,
    /// Sentences: the likely cause, and what to do.
    pub advice: Vec<String>,
    /// For programs. Each name ends in its unit.
    pub numbers: BTreeMap<&'static str, f64>,
}

/// Makes a sentence of a message or a remedy, which begin in lower case and have no full stop.
pub fn sentence(text: &str) -> String {
    let mut letters = text.trim_end_matches('.').chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters).chain(['.']).collect()
}

impl CheckOutcome {
    pub fn new(verdict: CheckVerdict, figure: impl Into<String>) -> Self {
        Self {
            verdict,
            figure: figure.into(),
            advice: Vec::new(),
            numbers: BTreeMap::new(),
        }
    }

    pub fn skipped(reason: impl Into<String>) -> Self {
        Self::new(CheckVerdict::Skipped, reason)
    }

    #[must_use]
    pub fn advising(mut self, text: &str) -> Self {
        self.advice.push(sentence(text));
        self
    }

    #[must_use]
    pub fn because_of(self, error: &Error) -> Self {
        let texts = [error.message()].into_iter().chain(error.remedy());
        texts.fold(self, Self::advising)
    }

    /// Both findings, with the worse verdict.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.verdict = self.verdict.max(other.verdict);
        self.figure = format!("{}; {}", self.figure, other.figure);
        self.advice.extend(other.advice);
        self
    }

    /// Warns of a run that failed, and then worked when it was repeated.
    #[must_use]
    pub fn after_failure(self, error: Option<&Error>) -> Self {
        let warning = |error| Self::new(CheckVerdict::Warn, "a run failed once").because_of(error);
        error.map(warning).into_iter().fold(self, Self::and)
    }

    #[must_use]
    pub fn with_number(mut self, name: &'static str, value: f64) -> Self {
        self.numbers.insert(name, value);
        self
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct PathOutcome {
    pub udp_port: u16,
    pub verdict: CheckVerdict,
    /// The median. Missing if no message came back.
    pub rtt_ns: Option<i64>,
}

#[derive(Serialize)]
pub struct CheckReport {
    schema: u32,
    /// As the user named it.
    pub host: String,
    pub started_unix_ns: i64,
    /// Why the checks could not all be made.
    #[serde(rename = "error", serialize_with = "message_of")]
    pub failure: Option<Error>,
    #[serde(serialize_with = "as_list")]
    pub checks: BTreeMap<CheckName, CheckOutcome>,
    pub paths: Vec<PathOutcome>,
    pub client: Option<HostInfo>,
    #[serde(rename = "server")]
    pub peer: Option<HostInfo>,
}

fn message_of<S: Serializer>(error: &Option<Error>, serializer: S) -> Result<S::Ok, S::Error> {
    error.as_ref().map(Error::message).serialize(serializer)
}

fn as_list<S: Serializer>(
    checks: &BTreeMap<CheckName, CheckOutcome>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(checks.iter().map(|(name, outcome)| {
        let detail = match &outcome.advice[..] {
            [] => outcome.figure.clone(),
            advice => format!("{}. {}", outcome.figure, advice.join(" ")),
        };
        json!({"name": name, "verdict": outcome.verdict, "detail": detail, "figures": outcome.numbers})
    }))
}

impl CheckReport {
    pub fn new(host: &str) -> Self {
        let not_run = |&name| (name, CheckOutcome::skipped("not run"));
        Self {
            schema: 1,
            host: host.to_owned(),
            started_unix_ns: unix_now_ns(),
            failure: None,
            checks: CheckName::ALL.iter().map(not_run).collect(),
            paths: Vec::new(),
            client: None,
            peer: None,
        }
    }

    pub fn set(&mut self, name: CheckName, outcome: CheckOutcome) {
        self.checks.insert(name, outcome);
    }
}
