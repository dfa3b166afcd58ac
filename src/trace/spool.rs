//! Where records go when a run's do not fit in memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::statvfs;

use crate::error::{Error, Result};
use crate::os::MemoryCgroup;
use crate::units::format_size;

/// Decides whether a spool file may grow to a length, and gives the reason if it may not.
pub type Quota = Box<dyn Fn(u64) -> io::Result<()> + Send + Sync>;

/// `--spool-dir`.
#[derive(Clone, Debug)]
pub struct SpoolDir(PathBuf);

impl SpoolDir {
    /// By default `$TMPDIR`, or else /var/tmp, which unlike /tmp is rarely in memory.
    pub fn new(chosen: Option<&Path>) -> Self {
        let default =
            || std::env::var_os("TMPDIR").map_or_else(|| "/var/tmp".into(), PathBuf::from);
        Self(chosen.map_or_else(default, Path::to_owned))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn is_in_memory(&self) -> bool {
        statfs(&self.0).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
    }

    fn failure(&self, error: &io::Error) -> Error {
        Error::failed(format!(
            "cannot spool records in {}: {error}",
            self.0.display()
        ))
        .help("choose another folder with --spool-dir, or keep fewer records with --sample")
    }

    /// A file without a name, so that nothing is left behind. `needed` bytes must be free.
    pub fn create(&self, needed: u64) -> Result<Arc<SpoolFile>> {
        self.create_within(needed, Box::new(|_| Ok(())))
    }

    /// The memory that a spool on tmpfs may take. Its pages count against the cgroup, and half is left for the rest of the run.
    fn cgroup_share(&self) -> u64 {
        if self.is_in_memory() {
            MemoryCgroup::available_bytes() / 2
        } else {
            u64::MAX
        }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let space = statvfs(&self.0).map_err(|errno| self.failure(&errno.into()))?;
        Ok(space
            .blocks_available()
            .saturating_mul(space.fragment_size())
            .min(self.cgroup_share()))
    }

    /// Fails unless `needed` bytes are free. `what` needs them.
    pub fn check_room(&self, what: &str, needed: u64) -> Result<()> {
        let free = self.free_bytes()?;
        if needed <= free {
            return Ok(());
        }
        let shortage = format!(
            "{what} need up to {}, and {} is free",
            format_size(needed),
            format_size(free)
        );
        let error = self.failure(&io::Error::other(shortage));
        Err(
            match MemoryCgroup::tightest().filter(|_| needed > self.cgroup_share()) {
                Some(cgroup) => error.noting(format_args!("it is in memory, where {cgroup}")),
                None => error,
            },
        )
    }

    pub fn create_within(&self, needed: u64, quota: Quota) -> Result<Arc<SpoolFile>> {
        self.check_room("they", needed)?;
        let cgroup_share = self.cgroup_share();
        let watch = MemoryCgroup::tightest().map(|cgroup| {
            Mutex::new(CgroupWatch {
                checked_at: 0,
                available: cgroup.available,
            })
        });
        let quota: Quota = Box::new(move |bytes| {
            if let Some(watch) = &watch {
                watch
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .check(bytes, MemoryCgroup::available_bytes)?;
            }
            if bytes > cgroup_share {
                return Err(io::Error::other(
                    "it is in memory, and they have used up their share of the cgroup's limit",
                ));
            }
            quota(bytes)
        });
        let file = tempfile::tempfile_in(&self.0).map_err(|error| self.failure(&error))?;
        Ok(Arc::new(SpoolFile {
            file,
            folder: self.clone(),
            length: AtomicU64::new(0),
            quota,
        }))
    }
}

/// Stops a spool before it uses up the cgroup's memory. The file system's type does not show whether it will, since an
/// overlay may be on tmpfs, and other clients' spools share the limit.
struct CgroupWatch {
    /// The file's length at the last check, and the cgroup's available memory then.
    checked_at: u64,
    available: u64,
}

impl CgroupWatch {
    const INTERVAL_BYTES: u64 = 2 << 20;
    const MIN_AVAILABLE_BYTES: u64 = 8 << 20;

