//! The thread that prints what a watch finds and saves its traces, so that a slow disk or terminal cannot pass for an outage.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{KeepFolder, WatchMetrics};
use crate::error::{Error, Result};
use crate::os::spawn;
use crate::output::{LiveConsole, plain, print_error, print_warning};
use crate::plan::Direction;
use crate::stats::Summary;
use crate::trace::{Trace, Warning};
use crate::units::{format_count, format_plural};

/// Each can hold a window's records.
const MAX_WAITING: usize = 16;

/// A window with incidents, or the last before an outage.
pub struct WatchFinding {
    pub trace: Trace,
    pub summary: Summary,
    pub is_outage: bool,
    pub found_at: SystemTime,
}

impl WatchFinding {
    fn time_at(&self, at_ns: i64) -> SystemTime {
        let unix_ns = self.trace.info.started_unix_ns.saturating_add(at_ns);
        UNIX_EPOCH + Duration::from_nanos(unix_ns.max(0) as u64)
    }

    /// When its worst incident began, or for an outage when its messages stopped arriving.
    pub fn time(&self) -> SystemTime {
        let totals = &self.trace.info.totals;
        let first_to_stop = |direction| {
            let streams = totals.iter().filter(|it| it.direction == direction);
            streams.map(|it| it.last_polled_ns.unwrap_or(0)).min()
        };
        let at_ns = match self.summary.listed_incidents().first() {
            Some(worst) if !self.is_outage => Some(worst.start_ns),
            // UD sends go on completing when nothing arrives.
            _ => first_to_stop(Direction::Rx).or_else(|| first_to_stop(Direction::Tx)),
        };
        at_ns.map_or(self.found_at, |at_ns| self.time_at(at_ns))
    }

    /// Its worst incident, and when that began.
    fn description(&self) -> Option<(SystemTime, String)> {
        let (worst, others) = self.summary.listed_incidents().split_first()?;
        let mut text = format!(
            "Incident, {}: {}.",
            worst.cause.with_side(worst.side),
            worst.fate()
        );
        text.extend(worst.evidence.first().map(|reason| format!(" {reason}")));
        let smaller = others.len() as u64 + self.summary.incidents_omitted;
        if smaller > 0 {
            text += &format!(
                " Around it: {}.",
                format_plural(smaller, "smaller incident")
            );
        }
        Some((self.time_at(worst.start_ns), text))
    }
}

enum ReporterTask {
    Say(SystemTime, String),
    Warn(Warning),
    Report(Box<WatchFinding>),
    SaveMetrics,
}

pub struct Reporter {
    tasks: SyncSender<ReporterTask>,
    dropped: Arc<AtomicU64>,
    thread: JoinHandle<Result<()>>,
}

struct ReporterOutputs {
    folder: Option<KeepFolder>,
    metrics: Arc<WatchMetrics>,
    console: LiveConsole,
}

impl ReporterOutputs {
    fn print(&mut self, time: SystemTime, text: &str) -> Result<()> {
        let line = format!(
            "{} {}\n",
            humantime::format_rfc3339_seconds(time),
            plain(text)
        );
        self.console.print(&line)
    }

    fn carry_out(&mut self, task: ReporterTask) -> Result<()> {
        let done = match task {
            ReporterTask::Say(time, text) => self.print(time, &text),
            ReporterTask::Warn(warning) => {
                print_warning(&warning);
                Ok(())
            }
            ReporterTask::Report(finding) => self.report(&finding),
            ReporterTask::SaveMetrics => Ok(()),
        };
        // A failure shows when the next interval saves them too.
        let _ = self.metrics.save();
        done
    }

    fn report(&mut self, finding: &WatchFinding) -> Result<()> {
        let kept = (self.folder.as_mut()).map(|folder| folder.keep(finding));
        if let Some((time, text)) = finding.description() {
            self.print(time, &text)?;
        }
        let what = if finding.is_outage {
            "The trace up to the outage"
        } else {
            "Its trace"
        };
        match &kept {
            Some(Ok(Some(path))) => {
                self.print(finding.time(), &format!("{what} is {}", path.display()))?
            }
            Some(Ok(None)) => {
                self.print(finding.time(), &format!("{what} does not fit --keep-size."))?
            }
            Some(Err(_)) | None => {}
        }
        kept.transpose().map(drop)
    }
}

impl Reporter {
    pub fn start(
        folder: Option<KeepFolder>,
        metrics: Arc<WatchMetrics>,
        leaves_stdout: bool,
    ) -> Result<Self> {
        let (tasks, waiting) = mpsc::sync_channel(MAX_WAITING);
        let dropped = Arc::new(AtomicU64::new(0));
        let unreported = dropped.clone();
        let mut outputs = ReporterOutputs {
            folder,
            metrics,
            console: LiveConsole::new(leaves_stdout)?,
        };
        let work = move || {
            let mut outcome = Ok(());
            for task in waiting {
                let mut done = outputs.carry_out(task);
                if let count @ 1.. = unreported.swap(0, Relaxed) {
                    let message = format!("{} reports were dropped", format_count(count));
                    done = done.and(Err(Error::failed(message)
                        .help("the --keep folder or standard output could not keep up")));
                }
                if let Err(error) = done {
                    print_error(&error);
                    outcome = Err(error.already_shown());
                }
            }
            outcome
        };
        Ok(Self {
            tasks,
            dropped,
            thread: spawn("report", work)?,
        })
    }

    fn add(&self, task: ReporterTask) {
        if self.tasks.try_send(task).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    pub fn say(&self, text: String) {
        self.add(ReporterTask::Say(SystemTime::now(), text));
    }

    pub fn warn(&self, warning: Warning) {
        self.add(ReporterTask::Warn(warning));
    }

    pub fn report(&self, finding: WatchFinding) {
        self.add(ReporterTask::Report(Box::new(finding)));
    }

    pub fn save_metrics(&self) {
        self.add(ReporterTask::SaveMetrics);
    }

    /// Waits until all is printed and saved. It fails if anything could not be.
    pub fn finish(self) -> Result<()> {
        drop(self.tasks);
        (self.thread.join()).unwrap_or_else(|_| Err(Error::panicked("the reporting thread")))
    }
}
