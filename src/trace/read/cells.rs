//! One cell of a saved trace, and the typed ways in which a column reads it.

use super::numbers::{plain_number, whole_number};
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
    /// With any spaces around the value.
    pub bytes: &'a [u8],
    /// The file's delimiter, which tells whether a comma can be a decimal mark.
    pub delimiter: u8,
}

impl CellText<'_> {
    /// `None` for an empty cell.
    #[inline(always)]
    pub fn number<T: TryFrom<i128>>(self) -> Result<Option<T>, Flaw> {
        if self.bytes.is_empty() {
            return Ok(None);
        }
        match plain_number(self.bytes).and_then(|number| T::try_from(number.into()).ok()) {
            Some(number) => Ok(Some(number)),
            None => self.number_in_any_form(),
        }
    }

    #[cold]
    #[inline(never)]
    fn number_in_any_form<T: TryFrom<i128>>(self) -> Result<Option<T>, Flaw> {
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

    #[inline]
    fn is_word(self, word: &str) -> bool {
        self.bytes
            .trim_ascii()
            .eq_ignore_ascii_case(word.as_bytes())
    }

    /// A number, or `true` or `false`, which is how spreadsheets write it back.
    #[inline(always)]
    pub fn flag(self) -> Result<Option<bool>, Flaw> {
        if self.is_word("true") {
            Ok(Some(true))
        } else if self.is_word("false") {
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
        let choices = || choices.iter().copied();
        let exact = choices().find(|&choice| name(choice).as_bytes() == self.bytes);
        exact
            .or_else(|| choices().find(|&choice| self.is_word(name(choice))))
            .ok_or(Flaw::Neither(neither))
    }

    #[inline(always)]
    pub fn status(self) -> Result<Status, Flaw> {
        if self.bytes == b"ok" {
            return Ok(Status::Ok);
        }
        let name = str::from_utf8(self.bytes.trim_ascii()).ok();
        name.and_then(Status::from_name).ok_or(Flaw::UnknownStatus)
    }
}
