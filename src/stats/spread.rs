//! One figure over a run's repeats.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub repeats: usize,
}

impl Spread {
    /// `None` unless every repeat has a value, since the others would not represent them all.
    pub fn of(values: impl IntoIterator<Item = Option<f64>>) -> Option<Self> {
        let mut values: Vec<f64> = values.into_iter().collect::<Option<_>>()?;
        values.sort_by(f64::total_cmp);
        let (&min, &max, repeats) = (values.first()?, values.last()?, values.len());
        Some(Self {
            median: values[(repeats - 1) / 2].midpoint(values[repeats / 2]),
            min,
            max,
            repeats,
        })
    }

    /// The range as a share of the median: `4.2%`. Empty for a single repeat.
    pub fn percent_text(&self) -> String {
        match 100.0 * (self.max - self.min) / self.median.abs() {
            _ if self.repeats < 2 => String::new(),
            _ if self.max == self.min => "0%".to_owned(),
            percent @ ..9.95 => format!("{percent:.1}%"),
            percent if percent.is_finite() => format!("{percent:.0}%"),
            _ => "-".to_owned(),
        }
    }

    /// Whether the ranges do not meet, and the medians are further apart than either is wide.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        let widest = (self.max - self.min).max(other.max - other.min);
        (self.max < other.min || other.max < self.min)
            && (self.median - other.median).abs() > widest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spread(values: &[f64]) -> Spread {
        Spread::of(values.iter().copied().map(Some)).unwrap()
    }

    #[test]
    fn the_median_is_the_middle_and_the_spread_is_the_range() {
        assert_eq!(spread(&[30.0, 10.0, 11.0]).median, 11.0);
        assert_eq!(spread(&[40.0, 10.0, 30.0, 20.0]).median, 25.0);
        assert_eq!(spread(&[99.0, 100.0, 103.0]).percent_text(), "4.0%");
        assert_eq!(Spread::of([Some(1.0), None]), None);
        assert_eq!(Spread::of([]), None);
    }

    #[test]
    fn ranges_that_only_just_miss_each_other_are_not_apart() {
        let old = spread(&[10.0, 19.0, 20.0]);
        assert!(!old.is_apart_from(&spread(&[21.0, 22.0, 23.0])));
        assert!(!old.is_apart_from(&spread(&[20.0, 40.0, 40.0])));
        assert!(old.is_apart_from(&spread(&[30.0, 31.0, 32.0])));
    }
}
