//! What each end observed beside its messages: its stalls, its waits and its device's counters.
//!
//! An end records this on its own clock. The summary's JSON holds it on the run's timeline, so that
//! `report` finds the same incidents as the run did.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::period_set::clamp_time;
use crate::choice::choice;
use crate::clock::{Clock, Nanos, RunTimeline};
use crate::plan::Side;

/// The most entries in one list. A peer's longer lists are cut to this.
const MAX_EVIDENCE_ENTRIES: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Period<C = RunTimeline> {
    pub start_ns: Nanos<C>,
    pub duration_ns: i64,
}

impl<C: Clock> Period<C> {
    pub fn between(start: Nanos<C>, end: Nanos<C>) -> Self {
        Self {
            start_ns: start,
            duration_ns: end - start,
        }
    }

    /// The period as plain numbers that cannot overflow, whatever a peer or a file said.
    pub fn range(&self) -> Range<i64> {
        let start = clamp_time(self.start_ns.get());
        start..clamp_time(start.saturating_add(self.duration_ns.max(0)))
    }

    fn placed<D: Clock>(&self, place: &impl Fn(Nanos<C>) -> Nanos<D>) -> Period<D> {
        let range = self.range();
        Period::between(place(Nanos::new(range.start)), place(Nanos::new(range.end)))
    }
}

/// All the periods of one kind that lasted at least `min_ns`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct PeriodList<C = RunTimeline> {
    pub min_ns: i64,
    pub periods: Vec<Period<C>>,
}

impl<C: Clock> PeriodList<C> {
    pub fn ranges(&self) -> impl Iterator<Item = Range<i64>> + '_ {
        self.periods.iter().map(Period::range)
    }

    fn placed<D: Clock>(&self, place: &impl Fn(Nanos<C>) -> Nanos<D>) -> PeriodList<D> {
        PeriodList {
            min_ns: self.min_ns,
            periods: map_bounded(&self.periods, |period| period.placed(place)),
        }
    }
}

choice! {
    /// Where a polling thread was while it did not poll.
    StallKind {
        /// It was ready to run, and other tasks had its core.
        CoreWait = "core-wait",
        /// It was stopped, blocked, or woken late.
        OffCpu = "off-cpu",
        /// It kept its core: it was in the driver or in an interrupt handler, or a hypervisor had
        /// paused the core.
        OnCpu = "on-cpu",
        Unknown = "unknown",
    }
}

impl StallKind {
    pub fn is_off_cpu(self) -> bool {
        matches!(self, Self::CoreWait | Self::OffCpu)
    }
}

/// A period in which a polling thread neither polled nor slept by choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct HostStall<C = RunTimeline> {
    #[serde(flatten)]
    pub period: Period<C>,
    pub kind: StallKind,
}

/// One polling thread. Of `n` threads, thread `i` serves the connections `i`, `i + n` and so on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct ThreadEvidence<C = RunTimeline> {
    /// Whether it sleeps on a completion channel when it has nothing to do.
    pub sleeps: bool,
    /// Every stall of at least this length is listed. Missing if that holds for no length.
    pub min_stall_ns: Option<i64>,
    pub stalls: Vec<HostStall<C>>,
    /// When one of its connections could not post for lack of credits.
    pub credit_waits: PeriodList<C>,
    /// When its polls of the receive CQ kept coming back full.
    pub backlogs: PeriodList<C>,
}

/// The counters that rose between two readings, and by how much.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct CounterSample<C = RunTimeline> {
    #[serde(flatten)]
    pub period: Period<C>,
    pub rises: BTreeMap<String, u64>,
}

/// One end's evidence. The server's comes from the network and is not trusted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Evidence<C = RunTimeline> {
    pub side: Side,
    /// The time that the evidence covers.
    pub watched: Period<C>,
    pub threads: Vec<ThreadEvidence<C>>,
    /// Every counter that was read, whether it rose or not.
    pub counter_names: Vec<String>,
    /// Only the samples in which a counter rose.
    pub counters: Vec<CounterSample<C>>,
}

fn map_bounded<T, U>(list: &[T], convert: impl Fn(&T) -> U) -> Vec<U> {
    list.iter()
        .take(MAX_EVIDENCE_ENTRIES)
        .map(convert)
        .collect()
}

impl<C: Clock> Evidence<C> {
    /// The same evidence on another clock, as that of `side`.
    pub(super) fn placed<D: Clock>(
        &self,
        side: Side,
        place: impl Fn(Nanos<C>) -> Nanos<D>,
    ) -> Evidence<D> {
        let thread = |thread: &ThreadEvidence<C>| ThreadEvidence {
            sleeps: thread.sleeps,
            min_stall_ns: thread.min_stall_ns,
            stalls: map_bounded(&thread.stalls, |stall| HostStall {
                period: stall.period.placed(&place),
                kind: stall.kind,
            }),
            credit_waits: thread.credit_waits.placed(&place),
            backlogs: thread.backlogs.placed(&place),
        };
        Evidence {
            side,
            watched: self.watched.placed(&place),
            threads: map_bounded(&self.threads, thread),
            counter_names: map_bounded(&self.counter_names, String::clone),
            counters: map_bounded(&self.counters, |sample| CounterSample {
                period: sample.period.placed(&place),
                rises: sample.rises.clone(),
            }),
        }
    }
}
