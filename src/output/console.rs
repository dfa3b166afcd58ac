//! Standard output and standard error. Nothing here panics when they are closed.

use std::io::{IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle, WeakProgressBar};

use super::file::write_error;
use crate::error::{Error, Result};
use crate::trace::Warning;

pub(super) const BOLD: Style = Style::new().bold();
pub(super) const RED: Style = AnsiColor::Red.on_default().bold();
pub(super) const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub(super) const CYAN: Style = AnsiColor::Cyan.on_default();

/// The bar on the screen, which must make way for a message.
static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Spells out the characters that could move the cursor, start a line or reverse the text.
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

/// Writes styled text to standard output, without the styles unless that is a terminal. A reader that has seen enough,
/// such as `head`, is no failure, and nor is a terminal that has hung up.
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

/// Whether standard output is a terminal that has gone, as it is when ssh drops. `isatty` then fails with EIO.
fn has_hung_up() -> bool {
    nix::unistd::isatty(std::io::stdout()) == Err(nix::errno::Errno::EIO)
}

pub(super) fn print_aside(text: &str) {
    // There is nowhere left to report a failure.
    let write = || drop(anstream::stderr().lock().write_all(text.as_bytes()));
    let bar = BAR
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .as_ref()
        .and_then(WeakProgressBar::upgrade);
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// One line on standard error.
pub fn log(line: &str) {
    print_aside(&(plain(line) + "\n"));
}

fn print_problem(style: Style, label: &str, message: &str, remedy: Option<&str>) {
    let help = remedy
        .filter(|remedy| !remedy.is_empty())
        .map(|remedy| format!("  {CYAN}help:{CYAN:#} {}\n", plain(remedy)));
    print_aside(&format!(
        "{style}{label}:{style:#} {}\n{}",
        plain(message),
        help.unwrap_or_default()
    ));
}

pub fn print_error(error: &Error) {
    print_problem(RED, "error", error.message(), error.remedy());
}

pub fn print_warning(warning: &Warning) {
    print_problem(YELLOW, "warning", &warning.message, Some(&warning.remedy));
}

/// A progress bar on standard error, if that is a terminal. It draws only when it is updated.
pub struct ProgressDisplay {
    bar: Option<ProgressBar>,
    /// The phase, and whether it has a total.
    showing: Option<(String, bool)>,
    drawn: Instant,
}

impl ProgressDisplay {
    const REDRAW: Duration = Duration::from_millis(80);

    pub fn new() -> Self {
        let bar = std::io::stderr().is_terminal().then(ProgressBar::no_length);
        *BAR.lock().unwrap_or_else(PoisonError::into_inner) =
            bar.as_ref().map(ProgressBar::downgrade);
        Self {
            bar,
            showing: None,
            drawn: Instant::now(),
        }
    }

    pub fn update(&mut self, phase: &str, done: u64, total: Option<u64>) {
        let Some(bar) = &self.bar else { return };
        if self
            .showing
            .as_ref()
            .is_none_or(|(shown, bounded)| shown != phase || *bounded != total.is_some())
        {
            let template = match total {
                Some(_) => "{msg} {wide_bar:.cyan/blue} {human_pos}/{human_len}, {eta} left",
                None => "{msg} {spinner} {prefix}{elapsed}",
            };
            if let Ok(style) = ProgressStyle::with_template(template) {
                bar.set_style(style.progress_chars("━╸─"));
            }
            bar.reset_eta();
            self.showing = Some((phase.to_owned(), total.is_some()));
        } else if self.drawn.elapsed() < Self::REDRAW {
            return;
        }
        self.drawn = Instant::now();
        bar.set_message(plain(phase));
        bar.update(|state| {
            state.set_len(total.unwrap_or(u64::MAX));
            state.set_pos(done);
        });
        bar.set_prefix(if done > 0 {
            format!("{}, ", indicatif::HumanCount(done))
        } else {
            String::new()
        });
    }
}

impl Default for ProgressDisplay {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
