//! Checks whether an end's NIC timestamps are valid, and converts them to its host's clock.
//!
//! A device can accept the timestamp flag and then return values that are not a clock. So the
//! stamps themselves are checked: a sample of them before any row is made, and then each one.

mod from_completions;
mod wall_clock;

pub(super) use self::from_completions::relate_by_messages;
pub(super) use self::wall_clock::realtime_fit;
use self::wall_clock::{WallClock, wall_clock};
use super::replay::{Completed, Outstanding, ReplayEvent};
use super::{NicClockInfo, Recording, WcStatus};
use crate::clock::{
    CountAtPoll, ElapsedCounter, HostNs, Located, Monotonic, NicCounter, NicFit, NicNs, NicTicks,
};
use crate::error::Result;
use crate::plan::Timestamps;

/// The error allowed beyond a stamp's own bound, for coarse clocks and for the unfenced reading
/// before a post.
const SLACK_NS: f64 = 1000.0;
const MAX_SAMPLES_PER_STREAM: usize = 512;

/// The interval in which a valid NIC stamp lies, on the host's clock.
#[derive(Clone, Copy)]
pub(super) struct StampRange {
    pub earliest_ns: HostNs,
    pub polled_ns: HostNs,
}

impl StampRange {
    #[inline]
    fn contains(self, stamp: Located<Monotonic>) -> bool {
        let slack = stamp.bound_ns + SLACK_NS;
        (self.earliest_ns - stamp.ns) as f64 <= slack && (stamp.ns - self.polled_ns) as f64 <= slack
    }

    #[inline]
    fn check(self, stamp: Located<Monotonic>) -> Option<Located<Monotonic>> {
        self.contains(stamp).then_some(stamp)
    }
}

#[derive(Clone)]
pub(super) enum Stamps {
    Unused,
    Counter(NicCounter, NicFit),
    /// The counter cannot be read. It has a fit if completions have related it to the host's clock.
    Elapsed(NicCounter, ElapsedCounter, Option<NicFit>),
    Wall(WallClock),
}

/// What is known from a stamp, which is nothing if it cannot be right.
#[derive(Default)]
pub(super) struct Stamp {
    pub located: Option<Located<Monotonic>>,
    pub elapsed: Option<NicNs>,
}

impl Stamps {
    /// Whether [`Stamps::convert`] counts the counter's wraps from one stamp to the next.
    pub fn counts_wraps(&self) -> bool {
        matches!(self, Self::Elapsed(..))
    }

    /// What [`Stamps::convert`] needs for all the completions of one poll.
    #[inline]
    pub fn count_at_poll(&self, polled_ns: HostNs) -> CountAtPoll {
        match self {
            Self::Counter(_, fit) | Self::Elapsed(_, _, Some(fit)) => fit.count_at_poll(polled_ns),
            Self::Unused | Self::Elapsed(_, _, None) | Self::Wall(_) => CountAtPoll::default(),
        }
    }

    #[inline(always)]
    pub fn convert(
        &mut self,
        completed: &Completed,
        range: StampRange,
        poll: CountAtPoll,
    ) -> Stamp {
        let ticks = NicTicks(completed.ticks);
        let wait = (range.polled_ns - range.earliest_ns) as f64;
        // If the counter may have wrapped before the poll, the stamp is ambiguous.
        let is_usable =
            |counter: &NicCounter, max_wait: f64| !counter.may_be_early(ticks) && wait <= max_wait;
        let mut stamp = Stamp::default();
        match self {
            Self::Counter(counter, fit) | Self::Elapsed(counter, _, Some(fit)) => {
                if is_usable(counter, fit.period_ns() * 0.9) {
                    stamp.located = range.check(fit.locate_before(ticks, poll));
                }
            }
            Self::Wall(wall) => stamp.located = range.check(wall.locate(completed.wallclock)),
            Self::Unused | Self::Elapsed(_, _, None) => {}
        }
        if let Self::Elapsed(counter, elapsed_counter, _) = self
            && is_usable(counter, counter.period_ns() * 0.45)
        {
            stamp.elapsed = Some(elapsed_counter.elapsed_ns(ticks, range.polled_ns));
        }
        stamp
    }

