//! All that the tests and fuzzers reach. Everything else is private, so that the compiler can find dead code.

mod measuring;
mod reporting;

pub use self::measuring::*;
pub use self::reporting::*;
