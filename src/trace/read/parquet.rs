//! Reads a Parquet file's rows as records, also after DuckDB, pyarrow or pandas has rewritten it
//! with other types.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::basic::{CompressionCodec, ConvertedType, LogicalType, Type as PhysicalType};
use parquet::column::reader::{ColumnReaderImpl, get_typed_column_reader};
use parquet::data_type::{BoolType, ByteArrayType, DataType, DoubleType, Int32Type, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;

use super::batch::RecordBatch;
use super::layout::column_named;
use super::record::{Dialect, Record, RecordNumbering, Records};
use crate::error::{Error, Result};

/// The key of the summary's JSON in a Parquet file's metadata.
pub const PARQUET_SUMMARY_KEY: &str = "cqtrace.summary";

/// How many rows of each column are decoded at a time.
const BATCH_ROWS: usize = 1 << 10;

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("its Parquet data is cut off or damaged ({cause})")).help("copy it again")
}

/// The parquet crate panics on some damaged files, where it could have returned an error.
fn decoding<T>(decode: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(decode)) {
        Ok(result) => result.map_err(damaged),
        Err(_) => Err(damaged("it could not be decoded")),
    }
}

/// How a column's values are stored.
#[derive(Clone, Copy)]
enum ColumnStorage {
    Boolean,
    Int32,
    Uint32,
    Int64,
    Uint64,
    Double,
    Text,
}

impl ColumnStorage {
    fn of(column: &ColumnDescriptor) -> Result<Self> {
        use ConvertedType::{DECIMAL, ENUM, INT_8, INT_16, INT_32, INT_64, NONE, UTF8};
        use ConvertedType::{UINT_8, UINT_16, UINT_32, UINT_64};
        // Nanosecond timestamps have no converted type, so they would pass for plain numbers.
        let is_date = matches!(
            column.logical_type_ref(),
            Some(LogicalType::Timestamp(_) | LogicalType::Time(_))
        );
        let converted = match column.converted_type() {
            DECIMAL if column.type_scale() == 0 => NONE,
            converted => converted,
        };
        let is_decimal = column.converted_type() == DECIMAL;
        Ok(match (column.physical_type(), converted) {
            (PhysicalType::BOOLEAN, _) => Self::Boolean,
            (PhysicalType::INT32, NONE | INT_8 | INT_16 | INT_32) => Self::Int32,
            (PhysicalType::INT32, UINT_8 | UINT_16 | UINT_32) => Self::Uint32,
            (PhysicalType::INT64, NONE | INT_64) if !is_date => Self::Int64,
            (PhysicalType::INT64, UINT_64) => Self::Uint64,
            (PhysicalType::DOUBLE, _) => Self::Double,
            (PhysicalType::BYTE_ARRAY, NONE | UTF8 | ENUM) if !is_decimal => Self::Text,
            (physical, _) => {
                let kind = match column.converted_type() {
                    _ if is_date => "a date or a time of day".to_owned(),
                    NONE => physical.to_string(),
                    converted => converted.to_string(),
                };
                let name = column.name().escape_debug();
                return Err(Error::failed(format!(
                    "{name} is stored as {kind}, which may not hold its values exactly"
                ))
                .help("save it again from the original, with its numbers as 64-bit integers"));
            }
        })
    }

    fn open(
        self,
        group: &dyn RowGroupReader,
        index: usize,
    ) -> Result<Box<dyn ColumnCells>, ParquetError> {
        fn integer(number: impl itoa::Integer, out: &mut Vec<u8>) {
            out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        }
        match self {
            Self::Boolean => cells::<BoolType>(group, index, |&n, out| integer(u8::from(n), out)),
            Self::Int32 => cells::<Int32Type>(group, index, |&n, out| integer(n, out)),
            Self::Uint32 => cells::<Int32Type>(group, index, |&n, out| integer(n as u32, out)),
            Self::Int64 => cells::<Int64Type>(group, index, |&n, out| integer(n, out)),
            Self::Uint64 => cells::<Int64Type>(group, index, |&n, out| integer(n as u64, out)),
            Self::Double => cells::<DoubleType>(group, index, write_double),
            Self::Text => cells::<ByteArrayType>(group, index, |text, out| out.extend(text.data())),
        }
    }
}

/// pandas turns a column with nulls into floating point. The `.0` tells the parser so, and it then
/// refuses a number that is large enough to have been rounded.
fn write_double(&number: &f64, out: &mut Vec<u8>) {
    let written = if number.fract() == 0.0 {
        write!(out, "{number:.1}")
    } else {
        write!(out, "{number:e}")
    };
    written.expect("writing to a vector cannot fail");
}

/// One column of one row group.
trait ColumnCells {
    /// Decodes the next `rows` rows.
    fn decode(&mut self, rows: usize) -> Result<()>;

    /// Appends the text of the next row that was decoded, or nothing for a null.
    fn append_next(&mut self, out: &mut Vec<u8>);
}

struct TypedCells<T: DataType> {
    reader: ColumnReaderImpl<T>,
    write: fn(&T::T, &mut Vec<u8>),
    /// Parquet's definition levels: 0 for a null. A column that cannot be null has none.
    levels: std::vec::IntoIter<i16>,
    values: std::vec::IntoIter<T::T>,
}

fn cells<T: DataType>(
    group: &dyn RowGroupReader,
    index: usize,
    write: fn(&T::T, &mut Vec<u8>),
) -> Result<Box<dyn ColumnCells>, ParquetError> {
    Ok(Box::new(TypedCells::<T> {
        reader: get_typed_column_reader(group.get_column_reader(index)?),
        write,
        levels: Default::default(),
        values: Default::default(),
    }))
}

