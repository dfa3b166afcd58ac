//! `paths`: a ping-pong from each of several UDP source ports, which switches hash onto different equal-cost paths.
//!
//! Each port has a run of its own, so a dead one stops no other. Its control connection keeps to a port that is known to work.

use std::time::Duration;

use super::prober::{FIRST_UDP_PORT, Probe, Prober};
use super::report::{CheckOutcome, CheckVerdict, PathOutcome};
use super::sizes;
use crate::connect::udp_port::ports_from;
use crate::error::{Error, ErrorKind, Result};
use crate::explain::Cause;
use crate::peer::Destination;
use crate::plan::{Plan, Request};
use crate::units::{format_ns, format_plural};

const TIME_PER_PATH: Duration = Duration::from_millis(50);
/// 67 ms, so that a dead path runs out of retries in half a second.
const ACK_TIMEOUT: u8 = 14;
/// A path is bad only if it is so this many times, each time beside a new measurement of the best.
const TRIES: usize = 3;
const SLOW_FACTOR: i64 = 2;
const MIN_EXCESS_NS: i64 = 2_000;
/// A software device's times move this much with what else its host does.
const MIN_SOFTWARE_EXCESS_NS: i64 = 1_000_000;
/// It fills a packet at any MTU.
const LARGE_BYTES: u32 = 4096;
/// If large packets fail on this many paths and pass on none, it is the whole link, which `sizes` reports.
const MAX_FIRST_LARGE_FAILURES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum PathSample {
    Answered {
        rtt_ns: i64,
        has_retransmitted: bool,
    },
    Dead,
    /// The run was refused.
    Untried,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PathFault {
    Dead,
    Slow,
    Lossy,
    DropsLargePackets,
    /// It was dead, and then answered.
    Intermittent,
}

impl PathFault {
    fn verdict(self) -> CheckVerdict {
        match self {
            Self::Intermittent => CheckVerdict::Warn,
            _ => CheckVerdict::Fail,
        }
    }
}

impl PathSample {
    fn rtt_ns(self) -> Option<i64> {
        match self {
            Self::Answered { rtt_ns, .. } => Some(rtt_ns),
            Self::Dead | Self::Untried => None,
        }
    }

    fn is_lossy(self) -> bool {
        matches!(
            self,
            Self::Answered {
                has_retransmitted: true,
                ..
            }
        )
    }

    fn fault_beside(self, best: Self, min_excess_ns: i64) -> Option<PathFault> {
        match self.rtt_ns().zip(best.rtt_ns()) {
            _ if self == Self::Dead => Some(PathFault::Dead),
            Some((own, best)) if own > (SLOW_FACTOR * best).max(best + min_excess_ns) => {
                Some(PathFault::Slow)
            }
            Some(_) if self.is_lossy() && !best.is_lossy() => Some(PathFault::Lossy),
            _ => None,
        }
    }
}

/// Makes runs on chosen ports.
struct PathProber<'a> {
    prober: &'a Prober<'a>,
    ack_timeout: u8,
    /// Why the last ping-pong that failed did so.
    last_error: Option<Error>,
}

impl PathProber<'_> {
    fn probe(&self, mut request: Request, udp_port: u16) -> Result<Probe> {
        (request.plan.udp_port, request.plan.ack_timeout) =
            (Some(udp_port), Some(self.ack_timeout));
        self.prober.probe(&request)
    }

    fn measure(&mut self, udp_port: u16) -> Result<PathSample> {
        let probe = self.probe(self.prober.pingpong(TIME_PER_PATH), udp_port)?;
        let mut incidents = probe.summary.listed_incidents().iter();
        let sample = match (probe.round_trips(), &probe.error) {
            (Some(times), _) => PathSample::Answered {
                rtt_ns: times.p50,
                has_retransmitted: incidents.any(|it| it.cause == Cause::Retransmission),
            },
            (None, Some(error)) if error.kind() == ErrorKind::Failed => PathSample::Dead,
            (None, _) => PathSample::Untried,
        };
        self.last_error = probe.error.or(self.last_error.take());
        Ok(sample)
    }

    /// Whether large packets pass, unless the run was refused.
    fn passes_large(&self, udp_port: u16) -> Result<Option<bool>> {
        let probe = self.probe(sizes::request_of(self.prober, LARGE_BYTES), udp_port)?;
        Ok(probe.has_started().then_some(probe.error.is_none()))
    }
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
        let was_dead = *sample == PathSample::Dead;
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
        if was_dead && sample.rtt_ns().is_some() {
            fault.get_or_insert(PathFault::Intermittent);
        }
    }
    Ok(paths)
}

