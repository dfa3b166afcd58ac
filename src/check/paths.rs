//! `paths`: a ping-pong from each of several UDP source ports, which switches hash onto different equal-cost paths.
//!
//! Each port has a run of its own, so a dead one stops no other. Its control connection keeps to a port that is known to work.

use std::time::Duration;

use super::prober::Prober;
use super::report::{CheckOutcome, CheckVerdict, PathOutcome};
use crate::error::{ErrorKind, Result};
use crate::explain::Cause;
use crate::peer::Destination;
use crate::units::format_ns;

const FIRST_PORT: u16 = 49_153;
const TIME_PER_PATH: Duration = Duration::from_millis(50);
/// 67 ms, so that a dead path runs out of retries in half a second.
const ACK_TIMEOUT: u8 = 14;
/// A path is bad only if it is so this many times, each time beside a new measurement of the best.
const TRIES: usize = 3;
const SLOW_FACTOR: i64 = 2;
const MIN_EXCESS_NS: i64 = 2_000;
/// A software device's times move this much with what else its host does.
const MIN_SOFTWARE_EXCESS_NS: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum PathSample {
    Answered {
        rtt_ns: i64,
        has_retransmitted: bool,
    },
    Dead,
    /// No connection could be given the port.
    Untried,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PathFault {
    Dead,
    Slow,
    Lossy,
}

impl PathSample {
    fn rtt_ns(self) -> Option<i64> {
        match self {
            Self::Answered { rtt_ns, .. } => Some(rtt_ns),
            Self::Dead | Self::Untried => None,
        }
    }

    fn fault_beside(self, best: Self, min_excess_ns: i64) -> Option<PathFault> {
        let is_lossy = |sample| {
            matches!(
                sample,
                Self::Answered {
                    has_retransmitted: true,
                    ..
                }
            )
        };
        match self.rtt_ns().zip(best.rtt_ns()) {
            _ if self == Self::Dead => Some(PathFault::Dead),
            Some((own, best)) if own > (SLOW_FACTOR * best).max(best + min_excess_ns) => {
                Some(PathFault::Slow)
            }
            Some(_) if is_lossy(self) && !is_lossy(best) => Some(PathFault::Lossy),
            _ => None,
        }
    }
}

fn measure(prober: &Prober, udp_port: u16) -> Result<PathSample> {
    let mut request = prober.pingpong(TIME_PER_PATH);
    (request.plan.udp_port, request.plan.ack_timeout) = (Some(udp_port), Some(ACK_TIMEOUT));
    let probe = prober.probe(&request)?;
    let mut incidents = probe.summary.listed_incidents().iter();
    Ok(match (probe.round_trips(), &probe.error) {
        (Some(times), _) => PathSample::Answered {
            rtt_ns: times.p50,
            has_retransmitted: incidents.any(|incident| incident.cause == Cause::Retransmission),
        },
        (None, Some(error)) if error.kind() == ErrorKind::Failed => PathSample::Dead,
        (None, _) => PathSample::Untried,
    })
}

type JudgedPath = (u16, PathSample, Option<PathFault>);

/// Measures every port, and each that seems bad again, since a host that was busy for a moment makes any path seem slow.
fn judge_ports(
    ports: &[u16],
    min_excess_ns: i64,
    mut measure: impl FnMut(u16) -> Result<PathSample>,
) -> Result<Vec<JudgedPath>> {
    let measured = ports.iter().map(|&port| Ok((port, measure(port)?, None)));
    let mut paths: Vec<JudgedPath> = measured.collect::<Result<_>>()?;
    let first_best = fastest(&paths);
    for (port, sample, fault) in &mut paths {
        let mut best = first_best.map_or(PathSample::Untried, |(_, sample, _)| sample);
        for try_number in 1..=TRIES {
            *fault = sample.fault_beside(best, min_excess_ns);
            if fault.is_none() || try_number == TRIES {
                break;
            }
            if let Some((best_port, ..)) = first_best {
                best = measure(best_port)?;
            }
            *sample = measure(*port)?;
        }
    }
    Ok(paths)
}

fn fastest(paths: &[JudgedPath]) -> Option<JudgedPath> {
    let good =
        (paths.iter()).filter(|(_, sample, fault)| sample.rtt_ns().is_some() && fault.is_none());
    good.min_by_key(|(_, sample, _)| sample.rtt_ns()).copied()
}

fn outcome_of(paths: &[JudgedPath]) -> CheckOutcome {
    let range = |fault: Option<PathFault>| {
        let times = || (paths.iter().filter(|path| path.2 == fault)).filter_map(|it| it.1.rtt_ns());
        Some(format!(
            "{} to {}",
            format_ns(times().min()?),
            format_ns(times().max()?)
        ))
    };
    let tried = (paths.iter())
        .filter(|path| path.1 != PathSample::Untried)
        .count();
    let mut counts = Vec::new();
    let mut outcome = CheckOutcome::new(CheckVerdict::Fail, "");
    for (fault, name) in [
        (PathFault::Dead, "dead"),
        (PathFault::Slow, "slow"),
        (PathFault::Lossy, "losing packets"),
    ] {
        let with_it = paths.iter().filter(|path| path.2 == Some(fault));
        let ports: Vec<_> = with_it.map(|path| path.0.to_string()).collect();
        if ports.is_empty() {
            continue;
        }
        counts.push(format!("{} {name}", ports.len()));
        let times = (range(Some(fault)).zip(range(None)))
            .filter(|_| fault == PathFault::Slow)
            .map(|(slow, good)| format!(", at {slow} where the others take {good}"));
        let noun = if ports.len() == 1 { "port" } else { "ports" };
        let (ports, times) = (ports.join(", "), times.unwrap_or_default());
        outcome = outcome.advising(&format!("{name}: UDP source {noun} {ports}{times}"));
    }
    match (paths.iter().find(|path| path.2.is_some()), range(None)) {
        (Some((port, ..)), _) => CheckOutcome {
            figure: format!("of {tried} paths: {}", counts.join(", ")),
            ..outcome.advising(&format!(
                "A link or a switch on their route is the likely cause. Trace it with \
                 `traceroute -U -p 4791 --sport={port} HOST` from each end, and repeat one with \
                 `cqtrace run HOST --pattern pingpong --udp-port {port}`"
            ))
        },
        (None, Some(times)) if tried > 1 => {
            CheckOutcome::new(CheckVerdict::Pass, format!("{tried} paths, from {times}"))
        }
        (None, _) => CheckOutcome::skipped("it takes two paths to compare"),
    }
}

/// Leaves `prober` on the fastest path.
pub fn check(
    prober: &mut Prober,
    first_port: Option<u16>,
    count: usize,
) -> Result<(CheckOutcome, Vec<PathOutcome>)> {
    let obstacle = match prober.plan.common_udp_port {
        _ if prober.plan.flow_label.is_some() => Some("--flow-label has chosen one path"),
        _ if matches!(prober.client.destination, Destination::Loopback { .. }) => {
            Some("--loopback has no switch to choose a path")
        }
        None => Some("it needs RoCE v2, and a driver whose UDP source port can be chosen"),
        Some(_) => None,
    };
    if let Some(obstacle) = obstacle {
        return Ok((CheckOutcome::skipped(obstacle), Vec::new()));
    }
    let first_port = first_port.unwrap_or(FIRST_PORT);
    let ports: Vec<u16> = (prober
        .client
        .udp_ports_from(first_port, prober.plan.connect))
    .take(count)
    .collect();
    let min_excess_ns = if prober.is_software {
        MIN_SOFTWARE_EXCESS_NS
    } else {
        MIN_EXCESS_NS
    };
    let paths = judge_ports(&ports, min_excess_ns, |port| measure(prober, port))?;
    if let Some((port, ..)) = fastest(&paths) {
        prober.plan.common_udp_port = Some(port);
    }
    let listed = paths.iter().map(|&(udp_port, sample, fault)| PathOutcome {
        udp_port,
        verdict: match (sample, fault) {
            (_, Some(_)) => CheckVerdict::Fail,
            (PathSample::Untried, None) => CheckVerdict::Skipped,
            (_, None) => CheckVerdict::Pass,
        },
        rtt_ns: sample.rtt_ns(),
    });
    Ok((outcome_of(&paths), listed.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_is_bad_every_time_is_named() {
        let answered = |rtt_ns, has_retransmitted| PathSample::Answered {
            rtt_ns,
            has_retransmitted,
        };
        let mut calls = [0; 7];
        let measure = |port: u16| {
            calls[usize::from(port)] += 1;
            Ok(match (port, calls[usize::from(port)]) {
                (0, _) => answered(4_000, false),
                (1, _) => answered(7_900, false),
                (2, _) | (3, ..3) => answered(8_100, false),
                (4, _) | (5, 1) => PathSample::Dead,
                (6, _) => answered(4_100, true),
                _ => answered(4_200, false),
            })
        };
        let paths = judge_ports(&[0, 1, 2, 3, 4, 5, 6], MIN_EXCESS_NS, measure).unwrap();
        let named: Vec<_> = (paths.iter())
            .filter_map(|it| Some((it.0, it.2?)))
            .collect();
        assert_eq!(
            named,
            [
                (2, PathFault::Slow),
                (4, PathFault::Dead),
                (6, PathFault::Lossy)
            ]
        );
        assert_eq!(
            outcome_of(&paths).figure,
            "of 7 paths: 1 dead, 1 slow, 1 losing packets"
        );
    }
}
