//! `bandwidth`: RDMA writes in each direction, against the line rate and against each other.

use std::time::Duration;

use super::prober::{BULK_BYTES, Prober};
use super::report::{CheckOutcome, CheckVerdict};
use crate::error::Result;
use crate::plan::Side;
use crate::units::{Unit, format_size};

const DURATION: Duration = Duration::from_millis(500);
/// A result that does not pass is measured up to this many times, and each direction's best counts.
const TRIES: usize = 3;
/// Headers take up to a tenth of the line rate, at an MTU of 1024.
const PASSING_SHARE: f64 = 0.8;
const FAILING_SHARE: f64 = 0.5;
/// A link is lopsided if one direction is this many times as fast as the other.
const LOPSIDED_FACTOR: f64 = 2.0;
const SOFTWARE_LOPSIDED_FACTOR: f64 = 3.0;

/// The best of one direction's runs.
#[derive(Clone, Default)]
struct DirectionRate {
    bits_per_second: f64,
    /// The evidence of its worst incident.
    incident: Option<String>,
}

/// `rates` are from the client and from the server. A software device has no `line_rate`.
fn judge(rates: &[DirectionRate; 2], line_rate: Option<f64>, is_software: bool) -> CheckOutcome {
    let describe = |rate: &DirectionRate| {
        let share = line_rate.map(|line| format!(" ({:.0}%)", 100.0 * rate.bits_per_second / line));
        Unit::BitsPerSecond.format(rate.bits_per_second) + &share.unwrap_or_default()
    };
    let [to, from] = rates.each_ref().map(describe);
    let mut outcome = CheckOutcome::new(
        CheckVerdict::Pass,
        format!("{to} to the server, {from} from it"),
    )
    .with_number("to_server_bits_per_second", rates[0].bits_per_second)
    .with_number("from_server_bits_per_second", rates[1].bits_per_second);
    let (sender, slow, fast) = match rates {
        [to, from] if to.bits_per_second <= from.bits_per_second => (Side::Client, to, from),
        [to, from] => (Side::Server, from, to),
    };
    let receiver = sender.other();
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
        None => {
            outcome.verdict = CheckVerdict::Skipped;
            outcome.figure += if is_software {
                "; a software device has no line rate"
            } else {
                "; the line rate is not known"
            };
            return outcome;
        }
    };
    outcome.verdict = verdict;
    outcome = outcome.advising(&cause);
    outcome
        .advice
        .extend(slow.incident.clone().filter(|_| !is_software));
    outcome
}

pub fn check(prober: &Prober, has_bulk_size: bool) -> Result<CheckOutcome> {
    if !has_bulk_size {
        let size = format_size(BULK_BYTES.into());
        return Ok(CheckOutcome::skipped(format!(
            "it needs messages of {size}: see `sizes`"
        )));
    }
    let mut rates = <[DirectionRate; 2]>::default();
    let mut line_rate = None;
    for _ in 0..TRIES {
        for (&sender, best) in Side::ALL.iter().zip(&mut rates) {
            let mut request = prober.bulk(sender, DURATION);
            request.plan.warmup = if prober.is_software { 4 } else { 1000 };
            let probe = prober.probe(&request)?;
            if let Some(error) = &probe.error {
                let stream = format!("the stream from the {sender}");
                let outcome = match probe.has_started() {
                    true => {
                        CheckOutcome::new(CheckVerdict::Fail, format!("{stream} did not finish"))
                    }
                    false => CheckOutcome::skipped(format!("{stream} could not start")),
                };
                return Ok(outcome.because_of(error));
            }
            let summary = &probe.summary;
            line_rate =
                (summary.line_rate().map(|rate| rate as f64)).filter(|_| !prober.is_software);
            let delivered = summary
                .delivered_by(sender)
                .and_then(|it| it.figures.bits_per_second);
            if let Some(bits_per_second) = delivered.filter(|&rate| rate > best.bits_per_second) {
                let worst = summary.listed_incidents().first();
                *best = DirectionRate {
                    bits_per_second,
                    incident: worst.and_then(|it| it.evidence.first().cloned()),
                };
            }
        }
        if judge(&rates, line_rate, prober.is_software).verdict < CheckVerdict::Warn {
            break;
        }
    }
    Ok(judge(&rates, line_rate, prober.is_software))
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
            let rates = gigabits.map(|gigabits: f64| DirectionRate {
                bits_per_second: gigabits * 1e9,
                incident: None,
            });
            let outcome = judge(&rates, (!is_software).then_some(100e9), is_software);
            assert_eq!(outcome.verdict, verdict, "{outcome:?}");
            assert!(format!("{outcome:?}").contains(words), "{outcome:?}");
        }
    }
}
