//! A NIC's wall-clock stamps, which are used only if that clock is in step with the host's.

use super::{SLACK_NS, StampSample, Stamps, holds_for_most};
use crate::clock::{Fit, Located, Monotonic, NicTicks, Realtime, UnixNs};
use crate::trace::Recording;

const SECOND: i64 = 1_000_000_000;
/// NTP may slew CLOCK_REALTIME by this much.
const REALTIME_DRIFT: f64 = 1000e-6;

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
pub(in crate::trace) struct WallClock {
    format: WallFormat,
    pub(super) ahead_ns: i64,
    pub(super) bound_ns: f64,
    realtime_to_host: Fit<Realtime, Monotonic>,
}

impl WallClock {
    #[inline]
    pub(super) fn locate(&self, stamp: u64) -> Located<Monotonic> {
        let located = self
            .realtime_to_host
            .locate(self.format.ns(stamp) - self.ahead_ns);
        Located {
            bound_ns: located.bound_ns + self.bound_ns,
            ..located
        }
    }
}

pub(in crate::trace) fn realtime_fit(recording: &Recording) -> Option<Fit<Realtime, Monotonic>> {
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
pub(super) fn wall_clock(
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
