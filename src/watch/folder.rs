//! The folder of kept traces, within its size limit.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::reporter::WatchFinding;
use crate::error::{Error, Result};
use crate::output::OutputFile;
use crate::output::export::{ExportPaths, companion_of};
use crate::output::folder::cannot_write;
use crate::report::{Companion, Outputs, Saved, Source, finalise};
use crate::stats::Summary;
use crate::trace::RunStatus;

/// Each trace has a JSON beside it. A limit below this would keep nothing.
const MIN_KEEP_BYTES: u64 = 256 << 10;
/// No line of a trace is shorter.
const MIN_ROW_BYTES: u64 = 40;
const STAGING_PREFIX: &str = ".cqtrace-watch-";

/// They are ordered as they are removed: the mildest first, and among equals the oldest, which its name begins with.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct KeptTrace {
    /// The messages that were lost or never sent, and then the longest time.
    severity: (u64, Option<i64>),
    path: PathBuf,
    bytes: u64,
}

/// An outage ranks as a stall as long as the timeout.
fn severity_of(summary: &Summary) -> (u64, Option<i64>) {
    let worst = summary.listed_incidents().first().map(|it| it.severity());
    let outage = (summary.plan())
        .filter(|_| summary.status() == Some(RunStatus::Failed))
        .map(|plan| (0, i64::try_from(plan.timeout_ns).ok()));
    worst.max(outage).unwrap_or_default()
}

fn bytes_with_json(trace: &Path) -> u64 {
    let bytes = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
    bytes(trace) + bytes(&companion_of(trace))
}

impl KeptTrace {
    /// Only a trace that a watch made, and that still has the name that it was given. The rest is the user's.
    fn find(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?.strip_suffix(".csv")?;
        let (time, _) = name.split_once("Z-")?;
        let (date, clock) = time.split_once('T')?;
        humantime::parse_rfc3339(&format!("{date}T{}Z", clock.replace('-', ":"))).ok()?;
        let saved = Saved::open(&companion_of(&path), Companion::Ignored).ok()?;
        let summary = saved.summarise().ok()?;
        summary.plan()?.watch.then(|| Self {
            severity: severity_of(&summary),
            bytes: bytes_with_json(&path),
            path,
        })
    }

    fn remove(&self) -> Result<()> {
        for path in [&self.path, &companion_of(&self.path)] {
            match fs::remove_file(path) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(cannot_write(path, &cause));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

pub struct KeepFolder {
    path: PathBuf,
    max_bytes: u64,
    traces: BTreeSet<KeptTrace>,
}

impl KeepFolder {
    /// Creates the folder, or takes over the traces that an earlier watch left in it.
    pub fn open(path: &Path, max_bytes: u64) -> Result<Self> {
        if max_bytes < MIN_KEEP_BYTES {
            return Err(
                Error::usage("--keep-size has no room for a trace").help("give 256k or more")
            );
        }
        let files =
            (fs::create_dir_all(path).and_then(|()| fs::read_dir(path))).map_err(|cause| {
                Error::failed(format!("cannot use the folder {}: {cause}", path.display()))
                    .help("give --keep a folder that you can write to")
            })?;
        OutputFile::create(&path.join("trace.csv"))?;
        let mut folder = Self {
            path: path.to_owned(),
            max_bytes,
            traces: BTreeSet::new(),
        };
        for file in files.flatten() {
            let name = file.file_name();
            if name
                .as_encoded_bytes()
                .starts_with(STAGING_PREFIX.as_bytes())
            {
                // A watch that was killed while it saved a trace left this. If it stays, it only takes space.
                let _ = fs::remove_dir_all(file.path());
            }
            folder.traces.extend(KeptTrace::find(file.path()));
        }
        folder.shrink_to(max_bytes)?;
        Ok(folder)
    }

    /// Saves the trace, and removes milder ones to make room. Returns its path, unless there was no room for it.
    pub(super) fn keep(&mut self, finding: &WatchFinding) -> Result<Option<PathBuf>> {
        let cause = match finding.summary.listed_incidents().first() {
            Some(worst) if !finding.is_outage => worst.cause.name(),
            _ => "outage",
        };
        // Colons would make scp take the name for a host's.
        let time = humantime::format_rfc3339_millis(finding.time()).to_string();
        let stem = format!("{}-{cause}", time.replace(':', "-"));
        let mut name = format!("{stem}.csv");
        for number in 2.. {
            if !self.path.join(&name).exists() {
                break;
            }
            name = format!("{stem}-{number}.csv");
        }

        let rows: u64 = finding
            .summary
            .streams
            .iter()
            .map(|it| it.figures.rows)
            .sum();
        let mut new = KeptTrace {
            severity: severity_of(&finding.summary),
            path: self.path.join(&name),
            bytes: rows * MIN_ROW_BYTES,
        };
        self.traces.retain(|trace| trace.path.exists());
        // A full folder would otherwise cost a whole trace's writing for every mild incident.
        if !self.has_room_for(&new) {
            return Ok(None);
        }

        // It is written elsewhere in the folder first, so that only a trace that stays is ever seen under its name.
        let staging = (tempfile::Builder::new().prefix(STAGING_PREFIX))
            .tempdir_in(&self.path)
            .map_err(|cause| cannot_write(&self.path, &cause))?;
        let staged = staging.path().join(&name);
        let source = Source {
            earlier_times: finding.summary.earlier_times.clone(),
            ..Source::of_run(&finding.trace.info, &finding.trace)
        };
        let outputs = Outputs::files(&ExportPaths::csv(Some(staged.clone())))?;
        finalise(source, outputs).result?;
        new.bytes = bytes_with_json(&staged);
        if !self.has_room_for(&new) {
            return Ok(None);
        }
        self.shrink_to(self.max_bytes - new.bytes)?;
        for (from, to) in [
            (companion_of(&staged), &companion_of(&new.path)),
            (staged, &new.path),
        ] {
            fs::rename(from, to).map_err(|cause| cannot_write(to, &cause))?;
        }
        let path = new.path.clone();
        self.traces.insert(new);
        Ok(Some(path))
    }

    /// Whether it would fit if all the milder traces were removed.
    fn has_room_for(&self, new: &KeptTrace) -> bool {
        let worse: u64 = self.traces.range(new..).map(|trace| trace.bytes).sum();
        worse + new.bytes <= self.max_bytes
    }

    fn shrink_to(&mut self, bytes: u64) -> Result<()> {
        let mut total: u64 = self.traces.iter().map(|trace| trace.bytes).sum();
        while total > bytes
            && let Some(mildest) = self.traces.pop_first()
        {
            mildest.remove()?;
            total -= mildest.bytes;
        }
        Ok(())
    }
}
