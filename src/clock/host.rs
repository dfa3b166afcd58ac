//! The host's clock: the invariant cycle counter where there is one, scaled afterwards against
//! CLOCK_MONOTONIC_RAW, and otherwise that clock itself.

use std::sync::OnceLock;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::{HostNs, TickSpan, Ticks, UnixNs};

fn nanos(clock: ClockId) -> i64 {
    let time = clock_gettime(clock).expect("Linux has had this clock since 2008");
    time.tv_sec() * 1_000_000_000 + time.tv_nsec()
}

#[inline(never)]
fn monotonic_raw() -> u64 {
    nanos(ClockId::CLOCK_MONOTONIC_RAW) as u64
}

impl HostNs {
    pub fn now() -> Self {
        Self::new(monotonic_raw() as i64)
    }
}

impl UnixNs {
    pub fn now() -> Self {
        Self::new(nanos(ClockId::CLOCK_REALTIME))
    }
}

/// CLOCK_REALTIME as a plain number of nanoseconds, for writing to a file.
pub fn unix_now_ns() -> i64 {
    UnixNs::now().get()
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod counter {
    use std::arch::x86_64::{_mm_lfence, _rdtsc};
    use std::io::{BufRead, BufReader};

    pub const NAME: &str = "tsc";

    /// Asks the kernel instead of CPUID, because the kernel also withdraws the TSC as a clock
    /// source if the cores disagree.
    pub fn is_invariant() -> bool {
        let sources = std::fs::read_to_string(
            "/sys/devices/system/clocksource/clocksource0/available_clocksource",
        );
        let flags = std::fs::File::open("/proc/cpuinfo").ok().and_then(|file| {
            BufReader::new(file)
                .lines()
                .map_while(Result::ok)
                .find(|line| line.starts_with("flags"))
        });
        flags.is_some_and(|flags| flags.contains(" constant_tsc") && flags.contains(" nonstop_tsc"))
            && sources.ok().is_none_or(|sources| lists_tsc(&sources))
    }

    /// Compares whole names, since Hyper-V's `hyperv_clocksource_tsc_page` stays after the TSC is withdrawn.
    pub fn lists_tsc(sources: &str) -> bool {
        sources.split_whitespace().any(|source| source == NAME)
    }

    #[inline(always)]
    pub fn read() -> u64 {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        unsafe { _rdtsc() }
    }

    #[inline(always)]
    pub fn fence() {
        // SAFETY: as above.
        unsafe { _mm_lfence() }
    }
}

#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod counter {
    pub const NAME: &str = "cntvct";

    pub fn is_invariant() -> bool {
        true
    }

    #[inline(always)]
    pub fn read() -> u64 {
        let ticks;
        // SAFETY: Linux lets every process read the virtual counter.
        unsafe {
            std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags))
        };
        ticks
    }

    #[inline(always)]
    pub fn fence() {
        // SAFETY: a barrier has no preconditions.
        unsafe { std::arch::asm!("isb", options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod counter {
    pub const NAME: &str = "none";

    pub fn is_invariant() -> bool {
        false
    }

    pub fn read() -> u64 {
        unreachable!("this architecture has no counter")
    }

    pub fn fence() {}
}

#[derive(Clone, Copy, Debug)]
pub struct HostClock {
    has_counter: bool,
}

impl HostClock {
    pub fn get() -> Self {
        static HAS_COUNTER: OnceLock<bool> = OnceLock::new();
        Self {
            has_counter: *HAS_COUNTER.get_or_init(counter::is_invariant),
        }
    }

    pub fn name(self) -> &'static str {
        if self.has_counter {
            counter::NAME
        } else {
            "monotonic-raw"
        }
    }

    /// An unfenced reading. The CPU may take it slightly before earlier instructions finish, which
    /// is harmless before a post.
    #[inline(always)]
    pub fn read(self) -> Ticks {
        Ticks(if self.has_counter {
            counter::read()
        } else {
            monotonic_raw()
        })
    }

    /// A fenced reading. Without the fence, the CPU could take it before a poll has seen its CQE.
    #[inline(always)]
    pub fn read_ordered(self) -> Ticks {
        counter::fence();
        self.read()
    }

    /// Runs `inside` between two readings, fenced so that none of it executes outside them.
    pub fn bracket<T>(self, inside: impl FnOnce() -> T) -> (Ticks, T, Ticks) {
        let before = self.read_ordered();
        counter::fence();
        let value = inside();
        (before, value, self.read_ordered())
    }

    /// Reads the counter and CLOCK_MONOTONIC_RAW at the same moment, taking the narrowest of ten
    /// tries. If this were inlined, the tries would be unrolled and none would run from a warm
    /// cache.
    #[inline(never)]
    pub fn anchor(self) -> Anchor {
        let tries = (0..10).map(|_| self.bracket(monotonic_raw));
        let (before, ns, after) = tries
            .min_by_key(|&(before, _, after)| after.since(before))
            .expect("ten tries");
        let ticks = if self.has_counter {
            before + TickSpan(after.since(before).0.max(0) / 2)
        } else {
            Ticks(ns)
        };
        Anchor {
            ticks,
            ns: HostNs::new(ns as i64),
        }
    }

    /// Measures the counter's rate from `start` until now. Sleeps first if that interval is too
    /// short to give the rate to about 10 ppm.
    pub fn scale_since(self, start: Anchor) -> HostScale {
        const MIN_SPAN_NS: i64 = 2_000_000;
        let missing = MIN_SPAN_NS - (HostNs::new(monotonic_raw() as i64) - start.ns);
        if self.has_counter && missing > 0 {
            std::thread::sleep(Duration::from_nanos(missing as u64));
        }
        let end = self.anchor();
        let ns_per_tick = if self.has_counter {
            (end.ns - start.ns) as f64 / end.ticks.since(start.ticks).0 as f64
        } else {
            1.0
        };
        HostScale { start, ns_per_tick }
    }

    /// The cost of one ordered reading, in ticks. It takes the fastest of several rounds, to
    /// exclude preemption.
    pub fn read_cost(self) -> f64 {
        const READS: u32 = 64;
        let round = |_| {
            let (before, (), after) = self.bracket(|| {
                for _ in 0..READS {
                    std::hint::black_box(self.read_ordered());
                }
            });
            after.since(before)
        };
        (0..8).map(round).min().expect("eight rounds").0 as f64 / f64::from(READS + 1)
    }
}

/// One moment, in both the host's ticks and its CLOCK_MONOTONIC_RAW.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    pub ticks: Ticks,
    pub ns: HostNs,
}

/// Converts a host's ticks to its CLOCK_MONOTONIC_RAW.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostScale {
    pub start: Anchor,
    pub ns_per_tick: f64,
}

