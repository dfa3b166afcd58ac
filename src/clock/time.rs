//! Times in nanoseconds, each with the clock that it was read from.
//!
//! Two times can be subtracted or compared only if they are on the same clock. [`super::Fit`] maps one clock to another.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// A clock, as a type parameter.
pub trait Clock: Copy + Debug + Default + Ord {}

macro_rules! clocks {
    ($($(#[$doc:meta])* $clock:ident => $time:ident,)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $clock;

        impl Clock for $clock {}

        $(#[$doc])*
        pub type $time = Nanos<$clock>;
    )+};
}

clocks! {
    /// CLOCK_MONOTONIC_RAW of the end that made a recording.
    Monotonic => HostNs,
    /// The run's timeline: the client's CLOCK_MONOTONIC_RAW, counted from the run's start.
    RunTimeline => RunNs,
    /// CLOCK_REALTIME.
    Realtime => UnixNs,
    /// A NIC's counter, unwrapped and scaled at its advertised rate.
    NicNominal => NicNs,
}

/// A time on clock `C`. Its arithmetic wraps, since a peer can send any number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Nanos<C>(i64, #[serde(skip)] PhantomData<C>);

impl<C: Clock> Nanos<C> {
    #[inline]
    pub const fn new(nanos: i64) -> Self {
        Self(nanos, PhantomData)
    }

    /// The plain number of nanoseconds, for writing to a file.
    #[inline]
    pub const fn get(self) -> i64 {
        self.0
    }
}

/// The nanoseconds from `earlier` to this time.
impl<C: Clock> Sub for Nanos<C> {
    type Output = i64;

    #[inline]
    fn sub(self, earlier: Self) -> i64 {
        self.0.wrapping_sub(earlier.0)
    }
}

impl<C: Clock> Add<i64> for Nanos<C> {
    type Output = Self;

    #[inline]
    fn add(self, nanos: i64) -> Self {
        Self::new(self.0.wrapping_add(nanos))
    }
}

impl<C: Clock> Sub<i64> for Nanos<C> {
    type Output = Self;

    #[inline]
    fn sub(self, nanos: i64) -> Self {
        Self::new(self.0.wrapping_sub(nanos))
    }
}
