//! `--parquet`: the trace with a type for each column, and the summary in the file's metadata.

use std::sync::Arc;

use parquet::basic::{Compression, Encoding, LogicalType, Repetition, Type as PhysicalType};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, Int64Type};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

use super::{Content, Format, RowEncoder, RowSink};
use crate::error::{Error, Result};
use crate::stats::Summary;
use crate::trace::read::PARQUET_SUMMARY_KEY;
use crate::trace::{CellValue, Column, ColumnType, Row};

pub const FORMAT: Format = Format {
    flag: "parquet",
    help: "Save the CSV's rows as Parquet, with the summary in its metadata; - is standard output",
    takes_file: true,
    content: Content::Rows {
        encoder: |columns, _| RowEncoder::Sink(Box::new(ParquetSink::new(columns))),
        has_companion: false,
    },
};

/// One row group is held in memory, at 10 bytes a cell.
const ROWS_PER_GROUP: usize = 1 << 17;
/// How many words are expanded to the library's 32-byte values at a time.
const WORDS_PER_BATCH: usize = 1 << 12;

/// One column of the row group that is being collected.
struct ColumnBuffer {
    column: Column,
    /// Parquet's definition levels: 1 for a row with a value, and 0 for a null.
    levels: Vec<i16>,
    /// The values that are not null. A word is held as its index in `words`.
    values: Vec<i64>,
    words: Vec<&'static str>,
}

impl ColumnBuffer {
    fn field(&self) -> ParquetResult<Arc<Type>> {
        let (physical, logical) = match self.column.kind() {
            ColumnType::Word => (PhysicalType::BYTE_ARRAY, Some(LogicalType::String)),
            ColumnType::Count | ColumnType::Nanos => (PhysicalType::INT64, None),
            ColumnType::Raw => (PhysicalType::INT64, Some(LogicalType::integer(64, false))),
            ColumnType::Flag => (PhysicalType::BOOLEAN, None),
        };
        Type::primitive_type_builder(&self.column.to_string(), physical)
            .with_logical_type(logical)
            .with_repetition(Repetition::OPTIONAL)
            .build()
            .map(Arc::new)
    }

    #[inline]
    fn push(&mut self, row: &Row) {
        let value = match self.column.value(row) {
            CellValue::Empty => return self.levels.push(0),
            CellValue::Word(word) => self.index_of(word) as i64,
            // Parquet stores an unsigned number in the bits of a signed one.
            CellValue::Number(number) => number as i64,
            CellValue::Nanos(nanos) => nanos,
            CellValue::Flag(flag) => flag.into(),
        };
        self.levels.push(1);
        self.values.push(value);
    }

    fn index_of(&mut self, word: &'static str) -> usize {
        let known = self.words.iter().position(|&known| known == word);
        known.unwrap_or_else(|| {
            self.words.push(word);
            self.words.len() - 1
        })
    }

    fn drain_into(&mut self, writer: &mut SerializedColumnWriter<'_>) -> ParquetResult<()> {
        match self.column.kind() {
            ColumnType::Word => self.write_words(writer)?,
            ColumnType::Flag => {
                let flags: Vec<bool> = self.values.iter().map(|&value| value != 0).collect();
                let writer = writer.typed::<BoolType>();
                writer.write_batch(&flags, Some(&self.levels), None)?;
            }
            ColumnType::Count if self.values.iter().any(|&count| count < 0) => {
                let problem = format!("a {} exceeds 2^63", self.column);
                return Err(ParquetError::General(problem));
            }
            ColumnType::Count | ColumnType::Nanos | ColumnType::Raw => {
                let writer = writer.typed::<Int64Type>();
                writer.write_batch(&self.values, Some(&self.levels), None)?;
            }
        }
        self.levels.clear();
        self.values.clear();
        Ok(())
    }