fn is_good((_, sample, fault): &JudgedPath) -> bool {
    sample.rtt_ns().is_some() && fault.is_none()
}

/// Finds the good paths that drop large packets, if others pass them.
fn judge_large_packets(
    paths: &mut [JudgedPath],
    mut passes: impl FnMut(u16) -> Result<Option<bool>>,
) -> Result<()> {
    let (mut has_any_passed, mut failed) = (false, Vec::new());
    for (port, _, fault) in paths.iter_mut().filter(|path| is_good(path)) {
        match passes(*port)? {
            Some(true) => has_any_passed = true,
            Some(false) => failed.push((*port, fault)),
            None => return Ok(()),
        }
        if !has_any_passed && failed.len() == MAX_FIRST_LARGE_FAILURES {
            break;
        }
    }
    for (port, fault) in failed.into_iter().filter(|_| has_any_passed) {
        if passes(port)? == Some(false) {
            *fault = Some(PathFault::DropsLargePackets);
        }
    }
    Ok(())
}

/// Occasional loss does not move a median, so a path without it comes first.
fn fastest(paths: &[JudgedPath]) -> Option<JudgedPath> {
    let good = paths.iter().filter(|path| is_good(path));
    (good.min_by_key(|(_, sample, _)| (sample.is_lossy(), sample.rtt_ns()))).copied()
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
    let mut outcome = CheckOutcome::new(CheckVerdict::Pass, "");
    for (fault, name) in [
        (PathFault::Dead, "dead"),
        (PathFault::Slow, "slow"),
        (PathFault::Lossy, "losing packets"),
        (PathFault::DropsLargePackets, "dropping large packets"),
        (PathFault::Intermittent, "dead for a moment"),
    ] {
        let with_it = paths.iter().filter(|path| path.2 == Some(fault));
        let ports: Vec<_> = with_it.map(|path| path.0.to_string()).collect();
        if ports.is_empty() {
            continue;
        }
        outcome.verdict = outcome.verdict.max(fault.verdict());
        counts.push(format!("{} {name}", ports.len()));
        let times = (range(Some(fault)).zip(range(None)))
            .filter(|_| fault == PathFault::Slow)
            .map(|(slow, good)| format!(", at {slow} where the others take {good}"));
        let noun = if ports.len() == 1 { "port" } else { "ports" };
        let (ports, times) = (ports.join(", "), times.unwrap_or_default());
        outcome = outcome.advising(&format!("{name}: UDP source {noun} {ports}{times}"));
    }
    let bad = paths
        .iter()
        .find_map(|&(port, _, fault)| Some((port, fault?)));
    match (bad, range(None)) {
        (Some((port, fault)), _) => {
            let (cause, size) = match fault {
                PathFault::DropsLargePackets => ("A switch's MTU", " -S 4k"),
                _ => ("A link or a switch", ""),
            };
            CheckOutcome {
                figure: format!("of {tried} paths: {}", counts.join(", ")),
                ..outcome.advising(&format!(
                    "{cause} on their route is the likely cause. Trace it with \
                     `traceroute -U -p 4791 --sport={port} HOST` from each end, and repeat one with \
                     `cqtrace run HOST --pattern pingpong{size} --udp-port {port}`"
                ))
            }
        }
        (None, Some(times)) if tried > 1 => {
            CheckOutcome::new(CheckVerdict::Pass, format!("{tried} paths, from {times}"))
        }
        (None, _) => CheckOutcome::skipped("it takes two paths to compare"),
    }
}

