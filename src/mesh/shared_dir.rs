//! The shared folder. Only rank N writes `ranks/N.*`, except that anyone may declare it gone.
//!
//! Nothing here needs locks or the hosts' clocks. Each access opens and closes its file, which is
//! what makes NFS show one host's writes to another.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Schedule;
use super::rails::Rail;
use crate::error::{Error, Result};
use crate::output::folder::{self, MESH_JSON, cannot_write};
use crate::plan::LinkLayer;
use crate::stats::Summary;
use crate::trace::Warning;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeshManifest {
    format: u32,
    pub job: String,
    pub cqtrace: String,
    #[serde(flatten)]
    pub schedule: Schedule,
    /// The plan as it was asked for. It is only compared, and is kept untyped so that a key from
    /// another release counts as a difference.
    pub workload: serde_json::Value,
}

impl MeshManifest {
    pub fn new(job: String, schedule: Schedule, workload: serde_json::Value) -> Self {
        Self {
            format: FORMAT,
            job,
            cqtrace: env!("CARGO_PKG_VERSION").to_owned(),
            schedule,
            workload,
        }
    }
}

/// A rank, and where its server listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub host: String,
    pub device: String,
    pub address: IpAddr,
    pub port: u16,
    #[serde(default)]
    pub link: Option<LinkLayer>,
    #[serde(default)]
    pub rail: Rail,
    /// What the rank found wrong with its own set-up.
    #[serde(default)]
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankState {
    /// The heartbeat count, which rises while the rank is alive.
    pub beat: u64,
    /// The rank has done all steps before this one. `None` until its server listens.
    pub step: Option<u32>,
    /// Set by an incast's target: when all senders are to begin.
    pub start_unix_ns: i64,
}

impl RankState {
    /// Not inlined, because the compiler then compares the step before checking that it is `Some`.
    /// That is harmless, but valgrind reports it.
    #[inline(never)]
    pub fn has_reached(&self, step: u32) -> bool {
        self.step >= Some(step)
    }
}

/// A line of a rank's results.
#[derive(Serialize, Deserialize)]
pub struct RunEntry {
    pub to: usize,
    pub summary: Box<Summary>,
}

#[derive(Clone)]
pub struct SharedDir {
    pub folder: PathBuf,
}

/// What a rank's `.state` file holds.
pub enum StateFile {
    /// The rank has not started.
    Missing,
    /// The rank has not written its state yet, or is writing it just now.
    Unreadable,
    Read(RankState),
}

impl StateFile {
    pub fn state(&self) -> Option<RankState> {
        match self {
            Self::Read(state) => Some(*state),
            Self::Missing | Self::Unreadable => None,
        }
    }
}

/// Why a rank is gone: what its `.gone` file holds. It is shown after the rank's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Departure {
    Interrupted,
    Failed(String),
}

impl Departure {
    /// This text is part of the folder's format, so it cannot be reworded.
    const INTERRUPTED: &str = "was interrupted";

    fn parse(text: &str) -> Self {
        match text.trim_end() {
            Self::INTERRUPTED => Self::Interrupted,
            reason => Self::Failed(reason.to_owned()),
        }
    }
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Interrupted => Self::INTERRUPTED,
            Self::Failed(reason) => reason,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Creation {
    Created,
    AlreadyExisted,
}

/// Creates a file atomically. If several ranks try, the first one's contents stay.
fn create_once(path: &Path, contents: &[u8]) -> Result<Creation> {
    let create = || {
        let mut names = tempfile::Builder::new();
        let mut file = names
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().unwrap_or(path))?;
        file.write_all(contents)?;
        // On NFS the name is made with a link, before which kernels older than 2022 do not flush the contents.
        file.as_file().sync_all()?;
        file.persist_noclobber(path)
            .map(drop)
            .map_err(|failure| failure.error)
    };
    match create() {
        Ok(()) => Ok(Creation::Created),
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(Creation::AlreadyExisted),
        Err(cause) => Err(cannot_write(path, &cause)),
    }
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it has only text for keys") + "\n"
}

