//! `cqtrace watch`: runs that never end by themselves, one after the other. `docs/watch.md` describes it.

mod baseline;
mod folder;
mod metrics;
mod reporter;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use self::baseline::Baseline;
pub use self::folder::KeepFolder;
pub use self::metrics::WatchMetrics;
use self::reporter::{Reporter, WatchFinding};
use crate::error::{Error, ErrorKind, Result};
use crate::intervals::{IntervalFigures, IntervalMeter, IntervalSink, IntervalWriter, MeterSpan};
use crate::os::wait_for_input;
use crate::peer::{Client, ConnectedQp, LiveCount, Observer, WatchWindow};
use crate::plan::Request;
use crate::report::Source;
use crate::stats::Summary;
use crate::trace::{RunInfo, Trace, Warning, WarningCode};
use crate::units::{format_count, format_nanos};

/// The least time between two tries to connect.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How often at most to say that messages were not examined.
const SKIP_WARNING_INTERVAL: Duration = Duration::from_secs(600);

pub struct Watch {
    pub client: Client,
    pub request: Request,
    pub interval: Duration,
    pub writer: IntervalWriter,
    pub folder: Option<KeepFolder>,
    pub metrics: WatchMetrics,
}

struct WatchSink {
    writer: IntervalWriter,
    metrics: Arc<WatchMetrics>,
    is_failing: bool,
}

impl IntervalSink for WatchSink {
    fn record(&mut self, nanos: i64) {
        self.metrics.record_time(nanos);
    }

    /// A full disk is shown when it fills, and does not end the watch.
    fn write(&mut self, interval: &IntervalFigures) -> Result<()> {
        self.metrics.add_interval(interval);
        let written = self.writer.write(interval).and(self.metrics.save());
        if let Err(error) = &written
            && !self.is_failing
        {
            crate::output::print_error(error);
        }
        self.is_failing = written.is_err();
        written.map_err(Error::already_shown)
    }
}

struct Watcher {
    meter: IntervalMeter,
    reporter: Reporter,
    metrics: Arc<WatchMetrics>,
    baseline: Baseline,
    /// Whether messages have begun to move in the current run, and in any.
    is_up: bool,
    has_been_up: bool,
    /// When the outage began, and the last error in it that was shown.
    outage: Option<(SystemTime, String)>,
    /// Whether the warnings of the set-up have been shown.
    has_warned: bool,
    warned_of_skipping: Option<Instant>,
}

impl Watch {
    /// Runs until it is interrupted. It gives up only on flags that cannot work with this server.
    pub fn run(self) -> Result<()> {
        let metrics = Arc::new(self.metrics);
        metrics.save()?;
        let reporter = Reporter::start(self.folder, metrics.clone(), self.writer.leaves_stdout())?;
        let sink = WatchSink {
            writer: self.writer,
            metrics: metrics.clone(),
            is_failing: false,
        };
        let mut watcher = Watcher {
            meter: IntervalMeter::start(self.interval, MeterSpan::Watch, sink)?,
            reporter,
            metrics,
            baseline: Baseline::default(),
            is_up: false,
            has_been_up: false,
            outage: None,
            has_warned: false,
            warned_of_skipping: None,
        };
        let watched = watcher.run_until_stopped(&self.client, &self.request);
        watcher.metrics.set_up(false);
        let reported = watcher.reporter.finish();
        watched.and(watcher.meter.finish(None)).and(reported)
    }
}

impl Watcher {
    fn run_until_stopped(&mut self, client: &Client, request: &Request) -> Result<()> {
        while !client.interrupt.is_raised() {
            let started = Instant::now();
            let trace = client.run(request, self)?;
            self.conclude(trace)?;
            let pause = RETRY_INTERVAL.saturating_sub(started.elapsed());
            wait_for_input([client.interrupt.as_fd()], pause)?;
        }
        Ok(())
    }

