//! Styled text for the terminal, and writing it to standard output and standard error.

mod console;
mod devices;
mod heat;
mod histogram;
mod logger;
mod progress;
mod render;
mod table;

pub(super) use self::console::warning_text;
pub use self::console::{
    LiveConsole, log, plain, print, print_error, print_to_stderr, print_warning,
};
pub use self::devices::survey_text;
pub use self::logger::Logger;
pub use self::progress::ProgressDisplay;
pub(super) use self::render::width_up_to;
