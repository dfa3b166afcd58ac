//! A chart's axis: where a value falls on it, and where its ticks go.

use crate::units::Unit;

const MAX_TICKS: usize = 6;

#[derive(Clone, Debug)]
pub struct Axis {
    pub(super) label: String,
    unit: Unit,
    is_log: bool,
    named_ticks: Option<Vec<(f64, String)>>,
    low: f64,
    high: f64,
}

impl Axis {
    /// Starts at zero, or at the minimum if that is negative.
    pub fn linear(label: &str, unit: Unit) -> Self {
        Self {
            label: label.to_owned(),
            unit,
            is_log: false,
            named_ticks: None,
            low: 0.0,
            high: f64::NEG_INFINITY,
        }
    }

    /// If a value is zero or negative, the axis is linear around zero and logarithmic beyond.
    pub fn log(label: &str, unit: Unit) -> Self {
        Self {
            is_log: true,
            low: f64::INFINITY,
            ..Self::linear(label, unit)
        }
    }

    /// Puts the ticks at these ascending values, as far as there is room, in place of round
    /// numbers.
    #[must_use]
    pub fn with_ticks(self, ticks: Vec<(f64, String)>) -> Self {
        Self {
            named_ticks: Some(ticks),
            ..self
        }
    }

    #[must_use]
    pub fn starting_at(self, low: f64) -> Self {
        Self { low, ..self }
    }

    /// Stretches the axis to hold these values.
    #[must_use]
    pub fn holding(mut self, values: impl IntoIterator<Item = f64>) -> Self {
        for value in values.into_iter().filter(|value| value.is_finite()) {
            self.low = self.low.min(value);
            self.high = self.high.max(value);
        }
        self
    }

    pub(super) fn format(&self, value: f64) -> String {
        let named = self
            .named_ticks
            .iter()
            .flatten()
            .find(|tick| tick.0 == value);
        named.map_or_else(|| self.unit.format(value), |tick| tick.1.clone())
    }

    /// Where an axis that crosses zero stops being linear.
    fn linear_within(&self) -> f64 {
        (-self.low / 10.0).max(self.high / 1e6).max(1.0)
    }

    fn transform(&self, value: f64) -> f64 {
        if !self.is_log {
            value
        } else if self.low > 0.0 {
            value.ln()
        } else {
            (value / self.linear_within()).asinh()
        }
    }

    /// A value's position on the axis, from 0 to 1, with a small margin at the ends.
    pub(super) fn place(&self, value: f64) -> f64 {
        let (low, high) = (self.transform(self.low), self.transform(self.high));
        let margin = if self.is_log || self.low < 0.0 {
            0.03
        } else {
            0.0
        };
        let place = margin + (0.97 - margin) * (self.transform(value) - low) / (high - low);
        if place.is_finite() { place } else { margin }
    }

    fn even_ticks(&self) -> Vec<f64> {
        let min_step = (self.high - self.low) / MAX_TICKS as f64;
        let min_step = if matches!(self.unit, Unit::MessagesPerSecond | Unit::BitsPerSecond) {
            min_step
        } else {
            min_step.max(1.0)
        };
        let decade = 10f64.powf(min_step.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|factor| factor * decade)
            .into_iter()
            .find(|&step| step >= min_step);
        let step = step.unwrap_or(10.0 * decade);
        (0..=MAX_TICKS)
            .map(|tick| ((self.low / step).ceil() + tick as f64) * step + 0.0)
            .collect()
    }

    fn round_ticks(&self) -> Vec<f64> {
        let span = (self.high / self.low).log10();
        let powers = |factors: &'static [f64]| {
            let decades = (-3..20).map(|power| 10f64.powi(power));
            decades.flat_map(move |decade| factors.iter().map(move |factor| factor * decade))
        };
        match span {
            _ if !self.is_log => self.even_ticks(),
            _ if self.low <= 0.0 => {
                let above: Vec<f64> = powers(&[1.0])
                    .filter(|&tick| tick >= self.linear_within())
                    .collect();
                above
                    .iter()
                    .rev()
                    .map(|tick| -tick)
                    .chain([0.0])
                    .chain(above.iter().copied())
                    .collect()
            }
            ..0.8 => self.even_ticks(),
            ..2.5 => powers(&[1.0, 2.0, 5.0]).collect(),
            _ => powers(&[1.0]).collect(),
        }
    }

    /// The ticks' positions and labels, at least `spacing` apart.
    pub(super) fn ticks(&self, spacing: f64) -> Vec<(f64, String)> {
        let round = || {
            self.round_ticks()
                .into_iter()
                .map(|tick| (tick, tick_label(self.unit, tick)))
                .collect()
        };
        let mut ticks: Vec<(f64, String)> = Vec::new();
        for (value, label) in self.named_ticks.clone().unwrap_or_else(round) {
            let place = self.place(value);
            let is_clear = ticks
                .last()
                .is_none_or(|last| place - last.0 >= spacing && label != last.1);
            if (self.low..=self.high).contains(&value) && is_clear {
                ticks.push((place, label));
            }
        }
        if ticks.is_empty() && self.high.is_finite() {
            ticks.push((self.place(self.high), self.format(self.high)));
        }
        ticks
    }
}

/// `2 us`, not `2.00 us`; but `1.005 s` where three digits would be wrong.
fn tick_label(unit: Unit, value: f64) -> String {
    let text = unit.format(value);
    let Some((number, name)) = text.split_once(' ') else {
        return text;
    };
    let scale = number
        .parse::<f64>()
        .map(|number| 10f64.powf((value / number).log10().round()));
    match scale {
        Ok(scale) if scale.is_normal() => format!("{} {name}", (value / scale * 1e6).round() / 1e6),
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis, values: [f64; 2]) -> Vec<String> {
        axis.holding(values)
            .ticks(0.05)
            .into_iter()
            .map(|(_, label)| label)
            .collect()
    }

    #[test]
    fn ticks_are_round_and_have_units() {
        let linear = Axis::linear("", Unit::Nanoseconds);
        let log = Axis::log("", Unit::Nanoseconds);
        assert_eq!(
            labels(linear, [5.0, 2.1e6]),
            ["0 ns", "500 us", "1 ms", "1.5 ms", "2 ms"]
        );
        assert_eq!(
            labels(log.clone(), [800.0, 3e6]),
            ["1 us", "10 us", "100 us", "1 ms"]
        );
        assert_eq!(
            labels(log.clone(), [-2000.0, 2e4]),
            ["-1 us", "0 ns", "1 us", "10 us"]
        );
        assert_eq!(
            labels(log.clone(), [1999.0, 2011.0])[..2],
            ["2 us", "2.002 us"]
        );
        assert_eq!(labels(log, [2500.0, 2500.0]), ["2.5 us"]);
    }
}
