//! One row of the results: its samples, what they are compared with, and its target.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Result;

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// Runs each of `N` candidates once a round. The order rotates, so that no candidate always runs first.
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

#[derive(Clone, Serialize, Deserialize)]
pub struct Series {
    median: f64,
    #[serde(rename = "least")]
    min: f64,
    #[serde(rename = "most")]
    max: f64,
    samples: Vec<f64>,
}

impl Series {
    pub fn of<T>(outcomes: &[T], sample: impl Fn(&T) -> Result<f64>) -> Result<Self> {
        let samples = outcomes.iter().map(sample).collect::<Result<Vec<f64>>>()?;
        if samples.is_empty() || !samples.iter().all(|sample| sample.is_finite()) {
            return Err(format!("these are not measurements: {samples:?}").into());
        }
        let extreme = |pick: fn(f64, f64) -> f64| samples.iter().copied().fold(samples[0], pick);
        Ok(Self {
            median: median(&samples),
            min: extreme(f64::min),
            max: extreme(f64::max),
            samples,
        })
    }

    pub fn single(sample: f64) -> Result<Self> {
        Self::of(&[sample], |&sample| Ok(sample))
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            median,
            min,
            max,
            samples,
        } = self;
        let places =
            usize::from(median.abs() < 100.0 && samples.iter().any(|sample| sample.fract() != 0.0));
        write!(f, "{median:.places$}")?;
        if samples.len() > 1 {
            write!(f, " ({min:.places$} to {max:.places$})")
        } else {
            Ok(())
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    RatioAtLeast(f64),
    RatioAtMost(f64),
    /// Both series stay under this value, and their medians are within a tenth of each other.
    FlatAndUnder(f64),
    /// No lower (or no higher) than the other series, counting an overlap of their ranges as equal.
    NoLower,
    NoHigher,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(min) => write!(f, "at least {min}"),
            Self::AtMost(max) => write!(f, "at most {max}"),
            Self::RatioAtLeast(min) => write!(f, "ratio at least {min:.1}"),
            Self::RatioAtMost(max) => write!(f, "ratio at most {max:.1}"),
            Self::FlatAndUnder(max) => write!(f, "ratio 0.9 to 1.1, both under {max}"),
            Self::NoLower => write!(f, "no lower, within the spread"),
            Self::NoHigher => write!(f, "no higher, within the spread"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    measure: String,
    cqtrace: Series,
    against: Option<(String, Series)>,
    /// The ratio of the two medians.
    ratio: Option<f64>,
    target: Option<Target>,
    met: Option<bool>,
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
            met: None,
        }
    }

    pub fn against(self, name: impl Into<String>, other: Series) -> Self {
        Self {
            ratio: Some(self.cqtrace.median / other.median),
            against: Some((name.into(), other)),
            ..self
        }
    }

    pub fn target(self, target: Target) -> Self {
        let own = &self.cqtrace;
        let compared = "this target needs something to compare with";
        let ratio = || self.ratio.expect(compared);
        let other = || &self.against.as_ref().expect(compared).1;
        let met = match target {
            Target::AtLeast(min) => own.median >= min,
            Target::AtMost(max) => own.median <= max,
            Target::RatioAtLeast(min) => ratio() >= min,
            Target::RatioAtMost(max) => ratio() <= max,
            Target::FlatAndUnder(max) => {
                (0.9..=1.1).contains(&ratio()) && own.max.max(other().max) < max
            }
            Target::NoLower => own.max >= other().min,
            Target::NoHigher => own.min <= other().max,
        };
        Self {
            target: Some(target),
            met: Some(met),
            ..self
        }
    }
}

/// Formats the figure as a table row under [`Figure::HEADING`].
impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cells = [
            self.against
                .as_ref()
                .map(|(name, series)| format!("{name}: {series}")),
            self.ratio.map(|ratio| format!("{ratio:.2}")),
            self.target.map(|target| target.to_string()),
            self.met
                .map(|met| if met { "met" } else { "**missed**" }.to_owned()),
        ];
        write!(
            f,
            "| {} | {} | {} |",
            self.measure,
            self.cqtrace,
            cells.map(Option::unwrap_or_default).join(" | ")
        )
    }
}
