//! One cell of a saved trace, and the typed ways in which a column reads it.

use super::numbers::whole_number;
use crate::trace::Status;

/// The most that a plan can have. The limit matters because each costs memory in the summary.
const MAX_CONNECTIONS: u32 = 16_384;
/// 36 years, so that sums and differences of times cannot overflow.
const MAX_TIME_NS: u64 = 1 << 60;

/// Why a cell cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    NotWhole,
    OutOfRange,
    Rounded,
    /// `1.000` can mean one or a thousand.
    Ambiguous,
    /// Holds the column's two words for the message, as in "tx nor rx".
    Neither(&'static str),
    UnknownStatus,
}

#[derive(Clone, Copy)]
pub struct CellText<'a> {
    pub bytes: &'a [u8],
    /// The file's delimiter, which tells whether a comma can be a decimal mark.
    pub delimiter: u8,
}

impl CellText<'_> {
    /// `None` for an empty cell.
    #[inline(always)]
    pub fn number<T: TryFrom<i128>>(self) -> Result<Option<T>, Flaw> {
        whole_number(self.bytes, self.delimiter)?
            .map(|number| T::try_from(number).map_err(|_| Flaw::OutOfRange))
            .transpose()
    }

    #[inline(always)]
    pub fn required_number<T: TryFrom<i128>>(self) -> Result<T, Flaw> {
        self.number()?.ok_or(Flaw::NotWhole)
    }

    #[inline(always)]
    pub fn connection(self) -> Result<u32, Flaw> {
        match self.required_number()? {
            connection @ ..MAX_CONNECTIONS => Ok(connection),
            _ => Err(Flaw::OutOfRange),
        }
    }

    #[inline(always)]
    pub fn time(self) -> Result<Option<i64>, Flaw> {
        match self.number::<i64>()? {
            Some(time) if time.unsigned_abs() > MAX_TIME_NS => Err(Flaw::OutOfRange),
            time => Ok(time),
        }
    }

    /// A number, or `true` or `false`, which is how spreadsheets write it back.
    pub fn flag(self) -> Result<Option<bool>, Flaw> {
        if self.bytes.eq_ignore_ascii_case(b"true") {
            Ok(Some(true))
        } else if self.bytes.eq_ignore_ascii_case(b"false") {
            Ok(Some(false))
        } else {
            Ok(self.number::<u8>()?.map(|number| number != 0))
        }
    }

    /// The one of `choices` that the cell names, in any case.
    #[inline(always)]
    pub fn word<T: Copy>(
        self,
        choices: &[T],
        name: fn(T) -> &'static str,
        neither: &'static str,
    ) -> Result<T, Flaw> {
        let is_named = |choice: &T| name(*choice).as_bytes().eq_ignore_ascii_case(self.bytes);
        choices
            .iter()
            .copied()
            .find(is_named)
            .ok_or(Flaw::Neither(neither))
    }

    #[inline(always)]
    pub fn status(self) -> Result<Status, Flaw> {
        if self.bytes == b"ok" {
            return Ok(Status::Ok);
        }
        let name = str::from_utf8(self.bytes).ok();
        name.and_then(Status::from_name).ok_or(Flaw::UnknownStatus)
    }
}
