//! A sweep's parameters, and the points and runs that they make.

use serde::{Deserialize, Serialize};

use super::Scale;
use crate::error::{Error, Result};

/// The limit on points times repeats. Every run's figures are held in memory, and each has a file.
pub const MAX_RUNS: usize = 10_000;

/// A workload flag that was given, with its values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// Its key in a plan, such as `rx_depth` or `duration_ns`.
    pub name: String,
    pub scale: Scale,
    /// As the plan has them, so `4k` is `4096`.
    pub values: Vec<String>,
}

impl Parameter {
    pub fn title(&self) -> String {
        self.name.trim_end_matches("_ns").replace('_', "-")
    }

    pub fn label(&self, index: usize) -> String {
        self.scale.label(&self.values[index])
    }

    /// `size 4 KiB`.
    pub fn setting(&self, index: usize) -> String {
        format!("{} {}", self.title(), self.label(index))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// The last parameter varies fastest from one point to the next.
    pub parameters: Vec<Parameter>,
    pub repeats: usize,
}

impl Grid {
    /// Checks the number of runs. Call it before allocating anything for each point.
    pub fn check(&self) -> Result<()> {
        let points: f64 = self
            .parameters
            .iter()
            .map(|parameter| parameter.values.len() as f64)
            .product();
        if (1.0..=MAX_RUNS as f64).contains(&(points * self.repeats as f64)) {
            return Ok(());
        }
        let repeats = self.repeats;
        Err(Error::usage(format!(
            "the sweep has {points} points × {repeats} repeats, and the limit is {MAX_RUNS} runs"
        ))
        .help(
            "use fewer values or a larger step, as in 64..1M:x4, or split it into several sweeps",
        ))
    }

    pub fn points(&self) -> usize {
        self.parameters
            .iter()
            .map(|parameter| parameter.values.len())
            .product()
    }

    /// Each point and repeat in the order that they run: all points once, and then all again.
    pub fn runs(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let points = self.points();
        (0..self.repeats).flat_map(move |repeat| (0..points).map(move |point| (point, repeat)))
    }

    /// Each parameter, and which of its values this point has.
    pub fn at(&self, point: usize) -> impl Iterator<Item = (&Parameter, usize)> {
        let mut stride = self.points();
        self.parameters.iter().map(move |parameter| {
            stride /= parameter.values.len();
            (parameter, point / stride % parameter.values.len())
        })
    }

    /// [`Grid::at`] for only the parameters that have several values.
    pub fn varying_at(&self, point: usize) -> impl Iterator<Item = (&Parameter, usize)> {
        self.at(point)
            .filter(|(parameter, _)| parameter.values.len() > 1)
    }

    pub fn varying(&self) -> impl Iterator<Item = &Parameter> {
        self.varying_at(0).map(|(parameter, _)| parameter)
    }

    /// `connections 4, size 1 KiB`.
    pub fn name(&self, point: usize) -> String {
        let settings: Vec<String> = self
            .varying_at(point)
            .map(|(parameter, index)| parameter.setting(index))
            .collect();
        if settings.is_empty() {
            "the only point".to_owned()
        } else {
            settings.join(", ")
        }
    }
}
