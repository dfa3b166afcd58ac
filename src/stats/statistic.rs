//! A summary's figures by name, as in `server.rx.latency.p99`.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Distribution, Figures, Stream, Summary};
use crate::choice::choice;
use crate::plan::{Direction, Pattern, Side};
use crate::units::Unit;

choice! {
    /// A kind of time. Its JSON key is the name and `_ns`.
    Measure {
        Latency = "latency",
        Rtt = "rtt",
        PostToCompletion = "post_to_completion",
        PollDelay = "poll_delay",
        PostDelay = "post_delay",
        ScheduledLatency = "scheduled_latency",
        ExpectedLatency = "expected_latency",
        UnexpectedLatency = "unexpected_latency",
    }
}

impl Measure {
    pub fn of(self, figures: &Figures) -> Option<&Distribution> {
        match self {
            Self::Latency => &figures.latency_ns,
            Self::Rtt => &figures.rtt_ns,
            Self::PostToCompletion => &figures.post_to_completion_ns,
            Self::PollDelay => &figures.poll_delay_ns,
            Self::PostDelay => &figures.post_delay_ns,
            Self::ScheduledLatency => &figures.scheduled_latency_ns,
            Self::ExpectedLatency => &figures.expected_latency_ns,
            Self::UnexpectedLatency => &figures.unexpected_latency_ns,
        }
        .as_ref()
    }

    /// Whether on this stream it runs from one host's clock to the other's.
    pub fn spans_two_clocks(self, stream: &Stream) -> bool {
        match self {
            Self::Rtt | Self::PollDelay | Self::PostDelay => false,
            Self::ScheduledLatency => stream.is_one_way(),
            _ => stream.direction == Direction::Rx,
        }
    }
}

choice! {
    Aggregate {
        Min = "min",
        Mean = "mean",
        Stddev = "stddev",
        P50 = "p50",
        P90 = "p90",
        P99 = "p99",
        P999 = "p999",
        P9999 = "p9999",
        Max = "max",
    }
}

impl Aggregate {
    pub fn of(self, time: &Distribution) -> f64 {
        match self {
            Self::Min => time.min as f64,
            Self::Mean => time.mean,
            Self::Stddev => time.stddev,
            Self::P50 => time.p50 as f64,
            Self::P90 => time.p90 as f64,
            Self::P99 => time.p99 as f64,
            Self::P999 => time.p999 as f64,
            Self::P9999 => time.p9999 as f64,
            Self::Max => time.max as f64,
        }
    }
}

choice! {
    /// A figure of a stream that is not a time.
    Total {
        Messages = "messages",
        Bytes = "bytes",
        Lost = "lost",
        Errors = "errors",
        Duplicates = "duplicates",
        Reordered = "reordered",
        Unexpected = "unexpected",
        MessagesPerSecond = "messages_per_second",
        BitsPerSecond = "bits_per_second",
        Unsent = "unsent",
    }
}

impl Total {
    pub fn of(self, stream: &Stream) -> Option<f64> {
        let figures = &stream.figures;
        let count = match self {
            Self::MessagesPerSecond => return figures.messages_per_second,
            Self::BitsPerSecond => return figures.bits_per_second,
            Self::Messages => figures.messages,
            Self::Bytes => figures.bytes,
            Self::Lost => figures.lost,
            Self::Errors => figures.errors,
            Self::Duplicates => figures.duplicates,
            Self::Reordered => stream.reordered,
            Self::Unexpected => figures.unexpected,
            Self::Unsent => stream.unsent,
        };
        count.map(|count| count as f64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    /// With no measure named: round trips if the run has any, and otherwise latency.
    Time(Option<Measure>, Aggregate),
    Total(Total),
}

/// A quantity, on the streams that match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statistic {
    pub side: Option<Side>,
    pub direction: Option<Direction>,
    pub quantity: Quantity,
}

impl Statistic {
    pub fn unit(&self) -> Unit {
        match self.quantity {
            Quantity::Time(..) => Unit::Nanoseconds,
            Quantity::Total(Total::Bytes) => Unit::Bytes,
            Quantity::Total(Total::MessagesPerSecond) => Unit::MessagesPerSecond,
            Quantity::Total(Total::BitsPerSecond) => Unit::BitsPerSecond,
            Quantity::Total(_) => Unit::Count,
        }
    }

