//! The folder of a sweep or a mesh, as `report` and `compare` take it.

use std::path::Path;

use super::export::{ExportArgs, parse_each};
use crate::error::{Error, Result};
use crate::output::export::{Exports, csv, html};
use crate::output::folder::{MESH_JSON, SWEEP_JSON};
use crate::stats::Threshold;
use crate::{mesh, sweep};

pub enum Folder {
    Sweep(sweep::SweepResults),
    Mesh(mesh::MeshResults),
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        if path.join(SWEEP_JSON).exists() {
            return sweep::SweepResults::load(path).map(Self::Sweep);
        }
        if path.join(MESH_JSON).exists() {
            return mesh::MeshResults::load(path).map(Self::Mesh);
        }
        Err(Error::failed(format!(
            "{} is a folder with no {SWEEP_JSON} or {MESH_JSON}",
            path.display()
        ))
        .help("name a trace, a summary, or the --out of a sweep or a mesh"))
    }
}

/// `cqtrace report DIR`.
pub fn report(path: &Path, exports: &ExportArgs) -> Result<()> {
    let paths = &exports.paths;
    let thresholds: Vec<Threshold> = parse_each(&exports.require)?;
    let others = paths.clone().without(&csv::FORMAT).without(&html::FORMAT);
    if let Some(format) = others.formats().next() {
        return Err(Error::usage(format!(
            "{} holds many runs, and --{} is for one",
            path.display(),
            format.flag
        ))
        .help("use --csv for a row for each run, or name one run's file"));
    }
    for manifest in [SWEEP_JSON, MESH_JSON] {
        paths.check_not_overwriting(&path.join(manifest))?;
    }
    // Opening the paths finds a bad one before anything is written. They stay open, since closing
    // a pipe would end its reader.
    let _held_open = Exports::open(paths)?;
    let score = match Folder::open(path)? {
        Folder::Sweep(sweep) => sweep.present(paths, &thresholds)?,
        Folder::Mesh(mesh) => mesh.present(paths, &thresholds)?,
    };
    if thresholds.is_empty() {
        Ok(())
    } else {
        score.verdict()
    }
}
