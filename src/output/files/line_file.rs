//! A file that is written a line at a time, for a reader to follow.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

use super::{OutputTarget, stream, write_error};
use crate::error::{Error, Result};

pub struct LineFile {
    name: String,
    file: File,
    is_stdout: bool,
    /// Set once a stalled reader has been given up after a signal, so that it is not waited for again.
    gave_up: Option<Error>,
}

impl LineFile {
    /// `-` is standard output. An existing file is emptied, unless `appends`.
    pub fn open(path: &Path, appends: bool) -> Result<Self> {
        let name = match path == Path::new("-") {
            true => "standard output".to_owned(),
            false => path.display().to_string(),
        };
        if (path.extension()).is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
            return Err(Error::usage(format!(
                "{name} is written a line at a time, so it cannot be compressed"
            ))
            .help("leave out .gz"));
        }
        let open = |target: OutputTarget| -> io::Result<(File, bool)> {
            let file = match &target {
                OutputTarget::Stdout => stream::stdout()?,
                OutputTarget::Stream(path) => stream::open(path)?,
                OutputTarget::Regular(path) => {
                    // Writing always at the end lets logrotate empty the file in place.
                    let file = OpenOptions::new().create(true).append(true).open(path)?;
                    if !appends {
                        file.set_len(0)?;
                    }
                    file
                }
            };
            Ok((file, target == OutputTarget::Stdout))
        };
        let (file, is_stdout) =
            (OutputTarget::of(path).and_then(open)).map_err(|cause| write_error(&name, &cause))?;
        Ok(Self {
            name,
            file,
            is_stdout,
            gave_up: None,
        })
    }

    pub fn is_stdout(&self) -> bool {
        self.is_stdout
    }

    /// It is not a failure if standard output's reader has closed it, as `head` does.
    pub fn write(&mut self, lines: &str) -> Result<()> {
        self.gave_up.clone().map_or(Ok(()), Err)?;
        match stream::write_all(&mut self.file, lines.as_bytes()) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe && self.is_stdout => Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                Err(self.gave_up.insert(write_error(&self.name, &cause)).clone())
            }
            written => written.map_err(|cause| write_error(&self.name, &cause)),
        }
    }

    pub fn write_json(&mut self, value: &impl serde::Serialize) -> Result<()> {
        self.write(&(serde_json::to_string(value).expect("it has only string keys") + "\n"))
    }
}