/// Leaves `prober` on the fastest path.
pub fn check(
    prober: &mut Prober,
    flags: &Plan,
    count: usize,
) -> Result<(CheckOutcome, Vec<PathOutcome>)> {
    let skipped = |reason| Ok((CheckOutcome::skipped(reason), Vec::new()));
    let known_port = match prober.plan.common_udp_port {
        _ if flags.flow_label.is_some() => return skipped("--flow-label has chosen one path"),
        _ if matches!(prober.client.destination, Destination::Loopback { .. }) => {
            return skipped("--loopback has no switch to choose a path");
        }
        None => {
            return skipped("it needs RoCE v2, and a driver whose UDP source port can be chosen");
        }
        Some(port) => port,
    };
    let ports = Vec::from_iter(ports_from(flags.udp_port.unwrap_or(FIRST_UDP_PORT)).take(count));
    let min_excess_ns = if prober.is_software {
        MIN_SOFTWARE_EXCESS_NS
    } else {
        MIN_EXCESS_NS
    };
    let mut runs = PathProber {
        prober,
        ack_timeout: flags.ack_timeout.unwrap_or(ACK_TIMEOUT),
        last_error: None,
    };
    let mut paths = judge_ports(&ports, min_excess_ns, |port| runs.measure(port))?;
    // A run that also fails on a port that works says nothing about any path.
    let has_no_answer = count > 0 && paths.iter().all(|path| path.1.rtt_ns().is_none());
    if has_no_answer && runs.measure(known_port)?.rtt_ns().is_none() {
        (paths.iter_mut()).for_each(|path| *path = (path.0, PathSample::Untried, None));
    }
    judge_large_packets(&mut paths, |port| runs.passes_large(port))?;
    let mut outcome = outcome_of(&paths);
    let untried = (paths.iter().filter(|path| path.1 == PathSample::Untried)).count();
    if untried > 0 {
        let ports = format_plural(untried as u64, "port");
        let reason = CheckOutcome::skipped(format!("{ports} could not be tried"));
        let reason = (runs.last_error.iter()).fold(reason, CheckOutcome::because_of);
        outcome = if untried == count {
            reason
        } else {
            outcome.and(reason)
        };
    }
    if let Some((port, ..)) = fastest(&paths) {
        prober.plan.common_udp_port = Some(port);
    }
    let listed = paths.iter().map(|&(udp_port, sample, fault)| PathOutcome {
        udp_port,
        verdict: match (sample, fault) {
            (_, Some(fault)) => fault.verdict(),
            (PathSample::Untried, None) => CheckVerdict::Skipped,
            (_, None) => CheckVerdict::Pass,
        },
        rtt_ns: sample.rtt_ns(),
    });
    Ok((outcome, listed.collect()))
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
                (6, _) => answered(3_900, true),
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
                (5, PathFault::Intermittent),
                (6, PathFault::Lossy)
            ]
        );
        assert_eq!(
            outcome_of(&paths).figure,
            "of 7 paths: 1 dead, 1 slow, 1 losing packets, 1 dead for a moment"
        );
    }

    #[test]
    fn a_path_drops_large_packets_only_if_another_passes_them() {
        let sample = PathSample::Answered {
            rtt_ns: 4_000,
            has_retransmitted: false,
        };
        for (passing, named, runs) in [(1..5, vec![0, 5], 8), (0..0, vec![], 4)] {
            let mut paths = [0, 1, 2, 3, 4, 5].map(|port| (port, sample, None));
            let mut made = 0;
            let passes = |port| {
                made += 1;
                Ok(Some(passing.contains(&port)))
            };
            judge_large_packets(&mut paths, passes).unwrap();
            let bad = paths.iter().filter(|path| path.2.is_some());
            assert_eq!(
                (Vec::from_iter(bad.map(|path| path.0)), made),
                (named, runs)
            );
        }
    }
}
