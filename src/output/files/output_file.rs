//! A file that appears whole or not at all.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use nix::fcntl::{AT_FDCWD, AtFlags, PosixFadviseAdvice, posix_fadvise};
use nix::unistd::{AccessFlags, access, linkat};
use tempfile::TempPath;

use super::{OutputTarget, stream};
use crate::error::{Error, ErrorKind, Result};

const WRITEBACK_BYTES: usize = 32 << 20;

pub fn write_error(name: &str, cause: &io::Error) -> Error {
    let error = Error::failed(format!("cannot write {name}: {cause}"));
    match cause.kind() {
        io::ErrorKind::BrokenPipe => {
            error.help("the program that was reading it has ended: see its output")
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => error.help(
            "free some space or write to another disk; a trace is smaller as .csv.gz, \
             or with --sample",
        ),
        io::ErrorKind::FileTooLarge => {
            error.help("raise `ulimit -f`; a trace is smaller as .csv.gz, or with --sample")
        }
        io::ErrorKind::Interrupted => error.of_kind(ErrorKind::Interrupted),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            error.help("create its folder first")
        }
        io::ErrorKind::IsADirectory => error.help("name a file, not a folder"),
        io::ErrorKind::TimedOut => error.help("start the program that reads it first"),
        io::ErrorKind::WouldBlock => {
            error.help("write to a file, or resume the program that reads it")
        }
        _ => error.help("choose a file and a folder that you can write to"),
    }
}

fn folder_of(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

fn temporary_name() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".cqtrace-").suffix(".part");
    builder
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Creates a temporary file beside the target. Where the file system supports `O_TMPFILE` it has no
/// name, so that not even a killed process leaves it behind.
fn create_beside(target: &Path) -> io::Result<(File, Option<TempPath>)> {
    let nameless = OpenOptions::new()
        .write(true)
        .mode(0o666)
        .custom_flags(libc::O_TMPFILE)
        .open(folder_of(target));
    let (file, name) = match nameless {
        Ok(file) if descriptor_path(&file).exists() => (file, None),
        _ => {
            let named = temporary_name()
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(folder_of(target))?;
            let (file, name) = named.into_parts();
            (file, Some(name))
        }
    };
    match fs::metadata(target) {
        Ok(earlier) => {
            access(target, AccessFlags::W_OK)?;
            // These may fail: only root can change a file's owner, and some file systems have no
            // modes.
            let _ = fchown(&file, Some(earlier.uid()), Some(earlier.gid()));
            let _ = file.set_permissions(Permissions::from_mode(earlier.mode() & 0o777));
        }
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
        Err(cause) => return Err(cause),
    }
    Ok((file, name))
}

fn open(destination: &OutputTarget) -> io::Result<(File, Option<TempPath>)> {
    match destination {
        OutputTarget::Stdout => Ok((stream::stdout()?, None)),
        OutputTarget::Stream(path) => Ok((stream::open(path)?, None)),
        OutputTarget::Regular(target) => create_beside(target),
    }
}

/// An export. A regular file replaces the earlier one only on `commit`; if this is dropped first,
/// nothing has changed. `-` is standard output, and a name that ends in `.gz` is compressed.
pub struct OutputFile {
    name: String,
    destination: OutputTarget,
    file: Option<File>,
    temporary: Option<TempPath>,
    /// Compresses into a buffer, which each write empties into the file.
    gzip: Option<GzEncoder<Vec<u8>>>,
    /// Bytes appended since the kernel was last told to write them out.
    bytes_since_writeback: usize,
    reader_has_closed: bool,
}

impl OutputFile {
    /// Fails now if the file cannot be written.
    pub fn create(path: &Path) -> Result<Self> {
        let name = if path == Path::new("-") {
            "standard output".to_owned()
        } else {
            path.display().to_string()
        };
        let destination = OutputTarget::of(path).map_err(|cause| write_error(&name, &cause))?;
        let (file, temporary) = open(&destination).map_err(|cause| write_error(&name, &cause))?;
        // A named temporary file would be left behind by a kill during the run, so it is removed
        // now and created again at the first write.
        let file = temporary.is_none().then_some(file);
        let compressed = path
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
        let gzip = compressed.then(|| GzEncoder::new(Vec::new(), Compression::fast()));
        Ok(Self {
            name,
            destination,
            file,
            temporary: None,
            gzip,
            bytes_since_writeback: 0,
            reader_has_closed: false,
        })
    }

