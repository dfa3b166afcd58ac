//! A log on standard error that never makes its writer wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use super::log;
use crate::error::Result;
use crate::os::spawn;

const MAX_WAITING: usize = 1024;

pub struct Logger {
    lines: SyncSender<String>,
    dropped: Arc<AtomicU64>,
    /// Disconnects once the thread has written every line.
    writing: Receiver<()>,
}

impl Logger {
    pub fn start() -> Result<Self> {
        Self::writing_with(log)
    }

    fn writing_with(write: impl Fn(&str) + Send + 'static) -> Result<Self> {
        let (lines, waiting) = mpsc::sync_channel::<String>(MAX_WAITING);
        let (is_writing, writing) = mpsc::channel();
        let dropped = Arc::new(AtomicU64::new(0));
        let unreported = dropped.clone();
        let write_each = move || {
            let _until_the_end = is_writing;
            for line in waiting {
                write(&line);
                if let count @ 1.. = unreported.swap(0, Relaxed) {
                    write(&format!(
                        "{count} lines of this log were dropped, since nothing read it"
                    ));
                }
            }
        };
        spawn("log", write_each)?;
        Ok(Self {
            lines,
            dropped,
            writing,
        })
    }

    pub fn add(&self, line: String) {
        if self.lines.try_send(line).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Waits for the queued lines, and returns whether all were written within `timeout`.
    pub fn finish(self, timeout: Duration) -> bool {
        drop(self.lines);
        self.writing.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_find_no_room_are_counted() {
        let (write, written) = mpsc::sync_channel(0);
        let logger =
            Logger::writing_with(move |line| write.send(line.to_owned()).unwrap()).unwrap();
        (0..2000).for_each(|number| logger.add(number.to_string()));
        assert!(!logger.finish(Duration::ZERO));
        let (notices, lines): (Vec<String>, Vec<String>) =
            written.iter().partition(|line| line.contains("dropped"));
        assert_eq!(
            notices,
            [format!(
                "{} lines of this log were dropped, since nothing read it",
                2000 - lines.len()
            )]
        );
    }
}
