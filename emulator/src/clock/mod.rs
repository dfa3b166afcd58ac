//! True time, and the NIC clock and timestamps that are derived from it.

mod host_drift;

use std::sync::LazyLock;

use self::host_drift::REAL_CLOCK_GETTIME;
use crate::profile::TimestampKind;
use crate::settings::SETTINGS;
use crate::shared::cqe::Cqe;

pub const NEVER: u64 = u64::MAX;
pub const SECOND: u64 = 1_000_000_000;

pub static CLOCK: LazyLock<NicClock> = LazyLock::new(NicClock::start);

/// True time: CLOCK_MONOTONIC_RAW in nanoseconds, which all processes share.
pub fn now() -> u64 {
    read(libc::CLOCK_MONOTONIC_RAW)
}

fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { REAL_CLOCK_GETTIME(clock, &mut time) };
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

pub struct NicClock {
    started: u64,
    ticks_at_start: u64,
    millihertz: i128,
    wallclock_at_start: u64,
    timestamp_kind: TimestampKind,
    pub mask: u64,
}

impl NicClock {
    fn start() -> Self {
        let profile = &SETTINGS.profile;
        let (before, real_time, after) = (0..10)
            .map(|_| (now(), read(libc::CLOCK_REALTIME), now()))
            .min_by_key(|(before, _, after)| after - before)
            .expect("there are ten readings");
        Self {
            started: before.midpoint(after),
            ticks_at_start: SETTINGS.clock_start,
            millihertz: (profile.clock_khz as f64 * (1e6 + profile.clock_drift_ppm)) as i128,
            wallclock_at_start: real_time.wrapping_add_signed(SETTINGS.wallclock_offset_ns),
            timestamp_kind: profile.timestamp_kind,
            mask: ((1u128 << profile.clock_bits) - 1) as u64,
        }
    }

    /// The free-running counter, unmasked as a clock query returns it.
    pub fn ticks(&self, time: u64) -> u64 {
        let elapsed = i128::from(time) - i128::from(self.started);
        self.ticks_at_start
            .wrapping_add((elapsed * self.millihertz / (1000 * i128::from(SECOND))) as u64)
    }

    pub fn timestamp(&self, completion: &Cqe) -> u64 {
        let ticks = self.ticks(completion.due);
        self.mask
            & match self.timestamp_kind {
                TimestampKind::RoundTrip => {
                    u64::from(completion.round_trip_ns) / 800 + completion.due % 3
                }
                TimestampKind::TicksWithLateCarry if ticks & 0xffff == 0 => {
                    ticks.wrapping_sub(0x1_0000)
                }
                _ => ticks,
            }
    }

    pub fn wallclock(&self, completion: &Cqe) -> u64 {
        let time = self
            .wallclock_at_start
            .wrapping_add(completion.due.wrapping_sub(self.started));
        match self.timestamp_kind {
            TimestampKind::RoundTrip => self.timestamp(completion) * 1000,
            TimestampKind::PackedRealTime => ((time / SECOND) << 32) | (time % SECOND),
            _ => time,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock(timestamp_kind: TimestampKind, bits: u32) -> NicClock {
        let started = SECOND;
        let millihertz = 1_000_100_000_000;
        let mask = (1 << bits) - 1;
        NicClock {
            started,
            ticks_at_start: 0xffff,
            millihertz,
            wallclock_at_start: 7 * SECOND,
            timestamp_kind,
            mask,
        }
    }

    fn at(due: u64) -> Cqe {
        Cqe {
            due,
            ..Cqe::default()
        }
    }

    #[test]
    fn ticks_drift_and_stamps_wrap() {
        let clock = clock(TimestampKind::Ticks, 32);
        assert_eq!(clock.ticks(11 * SECOND), 0xffff + 10_001_000_000);
        assert_eq!(
            clock.timestamp(&at(11 * SECOND)),
            0xffff + 10_001_000_000 - (2 << 32)
        );
    }

    #[test]
    fn a_late_carry_makes_one_stamp_early() {
        let clock = clock(TimestampKind::TicksWithLateCarry, 48);
        assert_eq!(
            [0, 1, 2].map(|ns| clock.timestamp(&at(SECOND + ns))),
            [0xffff, 0, 0x1_0001]
        );
    }

    #[test]
    fn real_time_is_packed() {
        assert_eq!(
            clock(TimestampKind::PackedRealTime, 63).wallclock(&at(2 * SECOND + 5)),
            (8 << 32) | 5
        );
    }
}
