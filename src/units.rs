//! Sizes, counts, rates and times, as people type and read them.

use std::time::Duration;

/// Splits `1.5k` into `1.5` and `k`.
fn split_suffix(text: &str) -> (&str, &str) {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    (number.trim_end(), &text[number.len()..])
}

/// `number` times `unit`, if that is a whole number. Exact, where floating point would round.
fn scale_exactly(number: &str, unit: u64) -> Option<u64> {
    let number = number.replace('_', "");
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((&number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{whole}{fraction}");
    if !digits.bytes().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let scaled = digits.parse::<u128>().ok()?.checked_mul(unit.into())?;
    let scaled = scaled.checked_mul(10u128.checked_pow(exponent.parse().ok()?)?)?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (scaled % divisor == 0).then(|| (scaled / divisor).try_into().ok())?
}

/// Bytes. Every suffix is binary, as in perftest: `4k`, `4KB` and `4KiB` are all 4096.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (number, suffix) = split_suffix(text);
    let shift = match suffix.to_ascii_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    shift
        .and_then(|shift| scale_exactly(number, 1 << shift))
        .ok_or_else(|| "expected a whole number of bytes, such as 100, 4k or 1MiB".to_owned())
}

fn decimal_unit(suffix: &str) -> Option<u64> {
    match suffix {
        "" => Some(1),
        "k" | "K" => Some(1_000),
        "m" | "M" => Some(1_000_000),
        "g" | "G" => Some(1_000_000_000),
        _ => None,
    }
}

/// A number of messages. Suffixes are decimal: `20M` is twenty million.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let (number, suffix) = split_suffix(text);
    decimal_unit(suffix)
        .and_then(|unit| scale_exactly(number, unit))
        .ok_or_else(|| "expected a whole number, such as 1000, 10k or 20M".to_owned())
}

/// Messages a second, with the suffixes of a count.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let (number, suffix) = split_suffix(text.trim().trim_end_matches("/s"));
    decimal_unit(suffix)
        .zip(number.parse::<f64>().ok())
        .map(|(unit, number)| number * unit as f64)
        .filter(|rate| rate.is_finite() && *rate > 0.0)
        .ok_or_else(|| "expected messages a second, such as 0.5, 1000 or 2.5M".to_owned())
}

/// `1h 30m`, a term at a time, since humantime can panic when its own sum overflows.
fn sum_of_terms(mut text: &str) -> Option<Duration> {
    let mut sum = Duration::ZERO;
    while !text.is_empty() {
        let unit = text.find(char::is_alphabetic)?;
        let next = text[unit..]
            .find(|letter: char| letter.is_ascii_digit())
            .map_or(text.len(), |at| unit + at);
        sum = sum.checked_add(humantime::parse_duration(&text[..next]).ok()?)?;
        text = &text[next..];
    }
    Some(sum)
}

/// A time with its unit; a bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if text.is_empty() => None,
        Err(_) => sum_of_terms(&text.replace('µ', "u")),
    };
    parsed
        .filter(|duration| u64::try_from(duration.as_nanos()).is_ok())
        .ok_or_else(|| "expected a time, such as 500ms, 10s or 2h".to_owned())
}

