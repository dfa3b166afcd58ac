//! perftest's output. Scripts parse it by position and by exact spacing, so the formats are its own.

mod banner;
mod printout;
mod table;
mod wording;

pub use self::banner::Banner;
pub use self::printout::Printout;
pub use self::table::{LIST_HEADING, list_line, table_heading};
pub use self::wording::{in_perftests_words, remark, translated};

const RULE: &str =
    "---------------------------------------------------------------------------------------\n";

pub const WAITING: &str = "
************************************
* Waiting for client to connect... *
************************************
";
