//! The summary's JSON. Keys are only ever added, and what was not measured is null.

use serde::{Deserialize, Serialize};

use super::{
    Bins, Distribution, Excerpt, Interval, Pace, Selection, SlowMessage, Stall, Standout,
    TimeSlices, Verdict,
};
use crate::choice::choice;
use crate::error::{Error, Result};
use crate::explain::{Cause, Incident, UsualTimes};
use crate::plan::{Direction, Plan, Side};
use crate::trace::{RunInfo, RunStatus, Warning, WarningCode};

pub const SCHEMA: u32 = 1;

choice! {
    /// How many of the run's messages have rows.
    Coverage {
        Whole = "whole",
        /// One in `plan.sample`.
        Sampled = "sampled",
        /// A saved trace that has lost rows since.
        Partial = "partial",
        /// A saved trace without its JSON.
        Unknown = "unknown",
    }
}

impl Coverage {
    pub fn of_run(plan: &Plan) -> Self {
        if plan.sample > 1 {
            Self::Sampled
        } else {
            Self::Whole
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub schema: u32,
    /// Missing only for a trace that was read without its JSON.
    #[serde(flatten)]
    pub info: Option<RunInfo>,
    pub coverage: Coverage,
    /// The part of the run that `streams` describes, unless that is all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selection: Option<Selection>,
    /// With a selection: the whole run's usual times, against which its messages count as slow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub whole_run_times: Option<UsualTimes>,
    /// In a window of a watch: the usual times before it, against which its messages count as slow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_times: Option<UsualTimes>,
    /// Problems that were found in a saved trace.
    #[serde(default)]
    pub notices: Vec<Warning>,
    #[serde(default)]
    pub thresholds: Vec<Verdict>,
    /// The worst first. Missing if no message has a time, or if release 0.1.0 saved the summary.
    pub incidents: Option<Vec<Incident>>,
    /// At least this many smaller incidents are not listed.
    #[serde(default)]
    pub incidents_omitted: u64,
    /// For a watch's counts, and not saved.
    #[serde(skip)]
    pub omitted_causes: Vec<Cause>,
    pub streams: Vec<Stream>,
    /// For close views and timelines, and not saved.
    #[serde(skip)]
    pub excerpt: Excerpt,
}

/// The figures that a stream and each of its connections have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub rows: u64,
    pub messages: Option<u64>,
    pub bytes: Option<u64>,
    pub lost: Option<u64>,
    pub errors: Option<u64>,
    pub duplicates: Option<u64>,
    pub unexpected: Option<u64>,
    /// From the first post to the last completion, and at least a timed run's duration.
    pub window_ns: Option<i64>,
    pub messages_per_second: Option<f64>,
    pub bits_per_second: Option<f64>,
    pub clock_bound_ns: Option<i64>,
    pub latency_ns: Option<Distribution>,
    pub rtt_ns: Option<Distribution>,
    pub post_to_completion_ns: Option<Distribution>,
    pub poll_delay_ns: Option<Distribution>,
    pub post_delay_ns: Option<Distribution>,
    pub scheduled_latency_ns: Option<Distribution>,
    pub expected_latency_ns: Option<Distribution>,
    pub unexpected_latency_ns: Option<Distribution>,
}

impl Figures {
    /// Round trips where there are any, and otherwise latency.
    pub fn headline(&self) -> Option<&Distribution> {
        self.rtt_ns.as_ref().or(self.latency_ns.as_ref())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectionFigures {
    pub connection: u32,
    #[serde(flatten)]
    pub figures: Figures,
}

/// One side and direction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub side: Side,
    pub direction: Direction,
    #[serde(flatten)]
    pub figures: Figures,
    pub reordered: Option<u64>,
    /// On paced `tx` streams of a timed run: messages that fell due and were never posted.
    pub unsent: Option<u64>,
    pub rate: Option<Pace>,
    pub stall: Option<Stall>,
    pub worst_interval: Option<Interval>,
    pub standout: Option<Standout>,
    pub slowest: Vec<SlowMessage>,
    /// The histogram of the headline time.
    pub histogram: Option<Bins>,
    pub connections: Vec<ConnectionFigures>,
    /// For charts, and not saved.
    #[serde(skip)]
    pub time_slices: TimeSlices,
    /// For charts, and not saved: N, and the headline time that one message in N reaches.
    #[serde(skip)]
    pub tail: Vec<(f64, i64)>,
}

impl Stream {
    /// `client tx`.
    pub fn name(&self) -> String {
        format!("{} {}", self.side, self.direction)
    }