    /// Each stream that this selects, with the statistic fully qualified for that stream.
    pub fn select<'a>(&self, summary: &'a Summary) -> Vec<(Self, &'a Stream)> {
        let names_streams = self.side.is_some() || self.direction.is_some();
        let has_round_trips = summary
            .plan()
            .is_some_and(|plan| plan.pattern == Pattern::Pingpong)
            || summary.has_round_trips();
        let quantity = match self.quantity {
            Quantity::Time(None, aggregate) if has_round_trips && !names_streams => {
                Quantity::Time(Some(Measure::Rtt), aggregate)
            }
            Quantity::Time(None, aggregate) => Quantity::Time(Some(Measure::Latency), aggregate),
            named => named,
        };
        let matches = |stream: &&Stream| {
            self.side.is_none_or(|side| side == stream.side)
                && self.direction.is_none_or(|to| to == stream.direction)
        };
        let name = |stream: &Stream| Self {
            side: Some(stream.side),
            direction: Some(stream.direction),
            quantity,
        };
        summary
            .streams
            .iter()
            .filter(matches)
            .map(|stream| (name(stream), stream))
            .collect()
    }

    /// The quantity on one stream, if it was measured.
    pub fn value(&self, stream: &Stream) -> Option<f64> {
        match self.quantity {
            Quantity::Time(measure, aggregate) => measure
                .unwrap_or(Measure::Latency)
                .of(&stream.figures)
                .map(|time| aggregate.of(time)),
            Quantity::Total(total) => total.of(stream),
        }
    }

    /// Whether an error in comparing two clocks would shift the value.
    pub fn spans_two_clocks(&self, stream: &Stream) -> bool {
        match self.quantity {
            Quantity::Time(_, Aggregate::Stddev) => false,
            Quantity::Time(measure, _) => {
                measure.unwrap_or(Measure::Latency).spans_two_clocks(stream)
            }
            // A receiver's throughput starts at the sender's first post.
            Quantity::Total(Total::MessagesPerSecond | Total::BitsPerSecond) => {
                stream.direction == Direction::Rx
            }
            Quantity::Total(_) => false,
        }
    }

    /// The clock bound, if the value compares two clocks and the bound is known.
    pub fn clock_bound_ns(&self, stream: &Stream) -> Option<i64> {
        stream
            .figures
            .clock_bound_ns
            .filter(|_| self.spans_two_clocks(stream))
    }

    /// How far below and above the value the true one can lie, given the clock bound. It is in the
    /// value's unit.
    pub fn uncertainty(&self, stream: &Stream) -> [f64; 2] {
        let bound = self.clock_bound_ns(stream).unwrap_or(0) as f64;
        match (self.quantity, self.value(stream), stream.figures.window_ns) {
            (Quantity::Time(..), ..) => [bound; 2],
            (_, Some(rate), Some(window)) if rate > 0.0 && bound > 0.0 => {
                [bound, -bound].map(|error| rate * bound / (window as f64 + error).max(0.0))
            }
            _ => [0.0; 2],
        }
    }
}

impl Statistic {
    /// The stream, if the statistic names both a side and a direction.
    pub(super) fn stream<'a>(&self, summary: &'a Summary) -> Option<&'a Stream> {
        summary.stream(self.side?, self.direction?)
    }

    /// The value of a statistic that names its stream, and its clock bound.
    pub fn read(&self, summary: &Summary) -> Option<(f64, Option<i64>)> {
        let stream = self.stream(summary)?;
        Some((self.value(stream)?, self.clock_bound_ns(stream)))
    }

    /// Every statistic of every stream. The streams come in the order that a message passes through
    /// them.
    pub fn all() -> impl Iterator<Item = Self> {
        let times = |&measure| {
            Aggregate::ALL
                .iter()
                .map(move |&aggregate| Quantity::Time(Some(measure), aggregate))
        };
        let flows = Side::ALL
            .iter()
            .flat_map(|&sender| [(sender, Direction::Tx), (sender.other(), Direction::Rx)]);
        flows.flat_map(move |(side, direction)| {
            let quantities = Total::ALL
                .iter()
                .copied()
                .map(Quantity::Total)
                .chain(Measure::ALL.iter().flat_map(times));
            quantities.map(move |quantity| Self {
                side: Some(side),
                direction: Some(direction),
                quantity,
            })
        })
    }
}

