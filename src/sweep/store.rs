//! A sweep's folder. `sweep.json` says what the sweep is, and a run is done once its JSON is in
//! `runs/`.

use std::fs::File;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use serde::{Deserialize, Serialize};

use super::{Grid, SweepResults};
use crate::error::{Error, Result};
use crate::output::folder::{self, SWEEP_JSON};
use crate::output::{OutputFile, log};
use crate::stats::{Ending, Outcome, Summary};

const FORMAT: u32 = 1;
const RUNS: &str = "runs";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SweepManifest {
    format: u32,
    /// A random id. Each run's JSON has it too, so that a run from another sweep is noticed.
    id: String,
    /// What must be the same, besides the grid, for runs to belong to one sweep.
    pub setting: SweepSetting,
    #[serde(flatten)]
    pub grid: Grid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SweepSetting {
    pub cqtrace: String,
    pub client: String,
    pub server: String,
    pub interface: Option<String>,
    pub cpus: Vec<usize>,
    pub traces: bool,
}

impl SweepManifest {
    pub fn new(setting: SweepSetting, grid: Grid) -> Self {
        Self {
            format: FORMAT,
            id: format!("{:016x}", fastrand::u64(..)),
            setting,
            grid,
        }
    }

    fn comparable_settings(&self) -> Vec<(String, String)> {
        let setting = serde_json::to_value(&self.setting).expect("it has only text and numbers");
        let setting = setting
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key.clone(), value.to_string()));
        // A later release may finish a sweep. Each run's JSON says which one measured it.
        let setting = setting.filter(|(key, _)| key != "cqtrace");
        let flags = self
            .grid
            .parameters
            .iter()
            .map(|flag| (format!("--{}", flag.title()), flag.values.join(",")));
        setting
            .chain(flags)
            .chain([("--repeat".to_owned(), self.grid.repeats.to_string())])
            .collect()
    }

    fn difference(&self, now: &Self) -> Option<String> {
        let was = self.comparable_settings();
        let is = now.comparable_settings();
        let (name, _) = was
            .iter()
            .chain(&is)
            .find(|term| !was.contains(term) || !is.contains(term))?;
        let value = |comparable_settings: &[(String, String)]| match comparable_settings
            .iter()
            .find(|term| term.0 == *name)
        {
            Some((_, value)) if value.chars().count() > 80 => {
                value.chars().take(77).chain("...".chars()).collect()
            }
            Some((_, value)) => value.clone(),
            None => "not given".to_owned(),
        };
        Some(format!(
            "{name} was {} and is now {}",
            value(&was),
            value(&is)
        ))
    }
}

/// The `sweep` key of a run's JSON.
#[derive(Serialize, Deserialize)]
struct RunPosition {
    id: String,
    point: usize,
    repeat: usize,
    unsupported: bool,
}

fn run_path(folder: &Path, (point, repeat): (usize, usize), extension: &str) -> PathBuf {
    folder
        .join(RUNS)
        .join(format!("{point:04}-{repeat}.{extension}"))
}

pub struct MeasuredRun {
    pub summary: Summary,
    /// Whether the flags, a device or the server's limits ruled the point out.
    pub unsupported: bool,
}

impl MeasuredRun {
    fn into_outcome(self) -> Outcome {
        let mut outcome = Outcome::of(self.summary);
        if self.unsupported {
            outcome.ending = Ending::Unsupported;
        }
        outcome
    }
}

fn read_run(folder: &Path, id: &str, run: (usize, usize)) -> Result<Outcome> {
    #[derive(Deserialize)]
    struct SweepKey {
        sweep: Option<RunPosition>,
    }
    let path = run_path(folder, run, "json");
    if path.try_exists().is_ok_and(|exists| !exists) {
        return Ok(Outcome::PENDING);
    }
    let text = folder::read_text(&path)?;
    let summary = Summary::from_json(&text).map_err(|error| error.within(path.display()));
    let summary = summary.and_then(|summary| match serde_json::from_str(&text) {
        Ok(SweepKey { sweep: Some(at) })
            if at.id == id && (at.point, at.repeat) == run && summary.info.is_some() =>
        {
            let unsupported = at.unsupported;
            Ok(MeasuredRun {
                summary,
                unsupported,
            }
            .into_outcome())
        }
        _ => Err(Error::failed(format!(
            "{} is not that run of this sweep",
            path.display()
        ))),
    });
    summary.map_err(|error| {
        error.help("delete that file; the sweep's own command then measures it again")
    })
}