    /// Whether its headline time compares two clocks.
    pub fn is_one_way(&self) -> bool {
        self.direction == Direction::Rx && self.figures.rtt_ns.is_none()
    }

    /// Whether its one-way latency is known to be larger than the clocks' error.
    pub fn is_clear_of_clock_error(&self) -> bool {
        self.figures
            .latency_ns
            .zip(self.figures.clock_bound_ns)
            .is_some_and(|(latency, bound)| bound <= latency.p50)
    }
}

impl Summary {
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct SchemaHeader {
            schema: u32,
            status: Option<serde::de::IgnoredAny>,
            plan: Option<serde::de::IgnoredAny>,
        }
        let damaged = |cause: serde_json::Error| {
            Error::failed(format!("not a cqtrace summary, or a damaged one: {cause}"))
                .help("use a file that --json or --csv wrote")
        };
        let text = text.trim_start_matches('\u{feff}');
        let envelope: SchemaHeader = serde_json::from_str(text).map_err(damaged)?;
        if envelope.schema != SCHEMA {
            return Err(Error::failed(format!(
                "it has schema {}, and this cqtrace reads {SCHEMA}",
                envelope.schema
            ))
            .help("use the version of cqtrace that wrote it"));
        }
        // With `flatten`, serde would treat a damaged `RunInfo` as absent, so it is checked
        // separately.
        if envelope.status.is_some() || envelope.plan.is_some() {
            serde_json::from_str::<RunInfo>(text).map_err(damaged)?;
        }
        let mut summary: Self = serde_json::from_str(text).map_err(damaged)?;
        summary.correct_timed_windows();
        Ok(summary)
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.info.as_ref().map(|info| &info.plan)
    }

    pub fn status(&self) -> Option<RunStatus> {
        self.info.as_ref().map(|info| info.status)
    }

    /// Marks a complete run as failed or interrupted. A run that had already failed keeps its
    /// cause.
    pub fn fail_if_complete(&mut self, error: &Error) {
        if let Some(info) = &mut self.info
            && info.status == RunStatus::Complete
        {
            info.mark_failed(error);
        }
    }

    pub fn stream(&self, side: Side, direction: Direction) -> Option<&Stream> {
        self.streams
            .iter()
            .find(|stream| (stream.side, stream.direction) == (side, direction))
    }

    pub fn has_round_trips(&self) -> bool {
        self.streams
            .iter()
            .any(|stream| stream.figures.rtt_ns.is_some())
    }

    /// The run's warnings, then the notices about its saved trace.
    pub fn warnings(&self) -> impl Iterator<Item = &Warning> {
        self.info
            .iter()
            .flat_map(|info| &info.warnings)
            .chain(&self.notices)
    }

    /// Whether messages that were due on this stream were never sent.
    pub(super) fn lacks_due_messages(&self, stream: &Stream) -> bool {
        let unsent = self.info.as_ref().and_then(|info| {
            let sender = info.plan.initiator(stream.side, stream.direction);
            // A selection's streams do not say how many were unsent, and the run's totals do.
            let sends = self.stream(sender, Direction::Tx)?;
            sends.unsent.or_else(|| info.sent_by(sender)?.unsent)
        });
        match unsent {
            Some(unsent) => unsent > 0,
            // Release 0.1.0 gave the number only in its warning.
            None => self
                .warnings()
                .any(|warning| warning.is(WarningCode::ScheduleCutShort)),
        }
    }

    /// The streams in the order that a message passes through them: the client's sends and their
    /// arrival, then the server's.
    pub fn streams_by_flow(&self) -> impl Iterator<Item = &Stream> {
        let flows = Side::ALL
            .iter()
            .flat_map(|&sender| [(sender, Direction::Tx), (sender.other(), Direction::Rx)]);
        flows.filter_map(|(side, direction)| self.stream(side, direction))
    }
}
