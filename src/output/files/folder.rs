//! What the folders of a sweep and of a mesh have in common.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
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

/// Makes NFS forget which names it has seen in this folder and those above it. It trusts them, and trusts that others are
/// missing, for up to a minute unless their folder is opened again.
fn refresh(folder: &Path) {
    let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
    for ancestor in Vec::from_iter(folder.ancestors()).into_iter().rev() {
        // Without O_DIRECTORY, this would wait on a named pipe.
        drop(
            File::options()
                .read(true)
                .custom_flags(libc::O_DIRECTORY)
                .open(ancestor),
        );
    }
}

/// Refuses a folder that has results which `manifest` does not account for.
pub fn check_unused(folder: &Path, manifest: &str) -> Result<()> {
    const RESULTS: [&str; 6] = [
        SWEEP_JSON,
        MESH_JSON,
        SUMMARY_CSV,
        REPORT_HTML,
        "runs",
        "ranks",
    ];
    refresh(folder);
    // The folder is listed because looking for the manifest by name would make NFS remember that it is missing.
    let names: Vec<_> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name())
        .collect();
    let Some(found) = RESULTS
        .into_iter()
        .find(|result| names.iter().any(|name| name == result))
    else {
        return Ok(());
    };
    // Another rank may be creating the manifest and then the other files, and a listing can miss the first of those.
    refresh(folder);
    if folder.join(manifest).exists() {
        return Ok(());
    }
    Err(Error::usage(format!(
        "{} already has a {found} from something else",
        folder.display()
    ))
    .help("choose another --out, or delete that folder"))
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
