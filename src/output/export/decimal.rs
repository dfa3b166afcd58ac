//! Writes whole numbers eight digits at a time. `itoa` gives a slice of any length, and copying that
//! for each cell would cost more than making its digits.

const E8: u64 = 100_000_000;
const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);

/// A byte for each digit of a number below 10^8, with the first in the lowest. Each step divides
/// all the parts of the word at once, by multiplying with a reciprocal.
#[inline(always)]
fn eight_digits(number: u64) -> u64 {
    let number = number as u32;
    let fours = u64::from(number / 10_000) | u64::from(number % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let pairs = hundreds | (fours - 100 * hundreds) << 16;
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (pairs - 10 * tens) << 8
}

/// For a number from 1 to below 10^8.
#[inline(always)]
fn push_unpadded(number: u64, out: &mut Vec<u8>) {
    let digits = eight_digits(number);
    let zeros = digits.trailing_zeros() / 8;
    out.extend_from_slice(&((digits | ZEROS) >> (8 * zeros)).to_le_bytes());
    out.truncate(out.len() - zeros as usize);
}

#[inline(always)]
fn push_padded(number: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(&(eight_digits(number) | ZEROS).to_le_bytes());
}

#[inline(always)]
fn push_below_e8(number: u64, out: &mut Vec<u8>) {
    match number as u8 {
        digit if number < 10 => out.push(b'0' + digit),
        both if number < 100 => out.extend_from_slice(&[b'0' + both / 10, b'0' + both % 10]),
        _ => push_unpadded(number, out),
    }
}

#[inline(always)]
pub(super) fn push_decimal(number: u64, out: &mut Vec<u8>) {
    if number < E8 {
        return push_below_e8(number, out);
    }
    match number / E8 {
        high @ ..E8 => push_below_e8(high, out),
        high => push_long(high, out),
    }
    push_padded(number % E8, out);
}

#[cold]
fn push_long(number: u64, out: &mut Vec<u8>) {
    push_decimal(number, out);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_four_digits_in_any_place_are_written_as_the_standard_library_writes_them() {
        for scale in (0..5).map(|place| 10_000u64.pow(place)) {
            for number in (0..10_000).map(|digits| scale.saturating_mul(digits)) {
                for number in [number, number.saturating_sub(1)] {
                    let mut out = b"x".to_vec();
                    push_decimal(number, &mut out);
                    assert_eq!(out, format!("x{number}").as_bytes());
                }
            }
        }
    }
}
