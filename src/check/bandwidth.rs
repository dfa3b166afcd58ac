//! `bandwidth`: RDMA writes in each direction, against the line rate and against each other.

use std::time::Duration;

use super::prober::{BULK_BYTES, Prober};
use super::report::{CheckOutcome, CheckVerdict};
use crate::error::Result;
use crate::explain::Incident;
use crate::plan::Side;
use crate::stats::Summary;
use crate::units::{Unit, format_size};

pub const TO_SERVER_KEY: &str = "to_server_bits_per_second";
const DURATION: Duration = Duration::from_millis(500);
/// A result that does not pass is measured up to this many times, and each direction's best counts.
const TRIES: usize = 3;
/// Headers take up to a tenth of the line rate, at an MTU of 1024.
const PASSING_SHARE: f64 = 0.8;
const FAILING_SHARE: f64 = 0.5;
/// A link is lopsided if one direction is this many times as fast as the other.
const LOPSIDED_FACTOR: f64 = 2.0;
const SOFTWARE_LOPSIDED_FACTOR: f64 = 3.0;
/// SDR, DDR and QDR spend a fifth of their rate on the line code.
const MAX_8B10B_RATE: f64 = 40e9;

/// The best of one direction's runs.
#[derive(Clone)]
struct DirectionRate {
    sender: Side,
    bits_per_second: f64,
    /// See [`telling_incident`].
    incident: Option<(String, bool)>,
}

/// `rates` has the client's, and the server's if that could be measured. A software device has no `line_rate`.
fn judge(rates: &[DirectionRate], line_rate: Option<f64>, is_software: bool) -> CheckOutcome {
    let mut outcome = CheckOutcome::new(CheckVerdict::Pass, "");
    for rate in rates {
        let (before, after, key) = match rate.sender {
            Side::Client => ("", "to the server", TO_SERVER_KEY),
            Side::Server => (", ", "from it", "from_server_bits_per_second"),
        };
        let share = line_rate.map(|line| format!(" ({:.0}%)", 100.0 * rate.bits_per_second / line));
        let speed = Unit::BitsPerSecond.format(rate.bits_per_second);
        outcome.figure += &format!("{before}{speed}{} {after}", share.unwrap_or_default());
        outcome = outcome.with_number(key, rate.bits_per_second);
    }
    let (slow, fast) = match rates {
        [to, from] if to.bits_per_second <= from.bits_per_second => (to, from),
        [to, from] => (from, to),
        _ => (&rates[0], &rates[0]),
    };
    let (sender, receiver) = (slow.sender, slow.sender.other());
    let factor = if is_software {
        SOFTWARE_LOPSIDED_FACTOR
    } else {
        LOPSIDED_FACTOR
    };
    let (verdict, cause) = match line_rate.map(|line| slow.bits_per_second / line) {
        _ if slow.bits_per_second * factor < fast.bits_per_second => (
            CheckVerdict::Fail,
            format!(
                "the link is lopsided: from the {sender} to the {receiver} it is slow. Look for a rate limit at the \
                 {sender} or in a switch, pause frames from the {receiver}, or errors on that direction's lanes"
            ),
        ),
        Some(PASSING_SHARE..) => return outcome,
        Some(share) => (
            if share < FAILING_SHARE {
                CheckVerdict::Fail
            } else {
                CheckVerdict::Warn
            },
            format!(
                "from the {sender} it is well below the line rate. Look at `setup`, and for other traffic, a slower \
                 link between the switches, or a rate limit"
            ),
        ),
        None if is_software => {
            return outcome.and(CheckOutcome::skipped("a software device has no line rate"));
        }
        None => return outcome.and(CheckOutcome::skipped("the line rate is not known")),
    };
    outcome.verdict = verdict;
    match slow.incident.as_ref().filter(|_| !is_software) {
        Some((evidence, true)) => (outcome.advising(evidence))
            .advising("if that does not explain it, the rest applies")
            .advising(&cause),
        Some((evidence, false)) => outcome.advising(&cause).advising(evidence),
        None => outcome.advising(&cause),
    }
}

/// The evidence of the worst incident that could have lowered the rate, and whether that blames a host.
fn telling_incident(summary: &Summary) -> Option<(String, bool)> {
    let is_long = |incident: &Incident| incident.duration_ns > DURATION.as_nanos() as i64 / 10;
    let mut incidents = summary.listed_incidents().iter();
    let worst = incidents.find(|it| !it.cause.is_a_hosts() || is_long(it))?;
    Some((worst.evidence.first()?.clone(), worst.cause.is_a_hosts()))
}