    /// The latest time at which a completion can have been stamped, if the NIC's counter shows that.
    /// A wall clock does not, since its bound comes from a sample.
    #[inline]
    pub fn latest_ns(&self, completed: &Completed, polled_ns: HostNs) -> Option<HostNs> {
        let (Self::Counter(counter, fit) | Self::Elapsed(counter, _, Some(fit))) = self else {
            return None;
        };
        let ticks = NicTicks(completed.ticks);
        (!counter.may_be_early(ticks) && !fit.was_contradicted())
            .then(|| fit.latest_ns(ticks, polled_ns))
    }
}

struct StampSample {
    completed: Completed,
    range: StampRange,
    starts_stream: bool,
}

/// Collects the first successful completions of some streams, spread evenly over the recording.
fn samples(recording: &Recording) -> Result<Vec<StampSample>> {
    let manifest = &recording.manifest;
    let mut found = Vec::new();
    for (_, mut replay) in recording
        .streams()
        .filter(|(stream, _)| recording.layout(stream.direction).has_stamps())
        .step_by((manifest.streams.len() / 16) | 1)
    {
        let mut outstanding = Outstanding::default();
        let before = found.len();
        while let Some(event) = replay.next()?
            && found.len() < before + MAX_SAMPLES_PER_STREAM
        {
            match event {
                ReplayEvent::Posted(posted) => outstanding.push(posted)?,
                ReplayEvent::Completed(completed) if completed.status == WcStatus::SUCCESS => {
                    let posted =
                        std::iter::from_fn(|| outstanding.pop_if(|seq| seq <= completed.seq))
                            .last();
                    let earliest = posted.map_or(manifest.started, |posted| posted.at);
                    let range = StampRange {
                        earliest_ns: manifest.scale.ns(earliest),
                        polled_ns: manifest.scale.ns(completed.at),
                    };
                    found.push(StampSample {
                        completed,
                        range,
                        starts_stream: found.len() == before,
                    });
                }
                ReplayEvent::Completed(_) => break,
            }
        }
    }
    Ok(found)
}

/// Whether `holds` is true of at least nine samples in ten.
fn holds_for_most(samples: &[StampSample], mut holds: impl FnMut(&StampSample) -> bool) -> bool {
    // One stamp in 65,536 is wrong on mlx4, so one failure is allowed unless there are only one or
    // two samples.
    let failures = samples.iter().filter(|sample| !holds(sample)).count();
    failures <= (samples.len() / 10).max(usize::from(samples.len() > 2))
}

/// The first check if the counter cannot be read. The stamps must not go backwards, and
/// must advance by as much as the host's clock did between one message's poll and a later one's
/// post.
fn moves_like_a_clock(samples: &[StampSample], start: ElapsedCounter) -> bool {
    let mut elapsed_counter = start;
    let mut previous_ns = i64::MIN;
    let mut min_lead = f64::INFINITY;
    let plausible = holds_for_most(samples, |sample| {
        if sample.starts_stream {
            elapsed_counter = start;
            previous_ns = i64::MIN;
            min_lead = f64::INFINITY;
        }
        let range = sample.range;
        let elapsed = elapsed_counter
            .elapsed_ns(NicTicks(sample.completed.ticks), range.polled_ns)
            .get();
        let lead = |host_ns: HostNs| host_ns.get() as f64 - elapsed as f64 * 1.01;
        min_lead = min_lead.min(lead(range.polled_ns));
        let is_in_order = elapsed >= previous_ns;
        previous_ns = elapsed;
        is_in_order && lead(range.earliest_ns) <= min_lead + SLACK_NS
    });
    let varies = |value: fn(&Completed) -> u64| {
        samples
            .windows(2)
            .any(|pair| value(&pair[0].completed) != value(&pair[1].completed))
    };
    plausible && (varies(|completed| completed.ticks) || !varies(|completed| completed.at.0))
}