    fn check(&mut self, length: u64, read_available: impl FnOnce() -> u64) -> io::Result<()> {
        let written = length.saturating_sub(self.checked_at);
        if written < Self::INTERVAL_BYTES {
            return Ok(());
        }
        let available = read_available();
        // A disk's page cache counts as available, so writing to a disk does not lower the figure.
        let takes_memory =
            available == 0 || self.available.saturating_sub(available) >= written / 2;
        if takes_memory && available < Self::MIN_AVAILABLE_BYTES {
            return Err(io::Error::other(
                "it is in memory, and they have nearly reached the cgroup's limit",
            ));
        }
        self.checked_at = length;
        self.available = available;
        Ok(())
    }
}

/// Chunks of many journals. Each starts with the offset of its journal's next chunk and its own
/// length, so no index grows in memory.
pub struct SpoolFile {
    file: File,
    folder: SpoolDir,
    length: AtomicU64,
    quota: Quota,
}

const HEADER_BYTES: u64 = 16;

impl SpoolFile {
    pub fn bytes(&self) -> u64 {
        self.length.load(Ordering::Relaxed)
    }

    fn write(&self, words: &[u64], at: u64) -> Result<()> {
        self.file
            .write_all_at(bytemuck::cast_slice(words), at)
            .map_err(|error| self.folder.failure(&error))
    }

    fn read(&self, words: &mut [u64], at: u64) -> Result<()> {
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(words), at)
            .map_err(|error| self.folder.failure(&error))
    }
}

/// One journal's chunks in a spool file.
#[derive(Clone)]
pub(super) struct Chain {
    file: Arc<SpoolFile>,
    first: u64,
    last: u64,
    chunks: u64,
    pub(super) words: u64,
}

impl Chain {
    pub(super) fn new(file: &Arc<SpoolFile>) -> Self {
        Self {
            file: file.clone(),
            first: 0,
            last: 0,
            chunks: 0,
            words: 0,
        }
    }

    /// On failure the chain is as it was.
    pub(super) fn append(&mut self, words: &[u64]) -> Result<()> {
        let file = &self.file;
        let bytes = HEADER_BYTES + size_of_val(words) as u64;
        let at = file.length.fetch_add(bytes, Ordering::Relaxed);
        (file.quota)(at + bytes).map_err(|reason| file.folder.failure(&reason))?;
        file.write(&[0, words.len() as u64], at)?;
        file.write(words, at + HEADER_BYTES)?;
        match self.chunks {
            0 => self.first = at,
            _ => file.write(&[at], self.last)?,
        }
        self.last = at;
        self.chunks += 1;
        self.words += words.len() as u64;
        Ok(())
    }

    /// Moves the first chunk into `words`, if there is one.
    pub(super) fn take_first(&mut self, words: &mut Vec<u64>) -> Result<bool> {
        if self.chunks == 0 {
            return Ok(false);
        }
        let mut header = [0; 2];
        self.file.read(&mut header, self.first)?;
        words.resize(header[1] as usize, 0);
        self.file.read(words, self.first + HEADER_BYTES)?;
        self.first = header[0];
        self.chunks -= 1;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The MiB written before the watch refuses more, if it does within 1,000.
    fn stops_at(available_after: impl Fn(u64) -> u64) -> Option<u64> {
        let mut watch = CgroupWatch {
            checked_at: 0,
            available: available_after(0) << 20,
        };
        (1..=1000).find(|&mib| {
            watch
                .check(mib << 20, || available_after(mib) << 20)
                .is_err()
        })
    }

    #[test]
    fn a_spool_stops_before_it_fills_the_cgroup_and_one_on_a_disk_goes_on() {
        assert_eq!(stops_at(|written| 50u64.saturating_sub(written)), Some(44));
        // Two other clients' spools grow as fast.
        assert_eq!(
            stops_at(|written| 50u64.saturating_sub(3 * written)),
            Some(16)
        );
        assert_eq!(stops_at(|_| 3), None);
    }
}
