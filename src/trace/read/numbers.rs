//! Parses whole numbers in the forms that spreadsheets, pandas and R write them.

use super::Flaw;

/// Beyond this, floating point skips whole numbers.
const EXACT_IN_FLOAT: i128 = 1 << 53;
/// What pandas, R, DuckDB and spreadsheets write for an empty cell.
const BLANKS: [&str; 8] = ["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"];
const GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '’', '_'];

/// `None` for an empty cell. `delimiter` tells whether a comma could be a decimal mark.
pub(super) fn whole_number(cell: &[u8], delimiter: u8) -> Result<Option<i128>, Flaw> {
    let text = str::from_utf8(cell).map_err(|_| Flaw::NotWhole)?.trim();
    match plain_number(text.as_bytes()) {
        Some(number) => Ok(Some(number.into())),
        None => rewritten_number(text, delimiter),
    }
}

const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);

/// The number that eight bytes spell, if they are all digits. The first is the word's lowest byte.
#[inline(always)]
fn eight_digits(word: u64) -> Option<u64> {
    let digits = word ^ ZEROS;
    // A byte above 9 has its top bit set already, or gets it from the sum.
    let too_large = digits | digits.wrapping_add(u64::from_ne_bytes([0x80 - 10; 8]));
    if too_large & u64::from_ne_bytes([0x80; 8]) != 0 {
        return None;
    }
    let pairs = (digits.wrapping_mul((10 << 8) + 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul((100 << 16) + 1) >> 16) & 0x0000_ffff_0000_ffff;
    Some(fours.wrapping_mul((10_000 << 32) + 1) >> 32)
}

/// [`eight_digits`] for the word's first `count` bytes, which are from 1 to 8.
#[inline(always)]
fn first_digits(word: u64, count: usize) -> Option<u64> {
    eight_digits(((word ^ ZEROS) << (8 * (8 - count))) ^ ZEROS)
}

/// A cell of 1 to 19 digits and nothing else, which cannot overflow.
#[inline(always)]
pub(super) fn plain_number(cell: &[u8]) -> Option<u64> {
    const E8: u64 = 100_000_000;
    let digit =
        |at: usize| Some(u64::from(cell[at]).wrapping_sub(b'0'.into())).filter(|&it| it < 10);
    let four = |at: usize| Some(u64::from(u32::from_le_bytes(*cell[at..].first_chunk()?)));
    let eight = |at: usize| Some(u64::from_le_bytes(*cell[at..].first_chunk()?));
    match cell.len() {
        1 => digit(0),
        2 => Some(10 * digit(0)? + digit(1)?),
        3 => Some(100 * digit(0)? + 10 * digit(1)? + digit(2)?),
        length @ 4..=8 => first_digits(four(0)? | four(length - 4)? << (8 * (length - 4)), length),
        length @ 9..=16 => {
            Some(E8 * first_digits(eight(0)?, length - 8)? + eight_digits(eight(length - 8)?)?)
        }
        length @ 17..=19 => {
            let high =
                E8 * first_digits(eight(0)?, length - 16)? + eight_digits(eight(length - 16)?)?;
            Some(E8 * high + eight_digits(eight(length - 8)?)?)
        }
        _ => None,
    }
}

fn rewritten_number(text: &str, delimiter: u8) -> Result<Option<i128>, Flaw> {
    if BLANKS.iter().any(|blank| text.eq_ignore_ascii_case(blank)) {
        return Ok(None);
    }
    let (sign, size) = match text.strip_prefix(['-', '−']) {
        Some(size) => (-1, size),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let size = match size.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => scientific(size, mantissa, exponent)?,
        None => positional(size, delimiter)?,
    };
    Ok(Some(sign * size))
}

fn digits(text: &str) -> Result<i128, Flaw> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(Flaw::NotWhole);
    }
    text.parse().map_err(|_| Flaw::OutOfRange)
}

fn from_float(number: i128) -> Result<i128, Flaw> {
    if number < EXACT_IN_FLOAT {
        Ok(number)
    } else {
        Err(Flaw::Rounded)
    }
}

/// The number, if it is in groups of three digits around `mark`.
fn grouped(text: &str, mark: char) -> Option<i128> {
    let (first, rest) = text.split_once(mark)?;
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.split(mark).all(|group| group.len() == 3);
    is_grouped.then(|| digits(&text.replace(mark, "")).ok())?
}

