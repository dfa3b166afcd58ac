//! Lists and ranges: `1,4,16`, `64..1M`, `1k..1M:x10`, `0..100:+25`.

use serde::{Deserialize, Serialize};

use super::MAX_RUNS;
use crate::units::{
    format_duration, format_exact_rate, format_exact_size, parse_count, parse_duration, parse_rate,
    parse_size,
};

/// The kind of a flag's values. Numbers are held as integers, so that steps add up exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scale {
    Number,
    Bytes,
    Nanoseconds,
    /// Held in millionths.
    Rate,
    Words,
}

impl Scale {
    pub fn rate_to_millionths(rate: f64) -> Result<u64, String> {
        let millionths = (rate * 1e6).round();
        (1.0..9e15)
            .contains(&millionths)
            .then_some(millionths as u64)
            .ok_or_else(|| "that rate is out of range".into())
    }

    /// An integer from [`expand`], as the plan and `sweep.json` write it.
    pub fn plain(self, number: u64) -> String {
        if self == Self::Rate {
            (number as f64 / 1e6).to_string()
        } else {
            number.to_string()
        }
    }

    /// A value for display. It is never rounded, so that no two values look alike.
    pub fn label(self, value: &str) -> String {
        match (self, value.parse::<u64>()) {
            (Self::Bytes, Ok(bytes)) => format_exact_size(bytes),
            (Self::Nanoseconds, Ok(nanos)) => {
                format_duration(std::time::Duration::from_nanos(nanos))
            }
            (Self::Rate, Ok(rate)) => format_exact_rate(rate),
            (Self::Rate, _) => format!("{value}/s"),
            _ => value.to_owned(),
        }
    }
}

type ValueParser<'a> = &'a dyn Fn(&str) -> Result<u64, String>;

/// The numbers of one item of a list. A range ends at the last step that does not pass its end.
fn steps(item: &str, read: ValueParser) -> Result<impl Iterator<Item = u64> + use<>, String> {
    let (range, step) = item
        .split_once(':')
        .map_or((item, None), |(range, step)| (range, Some(step.trim())));
    let (from, to) = match range.split_once("..") {
        // `1...5` would be read as from 1 to .5.
        Some((_, to)) if to.starts_with('.') => {
            return Err("a range has two dots, as in 64..1M".to_owned());
        }
        Some((from, to)) => (read(from.trim())?, read(to.trim())?),
        None if step.is_some() => {
            return Err("a step goes with a range, as in 0..100:+25".to_owned());
        }
        None => read(range.trim()).map(|only| (only, only))?,
    };
    if from > to {
        return Err("a range goes from the smaller value to the larger".to_owned());
    }
    let (factor, addend) = match step.unwrap_or("x2").split_at_checked(1) {
        Some(("+", addend)) => (1, read(addend)?),
        Some(("x", factor)) => (factor.parse().unwrap_or(0), 0),
        _ => (0, 0),
    };
    if factor < 2 && addend == 0 {
        return Err(
            "a step is +N to add, or xN to multiply by a whole number from 2, as in 1k..1M:x10"
                .to_owned(),
        );
    }
    let next = move |&last: &u64| Some(last.checked_mul(factor)?.checked_add(addend)?.max(1));
    Ok(std::iter::successors(Some(from), next).take_while(move |&number| number <= to))
}

/// Each number once, in the order given. `read` reads one value as its flag does.
pub fn expand(text: &str, read: ValueParser) -> Result<Vec<u64>, String> {
    let mut numbers = Vec::new();
    for item in text.split(',') {
        // `1,000` is far more likely a thousand than one and zero.
        if !numbers.is_empty() && matches!(item.as_bytes(), [b'0', b'0'..=b'9', b'0'..=b'9', ..]) {
            return Err("a comma separates values, so write a thousand as 1000".to_owned());
        }
        let room = MAX_RUNS + 1 - numbers.len();
        numbers.extend(
            steps(item, read)
                .map_err(|cause| format!("'{item}': {cause}"))?
                .take(room),
        );
        if numbers.len() > MAX_RUNS {
            return Err(format!(
                "that is more than {MAX_RUNS} values, the most runs that a sweep may have"
            ));
        }
    }
    let mut seen = std::collections::HashSet::new();
    numbers.retain(|&number| seen.insert(number));
    Ok(numbers)
}

/// Expands the text as sizes, counts, times and rates. This is the entry point for fuzzing.
pub fn expand_every_way(text: &str) -> [Result<Vec<u64>, String>; 4] {
    [
        expand(text, &parse_size),
        expand(text, &parse_count),
        expand(text, &|text| {
            parse_duration(text).map(|time| time.as_nanos() as u64)
        }),
        expand(text, &|text| {
            parse_rate(text).and_then(Scale::rate_to_millionths)
        }),
    ]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sizes(text: &str) -> Result<Vec<u64>, String> {
        expand(text, &parse_size)
    }

    #[test]
    fn ranges_double_unless_told_otherwise() {
        assert_eq!(
            sizes("64..1M").unwrap(),
            (6..=20).map(|power| 1 << power).collect::<Vec<u64>>()
        );
        assert_eq!(sizes("100..1000").unwrap(), [100, 200, 400, 800]);
        assert_eq!(sizes("0..4").unwrap(), [0, 1, 2, 4]);
        assert_eq!(
            sizes("1..100:x10, 0..50:+25,1k").unwrap(),
            [1, 10, 100, 0, 25, 50, 1024]
        );
        assert_eq!(sizes("4k,4096").unwrap(), [4096]);
        let [.., rates] = expand_every_way("0.1..0.3:+0.1");
        assert_eq!(
            rates
                .unwrap()
                .into_iter()
                .map(|rate| Scale::Rate.plain(rate))
                .collect::<Vec<_>>(),
            ["0.1", "0.2", "0.3"]
        );
    }

    #[test]
    fn what_is_unclear_or_endless_is_refused() {
        let wrong = [
            "", "1,", "..4", "8..4", "1...50", "1..4:2", "1..4:x1", "1..4:+0", "4:+1", "1,000",
            "0..1T:+1",
        ];
        for text in wrong {
            assert!(sizes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn labels_are_exact() {
        let labels = ["4096", "1536", "102401", "0"].map(|size| Scale::Bytes.label(size));
        assert_eq!(labels, ["4 KiB", "1536 B", "102401 B", "0 B"]);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(1000))]

        #[test]
        fn any_text_gives_a_bounded_list_or_a_refusal(
            text in "([0-9]{1,20}[kMTs]?(\\.\\.[0-9.]{1,20}[kMTs]?(:[x+][0-9]{1,20})?)?,?){1,3}|[0-9.,:x+µ ]{0,16}|\\PC{0,12}"
        ) {
            for numbers in expand_every_way(&text).into_iter().flatten() {
                prop_assert!((1..=MAX_RUNS).contains(&numbers.len()));
                prop_assert_eq!(std::collections::HashSet::<&u64>::from_iter(&numbers).len(), numbers.len());
            }
        }

        #[test]
        fn an_added_step_gives_what_the_standard_library_does(from in 0..5000u64, span in 0..5000u64, step in 1..999usize) {
            let expected: Vec<u64> = (from..=from + span).step_by(step).collect();
            prop_assert_eq!(sizes(&format!("{from}..{}:+{step}", from + span)), Ok(expected));
        }
    }
}
