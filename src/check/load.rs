//! `latency-under-load`: a ping-pong beside a bulk stream, which is a run of its own.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

use super::prober::{BULK_BYTES, Probe, Prober};
use super::report::{CheckOutcome, CheckVerdict};
use crate::engine::Phase;
use crate::error::{Error, Result};
use crate::os::spawn_scoped;
use crate::peer::Observer;
use crate::plan::{Request, Side};
use crate::trace::WarningCode;
use crate::units::format_ns;

const PINGPONG_TIME: Duration = Duration::from_millis(300);
/// If the first stream ends too soon to cover the ping-pong, the second is tried.
const BULK_TIMES: [Duration; 2] = [Duration::from_millis(800), Duration::from_secs(3)];
/// Less than this much more than the idle round trip is the wait for a turn at the NIC, and no queue in the network.
const QUEUE_NS: i64 = 100_000;
const LONG_QUEUE_NS: i64 = 1_000_000;
/// On a software device, less than this can be the wait for a core that the stream keeps busy.
const SOFTWARE_QUEUE_NS: i64 = 20_000_000;
/// The stream keeps this much of its time in flight, since it can build no longer queue than that.
const IN_FLIGHT_SECONDS: f64 = 2e-9 * LONG_QUEUE_NS as f64;
const MAX_DEPTH: u32 = 512;
/// A stream that is slower than this share of its rate alone has not loaded the link.
const MIN_STREAM_SHARE: f64 = 0.5;

#[derive(Clone, Copy)]
pub struct LoadConditions {
    pub idle_ns: Option<i64>,
    pub has_bulk_size: bool,
    /// Whether `bandwidth` has failed, which makes any queue long.
    pub is_link_slow: bool,
    /// The stream's bits a second when it was alone.
    pub stream_rate: Option<f64>,
    pub probe_tos: Option<u8>,
}

/// Holds the ping-pong, once it is connected, until the stream is moving or has ended.
struct WaitForBulk {
    is_ready: Option<Sender<()>>,
    bulk_is_moving: Receiver<()>,
}

impl Observer for WaitForBulk {
    fn may_start(&mut self) -> bool {
        self.is_ready = None;
        self.bulk_is_moving.try_recv() != Err(TryRecvError::Empty)
    }
}

struct AnnounceBulk(Option<Sender<()>>);

impl Observer for AnnounceBulk {
    fn progress(&mut self, phase: &str, _: u64, total: Option<u64>) {
        if phase == Phase::MovingMessages.name() && total.is_some() {
            self.0 = None;
        }
    }
}

/// From a run's first post to its last completion, on this host's clock.
fn span_of(probe: &Probe) -> Option<(i64, i64)> {
    let info = probe.info();
    let sends = info.sent_by(Side::Client)?;
    let zero = info.clock.started_monotonic_ns?;
    Some((zero + sends.first_posted_ns?, zero + sends.last_polled_ns?))
}

fn stream_of(prober: &Prober, rate: Option<f64>, time: Duration) -> Request {
    let mut request = prober.bulk(Side::Client, time);
    if let Some(rate) = rate.filter(|_| !prober.is_software) {
        let bits = 8.0 * f64::from(BULK_BYTES * request.plan.connections);
        let depth = (rate * IN_FLIGHT_SECONDS / bits) as u32;
        request.depth = request.depth.max(Some(depth.min(MAX_DEPTH)));
    }
    request
}

/// Runs both at once. Each drops its sender to tell the other to go on, which it also does by failing.
fn run_together(prober: &Prober, tos: Option<u8>, stream: &Request) -> Result<[Probe; 2]> {
    let (is_ready, pingpong_is_ready) = mpsc::channel();
    let (is_moving, bulk_is_moving) = mpsc::channel();
    let mut pingpong = prober.pingpong(PINGPONG_TIME);
    pingpong.plan.tos = tos;
    pingpong.plan.warmup = 0;
    std::thread::scope(|scope| {
        let bulk = spawn_scoped(scope, "bulk", move || {
            // The ping-pong's own deadlines end this wait.
            let _ = pingpong_is_ready.recv();
            prober.run(stream, &mut AnnounceBulk(Some(is_moving)))
        })?;
        let mut observer = WaitForBulk {
            is_ready: Some(is_ready),
            bulk_is_moving,
        };
        let pingpong = prober.run(&pingpong, &mut observer);
        drop(observer);
        let bulk = (bulk.join()).unwrap_or_else(|_| Err(Error::panicked("the stream's thread")));
        Ok([pingpong?, bulk?])
    })
}

