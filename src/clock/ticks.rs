//! Raw readings of a host's clock. The polling loop handles only these, never nanoseconds.

use std::ops::{Add, AddAssign};

use serde::{Deserialize, Serialize};

/// A reading of the clock of the end that made a recording. [`super::HostScale`] converts it to nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticks(pub u64);

/// The server's [`Ticks`], as the client gets them in the echo of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerTicks(pub u64);

/// A length of time in [`Ticks`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TickSpan(pub i64);

impl Ticks {
    /// The number of high bits that journals leave out. Differences stay correct for 7 years at 5
    /// GHz.
    pub const SPARE_BITS: u32 = 3;

    /// The time from `earlier` to this reading, ignoring the spare bits. Negative if `earlier` is
    /// later.
    #[inline]
    pub fn since(self, earlier: Self) -> TickSpan {
        TickSpan((self.0.wrapping_sub(earlier.0) << Self::SPARE_BITS) as i64 >> Self::SPARE_BITS)
    }

    /// Like [`Ticks::since`] but in fewer instructions. Both readings must still have their high
    /// bits, so neither may come from a journal.
    #[inline(always)]
    pub fn since_reading(self, earlier: Self) -> TickSpan {
        TickSpan(self.0.wrapping_sub(earlier.0) as i64)
    }
}

impl Add<TickSpan> for Ticks {
    type Output = Self;

    #[inline]
    fn add(self, span: TickSpan) -> Self {
        Self(self.0.saturating_add_signed(span.0))
    }
}

impl TickSpan {
    pub const ZERO: Self = Self(0);
}

impl AddAssign for TickSpan {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}