/// Takes the first word if it is one of `T`'s names.
fn take<T: ValueEnum>(words: &mut &[&str]) -> Option<T> {
    let (first, rest) = words.split_first()?;
    let value = T::from_str(first.trim().trim_end_matches("_ns"), true).ok()?;
    *words = rest;
    Some(value)
}

impl FromStr for Statistic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text
            .to_ascii_lowercase()
            .replace('-', "_")
            .replace("p99.9", "p999")
            .replace("median", "p50");
        let words: Vec<&str> = plain.split('.').collect();
        let words = &mut words.as_slice();
        let side = take(words);
        let direction = take(words);
        let measure = take(words);
        let quantity = match take(words) {
            Some(aggregate) => Some(Quantity::Time(measure, aggregate)),
            None => take(words)
                .filter(|_| measure.is_none())
                .map(Quantity::Total),
        };
        match quantity {
            Some(quantity) if words.is_empty() => Ok(Self {
                side,
                direction,
                quantity,
            }),
            _ => Err(naming_help()),
        }
    }
}

fn naming_help() -> String {
    fn list<T: ToString>(all: &[T]) -> String {
        all.iter().map(T::to_string).collect::<Vec<_>>().join(", ")
    }
    format!(
        "name a statistic as [client.|server.][tx.|rx.] and then either one of \
         {}, or [TIME.] and one of {}, where TIME is one of {}",
        list(Total::ALL),
        list(Aggregate::ALL),
        list(Measure::ALL)
    )
}

impl fmt::Display for Statistic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (measure, last) = match self.quantity {
            Quantity::Time(measure, aggregate) => (measure.map(Measure::name), aggregate.name()),
            Quantity::Total(total) => (None, total.name()),
        };
        let words = [
            self.side.map(Side::name),
            self.direction.map(Direction::name),
            measure,
            Some(last),
        ];
        f.pad(&words.into_iter().flatten().collect::<Vec<_>>().join("."))
    }
}

/// A statistic as the JSON has it: by its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum StatisticName {
    Known(Statistic),
    /// From a later release, whose files must still be readable.
    Unknown(String),
}

impl From<String> for StatisticName {
    fn from(name: String) -> Self {
        name.parse().map_or(Self::Unknown(name), Self::Known)
    }
}

impl From<StatisticName> for String {
    fn from(name: StatisticName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for StatisticName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(statistic) => statistic.fmt(f),
            Self::Unknown(name) => name.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_one_spelling_and_several_readings() {
        let name = |text: &str| {
            text.parse::<Statistic>()
                .map(|statistic| statistic.to_string())
                .ok()
        };
        assert_eq!(
            name("Server.RX.latency_ns.p99.9").as_deref(),
            Some("server.rx.latency.p999")
        );
        assert_eq!(
            name("tx.poll-delay.median").as_deref(),
            Some("tx.poll_delay.p50")
        );
        assert_eq!(name("p99.99").as_deref(), Some("p9999"));
        for wrong in [
            "",
            "p95",
            "rtt",
            "rtt.lost",
            "rx.server.p99",
            "p99.max",
            "p99.5",
        ] {
            assert_eq!(name(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn a_saved_name_reads_back_even_if_it_is_unknown() {
        for (json, is_known) in [("\"server.rx.latency.p99\"", true), ("\"jitter\"", false)] {
            let name: StatisticName = serde_json::from_str(json).unwrap();
            assert_eq!(matches!(name, StatisticName::Known(_)), is_known);
            assert_eq!(serde_json::to_string(&name).unwrap(), json);
        }
    }
}
