//! Standard output and standard error. Nothing here panics when they are closed.

use std::io::Write;
use std::path::Path;

use anstyle::{AnsiColor, Style};

use super::progress::without_bar;
use super::render::wrapped;
use crate::error::{Error, Result};
use crate::output::files::{LineFile, write_error};
use crate::trace::Warning;

pub(super) const BOLD: Style = Style::new().bold();
pub(super) const RED: Style = AnsiColor::Red.on_default().bold();
pub(super) const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub(super) const CYAN: Style = AnsiColor::Cyan.on_default();

/// Escapes the characters that could move the cursor, start a line or reverse the text.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}

/// Writes styled text to standard output, without the styles unless that is a terminal. It is not a
/// failure if the reader has closed the pipe, as `head` does, or if the terminal has hung up.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe && !has_hung_up() => {
            Err(write_error("standard output", &cause))
        }
        _ => Ok(()),
    }
}

/// Where a command that is still measuring prints its plain lines. After a signal, a stalled reader is given up.
pub struct LiveConsole(Option<LineFile>);

impl LiveConsole {
    /// It is standard error if a file has taken standard output.
    pub fn new(stdout_is_taken: bool) -> Result<Self> {
        let stdout = (!stdout_is_taken).then(|| LineFile::open(Path::new("-"), true));
        stdout.transpose().map(Self)
    }

    pub fn is_stdout(&self) -> bool {
        self.0.is_some()
    }

    pub fn print(&mut self, lines: &str) -> Result<()> {
        let Some(stdout) = &mut self.0 else {
            print_to_stderr(lines);
            return Ok(());
        };
        match stdout.write(lines) {
            Err(_) if has_hung_up() => Ok(()),
            written => written,
        }
    }
}

/// Whether standard output is a terminal that has hung up, as when ssh drops. `isatty` then fails
/// with EIO.
fn has_hung_up() -> bool {
    nix::unistd::isatty(std::io::stdout()) == Err(nix::errno::Errno::EIO)
}

/// Writes styled text to standard error. A failure is ignored, as there is nowhere to report it.
pub fn print_to_stderr(text: &str) {
    without_bar(|| drop(anstream::stderr().lock().write_all(text.as_bytes())));
}

/// One line on standard error.
pub fn log(line: &str) {
    print_to_stderr(&(plain(line) + "\n"));
}

/// Without a `width`, the message and the remedy take one line each, as a log needs.
fn problem_text(
    (style, label): (Style, &str),
    message: &str,
    remedy: Option<&str>,
    width: Option<usize>,
) -> String {
    let fitted = |text: &str, indent| match width {
        Some(width) => wrapped(text, indent, width),
        None => plain(text),
    };
    let help = remedy.filter(|remedy| !remedy.is_empty()).map(|remedy| {
        format!(
            "  {CYAN}help:{CYAN:#} {}\n",
            fitted(remedy, "  help: ".len())
        )
    });
    format!(
        "{style}{label}:{style:#} {}\n{}",
        fitted(message, label.len() + ": ".len()),
        help.unwrap_or_default()
    )
}

pub fn print_error(error: &Error) {
    let label = (RED, "error");
    print_to_stderr(&problem_text(label, error.message(), error.remedy(), None));
}

pub fn warning_text(warning: &Warning, width: Option<usize>) -> String {
    let label = (YELLOW, "warning");
    problem_text(label, &warning.message, Some(&warning.remedy), width)
}

pub fn print_warning(warning: &Warning) {
    print_to_stderr(&warning_text(warning, None));
}
