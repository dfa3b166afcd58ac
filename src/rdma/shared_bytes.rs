//! Copies bytes to and from memory that is shared with the NIC and with other threads.
//!
//! Every access is a relaxed atomic one of a whole word, so a race gives stale bytes and not undefined behaviour. It is
//! the CQE that says when the bytes are complete.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const WORD_BYTES: usize = 8;

/// How many of `length` bytes at `offset` lie before the first word boundary.
fn head_length(offset: usize, length: usize) -> usize {
    (offset.next_multiple_of(WORD_BYTES) - offset).min(length)
}

pub fn read(words: &[AtomicU64], offset: usize, bytes: &mut [u8]) {
    let read_part = |offset: usize, part: &mut [u8]| {
        if !part.is_empty() {
            let word = words[offset / WORD_BYTES].load(Relaxed).to_ne_bytes();
            part.copy_from_slice(&word[offset % WORD_BYTES..][..part.len()]);
        }
    };
    let (head, rest) = bytes.split_at_mut(head_length(offset, bytes.len()));
    read_part(offset, head);
    let first_word = offset.div_ceil(WORD_BYTES);
    let (whole, tail) = rest.as_chunks_mut();
    for (word, bytes) in words[first_word..][..whole.len()].iter().zip(&mut *whole) {
        *bytes = word.load(Relaxed).to_ne_bytes();
    }
    read_part((first_word + whole.len()) * WORD_BYTES, tail);
}

pub fn write(words: &[AtomicU64], offset: usize, bytes: &[u8]) {
    // The rest of a partly written word may belong to a receive that the NIC is filling, so it must not be overwritten.
    let write_part = |offset: usize, part: &[u8]| {
        if !part.is_empty() {
            let merge = |word: u64| {
                let mut merged = word.to_ne_bytes();
                merged[offset % WORD_BYTES..][..part.len()].copy_from_slice(part);
                Some(u64::from_ne_bytes(merged))
            };
            // This cannot fail, because `merge` always returns `Some`.
            let _ = words[offset / WORD_BYTES].fetch_update(Relaxed, Relaxed, merge);
        }
    };
    let (head, rest) = bytes.split_at(head_length(offset, bytes.len()));
    write_part(offset, head);
    let first_word = offset.div_ceil(WORD_BYTES);
    let (whole, tail) = rest.as_chunks();
    for (word, &bytes) in words[first_word..][..whole.len()].iter().zip(whole) {
        word.store(u64::from_ne_bytes(bytes), Relaxed);
    }
    write_part((first_word + whole.len()) * WORD_BYTES, tail);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_is_copied_exactly_and_its_neighbours_are_left_alone() {
        for offset in 0..=32 {
            for length in 0..=32 - offset {
                let words = [const { AtomicU64::new(u64::MAX) }; 4];
                let bytes: Vec<u8> = (0..length as u8).collect();
                write(&words, offset, &bytes);
                let mut expected = [0xff; 32];
                expected[offset..][..length].copy_from_slice(&bytes);
                assert_eq!(
                    words
                        .each_ref()
                        .map(|word| word.load(Relaxed).to_ne_bytes())
                        .concat(),
                    expected
                );
                let mut found = vec![0; length];
                read(&words, offset, &mut found);
                assert_eq!(found, bytes);
            }
        }
    }
}