impl SweepResults {
    /// Reads a sweep, finished or not, and changes nothing.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(SWEEP_JSON);
        let manifest: SweepManifest = folder::read_manifest(&path, FORMAT)?;
        manifest
            .grid
            .check()
            .map_err(|error| folder::damaged(&path, error))?;
        let repeats = |point| {
            (0..manifest.grid.repeats)
                .map(|repeat| read_run(folder, &manifest.id, (point, repeat)))
                .collect()
        };
        Ok(Self {
            points: (0..manifest.grid.points())
                .map(repeats)
                .collect::<Result<_>>()?,
            manifest,
        })
    }
}

/// A folder that only this process writes to.
pub struct SweepFolder {
    pub folder: PathBuf,
    pub results: SweepResults,
    _lock: Option<Flock<File>>,
}

/// Locks the folder with `flock`, which the kernel releases however this process ends.
fn lock(folder: &Path) -> Result<Option<Flock<File>>> {
    let path = folder.join(".lock");
    let file = File::options().append(true).create(true).open(&path);
    match Flock::lock(
        file.map_err(|cause| folder::cannot_write(&path, &cause))?,
        FlockArg::LockExclusiveNonblock,
    ) {
        Ok(lock) => Ok(Some(lock)),
        Err((_, Errno::EWOULDBLOCK)) => Err(Error::failed(format!(
            "another sweep is running in {}",
            folder.display()
        ))
        .help("wait for it to end, or choose another --out")),
        Err((_, errno)) => {
            log(&format!(
                "warning: {} cannot be locked ({errno}), so start no second sweep there",
                folder.display()
            ));
            Ok(None)
        }
    }
}

impl SweepFolder {
    /// Starts this sweep in the folder, or resumes it.
    pub fn open(folder: &Path, manifest: SweepManifest) -> Result<Self> {
        folder::check_unused(folder, SWEEP_JSON)?;
        folder::create(folder)?;
        let lock = lock(folder)?;
        let path = folder.join(SWEEP_JSON);
        let has_runs = |earlier: &SweepResults| {
            earlier
                .points
                .iter()
                .flatten()
                .any(|run| run.ending != Ending::Pending)
        };
        let results = match path
            .exists()
            .then(|| SweepResults::load(folder))
            .transpose()?
            .filter(has_runs)
        {
            Some(earlier) => match earlier.manifest.difference(&manifest) {
                None => {
                    let was = &earlier.manifest.setting.cqtrace;
                    let is = &manifest.setting.cqtrace;
                    if was != is {
                        log(&format!(
                            "cqtrace {was} began this sweep, and {is} measures whatever is \
                             left of it"
                        ));
                    }
                    earlier
                }
                Some(difference) => {
                    return Err(Error::usage(format!(
                        "{} holds a different sweep: {difference}",
                        folder.display()
                    ))
                    .help(
                        "repeat that sweep's own command to finish it, or choose another --out",
                    ));
                }
            },
            None => {
                let mut file = OutputFile::create(&path)?;
                file.append_json(&manifest)?;
                file.commit()?;
                SweepResults {
                    points: vec![
                        vec![Outcome::PENDING; manifest.grid.repeats];
                        manifest.grid.points()
                    ],
                    manifest,
                }
            }
        };
        folder::create(&folder.join(RUNS))?;
        Ok(Self {
            folder: folder.to_owned(),
            results,
            _lock: lock,
        })
    }

    pub fn trace_path(&self, run: (usize, usize)) -> PathBuf {
        run_path(&self.folder, run, "csv")
    }

    pub fn record(&mut self, run: (usize, usize), measured: MeasuredRun) -> Result<&Outcome> {
        #[derive(Serialize)]
        struct SavedRun<'a> {
            #[serde(flatten)]
            summary: &'a Summary,
            sweep: RunPosition,
        }
        let sweep = RunPosition {
            id: self.results.manifest.id.clone(),
            point: run.0,
            repeat: run.1,
            unsupported: measured.unsupported,
        };
        let mut file = OutputFile::create(&run_path(&self.folder, run, "json"))?;
        file.append_json(&SavedRun {
            summary: &measured.summary,
            sweep,
        })?;
        file.commit()?;
        // Sync the folder, so that the new file survives a crash of the host. Some file systems
        // cannot.
        let _ = File::open(self.folder.join(RUNS)).and_then(|runs| runs.sync_all());
        let outcome = &mut self.results.points[run.0][run.1];
        *outcome = measured.into_outcome();
        Ok(outcome)
    }
}
