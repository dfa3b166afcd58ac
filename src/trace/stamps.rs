//! Checks whether an end's NIC timestamps are valid, and converts them to its host's clock.
//!
//! A device can accept the timestamp flag and then return values that are not a clock. So the
//! stamps themselves are checked: a sample of them before any row is made, and then each one.

use super::replay::{Completed, Outstanding, ReplayEvent};
use super::{NicClockInfo, Recording, WcStatus};
use crate::clock::{
    ElapsedCounter, Fit, HostNs, Located, Monotonic, NicCounter, NicFit, NicNs, NicTicks, Realtime,
    UnixNs,
};
use crate::error::Result;
use crate::plan::Timestamps;

const SECOND: i64 = 1_000_000_000;
/// The error allowed beyond a stamp's own bound, for coarse clocks and for the unfenced reading
/// before a post.
const SLACK_NS: f64 = 1000.0;
/// NTP may slew CLOCK_REALTIME by this much.
const REALTIME_DRIFT: f64 = 1000e-6;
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
    fn check(self, stamp: Located<Monotonic>) -> Option<Stamp> {
        self.contains(stamp).then_some(Stamp::Host(stamp))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum WallFormat {
    Nanoseconds,
    /// mlx5's real-time mode: seconds in the upper 32 bits, nanoseconds in the lower.
    Packed,
}

impl WallFormat {
    #[inline]
    fn ns(self, stamp: u64) -> UnixNs {
        UnixNs::new(match self {
            Self::Nanoseconds => stamp as i64,
            Self::Packed => (stamp >> 32) as i64 * SECOND + (stamp & 0xffff_ffff) as i64,
        })
    }
}

#[derive(Clone)]
pub(super) struct WallClock {
    format: WallFormat,
    ahead_ns: i64,
    bound_ns: f64,
    realtime_to_host: Fit<Realtime, Monotonic>,
}

#[derive(Clone)]
pub(super) enum Stamps {
    Unused,
    Counter(NicCounter, NicFit),
    /// The counter cannot be read, so only differences mean anything.
    Elapsed(NicCounter, ElapsedCounter),
    Wall(WallClock),
}

/// A stamp that passed its check.
pub(super) enum Stamp {
    Host(Located<Monotonic>),
    Elapsed(NicNs),
}

impl Stamps {
    /// Converts a completion's stamp. Returns `None` if the stamp cannot be right.
    #[inline]
    pub fn convert(&mut self, completed: &Completed, range: StampRange) -> Option<Stamp> {
        let ticks = NicTicks(completed.ticks);
        let wait = (range.polled_ns - range.earliest_ns) as f64;
        match self {
            Self::Unused => None,
            // If the counter may have wrapped fully before the poll, the stamp is ambiguous.
            Self::Counter(counter, _)
                if counter.may_be_early(ticks) || wait > counter.period_ns() * 0.9 =>
            {
                None
            }
            Self::Counter(_, fit) => range.check(fit.locate(ticks, range.polled_ns)),
            Self::Elapsed(counter, _)
                if counter.may_be_early(ticks) || wait > counter.period_ns() * 0.45 =>
            {
                None
            }
            Self::Elapsed(_, elapsed_counter) => Some(Stamp::Elapsed(
                elapsed_counter.elapsed_ns(ticks, range.polled_ns),
            )),
            Self::Wall(wall) => range.check(wall.locate(completed.wallclock)),
        }
    }
}

impl WallClock {
    #[inline]
    fn locate(&self, stamp: u64) -> Located<Monotonic> {
        let located = self
            .realtime_to_host
            .locate(self.format.ns(stamp) - self.ahead_ns);
        Located {
            bound_ns: located.bound_ns + self.bound_ns,
            ..located
        }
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
        .step_by((manifest.streams.len() / 16) | 1)
    {
        let mut outstanding = Outstanding::default();
        let before = found.len();
        while let Some(event) = replay.next()?
            && found.len() < before + MAX_SAMPLES_PER_STREAM
        {
            let completed = replay.completed;
            match event {
                ReplayEvent::Posted => outstanding.push(&replay.posted)?,
                ReplayEvent::Completed if completed.status == WcStatus::SUCCESS => {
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
                ReplayEvent::Completed => break,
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

/// The only check possible if the counter cannot be read. The stamps must not go backwards, and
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

pub(super) fn realtime_fit(recording: &Recording) -> Option<Fit<Realtime, Monotonic>> {
    let readings = recording.manifest.realtime_readings.as_slice();
    let scale = &recording.manifest.scale;
    let brackets: Vec<_> = readings
        .iter()
        .map(|reading| reading.bracket(scale, reading.value))
        .collect();
    Fit::through(&brackets, REALTIME_DRIFT)
}

/// Returns the NIC's wall clock if it agrees with the host's CLOCK_REALTIME, apart from whole
/// seconds. Otherwise the error is how far ahead it is, if that is known.
fn wall_clock(
    recording: &Recording,
    samples: &[StampSample],
    counter: &Stamps,
) -> Result<WallClock, Option<i64>> {
    let realtime_to_host = realtime_fit(recording).ok_or(None)?;
    let host_to_realtime = realtime_to_host.inverse();
    // The NIC's counter gives each completion's true time. Without the counter, the poll with the
    // least delay is the best estimate.
    let lead = |format: WallFormat, sample: &StampSample| {
        let when = match counter {
            Stamps::Counter(_, fit) => {
                fit.locate(NicTicks(sample.completed.ticks), sample.range.polled_ns)
            }
            _ => Located {
                ns: sample.range.polled_ns,
                bound_ns: 0.0,
            },
        };
        (
            format.ns(sample.completed.wallclock) - host_to_realtime.locate(when.ns).ns,
            when.bound_ns,
        )
    };
    let typical_lead = |format| {
        let mut leads: Vec<(i64, f64)> =
            samples.iter().map(|sample| lead(format, sample)).collect();
        leads.sort_by_key(|&(lead, _)| lead);
        let index = if matches!(counter, Stamps::Counter(..)) {
            leads.len() / 2
        } else {
            leads.len().saturating_sub(1)
        };
        (format, leads.get(index).copied().unwrap_or_default())
    };
    let formats = [WallFormat::Nanoseconds, WallFormat::Packed].map(typical_lead);
    let (format, (lead, lead_bound)) = formats
        .into_iter()
        .min_by_key(|&(_, (lead, _))| lead.unsigned_abs())
        .expect("two formats");
    let ahead_ns = (lead.saturating_add(SECOND / 2))
        .div_euclid(SECOND)
        .wrapping_mul(SECOND);
    let error = lead.wrapping_sub(ahead_ns) as f64;
    let (in_step, bound_ns) = match counter {
        Stamps::Counter(..) => (
            error.abs() <= lead_bound + SLACK_NS,
            error.abs() + lead_bound,
        ),
        _ => ((-1e6..=SLACK_NS).contains(&error), error.abs() + SLACK_NS),
    };
    let wall = WallClock {
        format,
        ahead_ns,
        bound_ns,
        realtime_to_host,
    };
    let fits = |sample: &StampSample| {
        sample.range.contains(Located {
            bound_ns: lead_bound,
            ..wall.locate(sample.completed.wallclock)
        })
    };
    if in_step && holds_for_most(samples, fits) {
        Ok(wall)
    } else {
        Err(Some(lead))
    }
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
    let started_ns = manifest.scale.ns(manifest.started);
    let ended_ns = manifest.scale.ns(manifest.ended);
    let mut clock = NicClockInfo {
        advertised_hz: counter.khz.saturating_mul(1000),
        bits: counter.mask.count_ones(),
        ..NicClockInfo::default()
    };

    let mut stamps = Stamps::Unused;
    if let Some(fit) = NicFit::new(counter, manifest.nic_readings.as_slice(), &manifest.scale) {
        clock.measured_hz = Some(fit.measured_hz());
        let fits = |sample: &StampSample| {
            sample
                .range
                .contains(fit.locate(NicTicks(sample.completed.ticks), sample.range.polled_ns))
        };
        if layout.ticks && holds_for_most(&samples, fits) {
            clock.bound_ns = Some(fit.worst_bound_ns(started_ns, ended_ns).ceil() as i64);
            stamps = Stamps::Counter(counter, fit);
        }
    } else if layout.ticks {
        let (first_ticks, polled_ns) = samples.first().map_or((0, HostNs::default()), |first| {
            (first.completed.ticks, first.range.polled_ns)
        });
        let elapsed_counter = ElapsedCounter::new(counter, NicTicks(first_ticks), polled_ns);
        if moves_like_a_clock(&samples, elapsed_counter) {
            stamps = Stamps::Elapsed(counter, elapsed_counter);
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