fn positional(text: &str, delimiter: u8) -> Result<i128, Flaw> {
    let whole = |text: &str, decimal_mark: Option<char>| {
        let marks = GROUP_MARKS
            .into_iter()
            .chain(['.', ','])
            .filter(|&mark| Some(mark) != decimal_mark);
        digits(text).or_else(|flaw| {
            marks
                .into_iter()
                .find_map(|mark| grouped(text, mark))
                .ok_or(flaw)
        })
    };
    let Some(at) = text.rfind(['.', ',']) else {
        return whole(text, None);
    };
    let before = &text[..at];
    let mark = char::from(text.as_bytes()[at]);
    let after = &text[at + 1..];
    match grouped(text, mark) {
        Some(number) if before.contains(mark) || (mark == ',' && delimiter == b',') => Ok(number),
        Some(_) => Err(Flaw::Ambiguous),
        None if after.bytes().all(|digit| digit == b'0') => from_float(whole(before, Some(mark))?),
        None => Err(Flaw::NotWhole),
    }
}

fn scientific(text: &str, mantissa: &str, exponent: &str) -> Result<i128, Flaw> {
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let significand = digits(&format!("{whole}{fraction}"))?;
    let exponent =
        i64::from(exponent.parse::<i16>().map_err(|_| Flaw::NotWhole)?) - fraction.len() as i64;
    let scale = 10i128
        .checked_pow(exponent.unsigned_abs() as u32)
        .ok_or(Flaw::OutOfRange)?;
    if exponent <= 0 {
        return if significand % scale == 0 {
            from_float(significand / scale)
        } else {
            Err(Flaw::NotWhole)
        };
    }
    // The exponent hides the last digits, so the number was rounded. The exception is R, which
    // shortens round numbers, as in 1e+05.
    let number = from_float(significand.checked_mul(scale).ok_or(Flaw::OutOfRange)?)?;
    let is_shorthand =
        text.contains('e') && text.len() < number.to_string().len() && fraction.len() < 5;
    if is_shorthand {
        Ok(number)
    } else {
        Err(Flaw::Rounded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Option<i128>, Flaw> {
        whole_number(text.as_bytes(), b';')
    }

    #[test]
    fn exact_spellings_are_read() {
        let spellings = [
            "1200000",
            " +1200000 ",
            "1200000.0",
            "1200000,00",
            "1,200,000",
            "1.200.000,0",
            "1 200 000",
            "1.200000E+06",
        ];
        for text in spellings {
            assert_eq!(read(text), Ok(Some(1_200_000)), "{text}");
        }
        assert_eq!(read("1e+05"), Ok(Some(100_000)));
        assert_eq!(read("-35.0"), Ok(Some(-35)));
        assert_eq!(read("18446744073709551615"), Ok(Some(u64::MAX.into())));
        assert_eq!(whole_number(b"5,000", b','), Ok(Some(5000)));
        assert_eq!(read("NaN"), Ok(None));
    }

    #[test]
    fn a_plain_number_has_a_digit_in_every_place() {
        for length in 1..=19 {
            for (place, byte) in (0..length).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
                let mut cell = b"9876543210987654329"[..length].to_vec();
                cell[place] = byte;
                let expected = (u8::is_ascii_digit(&byte))
                    .then(|| str::from_utf8(&cell).unwrap().parse().unwrap());
                assert_eq!(plain_number(&cell), expected, "{cell:?}");
            }
        }
    }

    #[test]
    fn nothing_is_guessed() {
        for text in [
            "1.23457E+11",
            "1E+11",
            "1.23457e+06",
            "1.7e+18",
            "9007199254740993.0",
        ] {
            assert_eq!(read(text), Err(Flaw::Rounded), "{text}");
        }
        for text in ["5.000", "5,000", "12.345"] {
            assert_eq!(read(text), Err(Flaw::Ambiguous), "{text}");
        }
        for text in [
            "1.5", "12,34", "1,23,456", "0x10", "5 us", "--1", "-", ".", "1e-1", "#####", "inf",
        ] {
            assert_eq!(read(text), Err(Flaw::NotWhole), "{text}");
        }
    }
}
