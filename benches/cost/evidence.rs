//! What the threads that collect the evidence for incidents take, beside the polling thread.

use std::time::Duration;

use crate::environment::{Environment, Wrappers};
use crate::figure::{Figure, Series, alternate};
use crate::report::Report;
use crate::threads::{cpu_ns, watch};
use crate::{Result, Scale};

const COLLECTORS: [&str; 2] = ["stalls", "counters"];

/// The collectors' CPU time in µs for each second of the client's run.
fn collecting_us(environment: &Environment, seconds: f64, wait: &str) -> Result<f64> {
    // The collectors' work does not depend on the rate, and a low one leaves little to summarise.
    let flags = format!("--op write --rate 10k --duration {seconds}s --wait {wait}");
    let sample = |client| {
        cpu_ns(client, &["poll"])?;
        Some((std::time::Instant::now(), cpu_ns(client, &COLLECTORS)?))
    };
    let (_, samples) = environment.watched_cqtrace(
        &Environment::stream_flags(&flags),
        &Wrappers::default(),
        |[client, _]| watch(client, Duration::from_millis(20), || sample(client)),
    )?;
    let [(from, before), .., (until, after)] = samples[..] else {
        return Err("no thread was seen collecting evidence: were they renamed?".into());
    };
    Ok((after - before) / 1e3 / (until - from).as_secs_f64())
}

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let run = |wait| collecting_us(environment, scale.evidence_seconds, wait);
    let [polling, sleeping] = alternate(scale.rounds, [&|| run("poll"), &|| run("event")])?;
    report.section(
        "Collecting the evidence for incidents: µs of CPU time a second, in other threads",
    );
    report.add(Figure::new("`--wait poll`", Series::new(polling)?));
    report.add(Figure::new("`--wait event`", Series::new(sleeping)?));
    Ok(())
}
