//! Collects an export's encoded rows, while another thread compresses and writes them.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use super::{LineFormat, RowEncoder, RowSink};
use crate::error::Result;
use crate::os::spawn;
use crate::output::OutputFile;
use crate::stats::Summary;
use crate::trace::Row;

const CHUNK_BYTES: usize = 1 << 18;
const QUEUED_CHUNKS: usize = 8;

/// A failure is reported only by `finish`, so that the other exports still get every row.
pub(super) struct RowWriter {
    /// `None` once the thread has stopped, so that no more lines are made.
    format: Option<Arc<dyn LineFormat>>,
    sink: Option<Box<dyn RowSink>>,
    chunk: Vec<u8>,
    /// `None` once the thread has stopped, because it failed or the reader closed the pipe.
    queue: Option<SyncSender<Vec<u8>>>,
    thread: Result<JoinHandle<Result<OutputFile>>>,
}

impl RowWriter {
    pub fn new(mut file: OutputFile, encoder: RowEncoder) -> Self {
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
        let (format, sink) = match encoder {
            RowEncoder::Lines(format) => {
                format.header(&mut chunk);
                (Some(format), None)
            }
            RowEncoder::Sink(sink) => (None, Some(sink)),
        };
        Self {
            format,
            sink,
            chunk,
            queue: Some(queue),
            thread,
        }
    }

    pub fn line_format(&self) -> Option<Weak<dyn LineFormat>> {
        self.format.as_ref().map(Arc::downgrade)
    }

    /// `lines` is what [`RowWriter::line_format`] made of the rows.
    pub fn write(&mut self, rows: &[Row], lines: &[u8]) {
        if self.queue.is_none() {
            return;
        }
        match &mut self.sink {
            Some(sink) => rows.iter().for_each(|row| sink.row(row, &mut self.chunk)),
            None => self.chunk.extend_from_slice(lines),
        }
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
            self.format = None;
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
    sink: Option<Box<dyn RowSink>>,
}

impl WrittenRows {
    pub fn reader_has_closed(&self) -> bool {
        self.file.reader_has_closed()
    }

    /// Returns the file, whole but not yet committed.
    pub fn end(mut self, summary: &Summary) -> Result<OutputFile> {
        let mut footer = Vec::new();
        if let Some(sink) = self.sink {
            sink.footer(summary, &mut footer)?;
        }
        self.file.append(&footer)?;
        Ok(self.file)
    }
}
