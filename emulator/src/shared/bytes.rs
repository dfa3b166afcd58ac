//! Copies and compares small payloads inline. A call to `memcpy` would make the caller save its registers.

use self::chunk::{differences, is_zero};

#[inline(always)]
pub fn prefetch_for_writing(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which cannot fault.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: these instructions cannot fault, and every x86-64 processor has them.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`], except that the pointers may be null if `len` is 0.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: every piece lies inside the `len` bytes. The last may overlap the one before.
    unsafe {
        macro_rules! pieces {
            ($size:literal at $($offset:expr),*) => {{
                $(to.add($offset).cast::<[u8; $size]>().write(from.add($offset).cast::<[u8; $size]>().read());)*
            }};
        }
        match len {
            32.. => {
                pieces!(32 at 0, len - 32);
                let mut offset = 32;
                while len > 64 && offset < len - 32 {
                    pieces!(32 at offset);
                    // Keeps the compiler from turning the loop back into a call.
                    offset += std::hint::black_box(32);
                }
            }
            16.. => pieces!(16 at 0, len - 16),
            8.. => pieces!(8 at 0, len - 8),
            4.. => pieces!(4 at 0, len - 4),
            1.. => pieces!(1 at 0, len / 2, len - 1),
            0 => {}
        }
    }
}

/// # Safety
/// Both point to `len` bytes, and `len` is at least 32.
#[inline(always)]
pub unsafe fn are_equal(one: *const u8, other: *const u8, len: usize) -> bool {
    // SAFETY: every piece lies inside the `len` bytes.
    let differs_at = |offset| unsafe { differences(one.add(offset), other.add(offset)) };
    let ends = [0, 16, len - 32, len - 16].map(differs_at);
    is_zero(ends)
        && (len <= 64
            || (1..(len - 1) / 32)
                .all(|piece| is_zero([0, 16].map(|half| differs_at(32 * piece + half)))))
}

#[cfg(target_arch = "x86_64")]
mod chunk {
    use std::arch::x86_64::*;

    /// # Safety
    /// Both point to 16 bytes.
    #[inline(always)]
    pub unsafe fn differences(one: *const u8, other: *const u8) -> __m128i {
        // SAFETY: the caller's promise, and every x86-64 processor has SSE2.
        unsafe { _mm_xor_si128(_mm_loadu_si128(one.cast()), _mm_loadu_si128(other.cast())) }
    }

    #[inline(always)]
    pub fn is_zero<const N: usize>(pieces: [__m128i; N]) -> bool {
        // SAFETY: these instructions cannot fault, and every x86-64 processor has them.
        unsafe {
            let any = pieces
                .into_iter()
                .fold(_mm_setzero_si128(), |any, piece| _mm_or_si128(any, piece));
            _mm_movemask_epi8(_mm_cmpeq_epi8(any, _mm_setzero_si128())) == 0xffff
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod chunk {
    /// # Safety
    /// Both point to 16 bytes.
    pub unsafe fn differences(one: *const u8, other: *const u8) -> u128 {
        // SAFETY: the caller's promise.
        unsafe { one.cast::<u128>().read_unaligned() ^ other.cast::<u128>().read_unaligned() }
    }

    pub fn is_zero<const N: usize>(pieces: [u128; N]) -> bool {
        pieces == [0; N]
    }
}