    fn write_words(&self, writer: &mut SerializedColumnWriter<'_>) -> ParquetResult<()> {
        let words: Vec<ByteArray> = self.words.iter().map(|&word| word.into()).collect();
        let mut values = self.values.iter().map(|&at| words[at as usize].clone());
        for levels in self.levels.chunks(WORDS_PER_BATCH) {
            let present = levels.iter().filter(|&&level| level == 1).count();
            let batch: Vec<ByteArray> = values.by_ref().take(present).collect();
            let writer = writer.typed::<ByteArrayType>();
            writer.write_batch(&batch, Some(levels), None)?;
        }
        Ok(())
    }
}

/// Writes into a buffer, which is emptied after each row group.
type ParquetWriter = SerializedFileWriter<Vec<u8>>;

struct ParquetSink {
    buffers: Vec<ColumnBuffer>,
    buffered_rows: usize,
    /// The first failure replaces the writer, and `footer` reports it.
    writer: ParquetResult<ParquetWriter>,
}

fn open_writer(buffers: &[ColumnBuffer]) -> ParquetResult<ParquetWriter> {
    let fields = buffers.iter().map(ColumnBuffer::field);
    let schema = Type::group_type_builder("trace")
        .with_fields(fields.collect::<ParquetResult<_>>()?)
        .build()?;
    // Indexes of pages would stay in memory until the end, so there are none.
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true);
    for ColumnBuffer { column, .. } in buffers {
        // Numbers differ little from one row to the next, and seldom repeat.
        if !matches!(column.kind(), ColumnType::Word | ColumnType::Flag) {
            properties = properties
                .set_column_dictionary_enabled(column.to_string().into(), false)
                .set_column_encoding(column.to_string().into(), Encoding::DELTA_BINARY_PACKED);
        }
    }
    ParquetWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties.build()))
}

fn write_group(writer: &mut ParquetWriter, buffers: &mut [ColumnBuffer]) -> ParquetResult<()> {
    let mut group = writer.next_row_group()?;
    for buffer in buffers {
        let mut column = group
            .next_column()?
            .expect("the schema has a column for each buffer");
        buffer.drain_into(&mut column)?;
        column.close()?;
    }
    group.close().map(drop)
}

impl ParquetSink {
    fn new(columns: &[Column]) -> Self {
        let buffer = |&column| ColumnBuffer {
            column,
            levels: Vec::new(),
            values: Vec::new(),
            words: Vec::new(),
        };
        let buffers: Vec<_> = columns.iter().map(buffer).collect();
        Self {
            writer: open_writer(&buffers),
            buffers,
            buffered_rows: 0,
        }
    }

    fn end_group(&mut self, out: &mut Vec<u8>) {
        if let Ok(writer) = &mut self.writer
            && std::mem::take(&mut self.buffered_rows) > 0
        {
            match write_group(writer, &mut self.buffers) {
                Ok(()) => out.append(writer.inner_mut()),
                Err(cause) => self.writer = Err(cause),
            }
        }
    }
}

impl RowSink for ParquetSink {
    fn row(&mut self, row: &Row, out: &mut Vec<u8>) {
        if self.writer.is_err() {
            return;
        }
        for buffer in &mut self.buffers {
            buffer.push(row);
        }
        self.buffered_rows += 1;
        if self.buffered_rows == ROWS_PER_GROUP {
            self.end_group(out);
        }
    }

    fn footer(mut self: Box<Self>, summary: &Summary, out: &mut Vec<u8>) -> Result<()> {
        self.end_group(out);
        let json = serde_json::to_string(summary).expect("a summary is plain data");
        let rest = self.writer.and_then(|mut writer| {
            writer.append_key_value_metadata(KeyValue::new(PARQUET_SUMMARY_KEY.to_owned(), json));
            writer.into_inner()
        });
        out.extend(rest.map_err(|cause| {
            Error::failed(format!("cannot encode the rows as Parquet: {cause}"))
                .help("save them with --csv")
        })?);
        Ok(())
    }
}
