//! Combines what a polling thread saw of itself with what was seen of it, into one list of stalls.

use std::ops::Range;
use std::time::Duration;

use super::thread_watch::{CpuLoss, Observations};
use super::{LogLimits, PeriodLog};
use crate::clock::{HostNs, HostScale, Monotonic};
use crate::trace::{HostStall, Period, PeriodSet, StallKind, ThreadEvidence, overlap_ns};

/// All that was logged about one polling thread.
pub struct ThreadLogs {
    pub sleeps: bool,
    /// Between two clock readings of the loop, with no sleep between them.
    pub gaps: PeriodLog,
    /// From the end of a sleep's timeout until the thread ran.
    pub late_wakeups: PeriodLog,
    pub credit_waits: PeriodLog,
    pub backlogs: PeriodLog,
    pub observations: Option<Observations>,
}

fn nanos(time: Duration) -> i64 {
    time.as_nanos() as i64
}

fn with_kinds(
    stalls: &PeriodSet,
    kind_of: impl Fn(&Range<i64>) -> StallKind,
) -> Vec<HostStall<Monotonic>> {
    let stall = |period: &Range<i64>| HostStall {
        period: Period::between(HostNs::new(period.start), HostNs::new(period.end)),
        kind: kind_of(period),
    };
    stalls.periods().iter().map(stall).collect()
}

/// Where a thread that busy-polls was during `gap`. CPU time is sampled more coarsely than gaps
/// are, so the time that the samples around the gap lost is set against all gaps in them.
fn kind_of_gap(
    gap: &Range<i64>,
    gaps: &PeriodSet,
    losses: &[(Range<i64>, &CpuLoss)],
    min_loss: Duration,
) -> StallKind {
    let around = || {
        losses
            .iter()
            .filter(|(sample, _)| overlap_ns(sample, gap) > 0)
    };
    let off_cpu_ns: i64 = around().map(|(_, loss)| nanos(loss.off_cpu)).sum();
    let core_wait_ns: i64 = around().map(|(_, loss)| nanos(loss.core_wait)).sum();
    let gaps_ns: i64 = around().map(|(sample, _)| gaps.total_within(sample)).sum();
    let length_ns = gap.end - gap.start;
    if 2 * core_wait_ns >= gaps_ns.max(length_ns) {
        StallKind::CoreWait
    } else if 2 * off_cpu_ns >= gaps_ns.max(length_ns) {
        StallKind::OffCpu
    } else if 2 * off_cpu_ns.max(nanos(min_loss)) <= length_ns {
        StallKind::OnCpu
    } else {
        StallKind::Unknown
    }
}

impl ThreadLogs {
    /// What was logged about one thread in several periods, as if in one.
    pub fn merged(all: &[&Self], limits: LogLimits) -> Self {
        let merged = |log: fn(&Self) -> &PeriodLog| {
            PeriodLog::merged(all.iter().map(|logs| log(logs)), limits)
        };
        let observations = all.iter().filter_map(|logs| logs.observations.as_ref());
        Self {
            sleeps: all.iter().any(|logs| logs.sleeps),
            gaps: merged(|logs| &logs.gaps),
            late_wakeups: merged(|logs| &logs.late_wakeups),
            credit_waits: merged(|logs| &logs.credit_waits),
            backlogs: merged(|logs| &logs.backlogs),
            observations: Observations::merged(observations, limits),
        }
    }

