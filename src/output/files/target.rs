//! Resolves an output path to standard output, a stream or a regular file.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Linux's own limit on symbolic links in one path.
const MAX_LINKS: usize = 40;

/// What an output path refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OutputTarget {
    Stdout,
    /// A pipe, a device or an inherited descriptor, which is written directly and cannot be
    /// replaced.
    Stream(PathBuf),
    /// A regular file, with all symbolic links in its path resolved.
    Regular(PathBuf),
}

fn is_stdout(file: &Metadata) -> bool {
    let stdout = io::stdout()
        .as_fd()
        .try_clone_to_owned()
        .and_then(|stdout| File::from(stdout).metadata());
    stdout.is_ok_and(|stdout| (stdout.dev(), stdout.ino()) == (file.dev(), file.ino()))
}

impl OutputTarget {
    pub fn of(path: &Path) -> io::Result<Self> {
        let existing = fs::metadata(path).ok();
        let shares_stdout = existing
            .as_ref()
            .is_some_and(|file| !file.file_type().is_char_device() && is_stdout(file));
        if path == Path::new("-") || path == Path::new("/dev/stdout") || shares_stdout {
            return Ok(Self::Stdout);
        }
        if existing.as_ref().is_some_and(Metadata::is_dir)
            || path.as_os_str().as_encoded_bytes().ends_with(b"/")
        {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        // `canonicalize` alone would not follow a link to a file that does not exist yet.
        let mut path = std::path::absolute(path)?;
        for _ in 0..MAX_LINKS {
            let (folder, name) = path
                .parent()
                .zip(path.file_name())
                .ok_or(io::ErrorKind::IsADirectory)?;
            let folder = folder.canonicalize()?;
            path = folder.join(name);
            match fs::read_link(&path) {
                _ if folder.starts_with("/proc") => return Ok(Self::Stream(path)),
                Ok(target) => path = folder.join(target),
                Err(_) if existing.as_ref().is_some_and(|file| !file.is_file()) => {
                    return Ok(Self::Stream(path));
                }
                Err(_) => return Ok(Self::Regular(path)),
            }
        }
        Err(io::Error::from_raw_os_error(libc::ELOOP))
    }
}