impl HostScale {
    #[inline]
    pub fn ns(&self, ticks: Ticks) -> HostNs {
        self.start.ns + (ticks.since(self.start.ticks).0 as f64 * self.ns_per_tick) as i64
    }

    /// Converts a span to nanoseconds. A negative span gives zero.
    pub fn span_ns(&self, span: TickSpan) -> u64 {
        (span.0 as f64 * self.ns_per_tick) as u64
    }

    pub fn span_ticks(&self, time: Duration) -> TickSpan {
        TickSpan((time.as_nanos() as f64 / self.ns_per_tick) as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaled_ticks_agree_with_the_kernels_clock() {
        let clock = HostClock::get();
        let start = clock.anchor();
        let before = monotonic_raw() as i64;
        let ticks = clock.read_ordered();
        let after = monotonic_raw() as i64;
        let scaled = clock.scale_since(start).ns(ticks).get();
        // An anchor's error is the time that a reading takes, which is microseconds under
        // emulation.
        assert!(
            (before - 100_000..=after + 100_000).contains(&scaled),
            "{before} {scaled} {after}"
        );
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_clock_source_that_only_has_tsc_in_its_name_is_not_the_tsc() {
        assert!(!counter::lists_tsc(
            "hyperv_clocksource_tsc_page acpi_pm \n"
        ));
        assert!(counter::lists_tsc("hyperv_clocksource_tsc_page tsc\n"));
    }

    #[test]
    fn ticks_without_their_spare_bits_convert_alike() {
        let scale = HostScale {
            start: Anchor {
                ticks: Ticks(u64::MAX - 1000),
                ns: HostNs::new(50),
            },
            ns_per_tick: 0.25,
        };
        assert_eq!(scale.ns(Ticks(u64::MAX - 600)).get(), 150);
        assert_eq!(scale.ns(Ticks((u64::MAX - 600) << 3 >> 3)).get(), 150);
        assert_eq!(scale.ns(Ticks(u64::MAX - 1100)).get(), 25);
    }
}