/// The largest error of a stamp anywhere in the run.
fn worst_bound_ns(recording: &Recording, fit: &NicFit) -> i64 {
    let [started, ended] = recording.span();
    fit.worst_bound_ns(started, ended).ceil() as i64
}

/// The result of checking an end's stamps.
pub(super) struct StampAssessment {
    pub stamps: Stamps,
    pub source: Timestamps,
    /// Why `source` is not the one that the end recorded with.
    pub fallback: Option<String>,
    pub clock: Option<NicClockInfo>,
}

/// Checks an end's stamps. Returns `None` if the end recorded no NIC stamps.
pub(super) fn examine(recording: &Recording) -> Result<Option<StampAssessment>> {
    let manifest = &recording.manifest;
    let Some(counter) = manifest.nic_counter.filter(|counter| counter.khz > 0) else {
        return Ok(None);
    };
    let layout = &manifest.tx_layout;
    let samples = samples(recording)?;
    let mut clock = NicClockInfo {
        advertised_hz: counter.khz.saturating_mul(1000),
        bits: counter.mask.count_ones(),
        ..NicClockInfo::default()
    };

    let mut stamps = Stamps::Unused;
    let readings = manifest.nic_readings.as_slice();
    // Readings that never change are no more use than none.
    let fit = NicFit::new(counter, readings, &manifest.scale).filter(|fit| !fit.stands_still());
    if let Some(fit) = fit {
        clock.measured_hz = Some(fit.measured_hz());
        let fits = |sample: &StampSample| {
            sample
                .range
                .contains(fit.locate(NicTicks(sample.completed.ticks), sample.range.polled_ns))
        };
        if layout.ticks && holds_for_most(&samples, fits) {
            let fit = from_completions::narrowed(recording, counter, fit);
            clock.bound_ns = Some(worst_bound_ns(recording, &fit));
            stamps = Stamps::Counter(counter, fit);
        }
    } else if layout.ticks {
        let (first_ticks, polled_ns) = samples.first().map_or((0, HostNs::default()), |first| {
            (first.completed.ticks, first.range.polled_ns)
        });
        let elapsed_counter = ElapsedCounter::new(counter, NicTicks(first_ticks), polled_ns);
        if moves_like_a_clock(&samples, elapsed_counter) {
            stamps = Stamps::Elapsed(counter, elapsed_counter, None);
        }
    }

    let mut fallback = None;
    if layout.wallclock {
        match wall_clock(recording, &samples, &stamps) {
            Ok(wall) => {
                clock.wallclock_offset_ns = Some(wall.ahead_ns);
                clock.bound_ns = Some(wall.bound_ns.ceil() as i64);
                return Ok(Some(StampAssessment {
                    stamps: Stamps::Wall(wall),
                    source: Timestamps::Wallclock,
                    fallback,
                    clock: Some(clock),
                }));
            }
            Err(lead) => {
                clock.wallclock_offset_ns = lead;
                let lead = lead.map_or_else(String::new, |lead| {
                    format!(" (it is {} ahead)", crate::units::format_nanos(lead as f64))
                });
                fallback = Some(format!(
                    "the NIC's wall clock is not in step with the host's{lead}"
                ));
            }
        }
    }
    Ok(Some(match stamps {
        Stamps::Unused => {
            let fallback = fallback
                .or_else(|| Some("the NIC's completion timestamps are not a clock".to_owned()));
            StampAssessment {
                stamps,
                source: Timestamps::Host,
                fallback,
                clock: None,
            }
        }
        _ => StampAssessment {
            stamps,
            source: Timestamps::Nic,
            fallback,
            clock: Some(clock),
        },
    }))
}
