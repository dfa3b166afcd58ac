//! `latency`: the idle round trip, and its incidents. How long it should be depends on the distance, so that is not judged.

use std::time::Duration;

use super::prober::Prober;
use super::report::{CheckOutcome, CheckVerdict};
use crate::error::Result;
use crate::explain::{Cause, Incident};
use crate::stats::Distribution;
use crate::units::{format_ns, format_plural};

const DURATION: Duration = Duration::from_secs(1);
/// A software device runs on the hosts' cores, where shorter delays are usual.
const MIN_SOFTWARE_INCIDENT_NS: i64 = 250_000_000;

fn verdict_of(incident: &Incident, is_software: bool) -> CheckVerdict {
    match incident.cause {
        // An idle link has no reason to drop a packet.
        Cause::Retransmission | Cause::Loss => CheckVerdict::Fail,
        _ if is_software && incident.worst_ns < Some(MIN_SOFTWARE_INCIDENT_NS) => {
            CheckVerdict::Pass
        }
        _ => CheckVerdict::Warn,
    }
}

fn judge(times: Distribution, incidents: &[Incident], is_software: bool) -> CheckOutcome {
    let [p50, p99, max] = [times.p50, times.p99, times.max].map(format_ns);
    let mut outcome = CheckOutcome::new(
        CheckVerdict::Pass,
        format!("round trip p50 {p50}, p99 {p99}, max {max}"),
    )
    .with_number("rtt_p50_ns", times.p50 as f64)
    .with_number("rtt_p99_ns", times.p99 as f64)
    .with_number("rtt_max_ns", times.max as f64);
    if !incidents.is_empty() {
        outcome.figure += &format!("; {}", format_plural(incidents.len() as u64, "incident"));
    }
    // The list has the worst first, and the last of equals is taken.
    let judged = incidents
        .iter()
        .rev()
        .map(|it| (verdict_of(it, is_software), it));
    match judged.max_by_key(|(verdict, _)| *verdict) {
        Some((verdict, incident)) if verdict != CheckVerdict::Pass => {
            outcome.verdict = verdict;
            outcome.advice.push(format!("{}.", incident.fate()));
            outcome.advice.extend(incident.evidence.first().cloned());
            outcome.advising(
                "to see it in full, use `cqtrace run HOST --pattern pingpong --duration 10s`",
            )
        }
        _ => outcome,
    }
}

/// Also returns the median round trip.
pub fn check(prober: &Prober) -> Result<(CheckOutcome, Option<i64>)> {
    let probe = prober.probe_twice(&prober.pingpong(DURATION))?;
    let outcome = match (probe.round_trips(), &probe.error) {
        (Some(times), _) => judge(times, probe.summary.listed_incidents(), prober.is_software)
            .after_failure(probe.earlier_error.as_ref()),
        (None, error) => {
            let outcome = match probe.has_started() {
                true => CheckOutcome::new(CheckVerdict::Fail, "the ping-pong did not finish"),
                false => CheckOutcome::skipped("the ping-pong could not start"),
            };
            error.iter().fold(outcome, CheckOutcome::because_of)
        }
    };
    Ok((outcome, probe.round_trips().map(|times| times.p50)))
}
