//! `--require`: limits on a summary's statistics.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::unsent::UnsentEffect;
use super::{Coverage, Measure, Quantity, Statistic, StatisticName, Stream, Summary, Total};
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Direction, Side};
use crate::trace::{ClockMethod, WarningCode};
use crate::units::{Unit, format_nanos};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Less,
    AtMost,
    Equal,
    AtLeast,
    Greater,
}

impl Comparison {
    /// Splits `p99<20us` around its sign.
    pub fn split(text: &str) -> Option<(&str, Self, &str)> {
        let (name, rest) = text.split_at(text.find(['<', '>', '='])?);
        let signs = [
            ("<=", Self::AtMost),
            (">=", Self::AtLeast),
            ("==", Self::Equal),
            ("<", Self::Less),
            (">", Self::Greater),
            ("=", Self::Equal),
        ];
        signs.iter().find_map(|&(sign, comparison)| {
            Some((name.trim(), comparison, rest.strip_prefix(sign)?.trim()))
        })
    }

    pub fn holds(self, value: f64, limit: f64) -> bool {
        match self {
            Self::Less => value < limit,
            Self::AtMost => value <= limit,
            Self::Equal => value == limit,
            Self::AtLeast => value >= limit,
            Self::Greater => value > limit,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Threshold {
    /// As it was typed.
    pub text: String,
    pub statistic: Statistic,
    pub comparison: Comparison,
    pub limit: f64,
}

/// A threshold, judged on one stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub require: String,
    /// Fully qualified, with its side and direction.
    pub statistic: StatisticName,
    pub value: f64,
    pub clock_bound_ns: Option<i64>,
    pub met: bool,
}

impl FromStr for Threshold {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |what: &str, help: String| {
            Error::usage(format!("--require '{text}' {what}")).help(help)
        };
        let (name, comparison, limit) = Comparison::split(text).ok_or_else(|| {
            wrong(
                "compares nothing",
                "write it like 'p99<20us', in quotes so that the shell leaves < and > alone".into(),
            )
        })?;
        let statistic: Statistic = name
            .parse()
            .map_err(|help| wrong("names no known statistic", help))?;
        let limit = statistic
            .unit()
            .parse(limit)
            .map_err(|help| wrong("has no valid limit", help))?;
        Ok(Self {
            text: text.trim().to_owned(),
            statistic,
            comparison,
            limit,
        })
    }
}

/// Whether the statistic applies to this stream, so that a missing value means it was not measured.
fn should_have(summary: &Summary, statistic: &Statistic, stream: &Stream) -> bool {
    let every_stream_can = match statistic.quantity {
        Quantity::Time(Some(measure), _) => {
            matches!(
                measure,
                Measure::Latency | Measure::PostToCompletion | Measure::PollDelay
            )
        }
        Quantity::Total(Total::Unsent) => {
            stream.direction == Direction::Tx
                && summary
                    .plan()
                    .is_some_and(|plan| plan.is_paced(stream.side))
        }
        _ => true,
    };
    every_stream_can && (stream.figures.rows > 0 || stream.figures.messages.is_some())
}

/// The error for missed thresholds, with advice if a clock bound had a part in one.
pub(super) fn miss_error(findings: String, has_clock_bound: bool) -> Error {
    const ON_ONE_CLOCK: &str = "a figure from two hosts' clocks must meet its limit everywhere within \
        its clock bound; those from one have no bound, as in 'tx.p99' and \
        'tx.bits_per_second' or with --pattern pingpong";
    let miss = Error::new(ErrorKind::Threshold, findings);
    if has_clock_bound {
        miss.help(ON_ONE_CLOCK)
    } else {
        miss
    }
}

/// The reason, if any, why a measured value is too doubtful to judge.
fn doubt(summary: &Summary, statistic: &Statistic, stream: &Stream, value: f64) -> Option<Error> {
    let warned = |code| {
        let warning = summary.warnings().find(|warning| warning.is(code))?;
        Some(Error::failed(&warning.message).help(&warning.remedy))
    };
    let is_probed = summary
        .info
        .as_ref()
        .is_some_and(|info| info.clock.method == Some(ClockMethod::Probes));
    let is_unbounded = stream.figures.clock_bound_ns.is_none() && (is_probed || value < 0.0);
    let unbounded = || {
        Error::failed("the clocks' error is not known")
            .help("keep the trace's clock_bound_ns, and use --clocks-synced only with PTP")
    };
    let clocks = warned(WarningCode::ClocksNotSynced)
        .or(warned(WarningCode::ClockJumped))
        .or(is_unbounded.then(unbounded));
    let is_scheduled = matches!(
        statistic.quantity,
        Quantity::Time(Some(Measure::ScheduledLatency | Measure::PostDelay), _)
    );
    // The server's times are converted by the clock fit, which spreads a clock jump over the time
    // between two probes.
    let is_stretched =
        stream.side == Side::Server && !matches!(statistic.unit(), Unit::Count | Unit::Bytes);
    clocks
        .filter(|_| statistic.spans_two_clocks(stream))
        .or(warned(WarningCode::ClockJumped).filter(|_| is_stretched))
        .or(warned(WarningCode::ScheduleCutShort).filter(|_| is_scheduled))
}

impl Threshold {
    pub(super) fn cannot_judge(&self, statistic: &Statistic, reason: Error) -> Error {
        reason.within(format_args!(
            "--require '{}' cannot be judged on {statistic}",
            self.text
        ))
    }

