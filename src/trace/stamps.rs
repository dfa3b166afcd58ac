//! Decides whether an end's NIC timestamps can be believed, and converts them to its host's clock.
//!
//! A device can accept the flag and return something that is no clock, so the stamps themselves are
//! examined: a sample of them before any row is made, and then each one.

use super::NicClockInfo;
use super::Recording;
use super::replay::{Completed, Outstanding, ReplayEvent};
use crate::clock::{ElapsedCounter, Fit, Located, NicCounter, NicFit, NicTicks};
use crate::clock::{HostNs, Monotonic, NicNs, Realtime, UnixNs};
use crate::error::Result;
use crate::plan::Timestamps;
use crate::trace::WcStatus;

const SECOND: i64 = 1_000_000_000;
/// Allowed beyond a stamp's own bound, for coarse clocks and the unfenced reading before a post.
const SLACK_NS: f64 = 1000.0;
/// NTP may slew CLOCK_REALTIME by this much.
const REALTIME_DRIFT: f64 = 1000e-6;

/// What a NIC stamp must lie between, on the host's clock.
#[derive(Clone, Copy)]
pub(super) struct StampRange {
    pub earliest_ns: HostNs,
    pub polled_ns: HostNs,
}

impl StampRange {
    #[inline]
    fn holds(self, stamp: Located<Monotonic>) -> bool {
        let slack = stamp.bound_ns + SLACK_NS;
        (self.earliest_ns - stamp.ns) as f64 <= slack && (stamp.ns - self.polled_ns) as f64 <= slack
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
    /// `None` if this stamp cannot be right.
    #[inline]
    pub fn convert(&mut self, completed: &Completed, window: StampRange) -> Option<Stamp> {
        let (ticks, wait) = (
            NicTicks(completed.ticks),
            (window.polled_ns - window.earliest_ns) as f64,
        );
        match self {
            Self::Unused => None,
            // After a whole wrap of waiting, the stamp could belong to either turn.
            Self::Counter(counter, _)
                if counter.may_be_early(ticks) || wait > counter.period_ns() * 0.9 =>
            {
                None
            }
            Self::Counter(_, fit) => Some(fit.locate(ticks, window.polled_ns))
                .filter(|&stamp| window.holds(stamp))
                .map(Stamp::Host),
            Self::Elapsed(counter, _)
                if counter.may_be_early(ticks) || wait > counter.period_ns() * 0.45 =>
            {
                None
            }
            Self::Elapsed(_, stopwatch) => Some(Stamp::Elapsed(
                stopwatch.elapsed_ns(ticks, window.polled_ns),
            )),
            Self::Wall(wall) => Some(wall.locate(completed.wallclock))
                .filter(|&stamp| window.holds(stamp))
                .map(Stamp::Host),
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
    window: StampRange,
    starts_stream: bool,
}

/// The first completions of some streams from across the end.
fn samples(recording: &Recording) -> Result<Vec<StampSample>> {
    let (manifest, mut found) = (&recording.manifest, Vec::new());
    for (_, mut replay) in recording
        .streams()
        .step_by((manifest.streams.len() / 16) | 1)
    {
        let (mut outstanding, before) = (Outstanding::default(), found.len());
        while let Some(event) = replay.next()?.filter(|_| found.len() < before + 512) {
            let completed = replay.completed;
            match event {
                ReplayEvent::Posted => outstanding.push(&replay.posted)?,
                ReplayEvent::Completed if completed.status == WcStatus::SUCCESS => {
                    let posted =
                        std::iter::from_fn(|| outstanding.pop_if(|seq| seq <= completed.seq))
                            .last();
                    let earliest = posted.map_or(manifest.started, |posted| posted.at);
                    let window = StampRange {
                        earliest_ns: manifest.scale.ns(earliest),
                        polled_ns: manifest.scale.ns(completed.at),
                    };
                    found.push(StampSample {
                        completed,
                        window,
                        starts_stream: found.len() == before,
                    });
                }
                ReplayEvent::Completed => break,
            }
        }
    }
    Ok(found)
}

fn mostly(samples: &[StampSample], mut holds: impl FnMut(&StampSample) -> bool) -> bool {
    // One stamp in 65,536 is off on mlx4, so a single failure proves nothing, unless it is all there is.
    let failures = samples.iter().filter(|sample| !holds(sample)).count();
    failures <= (samples.len() / 10).max(usize::from(samples.len() > 2))
}

/// Without readings, all that can be asked is that the stamps move like a clock: forwards, and by
/// as much as the host's did between one message's poll and a later one's post.
fn moves_like_a_clock(samples: &[StampSample], start: ElapsedCounter) -> bool {
    let (mut stopwatch, mut previous_ns, mut min_lead) = (start, i64::MIN, f64::INFINITY);
    let plausible = mostly(
        samples,
        |&StampSample {
             ref completed,
             window,
             starts_stream,
         }| {
            if starts_stream {
                (stopwatch, previous_ns, min_lead) = (start, i64::MIN, f64::INFINITY);
            }
            let elapsed = stopwatch
                .elapsed_ns(NicTicks(completed.ticks), window.polled_ns)
                .get();
            let lead = |host_ns: HostNs| host_ns.get() as f64 - elapsed as f64 * 1.01;
            min_lead = min_lead.min(lead(window.polled_ns));
            elapsed >= std::mem::replace(&mut previous_ns, elapsed)
                && lead(window.earliest_ns) <= min_lead + SLACK_NS
        },
    );
    let differ = |value: fn(&Completed) -> u64| {
        samples
            .windows(2)
            .any(|two| value(&two[0].completed) != value(&two[1].completed))
    };
    plausible && (differ(|completed| completed.ticks) || !differ(|completed| completed.at.0))
}

pub(super) fn realtime_fit(recording: &Recording) -> Option<Fit<Realtime, Monotonic>> {
    let (readings, scale) = (
        recording.manifest.realtime_readings.as_slice(),
        &recording.manifest.scale,
    );
    Fit::through(
        &readings
            .iter()
            .map(|reading| reading.bracket(scale, reading.value))
            .collect::<Vec<_>>(),
        REALTIME_DRIFT,
    )
}

/// The NIC's wall clock, if it is in step with the host's but for whole seconds. Otherwise how far ahead it is.
fn wall_clock(
    recording: &Recording,
    samples: &[StampSample],
    counter: &Stamps,
) -> Result<WallClock, Option<i64>> {
    let realtime_to_host = realtime_fit(recording).ok_or(None)?;
    let host_to_realtime = realtime_to_host.inverse();
    // The counter tells when each completion really was. Without it, the most prompt poll comes closest.
    let lead = |format: WallFormat, sample: &StampSample| {
        let when = match counter {
            Stamps::Counter(_, fit) => {
                fit.locate(NicTicks(sample.completed.ticks), sample.window.polled_ns)
            }
            _ => Located {
                ns: sample.window.polled_ns,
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
        let place = if matches!(counter, Stamps::Counter(..)) {
            leads.len() / 2
        } else {
            leads.len().saturating_sub(1)
        };
        (format, leads.get(place).copied().unwrap_or_default())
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
        sample.window.holds(Located {
            bound_ns: lead_bound,
            ..wall.locate(sample.completed.wallclock)
        })
    };
    if in_step && mostly(samples, fits) {
        Ok(wall)
    } else {
        Err(Some(lead))
    }
}

/// What examining an end's stamps found.
pub(super) struct StampAssessment {
    pub stamps: Stamps,
    pub source: Timestamps,
    /// Why the source is not the one that the end recorded.
    pub fallback: Option<String>,
    pub clock: Option<NicClockInfo>,
}

/// `None` if the end recorded no NIC stamps.
pub(super) fn examine(recording: &Recording) -> Result<Option<StampAssessment>> {
    let manifest = &recording.manifest;
    let Some(counter) = manifest.nic_counter.filter(|counter| counter.khz > 0) else {
        return Ok(None);
    };
    let (layout, samples) = (&manifest.tx_layout, samples(recording)?);
    let (started_ns, ended_ns) = (
        manifest.scale.ns(manifest.started),
        manifest.scale.ns(manifest.ended),
    );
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
                .window
                .holds(fit.locate(NicTicks(sample.completed.ticks), sample.window.polled_ns))
        };
        if layout.ticks && mostly(&samples, fits) {
            clock.bound_ns = Some(fit.worst_bound_ns(started_ns, ended_ns).ceil() as i64);
            stamps = Stamps::Counter(counter, fit);
        }
    } else if layout.ticks {
        let first = samples.first().map_or((0, HostNs::default()), |first| {
            (first.completed.ticks, first.window.polled_ns)
        });
        let stopwatch = ElapsedCounter::new(counter, NicTicks(first.0), first.1);
        if moves_like_a_clock(&samples, stopwatch) {
            stamps = Stamps::Elapsed(counter, stopwatch);
        }
    }

    let mut fallback = None;
    if layout.wallclock {
        match wall_clock(recording, &samples, &stamps) {
            Ok(wall) => {
                (clock.wallclock_offset_ns, clock.bound_ns) =
                    (Some(wall.ahead_ns), Some(wall.bound_ns.ceil() as i64));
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
