//! Safe file writing: a file appears whole or not at all, and a stalled pipe cannot block Ctrl-C.

pub mod folder;
mod line_file;
mod output_file;
mod stream;
mod target;

pub use self::line_file::LineFile;
pub use self::output_file::OutputFile;
pub(super) use self::output_file::write_error;
pub(super) use self::target::OutputTarget;
