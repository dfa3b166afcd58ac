//! An input file, whose text can be read from the start any number of times.

use std::fs::File;
use std::io::{self, Cursor, IsTerminal, Read, Seek};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::parquet::ParquetFile;
use crate::error::{Error, Result};

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const PARQUET_MAGIC: &[u8] = b"PAR1";
/// Well above the summary of the most connections that a plan can have.
const MAX_JSON_BYTES: u64 = 1 << 29;

trait Seekable: Read + Seek {
    fn as_file(&self) -> Option<&File> {
        None
    }
}

impl Seekable for Cursor<Vec<u8>> {}

impl Seekable for File {
    fn as_file(&self) -> Option<&File> {
        Some(self)
    }
}

/// Fills the buffer even where a file system returns less, so that every pass over a file reads the
/// same blocks and so has the same parts.
struct WholeReads<R>(R);

impl<R: Read> Read for WholeReads<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.0.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(filled)
    }
}

pub struct InputFile(Box<dyn Seekable>);

pub(super) fn read_error(cause: io::Error) -> Error {
    use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
    match cause.kind() {
        UnexpectedEof | InvalidData | InvalidInput => Error::failed(format!(
            "its compressed data is cut off or damaged ({cause})"
        ))
        .help("copy it again"),
        _ => Error::failed(format!("cannot read it: {cause}"))
            .help("name a file that --csv, --parquet or --json wrote"),
    }
}

pub(super) fn scratch_error(cause: io::Error) -> Error {
    Error::failed(format!(
        "cannot keep a working copy in {}: {cause}",
        std::env::temp_dir().display()
    ))
    .help("set TMPDIR to a folder with room for the trace")
}

impl InputFile {
    /// `-` is standard input. A pipe is first copied to a temporary file.
    pub fn open(path: &Path) -> Result<Self> {
        let mut stream: Box<dyn Read> = if path != Path::new("-") {
            let file = File::open(path).map_err(read_error)?;
            let kind = file.metadata().map_err(read_error)?.file_type();
            if !std::os::unix::fs::FileTypeExt::is_fifo(&kind) {
                return Ok(Self(Box::new(file)));
            }
            Box::new(file)
        } else if io::stdin().is_terminal() {
            return Err(Error::usage("it is a terminal").help("pipe a trace in, or name a file"));
        } else {
            Box::new(io::stdin())
        };
        let mut copy = tempfile::tempfile().map_err(scratch_error)?;
        io::copy(&mut stream, &mut copy).map_err(scratch_error)?;
        Ok(Self(Box::new(copy)))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(Box::new(Cursor::new(bytes)))
    }

    /// Also rewinds the file.
    fn is_gzip(&mut self) -> Result<bool> {
        let mut magic = Vec::new();
        self.0
            .rewind()
            .and_then(|()| (&mut self.0).take(2).read_to_end(&mut magic))
            .map_err(read_error)?;
        self.0.rewind().map_err(read_error)?;
        Ok(magic == GZIP_MAGIC)
    }

    /// The text from the start, decompressed, and decoded according to its byte order mark.
    pub(super) fn text(&mut self) -> Result<Box<dyn Read + '_>> {
        let bytes: Box<dyn Read> = if self.is_gzip()? {
            Box::new(MultiGzDecoder::new(WholeReads(&mut self.0)))
        } else {
            Box::new(WholeReads(&mut self.0))
        };
        Ok(Box::new(
            DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes),
        ))
    }

    fn head(&mut self, max: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.text()?
            .take(max)
            .read_to_end(&mut bytes)
            .map_err(read_error)?;
        Ok(bytes)
    }

    pub fn is_json(&mut self) -> Result<bool> {
        Ok(self.head(256)?.trim_ascii_start().starts_with(b"{"))
    }

    pub(super) fn is_parquet(&mut self) -> Result<bool> {
        Ok(self.head(PARQUET_MAGIC.len() as u64)? == PARQUET_MAGIC)
    }

    /// The contents as a file that can be read in any order, unpacked to a temporary one if need be.
    pub(super) fn into_file(mut self) -> Result<File> {
        if !self.is_gzip()?
            && let Some(file) = self.0.as_file()
        {
            return file.try_clone().map_err(read_error);
        }
        let mut copy = tempfile::tempfile().map_err(scratch_error)?;
        io::copy(&mut self.text()?, &mut copy).map_err(|cause| match cause.raw_os_error() {
            Some(_) => scratch_error(cause),
            None => read_error(cause),
        })?;
        Ok(copy)
    }

    /// The JSON of a summary: the whole file, or a Parquet trace's metadata.
    pub fn summary_json(mut self) -> Result<String> {
        if !self.is_parquet()? {
            return self.whole_text();
        }
        let file = ParquetFile::open(self.into_file()?)?;
        let json = file.summary().map(str::to_owned);
        json.ok_or_else(|| Error::failed("its metadata has no summary"))
    }

    pub fn whole_text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.head(MAX_JSON_BYTES)?).into_owned())
    }
}