    /// A verdict for each stream selected. It is an error if the statistic was not measured.
    pub fn judge(&self, summary: &Summary) -> Result<Vec<Verdict>> {
        let unmeasured = |statistic: &Statistic| {
            Error::failed(format!(
                "--require '{}' cannot be judged: {statistic} was not measured",
                self.text
            ))
            .help(
                "name a stream and statistic that the JSON has a value for, as in \
                 'client.tx.p99<20us'",
            )
        };
        let mut verdicts = Vec::new();
        for (statistic, stream) in self.statistic.select(summary) {
            let Some(value) = statistic.value(stream) else {
                if should_have(summary, &statistic, stream) {
                    return Err(unmeasured(&statistic));
                }
                continue;
            };
            if let Some(doubt) = doubt(summary, &statistic, stream, value) {
                return Err(self.cannot_judge(&statistic, doubt));
            }
            // A figure passes only if it meets the limit everywhere within its clock bound.
            let [below, above] = statistic.uncertainty(stream);
            let met = [value - below, value + above]
                .iter()
                .all(|&value| self.comparison.holds(value, self.limit));
            if met && UnsentEffect::on(&statistic, stream, summary).could_break(self.comparison) {
                return Err(self.cannot_judge(&statistic, UnsentEffect::error()));
            }
            verdicts.push(Verdict {
                require: self.text.clone(),
                statistic: StatisticName::Known(statistic),
                value,
                clock_bound_ns: statistic.clock_bound_ns(stream),
                met,
            });
        }
        if verdicts.is_empty() {
            Err(unmeasured(&self.statistic))
        } else {
            Ok(verdicts)
        }
    }
}

impl Verdict {
    pub(super) fn has_clock_bound(&self) -> bool {
        self.clock_bound_ns > Some(0)
    }

    /// `server.rx.latency.p99 is 21.0 us ±400 ns`.
    pub fn finding(&self) -> String {
        let unit = match &self.statistic {
            StatisticName::Known(statistic) => Some(statistic.unit()),
            StatisticName::Unknown(_) => None,
        };
        let value = unit.map_or_else(|| self.value.to_string(), |unit| unit.format(self.value));
        let of = if unit == Some(Unit::Nanoseconds) {
            ""
        } else {
            ", over a time known to"
        };
        let bound = self.clock_bound_ns.filter(|&bound| bound > 0);
        let bound = bound
            .map(|bound| format!("{of} ±{}", format_nanos(bound as f64)))
            .unwrap_or_default();
        format!("{} is {value}{bound}", self.statistic)
    }
}

impl Summary {
    /// Judges the thresholds and keeps the verdicts. An error of kind `Threshold` means that all
    /// could be judged and one was missed. The caller must check that the run was complete.
    pub fn require(&mut self, thresholds: &[Threshold]) -> Result<()> {
        self.thresholds.clear();
        if self.coverage == Coverage::Partial && !thresholds.is_empty() {
            return Err(Error::failed(
                "--require cannot be judged: the trace has lost rows since it was written",
            )
            .help("use the whole trace, or add --rows-only to judge the rows that are left"));
        }
        let mut unjudged = Ok(());
        for threshold in thresholds {
            match threshold.judge(self) {
                Ok(verdicts) => self.thresholds.extend(verdicts),
                Err(error) => unjudged = unjudged.and(Err(error)),
            }
        }
        unjudged?;
        let missed = || self.thresholds.iter().filter(|verdict| !verdict.met);
        let findings: Vec<_> = missed()
            .map(|verdict| format!("'{}' was missed: {}", verdict.require, verdict.finding()))
            .collect();
        if findings.is_empty() {
            Ok(())
        } else {
            Err(miss_error(
                findings.join("; "),
                missed().any(Verdict::has_clock_bound),
            ))
        }
    }
}