/// The median round trip beside the stream, or why there is none. A run that fails is repeated, and its error is put in
/// `earlier_error`.
fn measure(
    prober: &Prober,
    tos: Option<u8>,
    rate_alone: Option<f64>,
    earlier_error: &mut Option<Error>,
) -> Result<Result<i64, CheckOutcome>> {
    for bulk_time in BULK_TIMES {
        let stream = stream_of(prober, rate_alone, bulk_time);
        let [pingpong, bulk] = loop {
            let [pingpong, bulk] = run_together(prober, tos, &stream)?;
            let Some(error) = pingpong.error.as_ref().or(bulk.error.as_ref()) else {
                break [pingpong, bulk];
            };
            prober.require_server()?;
            let outcome = if !(pingpong.has_started() && bulk.has_started()) {
                CheckOutcome::skipped("the two runs could not both start")
            } else if earlier_error.take().is_some() {
                CheckOutcome::new(CheckVerdict::Fail, "a run failed beside the other")
            } else {
                *earlier_error = Some(error.clone());
                continue;
            };
            return Ok(Err(outcome.because_of(error)));
        };
        if let Some(warning) = (pingpong.summary.warnings())
            .find(|warning| warning.is(WarningCode::TosNotApplied) && tos != prober.plan.tos)
        {
            let outcome = CheckOutcome::skipped("--probe-tos cannot be applied here");
            return Ok(Err(outcome.advising(&warning.message)));
        }
        if let (Some(inner), Some(outer), Some(times)) =
            (span_of(&pingpong), span_of(&bulk), pingpong.round_trips())
            && outer.0 <= inner.0
            && inner.1 <= outer.1
        {
            let delivered = bulk.summary.delivered_by(Side::Client);
            let rate = delivered.and_then(|it| it.figures.bits_per_second);
            if !prober.is_software && rate < rate_alone.map(|alone| MIN_STREAM_SHARE * alone) {
                let outcome = CheckOutcome::skipped(
                    "the stream lost over half its rate beside the ping-pong",
                );
                return Ok(Err(
                    outcome.advising("give the two runs a core each, at both ends")
                ));
            }
            return Ok(Ok(times.p50));
        }
    }
    Ok(Err(CheckOutcome::skipped(
        "the stream ended before the ping-pong did",
    )))
}

/// `own_class` is the type of service of `--probe-tos`, and the median round trip with it.
fn judge(
    (idle_ns, loaded_ns): (i64, i64),
    own_class: Option<(u8, i64)>,
    is_software: bool,
    is_link_slow: bool,
) -> CheckOutcome {
    let figure = format!(
        "round trip p50 {}, idle {}",
        format_ns(loaded_ns),
        format_ns(idle_ns)
    );
    let mut outcome =
        CheckOutcome::new(CheckVerdict::Pass, figure).with_number("rtt_p50_ns", loaded_ns as f64);
    let queue_ns = if is_software {
        SOFTWARE_QUEUE_NS
    } else {
        QUEUE_NS
    };
    let excess_ns = loaded_ns - idle_ns;
    let unjudged = |outcome: CheckOutcome, reason| outcome.and(CheckOutcome::skipped(reason));
    let Some((tos, own_ns)) = own_class else {
        outcome.verdict = match excess_ns {
            _ if is_software => return unjudged(outcome, "a software device shares its CPU"),
            ..QUEUE_NS => return outcome,
            _ if is_link_slow => return unjudged(outcome, "see `bandwidth`"),
            QUEUE_NS..LONG_QUEUE_NS => CheckVerdict::Warn,
            _ => CheckVerdict::Fail,
        };
        return outcome.advising(
            "small messages wait in the stream's queue. Check that congestion control is on (on RoCE, ECN), or give \
             them a traffic class of their own, and test that with --probe-tos",
        );
    };
    outcome.figure += &format!(", with ToS {tos} {}", format_ns(own_ns));
    outcome = outcome.with_number("probe_tos_rtt_p50_ns", own_ns as f64);
    if excess_ns < queue_ns {
        return unjudged(outcome, "there was no queue to be protected from");
    }
    if own_ns - idle_ns >= excess_ns / 2 {
        outcome.verdict = CheckVerdict::Fail;
        return outcome.advising(&format!(
            "ToS {tos} does not protect small messages from the stream. Check that the NICs and the switches give it a \
             queue of its own with priority. On RoCE they must trust DSCP, which is {} here",
            tos >> 2
        ));
    }
    outcome
}

pub fn check(prober: &Prober, conditions: LoadConditions) -> Result<CheckOutcome> {
    let Some(idle_ns) = conditions.idle_ns else {
        return Ok(CheckOutcome::skipped(
            "it needs the idle round trip: see `latency`",
        ));
    };
    if !conditions.has_bulk_size {
        return Ok(CheckOutcome::skipped("it needs a stream: see `sizes`"));
    }
    let mut earlier_error = None;
    let mut measure = |tos| measure(prober, tos, conditions.stream_rate, &mut earlier_error);
    let loaded_ns = match measure(prober.plan.tos)? {
        Ok(rtt_ns) => rtt_ns,
        Err(outcome) => return Ok(outcome),
    };
    let (own_class, unmeasured) = match conditions.probe_tos {
        Some(tos) => match measure(Some(tos))? {
            Ok(rtt_ns) => (Some((tos, rtt_ns)), None),
            Err(outcome) => (None, Some(outcome)),
        },
        None => (None, None),
    };
    let outcome = judge(
        (idle_ns, loaded_ns),
        own_class,
        prober.is_software,
        conditions.is_link_slow,
    );
    Ok((unmeasured.into_iter().fold(outcome, CheckOutcome::and))
        .after_failure(earlier_error.as_ref()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_judged_by_its_length_or_by_whether_a_class_escapes_it() {
        use CheckVerdict::{Fail, Pass, Skipped, Warn};
        for (loaded_us, own_class_us, is_software, is_link_slow, verdict) in [
            (30, None, false, false, Pass),
            (300, None, false, false, Warn),
            (3_000, None, false, false, Fail),
            (3_000, None, false, true, Skipped),
            (30, None, true, false, Skipped),
            (3_000, Some(20), false, false, Pass),
            (3_000, Some(2_000), false, true, Fail),
            (30, Some(30), false, false, Skipped),
            (3_000, Some(3_000), true, false, Skipped),
            (90_000, Some(90_000), true, false, Fail),
        ] {
            let own_class = own_class_us.map(|micros| (192, micros * 1000));
            let outcome = judge(
                (5_000, loaded_us * 1000),
                own_class,
                is_software,
                is_link_slow,
            );
            assert_eq!(outcome.verdict, verdict, "{outcome:?}");
        }
    }
}
