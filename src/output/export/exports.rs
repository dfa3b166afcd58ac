//! A run's export files, from their creation before the run to their commit after it.

use std::sync::Weak;

use super::row_writer::{RowWriter, WrittenRows};
use super::{Content, ExportPaths, Format, LineFormat, Needs, SummarySink};
use crate::error::{Error, Result};
use crate::output::OutputFile;
use crate::plan::Plan;
use crate::stats::Summary;
use crate::trace::{Column, Row};

struct OpenExport {
    format: &'static Format,
    file: OutputFile,
    companion: Option<OutputFile>,
}

/// Files that are open and still empty.
pub struct Exports {
    files: Vec<OpenExport>,
    takes_stdout: bool,
}

/// Exports that take rows, and wait for the summary. Dropping them leaves no file.
#[derive(Default)]
pub struct PendingExports {
    /// Each with its companion.
    writing: Vec<(RowWriter, Option<OutputFile>)>,
    written: Vec<(WrittenRows, Option<OutputFile>)>,
    summaries: Vec<(SummarySink, OutputFile)>,
}

/// The formats of the exports that take rows. One that has no lines, or has stopped, makes none.
pub struct LineFormats(Vec<Option<Weak<dyn LineFormat>>>);

/// Some rows' lines, in each of the [`LineFormats`].
pub type Lines = Vec<Vec<u8>>;

impl LineFormats {
    /// Overwrites `lines`.
    pub fn encode(&self, rows: &[Row], lines: &mut Lines) {
        lines.resize(self.0.len(), Vec::new());
        for (format, out) in self.0.iter().zip(lines) {
            out.clear();
            if let Some(format) = format.as_ref().and_then(Weak::upgrade) {
                format.lines(rows, out);
            }
        }
    }
}

impl Exports {
    /// Checks the paths and creates the files, so that a mistake shows before the run.
    pub fn open(paths: &ExportPaths) -> Result<Self> {
        paths.check_distinct(&[])?;
        let mut files = Vec::new();
        for export in paths.resolve()? {
            files.push(OpenExport {
                format: export.format,
                file: OutputFile::create(export.path)?,
                companion: export
                    .companion
                    .as_deref()
                    .map(OutputFile::create)
                    .transpose()?,
            });
        }
        Ok(Self {
            files,
            takes_stdout: paths.takes_stdout(),
        })
    }

    /// Whether an export goes to standard output, which must then hold nothing else.
    pub fn takes_stdout(&self) -> bool {
        self.takes_stdout
    }

    /// Says that another file of the command's goes to standard output.
    pub fn leave_stdout(&mut self) {
        self.takes_stdout = true;
    }

    pub fn needs(&self, wanted: Needs) -> bool {
        let mut contents = self.files.iter().map(|export| &export.format.content);
        contents
            .any(|content| matches!(content, Content::Summary { needs, .. } if *needs == wanted))
    }

    /// Starts a writer for each export of rows.
    pub fn start(self, columns: &[Column], plan: Option<&Plan>) -> PendingExports {
        let mut pending = PendingExports::default();
        for export in self.files {
            match export.format.content {
                Content::Rows { encoder, .. } => {
                    let writer = RowWriter::new(export.file, encoder(columns, plan));
                    pending.writing.push((writer, export.companion));
                }
                Content::Summary { sink, .. } => pending.summaries.push((sink, export.file)),
            }
        }
        pending
    }
}

impl PendingExports {
    pub fn takes_rows(&self) -> bool {
        !self.writing.is_empty()
    }

    pub fn line_formats(&self) -> LineFormats {
        let writers = self.writing.iter();
        LineFormats(writers.map(|(writer, _)| writer.line_format()).collect())
    }

    /// `lines` is what [`PendingExports::line_formats`] made of the rows.
    pub fn write_rows(&mut self, rows: &[Row], lines: &Lines) {
        for ((writer, _), lines) in self.writing.iter_mut().zip(lines) {
            writer.write(rows, lines);
        }
    }

    /// Waits until every row is written. An export that failed is dropped, and its error returned.
    pub fn flush_rows(&mut self) -> Vec<Error> {
        let mut failures = Vec::new();
        for (writer, companion) in self.writing.drain(..) {
            match writer.finish() {
                Ok(file) => self.written.push((file, companion)),
                Err(error) => failures.push(error),
            }
        }
        failures
    }

    /// Drops the exports of rows, so that they leave no file.
    pub fn discard_rows(&mut self) {
        self.flush_rows();
        self.written.clear();
    }

    /// Whether rows went to standard output and its reader stopped early, as `head` does.
    pub fn reader_has_closed(&self) -> bool {
        self.written
            .iter()
            .any(|(file, _)| file.reader_has_closed())
    }

    /// Writes the summary and commits every file. One failure does not stop the others.
    pub fn commit(self, summary: &Summary) -> Vec<Error> {
        let mut failures = Vec::new();
        for (file, companion) in self.written {
            failures.extend(commit_rows(file, companion, summary).err());
        }
        for (sink, mut file) in self.summaries {
            let saved = sink(summary, &mut file).and_then(|()| file.commit());
            failures.extend(saved.err());
        }
        failures
    }
}

/// A trace and its JSON are replaced together or not at all, so they never describe different runs.
fn commit_rows(rows: WrittenRows, companion: Option<OutputFile>, summary: &Summary) -> Result<()> {
    let mut file = rows.end(summary)?;
    let Some(mut companion) = companion else {
        return file.commit();
    };
    file.seal()?;
    companion.append_json(summary)?;
    companion.seal()?;
    file.commit()?;
    companion.commit()
}
