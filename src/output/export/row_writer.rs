//! Encodes rows on the calling thread, while another thread compresses and writes them.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use super::RowSink;
use crate::error::Result;
use crate::os::spawn;
use crate::output::OutputFile;
use crate::stats::Summary;
use crate::trace::Row;

const CHUNK_BYTES: usize = 1 << 18;
const QUEUED_CHUNKS: usize = 8;

/// A failure is reported only by `finish`, so that the other exports still get every row.
pub(super) struct RowWriter {
    sink: Box<dyn RowSink>,
    chunk: Vec<u8>,
    /// `None` once the thread has stopped, because it failed or the reader closed the pipe.
    queue: Option<SyncSender<Vec<u8>>>,
    thread: Result<JoinHandle<Result<OutputFile>>>,
}

impl RowWriter {
    pub fn new(mut file: OutputFile, mut sink: Box<dyn RowSink>) -> Self {
        let (queue, chunks) = sync_channel::<Vec<u8>>(QUEUED_CHUNKS);
        let thread = spawn("export", move || {
            while !file.reader_has_closed()
                && let Ok(chunk) = chunks.recv()
            {
                file.append(&chunk)?;
            }
            Ok(file)
        });
        let mut chunk = Vec::new();
        sink.header(&mut chunk);
        Self {
            sink,
            chunk,
            queue: Some(queue),
            thread,
        }
    }

    pub fn write(&mut self, row: &Row) {
        if self.queue.is_none() {
            return;
        }
        self.sink.row(row, &mut self.chunk);
        if self.chunk.len() >= CHUNK_BYTES {
            self.send_chunk();
        }
    }

    fn send_chunk(&mut self) {
        let chunk = std::mem::replace(&mut self.chunk, Vec::with_capacity(2 * CHUNK_BYTES));
        if let Some(queue) = &self.queue
            && queue.send(chunk).is_err()
        {
            self.queue = None;
        }
    }

    pub fn finish(mut self) -> Result<WrittenRows> {
        self.send_chunk();
        drop(self.queue);
        let file = self
            .thread?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(WrittenRows {
            file,
            sink: self.sink,
        })
    }
}

/// A file that has its rows, and waits for its footer.
pub(super) struct WrittenRows {
    file: OutputFile,
    sink: Box<dyn RowSink>,
}

impl WrittenRows {
    pub fn reader_has_closed(&self) -> bool {
        self.file.reader_has_closed()
    }

    /// Returns the file, whole but not yet committed.
    pub fn end(mut self, summary: &Summary) -> Result<OutputFile> {
        let mut footer = Vec::new();
        self.sink.footer(summary, &mut footer)?;
        self.file.append(&footer)?;
        Ok(self.file)
    }
}
