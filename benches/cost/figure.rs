//! One row of the results: its samples, what they are compared with, and whether they decide its target.

use std::fmt;

use serde::Serialize;

use crate::Result;

/// The chance that a series' interval holds the true median.
const CONFIDENCE: f64 = 0.95;

/// Runs each candidate once a round. The order rotates, so that no candidate always runs first.
pub fn alternate<T, const N: usize>(
    rounds: usize,
    candidates: [&dyn Fn() -> Result<T>; N],
) -> Result<[Vec<T>; N]> {
    let mut outcomes = std::array::from_fn(|_| Vec::new());
    for round in 0..rounds {
        for turn in (round..round + N).map(|turn| turn % N) {
            outcomes[turn].push(candidates[turn]()?);
        }
    }
    Ok(outcomes)
}

/// The sign test's interval for the median, which assumes nothing about the distribution. It needs six samples.
fn median_interval(sorted: &[f64]) -> Option<[f64; 2]> {
    let count = sorted.len();
    // The chances that exactly `below`, and at most `below`, samples lie under the true median.
    let mut exactly = 0.5f64.powi(count as i32);
    let mut at_most = 0.0;
    let mut interval = None;
    for below in 0..count / 2 {
        at_most += exactly;
        if 2.0 * at_most > 1.0 - CONFIDENCE {
            break;
        }
        interval = Some([sorted[below], sorted[count - 1 - below]]);
        exactly *= (count - below) as f64 / (below + 1) as f64;
    }
    interval
}

#[derive(Clone, Serialize)]
pub struct Series {
    median: f64,
    interval: Option<[f64; 2]>,
    /// In the order of their rounds.
    samples: Vec<f64>,
}

impl Series {
    pub fn new(samples: impl IntoIterator<Item = f64>) -> Result<Self> {
        let samples = Vec::from_iter(samples);
        if samples.is_empty() || !samples.iter().all(|sample| sample.is_finite()) {
            return Err(format!("these are not measurements: {samples:?}").into());
        }
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        Ok(Self {
            median: sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]),
            interval: median_interval(&sorted),
            samples,
        })
    }

    pub fn of<T>(outcomes: &[T], sample: impl Fn(&T) -> f64) -> Result<Self> {
        Self::new(outcomes.iter().map(sample))
    }

    /// A count that does not vary from run to run.
    pub fn counted(count: f64) -> Result<Self> {
        Ok(Self {
            interval: Some([count; 2]),
            ..Self::new([count])?
        })
    }

    /// Each round's ratio, so that a slow minute on the machine slows both of its terms.
    fn divided_by(&self, other: &Self) -> Result<Self> {
        let pairs = self.samples.iter().zip(&other.samples);
        Self::new(pairs.map(|(own, other)| own / other))
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is_whole = self.samples.iter().all(|sample| sample.fract() == 0.0);
        let places = match self.median.abs() {
            size if is_whole || size >= 100.0 => 0,
            10.0.. => 1,
            _ => 2,
        };
        write!(f, "{:.places$}", self.median)?;
        match self.interval {
            Some([low, high]) if self.samples.len() > 1 => {
                write!(f, " ({low:.places$} to {high:.places$})")
            }
            _ => Ok(()),
        }
    }
}

/// A bound on a figure's ratio if it has one, and otherwise on the figure.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    Missed,
    /// The interval has values on both sides of the target, or there are too few rounds for one.
    Undecided,
}

impl Target {
    fn judge(self, series: &Series) -> Verdict {
        let holds = |value| match self {
            Self::AtLeast(min) => value >= min,
            Self::AtMost(max) => value <= max,
        };
        match series.interval.map(|ends| ends.map(holds)) {
            Some([true, true]) => Verdict::Met,
            Some([false, false]) => Verdict::Missed,
            _ => Verdict::Undecided,
        }
    }
}

#[derive(Serialize)]
pub struct Figure {
    pub measure: String,
    cqtrace: Series,
    against: Option<(String, Series)>,
    ratio: Option<Series>,
    target: Option<Target>,
    pub verdict: Option<Verdict>,
}

impl Figure {
    pub const HEADING: &str =
        "| Measure | cqtrace | Against | Ratio | Target | |\n|---|---|---|---|---|---|";

    pub fn new(measure: impl Into<String>, cqtrace: Series) -> Self {
        Self {
            measure: measure.into(),
            cqtrace,
            against: None,
            ratio: None,
            target: None,
            verdict: None,
        }
    }

    /// `other` must come from the same rounds.
    pub fn against(self, name: impl Into<String>, other: Series) -> Result<Self> {
        Ok(Self {
            ratio: Some(self.cqtrace.divided_by(&other)?),
            against: Some((name.into(), other)),
            ..self
        })
    }

    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        let target = target.into();
        let judged = self.ratio.as_ref().unwrap_or(&self.cqtrace);
        Self {
            verdict: target.map(|target| target.judge(judged)),
            target,
            ..self
        }
    }
}

/// Formats the figure as a table row under [`Figure::HEADING`].
impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let times = if self.ratio.is_some() { " times" } else { "" };
        let cells = [
            self.against
                .as_ref()
                .map(|(name, series)| format!("{name}: {series}")),
            self.ratio.as_ref().map(Series::to_string),
            self.target.map(|target| match target {
                Target::AtLeast(min) => format!("at least {min}{times}"),
                Target::AtMost(max) => format!("at most {max}{times}"),
            }),
            self.verdict.map(|verdict| {
                String::from(match verdict {
                    Verdict::Met => "met",
                    Verdict::Missed => "**missed**",
                    Verdict::Undecided => "undecided",
                })
            }),
        ];
        let cells = cells.map(Option::unwrap_or_default).join(" | ");
        write!(f, "| {} | {} | {cells} |", self.measure, self.cqtrace)
    }
}