impl<T: DataType> ColumnCells for TypedCells<T> {
    fn decode(&mut self, rows: usize) -> Result<()> {
        let (mut levels, mut values) = (Vec::with_capacity(rows), Vec::with_capacity(rows));
        let reader = &mut self.reader;
        let (decoded, ..) =
            decoding(|| reader.read_records(rows, Some(&mut levels), None, &mut values))?;
        if decoded != rows {
            return Err(damaged("a column ends early"));
        }
        (self.levels, self.values) = (levels.into_iter(), values.into_iter());
        Ok(())
    }

    fn append_next(&mut self, out: &mut Vec<u8>) {
        if self.levels.next() != Some(0)
            && let Some(value) = self.values.next()
        {
            (self.write)(&value, out);
        }
    }
}

pub(super) struct ParquetFile {
    reader: SerializedFileReader<File>,
    /// The columns that cqtrace knows, each with its index in the file. Others are never decoded.
    columns: Vec<(usize, ColumnStorage)>,
}

impl ParquetFile {
    pub fn open(file: File) -> Result<Self> {
        let reader = decoding(|| SerializedFileReader::new(file))?;
        let metadata = reader.metadata();
        let schema = metadata.file_metadata().schema_descr();
        let mut columns = Vec::new();
        for (index, column) in schema.columns().iter().enumerate() {
            let is_flat = column.path().parts().len() == 1 && column.max_rep_level() == 0;
            if is_flat && column_named(column.name().as_bytes()).is_some() {
                columns.push((index, ColumnStorage::of(column)?));
            }
        }
        let chunks = metadata
            .row_groups()
            .iter()
            .flat_map(|group| columns.iter().map(|&(index, _)| group.column(index)));
        for codec in chunks.map(|chunk| chunk.compression_codec()) {
            if ![CompressionCodec::SNAPPY, CompressionCodec::UNCOMPRESSED].contains(&codec) {
                return Err(Error::failed(format!(
                    "it is compressed with {codec:?}, and cqtrace reads only Snappy"
                ))
                .help("save it again with compression='snappy', or as a CSV"));
            }
        }
        Ok(Self { reader, columns })
    }

    /// The summary's JSON, unless a program that rewrote the file has dropped it.
    pub fn summary(&self) -> Option<&str> {
        let pairs = self.reader.metadata().file_metadata().key_value_metadata();
        let pair = pairs?.iter().find(|pair| pair.key == PARQUET_SUMMARY_KEY)?;
        pair.value.as_deref()
    }

    pub fn records(&self) -> ParquetRecords<'_> {
        let schema = self.reader.metadata().file_metadata().schema_descr();
        let (mut bytes, mut ends) = (Vec::new(), Vec::new());
        for &(index, _) in &self.columns {
            bytes.extend(schema.column(index).name().as_bytes());
            ends.push(bytes.len());
        }
        ParquetRecords {
            file: self,
            groups: 0..self.reader.num_row_groups(),
            columns: Vec::new(),
            undecoded_rows: 0,
            decoded_rows: 0,
            bytes,
            ends,
            number: 0,
        }
    }
}

pub(super) struct ParquetRecords<'a> {
    file: &'a ParquetFile,
    /// The row groups after the open one.
    groups: Range<usize>,
    columns: Vec<Box<dyn ColumnCells>>,
    /// What is left of the open row group.
    undecoded_rows: usize,
    decoded_rows: usize,
    /// The last [`Record`].
    bytes: Vec<u8>,
    ends: Vec<usize>,
    number: u64,
}

impl ParquetRecords<'_> {
    fn open_group(&mut self, index: usize) -> Result<(), ParquetError> {
        let group = self.file.reader.get_row_group(index)?;
        let open = |&(index, storage): &(usize, ColumnStorage)| storage.open(&*group, index);
        let columns = self.file.columns.iter().map(open);
        self.columns = columns.collect::<Result<_, _>>()?;
        self.undecoded_rows = group.metadata().num_rows().try_into()?;
        Ok(())
    }

    /// Returns false at the end of the file.
    fn decode_batch(&mut self) -> Result<bool> {
        while self.undecoded_rows == 0 {
            let Some(index) = self.groups.next() else {
                return Ok(false);
            };
            decoding(|| self.open_group(index))?;
        }
        self.decoded_rows = self.undecoded_rows.min(BATCH_ROWS);
        self.undecoded_rows -= self.decoded_rows;
        for column in &mut self.columns {
            column.decode(self.decoded_rows)?;
        }
        Ok(true)
    }
}

impl Records for ParquetRecords<'_> {
    fn record(&self) -> Record<'_> {
        Record {
            bytes: &self.bytes,
            ends: &self.ends,
            has_delimiters: false,
            dialect: Dialect {
                delimiter: b';',
                numbering: RecordNumbering::Rows,
            },
            number: self.number,
            is_terminated: true,
        }
    }

    fn read_into(&mut self, batch: &mut RecordBatch) -> Result<bool> {
        if self.decoded_rows == 0 && !self.decode_batch()? {
            return Ok(false);
        }
        self.decoded_rows -= 1;
        self.number += 1;
        self.bytes.clear();
        for (column, end) in self.columns.iter_mut().zip(&mut self.ends) {
            column.append_next(&mut self.bytes);
            *end = self.bytes.len();
        }
        batch.push(self.record());
        Ok(true)
    }
}