/// Three significant digits, for a value from 1 to 999.
fn three_digits(value: f64) -> String {
    let decimals = match value.abs() {
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

/// `100 B`, `4 KiB`, `1.50 MiB`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10) as usize;
    let unit = 1u64 << (10 * power);
    let name = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
    if bytes.is_multiple_of(unit) {
        format!("{} {name}", bytes / unit)
    } else {
        format!("{} {name}", three_digits(bytes as f64 / unit as f64))
    }
}

/// `850 ns`, `1.23 us`, `-20.1 ms`, `3.00 s`.
pub fn format_nanos(nanos: f64) -> String {
    match nanos.abs() {
        ..999.5 => format!("{nanos:.0} ns"),
        ..999.5e3 => format!("{} us", three_digits(nanos / 1e3)),
        ..999.5e6 => format!("{} ms", three_digits(nanos / 1e6)),
        _ => format!("{} s", three_digits(nanos / 1e9)),
    }
}

/// A duration from a flag, written as a user would type it: `10s`, `1m 30s`.
pub fn format_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// [`format_nanos`] for a whole number.
pub fn format_ns(nanos: i64) -> String {
    format_nanos(nanos as f64)
}

/// A time since the run's start, precise enough to find its row in the trace: `12.345 ms`.
pub fn format_moment(nanos: i64) -> String {
    if nanos.unsigned_abs() < 1_000_000_000 {
        format!("{:.3} ms", nanos as f64 / 1e6)
    } else {
        format!("{:.6} s", nanos as f64 / 1e9)
    }
}

/// `1,234,567`.
pub fn format_count(count: u64) -> String {
    with_commas(count as f64)
}

/// `1 row`, `4,000 rows`.
pub fn format_plural(count: u64, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", format_count(count))
}

/// A size that is never rounded: `4 KiB`, `1536 B`.
pub fn format_exact_size(bytes: u64) -> String {
    let unit = 1 << (bytes.max(1).ilog2() / 10 * 10);
    if bytes.is_multiple_of(unit) {
        format_size(bytes)
    } else {
        format!("{bytes} B")
    }
}

/// A rate that is never rounded: `2M/s`, `1500k/s`, `1234/s`.
pub fn format_exact_rate(rate: u64) -> String {
    match rate {
        1.. if rate.is_multiple_of(1_000_000) => format!("{}M/s", rate / 1_000_000),
        1.. if rate.is_multiple_of(1000) => format!("{}k/s", rate / 1000),
        _ => format!("{rate}/s"),
    }
}

/// What a statistic is measured in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Nanoseconds,
    Count,
    Bytes,
    MessagesPerSecond,
    BitsPerSecond,
}

/// Three significant digits and a decimal prefix: `1.23 M`.
fn with_prefix(value: f64) -> String {
    let power = [1e3, 1e6, 1e9, 1e12]
        .iter()
        .take_while(|&&step| value.abs() >= 0.9995 * step)
        .count();
    let scaled = value / 1e3f64.powi(power as i32);
    let decimals = [99.95, 9.995, 0.9995, 0.099_95]
        .iter()
        .filter(|&&limit| scaled != 0.0 && scaled.abs() < limit)
        .count();
    format!("{scaled:.decimals$} {}", ["", "k", "M", "G", "T"][power])
}

fn with_commas(value: f64) -> String {
    let mut text = format!("{:.0}", value.abs());
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    if value <= -0.5 {
        format!("-{text}")
    } else {
        text
    }
}

impl Unit {
    /// `1.23 us`, `4,000`, `2.50 Mmsg/s`, `97.1 Gb/s`.
    pub fn format(self, value: f64) -> String {
        match self {
            Self::Nanoseconds => format_nanos(value),
            Self::Count => with_commas(value),
            Self::Bytes => format!("{} B", with_commas(value)),
            Self::MessagesPerSecond => format!("{}msg/s", with_prefix(value)),
            Self::BitsPerSecond => format!("{}b/s", with_prefix(value)),
        }
    }

