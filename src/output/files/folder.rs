//! What the folders of a sweep and of a mesh have in common.

use std::io;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::write_error;
use crate::error::{Error, Result};
use crate::trace::read::InputFile;

pub const SUMMARY_CSV: &str = "summary.csv";
pub const REPORT_HTML: &str = "report.html";
pub const SWEEP_JSON: &str = "sweep.json";
pub const MESH_JSON: &str = "mesh.json";

pub fn cannot_write(path: &Path, cause: &io::Error) -> Error {
    write_error(&path.display().to_string(), cause)
}

pub fn create(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(|cause| {
        Error::failed(format!(
            "cannot create the folder {}: {cause}",
            folder.display()
        ))
        .help("give --out a folder that you can write to")
    })
}

/// Refuses a folder that has results which `manifest` does not account for.
pub fn check_unused(folder: &Path, manifest: &str) -> Result<()> {
    let results = [
        SWEEP_JSON,
        MESH_JSON,
        SUMMARY_CSV,
        REPORT_HTML,
        "runs",
        "ranks",
    ];
    match results.into_iter().find(|name| folder.join(name).exists()) {
        // The manifest is checked last, since another rank may be creating it and then the other
        // files.
        Some(found) if !folder.join(manifest).exists() => Err(Error::usage(format!(
            "{} already has a {found} from something else",
            folder.display()
        ))
        .help("choose another --out, or delete that folder")),
        _ => Ok(()),
    }
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("{} is damaged: {cause}", path.display()))
        .help("restore it from a copy, or measure again")
}

pub fn read_text(path: &Path) -> Result<String> {
    InputFile::open(path)
        .and_then(|mut input| input.whole_text())
        .map_err(|error| error.within(path.display()))
}

/// Reads a JSON whose `format` must be this one.
pub fn read_manifest<T: DeserializeOwned>(path: &Path, format: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct FormatHeader {
        format: u32,
    }
    let text = read_text(path)?;
    let found = serde_json::from_str::<FormatHeader>(&text)
        .map_err(|cause| damaged(path, cause))?
        .format;
    if found != format {
        return Err(Error::failed(format!(
            "{} has format {found}, and this cqtrace reads {format}",
            path.display()
        ))
        .help("use the version of cqtrace that wrote it"));
    }
    serde_json::from_str(&text).map_err(|cause| damaged(path, cause))
}
