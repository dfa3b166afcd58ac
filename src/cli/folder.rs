//! The folder of a sweep or a mesh, as `report` and `compare` take it.

use std::path::Path;

use super::export::ExportArgs;
use crate::error::{Error, Result};
use crate::output::Exports;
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
    let (paths, thresholds) = (
        exports.paths(),
        exports.require.iter().map(|text| text.parse()),
    );
    let thresholds: Vec<Threshold> = thresholds.collect::<Result<_>>()?;
    if paths.print || paths.json.is_some() {
        return Err(Error::usage(format!(
            "{} holds many runs, and --print and --json are for one",
            path.display()
        ))
        .help("use --csv for a row for each run, or name one run's file"));
    }
    [SWEEP_JSON, MESH_JSON]
        .into_iter()
        .try_for_each(|manifest| paths.spare(&path.join(manifest)))?;
    // Finds a path that cannot be written, or is given twice, before anything is. Closing a pipe would end its reader.
    let _held_open = Exports::open(&paths, Vec::new())?;
    let score = match Folder::open(path)? {
        Folder::Sweep(sweep) => {
            sweep.present(&paths, &thresholds)?;
            sweep.score(&thresholds)
        }
        Folder::Mesh(mesh) => mesh.present(&paths, &thresholds)?,
    };
    if thresholds.is_empty() {
        Ok(())
    } else {
        score.verdict()
    }
}