/// What the slower port can carry.
fn line_rate(prober: &Prober, summary: &Summary) -> Option<f64> {
    let rate = summary.line_rate().filter(|_| !prober.is_software)? as f64;
    Some(match prober.is_infiniband && rate <= MAX_8B10B_RATE {
        true => 0.8 * rate,
        false => rate,
    })
}

pub fn check(prober: &Prober, has_bulk_size: bool) -> Result<CheckOutcome> {
    if !has_bulk_size {
        let size = format_size(BULK_BYTES.into());
        return Ok(CheckOutcome::skipped(format!(
            "it needs messages of {size}: see `sizes`"
        )));
    }
    let mut rates: Vec<DirectionRate> = Vec::new();
    let (mut line, mut earlier_error, mut unmeasured) = (None, None, None);
    for _ in 0..TRIES {
        for &sender in Side::ALL {
            let mut request = prober.bulk(sender, DURATION);
            request.plan.warmup = if prober.is_software { 4 } else { 128 };
            let probe = prober.probe_twice(&request)?;
            if let Some(error) = &probe.error {
                let stream = format!("the stream from the {sender}");
                let outcome = match probe.has_started() {
                    true => {
                        CheckOutcome::new(CheckVerdict::Fail, format!("{stream} did not finish"))
                    }
                    false => CheckOutcome::skipped(format!("{stream} could not start")),
                };
                unmeasured = Some(outcome.because_of(error));
                break;
            }
            let summary = &probe.summary;
            line = line_rate(prober, summary);
            let delivered = summary.delivered_by(sender);
            let rate = DirectionRate {
                sender,
                bits_per_second: (delivered.and_then(|it| it.figures.bits_per_second))
                    .unwrap_or(0.0),
                incident: telling_incident(summary),
            };
            match rates.get_mut(sender as usize) {
                Some(best) if best.bits_per_second < rate.bits_per_second => *best = rate,
                Some(_) => {}
                None => rates.push(rate),
            }
            earlier_error = earlier_error.or(probe.earlier_error);
        }
        let has_failed = (unmeasured.as_ref()).is_some_and(|it| it.verdict == CheckVerdict::Fail);
        if has_failed
            || rates.is_empty()
            || judge(&rates, line, prober.is_software).verdict < CheckVerdict::Warn
        {
            break;
        }
    }
    let measured = (!rates.is_empty()).then(|| judge(&rates, line, prober.is_software));
    let both = measured.into_iter().chain(unmeasured);
    let outcome = (both.reduce(CheckOutcome::and)).expect("the first run worked or failed");
    Ok(outcome.after_failure(earlier_error.as_ref()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_direction_is_judged_against_the_line_rate_and_the_other() {
        use CheckVerdict::{Fail, Pass, Skipped, Warn};
        for (gigabits, is_software, verdict, words) in [
            ([92.0, 97.0], false, Pass, "92.0 Gb/s (92%) to the server"),
            (
                [92.0, 70.0],
                false,
                Warn,
                "From the server it is well below",
            ),
            (
                [45.0, 48.0],
                false,
                Fail,
                "From the client it is well below",
            ),
            (
                [97.0, 40.0],
                false,
                Fail,
                "lopsided: from the server to the client",
            ),
            (
                [0.2, 0.5],
                true,
                Skipped,
                "a software device has no line rate",
            ),
            (
                [0.1, 0.5],
                true,
                Fail,
                "lopsided: from the client to the server",
            ),
        ] {
            let rates = [Side::Client, Side::Server].map(|sender| DirectionRate {
                sender,
                bits_per_second: gigabits[sender as usize] * 1e9,
                incident: None,
            });
            let outcome = judge(&rates, (!is_software).then_some(100e9), is_software);
            assert_eq!(outcome.verdict, verdict, "{outcome:?}");
            assert!(format!("{outcome:?}").contains(words), "{outcome:?}");
        }
    }

    #[test]
    fn one_direction_alone_can_fail_and_a_hosts_stall_comes_before_the_network() {
        let rate = DirectionRate {
            sender: Side::Client,
            bits_per_second: 5e9,
            incident: Some(("The client did not run.".to_owned(), true)),
        };
        let outcome = judge(&[rate], Some(100e9), false);
        assert_eq!(outcome.verdict, CheckVerdict::Fail);
        assert_eq!(outcome.figure, "5.00 Gb/s (5%) to the server");
        assert_eq!(outcome.advice[0], "The client did not run.");
    }
}