    /// Creates or replaces a file in one step.
    pub fn save(path: &Path, contents: &[u8]) -> Result<()> {
        let mut file = Self::create(path)?;
        file.append(contents)?;
        file.commit()
    }

    /// Whether this is standard output and its reader has closed it, as `head` does. That is not a
    /// failure and must not change the exit status, so later writes are dropped.
    pub fn reader_has_closed(&self) -> bool {
        self.reader_has_closed
    }

    fn write_out(&mut self, bytes: &[u8]) -> io::Result<()> {
        match stream::write_all(self.file()?, bytes) {
            Err(cause)
                if cause.kind() == io::ErrorKind::BrokenPipe
                    && self.destination == OutputTarget::Stdout =>
            {
                self.reader_has_closed = true
            }
            outcome => outcome?,
        }
        Ok(())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_all(bytes)
            .map_err(|cause| write_error(&self.name, &cause))?;
        self.bytes_since_writeback += bytes.len();
        if let (Some(file), WRITEBACK_BYTES..) = (&self.file, self.bytes_since_writeback) {
            // Starts writeback now, or `seal` would wait for all of a large trace. It is only
            // advice, so a failure is ignored.
            let _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
            self.bytes_since_writeback = 0;
        }
        Ok(())
    }

    pub fn append_json(&mut self, value: &impl serde::Serialize) -> Result<()> {
        let mut buffered = BufWriter::with_capacity(1 << 16, &mut *self);
        let written = serde_json::to_writer_pretty(&mut buffered, value).map_err(io::Error::from);
        let written = written
            .and_then(|()| buffered.write_all(b"\n"))
            .and_then(|()| buffered.flush());
        drop(buffered);
        written.map_err(|cause| write_error(&self.name, &cause))
    }

    fn file(&mut self) -> io::Result<&mut File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let (file, temporary) = open(&self.destination)?;
                self.temporary = temporary;
                file
            }
        };
        Ok(self.file.insert(file))
    }

    /// Finishes every step that a full disk can make fail, so that two files can then be committed
    /// together.
    pub fn seal(&mut self) -> Result<()> {
        self.try_seal()
            .map_err(|cause| write_error(&self.name, &cause))
    }

    fn try_seal(&mut self) -> io::Result<()> {
        if let Some(gzip) = self.gzip.take() {
            self.write_out(&gzip.finish()?)?;
        }
        match self.destination {
            OutputTarget::Regular(_) => self.file()?.sync_data(),
            _ => Ok(()),
        }
    }

    pub fn commit(mut self) -> Result<()> {
        self.try_seal()
            .and_then(|()| self.replace())
            .map_err(|cause| write_error(&self.name, &cause))
    }

    fn replace(&mut self) -> io::Result<()> {
        let OutputTarget::Regular(target) = self.destination.clone() else {
            return Ok(());
        };
        let descriptor = descriptor_path(self.file()?);
        let link = |name: &Path| {
            Ok(linkat(
                AT_FDCWD,
                &descriptor,
                AT_FDCWD,
                name,
                AtFlags::AT_SYMLINK_FOLLOW,
            )?)
        };
        // `linkat` cannot replace a file, so the new one is linked under a temporary name and then
        // renamed.
        let temporary = match self.temporary.take() {
            Some(temporary) => temporary,
            None => temporary_name()
                .make_in(folder_of(&target), link)?
                .into_temp_path(),
        };
        temporary.persist(target).map_err(|failure| failure.error)
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(gzip) = &mut self.gzip else {
            return self.write_out(bytes).map(|()| bytes.len());
        };
        gzip.write_all(bytes)?;
        let compressed = std::mem::take(gzip.get_mut());
        self.write_out(&compressed).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
