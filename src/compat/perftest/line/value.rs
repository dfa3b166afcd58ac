//! Options' values, read as C's `strtol` and `atof` read them: the number at the start counts, and
//! the rest is ignored. Releases of perftest before 4.5 did so for every option, and scripts rely
//! on it.

use std::ops::RangeInclusive;

use crate::error::{Error, Result};

/// The value of one option.
pub struct OptionValue<'a> {
    /// The option's long name.
    name: &'static str,
    pub text: &'a str,
    /// Says what was ignored, if anything was.
    pub remark: Option<String>,
}

/// The integer at the start of `text`, in base 16 after `0x` and 8 after `0`, and the rest.
fn leading_integer(text: &str) -> Option<(i128, &str)> {
    let text = text.trim_start();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let hex = (unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X")))
        .filter(|digits| digits.starts_with(|c: char| c.is_ascii_hexdigit()));
    let (digits, radix) = match hex {
        Some(digits) => (digits, 16),
        None if unsigned.starts_with('0') => (unsigned, 8),
        None => (unsigned, 10),
    };
    let rest = digits.trim_start_matches(|c: char| c.is_digit(radix));
    let digits = Some(&digits[..digits.len() - rest.len()]).filter(|it| !it.is_empty())?;
    let magnitude = i128::from(u64::from_str_radix(digits, radix).unwrap_or(u64::MAX));
    let sign = if text.starts_with('-') { -1 } else { 1 };
    Some((sign * magnitude, rest))
}

/// The longest finite decimal number at the start of `text`, and the rest.
fn leading_real(text: &str) -> Option<(f64, &str)> {
    let text = text.trim_start();
    let after = text.trim_start_matches(|c: char| c.is_ascii_digit() || "+-.eE".contains(c));
    let parse = |end: usize| Some((text[..end].parse::<f64>().ok()?, &text[end..]));
    let longest = (1..=text.len() - after.len()).rev().find_map(parse);
    longest.filter(|(number, _)| number.is_finite())
}

impl<'a> OptionValue<'a> {
    pub fn new(name: &'static str, text: &'a str) -> Self {
        Self {
            name,
            text,
            remark: None,
        }
    }

    pub fn invalid(&self, remedy: impl Into<String>) -> Error {
        Error::usage(format!("--{} cannot be '{}'", self.name, self.text)).help(remedy)
    }

    fn ignore(&mut self, rest: &str) {
        if !rest.trim().is_empty() {
            let name = self.name;
            self.remark = Some(format!("'{rest}' after the number of --{name} is ignored"));
        }
    }

    fn scaled<T>(&mut self, text: &str, unit: i128, range: RangeInclusive<T>) -> Result<T>
    where
        T: TryFrom<i128> + PartialOrd + std::fmt::Display,
    {
        // An empty value, as from a variable that is not set, is 0 in every release.
        let parsed = if text.is_empty() {
            Some((0, ""))
        } else {
            leading_integer(text)
        };
        let fitted = parsed.and_then(|(number, rest)| {
            self.ignore(rest);
            T::try_from(number * unit)
                .ok()
                .filter(|number| range.contains(number))
        });
        let (min, max) = (range.start(), range.end());
        fitted.ok_or_else(|| self.invalid(format!("give a whole number from {min} to {max}")))
    }

    pub fn integer<T>(&mut self, range: RangeInclusive<T>) -> Result<T>
    where
        T: TryFrom<i128> + PartialOrd + std::fmt::Display,
    {
        self.scaled(self.text, 1, range)
    }

    /// A number of bytes. Only a final `K` or `M`, in capitals, is a unit.
    pub fn size(&mut self) -> Result<u32> {
        let text = self.text;
        let (number, unit) = match (text.strip_suffix('K'), text.strip_suffix('M')) {
            (Some(number), _) => (number, 1 << 10),
            (_, Some(number)) => (number, 1 << 20),
            _ => (text, 1),
        };
        self.scaled(number, unit, 1..=u32::MAX / 2)
    }

    /// A number that is not negative.
    pub fn real(&mut self) -> Result<f64> {
        let (number, rest) = leading_real(self.text)
            .filter(|(number, _)| *number >= 0.0)
            .ok_or_else(|| self.invalid("give a number, such as 2.5"))?;
        self.ignore(rest);
        Ok(number)
    }

    pub fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let chosen = choices.iter().find(|(name, _)| *name == self.text);
        chosen.map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
            self.invalid(format!("cqtrace takes {}", names.join(", ")))
        })
    }

    /// Accepts only the value that changes nothing.
    pub fn only(&mut self, neutral: i64) -> Result<()> {
        if self.integer(i64::MIN..=i64::MAX)? == neutral {
            return Ok(());
        }
        Err(self.invalid(format!(
            "cqtrace always works as with {neutral}: leave the option out"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_read_as_strtol_reads_them() {
        for (text, expected) in [
            ("11s", Some((11, "s"))),
            (" +12", Some((12, ""))),
            ("-3", Some((-3, ""))),
            ("0x1Fg", Some((31, "g"))),
            ("0x", Some((0, "x"))),
            ("010", Some((8, ""))),
            ("09", Some((0, "9"))),
            ("2.9", Some((2, ".9"))),
            ("1e6", Some((1, "e6"))),
            ("s", None),
            ("-", None),
        ] {
            assert_eq!(leading_integer(text), expected, "{text}");
        }
    }

    #[test]
    fn reals_are_read_as_atof_reads_them() {
        for (text, expected) in [
            ("2.5Gb", Some((2.5, "Gb"))),
            ("1e3", Some((1000.0, ""))),
            ("1e", Some((1.0, "e"))),
            (".5.5", Some((0.5, ".5"))),
            ("1e999", None),
            ("fast", None),
        ] {
            assert_eq!(leading_real(text), expected, "{text}");
        }
    }

    #[test]
    fn only_a_final_capital_k_or_m_scales_a_size() {
        let size = |text| {
            let mut value = OptionValue::new("size", text);
            (value.size().ok(), value.remark.is_some())
        };
        assert_eq!(size("64K"), (Some(65_536), false));
        assert_eq!(size("8M"), (Some(8_388_608), false));
        assert_eq!(size("0x10K"), (Some(16_384), false));
        assert_eq!(size("64k"), (Some(64), true));
        assert_eq!(size("1MB"), (Some(1), true));
        for refused in ["0", "K", "", "2048M", "-1", "99999999999999999999999M"] {
            assert_eq!(size(refused).0, None, "{refused}");
        }
    }
}