    /// Parses a threshold's limit. A time must have its unit, since a bare `20` is ambiguous.
    pub fn parse(self, text: &str) -> Result<f64, String> {
        const TIMES: &[(&str, i32)] = &[
            ("ns", 0),
            ("us", 3),
            ("µs", 3),
            ("μs", 3),
            ("ms", 6),
            ("s", 9),
        ];
        const PREFIXES: &[(&str, i32)] = &[
            ("k", 3),
            ("K", 3),
            ("M", 6),
            ("G", 9),
            ("g", 9),
            ("T", 12),
            ("", 0),
        ];
        let (scales, endings, example): (_, &[&str], _) = match self {
            Self::Bytes => return parse_size(text).map(|bytes| bytes as f64),
            Self::Nanoseconds => (
                TIMES,
                &[],
                "a time with its unit, such as 850ns, 20us or 1.5ms",
            ),
            Self::Count => (PREFIXES, &[], "a number, such as 0 or 10k"),
            Self::MessagesPerSecond => (
                PREFIXES,
                &["msg/s", "pps", "/s"],
                "messages a second, such as 2.5M",
            ),
            Self::BitsPerSecond => (
                PREFIXES,
                &["bit/s", "b/s", "bps", "/s"],
                "bits a second, such as 90G or 90Gb/s",
            ),
        };
        let text = text.trim();
        let text = endings
            .iter()
            .find_map(|ending| text.strip_suffix(ending))
            .unwrap_or(text);
        let value = scales.iter().find_map(|&(suffix, power)| {
            let number = text.strip_suffix(suffix)?.trim_end();
            // Parse with an exponent, because multiplying would make 1.1us slightly more than 1100.
            let exact = format!("{number}e{power}").parse::<f64>().ok();
            exact.or_else(|| Some(number.parse::<f64>().ok()? * 10f64.powi(power)))
        });
        value
            .filter(|value| value.is_finite())
            .ok_or_else(|| format!("expected {example}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_binary_and_counts_decimal() {
        for text in ["4096", "4k", "4K", "4KB", "4KiB", " 4 kib "] {
            assert_eq!(parse_size(text), Ok(4096), "{text}");
        }
        assert_eq!(parse_size("1.5M"), Ok(1_572_864));
        assert_eq!(parse_count("20M"), Ok(20_000_000));
        assert_eq!(parse_count("1e6"), Ok(1_000_000));
        assert_eq!(parse_count("100_000"), Ok(100_000));
        assert_eq!(parse_rate("2.5k/s"), Ok(2500.0));
        assert_eq!(parse_duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_duration("20us"), Ok(Duration::from_micros(20)));
        assert_eq!(
            parse_duration("1h30m 2.5 s"),
            Ok(Duration::from_millis(5_402_500))
        );
    }

    #[test]
    fn fractions_signs_and_overflows_are_refused() {
        for text in [
            "",
            "k",
            "-1",
            "+1",
            "0.5",
            "1.1.1",
            "4x",
            "18446744073709551616",
            "99999999999T",
            "1e99",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
            assert!(parse_count(text).is_err(), "{text}");
        }
        for text in ["0", "-5", "nan", "inf", "1e400"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
        for text in [
            "-1",
            "nan",
            "1e30",
            "5 parsecs",
            "1000years",
            "",
            "1h 30",
            "18446744073709551615s 500ms 500ms",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(format_size(0), "0 B");
        assert_eq!(format_size(8 << 20), "8 MiB");
        assert_eq!(format_size(1536), "1.50 KiB");
        assert_eq!(format_nanos(999.6), "1.00 us");
        assert_eq!(format_nanos(-20_140_000.0), "-20.1 ms");
    }

    #[test]
    fn limits_are_read_in_their_unit() {
        assert_eq!(Unit::Nanoseconds.parse("1.1us"), Ok(1100.0));
        assert_eq!(Unit::Nanoseconds.parse("-2 ms"), Ok(-2e6));
        assert_eq!(Unit::BitsPerSecond.parse("90Gb/s"), Ok(9e10));
        assert_eq!(Unit::MessagesPerSecond.parse("1e6"), Ok(1e6));
        assert!(Unit::Nanoseconds.parse("20").is_err());
        assert!(
            Unit::BitsPerSecond.parse("10GB/s").is_err(),
            "bytes are not bits"
        );
        assert!(Unit::Count.parse("nan").is_err());
    }

    #[test]
    fn figures_are_rounded_for_reading() {
        assert_eq!(Unit::BitsPerSecond.format(999.7e6), "1.00 Gb/s");
        assert_eq!(Unit::MessagesPerSecond.format(0.5), "0.500 msg/s");
        assert_eq!(Unit::MessagesPerSecond.format(0.0), "0 msg/s");
        let counts =
            [0.0, 999.0, 1000.0, -123_456.0, 1_234_567.0].map(|count| Unit::Count.format(count));
        assert_eq!(counts, ["0", "999", "1,000", "-123,456", "1,234,567"]);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn no_text_panics_a_parser(text in "[0-9.eE_+-]{0,24}[a-zA-Zµ/ ]{0,4}|\\PC{0,12}") {
            let _ = (parse_size(&text), parse_count(&text), parse_duration(&text));
            prop_assert!(parse_rate(&text).map_or(true, |rate| rate > 0.0 && rate.is_finite()));
        }

        #[test]
        fn every_whole_number_reads_back_exactly(number: u64) {
            prop_assert_eq!(parse_count(&number.to_string()), Ok(number));
            prop_assert_eq!(parse_size(&format!("{}k", number >> 10)), Ok(number >> 10 << 10));
        }
    }
}
