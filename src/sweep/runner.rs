//! Runs the points that are not yet done, saving each before the next.

use std::path::Path;
use std::time::{Duration, Instant};

use super::store::{MeasuredRun, SweepFolder, SweepManifest, SweepSetting};
use super::{Grid, summary_csv};
use crate::clock::unix_now_ns;
use crate::error::{Error, ErrorKind, Result};
use crate::output::export::ExportPaths;
use crate::output::folder::SUMMARY_CSV;
use crate::output::{ProgressDisplay, log};
use crate::peer::{Client, Destination, Observer, host_name};
use crate::plan::Request;
use crate::report::{Finalised, Outputs, Source, finalise};
use crate::stats::{Coverage, Ending, Outcome, SCHEMA, Summary, Threshold};
use crate::trace::{RunInfo, RunStatus};
use crate::units::format_duration;

/// The sweep stops after this many runs in a row fail to reach the server, since the rest would
/// only wait for their timeouts.
const MAX_UNREACHED: u32 = 3;

pub struct Sweep {
    pub grid: Grid,
    /// One for each point.
    pub requests: Vec<Request>,
    pub client: Client,
    pub thresholds: Vec<Threshold>,
    pub traces: bool,
    pub retry_failed: bool,
}

fn is_unreached(outcome: &Outcome) -> bool {
    let info = outcome
        .summary
        .as_ref()
        .and_then(|summary| summary.info.as_ref());
    outcome.ending == Ending::Failed && info.is_some_and(|info| info.server.is_none())
}

/// The progress bar of the whole sweep. Each run's progress redraws it.
struct SweepProgress {
    bar: ProgressDisplay,
    done: u64,
    total: u64,
}

impl Observer for SweepProgress {
    fn progress(&mut self, _: &str, _: u64, _: Option<u64>) {
        self.bar.update("Sweeping", self.done, Some(self.total));
    }
}

impl Sweep {
    fn setting(&self) -> SweepSetting {
        let local = &self.client.local;
        let choices = [
            local.bind.clone(),
            local.device.as_ref().map(ToString::to_string),
            local.gid_index.map(|index| format!("GID {index}")),
            (self.client.peer_device.as_ref()).map(|device| format!("to {device}")),
        ];
        let choices: Vec<String> = choices.into_iter().flatten().collect();
        SweepSetting {
            cqtrace: env!("CARGO_PKG_VERSION").to_owned(),
            client: host_name(),
            server: match &self.client.destination {
                Destination::Host { name, port } => format!("{name} port {port}"),
                Destination::Loopback { .. } => "loopback".to_owned(),
            },
            interface: (!choices.is_empty()).then(|| choices.join(", ")),
            cpus: self.client.host.cpus.clone(),
            traces: self.traces,
        }
    }

    /// Runs the sweep. The folder's CSV and page are written even if it stops early.
    pub fn run(&self, folder: &Path) -> Result<()> {
        let mut store = SweepFolder::open(
            folder,
            SweepManifest::new(self.setting(), self.grid.clone()),
        )?;
        let stopped = self.run_remaining(&mut store);
        let score = store
            .results
            .present(&ExportPaths::in_folder(folder), &self.thresholds)?;
        stopped?;
        score.verdict()
    }

    fn is_due(&self, outcome: &Outcome) -> bool {
        match outcome.ending {
            Ending::Complete => false,
            Ending::Pending | Ending::Interrupted => true,
            Ending::Failed | Ending::Unsupported => self.retry_failed || is_unreached(outcome),
        }
    }