    pub fn to_evidence(&self, scale: &HostScale) -> ThreadEvidence<Monotonic> {
        let gaps = self.gaps.to_list(scale);
        let late_wakeups = self.late_wakeups.to_list(scale);
        // The loop ran between two gaps that touch, so they must not be joined into one stall.
        let apart = || gaps.ranges().map(|gap| gap.start..gap.end - 1);
        let seen_by_itself = || apart().chain(late_wakeups.ranges());
        let (min_stall_ns, stalls) = match &self.observations {
            None => (
                (!self.sleeps).then_some(gaps.min_ns),
                with_kinds(&seen_by_itself().collect(), |_| StallKind::Unknown),
            ),
            Some(Observations::Poller { losses, min_loss }) => {
                let stalls: PeriodSet = seen_by_itself().collect();
                let on_host_clock =
                    |loss: &CpuLoss| scale.ns(loss.start).get()..scale.ns(loss.end).get();
                let losses: Vec<_> = losses
                    .iter()
                    .map(|loss| (on_host_clock(loss), loss))
                    .collect();
                let kind_of = |gap: &_| kind_of_gap(gap, &stalls, &losses, *min_loss);
                (Some(gaps.min_ns), with_kinds(&stalls, kind_of))
            }
            Some(Observations::Sleeper {
                core_waits,
                pauses,
                interval,
            }) => {
                let (core_waits, pauses) = (core_waits.to_list(scale), pauses.to_list(scale));
                let seen_outside = || core_waits.ranges().chain(pauses.ranges());
                let waiting: PeriodSet = core_waits.ranges().collect();
                let off_cpu: PeriodSet = seen_outside().chain(late_wakeups.ranges()).collect();
                let kind_of = |stall: &Range<i64>| {
                    let is_mostly =
                        |set: &PeriodSet| 2 * set.total_within(stall) >= stall.end - stall.start;
                    if is_mostly(&waiting) {
                        StallKind::CoreWait
                    } else if is_mostly(&off_cpu) {
                        StallKind::OffCpu
                    } else {
                        StallKind::Unknown
                    }
                };
                let minimums = [
                    gaps.min_ns,
                    core_waits.min_ns,
                    pauses.min_ns + nanos(*interval),
                ];
                let stalls = seen_by_itself().chain(seen_outside()).collect();
                (minimums.into_iter().max(), with_kinds(&stalls, kind_of))
            }
        };
        ThreadEvidence {
            sleeps: self.sleeps,
            min_stall_ns,
            stalls,
            credit_waits: self.credit_waits.to_list(scale),
            backlogs: self.backlogs.to_list(scale),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{TickSpan, Ticks};
    use crate::engine::evidence::LogLimits;

    #[test]
    fn slow_rounds_of_the_loop_are_not_one_long_stall() {
        let log = || {
            PeriodLog::new(LogLimits {
                entries: 8,
                min: TickSpan(10),
            })
        };
        let mut gaps = log();
        gaps.offer(Ticks(100), Ticks(200));
        gaps.offer(Ticks(200), Ticks(300));
        let logs = ThreadLogs {
            sleeps: false,
            gaps,
            late_wakeups: log(),
            credit_waits: log(),
            backlogs: log(),
            observations: None,
        };
        let evidence = logs.to_evidence(&HostScale {
            start: Default::default(),
            ns_per_tick: 1.0,
        });
        assert_eq!(evidence.stalls.len(), 2);
    }

    #[test]
    fn a_gap_is_placed_by_the_cpu_time_that_its_sample_lost() {
        const MS: i64 = 1_000_000;
        let kind = |others_ms: i64, off_cpu_ms, core_wait_ms| {
            let gap = 10 * MS..30 * MS;
            let gaps = [gap.clone(), 40 * MS..(40 + others_ms) * MS];
            let loss = CpuLoss {
                start: Ticks(0),
                end: Ticks(0),
                off_cpu: Duration::from_millis(off_cpu_ms),
                core_wait: Duration::from_millis(core_wait_ms),
            };
            let losses = [(0..100 * MS, &loss)];
            kind_of_gap(&gap, &gaps.into_iter().collect(), &losses, Duration::ZERO)
        };
        assert_eq!(kind(0, 20, 19), StallKind::CoreWait);
        assert_eq!(kind(0, 20, 1), StallKind::OffCpu);
        assert_eq!(kind(0, 1, 1), StallKind::OnCpu);
        // The lost time may have been in the other gap.
        assert_eq!(kind(50, 20, 20), StallKind::Unknown);
    }
}
