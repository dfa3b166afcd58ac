//! `sizes`: messages of rising size both ways, with every byte checked.

use super::prober::{BULK_BYTES, Probe, Prober, SMALL_BYTES};
use super::report::{CheckOutcome, CheckVerdict};
use crate::error::Result;
use crate::plan::{Direction, Pattern, Request, Side};
use crate::trace::WarningCode;
use crate::units::format_exact_size;

/// Inline, around each usual MTU, and of many packets.
const SIZES: [u32; 7] = [SMALL_BYTES, 256, 1024, 2048, 4096, BULK_BYTES, 1 << 20];
/// The search for the first size that fails ends once that is known to one part in this many.
const PRECISION: u32 = 8;
const MESSAGES: u64 = 4;

/// A few verified messages of this size each way.
pub fn request_of(prober: &Prober, size: u32) -> Request {
    let mut request = prober.request(Pattern::Exchange, size);
    (request.plan.count, request.plan.verify) = (Some(MESSAGES), true);
    (request.depth, request.rx_depth) = (Some(1), Some(2));
    request
}

fn shown(size: u32) -> String {
    format_exact_size(size.into())
}

/// Whether messages of `next` bytes would take so long that they might pass for lost.
fn would_be_too_slow(probe: &Probe, size: u32, next: u32) -> bool {
    let sends = Side::ALL
        .iter()
        .filter_map(|&side| probe.summary.stream(side, Direction::Tx));
    let slowest_ns = sends
        .filter_map(|it| Some(it.figures.latency_ns?.min))
        .max();
    // A small message's time is mostly not its bytes'.
    size >= BULK_BYTES
        && slowest_ns.unwrap_or(0) as u64 * u64::from(next / size)
            > probe.info().plan.timeout_ns / 4
}

/// Narrows down the size from which messages fail, between one that passed and one that did not.
fn explain_failure(
    prober: &Prober,
    mut passed: u32,
    mut failed: u32,
    probe: &Probe,
) -> Result<CheckOutcome> {
    while passed > 0 && failed - passed > passed / PRECISION {
        // The geometric mean finds it in few steps even between sizes that are far apart.
        let middle = ((u64::from(passed) * u64::from(failed)).isqrt() as u32).next_multiple_of(8);
        match prober.probe(&request_of(prober, middle))? {
            Probe { error: None, .. } => passed = middle,
            probe if probe.has_started() && middle < failed => failed = middle,
            _ => break,
        }
    }
    let figure = match passed {
        0 => format!("even {} does not arrive intact", shown(failed)),
        _ => format!(
            "{} arrives intact, and {} does not",
            shown(passed),
            shown(failed)
        ),
    };
    let outcome = CheckOutcome::new(CheckVerdict::Fail, figure)
        .with_number("largest_passed_bytes", passed.into())
        .with_number("smallest_failed_bytes", failed.into());
    let mut warnings = probe.summary.warnings();
    Ok(
        match warnings.find(|it| it.is(WarningCode::LargePacketsDropped)) {
            Some(warning) => {
                (outcome.advising("the path drops large packets")).advising(&warning.remedy)
            }
            None => probe.error.iter().fold(outcome, CheckOutcome::because_of),
        },
    )
}

/// Also returns whether messages of [`BULK_BYTES`] get through.
pub fn check(prober: &Prober) -> Result<(CheckOutcome, bool)> {
    let mut passed = 0;
    let mut failed_once = None;
    let mut limit = String::new();
    for (index, &size) in SIZES.iter().enumerate() {
        let mut probe = prober.probe_twice(&request_of(prober, size))?;
        failed_once = (probe.earlier_error.take().map(|error| (size, error))).or(failed_once);
        match &probe.error {
            None => passed = size,
            Some(_) if probe.has_started() => {
                return Ok((
                    explain_failure(prober, passed, size, &probe)?,
                    passed >= BULK_BYTES,
                ));
            }
            Some(error) => {
                let figure = format!("{} and more could not be tried", shown(size));
                return Ok((
                    CheckOutcome::skipped(figure).because_of(error),
                    passed >= BULK_BYTES,
                ));
            }
        }
        if (SIZES.get(index + 1)).is_some_and(|&next| would_be_too_slow(&probe, size, next)) {
            limit = ", and larger ones would take too long".to_owned();
            break;
        }
    }
    let outcome = match failed_once {
        Some((size, error)) => {
            let figure = format!("{} failed once, and then arrived", shown(size));
            CheckOutcome::new(CheckVerdict::Warn, figure).because_of(&error)
        }
        None => {
            let figure = format!(
                "{} to {} arrive intact{limit}",
                shown(SIZES[0]),
                shown(passed)
            );
            CheckOutcome::new(CheckVerdict::Pass, figure)
        }
    };
    Ok((
        outcome.with_number("largest_passed_bytes", passed.into()),
        true,
    ))
}