impl SharedDir {
    pub fn path(&self, rank: usize, extension: &str) -> PathBuf {
        self.folder.join(format!("ranks/{rank}.{extension}"))
    }

    /// Creates the folder and its manifest, unless another rank already has.
    pub fn create(&self, manifest: &MeshManifest) -> Result<Creation> {
        folder::check_unused(&self.folder, MESH_JSON)?;
        folder::create(&self.folder)?;
        let creation = create_once(&self.folder.join(MESH_JSON), json(manifest).as_bytes())?;
        folder::create(&self.folder.join("ranks"))?;
        Ok(creation)
    }

    pub fn manifest(&self) -> Result<MeshManifest> {
        let path = self.folder.join(MESH_JSON);
        let manifest: MeshManifest = folder::read_manifest(&path, FORMAT)?;
        manifest
            .schedule
            .check()
            .map_err(|error| folder::damaged(&path, error))?;
        Ok(manifest)
    }

    /// The text of one of a rank's files, or `None` if it does not exist yet.
    pub fn read(&self, rank: usize, extension: &str) -> Result<Option<String>> {
        let path = self.path(rank, extension);
        // NFS remembers for up to a minute that a name was missing, unless its folder is opened
        // again.
        drop(File::open(self.folder.join("ranks")));
        match fs::read(&path) {
            Ok(bytes) => Ok(Some(
                String::from_utf8_lossy(&bytes)
                    .trim_start_matches('\u{feff}')
                    .to_owned(),
            )),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(
                Error::failed(format!("cannot read {}: {cause}", path.display()))
                    .help("check the shared file system"),
            ),
        }
    }

    /// Claims a rank's number by creating its state file.
    pub fn claim(&self, rank: usize) -> Result<Creation> {
        create_once(&self.path(rank, "state"), b"")
    }

    pub fn announce(&self, rank: usize, member: &Member) -> Result<()> {
        create_once(&self.path(rank, "json"), json(member).as_bytes()).map(drop)
    }

    pub fn member(&self, rank: usize) -> Result<Option<Member>> {
        let parse = |text: String| {
            serde_json::from_str(&text)
                .map_err(|cause| folder::damaged(&self.path(rank, "json"), cause))
        };
        self.read(rank, "json")?.map(parse).transpose()
    }

    /// Overwrites the state in place, since a thousand ranks that rename files in one folder would
    /// queue for its lock. The line is written twice, so that a reader can detect a partial write.
    pub fn set_state(&self, rank: usize, state: RankState) -> Result<()> {
        let path = self.path(rank, "state");
        let line = format!("{:<99}\n", json(&state).trim_end());
        let written = File::options()
            .write(true)
            .open(&path)
            .and_then(|mut file| file.write_all(line.repeat(2).as_bytes()));
        written.map_err(|cause| cannot_write(&path, &cause))
    }

    pub fn state(&self, rank: usize) -> Result<StateFile> {
        let Some(text) = self.read(rank, "state")? else {
            return Ok(StateFile::Missing);
        };
        if let Some((first, second)) = text.split_once('\n')
            && first.trim() == second.trim()
            && let Ok(state) = serde_json::from_str(first)
        {
            return Ok(StateFile::Read(state));
        }
        Ok(StateFile::Unreadable)
    }

    /// Tells the other ranks not to wait for this one. The first reason that is given stays.
    pub fn declare_gone(&self, rank: usize, departure: &Departure) -> Result<()> {
        create_once(
            &self.path(rank, "gone"),
            format!("{departure}\n").as_bytes(),
        )
        .map(drop)
    }

    /// Why a rank is gone, if it is.
    pub fn gone(&self, rank: usize) -> Result<Option<Departure>> {
        Ok(self.read(rank, "gone")?.as_deref().map(Departure::parse))
    }

    pub fn append(&self, rank: usize, entry: &RunEntry) -> Result<()> {
        let path = self.path(rank, "jsonl");
        let file = File::options().append(true).create(true).open(&path);
        let written = file.and_then(|mut file| {
            file.write_all(json(entry).as_bytes())
                .and_then(|()| file.sync_data())
        });
        written.map_err(|cause| cannot_write(&path, &cause))
    }
}