    /// Reports how a run ended, and keeps its last window if that has anything to show.
    fn conclude(&mut self, trace: Trace) -> Result<()> {
        let was_up = std::mem::take(&mut self.is_up);
        let failure = (trace.error.clone()).filter(|it| it.kind() != ErrorKind::Interrupted);
        if let Some(error) = &failure {
            if error.kind() == ErrorKind::Unsupported && !self.has_been_up {
                return Err(error.clone());
            }
            self.note_outage(error, was_up);
        }
        if was_up {
            let summary = self.summarise(&trace);
            if failure.is_some() || !summary.listed_incidents().is_empty() {
                let time = self.report(trace, summary, failure.is_some());
                // It began when the messages stopped, which can be a whole timeout before that was noticed.
                self.outage.iter_mut().for_each(|(since, _)| *since = time);
            }
        }
        // The next run may take another path.
        self.baseline = Baseline::default();
        Ok(())
    }

    fn note_outage(&mut self, error: &Error, was_up: bool) {
        self.metrics.set_up(false);
        if was_up {
            self.metrics.add_outage();
        }
        let (_, shown) = (self.outage).get_or_insert_with(|| (SystemTime::now(), String::new()));
        if shown != error.message() {
            error.message().clone_into(shown);
            let help = error.remedy().map(|remedy| format!(" Help: {remedy}."));
            let state = if was_up { "Outage" } else { "Cannot connect" };
            let help = help.unwrap_or_default();
            self.reporter
                .say(format!("{state}: {error}.{help} Trying again."));
        }
    }

    fn summarise(&self, trace: &Trace) -> Summary {
        let source = Source {
            earlier_times: self.baseline.times(),
            ..Source::of_run(&trace.info, trace)
        };
        // If the rows cannot be read, the summary says that the run failed, and has no incidents.
        source.summarise().summary
    }

    /// Returns the time under which the trace is kept.
    fn report(&mut self, trace: Trace, summary: Summary, is_outage: bool) -> SystemTime {
        let listed = summary.listed_incidents().iter().map(|it| &it.cause);
        (self.metrics).add_incidents(listed.chain(&summary.omitted_causes));
        let finding = WatchFinding {
            trace,
            summary,
            is_outage,
            found_at: SystemTime::now(),
        };
        let time = finding.time();
        self.reporter.report(finding);
        time
    }
}

impl Observer for Watcher {
    fn connected(&mut self, info: &RunInfo, _: &mut dyn Iterator<Item = ConnectedQp>) {
        let server = info.server.as_ref().map_or("", |server| &server.host);
        let after = match self.outage.take() {
            Some((since, _)) => {
                format!(
                    ", after {}",
                    format_nanos(since.elapsed().unwrap_or_default().as_nanos() as f64)
                )
            }
            None => String::new(),
        };
        self.reporter.say(format!("Connected to {server}{after}."));
    }

    fn has_intervals(&self) -> bool {
        true
    }

    fn follow(&mut self, count: LiveCount) {
        (self.is_up, self.has_been_up) = (true, true);
        self.metrics.set_up(true);
        self.reporter.save_metrics();
        self.meter.follow(count);
    }

    fn examine(&mut self, window: WatchWindow) -> bool {
        if !std::mem::replace(&mut self.has_warned, true) {
            for warning in &window.trace.info.warnings {
                self.reporter.warn(warning.clone());
            }
        }
        let summary = self.summarise(&window.trace);
        let incidents = summary.listed_incidents();
        let is_quiet = (incidents.iter()).all(|it| it.period().end < window.recent_from_ns);
        if !is_quiet && window.can_grow {
            return false;
        }
        if self.baseline.update(summary.own_times(), Instant::now()) {
            self.reporter.say(
                "Most messages have been slow for a minute, so that now counts as usual."
                    .to_owned(),
            );
        }
        if !incidents.is_empty() {
            self.report(window.trace, summary, false);
        }
        is_quiet
    }

    fn skipped(&mut self, messages: u64) {
        self.metrics.add_unexamined(messages);
        if (self.warned_of_skipping).is_none_or(|at| at.elapsed() > SKIP_WARNING_INTERVAL) {
            self.warned_of_skipping = Some(Instant::now());
            self.reporter.warn(Warning::new(
                WarningCode::RecordsOverwritten,
                format!(
                    "{} messages came faster than they could be examined, so incidents among them are missed",
                    format_count(messages)
                ),
                "lower --rate, or keep fewer records with --sample",
            ));
        }
    }
}