    fn run_remaining(&self, store: &mut SweepFolder) -> Result<()> {
        let due: Vec<_> = self
            .grid
            .runs()
            .filter(|run| self.is_due(&store.results.points[run.0][run.1]))
            .collect();
        let all = self.grid.runs().count();
        if due.len() < all {
            log(&format!(
                "{} of {all} runs are already in {}",
                all - due.len(),
                store.folder.display()
            ));
        }
        let mut progress = SweepProgress {
            bar: ProgressDisplay::new(),
            done: 0,
            total: due.len() as u64,
        };
        let started = Instant::now();
        let mut unreached = 0;
        let mut csv_due = started;
        let resume = "the same command finishes the rest";
        for &run in &due {
            self.client
                .interrupt
                .check()
                .map_err(|error| error.help(resume))?;
            if unreached == MAX_UNREACHED {
                return Err(Error::failed(format!(
                    "the sweep stopped: {unreached} runs in a row did not reach the server"
                ))
                .help("fix the errors listed above, then run the same command again"));
            }
            let measured = self.measure(store, run, &mut progress)?;
            let outcome = store.record(run, measured)?;
            if is_unreached(outcome) {
                unreached += 1;
            } else if outcome.ending != Ending::Unsupported {
                unreached = 0;
            }
            progress.done += 1;
            let left = started
                .elapsed()
                .mul_f64((progress.total - progress.done) as f64 / progress.done as f64);
            let left = format_duration(Duration::from_secs(left.as_secs_f64().ceil() as u64));
            let number = all - due.len() + progress.done as usize;
            let name = self.grid.name(run.0);
            log(&format!(
                "[{number}/{all}, {left} left] {name}: {}",
                outcome.explanation()
            ));

            if Instant::now() >= csv_due {
                let writing = Instant::now();
                summary_csv::save(
                    &store.results,
                    &self.thresholds,
                    &store.folder.join(SUMMARY_CSV),
                )?;
                // Rewriting thousands of rows after every short run would take longer than the
                // runs.
                csv_due = Instant::now()
                    + 10 * writing.elapsed().saturating_sub(Duration::from_millis(50));
            }
        }
        self.client
            .interrupt
            .check()
            .map_err(|error| error.help(resume))
    }

    /// Makes one run. A failed run is returned as a summary; only what would fail every point is an
    /// error.
    fn measure(
        &self,
        store: &mut SweepFolder,
        run: (usize, usize),
        progress: &mut SweepProgress,
    ) -> Result<MeasuredRun> {
        let request = &self.requests[run.0];
        if let Err(refusal) = request.fit(&[]) {
            let mut info = RunInfo::new(request.plan.clone(), unix_now_ns());
            info.mark_failed(&refusal);
            let summary = Summary {
                schema: SCHEMA,
                info: Some(info),
                coverage: Coverage::Whole,
                selection: None,
                notices: Vec::new(),
                thresholds: Vec::new(),
                incidents: None,
                whole_run_times: None,
                earlier_times: None,
                excerpt: Default::default(),
                incidents_omitted: 0,
                omitted_causes: Vec::new(),
                streams: Vec::new(),
            };
            return Ok(MeasuredRun {
                summary,
                unsupported: true,
            });
        }
        let outputs = Outputs::files(&ExportPaths::csv(
            self.traces.then(|| store.trace_path(run)),
        ))?;
        let trace = self.client.run(request, progress)?;
        let Finalised {
            mut summary,
            result,
        } = finalise(Source::of_run(&trace.info, &trace), outputs);
        if let Err(error) = result {
            summary.fail_if_complete(&error);
            let measured = MeasuredRun {
                summary,
                unsupported: false,
            };
            return Err(match store.record(run, measured) {
                Ok(_) => error.noting("its summary is kept, and --retry-failed runs it again"),
                Err(_) => error,
            });
        }
        if summary.status() == Some(RunStatus::Complete) {
            // This only puts the verdicts in the run's JSON. All runs are judged together at the
            // end.
            let _ = summary.require(&self.thresholds);
        }
        // A full server refuses a client before it has seen the plan, which does not make the point
        // unsupported.
        let is_refused = trace
            .error
            .as_ref()
            .is_some_and(|error| error.kind() == ErrorKind::Unsupported);
        Ok(MeasuredRun {
            summary,
            unsupported: is_refused && trace.info.server.is_some(),
        })
    }
}
